"""Training with stress episodes and default margins, and the order of the trials of `auto`."""

import csv
import itertools
from contextlib import closing

import control
import numpy as np
import pytest

import evoctl as ev
from evoctl.controllers.architecture import build_architecture
from evoctl.plants.stress import Stress
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.runs.run import open_run
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training.architectures import select_architectures
from evoctl.training.curriculum import create_easier_simulation
from evoctl.training.evaluator import FitnessEvaluator
from evoctl.training.robustness import apply_losses
from evoctl.training.schedule import create_schedule
from evoctl.training.trainer import create_trainer
from tests.support.combined_plant import Conveyor


class DelayedIntegrator(ev.Plant):
    """With u = -k x, the loop is stable for k dt < 1 with its one step of delay, and for k dt < 0.618 with two."""

    dt = 0.1
    duration = 10.0
    chatter = 0.0

    x = ev.State(range=(0.5, 1))
    reading = ev.Sensor((-1, 1))
    u = ev.Actuator((-50, 50), delay=dt)

    def dynamics(self):
        return {"x": self.u}

    def measure(self):
        return {"reading": self.x}

    def cost(self):
        return self.x**2

    def succeeded(self):
        return abs(self.x) < 0.01


class FragileStart(DelayedIntegrator):
    """Fails, whatever the controller does, if it starts outside its range, and then has a cost that varies widely."""

    first_x = ev.State()

    def start(self):
        return {"first_x": self.x}

    def cost(self):
        return self.x**2 + np.where(self.first_x > 1.001, 1e6 * np.sqrt(1.05 - self.first_x) * (1 + self.u**2), 0.0)

    def succeeded(self):
        return (abs(self.x) < 0.01) & (self.first_x <= 1.001)


def apply_gain(reading, gain=ev.Tunable(2.0, range=(0, 10))):
    return -gain * reading


def tune_gain(plant, **settings):
    return ev.train(plant, controller=apply_gain, generations=30, workers=1, **settings)


def test_default_training_keeps_margins_that_no_stress_spends(workdir):
    def compute_peak_sensitivity(run):
        loop = control.tf([0.1 * run.constants["gain"].value], [1, -1, 0], 0.1)
        return 1 / control.stability_margins(loop, method="frd")[2]

    nominal_run = tune_gain(DelayedIntegrator, stress=False)
    robust_run = tune_gain(DelayedIntegrator)
    assert nominal_run.weakest_stress_case is None
    assert compute_peak_sensitivity(nominal_run) > 2
    assert 1.5 < compute_peak_sensitivity(robust_run) <= 2
    assert robust_run.weakest_stress_case.case == "load"  # a proportional law has a steady error
    scores = {score.case: score for score in ev.evaluate(robust_run, stress=True, episodes=20).stress}
    assert scores["delay"].success_rate == 1


class SaturatedPendulum(ev.Plant):
    """Unstable gains have the lowest cost, because the weak actuator keeps their limit cycle small."""

    dt = 0.05
    duration = 2.0
    angle = ev.State(1.0)
    speed = ev.State()
    reading = ev.Sensor((-1, 1))
    torque = ev.Actuator((-1, 1))
    mirror = ("angle", "speed", "reading", "torque")

    def dynamics(self):
        return {"angle": self.speed, "speed": self.torque - 9 * np.sin(self.angle) - 0.3 * self.speed}

    def measure(self):
        return {"reading": self.angle}

    def cost(self):
        return self.angle**2


@pytest.mark.parametrize("seed", [0, 1])
def test_search_returns_from_unstable_gains(seed, workdir):
    settings = {"controller": "linear", "generations": 20, "seed": seed, "workers": 1}
    nominal_return = ev.train(SaturatedPendulum, stress=False, **settings).mean_return
    evaluation = ev.evaluate(ev.train(SaturatedPendulum, **settings))
    assert evaluation.mean_return == pytest.approx(nominal_return, rel=0.01)
    assert evaluation.margins[0].nominal.is_stable


def test_unwinnable_stress_episodes_do_not_change_ranking():
    rankings = []
    for plant in (DelayedIntegrator, FragileStart):
        task = load_task(plant).with_stress(Stress(duration=1))
        architecture = build_architecture("linear+clip+nobias", task.contract)
        candidates = -np.array([[0.004], [0.008], [0.016], [0.028], [0.06], [0.1]])
        with closing(FitnessEvaluator(task, ExecutionOptions(1))) as evaluator:
            scores = evaluator.score_for_validation(architecture, candidates, Episodes(0, 256), create_schedule(task))
        assert np.isfinite(scores.fitnesses).all()
        rankings.append(scores.fitnesses.argsort().tolist())
    assert rankings[0] == rankings[1]
    assert rankings[0][-1] == 3


@pytest.mark.parametrize("fitness", [-2.0, 0.0, 2.0])
def test_loss_lowers_any_fitness(fitness):
    fitnesses = apply_losses(np.full(3, fitness), np.array([0.0, 0.1, 5.0]))
    assert fitnesses[0] == fitness
    assert (np.diff(fitnesses) < 0).all()


def test_easier_version_scales_delays_errors_and_ranges():
    overrides = {"actuators": {"pwm": {"delay": 0.016, "lag": 0.02}}}
    model = create_easier_simulation(load_task("balancer", hardware=overrides).training_simulation, 0.5).model
    actuator = model.actuators["pwm"]
    assert (actuator.delay, actuator.lag, model.sensors["gyro"].bias) == pytest.approx((0.008, 0.01, 0.5))
    assert model.params["battery"].sampling_range == (7.5, 8.5)
    assert model.disturbances["push"].range == (1, 2)


class Underpowered(DelayedIntegrator):
    """No controller succeeds, because the actuator cannot move `x` by 0.5 within an episode."""

    duration = 3.0
    u = ev.Actuator((-0.1, 0.1), delay=0.4)


def test_trial_after_failed_one_starts_on_easier_versions(monkeypatch):
    simulated_delays = []  # of each generation, as the trial's index and the delay in steps
    run_backend = CompiledBackend.run
    delays_by_backend = {}

    def create_backend(task, options):
        backend = create_training_backend(task, options)
        delays_by_backend[backend] = round(task.training_simulation.actuators["u"].delay / Underpowered.dt)
        return backend

    def record_delay(backend, program, weights, episodes):
        if len(weights) == 8:
            simulated_delays.append((trainer.state.trial.index, delays_by_backend[backend]))
        return run_backend(backend, program, weights, episodes)

    monkeypatch.setattr("evoctl.training.evaluator.create_training_backend", create_backend)
    monkeypatch.setattr(CompiledBackend, "run", record_delay)
    settings = Settings(controller="mlp:2", population=8, episodes=2, workers=1)
    with closing(create_trainer(load_task(Underpowered), settings)) as trainer:
        next(record for record in trainer if record.attempt == 3)
    phases = [phase for phase, _ in itertools.groupby(simulated_delays)]
    assert phases == [(0, 4), (1, 1), (1, 2), (1, 3), (1, 4), (2, 1)]


@pytest.mark.slow
def test_stressed_result_is_independent_of_worker_count(workdir):
    settings = {"controller": "rnn:2", "generations": 3, "population": 16, "episodes": 64}
    runs = [ev.train(Conveyor, workers=workers, **settings) for workers in (1, 3)]
    assert open_run(runs[0]).controller.fingerprint == open_run(runs[1]).controller.fingerprint
    assert runs[0].validation_return == runs[1].validation_return


def read_trial_controllers(run):
    with (run.run / "history.csv").open() as file:
        return list({row["attempt"]: row["controller"] for row in csv.DictReader(file)}.values())


@pytest.mark.slow
def test_auto_tunes_baselines_first_and_keeps_one_that_no_network_clearly_beats(workdir):
    run = ev.train("servo")
    *baselines, refinement = read_trial_controllers(run)
    assert baselines == ["pid", "lqr", "linear+clip+mirror"]
    assert run.controller in baselines
    refinement_specs = select_architectures(load_task("servo"), Settings()).refinement_specs
    assert refinement.startswith("rnn:4") and refinement == refinement_specs[run.controller]
    assert run.weakest_stress_case.success_rate >= 0.95


@pytest.mark.slow
def test_auto_hands_over_to_lqr_if_baselines_fail(workdir):
    run = ev.train("dfki-acrobot", stress=False, generations=600)
    assert "+handover" in run.controller
    assert run.solved


def test_stress_table_is_stored_and_inherited(workdir):
    first_run = ev.train(
        DelayedIntegrator, controller=apply_gain, generations=1, stress={"delay": 0.3, "duration": False}
    )
    second_run = ev.train(DelayedIntegrator, start_from=first_run, generations=1, stress={"gain": 2})
    assert open_run(second_run).controller.provenance["stress"] == {"delay": 0.3, "gain": 2, "duration": 1}
