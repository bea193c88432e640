"""Training in integers, from scratch and from a float run, and the footprint of the result on a chip."""

import json

import numpy as np
import pytest

import evoctl
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.neat import build_neat_architecture
from evoctl.errors import InputError
from evoctl.tasks.loading import load_task
from evoctl.verification.checks import measure_footprint
from tests.support.targets import make_contract
from tests.verification.tools import require_programs, requires_avr


def train_pendulum(**settings):
    return evoctl.train("Pendulum-v1", workers=1, **settings)


def load_controller(run):
    return Controller.load(run.run / "controller.json")


@pytest.fixture(scope="module")
def float_run(tmp_path_factory):
    return train_pendulum(controller="mlp:8", generations=120, out=str(tmp_path_factory.mktemp("float") / "run"))


def test_int8_search_solves_cartpole(workdir):
    run = evoctl.train("CartPole-v1", precision="int8", workers=1)
    assert run.solved
    assert {values.dtype.name for values in load_controller(run).get_tables().values()} == {"int8"}


def test_float_run_converts_and_continues_training(float_run, workdir):
    converted = train_pendulum(start_from=str(float_run.run), precision="int16", generations=1)
    assert load_controller(converted).precision == "int16"
    assert converted.validation_return > 1.01 * float_run.validation_return
    continued = train_pendulum(start_from=str(converted.run), precision="int16", generations=3)
    assert continued.validation_return >= converted.validation_return
    for name, values in load_controller(float_run).get_real_tables().items():
        assert np.corrcoef(values, load_controller(continued).get_real_tables()[name])[0, 1] > 0.95
        assert np.linalg.norm(load_controller(continued).get_real_tables()[name]) == pytest.approx(
            np.linalg.norm(values), rel=0.1
        )
    with pytest.raises(InputError, match="Add --precision int16"):
        train_pendulum(start_from=str(converted.run), precision="float32")


def test_neat_network_is_pruned_to_nonzero_connections():
    architecture = quantize_architecture(build_neat_architecture("mlp:4", make_contract()), "int16")
    candidate = np.zeros(architecture.space.size)
    candidate[-architecture.source.network.column_count :][:2] = 0.5, -2.0  # from two inputs to the output
    assert architecture.create_controller(candidate).get_real_tables()["connections"].tolist() == [0.5, -2.0]


@pytest.mark.parametrize("corruption, message", [("weight", "beyond the range"), ("range", "could overflow")])
def test_file_outside_overflow_proof_is_rejected(corruption, message, tmp_path):
    architecture = quantize_architecture(build_architecture("mlp:4", make_contract()), "int16")
    path = tmp_path / "controller.json"
    architecture.create_controller(architecture.space.start).save(path)
    data = json.loads(path.read_text())
    if corruption == "weight":
        data["weights"]["layer1"][0] = 20_000
    else:
        next(node for node in data["fixed"]["program"]["nodes"] if node.get("name") == "layer1")["range"] = None
    path.write_text(json.dumps(data))
    with pytest.raises(InputError, match=message):
        Controller.load(path)


@pytest.mark.parametrize(
    "precision, chip, cc, max_flash_bytes, max_step_cost",
    [
        pytest.param(
            "float32", "cortex-m4f", "arm-none-eabi-gcc", 780, 600, marks=require_programs("arm-none-eabi-gcc")
        ),
        pytest.param("int16", "cortex-m0", "arm-none-eabi-gcc", 600, 900, marks=require_programs("arm-none-eabi-gcc")),
        pytest.param(
            "int8", "rv32imc", "riscv64-unknown-elf-gcc", 600, 900, marks=require_programs("riscv64-unknown-elf-gcc")
        ),
        pytest.param("int16", "atmega328p", None, 1200, 9000, marks=requires_avr),
    ],
)
def test_pendulum_network_footprint_is_within_budget(precision, chip, cc, max_flash_bytes, max_step_cost):
    architecture = quantize_architecture(
        build_architecture("mlp:16", load_task("Pendulum-v1", None).contract), precision
    )
    result = measure_footprint(
        architecture.create_controller(2 * architecture.space.sample(np.random.default_rng(0), 1)[0]), chip, cc=cc
    )
    assert result.flash_bytes <= max_flash_bytes
    assert (result.max_cycles or result.max_instructions) <= max_step_cost
