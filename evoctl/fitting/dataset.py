"""The inputs and outputs of a fit, extracted from a log, and the contract that the log's headings define."""

import math
from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.contract import Contract, Input, Output
from evoctl.data.episode_log import find_role_columns, parse_output_header
from evoctl.data.log import Log, normalize_name
from evoctl.data.units import Conversion, get_column_conversion
from evoctl.errors import InputError
from evoctl.fitting.cleaning import add_wraparound_notes, find_outlier_rows, select_moduli, unwrap_inputs
from evoctl.fitting.columns import Columns, get_signal_unit, select_columns
from evoctl.graph.ops import FLOAT_MAX


@dataclass(frozen=True)
class Dataset:
    log: Log
    input_columns: list[int]
    output_columns: list[int]
    inputs: Floats  # rounded to float32, the type of a controller's inputs
    outputs: Floats
    task: Contract | None  # the contract of the task whose signals the columns hold
    log_rows: Indices  # the index in `log` of each row; rows with outliers are excluded
    conversions: list[Conversion]  # to the task's units, for each input and then each output
    moduli: dict[int, float]  # of the inputs that were unwrapped, by index

    @classmethod
    def from_columns(
        cls, log: Log, inputs: list[int], outputs: list[int], task: Contract | None, training: Dataset | None = None
    ) -> Dataset:
        """Return the dataset of the columns `inputs` and `outputs` of `log`, converted to the units of `task`.

        For a test log, pass the `training` dataset, so that its columns are converted and unwrapped in the same way.
        """
        columns = inputs + outputs
        input_count = len(inputs)
        is_episode_log = bool(find_role_columns(log.names))
        values = log.numbers(columns) if is_episode_log else log.read_readings(columns)
        if max(np.nanmax(values), -np.nanmin(values)) > FLOAT_MAX:
            row, index = np.argwhere(np.abs(values) > FLOAT_MAX)[0].tolist()
            raise log.make_cell_error(row, columns[index], "is too large for float32. Use a larger unit.")
        is_kept = np.ones(len(log), np.bool_)
        moduli = {}
        if not is_episode_log:  # an episode log has no outliers, and is discontinuous between episodes
            is_kept = ~find_outlier_rows(log, columns, values, input_count)
            if not is_kept.any():
                raise InputError(f"Every row of {log.path} has an outlier or a missing value. Choose other --inputs.")
            values = values if is_kept.all() else values[is_kept]
            logged_inputs = values[:, :input_count]
            moduli = training.moduli if training else select_moduli(logged_inputs, values[:, input_count:])
            add_wraparound_notes(log, columns, values, is_kept, moduli)
            values[:, :input_count] = unwrap_inputs(logged_inputs, moduli)

        conversions = _get_conversions(log, columns, task, training) if task else []
        for index, conversion in enumerate(conversions):
            values[:, index] = conversion.apply(values[:, index])
        rounded_inputs = values[:, :input_count].astype(np.float32).astype(np.float64)
        targets = values[:, input_count:].copy()
        return cls(log, inputs, outputs, rounded_inputs, targets, task, np.flatnonzero(is_kept), conversions, moduli)

    @classmethod
    def from_log(cls, log: Log, inputs: Columns, outputs: Columns, task: Contract | None = None) -> Dataset:
        """Return the dataset of the columns `inputs` and `outputs` of `log`. None selects the default columns."""
        input_columns, output_columns = select_columns(log, inputs, outputs, task)
        return cls.from_columns(log, input_columns, output_columns, task)

    def select_same_columns(self, test_log: Log) -> Dataset:
        """Return the same columns of `test_log`, matched by name if both logs have a header, otherwise by position."""
        inputs = [self._find_matching_column(column, test_log) for column in self.input_columns]
        outputs = [self._find_matching_column(column, test_log) for column in self.output_columns]
        return Dataset.from_columns(test_log, inputs, outputs, self.task, self)

    def create_contract(self) -> Contract:
        """Return the task's contract, or without a task one built from the headings and the range of each input."""
        if self.task:
            return self.task
        names = self.log.names
        units = self.log.units
        inputs = zip(
            self.input_columns, self.inputs.min(axis=0).tolist(), self.inputs.max(axis=0).tolist(), strict=True
        )
        return Contract(
            tuple(create_input(names[column], low, high, units[column]) for column, low, high in inputs),
            tuple(
                parse_output_header(names[column], units[column])
                or create_unbounded_output(names[column], units[column])
                for column in self.output_columns
            ),
        )

    def check_discrete_outputs(self, contract: Contract) -> None:
        """Raise InputError unless each value of a discrete output of `contract` is an integer within its bounds."""
        for column, values, output in zip(self.output_columns, self.outputs.T, contract.outputs, strict=True):
            if (
                output.discrete
                and (is_invalid := (values % 1 != 0) | (values < output.low) | (values > output.high)).any()
            ):
                message = f"is not a choice from {output.low:.0f} to {output.high:.0f}. Correct it, or delete the row."
                raise self.log.make_cell_error(int(self.log_rows[is_invalid.argmax()]), column, message)

    def _find_matching_column(self, column: int, test_log: Log) -> int:
        """Return the index in `test_log` of `column`. Raise InputError unless one column matches in name and unit."""
        log = self.log
        if not (log.has_header and test_log.has_header):
            if len(test_log.names) != len(log.names):
                raise InputError(
                    f"{test_log.path} has {len(test_log.names)} columns and {log.path} has {len(log.names)}. "
                    "Give both files the same columns, or give both a header."
                )
            return column
        if test_log.names == log.names:
            matches = [column]
        elif len(matches := test_log.find_columns(log.names[column])) != 1:
            raise InputError(
                f"{test_log.path} has {len(matches) or 'no'} columns named {log.names[column]!r}, which the fit uses. "
                f"Name its columns as in {log.path}."
            )
        training_unit = log.units[column]
        test_unit = test_log.units[matches[0]]
        if training_unit and test_unit and normalize_name(training_unit) != normalize_name(test_unit):
            raise InputError(
                f"The {log.describe_column(column)} is in {training_unit!r} in {log.path}, "
                f"but in {test_unit!r} in {test_log.path}. Give it the same unit in both."
            )
        return matches[0]


def create_input(name: str, low: float, high: float, unit: str = "") -> Input:
    """Return an input with the range `low` to `high`. If they are equal, widen the range so that it is not empty."""
    margin = 0.0 if low < high else max(1.0, abs(low) / 2)
    return Input(name, low - margin, high + margin, unit)


def create_unbounded_output(name: str, unit: str = "") -> Output:
    return Output(name, -math.inf, math.inf, 0.0, unit)


def _get_conversions(log: Log, columns: list[int], task: Contract, training: Dataset | None) -> list[Conversion]:
    """Return the conversion of each of `columns` to the units of `task`. One with no unit uses that of `training`."""
    conversions = []
    signals: list[Input | Output] = [*task.inputs, *task.outputs]
    for index, (column, signal) in enumerate(zip(columns, signals, strict=True)):
        conversion = get_column_conversion(log, column, signal.name, get_signal_unit(signal))
        if training and not log.units[column] and conversion != training.conversions[index]:
            conversion = training.conversions[index]
            log.notes.append(f"Converted {log.describe_column(column)} as in {training.log.path.name}.")
        conversions.append(conversion)
    return conversions
