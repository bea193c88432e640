"""A corrupt or malicious file gives a clear error or a harmless result: no traceback, and no injected code."""

import ast
import copy
import json
import random
import re
from contextlib import suppress

import pytest

import evoctl
from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.controllers.controller import Controller
from evoctl.files import format_toml
from evoctl.graph import Tracer, scan
from evoctl.runs.settings import load_settings
from evoctl.tasks.loading import load_task
from evoctl.training.trainer import create_trainer

FILE_COUNT = 100
PAYLOAD = '*/ "\n boom() #\\'
UNUSUAL_VALUES = [
    PAYLOAD,
    "",
    "nan",
    "inf",
    0,
    -1,
    1,
    3,
    2**31,
    10**400,
    1e308,
    -0.5,
    True,
    None,
    [],
    {},
    [[]],
    [PAYLOAD],
    {"a": 1},
]


def mutate_random_value(data, generator):
    """Return a copy of `data` in which one value, selected by a random descent, is replaced or removed."""
    container = data = copy.deepcopy(data)
    while True:
        key = generator.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if not (isinstance(container[key], dict | list) and container[key] and generator.random() < 0.93):
            break
        container = container[key]
    if generator.random() < 0.15:
        del container[key]
    else:
        container[key] = (
            container[key] + 1
            if type(container[key]) is int and generator.random() < 0.4
            else generator.choice(UNUSUAL_VALUES)
        )
    return data


@pytest.mark.parametrize(
    ("task", "spec", "precision"), [("Pendulum-v1", "rnn:1", "int16"), ("CartPole-v1", "softmax", "float32")]
)
def test_mutated_controller_file_is_rejected_or_exports_safely(task, spec, precision, tmp_path):
    path = tmp_path / "controller.json"
    generator = random.Random(0)
    loaded_count = 0
    architecture = quantize_architecture(build_architecture(spec, load_task(task).contract), precision)
    architecture.create_controller(architecture.space.start, {"task": task, "seed": 0}).save(path)
    original = json.loads(path.read_text())
    for _ in range(FILE_COUNT):
        path.write_text(json.dumps(mutate_random_value(original, generator)))
        with suppress(evoctl.InputError):
            controller = Controller.load(path)
            loaded_count += 1
            assert "boom(" not in re.sub(r"/\*.*?\*/", "", render_c_header(controller, "fuzzed"), flags=re.DOTALL)
            assert "boom(" not in ast.unparse(ast.parse(render_python_module(controller, "fuzzed")))
    assert 0 < loaded_count < FILE_COUNT


SETTINGS = {
    "task": "servo",
    "controller": "mlp:2",
    "optimizer": "cne",
    "seed": 1,
    "population": 10,
    "time": 1.0,
    "cne": {"survivor_share": 0.3},
    "params": {"gain": {"value": 2, "range": [1, 3]}, "lag": 0.03},
    "sensors": {"encoder": {"noise": 0.1, "delay": 0.004}},
    "actuators": {"all": {"lag": 0.01, "step": 0.1}},
}


def test_mutated_settings_file_is_rejected_or_creates_trainer(workdir):
    generator = random.Random(0)
    loaded_count = 0
    for _ in range(FILE_COUNT):
        (workdir / "evoctl.toml").write_text(format_toml(mutate_random_value(SETTINGS, generator)))
        with suppress(evoctl.InputError):
            settings = load_settings(None, {})
            create_trainer(load_task(settings.task, settings.max_steps, settings.hardware), settings).close()
            loaded_count += 1
    assert 0 < loaded_count < FILE_COUNT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("controller.json", "[" * 100_000, "damaged"),
        ("controller.json", " " * (2**26 + 1), "larger than 64 MB"),
        ("evoctl.toml", "a = " + "[" * 100_000, "not valid TOML"),
        ("evoctl.toml", "#" * (2**20 + 1), "larger than 1 MB"),
    ],
    ids=lambda value: value[:16],
)
def test_oversized_or_deeply_nested_file_is_rejected(name, content, message, workdir):
    (workdir / name).write_text(content)
    with pytest.raises(evoctl.InputError, match=message):
        evoctl.export(".") if name == "controller.json" else evoctl.train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population": 100_000, "episodes": 100_000}, "Population x episodes"),
        ({"population": 100_000, "controller": "mlp:64,64"}, "Population x weights"),
    ],
)
def test_oversized_search_is_rejected(settings, message, workdir):
    with pytest.raises(evoctl.InputError, match=message):
        evoctl.train(**settings)


@pytest.mark.parametrize(("count", "depth", "message"), [(1000, 3, "operations"), (2, 14, "nest")])
def test_oversized_program_is_rejected(count, depth, message):
    def trace_nested_loops(x, depth):
        return (
            scan(count, lambda _, carried: ([trace_nested_loops(carried[0], depth - 1)], []), [x])[0][0]
            if depth
            else x * x
        )

    tracer = Tracer()
    tracer.add_output("y", [trace_nested_loops(tracer.add_input("x", 1)[0], depth)])
    with pytest.raises(evoctl.InputError, match=message):
        tracer.build_program()
