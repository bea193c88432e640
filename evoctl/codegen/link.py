"""Export of a controller with the board link, as one C header."""

import hashlib
import json
import math
import re
from typing import Any, NamedTuple

import numpy as np

from evoctl.arrays import Indices
from evoctl.codegen import link_protocol as protocol
from evoctl.codegen.bumpless import plan_transfer, trace_reset_from
from evoctl.codegen.c import get_period_us, interleave_tables, render_c_header
from evoctl.codegen.c_emitter import C_TYPES, format_literal
from evoctl.codegen.checksum import add_checksum
from evoctl.codegen.link_protocol import WireFormat, get_max_frame_size, has_float_actions
from evoctl.codegen.metadata import describe_export
from evoctl.codegen.module import TranslationUnit, create_file_allocator
from evoctl.codegen.rendering import render_template
from evoctl.contract import Input, Output, get_fallback_actions, get_float32_limits, get_nominal_range
from evoctl.controllers.controller import Controller
from evoctl.controllers.inputs import get_paired_output
from evoctl.graph import FLOAT, INT, Node, Program, Type
from evoctl.graph.ops import FLOAT_MAX, TYPE_BOUNDS
from evoctl.graph.program import split_by_table
from evoctl.graph.serialization import dump_program

DEFAULT_PERIOD_US = 20_000  # for a task that states no period
HEARTBEAT_TIMEOUT_US = 500_000

# The stuck-sensor check. docs/board.md states its rule.
_MIN_STUCK_STEPS = 200
_MIN_STUCK_US = 1_000_000
_ACTIVE_STEPS = 32  # a reading that has changed in this many consecutive steps is not expected to stop at once
# Fractions of a signal's nominal range.
_MIN_CHANGE_FRACTION = 2.0**-16
_MAX_ERROR_FRACTION = 0.05
_SATURATION_FRACTION = 0.025

_MAX_SIGNALS_WITH_BYTE_SIZES = 20  # every buffer and structure of the link is then under 256 bytes


class ActionLimits(NamedTuple):
    """An actuator's values in the link's unit, which is counts for an integer controller."""

    low: float
    high: float
    fallback: float
    half_range: float  # nominal, so it is finite
    scale: float  # the link's units per unit of the action
    is_switched: bool  # only integers are valid


def render_link_header(controller: Controller, name: str) -> str:
    """Return the text of the header `name`_link.h, which contains the controller and the link."""
    contract = controller.contract
    wire_format = WireFormat.from_controller(controller)
    period_us = get_link_period_us(controller)
    action_type = FLOAT if has_float_actions(controller) else INT
    limits = get_action_limits(controller)
    contract_lines = describe_contract(controller)
    contract_text = _encode_contract(contract_lines)
    max_payload_size = max(wire_format.plan.size, wire_format.observation.size, protocol.CHUNK_SIZE)
    rx_capacity = protocol.COMMAND_HEADER.size + max_payload_size + protocol.CRC_SIZE
    tx_capacity = max(  # the longest reply, or the reply to ARM together with the first sample
        _get_reply_frame_size(max(protocol.STATUS.size, wire_format.replay.size)),
        _get_reply_frame_size(0) + wire_format.sample_frame_size,
    )
    text = render_template(
        "link/link.h.j2",
        name=name,
        macro=name.upper(),
        metadata=describe_export(controller),
        controller_source=_render_controller(controller, name),
        fixed=bool(controller.quantized),
        stochastic=controller.is_stochastic,
        has_float_actions=has_float_actions(controller),
        protocol=protocol,
        enumerations=[
            ("FAULT", "", protocol.Fault),
            ("MODE", "", protocol.Mode),
            ("WAVEFORM", "_", protocol.Waveform),
            ("MESSAGE", "_", protocol.Message),
            ("RESULT", "_", protocol.Result),
        ],
        period_us=period_us,
        baud=wire_format.select_baud(period_us),
        heartbeat_timeout_us=HEARTBEAT_TIMEOUT_US,
        stuck_steps=np.clip(math.ceil(_MIN_STUCK_US / period_us), _MIN_STUCK_STEPS, protocol.MAX_STUCK_STEPS),
        active_steps=_ACTIVE_STEPS,
        weight_tables=[(C_TYPES[table.type], table.length) for table in _lay_out_weights(controller)[1]],
        weight_bytes=len(pack_weights(controller)),
        sensors=[_format_sensor(controller, index) for index in range(len(contract.inputs))],
        actuators=[_format_actuator(*pair, action_type) for pair in zip(contract.outputs, limits, strict=True)],
        architecture=hash_architecture(controller),
        fingerprint=_format_bytes(bytes.fromhex(controller.fingerprint)),
        contract_lines=contract_lines,
        contract_size=len(contract_text),
        contract_bytes=_format_bytes(contract_text),
        rx_capacity=rx_capacity,
        tx_capacity=tx_capacity,
        has_byte_sizes=len(contract.inputs) + len(contract.outputs) <= _MAX_SIGNALS_WITH_BYTE_SIZES,
    )
    return add_checksum(text, ".h")


def get_link_path(name: str) -> str:
    """Return the path of the link header of the export `name`, relative to the export directory."""
    return f"{name}_link.h"


def get_link_period_us(controller: Controller) -> int:
    """Return the period that the link header of `controller` has by default."""
    return get_period_us(controller) or DEFAULT_PERIOD_US


def _get_reply_frame_size(payload_size: int) -> int:
    return 1 + get_max_frame_size(protocol.REPLY_HEADER.size + payload_size)  # a reply also starts with a delimiter


def _encode_contract(lines: list[str]) -> bytes:
    """Return `lines` in UTF-8, truncated or padded so that the description is a valid number of chunks."""
    max_size = protocol.MAX_CHUNK_COUNT * protocol.CHUNK_SIZE - protocol.DESCRIPTION.size
    text = "\n".join(lines).encode(errors="replace")[:max_size]
    return text + bytes(-(protocol.DESCRIPTION.size + len(text)) % protocol.CHUNK_SIZE)


# Weights and the architecture


def _lay_out_weights(controller: Controller) -> tuple[Program, dict[Node, Indices]]:
    """Return the Program as the header has it, and for each of its tables the indices into `controller.weights`.

    The widest type comes first, so that a struct of the tables has no gaps.
    """
    program = controller.core_program
    program, tables = interleave_tables(program, split_by_table(program, np.arange(len(controller.weights))))
    return program, {table: tables[table] for table in sorted(tables, key=lambda table: -np.dtype(table.type).itemsize)}


def pack_weights(controller: Controller) -> bytes:
    """Return the weights of `controller` as they are in the board's RAM."""
    return b"".join(
        controller.weights[indices].astype(np.dtype(table.type).newbyteorder("<")).tobytes()
        for table, indices in _lay_out_weights(controller)[1].items()
    )


def hash_architecture(controller: Controller) -> int:
    """Return a 32-bit hash of all that the link header of `controller` compiles in, except the weights."""
    quantized = controller.quantized
    contract = controller.contract
    parts = [
        describe_contract(controller),
        [(input.low, input.high, input.trip) for input in contract.inputs],
        get_action_limits(controller),
        quantized.to_json() if quantized else dump_program(controller.program),
        [(table.type, indices.tolist()) for table, indices in _lay_out_weights(controller)[1].items()],
    ]
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:4])


def describe_contract(controller: Controller) -> list[str]:
    """Return the lines with which the board describes `controller`: its type, then each input and each output."""
    contract = controller.contract
    period = f", {contract.period:g} s" if contract.period else ""
    lines = [f"{controller.spec}, {len(controller.weights)} {controller.precision}{period}"]
    for input in contract.inputs:
        trip = " trip {:g}..{:g}".format(*input.trip) if input.trip else ""
        lines.append(f"{_format_label(input)}{trip}")
    for output in contract.outputs:
        lines.append(f"{_format_label(output)} {output.low:g}..{output.high:g} fallback {output.fallback:g}")
    return [" ".join(line.split()) for line in lines]


def _format_label(signal: Input | Output) -> str:
    return f"{signal.name} ({signal.unit})" if signal.unit else signal.name


def _render_controller(controller: Controller, name: str) -> str:
    """Return the plain header without its opening comment, with accessors that select flashed or uploaded weights."""
    header = render_c_header(controller, name)
    source = header[header.index(f"\n#ifndef EVOCTL_{name.upper()}_H\n") + 1 :]
    program, tables = _lay_out_weights(controller)
    reset_from = trace_reset_from(program, plan_transfer(controller))
    accessor_names = TranslationUnit(program, reset_from, tables, name + "_{}_", create_file_allocator()).table_names
    for index, table in enumerate(tables):
        if table not in accessor_names:  # no action depends on it
            continue
        accessor = rf"(?ms)(^static inline \w+ {accessor_names[table]}\(\w+ index\)$.*?^    return )([^\n]+);$"
        selection = rf"\1{name.upper()}_LINK_SELECT_WEIGHT_(table{index}[index], \2);"
        source, count = re.subn(accessor, selection, source)
        assert count == 1, accessor_names[table]
    return source


# The supervisor's tables


def get_action_limits(controller: Controller) -> list[ActionLimits]:
    """Return the limits of each actuator of `controller`. Integer limits are rounded inward."""
    contract = controller.contract
    scales = controller.quantized.output_scales if controller.quantized else [1.0] * len(contract.outputs)
    result = []
    for output, fallback, scale in zip(contract.outputs, get_fallback_actions(contract), scales, strict=True):
        low, high = np.clip(get_float32_limits(output), -FLOAT_MAX, FLOAT_MAX).tolist()
        is_switched = output.discrete or output.whole
        if is_switched or not has_float_actions(controller):
            low = _saturate_count(math.ceil(low * scale))
            high = _saturate_count(math.floor(high * scale))
            fallback = min(max(round(fallback * scale), low), high)
        half_range = (high - low) / 2 if output.discrete else get_nominal_range(output)[1] * scale
        result.append(ActionLimits(low, high, fallback, half_range, scale, is_switched))
    return result


def _saturate_count(count: float) -> int:
    low, high = TYPE_BOUNDS[INT]
    return int(min(max(count, low), high))


def _format_value(value: float, type: Type) -> str:
    """Return the C literal of `value`, saturated to the finite values of `type`."""
    if type is FLOAT:
        return format_literal(float(np.float32(np.clip(value, -FLOAT_MAX, FLOAT_MAX))), FLOAT)
    return format_literal(_saturate_count(value), INT)


def _format_bytes(data: bytes) -> list[str]:
    return [f"0x{byte:02X}u" for byte in data]


def _format_sensor(controller: Controller, index: int) -> dict[str, Any]:
    """Return the initializer of `NAME_link_sensor_spec_` for the input `index`."""
    contract = controller.contract
    input = contract.inputs[index]
    scale = controller.quantized.input_scales[index] if controller.quantized else 1.0
    trip = np.array(input.trip or (-math.inf, math.inf)) * scale
    width = (input.high - input.low) * scale
    # The plain difference of two values that wrap is not their distance.
    setpoint = index if input.tracks is None or input.is_angle or input.counter_bits else input.tracks
    thresholds = [*trip, _MIN_CHANGE_FRACTION * width, _MAX_ERROR_FRACTION * width]
    if controller.quantized:
        thresholds = np.rint(thresholds).tolist()
    if input.flag or index not in contract.measured_indices:
        role = "EXEMPT"
    else:
        role = "FEEDBACK" if input.features or input.tracks is not None else "MEASURED"
    actuator = get_paired_output(contract, index)
    literals = [_format_value(value, INT if controller.quantized else FLOAT) for value in thresholds]
    literals += [f"{setpoint}u", f"{len(contract.outputs) if actuator is None else actuator}u"]
    return {"literals": literals, "role": role, "comment": input.name}


def _format_actuator(output: Output, limits: ActionLimits, type: Type) -> dict[str, Any]:
    """Return the initializer of `NAME_link_actuator_spec_`. A limit at the fallback does not count as saturation."""
    margin = 1 if limits.is_switched else 2 * _SATURATION_FRACTION * limits.half_range
    saturation_low = limits.low + margin if limits.fallback >= limits.low + margin else limits.low
    saturation_high = limits.high - margin if limits.fallback <= limits.high - margin else limits.high
    values = (limits.low, limits.high, limits.fallback, saturation_low, saturation_high)
    return {"literals": [_format_value(value, type) for value in values], "comment": output.name}
