"""The link's safety properties, through a pseudo-terminal, on each board. Times are on the board's clock."""

import random

import numpy as np
import pytest

import evoctl
from evoctl.board.framing import encode_frame
from evoctl.codegen.link_protocol import COMMAND_HEADER, Fault, Message, Mode, WireFormat
from evoctl.tasks.loading import load_task
from tests.board.boards import CHIP_BOARDS, run_machine
from tests.board.rigs import Motor, pack_plan

pytestmark = pytest.mark.parametrize("kind", CHIP_BOARDS)

PERIOD_US = 2000
FALLBACK = [0.125]


@pytest.fixture
def board(kind, start_board, motor_run):
    return start_board(kind, motor_run.controller, load_task(Motor))


def capture_log(board, run, directory, **options):
    options = {"seconds": 10, "excite": "prbs", "yes": True} | options
    return evoctl.capture(run, port=board.port, out=directory / "log.csv", **options)


def count_rows(result):
    return len(np.loadtxt(result.out, delimiter=",", skiprows=1))


def inject_fault(board, corrupt_readings, after_steps=50):
    """Apply `corrupt_readings` once `after_steps` actions were driven. Return a list that gets the onset time."""
    onset_times_us = []

    def filter_readings(readings):
        if len(board.rig.drives) < after_steps:
            return readings
        if not onset_times_us:
            onset_times_us.append(board.rig.read_times_us[-1])
        return corrupt_readings(readings)

    board.rig.filter_readings = filter_readings
    return onset_times_us


def assert_latched(board, fault):
    """Assert that the fallback was driven last, and that the board stays disarmed with valid readings and commands."""
    board.rig.filter_readings = lambda readings: readings
    drive_count = len(board.rig.drives)
    with board.connect() as connection:
        connection.send_heartbeat()
        connection.request(Message.DISARM)
        with pytest.raises(evoctl.EvoctlError, match="latched a fault"):
            connection.request(Message.ARM, pack_plan(board.controller))
        status = connection.request_status()
    board.unplug()
    run_machine(board.machine, 0.05)
    assert (status.mode, status.fault) == (Mode.DISARMED, fault)
    assert len(board.rig.drives) == drive_count
    assert board.rig.drives[-1].actions == FALLBACK != board.rig.drives[-2].actions


def test_no_actuator_is_driven_before_arming_or_during_verify(kind, board, motor_run, retuned_run):
    evoctl.upload(retuned_run, port=board.port)
    summary = evoctl.verify(retuned_run, port=board.port, task=Motor)
    (result,) = summary.results
    assert summary.ok and result.self_test and result.mismatches == 0 and result.steps > 2000
    assert result.fits_period and result.period_seconds == 0.002
    if kind == "uno":  # the others' clocks stand still during a step
        assert 100e-6 < result.max_seconds < 1500e-6
    assert "other weights" in evoctl.verify(motor_run, port=board.port).results[0].problem
    assert board.rig.read_times_us and not board.rig.drives


def test_lost_heartbeat_latches_fallback_within_timeout(board, monkeypatch):
    monkeypatch.setattr("evoctl.board.connection._RETRANSMIT_INTERVAL", 300.0)  # a repeat would move last_input_us
    with board.connect() as connection:
        connection.request(Message.ARM, pack_plan(board.controller))
        while len(connection.samples) < 100:
            connection.receive_replies()
        connection.request_status()  # the last command
        silence_start_us = board.last_input_us
        while board.machine.time_us < silence_start_us + 520_000:
            connection.receive_replies()
    assert board.rig.drives[-1].time_us - silence_start_us == pytest.approx(500_000, abs=PERIOD_US)
    assert_latched(board, Fault.HEARTBEAT)


@pytest.mark.parametrize("reading", [-1.5001, np.nan])
def test_trip_latches_fallback_in_same_step(board, motor_run, tmp_path, reading):
    onset_times_us = inject_fault(board, lambda readings: [readings[0], reading])
    result = capture_log(board, motor_run, tmp_path)
    assert (result.ok, result.stopped, result.fault) == (False, "fault", "trip")
    assert "angle tripped" in result.problem
    assert len(board.rig.drives) == 51 and board.rig.drives[-1].time_us - onset_times_us[0] < PERIOD_US
    assert result.rows == count_rows(result) == (50 if np.isnan(reading) else 51)
    assert_latched(board, Fault.TRIP)


def test_stuck_sensor_latches_fallback_after_timeout(board, motor_run, tmp_path):
    onset_times_us = inject_fault(board, lambda readings: [readings[0], 0.25])
    result = capture_log(board, motor_run, tmp_path)
    assert result.fault == "stuck" and "angle was stuck at 0.25 rad" in result.problem
    assert 0 <= board.rig.drives[-1].time_us - onset_times_us[0] - 1_000_000 < PERIOD_US
    assert_latched(board, Fault.STUCK)


def test_keyboard_interrupt_disarms_and_keeps_log(board, motor_run, tmp_path):
    def interrupt(progress):
        if progress.rows >= 100:
            raise KeyboardInterrupt

    result = capture_log(board, motor_run, tmp_path, progress=interrupt)
    assert (result.ok, result.stopped, result.disarmed, result.fault) == (True, "interrupted", True, None)
    assert 100 <= count_rows(result) == len(board.rig.drives) - 1 < 200
    assert board.rig.drives[-1].actions == FALLBACK


def test_pulled_cable_disarms_and_keeps_log(board, motor_run, tmp_path):
    board.is_unplugged = lambda: len(board.rig.drives) >= 200
    result = capture_log(board, motor_run, tmp_path)
    assert (result.ok, result.stopped, result.disarmed) == (False, "disconnected", False)
    assert count_rows(result) == result.rows >= 197
    board.unplug()
    run_machine(board.machine, 0.6)
    assert board.rig.drives[-1].actions == FALLBACK
    assert board.rig.drives[-1].time_us - board.last_input_us == pytest.approx(500_000, abs=PERIOD_US)


def record_writes(port):
    """Return a list that gets each frame that is written to `port`."""
    frames = []
    write = port.write
    port.write = lambda data: (frames.append(data), write(data))
    return frames


def damage_frame(frame, generator):
    """Return `frame` with bits flipped, a byte inserted or removed, or its start or its end cut off."""
    body = bytearray(frame.strip(b"\0"))
    index = generator.randrange(1, len(body))
    match generator.randrange(5):
        case 0:
            for bit in generator.sample(range(8 * len(body)), generator.randint(1, 8)):
                body[bit // 8] ^= 1 << bit % 8
        case 1:
            body.insert(index, generator.randrange(256))
        case 2:
            del body[index]
        case 3:
            del body[index:]
        case 4:
            del body[:index]
    return bytes(body) + b"\0"


def test_damaged_and_repeated_frames_arm_nothing_and_change_no_weight(kind, board, motor_run, retuned_run):
    """The repeats include a whole recorded session that armed the board and uploaded other weights."""
    if kind == "uno":  # at the full rate its receive buffer would overflow, and the parser would not get every frame
        board.machine.set_input_baud(200_000)
    generator = random.Random(0)
    observation = WireFormat.from_controller(board.controller).observation.pack(0.1, 0.05)

    def replay_step(connection):
        connection.request(Message.REPLAY_RESET, bytes(4))
        return connection.request(Message.REPLAY_STEP, observation)[4:]

    with board.connect() as connection:
        frames = record_writes(connection.port)
        connection.upload_weights(retuned_run.controller)
        other_reply = replay_step(connection)
        connection.request(Message.ARM, pack_plan(board.controller))
        connection.request(Message.DISARM)
        connection.upload_weights(motor_run.controller)
        expected_reply = replay_step(connection)
        recorded = list(frames)
        drive_count = len(board.rig.drives)

        for _ in range(100):
            # Each of these has the token that the board expects next, and would be executed if it were intact.
            commands = [(Message.ARM, pack_plan(board.controller)), (Message.UPLOAD_BEGIN, b"")]
            fresh = [encode_frame(COMMAND_HEADER.pack(type, connection._token + 1) + data) for type, data in commands]
            batch = [
                damage_frame(generator.choice(fresh * 5 + recorded), generator) for _ in range(100 - len(recorded))
            ]
            connection.port.write(b"".join(batch + recorded))
            assert connection.request_status().mode is Mode.DISARMED
        assert replay_step(connection) == expected_reply != other_reply
    with board.connect() as connection:
        connection.port.write(b"".join(recorded))  # in a later session
    with board.connect() as connection:
        assert connection.is_running(motor_run.controller) and replay_step(connection) == expected_reply
    assert len(board.rig.drives) == drive_count
