"""Loading a corrupt controller file raises an error that names the key path and the cause."""

import json
from functools import reduce
from operator import getitem

import pytest

from evoctl.contract import Feature
from evoctl.controllers.controller import Controller
from evoctl.errors import InputError
from tests.support.targets import make_contract, make_random_controller

REMOVED = object()
CONTROLLER = make_random_controller("mlp:2", make_contract(1, features=(Feature("rate", 10),)))


@pytest.fixture
def load_modified(tmp_path):
    """Return a function that loads `CONTROLLER` from a file with the entry at `key_path` set to `value` or removed."""

    def load_controller(key_path, value):
        path = tmp_path / "controller.json"
        CONTROLLER.save(path)
        data = json.loads(path.read_text())
        *parent_keys, last_key = (int(key) if key.isdigit() else key for key in key_path.split("."))
        parent = reduce(getitem, parent_keys, data)
        if value is REMOVED:
            del parent[last_key]
        else:
            parent[last_key] = value
        path.write_text(json.dumps(data))
        return Controller.load(path)

    return load_controller


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        ("format", REMOVED, "it is not a controller file"),
        ("version", "1", "version should be a whole number, not '1'. Restore"),
        ("version", 2, "has format version 2, and this evoctl knows 1. Upgrade"),
        ("program", REMOVED, "it has no 'program', nor the 'fixed'"),
        ("contract.inputs.0.low", REMOVED, "contract.inputs[0] has no 'low'"),
        ("contract.outputs.0.whole", REMOVED, "contract.outputs[0] has no 'whole'"),
        ("contract.outputs.0.whole", "false", "contract.outputs[0].whole should be true or false, not 'false'"),
        ("contract.period", "0,01", "contract.period should be a number, not '0,01'"),
        ("weights.output", REMOVED, "weights has no 'output'"),
        ("weights.output.0", REMOVED, "weights.output should have 3 entries, not 2"),
        ("weights.output.1", None, "weights.output[1] should be a number, not None"),
        ("program.outputs.act.0", -1, "program.outputs.act[0] should be 0 or more"),
        ("program.nodes.0.op", "cube", "at program.nodes[0], the operation 'cube' is unknown"),
    ],
)
def test_corrupt_file_error_names_key_path_and_cause(key_path, value, message, load_modified):
    with pytest.raises(InputError) as raised:
        load_modified(key_path, value)
    assert message in str(raised.value)


@pytest.mark.parametrize("prefix", ["", "contract.", "contract.inputs.0.", "contract.inputs.0.features.0.", "weights."])
def test_unknown_key_does_not_change_fingerprint(prefix, load_modified):
    assert load_modified(prefix + "note", "user text").fingerprint == CONTROLLER.fingerprint
