"""The uncertainty of each fitted value, and the range over which training varies it.

Both follow from the Hessian of the cost at the estimate. Changes are relative to each value's scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from evoctl.arrays import Floats
from evoctl.graph import Interval
from evoctl.identification.parameters import PARAM, CoordinateMap
from evoctl.identification.solver import Posterior

Identifiability = Literal["pinned", "entangled", "weak"]

_MAX_RELATIVE_UNCERTAINTY = 0.5  # a value is unidentifiable if its uncertainty exceeds this fraction of its scale
_CORRELATION_THRESHOLD = 0.7  # two values with a larger correlation are listed in `Estimate.partners`
# Below this fraction of a sensor's standard deviation, rounding errors would count as information.
_MIN_RELATIVE_RESIDUAL = 1e-3
_MIN_SPREAD = 0.05
_MAX_SPREAD = 0.5
_SIGNIFICANT_CHANGE = 0.1  # a change in the readings, as a fraction of their standard deviation
_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class Estimate:
    kind: str  # param, delay, start or bias
    value: float
    declared: float
    unit: str
    uncertainty: float | None  # two standard deviations, in `unit`; None if the value is unidentifiable
    # "entangled": `partners` can compensate for a change in it. "weak": the readings are insensitive to it.
    verdict: Identifiability
    partners: tuple[str, ...]
    at_bound: bool
    training_range: Interval | None  # the range from which training samples a parameter


class Sensitivity(NamedTuple):
    """What the data say about the solver coordinates at an estimate."""

    information: Floats  # the inverse of their covariance, without the prior
    # The mean squared derivative of the readings by each coordinate, in units of:
    per_residual: Floats  # the RMS residual
    per_deviation: Floats  # the standard deviation of the readings
    std_factors: Floats | float = 1.0  # widen each uncertainty, for noise that is not as modeled


def measure_sensitivity(posterior: Posterior, point: Floats) -> Sensitivity:
    """Return the sensitivity of an open-loop simulation at `point`."""
    with np.errstate(all="ignore"):
        linearization = posterior.linearize(point, posterior.row_count)
    weights = np.minimum(
        posterior.compute_weights(linearization), (_MIN_RELATIVE_RESIDUAL * posterior.reading_stds) ** -2
    )
    squared_derivatives = np.diagonal(linearization.hessian, axis1=1, axis2=2)
    return Sensitivity(
        np.tensordot(weights, linearization.hessian, 1),
        (squared_derivatives / posterior.add_noise_floor(linearization.mean_square)[:, None]).mean(axis=0),
        (squared_derivatives / posterior.reading_stds[:, None] ** 2).mean(axis=0),
    )


def compute_relative_derivatives(coordinates: CoordinateMap, point: Floats) -> Floats:
    """Return the derivative of each value by its coordinate at `point`, as a fraction of the value's scale."""
    values = coordinates.compute_rounded_values(point)
    widths = [
        parameter.width / (1 if parameter.is_log_scaled else parameter.get_scale(value))
        for parameter, value in zip(coordinates.parameters, values, strict=True)
    ]
    return np.asarray(np.cosh(point) * widths)


def compute_estimates(
    coordinates: CoordinateMap, point: Floats, sensitivity: Sensitivity, convert_for_report: Callable[[Floats], Floats]
) -> dict[str, Estimate]:
    """Return the estimates at `point`. `convert_for_report` replaces the initial states' offsets by their values."""
    parameters = coordinates.parameters
    identity = np.eye(len(point))
    values = coordinates.compute_rounded_values(point)
    scales = np.array([parameter.get_scale(value) for parameter, value in zip(parameters, values, strict=True)])
    relative_derivatives = compute_relative_derivatives(coordinates, point)

    # The declared values do not affect identifiability: this prior has a standard deviation of one scale.
    precision = sensitivity.information / np.outer(relative_derivatives, relative_derivatives) + identity
    differences = np.array(
        [
            convert_for_report(values + delta) - convert_for_report(values - delta)
            for delta in _DIFFERENCE_STEP * scales * identity
        ]
    )
    report_jacobian = np.where(identity, 1, differences / (2 * _DIFFERENCE_STEP * scales))
    covariance = report_jacobian.T @ np.linalg.inv(precision) @ report_jacobian
    relative_stds = np.sqrt(np.diagonal(covariance))
    conditional_stds = np.diagonal(precision) ** -0.5  # the standard deviations if all other values were known
    correlations = abs(covariance / np.outer(relative_stds, relative_stds)) - identity
    relative_stds *= sensitivity.std_factors
    uncertainties = 2 * np.minimum(relative_stds, relative_derivatives)
    spreads = scales * _compute_spreads(sensitivity, relative_derivatives, uncertainties)

    estimates = {}
    prior_centers = convert_for_report(coordinates.compute_values(0 * point))
    for index, (parameter, value) in enumerate(zip(parameters, convert_for_report(values).tolist(), strict=True)):
        unidentifiable_verdict: Identifiability = (
            "weak" if 2 * conditional_stds[index] > _MAX_RELATIVE_UNCERTAINTY else "entangled"
        )
        verdict: Identifiability = (
            unidentifiable_verdict if 2 * relative_stds[index] > _MAX_RELATIVE_UNCERTAINTY else "pinned"
        )
        partner_indices = np.flatnonzero(
            correlations[index] >= min(_CORRELATION_THRESHOLD, correlations[index].max())
        ).tolist()
        training_range = (
            max(parameter.low, value - float(spreads[index])),
            min(parameter.high, value + float(spreads[index])),
        )
        estimates[parameter.name] = Estimate(
            kind=parameter.kind,
            value=value,
            declared=float(prior_centers[index]) if parameter.declared is None else parameter.declared,
            unit=parameter.unit,
            uncertainty=float(2 * relative_stds[index] * scales[index]) if verdict == "pinned" else None,
            verdict=verdict,
            partners=tuple(parameters[partner_index].name for partner_index in partner_indices)
            if verdict == "entangled"
            else (),
            at_bound=bool(min(point[index] - coordinates.low[index], coordinates.high[index] - point[index]) < 1e-6),
            training_range=training_range if parameter.kind == PARAM else None,
        )
    return estimates


def _compute_spreads(sensitivity: Sensitivity, relative_derivatives: Floats, uncertainties: Floats) -> Floats:
    """Return the relative spread of each value for training, given its relative `uncertainties`.

    Training samples parameters independently, which ignores their correlation. Each spread is therefore limited to
    the change that would alone move the readings by the RMS residual.
    """

    def compute_equivalent_change(squared_derivatives: Floats) -> Floats:
        return np.asarray((squared_derivatives / relative_derivatives**2 + 1e-12) ** -0.5)

    spreads = np.minimum(uncertainties, compute_equivalent_change(sensitivity.per_residual))
    # The minimum spread is too large for a value that is mostly offset, such as a room's temperature in kelvin.
    min_spreads = np.minimum(_MIN_SPREAD, _SIGNIFICANT_CHANGE * compute_equivalent_change(sensitivity.per_deviation))
    return np.asarray(spreads.clip(min_spreads, _MAX_SPREAD))
