"""Line charts as pixel coordinates and SVG path data. The template turns them into markup, and escapes all text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evoctl.analysis.metrics import format_number
from evoctl.arrays import Floats
from evoctl.graph import Interval

# In pixels.
_LEFT_MARGIN = 52
_RIGHT_MARGIN = 14
_TOP_MARGIN = 6
_BOTTOM_MARGIN = 20
_X_TICK_SPACING = 52
_Y_TICK_SPACING = 24


class Line(NamedTuple):
    style: str  # CSS classes; a line whose style ends in `scatter` is drawn as points
    x: ArrayLike
    y: ArrayLike  # NaN leaves a gap


class Tick(NamedTuple):
    position: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    width: int
    height: int
    frame: tuple[int, int, int, int]  # left, top, right, bottom
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    paths: list[tuple[str, str]]  # style and path data, in drawing order
    band: Interval | None  # a shaded interval of x, in pixels


class Axis:
    """Maps values within `limits`, widened by the fraction `margin`, to coordinates within `pixels`."""

    def __init__(self, limits: Interval, pixels: Interval, *, is_log: bool = False, margin: float = 0.0) -> None:
        self._pixels = pixels
        self._is_log = is_log
        low, high = self._apply_scale(np.array(limits))
        padding = margin * (high - low) if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1.0
        self._limits = (low - padding, high + padding)

    def _apply_scale(self, values: Floats) -> Floats:
        return np.log10(np.maximum(values, 1e-300)) if self._is_log else values

    def to_pixels(self, values: ArrayLike) -> Floats:
        """Return the coordinates of `values`, clamped to the axis."""
        return np.interp(self._apply_scale(np.asarray(values, float)), self._limits, self._pixels).round(1)

    def create_ticks(self, spacing: int, step: float | None = None) -> list[Tick]:
        """Return ticks at round values, or at multiples of `step`, about `spacing` pixels apart or more."""
        from matplotlib.ticker import MaxNLocator

        low, high = self._limits
        max_count = max(2, int(abs(self._pixels[1] - self._pixels[0]) / spacing))
        if self._is_log:
            decades = np.arange(np.floor(low), high + 1)
            grids = [(decades[:, None] + np.log10(mantissas)).ravel() for mantissas in ([1, 2, 5], [1, 3], [1])]
            grids = [grid[(low <= grid) & (grid <= high)] for grid in grids]
            exponents = next((grid for grid in grids if len(grid) <= max_count + 1), grids[-1])
            values = 10 ** exponents[:: max(1, len(exponents) // max_count)]
        elif step and high - low > 2 * step:
            step *= 2 ** max(0, np.ceil(np.log2((high - low) / (step * max_count))))
            values = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        else:
            values = np.array(MaxNLocator(max_count, steps=[1, 2, 5, 10]).tick_values(low, high))
            values = values[(low <= values) & (values <= high)]
        return [Tick(float(self.to_pixels(value)), format_number(value, 5)) for value in values.tolist()]


def create_chart(
    title: str,
    unit: str,
    lines: Sequence[Line],
    size: tuple[int, int],
    *,
    x_limits: Interval | None = None,
    y_limits: Interval | None = None,
    log_x: bool = False,
    log_y: bool = False,
    band: Interval | None = None,
    y_step: float | None = None,
) -> Chart:
    """Return a chart of `lines`, with the first on top. `size` is in pixels; `band` is an x interval to shade.

    The y ticks are multiples of `y_step`, if that is given.
    """
    width, height = size
    frame = (_LEFT_MARGIN, _TOP_MARGIN, width - _RIGHT_MARGIN, height - _BOTTOM_MARGIN)
    left, top, right, bottom = frame
    x_axis = Axis(x_limits or find_finite_range([line.x for line in lines]), (left, right), is_log=log_x)
    y_axis = Axis(y_limits or find_finite_range([line.y for line in lines]), (bottom, top), is_log=log_y, margin=0.05)
    paths = []
    for line in reversed(lines):
        format_path = _format_scatter_path if line.style.endswith("scatter") else _format_line_path
        paths.append((line.style, format_path(x_axis.to_pixels(line.x), y_axis.to_pixels(line.y))))
    band_pixels = band and (float(x_axis.to_pixels(band[0])), float(x_axis.to_pixels(band[1])))
    x_ticks = x_axis.create_ticks(_X_TICK_SPACING)
    y_ticks = y_axis.create_ticks(_Y_TICK_SPACING, y_step)
    return Chart(title, unit, width, height, frame, x_ticks, y_ticks, paths, band_pixels)


def find_finite_range(arrays: Sequence[ArrayLike]) -> Interval:
    """Return the minimum and the maximum of the finite values in `arrays`, or (0, 1) if there are none."""
    values = np.concatenate([np.ravel(array) for array in arrays], dtype=float)
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)


def _format_scatter_path(xs: Floats, ys: Floats) -> str:
    return "".join(f"M{x:g} {y:g}h0" for x, y in np.unique([xs, ys], axis=1).T.tolist() if np.isfinite(x + y))


def _format_line_path(xs: Floats, ys: Floats) -> str:
    """Return path data with only the first, last, lowest and highest point in each column of pixels."""
    boundaries = np.flatnonzero(np.diff(xs.round(), prepend=-1, append=-1)).tolist()
    commands = []
    is_connected = False
    for start, stop in itertools.pairwise(boundaries):
        column = ys[start:stop]
        extremes = {int(column.argmin()), int(column.argmax())} if len(column) > 2 else set()
        for index in sorted({0, len(column) - 1} | extremes):
            is_visible = not np.isnan(column[index])
            if is_visible:
                point = f"{xs[start + index]:g} {column[index]:g}"
                commands.append(f"L{point}" if is_connected else f"M{point}h0")
            is_connected = is_visible
    return "".join(commands)
