"""Solve CartPole-v1 with pycma, a linear controller and Gymnasium's unwrapped environment.

    python -m peers.pycma_cartpole SEED TARGET [MODULE...]

prints the weights as JSON. pycma imports SciPy and Matplotlib if they are installed; importing each MODULE is blocked.
Each candidate runs one episode. The search ends when a candidate reaches TARGET on that episode and on each
validation episode.
"""

import itertools
import json
import sys

import gymnasium
import numpy as np

VALIDATION_EPISODE_COUNT = 20
MAX_GENERATIONS = 1000


def solve_task(seed, target):
    import cma

    env = gymnasium.make("CartPole-v1").unwrapped
    seeds = itertools.count(10_000 * (seed + 1))

    def run_episode(weights):
        observation, _ = env.reset(seed=next(seeds))
        for step in range(1, 500):
            observation, _, terminated, _, _ = env.step(int(weights.dot(observation) > 0))
            if terminated:
                return step
        return 500

    es = cma.CMAEvolutionStrategy(np.zeros(4), 1.0, {"seed": seed + 1, "verbose": -9})
    for _ in range(MAX_GENERATIONS):
        candidates = es.ask()
        costs = []
        for weights in candidates:
            costs.append(-run_episode(weights))
            if -costs[-1] >= target and all(run_episode(weights) >= target for _ in range(VALIDATION_EPISODE_COUNT)):
                return {"weights": weights.tolist(), "reached": True}
        es.tell(candidates, costs)
    return {"weights": es.mean.tolist(), "reached": False}


def create_policy(weights):
    """Return a function that maps observations to actions, with one row per episode."""
    return lambda observations: (observations @ weights > 0).astype(int)[:, None]


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[3:]))
    print(json.dumps(solve_task(int(sys.argv[1]), float(sys.argv[2]))))
