"""A quantized controller: its integer Program, its float interface, and the pruning of its zero weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.arrays import Floats
from evoctl.contract import ACTION, BAD_INPUT, OBSERVATION, Contract, get_fallback_actions, has_signature
from evoctl.errors import InputError
from evoctl.graph import (
    FLOAT,
    INT,
    Array,
    Node,
    Op,
    Program,
    Signal,
    Tracer,
    Type,
    Value,
    convert,
    define_function,
    where,
)
from evoctl.graph import node as nodes
from evoctl.graph.counters import MAX_EXACT_BITS, reduce_count
from evoctl.graph.functions import are_all_finite, rint
from evoctl.graph.intervals import OverflowAnalysis
from evoctl.graph.ops import TO_INT_LIMITS
from evoctl.graph.passes import rewrite, sort_topologically
from evoctl.graph.program import split_by_table
from evoctl.graph.serialization import dump_program, load_program
from evoctl.validation import JsonNode

WEIGHT_TYPES = {"int16": Type.INT16, "int8": Type.INT8}


@define_function("quantise")
def quantize_reading(reading: Value, scale: Value) -> Value:
    """Return `reading * scale` as an int32, rounded half away from zero and saturated."""
    return convert(reading * scale + where(reading < 0, -0.5, 0.5), INT)


def _quantize_count(reading: Value) -> Value:
    """Return an int32 with the low bits of a counter's `reading`, which `quantize_reading` would not preserve."""
    return convert(rint(reduce_count(reading, 2.0**MAX_EXACT_BITS)), INT)


@dataclass(frozen=True, eq=False)
class QuantizedProgram:
    """An integer Program that cannot overflow, and its scales, which are in counts per unit and exact in float32."""

    precision: str
    program: Program  # from counts to counts
    input_scales: tuple[float, ...]
    output_scales: tuple[float, ...]
    weight_bits: tuple[int, ...]  # each weight's resolution is 2**-bits
    counter_indices: tuple[int, ...] = ()  # of the inputs that are counters, as in the contract; their scale is 1

    def __post_init__(self) -> None:
        program = self.program
        scales = np.array([*self.input_scales, *self.output_scales])
        if (
            self.precision not in WEIGHT_TYPES
            or not has_signature(program, (INT, len(self.input_scales)), (INT, len(self.output_scales)))
            or program.guards
            or len(self.weight_bits) != program.weight_count
            or not np.all((scales > 2.0**-100) & (scales < 2.0**100))
        ):
            raise InputError("its scales do not match its integer program, or do not fit float32")
        if OverflowAnalysis(program).overflows:
            raise InputError("its integer arithmetic could overflow")

    @property
    def weight_resolutions(self) -> Floats:
        return np.array([2.0**-bits for bits in self.weight_bits])

    def quantize(self, observations: ArrayLike) -> NDArray[np.int32]:
        """Return the counts to which `step` converts the finite `observations`, of shape (..., input_count)."""
        with np.errstate(over="ignore"):
            readings = np.asarray(observations, np.float32)
            counts = readings * np.array(self.input_scales, np.float32) + np.copysign(np.float32(0.5), readings)
        result = np.asarray(np.nan_to_num(counts).clip(*TO_INT_LIMITS), np.int32)
        result[..., self.counter_indices] = _quantize_count(np.nan_to_num(readings[..., self.counter_indices]))
        return result

    def trace_quantization(self, readings: Sequence[Value]) -> list[Signal]:
        return [
            _quantize_count(reading) if index in self.counter_indices else quantize_reading(reading, scale)
            for index, (reading, scale) in enumerate(zip(readings, self.input_scales, strict=True))
        ]

    def trace_action_quantization(self, actions: Sequence[Signal]) -> list[Signal]:
        return [
            action if action.type is INT else quantize_reading(action, scale)
            for action, scale in zip(actions, self.output_scales, strict=True)
        ]

    def trace_dequantization(self, counts: Sequence[Signal], contract: Contract) -> list[Signal]:
        if contract.is_discrete:
            return list(counts)
        return [convert(count, FLOAT) * (1 / scale) for count, scale in zip(counts, self.output_scales, strict=True)]

    def create_float_program(self, contract: Contract) -> Program:
        """Return the Program in physical units: check the readings, quantize them, step, and dequantize the actions."""
        if (len(self.input_scales), len(self.output_scales)) != (len(contract.inputs), len(contract.outputs)):
            raise InputError(
                f"its scales do not match its inputs and outputs: it has {len(self.input_scales)} and "
                f"{len(self.output_scales)} scales, not {len(contract.inputs)} and {len(contract.outputs)}"
            )
        tracer = Tracer()
        readings = list(tracer.add_input(OBSERVATION, len(contract.inputs)))
        tracer.add_guard(BAD_INPUT, are_all_finite(readings))
        step = tracer.embed_program(self.program, {OBSERVATION: Array.from_values(self.trace_quantization(readings))})
        actions = self.trace_dequantization(step.outputs[ACTION], contract)
        tracer.add_output(ACTION, actions, contract.action_type, get_fallback_actions(contract))
        return tracer.build_program()

    def to_json(self) -> dict[str, Any]:
        scales = {"inputs": self.input_scales, "outputs": self.output_scales, "weight_bits": self.weight_bits}
        return {"precision": self.precision, "scales": scales, "program": dump_program(self.program)}

    @classmethod
    def from_json(cls, data: JsonNode, contract: Contract) -> QuantizedProgram:
        scales = data.get_field("scales")
        program = load_program(data.get_field("program"))
        input_scales, output_scales = (
            tuple(map(JsonNode.as_float, scales.get_field(key).iter_items())) for key in ("inputs", "outputs")
        )
        weight_bits = tuple(map(JsonNode.as_int, scales.get_field("weight_bits").iter_items(program.weight_count)))
        precision = data.get_field("precision").as_str()
        return cls(precision, program, input_scales, output_scales, weight_bits, contract.counter_indices)


def prune_zero_weights(program: Program, weights: Floats) -> tuple[Program, list[int]]:
    """Return the integer `program` without its zero `weights`, and the indices of the remaining weights.

    The actions are unchanged. A table that is read at a variable index is not pruned.
    """
    tables = split_by_table(program, weights)
    weight_indices = split_by_table(program, np.arange(len(weights)))

    def fold_zero(node: Node, args: list[Node]) -> Node | None:
        if node.op is Op.READ and args[0] in tables and args[1].op is Op.CONST:
            is_zero = not tables[args[0]][int(args[1].value)]
        else:
            is_zero = node.op is Op.MUL and any(arg.bounds == (0, 0) for arg in args)
        return nodes.make_const(0, INT) if is_zero else None

    program = _remove_dead_states(program.rewrite(fold_zero))
    reads = [node for node in sort_topologically(program.roots) if node.op is Op.READ]
    live_indices: dict[Node, list[int]] = {}
    for table in tables:
        subscripts = [read.args[1] for read in reads if read.args[0] is table]
        if subscripts and all(subscript.op is Op.CONST for subscript in subscripts):
            live_indices[table] = sorted({int(subscript.value) for subscript in subscripts})
    pruned_tables = {
        table: nodes.make_var(table.name, table.type, len(indices), table.declared_range)
        for table, indices in live_indices.items()
    }

    def renumber_read(node: Node, args: list[Node]) -> Node | None:
        if node.op is not Op.READ or args[0] not in live_indices:
            return None
        index = live_indices[args[0]].index(int(args[1].value))
        return nodes.make_read(pruned_tables[args[0]], nodes.make_const(index, INT))

    roots = iter(rewrite(program.roots, renumber_read))
    actions = tuple(next(roots) for _ in program.outputs[ACTION])
    states = tuple(state._replace(next=next(roots)) for state in program.states)
    weight_tables = tuple(pruned_tables.get(table, table) for table in tables)
    remaining_indices = [
        int(index)
        for table, indices in weight_indices.items()
        for index in indices[live_indices.get(table, slice(None))]
    ]
    return Program(program.inputs, weight_tables, states, {ACTION: actions}), remaining_indices


def _remove_dead_states(program: Program) -> Program:
    """Return `program` without the states that its actions do not depend on."""
    live_states = program.find_state_dependencies(program.outputs[ACTION])
    live_groups = {state.group for state in live_states}
    # A dead element of a live array stays, without an update, so that the other elements keep their indices.
    states = (state if state in live_states else state._replace(next=state.var) for state in program.states)
    return replace(program, states=tuple(state for state in states if state.group in live_groups))
