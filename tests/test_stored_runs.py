"""Runs that an earlier release wrote still load in full. Never regenerate them: add a directory for a new release."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import evoctl
from evoctl.runs.run import open_run
from tests.support.targets import build_c_target, build_python_target, record_responses

STORED = Path(__file__).parent / "stored_runs"

# What the version that wrote each run gave for `evoctl eval --episodes 5`.
RETURNS = {
    "0.1.0/cartpole_finished": 500.0,
    "0.1.0/pendulum_interrupted": -1009.5266,
    "0.1.0/servo_interrupted": -85.78708,
}


@pytest.fixture
def run(stored, workdir):
    return shutil.copytree(STORED / stored, workdir / "run")


def read_history(run):
    with (run / "history.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("stored", RETURNS)
def test_return_is_unchanged_and_export_verifies(stored, run):
    assert evoctl.evaluate(run, episodes=5).mean_return == pytest.approx(RETURNS[stored], rel=1e-4)
    evoctl.export(run, "c")
    assert evoctl.verify(run).ok


@pytest.mark.parametrize(
    ("stored", "generations"),
    [
        ("0.1.0/auto_interrupted", 12),
        ("0.1.0/pid_interrupted", 12),
        ("0.1.0/pendulum_interrupted", 60),
        ("0.1.0/servo_interrupted", 8),
    ],
)
def test_interrupted_run_resumes_with_its_history(run, generations):
    stored_rows = read_history(run)
    stored_controller = open_run(run).controller
    trained = evoctl.train(resume=run)
    rows = read_history(run)
    assert rows[: len(stored_rows)] == stored_rows
    assert [int(row["generation"]) for row in rows] == list(range(1, generations + 1))
    assert trained.validation_return >= stored_controller.provenance["validation_return"]


@pytest.mark.parametrize("stored", ["0.1.0/servo_interrupted"])
def test_stored_settings_and_controller_start_new_run(run):
    stored_controller = open_run(run).controller
    trained = evoctl.train(config=run / "settings.toml", start_from=run, generations=1)
    assert (trained.controller, trained.weights) == (stored_controller.spec, len(stored_controller.weights))
    assert trained.validation_return >= stored_controller.provenance["validation_return"] - 0.1 * abs(
        trained.validation_return
    )


@pytest.mark.parametrize(
    "directory", sorted(path.parent for path in STORED.glob("*/*/responses.npz")), ids=lambda path: path.name
)
def test_exports_reproduce_recorded_actions(directory, tmp_path):
    """responses.npz holds the statuses and actions of the Python export of the release that wrote the run."""
    controller = open_run(directory).controller
    with np.load(directory / "responses.npz") as recorded:
        observations = recorded["observations"]
        expected = [
            (status, [action.hex() for action in actions])
            for status, actions in zip(recorded["statuses"].tolist(), recorded["actions"].tolist(), strict=True)
        ]
    assert record_responses(build_python_target(controller, tmp_path), observations) == expected
    assert record_responses(build_c_target(controller, tmp_path), observations) == expected
