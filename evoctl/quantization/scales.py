"""Quantization of a controller: the resolutions of its inputs, weights and outputs, which are fixed before training."""

import math
from collections.abc import Sequence

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import (
    ACTION,
    OBSERVATION,
    Contract,
    Input,
    Output,
    get_float32_limits,
    get_nominal_range,
    get_rate_scale,
    is_stochastic,
)
from evoctl.errors import InputError
from evoctl.graph import INT, Array, Interval, Node, Op, Program, Signal
from evoctl.graph.functions import is_periodic_call
from evoctl.graph.ops import TYPE_BOUNDS, UNBOUNDED
from evoctl.graph.passes import sort_topologically
from evoctl.graph.program import split_by_table
from evoctl.quantization.convert import Converter, finalize_program, make_bounded_var, prepare_program
from evoctl.quantization.fixed_point import INT32_MAX, FixedPoint, Real, floor_power_of_two, requantize
from evoctl.quantization.program import WEIGHT_TYPES, QuantizedProgram
from evoctl.quantization.ranges import compute_ranges
from evoctl.quantization.rules import HEADROOM, QuantizationError

_MIN_INPUT_COUNTS = 2**16  # in half of an input's nominal range
_MAX_INPUT_COUNTS = 2**20  # in the same half; int32 then holds a thousand times the range
_MIN_DIFFERENCE_COUNTS = 2**12  # in an input's nominal change per step
_MIN_OUTPUT_COUNTS = 2**14  # in half of an output's range

# int16 leaves one bit unused, so that the products of a small layer can be summed without shifting each.
_MAX_WEIGHT_COUNTS = {"int16": 2**14 - 1, "int8": 2**7 - 1}


def quantize_program(source: Program, contract: Contract, precision: str, max_magnitudes: Floats) -> QuantizedProgram:
    """Return the integer form of `source`, in which each weight can represent its entry in `max_magnitudes`."""
    if is_stochastic(source):
        raise QuantizationError("it samples its actions. Use linear, which selects the most probable action")
    source = prepare_program(source)
    reads = [node for node in sort_topologically(source.roots) if node.op is Op.READ]

    sources: dict[Node, FixedPoint] = {}
    observation = make_bounded_var(OBSERVATION, INT, len(contract.inputs), TYPE_BOUNDS[INT])
    angle_indices = _find_angle_inputs(source)
    input_resolutions = [
        _select_input_resolution(input, contract, is_angle=index in angle_indices)
        for index, input in enumerate(contract.inputs)
    ]
    for read in reads:
        if read.args[0] in source.inputs:
            index = int(read.args[1].value)
            saturation_range = _get_saturation_range(contract.inputs[index])
            sources[read] = FixedPoint(Array(observation)[index], input_resolutions[index], saturation_range)

    tables = []
    weight_bits = []
    for table, magnitudes in split_by_table(source, max_magnitudes).items():
        table_reads = [read for read in reads if read.args[0] is table]
        integer_table, resolutions = _quantize_table(table, table_reads, magnitudes, precision, sources)
        tables.append(integer_table)
        weight_bits += [-round(math.log2(resolution)) for resolution in resolutions]

    ranges = compute_ranges(source, {node: x.range for node, x in sources.items()})
    converter = Converter(source, ranges, sources)
    actions = []
    output_resolutions = []
    for node, output in zip(source.outputs[ACTION], contract.outputs, strict=True):
        resolution = 1.0 if output.discrete else _select_output_resolution(output, ranges[node])
        value = converter.convert_root(node)
        actions.append(value if contract.is_discrete else _quantize_action(value, output, resolution))
        output_resolutions.append(resolution)

    states = converter.convert_states()
    program = finalize_program(Program((observation,), tuple(tables), states, {ACTION: tuple(actions)}))
    scales = (_to_scales(input_resolutions), _to_scales(output_resolutions))
    try:
        return QuantizedProgram(precision, program, *scales, tuple(weight_bits), contract.counter_indices)
    except InputError as error:
        raise QuantizationError(f"{error}. Limit the values that it computes with np.clip") from error


def _to_scales(resolutions: Sequence[float]) -> tuple[float, ...]:
    return tuple(float(np.float32(1 / resolution)) for resolution in resolutions)


def _find_angle_inputs(program: Program) -> set[int]:
    """Return the indices of the inputs that reach a periodic function through additions only.

    These get a power of two counts per turn, so wrapping is a bit mask and the count may roll over.
    """
    pending = [node.args[0] for node in sort_topologically(program.roots) if is_periodic_call(node)]
    indices = set()
    while pending:
        node = pending.pop()
        if node.op in (Op.ADD, Op.SUB, Op.NEG):
            pending += node.args
        elif node.op is Op.READ and node.args[0] in program.inputs:
            indices.add(int(node.args[1].value))
    return indices


def _get_saturation_range(input: Input) -> Interval:
    margin = (HEADROOM - 1) * (input.high - input.low) / 2
    return input.low - margin, input.high + margin


def _select_input_resolution(input: Input, contract: Contract, *, is_angle: bool) -> float:
    if input.flag or input.counter_bits:
        return 1.0
    half_range = min((input.high - input.low) / 2 or 1.0, math.pi if is_angle else math.inf)
    resolution = half_range / _MIN_INPUT_COUNTS
    if input.get_feature("rate"):
        resolution = min(resolution, get_rate_scale(contract, input) * contract.dt / _MIN_DIFFERENCE_COUNTS)
    min_resolution = max(half_range / _MAX_INPUT_COUNTS, 4 * max(map(abs, _get_saturation_range(input))) / INT32_MAX)
    unit = math.tau if is_angle else 1.0
    return unit * floor_power_of_two(max(resolution, min_resolution) / unit)


def _quantize_table(
    table: Node, reads: list[Node], max_magnitudes: Floats, precision: str, sources: dict[Node, FixedPoint]
) -> tuple[Node, Floats]:
    """Return the integer variable for the weights `table` and each weight's resolution, and add it to `sources`.

    The weights share one resolution, except those that are much smaller than the largest, if no loop reads the table.
    """
    max_count = _MAX_WEIGHT_COUNTS[precision]
    resolutions = 2.0 ** np.ceil(np.log2(np.maximum(max_magnitudes, 2.0**-60) / (max_count + 1)))
    has_variable_index = any(read.args[1].op is not Op.CONST for read in reads)
    resolutions[has_variable_index | (resolutions > resolutions.max() / (max_count // 1024 + 1))] = resolutions.max()
    low, high = table.declared_range or UNBOUNDED
    low_counts = np.ceil(low / resolutions).clip(-max_count, max_count)
    high_counts = np.floor(high / resolutions).clip(-max_count, max_count)
    if (low_counts > high_counts).any():
        raise QuantizationError(
            f"the range of '{table.name}', [{low:.8g}, {high:.8g}], is narrower than one count "
            f"({resolutions.max():g}). Tune an offset from a constant instead"
        )
    bounds = (int(low_counts.min()), int(high_counts.max()))
    integer_table = make_bounded_var(table.name, WEIGHT_TYPES[precision], table.length, bounds)

    def make_weight(counts: Signal, index: int) -> FixedPoint:
        resolution = float(resolutions[index])
        return FixedPoint(counts, resolution, (bounds[0] * resolution, bounds[1] * resolution))

    if has_variable_index:
        sources[table] = make_weight(Signal(integer_table), 0)
    else:
        for read in reads:
            index = int(read.args[1].value)
            sources[read] = make_weight(Array(integer_table)[index], index)
    return integer_table, resolutions


def _select_output_resolution(output: Output, value_range: Interval) -> float:
    if output.whole:
        return 1.0
    magnitude = max(*map(abs, value_range), 2.0**-60)
    min_resolution = 4 * magnitude / INT32_MAX
    if math.isinf(output.high - output.low):
        return floor_power_of_two(min_resolution)
    return floor_power_of_two(max(min(get_nominal_range(output)[1], magnitude) / _MIN_OUTPUT_COUNTS, min_resolution))


def _quantize_action(value: Real, output: Output, resolution: float) -> Node:
    """Return the counts of `value` at `resolution`, saturated at the limits of `output`, which are rounded inward."""
    low, high = (min(max(limit / resolution, -INT32_MAX), INT32_MAX) for limit in get_float32_limits(output))
    return requantize(value, resolution, math.ceil(low), math.floor(high)).node
