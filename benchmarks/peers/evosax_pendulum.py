"""Solve Pendulum-v1 with evosax's CMA-ES on the fused rollouts, with the whole search in one compiled loop.

    python -m peers.evosax_pendulum SEED TARGET

prints the weights as JSON. The settings are the best found: a 3-16-1 tanh network with half the speed as an input,
initial states on a lattice, restarts, and validation only after a generation whose best return reaches TARGET.
"""

import json
import sys

from peers.fused import simulate_pendulum  # first, because it sets XLA's flags

# isort: split

import jax
import jax.numpy as jnp
import numpy as np
from evosax.algorithms import CMA_ES

POPULATION = 16
EPISODE_COUNT = 8
WEIGHT_COUNT = 81
VALIDATION_EPISODE_COUNT = 256
GENERATIONS_PER_RESTART = 400
MAX_GENERATIONS = 4000
SCALES = np.repeat(np.float32([1, 1, 0.5, 1, 1, 1]), 16)[:WEIGHT_COUNT]


def compute_returns(candidates, key, episode_count):
    """Return the mean return of each candidate, on a randomly shifted lattice of initial states."""
    lattice = np.arange(episode_count) * np.array([[1 / episode_count], [(5**0.5 - 1) / 2]])
    unit_samples = 2 * ((lattice + jax.random.uniform(key, (2, 1))) % 1) - 1
    return simulate_pendulum((candidates * SCALES).T, (unit_samples * np.array([[np.pi], [1.0]]))[..., None], jnp.tanh)


@jax.jit
def run_search(seed, target):
    es = CMA_ES(POPULATION, jnp.zeros(WEIGHT_COUNT))
    params = es.default_params
    key = jax.random.key(seed)
    initial_state = es.init(key, jnp.zeros(WEIGHT_COUNT), params)

    def run_generation(carry):
        generation, state, _ = carry
        state = jax.lax.cond(generation % GENERATIONS_PER_RESTART == 0, lambda: initial_state, lambda: state)
        ask_key, episode_key = jax.random.split(jax.random.fold_in(key, generation))
        candidates, state = es.ask(ask_key, state, params)
        scores = compute_returns(candidates, episode_key, EPISODE_COUNT)
        state, _ = es.tell(ask_key, candidates, -scores, state, params)
        validation_return = jax.lax.cond(
            scores.max() >= target,
            lambda: compute_returns(state.mean[None], key, VALIDATION_EPISODE_COUNT)[0],
            lambda: -jnp.inf,
        )
        return generation + 1, state, validation_return

    def should_continue(carry):
        return (carry[0] < MAX_GENERATIONS) & ~(carry[2] >= target)

    _, state, validation_return = jax.lax.while_loop(
        should_continue, run_generation, (0, initial_state, jnp.float32(-jnp.inf))
    )
    return state.mean, validation_return >= target


def solve_task(seed, target):
    weights, reached = run_search(seed, target)
    return {"weights": (np.asarray(weights) * SCALES).tolist(), "reached": bool(reached)}


def create_policy(weights):
    """Return a function that maps observations to actions, with one row per episode."""
    w = np.array(weights)

    def compute_actions(observations):
        hidden = np.tanh(observations @ w[:48].reshape(3, 16) + w[48:64])
        return 2 * np.tanh(hidden @ w[64:80, None] + w[80])

    return compute_actions


if __name__ == "__main__":
    print(json.dumps(solve_task(int(sys.argv[1]), float(sys.argv[2]))))
