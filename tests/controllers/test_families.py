"""The controller families against their formulas in NumPy, and the invariants common to all controllers."""

from dataclasses import replace

import numpy as np
import pytest

from evoctl.contract import Feature, Output
from evoctl.controllers.architecture import build_architecture
from evoctl.controllers.controller import Controller
from evoctl.controllers.inputs import remove_input_guards
from evoctl.errors import InputError
from evoctl.plants.builtin.classic import CartPole, Pendulum
from tests.support.targets import KernelTarget, make_contract, make_random_controller, record_actions, record_responses

OBSERVATIONS = np.random.default_rng(0).uniform(-2, 2, (40, 3))
UNBOUNDED_OUTPUTS = [Output(f"u{index}", -np.inf, np.inf, 0.0) for index in range(6)]
DISCRETE_OUTPUTS = [Output("gear", 2, 4, 2, discrete=True)]


def softsign(x):
    return x / (1 + np.abs(x))


def apply_layer(table, x):
    rows = table.reshape(-1, x.shape[-1] + 1)
    return rows[:, 0] + x @ rows[:, 1:].T


@pytest.mark.parametrize(("spec", "output_count"), [("linear", 1), ("linear", 6), ("mlp:5", 2), ("mlp:20,7", 6)])
def test_feed_forward_network_matches_numpy(spec, output_count):
    controller = make_random_controller(spec, make_contract(outputs=UNBOUNDED_OUTPUTS[:output_count]))
    *hidden_tables, output_table = controller.get_tables().values()
    x = OBSERVATIONS
    for table in hidden_tables:
        x = softsign(apply_layer(table, x))
    np.testing.assert_allclose(
        record_actions(KernelTarget(controller), OBSERVATIONS), apply_layer(output_table, x), atol=1e-5
    )


def test_recurrent_network_matches_numpy_and_resets_state():
    controller = make_random_controller("rnn:4", make_contract(outputs=UNBOUNDED_OUTPUTS[:1]))
    hidden_table, output_table = controller.get_tables().values()
    hidden_state = np.zeros(4)
    expected = []
    for observation in OBSERVATIONS:
        hidden_state = softsign(apply_layer(hidden_table, np.r_[observation, hidden_state]))
        expected.append(apply_layer(output_table, hidden_state))
    target = KernelTarget(controller)
    for _ in range(2):
        np.testing.assert_allclose(record_actions(target, OBSERVATIONS), expected, atol=1e-5)


def test_discrete_action_is_argmax_of_raw_outputs():
    controller = make_random_controller("linear", make_contract(outputs=DISCRETE_OUTPUTS))
    expected = 2 + apply_layer(controller.weights, OBSERVATIONS).argmax(axis=1)
    assert record_actions(KernelTarget(controller), OBSERVATIONS).ravel().tolist() == expected.tolist()


def test_softmax_samples_match_probabilities_and_depend_on_seed():
    logits = np.array([0.5, -1.0, 1.2])
    target = KernelTarget(build_architecture("softmax", make_contract(1, DISCRETE_OUTPUTS)).create_controller(logits))
    samples = record_actions(target, np.ones((6000, 1))).ravel()
    np.testing.assert_allclose(np.bincount(samples - 2) / 6000, np.exp(logits) / np.exp(logits).sum(), atol=0.02)
    assert (record_actions(target, np.ones((50, 1))).ravel() == samples[:50]).all()
    target.seed(1)
    assert [target.step([1])[1][0] for _ in range(50)] != samples[:50].tolist()


@pytest.mark.parametrize(("plant_class", "spec", "weight_count"), [(Pendulum, "mlp:16", 81), (CartPole, "softmax", 8)])
def test_architecture_has_expected_weight_count(plant_class, spec, weight_count):
    assert build_architecture(spec, plant_class().simulation.model.contract).program.weight_count == weight_count


@pytest.mark.parametrize("spec", ["linear+mirror", "mlp:4,3+mirror+direct+previous", "rnn:3+mirror"])
def test_mirrored_controller_is_exactly_odd(spec):
    target = KernelTarget(make_random_controller(spec, Pendulum().simulation.model.contract))
    assert record_actions(target, OBSERVATIONS).std() > 0.1
    np.testing.assert_array_equal(
        record_actions(target, OBSERVATIONS * [1, -1, -1]), -record_actions(target, OBSERVATIONS)
    )


ALL_FEATURES = tuple(map(Feature, ["wrap", "sincos", "rate", "integral"]))


@pytest.mark.parametrize("features", [(), ALL_FEATURES])
@pytest.mark.parametrize("spec", ["linear", "mlp:8+direct+tanh", "rnn:4+previous"])
def test_non_finite_input_returns_fallback_and_extreme_input_returns_valid_action(spec, features):
    output = Output("u", 0.1, 0.7, 0.3)
    target = KernelTarget(make_random_controller(spec, make_contract(outputs=[output], features=features)))
    expected = record_responses(target, OBSERVATIONS[:4])
    for non_finite_value in (np.nan, np.inf, -np.inf):
        responses = record_responses(target, [*OBSERVATIONS[:2], [0, non_finite_value, 0], *OBSERVATIONS[2:4]])
        assert responses.pop(2) == (1, [float(np.float32(0.3)).hex()])
        assert responses == expected
    extreme_observations = np.random.default_rng(0).choice([3.4e38, -3.4e38, 1e20, 0], (200, 3))
    actions = record_actions(target, extreme_observations)
    assert ((actions >= 0.1) & (actions <= 0.7)).all()
    assert features or {status for status, _ in record_responses(target, extreme_observations)} == {0}


def test_input_outside_nominal_range_is_not_clipped():
    target = KernelTarget(
        build_architecture("linear+nobias", make_contract(1, UNBOUNDED_OUTPUTS[:1])).create_controller(np.ones(1))
    )
    assert record_actions(target, [[5e4]]).item() == 5e4


def test_removing_input_guards_preserves_responses_to_finite_inputs():
    controller = make_random_controller("rnn:4", make_contract(features=ALL_FEATURES))
    unguarded = replace(controller, program=remove_input_guards(controller.program))
    observations = np.vstack([OBSERVATIONS, 1000 * OBSERVATIONS])
    assert record_responses(KernelTarget(unguarded), observations) == record_responses(
        KernelTarget(controller), observations
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mpl:8", "Did you mean 'mlp'"),
        ("mlp:0", "positive integers"),
        ("linear:3", "takes no size"),
        ("mlp:999999999", "over 100,000 weights"),
        ("softmax", "continuous"),
        ("mlp+mirror", "needs a plant whose `mirror`"),
        ("mlp+drect", "Did you mean 'direct'"),
    ],
)
def test_invalid_spec_raises_input_error(spec, message):
    with pytest.raises(InputError, match=message):
        build_architecture(spec, make_contract())


def test_save_and_load_round_trip_preserves_controller(tmp_path):
    controller = make_random_controller("rnn:3", make_contract(outputs=UNBOUNDED_OUTPUTS[:2], features=ALL_FEATURES))
    controller.save(tmp_path / "controller.json")
    loaded = Controller.load(tmp_path / "controller.json")
    assert (loaded.fingerprint, loaded.contract) == (controller.fingerprint, controller.contract)
    assert record_responses(KernelTarget(loaded), OBSERVATIONS) == record_responses(
        KernelTarget(controller), OBSERVATIONS
    )
