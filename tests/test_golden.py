"""Golden tests of what outside programs and stored runs depend on. `make golden` rewrites the expected files."""

import csv
import dataclasses
import inspect
import json
import os
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import evoctl as ev
from evoctl.cli.main import main
from evoctl.optimizers import OPTIMIZERS
from evoctl.runs.run import open_run

GOLDEN = Path(__file__).parent / "golden"
STORED_RUNS = Path(__file__).parent / "stored_runs/0.1.0"
FAMILY_RUNS = ["law", "linear", "mlp", "mlp_tanh", "neat", "pid", "rbf", "rnn", "tree"]
SMALL_BUDGET = {"generations": 6, "population": 20, "episodes": 2, "workers": 1}


def assert_matches_golden(name, actual, compare=lambda expected: expected):
    path = GOLDEN / name
    is_json = path.suffix == ".json"
    if os.environ.get("EVOCTL_UPDATE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(actual, indent=1) + "\n" if is_json else actual, encoding="utf-8")
    text = path.read_text(encoding="utf-8")
    assert actual == compare(json.loads(text) if is_json else text)


def list_key_paths(value, prefix=""):
    """Return the sorted, dotted paths of the keys in nested dicts and lists."""
    if isinstance(value, dict):
        paths = (
            path for key, item in value.items() for path in (prefix + key, *list_key_paths(item, f"{prefix}{key}."))
        )
    else:
        paths = (path for item in value for path in list_key_paths(item, prefix)) if isinstance(value, list) else ()
    return sorted(set(paths))


def run_json_command(command):
    result = CliRunner().invoke(main, f"{command} --json", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read_csv_header(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return next(csv.reader(file))


def read_key_paths(path):
    parse = tomllib.loads if path.endswith(".toml") else json.loads
    return list_key_paths(parse(Path(path).read_text(encoding="utf-8")))


@pytest.mark.slow
def test_json_toml_and_csv_keys(workdir):
    commands = {
        "train": "train servo --controller pid --precision int16 --generations 30 --out run",
        "eval": "eval run --episodes 1 --log log.csv",
        "export": "export run",
        "verify": "verify run --chip cortex-m0",
        "report": "report run --episodes 3",
        "compare": "compare Pendulum-v1 --optimizer pso --controller linear --seeds 2 --evaluations 50 --plot c.svg",
        "fit": "fit log.csv --controller linear --optimizer cmaes --generations 2 --out fitted",
        "identify": "identify servo log.csv",
    }
    keys = {name: list_key_paths(run_json_command(command)) for name, command in commands.items()}
    keys["list"] = list(run_json_command("list"))
    for path in ("run/controller.json", "run/settings.toml", "run/status.json", "fitted/controller.json"):
        keys[path] = read_key_paths(path)
    keys["identified.toml"] = [path for path in read_key_paths("identified.toml") if path.count(".") < 2]
    for path in ("run/history.csv", "log.csv", "fitted/inputs.csv"):
        keys[path] = read_csv_header(path)
    assert_matches_golden("keys.json", keys)


def test_public_names():
    def list_parameters(name):
        value = getattr(ev, name)
        is_exception = isinstance(value, type) and issubclass(value, Exception)
        return list(inspect.signature(value).parameters) if callable(value) and not is_exception else []

    names = {
        "python": {name: list_parameters(name) for name in ev.__all__},
        "flags": {
            name: [flag for option in command.params for flag in option.opts if flag.startswith("-")]
            for name, command in sorted(main.commands.items())
        },
        "optimizers": {
            name: [field.name for field in dataclasses.fields(optimizer.settings_type)]
            for name, optimizer in OPTIMIZERS.items()
        },
    }
    assert_matches_golden("names.json", names)


@pytest.mark.parametrize("run", ["pid_int16", "rnn_float32"])
def test_exported_text(run, tmp_path):
    for path in ev.export(STORED_RUNS / run, dir=tmp_path).files:
        assert_matches_golden(f"exports/{run}{path.suffix}.txt", path.read_text(encoding="utf-8"))


def test_stored_fingerprints():
    directories = sorted(path.parent for path in STORED_RUNS.glob("*/controller.json"))
    fingerprints = {directory.name: open_run(directory).controller.fingerprint for directory in directories}
    assert_matches_golden("stored_fingerprints.json", fingerprints)


def get_seeded_result(trained):
    """Return figures that change with any change to the search, and survive the rounding of another processor."""
    weights = open_run(trained).controller.weights
    return [trained.evaluations, len(weights), float(np.abs(weights).sum()), trained.validation_return]


def assert_seeded_result(name, trained):
    assert_matches_golden(f"seeded/{name}.json", get_seeded_result(trained), lambda row: pytest.approx(row, rel=1e-4))


@pytest.mark.parametrize("family", FAMILY_RUNS)
def test_conversion_of_stored_run(family, workdir):
    """The passes find the functions of a stored Program by their ids, so a changed id changes this result."""
    run = STORED_RUNS / f"{family}_float32"
    trained = ev.train(start_from=run, precision="int16", max_steps=20, **SMALL_BUDGET | {"generations": 1})
    assert_seeded_result(f"convert_{family}", trained)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_seeded_optimizer(optimizer, workdir):
    trained = ev.train("Pendulum-v1", controller="mlp:3", optimizer=optimizer, max_steps=30, **SMALL_BUDGET)
    assert_seeded_result(optimizer, trained)


@pytest.mark.parametrize(("task", "generations"), [("MountainCar-v0", 150), ("servo", 100), ("pole2", 20)])
def test_seeded_default_search(task, generations, workdir):
    assert_seeded_result(task, ev.train(task, generations=generations, max_steps=200, workers=1))
