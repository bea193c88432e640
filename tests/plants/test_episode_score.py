"""Accumulators, and the episode score in every backend."""

import numpy as np
import pytest

import evoctl as ev
from evoctl.linear.linearization import linearize
from evoctl.plants.declarations import Accumulator
from evoctl.plants.tracing import trace_fast_episode
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.rollouts.reference import ReferenceBackend
from evoctl.tasks.loading import load_task
from tests.support.targets import make_random_controller


class Runner(ev.Plant):
    """x is the time, whatever the action."""

    dt = 0.5
    duration = 5.0
    chatter = 0.0
    failure_cost = 0.0
    finish = ev.Param(1e6)
    x = ev.State()
    peak = Accumulator(-1.0)
    step_count = Accumulator()
    position = ev.Sensor((0, 5))
    u = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"x": 1.0}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return self.x

    def failed(self):
        return self.x >= self.finish

    def accumulate(self):
        return {"peak": np.maximum(self.peak, self.x), "step_count": self.step_count + 1}

    def episode_score(self):
        return self.peak + 2 * self.x + 4 * self.step_count


def create_variant(**attributes):
    return type("Variant", (Runner,), attributes)


@pytest.mark.parametrize(
    ("plant", "max_steps", "step_count"),
    [
        (Runner(), None, 10),
        (Runner(finish=1.9), None, 4),
        (Runner(), 3, 3),
        (create_variant(duration=5e3)(), None, 10**4),
    ],
    ids=["horizon", "failure", "max_steps", "float64_jit"],
)
def test_backends_return_the_score_and_the_cost(plant, max_steps, step_count):
    task = load_task(plant)
    controller = make_random_controller("linear", task.contract)
    compiled = CompiledBackend(trace_fast_episode(plant.simulation), task.horizon, 1, width=4)
    for backend in (compiled, ReferenceBackend(task, plant.simulation)):
        result = backend.run(controller.program, controller.weights[None], Episodes(0, 1, max_steps))
        assert result.returns.item() == pytest.approx(5.5 * step_count - 0.5)
        assert result.cost_returns.item() == pytest.approx(-0.25 * step_count * (step_count - 1))


def test_gymnasium_reward_is_the_score_at_the_last_step():
    plant = Runner()
    plant.reset(seed=0)
    steps = [plant.step([0.0]) for _ in range(10)]
    assert [step[1] for step in steps] == [0] * 9 + [54.5]
    assert steps[-1][4] == {"accumulators": {"peak": 4.5, "step_count": 10}}


def test_linear_model_has_no_accumulators():
    plant = create_variant(dynamics=lambda self: {"x": self.u - self.x}, cost=lambda self: self.x**2)()
    assert linearize(plant.simulation).state_names == ["x"]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"dynamics": lambda self: {"x": self.peak}}, "accumulator 'peak' has no value here"),
        ({"accumulate": lambda self: {"x": 1.0}}, "accumulator in Variant.accumulate"),
        ({"accumulate": ev.Plant.accumulate}, r"needs accumulate\(\)"),
        ({"episode_score": lambda self: None}, "needs a `return`"),
        ({"episode_score": ev.Plant.episode_score, "score": lambda self: 1.0}, "Did you mean 'episode_score'"),
    ],
)
def test_invalid_accumulators_raise_input_error(attributes, message):
    with pytest.raises(ev.InputError, match=message):
        load_task(create_variant(**attributes))
