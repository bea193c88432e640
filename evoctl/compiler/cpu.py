"""The CPU back end. For each block of lanes, its kernel gathers the inputs, runs the steps and scatters the results.

Active rollouts are assigned to lanes in order, so a small population fills the vectors with its episodes, and a block
of candidates that fail early exits early.
"""

import array
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.compiler.ir_builder import ELEMENT_TYPES, IrBuilder, Operand, i32, i64
from evoctl.compiler.kernel import BatchAxis, Job, JobField, Kernel, KernelEmitter
from evoctl.compiler.llvm import MachineCode, get_simd_width
from evoctl.compiler.lowering import Buffer
from evoctl.compiler.thread_pool import run_on_threads
from evoctl.graph import FLOAT, Program
from evoctl.graph.passes import schedule_blocks

_LANE_GROUP_SIZE = 8  # adjacent lanes that receive a weight in one store, if they have the same candidate
_CACHE_LINE_BYTES = 64
_EMPTY_SCRATCH = np.empty(0, np.uint8)
_MAX_RING_BYTES_PER_CPU = 2**24  # in one job, which has at least one block of lanes for each CPU
_MAX_RING_BYTES = 2**30

# Costs, as the equivalent number of operations on one lane.
_OPERATIONS_PER_CHUNK = 4_000_000_000
_THREAD_DISPATCH_COST = 500_000
_COMPACTION_COST = 300_000  # of returning to Python and reassigning the lanes
_WORD_TRANSFER_COST = 20  # of moving one word into or out of a lane

_MAX_SHORT_STEP_NODES = 200  # outside its loops
# By width, the most bytes of weights in a block: they fit in a core's L1 cache, or else in its L2 cache.
_MAX_WEIGHT_BYTES = {64: 48 * 1024, 32: 256 * 1024}


class KernelSource(NamedTuple):
    assembly: str
    scratch_bytes: int


def emit_cpu_kernel(
    program: Program, batch_axes: Mapping[str, BatchAxis], alive: str | None, width: int
) -> KernelSource:
    """Return the source of `void kernel(job, scratch)`. A block exits when the state `alive` is false in all lanes.

    The job descriptor ends with two more words: the address of the active rollouts' 64-bit indices, and their count.
    """
    return _CpuEmitter(program, batch_axes, alive, IrBuilder(width)).emit_kernel()


class _CpuEmitter(KernelEmitter):
    multiply_add_intrinsic = "fmuladd"  # fused if the host supports it, and never a call to libm
    scratch_vector_count = 0

    def emit_kernel(self) -> KernelSource:
        builder = self.builder
        self.job = {field: self._load_job_word(field) for field in JobField if field is not JobField.NEXT_BLOCK}
        trailer_index = len(JobField) + len(self.program.inputs)
        active_rollouts = self._load_job_word(trailer_index)
        active_count = builder.cast("ptrtoint", self._load_job_word(trailer_index + 1), "i64")
        builder.jump("claim")
        builder.start_block("claim")
        block = builder.emit("i64", "atomicrmw add ptr %job, i64 1 monotonic")
        self._block_start = block_start = builder.binary("mul", block, i64(builder.width))
        builder.branch(builder.compare("icmp ult", block_start, active_count), "work", "finish")
        builder.start_block("work")
        self._assign_lanes(active_rollouts, block_start, active_count)
        self._gather_inputs()
        self.emit_step_loop()
        builder.jump("claim")
        builder.start_block("finish")
        header = "define void @kernel(ptr noalias %job, ptr noalias %scratch) nounwind #0 {\nentry:"
        attributes = 'attributes #0 = { alignstack=64 "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
        assembly = "\n".join([*builder.declarations, header, *builder.lines, "ret void\n}", attributes])
        return KernelSource(assembly, 4 * builder.width * self.scratch_vector_count)

    def reserve_memory(self, length: int, element_type: str) -> Operand:
        """Return an address in the caller's scratch memory, because a thread's stack can be small."""
        vector_type = self.builder.get_vector_type(element_type)
        pointer = self.builder.gep(vector_type, Operand("ptr", "%scratch"), i32(self.scratch_vector_count))
        self.scratch_vector_count += length
        return pointer

    def load_words(self, buffer: Buffer, length: int, table: Operand) -> None:
        if length:
            self._gather_rows(buffer, length, table, "i32", BatchAxis.ROLLOUT)

    def store_words(self, buffer: Buffer, length: int, table: Operand) -> None:
        if length:
            with self._iterate_lanes(buffer, length, table, "i32", BatchAxis.ROLLOUT) as (row_address, lane_address):
                self.builder.store(self.builder.load("i32", lane_address), row_address)

    def emit_ring_address(self, index: Operand, word_count: int) -> Operand:
        """Return the address of a vector in the job's ring buffers, which have the shape (block, word, lane)."""
        builder = self.builder
        block_offset = builder.binary("mul", self._block_start, i64(word_count))
        block_words = builder.gep("i32", self.job[JobField.RING_BUFFERS], block_offset)
        return builder.gep(builder.get_vector_type("i32"), block_words, index)

    def _load_job_word(self, index: int) -> Operand:
        type = "ptr" if index >= JobField.WEIGHTS else "i64"
        return self.builder.load(type, self.builder.gep("i64", Operand("ptr", "%job"), i32(index)))

    def _assign_lanes(self, active_rollouts: Operand, block_start: Operand, active_count: Operand) -> None:
        """Store each lane's row index for each batch axis. Lanes beyond `active_count` repeat the last rollout."""
        builder = self.builder
        last_index = builder.binary("sub", active_count, i64(1))
        axes = (BatchAxis.ROLLOUT, BatchAxis.CANDIDATE, BatchAxis.EPISODE)
        self._row_indices = {axis: self.reserve_memory(2, "i32") for axis in axes}
        with builder.loop(i64(builder.width)) as lane:
            index = builder.binary("add", block_start, lane.index)
            index = builder.select(builder.compare("icmp ult", index, last_index), index, last_index)
            rollout = builder.load("i64", builder.gep("i64", active_rollouts, index))
            for axis, row_indices in self._row_indices.items():
                builder.store(self.emit_row_index(rollout, axis), builder.gep("i64", row_indices, lane.index))

    def _load_row_index(self, lane: Operand, axis: BatchAxis) -> Operand:
        return self.builder.load("i64", self.builder.gep("i64", self._row_indices[axis], lane))

    def _gather_inputs(self) -> None:
        builder = self.builder
        arrays = self.lowering.arrays
        offset = 0
        for _, group in itertools.groupby(self.program.weights, key=lambda table: table.type.widened):
            tables = list(group)
            length = sum(table.length for table in tables)
            buffer = self.lowering.allocate_buffer(length, tables[0].type)
            self._gather_weights(buffer, length, builder.gep("double", self.job[JobField.WEIGHTS], i32(offset)))
            offset += length
            for table in tables:
                arrays[table] = buffer
                next_pointer = builder.gep(builder.get_vector_type("i32"), buffer.pointer, i32(table.length))
                buffer = buffer._replace(pointer=next_pointer)
        for index, variable in enumerate(self.program.inputs):
            rows = self._load_job_word(len(JobField) + index)
            axis = self.batch_axes[variable.name]
            element_type = ELEMENT_TYPES[variable.type]
            if axis is BatchAxis.JOB:
                arrays[variable] = Buffer(rows, element_type, is_varying=False)
            elif axis is not BatchAxis.STEP:
                arrays[variable] = self.lowering.allocate_buffer(variable.length, variable.type)
                self._gather_rows(arrays[variable], variable.length, rows, element_type, axis)

    def _gather_weights(self, buffer: Buffer, length: int, rows: Operand) -> None:
        """Copy `length` weights to each lane, with vector stores where a group of lanes has the same candidate."""
        builder = self.builder
        group_size = min(builder.width, _LANE_GROUP_SIZE)
        conversion = "fptrunc" if buffer.element_type == ELEMENT_TYPES[FLOAT] else "fptosi"

        def copy_weights(first_lane: Operand, lane_count: int) -> None:
            candidate = self._load_row_index(first_lane, BatchAxis.CANDIDATE)
            row = builder.gep("double", rows, builder.binary("mul", candidate, i64(self.program.weight_count)))
            with self._iterate_row(buffer, length, first_lane, row, "double") as (row_address, lane_address):
                weight = builder.cast(conversion, builder.load("double", row_address), buffer.element_type)
                builder.store(builder.splat(weight, lane_count), lane_address)

        with builder.loop(i64(builder.width // group_size)) as group:
            first_lane = builder.binary("mul", group.index, i64(group_size))
            candidates = [
                self._load_row_index(builder.binary("add", first_lane, i64(offset)), BatchAxis.CANDIDATE)
                for offset in (0, group_size - 1)
            ]
            with builder.if_then(builder.compare("icmp eq", *candidates)):
                copy_weights(first_lane, group_size)
            with builder.if_then(builder.compare("icmp ne", *candidates)), builder.loop(i64(group_size)) as lane:
                copy_weights(builder.binary("add", first_lane, lane.index), 1)

    def _gather_rows(self, buffer: Buffer, length: int, rows: Operand, element_type: str, axis: BatchAxis) -> None:
        builder = self.builder
        with self._iterate_lanes(buffer, length, rows, element_type, axis) as (row_address, lane_address):
            element = builder.load(element_type, row_address)
            builder.store(builder.cast("sext", element, buffer.element_type), lane_address)

    @contextmanager
    def _iterate_lanes(
        self, buffer: Buffer, length: int, rows: Operand, element_type: str, axis: BatchAxis
    ) -> Iterator[tuple[Operand, Operand]]:
        """Emit `_iterate_row` in a loop over the lanes, each with its row of `rows`."""
        builder = self.builder
        with builder.loop(i64(builder.width)) as lane:
            offset = builder.binary("mul", self._load_row_index(lane.index, axis), i64(length))
            row = builder.gep(element_type, rows, offset)
            with self._iterate_row(buffer, length, lane.index, row, element_type) as addresses:
                yield addresses

    @contextmanager
    def _iterate_row(
        self, buffer: Buffer, length: int, lane: Operand, row: Operand, element_type: str
    ) -> Iterator[tuple[Operand, Operand]]:
        """Emit a loop over `length` elements. Yield an element's addresses in `row` and in `lane` of `buffer`."""
        builder = self.builder
        column = builder.gep("i32", buffer.pointer, lane)
        with builder.loop(i64(length)) as loop:
            row_address = builder.gep(element_type, row, loop.index)
            yield row_address, builder.gep(builder.get_vector_type("i32"), column, loop.index)


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def _select_width(program: Program) -> int:
    """Return the lane count for `program`. Two to four registers hide latency; a long step spills with over two."""
    simd_width = get_simd_width()
    is_short = len(schedule_blocks(program.roots)[None]) <= _MAX_SHORT_STEP_NODES
    cacheable_widths = (
        width
        for width, capacity in _MAX_WEIGHT_BYTES.items()
        if is_short and 4 * width * program.weight_count <= capacity
    )
    return max(2 * simd_width, min(4 * simd_width, max(cacheable_widths, default=16)))


class CpuKernel(Kernel):
    """A Program compiled for the host CPU, with `width` lanes. See `emit_cpu_kernel` for `alive`."""

    max_rollouts_per_job = 2**14

    def __init__(
        self,
        program: Program,
        batch_axes: Mapping[str, BatchAxis],
        *,
        alive: str | None = None,
        width: int | None = None,
    ) -> None:
        super().__init__(program, batch_axes)
        self.width = width or _select_width(program)
        source = emit_cpu_kernel(program, batch_axes, alive, self.width)
        word_count = program.weight_count + 2 * (len(program.states) + self.ring_word_count)
        self._lane_transfer_cost = _WORD_TRANSFER_COST * word_count
        self.code = MachineCode(source.assembly)
        self.scratch_bytes = source.scratch_bytes + -source.scratch_bytes % _CACHE_LINE_BYTES

    def create_job(self, weights: ArrayLike, episode_count: int, inputs: Mapping[str, ArrayLike]) -> CpuJob:
        return CpuJob(self, weights, episode_count, inputs)

    def _get_ring_capacity(self, bytes_per_rollout: int) -> int:
        block_bytes = self.width * bytes_per_rollout
        block_count = get_cpu_count() * max(1, _MAX_RING_BYTES_PER_CPU // block_bytes)
        return self.width * max(1, min(block_count, _MAX_RING_BYTES // block_bytes))

    def get_chunk_step_count(self, rollout_count: int) -> int:
        return max(1, _OPERATIONS_PER_CHUNK // (rollout_count * self.step_cost))

    def get_compaction_steps(self, episode_lengths: NDArray[np.int32]) -> list[int]:
        """Return the steps at which the active rollouts have halved, if the idle lanes cost more than compaction."""
        lengths = np.sort(episode_lengths)
        if lengths[0] == lengths[-1]:
            return []
        steps = [0]
        active_count = len(lengths)
        while active_count > self.width:
            active_count //= 2
            step = int(lengths[-active_count - 1])
            block_exit_step = int(lengths[-max(1, active_count // self.width)])
            saving_per_lane = (block_exit_step - step) * self.step_cost - self._lane_transfer_cost
            if step > steps[-1] and active_count * saving_per_lane > _COMPACTION_COST:
                steps.append(step)
        return steps[1:]


class CpuJob(Job):
    """Arrays of the kernel's type and layout are not copied, so the caller can refill them between calls of `run`."""

    kernel: CpuKernel

    def __init__(
        self, kernel: CpuKernel, weights: ArrayLike, episode_count: int, inputs: Mapping[str, ArrayLike]
    ) -> None:
        super().__init__(kernel, weights, episode_count, inputs)
        self.state_words = np.empty((self.rollout_count, len(kernel.program.states)), np.int32)
        self._output_words = np.empty((0, self.rollout_count, kernel.output_count), np.int32)
        self._all_rollouts = np.arange(self.rollout_count, dtype=np.int64)
        self._scratch = _EMPTY_SCRATCH
        self._scratch_address = 0
        self._descriptor = array.array("Q", [*[0] * len(JobField), *map(_get_address, self.inputs.values()), 0, 0])
        self._descriptor[JobField.ROLLOUT_COUNT] = self.rollout_count
        self._descriptor[JobField.EPISODE_COUNT] = episode_count
        self._descriptor[JobField.WEIGHTS] = _get_address(self.weights)
        self._descriptor[JobField.STATE] = _get_address(self.state_words)
        self._set_active_rollouts(self._all_rollouts)
        if kernel.ring_word_count:
            block_count = -(-self.rollout_count // kernel.width)
            self._ring_words = _allocate_aligned_words((block_count, kernel.ring_word_count, kernel.width))
            self._descriptor[JobField.RING_BUFFERS] = _get_address(self._ring_words)

    def restart(self, weights: ArrayLike, inputs: Mapping[str, ArrayLike]) -> CpuJob:
        self.weights[:] = weights
        for name, values in inputs.items():
            self.inputs[name].reshape(np.shape(values))[:] = values
        self._descriptor[JobField.RESUME] = 0
        self.step_count = 0
        if self._active_rollouts is not self._all_rollouts:
            self._set_active_rollouts(self._all_rollouts)
        return self

    def run(self, step_count: int, worker_count: int = 1) -> None:
        kernel = self.kernel
        descriptor = self._descriptor
        if kernel.output_count and len(self._output_words) != step_count:
            self._output_words = np.zeros((step_count, self.rollout_count, kernel.output_count), np.int32)
            descriptor[JobField.OUTPUTS] = _get_address(self._output_words)
        descriptor[JobField.NEXT_BLOCK] = 0
        descriptor[JobField.FIRST_STEP] = self.step_count
        descriptor[JobField.STEP_COUNT] = step_count
        if worker_count > 1:
            active_count = len(self._active_rollouts)
            operation_count = active_count * step_count * kernel.step_cost
            block_count = -(-active_count // kernel.width)
            worker_count = max(1, min(worker_count, operation_count // _THREAD_DISPATCH_COST, block_count))
        if len(self._scratch) < (byte_count := worker_count * kernel.scratch_bytes + _CACHE_LINE_BYTES):
            self._scratch = np.empty(byte_count, np.uint8)
            self._scratch_address = -(-_get_address(self._scratch) // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        job_address = descriptor.buffer_info()[0]
        run_on_threads(kernel.code, job_address, self._scratch_address, kernel.scratch_bytes, worker_count)
        descriptor[JobField.RESUME] = 1
        self.step_count += step_count

    def drop_finished(self, alive: str) -> int:
        rollouts = self.state_words[:, self.kernel.state_columns[alive]].nonzero()[0].astype(np.int64)
        if self.kernel.ring_word_count:
            if 2 * len(rollouts) > len(self._active_rollouts):  # so that all moves together copy the buffers once
                return len(rollouts)
            self._move_ring_buffers(rollouts)
        self._set_active_rollouts(rollouts)
        return len(rollouts)

    def _move_ring_buffers(self, rollouts: NDArray[np.int64]) -> None:
        """Move the ring buffers of `rollouts`, a subset of the active ones, to the first lanes."""
        width = self.kernel.width
        # The surplus lanes of the last block repeat the last rollout, and store its state too.
        rollouts = np.append(rollouts, rollouts[-1:].repeat(-len(rollouts) % width))
        source_blocks, source_lanes = np.divmod(np.searchsorted(self._active_rollouts, rollouts), width)
        target_blocks, target_lanes = np.divmod(np.arange(len(rollouts)), width)
        self._ring_words[target_blocks, :, target_lanes] = self._ring_words[source_blocks, :, source_lanes]

    def _set_active_rollouts(self, rollouts: NDArray[np.int64]) -> None:
        self._active_rollouts = rollouts
        self._descriptor[-2] = _get_address(rollouts)
        self._descriptor[-1] = len(rollouts)

    def _get_state_words(self, column: int) -> NDArray[np.int32]:
        return self.state_words[:, column]

    def _get_output_words(self) -> NDArray[np.int32]:
        return self._output_words


def _allocate_aligned_words(shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Return an uninitialized array of `shape` that starts at a cache line, as vector loads and stores require."""
    byte_count = 4 * math.prod(shape)
    memory = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return memory[-_get_address(memory) % _CACHE_LINE_BYTES :][:byte_count].view(np.int32).reshape(shape)


def _get_address(values: NDArray[Any]) -> int:
    return values.ctypes.data
