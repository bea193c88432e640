import cma
import numpy as np
import pytest

from evoctl.optimizers import SearchSpace, make_optimizer, maximize


def ellipsoid(thetas):
    return -(thetas**2) @ np.logspace(0, 6, thetas.shape[1])


def rosenbrock(thetas):
    head = thetas[:, :-1]
    tail = thetas[:, 1:]
    return -(100 * (tail - head**2) ** 2 + (1 - head) ** 2).sum(axis=1)


def linear(thetas):
    return thetas.sum(axis=1)


def create_pycma(start, population, **options):
    options |= {"popsize": population, "verbose": -9, "CMA_mirrors": 0, "seed": 1}
    return cma.CMAEvolutionStrategy(start, 1.0, options)


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("fitness", [rosenbrock, linear])
@pytest.mark.parametrize(("size", "population"), [(2, 5), (8, 16), (20, 65)])
def test_distribution_matches_pycma_on_identical_samples(size, population, fitness, active):
    start = np.linspace(-1, 2, size)
    space = SearchSpace.from_start(start)
    search = make_optimizer("cmaes", space, population=population, options={"active": active, "mirrored": False})
    oracle = create_pycma(start, population, CMA_active=active)
    # Any square root of C whitens a step. evoctl uses the Cholesky factor, so pycma is given that one too.
    oracle.sm.transform_inverse = lambda y: np.linalg.solve(np.linalg.cholesky(oracle.sm.C), y)
    for _ in range(12):
        samples = search.ask()
        search.tell(fitness(samples))
        oracle.ask()
        oracle.sm.update_now(-1)
        oracle.tell(list(samples), list(-fitness(samples)), check_points=False)
        np.testing.assert_allclose(search.mean, oracle.mean, rtol=1e-6)
        np.testing.assert_allclose(search.sigma, oracle.sigma, rtol=1e-3)
        np.testing.assert_allclose(search.covariance, oracle.sm.C, atol=1e-3 * oracle.sm.C.max())


def test_evaluation_count_is_comparable_to_pycma():
    def count_evaluations(ask, tell):
        for generation in range(1, 2000):
            samples = np.array(ask())
            tell(samples, ellipsoid(samples))
            if ellipsoid(samples).max() > -1e-8:
                return generation * len(samples)
        pytest.fail("no convergence")

    search = make_optimizer("cmaes", SearchSpace.from_start(np.ones(10)))
    oracle = create_pycma(np.ones(10), 10)
    evaluation_count = count_evaluations(search.ask, lambda _, fitness: search.tell(fitness))
    pycma_count = count_evaluations(oracle.ask, lambda samples, fitness: oracle.tell(list(samples), list(-fitness)))
    assert evaluation_count < 1.2 * pycma_count


@pytest.mark.parametrize("population", [8, 9])
def test_mirrored_sampling_does_not_bias_step_size(population):
    rng = np.random.default_rng(0)
    search = make_optimizer("cmaes", SearchSpace.from_start(np.zeros(300)), population=population)
    for _ in range(1000):
        search.tell(rng.random(len(search.ask())))
    assert 0.4 < search.sigma < 2.5  # normalized as if unmirrored, it falls to about 0.2


def test_converges_on_rosenbrock():
    np.testing.assert_allclose(maximize(rosenbrock, SearchSpace.from_start(np.zeros(8), 0.5)), 1, atol=1e-5)


def test_diagonal_covariance_converges_on_ellipsoid():
    best = maximize(ellipsoid, SearchSpace.from_start(np.ones(30)), options={"diagonal_above": 0})
    np.testing.assert_allclose(best, 0, atol=1e-5)


def test_state_size_is_linear_in_high_dimension():
    search = make_optimizer("cmaes", SearchSpace.from_start(np.zeros(5000)))
    search.tell(linear(search.ask()))
    assert max(array.size for array in search.get_state().values()) <= 5000 * search.population


def test_step_size_grows_to_leave_plateau():
    def distant_peak(thetas):
        return np.maximum(0, 15 - np.abs(thetas[:, 0] - 25))

    assert maximize(distant_peak, SearchSpace.from_start(np.zeros(3)))[0] == pytest.approx(25, abs=0.01)


def test_step_size_growth_is_limited_by_bounds():
    search = make_optimizer("cmaes", SearchSpace.box(10, -3, 3))
    for _ in range(10):
        search.tell(np.zeros(len(search.ask())))
    for _ in range(60):
        search.tell(-np.square(search.ask() - 1).sum(axis=1))
    np.testing.assert_allclose(search.best, 1, atol=0.1)


def test_converges_on_constant_fitness():
    search = make_optimizer("cmaes", SearchSpace.from_start(np.zeros(3)))
    for _ in range(search.settings.plateau_patience):
        assert not search.has_converged
        search.tell(np.zeros(len(search.ask())))
    assert search.has_converged


def test_step_size_respects_min_step():
    space = SearchSpace.from_start(np.zeros(5), scale=4)
    search = make_optimizer("cmaes", space, population=100, options={"min_step": 0.5})
    for _ in range(40):
        search.tell(-np.square(search.ask()).sum(axis=1))
    assert np.sqrt(np.mean(search.ask() ** 2)) == pytest.approx(2, rel=0.2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fitness", [linear, ellipsoid, lambda thetas: -np.abs(linear(thetas))])
@pytest.mark.parametrize("options", [{}, {"min_step": 0.1}, {"diagonal_above": 0}])
def test_candidates_stay_finite_after_convergence(fitness, options):
    search = make_optimizer("cmaes", SearchSpace.from_start(np.ones(2)), population=40, options=options)
    for _ in range(1200):
        search.tell(fitness(search.ask()))
    assert np.isfinite(search.ask()).all()
