"""Measure the CPU time of one ask plus tell on one core, for evoctl, pycma and pyswarms.

    pip install cma pyswarms
    python benchmarks/ask_tell.py

Every optimizer minimizes the same sphere function from the same range, and the time spent in that function is
excluded. Each figure is the median over rounds in which the implementations alternate.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # read when NumPy loads

import contextlib
import statistics
import time

import numpy as np
from common import check_peer, create_parser, create_temporary_directory, parse_options, print_header, print_row

from evoctl.optimizers import SearchSpace, make_optimizer

# Population and weight count.
SHAPES = [(16, 5), (16, 80), (64, 5), (64, 41), (64, 80), (256, 100), (32, 5000)]
BOUND = 5.0


class Sphere:
    """A cost function that accumulates its own CPU time in `seconds`."""

    seconds = 0.0

    def __call__(self, candidates):
        start_time = time.process_time()
        costs = np.square(np.asarray(candidates) - 1).sum(axis=1)
        self.seconds += time.process_time() - start_time
        return costs


# Each of these factories returns a function that runs a given number of generations.


def create_evoctl_search(optimizer, cost):
    def run_generations(generation_count):
        for _ in range(generation_count):
            optimizer.tell(-cost(optimizer.ask()))

    return run_generations


def create_evoctl_cmaes(population, weight_count, cost):
    space = SearchSpace.from_start(np.zeros(weight_count))
    return create_evoctl_search(make_optimizer("cmaes", space, population=population), cost)


def create_evoctl_pso(population, weight_count, cost):
    space = SearchSpace.box(weight_count, -BOUND, BOUND)
    return create_evoctl_search(make_optimizer("pso", space, population=population), cost)


def create_pycma(population, weight_count, cost):
    import cma

    settings = {"popsize": population, "verbose": -9, "seed": 1, "CMA_diagonal": weight_count > 200}
    optimizer = cma.CMAEvolutionStrategy(np.zeros(weight_count), 1.0, settings)

    def run_generations(generation_count):
        for _ in range(generation_count):
            candidates = optimizer.ask()
            optimizer.tell(candidates, cost(candidates).tolist())

    return run_generations


def create_pyswarms(population, weight_count, cost):
    from pyswarms.single import GlobalBestPSO

    bounds = np.full(weight_count, -BOUND), np.full(weight_count, BOUND)
    settings = {"w": 0.729, "c1": 1.494, "c2": 1.494}
    swarm = GlobalBestPSO(population, weight_count, settings, bounds=bounds, bh_strategy="nearest")
    return lambda generation_count: swarm.optimize(cost, generation_count, verbose=False)


def measure_microseconds(create_search, shape, generation_count):
    """Return the CPU microseconds per generation, excluding the cost function."""
    cost = Sphere()
    run_generations = create_search(*shape, cost)
    start_time = time.process_time()
    run_generations(generation_count)
    return (time.process_time() - start_time - cost.seconds) / generation_count * 1e6


def main():
    parser = create_parser(__doc__, shapes=SHAPES, generation_count=40, round_count=7)
    options = parse_options(parser, shapes=[(16, 5), (16, 201)], generation_count=2, round_count=1)
    methods = [
        ("CMA-ES", create_evoctl_cmaes, "pycma", create_pycma if check_peer("pycma", "cma") else None),
        ("PSO", create_evoctl_pso, "pyswarms", create_pyswarms if check_peer("pyswarms", "pyswarms") else None),
    ]
    print_header("Method", "Population", "Weights", "evoctl, µs", "Peer", "Peer, µs", "Times as fast")
    for method, create_evoctl, peer_name, create_peer in methods:
        factories = [create_evoctl, create_peer] if create_peer else [create_evoctl]
        for shape in options.shapes:
            rounds = [
                [measure_microseconds(factory, shape, options.generation_count) for factory in factories]
                for _ in range(options.round_count)
            ]
            medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
            peer_cells = (f"{medians[1]:.0f}", f"{medians[1] / medians[0]:.1f}") if create_peer else ("", "")
            print_row(method, *shape, f"{medians[0]:.0f}", peer_name, *peer_cells)


if __name__ == "__main__":
    with create_temporary_directory() as directory, contextlib.chdir(directory):  # pyswarms writes a log file
        main()
