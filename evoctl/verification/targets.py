"""The targets of a differential test, and its result.

A target is a running controller: the trained Program, a Python module, or a C header on the host or on a chip.
"""

import copy
import ctypes
import functools
import math
import statistics
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.codegen.bumpless import plan_transfer, trace_reset_from
from evoctl.codegen.c import get_period_us, get_scales
from evoctl.codegen.c_emitter import C_TYPES
from evoctl.codegen.metadata import STATUS_NAMES
from evoctl.codegen.module import get_state_element_names, get_state_fields, trace_float_reset
from evoctl.codegen.rendering import render_template
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.contract import ACTION, OBSERVATION, OK, Contract
from evoctl.controllers.controller import Controller
from evoctl.graph import BOOL, FLOAT, INT, UINT, Array, Program, Tracer, Type
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.user_code import wrap_user_errors
from evoctl.verification.chips import CallResult, Chip, Core
from evoctl.verification.toolchain import Compiler, Firmware, Symbol, build_firmware

type RawState = NDArray[np.int32]

# Fills the C state and action buffers, like uninitialized RAM, so that a field that reset or step skips is detected.
POISON_BYTE = b"\x41"

_WORD_FORMATS = {FLOAT: "f", INT: "i", UINT: "I", BOOL: "?3x"}  # a true Boolean has every bit set
_MIN_KERNEL_WIDTH = 4  # a narrow kernel compiles fastest
_MAX_STEPS_PER_RUN = 4096  # bounds the memory of a job, which records the outputs of each step


@dataclass(kw_only=True)
class StepCosts:
    """The memory and time that reset and one step function use on a chip. A field that does not apply is None."""

    flash_bytes: int | None = None
    ram_bytes: int | None = None  # state, static data and stack
    stack_bytes: int | None = None
    mean_instructions: float | None = None
    max_instructions: int | None = None
    mean_cycles: float | None = None
    max_cycles: int | None = None
    max_seconds: float | None = None  # of the slowest step, at the chip's nominal clock frequency


@dataclass
class VerificationResult(StepCosts):
    """The result of checking one exported file, on the host or on one chip."""

    target: str
    file: str
    chip: str | None = None
    steps: int = 0
    mismatches: int = 0
    mean_return: float | None = None
    self_test: bool | None = None  # whether it passed
    period_seconds: float | None = None
    fits_period: bool | None = None
    # For an integer controller, the inherited costs are those of `step_fixed`, and these are those of `step`.
    float_step: StepCosts | None = None
    compiler: str | None = None
    edited: bool | None = None  # whether the file differs from its checksum
    problem: str | None = None  # why the check failed

    @property
    def ok(self) -> bool:
        return self.problem is None

    def fail(self, problem: str) -> None:
        """Mark the check as failed, and append `problem` to the earlier messages."""
        self.problem = f"{self.problem}\n{problem}" if self.problem else problem


class Target(Protocol):
    """A running export. Its methods raise EvoctlError if the export crashes."""

    def reset(self) -> None: ...

    def seed(self, seed: int) -> None: ...

    def step(self, observation: NDArray[Any]) -> tuple[int, Sequence[float]]:
        """Return the status and the actions for `observation`."""


class TransferTarget(Target, Protocol):
    """A target that may have `reset_from`. The exports of version 0.1.0 do not."""

    @property
    def has_reset_from(self) -> bool: ...

    def reset_from(self, observation: NDArray[Any], action: NDArray[Any]) -> int:
        """Reset for a bumpless transfer, and return the status."""


class PublishedConstant(NamedTuple):
    name: str
    expected: object
    actual: object


@runtime_checkable
class InspectableTarget(Target, Protocol):
    """An export that runs in this process. Its state is a list of the elements of its fields, in declaration order."""

    def read_state(self) -> list[float]: ...

    def write_state(self, values: Sequence[float]) -> None: ...

    def read_constants(self) -> list[PublishedConstant]: ...


class Reference(PolicyBatch):
    """`instance_count` instances of the trained `program`. `raw_state` has a row of 32-bit words per instance."""

    def __init__(self, program: Program, weights: Floats, instance_count: int = 1) -> None:
        super().__init__(compile_policy(program), weights, instance_count)
        self.raw_state = self._job.state_words
        kernel = self._job.kernel
        word_formats = "".join(_WORD_FORMATS[state.var.type] for state in kernel.program.states)
        self._state_struct = struct.Struct(f"<{word_formats}")
        groups = program.group_states().values()
        self._columns = [kernel.state_columns[state.var.name] for group in groups for state in group]

    def read_state(self) -> list[float]:
        """Return the state of the first instance, in the order of an export's fields."""
        values = self._state_struct.unpack_from(self.raw_state.data)
        return [values[column] for column in self._columns]

    def get_state_view(self, name: str) -> NDArray[Any]:
        """Return a writable view of the numeric state `name`, with one value per instance."""
        return self._job.get_state(name)

    def step_from(self, raw_state: RawState, observations: NDArray[Any]) -> NDArray[Any]:
        """Step once from `raw_state` on `observations`, and return a copy of the actions."""
        self.raw_state[:] = raw_state
        self.observations[:] = observations
        self.step()
        return self.actions.copy()

    def advance_state(self, step_count: int) -> None:
        """Hold `self.observations` for `step_count` steps in machine code. Only the state is updated."""
        job = self._job.kernel.create_job(self.weights, self._job.episodes, self._job.inputs)
        job.run(0)
        job.state_words[:] = self.raw_state
        for start in range(0, step_count, _MAX_STEPS_PER_RUN):
            job.run(min(_MAX_STEPS_PER_RUN, step_count - start))
        self.raw_state[:] = job.state_words


@functools.lru_cache(maxsize=4)
def _compile_reset_from(controller: Controller, *, fixed: bool) -> CpuKernel:
    """Return the kernel of `reset_from`, or of `reset_from_fixed`. Its states are laid out as those of the step."""
    program = trace_reset_from(controller.core_program, plan_transfer(controller))
    is_wrapped = controller.quantized and not fixed
    interface = trace_float_reset(controller, controller.program.inputs[0]) if is_wrapped else program
    tracer = Tracer()
    arrays = {array.name: tracer.add_input(array.name, array.length, array.type) for array in interface.inputs}
    statuses = []
    if is_wrapped:
        quantization = interface.trace_step(arrays, ())
        arrays = dict(zip(arrays, map(Array.from_values, quantization.outputs.values()), strict=True))
        statuses.append(quantization.status)
    statuses.append(tracer.embed_program(program, arrays).status)
    tracer.add_output("status", statuses[:1], INT)  # integers have no guards of their own
    return CpuKernel(tracer.build_program(), dict.fromkeys(arrays, BatchAxis.ROLLOUT), width=_MIN_KERNEL_WIDTH)


def compute_reset_from(
    controller: Controller, observation: NDArray[Any], action: NDArray[Any], *, fixed: bool = False
) -> tuple[int, RawState]:
    """Return the status of the trained `reset_from`, and the state words that it stores if that status is OK."""
    inputs = {OBSERVATION: observation[None], ACTION: action[None]}
    job = CpuJob(_compile_reset_from(controller, fixed=fixed), controller.weights[None], 1, inputs)
    job.run(1)
    return int(job.get_output("status")[0, 0, 0]), job.state_words[0]


def get_common_constants(contract: Contract) -> dict[str, int]:
    """Return the constants that exports in every language publish, by their unprefixed names."""
    statuses = {name: value for value, name in STATUS_NAMES.items()}
    return {"N_OBS": len(contract.inputs), "N_ACT": len(contract.outputs), **statuses}


def has_self_test(header: Path) -> bool:
    return f"{header.stem}_self_test".encode() in header.read_bytes()


def has_reset_from(header: Path) -> bool:
    return f"{header.stem}_reset_from".encode() in header.read_bytes()


class PythonTarget:
    """An exported Python module, executed from its source so that stale bytecode is never used.

    If `fixed` is true, `step` calls the module's `step_fixed`, on integers.
    """

    def __init__(self, path: Path, *, fixed: bool = False) -> None:
        self._activity = f"Running {path}"
        self._module: dict[str, Any] = {"__name__": path.stem}
        with wrap_user_errors(self._activity):
            exec(compile(path.read_bytes(), path.resolve(), "exec"), self._module)
            self._controller = self._module["Controller"]()
            self._step = self._controller.step_fixed if fixed else self._controller.step
        self._reset_from_name = "reset_from_fixed" if fixed else "reset_from"
        self.has_reset_from = hasattr(self._controller, "reset_from")
        self._self_test = self._module.get("self_test")

    def reset(self) -> None:
        with wrap_user_errors(self._activity):
            self._controller.reset()

    def reset_from(self, observation: NDArray[Any], action: NDArray[Any]) -> int:
        with wrap_user_errors(self._activity):
            return int(getattr(self._controller, self._reset_from_name)(observation.tolist(), action.tolist()))

    def seed(self, seed: int) -> None:
        with wrap_user_errors(self._activity):
            self._controller.seed(seed)

    def step(self, observation: NDArray[Any]) -> tuple[int, Sequence[float]]:
        with wrap_user_errors(self._activity):
            actions = self._step(observation.tolist())
            return self._controller.status, [float(action) for action in actions]

    def run_self_test(self) -> int | None:
        """Return the result of the module's self-test, or None if it has none."""
        with wrap_user_errors(self._activity):
            return int(self._self_test()) if self._self_test else None


class InspectablePythonTarget(PythonTarget):
    """A Python module that is expected to have the state and the constants of `controller`."""

    def __init__(self, path: Path, controller: Controller, *, fixed: bool = False) -> None:
        super().__init__(path, fixed=fixed)
        self._trained_controller = controller
        # For each element of the state: its attribute name, its index if that is a list, and its Python type.
        self._elements = [
            (field, state.index, float if state.var.type is FLOAT else int)
            for field, group in get_state_fields(controller.core_program).items()
            for state in group
        ]

    def read_state(self) -> list[float]:
        with wrap_user_errors(self._activity):
            fields = vars(self._controller)
            return [float(fields[name] if index is None else fields[name][index]) for name, index, _ in self._elements]

    def write_state(self, values: Sequence[float]) -> None:
        with wrap_user_errors(self._activity):
            for (name, index, convert), value in zip(self._elements, values, strict=True):
                if index is None:
                    setattr(self._controller, name, convert(value))
                else:
                    getattr(self._controller, name)[index] = convert(value)

    def read_constants(self) -> list[PublishedConstant]:
        """Return each constant that the module publishes."""
        contract = self._trained_controller.contract
        expected: dict[str, object] = {**get_common_constants(contract), "PERIOD_S": contract.period}
        if quantized := self._trained_controller.quantized:
            expected |= {"OBS_SCALES": list(quantized.input_scales), "ACT_SCALES": list(quantized.output_scales)}
        return [
            PublishedConstant(name, value, self._module.get(name, "not defined")) for name, value in expected.items()
        ]


class HostTarget:
    """An exported C header, compiled for the host and called in this process.

    It holds one or more independent instances: `step` returns the result of the first, and `step_all` that of each.
    If `fixed` is true, both call the header's `step_fixed`, on integers.
    """

    def __init__(
        self, header: Path, controller: Controller, compiler: Compiler, instance_count: int = 1, *, fixed: bool = False
    ) -> None:
        self._contract = controller.contract
        self._prefix = header.stem.upper()
        self._expected_constants = {
            **get_common_constants(self._contract),
            "PERIOD_US": get_period_us(controller),
            **get_scales(controller),
        }
        self.has_reset_from = has_reset_from(header)
        elements = get_state_element_names(controller.core_program)
        harness = render_template(
            "c/host_harness.c.j2",
            name=header.stem,
            contract=self._contract,
            stochastic=controller.is_stochastic,
            fixed=False,
            integer=bool(controller.quantized),
            self_test=has_self_test(header),
            reset_from=self.has_reset_from,
            state_elements=[(element, C_TYPES[variable.type]) for variable, element in elements.items()],
            constants=self._expected_constants,
            statuses=STATUS_NAMES.values(),
        )
        self._library = compiler.load_library(harness, ["-include", header.resolve()], f"Compiling {header}")
        self._state_values = (ctypes.c_double * len(elements))()
        self._allocate_buffers(instance_count, fixed=fixed)

    def clone(self, instance_count: int = 1, *, fixed: bool = False) -> Self:
        """Return a target with new state that shares the compiled library."""
        clone = copy.copy(self)
        clone._allocate_buffers(instance_count, fixed=fixed)
        return clone

    def _allocate_buffers(self, instance_count: int, *, fixed: bool) -> None:
        contract = self._contract
        self._instance_count = instance_count
        self._step_all = self._library.step_fixed_all if fixed else self._library.step_all
        self._reset_from_name = "reset_from_fixed_first" if fixed else "reset_from_first"
        self._states = ctypes.create_string_buffer(POISON_BYTE * (instance_count * self._library.get_state_size()))
        self._observations = np.zeros((instance_count, len(contract.inputs)), INT if fixed else FLOAT)
        self._actions = np.zeros((instance_count, len(contract.outputs)), INT if fixed else contract.action_type)
        self.statuses = np.zeros(instance_count, np.int32)
        arrays = (self._observations, self._actions, self.statuses)
        self._buffers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]

    def reset(self) -> None:
        self._library.reset_all(self._instance_count, self._states)

    def reset_from(self, observation: NDArray[Any], action: NDArray[Any]) -> int:
        self._observations[0] = observation
        self._actions[0] = action
        return int(getattr(self._library, self._reset_from_name)(self._states, *self._buffers[:2]))

    def seed(self, seed: int) -> None:
        self._library.seed_first(self._states, ctypes.c_uint32(seed))

    def step(self, observation: NDArray[Any]) -> tuple[int, Sequence[float]]:
        actions = self.step_all(observation)
        return int(self.statuses[0]), actions[0].tolist()

    def step_all(self, observations: NDArray[Any]) -> NDArray[Any]:
        """Step each instance on its row of `observations`, and return the actions in a buffer that is reused."""
        self._observations[:] = observations
        self._actions.view(np.uint8)[:] = ord(POISON_BYTE)
        self._step_all(self._instance_count, self._states, *self._buffers)
        return self._actions

    def read_state(self) -> list[float]:
        self._library.read_state(self._states, self._state_values)
        return self._state_values[:]

    def write_state(self, values: Sequence[float]) -> None:
        self._state_values[:] = list(values)
        self._library.write_state(self._states, self._state_values)

    def read_constants(self) -> list[PublishedConstant]:
        """Return each constant that the header publishes, as compiled. An undefined one is None."""
        values = (ctypes.c_double * len(self._expected_constants))(*[math.nan] * len(self._expected_constants))
        self._library.read_constants(values)
        return [
            PublishedConstant(f"{self._prefix}_{name}", expected, None if math.isnan(value) else value)
            for (name, expected), value in zip(self._expected_constants.items(), values, strict=True)
        ]

    def run_self_test(self) -> int:
        return int(self._library.run_self_test())


class ChipTarget:
    """A firmware on an emulated chip. It has the entry points and buffers of templates/chips/harness.c.j2."""

    def __init__(self, chip: Chip, firmware: Firmware, action_type: Type = FLOAT) -> None:
        self._firmware = firmware
        self._part = chip.part
        self._core = create_core(chip, firmware)
        self._state_buffer = firmware.symbols["state_buffer"]
        self._observation_buffer = firmware.symbols["obs_buffer"]
        self._action_buffer = firmware.symbols["act_buffer"]
        self._action_type = np.dtype(action_type).newbyteorder("<")
        self.has_reset_from = "reset_from_entry" in firmware.symbols
        self._successful_steps: list[CallResult] = []
        self._core.write(self._state_buffer.address, POISON_BYTE * self._state_buffer.size)

    def reset(self) -> None:
        self._call_entry("reset", self._state_buffer)

    def reset_from(self, observation: NDArray[Any], action: NDArray[Any]) -> int:
        self._write_values(self._observation_buffer, observation)
        self._write_values(self._action_buffer, action)
        return self._call_entry("reset_from", self._state_buffer, self._observation_buffer, self._action_buffer).value

    def seed(self, seed: int) -> None:
        self._core.write(self._firmware.symbols["seed_buffer"].address, seed.to_bytes(4, "little"))
        self._call_entry("seed", self._state_buffer)

    def step(self, observation: NDArray[Any]) -> tuple[int, Sequence[float]]:
        self._write_values(self._observation_buffer, observation)
        self._core.write(self._action_buffer.address, POISON_BYTE * self._action_buffer.size)
        call = self._call_entry("step", self._state_buffer, self._observation_buffer, self._action_buffer)
        if call.value == OK:
            self._successful_steps.append(call)
        return call.value, np.frombuffer(self._core.read(*self._action_buffer), self._action_type).tolist()

    def run_self_test(self) -> int:
        return self._call_entry("self_test").value

    def record_costs(self, costs: StepCosts) -> None:
        """Store in `costs` the memory use, and the cost of the steps so far whose status was OK."""
        costs.flash_bytes = self._firmware.flash_bytes
        costs.stack_bytes = self._core.get_max_stack_bytes()
        costs.ram_bytes = self._state_buffer.size + self._firmware.static_bytes + costs.stack_bytes
        if instruction_counts := [step.instruction_count for step in self._successful_steps]:
            costs.mean_instructions = statistics.fmean(instruction_counts)
            costs.max_instructions = max(instruction_counts)
        if self._part and (cycle_counts := [step.cycle_count for step in self._successful_steps if step.cycle_count]):
            costs.mean_cycles = statistics.fmean(cycle_counts)
            costs.max_cycles = max(cycle_counts)
            costs.max_seconds = costs.max_cycles / self._part.clock_hertz

    def _write_values(self, buffer: Symbol, values: NDArray[Any]) -> None:
        self._core.write(buffer.address, values.astype(values.dtype.newbyteorder("<")).tobytes())

    def _call_entry(self, name: str, *buffers: Symbol) -> CallResult:
        entry = self._firmware.symbols[f"{name}_entry"]
        return self._core.call(entry.address, *(buffer.address for buffer in buffers))


def build_header(
    header: Path,
    controller: Controller,
    chip: Chip,
    compiler: Compiler,
    *,
    fixed: bool = False,
    self_test: bool = False,
    reset_from: bool = False,
) -> Firmware:
    """Return a firmware with the reset and step functions of `header`, for a `ChipTarget`.

    If `fixed` is true, the step function is `step_fixed`. `self_test` and `reset_from` link those functions too.
    """
    source = render_template(
        "chips/harness.c.j2",
        name=header.stem,
        contract=controller.contract,
        stochastic=controller.is_stochastic,
        fixed=fixed,
        self_test=self_test,
        reset_from=reset_from,
    )
    return build_firmware(source, chip, compiler, f"Compiling {header} for {chip.name}", ["-include", header.resolve()])


def create_core(chip: Chip, firmware: Firmware) -> Core:
    """Return an emulator of `chip` with `firmware` loaded. The imports are lazy because Unicorn is optional."""
    if chip.architecture == "avr":
        from evoctl.verification.simavr import SimavrCore

        return SimavrCore(chip, firmware)
    from evoctl.verification.unicorn import UnicornCore

    return UnicornCore(chip, firmware)
