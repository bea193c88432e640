import numpy as np
import pytest

from evoctl.errors import InputError
from evoctl.optimizers import MaskedNetwork, SearchSpace, make_optimizer
from evoctl.optimizers.neat import GENE_DTYPE, Genomes

XOR_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = np.array([0, 1, 1, 0])


def sigmoid(total):
    """Return the paper's steepened sigmoid, 1 / (1 + exp(-4.9 x))."""
    return 0.5 + 0.5 * np.tanh(2.45 * total)


def evaluate_network(network: MaskedNetwork, thetas, steps, activation):
    """Return the outputs, shape (candidate, step, output), by the formula in MaskedNetwork's docstring."""
    value = np.zeros((len(thetas), network.column_count))
    value[:, network.input_count] = 1
    outputs = []
    for inputs in steps:
        value[:, : network.input_count] = inputs
        for row in range(network.row_count):
            weights = thetas[:, row * network.column_count : (row + 1) * network.column_count]
            value[:, network.input_count + 1 + row] = activation((weights * value).sum(axis=1))
        outputs.append(value[:, -network.output_count :].copy())
    return np.stack(outputs, axis=1)


def create_neat(network: MaskedNetwork, **arguments):
    return make_optimizer("neat", SearchSpace.from_start(np.zeros(network.size), 1.0, network), **arguments)


def find_solution(search, network, steps, expected):
    """Return the first candidate whose outputs round to `expected`, searching with the paper's fitness for XOR."""
    for _ in range(200):
        thetas = search.ask()
        errors = np.abs(evaluate_network(network, thetas, steps, sigmoid)[..., 0] - expected)
        if (solved := (errors < 0.5).all(axis=1)).any():
            return thetas[solved.argmax()]
        search.tell((len(expected) - errors.sum(axis=1)) ** 2)
    pytest.fail("not solved in 200 generations")


@pytest.mark.parametrize("seed", range(3))
def test_adds_hidden_node_to_solve_xor(seed):
    network = MaskedNetwork(input_count=2, hidden_count=6, output_count=1)
    theta = find_solution(create_neat(network, seed=seed), network, XOR_INPUTS, XOR)
    assert theta[network.neurons[0]].any()


def test_adds_recurrent_link_to_alternate_output():
    network = MaskedNetwork(input_count=1, hidden_count=2, output_count=1, recurrent=True)
    find_solution(create_neat(network), network, np.zeros((6, 1)), np.array([1, 0, 1, 0, 1, 0]))


def test_initial_topology_is_minimal():
    network = MaskedNetwork(input_count=3, hidden_count=4, output_count=2)
    minimal = np.zeros((network.row_count, network.column_count), dtype=bool)
    minimal[4:, :4] = True
    assert ((create_neat(network).ask() != 0) == minimal.ravel()).all()


def test_feed_forward_network_fills_slots_without_recurrent_links():
    network = MaskedNetwork(input_count=2, hidden_count=3, output_count=2)
    search = create_neat(network, population=40, options={"add_node_rate": 0.5, "add_link_rate": 0.9})
    row, column = np.indices((network.row_count, network.column_count)).reshape(2, -1)
    is_recurrent = column >= network.input_count + 1 + np.minimum(row, network.hidden_count)
    for _ in range(40):
        thetas = search.ask()
        assert not thetas[:, is_recurrent].any()
        search.tell(np.count_nonzero(thetas, axis=1))
    assert all(search.best[neuron].any() for neuron in network.neurons)
    assert np.count_nonzero(search.best) > 0.7 * np.count_nonzero(~is_recurrent)


def test_add_node_preserves_linear_network_output():
    rng = np.random.default_rng(0)
    network = MaskedNetwork(input_count=2, hidden_count=5, output_count=2)
    genomes = Genomes.from_thetas(network, rng.normal(size=(20, network.size)), np.zeros(network.size, dtype=bool))
    before = evaluate_network(network, genomes.compute_phenotypes(), XOR_INPUTS, lambda total: total)
    for _ in range(7):  # two more than the number of hidden slots
        splits = {}
        for genome in range(20):
            genomes.add_node(rng, genome, splits)
    assert (np.count_nonzero(genomes.compute_phenotypes(), axis=1) == 6 + 5).all()
    np.testing.assert_allclose(
        evaluate_network(network, genomes.compute_phenotypes(), XOR_INPUTS, lambda total: total), before
    )


def test_counts_excess_and_disjoint_genes():
    """Compare the parents in the paper's Figure 4."""
    genes = np.zeros((2, 10), dtype=GENE_DTYPE)
    genes["present"][0, [0, 1, 2, 3, 4, 7]] = genes["present"][1, [0, 1, 2, 3, 4, 5, 6, 8, 9]] = True
    genes["weight"][0] = 0.25
    genomes = Genomes(MaskedNetwork(3, 2, 1), genes, np.zeros((10, 2)))
    assert np.ravel(genomes.compare_genes(np.array([0]), 1)).tolist() == [2, 3, 0.25]


def test_requires_masked_network_and_bounds_that_include_zero():
    network = MaskedNetwork(input_count=1, hidden_count=1, output_count=1)
    with pytest.raises(InputError, match="MaskedNetwork"):
        make_optimizer("neat", SearchSpace.box(8, -1, 1))
    with pytest.raises(InputError, match="must include 0"):
        make_optimizer("neat", SearchSpace.box(network.size, 1, 2, network))
