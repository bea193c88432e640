"""Tracing of a plant's episode into an open-loop Program, with the input `act` and the output `obs`.

Two analyses complete the Program: which variables need compensated arithmetic, and whether the readings need the
controller's input guards.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from evoctl.compiler.fast_math import apply_fast_math
from evoctl.contract import ACTION, OBSERVATION
from evoctl.errors import InputError
from evoctl.graph import (
    BOOL,
    FLOAT,
    INT,
    UINT,
    Interval,
    Node,
    Op,
    Program,
    Signal,
    Tracer,
    Type,
    Value,
    clip,
    functions,
    get_definition,
    where,
)
from evoctl.graph.cache import cache_by_program
from evoctl.graph.compensation import compensate_rounding
from evoctl.graph.intervals import compute_episode_bounds
from evoctl.graph.node import limit_node_count, make_const, make_primitive
from evoctl.graph.passes import check_integer_arithmetic, get_value_sources, sort_topologically
from evoctl.graph.tracing import as_node, explain_vector_errors, keep_zero_terms
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import ENGAGE_STEP
from evoctl.plants.time_functions import trace_time

# The Program's inputs, besides the action.
SAMPLES = "draws"
KEY = "key"
STEP = "step"
# The states that hold an episode's result. The plant's states are numbered, so their names cannot collide with these.
ALIVE = "alive"
RETURN = "total"  # minus the sum of the costs
LIVE_STEPS = "live_steps"
SUCCESS = "success"
SCORE = "score"
_RESULT_STATES = (ALIVE, RETURN, LIVE_STEPS, SUCCESS, SCORE)
# An output that marks a plant whose readings need the controller's input guards.
NEEDS_INPUT_GUARDS = "needs_input_guards"
# An output of a stressed plant: whether the controller is reset before this step.
RESETS_CONTROLLER = "resets_controller"

# Each update rounds a variable by up to 2**-24 of its magnitude. At this ratio of magnitude to increment, that is an
# error of 0.05% in its rate.
MAX_MAGNITUDE_RATIO = 2**13
# In a longer episode, the rounding errors of any variable can add up to 1% of its magnitude.
_MAX_UNCOMPENSATED_STEPS = 2**17
_PROBE_EPISODE_COUNT = 16
_PROBE_STEP_COUNT = 6

_MIN_SENTINEL = 1e3  # a larger constant that replaces a value may mean "out of range"


def trace_episode(simulation: Simulation) -> Program:
    """Return one step of `simulation` as a Program, with compensated arithmetic where float32 does not suffice."""
    episode, state_names = _trace_in_float32(simulation)
    compensated = {state_names[name] for name in select_compensated_variables(simulation) if name in state_names}
    if simulation.model.horizon > MAX_MAGNITUDE_RATIO:
        compensated |= {RETURN, *(state_names[name] for name in simulation.model.accumulators)}
    return compensate_rounding(episode, compensated)


def get_state_names(variables: Iterable[str]) -> dict[str, str]:
    """Map the names of the `variables` that `Simulation.start` returns to the names of their states in a Program."""
    return {name: f"plant{index}" for index, name in enumerate(variables)}


@explain_vector_errors()
@keep_zero_terms()
def _trace_in_float32(simulation: Simulation) -> tuple[Program, dict[str, str]]:
    """Return the Program of one step, and the name of the state that holds each variable."""
    contract = simulation.model.contract
    tracer = Tracer()
    samples = zip(simulation.sampling_ranges, tracer.add_input(SAMPLES, max(simulation.sample_count, 1)), strict=False)
    # A sweep takes parameters beyond their ranges. States stay within theirs, which the clip tells interval analysis.
    fractions = [
        clip(fraction, 0.0, 1.0) if name in simulation.model.states else fraction for name, fraction in samples
    ]
    noise_key = tracer.add_input(KEY, 1, UINT)[0]
    step = tracer.add_input(STEP, 1, INT)[0]
    actions = tracer.add_input(ACTION, len(contract.outputs), INT if contract.is_discrete else FLOAT)

    # Parameters that no episode samples stay floats, so that Python folds them in float64.
    with limit_node_count():
        initial_variables = simulation.start(fractions, noise_key)
    state_names = get_state_names(initial_variables)
    states = {
        name: tracer.add_state(
            state_names[name], value, _get_state_type(value), delay_steps=simulation.buffered_delays.get(name, 1)
        )
        for name, value in initial_variables.items()
        if name != "time" and (isinstance(value, Signal) or name not in simulation.model.params)
    }
    variables = (
        initial_variables | states | {"time": trace_time(step, float(simulation.model.dt), simulation.model.horizon)}
    )
    tracer.add_output(OBSERVATION, simulation.observe(variables, step))
    if ENGAGE_STEP in variables:
        tracer.add_output(RESETS_CONTROLLER, [variables[ENGAGE_STEP] == step], BOOL)
    with limit_node_count():
        variables, outcome = simulation.advance(variables, actions, step)
    for name, state in states.items():
        if state.type is BOOL and _get_state_type(variables[name]) is not BOOL:
            raise InputError(
                f"'{name}' starts as a condition and continues as a number. Multiply its initial value by 1.0."
            )
    tracer.set_next_states(list(states.values()), [variables[name] for name in states])

    # A terminated lane keeps computing, because masking the plant's state would cost more than it saves.
    alive = tracer.add_state(ALIVE, True, BOOL) if outcome.terminated is not False else True
    total_reward = tracer.add_state(RETURN)
    live_steps = tracer.add_state(LIVE_STEPS, 0, INT)
    next_live_steps = live_steps + Signal(make_primitive(Op.TO_INT, as_node(alive)))
    tracer.set_next_state(live_steps, next_live_steps)
    if isinstance(outcome.reward, int | float | np.generic):
        tracer.set_next_state(total_reward, next_live_steps * float(outcome.reward))
    else:
        tracer.set_next_state(total_reward, total_reward + where(alive, outcome.reward, 0.0))
    if isinstance(alive, Signal):
        tracer.set_next_state(alive, alive & ~Signal(as_node(outcome.terminated)))
    if outcome.success is not None:
        success = tracer.add_state(SUCCESS, False, BOOL)
        tracer.set_next_state(success, where(alive, outcome.success, success))
    if outcome.score is not None:
        score = tracer.add_state(SCORE)
        tracer.set_next_state(score, where(alive, 1.0 * outcome.score, score))
    episode = _remove_unused_states(tracer.build_program())
    check_integer_arithmetic(episode.all_roots)
    return episode, state_names


def _get_state_type(value: Value) -> Type:
    if isinstance(value, Signal):
        return value.type if value.type is not INT else FLOAT
    return BOOL if isinstance(value, bool | np.bool) else FLOAT


def _remove_unused_states(episode: Program) -> Program:
    """Drop the states that neither an output nor a result depends on."""
    results = (state.var for state in episode.states if state.var.name in _RESULT_STATES)
    outputs = (node for nodes in episode.outputs.values() for node in nodes)
    return replace(episode, states=episode.find_state_dependencies([*outputs, *results]))


@functools.lru_cache(maxsize=8)
def trace_fast_episode(simulation: Simulation) -> Program:
    """Return the optimized Program of `simulation`, as training uses it."""
    return optimize_episode(trace_episode(simulation))


@cache_by_program
def optimize_episode(episode: Program) -> Program:
    """Return the traced `episode` with fast math, and with the output NEEDS_INPUT_GUARDS if that applies."""
    if _can_trigger_input_guards(episode):
        episode = replace(episode, outputs={**episode.outputs, NEEDS_INPUT_GUARDS: (make_const(True, BOOL),)})
    return apply_fast_math(episode, ALIVE)


def select_compensated_variables(simulation: Simulation) -> set[str]:
    """Return the names of the variables of `simulation` for which float32 cannot be shown to suffice."""
    names = set()
    is_long = simulation.model.horizon > _MAX_UNCOMPENSATED_STEPS
    for name, trajectory in _probe_states(simulation).items():
        increments = np.diff(trajectory, axis=0)
        increment = get_typical_increment(simulation, name)
        ratio = np.abs(trajectory).max() / increment if increment else np.inf
        if (increments >= 0).all() or (increments <= 0).all():  # a clock, a consumption or a rotation keeps growing
            ratio += simulation.model.horizon
        if is_long or not ratio * simulation.model.substeps <= MAX_MAGNITUDE_RATIO:
            names.add(name)
    for name, actuator in simulation.model.actuators.items():
        dt = simulation.model.dt
        if actuator.lag / dt > MAX_MAGNITUDE_RATIO / 2**4:  # the increment shrinks as the output settles
            names.add(f"{name}.lagged")
        if 0 < actuator.rate_limit * dt * MAX_MAGNITUDE_RATIO < max(map(abs, actuator.bounds)):
            names.add(f"{name}.slewed")
    return names


def get_typical_increment(simulation: Simulation, name: str) -> float:
    """Return the median nonzero change in one step of the state `name` under random actions, or 0 if there is none."""
    changes = np.abs(np.diff(_probe_states(simulation)[name], axis=0))
    changes = np.sort(changes[np.isfinite(changes) & (changes > 0)])
    return float(changes[changes.size // 2]) if changes.size else 0.0


@functools.lru_cache(maxsize=8)
def _probe_states(simulation: Simulation) -> dict[str, Value]:
    """Return each state's trajectory, of shape (steps, episodes), under random commands with no actuator effects."""
    generator = np.random.default_rng(0)
    fractions = generator.random((simulation.sample_count, _PROBE_EPISODE_COUNT))
    commands = {
        name: generator.choice(np.array(actuator.levels, float), _PROBE_EPISODE_COUNT)
        if actuator.levels
        else generator.uniform(*actuator.bounds, _PROBE_EPISODE_COUNT)
        for name, actuator in simulation.model.actuators.items()
    }
    trajectories = {name: np.empty((_PROBE_STEP_COUNT, _PROBE_EPISODE_COUNT)) for name in simulation.model.states}
    with np.errstate(all="ignore"):
        variables = simulation.start(list(fractions), np.arange(_PROBE_EPISODE_COUNT, dtype=np.uint32)) | commands
        for step in range(_PROBE_STEP_COUNT):
            if step:
                variables |= simulation.advance_states(variables)
            for name, trajectory in trajectories.items():
                trajectory[step] = variables[name]
    return {name: np.where(np.isfinite(values), values, np.nan) for name, values in trajectories.items()}


def _can_trigger_input_guards(plant: Program) -> bool:
    """Return whether a reading of `plant` can be non-finite or a sentinel value while the return stays finite.

    Overflow of sums and products is not considered.
    """
    readings = plant.outputs.get(OBSERVATION, ())
    states = plant.find_state_dependencies(readings)
    sources = sort_topologically([*readings, *(node for state in states for node in (state.initial, state.next))])
    bounds = compute_episode_bounds(plant, ALIVE)
    fatal_nodes = _find_fatal_nodes(plant)
    return any(_selects_sentinel(node) or (node not in fatal_nodes and _is_singular(node, bounds)) for node in sources)


def _selects_sentinel(node: Node) -> bool:
    arms = [arm.value for arm in node.args[1:] if arm.op is Op.CONST] if node.op is Op.SELECT else ()
    return any(abs(value) >= _MIN_SENTINEL for value in (node.values if node.op is Op.TABLE else arms))


def _is_singular(node: Node, bounds: Mapping[Node, Interval]) -> bool:
    """Return whether `node` can be NaN or infinite although its operands are finite."""
    if node.op is Op.CONST:
        return not math.isfinite(node.value)
    if node.type is not FLOAT or node.op not in (Op.DIV, Op.CALL):
        return False
    low, high = bounds[node.args[-1]]
    if node.op is Op.DIV:
        return low <= 0 <= high
    definition = get_definition(node)
    if definition is functions.exp:
        return high > math.log(_MIN_SENTINEL)
    return definition is not None and definition.is_singular((low, high))


def _find_fatal_nodes(plant: Program) -> set[Node]:
    """Return the nodes of `plant` that make the return non-finite if they are, for any controller."""
    updates = {state.var: (state.initial, state.next) for state in plant.states}
    pending = [state.next for state in plant.states if state.var.name == RETURN]
    fatal_nodes: set[Node] = set()
    while pending:
        if (node := pending.pop()) in fatal_nodes:
            continue
        fatal_nodes.add(node)
        is_masked_reward = node.op is Op.SELECT and node.args[0].name == ALIVE
        is_periodic = functions.is_periodic_call(node)
        if is_masked_reward or is_periodic or node.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.CARRY, Op.RESULT):
            pending += get_value_sources(node)
        elif node.op is Op.SELECT and node.args[1].op is Op.ADD and node.args[2] in node.args[1].args:
            pending.append(node.args[2])  # both arms contain it, as in a compensated sum
        pending += node.args[:1] if node.op is Op.DIV else updates.get(node, ())
    return fatal_nodes
