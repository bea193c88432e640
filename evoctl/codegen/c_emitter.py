"""Emission of the primitives as C99 that is also C++11, has no undefined behavior, and allows a 16-bit `int`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from evoctl.codegen.emitter import (
    OPERATOR_SYMBOLS,
    Expression,
    FunctionEmitter,
    Precedence,
    format_call,
    format_infix,
    format_number,
    format_prefix,
)
from evoctl.codegen.module import TranslationUnit
from evoctl.graph import BOOL, FLOAT, INT, UINT, Node, Op, Type
from evoctl.graph.ops import FLOAT_MAX, TYPE_BOUNDS, Number, is_subinterval
from evoctl.graph.serialization import encode_number

C_TYPES = {
    FLOAT: "float",
    BOOL: "bool",
    INT: "int32_t",
    UINT: "uint32_t",
    Type.INT16: "int16_t",
    Type.INT8: "int8_t",
}

_NATIVE_INT_BOUNDS = (-32767, 32767)  # the range that the C standard guarantees for `int`
_NAME_OR_NUMBER = re.compile(r"\w+|-\d+")


def format_literal(value: Number, type: Type) -> str:
    """Return the C literal of `value`, which must be finite. A float is the shortest decimal that parses exactly."""
    if type is FLOAT:
        return f"{encode_number(float(value))}f"
    if type is BOOL:
        return "true" if value else "false"
    if type is UINT:
        return f"{value}u" if value < 256 else f"0x{int(value):X}u"
    return "INT32_MIN" if value == TYPE_BOUNDS[INT][0] else str(value)


def get_index_type(length: int) -> str:
    """Return the C type of an index into `length` elements."""
    return "int" if length <= _NATIVE_INT_BOUNDS[1] else "int32_t"


def _format_cast(type: Type | str, expression: Expression) -> Expression:
    name = C_TYPES[type] if isinstance(type, Type) else type
    return Expression(f"({name}){expression.format_operand()}", Precedence.UNARY, is_native_int=name == "int")


def _format_binary(left: Expression, op: Op, right: Expression) -> Expression:
    """Return `left op right`. A product within a sum is parenthesized, as MISRA requires."""
    if op in (Op.ADD, Op.SUB):
        left, right = (
            Expression(f"({operand})") if operand.precedence is Precedence.PRODUCT else operand
            for operand in (left, right)
        )
    return format_infix(left, OPERATOR_SYMBOLS[op], right)


def _format_conditional(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    text = f"{condition.format_operand()} ? {if_true.format_operand()} : {if_false.format_operand()}"
    return Expression(text, Precedence.LOWEST, if_true.is_native_int and if_false.is_native_int)


def _is_finiteness_test(node: Node) -> bool:
    """Return whether the `<=` comparison `node` is `abs(x) <= FLOAT_MAX`."""
    magnitude, limit = node.args
    return magnitude.op is Op.ABS and limit.op is Op.CONST and limit.value == FLOAT_MAX


class CEmitter(FunctionEmitter):
    """Emits C. An integer that is proven to fit 16 bits is an `int`, which an 8-bit chip multiplies faster."""

    def __init__(
        self, unit: TranslationUnit, roots: Sequence[Node], bindings: Mapping[Node, str], reserved_names: Sequence[str]
    ) -> None:
        super().__init__(roots, {**unit.table_names, **bindings}, reserved_names)
        self._unit = unit
        self._get_bounds = unit.overflow_analysis.get_bounds
        self._fused_lower_limits = {node.args[0] for node in self.use_counts if self._is_clamp(node)}

    def _is_clamp(self, node: Node) -> bool:
        """Return whether `node` is an integer min(max(x, low), high) with constant limits, which becomes one call."""
        if node.op is not Op.MIN or node.type is not INT or node.args[0].op is not Op.MAX:
            return False
        inner, high = node.args
        low = inner.args[1]
        has_constant_limits = low.op is high.op is Op.CONST and low.value <= high.value
        return has_constant_limits and self.use_counts[inner] == 1 and not inner.name

    def is_elided(self, node: Node) -> bool:
        return node in self._fused_lower_limits or super().is_elided(node)

    def _fits_native_int(self, node: Node) -> bool:
        return node.type is INT and is_subinterval(self._get_bounds(node), _NATIVE_INT_BOUNDS)

    def get_c_type(self, node: Node) -> str:
        return "int" if self._fits_native_int(node) else C_TYPES[node.type]

    def format_variable(self, name: str, node: Node) -> Expression:
        type = get_index_type(node.trip_count) if node.op is Op.INDEX else self.get_c_type(node)
        return Expression(name, is_native_int=type == "int")

    def cast_to_variable(self, node: Node, expression: Expression) -> Expression:
        needs_cast = self._fits_native_int(node) and not expression.is_native_int
        return _format_cast("int", expression) if needs_cast else expression

    def cast_to_element(self, array: Node, expression: Expression) -> Expression:
        return _format_cast(Type.INT16, expression) if self._fits_native_int(array) else expression

    def format_expression(self, node: Node, args: Sequence[Expression]) -> Expression:
        match node.op:
            case Op.CONST:
                return self._format_constant(node)
            case Op.READ:
                return self._format_read(node.args[0], *args)
            case Op.CALL:
                function = node.function
                cast_args = map(self.cast_to_variable, function.params, args, strict=True)
                call = format_call(self._unit.function_names[function], *cast_args)
                return self.format_variable(call.text, function.result)
            case Op.SELECT:
                return _format_conditional(*args)
            case Op.TO_INT if node.args[0].type is FLOAT:
                return format_call(self._unit.require_helper("to_int"), *args)
            case Op.TO_FLOAT | Op.TO_INT | Op.TO_UINT:
                return _format_cast(node.type, args[0])
            case Op.POW2 | Op.EXPONENT:
                self._unit.require_helper("from_bits" if node.op is Op.POW2 else "to_bits")
                return format_call(self._unit.require_helper(node.op), *args)
            case Op.NOT:
                return self.format_not(args[0])
            case Op.LE if _is_finiteness_test(node):
                return format_call(self._unit.require_helper("is_finite_magnitude"), args[0])
            case Op.LT | Op.LE | Op.EQ | Op.NE:
                return format_infix(args[0], OPERATOR_SYMBOLS[node.op], args[1])
        if node.type is BOOL:
            return self._format_logical(node, *args)
        return self._format_float(node, args) if node.type is FLOAT else self._format_integer(node, args)

    def _format_constant(self, node: Node) -> Expression:
        if not math.isfinite(node.value):
            bits = int(np.float32(node.value).view(np.uint32))
            return format_call(self._unit.require_helper("from_bits"), format_literal(bits, UINT))
        is_native_int = node.value <= 0xFFFF if node.type is UINT else is_subinterval(node.bounds, _NATIVE_INT_BOUNDS)
        return format_number(format_literal(node.value, node.type))._replace(is_native_int=is_native_int)

    def _format_read(self, array: Node, name: Expression, index: Expression) -> Expression:
        """Return `array[index]`. A constant table has an accessor function, because an AVR reads flash specially."""
        if array not in self._unit.tables:
            return Expression(f"{name}[{index}]", is_native_int=array.op is not Op.VAR and self._fits_native_int(array))
        if get_index_type(array.length) == "int" and not index.is_native_int:
            index = _format_cast("int", index)
        return Expression(f"{name}({index})", is_native_int=array.type is not array.type.widened)

    def _format_logical(self, node: Node, left: Expression, right: Expression) -> Expression:
        if node.op is Op.XOR:
            text = f"{left.format_operand(Precedence.ATOM)} != {right.format_operand(Precedence.ATOM)}"
        else:
            left_text = left.text if node.args[0].op is node.op else left.format_operand()
            text = f"{left_text} {'&&' if node.op is Op.AND else '||'} {right.format_operand()}"
        return Expression(text, Precedence.LOWEST)

    def _format_float(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op is Op.NEG:
            return format_prefix("-", args[0])
        if node.op in (Op.MUL, Op.ABS, Op.MIN, Op.MAX):
            return format_call(self._unit.require_helper(node.op), *args)
        return _format_binary(args[0], node.op, args[1])

    def _format_integer(self, node: Node, args: Sequence[Expression]) -> Expression:
        if self._is_clamp(node):
            return self._format_clamp(node, *args)
        op = node.op
        can_overflow = node in self._unit.overflow_analysis.overflows
        # A conditional expression repeats its operands, so it is used only for names and literals.
        can_repeat_args = all(_NAME_OR_NUMBER.fullmatch(arg.text) for arg in args)
        if op in (Op.MIN, Op.MAX) and can_repeat_args:
            return _format_conditional(format_infix(args[0], "<" if op is Op.MIN else ">", args[1]), *args)
        if op is Op.ABS and can_repeat_args and not can_overflow:
            is_negative = format_infix(args[0], "<", Expression("0"))
            return _format_conditional(is_negative, self._format_arithmetic(node, Op.NEG, args), args[0])
        if op in (Op.MIN, Op.MAX, Op.ABS, Op.DIV):
            return format_call(self._unit.require_helper(f"{op}_int"), *args)
        if op in (Op.SHL, Op.SHR):
            return self._format_shift(node, *args)
        if can_overflow:
            unsigned_args = [_format_cast(UINT, arg) for arg in args]
            left = Expression("0u") if op is Op.NEG else unsigned_args[0]
            return _format_cast(INT, format_infix(left, OPERATOR_SYMBOLS[op], unsigned_args[-1]))
        return self._format_arithmetic(node, op, args)

    def _format_clamp(self, node: Node, value: Expression, high: Expression) -> Expression:
        limits = (node.args[0].args[1], node.args[1])
        is_native_int = self._fits_native_int(node) and all(
            is_subinterval(limit.bounds, _NATIVE_INT_BOUNDS) for limit in limits
        )
        helper = self._unit.require_helper("clamp16" if is_native_int else "clamp32")
        return format_call(helper, value, self.expressions[limits[0]], high)._replace(is_native_int=is_native_int)

    def _format_arithmetic(self, node: Node, op: Op, args: Sequence[Expression]) -> Expression:
        is_native_int = all(arg.is_native_int for arg in args)
        if is_native_int and not self._fits_native_int(node):  # a 16-bit `int` would overflow
            args = [_format_cast(node.type, args[0]), *args[1:]]
            is_native_int = False
        result = format_prefix("-", args[0]) if op is Op.NEG else _format_binary(args[0], op, args[1])
        return result._replace(is_native_int=is_native_int)

    def _format_shift(self, node: Node, value: Expression, count: Expression) -> Expression:
        count_bounds = self._get_bounds(node.args[1])
        if not is_subinterval(count_bounds, (0, 31)):
            count = format_infix(_format_cast(UINT, count), "&", Expression("31u"))
        if node.op is Op.SHL:
            result = format_infix(_format_cast(UINT, value), "<<", count)
            return _format_cast(INT, result) if node.type is INT else result
        if value.is_native_int and not is_subinterval(count_bounds, (0, 15)):
            value = _format_cast(node.type, value)
        return format_infix(value, ">>", count)._replace(is_native_int=value.is_native_int)

    def format_not(self, condition: Expression) -> Expression:
        return format_prefix("!", condition)

    def emit_definition(self, name: str, node: Node, expression: Expression, *, is_mutable: bool = False) -> Expression:
        qualifier = "" if is_mutable else "const "
        self.emit_line(f"{qualifier}{self.get_c_type(node)} {name} = {self.cast_to_variable(node, expression)};")
        return self.format_variable(name, node)

    def emit_declaration(self, name: str, node: Node) -> Expression:
        self.emit_line(f"{self.get_c_type(node)} {name};")
        return self.format_variable(name, node)

    def emit_assignment(self, target: str, expression: Expression) -> None:
        self.emit_line(f"{target} = {expression};")

    def emit_return(self, expression: Expression) -> None:
        self.emit_line(f"return {expression};")

    def emit_discard(self, expression: Expression) -> None:
        self.emit_line(f"(void){expression.format_operand(Precedence.ATOM)};")

    def emit_array(self, name: str, node: Node, items: Sequence[Expression]) -> Expression:
        array = self.emit_empty_array(name, node)
        self.emit_element_assignments(name, [self.cast_to_element(node, item) for item in items])
        return array

    def emit_element_assignments(self, array: str, items: Sequence[Expression]) -> None:
        for index, item in enumerate(items):
            self.emit_assignment(f"{array}[{index}]", item)

    def emit_empty_array(self, name: str, node: Node) -> Expression:
        element_type = Type.INT16 if self._fits_native_int(node) else node.type
        self.emit_line(f"{C_TYPES[element_type]} {name}[{node.length}];")
        return Expression(name)

    @contextmanager
    def emit_for(self, index: Expression, trip_count: int) -> Iterator[None]:
        with self._emit_braces(f"for ({get_index_type(trip_count)} {index} = 0; {index} < {trip_count}; ++{index})"):
            yield

    @contextmanager
    def emit_branch(self, condition: Expression | None) -> Iterator[None]:
        with self._emit_braces(f"if ({condition})" if condition else f"{self.lines.pop().strip()} else"):
            yield

    @contextmanager
    def _emit_braces(self, header: str) -> Iterator[None]:
        self.emit_line(header + " {")
        with self.indent():
            yield
        self.emit_line("}")
