"""NEAT networks against their formula in NumPy, and pruned networks against the dense form used in training."""

import numpy as np
import pytest

from evoctl.contract import Contract, Input, Output
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.neat import build_neat_architecture
from tests.support.targets import KernelTarget, make_contract, record_actions, record_responses

UNBOUNDED_OUTPUTS = [Output(name, -1e30, 1e30, 0.0) for name in "uv"]  # actions equal the raw outputs
SYMMETRIC_CONTRACT = Contract(
    (Input("x", -2.0, 2.0, odd=True), Input("y", -2.0, 2.0), Input("z", -2.0, 2.0, odd=True)),
    (Output("u", -1.0, 1.0, 0.0, odd=True),),
    0.01,
)
OBSERVATIONS = np.concatenate([np.zeros((2, 3)), -np.zeros((2, 3)), np.random.default_rng(0).uniform(-2, 2, (12, 3))])


def sample_sparse_candidate(architecture, seed, density):
    rng = np.random.default_rng(seed)
    return (
        rng.normal(size=architecture.space.size)
        * architecture.connection_mask.ravel()
        * (rng.random(architecture.space.size) < density)
        + 0.0
    )


def create_dense_controller(architecture, candidate):
    """Return `candidate` as training evaluates it: a dense network with weight 0 for each absent connection."""
    return Controller(
        architecture.spec, architecture.contract, architecture.program, architecture.get_weights(candidate)
    )


@pytest.mark.parametrize("spec", ["linear", "mlp:3", "rnn:3", "rnn:14"])
def test_dense_network_matches_numpy(spec):
    architecture = build_neat_architecture(spec, make_contract(outputs=UNBOUNDED_OUTPUTS))
    network = architecture.network
    candidate = sample_sparse_candidate(architecture, 0, density=1)
    matrix = candidate.reshape(network.row_count, -1)
    values = np.zeros(network.column_count)
    expected = []
    for observation in OBSERVATIONS:
        values[:4] = [*observation, 1]
        weighted_sums = []
        for node, weights in enumerate(matrix):
            weighted_sums.append(weights @ values)
            values[4 + node] = weighted_sums[-1] / (1 + abs(weighted_sums[-1]))
        expected.append(weighted_sums[-2:])
    np.testing.assert_allclose(
        record_actions(KernelTarget(create_dense_controller(architecture, candidate)), OBSERVATIONS),
        expected,
        atol=1e-3,
    )


@pytest.mark.parametrize("spec", ["mlp:4", "rnn:4", "rnn:3+mirror+offset+previous", "mlp:15+nobias+tanh"])
def test_pruned_network_is_bit_identical_to_dense_network(spec):
    architecture = build_neat_architecture(
        spec, SYMMETRIC_CONTRACT if "mirror" in spec else make_contract(outputs=UNBOUNDED_OUTPUTS)
    )
    for seed, density in enumerate([0, 0.1, 0.2, 0.3, 0.5, 1]):
        candidate = sample_sparse_candidate(architecture, seed, density)
        pruned = architecture.create_controller(candidate)
        dense = create_dense_controller(architecture, candidate)
        assert record_responses(KernelTarget(pruned), OBSERVATIONS) == record_responses(
            KernelTarget(dense), OBSERVATIONS
        )


def test_pruning_removes_dead_connections_and_states():
    architecture = build_neat_architecture("rnn:3", make_contract(2))
    matrix = np.zeros((4, 7))  # columns: x0, x1, the bias, three hidden nodes and the output
    matrix[0, [0, 3]] = 1, 2  # has a self-loop and a connection to the output
    matrix[1, [1, 4]] = 8, 8  # has no path to the output
    matrix[2, 5] = 9  # has only a self-loop as input
    matrix[3, [1, 3, 5]] = 3, 4, 9
    pruned = architecture.create_controller(matrix.ravel())
    assert pruned.weights.tolist() == [1, 2, 3, 4]
    assert len(pruned.program.states) == 1


def test_mirrored_network_is_symmetric():
    architecture = build_neat_architecture("rnn:3+mirror", SYMMETRIC_CONTRACT)
    target = KernelTarget(architecture.create_controller(sample_sparse_candidate(architecture, 0, density=1)))
    actions = record_actions(target, OBSERVATIONS)
    assert actions[4:].all()
    np.testing.assert_array_equal(record_actions(target, OBSERVATIONS * [-1, 1, -1]), -actions)


def test_offset_makes_mirrored_action_nonzero_at_zero_input():
    architecture = build_neat_architecture("linear+mirror+offset+nobias", SYMMETRIC_CONTRACT)
    pruned = architecture.create_controller(np.array([1.0, 0, 0, 1, 0]))
    assert record_actions(KernelTarget(pruned), OBSERVATIONS[:1]).item() == 1.25 / 2
