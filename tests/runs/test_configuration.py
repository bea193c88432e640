"""Precedence of keywords, settings files and the run given as `start_from`."""

import logging
from pathlib import Path

import pytest

import evoctl
from evoctl.plants.builtin.rigs import Servo
from evoctl.plants.overrides import merge_overrides
from evoctl.runs.configuration import is_same_task, resolve_settings
from evoctl.runs.run import open_run

pytestmark = pytest.mark.usefixtures("workdir")

BUDGET = {"generations": 1, "population": 4, "episodes": 1, "workers": 1}
HARDWARE = {"actuators": {"volts": {"delay": 0.03}}, "params": {"gain": {"value": 2.0}}}


@pytest.fixture(scope="module")
def delayed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("delayed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return evoctl.train("servo", controller="pid", max_steps=30, out=directory / "run", **HARDWARE, **BUDGET).run


def get_settings(task=None, config=None, **keywords):
    return resolve_settings(task, config, keywords)[1]


def test_start_from_inherits_task_hardware_max_steps_and_precision(delayed_run):
    converted = evoctl.train(start_from=delayed_run, precision="int16", **BUDGET)
    provenance = open_run(converted).controller.provenance
    assert (provenance["task"], provenance["hardware"], provenance["max_steps"]) == ("servo", HARDWARE, 30)
    assert get_settings(start_from=converted).precision == "int16"
    Path("evoctl.toml").write_text('controller = "linear"\nprecision = "float32"')
    settings = get_settings(start_from=converted)
    assert (settings.controller, settings.precision) == ("auto", "int16")


def test_compare_inherits_from_start_run(delayed_run):
    options = {"start_from": delayed_run, "optimizer": "cmaes", **BUDGET}
    comparison = evoctl.compare(seeds=1, plot=None, **options)
    explicit = evoctl.train("servo", max_steps=30, **HARDWARE, **options)
    assert (comparison.task, comparison.results[0].mean_return) == ("servo", explicit.mean_return)


def test_explicit_settings_override_inherited_settings_by_key(delayed_run, caplog):
    settings = get_settings(Servo(gain=3.0), start_from=delayed_run, max_steps=50)
    assert settings.hardware == HARDWARE | {"params": {"gain": {"value": 3.0}}}
    assert settings.max_steps == 50
    Path("evoctl.toml").write_text("[actuators.volts]\ndelay = 0.01\nlag = 0.002")
    settings = get_settings(start_from=delayed_run, actuators={"volts": {"lag": 0.004}})
    assert settings.hardware == HARDWARE | {"actuators": {"volts": {"delay": 0.01, "lag": 0.004}}}
    assert f"override actuators.volts.delay = 0.03 of {delayed_run}" in caplog.text


def test_all_entry_overrides_inherited_named_entry():
    hardware = merge_overrides(
        {"actuators": {"volts": {"delay": 0.03, "lag": 0.1}}}, {"actuators": {"all": {"delay": 0.008}}}
    )
    assert hardware == {"actuators": {"volts": {"lag": 0.1}, "all": {"delay": 0.008}}}


def test_empty_table_clears_inherited_table_in_saved_settings_too(delayed_run):
    settings = get_settings(start_from=delayed_run, actuators={})
    assert settings.hardware == HARDWARE | {"actuators": {}}
    Path("saved.toml").write_text(settings.to_toml(Path()))
    assert get_settings(config="saved.toml").hardware == settings.hardware


def test_start_run_task_overrides_default_file_but_not_explicit_config(delayed_run):
    Path("evoctl.toml").write_text('task = "tclab"\n[sensors.all]\nnoise = 1')
    settings = get_settings(start_from=delayed_run)
    assert (settings.task, settings.hardware) == ("servo", HARDWARE)
    assert get_settings(config="evoctl.toml", start_from=delayed_run).task == "tclab"


def test_start_run_in_file_supplies_task(delayed_run):
    Path("evoctl.toml").write_text(f"start_from = '{delayed_run}'")
    settings = get_settings()
    assert (settings.task, settings.hardware) == ("servo", HARDWARE)


def test_start_from_result_inherits_task_object():
    trained = evoctl.train(Servo, controller="pid", max_steps=5, **BUDGET)
    assert resolve_settings(None, None, {"start_from": trained})[0] is Servo
    with pytest.raises(evoctl.InputError, match="Pass task=Servo"):
        get_settings(start_from=trained.run)


@pytest.mark.parametrize("config", [None, "evoctl.toml"])
def test_task_specific_settings_apply_to_named_task_only(config, caplog):
    text = 'task = "servo"\nseed = 3\nmax_steps = 9\nstop_at = -1\ncontroller = "law.py:f"\n[actuators.all]\nlag = 0.1'
    Path("evoctl.toml").write_text(text)
    other = get_settings("Pendulum-v1", config)
    assert (other.hardware, other.max_steps, other.stop_at, other.controller, other.seed) == ({}, None, None, "auto", 3)
    assert "Not using max_steps, stop_at, controller, actuators from evoctl.toml" in caplog.text
    for task in (None, "SERVO", Servo, Servo(gain=3.0)):
        assert get_settings(task, config).hardware == {"actuators": {"all": {"lag": 0.1}}}


def test_explicit_config_applies_to_task_object():
    Path("model.toml").write_text('task = "servo"\n[params]\ngain = 2')
    assert get_settings(lambda: Servo(lag=0.1), "model.toml").hardware == {"params": {"gain": {"value": 2}}}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("rig.py:Motor", "./rig.py:Motor", True),
        ("rig.py:Motor", "rig:Motor", True),
        ("rig.py:Motor", "__main__:Motor", True),
        ("Pendulum", "Pendulum-v1", True),
        ("CartPole-v0", "CartPole-v1", False),
        ("rig.py:Motor", "rig.py:Heater", False),
        ("rig.py:Motor", "other:Motor", False),
        ("servo", "rig.py:Servo", False),
    ],
)
def test_is_same_task(first, second, expected):
    assert is_same_task(first, second) == is_same_task(second, first) == expected


def test_eval_and_resume_warn_of_unused_file_settings(delayed_run, caplog):
    expected = evoctl.evaluate(delayed_run, episodes=2)
    Path("evoctl.toml").write_text('task = "servo"\n[actuators.volts]\ndelay = 0.03')
    evoctl.evaluate(delayed_run, episodes=2)
    evoctl.train(resume=delayed_run)
    assert not caplog.records
    Path("evoctl.toml").write_text('task = "servo"\n[actuators.volts]\ndelay = 0.01')
    assert evoctl.evaluate(delayed_run, episodes=2) == expected
    evoctl.train(resume=delayed_run)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [text.partition(":")[0] for text in warnings] == [
        "Not using actuators.volts.delay = 0.01 from evoctl.toml"
    ] * 2


def test_fitted_run_is_simulated_with_file_hardware(delayed_run):
    evoctl.evaluate(delayed_run, episodes=2, log="log.csv")
    fitted = evoctl.fit("log.csv", task="servo", controller="linear")
    plant = Servo().with_hardware(HARDWARE)
    expected = evoctl.evaluate(fitted, task=plant, episodes=2)
    assert evoctl.evaluate(fitted, episodes=2) != expected
    Path("evoctl.toml").write_text('task = "servo"\n[actuators.volts]\ndelay = 0.03\n[params]\ngain = 2.0')
    assert evoctl.evaluate(fitted, episodes=2) == expected


def test_table_of_another_optimizer_is_reported(caplog):
    evoctl.train("servo", controller="pid", max_steps=5, cmaes={"min_step": 0.1}, cne={"survivor_share": 0.3}, **BUDGET)
    assert caplog.messages == ['Not using the table [cne]: the optimizer is cmaes. Set optimizer = "cne".']
