"""The Matplotlib plots of `compare` and `identify`. Their metadata distinguishes them from the user's files."""

import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from evoctl.analysis.metrics import format_label
from evoctl.arrays import Floats
from evoctl.errors import InputError
from evoctl.files import check_overwrite, write_atomically
from evoctl.identification.fitting import Prediction
from evoctl.identification.simulator import get_input_declarations
from evoctl.plants.simulation import Simulation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# For each format, the metadata field that names the creating program.
_CREATOR_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
_CREATOR = "Plotted by evoctl"


def check_plot_path(path: Path) -> None:
    """Raise InputError if `path` has an unknown suffix, or exists and is not a plot that evoctl saved."""
    if _get_format(path) not in _CREATOR_FIELDS:
        raise InputError(f"Cannot tell the format of {path}. End its name in .png, .svg or .pdf.")
    check_overwrite(path, lambda file: _CREATOR.encode() in file.read_bytes(), "Give --plot another file.")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, in the format of its suffix."""
    image = io.BytesIO()
    figure.savefig(image, format=_get_format(path), metadata={_CREATOR_FIELDS[_get_format(path)]: _CREATOR})
    write_atomically(path, image.getvalue())


def _get_format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


_CURVE_POINT_COUNT = 300
_MAX_LINEAR_RATIO = 100  # of the highest return to the lowest; above it, the axis is logarithmic


class LearningCurve(NamedTuple):
    """The learning curve of one run: its best return after each number of evaluations."""

    evaluations: Sequence[int]
    returns: Sequence[float]

    def get_best_returns(self, evaluations: Floats) -> Floats:
        """Return the best return after each of `evaluations`, or NaN before the first finite one."""
        returns = np.array([np.nan, *self.returns])[np.searchsorted(self.evaluations, evaluations, side="right")]
        return np.where(np.isfinite(returns), returns, np.nan)


def plot_learning_curves(path: Path, title: str, curves: Mapping[str, Sequence[LearningCurve]]) -> None:
    """Save to `path` a plot of the median and the interquartile range of each label's `curves`."""
    from matplotlib import colormaps, ticker
    from matplotlib.figure import Figure

    all_curves = [curve for group in curves.values() for curve in group]
    first = min(curve.evaluations[0] for curve in all_curves)
    last = max(curve.evaluations[-1] for curve in all_curves)
    grid = np.geomspace(first, 1.2 * last, _CURVE_POINT_COUNT)
    figure = Figure(figsize=(9, 5), dpi=130, layout="constrained")
    axes = figure.subplots()
    styles = itertools.cycle(itertools.product(["-", "--", ":", "-."], colormaps["tab10"](range(10))))
    for (label, group), (dashes, color) in zip(curves.items(), styles, strict=False):
        low, median, high = np.quantile([curve.get_best_returns(grid) for curve in group], [0.25, 0.5, 0.75], axis=0)
        axes.plot(grid, median, color=color, linestyle=dashes, drawstyle="steps-post", label=label)
        axes.fill_between(grid, low, high, color=color, alpha=0.12, linewidth=0, step="post")

    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    if 0 < axes.dataLim.ymin < axes.dataLim.ymax / _MAX_LINEAR_RATIO:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.set(xlabel="Evaluations (candidates scored)", ylabel="Best validation return")
    axes.set_title(title, loc="left", parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)

    save_figure(figure, path)


_MAX_LINE_POINTS = 4000  # a longer line is decimated to the minimum and maximum of each segment
_AXIS_MARGIN = 0.5  # the fraction of the measured range by which a diverging simulation may extend the axis


def plot_predictions(path: Path, simulation: Simulation, predictions: Sequence[tuple[str, Prediction]]) -> None:
    """Save to `path` a plot with a column for each titled prediction, rows for each sensor, and the inputs below."""
    from matplotlib.figure import Figure

    sensors = list(predictions[0][1].residuals)
    has_inputs = bool(predictions[0][1].experiment.inputs)
    heights = [3, 1] * len(sensors) + ([1.3] if has_inputs else [])
    figure = Figure(figsize=(4 + 5 * len(predictions), 0.8 + 0.8 * sum(heights)), dpi=110, layout="constrained")
    grid = figure.subplots(
        len(heights), len(predictions), sharex="col", sharey="row", squeeze=False, height_ratios=heights
    )
    for column, (title, prediction) in zip(grid.T, predictions, strict=True):
        experiment = prediction.experiment
        dt = simulation.model.dt
        seconds = experiment.positions * dt
        for name, reading_axes, error_axes in zip(sensors, column[::2], column[1::2], strict=False):
            measured = experiment.readings[name]
            errors = prediction.residuals[name]
            margin = _AXIS_MARGIN * np.ptp(measured) or np.inf
            simulated = (measured + errors).clip(measured.min() - margin, measured.max() + margin)
            _plot_line(reading_axes, seconds, measured, color="0.55", linewidth=2.2, label="measured")
            _plot_line(reading_axes, seconds, simulated, color="C0", linewidth=1.2, label="simulated")
            error_axes.axhline(0, color="0.55", linewidth=0.8)
            _plot_line(error_axes, seconds, errors.clip(-4 * margin, 4 * margin), color="C3", linewidth=0.9)
            reading_axes.set_ylabel(format_label(name, simulation.model.sensors[name].unit), parse_math=False)
            error_axes.set_ylabel("error")
        for index, (name, values) in enumerate(experiment.inputs.items()):
            label = format_label(name, get_input_declarations(simulation)[name].unit)
            times = dt * np.arange(len(values), dtype=float)
            _plot_line(column[-1], times, values, color=f"C{index + 1}", drawstyle="steps-post", label=label)
        for axes in column:
            if prediction.fitted_row_count < len(experiment):
                axes.axvspan(
                    seconds[prediction.fitted_row_count],
                    seconds[-1],
                    color="C1",
                    alpha=0.1,
                    linewidth=0,
                    label="held out",
                )
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            axes.label_outer()
        column[0].set_title(title, loc="left", parse_math=False)
        column[-1].set(xlabel="Time (s)", xlim=(0, seconds[-1]))
    entries = {
        label: line for axes in grid[:, -1] for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    legend = figure.legend(entries.values(), entries, loc="outside lower center", ncols=6, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, path)


def _plot_line(axes: Axes, times: Floats, values: Floats, **style: Any) -> None:
    if len(values) > _MAX_LINE_POINTS:
        starts = np.linspace(0, len(values), _MAX_LINE_POINTS // 2, endpoint=False, dtype=np.intp)
        extremes = [np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)]
        times = times[starts].repeat(2)
        values = np.column_stack(extremes).ravel()
    axes.plot(times, values, **style)
