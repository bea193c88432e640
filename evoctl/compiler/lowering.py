"""Lowering of nodes to LLVM instructions, on vectors with one lane for each rollout.

Loops with long dependency chains are split by loop fission, which changes the order of evaluation but no result.
A CPU's out-of-order window is tens of instructions. It overlaps iterations whose chains are short, but is half idle if
a chain is as long as a neuron with its tanh.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from evoctl.compiler.ir_builder import ELEMENT_TYPES, IrBuilder, Operand, i32, make_literal
from evoctl.graph import BOOL, FLOAT, INT, UINT, Node, Op, Type
from evoctl.graph.node import LoopParts
from evoctl.graph.ops import TO_INT_LIMITS
from evoctl.graph.passes import schedule_blocks

# In cycles. Any other operation counts as 1.
_LATENCIES = {Op.ADD: 3, Op.SUB: 3, Op.MUL: 3, Op.MULADD: 4, Op.DIV: 11, Op.SQRT: 14}
_MIN_STAGE_LATENCY = 7
_MAX_STAGE_LATENCY = 45
_MAX_CUT_SIZE = 2  # values that one stage passes to later stages
_MIN_FISSION_TRIP_COUNT = 4

_COMPARISONS = {
    FLOAT: {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une"},
    INT: {Op.LT: "icmp slt", Op.LE: "icmp sle", Op.EQ: "icmp eq", Op.NE: "icmp ne"},
    UINT: {Op.LT: "icmp ult", Op.LE: "icmp ule", Op.EQ: "icmp eq", Op.NE: "icmp ne"},
}


def _plan_loop_fission(parts: LoopParts, body: Sequence[Node]) -> list[tuple[Node, ...]]:
    """Return, for each stage but the last, the values that it stores in arrays for later stages."""
    if parts.index.trip_count < _MIN_FISSION_TRIP_COUNT or any(node.op in (Op.LOOP, Op.STACK) for node in body):
        return []
    cuts: list[tuple[Node, ...]] = []
    precomputed: list[Node] = []
    while cut := _find_min_cut(_slice_body([*parts.updates, *parts.collected], body, precomputed), precomputed):
        cuts.append(cut)
        precomputed += cut
    return cuts


def _slice_body(results: Iterable[Node], body: Sequence[Node], precomputed: Collection[Node]) -> list[Node]:
    """Return the backward slice of the loop `body` from `results`, which ends at the `precomputed` nodes."""
    required = set(results)
    for node in reversed(body):
        if node in required and node not in precomputed:
            required.update(node.args)
    return [node for node in body if node in required]


def _find_min_cut(body: Sequence[Node], precomputed: Collection[Node]) -> tuple[Node, ...]:
    """Return the fewest values that separate a first stage from the rest of `body`, or () if fission does not help."""
    ready_cycles: dict[Node, int] = {}  # of the nodes that depend on array reads, and not on the previous iteration
    loop_carried: set[Node] = set()
    for node in body:
        if node.op is Op.CARRY or not loop_carried.isdisjoint(node.args):
            loop_carried.add(node)
        elif node in precomputed or (node.op is Op.READ and node.args[1] not in ready_cycles):
            ready_cycles[node] = 0
        elif operand_cycles := [ready_cycles[arg] for arg in node.args if arg in ready_cycles]:
            ready_cycles[node] = max(operand_cycles) + _LATENCIES.get(node.op, 1)

    def find_live_values(cycle: int) -> tuple[Node, ...]:
        pending = (node for node in body if ready_cycles.get(node, math.inf) > cycle)
        return tuple({arg: None for node in pending for arg in node.args if 0 < ready_cycles.get(arg, 0) <= cycle})

    latency = max(ready_cycles.values(), default=0)
    if latency <= _MAX_STAGE_LATENCY:
        return ()
    cycles = range(min(_MAX_STAGE_LATENCY, latency - _MIN_STAGE_LATENCY), _MIN_STAGE_LATENCY, -1)
    cut = min(filter(None, map(find_live_values, cycles)), key=len, default=())
    return cut if len(cut) <= _MAX_CUT_SIZE else ()


class Buffer(NamedTuple):
    """An array in memory: of vectors if `is_varying`, or else of scalars that all lanes share."""

    pointer: Operand
    element_type: str
    is_varying: bool


class Lowering:
    """Emits a graph without calls. The caller first binds each variable in `values` or `arrays`.

    `reserve_memory(length, element_type)` returns the address of a new array of vectors.
    """

    def __init__(
        self,
        builder: IrBuilder,
        roots: Iterable[Node],
        reserve_memory: Callable[[int, str], Operand],
        multiply_add_intrinsic: str,
    ) -> None:
        self.builder = builder
        self.blocks = schedule_blocks(roots)
        self.values: dict[Node, Operand] = {}
        self.arrays: dict[Node, Buffer] = {}
        self._reserve_memory = reserve_memory
        self._multiply_add_intrinsic = multiply_add_intrinsic
        self._loop_results: dict[Node, list[Operand | Buffer]] = {}

    def allocate_buffer(self, length: int, type: Type) -> Buffer:
        element_type = ELEMENT_TYPES[type.widened]
        return Buffer(self._reserve_memory(length, element_type), element_type, is_varying=True)

    def store_element(self, buffer: Buffer, index: Operand, value: Operand) -> None:
        value = self.builder.broadcast(value)
        self.builder.store(value, self.builder.gep(value.type, buffer.pointer, index))

    def load_element(self, buffer: Buffer, index: Operand) -> Operand:
        """Return `buffer[index]`. If `index` varies by lane, gather the elements with one load for each lane."""
        builder = self.builder
        if not index.is_varying:
            type = builder.get_vector_type(buffer.element_type) if buffer.is_varying else buffer.element_type
            return builder.load(type, builder.gep(type, buffer.pointer, index))
        if buffer.is_varying:
            lanes = Operand(index.type, f"<{', '.join(f'i32 {lane}' for lane in range(builder.width))}>")
            index = builder.binary("add", builder.binary("mul", index, i32(builder.width)), lanes)
        pointers = builder.gep(buffer.element_type, buffer.pointer, index)
        result = Operand(builder.get_vector_type(buffer.element_type), "poison")
        for lane in range(builder.width):
            element = builder.load(buffer.element_type, builder.emit("ptr", f"extractelement {pointers}, i32 {lane}"))
            result = builder.emit(result.type, f"insertelement {result}, {element}, i32 {lane}")
        return result

    def test_sign_bit(self, value: Operand) -> Operand:
        """Return an `i1` that is set where the `i32` `value` is negative, as a true mask is."""
        return self.builder.compare("icmp slt", value, i32(0))

    def emit_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op is Op.LOOP:
                self._loop_results[node] = self._emit_loop(LoopParts.from_node(node))
            elif node.op not in (Op.VAR, Op.INDEX, Op.CARRY):
                result = self._emit_node(node)
                if isinstance(result, Buffer):
                    self.arrays[node] = result
                else:
                    self.values[node] = result

    def _emit_node(self, node: Node) -> Operand | Buffer:
        match node.op:
            case Op.CONST:
                return make_literal(node.value, node.type)
            case Op.TABLE:
                name = self.builder.make_unique_name("@table")
                element_type = ELEMENT_TYPES[node.type]
                items = ", ".join(str(make_literal(value, node.type)) for value in node.values)
                self.builder.declarations[f"{name} = private constant [{node.length} x {element_type}] [{items}]"] = (
                    None
                )
                return Buffer(Operand("ptr", name), element_type, is_varying=False)
            case Op.STACK:
                buffer = self.allocate_buffer(node.length, node.type)
                for index, item in enumerate(node.args):
                    self.store_element(buffer, i32(index), self.values[item])
                return buffer
            case Op.READ:
                element = self.load_element(self.arrays[node.args[0]], self.values[node.args[1]])
                return self.builder.cast("sext", element, ELEMENT_TYPES[node.type])
            case Op.RESULT:
                return self._loop_results[node.args[0]][node.position]
        return self._emit_operation(node.op, node.args[0].type, [self.values[arg] for arg in node.args])

    def _emit_loop(self, parts: LoopParts) -> list[Operand | Buffer]:
        body = self.blocks[parts.index]
        precomputed: dict[Node, Buffer] = {}
        for cut in _plan_loop_fission(parts, body) if self.builder.width > 1 else ():
            stage = LoopParts(parts.index, (), (), cut)
            _, buffers = self._emit_stage(stage, _slice_body(cut, body, precomputed), precomputed)
            precomputed.update(zip(cut, buffers, strict=True))
        if precomputed:
            body = _slice_body([*parts.updates, *parts.collected], body, precomputed)
        updates, buffers = self._emit_stage(parts, body, precomputed)
        return [*updates, *buffers]

    def _emit_stage(
        self, parts: LoopParts, body: Sequence[Node], precomputed: Mapping[Node, Buffer]
    ) -> tuple[list[Operand], list[Buffer]]:
        """Emit one loop, which loads the `precomputed` nodes. Return its final carries and its collected arrays."""
        builder = self.builder
        trip_count = parts.index.trip_count
        buffers = [self.allocate_buffer(trip_count, value.type) for value in parts.collected]
        initial = [builder.broadcast(self.values[carry.args[1]]) for carry in parts.carries]
        with builder.loop(i32(trip_count), initial) as loop:
            self.values[parts.index] = loop.index
            self.values.update(zip(parts.carries, loop.carried, strict=True))
            for node in body:
                if node in precomputed:
                    self.values[node] = self.load_element(precomputed[node], loop.index)
            self.emit_nodes(node for node in body if node not in precomputed)
            for buffer, value in zip(buffers, parts.collected, strict=True):
                self.store_element(buffer, loop.index, self.values[value])
            loop.updates = [builder.broadcast(self.values[update]) for update in parts.updates]
        return loop.updates, buffers

    def _emit_operation(self, op: Op, type: Type, args: Sequence[Operand]) -> Operand:
        """Emit the primitive or select `op`. `type` is that of its first operand."""
        builder = self.builder
        a = args[0]
        b = args[-1]
        match op:
            case Op.ADD | Op.SUB | Op.MUL | Op.DIV if type is FLOAT:
                return builder.binary("f" + op, a, b)
            case Op.ADD | Op.SUB | Op.MUL | Op.AND | Op.OR | Op.XOR:
                return builder.binary(op, a, b)
            case Op.DIV:
                return self._divide_integers(a, b)
            case Op.NEG:
                return builder.emit(a.type, f"fneg {a}") if type is FLOAT else builder.binary("sub", i32(0), a)
            case Op.ABS if type is FLOAT:
                return self._call_float_intrinsic("fabs", args)
            case Op.ABS:
                return builder.select(self.test_sign_bit(a), builder.binary("sub", i32(0), a), a)
            case Op.MULADD:
                return self._call_float_intrinsic(self._multiply_add_intrinsic, args)
            case Op.SQRT:
                return self._call_float_intrinsic("sqrt", args)
            case Op.NEGATE_IF_ODD:
                sign = builder.binary("shl", builder.cast("bitcast", b, "i32"), i32(31))
                return builder.cast("bitcast", builder.binary("xor", builder.cast("bitcast", a, "i32"), sign), "float")
            case Op.MIN:
                return builder.select(builder.compare(_COMPARISONS[type][Op.LT], a, b), a, b)
            case Op.MAX:
                return builder.select(builder.compare(_COMPARISONS[type][Op.LT], b, a), a, b)
            case Op.LT | Op.LE | Op.EQ | Op.NE:
                return builder.cast("sext", builder.compare(_COMPARISONS[type][op], a, b), "i32")
            case Op.NOT:
                return builder.binary("xor", a, i32(-1))
            case Op.SHL | Op.SHR:
                instruction = "shl" if op is Op.SHL else "ashr" if type is INT else "lshr"
                return builder.binary(instruction, a, builder.binary("and", b, i32(31)))
            case Op.SELECT:
                return builder.select(self.test_sign_bit(a), *args[1:])
            case Op.TO_FLOAT:
                return builder.cast("sitofp", a, "float")
            case Op.TO_INT if type is FLOAT:
                without_nan = builder.select(builder.compare("fcmp ord", a, a), a, make_literal(0.0, FLOAT))
                return builder.cast("fptosi", self._clamp(without_nan, TO_INT_LIMITS, FLOAT), "i32")
            case Op.TO_INT | Op.TO_UINT:
                return builder.binary("sub", i32(0), a) if type is BOOL else a
            case Op.POW2:
                biased = builder.binary("add", self._clamp(a, (-126, 127), INT), i32(127))
                return builder.cast("bitcast", builder.binary("shl", biased, i32(23)), "float")
            case Op.EXPONENT:
                high_bits = builder.binary("lshr", builder.cast("bitcast", a, "i32"), i32(23))
                return builder.binary("sub", builder.binary("and", high_bits, i32(0xFF)), i32(127))
        raise NotImplementedError(op)

    def _clamp(self, value: Operand, limits: tuple[float, float], type: Type) -> Operand:
        low, high = (make_literal(limit, type) for limit in limits)
        return self._emit_operation(Op.MIN, type, [self._emit_operation(Op.MAX, type, [value, low]), high])

    def _divide_integers(self, a: Operand, b: Operand) -> Operand:
        """Return `a / b`, computed in float64, which is precise enough, has vector division, and never traps."""
        builder = self.builder
        is_zero_divisor = builder.compare("icmp eq", b, i32(0))
        doubles = [builder.cast("sitofp", value, "double") for value in (a, builder.select(is_zero_divisor, i32(1), b))]
        quotient = builder.cast("trunc", builder.cast("fptosi", builder.binary("fdiv", *doubles), "i64"), "i32")
        return builder.select(is_zero_divisor, i32(0), quotient)

    def _call_float_intrinsic(self, name: str, args: Sequence[Operand]) -> Operand:
        args = self.builder.broadcast_operands(*args)
        suffix = f"v{self.builder.width}f32" if args[0].is_varying else "f32"
        return self.builder.call(args[0].type, f"llvm.{name}.{suffix}", *args)
