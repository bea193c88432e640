"""Cross-validation, which selects the family and measures the error of a fit on held-out rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats, Indices
from evoctl.controllers.controller import Controller
from evoctl.controllers.pretrained import flatten_weights
from evoctl.controllers.spec import Spec
from evoctl.fitting.evolution import Evolution, EvolutionResult
from evoctl.fitting.problem import FOLD_COUNT, Problem, assign_folds, compute_moments, sample_row_indices
from evoctl.fitting.solvers import SOLVERS, FitConfig, Solution, solve
from evoctl.rollouts.policy import predict_actions

_MAX_SELECTION_ROWS = 2000
_SELECTION_TEST_ROWS = 800  # two folds of _MAX_SELECTION_ROWS, so that one remains when the other is held out
_ERROR_TOLERANCE_FACTOR = 1.1  # a cheaper family is chosen if its error is within this factor of the best
_NEGLIGIBLE_ERROR = 1e-4  # in output standard deviations; at or below it, more expensive families are skipped


class CrossValidator:
    """The folds of a problem, with a cache so that each family is solved at most once for each fold."""

    def __init__(self, problem: Problem, config: FitConfig, fold_indices: Indices | None = None) -> None:
        self._problem = problem
        self._config = config
        self._fold_indices = assign_folds(len(problem.inputs), config.seed) if fold_indices is None else fold_indices
        self._solutions: dict[tuple[Spec, int | None], Solution] = {}
        self._residuals: dict[tuple[Spec, int], Floats] = {}

    def get_folds(self, test_row_count: int) -> range:
        """Return the indices of the folds that together hold about `test_row_count` rows."""
        return range(min(FOLD_COUNT, -(-test_row_count * FOLD_COUNT // len(self._fold_indices))))

    def get_held_out_rows(self, fold: int) -> Problem:
        return self._problem.select_rows(np.flatnonzero(self._fold_indices == fold))

    def solve(self, excluded_fold: int | None = None) -> Solution:
        """Return the solution that omits `excluded_fold` from both the fit and the selection of the family."""
        selector = self._subsample_validator if len(self._fold_indices) > _MAX_SELECTION_ROWS else self
        return self._get_solution(self._config.spec or selector.select_family(excluded_fold), excluded_fold)

    def select_family(self, excluded_fold: int | None) -> Spec:
        """Return the cheapest family whose error on the folds other than `excluded_fold` is close to the lowest."""
        folds = [fold for fold in self.get_folds(_SELECTION_TEST_ROWS) if fold != excluded_fold]
        errors: dict[Spec, float] = {}
        for spec in (Spec(family.name, solver.default_sizes) for family, solver in SOLVERS.items()):
            residuals = np.vstack([self._get_residuals(spec, fold) for fold in folds])
            errors[spec] = (
                np.mean(residuals != 0) if self._problem.contract.is_discrete else np.sqrt(np.mean(residuals**2))
            )
            if errors[spec] <= _NEGLIGIBLE_ERROR:
                break
        return next(spec for spec, error in errors.items() if error <= _ERROR_TOLERANCE_FACTOR * min(errors.values()))

    @cached_property
    def _subsample_validator(self) -> CrossValidator:
        """A validator on a sample of the rows, each of which keeps its fold."""
        rows = sample_row_indices(len(self._fold_indices), _MAX_SELECTION_ROWS, self._config.seed)
        return CrossValidator(self._problem.select_rows(rows), self._config, self._fold_indices[rows])

    def _get_solution(self, spec: Spec, excluded_fold: int | None) -> Solution:
        if (spec, excluded_fold) not in self._solutions:
            training_problem = (
                self._problem
                if excluded_fold is None
                else self._problem.select_rows(np.flatnonzero(self._fold_indices != excluded_fold))
            )
            self._solutions[spec, excluded_fold] = solve(training_problem, replace(self._config, spec=spec))
        return self._solutions[spec, excluded_fold]

    def _get_residuals(self, spec: Spec, fold: int) -> Floats:
        """Return the residuals of `spec` on the held-out `fold`, in standard deviations of each output."""
        if (spec, fold) not in self._residuals:
            held_out = self.get_held_out_rows(fold)
            output_stds = [compute_moments(column)[1] for column in self._problem.outputs.T]
            predicted = self._get_solution(spec, fold).predict_actions(held_out.inputs)
            self._residuals[spec, fold] = (predicted - held_out.outputs) / output_stds
        return self._residuals[spec, fold]


_MAX_TEST_ROWS = 5000  # beyond this many test rows, further folds cost time and barely change the estimate


@dataclass(frozen=True)
class ErrorMetrics:
    row_count: int
    rmse: float  # over all outputs
    rmse_by_output: tuple[float, ...]
    within_10pct: float  # the fraction of predictions within 10% of the expected value
    accuracy: float  # the fraction of predictions equal to the expected value, for a discrete controller

    @classmethod
    def from_predictions(cls, predicted: NDArray[Any], expected: Floats) -> ErrorMetrics:
        residuals = np.abs(predicted - expected)
        mean_squared_errors = np.square(residuals).mean(axis=0)
        return cls(
            row_count=len(expected),
            rmse=float(np.sqrt(mean_squared_errors.mean())),
            rmse_by_output=tuple(np.sqrt(mean_squared_errors).tolist()),
            within_10pct=float(np.mean(residuals <= 0.1 * np.abs(expected))),
            accuracy=float(np.mean(residuals == 0)),
        )


@dataclass(frozen=True)
class Fit:
    """A solver's solution and, if an optimizer was requested, the evolved weights of the same network."""

    solution: Solution
    evolved: EvolutionResult | None

    @classmethod
    def from_solution(cls, solution: Solution, evolution: Evolution | None) -> Fit:
        return cls(solution, evolution.run(*solution) if evolution else None)

    @property
    def weights(self) -> list[Floats]:
        """The evolved weights, if there are any, then the solver's weights."""
        solver_weights = flatten_weights(self.solution.network)
        return [self.evolved.weights, solver_weights] if self.evolved else [solver_weights]

    @cached_property
    def controllers(self) -> list[Controller]:
        return list(map(self.solution.create_controller, self.weights))

    def compute_errors(self, datasets: list[tuple[Floats, Floats]]) -> list[list[ErrorMetrics]]:
        """Return the metrics by dataset, then by controller. Each of `datasets` is a pair of inputs and outputs."""
        split_indices = np.cumsum([len(inputs) for inputs, _ in datasets])[:-1]
        rows = np.vstack([inputs for inputs, _ in datasets], dtype=np.float32)
        predictions = [np.split(predict_actions(controller, rows), split_indices) for controller in self.controllers]
        return [
            [ErrorMetrics.from_predictions(actions[index], outputs) for actions in predictions]
            for index, (_, outputs) in enumerate(datasets)
        ]


def cross_validate(validator: CrossValidator, evolution: Evolution | None) -> list[ErrorMetrics]:
    """Return the metrics on the folds of `validator` for each entry of `Fit.weights`. Run `evolution` in each fold."""
    predictions = []
    expected_outputs = []
    for fold in validator.get_folds(_MAX_TEST_ROWS):
        fit = Fit.from_solution(validator.solve(excluded_fold=fold), evolution)
        held_out = validator.get_held_out_rows(fold)
        predictions.append([fit.solution.predict_actions(held_out.inputs, weights) for weights in fit.weights])
        expected_outputs.append(held_out.outputs)
    return [
        ErrorMetrics.from_predictions(np.vstack(predicted), np.vstack(expected_outputs))
        for predicted in zip(*predictions, strict=True)
    ]
