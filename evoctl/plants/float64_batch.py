"""JIT compilation of the float64 step for a batch of long episodes, in which NumPy's cost for each call dominates.

Like `float64_jit`, it performs the operations of the plant's Python, and shares only LLVM with the training kernel.
An operation without an LLVM template still runs in NumPy, between two stages of the kernel, so any plant compiles.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.compiler.llvm import MachineCode
from evoctl.graph import Value, clip
from evoctl.graph.random import Noise
from evoctl.plants.effects import Variables
from evoctl.plants.float64 import Float64Tracer, Float64Value, get_operation
from evoctl.plants.float64_jit import DECLARATIONS, emit_operation, format_operand
from evoctl.plants.simulation import NOISE_KEY, Simulation, StepOutcome

_NOISE_BLOCK_LENGTH = 256  # counters, whose samples are generated in one call


class CompiledBatch:
    """Advances the episodes of `simulation` that have these `initial_variables`, each an array or a scalar."""

    def __init__(self, simulation: Simulation, initial_variables: Variables) -> None:
        noise_keys = np.atleast_1d(initial_variables[NOISE_KEY])
        tracer = _BatchTracer()
        constant_names = {NOISE_KEY, *(name for name, param in simulation.params.items() if not param.sampling_range)}
        symbols = {name: tracer.add_argument("variables", name) for name in initial_variables.keys() - constant_names}
        actions = [tracer.add_argument("actions", index) for index in range(len(simulation.actuators))]
        step = tracer.add_argument("step")
        variables = initial_variables | symbols | {NOISE_KEY: _TracedNoise(tracer, noise_keys)}
        next_variables, outcome, readings = simulation.step(variables, actions, step)

        # The rows of the memory: the variables that change, the other arguments, the results, then spilled values.
        changed_names = sorted(name for name, symbol in symbols.items() if next_variables[name] is not symbol)
        names = [*changed_names, *sorted(symbols.keys() - changed_names)]
        arguments = [*(symbols[name] for name in names), *actions, step]
        results = [*(next_variables[name] for name in changed_names), *readings]
        results += [0.0 if value is None else value for value in outcome]
        plan = _StagePlan(tracer.values, arguments, results)
        memory = np.zeros((plan.row_count, len(noise_keys)))
        for row, name in zip(memory, names, strict=False):
            row[:] = initial_variables[name]
        self._memory = memory
        self._changed_rows = memory[: len(changed_names)]
        self._buffered_rows = {name: memory[names.index(name)] for name in simulation.buffered_delays}
        self._argument_rows = list(memory[len(names) : len(arguments)])
        self._result_rows = memory[len(arguments) : len(arguments) + len(results)]

        code = _compile_assembly("\n".join(plan.emit_module(len(noise_keys))))
        self._stage_indices = np.arange(len(plan.stages), dtype=np.int64)
        self._calls: list[Callable[[], None]] = []
        for index, (_, numpy_values) in enumerate(plan.stages):
            self._calls.append(functools.partial(code, memory.ctypes.data, self._stage_indices[index:].ctypes.data))
            for value in numpy_values:
                operands = _substitute_rows(value.operands, memory, plan.rows)
                output = memory[plan.rows[value.name]]
                self._calls.append(functools.partial(_call_function, tracer.functions[value.name], operands, output))

        # The caller holds the results of one step while it takes the next, so two buffers alternate.
        self._outputs: list[tuple[Floats, Variables, list[Value], list[Value]]] = []
        for buffer in np.zeros((2, *self._result_rows.shape)):
            rows = iter(buffer)
            variable_rows = initial_variables | {name: next(rows) for name in changed_names}
            reading_rows = [next(rows) for _ in readings]
            outcome_rows = [None if value is None else row for value, row in zip(outcome, rows, strict=True)]
            self._outputs.append((buffer, variable_rows, reading_rows, outcome_rows))

    def step(
        self, variables: Variables, actions: Sequence[Value], step: int
    ) -> tuple[Variables, StepOutcome, list[Value]]:
        """Return the results of `Simulation.step`, valid for one more step. `variables` must be the latest ones."""
        for row, value in zip(self._argument_rows, [*actions, step], strict=True):
            row[:] = value
        for name, row in self._buffered_rows.items():  # the caller's DelayBuffers have replaced these
            row[:] = variables[name]
        for call in self._calls:
            call()
        buffer, next_variables, readings, (reward, terminated, success, *others) = self._outputs[step % 2]
        buffer[:] = self._result_rows
        self._changed_rows[:] = buffer[: len(self._changed_rows)]
        if self._buffered_rows:  # DelayBuffers keeps these values, and changes the dict
            next_variables = next_variables | {name: next_variables[name].copy() for name in self._buffered_rows}
        is_success = None if success is None else success.astype(bool)
        return next_variables, StepOutcome(reward, terminated.astype(bool), is_success, *others), readings


class _BatchTracer(Float64Tracer):
    """Keeps the function of each value, in a form that accepts conditions as 0.0 and 1.0."""

    def __init__(self) -> None:
        super().__init__(on_arrays=True)
        self.functions: dict[str, Callable[..., Any]] = {}

    def record(self, function: Callable[..., Any], *operands: Any) -> Float64Value:
        if function is np.clip:  # as a minimum and a maximum, it needs no stage of its own
            clipped: Float64Value = clip(*operands)
            return clipped
        value = super().record(function, *operands)
        self.functions.setdefault(value.name, _FLOAT_FUNCTIONS.get(function, function))
        return value


def _select_on_floats(conditions: Sequence[Value], *operands: Any) -> Any:
    return np.select([np.not_equal(condition, 0) for condition in conditions], *operands)


_FLOAT_FUNCTIONS: dict[Any, Callable[..., Any]] = {np.bitwise_xor: np.not_equal, np.select: _select_on_floats}


class _TracedNoise(Noise):
    """Records each draw of the episodes with `keys` as an operation on its counter."""

    def __init__(self, tracer: Float64Tracer, keys: NDArray[np.uint32]) -> None:
        self._tracer = tracer
        self._noise = Noise(keys)

    def uniform(self, channel: str, counter: Value) -> Value:
        return self._record_draw(functools.partial(self._noise.uniform, channel), counter)

    def normal(self, channel: str, counter: Value) -> Value:
        return self._record_draw(functools.partial(self._noise.normal, channel), counter)

    def _record_draw(self, draw: Callable[[Value], Floats], counter: Value) -> Float64Value:
        @functools.lru_cache(maxsize=1)
        def draw_block(block: int) -> Floats:
            return draw(block * _NOISE_BLOCK_LENGTH + np.arange(_NOISE_BLOCK_LENGTH)[:, None])

        def read_samples(counters: Value) -> Floats:
            # A counter is a function of the step, so all episodes have the same.
            block, offset = divmod(
                int(counters[0] if isinstance(counters, np.ndarray) else counters), _NOISE_BLOCK_LENGTH
            )
            samples: Floats = draw_block(block)[offset]
            return samples

        return self._tracer.record(read_samples, counter)


class _StagePlan:
    """Splits `values` into stages. Each is a loop over the episodes in LLVM, followed by operations in NumPy."""

    def __init__(
        self, values: Iterable[Float64Value], arguments: Sequence[Float64Value], results: Sequence[Value]
    ) -> None:
        self._results = results
        self._first_result_row = len(arguments)
        self.row_count = len(arguments) + len(results)
        self.rows = {symbol.name: row for row, symbol in enumerate(arguments)}  # of the values that are in memory
        self.stages: list[tuple[list[Float64Value], list[Float64Value]]] = [([], [])]
        first_stages = dict.fromkeys(self.rows, 0)  # in which each value can be read
        for value in values:
            operands = list(_find_symbols(value.operands))
            stage = max((first_stages[operand.name] for operand in operands), default=0)
            is_compiled = get_operation(value.operation).llvm is not None
            first_stages[value.name] = stage + (not is_compiled)
            if first_stages[value.name] == len(self.stages):
                self.stages.append(([], []))
            self.stages[stage][0 if is_compiled else 1].append(value)
            self._spill_values(item for item in operands if not is_compiled or first_stages[item.name] < stage)
            if not is_compiled:
                self._spill_values([value])
        self._spill_values(item for item in _find_symbols(results) if first_stages[item.name] < len(self.stages) - 1)

    def emit_module(self, episode_count: int) -> Iterator[str]:
        """Yield the lines of a kernel that runs one stage. Its arguments point to the memory and the stage's index."""
        yield DECLARATIONS
        for index, (values, _) in enumerate(self.stages):
            stores = [(self.rows[value.name], value) for value in values if value.name in self.rows]
            if index == len(self.stages) - 1:
                stores += enumerate(self._results, self._first_result_row)
            yield f"define internal void @stage{index}(ptr %memory) {{"
            yield from self._emit_loop(values, stores, episode_count)
            yield "}"
        yield "define void @kernel(ptr %memory, ptr %stage_address) {\n%stage = load i64, ptr %stage_address"
        cases = " ".join(f"i64 {index}, label %case{index}" for index in range(len(self.stages)))
        yield f"switch i64 %stage, label %case0 [{cases}]"
        for index in range(len(self.stages)):
            yield f"case{index}:\ncall void @stage{index}(ptr %memory)\nret void"
        yield "}"

    def _emit_loop(
        self, values: list[Float64Value], stores: list[tuple[int, Value]], episode_count: int
    ) -> Iterator[str]:
        yield "entry:\nbr label %loop\nloop:\n%episode = phi i64 [0, %entry], [%next_episode, %loop]"
        yield "%column = getelementptr double, ptr %memory, i64 %episode"
        defined_names = {value.name for value in values}
        for symbol in _find_symbols([[value.operands for value in values], [value for _, value in stores]]):
            if symbol.name not in defined_names:
                defined_names.add(symbol.name)
                row = self.rows[symbol.name]
                yield f"%source{row} = getelementptr double, ptr %column, i64 {row * episode_count}"
                yield f"{format_operand(symbol)} = load double, ptr %source{row}"
        yield from map(emit_operation, values)
        for row, value in stores:
            yield f"%target{row} = getelementptr double, ptr %column, i64 {row * episode_count}"
            yield f"store double {format_operand(value)}, ptr %target{row}"
        yield f"%next_episode = add i64 %episode, 1\n%is_done = icmp eq i64 %next_episode, {episode_count}"
        yield "br i1 %is_done, label %exit, label %loop\nexit:\nret void"

    def _spill_values(self, values: Iterable[Float64Value]) -> None:
        for value in values:
            if value.name not in self.rows:
                self.rows[value.name] = self.row_count
                self.row_count += 1


def _is_container(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.dtype == object)


def _find_symbols(item: Any) -> Iterator[Float64Value]:
    """Yield the symbols in `item`, which may be a nested sequence."""
    if isinstance(item, Float64Value):
        yield item
    elif _is_container(item):
        for element in item:
            yield from _find_symbols(element)


def _substitute_rows(item: Any, memory: Floats, rows: dict[str, int]) -> Any:
    """Return `item` with each symbol replaced by its row of `memory`."""
    if isinstance(item, Float64Value):
        return memory[rows[item.name]]
    return [_substitute_rows(element, memory, rows) for element in item] if _is_container(item) else item


def _call_function(function: Callable[..., Any], operands: Sequence[Any], output: Floats) -> None:
    output[:] = function(*operands)


_compile_assembly = functools.lru_cache(maxsize=4)(MachineCode)  # a report runs several controllers on the same batch
