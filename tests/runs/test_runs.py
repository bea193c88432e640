"""Reservation of run directories, and the choice of the default run."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import evoctl
from evoctl.runs.run import create_run_directory, find_last_finished_run
from evoctl.training import checkpoint

pytestmark = pytest.mark.usefixtures("workdir")

STORED_RUN = Path(__file__).parents[1] / "stored_runs/0.1.0/cartpole_finished"


def train_run(**options):
    settings = {"controller": "linear", "generations": 2, "population": 4, "episodes": 1, "max_steps": 5, "workers": 1}
    return evoctl.train("Pendulum-v1", **settings | options).run


def fit_run(**options):
    np.savetxt("log.csv", np.arange(20).reshape(10, 2) ** 2, delimiter=",")
    return evoctl.fit("log.csv", controller="linear", **options).run


def convert_model(**options):
    return evoctl.from_sklearn(Ridge().fit([[0], [1]], [0, 1]), [[0], [1]], **options).run


def set_modification_time(directory, seconds):
    for path in Path(directory).iterdir():
        os.utime(path, (seconds, seconds))


@pytest.mark.parametrize("create_run", [train_run, fit_run, convert_model])
def test_default_run_is_last_finished_in_any_directory(create_run, tmp_path_factory):
    for output_directory in (None, "best", tmp_path_factory.mktemp("elsewhere"), "runs/named", None):
        expected = create_run(out=output_directory)
        assert find_last_finished_run() == expected


def test_default_run_survives_copying_and_deletion(workdir, tmp_path_factory, monkeypatch):
    runs = [convert_model(), convert_model(out="runs/a"), convert_model(out=workdir / "best é")]
    monkeypatch.chdir(shutil.copytree(workdir, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True))
    set_modification_time(runs[0], 4e9)
    assert find_last_finished_run() == Path("best é")
    shutil.rmtree("best é")
    assert find_last_finished_run() == runs[1]


def test_run_in_training_or_failed_is_not_default(monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(evoctl.InputError, match="No run has finished: runs/001-Pendulum-v1 is still in training"):
        train_run(progress=lambda _: evoctl.export())
    finished = convert_model()
    defaults = []
    last = train_run(progress=lambda _: defaults.append(find_last_finished_run()))
    assert defaults == [finished, finished]
    assert f"Skipping {last}" in caplog.text
    assert find_last_finished_run() == last
    resumed = evoctl.train(resume="001-Pendulum-v1", progress=lambda _: defaults.append(find_last_finished_run()))
    assert defaults[2:] == [last]
    assert find_last_finished_run() == resumed.run


def test_runs_without_status_file_are_ordered_by_number():
    for name, seconds in (("999-a", 4e9), ("1000-a", 3e9), ("named", 2e9)):
        set_modification_time(shutil.copytree(STORED_RUN, f"runs/{name}"), seconds)
    assert find_last_finished_run() == Path("runs/1000-a")
    set_modification_time("runs/named", 5e9)
    assert find_last_finished_run() == Path("runs/named")
    expected = convert_model()
    assert find_last_finished_run() == expected


def test_invalid_index_lines_are_skipped():
    expected = convert_model(out="best")
    with Path("runs/.index").open("ab") as file:
        file.write(b'<<<<<<< HEAD\n\xff\n3\n"deleted"\n')
    assert find_last_finished_run() == expected


def test_unwritable_index_keeps_run(caplog):
    Path("runs").touch()
    assert (convert_model(out="best") / "controller.json").exists()
    assert "need best as their RUN" in caplog.text


@pytest.mark.parametrize("create_first", [train_run, fit_run])
@pytest.mark.parametrize("create_second", [train_run, fit_run, convert_model])
def test_output_directory_in_use_is_refused(create_first, create_second):
    errors = []

    def start_second_command(_):
        with pytest.raises(evoctl.InputError, match="overwrites no run") as error:
            create_second(out="shared")
        errors.append(error)

    create_first(out="shared", progress=lambda event: Path("shared").exists() and start_second_command(event))
    assert errors


def test_only_one_concurrent_reservation_succeeds():
    def reserve_directory(subject):
        with suppress(evoctl.InputError):
            return create_run_directory("shared", subject)

    with ThreadPoolExecutor(16) as pool:
        assert list(filter(None, pool.map(reserve_directory, ["task"] * 16))) == [Path("shared")]


def test_interrupted_fit_releases_output_directory():
    def interrupt_fit(line):
        if line.startswith("Fitting"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_run(out="output", progress=interrupt_fit)
    assert fit_run(out="output") == Path("output")
