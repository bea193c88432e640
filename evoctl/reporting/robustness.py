"""The report's summary, and its tables and charts of margins, stress cases and sweeps."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evoctl.analysis.metrics import format_number
from evoctl.analysis.study import MAX_SIGNAL_COUNT, Study
from evoctl.analysis.sweeps import Sweep
from evoctl.arrays import Floats
from evoctl.graph import Interval
from evoctl.linear.margins import ActuatorMargins, Margins
from evoctl.plants.stress import Stress, StressEffects
from evoctl.reporting.svg import Chart, Line, create_chart, find_finite_range
from evoctl.reporting.tables import NO_VALUE, Cell, TableRow, format_percentage, get_line_style
from evoctl.rollouts.stress import StressScore, find_weakest_case
from evoctl.tasks.task import MIN_SOLVED_SUCCESS_RATE

# The criteria of the summary.
MIN_STRESS_SUCCESS_RATE = 0.95
MIN_PHASE_MARGIN_DEG = 30.0
MIN_GAIN_MARGIN_DB = 3.0

_SWEEP_SIZE = (256, 130)
_BODE_SIZE = (520, 170)
_MAGNITUDE_LIMITS_DB = (-40.0, 60.0)
_PHASE_LIMITS_DEG = (-450.0, 180.0)

# The title, the unit, the field of `Margins`, and the least value that meets the summary's criterion.
_MARGIN_ROWS = (
    ("Gain margin, increase", "dB", "gain_increase_db", MIN_GAIN_MARGIN_DB),
    ("Gain margin, decrease", "dB", "gain_decrease_db", MIN_GAIN_MARGIN_DB),
    ("Phase margin", "deg", "phase_margin_deg", MIN_PHASE_MARGIN_DEG),
    ("Delay margin", "s", "delay_margin_s", 0.0),
    ("Peak sensitivity", "", "peak_sensitivity", 0.0),
)


class Check(NamedTuple):
    """One line of the summary."""

    title: str
    result: str
    criterion: str
    is_met: bool | None  # None if it cannot be measured


def create_checks(study: Study) -> Iterator[Check]:
    """Yield the summary of the run's controller on a Plant."""
    for item in study.requirements:
        yield Check(f"Requirement {item.name}", f"{item.format_value()} at worst", item.format_limit(), item.passed)
    success_rate = study.performance[study.label].success_rate
    if success_rate is not None:
        criterion = f"at least {MIN_SOLVED_SUCCESS_RATE:.0%}"
        result = f"{format_percentage(success_rate)}% succeed"
        yield Check("Nominal episodes", result, criterion, success_rate >= MIN_SOLVED_SUCCESS_RATE)
    if weakest := find_weakest_case(study.stress.get(study.label, [])):
        yield _check_stress(weakest)
    if worst_case := study.worst_case:
        result = (
            f"{'a failure' if worst_case.failed else 'no failure'} found in {worst_case.searched_episodes:,} episodes"
        )
        yield Check("Worst-case search", result, "no failure", not worst_case.failed)
    margins = study.margins[study.label]
    yield _check_margins("Margins, nominal", [item.nominal for item in margins])
    if margins and margins[0].nominal.has_equilibrium and margins[0].worst_parameters["peak_sensitivity"]:
        worst = _check_margins("Margins, worst parameters", [item.worst for item in margins])
        is_stable = None if worst.is_met is None else all(item.worst.is_stable for item in margins)
        yield worst._replace(criterion="stable", is_met=is_stable)


def _check_stress(weakest: StressScore) -> Check:
    result = f"{format_percentage(weakest.failure_rate)}% fail"
    criterion = f"at most {1 - MIN_STRESS_SUCCESS_RATE:.0%}"
    if weakest.success_rate is not None:
        result = f"{format_percentage(weakest.success_rate)}% succeed"
        criterion = f"at least {MIN_STRESS_SUCCESS_RATE:.0%}"
    is_perfect = weakest.success_rate in (None, 1) and not weakest.failure_rate
    result += " in every case" if is_perfect else f" in the case {weakest.case}"
    return Check("Weakest stress case", result, criterion, _meets_stress_criterion(weakest))


def _meets_stress_criterion(score: StressScore) -> bool:
    return (1 - score.failure_rate if score.success_rate is None else score.success_rate) >= MIN_STRESS_SUCCESS_RATE


def _check_margins(title: str, margins: list[Margins]) -> Check:
    """Return the check of the least of `margins`, which has an entry for each actuator."""
    criterion = f"at least {MIN_PHASE_MARGIN_DEG:g} deg and {MIN_GAIN_MARGIN_DB:g} dB"
    if not margins:
        return Check(title, "none: switched actuators, or no operating point", criterion, None)
    for item in margins:
        if not item.is_stable:
            return Check(title, item.format_summary(), criterion, False if item.has_equilibrium else None)
    phase = min(item.phase_margin_deg for item in margins)
    gain = min(item.gain_margin_db for item in margins)
    delay = min(item.delay_margin_s for item in margins)
    result = f"{_format_margin(phase)} deg, {_format_margin(gain)} dB, {_format_margin(delay)} s of delay"
    return Check(title, result, criterion, phase >= MIN_PHASE_MARGIN_DEG and gain >= MIN_GAIN_MARGIN_DB)


def _format_margin(value: float) -> str:
    return format_number(value) if math.isfinite(value) else "\N{INFINITY}"


def create_margin_rows(study: Study) -> Iterator[TableRow]:
    """Yield each margin at each actuator: the nominal value, and in brackets the worst over the parameters' ranges."""

    def format_value(margins: Margins, field: str) -> str:
        if margins.is_stable:
            return _format_margin(getattr(margins, field))
        return "unstable" if margins.has_equilibrium else NO_VALUE

    def create_cell(margins: ActuatorMargins, field: str, minimum: float) -> Cell:
        nominal = margins.nominal
        has_worst = nominal.is_stable and margins.worst_parameters["peak_sensitivity"]
        is_flagged = nominal.has_equilibrium and (not nominal.is_stable or getattr(nominal, field) < minimum)
        worst_text = format_value(margins.worst, field) if has_worst else ""
        return Cell(format_value(nominal, field), worst_text, is_flagged=is_flagged)

    for columns in _group_margins_by_actuator(study):
        for index, (title, unit, field, minimum) in enumerate(_MARGIN_ROWS):
            cells = [create_cell(margins, field, minimum) for margins in columns]
            yield TableRow(title, unit, cells, "" if index else columns[0].actuator)


def _group_margins_by_actuator(study: Study) -> list[tuple[ActuatorMargins, ...]]:
    """Return, for each actuator that the page shows, the margins of each controller."""
    return list(zip(*study.margins.values(), strict=True))[:MAX_SIGNAL_COUNT]


def create_bode_charts(study: Study) -> Iterator[Chart]:
    """Yield the magnitude and then the phase of the loop gain at each actuator, with a line for each controller."""
    for columns in _group_margins_by_actuator(study):
        frequencies = columns[0].frequencies_hz
        responses = {
            get_line_style(label): _compute_bode_response(margins)
            for label, margins in zip(study.margins, columns, strict=True)
            if margins.nominal.has_equilibrium
        }
        panels = (("magnitude", "dB", 0.0, _MAGNITUDE_LIMITS_DB), ("phase", "deg", -180.0, _PHASE_LIMITS_DEG))
        for index, (quantity, unit, critical_value, (floor, ceiling)) in enumerate(panels if responses else ()):
            lines = [Line(style, frequencies, response[index]) for style, response in responses.items()]
            lines.append(Line("setpoint", frequencies[[0, -1]], [critical_value] * 2))
            low, high = find_finite_range([line.y for line in lines])
            y_limits = (max(low, floor), min(high, ceiling))
            lines = [line._replace(y=_mask_outside(np.asarray(line.y), y_limits)) for line in lines]
            title = f"Loop gain at {columns[0].actuator}: {quantity}"
            y_step = 45.0 if quantity == "phase" else None
            yield create_chart(title, unit, lines, _BODE_SIZE, y_limits=y_limits, log_x=True, y_step=y_step)


def _mask_outside(values: Floats, limits: Interval) -> Floats:
    return np.where((limits[0] <= values) & (values <= limits[1]), values, np.nan)


def _compute_bode_response(margins: ActuatorMargins) -> tuple[Floats, Floats]:
    """Return the magnitude in dB, and a continuous phase in degrees that is within -360 to 0 at the last crossover."""
    with np.errstate(all="ignore"):
        magnitudes = 20 * np.log10(abs(margins.loop_gain))
    phases = np.degrees(np.unwrap(np.nan_to_num(np.angle(margins.loop_gain))))
    crossover = max(np.flatnonzero(magnitudes > 0), default=0)
    phases -= 360 * np.ceil(phases[crossover] / 360 - 0.25 * (not crossover))
    return magnitudes, np.where(np.isfinite(magnitudes), phases, np.nan)


def create_stress_rows(study: Study) -> Iterator[TableRow]:
    """Yield each stress case that changes the plant: the percentage that succeeds, and in brackets the mean return."""
    for scores in zip(*study.stress.values(), strict=True):
        if scores[0].applies:
            cells = [
                Cell(
                    format_percentage(1 - score.failure_rate if score.success_rate is None else score.success_rate),
                    format_number(score.mean_return, 4) if math.isfinite(score.mean_return) else "not finite",
                    is_flagged=not _meets_stress_criterion(score),
                )
                for score in scores
            ]
            yield TableRow(_describe_stress_case(study, scores[0].case), "", cells, scores[0].case)


def _describe_stress_case(study: Study, case: str) -> str:
    assert study.task.reference_simulation
    stress = study.task.stress or Stress()
    extra_delay = StressEffects(study.task.reference_simulation.model, stress).extra_delay
    return {
        "delay": f"{format_number(extra_delay)} s more delay",
        "gain": f"Actuator gain multiplied or divided by up to {stress.gain:g}",
        "sensors": f"{stress.sensors:g} times the bias and noise",
        "ranges": f"Starts, set-points and disturbances 0 to {stress.ranges:g} times as large",
        "engage": "The controller is reset in motion",
        "period": f"The period is up to {100 * stress.period:g}% off",
        "load": f"Actuators offset by up to {100 * stress.load:g}% of half their range",
        "duration": f"{stress.duration:g} times as long",
    }[case]


def create_working_range_row(sweep: Sweep) -> TableRow:
    training_range = " to ".join(dict.fromkeys(map(format_number, sweep.trained)))
    working_ranges = [_format_working_range(sweep, bounds) for bounds in sweep.holds.values()]
    return TableRow(sweep.name, sweep.unit, [Cell(text) for text in [training_range, *working_ranges]])


def _format_working_range(sweep: Sweep, bounds: Interval | None) -> str:
    """Return `bounds` as text. An inequality sign marks an end of `sweep`, beyond which the controller may work."""
    if bounds is None:
        return "fails at the nominal value"
    if bounds == (0, 0) and sweep.values[0] == 0 < sweep.values[-1]:  # the margin is not zero, only below the grid
        return f"less than {format_number(sweep.values[1])}"
    low, high = map(format_number, bounds)
    if bounds[0] == sweep.values[0] != sweep.nominal:
        low = f"\N{LESS-THAN OR EQUAL TO}{low}"
    if bounds[1] == sweep.values[-1]:
        high = f"\N{GREATER-THAN OR EQUAL TO}{high}"
    return low if low == high else f"{low} to {high}"


def create_sweep_chart(sweep: Sweep) -> Chart:
    is_percentage = sweep.measure == "success_rate"
    lines = [
        Line(get_line_style(label), sweep.values[: len(scores)], np.multiply(scores, 100 if is_percentage else 1))
        for label, scores in sweep.scores.items()
    ]
    y_limits = (0, 100) if is_percentage else None
    log_x = sweep.values[0] > 0
    return create_chart(sweep.name, sweep.unit, lines, _SWEEP_SIZE, y_limits=y_limits, log_x=log_x, band=sweep.trained)
