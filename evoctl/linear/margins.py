"""The stability margins of any controller at its plant's operating point: for one controller, or for a population."""

import itertools
import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from evoctl.arrays import Complexes, Floats, Indices, Mask
from evoctl.controllers.controller import Controller
from evoctl.errors import InputError
from evoctl.graph import Interval, Program
from evoctl.linear.closed_loop import LinearizedLoops, LoopLinearizer, SolverSettings
from evoctl.linear.nyquist import LoopResponses
from evoctl.plants.simulation import Simulation

MARGIN_NAMES = ("gain_margin_db", "phase_margin_deg", "delay_margin_s", "disk_margin", "peak_sensitivity")

MAX_CORNER_COUNT = 256
_BODE_POINT_COUNT = 600
_BODE_CONTOUR_OFFSET = 1e-12  # it keeps the response finite at a pole on the unit circle
_SEARCH_SETTINGS = SolverSettings(max_iterations=8, tolerance=1e-3, time_step_growth=4.0, transient_episodes=3)
_REPORT_SETTINGS = _SEARCH_SETTINGS._replace(max_iterations=60, tolerance=1e-5)
_SLOW_TRANSIENT_SETTINGS = _REPORT_SETTINGS._replace(time_step_growth=1.2, transient_episodes=500)
REPORT_REFINEMENT_COUNT = 2


@dataclass(frozen=True)
class Margins:
    """The margins at one actuator. Unless the loop is stable they are 0, and its peak sensitivity is infinite."""

    gain_margin_db: float  # the smaller of the next two
    gain_increase_db: float
    gain_decrease_db: float
    phase_margin_deg: float
    delay_margin_s: float
    disk_margin: float  # balanced: 1 / max |S - 1/2|
    peak_sensitivity: float
    is_stable: bool
    has_equilibrium: bool  # near the operating point, with no actuator saturated

    def format_summary(self) -> str:
        """Return the margins as a phrase, or the reason why there are none."""
        if not self.is_stable:
            return "unstable" if self.has_equilibrium else "no smooth, unsaturated equilibrium near the operating point"
        parts = [
            ("gain", self.gain_margin_db, f"{self.gain_margin_db:.1f} dB"),
            ("phase", self.phase_margin_deg, f"{self.phase_margin_deg:.0f} deg"),
            ("delay", self.delay_margin_s, _format_seconds(self.delay_margin_s)),
            ("peak sensitivity", self.peak_sensitivity, f"{self.peak_sensitivity:.2f}"),
        ]
        return ", ".join(f"{name} {text if math.isfinite(value) else 'infinite'}" for name, value, text in parts)


@dataclass(frozen=True, eq=False)
class ActuatorMargins:
    """The margins of the loop that is broken at `actuator`, with the other loops closed."""

    actuator: str
    nominal: Margins
    worst: Margins  # each margin at its worst, over the nominal parameters and the corners of their ranges
    worst_parameters: dict[str, dict[str, float]]  # for each of MARGIN_NAMES, the parameters at which it is worst
    frequencies_hz: Floats = field(repr=False)  # logarithmic, up to half the sample rate
    loop_gain: Complexes = field(repr=False)  # nominal, with the critical point at -1; zero without an equilibrium

    def to_json(self) -> dict[str, Any]:
        """Return the nominal margins, with the worst under `worst`. An infinite value is None."""
        return {
            "actuator": self.actuator,
            **_encode_margins(self.nominal),
            "worst": _encode_margins(self.worst) | {"parameters": self.worst_parameters},
        }

    def format_lines(self) -> list[str]:
        """Return a line for the nominal margins and, if any parameter has a range, two for the worst."""
        lines = [f"Margins at {self.actuator}: {self.nominal.format_summary()}"]
        if (parameters := self.worst_parameters["peak_sensitivity"]) and self.nominal.is_stable:
            values = ", ".join(f"{name}={value:.4g}" for name, value in parameters.items())
            lines.append(f"  worst in the parameters' ranges: {self.worst.format_summary()}")
            lines.append(f"  {'most sensitive ' if self.worst.is_stable else ''}at {values}")
        return lines


class PopulationMargins(NamedTuple):
    """Each candidate's worst margins over the actuators and the plant's samples, shape (candidates,)."""

    gain_margin_db: Floats
    phase_margin_deg: Floats
    delay_margin_s: Floats
    peak_sensitivity: Floats
    is_stable: Mask
    has_equilibrium: Mask


class MarginEvaluator:
    """Computes the margins of many weight vectors of one `program`, as a constraint of the search."""

    def __init__(self, simulation: Simulation, program: Program, corner_count: int = 0) -> None:
        """Use the nominal parameters, and up to `corner_count` corners of their ranges.

        Raise InputError if the actuators are switched or the plant has no operating point.
        """
        self._linearizer = LoopLinearizer(simulation.model, program)
        corners = _sample_corners(len(_get_parameter_ranges(simulation)), corner_count)
        self._samples = self._linearizer.sample_plant(_create_parameters(simulation, corners))
        self._settings = _adapt_settings(self._linearizer, _SEARCH_SETTINGS)
        self.is_open_loop_unstable = self._linearizer.is_unstable(self._samples)

    @property
    def sample_count(self) -> int:
        """The number of parameter values: the nominal ones, and then the corners."""
        return len(self._samples.outputs)

    def evaluate(self, weights: Floats) -> PopulationMargins:
        """Return the margins for each row of `weights`, which are the Program's, as from `Architecture.get_weights`."""
        margins = self.evaluate_samples(weights, np.arange(self.sample_count))
        worst = PopulationMargins._make(values.min(axis=1) for values in margins)
        return worst._replace(peak_sensitivity=margins.peak_sensitivity.max(axis=1))

    def evaluate_samples(self, weights: Floats, indices: Indices, refinement_count: int = 0) -> PopulationMargins:
        """Return the margins at each of the samples `indices`, in arrays of shape (candidates, samples)."""
        with np.errstate(all="ignore"):
            samples = self._samples.select_rows(indices)
            loops = self._linearizer.linearize_loops(np.asarray(weights, float), samples, self._settings)
            margins = _create_responses(self._linearizer, loops).compute_margins(refinement_count)

        def group_by_candidate(values: Any) -> Any:
            return values.reshape(-1, len(weights), len(indices))

        gain_margins = np.minimum(margins.gain_increase_db, margins.gain_decrease_db)
        return PopulationMargins(
            group_by_candidate(gain_margins).min(axis=0),
            group_by_candidate(margins.phase_margin_deg).min(axis=0),
            group_by_candidate(margins.delay_margin_s).min(axis=0),
            group_by_candidate(margins.peak_sensitivity).max(axis=0),
            group_by_candidate(margins.is_stable).all(axis=0),
            group_by_candidate(loops.has_equilibrium).all(axis=0),
        )


def compute_margins(simulation: Simulation, controller: Controller) -> list[ActuatorMargins]:
    """Return the margins of `controller` at each actuator; none if they are switched or have no operating point."""
    try:
        linearizer = LoopLinearizer(simulation.model, controller.program)
    except InputError:
        return []
    model = simulation.model
    angles = np.geomspace(0.3 / model.horizon, math.pi, _BODE_POINT_COUNT)
    with np.errstate(all="ignore"):
        parameters = _create_parameters(simulation, _select_corners(linearizer, controller.weights))
        loops = _linearize_settled_loops(linearizer, controller.weights, parameters)
        margins = _create_responses(linearizer, loops).compute_margins(REPORT_REFINEMENT_COUNT)
        loop_gains = LoopResponses(model, loops, _BODE_CONTOUR_OFFSET).compute_loop_gains(0, angles)

    results = []
    for index, actuator in enumerate(model.actuators):
        columns = {name: values[index] for name, values in margins._asdict().items() if name != "is_stable"}
        columns["gain_margin_db"] = np.minimum(columns["gain_increase_db"], columns["gain_decrease_db"])
        columns |= {"is_stable": margins.is_stable, "has_equilibrium": loops.has_equilibrium}
        worst_rows = {name: (np.argmax if name == "peak_sensitivity" else np.argmin)(columns[name]) for name in columns}
        results.append(
            ActuatorMargins(
                actuator,
                nominal=Margins(**{name: values[0].item() for name, values in columns.items()}),
                worst=Margins(**{name: values[worst_rows[name]].item() for name, values in columns.items()}),
                worst_parameters={
                    margin: {name: float(values[worst_rows[margin]]) for name, values in parameters.items()}
                    for margin in MARGIN_NAMES
                },
                frequencies_hz=angles / (math.tau * model.dt),
                loop_gain=loop_gains[index],
            )
        )
    return results


def _linearize_settled_loops(
    linearizer: LoopLinearizer, weights: Floats, parameters: dict[str, Floats]
) -> LinearizedLoops:
    """Return the loops where a transient settles, or else at the equilibria of the search, which may be unstable."""
    samples = linearizer.sample_plant(parameters)
    settled = linearizer.linearize_loops(weights[None], samples, _SLOW_TRANSIENT_SETTINGS)
    if settled.has_equilibrium.all():
        return settled
    loops = linearizer.linearize_loops(weights[None], samples, _adapt_settings(linearizer, _REPORT_SETTINGS))
    return loops.replace_rows(settled, settled.has_equilibrium)


def _adapt_settings(linearizer: LoopLinearizer, settings: SolverSettings) -> SolverSettings:
    """Return `settings`, without the transient unless the controller is a network."""
    return settings if linearizer.has_hidden_units else settings._replace(time_step_growth=None)


def _create_responses(linearizer: LoopLinearizer, loops: LinearizedLoops) -> LoopResponses:
    return LoopResponses(linearizer.simulation.model, loops, linearizer.pole_tolerance)


def _get_parameter_ranges(simulation: Simulation) -> dict[str, Interval]:
    return {name: param.sampling_range for name, param in simulation.params.items() if param.sampling_range}


def _sample_corners(parameter_count: int, max_count: int) -> Floats:
    """Return rows of -1 and 1: all of them, or a fixed random sample of `max_count` in opposite pairs."""
    if 2**parameter_count <= max_count:
        return np.array(list(itertools.product((-1.0, 1.0), repeat=parameter_count)))
    half = np.random.default_rng(0).choice((-1.0, 1.0), (math.ceil(max_count / 2), parameter_count))
    return np.stack([half, -half], axis=1).reshape(2 * len(half), parameter_count)[:max_count]


def _select_corners(linearizer: LoopLinearizer, weights: Floats) -> Floats:
    """Return all corners, or else a sample and those at which each parameter is at its worse end for some margin."""
    simulation = linearizer.simulation
    count = len(_get_parameter_ranges(simulation))
    corners = _sample_corners(count, MAX_CORNER_COUNT)
    if len(corners) == 2**count:
        return corners
    parameters = _create_parameters(simulation, np.vstack([-np.eye(count), np.eye(count)]))
    loops = _linearize_settled_loops(linearizer, weights, parameters)
    margins = _create_responses(linearizer, loops).compute_margins(REPORT_REFINEMENT_COUNT)
    scores = np.vstack(margins._replace(peak_sensitivity=-margins.peak_sensitivity))
    at_low, at_high = np.split(scores[:, 1:], 2, axis=1)
    return np.vstack([corners, np.where(at_low < at_high, -1.0, 1.0)])


def _create_parameters(simulation: Simulation, corners: Floats) -> dict[str, Floats]:
    """Return, for each parameter with a range, its nominal value and then its value in each row of `corners`.

    -1 selects the low end of the range, 0 the nominal value, and 1 the high end.
    """
    return {
        name: np.interp(np.append(0.0, column), (-1, 0, 1), (low, simulation.params[name].value, high))
        for column, (name, (low, high)) in zip(corners.T, _get_parameter_ranges(simulation).items(), strict=True)
    }


def _encode_margins(margins: Margins) -> dict[str, Any]:
    return {name: value if math.isfinite(value) else None for name, value in asdict(margins).items()}


def _format_seconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.4g} s"
