"""Bumpless transfer: the Program of `reset_from`, which is derived from the Program of a controller's step.

It starts from the reset state, and holds the observation through two phases:

1. Settling. The step is repeated with the applied action in place of its own, and updates only the observers, the
   recurrent states and the previous values.
2. Solving. A bracketing search moves the integrators until the step returns the applied action. It uses no derivative
   and no division, so it is the same for a PID, a network and an integer controller.

A stored Program identifies these states by name only, so the patterns below must match every released name.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.codegen.test_vectors import sample_random_inputs
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.contract import (
    ACTION,
    BAD_INPUT,
    BAD_RESULT,
    OBSERVATION,
    OK,
    Output,
    get_float32_limits,
    get_nominal_range,
)
from evoctl.controllers.controller import Controller
from evoctl.graph import (
    FLOAT,
    INT,
    Array,
    Interval,
    Node,
    Op,
    Program,
    Signal,
    Type,
    Value,
    clip,
    convert,
    get_definition,
    minimum,
    scan,
    set_name_hint,
    where,
)
from evoctl.graph.functions import are_all_finite, flush_to_zero
from evoctl.graph.intervals import OverflowAnalysis
from evoctl.graph.node import make_primitive, make_var
from evoctl.graph.passes import sort_topologically, substitute
from evoctl.graph.program import Guard, State
from evoctl.graph.tracing import as_node
from evoctl.linear.differentiation import DifferentiableProgram
from evoctl.quantization.fixed_point import INT16_MAX, INT32_MAX, FixedPoint, clamp_counts, requantize
from evoctl.quantization.integer_functions import mul_high
from evoctl.quantization.ranges import Feedback, classify_feedback
from evoctl.rollouts.policy import compile_policy

_INTEGRATOR_NAME = re.compile(r"(\w+_)?integral")
_SETTLED_NAME = re.compile(r"previous\d+|estimate\d+|actuator\d+_\w+|memory\[\d+\]")
_INPUT_STATE_NAME = re.compile(r"input\d+_\w+")  # a rate starts without a kick from the reset state
_KALMAN_TABLE_PREFIX = "kalman_"
_DISTURBANCE_HINT_SUFFIX = "_disturbance_estimate"

_MAX_SETTLING_STEPS = 256
# An unstable plant cannot hold a reading, and its observer would attribute a long hold to a large disturbance.
_UNSTABLE_SETTLING_STEPS = 16
_MAX_SETTLING_GROWTH = 4.0  # of a mode in _MAX_SETTLING_STEPS; a model with a faster one counts as unstable
_SETTLING_TOLERANCE = 1e-3  # of the distance that a state travels
_PROBE_COUNT = 8
_PROBE_AMPLITUDES = (0.0, 0.001, 0.03, 1.0)  # of the observations at which slopes are measured, in nominal ranges
_PERTURBATION_COUNT = 56  # powers of two, below an integrator's limit
_UNBOUNDED_INTEGRATOR_LIMIT = 2.0**24
_MIN_RESPONSE = 1 / 64  # of half an output's range; a smaller change is too coarse in integers to give a slope
_MIN_SINGULAR_VALUE = 1e-3  # of the normalized Jacobian; below it, an output has no integrator of its own

_INITIAL_STEP = 1 / 16  # of a search, in half ranges of the output
_SEARCH_STEPS = 48  # enough for 14 doublings of the initial step, and then for halving it to 2**-20 of that
_SWEEP_COUNT = 6  # over outputs that share integrators
_MAX_COUNT_STEP = 2**29


class _Search(NamedTuple):
    """A line search that matches one action. At the probed points, `direction` increases only that action."""

    output_index: int
    direction: tuple[float, ...]  # the change of each integrator that moves the action by half its range


@dataclass(frozen=True)
class TransferPlan:
    """The constants of a controller's `reset_from`. States are named as in its core Program."""

    action_limits: tuple[Interval, ...]  # in the core Program's units
    settled_names: tuple[str, ...]
    settling_steps: int
    integrator_names: tuple[str, ...]
    searches: tuple[_Search, ...]


@functools.lru_cache(maxsize=4)
def plan_transfer(controller: Controller) -> TransferPlan:
    """Return the plan for `controller`, whose step counts and directions are measured on its compiled step."""
    program = controller.core_program
    outputs = controller.contract.outputs
    scales = controller.quantized.output_scales if controller.quantized else [1.0] * len(outputs)
    is_integer = program.outputs[ACTION][0].type is INT
    limits = tuple(_get_action_limits(output, scale, is_integer) for output, scale in zip(outputs, scales, strict=True))
    tracking = _create_tracking_program(program, limits)
    settled = [state for state in tracking.states if _is_settled(state, tracking)]
    integrators = _find_integrators(program)
    half_ranges = np.array([get_nominal_range(replace(output, levels=()))[1] for output in outputs]) * scales
    return TransferPlan(
        limits,
        tuple(state.var.name for state in settled),
        _measure_settling_steps(controller, tracking, settled, scales) if settled else 0,
        tuple(var.name for var in integrators),
        _plan_searches(controller, integrators, half_ranges) if integrators else (),
    )


def trace_reset_from(program: Program, plan: TransferPlan) -> Program:
    """Return the Program whose next state is that of `reset_from`. It has the inputs `obs` and `act`, and no output.

    `program` is the core Program for which `plan` was made, or an equivalent one. The result shares its variables.
    """
    tracking = _create_tracking_program(program, plan.action_limits)
    values = {state.var: state.initial for state in program.states}
    if settled := [state for state in tracking.states if state.var.name in plan.settled_names]:
        values |= _trace_settling(settled, values, plan.settling_steps)
    if plan.searches:
        integrators = [state.var for state in program.states if state.var.name in plan.integrator_names]
        targets = _limit_actions(Array(tracking.inputs[1]), plan.action_limits)
        values |= _trace_searches(program.outputs[ACTION], targets, integrators, values, plan.searches)
    checked_values = {
        BAD_INPUT: [value for array in tracking.inputs for value in Array(array)],
        BAD_RESULT: [Signal(value) for value in values.values() if value.op is not Op.CONST],
    }
    guards = tuple(
        Guard(status, are_all_finite(floats).node)
        for status, signals in checked_values.items()
        if (floats := [signal for signal in signals if signal.type is FLOAT])
    )
    states = tuple(state._replace(next=values[state.var]) for state in program.states)
    return Program(tracking.inputs, program.weights, states, {}, guards).rewrite(_simplify_negation)


def _simplify_negation(node: Node, args: list[Node]) -> Node | None:
    """Return -x for the integer 0 - x, which a state's initial value produces and MISRA counts as dead code."""
    is_negation = node.op is Op.SUB and node.type is INT and args[0].bounds == (0, 0)
    return make_primitive(Op.NEG, args[1]) if is_negation else None


# The roles of the states


def _find_integrators(program: Program) -> list[Node]:
    """Return the states that are integrals, or an LQR's estimates of the disturbance at an actuator."""
    # The update of such an estimate adds the innovations, which are named, to its state.
    estimates = [node for node in sort_topologically(program.roots) if node.name.endswith(_DISTURBANCE_HINT_SUFFIX)]
    operands: set[Node] = set()
    pending = [arg for node in estimates for arg in node.args]
    while pending:
        node = pending.pop()
        pending += () if node.name or node in operands else node.args
        operands.add(node)
    return [
        var
        for var, _, _ in program.states
        if _INTEGRATOR_NAME.fullmatch(var.name) or (var in operands and _SETTLED_NAME.fullmatch(var.name))
    ]


def _is_settled(state: State, tracking: Program) -> bool:
    """Return whether `state` converges while the inputs are held. A user's Memory with feedback may be a timer."""
    name = state.var.name
    if _INPUT_STATE_NAME.fullmatch(name) or _INTEGRATOR_NAME.fullmatch(name):
        return False
    return bool(_SETTLED_NAME.fullmatch(name)) or classify_feedback(state, tracking) is Feedback.NONE


def _get_only_variable_operand(node: Node) -> Node | None:
    operands = [arg for arg in node.args if arg.op is not Op.CONST]
    return operands[0] if len(operands) == 1 else None


# Settling


def _get_action_limits(output: Output, scale: float, is_integer: bool) -> Interval:
    low, high = get_float32_limits(output)
    if not is_integer:
        return low, high
    max_count = INT32_MAX >> 1  # the difference of two actions must not overflow
    return math.ceil(max(low * scale, -max_count)), math.floor(min(high * scale, max_count))


def _limit_actions(actions: Sequence[Signal], limits: Sequence[Interval]) -> list[Signal]:
    return [
        set_name_hint(clip(action, *bounds), "applied_action") for action, bounds in zip(actions, limits, strict=True)
    ]


def _create_tracking_program(program: Program, action_limits: Sequence[Interval]) -> Program:
    """Return the state update of `program`, with the new input `act` in place of its own actions."""
    actions = program.outputs[ACTION]
    applied = make_var(ACTION, actions[0].type, len(actions))
    analysis = OverflowAnalysis(program)
    replacements = {
        node: value.node
        for action, target in zip(actions, _limit_actions(Array(applied), action_limits), strict=True)
        for node, value in _invert_output_scaling(action, target, analysis)
    }
    next_values = substitute([state.next for state in program.states], replacements)
    states = tuple(state._replace(next=value) for state, value in zip(program.states, next_values, strict=True))
    return Program((*program.inputs, applied), program.weights, states, {})


def _invert_output_scaling(action: Node, target: Signal, analysis: OverflowAnalysis) -> Iterator[tuple[Node, Signal]]:
    """Yield `action` and each node from which limits and scaling compute it, with the value that gives `target`.

    In integers, a state reads one of these nodes, which has a finer resolution than the output.
    """
    node: Node | None = action
    gain = 1.0  # from `node` to `action`
    while node and node.args and node.op is not Op.READ and gain:
        if node.type is FLOAT:
            yield node, target * (1 / gain)
        else:
            yield node, requantize(FixedPoint(convert(target, INT), 1 / gain), 1.0, *analysis.get_bounds(node))
        operand = _get_only_variable_operand(node)
        if operand is None or operand.type not in (node.type, INT):
            return
        gain *= _get_gain(node)
        node = operand


def _get_gain(node: Node) -> float:
    """Return the slope of `node` in its only variable operand, or 0 unless it is a limit or an integer scaling."""
    if node.op in (Op.MIN, Op.MAX, Op.TO_FLOAT):
        return 1.0
    if node.type is INT and node.op is Op.NEG:
        return -1.0
    if node.type is not INT or node.args[-1].op is not Op.CONST:
        return 0.0
    constant = node.args[-1].value
    if get_definition(node) is mul_high:
        return constant / 2**16
    return 0.5 ** (int(constant) & 31) if node.op is Op.SHR else constant if node.op is Op.MUL else 0.0


def _limit_state(var: Node, value: Signal) -> Signal:
    """Return `value` within the range of an integer state `var`, for which the step is proven not to overflow."""
    return clamp_counts(value, *map(int, var.declared_range)) if var.type is INT and var.declared_range else value


def _trace_settling(settled: Sequence[State], values: Mapping[Node, Node], step_count: int) -> dict[Node, Node]:
    """Return the `settled` states of a tracking Program after `step_count` steps from `values`."""

    def bind_states(carried: Sequence[Signal]) -> dict[Node, Node]:
        return {
            state.var: _limit_state(state.var, set_name_hint(value, state.var.name)).node
            for state, value in zip(settled, carried, strict=True)
        }

    def run_step(_: Signal, carried: list[Signal]) -> tuple[list[Value], list[Value]]:
        return list(map(Signal, substitute([state.next for state in settled], {**values, **bind_states(carried)}))), []

    return bind_states(scan(step_count, run_step, [Signal(values[state.var]) for state in settled])[0])


def _measure_settling_steps(
    controller: Controller, tracking: Program, settled: Sequence[State], action_scales: Sequence[float]
) -> int:
    """Return the smallest power of two of steps after which the `settled` states have converged on sample inputs."""
    generator = np.random.default_rng(0)
    observations = controller.to_core_inputs(sample_random_inputs(controller.contract, generator, _PROBE_COUNT, 0.1))
    centers, half_ranges = np.transpose(
        [get_nominal_range(replace(output, levels=())) for output in controller.contract.outputs]
    )
    actions = (centers + half_ranges * generator.uniform(-1, 1, (_PROBE_COUNT, len(centers)))) * action_scales
    states = tuple(state if state in settled else state._replace(next=state.var) for state in tracking.states)
    kernel = CpuKernel(replace(tracking, states=states), dict.fromkeys((OBSERVATION, ACTION), BatchAxis.ROLLOUT))
    inputs = {OBSERVATION: observations, ACTION: actions}
    job = CpuJob(kernel, controller.weights[None], _PROBE_COUNT, inputs)
    step_counts = [0, *(2**power for power in range(_MAX_SETTLING_STEPS.bit_length()))]
    history = []
    for step_count in step_counts:
        job.run(step_count - job.step_count)
        history.append(np.array([job.get_state(state.var.name) for state in settled], float))
    distances = np.nan_to_num(abs(history - history[-1])).max(axis=2)
    has_converged = (distances <= _SETTLING_TOLERANCE * distances.max(axis=0)).all(axis=1)
    step_count = step_counts[1 + int(has_converged[1:].argmax())]
    return min(step_count, _UNSTABLE_SETTLING_STEPS) if _has_unstable_model(controller) else step_count


def _has_unstable_model(controller: Controller) -> bool:
    """Return whether the model in an LQR's observer has a mode that grows exponentially. An integrator has none."""
    if not any(table.name.startswith(_KALMAN_TABLE_PREFIX) for table in controller.program.weights):
        return False
    # With zero weights there is no feedback and no measurement update, so the step's Jacobian has the model's poles.
    step = DifferentiableProgram(controller.program, np.ones(len(controller.contract.inputs)))
    with np.errstate(all="ignore"):
        _, (jacobian,) = step.evaluate(np.zeros((1, len(controller.weights))), np.zeros((1, step.jacobian_shape[1])))
    poles = np.linalg.eigvals(np.nan_to_num(jacobian[: step.state_count, : step.state_count]))
    return bool((abs(poles) > _MAX_SETTLING_GROWTH ** (1 / _MAX_SETTLING_STEPS)).any())


# Solving


def _measure_slopes(controller: Controller, integrator: Node, half_ranges: Floats) -> tuple[Floats, bool]:
    """Return the slope of each action in `integrator`, in half ranges, and whether any takes both signs.

    Saturation can only reduce a secant, so the steepest one is used, at the smallest amplitude that has a response.
    """
    generator = np.random.default_rng(0)
    rows = [sample_random_inputs(controller.contract, generator, _PROBE_COUNT, size) for size in _PROBE_AMPLITUDES]
    limit = min(max(map(abs, integrator.declared_range or [math.inf])), INT32_MAX >> 1)
    limit = min(limit, _UNBOUNDED_INTEGRATOR_LIMIT) if integrator.type is FLOAT else limit
    magnitudes = limit * 0.5 ** np.arange(_PERTURBATION_COUNT)
    values = np.concatenate([[0], magnitudes, -magnitudes])
    values = np.unique(values.clip(*integrator.declared_range or (None, None)).astype(integrator.type))
    observations = controller.to_core_inputs(np.vstack(rows)).repeat(len(values), axis=0)
    kernel = compile_policy(controller.core_program)
    job = CpuJob(kernel, controller.weights[None], len(observations), {OBSERVATION: observations})
    job.run(0)
    job.get_state(integrator.name)[:] = np.resize(values, len(observations))
    job.run(1)
    actions = np.where(job.get_output("status")[0] == OK, job.get_output(ACTION)[0], np.nan) / half_ranges
    actions = actions.reshape(len(rows), _PROBE_COUNT, len(values), -1)
    origin = int(abs(values).argmin())
    responses = np.nan_to_num(np.delete(actions - actions[:, :, origin, None], origin, axis=2))
    is_significant = abs(responses) >= np.minimum(_MIN_RESPONSE, abs(responses).max(axis=(0, 1, 2)) / 2)
    secants = is_significant * responses / np.delete(values.astype(float) - values[origin], origin)[:, None]
    slopes = np.zeros(len(half_ranges))
    for group in secants.reshape(len(rows), -1, len(half_ranges)):
        steepest = np.take_along_axis(group, abs(group).argmax(axis=0, keepdims=True), axis=0)[0]
        slopes = np.where(slopes != 0, slopes, steepest)
    return slopes, bool((secants * slopes < 0).any())


def _plan_searches(controller: Controller, integrators: Sequence[Node], half_ranges: Floats) -> tuple[_Search, ...]:
    """Return the searches that match as many actions as `integrators` can set independently."""
    columns, sign_changes = zip(*(_measure_slopes(controller, var, half_ranges) for var in integrators), strict=True)
    jacobian = np.transpose(columns)
    column_scales = np.array([1 / (abs(column).max() or 1.0) for column in columns])
    jacobian = jacobian * column_scales
    output_indices: list[int] = []
    for index in np.argsort(-abs(jacobian).max(axis=1).round(6), kind="stable").tolist():
        if np.linalg.matrix_rank(jacobian[[*output_indices, index]], _MIN_SINGULAR_VALUE) > len(output_indices):
            output_indices.append(index)
    if not output_indices:
        return ()
    jacobian = jacobian[output_indices]
    searches = []
    for index, column in zip(output_indices, np.linalg.pinv(jacobian).T, strict=True):
        # Rounding keeps the last bits of the linear algebra library out of the export.
        quantum = 2.0 ** (math.frexp(1.01 * abs(column).max())[1] - 16)
        searches.append(_Search(index, tuple((np.rint(column / quantum) * quantum * column_scales).tolist())))
    if any(sign_changes):  # a network may respond in the opposite direction, and a failed search changes nothing
        searches += [_Search(index, tuple(-value for value in direction)) for index, direction in searches]
    is_coupled = (np.count_nonzero(jacobian, axis=0) > 1).any()
    return tuple(searches * (_SWEEP_COUNT if is_coupled else 1))


def _trace_searches(
    actions: Sequence[Node],
    targets: Sequence[Signal],
    integrators: Sequence[Node],
    values: Mapping[Node, Node],
    searches: Sequence[_Search],
) -> dict[Node, Node]:
    """Return the `integrators` after `searches`, which start from the state `values`."""
    directions = np.array([search.direction for search in searches])
    table: NDArray[Any] = directions.astype(np.float32)
    initial_steps: list[float] = [_INITIAL_STEP] * len(searches)
    if integrators[0].type is INT:  # the distance is in counts, and the direction is Q15
        magnitudes = abs(directions).max(axis=1)
        table = np.rint(directions / magnitudes[:, None] * INT16_MAX).astype(int)
        initial_steps = [2 ** int(np.clip(math.frexp(_INITIAL_STEP * size)[1], 1, 29)) for size in magnitudes]

    def run_search(index: Signal, origin: list[Signal]) -> tuple[list[Value], list[Value]]:
        direction = [_look_up(column, index, "search_directions") for column in table.T.tolist()]
        output_index = _look_up([search.output_index for search in searches], index, "search_outputs")
        target = set_name_hint(Array.from_values(targets)[output_index], "target")

        def move_integrators(distance: Signal) -> dict[Node, Node]:
            return {
                var: _move_state(var, start, distance, rate)
                for var, start, rate in zip(integrators, origin, direction, strict=True)
            }

        def compute_error(distance: Signal) -> Signal:
            nodes = substitute(actions, {**values, **move_integrators(distance)})
            error: Signal = target - Array.from_values(map(Signal, nodes))[output_index]
            return error

        distance = _trace_line_search(compute_error, _look_up(initial_steps, index, "search_steps"), target.type)
        return list(map(Signal, move_integrators(distance).values())), []

    results, _ = scan(len(searches), run_search, [Signal(values[var]) for var in integrators])
    return {var: result.node for var, result in zip(integrators, results, strict=True)}


def _look_up(constants: Sequence[float], index: Signal, name: str) -> Signal:
    """Return element `index` of `constants`, without a table if all are equal."""
    if len(set(constants)) == 1:
        return Signal(as_node(constants[0]))
    element: Signal = set_name_hint(Array.from_values(constants), name)[index]
    return element


def _move_state(var: Node, start: Signal, distance: Signal, rate: Signal) -> Node:
    """Return `start` plus `distance` times `rate`, within the range of `var`."""
    if var.type is FLOAT:
        return as_node(flush_to_zero(clip(start + distance * rate, *var.declared_range or (None, None))))
    change = mul_high(clamp_counts(distance, -(INT32_MAX >> 1), INT32_MAX >> 1), rate) * 2
    return _limit_state(var, _limit_state(var, start) + change).node


def _trace_line_search(compute_error: Callable[[Signal], Signal], initial_step: Signal, error_type: Type) -> Signal:
    """Return the distance from 0 at which the decreasing `compute_error` is smallest in magnitude.

    The step doubles until it brackets the root, and then halves. Where the action saturates at its target, the result
    is the nearest such distance, so the integrator does not start wound up. For the same reason, the result is 0
    unless some distance halves the error.
    """
    is_integer = initial_step.type is INT

    def halve(value: Signal) -> Value:
        return value >> 1 if value.type is INT else value * 0.5

    def run_iteration(_: Signal, carried: list[Signal]) -> tuple[list[Value], list[Value]]:
        names = ("distance", "step_size", "sign", "is_bracketed", "best_distance", "best_error")
        distance, step, sign, is_bracketed, best_distance, best_error = map(set_name_hint, carried, names, strict=True)
        error = set_name_hint(compute_error(distance), "error")
        error_sign = where(error > 0, 1, where(error < 0, -1, 0))
        best_error = where(sign == 0, halve(abs(error)), best_error)
        sign = where(sign == 0, error_sign, sign)
        has_crossed = set_name_hint((error_sign != sign) | (sign == 0), "has_crossed")
        is_better = set_name_hint((abs(error) < best_error) | (has_crossed & (abs(error) <= best_error)), "is_better")
        is_bracketed = is_bracketed | has_crossed
        step = where(is_bracketed, halve(step), minimum(step, _MAX_COUNT_STEP >> 1) * 2)
        next_distance = distance + step * where(has_crossed, -sign, sign)
        if is_integer:
            next_distance = clamp_counts(next_distance, -(INT32_MAX >> 1), INT32_MAX >> 1)
        best = (where(is_better, distance, best_distance), where(is_better, abs(error), best_error))
        return [next_distance, step, sign, is_bracketed, *best], []

    zero = 0 if is_integer else 0.0
    initial = [zero, halve(initial_step), 0, False, zero, 0 if error_type is INT else 0.0]
    return scan(_SEARCH_STEPS, run_iteration, initial)[0][4]
