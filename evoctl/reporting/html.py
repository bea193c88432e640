"""The report's HTML page, which needs no other file and runs no script: its tables, its charts and its template."""

import csv
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evoctl.analysis.baselines import MIN_RETURN_DIFFERENCE, SIGNIFICANCE_LEVEL
from evoctl.analysis.metrics import (
    ActuatorMetrics,
    Quantiles,
    StepResponseMetrics,
    format_label,
    format_number,
)
from evoctl.analysis.study import BASELINE_GENERATIONS, MAX_SIGNAL_COUNT, Study
from evoctl.analysis.sweeps import MIN_SUCCESS_RATE
from evoctl.analysis.trajectories import Trajectories
from evoctl.arrays import Floats
from evoctl.codegen.metadata import describe_export
from evoctl.codegen.rendering import render_template
from evoctl.controllers.controller import Controller
from evoctl.controllers.named_parameters import get_named_parameters
from evoctl.errors import InputError
from evoctl.files import check_overwrite
from evoctl.graph import functions
from evoctl.plants.step_response import SETTLING_BAND
from evoctl.reporting.robustness import (
    create_bode_charts,
    create_checks,
    create_margin_rows,
    create_stress_rows,
    create_sweep_chart,
    create_working_range_row,
)
from evoctl.reporting.svg import Chart, Line, create_chart, find_finite_range
from evoctl.reporting.tables import Cell, TableRow, create_row, format_percentage, get_line_style
from evoctl.rollouts.policy import predict_actions
from evoctl.runs.run import Run
from evoctl.tasks.task import Task
from evoctl.verification.targets import VerificationResult

_GENERATOR_TAG = b'<meta name="generator" content="evoctl report'

# Chart sizes, in pixels.
_SIGNAL_SIZE = (520, 120)
_DISTURBANCE_SIZE = (520, 80)
_SCATTER_SIZE = (256, 180)
_LEARNING_CURVE_SIZE = (520, 190)


class EpisodeSection(NamedTuple):
    title: str
    charts: list[Chart]


def check_report_path(path: Path) -> None:
    """Raise InputError if `path` exists and is not a report, or if its suffix is that of an image."""
    check_overwrite(path, _is_report, "Give --out another file.")
    if not path.exists() and path.suffix.lower() in (".pdf", ".png", ".svg"):
        raise InputError(f"The report is a web page, so it cannot be {path}. End its name in .html.")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(200)


def render_report(
    run: Run,
    study: Study | None,
    learning_curve: Chart | None,
    footprint: Sequence[VerificationResult],
    notes: Sequence[str],
) -> str:
    """Return the page's HTML. `study` is None for a run without a task."""
    controller = run.controller
    fitted_inputs = None if study else run.load_inputs()
    scatter_charts = []
    if fitted_inputs is not None and len(fitted_inputs):
        scatter_charts = _create_scatter_charts(controller, fitted_inputs)
    controllers = study.controllers if study else {}
    return render_template(
        "report/page.html.j2",
        run_name=run.directory.resolve().name,
        controller=controller,
        metadata=describe_export(controller),
        study=study,
        metric_rows=study and list(_create_metric_rows(study)),
        episode_sections=study and _create_episode_sections(study),
        checks=list(create_checks(study)) if study and study.comparison else [],
        margin_rows=study and list(create_margin_rows(study)),
        bode_charts=study and list(create_bode_charts(study)),
        stress_rows=study and list(create_stress_rows(study)),
        worst_case_charts=study
        and study.worst_case
        and list(_create_signal_charts(study.task, study.worst_case_trajectories, 0)),
        working_range_rows=study and [create_working_range_row(sweep) for sweep in study.sweeps if sweep.holds],
        sweep_charts=study and list(map(create_sweep_chart, study.sweeps)),
        gain_tables={label: rows for label in controllers if (rows := _create_gain_rows(controllers[label]))},
        scatter_charts=scatter_charts,
        learning_curve=learning_curve,
        footprint=footprint,
        notes=notes,
        baseline_generations=BASELINE_GENERATIONS,
        significance_level=SIGNIFICANCE_LEVEL,
        min_return_difference=MIN_RETURN_DIFFERENCE,
        settling_band=SETTLING_BAND,
        min_success_rate=MIN_SUCCESS_RATE,
        format_number=format_number,
        get_line_style=get_line_style,
    )


def _create_metric_rows(study: Study) -> Iterator[TableRow]:
    """Yield the rows of the main table, which has a column for each controller."""
    task = study.task
    columns = list(study.performance.values())
    if columns[0].success_rate is not None:
        yield create_row(
            "Success", "%", [column.success_rate for column in columns], format_percentage, select_best=max
        )
    returns = [column.mean_return for column in columns]
    format_return = functools.partial(format_number, digits=4)
    if study.comparison and max(returns) < 0:
        yield create_row("Cost of an episode", "", [-value for value in returns], format_return)
    else:
        yield create_row("Return of an episode", "", returns, format_return, select_best=max)
    for name in list(columns[0].errors)[:MAX_SIGNAL_COUNT]:
        unit = _get_error_unit(task, name)
        format_error = functools.partial(format_number, digits=2)
        signal = name
        if columns[0].errors is not columns[0].recovery:
            get_values = functools.partial(_get_metric_values, [column.errors.get(name) for column in columns])
            yield create_row("Settling time", "s", get_values("settling_time"), non_finite_text="never", signal=name)
            yield create_row("Overshoot", "%", get_values("overshoot"), format_percentage)
            yield create_row("Steady error", unit, get_values("steady_error"), format_error)
            # With set-points, the peak error is only the size of their step.
            if task.reference_simulation and not task.reference_simulation.model.setpoints:
                yield create_row("Peak error", unit, get_values("peak_error"))
            signal = ""
        if columns[0].recovery:
            get_values = functools.partial(_get_metric_values, [column.recovery.get(name) for column in columns])
            yield create_row("Peak error after a disturbance", unit, get_values("peak_error"), signal=signal)
            yield create_row("Settling time after it", "s", get_values("settling_time"), non_finite_text="never")
            yield create_row("Steady error after it", unit, get_values("steady_error"), format_error)
    for output in task.contract.outputs[:MAX_SIGNAL_COUNT]:
        get_values = functools.partial(_get_metric_values, [column.actuators.get(output.name) for column in columns])
        yield create_row("Effort, RMS", output.unit, get_values("effort"), signal=output.name)
        yield create_row("Chatter, RMS change in a step", output.unit, get_values("chatter"))
        if not output.discrete:
            yield create_row("Time in saturation", "%", get_values("saturation"), format_percentage)


def _get_metric_values(
    columns: Sequence[StepResponseMetrics | ActuatorMetrics | None], field: str
) -> list[float | Quantiles | None]:
    return [getattr(metrics, field) if metrics else None for metrics in columns]


def _create_gain_rows(controller: Controller) -> list[TableRow]:
    """Return a row for each gain of a PID, or each constant of a custom law."""
    return [
        TableRow(name, parameter.unit, [Cell(format_number(parameter.value, 4))])
        for name, parameter in get_named_parameters(controller).items()
    ]


def _get_error_unit(task: Task, name: str) -> str:
    """Return the unit of the sensor called `name`, or else of the state."""
    simulation = task.reference_simulation
    signals = {**simulation.model.states, **simulation.model.sensors} if simulation else {}
    return signals[name].unit if name in signals else ""


def _create_episode_sections(study: Study) -> list[EpisodeSection]:
    """Return the median and the worst episode of the run's controller, with the baselines on the same episodes."""
    primary = next(iter(study.trajectories.values()))
    success_keys = [] if primary.successes is None else [primary.successes]
    order = np.lexsort([np.nan_to_num(primary.returns, nan=-np.inf), *success_keys])
    titles = {int(order[0]): f"Worst of {len(order):,} episodes", int(order[len(order) // 2]): "Median episode"}
    sections = []
    for episode, title in reversed(titles.items()):
        outcome = "" if primary.successes is None else ", succeeds" if primary.successes[episode] else ", fails"
        seed = study.episodes.seed + episode
        heading = f"{title} (seed {seed}{outcome})" if len(order) > 1 else f"The episode{outcome}"
        charts = _create_signal_charts(study.task, study.trajectories, episode)
        sections.append(EpisodeSection(heading, list(charts)))
    return sections


def _create_signal_charts(task: Task, trajectories: Mapping[str, Trajectories], episode: int) -> Iterator[Chart]:
    """Yield a chart of each error, reading, variable and command in `episode`, with a line for each controller."""
    contract = task.contract
    recordings = list(trajectories.values())
    primary = recordings[0]
    count = len(recordings)
    step_count = max(int(np.isfinite(recording.commands[:, episode, 0]).sum()) for recording in recordings)

    def create_signal_chart(
        title: str, unit: str, signals: list[Floats], *setpoints: Floats, is_angle: bool = False
    ) -> Chart:
        series = [signal[:step_count, episode] for signal in [*signals, *setpoints]]
        if is_angle:
            series = list(map(_wrap_with_gaps, series))
        styles = [*map(get_line_style, trajectories), "setpoint"]
        lines = [Line(style, contract.dt * np.arange(len(y)), y) for style, y in zip(styles, series, strict=False)]
        # A diverging baseline may extend the axis only by twice the range of the controller and the set-point.
        low, high = find_finite_range([series[0], *series[count:]])
        overall_low, overall_high = find_finite_range(series)
        y_limits = (max(overall_low, low - 2 * (high - low)), min(overall_high, high + 2 * (high - low)))
        # A line with a high total variation would cover the others, so it is drawn below them.
        variations = [np.nansum(abs(np.diff(line.y))) for line in lines[:count]]
        lines[:count] = [lines[index] for index in np.argsort(np.maximum(variations, 2 * min(variations)), stable=True)]
        return create_chart(title, unit, lines, _SIGNAL_SIZE, x_limits=(0, contract.dt * step_count), y_limits=y_limits)

    sensor_names = [input.name for input in contract.inputs]
    for name in [name for name in primary.errors if name not in sensor_names][:MAX_SIGNAL_COUNT]:
        errors = [recording.errors[name] for recording in recordings]
        yield create_signal_chart(f"{name} error", _get_error_unit(task, name), errors)
    for index in contract.measured_indices[:MAX_SIGNAL_COUNT]:
        input = contract.inputs[index]
        setpoints = [] if input.tracks is None else [primary.readings[..., input.tracks]]
        readings = [recording.readings[..., index] for recording in recordings]
        yield create_signal_chart(input.name, input.unit, readings, *setpoints, is_angle=input.is_angle)
    for name in primary.variables:
        assert task.reference_simulation
        model = task.reference_simulation.model
        if name in model.disturbances:
            # It is the same for every controller, but ends with each one's episode.
            signal = np.fmax.reduce([recording.variables[name][:step_count, episode] for recording in recordings])
            line = Line("disturbance", contract.dt * np.arange(step_count), signal)
            x_limits = (0, contract.dt * step_count)
            yield create_chart(
                f"{name}, a disturbance", model.disturbances[name].unit, [line], _DISTURBANCE_SIZE, x_limits=x_limits
            )
        elif name not in primary.errors:
            states = [recording.variables[name] for recording in recordings]
            state = model.states[name]
            yield create_signal_chart(f"{name}, unmeasured", state.unit, states, is_angle=state.wrap)
    for index, output in enumerate(contract.outputs[:MAX_SIGNAL_COUNT]):
        yield create_signal_chart(
            output.name, output.unit, [recording.commands[..., index] for recording in recordings]
        )


def _wrap_with_gaps(angles: Floats) -> Floats:
    """Return `angles` wrapped to +-pi, with NaN at each discontinuity."""
    wrapped: Floats = functions.wrap(angles)
    return np.where(abs(np.diff(wrapped, prepend=wrapped[0])) > np.pi, np.nan, wrapped)


def create_learning_curve_chart(history_path: Path) -> Chart:
    """Return the chart of a run's history file. Raise InputError if that file is damaged."""
    columns = ("evaluations", "validation_return", "median_return")
    try:
        with history_path.open(encoding="utf-8", newline="") as file:
            rows = [[float(row[column]) for column in columns] for row in csv.DictReader(file)]
        evaluations, best, median = np.array(rows).T
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(f"{history_path.name} is damaged, so there is no learning curve.") from error
    best, median = (np.where(np.isfinite(returns), returns, np.nan) for returns in (best, median))
    low, high = find_finite_range([best, median])
    sign = -1 if high < 0 else 1
    lines = [Line("primary", evaluations, sign * best), Line("secondary", evaluations, sign * median)]
    title = f"{'cost (lower is better)' if sign < 0 else 'return'}, against candidates scored"
    log_y = low * high > 0 and not 0.1 < high / low < 10
    return create_chart(title, "", lines, _LEARNING_CURVE_SIZE, x_limits=(0, evaluations.max()), log_y=log_y)


def _create_scatter_charts(controller: Controller, inputs: np.ndarray) -> list[Chart]:
    """Return a chart of each output of `controller` against each input, for `inputs` of shape (rows, inputs)."""
    contract = controller.contract
    actions = predict_actions(controller, inputs)
    pairs = itertools.product(enumerate(contract.outputs), enumerate(contract.inputs))
    return [
        create_chart(
            f"{format_label(output.name, output.unit)} against {input.name}",
            input.unit,
            [Line("primary scatter", inputs[:, input_index], actions[:, output_index])],
            _SCATTER_SIZE,
        )
        for (output_index, output), (input_index, input) in itertools.islice(pairs, MAX_SIGNAL_COUNT)
    ]
