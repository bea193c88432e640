"""Selection of the input and output columns of a fit, and their assignment to a task's signals."""

from collections.abc import Sequence

from evoctl.contract import Contract, Input, Output
from evoctl.data.episode_log import find_role_columns
from evoctl.data.log import Log
from evoctl.data.time_columns import has_time_hint, is_evenly_increasing, is_row_number_column, is_time_column
from evoctl.data.units import find_signal_columns
from evoctl.errors import InputError

# A selection in command-line syntax, or a sequence of column names and 1-based column numbers.
Columns = str | int | Sequence[str | int] | None


def select_columns(log: Log, inputs: Columns, outputs: Columns, task: Contract | None) -> tuple[list[int], list[int]]:
    """Return the indices of the input columns and of the output columns of `log`.

    `inputs` and `outputs` select them; None selects the default columns. If `task` is not None, they are in the order
    of its signals.
    """
    input_columns = _parse_columns(log, inputs)
    output_columns = _parse_columns(log, outputs)
    if not (input_columns and output_columns):
        input_columns, output_columns = _add_default_columns(log, input_columns, output_columns, task)
    if common_columns := [column for column in input_columns if column in output_columns]:
        raise InputError(
            f"The {log.describe_column(common_columns[0])} is both an input and an output. Choose it only once."
        )
    if not task:
        return input_columns, output_columns
    if (len(input_columns), len(output_columns)) != (len(task.inputs), len(task.outputs)):
        raise InputError(
            f"{len(input_columns)} input and {len(output_columns)} output columns were chosen, but the task has "
            f"{len(task.inputs)} inputs and {len(task.outputs)} outputs. "
            "List them in the task's order, with --inputs and --outputs."
        )
    return _order_columns(log, input_columns, task.inputs), _order_columns(log, output_columns, task.outputs)


def assign_to_signals(candidates: Sequence[int], matches: Sequence[Sequence[int]]) -> list[int]:
    """Return one of `candidates` for each signal. `matches` lists, for each signal, the indices that match its name.

    A signal gets its match if exactly one is available, and otherwise the next unmatched candidate.
    """
    assigned: dict[int, int] = {}
    for signal_index, signal_matches in enumerate(matches):
        available = [
            candidate for candidate in signal_matches if candidate in candidates and candidate not in assigned.values()
        ]
        if len(available) == 1:
            assigned[signal_index] = available[0]
    unmatched = (candidate for candidate in candidates if candidate not in assigned.values())
    return [assigned[index] if index in assigned else next(unmatched) for index in range(len(matches))]


def get_signal_unit(signal: Input | Output) -> str:
    """Return the unit of `signal`: empty for a discrete output, and radians for an angle that declares no unit."""
    if isinstance(signal, Output):
        return "" if signal.discrete else signal.unit
    return signal.unit or ("rad" if signal.is_angle else "")


def _add_default_columns(
    log: Log, inputs: list[int], outputs: list[int], task: Contract | None
) -> tuple[list[int], list[int]]:
    """Return `inputs` and `outputs`, with an empty list replaced by the default columns of `log`.

    The defaults are selected by role in an episode log, otherwise by the signal names of `task`, then by position.
    """
    if role_columns := find_role_columns(log.names):
        observation_columns, action_columns = role_columns
        outputs = outputs or [column for column in action_columns if column not in inputs]
        return inputs or [column for column in observation_columns if column not in outputs], outputs
    named_inputs = _find_named_columns(log, task.inputs if task else ())
    named_outputs = [
        column for column in _find_named_columns(log, task.outputs if task else ()) if column not in named_inputs
    ]
    assigned_columns = {*inputs, *outputs, *named_inputs, *named_outputs}
    candidate_columns = [
        column
        for column in log.get_numeric_columns()
        if column in assigned_columns or not _exclude_time_or_index_column(log, column)
    ]
    if not outputs:
        missing_count = (len(task.outputs) if task else 1) - len(named_outputs)
        unassigned_columns = [column for column in candidate_columns if column not in assigned_columns]
        outputs = [column for column in named_outputs if column not in inputs]
        outputs += unassigned_columns[max(0, len(unassigned_columns) - missing_count) :]
    if not inputs:
        inputs = [column for column in candidate_columns if column not in outputs]
        if task and len(named_inputs) == len(task.inputs):
            log.notes += [
                f"Excluded {log.describe_column(column)}: the task has no such signal."
                for column in inputs
                if column not in named_inputs
            ]
            inputs = [column for column in inputs if column in named_inputs]
        elif len(inputs) > (len(task.inputs) if task else 1):
            _check_ramps(log, inputs, assigned_columns)
    if not (inputs and outputs):
        raise InputError(
            f"{log.path} has too few numeric columns, excluding time and row numbers. "
            "A fit needs an input and an output. Name them with --inputs and --outputs."
        )
    return inputs, outputs


def _exclude_time_or_index_column(log: Log, column: int) -> bool:
    """Return whether `column` holds time or row numbers, and if so add a note to `log`.

    An exported controller with such an input would drift.
    """
    if is_time_column(log, column):
        content = "time"
    elif (log.has_header or len(log.names) > 2) and is_row_number_column(log, column):
        content = "row numbers"
    else:
        return False
    log.notes.append(f"Excluded {log.describe_column(column)}: it holds {content}. To use it, name it in --inputs.")
    return True


def _check_ramps(log: Log, inputs: list[int], assigned_columns: set[int]) -> None:
    """Raise InputError if one of `inputs` increases evenly and its heading does not distinguish time from a ramp.

    `assigned_columns` are not checked, because the user or the task named them.
    """
    for column in inputs:
        if column in assigned_columns or not is_evenly_increasing(log, column):
            continue
        if has_time_hint(log, column) or not log.has_header:
            other_numbers = ",".join(str(other + 1) for other in inputs if other != column)
            raise InputError(
                f"{log.path}, {log.describe_column(column)} increases evenly, so it may be time, with which the "
                f"controller would drift. Give --inputs {other_numbers} to exclude it, or "
                f"--inputs {','.join(str(other + 1) for other in inputs)} if it is a signal."
            )
        log.notes.append(f"Kept {log.describe_column(column)} as a ramp. If it is time, exclude it with --inputs.")


def _find_named_columns(log: Log, signals: Sequence[Input | Output]) -> list[int]:
    """Return the column of `log` for each of `signals` whose name matches exactly one column."""
    matches = (find_signal_columns(log, signal.name, get_signal_unit(signal)) for signal in signals)
    return list(dict.fromkeys(columns[0] for columns in matches if len(columns) == 1))


def _order_columns(log: Log, columns: list[int], signals: Sequence[Input | Output]) -> list[int]:
    """Return `columns` in the order of `signals`. Add a note to `log` on any reordering or positional match."""
    matches = [find_signal_columns(log, signal.name, get_signal_unit(signal)) for signal in signals]
    ordered = assign_to_signals(columns, matches)
    if ordered != columns:
        log.notes.append(
            f"Reordered the columns to match the task: {', '.join(log.names[column] for column in ordered)}."
        )
    for signal, column, signal_matches in zip(signals, ordered, matches, strict=True):
        if log.has_header and column not in signal_matches:
            log.notes.append(f"Assigned {log.describe_column(column)} to {signal.name} by position.")
    return ordered


def _parse_columns(log: Log, columns: Columns) -> list[int]:
    """Return the distinct indices in `log` of the selection `columns`, or an empty list if it is None."""
    if columns is None:
        return []
    items = [columns] if isinstance(columns, str | int) else columns
    return list(dict.fromkeys(column for item in items for column in log.select(str(item))))
