"""The contract of `Optimizer`, tested on every registered class."""

import dataclasses
import io

import numpy as np
import pytest

from evoctl.errors import EvoctlError, InputError
from evoctl.optimizers import OPTIMIZERS, MaskedNetwork, SearchSpace, make_optimizer, maximize
from evoctl.optimizers.cmaes import CMAES

pytestmark = pytest.mark.filterwarnings("error")
parametrize_optimizers = pytest.mark.parametrize("name", OPTIMIZERS)
parametrize_noisy = pytest.mark.parametrize("noisy", [False, True])

NETWORK = MaskedNetwork(
    input_count=2, hidden_count=1, output_count=1, recurrent=True
)  # a layout that suits every method
BOX = SearchSpace.box(NETWORK.size, -3, 3, NETWORK)
OPTIMUM = np.array([0, 0, 0, 0, 0, 1.0, -2.0, 0.5, 0, 0])  # on the links that NEAT starts with


def sphere(thetas):
    return -((thetas - OPTIMUM) ** 2).sum(axis=1)


def run_generations(search, fitness, generations):
    candidates = []
    for _ in range(generations):
        candidates.append(search.ask())
        search.tell(fitness(candidates[-1]))
    return np.concatenate(candidates)


@parametrize_optimizers
def test_finds_optimum_of_sphere(name):
    assert np.abs(maximize(sphere, BOX, name, generations=150) - OPTIMUM).max() < 0.15


@parametrize_optimizers
def test_noisy_search_is_invariant_to_generation_offsets(name):
    """Add one offset to each generation's fitness, as happens when its candidates run_generations the same episodes."""
    baseline = make_optimizer(name, BOX, noisy=True)
    perturbed = make_optimizer(name, BOX, noisy=True)
    rng = np.random.default_rng(0)

    def integer_sphere(thetas):
        return np.round(sphere(thetas) * 2**20)  # integers, so that adding an offset is integer_sphere

    expected = run_generations(baseline, integer_sphere, 40)
    actual = run_generations(perturbed, lambda thetas: integer_sphere(thetas) + rng.integers(2**30), 40)
    np.testing.assert_array_equal(actual, expected)
    assert sphere(perturbed.best[None]) > -0.5


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "cmaes"])
def test_best_solution_is_reevaluated_only_when_noisy(name):
    for noisy in (False, True):
        search = make_optimizer(name, BOX, noisy=noisy)
        run_generations(search, sphere, 3)
        best = search.best
        assert (search.ask() == best).all(axis=1).any() == noisy


@parametrize_optimizers
def test_candidates_respect_and_reach_bounds(name):
    low = np.tile([-1, -np.inf, 0, 0, -2], 2)
    high = np.tile([0.5, 1, 2, 0, 0], 2)
    space = SearchSpace(np.zeros(10), np.ones(10), low, high, NETWORK)
    search = make_optimizer(name, space)
    candidates = run_generations(search, lambda thetas: thetas[:, 5:8].sum(axis=1), 60)
    assert np.all((low <= candidates) & (candidates <= high))
    assert np.all((low <= search.best) & (search.best <= high))
    np.testing.assert_allclose(search.best[5:8], high[5:8], atol=0.1)


@parametrize_optimizers
@parametrize_noisy
def test_nan_and_infinities_rank_last(name, noisy):
    def failing_sphere(thetas):
        failures = np.resize([np.nan, np.inf, -np.inf], len(thetas))
        return np.where(thetas[:, 5] < 0, failures, sphere(thetas))

    search = make_optimizer(name, BOX, noisy=noisy)
    run_generations(search, lambda thetas: np.full(len(thetas), np.nan), 2)
    assert np.isfinite(run_generations(search, failing_sphere, 60)).all()
    assert failing_sphere(search.best[None]) > -0.5


@parametrize_optimizers
def test_seed_determines_candidates(name):
    seeds = 1, np.random.SeedSequence(1), 2
    first, repeated, other = (run_generations(make_optimizer(name, BOX, seed=seed), sphere, 5) for seed in seeds)
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@parametrize_optimizers
@parametrize_noisy
@pytest.mark.parametrize(("generations", "is_pending"), [(0, False), (12, False), (12, True)])
def test_restored_state_resumes_exactly(name, noisy, generations, is_pending):
    original = make_optimizer(name, BOX, seed=1, noisy=noisy)
    for _ in range(generations):
        original.tell(sphere(original.ask()))
    if is_pending:
        original.ask()
    state = original.get_state()
    file = io.BytesIO()
    expected = run_generations(original, sphere, 6)
    np.savez(file, **state)  # only now, to show that the state is a copy
    file.seek(0)

    restored = make_optimizer(name, BOX, seed=2, noisy=noisy)
    restored.restore_state(np.load(file, allow_pickle=False))
    np.testing.assert_array_equal(run_generations(restored, sphere, 6), expected)
    np.testing.assert_array_equal(restored.best, original.best)


@parametrize_optimizers
def test_warm_start_is_retained(name):
    start = np.array([0.3, -0.7, 0.1, 0.2, -0.4, 1.1, 0, 0.9, -1.3, 0.6])
    warm = make_optimizer(name, dataclasses.replace(BOX, start=start, is_warm_start=True))
    np.testing.assert_array_equal(warm.best, start)
    if name != "cmaes":
        run_generations(warm, lambda thetas: (thetas == start).all(axis=1), 5)
        np.testing.assert_array_equal(warm.best, start)
    cold = make_optimizer(name, dataclasses.replace(BOX, start=start))
    assert not (cold.ask() == start).all(axis=1).any()


@parametrize_optimizers
def test_reports_convergence(name):
    stall_options = {} if name in ("cmaes", "pso", "epso") else {"patience": 5}
    search = make_optimizer(name, BOX, options={"tolerance": 1e-3} | stall_options)
    run_generations(search, sphere, 1)
    assert not search.has_converged
    while not search.has_converged:
        run_generations(search, sphere, 1)
        assert search.generation < 1000


@parametrize_optimizers
@parametrize_noisy
def test_accepts_min_population_and_rejects_less(name, noisy):
    min_population = 20 if name == "esp" else OPTIMIZERS[name].min_population
    assert np.isfinite(
        run_generations(make_optimizer(name, BOX, population=min_population, noisy=noisy), sphere, 30)
    ).all()
    with pytest.raises(InputError, match=f"population of at least {min_population}"):
        make_optimizer(name, BOX, population=min_population - 1)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "neat"])
def test_optimizes_single_weight_without_layout(name):
    best = maximize(lambda thetas: -np.abs(thetas[:, 0] - 3), SearchSpace.from_start([0.0]), name, generations=80)
    assert best == pytest.approx([3], abs=0.05)


@parametrize_optimizers
def test_caller_arrays_are_not_aliased(name):
    search = make_optimizer(name, BOX, noisy=True)
    reference = make_optimizer(name, BOX, noisy=True)
    for _ in range(3):
        thetas = search.ask()
        fitness = sphere(thetas)
        fitness.flags.writeable = False
        thetas[:] = search.best[:] = np.nan
        search.tell(fitness)
    run_generations(reference, sphere, 3)
    np.testing.assert_array_equal(search.ask(), reference.ask())


def test_only_neat_evolves_topology_and_only_esp_requires_hidden_units():
    assert [name for name in OPTIMIZERS if OPTIMIZERS[name].evolves_topology] == ["neat"]
    assert [name for name in OPTIMIZERS if OPTIMIZERS[name].requires_hidden_units] == ["esp"]


def test_auto_is_cmaes():
    assert type(make_optimizer("auto", BOX)) is CMAES


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cma", {}, "Did you mean 'cmaes'"),
        ("pso", {"inertiaa": 0.5}, "Did you mean 'inertia'"),
        ("pso", {"inertia": 1.5}, "inertia must be a number from 0 to 1"),
        ("pso", {"inertia": "0.5"}, "inertia must be a number"),
        ("pso", {"inertia": True}, "inertia must be a number"),
        ("cmaes", {"min_step": float("nan")}, "min_step must be a number of at least 0"),
        ("cmaes", {"min_step": float("inf")}, "min_step must be a number of at least 0"),
        ("cmaes", {"active": 1}, "active must be true or false"),
        ("eo", {"tournament": 2.5}, "tournament must be a whole number"),
    ],
)
def test_invalid_names_and_settings_are_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        make_optimizer(name, BOX, options=options)


def test_tell_requires_ask_and_one_fitness_per_candidate():
    search = make_optimizer("pso", BOX)
    with pytest.raises(EvoctlError, match="Call ask"):
        search.tell([1.0])
    thetas = search.ask()
    with pytest.raises(InputError, match="each of 40 candidates"):
        search.tell([1.0])
    np.testing.assert_array_equal(search.ask(), thetas)


def test_mismatched_state_is_rejected():
    state = make_optimizer("pso", BOX, population=10).get_state()
    with pytest.raises(InputError, match="population 10"):
        make_optimizer("pso", BOX, population=12).restore_state(state)
    with pytest.raises(InputError, match="not from cmaes"):
        make_optimizer("cmaes", BOX).restore_state(state)
