"""Evolution of a network's weights on logged rows, from an initial point that is independent of the solver's result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evoctl.arrays import Floats
from evoctl.compiler.cpu import CpuJob, CpuKernel, get_cpu_count
from evoctl.compiler.kernel import BatchAxis
from evoctl.controllers.families.rbf import FittedRbf
from evoctl.controllers.families.registry import LINEAR
from evoctl.controllers.families.tree import FittedTree
from evoctl.controllers.pretrained import Network, flatten_weights
from evoctl.errors import InputError
from evoctl.fitting.kernel_ridge import create_kernel_loss
from evoctl.fitting.problem import Problem, create_linear_loss
from evoctl.fitting.solvers import FitConfig
from evoctl.graph import INT, Tracer, functions
from evoctl.optimizers import SearchSpace, get_optimizer_class, make_optimizer
from evoctl.optimizers.cmaes import CMAES

Loss = Callable[[Floats], Floats]  # maps candidates, one per row, to their losses

_CMAES_POPULATION = 64  # evaluation is cheap, so a larger population with fewer generations is faster
_MAX_POPULATION_WEIGHTS = 20_000_000  # population size times weight count
_BATCH_ROWS = 1024
_MAX_QUADRATIC_EVALUATIONS = 400_000
_MAX_MINIBATCH_GENERATIONS = 1000
# A search stops when _STALL_GENERATIONS generations add less than _STALL_FRACTION of its total improvement.
_STALL_GENERATIONS = 100
_STALL_FRACTION = 1e-5


class EvolutionResult(NamedTuple):
    weights: Floats
    generations: int
    evaluations: int


@dataclass(frozen=True)
class Evolution:
    """The settings for evolving the weights of a fit."""

    optimizer: str
    population: int | None = None
    generations: int | None = None  # None: until the search stalls, converges or reaches the default limit

    def run(self, problem: Problem, network: Network, config: FitConfig) -> EvolutionResult:
        """Return the weights evolved for `problem`, with the penalty and the seed of `config`.

        Only the structure of `network` is used: its sizes, centers or split inputs.
        """
        loss = create_loss(problem, network, config)
        space = create_search_space(problem, network)
        is_cmaes = get_optimizer_class(self.optimizer) is CMAES
        population = _CMAES_POPULATION if self.population is None and is_cmaes else self.population
        if population and population * space.size > _MAX_POPULATION_WEIGHTS:
            max_population = _MAX_POPULATION_WEIGHTS // space.size
            raise InputError(f"With {space.size:,} weights, the population can be at most {max_population:,}.")
        batch_count = loss.batch_count if isinstance(loss, _MinibatchLoss) else 1
        optimizer = make_optimizer(
            self.optimizer, space, population=population, seed=config.seed, noisy=batch_count > 1
        )
        if isinstance(loss, _MinibatchLoss):
            max_generations = max(_MAX_MINIBATCH_GENERATIONS, batch_count)
        else:
            max_generations = max(_STALL_GENERATIONS, _MAX_QUADRATIC_EVALUATIONS // max(optimizer.population, 100))
        initial_loss = loss(space.start[None])[0]
        evaluation_count = 0
        improvement = previous_improvement = 0.0
        while optimizer.generation < (self.generations or max_generations):
            losses = loss(optimizer.ask())
            optimizer.tell(-losses)
            evaluation_count += len(losses)
            improvement = max(improvement, initial_loss - losses.min())
            if optimizer.generation % _STALL_GENERATIONS == 0:
                is_stalled = batch_count == 1 and improvement - previous_improvement < _STALL_FRACTION * improvement
                if self.generations is None and (is_stalled or optimizer.has_converged):
                    break
                previous_improvement = improvement
        return EvolutionResult(optimizer.best, optimizer.generation, evaluation_count)


def create_search_space(problem: Problem, network: Network) -> SearchSpace:
    """Return the search space of `network`. Weights start at zero, and tree leaves at the mean target of `problem`."""
    start = np.zeros_like(flatten_weights(network))
    if isinstance(network, FittedTree):  # a tree's targets are not centered
        start[len(network.thresholds) :] = np.tile(problem.targets.mean(axis=0), len(network.leaves))
        return SearchSpace.from_start(start, 0.5)
    return SearchSpace.from_start(start, (np.sqrt(np.square(problem.targets).mean()) or 1.0) / 2)


def create_loss(problem: Problem, network: Network, config: FitConfig) -> Loss:
    """Return the loss of `network` on `problem`. A quadratic loss is precomputed, so row count does not slow it."""
    features = problem.features
    targets = problem.targets
    alpha = config.alpha or 0.0
    if isinstance(network, FittedRbf):
        return create_kernel_loss(features, targets, network.centers, network.gamma, alpha)
    if network.spec.family == LINEAR.name and not problem.contract.is_discrete:
        return create_linear_loss(features, targets, alpha)
    return _MinibatchLoss(problem, network, alpha, config.seed)


class _MinibatchLoss:
    """The loss of a compiled network, with one candidate per SIMD lane. Each call uses the next batch of rows."""

    def __init__(self, problem: Problem, network: Network, alpha: float, seed: int) -> None:
        rows = np.hstack([problem.features, problem.targets], dtype=np.float32)
        self._rows = rows[np.random.default_rng(seed).permutation(len(rows))]
        self._batch_size = min(len(rows), _BATCH_ROWS)
        self._next_row = 0
        self._weight_decay = alpha / len(rows)
        self.batch_count = -(-len(rows) // self._batch_size)

        tracer = Tracer()
        column_count = rows.shape[1]
        input_count = problem.features.shape[1]
        batch = tracer.add_input("batch", self._batch_size * column_count)
        step = tracer.add_input("step", 1, INT)[0]
        row = [batch[step * column_count + column] for column in range(column_count)]
        tables = {name: tracer.add_weights(name, values.size) for name, values in network.tables.items()}
        pairs = zip(network.compute_scores(tables, row[:input_count]), row[input_count:], strict=True)
        # Discrete outputs use the hinge loss, which is zero for a correct score beyond the margin.
        residuals = (
            functions.relu(1 - score * target) if problem.contract.is_discrete else score - target
            for score, target in pairs
        )
        total = tracer.add_state("total")
        tracer.set_next_state(total, sum((residual**2 for residual in residuals), total))
        self._kernel = CpuKernel(tracer.build_program(), {"batch": BatchAxis.JOB, "step": BatchAxis.STEP})

    def __call__(self, candidates: Floats) -> Floats:
        batch = self._rows.take(np.arange(self._next_row, self._next_row + self._batch_size), axis=0, mode="wrap")
        self._next_row = (self._next_row + self._batch_size) % len(self._rows)
        job = CpuJob(self._kernel, candidates, 1, {"batch": batch})
        job.run(self._batch_size, get_cpu_count())
        losses: Floats = job.get_state("total") / self._batch_size + self._weight_decay * np.vecdot(
            candidates, candidates
        )
        return losses
