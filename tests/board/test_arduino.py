"""The example sketch, built for an Uno by Arduino's own builder and run on simavr."""

import re
from dataclasses import replace

import numpy as np
import pytest

import evoctl
from evoctl.board.connection import Connection
from evoctl.codegen.link import pack_weights
from evoctl.codegen.link_protocol import Fault, Message, Mode
from evoctl.contract import Output
from evoctl.tasks.loading import load_task
from tests.board import boards
from tests.board.boards import WIRING, MachinePort, Rig, UnoMachine, run_machine
from tests.board.rigs import Motor, create_pid_run, pack_plan
from tests.support.targets import make_contract, make_random_controller

pytestmark = [pytest.mark.slow, *boards.requires_uno]

RUN_WITHOUT_PC = [*WIRING, ("RUN_WITHOUT_PC = false", "RUN_WITHOUT_PC = true"), ("= 3000;", "= 100;")]

# The example without the link: the plain header, its self-test, the schedule, Serial and the warning LED.
PLAIN_SKETCH = """
void setup() {
  Serial.begin(115200);
  setWarningLed(controller_self_test() != 0);
  controller_reset(&state);
}

void loop() {
  static unsigned long stepStart;
  if (micros() - stepStart >= CONTROLLER_PERIOD_US) {
    stepStart += CONTROLLER_PERIOD_US;
    %(type)s obs[CONTROLLER_N_OBS];
    %(type)s act[CONTROLLER_N_ACT];
    readSensors(obs);
    setWarningLed(%(step)s(&state, obs, act) != CONTROLLER_OK);
    driveActuators(act);
  }
}
"""


def remove_link(controller):
    """Return the edits that turn the example into PLAIN_SKETCH."""
    names = ("int32_t", "controller_step_fixed") if controller.quantized else ("float", "controller_step")
    return [
        *WIRING,
        ("#include <controller_link.h>", "#include <controller.h>\ncontroller_state state;"),
        (r"(?s)// The link calls.*", PLAIN_SKETCH % dict(zip(("type", "step"), names, strict=True))),
    ]


@pytest.fixture
def start_uno(build_sketch, motor_run):
    machines = []

    def start(edits, controller=motor_run.controller):
        rig = Rig(controller, load_task(Motor))
        machines.append(UnoMachine(build_sketch(controller, edits), controller, rig))
        return machines[-1]

    yield start
    for machine in machines:
        machine.close()


@pytest.mark.parametrize("precision", ["int16", "float32"])
def test_link_fits_flash_and_ram_budget_and_logs_at_500_hz(build_sketch, start_board, start_uno, tmp_path, precision):
    """Run it with -s to print the figures of docs/board.md."""
    run = create_pid_run(tmp_path, Motor, precision=precision)
    controller = run.controller
    board = start_board("uno", controller, load_task(Motor))
    options = {"seconds": 2, "excite": "chirp", "upload": True, "yes": True}
    result = evoctl.capture(run, port=board.port, out=tmp_path / "log.csv", **options)
    board.unplug()
    plain_machine = start_uno(remove_link(controller), controller)
    run_machine(plain_machine, 0.5)

    sketch = build_sketch(controller)
    plain_sketch = build_sketch(controller, remove_link(controller))
    added_flash = sketch.flash_bytes - plain_sketch.flash_bytes
    added_static = sketch.static_bytes - plain_sketch.static_bytes - len(pack_weights(controller))
    added_stack = board.machine.max_stack_bytes - plain_machine.max_stack_bytes
    print(
        f"\n{precision}: flash {plain_sketch.flash_bytes} + {added_flash} B; static RAM {plain_sketch.static_bytes} + "
        f"{added_static} B; stack {plain_machine.max_stack_bytes} + {added_stack} B\n{result}"
    )
    assert added_flash <= 4096 and added_static + added_stack <= 256
    assert (result.ok, result.rows, result.dropped_samples, result.overruns) == (True, 1000, 0, 0)
    # The test's own clock, not the board's.
    intervals_us = np.diff(board.rig.read_times_us)
    assert intervals_us.mean() == pytest.approx(2000, abs=0.5) and abs(intervals_us - 2000).max() < 500
    assert result.period_seconds == pytest.approx(0.002, rel=1e-4) and 0 < result.max_jitter_seconds < 500e-6
    log = np.loadtxt(result.out, delimiter=",", skiprows=1)
    scale = controller.quantized.output_scales[0] if controller.quantized else 1
    assert log[:, 3] * scale == pytest.approx([drive.actions[0] for drive in board.rig.drives[:-1]], rel=1e-7)
    assert bool(re.search(r"__\w+sf|__fp_", sketch.symbols)) == (precision == "float32")


@pytest.mark.parametrize(
    ("spec", "controller_contract"),
    [
        ("mlp:64", make_contract(description="ends a comment */ or continues one \\")),  # too large for a bank in RAM
        ("softmax", replace(make_contract(2, [Output("gear", 1, 3, 1, whole=True, discrete=True)]), period=None)),
    ],
)
def test_sketch_compiles_without_warnings_or_builtin_led(build_sketch, spec, controller_contract):
    edits = [("#include <controller_link.h>", r"\g<0>\n#undef LED_BUILTIN")]
    sketch = build_sketch(make_random_controller(spec, controller_contract), edits)
    assert sketch.static_bytes < 600
    assert not re.search(r"(controller|ControlLoop).*warning|WARNING", sketch.build_output)


def test_default_sketch_never_arms_by_itself(start_uno):
    machine = start_uno(WIRING)
    run_machine(machine, 3.2)
    assert len(machine.rig.read_times_us) > 1500 and not machine.rig.drives


def test_standalone_sketch_starts_after_delay_and_latches_trip(start_uno):
    machine = start_uno(RUN_WITHOUT_PC)
    run_machine(machine, 0.8)  # longer than the heartbeat timeout
    drives = machine.rig.drives
    assert 100_000 <= drives[0].time_us < 105_000 and machine.time_us - drives[-1].time_us < 2500
    drive_count = len(drives)
    machine.rig.filter_readings = lambda readings: [readings[0], 1.6]
    run_machine(machine, 0.004)
    machine.rig.filter_readings = lambda readings: readings
    run_machine(machine, 0.2)
    assert len(drives) <= drive_count + 2 and drives[-1].actions == [0.125]
    assert Connection(MachinePort(machine)).request_status().fault is Fault.TRIP


def test_standalone_sketch_does_not_start_after_pc_has_connected(start_uno):
    machine = start_uno(RUN_WITHOUT_PC)
    Connection(MachinePort(machine))
    run_machine(machine, 0.3)
    assert not machine.rig.drives


def test_overrun_is_reported_and_missed_steps_are_skipped(start_uno, motor_run):
    delay = (r"void driveActuators\(.*?\{", r"\g<0> static int count; if (++count == 3) delayMicroseconds(4000);")
    connection = Connection(MachinePort(start_uno([*WIRING, delay])))
    connection.request(Message.ARM, pack_plan(motor_run.controller))
    while len(connection.samples) < 6:
        connection.receive_replies()
    status = connection.request_status()
    times_us = [int.from_bytes(sample[3:7], "little") for sample in connection.samples][:6]
    assert (np.array(times_us) - times_us[0]) / 2000 == pytest.approx([0, 1, 2, 5, 6, 7], abs=0.1)
    assert status.overrun_count == 2 and 4000 < status.max_cycle_us < 6000


def test_failed_self_test_prevents_arming(start_uno, motor_run):
    wrong_weight = (r"(static const float table\[\d+\].*\{\s+)[^,\n]+", r"\g<1>9.0f")
    machine = start_uno([*RUN_WITHOUT_PC, wrong_weight])
    run_machine(machine, 0.2)
    connection = Connection(MachinePort(machine))
    with pytest.raises(evoctl.EvoctlError, match="latched a fault"):
        connection.request(Message.ARM, pack_plan(motor_run.controller, Fault.SELF_TEST))
    assert connection.request_status()[-2:] == (Fault.SELF_TEST, Mode.DISARMED) and not machine.rig.drives
