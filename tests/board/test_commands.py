"""`capture`, `upload` and `verify --port` on the command line."""

import json
import os
import signal
import subprocess
import sys
import termios
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import evoctl
from evoctl.cli.main import main
from evoctl.tasks.loading import load_task
from tests.board import rigs
from tests.board.rigs import Motor, create_pid_run, save_run
from tests.support.targets import make_random_controller
from tests.verification.samples import Sample

pytestmark = pytest.mark.usefixtures("workdir")


def run_command(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)


def list_capture_arguments(run, port, *options):
    return ["capture", run.directory, "--port", port, "--seconds", "0.2", "--out", "rig.csv", *options]


def test_capture_arms_only_after_confirmation(start_board, motor_run):
    board = start_board("host", motor_run.controller, load_task(Motor))
    arguments = list_capture_arguments(motor_run, board.port, "--excite", "prbs", "--json")
    for answer, exit_code in (("", 2), ("\n", 1), ("no\n", 1)):
        result = run_command(*arguments, input=answer)
        assert result.exit_code == exit_code and "not armed" in result.stderr
    assert "volts: the controller plus a prbs of 2 V" in result.stderr and "angle -1.5 to 1.5" in result.stderr
    assert not board.rig.drives and not Path("rig.csv").exists()

    report = json.loads(run_command(*arguments, input="y\n").stdout)
    assert (report["rows"], report["stopped"], report["dropped_samples"]) == (100, "completed", 0)
    assert report["period_seconds"] == pytest.approx(0.002)
    assert (
        Path("rig.csv").read_text().startswith("time (s),setpoint (rad),angle (rad),volts (V),excitation.volts (V)\n")
    )
    assert not termios.tcgetattr(board._slave)[2] & termios.HUPCL

    first_log = Path("rig.csv").read_text()
    board.rig.filter_readings = lambda readings: [0.0, 2.0]
    result = run_command(*list_capture_arguments(motor_run, board.port, "--yes"))
    assert result.exit_code == 1 and "angle tripped at 2 rad" in result.stderr
    assert Path("rig.csv.bak").read_text() == first_log
    assert "clears an earlier fault" in run_command(*arguments, input="n\n").stderr


def test_board_with_other_controller_is_not_armed(start_board, motor_run, retuned_run, tmp_path):
    board = start_board("host", motor_run.controller, load_task(Motor))
    result = run_command(*list_capture_arguments(retuned_run, board.port, "--yes"))
    assert result.exit_code == 2 and "evoctl upload" in result.stderr
    assert run_command("verify", retuned_run.directory, "--port", board.port).exit_code == 1

    contract = motor_run.controller.contract
    inputs = (contract.inputs[0], replace(contract.inputs[1], trip=(-1, 1)))
    wider_inputs = (replace(contract.inputs[0], low=-2), contract.inputs[1])
    for controller, cause in (
        (make_random_controller("mlp:2", contract), "the board has `pid, 3 float32, 0.002 s`, and the run has `mlp:2"),
        (make_random_controller("pid", replace(contract, inputs=inputs)), "the run has `angle (rad) trip -1..1`"),
        (make_random_controller("pid", replace(contract, inputs=wider_inputs)), "differ in their constants"),
    ):
        result = run_command("upload", save_run(tmp_path, controller).directory, "--port", board.port)
        assert result.exit_code == 2 and cause in result.stderr
    assert not board.rig.drives

    report = json.loads(run_command("upload", retuned_run.directory, "--port", board.port, "--json").stdout)
    assert report["previous_fingerprint"] == motor_run.controller.fingerprint and not report["armed"]
    assert run_command(*list_capture_arguments(retuned_run, board.port, "--yes")).exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--baud 115200", "115,200 baud cannot carry samples of 26 bytes at 500 Hz"),
        ("--seconds 0", "seconds (--seconds) must be"),
        ("--seconds nan", "seconds (--seconds) must be"),
        ("--excite prsb", "Did you mean 'prbs'"),
        ("--amplitude 1", "need excite"),
        ("--excite step --amplitude 21", "from -20 to 20"),
        ("--excite step --amplitude 0", "No actuator would be excited"),
        ("--excite step --amplitude volt=1", "Did you mean 'volts'"),
        ("--excite step --amplitude 1 --amplitude 2", "one number"),
        ("--excite chirp --bandwidth 300", "bandwidth (--bandwidth) must be"),
        ("--stuck-timeout -1", "stuck_timeout"),
        ("--out notes.txt", "left alone"),
        ("", "Cannot open the port missing-port"),
    ],
)
def test_invalid_capture_arguments_exit_2(motor_run, options, message):
    Path("notes.txt").write_text("mine")
    result = run_command(*list_capture_arguments(motor_run, "missing-port", "--yes", *options.split()))
    assert result.exit_code == 2 and message in result.stderr
    assert Path("notes.txt").read_text() == "mine" and not Path("rig.csv").exists()


def test_capture_reports_board_clock_that_differs_from_pc(motor_run, monkeypatch):
    monkeypatch.setattr("evoctl.board.emulated.EmulatedPort.get_time", lambda port: 2 * port._time_us / 1e6)
    result = evoctl.capture(motor_run, port="emulated", task=Motor, seconds=0.3, out="rig.csv", yes=True)
    assert (result.period_seconds, result.pc_period_seconds) == pytest.approx((0.002, 0.004))
    assert "check its clock" in result.notes[0]


def test_missing_pyserial_names_extra(motor_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "serial", None)
    result = run_command("verify", motor_run.directory, "--port", "missing-port")
    assert result.exit_code == 2 and "pip install 'evoctl[board]'" in result.stderr


def test_port_without_board_exits_1(motor_run, monkeypatch):
    monkeypatch.setattr("evoctl.board.connection.HANDSHAKE_TIMEOUT", 0.05)
    result = run_command("upload", motor_run.directory, "--port", "loop://")  # pyserial's in-process echo
    assert result.exit_code == 1 and "does not answer" in result.stderr


def test_emulated_board_has_declared_plant_of_task(motor_run):
    options = ["--yes", "--open-loop", "--excite", "step", "--amplitude", "0.875", "--seconds", "0.6"]
    task = f"{rigs.__file__}:ActualMotor"
    assert run_command(*list_capture_arguments(motor_run, "emulated", *options, "--task", task)).exit_code == 0
    time, _, angle, volts, _ = np.loadtxt("rig.csv", delimiter=",", skiprows=1).T
    assert volts[-1] == 1 and np.polyfit(time[-100:], angle[-100:], 1)[0] == pytest.approx(2.4, rel=0.002)
    assert "--task" in run_command(*list_capture_arguments(motor_run, "emulated", "--yes")).stderr


def test_emulated_upload_is_checked_against_export(motor_run, retuned_run, tmp_path):
    evoctl.export(motor_run, "link")
    assert evoctl.upload(retuned_run, port="emulated").previous_fingerprint == motor_run.controller.fingerprint
    with pytest.raises(evoctl.InputError, match="another architecture"):
        evoctl.upload(create_pid_run(tmp_path, Motor, precision="int16"), port="emulated")


@pytest.mark.slow
def test_emulated_environment_is_verified_and_stops_when_it_terminates(tmp_path):
    run = save_run(tmp_path, make_random_controller("linear", load_task("CartPole-v1").contract))
    result = run_command("verify", run.directory, "--port", "emulated", "--task", "CartPole-v1")
    assert result.exit_code == 0 and "0 mismatches" in result.stdout
    result = evoctl.capture(run, port="emulated", task="CartPole-v1", seconds=10, out="rig.csv", yes=True)
    assert result.fault == "firmware" and 5 < result.rows < 200


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_verify_detects_wrong_weight_in_link_header(tmp_path, precision):
    run = create_pid_run(tmp_path, Motor, precision=precision)
    (header,) = evoctl.export(run, "link").files
    assert evoctl.verify(run).ok
    header.write_text(header.read_text().replace("READ_INT16_(table[index])", "READ_INT16_(table[index]) + 1", 1))
    header.write_text(header.read_text().replace("20.0f", "20.000002f", 1))
    (result,) = evoctl.verify(run).results
    assert result.edited and result.mismatches > 0


@pytest.mark.slow
def test_sigint_disarms_board_and_keeps_log(start_board, motor_run):
    board = start_board("host", motor_run.controller, load_task(Motor))
    # As in `start_board`, the timeouts must allow for a loaded machine.
    program = """if True:
        import signal
        from evoctl.board import capture, connection
        from evoctl.cli.main import main
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
        connection.HANDSHAKE_TIMEOUT = connection.REPLY_TIMEOUT = capture.REPLY_TIMEOUT = 300
        main()"""
    arguments = list_capture_arguments(motor_run, board.port, "--yes", "--json", "--seconds", "1000")
    with subprocess.Popen([sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE) as process:

        def interrupt_once(readings):
            if len(board.rig.drives) == 200:
                board.rig.filter_readings = lambda readings: readings
                os.kill(process.pid, signal.SIGINT)
            return readings

        board.rig.filter_readings = interrupt_once
        report = json.load(process.stdout)
    assert process.returncode == 0 and (report["stopped"], report["disarmed"]) == ("interrupted", True)
    assert len(np.loadtxt("rig.csv", delimiter=",", skiprows=1)) >= 198 and board.rig.drives[-1].actions == [0.125]


class Tank(evoctl.Plant):
    """It has a long delay, a counter, a continuous and a switched actuator, and values that training would sample."""

    dt = 0.01
    duration = 2.0

    gain = evoctl.Param(100.0, spread=0.5)
    volume = evoctl.State()
    leak = evoctl.Disturbance((50, 90), at=(0.0, 0.1))

    meter = evoctl.Sensor((0, 1000), counter_bits=16, features=["rate"])
    level = evoctl.Sensor((0, 500))
    pump = evoctl.Actuator((0, 1), delay=0.5)
    valve = evoctl.Actuator(levels=(0, 30), unit="l/s")

    def dynamics(self):
        return {"volume": self.gain * self.pump + self.valve - self.leak}

    def measure(self):
        return {"meter": self.volume, "level": self.volume}

    def cost(self):
        return abs(self.volume - 100)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_mixed_actuators_counter_and_long_delay_on_emulated_board(tmp_path, precision):
    run = save_run(tmp_path, Sample("linear", load_task(Tank).contract, precision, 0).create_controller())
    assert evoctl.verify(run, port="emulated", task=Tank).ok
    options = {"port": "emulated", "task": Tank, "seconds": 3, "out": "rig.csv", "yes": True}
    assert evoctl.capture(run, excite="step", amplitude=1, open_loop=True, **options).ok
    _, meter, level, pump, valve, *_ = np.loadtxt("rig.csv", delimiter=",", skiprows=1).T
    assert set(pump) == {0, 1} and set(valve) == {0, 30}
    inflow = 100 * np.concatenate([np.zeros(50), pump[:-50]]) + valve
    assert level[1:] == pytest.approx(0.01 * inflow.cumsum()[:-1], abs=0.01)
    assert (meter - meter[0]) % 2**16 == pytest.approx(level, abs=1)
    assert evoctl.capture(run, excite="prbs", stuck_timeout=0, **options).ok
    assert set(np.loadtxt("rig.csv", delimiter=",", skiprows=1)[:, 4]) <= {0, 30}


@pytest.mark.slow
def test_controller_without_weights_is_verified_and_uploaded():
    run = evoctl.train(Motor, controller=lambda angle_error: 5 * angle_error, workers=1)
    assert evoctl.verify(run, port="emulated", upload=True).ok
