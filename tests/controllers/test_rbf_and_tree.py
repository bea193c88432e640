"""The rbf and tree families against their definitions in NumPy."""

import numpy as np
import pytest

import evoctl
from evoctl.contract import Contract, Input, Output
from evoctl.controllers.architecture import build_architecture
from evoctl.rollouts.policy import predict_actions


def create_random_case(spec, input_count):
    """Return a random controller for `spec`, its weight tables by name, and 50 random observations."""
    # Inputs with the range +-2 are not scaled, and an unbounded output has no squashing function.
    contract = Contract(tuple(Input(f"x{i}", -2, 2) for i in range(input_count)), (Output("u", -np.inf, np.inf, 0),))
    architecture = build_architecture(spec, contract)
    generator = np.random.default_rng(0)
    controller = architecture.create_controller(architecture.space.sample(generator, 1)[0])
    tables = {table.name: values for table, values in controller.get_tables().items()}
    return controller, tables, generator.uniform(-2, 2, (50, input_count)).astype(np.float32)


@pytest.mark.parametrize("input_count", [3, 20])
def test_rbf_is_weighted_sum_of_gaussians(input_count):
    controller, tables, observations = create_random_case("rbf:5", input_count)
    mean_squared_distances = np.square(observations[:, None] - tables["centres"].reshape(5, input_count)).mean(axis=2)
    expected = tables["heights"][0] + np.exp(-mean_squared_distances) @ tables["heights"][1:]
    np.testing.assert_allclose(predict_actions(controller, observations)[:, 0], expected, atol=1e-5)


def test_tree_returns_leaf_selected_by_splits():
    controller, tables, observations = create_random_case("tree:4", 3)
    for observation, (action,) in zip(observations, predict_actions(controller, observations), strict=True):
        node = 0
        while node < 15:
            node = 2 * node + (2 if observation[int(tables["split_inputs"][node])] > tables["thresholds"][node] else 1)
        assert action == tables["leaves"][node - 15]


@pytest.mark.parametrize("spec", ["rbf:4", "tree:2"])
def test_family_learns_cartpole_from_random_initialization(spec, tmp_path):
    trained = evoctl.train("CartPole-v1", controller=spec, stop_at=475, generations=300, workers=1, out=tmp_path)
    assert trained.mean_return > 450


def test_tree_exceeding_weight_limit_is_rejected():
    with pytest.raises(evoctl.InputError, match="over 100,000 weights"):
        create_random_case("tree:999999999", 2)
