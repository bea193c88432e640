"""The characteristic operator of each fixed-topology optimizer, tested through ask and tell."""

import numpy as np
import pytest

from evoctl.errors import InputError
from evoctl.optimizers import NetworkLayout, SearchSpace, make_optimizer

SPACE = SearchSpace.from_start(np.zeros(30))


def get_first_weight(thetas):
    return thetas[:, 0]


def run_two_generations(name, space=SPACE, **arguments):
    """Return the first generation sorted from best to worst, and the second generation."""
    search = make_optimizer(name, space, **arguments)
    first = search.ask()
    search.tell(get_first_weight(first))
    return first[np.argsort(-get_first_weight(first))], search.ask()


def is_inherited(children, parents):
    """Return whether each weight of `children` equals that weight of any of `parents`."""
    return (children[:, None] == parents).any(axis=1)


def test_pso_social_coefficient_is_uniform():
    search = make_optimizer("pso", SPACE, population=200, options={"inertia": 0, "swarm_pull": 2})
    before = search.ask()
    search.tell(-np.arange(200))
    coefficients = (search.ask() - before)[1:] / (before[0] - before[1:])
    np.testing.assert_allclose(np.quantile(coefficients, [0, 0.25, 0.5, 1]), [0, 0.5, 1, 2], atol=0.05)


@pytest.mark.filterwarnings("error")
def test_pso_stays_finite_with_divergent_settings():
    search = make_optimizer("pso", SPACE, options={"inertia": 1, "own_pull": 4, "swarm_pull": 4})
    for _ in range(1500):
        search.tell(get_first_weight(search.ask()))
    assert np.isfinite(search.ask()).all()


def test_epso_adds_immigrant_and_child():
    first, second = run_two_generations("epso", options={"mutation_rate": 0})
    assert len(second) == len(first) + 2
    assert not is_inherited(second[-2:-1], first).any()
    assert is_inherited(second[-1:], first[:20]).all()


@pytest.mark.parametrize("candidate_index", [-2, -1])
def test_epso_retains_immigrant_or_child_with_best_fitness(candidate_index):
    search = make_optimizer("epso", SPACE, population=3)
    search.tell(np.zeros(len(search.ask())))
    thetas = search.ask()
    search.tell(np.eye(5)[candidate_index])
    np.testing.assert_array_equal(search.best, thetas[candidate_index])


def test_eo_with_zero_turnover_creates_one_child():
    first, second = run_two_generations("eo", options={"turnover": 0, "mutation_rate": 1})
    assert len(second) == 1
    assert np.abs(second - first).min(axis=0).max() <= 0.1


def test_cne_creates_80_children_from_best_20():
    first, second = run_two_generations("cne", options={"mutation_rate": 0.3})
    assert (len(first), len(second)) == (100, 80)
    assert not is_inherited(second, first[20:]).any()
    assert is_inherited(second, first[:20]).mean() == pytest.approx(0.7, abs=0.03)


def test_cosyne_permutes_survivors_within_subpopulations():
    first, second = run_two_generations("cosyne", population=20, options={"mutation_rate": 0})
    survivors = second[:10]
    offspring = second[10:]
    np.testing.assert_array_equal(np.sort(survivors, axis=0), np.sort(first[:10], axis=0))
    assert (survivors == first[:10]).mean() < 0.2
    assert is_inherited(offspring, first[:5]).all()


def test_cosyne_without_permute_all_preserves_fit_networks():
    first, second = run_two_generations("cosyne", population=20, noisy=True, options={"permute_all": False})
    assert (second[:10] == first[:10]).mean() > 0.9


def test_esp_evaluates_each_neuron_equally_often():
    neurons = list(np.arange(28).reshape(7, 4).T)
    first, _ = run_two_generations("esp", SearchSpace.from_start(np.zeros(30), layout=NetworkLayout(neurons)))
    for weights in [*neurons, [28, 29]]:
        assert np.unique(first[:, weights], axis=0, return_counts=True)[1].tolist() == [10] * 20


def test_esp_applies_burst_mutation_when_stalled():
    search = make_optimizer("esp", SPACE, options={"burst_after": 3, "burst_size": 0.001})
    for _ in range(3):
        thetas = search.ask()
        assert np.median(np.abs(thetas - search.best)) > 0.1
        search.tell(np.zeros(len(thetas)))
    assert np.median(np.abs(search.ask() - search.best)) == pytest.approx(0.001, rel=0.3)


def test_esp_rejects_out_of_range_layout():
    with pytest.raises(InputError, match="outside 0 to 2"):
        make_optimizer("esp", SearchSpace.box(3, -1, 1, NetworkLayout([np.array([2, 3])])))


@pytest.mark.parametrize("name", ["pso", "eo", "epso", "cne", "esp", "cosyne"])
def test_initial_population_covers_first_spread(name):
    assert 9.5 < np.abs(make_optimizer(name, SPACE, options={"first_spread": 10}).ask()).max() <= 10
