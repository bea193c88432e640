"""JIT compilation of the float64 step, for the single long episode of a deterministic plant.

It performs the same operations as the plant's Python, and shares nothing with the training kernel but LLVM.
Every value is a double, with 0 and 1 for conditions.
"""

import ctypes
import functools
import sys
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.compiler.llvm import MachineCode
from evoctl.graph import Value
from evoctl.plants.float64 import LIBM_CALL, Float64Value, get_operation
from evoctl.plants.simulation import Float64Step, Simulation

DECLARATIONS = "declare double @llvm.fabs.f64(double)\ndeclare double @llvm.copysign.f64(double, double)"


class _Slot(IntEnum):
    """The indices of the episode's status in its memory. The plant's variables follow, then its ring buffers."""

    STEP, RETURN, TERMINATED, SUCCESS, SCORE = range(5)


class CompiledEpisode:
    """The episode of a deterministic `simulation`, advanced by `step_code` from `compile_float64_step`.

    Each step reads the buffer `actions`, and writes the next readings to the buffer `observations`.
    """

    def __init__(
        self, simulation: Simulation, step_code: MachineCode, observations: NDArray[np.float32], actions: NDArray[Any]
    ) -> None:
        step = simulation.float64_step
        assert step
        initial_variables = simulation.start([], 0)
        observations[:] = simulation.observe(initial_variables, 0)
        self._defines_success = step.outcome.success is not None
        self._defines_score = step.outcome.score is not None
        self._memory = np.array(
            [*np.zeros(len(_Slot)), *(initial_variables[name] for name in step.variables)], np.float64
        )
        ring_buffers = (
            np.full(steps - 1, initial_variables[name]) for name, steps in simulation.buffered_delays.items()
        )
        self._memory = np.concatenate([self._memory, *ring_buffers])
        self._buffers = np.array([observations.ctypes.data, actions.ctypes.data], np.uintp)
        self._slots = self._memory.data
        self._run_step = functools.partial(step_code, self._memory.ctypes.data, self._buffers.ctypes.data)

    @property
    def total_reward(self) -> float:
        return float(self._slots[_Slot.RETURN])

    @property
    def success(self) -> bool | None:
        return bool(self._slots[_Slot.SUCCESS]) if self._defines_success else None

    @property
    def score(self) -> float | None:
        return float(self._slots[_Slot.SCORE]) if self._defines_score else None

    def advance(self) -> bool:
        """Take one step, and return whether the episode has terminated."""
        self._run_step()
        return bool(self._slots[_Slot.TERMINATED])


@functools.lru_cache(maxsize=4)
def compile_float64_step(simulation: Simulation) -> MachineCode | None:
    """Return the step as machine code, or None unless the plant has one long episode of supported operations."""
    step = simulation.float64_step
    if step is None or not all(get_operation(value.operation).llvm for value in step.tracer.values):
        return None
    body = "\n".join(_emit_instructions(step, simulation.model.contract.is_discrete, simulation.buffered_delays))
    return MachineCode(f"{DECLARATIONS}\ndefine void @kernel(ptr %memory, ptr %buffers) {{\n{body}\nret void\n}}")


def _emit_instructions(step: Float64Step, is_discrete: bool, delays: Mapping[str, int]) -> Iterator[str]:
    """Yield the LLVM instructions that load the arguments of `step`, evaluate it and store its results."""
    yield "%observations = load ptr, ptr %buffers"
    yield "%actions_address = getelementptr ptr, ptr %buffers, i64 1"
    yield "%actions = load ptr, ptr %actions_address"
    for slot in range(len(_Slot) + len(step.variables)):
        yield f"%slot{slot} = getelementptr double, ptr %memory, i64 {slot}"
    for slot, value in [(_Slot.STEP.value, step.step_index), *enumerate(step.variables.values(), len(_Slot))]:
        yield f"{format_operand(value)} = load double, ptr %slot{slot}"
    action_type = "i32" if is_discrete else "float"
    conversion = "sitofp" if is_discrete else "fpext"
    for index, action in enumerate(step.actions):
        yield f"%action_address{index} = getelementptr {action_type}, ptr %actions, i64 {index}"
        yield f"%action{index} = load {action_type}, ptr %action_address{index}"
        yield f"{format_operand(action)} = {conversion} {action_type} %action{index} to double"

    yield from map(emit_operation, step.tracer.values)

    reward, terminated, *optional_results = step.outcome
    yield f"%previous_return = load double, ptr %slot{_Slot.RETURN.value}"
    yield f"%return = fadd double %previous_return, {format_operand(reward)}"
    yield f"%next_step = fadd double {format_operand(step.step_index)}, 1.0"
    results = [terminated, *(0 if result is None else result for result in optional_results)]
    results += [step.next_variables[name] for name in step.variables]
    for slot, operand in enumerate(["%next_step", "%return", *map(format_operand, results)]):
        yield f"store double {operand}, ptr %slot{slot}"
    yield from _emit_ring_buffers(step, delays)
    for index, reading in enumerate(step.readings):
        yield f"%reading{index} = fptrunc double {format_operand(reading)} to float"
        yield f"%reading_address{index} = getelementptr float, ptr %observations, i64 {index}"
        yield f"store float %reading{index}, ptr %reading_address{index}"


def _emit_ring_buffers(step: Float64Step, delays: Mapping[str, int]) -> Iterator[str]:
    """Yield the instructions that exchange each stored variable in `delays` with the oldest value in its buffer."""
    yield f"%step_number = fptoui double {format_operand(step.step_index)} to i64"
    offset = len(_Slot) + len(step.variables)
    slots = {name: slot for slot, name in enumerate(step.variables, len(_Slot))}
    for name, steps in delays.items():
        slot = slots[name]
        length = steps - 1
        yield f"%ring_index{slot} = urem i64 %step_number, {length}"
        yield f"%ring{slot} = getelementptr double, ptr %memory, i64 {offset}"
        yield f"%ring_address{slot} = getelementptr double, ptr %ring{slot}, i64 %ring_index{slot}"
        yield f"%oldest{slot} = load double, ptr %ring_address{slot}"
        yield f"store double {format_operand(step.next_variables[name])}, ptr %ring_address{slot}"
        yield f"store double %oldest{slot}, ptr %slot{slot}"
        offset += length


def emit_operation(value: Float64Value) -> str:
    template = get_operation(value.operation).llvm
    assert template
    address = _get_libm_address(value.operation) if template == LIBM_CALL else None
    return template.replace("$", f"%{value.name}.").format(*map(format_operand, value.operands), address=address)


def format_operand(value: Value) -> str:
    if not isinstance(value, Float64Value):
        return f"0x{np.float64(value).view(np.uint64):016X}"
    return f"%{value.name}." if value.operation else f'%"argument {value.name.encode().hex()}"'


def _get_libm_address(function_name: str) -> int | None:
    libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(libm[function_name], ctypes.c_void_p).value
