"""The stability and the margins of a batch of linear loops, from their frequency responses.

Delays and lags are factors of the response, so their length has no cost. Stability follows from the argument principle:
the characteristic function, as a polynomial in 1 / z, has a net phase change of -pi from z = 1 to z = -1 for each
unstable closed-loop pole. The contour lies just outside the unit circle, so that it passes no integrator.

With several actuators, det(I + L) cannot be computed from L: near z = 1, chains of integrators of different lengths
spread its singular values beyond the precision of float64. So those loops are closed in state space, without delays.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from evoctl.arrays import Complexes, Floats, Indices, Mask
from evoctl.linear.closed_loop import LinearizedLoops, StateSpace
from evoctl.linear.transfer_functions import TransferMatrices
from evoctl.plants.effects import interpolate_delay
from evoctl.plants.model import PlantModel

_POINTS_PER_DECADE = 24
_LOW_POINTS_PER_DECADE = 6  # below one radian per episode
_SUBGRID = np.linspace(0, 1, 9)
_MAX_DEPTH = 8
_MAX_PHASE_STEP = 1.0  # radians; an interval in which a phase changes by more is subdivided
_MAX_DELAY_STEP = 2.0  # radians; a delay whose phase changes by more in an interval is bounded instead of sampled
_MAX_GAIN_FACTOR = 1e3  # a larger gain margin is infinite: the contour's offset would determine it
_MIN_SENSITIVITY = 1e-12  # a smaller one is rounding error

# From the responses of the paths, it returns the return difference at each actuator with the other loops closed, and
# the characteristic function divided by the denominators.
type _LoopCloser = Callable[[Complexes], tuple[Complexes, Complexes]]


class LoopMargins(NamedTuple):
    """The margins of each loop at each actuator, shape (actuators, loops). Those of an unstable loop are 0."""

    gain_increase_db: Floats
    gain_decrease_db: Floats
    phase_margin_deg: Floats
    delay_margin_s: Floats
    disk_margin: Floats
    peak_sensitivity: Floats
    is_stable: Mask  # shape (loops,)


class LoopResponses:
    """The frequency responses of `loops`, with the delays and lags that `model` declares."""

    def __init__(self, model: PlantModel, loops: LinearizedLoops, pole_tolerance: float) -> None:
        self._model = model
        self._pole_tolerance = pole_tolerance
        self._has_equilibrium = loops.has_equilibrium
        self._sensor_delays = [round(sensor.delay / model.dt, 6) for sensor in model.sensors.values()]
        self._actuator_delays = [round(actuator.delay / model.dt, 6) for actuator in model.actuators.values()]
        self._path_delays = np.add.outer(self._sensor_delays, self._actuator_delays)[..., None, None]
        loop_type = _SingleActuatorLoops if len(model.actuators) == 1 else _MultiActuatorLoops
        self._loops = loop_type(loops, 1 + pole_tolerance)

    def compute_loop_gains(self, row: int, angles: Floats) -> Complexes:
        """Return the gain of loop `row` at each actuator with the others closed, shape (actuators, angles)."""
        _, close_loops = self._loops.evaluate(np.array([row]), angles[None])
        return close_loops(self._evaluate_paths(angles[None]))[0][:, 0] - 1

    def compute_margins(self, refinement_count: int = 0) -> LoopMargins:
        """Return the margins, with the grid subdivided `refinement_count` times at each crossover and peak."""
        loop_count = len(self._has_equilibrium)
        extremes = _Extremes(len(self._actuator_delays), loop_count)
        phase_changes = np.zeros(loop_count)
        is_stable = self._has_equilibrium.copy()
        rows = np.flatnonzero(is_stable)
        angles = self._create_grid()[None]
        for depth in range(_MAX_DEPTH + 1):
            if not len(rows):
                break
            denominators, close_loops = self._loops.evaluate(rows, angles)
            paths = self._evaluate_paths(angles)
            differences, determinants = close_loops(paths)
            characteristic = denominators * determinants
            phase_steps = np.angle(characteristic[:, 1:] * characteristic[:, :-1].conj())
            is_split = (abs(phase_steps) > _MAX_PHASE_STEP) | _has_phase_step(denominators)

            is_aliased = self._path_delays * np.gradient(angles, axis=1) > _MAX_DELAY_STEP
            is_sampled = ~is_aliased.any(axis=(0, 1))[:, 1:]
            if not is_sampled.all():
                centers = close_loops(paths * ~is_aliased)[0]
                radii = np.abs(differences - centers)
                is_stable[rows[(radii >= abs(centers)).any(axis=(0, 2))]] = False
                extremes.add_circles(rows, centers, radii)
                is_split = is_split & is_sampled | _has_phase_step(denominators)

            extremes.add_points(rows, differences)
            has_crossover = _find_crossovers(differences)
            has_peak = _find_peaks(differences) & is_sampled
            if depth < refinement_count:
                is_split |= (has_crossover | has_peak).any(axis=0) & is_sampled
            is_split &= is_stable[rows, None] & (depth < _MAX_DEPTH)
            angles = np.broadcast_to(angles, denominators.shape)
            extremes.add_crossovers(rows, angles, differences, has_crossover & ~is_split)
            extremes.add_chords(rows, differences, has_peak & ~is_split)
            if depth == 0:
                extremes.add_real_gains(rows, differences[..., [0, -1]].real - 1)
            phase_changes += np.bincount(rows, np.where(is_split, 0.0, phase_steps).sum(axis=1), loop_count)

            indices, columns = is_split.nonzero()
            rows = rows[indices]
            starts = angles[indices, columns, None]
            angles = starts + (angles[indices, columns + 1, None] - starts) * _SUBGRID
        return extremes.get_margins(is_stable & (abs(phase_changes) < math.pi / 2), self._model.dt)

    def _create_grid(self) -> Floats:
        """Return angles per step from 0 to pi."""
        lowest = self._pole_tolerance / 10
        middle = 1 / max(self._model.horizon, float(self._path_delays.max()))
        low_count = math.ceil(_LOW_POINTS_PER_DECADE * math.log10(middle / lowest))
        high_count = math.ceil(_POINTS_PER_DECADE * math.log10(math.pi / middle))
        low = lowest * (middle / lowest) ** (np.arange(low_count) / low_count)
        return np.concatenate([[0.0], low, middle * (math.pi / middle) ** (np.arange(high_count + 1) / high_count)])

    def _evaluate_paths(self, angles: Floats) -> Complexes:
        """Return the response of the delays and lags in each path, shape (sensors, actuators, *angles.shape)."""
        paths = np.ones((*self._path_delays.shape[:2], *angles.shape), complex)
        log_z = math.log1p(self._pole_tolerance) + 1j * angles
        for index, delay in enumerate(self._sensor_delays):
            if delay:
                paths[index] *= _compute_delay_response(delay, log_z)
        for index, actuator in enumerate(self._model.actuators.values()):
            if delay := self._actuator_delays[index]:
                paths[:, index] *= _compute_delay_response(delay, log_z)
            if actuator.lag:
                paths[:, index] *= _compute_lag_response(actuator.lag / self._model.dt, log_z)
        return paths


class _SingleActuatorLoops:
    """Loops with one actuator, from the responses of their plants and controllers."""

    def __init__(self, loops: LinearizedLoops, radius: float) -> None:
        self._plants = TransferMatrices(loops.plant, radius)
        self._controllers = TransferMatrices(_transpose_and_negate(loops.controller), radius)

    def evaluate(self, rows: Indices, angles: Floats) -> tuple[Complexes, _LoopCloser]:
        """Return the open-loop denominators of `rows` at `angles`, and the function that closes those loops."""
        plants, plant_denominators = self._plants.evaluate(rows, angles)
        controllers, controller_denominators = self._controllers.evaluate(rows, angles)

        def close_loops(paths: Complexes) -> tuple[Complexes, Complexes]:
            differences = 1 + (controllers * plants * paths).sum(axis=0)
            return differences, differences[0]

        return plant_denominators * controller_denominators, close_loops


class _MultiActuatorLoops:
    """Loops with several actuators, from their closed-loop responses without delays and lags.

    Let M and N be the responses of the plant's inputs and of the readings to a disturbance of those inputs, K the
    negated controller, and K' the same with the delays and lags. Then I + L = X / M, where X = I + (K' - K) N.
    """

    def __init__(self, loops: LinearizedLoops, radius: float) -> None:
        self._controller = loops.controller
        self._radius = radius
        self._closed_loops = TransferMatrices(_connect_feedback(loops.plant, loops.controller), radius)

    @functools.cached_property
    def _controllers(self) -> TransferMatrices:
        return TransferMatrices(_transpose_and_negate(self._controller), self._radius)

    def evaluate(self, rows: Indices, angles: Floats) -> tuple[Complexes, _LoopCloser]:
        """Return the denominators of M for `rows` at `angles`, and the function that adds the delays and lags."""
        responses, denominators = self._closed_loops.evaluate(rows, angles)
        size = responses.shape[1]
        inputs, readings = np.split(responses, [size])

        def close_loops(paths: Complexes) -> tuple[Complexes, Complexes]:
            matrix = np.multiply.outer(np.eye(size), np.ones_like(denominators))
            if (paths != 1).any():
                changes = self._controllers.evaluate(rows, angles)[0] * (paths - 1)
                matrix += (changes[:, :, None] * readings[:, None]).sum(axis=0)
            determinants = _invert_in_place(matrix)
            sensitivities = (inputs * matrix.swapaxes(0, 1)).sum(axis=1)
            return 1 / np.where(abs(sensitivities) < _MIN_SENSITIVITY, _MIN_SENSITIVITY, sensitivities), determinants

        return denominators, close_loops


class _Extremes:
    """The running extremes that determine the margins, each with the shape (actuators, loops).

    Each method takes samples of the return difference 1 + L, shape (actuators, rows, angles), for the loops `rows`.
    """

    def __init__(self, actuator_count: int, loop_count: int) -> None:
        shape = (actuator_count, loop_count)
        self._increase_factors = np.full(shape, np.inf)
        self._decrease_factors = np.full(shape, np.inf)
        self._phases = np.full(shape, np.inf)
        self._delay_steps = np.full(shape, np.inf)
        self._distances = np.full(shape, np.inf)  # of L from -1
        self._disk_margins = np.full(shape, np.inf)

    def add_points(self, rows: Indices, differences: Complexes) -> None:
        distances = np.abs(differences)
        np.minimum.at(self._distances.T, rows, distances.min(axis=2).T)
        np.minimum.at(self._disk_margins.T, rows, 2 * (distances / abs(2 - differences)).min(axis=2).T)

    def add_chords(self, rows: Indices, differences: Complexes, has_peak: Mask) -> None:
        """Add the distance of the chord of each interval in `has_peak`."""
        actuators, indices, columns = has_peak.nonzero()
        start, end = (differences[actuators, indices, columns + offset] for offset in (0, 1))
        fractions = (start / (start - end)).real.clip(0.0, 1.0)
        np.fmin.at(self._distances, (actuators, rows[indices]), abs(start + fractions * (end - start)))

    def add_circles(self, rows: Indices, centers: Complexes, radii: Floats) -> None:
        """Add the circles that long delays trace between two samples."""
        self.add_points(rows, centers * (1 - radii / abs(centers)))
        half_chords = np.sqrt(np.where(radii > 0, radii**2 - centers.imag**2, np.nan))
        self.add_real_gains(rows, np.concatenate([centers.real - half_chords, centers.real + half_chords], axis=2) - 1)

    def add_real_gains(self, rows: Indices, gains: Floats) -> None:
        """Add values of L on the real axis. Only the negative ones limit the gain."""
        actuators, indices, _ = (is_negative := gains < 0).nonzero()
        self._add_gain_limits((actuators, rows[indices]), -gains[is_negative])

    def add_crossovers(self, rows: Indices, angles: Floats, differences: Complexes, has_crossover: Mask) -> None:
        """Add the crossovers in the intervals `has_crossover`, by linear interpolation of log(-L)."""
        actuators, indices, columns = has_crossover.nonzero()
        loops = rows[indices]
        start, end = (1 - differences[actuators, indices, columns + offset] for offset in (0, 1))
        log_start = np.log(start)
        log_change = np.log(end / start)

        fractions = -log_start.imag / log_change.imag
        is_inside = (fractions >= 0) & (fractions <= 1)
        magnitudes = np.exp(log_start.real + fractions * log_change.real)
        self._add_gain_limits((actuators[is_inside], loops[is_inside]), magnitudes[is_inside])

        fractions = -log_start.real / log_change.real
        is_inside = (fractions >= 0) & (fractions <= 1)
        lags = (log_start.imag + fractions * log_change.imag) % math.tau
        crossover_angles = angles[indices, columns] * (1 - fractions) + angles[indices, columns + 1] * fractions
        targets = (actuators[is_inside], loops[is_inside])
        np.minimum.at(self._phases, targets, np.minimum(lags, math.tau - lags)[is_inside])
        np.minimum.at(self._delay_steps, targets, (lags / crossover_angles)[is_inside])

    def get_margins(self, is_stable: Mask, dt: float) -> LoopMargins:
        factors = np.array([self._increase_factors, self._decrease_factors])
        increases, decreases = 20 * np.log10(np.where(factors < _MAX_GAIN_FACTOR, factors, np.inf))
        margins = [increases, decreases, np.degrees(self._phases), self._delay_steps * dt, self._disk_margins]
        peaks = np.where(is_stable, 1 / self._distances, np.inf)
        return LoopMargins._make([*np.where(is_stable, margins, 0.0), peaks, is_stable])

    def _add_gain_limits(self, targets: tuple[Indices, Indices], magnitudes: Floats) -> None:
        np.minimum.at(self._increase_factors, targets, np.where(magnitudes <= 1, 1 / magnitudes, np.inf))
        np.minimum.at(self._decrease_factors, targets, np.where(magnitudes >= 1, magnitudes, np.inf))


def _compute_delay_response(delay_steps: float, log_z: Complexes) -> Complexes:
    newer = np.exp(-math.floor(delay_steps) * log_z)
    fraction = delay_steps % 1
    response: Complexes = interpolate_delay(newer, newer * np.exp(-log_z), fraction) if fraction else newer
    return response


def _compute_lag_response(lag_steps: float, log_z: Complexes) -> Complexes:
    """Return the response of a first-order lag's mean over each step, as `ActuatorChannel` applies it."""
    rise = -math.expm1(-1 / lag_steps)
    z_minus_one = np.expm1(log_z)
    response: Complexes = 1 - rise * lag_steps * z_minus_one / (z_minus_one + rise)
    return response


def _transpose_and_negate(system: StateSpace) -> StateSpace:
    # A transfer matrix costs one reduction for each input, and there are fewer actuators than sensors.
    return StateSpace(system.a.mT, -system.c.mT, system.b.mT, -system.d.mT)


def _connect_feedback(plant: StateSpace, controller: StateSpace) -> StateSpace:
    """Return the closed loop from a disturbance of the plant's inputs to those inputs and then the readings."""
    loop_count, plant_order, input_count = plant.b.shape
    order = plant_order + controller.a.shape[-1]
    # The columns of these matrices are the plant's states, the controller's states and the disturbance.
    identity = np.broadcast_to(np.eye(input_count), (loop_count, input_count, input_count))
    commands = np.concatenate([controller.d @ plant.c, controller.c, identity], axis=2)
    inputs = np.linalg.solve(identity - controller.d @ plant.d, commands)
    readings = plant.d @ inputs
    readings[..., :plant_order] += plant.c
    states = np.concatenate([plant.b @ inputs, controller.b @ readings], axis=1)
    states[:, :plant_order, :plant_order] += plant.a
    states[:, plant_order:, plant_order:order] += controller.a
    outputs = np.concatenate([inputs, readings], axis=1)
    return StateSpace(states[..., :order], states[..., order:], outputs[..., :order], outputs[..., order:])


def _invert_in_place(matrix: Complexes) -> Complexes:
    """Invert `matrix` over its first two axes, and return its determinants."""
    # Gauss-Jordan inversion on whole arrays, which is ten times as fast as a LAPACK call for each small matrix.
    size = len(matrix)
    determinants: Complexes = np.ones_like(matrix[0, 0])
    for index in range(size):
        determinants *= matrix[index, index]
        reciprocal = 1 / matrix[index, index]
        matrix[index, index] = 1
        matrix[index] *= reciprocal
        for other in {*range(size)} - {index}:
            factor = matrix[other, index].copy()
            matrix[other, index] = 0
            matrix[other] -= factor * matrix[index]
    return determinants


def _has_phase_step(values: Complexes) -> Mask:
    products = values[:, 1:] * values[:, :-1].conj()
    return abs(products.imag) > math.tan(_MAX_PHASE_STEP) * products.real


def _find_crossovers(differences: Complexes) -> Mask:
    """Return the intervals in which L crosses the unit circle or may cross the negative real axis."""
    is_large = abs(differences - 1) > 1
    is_above = differences.imag > 0
    is_left = differences.real < 1 - 0.5 / _MAX_GAIN_FACTOR
    crosses_axis = (is_above[..., 1:] != is_above[..., :-1]) & (is_left[..., 1:] | is_left[..., :-1])
    crosses_axis[..., 0] &= differences[..., 0].imag != 0  # the response at 0 is real, and is added separately
    has_crossover: Mask = crosses_axis | (is_large[..., 1:] != is_large[..., :-1])
    return has_crossover


def _find_peaks(differences: Complexes) -> Mask:
    """Return the intervals on both sides of the peak of each row's sensitivity, unless that is at the row's end."""
    peaks = abs(differences).argmin(axis=2)[..., None]
    columns = np.arange(differences.shape[2] - 1)
    is_adjacent: Mask = ((columns == peaks) | (columns == peaks - 1)) & (peaks > 0) & (peaks <= columns[-1])
    return is_adjacent
