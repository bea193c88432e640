"""A controller's step in real arithmetic, with its Jacobian by forward-mode differentiation, for a batch of weights.

Rounding is the identity, so an integer Program is evaluated as real arithmetic on its rounded weights and constants.
A dual is an array of shape (1 + arguments, rows): a value, then its derivative with respect to each state and reading.
A value that depends on neither is a number, or an array of shape (rows,).
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evoctl.arrays import Floats, Mask
from evoctl.contract import ACTION
from evoctl.graph import BOOL, FLOAT, FunctionDefinition, Node, Op, Program, counters, functions, get_definition
from evoctl.graph.node import LoopParts
from evoctl.graph.ops import OPS, UNBOUNDED
from evoctl.graph.passes import schedule_blocks, sort_topologically
from evoctl.quantization import integer_functions
from evoctl.quantization.integer_functions import ACTIVATION_BITS, COUNTS_PER_TURN, FRACTION_BITS
from evoctl.quantization.program import quantize_reading

# A rounded function of the readings with fewer steps than this in half their range is logic, as in `count % 65536`.
_MIN_QUANTIZER_STEPS = 4

# Maps the values of the arguments to the result, and to its partial derivative with respect to each.
type Rule = Callable[..., tuple[Any, ...]]


def _differentiate_softsign(x: Any) -> tuple[Any, Any]:
    reciprocal = 1 / (1 + abs(x))
    return x * reciprocal, reciprocal * reciprocal


def _differentiate_tanh(x: Any) -> tuple[Any, Any]:
    result = np.tanh(x)
    return result, 1 - result * result


def _differentiate_atan2(y: Any, x: Any) -> tuple[Any, Any, Any]:
    square = x * x + y * y
    return np.arctan2(y, x), x / square, -y / square


def _differentiate_fraction(part: Any, rest: Any) -> tuple[Any, Any, Any]:
    total = np.maximum(part + rest, 2.0**-126)
    return part / total, rest / total**2, -part / total**2


def _differentiate_integer_softsign(x: Any) -> tuple[Any, Any]:
    """Return the parabolas of `integer_functions.softsign`, whose slope at 0 is 6% below that of the float function."""
    limits, vertices, shifts = _SOFTSIGN_SEGMENTS
    starts = np.append(0.0, limits[:-1])
    magnitude = np.abs(x)[..., None]
    distances = vertices - np.minimum(np.maximum(magnitude, starts), limits)
    is_in_segment = (starts <= magnitude) & (magnitude < limits)
    curvatures = 2**-shifts
    result = np.sign(x) * (((vertices - starts) ** 2 - distances**2) @ curvatures)
    return result, 2 * (distances * is_in_segment) @ curvatures


def _scale_rule(rule: Rule, argument_resolution: float, result_resolution: float) -> Rule:
    """Return `rule` for arguments and a result in counts of these resolutions."""

    def apply_rule(*counts: Any) -> tuple[Any, ...]:
        result, *slopes = rule(*(count * argument_resolution for count in counts))
        return result / result_resolution, *(slope * (argument_resolution / result_resolution) for slope in slopes)

    return apply_rule


_SOFTSIGN_SEGMENTS = np.transpose(integer_functions._SOFTSIGN_SEGMENTS)
_ACTIVATION_RESOLUTION = 2.0**-ACTIVATION_BITS
_ANGLE_RESOLUTION = math.tau / COUNTS_PER_TURN

# Any other function is evaluated through its body. A relay has no derivative at its threshold.
_RULES: dict[FunctionDefinition | Op | None, Rule] = {
    Op.ABS: lambda x: (abs(x), np.sign(x)),
    Op.DIV: lambda a, b: (np.divide(a, b), np.divide(1, b), -np.divide(a, b * b)),
    Op.MUL: lambda a, b: (a * b, b, a),
    functions.atan2: _differentiate_atan2,
    functions.copysign_one: lambda x: (np.copysign(1.0, x), np.where(x == 0, np.nan, 0.0)),
    functions.cos: lambda x: (np.cos(x), -np.sin(x)),
    functions.exp: lambda x: (np.exp(x),) * 2,
    functions.fraction: _differentiate_fraction,
    functions.log: lambda x: (np.log(x), np.divide(1, x)),
    functions.sign: lambda x: (np.sign(x), np.where(x == 0, np.nan, 0.0)),
    functions.sin: lambda x: (np.sin(x), np.cos(x)),
    functions.softsign: _differentiate_softsign,
    functions.sqrt: lambda x: (np.sqrt(x), 0.5 / np.sqrt(x)),
    functions.tanh: _differentiate_tanh,
    functions.wrap: lambda x: (x - math.tau * np.rint(x / math.tau), 1.0),
    integer_functions.atan2: _scale_rule(_differentiate_atan2, 1.0, _ANGLE_RESOLUTION),
    integer_functions.exp2_negative: _scale_rule(lambda x: (2.0**-x, -math.log(2) * 2.0**-x), 2.0**-15, 2.0**-30),
    integer_functions.fraction: _scale_rule(_differentiate_fraction, 1.0, 2.0**-FRACTION_BITS),
    integer_functions.softsign: _scale_rule(
        _differentiate_integer_softsign, _ACTIVATION_RESOLUTION, _ACTIVATION_RESOLUTION
    ),
    integer_functions.tanh: _scale_rule(_differentiate_tanh, _ACTIVATION_RESOLUTION, _ACTIVATION_RESOLUTION),
    integer_functions.wrap: lambda x, turn: (x - turn * np.rint(x / turn), 1.0, 0.0),
}
_RULES[integer_functions.sin] = _scale_rule(_RULES[functions.sin], _ANGLE_RESOLUTION, 2.0**-14)
_RULES[counters.reduce_count] = _RULES[integer_functions.wrap]
_RULES[counters.subtract_counts] = _RULES[integer_functions.subtract_counts] = lambda count, reference, modulus: (
    counters.reduce_count(count - reference, modulus),
    1.0,
    -1.0,
    0.0,
)
_RULES[integer_functions.sqrt] = _RULES[functions.sqrt]

_PRODUCT_SCALES: dict[FunctionDefinition | None, float] = {
    quantize_reading: 1.0,
    integer_functions.mul_high: 2.0**-16,
    integer_functions.mul_wide: 2.0**-32,
}
_ROUNDING_FUNCTIONS: dict[FunctionDefinition | None, np.ufunc] = {functions.rint: np.rint, functions.floor: np.floor}
_ACTIVATIONS = frozenset(
    {
        *(functions.exp, functions.softsign, functions.tanh),
        *(integer_functions.exp2_negative, integer_functions.softsign, integer_functions.tanh),
    }
)
_COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)


@dataclass(frozen=True, eq=False)
class _Register:
    """A value that is computed at run time."""

    index: int
    is_dual: bool
    is_direct: bool  # it depends on no weight, and on no state with feedback


type _Operand = Any  # a _Register, a constant, or a list of them for an array


class DifferentiableProgram:
    """The step of a controller, without its guards and without the states that its actions do not depend on."""

    def __init__(self, program: Program, reading_scales: Floats) -> None:
        """Unroll `program` into a list of NumPy operations. `reading_scales` has half the range of each reading."""
        actions = program.outputs[ACTION]
        states = program.find_state_dependencies(actions)
        self.state_count = len(states)
        self.jacobian_shape = (len(states) + len(actions), len(states) + len(reading_scales))
        self.state_ranges = np.reshape([state.var.declared_range or UNBOUNDED for state in states], (-1, 2)).T
        self.activation_count = 0  # the calls of a sigmoid or an exponential in one step
        self._reading_scales = reading_scales
        self._weight_count = program.weight_count
        self._instructions: list[tuple[int, Callable[..., Any], list[int]]] = []
        self._initial_registers: list[Any] = []

        dependencies = [program.find_state_dependencies([state.next]) for state in states]
        weight_tables = set(program.weights)
        reads_weights = {state: not weight_tables.isdisjoint(sort_topologically([state.next])) for state in states}
        pairs = list(zip(states, dependencies, strict=True))
        self._is_weighted = np.array([any(map(reads_weights.get, (state, *others))) for state, others in pairs], bool)
        self._initial_state = np.array([state.initial.value for state in states], float)

        values: dict[Node, _Operand] = {}
        for (state, others), is_weighted in zip(pairs, self._is_weighted, strict=True):
            values[state.var] = self._add_register(is_dual=True, is_direct=not is_weighted and state not in others)
        values[program.inputs[0]] = [self._add_register(is_dual=True, is_direct=True) for _ in reading_scales]
        for table in program.weights:
            values[table] = [self._add_register(is_dual=False, is_direct=False) for _ in range(table.length)]
        self._use_secant = self._add_register(is_dual=False, is_direct=True)
        self._zero = self._add_register(is_dual=True, is_direct=True)
        results = self._unroll([*(state.next for state in states), *actions], values)
        self._result_indices = [self._make_dual(result).index for result in results]

    def evaluate(self, weights: Floats, arguments: Floats, use_secant: Mask | None = None) -> tuple[Floats, Floats]:
        """Return the next states and the actions, shape (rows, results), and their Jacobian.

        `weights` has the shape (rows, weights), and `arguments` has the states and then the readings for each row.
        In the rows where `use_secant` is true, a saturated limit has the slope of its secant through 0, instead of 0.
        """
        row_count, argument_count = arguments.shape
        duals = np.zeros((argument_count + 1, argument_count + 1, row_count))
        duals[:-1, 0] = arguments.T
        duals[np.arange(argument_count), np.arange(argument_count) + 1] = 1.0
        registers = self._initial_registers.copy()
        registers[: self._zero.index + 1] = [*duals[:-1], *weights.T.copy(), use_secant, duals[-1]]
        for result_index, function, indices in self._instructions:
            registers[result_index] = function(*[registers[index] for index in indices])
        results = np.array([registers[index] for index in self._result_indices]).transpose(2, 0, 1)
        return results[..., 0], results[..., 1:]

    def estimate_fixed_point(self, readings: Floats) -> Floats:
        """Return an initial guess of the states under each row of constant `readings`, for any weights.

        A state that depends on weights starts at 0, because an LQR's estimates are deviations from the operating point.
        Any other has its value after two steps, when a rate has its previous reading.
        """
        states = np.tile(self._initial_state, (len(readings), 1))
        for _ in range(2):
            results, _ = self.evaluate(np.zeros((len(readings), self._weight_count)), np.hstack([states, readings]))
            states = np.where(self._is_weighted, np.clip(0.0, *self.state_ranges), results[:, : self.state_count])
        return states

    def _add_register(self, *, is_dual: bool, is_direct: bool, value: Any = None) -> _Register:
        self._initial_registers.append(value)
        return _Register(len(self._initial_registers) - 1, is_dual, is_direct)

    def _emit(self, function: Callable[..., Any], *operands: _Operand, is_dual: bool | None = None) -> _Operand:
        """Append a call of `function`, or return its result if all `operands` are constants."""
        if not any(isinstance(operand, _Register) for operand in operands):
            return function(*operands)
        registers = [
            operand
            if isinstance(operand, _Register)
            else self._add_register(is_dual=False, is_direct=True, value=operand)
            for operand in operands
        ]
        result = self._add_register(
            is_dual=any(map(_is_dual, operands)) if is_dual is None else is_dual,
            is_direct=all(register.is_direct for register in registers),
        )
        self._instructions.append((result.index, function, [register.index for register in registers]))
        return result

    def _get_value(self, operand: _Operand) -> _Operand:
        return self._emit(operator.itemgetter(0), operand, is_dual=False) if _is_dual(operand) else operand

    def _make_dual(self, operand: _Operand) -> _Operand:
        return operand if _is_dual(operand) else self._emit(_add_offset, self._zero, operand)

    def _unroll(self, roots: Sequence[Node], values: dict[Node, _Operand]) -> list[_Operand]:
        """Emit the instructions that compute `roots` from the variables in `values`, and return their operands."""
        blocks = schedule_blocks(roots)

        def unroll_block(index: Node | None) -> None:
            for node in blocks.get(index, ()):
                if node.op is Op.LOOP:
                    values[node] = unroll_loop(LoopParts.from_node(node))
                elif node.op not in (Op.VAR, Op.INDEX, Op.CARRY):
                    values[node] = self._emit_node(node, [values[arg] for arg in node.args])

        def unroll_loop(parts: LoopParts) -> list[_Operand]:
            carried = [values[carry.args[1]] for carry in parts.carries]
            rows = []
            for iteration in range(parts.index.trip_count):
                values[parts.index] = iteration
                values.update(zip(parts.carries, carried, strict=True))
                unroll_block(parts.index)
                carried = [values[update] for update in parts.updates]
                rows.append([values[node] for node in parts.collected])
            return [*carried, *map(list, zip(*rows, strict=True))]

        unroll_block(None)
        return [values[root] for root in roots]

    def _emit_node(self, node: Node, args: list[_Operand]) -> _Operand:
        match node.op:
            case Op.CONST:
                return node.value
            case Op.TABLE:
                return list(node.values)
            case Op.STACK:
                return args
            case Op.RESULT:
                return args[0][node.position]
            case Op.READ:
                return self._emit_read(*args)
            case Op.SELECT:
                return self._emit_select(*args)
            case Op.CALL:
                return self._emit_call(node, args)
        if not any(isinstance(arg, _Register) for arg in args):
            return OPS[node.op].evaluate(*args)
        match node.op:
            case Op.ADD | Op.SUB:
                return self._emit_sum(node.op, *args)
            case Op.NEG:
                return self._emit(operator.neg, *args)
            case Op.MUL:
                return self._emit_product(*args)
            case Op.MIN | Op.MAX:
                return self._emit_extremum(node.op, *args)
            case Op.DIV if node.type is not FLOAT:
                return self._emit_rounding(np.trunc, self._emit_rule(_RULES[Op.DIV], args))
            case Op.ABS | Op.DIV:
                return self._emit_rule(_RULES[node.op], args)
            case Op.SHL | Op.SHR:
                base = 2.0 if node.op is Op.SHL else 0.5
                product = self._emit_product(args[0], self._emit(operator.pow, base, self._get_value(args[1])))
                return product if node.op is Op.SHL else self._emit_rounding(np.floor, product)
            case Op.TO_INT if node.args[0].type is FLOAT:
                return self._emit_rounding(np.trunc, *args)
            case Op.TO_INT if node.args[0].type is BOOL:
                return self._emit(np.float64, *args)
            case Op.TO_INT | Op.TO_UINT | Op.TO_FLOAT:
                return args[0]
        values = map(self._get_value, args)
        if node.op in _COMPARISONS:
            return self._emit(OPS[node.op].evaluate, *values)
        if node.type is BOOL:
            return self._emit(getattr(np, f"logical_{node.op}"), *values)
        is_integer = node.args[0].type is not FLOAT
        evaluate = OPS[node.op].evaluate
        return self._emit(np.vectorize(lambda *x: float(evaluate(*(map(int, x) if is_integer else x)))), *values)

    def _emit_call(self, node: Node, args: list[_Operand]) -> _Operand:
        definition = get_definition(node)
        if definition is functions.flush_to_zero:
            return args[0]
        if definition in _ROUNDING_FUNCTIONS:
            return self._emit_rounding(_ROUNDING_FUNCTIONS[definition], *args)
        if definition in _PRODUCT_SCALES:
            first, second = sorted(args, key=_is_dual)
            return self._emit_product(self._emit_product(first, _PRODUCT_SCALES[definition]), second)
        if definition in _RULES:
            self.activation_count += definition in _ACTIVATIONS
            return self._emit_rule(_RULES[definition], args)
        return self._unroll([node.function.result], dict(zip(node.function.params, args, strict=True)))[0]

    def _emit_rule(self, rule: Rule, args: Sequence[_Operand]) -> _Operand:
        return self._emit(functools.partial(_apply_chain_rule, rule, list(map(_is_dual, args))), *args)

    def _emit_sum(self, op: Op, left: _Operand, right: _Operand) -> _Operand:
        if _is_dual(left) == _is_dual(right):
            return self._emit(OPS[op].evaluate, left, right)
        if op is Op.SUB:
            right = self._emit(operator.neg, right)
        offset, dual = sorted((left, right), key=_is_dual)
        return dual if offset == 0 else self._emit(_add_offset, dual, offset)

    def _emit_product(self, left: _Operand, right: _Operand) -> _Operand:
        if _is_dual(left) and _is_dual(right):
            return self._emit_rule(_RULES[Op.MUL], [left, right])
        return self._emit(operator.mul, left, right)

    def _emit_extremum(self, op: Op, left: _Operand, right: _Operand) -> _Operand:
        is_beyond = np.greater if op is Op.MIN else np.less
        if _is_dual(left) == _is_dual(right):
            condition = self._emit(is_beyond, self._get_value(left), self._get_value(right))
            return self._emit_select(condition, right, left)
        limit, dual = sorted((left, right), key=_is_dual)
        return self._emit(functools.partial(_apply_limit, is_beyond), dual, limit, self._use_secant)

    def _emit_select(self, condition: _Operand, if_true: _Operand, if_false: _Operand) -> _Operand:
        if not isinstance(condition, _Register):
            return if_true if condition else if_false
        if _is_dual(if_true) or _is_dual(if_false):
            if_true, if_false = map(self._make_dual, (if_true, if_false))
        return self._emit(np.where, self._get_value(condition), if_true, if_false)

    def _emit_read(self, items: list[_Operand], index: _Operand) -> _Operand:
        if not isinstance(index, _Register):
            return items[int(index)]
        if any(map(_is_dual, items)):
            items = list(map(self._make_dual, items))
        return self._emit(_select_item, self._get_value(index), *items)

    def _emit_rounding(self, function: np.ufunc, operand: _Operand) -> _Operand:
        if not _is_dual(operand):
            return self._emit(function, operand)
        if not operand.is_direct:
            return operand
        return self._emit(functools.partial(_round_if_coarse, function, self._reading_scales), operand)


def _is_dual(operand: _Operand) -> bool:
    return isinstance(operand, _Register) and operand.is_dual


def _add_offset(dual: Floats, offset: Any) -> Floats:
    result = dual.copy()
    result[0] += offset
    return result


def _apply_chain_rule(rule: Rule, are_duals: list[bool], *args: Any) -> Any:
    value, *slopes = rule(*[arg[0] if is_dual else arg for arg, is_dual in zip(args, are_duals, strict=True)])
    terms = [arg * slope for arg, slope, is_dual in zip(args, slopes, are_duals, strict=True) if is_dual]
    if not terms:
        return value
    result = sum(terms[1:], terms[0])
    result[0] = value
    return result


def _apply_limit(is_beyond: np.ufunc, dual: Floats, limit: Any, use_secant: Mask | None) -> Floats:
    is_saturated = is_beyond(dual[0], limit)
    if not np.count_nonzero(is_saturated):
        return dual
    slope = 0.0 if use_secant is None else use_secant * np.nan_to_num(limit / dual[0]).clip(0.0, 1.0)
    result: Floats = dual * np.where(is_saturated, slope, 1.0)
    result[0] = np.where(is_saturated, limit, dual[0])
    return result


def _select_item(index: Floats, *items: Any) -> Floats:
    *arrays, indices = np.broadcast_arrays(*items, np.nan_to_num(index).clip(0, len(items) - 1).astype(np.intp))
    item: Floats = np.take_along_axis(np.array(arrays), indices[None], axis=0)[0]
    return item


def _round_if_coarse(function: np.ufunc, reading_scales: Floats, dual: Floats) -> Floats:
    step_counts = reading_scales @ abs(dual[-len(reading_scales) :])
    is_coarse = (step_counts > 0) & (step_counts < _MIN_QUANTIZER_STEPS)
    result: Floats = dual * ~is_coarse
    result[0] = np.where(is_coarse, function(dual[0]), dual[0])
    return result
