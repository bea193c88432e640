"""The link's behavior, with its header compiled for the host."""

import csv
import io
import random
import re
import subprocess
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import evoctl
from evoctl.board.capture import SampleLog, run_capture
from evoctl.board.connection import Connection, RefusedError
from evoctl.board.excitation import CaptureOptions, create_plan
from evoctl.board.replay import BoardTarget
from evoctl.codegen.link import hash_architecture, pack_weights, render_link_header
from evoctl.codegen.link_protocol import Fault, Message, Mode, WireFormat
from evoctl.contract import Contract, Feature, Input, Output
from evoctl.tasks.loading import load_task
from tests.board.boards import LockstepMachine, MachinePort, Rig, build_host_firmware, run_machine
from tests.board.rigs import Motor, create_pid_run, pack_plan
from tests.support.targets import STRICT, KernelTarget, make_contract, make_random_controller, record_responses
from tests.verification.samples import SAMPLES
from tests.verification.tools import require_programs


@pytest.fixture
def connect(tmp_path_factory):
    """Return a function that builds a controller's link, and returns a connection to it and its machine."""

    def connect_to_build(controller, task=None, defines=(), port_type=MachinePort):
        firmware = build_host_firmware(tmp_path_factory.mktemp("host"), controller, defines)
        machine = LockstepMachine(firmware, controller, Rig(controller, task))
        return Connection(port_type(machine)), machine

    return connect_to_build


def capture_columns(connection, controller, seconds, **options):
    """Return the outcome of a capture, its log, and the log's columns by header."""
    description = connection.description
    plan = create_plan(controller, CaptureOptions(seconds, **options), description.period_us, description.stuck_steps)
    file = io.StringIO()
    log = SampleLog(file, controller, plan, description.period_us)
    payload = plan.pack(WireFormat.from_controller(controller), connection.request_status().fault)
    outcome = run_capture(connection, payload, plan, log)
    headers, *rows = csv.reader(io.StringIO(file.getvalue()))
    return outcome, log, dict(zip(headers, np.array(rows, float).T, strict=True))


# The header


@pytest.mark.slow
@require_programs("gcc", "clang", "g++", "avr-gcc")
@pytest.mark.parametrize("sample", [SAMPLES[index] for index in (0, 4, 18)], ids=str)
def test_header_compiles_without_warnings(tmp_path, sample):
    (tmp_path / "swing_link.h").write_text(render_link_header(sample.create_controller(), "swing"))
    (tmp_path / "main.c").write_text(
        '#include "swing_link.h"\nvoid run(void) { swing_link_poll(); swing_link_receive(0); }\n'
    )
    for compiler in (
        "gcc -std=c99 -O2",
        "clang -std=c99 -DSWING_LINK_WEIGHT_BANKS=0",
        "g++ -std=c++11 -xc++ -DSWING_LINK_WEIGHT_BANKS=1",
        "avr-gcc -std=c99 -mmcu=atmega2560 -Os -Wno-conversion",  # avr-gcc 5 warns of every compound assignment
    ):
        program, *flags = compiler.split()
        subprocess.run([program, *STRICT.split(), *flags, "-c", "main.c"], cwd=tmp_path, check=True)


def test_second_inclusion_fails_to_link(tmp_path, motor_run):
    evoctl.export(motor_run, ["link", "c"], dir=tmp_path)
    (tmp_path / "twice.c").write_text('#include "controller_link.h"\n')
    (tmp_path / "both.c").write_text('#include "controller.h"\n#include "controller_link.h"\n')
    for sources, message in ((["twice.c", "twice.c"], "controller_link_"), (["both.c"], "instead of controller.h")):
        process = subprocess.run(["cc", "-shared", "-fPIC", *sources], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode and message in process.stderr


def test_documented_firmware_compiles_and_links(tmp_path, motor_run):
    evoctl.export(motor_run, "link", dir=tmp_path)
    page = (Path(__file__).parents[2] / "docs/board.md").read_text(encoding="utf-8")
    (tmp_path / "main.c").write_text(*re.findall(r"```c\n(.*?)```", page, re.DOTALL))
    subprocess.run(["cc", *STRICT.split(), "-c", "main.c"], cwd=tmp_path, check=True)
    undefined_symbols = subprocess.check_output(["nm", "-u", "main.o"], cwd=tmp_path, text=True)
    assert "read_uart" in undefined_symbols and "controller" not in undefined_symbols


def test_wide_controller_with_special_characters_is_replayed_and_logged(connect):
    """Its frames are longer than one COBS block."""
    inputs = [Input("=cmd() */ \\", -2, 2, "µ(m)"), Input("time", -2, 2), *make_contract(78).inputs]
    controller = make_random_controller("linear", Contract(tuple(inputs), (Output("u,v", -1, 3, 0),), 0.01))
    connection, machine = connect(controller)
    rows = np.random.default_rng(0).uniform(-2, 2, (3, 80))
    expected = record_responses(KernelTarget(controller), rows)
    assert record_responses(BoardTarget(connection, controller), rows) == expected
    assert connection.description.contract_lines[1] == "=cmd() */ \\ (µ(m))"
    machine.rig.filter_readings = lambda readings: rows[0]
    *_, columns = capture_columns(connection, controller, 0.05)
    assert list(columns)[:3] == ["time (s)", "obs.=cmd() */ \\ (µ[m])", "obs.time"]
    assert np.float32(columns["u,v"]).tolist() == [float.fromhex(expected[0][1][0])] * 5


# Uploads


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES[::2], ids=str)
def test_uploaded_weights_give_actions_of_their_controller(connect, sample):
    flashed = sample.create_controller()
    uploaded = sample._replace(seed=sample.seed + 100).create_controller()
    connection, _ = connect(flashed)
    rows = np.float32(np.random.default_rng(0).uniform([-3, -0.01, 200], [3, 0.01, 260], (100, 3)))

    def replay_rows(target):
        target.reset()
        return [list(target.step(row)[1]) for row in flashed.to_core_inputs(rows)]

    def compute_actions(controller):
        scales = controller.quantized.output_scales if controller.quantized else 1
        target = KernelTarget(controller)
        return (np.array([target.step(row)[1] for row in rows]) * scales).tolist()

    assert replay_rows(BoardTarget(connection, flashed)) == compute_actions(flashed)
    connection.upload_weights(uploaded)
    assert replay_rows(BoardTarget(connection, uploaded)) == compute_actions(uploaded) != compute_actions(flashed)


def send_upload(connection, controller, *, corrupt=lambda image: image, architecture=None):
    image = bytes.fromhex(controller.fingerprint) + pack_weights(controller)
    checksum = zlib.crc32(image, hash_architecture(controller) if architecture is None else architecture)
    connection.request(Message.UPLOAD_BEGIN)
    connection.request(Message.UPLOAD_DATA, image[:8])
    connection.request(Message.UPLOAD_DATA, corrupt(image[8:]))
    connection.request(Message.UPLOAD_COMMIT, checksum.to_bytes(4, "little"))


def test_board_rejects_invalid_upload_and_keeps_previous_weights(connect, motor_run, retuned_run):
    connection, machine = connect(motor_run.controller)
    send_upload(connection, retuned_run.controller)
    for options in (
        {"corrupt": lambda weights: weights[::-1]},
        {"corrupt": lambda weights: weights[:-1]},
        {"corrupt": lambda weights: weights + b"\1"},
        {"architecture": 0},
    ):
        with pytest.raises(RefusedError):
            send_upload(connection, motor_run.controller, **options)
    connection = Connection(MachinePort(machine))
    assert connection.is_running(retuned_run.controller)
    expected = record_responses(KernelTarget(retuned_run.controller), [[0.1, 0.0]])
    assert record_responses(BoardTarget(connection, retuned_run.controller), [[0.1, 0.0]]) == expected


@pytest.mark.parametrize("bank_count", [0, 1, 2])
def test_upload_while_armed_takes_effect_between_steps(connect, tmp_path_factory, bank_count):
    first, second, third = (
        create_pid_run(tmp_path_factory.mktemp("run"), Motor, (gain, 0.0, 0.0)).controller for gain in (1.0, 2.0, 4.0)
    )
    connection, machine = connect(first, defines=[f"CONTROLLER_LINK_WEIGHT_BANKS {bank_count}"])
    machine.rig.filter_readings = lambda readings: [1.0, 0.0]
    connection.request(Message.ARM, pack_plan(first))
    errors = []
    for controller in (second, third):
        run_machine(machine, 0.01)
        try:
            connection.upload_weights(controller)
        except evoctl.EvoctlError as error:
            errors.append(str(error))
    run_machine(machine, 0.01)
    actions = [drive.actions[0] for drive in machine.rig.drives]
    assert actions == sorted(actions) and sorted(set(actions)) == [1.0, 2.0, 4.0][: bank_count + 1]
    assert len(errors) == 2 - bank_count
    assert all(("reserves no RAM" if bank_count == 0 else "it is armed") in error for error in errors)


# Faults


def test_replay_and_second_arm_are_refused_while_armed(connect, motor_run):
    controller = motor_run.controller
    connection, machine = connect(controller, load_task(Motor))
    connection.request(Message.ARM, pack_plan(controller))
    for message, payload in ((Message.ARM, pack_plan(controller)), (Message.REPLAY_RESET, bytes(4))):
        with pytest.raises(RefusedError, match="armed"):
            connection.request(message, payload)
    assert Connection(MachinePort(machine)).request_status()[-2:] == (Fault.HEARTBEAT, Mode.DISARMED)


def test_repeated_heartbeat_does_not_keep_board_armed(connect, motor_run):
    connection, machine = connect(motor_run.controller, load_task(Motor))
    connection.request(Message.ARM, pack_plan(motor_run.controller))
    frames = []
    connection.port.write = frames.append
    connection.send_heartbeat()
    start_us = machine.time_us
    for _ in range(60):
        machine.advance(frames[0])
        run_machine(machine, 0.01)
    assert machine.rig.drives[-1].time_us - start_us == pytest.approx(500_000, abs=2500)


def test_controller_fault_and_firmware_trip_latch_until_acknowledged(connect, tmp_path):
    controller = create_pid_run(tmp_path, Motor).controller
    overflowing = replace(controller, weights=np.array([3e38, 0.0, 0.0]))
    connection, machine = connect(overflowing)
    machine.rig.filter_readings = lambda readings: [1.0, -1.0]
    assert capture_columns(connection, overflowing, 1)[0].status.fault is Fault.CONTROLLER
    assert [drive.actions for drive in machine.rig.drives] == [[0.125]]
    connection.upload_weights(controller)
    connection.request(Message.ARM, pack_plan(controller, Fault.CONTROLLER))
    run_machine(machine, 0.01)
    drive_count = len(machine.rig.drives)
    machine.firmware.library.emulated_trip()
    run_machine(machine, 0.01)
    assert [drive.actions for drive in machine.rig.drives[drive_count:]] == [[0.125]]
    assert connection.request_status().fault is Fault.FIRMWARE


def test_integer_trip_limit_is_in_counts(connect, tmp_path):
    controller = create_pid_run(tmp_path, Motor, precision="int16").controller
    connection, machine = connect(controller)
    limit = round(1.5 * controller.quantized.input_scales[1])
    for count, fault in ((limit, Fault.NONE), (-limit, Fault.NONE), (limit + 1, Fault.TRIP), (-limit - 1, Fault.TRIP)):
        machine.rig.filter_readings = lambda readings, count=count: [0, count]
        assert capture_columns(connection, controller, 0.01)[0].status.fault is fault


def compute_noise(step):
    return 0.01 * (-1) ** step


# The readings are a set-point, its sensor and an ambient one. The action is 0.5 + 4 * error, within 0 and 1.
STUCK_CASES = {
    "constant at the set-point": (lambda step: [0.3, 0.3, 0.0], {}, None),
    "quantized and nearly settled": (lambda step: [0.3, 0.28, compute_noise(step)], {}, None),
    "far from the set-point": (lambda step: [0.3, 0.19, 0.0], {}, (1, 201)),
    "too high, with the actuator at its fallback": (lambda step: [0.0, 0.5, 0.0], {}, None),
    "noisy, then frozen": (lambda step: [0.3, 0.3 + compute_noise(min(step, 50)), 0.0], {}, (1, 251)),
    "ambient sensor frozen": (lambda step: [0.3, 0.3, compute_noise(min(step, 50))], {}, (2, 251)),
    "ambient sensor never changes": (lambda step: [0.3, 0.3 + compute_noise(step), 0.0], {"excite": "prbs"}, None),
    "dead under excitation": (lambda step: [0.3, 0.3, compute_noise(step)], {"excite": "prbs"}, (1, 201)),
    "constant under a chirp": (lambda step: [0.3, 0.3, 0.0], {"excite": "chirp"}, None),
    "settled after a step": (lambda step: [0.0, 0.9, 0.0], {"excite": "step", "open_loop": True}, None),
    "saturated in open loop": (
        lambda step: [0.0, 0.9, 0.0],
        {"excite": "step", "open_loop": True, "amplitude": 1},
        (1, 300),
    ),
    "longer timeout": (lambda step: [0.3, 0.0, compute_noise(step)], {"stuck_timeout": 2.5}, (1, 250)),
    "disabled": (lambda step: [0.3, 0.0, 0.0], {"stuck_timeout": 0}, None),
}


def test_stuck_sensor_check_follows_documented_rule(connect):
    inputs = (Input("goal", -1, 1), Input("level", -1, 1, tracks=0, features=(Feature("error"),)), Input("room", -1, 1))
    controller = make_random_controller("pid", Contract(inputs, (Output("pump", 0, 1, 0),), 0.01))
    controller = replace(controller, weights=np.array([4.0, 0, 0, 0, 0, 0]))
    connection, machine = connect(controller)
    rig = machine.rig
    for name, (compute_readings, options, expected) in STUCK_CASES.items():
        rig.drives.clear()
        rig.filter_readings = lambda readings, compute_readings=compute_readings: compute_readings(len(rig.drives))
        status = capture_columns(connection, controller, 4, **options)[0].status
        assert status.fault in (Fault.NONE, Fault.STUCK)
        assert ((status.fault_sensor, status.step_count) if status.fault else None) == expected, name


# Captures


def test_waveforms_match_their_definitions(connect):
    outputs = (Output("heater", 0, 100, 0), Output("fan", -10, 10, 0))
    controller = make_random_controller("linear", make_contract(2, outputs))
    connection, _ = connect(controller)

    def capture_actions(excite, **options):
        *_, columns = capture_columns(
            connection, controller, 30, excite=excite, open_loop=True, stuck_timeout=0, **options
        )
        return columns["time (s)"], columns["heater"], columns["fan"], columns["excitation.fan"]

    time, heater, fan, excitation = capture_actions("step", amplitude={"heater": 40, "fan": -3})
    assert time == pytest.approx(0.01 * np.arange(3000))
    assert (heater == 40 * (time > 4.985)).all() and (fan == -3 * (time > 9.985)).all() and (excitation == fan).all()

    _, heater, fan, _ = (column[10:] for column in capture_actions("prbs", bandwidth=25))
    assert set(heater) == {0, 20} and set(fan) == {-2, 2}  # the heater is centered where it is not clipped
    bits = fan[1::2] / 2
    assert (fan[1:-1:2] == fan[2::2]).all() and abs(bits.mean()) < 0.08
    assert max(abs(np.mean(bits[lag:] * bits[:-lag])) for lag in range(1, 40)) < 0.1
    assert abs(np.corrcoef(heater, fan)[0, 1]) < 0.08

    time, heater, fan, _ = capture_actions("chirp", bandwidth=2, amplitude=4)
    phase = np.pi * 2 / 30 * (time + 0.01) * (time + 0.02)  # from 0 to 2 Hz in 30 s
    assert fan == pytest.approx(4 * np.sin(phase), abs=0.35)
    assert heater == pytest.approx(4 + 4 * np.sin(phase / 2), abs=0.35)


def test_excitation_is_added_to_controller_and_clipped(connect, motor_run):
    controller = motor_run.controller
    connection, _ = connect(controller, load_task(Motor))
    *_, columns = capture_columns(connection, controller, 1, excite="prbs", amplitude=5)
    target = KernelTarget(controller)
    actions = [target.step(row)[1][0] for row in zip(columns["setpoint (rad)"], columns["angle (rad)"], strict=True)]
    unclipped = np.float32(actions) + np.float32(columns["excitation.volts (V)"])
    assert abs(unclipped).max() > 10 and (np.float32(columns["volts (V)"]) == unclipped.clip(-10, 10)).all()


def test_switched_actuator_is_logged_in_its_unit(connect):
    output = Output("relay", 0, 2, 1, "V", discrete=True, levels=(-12.0, 0.0, 24.0))
    controller = make_random_controller("linear", make_contract(2, [output]))
    connection, _ = connect(controller)
    *_, columns = capture_columns(connection, controller, 3, excite="chirp", open_loop=True, stuck_timeout=0)
    assert set(columns["relay (V)"]) == {-12, 0, 24}
    assert (np.sign(columns["relay (V)"]) == columns["excitation.relay (levels)"]).all()


def test_full_transmit_buffer_drops_samples_and_delays_no_step(connect, motor_run, monkeypatch):
    connection, machine = connect(motor_run.controller, load_task(Motor))
    run_main_loop = machine.firmware.run_main_loop

    def run_with_blocked_line(time_us, received):
        monkeypatch.setattr(
            "evoctl.board.emulated._OUTPUT_CAPACITY", 0 if 100 <= len(machine.rig.drives) < 150 else 999
        )
        return run_main_loop(time_us, received)

    machine.firmware.run_main_loop = run_with_blocked_line
    outcome, log, columns = capture_columns(connection, motor_run.controller, 0.5)
    assert 40 < outcome.status.dropped_count == 250 - log.row_count < 50
    assert np.diff(columns["time (s)"]).max() == pytest.approx(0.002 * (outcome.status.dropped_count + 1))
    assert set(np.diff([drive.time_us for drive in machine.rig.drives])) == {2000}
    assert log.mean_period == pytest.approx(0.002) and log.statistics.max_deviation == 0


class NoisyPort(MachinePort):
    """In each direction, it loses a tenth of the writes, corrupts a tenth, and repeats a tenth."""

    def __init__(self, machine):
        super().__init__(machine)
        self._generator = random.Random(0)

    def _damage(self, data):
        return self._generator.choice([b"", data[:3] + b"\x55" + data[4:], data + data, *[data] * 7]) if data else data

    def write(self, data):
        super().write(self._damage(data))

    def read(self):
        return self._damage(super().read())


def test_noisy_line_changes_no_result(connect, motor_run, retuned_run):
    controller = retuned_run.controller
    connection, machine = connect(motor_run.controller, load_task(Motor), port_type=NoisyPort)
    connection.upload_weights(controller)
    rows = np.random.default_rng(0).uniform(-0.01, 0.01, (40, 2))  # a repeated step would change the integral
    assert record_responses(BoardTarget(connection, controller), rows) == record_responses(
        KernelTarget(controller), rows
    )
    outcome, log, columns = capture_columns(connection, controller, 1)
    assert outcome.reason == "completed" and 350 < log.row_count < 450
    steps = np.rint(columns["time (s)"] / 0.002).astype(int)
    actions = np.array([drive.actions[0] for drive in machine.rig.drives])
    first_step = actions.tolist().index(np.float32(columns["volts (V)"][0]))
    assert (np.diff(steps) > 0).all() and (actions[first_step + steps] == np.float32(columns["volts (V)"])).all()


def test_capture_continues_across_clock_wrap(connect, motor_run):
    connection, machine = connect(motor_run.controller, load_task(Motor))
    run_main_loop = machine.firmware.run_main_loop
    offset_us = (2**32 - 300_000 - machine.time_us) // 2000 * 2000
    machine.firmware.run_main_loop = lambda time_us, received: run_main_loop(time_us + offset_us, received)
    outcome, _, columns = capture_columns(connection, motor_run.controller, 1)
    assert outcome.reason == "completed" and columns["time (s)"] == pytest.approx(0.002 * np.arange(500))
