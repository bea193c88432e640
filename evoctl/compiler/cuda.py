"""The NVIDIA GPU back end, in which each thread runs one rollout on scalars.

It calls the driver through cuda-bindings, which is imported only when a GPU is opened.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.compiler.ir_builder import ELEMENT_TYPES, IrBuilder, Operand, i32, i64
from evoctl.compiler.kernel import BatchAxis, Job, JobField, Kernel, KernelEmitter
from evoctl.compiler.llvm import compile_to_ptx
from evoctl.compiler.lowering import Buffer
from evoctl.errors import EvoctlError
from evoctl.graph import Node, Program
from evoctl.graph.passes import count_operations

_CPU_HINT = "or train with --device cpu."
_NO_EXTRA_MESSAGE = (
    f"--device cuda needs the cuda extra, on Linux or Windows. Run `pip install cuda-bindings`, {_CPU_HINT}"
)
_NO_DRIVER_MESSAGE = f"--device cuda found no NVIDIA driver. Install one, so that `nvidia-smi` runs, {_CPU_HINT}"
_ERROR_MESSAGES = {
    "CUDA_ERROR_STUB_LIBRARY": _NO_DRIVER_MESSAGE,
    "CUDA_ERROR_NO_DEVICE": f"--device cuda found no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, {_CPU_HINT}",
    "CUDA_ERROR_OUT_OF_MEMORY": f"The GPU ran out of memory. Lower --population or --episodes, {_CPU_HINT}",
}
_STREAM = 0  # the default stream, which serializes copies and launches
# Small blocks distribute a small job over many multiprocessors, and are still large enough for full occupancy.
_THREADS_PER_BLOCK = 64


class Gpu:
    """The first CUDA device, with its primary context. Get it from `open_gpu`."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise EvoctlError(_NO_EXTRA_MESSAGE) from error
        self._driver = driver
        self._releases: dict[weakref.ref[object], Callable[[], None]] = {}
        self._dead_owners: list[weakref.ref[object]] = []
        try:
            self._call_driver("cuInit", 0)
        except RuntimeError as error:
            raise EvoctlError(_NO_DRIVER_MESSAGE) from error
        device = self._call_driver("cuDeviceGet", 0)
        self.name: str = self._call_driver("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self._context = self._call_driver("cuDevicePrimaryCtxRetain", device)
        # Each generation allocates its buffers again, so keep freed memory in the pool.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        pool = self.call("cuDeviceGetDefaultMemPool", device)
        self.call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(2**64 - 1))

    def call(self, function: str, *args: object) -> Any:
        """Call the driver's `function` from any thread. Return its result, or raise an `EvoctlError`."""
        self._call_driver("cuCtxSetCurrent", self._context)
        return self._call_driver(function, *args)

    def _call_driver(self, function: str, *args: object) -> Any:
        status, *results = getattr(self._driver, function)(*args)
        if status:
            default_message = f"The NVIDIA driver returned {status.name} in {function}. Check `nvidia-smi`, {_CPU_HINT}"
            raise EvoctlError(_ERROR_MESSAGES.get(status.name, default_message))
        return results[0] if results else None

    def schedule_release(self, owner: object, function: str, *args: object) -> None:
        """Schedule a driver call for the first `release_unused` after `owner` is garbage collected.

        A finalizer would suppress a KeyboardInterrupt.
        """
        self._releases[weakref.ref(owner, self._dead_owners.append)] = functools.partial(self.call, function, *args)

    def release_unused(self) -> None:
        with suppress(IndexError):  # another thread may pop the last one
            while self._dead_owners:
                self._releases.pop(self._dead_owners.pop())()


@functools.cache
def open_gpu() -> Gpu:
    return Gpu()


class GpuMemory:
    def __init__(self, byte_count: int) -> None:
        self._gpu = open_gpu()
        self._gpu.release_unused()
        self.address = int(self._gpu.call("cuMemAllocAsync", byte_count, _STREAM)) if byte_count else 0
        if byte_count:
            self._gpu.schedule_release(self, "cuMemFreeAsync", self.address, _STREAM)

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> GpuMemory:
        """Return a copy of the contiguous `array` in GPU memory."""
        memory = cls(array.nbytes)
        if array.size:
            memory._gpu.call("cuMemcpyHtoD", memory.address, array.ctypes.data, array.nbytes)
        return memory

    def read_words(self, offset: int, count: int) -> NDArray[np.int32]:
        """Return `count` 32-bit words, starting at word `offset`."""
        words = np.empty(count, np.int32)
        if count:
            self._gpu.call("cuMemcpyDtoH", words.ctypes.data, self.address + offset * words.itemsize, words.nbytes)
        return words


class GpuCode:
    """The function `kernel` of `ptx`, which the driver compiles for its GPU."""

    def __init__(self, ptx: str) -> None:
        self._gpu = open_gpu()
        module = self._gpu.call("cuModuleLoadData", ptx.encode() + b"\0")
        self._gpu.schedule_release(self, "cuModuleUnload", module)
        self._function = self._gpu.call("cuModuleGetFunction", module, b"kernel")

    def __call__(self, thread_count: int, parameters: NDArray[np.uint64]) -> None:
        """Launch at least `thread_count` threads, and wait for them."""
        addresses = parameters.ctypes.data + parameters.itemsize * np.arange(len(parameters), dtype=np.uint64)
        grid = (-(-thread_count // _THREADS_PER_BLOCK), 1, 1)
        block = (_THREADS_PER_BLOCK, 1, 1)
        self._gpu.call("cuLaunchKernel", self._function, *grid, *block, 0, _STREAM, addresses.ctypes.data, 0)
        self._gpu.call("cuStreamSynchronize", _STREAM)


# With its loops unrolled, a step keeps its weights in registers. A longer step would take too long to compile.
_MAX_UNROLLED_OPERATIONS = 3000


def emit_cuda_kernel(program: Program, batch_axes: Mapping[str, BatchAxis], alive: str | None) -> str:
    """Return LLVM assembly for a kernel whose parameters are the words of a job descriptor.

    Weights are 32-bit words, with a row for each candidate. State, outputs and ring buffers have a column for each
    rollout.
    """
    builder = IrBuilder(width=1, unroll=count_operations(program.roots) <= _MAX_UNROLLED_OPERATIONS)
    return _CudaEmitter(program, batch_axes, alive, builder).emit_kernel()


class _CudaEmitter(KernelEmitter):
    # The optimizer may split an fmuladd, which the CPU's code generator would have fused.
    multiply_add_intrinsic = "fma"

    def emit_kernel(self) -> str:
        builder = self.builder
        self.allocations: list[str] = []
        self.job = {
            field: Operand("ptr" if field >= JobField.WEIGHTS else "i64", f"%{field.name}") for field in JobField
        }
        inputs = {array: Operand("ptr", builder.make_unique_name("%input")) for array in self.program.inputs}
        block, block_size, thread = (
            builder.cast("zext", builder.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"), "i64")
            for register in ("ctaid", "ntid", "tid")
        )
        self.rollout = builder.binary("add", builder.binary("mul", block, block_size), thread)
        with builder.if_then(builder.compare("icmp ult", self.rollout, self.job[JobField.ROLLOUT_COUNT])):
            self._bind_arrays(inputs)
            self.emit_step_loop()
        parameters = ", ".join(
            f"ptr noalias {word.text}" if word.type == "ptr" else str(word)
            for word in [*self.job.values(), *inputs.values()]
        )
        header = f"define ptx_kernel void @kernel({parameters}) nounwind {{\nentry:"
        return "\n".join([*builder.declarations, header, *self.allocations, *builder.lines, "ret void\n}"])

    def reserve_memory(self, length: int, element_type: str) -> Operand:
        name = self.builder.make_unique_name("%array")
        self.allocations.append(f"{name} = alloca [{length} x {element_type}]")
        return Operand("ptr", name)

    def load_words(self, buffer: Buffer, length: int, table: Operand) -> None:
        for index in range(length):
            self.lowering.store_element(
                buffer, i32(index), self.builder.load("i32", self._emit_word_address(table, i64(index)))
            )

    def store_words(self, buffer: Buffer, length: int, table: Operand) -> None:
        for index in range(length):
            word = self.lowering.load_element(buffer, i32(index))
            self.builder.store(word, self._emit_word_address(table, i64(index)))

    def emit_ring_address(self, index: Operand, word_count: int) -> Operand:
        return self._emit_word_address(self.job[JobField.RING_BUFFERS], index)

    def _emit_word_address(self, table: Operand, index: Operand) -> Operand:
        """Return the address of this thread's word `index`. Accesses coalesce, and each state is contiguous."""
        builder = self.builder
        row = builder.binary("mul", self.job[JobField.ROLLOUT_COUNT], index)
        return builder.gep("i32", table, builder.binary("add", row, self.rollout))

    def _bind_arrays(self, inputs: Mapping[Node, Operand]) -> None:
        """Bind weights and inputs to global memory, so that a candidate's threads share one cached copy."""
        builder = self.builder
        arrays = self.lowering.arrays
        weights = self._emit_row_address(
            self.job[JobField.WEIGHTS], "i32", self.program.weight_count, BatchAxis.CANDIDATE
        )
        for table in self.program.weights:
            arrays[table] = Buffer(weights, ELEMENT_TYPES[table.type.widened], is_varying=False)
            weights = builder.gep("i32", weights, i32(table.length))
        for array, rows in inputs.items():
            axis = self.batch_axes[array.name]
            element_type = ELEMENT_TYPES[array.type]
            if axis is not BatchAxis.STEP:
                row = rows if axis is BatchAxis.JOB else self._emit_row_address(rows, element_type, array.length, axis)
                arrays[array] = Buffer(row, element_type, is_varying=False)

    def _emit_row_address(self, rows: Operand, element_type: str, length: int, axis: BatchAxis) -> Operand:
        offset = self.builder.binary("mul", self.emit_row_index(self.rollout, axis), i64(length))
        return self.builder.gep(element_type, rows, offset)


# Tens of milliseconds on a large GPU, and within a display's two-second watchdog on a small one.
_OPERATIONS_PER_CHUNK = 400_000_000_000
# Fewer threads than this do not saturate the GPU, so they take the same time.
_SATURATING_THREAD_COUNT = 65_536
_MAX_RING_BYTES = 2**29  # in one job


class CudaKernel(Kernel):
    max_rollouts_per_job = 2**20

    def __init__(self, program: Program, batch_axes: Mapping[str, BatchAxis], *, alive: str | None = None) -> None:
        super().__init__(program, batch_axes)
        self.code = GpuCode(compile_to_ptx(emit_cuda_kernel(program, batch_axes, alive)))

    def create_job(self, weights: ArrayLike, episode_count: int, inputs: Mapping[str, ArrayLike]) -> CudaJob:
        return CudaJob(self, weights, episode_count, inputs)

    def _get_ring_capacity(self, bytes_per_rollout: int) -> int:
        return max(1, _MAX_RING_BYTES // bytes_per_rollout)

    def get_chunk_step_count(self, rollout_count: int) -> int:
        return max(1, _OPERATIONS_PER_CHUNK // (max(rollout_count, _SATURATING_THREAD_COUNT) * self.step_cost))


class CudaJob(Job):
    """Weights and inputs are copied to the GPU once. State and outputs stay there until they are read."""

    kernel: CudaKernel

    def __init__(
        self, kernel: CudaKernel, weights: ArrayLike, episode_count: int, inputs: Mapping[str, ArrayLike]
    ) -> None:
        super().__init__(kernel, weights, episode_count, inputs)
        self._weights = GpuMemory.from_array(_convert_weights(self.weights, kernel.program))
        self._inputs = [GpuMemory.from_array(rows) for rows in self.inputs.values()]
        self._state = GpuMemory(4 * len(kernel.program.states) * self.rollout_count)
        self._outputs = GpuMemory(0)
        self._recorded_step_count = 0
        self._ring_buffers = GpuMemory(4 * kernel.ring_word_count * self.rollout_count)
        memories = (self._weights, self._state, self._outputs, self._ring_buffers, *self._inputs)
        addresses = [memory.address for memory in memories]
        self._descriptor = np.array([0, self.rollout_count, episode_count, 0, 0, 0, *addresses], np.uint64)

    def run(self, step_count: int, worker_count: int = 1) -> None:
        descriptor = self._descriptor
        self._outputs = GpuMemory(4 * step_count * self.kernel.output_count * self.rollout_count)
        self._recorded_step_count = step_count
        descriptor[JobField.FIRST_STEP] = self.step_count
        descriptor[JobField.STEP_COUNT] = step_count
        descriptor[JobField.OUTPUTS] = self._outputs.address
        self.kernel.code(self.rollout_count, descriptor)
        descriptor[JobField.RESUME] = 1
        self.step_count += step_count

    def _get_state_words(self, column: int) -> NDArray[np.int32]:
        return self._state.read_words(column * self.rollout_count, self.rollout_count)

    def _get_output_words(self) -> NDArray[np.int32]:
        shape = (self._recorded_step_count, self.kernel.output_count, self.rollout_count)
        return self._outputs.read_words(0, int(np.prod(shape))).reshape(shape).transpose(0, 2, 1)


def _convert_weights(weights: NDArray[np.float64], program: Program) -> NDArray[np.int32]:
    """Return `weights` as 32-bit words of each table's type, rounded as in the CPU kernel."""
    words = np.empty(weights.shape, np.int32)
    offset = 0
    for table in program.weights:
        columns = slice(offset, offset + table.length)
        with np.errstate(over="ignore"):
            words.view(table.type.widened)[:, columns] = weights[:, columns]
        offset += table.length
    return words
