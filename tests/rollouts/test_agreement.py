"""Training and scoring compute the same episodes, and the check between them fails when they do not."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv

import evoctl as ev
from evoctl.compiler import fast_math
from evoctl.controllers.architecture import build_architecture
from evoctl.errors import EvoctlError
from evoctl.graph import Op
from evoctl.graph.compensation import LOW_SUFFIX
from evoctl.graph.node import make_const
from evoctl.plants import tracing
from evoctl.plants.builtin import PLANTS
from evoctl.plants.tracing import NEEDS_INPUT_GUARDS, trace_fast_episode
from evoctl.rollouts.agreement import check_simulators_agree
from evoctl.rollouts.backends import create_reference_backend
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.rollouts.distributed.worker import CompiledRunner, WorkItem, serialize_program
from evoctl.rollouts.non_finite import describe_non_finite_source
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.loading import create_plant_task, load_task
from tests.support.targets import make_random_controller

EPISODES = Episodes(0, 4)
BUILT_IN_TASKS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", *PLANTS]


class Integrator(ev.Plant):
    dt, duration, chatter = 0.05, 10.0, 0.0
    x = ev.State(range=(0.5, 1.0))
    position = ev.Sensor((-1, 1))
    u = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"x": self.u}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return abs(self.x)


class Kelvin(Integrator):
    """A step changes the temperature by less than half a float32 ulp."""

    dt, duration = 0.001, 1.0
    x = ev.State(range=(298.155, 298.16))
    position = ev.Sensor((298.14, 298.16))

    def dynamics(self):
        return {"x": 0.012 * self.u}

    def cost(self):
        return ((self.x - 298.15) / 0.01) ** 2


class InfiniteReading(Integrator):
    def measure(self):
        return {"position": np.where(self.time > 4, np.inf, self.x)}


class MaximumOfNan(Integrator):
    def cost(self):
        return np.maximum(np.sqrt(np.where(self.time > 4, -self.x - 99, 1.0)) - 2, 0)


def make_plant(base=Integrator, **members):
    return type(base.__name__, (base,), members)


def make_task(plant_class):
    return create_plant_task("rig", plant_class())


def make_regulator(task, gain=-1.0, spec="linear+nobias"):
    architecture = build_architecture(spec, task.contract)
    return architecture.create_controller(np.full(architecture.program.weight_count, gain))


def compute_returns(task, controller):
    """Return the returns of the same episodes in training and in scoring."""
    simulation = task.training_simulation
    episodes = EPISODES._replace(samples=sample_seeded_episodes(simulation, EPISODES))
    backends = CompiledBackend(trace_fast_episode(simulation), task.horizon, 1, width=4), create_reference_backend(task)
    return [backend.run(controller.program, controller.weights[None], episodes).returns for backend in backends]


# Each has the relative tolerance of its return.
KNOWN_DIFFERENCES = {
    "stalled state": (Kelvin, 5e-3),
    "stalled state with substeps": (make_plant(Kelvin, substeps=3, duration=0.3), 5e-3),
    "stalled state with limits": (make_plant(Kelvin, x=ev.State(range=(298.155, 298.16), limits=(0, 400))), 5e-3),
    "stalled discrete lag": (
        make_plant(
            Kelvin,
            dynamics=ev.Plant.dynamics,
            advance=lambda s: {"x": (1 - 1e-6) * s.x + 1e-6 * (298.15 + 12 * s.u)},
        ),
        5e-3,
    ),
    "stalled actuator lag": (
        make_plant(u=ev.Actuator((999, 1001), lag=1e4), dynamics=lambda s: {"x": 0.0}, cost=lambda s: s.u - 999),
        2e-2,
    ),
    "stalled rate limit": (
        make_plant(
            u=ev.Actuator((999, 1001), rate_limit=4e-4), dynamics=lambda s: {"x": 0.0}, cost=lambda s: s.u - 999
        ),
        1e-2,
    ),
    "large angle": (
        make_plant(
            angle=ev.State(1e6 + 0.1),
            dynamics=lambda s: {"x": s.u, "angle": 0.7},
            cost=lambda s: np.sin(4 * s.angle) + s.angle % (2 * np.pi),
        ),
        1e-5,
    ),
    "constants that cancel": (make_plant(cost=lambda s: abs((1e7 + s.x) - 1e7)), 1e-5),
    "time at a threshold": (make_plant(cost=lambda s: (s.time > 0.15) + 1.0 * (s.time >= 0.35)), 1e-6),
    "periodic time": (make_plant(cost=lambda s: np.floor(s.time / 0.1) % 2 + (s.time % 0.3 < 0.15)), 1e-6),
    "fast carrier": (make_plant(cost=lambda s: np.sin(123456.7 * s.time) + 1), 1e-5),
    "NaN in maximum": (MaximumOfNan, 0),
    "NaN in minimum": (make_plant(cost=lambda s: np.minimum(np.log(-s.x - 99), s.x)), 0),
    "NaN as a limit": (make_plant(cost=lambda s: np.clip(s.x, np.sqrt(-s.x - 99), 2)), 0),
    "negative zero": (
        make_plant(y=ev.State(0.0), cost=lambda s: np.arctan2(-s.y, -1) + 2 * np.arctan2(s.y, -s.y)),
        1e-5,
    ),
    "negative zero plus zero": (make_plant(y=ev.State(0.0), cost=lambda s: np.arctan2(-s.y + 0.0, -1)), 1e-5),
    "rounded to negative zero": (make_plant(cost=lambda s: np.copysign(1, np.rint(-0.1 * s.x**2 - 0.1))), 0),
    "large rounded value": (make_plant(y=ev.State(5000001.0), cost=lambda s: np.rint(s.y) - 5000000), 0),
    "infinite reading": (InfiniteReading, 1e-4),
    "NaN reading": (make_plant(measure=lambda s: {"position": np.sqrt(s.x - 0.3) + 1}), 1e-4),
    "reading of a NaN state": (
        make_plant(
            y=ev.State(),
            dynamics=lambda s: {"x": s.u, "y": np.log(s.x - 0.3)},
            measure=lambda s: {"position": s.x + 0 * s.y},
        ),
        1e-4,
    ),
}


@pytest.mark.parametrize("name", KNOWN_DIFFERENCES)
def test_training_return_matches_scoring(name):
    plant_class, tolerance = KNOWN_DIFFERENCES[name]
    task = make_task(plant_class)
    controller = make_regulator(task, 1.0 if "actuator" in name or "rate limit" in name else -1.0)
    training, scoring = compute_returns(task, controller)
    np.testing.assert_allclose(training, scoring, rtol=tolerance)
    check_simulators_agree(task, controller, EPISODES)


def test_long_episode_keeps_clock_phase_and_return():
    plant_class = make_plant(
        dt=0.001,
        duration=1000.0,
        x=ev.State(0.0),
        dynamics=lambda s: {"x": 1.0},
        cost=lambda s: 0.1 + abs(s.x - s.time) + abs(np.sin(1000 * s.time) - np.sin(1000 * s.x)),
    )
    task = make_task(plant_class)
    controller = make_regulator(task)
    backend = CompiledBackend(trace_fast_episode(task.training_simulation), task.horizon, 1, width=4)
    result = backend.run(controller.program, controller.weights[None], Episodes(0, 1))
    assert result.returns.item() == pytest.approx(-1e5, rel=1e-3)


@pytest.mark.filterwarnings("ignore:np.append converted")
@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_built_in_task_agrees_without_compensation_or_guards(name):
    task = load_task(name)
    episode = trace_fast_episode(task.training_simulation)
    assert NEEDS_INPUT_GUARDS not in episode.outputs
    assert not [state for state in episode.states if state.var.name.endswith(LOW_SUFFIX)]
    check_simulators_agree(task, make_random_controller("linear", task.contract), EPISODES)


def compute_lorenz_rates(s):
    return {"x": 10 * (s.y - s.x) + s.u, "y": s.x * (28 - s.z) - s.y, "z": s.x * s.y - 8 / 3 * s.z}


SENSITIVE_PLANTS = {
    "chaotic": make_plant(dt=0.02, y=ev.State(1.0), z=ev.State(20.0), dynamics=compute_lorenz_rates),
    "overflowing": make_plant(dynamics=lambda s: {"x": 20 * s.x + s.u}, cost=lambda s: s.x**2 - s.x**3),
    "dry friction": make_plant(
        v=ev.State(), dynamics=lambda s: {"x": s.v, "v": s.u - 0.4 * np.sign(s.v)}, cost=lambda s: abs(s.v) < 1e-3
    ),
    "quantized": make_plant(
        position=ev.Sensor((-1, 1), step=0.1, noise=0.05, bias=0.02, delay=0.12),
        u=ev.Actuator((-1, 1), step=0.1, dead_zone=0.1, rate_limit=2, lag=0.1, delay=0.07),
    ),
    "on a grid": make_plant(
        x=ev.State(0.7), u=ev.Actuator(levels=(-2, 0, 2)), cost=lambda s: np.floor(s.x / 0.1) + s.x % 0.2
    ),
    "equal to its limit": make_plant(x=ev.State(0.9, limits=(0.3, 0.9)), cost=lambda s: (s.x == 0.3) + (s.x >= 0.9)),
    "at rest far from zero": make_plant(x=ev.State(20.1), dynamics=lambda s: {"x": (20.1 - s.x) / 7 + 1e-3 * s.u}),
    "wrapped": make_plant(x=ev.State(np.pi, wrap=True), dynamics=lambda s: {"x": 20 * np.pi + 0 * s.u}),
    "latching": make_plant(
        hit=ev.State(),
        dynamics=ev.Plant.dynamics,
        start=lambda s: {"hit": s.x > 0.75},
        advance=lambda s: {"x": s.x + 0.05 * s.u, "hit": np.logical_or(s.hit, s.x < 0.2)},
        cost=lambda s: s.hit,
    ),
}


@pytest.mark.parametrize("name", SENSITIVE_PLANTS)
def test_sensitive_plant_raises_no_false_alarm(name):
    task = make_task(SENSITIVE_PLANTS[name])
    for seed in range(2):
        check_simulators_agree(task, make_random_controller("linear", task.contract, seed), Episodes(4 * seed, 4))


def inject_fault(monkeypatch, rule):
    """Apply `rule` to each Program that is compiled for training."""
    optimize_episode = tracing.optimize_episode
    monkeypatch.setattr(tracing, "optimize_episode", lambda plant: optimize_episode(plant.rewrite(rule)))


def replace_constant(old, new):
    return lambda node, _: make_const(new, node.type) if node.op is Op.CONST and node.value == np.float32(old) else None


class WithOutcome(Integrator):
    y = ev.State(0.37)

    def dynamics(self):
        return {"x": 1.1 * self.u}

    def measure(self):
        return {"position": 0.9 * self.x}

    def cost(self):
        return abs(self.x) + 0.7 * self.y

    def failed(self):
        return self.x > 77

    def succeeded(self):
        return self.x < 88


@pytest.mark.parametrize(
    ("old", "new", "signal"),
    [
        (0.37, 0.38, "the initial 'y' is 0.379999995 in training and 0.37 in scoring"),
        (0.9, 0.91, "the reading 'position'"),
        (1.1, 1.15, "the next 'x'"),
        (0.7, 0.8, "the step's reward"),
        (77, 0.1, "the step's reward|the end of the episode"),
        (88, 0.1, "the episode's success"),
    ],
)
def test_changed_constant_names_first_signal(old, new, signal, monkeypatch):
    inject_fault(monkeypatch, replace_constant(old, new))
    task = make_task(WithOutcome)
    with pytest.raises(EvoctlError, match=f"at step 0 of the episode with seed 0, ({signal})"):
        check_simulators_agree(task, make_regulator(task), EPISODES)


def test_difference_in_one_step_names_that_step(monkeypatch):
    inject_fault(monkeypatch, replace_constant(7, 8))
    task = make_task(make_plant(cost=lambda s: np.where(abs(s.time - 6) < 0.01, 7.0, 0.0) * (s.x < 9)))
    with pytest.raises(EvoctlError, match=r"at step 120 .* reward is -8 in training and -7 in scoring"):
        check_simulators_agree(task, make_regulator(task), EPISODES)


def test_uncompensated_state_is_reported_as_drift(monkeypatch):
    monkeypatch.setattr(tracing, "select_compensated_variables", lambda _: set())
    task = make_task(Kelvin)
    with pytest.raises(EvoctlError, match="'x', after a drift"):
        check_simulators_agree(task, make_regulator(task), EPISODES)


def test_small_bias_in_long_episode_is_reported_as_drift(monkeypatch):
    inject_fault(monkeypatch, replace_constant(1e-6, 2e-3))
    task = make_task(make_plant(duration=500.0, dynamics=lambda s: {"x": s.u + 1e-6}))
    with pytest.raises(EvoctlError, match="'x', after a drift"):
        check_simulators_agree(task, make_regulator(task), EPISODES)


def test_worker_receives_compensation_schedules_and_guards():
    members = {"measure": InfiniteReading.measure, "cost": lambda s: s.x * np.sin(s.time), "dt": 0.002, "duration": 5.0}
    task = make_task(make_plant(Kelvin, **members))
    controller = make_regulator(task)
    runner = CompiledRunner(serialize_program(tracing.trace_episode(task.training_simulation)), task.horizon)
    received = runner.run(WorkItem(serialize_program(controller.program), controller.weights[None], EPISODES, range(4)))
    backend = CompiledBackend(trace_fast_episode(task.training_simulation), task.horizon, 1)
    expected = backend.run(controller.program, controller.weights[None], EPISODES)
    assert np.isfinite(received.returns).all()
    np.testing.assert_array_equal(received.returns, expected.returns[0])


def test_omitted_input_guards_are_reported(monkeypatch):
    optimize_episode = tracing.optimize_episode
    monkeypatch.setattr(
        tracing,
        "optimize_episode",
        lambda plant: replace(optimize_episode(plant), outputs={"obs": optimize_episode(plant).outputs["obs"]}),
    )
    task = make_task(InfiniteReading)
    with pytest.raises(EvoctlError, match=r"at step 81 .* the action 'u' is -0.625 in training and 0 in scoring"):
        check_simulators_agree(task, make_regulator(task, spec="tree:1"), EPISODES)


def test_dropped_nan_is_reported(monkeypatch):
    monkeypatch.setattr(fast_math, "_match_numpy", lambda plant: plant)
    task = make_task(make_plant(MaximumOfNan, duration=5.0))
    with pytest.raises(EvoctlError, match=r"at step 81 .* reward is 0 in training and nan in scoring"):
        check_simulators_agree(task, make_regulator(task), EPISODES)


def test_float32_overflow_is_reported():
    task = make_task(make_plant(cost=lambda s: np.log(1 + np.exp(200 * s.x))))
    with pytest.raises(EvoctlError, match="reward is -inf in training"):
        check_simulators_agree(task, make_regulator(task), EPISODES)


def test_surrogate_is_compared_with_gymnasium(monkeypatch):
    task = load_task("Pendulum-v1")
    step = PendulumEnv.step
    monkeypatch.setattr(PendulumEnv, "step", lambda env, action: step(env, action / 2))
    with pytest.raises(EvoctlError, match="the next reading"):
        check_simulators_agree(task, make_random_controller("linear", task.contract), EPISODES)


@pytest.mark.parametrize(
    ("plant_class", "expected"),
    [
        (
            MaximumOfNan,
            r"the cost is nan at step 81 .* in cost\(\): np.sqrt\(-.*test_agreement.py, line \d+: return np.max",
        ),
        (InfiniteReading, r"the reading 'position' is inf at step 81 .* in measure\(\): np.where"),
        (
            make_plant(dynamics=lambda s: {"x": np.where(s.x > 99, np.sqrt(-s.x), 0) + 1 / (s.time - 1)}),
            r"the next 'x' is (inf|nan) at step 20 .* in dynamics\(\): np.divide\(1, 0\) gives inf",
        ),
        (make_plant(start=lambda s: {"x": np.log(-s.x)}), r"the initial 'x' is nan at step 0 .* in start\(\): np.log"),
        (make_plant(measure=lambda s: {"position": 1e39 + s.x}), "the reading 'position' is 1e.39 .* range of float32"),
    ],
)
@pytest.mark.parametrize("has_controller", [True, False])
def test_non_finite_source_is_located(plant_class, expected, has_controller):
    task = make_task(plant_class)
    description = describe_non_finite_source(task, make_regulator(task) if has_controller else None, EPISODES)
    assert re.search(expected, description, re.DOTALL), description


def test_finite_episodes_and_environments_have_no_non_finite_source():
    assert describe_non_finite_source(make_task(Integrator), None, EPISODES) is None
    assert describe_non_finite_source(load_task("Pendulum-v1"), None, EPISODES) is None
