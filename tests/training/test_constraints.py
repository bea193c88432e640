"""Requirements as constraints of the search, in the commands, and in stored runs."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import control
import numpy as np
import pytest

import evoctl as ev
from evoctl.compiler.cuda import emit_cuda_kernel
from evoctl.compiler.llvm import compile_to_ptx
from evoctl.optimizers import OPTIMIZERS
from evoctl.plants.monitoring import MonitoredSimulation
from evoctl.plants.tracing import trace_episode, trace_fast_episode
from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.rollouts.compiled import LOOP_INPUTS, close_loop
from evoctl.rollouts.distributed.worker import CompiledRunner, WorkItem, serialize_program
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task
from evoctl.training.constraints import ConstraintEvaluator
from evoctl.training.margin_loss import MarginRatios
from evoctl.verification.checks import measure_footprint
from tests.cli.test_commands import run_command

pytestmark = pytest.mark.usefixtures("workdir")

SOURCE = '''
import evoctl as ev

class Integrator(ev.Plant):
    """Under the gain kp, the error is multiplied by 1 - dt K kp at each step, and the largest command is 2 kp."""

    dt, duration, chatter = 0.1, 4.0, 0.0
    K = ev.Param(1.0, spread=0.2)
    goal = ev.Setpoint((1.0, 2.0))
    X = ev.State()
    target = ev.Sensor((0, 2))
    output = ev.Sensor((0, 2), tracks="target")
    U = ev.Actuator((-40, 40), unit="V")

    def advance(self):
        return {"X": self.X + self.dt * self.K * self.U}

    def measure(self):
        return {"target": self.goal, "output": self.X}

def compute_command(output_error, kp=ev.Tunable(8.0, range=(-20, 20))):
    return kp * output_error
'''
TASK = "plant.py:Integrator"
LAW = "plant.py:compute_command"
OPTIONS = {"controller": LAW, "stress": False, "workers": 1, "generations": 25}


@pytest.fixture(autouse=True)
def write_plant(workdir):
    (workdir / "plant.py").write_text(SOURCE)


def write_config(tables, generations=25):
    lines = f'task = "{TASK}"\ncontroller = "{LAW}"\nstress = false\nworkers = 1\n'
    Path("evoctl.toml").write_text(lines + (f"generations = {generations}\n" if generations else "") + tables)


def test_feasible_candidates_rank_first_by_fitness_and_the_others_by_their_worst_ratio():
    task = replace(load_task(TASK), requirements={"limits": {"U": 6.0}, "settling_time": 2.0})
    program = open_run(ev.train(TASK, **OPTIONS | {"generations": 1})).controller.program
    # The ratios of the last three are 1.17 for U, 1.35 for the settling time, and 1.67 for U.
    gains = np.array([[2.2], [2.8], [3.5], [1.35], [5.0]])
    fitnesses = np.array([-50.0, -90.0, -3.0, -2.0, -1.0])
    scores = ConstraintEvaluator(task, ExecutionOptions(1)).score_for_validation(program, gains, fitnesses, 10.0)
    assert scores.meets_requirements.tolist() == [True, True, False, False, False]
    assert scores.fitnesses[:2].tolist() == [-50, -90]
    assert (np.diff(scores.fitnesses) < 0).all()


def test_margin_holds_at_the_worst_parameters_and_replaces_its_default():
    trained = ev.train(TASK, **OPTIONS, requirements={"phase_margin": 75})
    loop = control.tf([0.1 * 1.2 * trained.constants["kp"].value], [1, -1], 0.1)
    assert trained.requirements[0].value == pytest.approx(control.stability_margins(loop, method="frd")[1], abs=0.05)
    assert 75 < trained.requirements[0].value < 76

    simulation = load_task(TASK).training_simulation
    program = open_run(trained).controller.program
    weights = np.array([[11.0]])  # 56 degrees, 5.2 dB and a peak sensitivity of 2.2
    assert MarginRatios(simulation).compute(program, weights) > 1
    assert MarginRatios(simulation, ["peak_sensitivity"]).compute(program, weights) < 1


def test_commands_report_a_met_requirement_and_check_a_new_table():
    write_config("[requirements]\nSettling-Time = 2.0\n[requirements.limits]\nU = 6.0\nX = [0, 3]\n")
    trained = json.loads(run_command("train --json --out first").stdout)
    assert [list(item) for item in trained["requirements"]] == [["name", "limit", "value", "passed"]] * 3
    settling, command, state = trained["requirements"]
    gain = open_run("first").controller.weights[0]
    assert 2.85 < gain < 3
    assert (command["name"], command["limit"], command["passed"]) == ("limits.U", 6, True)
    assert command["value"] == pytest.approx(2 * gain, rel=1e-3)
    assert settling["value"] == pytest.approx(0.1 * np.ceil(np.log(0.05) / np.log(1 - 0.08 * gain)))
    assert (state["limit"], state["value"]) == ([0, 3], pytest.approx([0, 2], abs=1e-3))
    assert re.search(r"pass +limits.U +5.\d+ V +at most 6 V", run_command("eval first").stdout)

    write_config("[requirements.limits]\nU = 5.0\n")
    assert "eval first --requirements evoctl.toml" in run_command("eval first").stderr
    result = run_command("eval first --requirements evoctl.toml --json", status=1)
    assert [(item["name"], item["passed"]) for item in json.loads(result.stdout)["requirements"]] == [
        ("limits.U", False)
    ]
    assert not result.stderr
    assert ev.evaluate("first", requirements={}).requirements == []


def test_conflict_is_named_and_blocks_the_export():
    write_config("[requirements]\nsettling_time = 0.8\novershoot = 0.1\n[requirements.limits]\nU = 6.0\n", None)
    result = run_command("train --export", status=1)
    assert "could not meet settling_time and limits.U together" in result.stderr
    # A gain of 3.54 settles in 9 steps with a command of 7.1, and the search narrows the band by a tenth.
    assert 17 < float(re.search(r"by up to ([\d.]+)%", result.stderr)[1]) < 26
    assert "not exported, because it does not meet settling_time, limits.U" in result.stderr
    assert not Path("firmware_out").exists()


@pytest.mark.slow
def test_start_from_inherits_and_merges_requirements():
    options = OPTIONS | {"generations": 1}
    first = ev.train(TASK, **options, requirements={"overshoot": 0.1, "limits": {"U": 30, "X": 3}})
    second = ev.train(start_from=first, **options, requirements={"overshoot": False, "limits": {"X": 4}}, task=TASK)
    assert {item.name: item.limit for item in second.requirements} == {"limits.U": 30, "limits.X": 4}
    cleared = ev.train(TASK, start_from=first, **options, requirements={})
    for run in (second, cleared):
        assert ev.train(config=run.run / "settings.toml").requirements == run.requirements
    assert cleared.requirements == []


@pytest.mark.slow
def test_resumed_run_equals_an_uninterrupted_one(monkeypatch):
    monkeypatch.setattr("evoctl.training.checkpoint.CHECKPOINT_INTERVAL_SECONDS", 0)
    options = OPTIONS | {"generations": 8, "requirements": {"limits": {"U": 6.0}, "phase_margin": 60}}

    def interrupt_training(record):
        if record.generation == 4:
            raise KeyboardInterrupt

    interrupted = ev.train(TASK, **options, progress=interrupt_training)
    resumed = ev.train(TASK, controller=LAW, resume=interrupted)
    assert resumed.constants == ev.train(TASK, **options).constants


def test_target_return_does_not_stop_an_infeasible_search():
    trained = ev.train(
        TASK, **OPTIONS | {"generations": 3}, stop_at=-1e9, requirements={"limits": {"X": 0.5}, "settling_time": 1}
    )
    assert trained.generations == 3


@pytest.mark.slow
def test_compare_counts_a_seed_as_solved_only_if_it_meets_the_requirements():
    options = OPTIONS | {"optimizer": "cmaes", "seeds": 1, "plot": None, "generations": 5}
    for settling_time, expected in [(2.0, 1), (0.3, 0)]:
        table = {"limits": {"U": 6.0}, "settling_time": settling_time}
        assert ev.compare(TASK, **options, requirements=table).results[0].solved == expected


@pytest.mark.slow
def test_monitor_runs_on_a_worker_and_compiles_for_cuda():
    simulation = load_task(TASK).training_simulation
    monitored = MonitoredSimulation(simulation, {"overshoot": 0.1, "limits": {"U": 6.0}}, 40, is_search=True)
    program = open_run(ev.train(TASK, **OPTIONS | {"generations": 1})).controller.program
    assert ".entry" in compile_to_ptx(
        emit_cuda_kernel(close_loop(trace_fast_episode(monitored), program), LOOP_INPUTS, None)
    )
    runner = CompiledRunner(serialize_program(trace_episode(monitored)), 40)
    result = runner.run(WorkItem(serialize_program(program), np.array([[5.0]]), Episodes(0, 256), range(256)))
    assert result.returns.max() == pytest.approx(5 * 2 / 6, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_meets_a_limit_that_the_cost_opposes(optimizer):
    needs_network = OPTIMIZERS[optimizer].requires_hidden_units or OPTIMIZERS[optimizer].evolves_topology
    options = {"controller": "mlp:2" if needs_network else LAW, "optimizer": optimizer, "population": 32}
    trained = ev.train(TASK, **OPTIONS | options | {"generations": 150}, requirements={"limits": {"U": 10.0}})
    assert trained.requirements[0].passed  # the least cost takes 20
    assert trained.beats_constant_action
    assert needs_network or trained.requirements[0].value > 9


@pytest.mark.slow
def test_report_lists_the_requirements(monkeypatch):
    monkeypatch.setattr("evoctl.workflows.report.FOOTPRINT_CHIPS", ())
    monkeypatch.setattr("evoctl.analysis.study.BASELINE_GENERATIONS", {"PID": 2, "LQR": 2})
    trained = ev.train(TASK, **OPTIONS, requirements={"limits": {"U": 6.0}, "settling_time": 0.5})
    result = ev.report(trained, episodes=100)
    assert result.requirements == ev.evaluate(trained).requirements
    assert re.search(r"Requirement settling_time.*at most 0.5 s</td>\s*<td[^>]*>not met", result.file.read_text())


@pytest.mark.slow
def test_position_loop_example_meets_its_specification_in_one_kilobyte():
    trained = runpy.run_path(str(Path(__file__).parents[2] / "examples/position_loop.py"), run_name="__main__")[
        "trained"
    ]
    assert [item.passed for item in ev.evaluate(trained, episodes=1000).requirements] == [True] * 5
    assert measure_footprint(open_run(trained).controller, "cortex-m0").flash_bytes <= 1024
