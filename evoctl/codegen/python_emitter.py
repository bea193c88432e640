"""Emission of the primitives as Python for both CPython and MicroPython. Each float result is rounded to float32."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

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
from evoctl.graph import BOOL, FLOAT, INT, UINT, Node, Op
from evoctl.graph.ops import FLOAT_MAX, TYPE_BOUNDS, compute_int_bounds, is_subinterval
from evoctl.graph.serialization import encode_number

_RESERVED_NAMES = ("self", "observation", "obs", "abs", "array", "float", "int", "len", "range", "unhexlify")


def format_list(items: Sequence[Expression]) -> Expression:
    return Expression(f"[{', '.join(map(str, items))}]")


class PythonEmitter(FunctionEmitter):
    def __init__(
        self, unit: TranslationUnit, constants: dict[str, float], roots: Sequence[Node], bindings: Mapping[Node, str]
    ) -> None:
        """Prepare to emit `roots`. The float constants that the module must define are added to `constants`."""
        super().__init__(roots, {**unit.table_names, **bindings}, _RESERVED_NAMES)
        self._unit = unit
        self._constants = constants
        self._get_bounds = unit.overflow_analysis.get_bounds

    def format_expression(self, node: Node, args: Sequence[Expression]) -> Expression:
        match node.op:
            case Op.CONST if node.type is FLOAT:
                return self._format_float_constant(node.value)
            case Op.CONST:
                return format_number(f"0x{node.value:X}" if node.type is UINT and node.value > 255 else str(node.value))
            case Op.READ:
                return Expression(f"{args[0]}[{args[1]}]")
            case Op.CALL:
                return format_call(self._unit.function_names[node.function], *args)
            case Op.SELECT:
                condition, if_true, if_false = (arg.format_operand(Precedence.SUM) for arg in args)
                return Expression(f"{if_true} if {condition} else {if_false}", Precedence.LOWEST)
            case Op.NOT:
                return self.format_not(args[0])
            case Op.AND | Op.OR if node.type is BOOL:
                left = args[0].text if node.args[0].op is node.op else args[0].format_operand()
                return Expression(f"{left} {node.op} {args[1].format_operand()}", Precedence.LOWEST)
            case Op.LT | Op.LE | Op.EQ | Op.NE | Op.AND | Op.OR | Op.XOR:
                return format_infix(args[0], OPERATOR_SYMBOLS[node.op], args[1])
            case Op.MIN | Op.MAX | Op.POW2 | Op.EXPONENT:
                return format_call(self._unit.require_helper(node.op), *args)
            case Op.TO_INT if node.args[0].type is FLOAT:
                return format_call(self._unit.require_helper("to_int"), *args)
            case Op.TO_FLOAT:
                return format_call("_f32", *args)
            case Op.DIV if node.type is FLOAT:
                return format_call(self._unit.require_helper("divide"), *args)
        exact_result = self._format_exact_result(node, args)
        if node.type is FLOAT:
            return exact_result if node.op in (Op.NEG, Op.ABS) else format_call("_f32", exact_result)
        if not self._can_wrap(node):
            return exact_result
        if node.type is INT:
            return format_call(self._unit.require_helper("i32"), exact_result)
        return format_infix(exact_result, "&", Expression("0xFFFFFFFF"))

    def _can_wrap(self, node: Node) -> bool:
        """Return whether the exact result of the integer `node` may be outside the range of its type."""
        is_analyzed = node.type is INT and node.op in (Op.ADD, Op.SUB, Op.MUL)
        if node.op is Op.SHR or (is_analyzed and node not in self._unit.overflow_analysis.overflows):
            return False
        bounds = compute_int_bounds(node.op, [self._get_bounds(arg) for arg in node.args])
        return not (bounds and is_subinterval(bounds, TYPE_BOUNDS[node.type]))

    def _format_exact_result(self, node: Node, args: Sequence[Expression]) -> Expression:
        """Return the expression of `node` before it is rounded or wrapped."""
        match node.op:
            case Op.NEG:
                return format_prefix("-", args[0])
            case Op.ABS:
                return format_call("abs", *args)
            case Op.DIV:
                return format_call(self._unit.require_helper("div_int"), *args)
            case Op.TO_INT | Op.TO_UINT:
                return format_call("int", *args) if node.args[0].type is BOOL else args[0]
            case Op.SHL | Op.SHR if not is_subinterval(self._get_bounds(node.args[1]), (0, 31)):
                return format_infix(args[0], OPERATOR_SYMBOLS[node.op], format_infix(args[1], "&", Expression("31")))
        return format_infix(args[0], OPERATOR_SYMBOLS[node.op], args[1])

    def _format_float_constant(self, value: float) -> Expression:
        """Return a literal if `value` is a small integer, else the name of a constant that is decoded from bytes.

        Single-precision MicroPython misparses some decimal literals.
        """
        if value.is_integer() and abs(value) < 100_000 and str(value) != "-0.0":
            return format_number(str(value))
        text = "MAX" if value == FLOAT_MAX else str(encode_number(value)).upper().replace("+", "")
        name = "F_" + re.sub(r"\W", "_", re.sub("^-", "NEG", text))
        self._constants[name] = value
        return Expression(name)

    def format_not(self, condition: Expression) -> Expression:
        return Expression(f"not {condition.format_operand(Precedence.ATOM)}", Precedence.LOWEST)

    def emit_definition(self, name: str, node: Node, expression: Expression, *, is_mutable: bool = False) -> Expression:
        self.emit_assignment(name, expression)
        return Expression(name)

    def emit_declaration(self, name: str, node: Node) -> Expression:
        return Expression(name)

    def emit_assignment(self, target: str, expression: Expression) -> None:
        self.emit_line(f"{target} = {expression}")

    def emit_return(self, expression: Expression) -> None:
        self.emit_line(f"return {expression}")

    def emit_discard(self, expression: Expression) -> None:
        pass

    def emit_array(self, name: str, node: Node, items: Sequence[Expression]) -> Expression:
        return self.emit_definition(name, node, format_list(items))

    def emit_empty_array(self, name: str, node: Node) -> Expression:
        return self.emit_definition(name, node, Expression(f"[0] * {node.length}"))

    @contextmanager
    def emit_for(self, index: Expression, trip_count: int) -> Iterator[None]:
        self.emit_line(f"for {index} in range({trip_count}):")
        with self.indent():
            line_count = len(self.lines)
            yield
            if len(self.lines) == line_count:
                self.emit_line("pass")

    @contextmanager
    def emit_branch(self, condition: Expression | None) -> Iterator[None]:
        self.emit_line(f"if {condition}:" if condition else "else:")
        with self.indent():
            yield
