"""The rows of the report's tables, which have a column for each controller, and each controller's style."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evoctl.analysis.metrics import Quantiles, format_number
from evoctl.analysis.study import BASELINE_GENERATIONS

NO_VALUE = "\N{EN DASH}"


class Cell(NamedTuple):
    text: str
    bracketed_text: str = ""
    is_best: bool = False
    is_flagged: bool = False  # it misses a criterion of the summary


class TableRow(NamedTuple):
    title: str
    unit: str
    cells: list[Cell]
    signal: str = ""  # set only in the first row of a signal


def create_row(
    title: str,
    unit: str,
    values: Sequence[float | Quantiles | None],
    format_value: Callable[[float], str] = format_number,
    *,
    select_best: Callable[..., float] = min,
    non_finite_text: str = "fails",
    signal: str = "",
) -> TableRow:
    """Return a row with a cell for each of `values`. The best cells are marked, unless all have the same text."""

    def format_cell(value: float | None) -> str:
        if value is None:
            return NO_VALUE
        return format_value(value) if math.isfinite(value) else non_finite_text

    medians = [value.median if isinstance(value, Quantiles) else value for value in values]
    texts = [format_cell(median) for median in medians]
    finite = [median for median in medians if median is not None and math.isfinite(median)]
    best_text = format_cell(select_best(finite)) if finite and len({*texts} - {format_cell(None)}) > 1 else None
    p95_texts = [format_cell(value.p95) if isinstance(value, Quantiles) else "" for value in values]
    cells = [Cell(text, p95_text, text == best_text) for text, p95_text in zip(texts, p95_texts, strict=True)]
    return TableRow(title, unit, cells, signal)


def format_percentage(fraction: float) -> str:
    return format_number(round(100 * fraction, 1), 4)


def get_line_style(label: str) -> str:
    return label.lower() if label in BASELINE_GENERATIONS else "primary"
