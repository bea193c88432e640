"""The scaled features and targets of a fit, their split into folds, and least squares as a quadratic form."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.contract import Contract
from evoctl.controllers.outputs import ClassificationHead, RegressionHead
from evoctl.controllers.pretrained import InputScaling


@dataclass(frozen=True, eq=False)
class Problem:
    """A supervised learning problem: `inputs` and `outputs` in the units of `contract`, with one sample per row."""

    contract: Contract
    inputs: Floats
    outputs: Floats
    is_unscaled: bool = False  # whether the network's inputs and outputs are in the units of the log
    # Whether outputs are scaled only by powers of two, so that a tree leaf reproduces a value such as 0 or 3 exactly.
    has_power_of_two_scales: bool = False

    def select_rows(self, rows: Indices) -> Problem:
        return replace(self, inputs=self.inputs[rows], outputs=self.outputs[rows])

    @cached_property
    def scalings(self) -> list[InputScaling]:
        if self.is_unscaled:
            return [InputScaling()] * self.inputs.shape[1]
        return [InputScaling(mean, float(np.float32(1 / std))) for mean, std in map(compute_moments, self.inputs.T)]

    @cached_property
    def heads(self) -> list[RegressionHead | ClassificationHead]:
        if self.contract.is_discrete:
            return [ClassificationHead(tuple(map(int, np.unique(column)))) for column in self.outputs.T]
        if self.is_unscaled:
            return [RegressionHead()] * self.outputs.shape[1]
        moments = map(compute_moments, self.outputs.T)
        if self.has_power_of_two_scales:
            return [RegressionHead(0.0, 2.0 ** round(math.log2(std))) for _, std in moments]
        return [RegressionHead(mean, std) for mean, std in moments]

    def scale_inputs(self, inputs: Floats) -> Floats:
        """Return `inputs` scaled in float32, bit for bit as the controller scales them."""
        pairs = zip(self.scalings, inputs.T, strict=True)
        return np.stack(
            [scaling.scale_reading(column.astype(np.float32)) for scaling, column in pairs], axis=1, dtype=float
        )

    @cached_property
    def features(self) -> Floats:
        return self.scale_inputs(self.inputs)

    @cached_property
    def targets(self) -> Floats:
        return np.hstack([head.encode_targets(column) for head, column in zip(self.heads, self.outputs.T, strict=True)])


def compute_moments(column: Floats) -> tuple[float, float]:
    """Return the mean and the standard deviation of `column`; the latter is 1 if it is constant in float32."""
    mean = float(np.float32(column.mean()))
    std = float(column.std())
    return mean, std if std > max(1e-9 * abs(mean), 1e-30) else 1.0


FOLD_COUNT = 5
_MAX_BLOCK_COUNT = 50


def assign_folds(row_count: int, seed: int) -> Indices:
    """Return the fold index of each of `row_count` rows, shuffled by `seed`.

    Rows are assigned in blocks. Adjacent rows are nearly identical, so holding out single rows underestimates the
    error, and one contiguous fold of sorted rows would test only extrapolation.
    """
    block_count = min(_MAX_BLOCK_COUNT, row_count)
    return (
        np.random.default_rng(seed).permutation(block_count)[np.arange(row_count) * block_count // row_count]
        % FOLD_COUNT
    )


def sample_row_indices(row_count: int, max_count: int, seed: int) -> Indices:
    """Return at most `max_count` sorted indices below `row_count`, drawn without replacement using `seed`."""
    return np.sort(np.random.default_rng(seed).choice(row_count, min(max_count, row_count), replace=False))


# The minimum ridge penalty, as a fraction of the features' sum of squares. It bounds the weights, because large
# weights of opposite sign cause catastrophic cancellation in float32.
MIN_RIDGE_FRACTION = 1e-12


@dataclass(frozen=True)
class Quadratic:
    """The least-squares loss w' A w - 2 w' b, summed over each score's weights w. A and b are sufficient statistics."""

    hessian: Floats  # A
    gradient: Floats  # b, shape (weight_count, score_count)

    def find_minimum(self) -> Floats:
        """Return the minimizing weights, shape (score_count, weight_count)."""
        return np.asarray(np.linalg.solve(self.hessian, self.gradient).T, np.float64)

    def __call__(self, candidates: Floats) -> Floats:
        """Return the loss of each row of `candidates`."""
        weights = candidates.reshape(-1, len(self.gradient))
        gradients = (weights @ self.hessian).reshape(candidates.shape) - 2 * self.gradient.T.ravel()
        losses: Floats = np.vecdot(gradients, candidates)
        return losses


def create_linear_loss(features: Floats, targets: Floats, alpha: float) -> Quadratic:
    """Return the ridge loss of `targets` on `features` with penalty `alpha`.

    Each score's weights begin with its unpenalized bias.
    """
    feature_sums = features.sum(axis=0, keepdims=True)
    gram_matrix = features.T @ features + alpha * np.eye(features.shape[1])
    hessian = np.block([[np.full((1, 1), len(features)), feature_sums], [feature_sums.T, gram_matrix]])
    return Quadratic(hessian, np.vstack([targets.sum(axis=0), features.T @ targets]))
