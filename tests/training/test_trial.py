"""Initialization of trials."""

from contextlib import closing

import numpy as np
import pytest

import evoctl as ev
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training.evaluator import ValidatedCandidate, ValidationResult
from evoctl.training.trainer import create_trainer
from tests.support.targets import KernelTarget, record_actions


class TwoPumps(ev.Plant):
    dt = 0.1
    duration = 1.0
    level = ev.State(range=(0, 1))
    gauge = ev.Sensor((0, 1))
    fill = ev.Actuator((0, 1))
    drain = ev.Actuator((0, 1), features=["previous"])

    def dynamics(self):
        return {"level": self.fill - self.drain}

    def measure(self):
        return {"gauge": self.level}

    def cost(self):
        return abs(self.level - 0.5)

    def succeeded(self):
        return self.level < 1


@pytest.mark.parametrize(("source", "has_action_feedback"), [("servo", True), ("tclab", True), (TwoPumps, False)])
def test_warm_started_network_reproduces_linear_actions(source, has_action_feedback):
    task = load_task(source)
    generator = np.random.default_rng(0)
    with closing(create_trainer(task, Settings())) as trainer:
        planner = trainer.planner
        state = trainer.state
    while not state.trial.architecture.spec.startswith("linear"):
        state.trial = planner.create_next_trial(state)
    linear = state.trial.architecture
    gains = 0.05 * linear.space.sample(generator, 1)[0]
    warm_start = state.best_candidate = ValidatedCandidate(linear, gains, ValidationResult(0.0, 0.0), 1)
    trial = planner.create_next_trial(state)
    assert trial.warm_start is warm_start
    assert ("+previous" in trial.architecture.spec) == has_action_feedback

    low, high = np.transpose([(signal.low, signal.high) for signal in task.contract.inputs])
    observations = (low + high) / 2 + (high - low) * generator.uniform(-0.02, 0.02, (20, len(low)))
    expected = record_actions(KernelTarget(linear.create_controller(gains)), observations)
    network = trial.architecture.create_controller(trial.optimizer.space.start)
    assert len(np.unique(expected)) > 10
    np.testing.assert_allclose(record_actions(KernelTarget(network), observations), expected, rtol=1e-5, atol=1e-5)
