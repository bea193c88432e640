"""Kernel ridge regression with a limited number of centers.

The coefficients w minimize |K w - y|^2 + alpha w' C w, where K is the kernel matrix between rows and centers, and C
is the kernel matrix of the centers. With a center on every row, the solution equals that of scikit-learn's
KernelRidge. With fewer centers it is the subset-of-regressors approximation, which processes the rows in batches.
"""

import math
from itertools import product

import numpy as np

from evoctl.arrays import Floats
from evoctl.controllers.builder import MAX_WEIGHTS
from evoctl.controllers.families.rbf import FittedRbf
from evoctl.errors import InputError
from evoctl.fitting.problem import MIN_RIDGE_FRACTION, Quadratic, assign_folds, sample_row_indices

MAX_KERNEL_BYTES = 2 * 10**9
MAX_TUNING_CENTERS = 200

_BYTES_PER_ENTRY = 3 * 8  # the solver holds three float64 copies of the centers' kernel matrix
_BATCH_ENTRIES = 2**18
_GAMMAS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # each is divided by the number of inputs, which are standardized
_ALPHAS = (1e-5, 1e-3, 0.03, 1.0)
_MAX_TUNING_ROWS = 2000


def check_kernel_size(center_count: int, input_count: int, score_count: int) -> None:
    """Raise InputError if `center_count` centers exceed the memory limit or the weight limit.

    Each center stores `input_count` coordinates and `score_count` coefficients.
    """
    max_by_memory = math.isqrt(MAX_KERNEL_BYTES // _BYTES_PER_ENTRY)
    max_center_count = min(max_by_memory, MAX_WEIGHTS // (input_count + score_count))
    if center_count > max_center_count:
        required_gigabytes = _BYTES_PER_ENTRY * center_count**2 / 1e9
        cause = (
            f"needs {required_gigabytes:,.2f} GB of memory, and the limit is {MAX_KERNEL_BYTES / 1e9:g} GB"
            if center_count > max_by_memory
            else f"and {input_count} inputs has over {MAX_WEIGHTS:,} weights"
        )
        raise InputError(
            f"A kernel with {center_count:,} centres {cause}. The largest within the limits is rbf:{max_center_count}."
        )


def fit_rbf(
    features: Floats, targets: Floats, max_center_count: int, gamma: float, alpha: float, seed: int
) -> FittedRbf:
    """Return the kernel ridge regression of `targets` on `features`, with at most `max_center_count` centers."""
    centers = features if len(features) <= max_center_count else _select_centers(features, max_center_count, seed)
    return FittedRbf(centers, gamma, create_kernel_loss(features, targets, centers, gamma, alpha).find_minimum())


def create_kernel_loss(features: Floats, targets: Floats, centers: Floats, gamma: float, alpha: float) -> Quadratic:
    """Return the loss of the coefficients of `centers`, with kernel parameter `gamma` and ridge penalty `alpha`."""
    if np.array_equal(centers, features):
        # The dual has the same minimum and the square root of the condition number, so optimizers converge faster.
        hessian = compute_kernel(features, features, gamma)
        hessian[np.diag_indices_from(hessian)] += max(alpha, MIN_RIDGE_FRACTION)
        return Quadratic(hessian, targets)
    hessian = alpha * compute_kernel(centers, centers, gamma)
    gradient = np.zeros((len(centers), targets.shape[1]))
    batch_size = max(_BATCH_ENTRIES // len(centers), len(centers) // 2)
    for start in range(0, len(features), batch_size):
        basis_values = compute_kernel(features[start : start + batch_size], centers, gamma)
        hessian += basis_values.T @ basis_values
        gradient += basis_values.T @ targets[start : start + batch_size]
    return Quadratic(_add_min_ridge(hessian), gradient)


def tune_hyperparameters(
    features: Floats, targets: Floats, max_center_count: int, alpha: float | None, seed: int
) -> tuple[float, float]:
    """Return the gamma and alpha with the lowest cross-validation error on a sample of `features` and `targets`.

    If `alpha` is not None, only gamma is tuned.
    """
    rows = sample_row_indices(len(features), _MAX_TUNING_ROWS, seed)
    features = features[rows]
    targets = targets[rows]
    centers = _select_centers(features, min(max_center_count, MAX_TUNING_CENTERS), seed)
    alphas = _ALPHAS if alpha is None else (alpha,)
    fold_indices = assign_folds(len(rows), seed)
    splits = [
        (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold)) for fold in np.unique(fold_indices)
    ]
    errors: dict[tuple[float, float], float] = {}
    for gamma in (gamma / features.shape[1] for gamma in _GAMMAS):
        basis_values = compute_kernel(features, centers, gamma)
        center_kernel = compute_kernel(centers, centers, gamma)
        fold_statistics = [
            (basis_values[train].T @ basis_values[train], basis_values[train].T @ targets[train], test)
            for train, test in splits
        ]
        for trial_alpha, (gram_matrix, gradient, test_rows) in product(alphas, fold_statistics):
            coefficients = Quadratic(_add_min_ridge(gram_matrix + trial_alpha * center_kernel), gradient).find_minimum()
            error = np.square(basis_values[test_rows] @ coefficients.T - targets[test_rows]).sum()
            errors[gamma, trial_alpha] = errors.get((gamma, trial_alpha), 0.0) + error
    return min(errors, key=errors.__getitem__)


def compute_kernel(rows: Floats, centers: Floats, gamma: float) -> Floats:
    """Return the Gaussian kernel matrix exp(-gamma * distance^2) between `rows` and `centers`.

    Subtracting the mean of `centers` avoids cancellation in the distances.
    """
    mean_center = centers.mean(axis=0)
    rows = rows - mean_center
    centers = centers - mean_center
    squared_distances: Floats = -2 * rows @ centers.T
    squared_distances += np.vecdot(rows, rows)[:, None]
    squared_distances += np.vecdot(centers, centers)
    np.maximum(squared_distances, 0.0, out=squared_distances)
    squared_distances *= -gamma
    return np.exp(squared_distances, out=squared_distances)


def _add_min_ridge(hessian: Floats) -> Floats:
    """Add the minimum ridge penalty to the diagonal of `hessian` in place, and return `hessian`."""
    hessian[np.diag_indices_from(hessian)] += MIN_RIDGE_FRACTION * (np.trace(hessian) or 1.0)
    return hessian


def _select_centers(features: Floats, max_center_count: int, seed: int) -> Floats:
    """Return at most `max_center_count` distinct rows of `features`, selected by k-means++."""
    distinct_rows = np.unique(
        features[sample_row_indices(len(features), max(_MAX_TUNING_ROWS, 2 * max_center_count), seed)], axis=0
    )
    if len(distinct_rows) <= max_center_count:
        return distinct_rows

    from sklearn.cluster import kmeans_plusplus

    centers: Floats = kmeans_plusplus(distinct_rows, max_center_count, random_state=seed)[0]
    return centers
