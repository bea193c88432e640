"""`--port emulated`: the link header, compiled for the host, with a simulated plant behind it and a simulated clock."""

import ctypes
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evoctl.board.ports import READ_TIMEOUT
from evoctl.codegen.link import get_action_limits, get_link_path, render_link_header
from evoctl.codegen.link_protocol import has_float_actions
from evoctl.codegen.rendering import render_template
from evoctl.controllers.controller import Controller
from evoctl.plants.effects import DelayBuffers
from evoctl.plants.simulation import Simulation
from evoctl.plants.spaces import create_action_decoder, create_observation_flattener
from evoctl.tasks.task import Task
from evoctl.verification.toolchain import Compiler

EMULATED_PORT = "emulated"

_OUTPUT_CAPACITY = 2**20


class _Episode(Protocol):
    """One run of a plant, with no time limit."""

    observation: Sequence[float]
    has_ended: bool

    def step(self, actions: Sequence[float]) -> None: ...

    def close(self) -> None: ...


class _PlantEpisode:
    """A Plant as one device: its parameters have their declared values, and its disturbances are zero."""

    has_ended = False  # the equations stay valid after `failed`, as a physical rig's do

    def __init__(self, simulation: Simulation, seed: int) -> None:
        self._simulation = simulation = simulation.with_overrides({"params": {"all": {"spread": 0.0}}})
        self._variables = simulation.start(*simulation.sample_episode(np.random.default_rng(seed)))
        for name in simulation.model.disturbances:
            self._variables |= {name: 0.0, f"{name}.size": 0.0}
        self._delay_buffers = DelayBuffers(simulation.buffered_delays, self._variables)
        self._step_count = 0
        self.observation: Sequence[Any] = simulation.observe(self._variables, 0)

    def step(self, actions: Sequence[float]) -> None:
        self._variables, _, self.observation = self._simulation.single_step(self._variables, actions, self._step_count)
        self._delay_buffers.delay_updates(self._variables)
        self._step_count += 1

    def close(self) -> None:
        pass


class _EnvironmentEpisode:
    """A Gymnasium environment, which cannot be stepped after it terminates."""

    def __init__(self, task: Task, seed: int) -> None:
        self._env = task.make_env()
        self._action_type = task.contract.action_type
        self._flatten_observation = create_observation_flattener(self._env.observation_space)
        self._decode_actions = create_action_decoder(self._env.action_space)
        self.observation: Any = self._flatten_observation(self._env.reset(seed=seed)[0])
        self.has_ended = False

    def step(self, actions: Sequence[float]) -> None:
        action = self._decode_actions(np.array([actions], self._action_type))[0]
        observation, _, terminated, _, _ = self._env.step(action)
        self.observation = self._flatten_observation(observation)
        self.has_ended = bool(terminated)

    def close(self) -> None:
        self._env.close()


class SimulatedRig:
    """The plant of `task`, with readings and actions in the units of the link of `controller`.

    It is held in its initial state until it is first driven.
    """

    def __init__(self, task: Task, controller: Controller, seed: int = 0) -> None:
        self._task = task
        self._controller = controller
        self._limits = get_action_limits(controller)
        self._actions: list[float] | None = None
        simulation = task.reference_simulation
        with task.wrap_errors():
            self._episode: _Episode = _PlantEpisode(simulation, seed) if simulation else _EnvironmentEpisode(task, seed)

    @property
    def has_ended(self) -> bool:
        return self._episode.has_ended

    def read_sensors(self) -> NDArray[Any]:
        """Advance by one period with the last action, and return the readings."""
        with self._task.wrap_errors(), np.errstate(all="ignore"):
            if self._actions is not None and not self.has_ended:
                self._episode.step(self._actions)
            return self._controller.to_core_inputs(np.asarray(self._episode.observation, np.float32))

    def drive_actuators(self, actions: Sequence[float]) -> None:
        self._actions = [
            int(action) if output.discrete else action / limits.scale
            for action, output, limits in zip(actions, self._controller.contract.outputs, self._limits, strict=True)
        ]

    def close(self) -> None:
        self._episode.close()


class HostFirmware:
    """The link header `header` of the export `name`, compiled with templates/link/emulated.c.j2 and loaded."""

    def __init__(self, header: Path, name: str, compiler: Compiler) -> None:
        source = render_template("link/emulated.c.j2", name=name)
        self.library = compiler.load_library(source, ["-include", header.resolve()], f"Compiling {header}")
        self.period_us: int = self.library.emulated_init()
        self._output = ctypes.create_string_buffer(_OUTPUT_CAPACITY)
        self._drive_count = ctypes.c_uint32.in_dll(self.library, "emulated_drive_count")
        self._readings = ctypes.c_uint8.in_dll(self.library, "emulated_readings")
        self._actions = ctypes.c_uint8.in_dll(self.library, "emulated_actions")

    @classmethod
    def from_controller(cls, controller: Controller, compiler: Compiler) -> HostFirmware:
        with tempfile.TemporaryDirectory() as directory:
            header = Path(directory, get_link_path("controller"))
            header.write_text(render_link_header(controller, "controller"), encoding="utf-8")
            return cls(header, "controller", compiler)

    def set_readings(self, readings: NDArray[Any]) -> None:
        ctypes.memmove(ctypes.byref(self._readings), readings.tobytes(), readings.nbytes)

    def run_main_loop(self, time_us: int, received: bytes) -> bytes:
        """Run the main loop at `time_us` until it has handled `received`, and return what it transmitted."""
        clock = ctypes.c_uint32(time_us)
        size = self.library.emulated_run(clock, received, len(received), self._output, _OUTPUT_CAPACITY)
        return ctypes.string_at(self._output, size)

    def pop_actions(self, controller: Controller) -> list[float] | None:
        """Return the actions that were driven since the last call, or None if there were none."""
        if not self._drive_count.value:
            return None
        self._drive_count.value = 0
        element_type = ctypes.c_float if has_float_actions(controller) else ctypes.c_int32
        array_type = element_type * len(controller.contract.outputs)
        return list(array_type.from_address(ctypes.addressof(self._actions)))


class EmulatedPort:
    """A `Port` to `firmware`, whose time advances only while a read waits. Without a `task`, every reading is 0."""

    name = EMULATED_PORT

    def __init__(self, firmware: HostFirmware, controller: Controller, task: Task | None = None, seed: int = 0) -> None:
        self._firmware = firmware
        self._controller = controller
        self._rig = SimulatedRig(task, controller, seed) if task else None
        self._time_us = 0
        self._output = b""

    def write(self, data: bytes) -> None:
        self._run_firmware(data)

    def read(self) -> bytes:
        period_us = self._firmware.period_us
        deadline_us = self._time_us + round(READ_TIMEOUT * 1e6)
        while not self._output and self._time_us < deadline_us:
            self._time_us = min(deadline_us, (self._time_us // period_us + 1) * period_us)
            if self._rig and self._time_us % period_us == 0:
                self._firmware.set_readings(self._rig.read_sensors())
                if self._rig.has_ended:
                    self._firmware.library.emulated_trip()
            self._run_firmware(b"")
        output = self._output
        self._output = b""
        return output

    def get_time(self) -> float:
        return self._time_us / 1e6

    def close(self) -> None:
        if self._rig:
            self._rig.close()

    def _run_firmware(self, received: bytes) -> None:
        self._output += self._firmware.run_main_loop(self._time_us, received)
        if self._rig and (actions := self._firmware.pop_actions(self._controller)):
            self._rig.drive_actuators(actions)
