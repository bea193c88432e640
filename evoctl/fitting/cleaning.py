"""Detection of outliers and wraparound in the columns of a fit, from the response of the other columns."""

import numpy as np

from evoctl.arrays import Floats, Mask
from evoctl.data.glitches import (
    describe_readings,
    find_error_codes,
    find_modulus,
    find_spikes,
    find_wraps,
    unwrap_values,
)
from evoctl.data.log import Log, format_rows

_MAX_REGRESSION_ROWS = 20_000


def find_outlier_rows(log: Log, columns: list[int], values: Floats, input_count: int) -> Mask:
    """Return a mask of the rows of `values` that contain an outlier or NaN, and add a note on the outliers to `log`.

    `values` holds `columns` of `log`: `input_count` inputs, then the outputs. Error codes are always outliers. A spike
    in an input is an outlier unless the outputs respond to it. A spike in an output may be a real pulse, so it gets a
    note and its row is kept.
    """
    is_outlier = np.asarray(np.isnan(values).any(axis=1))
    if is_outlier.all():
        return is_outlier
    complete_rows = ~is_outlier if is_outlier.any() else slice(None)  # a slice does not copy
    is_wrapped = [find_modulus(column[complete_rows]) is not None for column in values.T]

    def exclude_rows(index: int, rows: Mask) -> None:
        if rows.any():
            readings = describe_readings(log, columns[index], values[:, index], rows)
            log.notes.append(f"Excluded {readings}: outlier.")
            is_outlier[rows] = True

    for index, column in enumerate(values.T):
        if not is_wrapped[index]:
            is_error_code = np.zeros_like(is_outlier)
            is_error_code[complete_rows] = find_error_codes(column[complete_rows])
            exclude_rows(index, is_error_code)
    if is_outlier.all():
        return is_outlier
    is_spike = np.zeros(values.shape, np.bool_)
    for index, column in enumerate(values.T):
        if not is_wrapped[index]:
            is_spike[~is_outlier, index] = find_spikes(column[~is_outlier])
    has_spike = is_spike.any(axis=1)
    is_regular = ~is_outlier & ~has_spike
    if not has_spike.any() or np.count_nonzero(is_regular) < 2:
        return is_outlier

    inputs = values[:, :input_count]
    outputs = values[:, input_count:]
    residuals = np.abs(_compute_linear_residuals(inputs, outputs, is_regular))
    is_explained = (residuals <= 2 * residuals[is_regular].max(axis=0) + 1e-6 * np.ptp(outputs, axis=0)).all(axis=1)
    regular_rows = np.flatnonzero(is_regular)
    next_indices = np.searchsorted(regular_rows, np.arange(len(values)))
    previous_outputs = outputs[regular_rows[(next_indices - 1).clip(0)]]
    next_outputs = outputs[regular_rows[next_indices.clip(max=len(regular_rows) - 1)]]
    deviations = np.minimum(np.abs(outputs - previous_outputs), np.abs(outputs - next_outputs))
    typical_change = np.quantile(np.abs(np.diff(outputs[is_regular], axis=0)), 0.9, axis=0)
    has_response = (deviations > 3 * typical_change).any(axis=1)
    for index in range(input_count):
        exclude_rows(index, is_spike[:, index] & ~is_explained & ~has_response)
    for index, column in enumerate(columns):
        if (rows := is_spike[:, index] & ~is_explained & ~is_outlier).any():
            readings = describe_readings(log, column, values[:, index], rows)
            log.notes.append(f"Kept {readings}, as a real pulse. If it is an outlier, delete the row.")
    return is_outlier


def select_moduli(inputs: Floats, outputs: Floats) -> dict[int, float]:
    """Return, by index, the modulus of each of `inputs` that wraps around and predicts `outputs` better unwrapped."""
    moduli = {}
    all_rows = np.ones(len(inputs), np.bool_)
    for index, column in enumerate(inputs.T):
        if modulus := find_modulus(column):
            moduli[index] = modulus

    def compute_residual_std(trial_moduli: dict[int, float]) -> Floats:
        return np.asarray(_compute_linear_residuals(unwrap_inputs(inputs, trial_moduli), outputs, all_rows).std(axis=0))

    for index in list(moduli):
        other_moduli = {other: modulus for other, modulus in moduli.items() if other != index}
        if not (
            compute_residual_std(moduli) < 0.5 * compute_residual_std(other_moduli) - 1e-9 * outputs.std(axis=0)
        ).any():
            moduli = other_moduli
    return moduli


def unwrap_inputs(inputs: Floats, moduli: dict[int, float]) -> Floats:
    """Return `inputs` with each column in `moduli` unwrapped by its modulus. `inputs` is not modified."""
    unwrapped = inputs.copy() if moduli else inputs
    for index, modulus in moduli.items():
        unwrapped[:, index] = unwrap_values(inputs[:, index], modulus)
    return unwrapped


def add_wraparound_notes(log: Log, columns: list[int], values: Floats, is_kept: Mask, moduli: dict[int, float]) -> None:
    """Add a note to `log` for each of `columns` that wraps around, stating whether `moduli` unwraps it.

    `values` holds the rows of `log` in which `is_kept` is true.
    """
    for index, column in enumerate(columns):
        modulus = moduli.get(index) or find_modulus(values[:, index])
        if modulus and (wrap_rows := np.flatnonzero(is_kept)[find_wraps(values[:, index], modulus)]).size:
            description = (
                f"{log.describe_column(column)}, which jumps by {modulus:.10g} on {format_rows(log, wrap_rows)}"
            )
            log.notes.append(
                f"Unwrapped {description}: the outputs follow its unwrapped value. Give the controller that value too."
                if index in moduli
                else f"Kept {description}, as logged: the controller works on the wrapped value."
            )


def _compute_linear_residuals(inputs: Floats, outputs: Floats, is_fitted: Mask) -> Floats:
    """Return the residuals in all rows of a linear regression of `outputs` on `inputs` in the `is_fitted` rows."""
    rows = np.flatnonzero(is_fitted)
    rows = rows[:: 1 + len(rows) // _MAX_REGRESSION_ROWS]
    input_stds = inputs[rows].std(axis=0)
    features = (inputs - inputs[rows].mean(axis=0)) / np.where(input_stds > 0, input_stds, 1)
    targets = outputs - outputs[rows].mean(axis=0)
    return np.asarray(targets - features @ np.linalg.lstsq(features[rows], targets[rows])[0])
