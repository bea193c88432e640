"""Conversion of a log's columns to a plant's signals: matching, units, unwrapping and outlier removal."""

import math
from collections.abc import Mapping

import numpy as np

from evoctl.arrays import Floats, Indices, Mask
from evoctl.data import Log
from evoctl.data.episode_log import find_role_columns, parse_output_header
from evoctl.data.glitches import (
    describe_readings,
    find_error_codes,
    find_modulus,
    find_spikes,
    find_wraps,
    unwrap_values,
)
from evoctl.data.log import format_rows
from evoctl.data.units import find_conversion, find_signal_columns, get_column_conversion, get_column_unit
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph.counters import MAX_EXACT_BITS, subtract_counts
from evoctl.identification.experiment import Experiment, InputRows, resample_zero_order_hold
from evoctl.identification.simulator import get_input_declarations
from evoctl.identification.time_base import TimeBase, compute_row_positions
from evoctl.plants.declarations import Actuator, Declaration, Sensor
from evoctl.plants.dependencies import DependencyGraph
from evoctl.plants.effects import ActuatorChannel, ActuatorEffects
from evoctl.plants.simulation import Simulation

NO_COLUMN = "none"
_RANGE_TOLERANCE = 0.01  # a logged command may exceed its limits by this fraction of the range


def load_experiment(
    log: Log, simulation: Simulation, column_overrides: Mapping[str, str], time_base: TimeBase
) -> Experiment:
    """Return `log` as an Experiment, and append each assumption to `log.notes`.

    `column_overrides` maps signals to columns. Other signals are matched by name.
    """
    dependency_graph = DependencyGraph(simulation)
    sensors = dependency_graph.find_responding_sensors()
    if not sensors:
        raise InputError(
            f"No sensor of {simulation.model.name} depends on a changing state, so there is nothing to fit."
        )
    input_declarations = get_input_declarations(simulation)
    for name in column_overrides:
        if name not in simulation.model.sensors and name not in input_declarations:
            raise make_unknown_name_error("signal", name, [*sensors, *input_declarations])
    units = {name: simulation.model.sensors[name].unit for name in sensors} | {
        name: declaration.unit for name, declaration in input_declarations.items()
    }
    columns = _match_columns(log, units, column_overrides)

    logged_sensors = [name for name in sensors if name in columns]
    if not logged_sensors:
        raise _make_missing_column_error(log, "sensor", sensors[0])
    log.notes += [
        f"No column for the sensor {name}, so it is not fitted." for name in sensors if name not in logged_sensors
    ]
    dependencies = dependency_graph.find_dependencies(logged_sensors)
    required_inputs = [name for name in input_declarations if name in dependencies]
    for name in required_inputs:
        if name not in columns and name not in column_overrides and name not in simulation.model.disturbances:
            hint = f" If it was not used, pass --column {name}={NO_COLUMN}."
            raise _make_missing_column_error(
                log, "actuator" if name in simulation.model.actuators else "set-point", name, hint
            )

    _check_single_episode(log)
    # A sensor's column is not a time column, even if it is a ramp and is not fitted.
    unfitted_sensors = [name for name in simulation.model.sensors if name not in sensors and name.lower() != "time"]
    used_columns = {*columns.values(), *(column for name in unfitted_sensors for column in log.find_columns(name))}
    used_columns.update(*find_role_columns(log.names) or (), log.find_columns("reward"))
    positions = compute_row_positions(log, simulation.model.dt, simulation.model.duration, time_base, used_columns)
    input_values = {
        name: _read_input(log, columns[name], input_declarations[name]) for name in required_inputs if name in columns
    }
    turn_sizes = {
        contract_input.name: math.tau for contract_input in simulation.model.contract.inputs if contract_input.is_angle
    }
    turn_sizes |= {name: turn_size for name in logged_sensors if (turn_size := dependency_graph.get_turn_size(name))}
    readings = {}
    is_kept = np.ones(len(log), np.bool_)
    for name in logged_sensors:
        readings[name], is_outlier = _read_sensor(
            log,
            columns[name],
            simulation.model.sensors[name],
            turn_sizes.get(name),
            dependency_graph,
            list(input_values.values()),
        )
        is_kept &= ~is_outlier
    if (kept_count := int(is_kept.sum())) < len(log) / 2:
        raise InputError(
            f"Only {kept_count} of the {len(log)} rows of {log.path} have no outlier or missing value. "
            f"Repair the sensor, or exclude it with --column SENSOR={NO_COLUMN}."
        )
    # The commands of a row with an outlier still drive the plant.
    commands = {name: resample_zero_order_hold(positions, values) for name, values in input_values.items()}
    kept_readings = {name: values[is_kept] for name, values in readings.items()}
    experiment = Experiment(positions[is_kept], commands, kept_readings, turn_sizes, InputRows(positions, input_values))
    return experiment.take_rows(kept_count)


def _match_columns(log: Log, units: Mapping[str, str], column_overrides: Mapping[str, str]) -> dict[str, int]:
    """Return the column index of each signal that has one. `units` maps every signal to its declared unit."""
    columns = {
        name: log.column(column_overrides[name]) for name in units if column_overrides.get(name, NO_COLUMN) != NO_COLUMN
    }
    used_columns = set(columns.values())
    for name in (name for name in units if name not in column_overrides):
        # A column such as speed_rpm may have the exact name of another signal.
        reserved_columns = {
            column for other_name in units if other_name != name for column in log.find_columns(other_name)
        } - {*log.find_columns(name)}
        matches = [
            column
            for column in find_signal_columns(log, name, units[name])
            if column not in used_columns | reserved_columns
        ]
        if len(matches) > 1:
            description = " and ".join(map(log.describe_column, matches))
            raise InputError(f"{description} of {log.path} may be {name}. Pass --column {name}=COL, with its number.")
        if matches:
            columns[name] = matches[0]
    for column in set(columns.values()):
        if len(signal_names := [name for name in columns if columns[name] == column]) > 1:
            raise InputError(
                f"{' and '.join(signal_names)} both have {log.describe_column(column)}. Assign distinct columns."
            )
    return columns


def _make_missing_column_error(log: Log, kind: str, name: str, hint: str = "") -> InputError:
    choices = f"one of {', '.join(log.names)}" if log.has_header else f"a number from 1 to {len(log.names)}"
    return InputError(f"{log.path} has no column for the {kind} {name}. Add --column {name}=COL, with {choices}.{hint}")


def _check_single_episode(log: Log) -> None:
    if find_role_columns(log.names) and log.find_columns("episode") and np.ptp(log.numbers([log.column("episode")])):
        raise InputError(
            f"{log.path} contains several episodes, and a fit needs one continuous recording. Log a single episode."
        )


def _read_input(log: Log, column: int, declaration: Declaration) -> Floats:
    """Return the values of `column` in the unit of `declaration`. Raise InputError for a command out of range."""
    raw_values = log.numbers([column])[:, 0]
    values = get_column_conversion(log, column, declaration.name, declaration.unit).apply(raw_values)
    if not isinstance(declaration, Actuator):
        if (is_outlier := find_error_codes(raw_values)).any():
            log.notes.append(f"Interpolated over {describe_readings(log, column, raw_values, is_outlier)}: outlier.")
            values[is_outlier] = np.interp(np.flatnonzero(is_outlier), np.flatnonzero(~is_outlier), values[~is_outlier])
        return values
    header = parse_output_header(log.names[column], log.units[column])
    has_level_indices = bool(header and header.discrete and declaration.levels)
    low, high = (0, len(declaration.levels) - 1) if has_level_indices else declaration.bounds
    clipped = values.clip(low, high)
    if (invalid_rows := np.flatnonzero(abs(values - clipped) > _RANGE_TOLERANCE * (high - low))).size:
        hint = "Check the column and its unit, or widen the actuator's range."
        raise log.make_cell_error(
            int(invalid_rows[0]), column, f"is beyond {low:g} to {high:g}, the range of {declaration.name}. {hint}"
        )
    if has_level_indices:
        return np.take(np.array(declaration.levels, np.float64), clipped.round().astype(np.intp))
    # Rounded row by row, because a step's mean of several rows need not be an integer count.
    quantizer = ActuatorChannel(declaration.name, ActuatorEffects(step=declaration.step), 1.0)
    return np.asarray(quantizer.apply_command({}, clipped)[0])


_MAX_RESPONSE_LAG_ROWS = 10  # the maximum lag between an input step and the jump that it causes in a reading
_MAX_COUNTER_OFFSET = 2**20  # above it, float32 loses the fractions of a count that a step adds


def _read_sensor(
    log: Log,
    column: int,
    sensor: Sensor,
    turn_size: float | None,
    dependency_graph: DependencyGraph,
    inputs: list[Floats],
) -> tuple[Floats, Mask]:
    """Return the reading of `sensor` in each row and a mask of the outliers. Append each correction to `log.notes`.

    `inputs` contains the values of each logged input. `turn_size` is the period of the residuals of `sensor`, or None
    if they are not periodic.
    """
    raw_values = log.read_readings([column])[:, 0]
    is_missing = np.isnan(raw_values)
    if sensor.counter_bits:  # its origin is arbitrary, so it is counted from its first reading
        counts = raw_values[~is_missing]
        counter_modulus = 2.0 ** min(sensor.counter_bits, MAX_EXACT_BITS)
        changes = subtract_counts(counts[1:], counts[:-1], counter_modulus)
        raw_values[~is_missing] = np.cumulative_sum(changes, include_initial=True)
    is_in_radians = turn_size is not None and math.isclose(turn_size, math.tau)
    conversion = get_column_conversion(log, column, sensor.name, sensor.unit or ("rad" if is_in_radians else ""))
    low, high = sensor.range
    declared_moduli = [(high - low) / conversion.factor]

    values = raw_values.copy()
    if modulus := find_modulus(raw_values[~is_missing], declared_moduli):
        values[~is_missing] = unwrap_values(raw_values[~is_missing], modulus)
    is_outlier = is_missing.copy()
    is_outlier[~is_missing] = find_error_codes(values[~is_missing])
    is_outlier[~is_outlier] = _find_unexplained_spikes(
        values[~is_outlier], [input_values[~is_outlier] for input_values in inputs]
    )
    if (is_glitch := is_outlier & ~is_missing).any():
        log.notes.append(f"Excluded {describe_readings(log, column, raw_values, is_glitch)}: outlier.")
        modulus = find_modulus(raw_values[~is_outlier], declared_moduli)

    values = raw_values.copy()
    inlier_rows = np.flatnonzero(~is_outlier)
    if modulus and not turn_size and not dependency_graph.is_bounded(sensor.name, modulus * conversion.factor):
        wrap_rows = inlier_rows[find_wraps(raw_values[inlier_rows], modulus)]
        if not _follows_input_steps(wrap_rows, inputs):
            values[inlier_rows] = unwrap_values(raw_values[inlier_rows], modulus)
            wrap_lines = format_rows(log, wrap_rows)
            note = f"Unwrapped {log.describe_column(column)}, which jumps by {modulus:.10g} on {wrap_lines}."
            if abs(origin := values[inlier_rows[0]]) > _MAX_COUNTER_OFFSET:
                values -= origin
                note += f" It is counted from its first reading, {origin:.10g}."
            log.notes.append(note)

    values = conversion.apply(values)
    # A fit would absorb a wrong unit in its parameters, and the controller would be trained on those.
    if abs(values[inlier_rows] - (low + high) / 2).min() > 1.5 * (high - low):
        raise InputError(
            f"{log.path}, {log.describe_column(column)} "
            f"is always far outside {low:g} to {high:g}, the range of {sensor.name}. "
            "Add its unit to its header, as in temp (K), or change the sensor's range."
        )
    is_out_of_range = values[inlier_rows].max() < low or values[inlier_rows].min() > high
    if is_out_of_range and sensor.unit and not get_column_unit(log, column, sensor.name, sensor.unit):
        for unit in "degF", "K", "degC":
            assumed_conversion = find_conversion(unit, sensor.unit)
            if assumed_conversion and low <= np.median(assumed_conversion.apply(values[inlier_rows])) <= high:
                raise InputError(
                    f"{log.path}, {log.describe_column(column)} "
                    f"states no unit, and is never within {low:g} to {high:g} "
                    f"{sensor.unit}, the range of {sensor.name}, so it may be in {unit}. "
                    "Add its unit to its header."
                )
    return values, is_outlier


def _find_unexplained_spikes(values: Floats, inputs: list[Floats]) -> Mask:
    """Return a mask of the spikes in `values`, except those whose start and end follow steps in one of `inputs`."""
    is_spike = find_spikes(values)
    for start, end in np.flatnonzero(np.diff(is_spike, prepend=False, append=False)).reshape(-1, 2).tolist():
        # The command in the same row as the spike may be a controller's reaction, so it is not a cause.
        window_start = max(0, start - 1 - _MAX_RESPONSE_LAG_ROWS)
        for input_values in inputs:
            step_rows = (
                window_start
                + 1
                + np.flatnonzero(np.abs(np.diff(input_values[window_start:end])) > 0.25 * np.ptp(input_values))
            )
            ends_at_last_row = end == len(values)
            if len(step_rows) >= (1 if ends_at_last_row else 2) and step_rows[0] < start:
                is_spike[start:end] = False
    return is_spike


def _follows_input_steps(rows: Indices, inputs: list[Floats]) -> bool:
    """Return whether one of `inputs` steps by nearly its full range just before each of `rows`, and only there."""
    for input_values in inputs:
        step_rows = 1 + np.flatnonzero(np.abs(np.diff(input_values)) > 0.9 * np.ptp(input_values))
        if 0 <= len(step_rows) - len(rows) <= 1 and np.isin(rows - step_rows[: len(rows)], range(3)).all():
            return True
    return False
