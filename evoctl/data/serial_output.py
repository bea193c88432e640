"""Converting what a board prints to a plain table: monitor prefixes, boot noise, labels, tuples and resets.

Each conversion yields one line for each line of its input, so line numbers stay valid.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from evoctl.data.dialect import BOOT_TEXT, Dialect, LineError, LineNotes, is_comment, sample_rows, split_rows
from evoctl.data.parsing import MISSING, NUMBER, is_value

MONITOR_PREFIX = re.compile(r"(\d\d:\d\d:\d\d[.:]\d{3}) -> ?")  # added by the Arduino serial monitor
MAX_STALE_RATIO = 0.25  # of the rows before a reset to those after it; more rows are a recording of their own

_NUMERIC_LINE = re.compile(r"[-+(\[ ]*\d[-+\d.,;:|eE\t )\]]{2,}\n?")
_NOISE_PREFIX = re.compile(r".*[\0-\x08\x0e-\x1f\x7f-\x9f\ufffd][^\0-\x7f]*")
_ROW_FRAGMENT = re.compile(r"[-+\d.,;|\t ]*")
_LABELED_VALUE = re.compile(
    r"""[,;|\s]*+["']?([^\W\d][^:=,;|\t"']*+)["']? ?[:=]\s*+"""
    rf"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|{MISSING.pattern})"
    r"(?: ?((?:[^\W\d]|[%°])[\w/*^]*+)(?= *[,;|\t]|$))?(?=[,;|\s]|$)"  # a unit
)
_TUPLE = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]],?\s*")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_MIN_LABEL_FRACTION = 0.1  # of the most frequent label's count; a rarer label is a status message or is truncated


def strip_monitor_prefixes(lines: Iterable[str], timestamps: list[str]) -> Iterator[str]:
    """Yield `lines` without the serial monitor's prefix, and append each one's timestamp, or "", to `timestamps`."""
    for line in lines:
        prefix = MONITOR_PREFIX.match(line)
        timestamps.append(f"{prefix[1][:8]}.{prefix[1][9:]}" if prefix else "")
        yield line[prefix.end() :] if prefix else line


def remove_boot_noise(head: list[str], line_notes: LineNotes) -> None:
    """Remove control characters and unbalanced quotes from the lines of `head` above the first row of numbers."""
    preamble_length = next((index for index, line in enumerate(head) if _NUMERIC_LINE.fullmatch(line)), 0)
    for index, line in enumerate(head[:preamble_length]):
        if noise := _NOISE_PREFIX.match(line):
            head[index] = line[noise.end() :]
            line_notes["Skipped non-text bytes on {}."].append(index + 1)
    if sum(line.count('"') for line in head[:preamble_length]) % 2:  # an open quote would include the table
        head[:preamble_length] = [
            line.replace('"', "'") if line.count('"') % 2 else line for line in head[:preamble_length]
        ]


def detect_labels(head: list[str]) -> list[str]:
    """Return the labels in `head` if most of its lines are `label:value` pairs, and otherwise an empty list."""
    if not _matches_most_lines(head, _parse_labeled_values) or any(map(_NUMERIC_LINE.fullmatch, head[-3:])):
        return []
    rows = {number: values for number, line in enumerate(head, 1) if (values := _parse_labeled_values(line))}
    counts = Counter(label for values in sample_rows(list(rows.values())) for label in values)
    labels = [label for label, count in counts.items() if count >= _MIN_LABEL_FRACTION * max(counts.values())]
    if len(labels) > 1 and all(len(values) == 1 for values in rows.values()):
        raise LineError(min(rows), f"has only one of the signals {', '.join(labels)}. Print each sample on one line.")
    return labels


def strip_labels(lines: Iterable[str], labels: list[str], line_notes: LineNotes) -> Iterator[str]:
    """Yield `lines` with their `label:value` pairs as tab-separated cells, in the order of `labels`."""
    for line_number, line in enumerate(lines, 1):
        values = _parse_labeled_values(line)
        cells = [values.pop(label, "") for label in labels]
        if line_number == 1 and any(cells) and not cells[0]:  # the capture started in the middle of the line
            yield f"# {line}"
            continue
        if values and any(cells):
            line_notes["Skipped a value on {}: other rows do not have its label."].append(line_number)
        yield "\t".join(cells) + "\n" if any(cells) else line.replace("\t", " ")


def _parse_labeled_values(line: str) -> dict[str, str]:
    """Return the value of each label in `line`, or an empty dict unless it consists of distinct `label:value` pairs."""
    text = line.strip().lstrip("{>").rstrip("},;| \t")
    values = {}
    position = 0
    while position < len(text):
        match = _LABELED_VALUE.match(text, position)
        if not match or (label := match[1].strip() + (f" ({match[3]})" if match[3] else "")) in values:
            return {}
        values[label] = match[2]
        position = match.end()
    return values


def has_tuples(head: list[str]) -> bool:
    """Return whether most lines of `head` are printed tuples, lists or arrays."""
    return _matches_most_lines(head, lambda line: _TUPLE.fullmatch(_NUMPY_SCALAR.sub(r"\1", line)))


def strip_brackets(lines: Iterable[str]) -> Iterator[str]:
    """Yield `lines` without the brackets of a tuple or a list. A line with only one becomes a comment."""
    for line in lines:
        text = _NUMPY_SCALAR.sub(r"\1", line).strip().removesuffix(",")
        is_opened = text.startswith(("(", "["))
        is_closed = text.endswith((")", "]"))
        if is_opened and is_closed:
            yield text[1:-1].replace("'", '"') + "\n"
        elif is_opened or (is_closed and not re.search(r"[(\[]", text)):
            yield f"# {line}"
        else:
            yield line


def _matches_most_lines(head: list[str], predicate: Callable[[str], object]) -> bool:
    sample = sample_rows([line for line in head if line.strip()])
    return 2 * sum(bool(predicate(line)) for line in sample) > len(sample)


def remove_rows_before_reset(head: list[str], dialect: Dialect, line_notes: LineNotes) -> bool:
    """Clear the rows of `head` that precede boot text or the first header, and return whether there are any.

    Raise LineError if they are too many to be the remains of an earlier recording in the serial buffer.
    """
    row_indices = []
    reset_index = 0
    for index in range(dialect.first_data_line - 1, len(head)):
        line = head[index]
        if _NUMERIC_LINE.fullmatch(line):
            row_indices.append(index)
        elif BOOT_TEXT.match(line) or (not dialect.header_rows and _is_header(line, dialect)):
            reset_index = index
        elif _is_data_row(line, dialect):
            row_indices.append(index)
    stale_indices = [index for index in row_indices if index < reset_index]
    later_count = len(row_indices) - len(stale_indices)
    if not (stale_indices and later_count):
        return False
    if len(stale_indices) > MAX_STALE_RATIO * later_count:
        raise LineError(
            reset_index + 1,
            f"is a header or boot text after {len(stale_indices)} rows, so the board was reset. "
            "Put each recording in a separate file.",
        )
    for index in stale_indices:
        head[index] = "\n"
        line_notes["Skipped {}: logged before a reset."].append(index + 1)
    # A reset in the middle of a row leaves its start in front of the header.
    if (header := _strip_row_fragment(head[reset_index])) != head[reset_index].lstrip():
        head[reset_index] = header
        line_notes["Skipped a truncated row at the start of {}."].append(reset_index + 1)
    return True


def _strip_row_fragment(line: str) -> str:
    return _ROW_FRAGMENT.sub("", line, count=1)


def _split_line(line: str, dialect: Dialect) -> list[str]:
    """Return the non-empty cells of `line`."""
    return [cell.strip() for _, _, cells in split_rows([line], dialect.separator) for cell in cells if cell.strip()]


def _is_header(line: str, dialect: Dialect) -> bool:
    """Return whether `line` has a name for each column of `dialect`, after any fragment of a row."""
    names = _split_line(_strip_row_fragment(line), dialect)
    return (
        len(names) == dialect.filled_cell_count > 1
        and not is_comment(names)
        and all(name[0].isalpha() and not is_value(name) for name in names)
    )


def _is_data_row(line: str, dialect: Dialect) -> bool:
    cells = _split_line(line, dialect)
    return len(cells) >= dialect.min_cell_count and not is_comment(cells) and any(map(NUMBER.fullmatch, cells))
