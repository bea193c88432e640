"""Every optimizer, from `train` to a verified export."""

import json
import re
import runpy
import statistics
from pathlib import Path

import pytest

import evoctl
from evoctl.optimizers import OPTIMIZERS
from evoctl.tasks.loading import load_task

pytestmark = pytest.mark.usefixtures("workdir")

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_feed_forward_network_solves_double_pole(optimizer):
    assert evoctl.train("pole2", optimizer=optimizer, controller="mlp:3", max_steps=300).mean_return == 300


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_recurrent_network_solves_pole_without_velocity_and_verifies(optimizer):
    run = evoctl.train("pole1-no-velocity", optimizer=optimizer, controller="rnn:3+raw", max_steps=300)
    assert run.mean_return == 300
    evoctl.export(run, "c")
    assert evoctl.verify(run).ok


@pytest.mark.parametrize(("task", "published_best"), [("pole2", 585), ("pole2-no-velocity", 860)])
@pytest.mark.slow
def test_defaults_need_at_most_half_of_best_published_evaluations(task, published_best, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    count_evaluations = runpy.run_path(str(ROOT / "benchmarks/poles.py"))["count_evaluations"]
    counts, solved, _ = count_evaluations(load_task(task), {}, seeds=range(20), confirm_count=0)
    assert solved == 20
    assert statistics.mean(counts) <= published_best / 2


def test_docs_list_every_setting_with_default():
    rows = re.findall(r"^\| (.+) \| `(\w+)` \| (\S+) \|", (ROOT / "docs/methods.md").read_text(), re.MULTILINE)
    for name, optimizer_class in OPTIMIZERS.items():
        for setting, default in vars(optimizer_class.settings_type()).items():
            documented = [
                value
                for methods, key, value in rows
                if key == setting and (f"`{name}`" in methods) != ("All" in methods)
            ]
            assert list(map(json.loads, documented)) == [default], (name, setting)


def test_neat_trains_at_int16():
    run = evoctl.train("pole2", optimizer="neat", controller="rnn:4", precision="int16", max_steps=300)
    assert run.mean_return == 300
    assert run.weights < 20  # of a capacity of 60
    evoctl.export(run)
    assert evoctl.verify(run).ok


@pytest.mark.parametrize("optimizer", ["esp", "neat"])
def test_auto_controller_is_mlp_for_esp_and_neat(optimizer):
    assert evoctl.train("pole1", optimizer=optimizer, max_steps=300).controller.startswith("mlp")


def test_neat_exports_evolved_topology_that_other_optimizers_can_tune():
    neat_options = {"add_node_rate": 0.5, "add_link_rate": 0.5}
    settings = {"population": 30, "episodes": 2, "generations": 15, "max_steps": 50}
    neat_run = evoctl.train("Pendulum-v1", optimizer="neat", controller="rnn:8", neat=neat_options, **settings)
    assert 4 < neat_run.weights < 30  # initially 4, of a capacity of 117
    evoctl.export(neat_run)
    assert evoctl.verify(neat_run).ok
    assert evoctl.train("Pendulum-v1", start_from=neat_run, **settings).weights == neat_run.weights
    with pytest.raises(evoctl.InputError, match="another optimizer"):
        evoctl.train("Pendulum-v1", optimizer="neat", start_from=neat_run)


@pytest.mark.parametrize("controller", ["softmax", "mlp:4,4", "rnn:129"])
def test_neat_rejects_unsupported_controller(controller, workdir):
    with pytest.raises(evoctl.InputError, match="Give mlp:N or rnn:N"):
        evoctl.train("CartPole-v1", optimizer="neat", controller=controller)
    assert not any(workdir.iterdir())


def test_pso_example_solves_cartpole(capsys):
    run = runpy.run_path(str(ROOT / "examples/pso_cartpole.py"))["run"]
    assert (run.weights, run.solved) == (8, True)
    assert capsys.readouterr().out.endswith("same actions: True\n")


@pytest.mark.slow
def test_cne_example_solves_pendulum_with_both_networks(workdir):
    runpy.run_path(str(ROOT / "examples/cne_pendulum.py"))
    returns = [evoctl.evaluate(run).mean_return for run in (workdir / "runs").iterdir()]
    assert len(returns) == 2
    assert min(returns) > -160
