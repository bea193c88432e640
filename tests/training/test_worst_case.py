import numpy as np
import pytest

import evoctl as ev
from evoctl.rollouts.base import EpisodeSamples, RolloutResult
from evoctl.training.worst_case import find_worst_episodes, sort_worst_first


class Tracker(ev.Plant):
    dt = 0.1
    duration = 1.0

    a = ev.Param(0.5, range=(0, 1))
    b = ev.Param(0.5, range=(0, 1))
    c = ev.Param(0.5, range=(0, 1))
    d = ev.Param(0.5, range=(0, 1))
    x = ev.State(range=(0, 1))
    goal = ev.Setpoint((-1, 1))
    load = ev.Disturbance((0, 1))
    position = ev.Sensor((-1, 1))
    force = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"x": self.force + self.load}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return abs(self.goal - self.x)


def get_variables(simulation, samples):
    return simulation.start(list(samples.fractions.T), samples.noise_keys)


def create_resonance_runner(simulation):
    """Return a runner whose cost is mostly the set-point's size, and which fails in 2e-5 of the episodes."""

    def run_episodes(samples):
        variables = get_variables(simulation, samples)
        center = {"a": 0.3, "b": 0.7, "c": 0.4, "load.size": 0.6}
        distance = np.sqrt(sum((variables[name] - value) ** 2 for name, value in center.items()))
        cost = (1 + 20 * variables["goal"] ** 2) * np.exp(3 * variables["d"] - 2 * variables["a"])
        cost *= 1 + np.exp(-distance / 0.2)
        return RolloutResult(-cost[None], 0, distance[None] > 0.045)

    return run_episodes


@pytest.mark.slow
def test_rare_failure_is_found_where_random_sampling_misses_it():
    simulation = Tracker().simulation
    run_episodes = create_resonance_runner(simulation)
    search_hits = 0
    sampling_hits = 0
    for seed in range(10):
        worst = find_worst_episodes(run_episodes, simulation, seed)
        search_hits += not run_episodes(worst.samples).successes[0, 0]
        generator = np.random.default_rng(seed)
        keys = generator.integers(2**32, size=worst.searched_count, dtype=np.uint32)
        sample = EpisodeSamples(generator.random((len(keys), simulation.sample_count)), keys)
        sampling_hits += not run_episodes(sample).successes.all()
    assert search_hits >= 9
    assert sampling_hits <= 2


@pytest.mark.parametrize("budget", [1, 100, 2000])
def test_results_belong_to_distinct_samples_and_respect_budget(budget):
    simulation = Tracker().simulation
    run_episodes = create_resonance_runner(simulation)
    batch_sizes = []

    def count_episodes(samples):
        batch_sizes.append(len(samples.noise_keys))
        assert ((samples.fractions >= 0) & (samples.fractions <= 1)).all()
        return run_episodes(samples)

    worst = find_worst_episodes(count_episodes, simulation, 0, budget)
    assert sum(batch_sizes) == worst.searched_count <= budget
    assert len(np.unique(worst.samples.fractions, axis=0)) == min(4, budget)
    np.testing.assert_array_equal(run_episodes(worst.samples).returns[0], worst.returns)


def test_monotonic_cost_reaches_limits_of_fractions_and_of_noise_key_draws():
    simulation = Tracker().simulation

    def run_episodes(samples):
        variables = get_variables(simulation, samples)
        cost = variables["a"] - variables["x"] + variables["goal"] + variables["load.size"]
        return RolloutResult(-cost[None], 0)

    worst = find_worst_episodes(run_episodes, simulation, 0)
    assert worst.successes is None
    assert worst.returns[0] == pytest.approx(-3, abs=0.04)


def test_non_finite_return_is_worse_than_failure_which_is_worse_than_success():
    returns = np.array([-9.0, -1.0, np.nan, -2.0, -3.0])
    assert sort_worst_first(returns, np.array([True, False, True, False, True])).tolist() == [2, 3, 1, 0, 4]


def test_search_ends_when_every_return_is_nan():
    def run_episodes(samples):
        return RolloutResult(np.full((1, len(samples.noise_keys)), np.nan), 0)

    assert np.isnan(find_worst_episodes(run_episodes, Tracker().simulation, 0, 600).returns).all()
