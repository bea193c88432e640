import json
import re
import shutil
import zlib
from pathlib import Path

import pytest
from click.testing import CliRunner

import evoctl
from evoctl.cli.main import main
from evoctl.workflows.export import TARGETS
from tests.support.targets import make_contract, make_random_controller

SKETCH = Path("firmware_out/controller_arduino/examples/ControlLoop/ControlLoop.ino")


@pytest.fixture(autouse=True)
def save_two_runs(workdir):
    for seed, run in enumerate(["first", "second"]):
        make_random_controller("mlp:2", make_contract(), seed).save(Path(run, "controller.json"))


def run_export(*arguments):
    return CliRunner().invoke(main, ["export", *arguments])


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_default_targets_are_c_and_python():
    assert json.loads(run_export("first", "--json").stdout)["files"] == [
        "firmware_out/controller.h",
        "firmware_out/controller.py",
    ]


def test_help_names_every_target():
    assert set(TARGETS) <= set(re.findall(r"\w+", run_export("--help").stdout))


def test_export_is_independent_of_directory():
    for directory in ("output", "nested/other"):
        evoctl.export("first", list(TARGETS), name="swing", dir=directory)
    assert read_files("output") == read_files("nested/other")
    assert read_files("output")[Path("swing.h")] == read_files("output")[Path("swing_arduino/src/swing.h")]


@pytest.mark.parametrize("target", TARGETS)
def test_replacement_is_reported_only_for_different_controller(target):
    outputs = [run_export(run, "--target", target).stderr for run in ("first", "first", "second")]
    assert ["Replaced" in output for output in outputs] == [False, False, True]


def test_foreign_file_aborts_export_before_any_write():
    Path("firmware_out").mkdir()
    Path("firmware_out/controller.py").write_text("user_value = 1\n")
    result = run_export("first")
    assert result.exit_code == 2 and "not made by evoctl" in result.stderr
    assert read_files("firmware_out") == {Path("controller.py"): b"user_value = 1\n"}


@pytest.mark.parametrize("change", [lambda text: text.replace("0.0f", "analogRead(A0)"), lambda text: text + "int x;"])
def test_edited_sketch_is_kept_and_library_is_updated(change):
    evoctl.export("first", "arduino")
    SKETCH.write_text(edited := change(SKETCH.read_text()))
    assert f"Kept {SKETCH}" in run_export("second", "--target", "arduino").stderr
    assert SKETCH.read_text() == edited
    assert evoctl.verify("second", dir="firmware_out/controller_arduino/src").ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target ardiuno", "Did you mean 'arduino'"),
        ("--name ../up", "not an identifier"),
        ("--target c --target arduino --name Stream", "header of its own"),
        ("--target arduino --name servo", "header of its own"),
    ],
)
def test_invalid_arguments_write_nothing(arguments, message):
    result = run_export("first", *arguments.split())
    assert result.exit_code == 2 and message in result.stderr
    assert not Path("firmware_out").exists()


def test_uncreatable_directory_exits_1():
    Path("file").touch()
    result = run_export("first", "--dir", "file/out")
    assert result.exit_code == 1 and "Could not write" in result.stderr


@pytest.mark.parametrize(
    "file",
    ["controller.h", "controller.py", "controller_arduino/src/controller.h", "controller_arduino/library.properties"],
)
def test_each_edit_is_backed_up(file):
    path = Path("firmware_out", file)
    evoctl.export("first", list(TARGETS))
    original = path.read_bytes()
    for backup, addition in ((f"{path}.bak", b"first_edit\xb5"), (f"{path}.bak2", b"second_edit")):
        path.write_bytes(original + addition)
        assert f"now in {backup}." in run_export("first", *(f"--target={target}" for target in TARGETS)).stderr
    assert Path(f"{path}.bak").read_bytes() == original + b"first_edit\xb5"
    assert Path(f"{path}.bak2").read_bytes() == original + b"second_edit"
    assert path.read_bytes() == original


def test_changed_line_endings_need_no_backup():
    for path in evoctl.export("first", list(TARGETS)).files:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    exported = evoctl.export("second", list(TARGETS))
    assert (exported.backups, exported.kept) == ({}, [])


def test_export_without_checksum_is_backed_up():
    stored = Path(__file__).parents[1] / "stored_exports/0.1.0/pid_float32"
    shutil.copytree(stored, "firmware_out")
    backups = evoctl.export("first").backups
    assert {Path(path).name: backup.read_bytes() for path, backup in backups.items()} == {
        name: (stored / name).read_bytes() for name in ("controller.h", "controller.py")
    }


@pytest.mark.parametrize(("addition", "expected"), [("", []), ("int x;", [SKETCH])])
def test_sketch_of_version_0_1_0_is_kept_only_if_edited(addition, expected):
    text = "// ControlLoop.ino: generated by evoctl 0.1.0. Save a copy.\n// Controller 0123456789abcdef\n"
    crc = f"\n// Once this file differs from its checksum, an export leaves it alone: {zlib.crc32(text.encode()):08x}\n"
    SKETCH.parent.mkdir(parents=True)
    SKETCH.write_text(text + addition + crc)
    assert evoctl.export("first", "arduino").kept == expected
