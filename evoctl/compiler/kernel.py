"""The device-independent parts of a compiled Program: `Kernel`, `Job`, and the emitter of the loop over steps.

A job runs every candidate on every episode. Rollout `candidate * episode_count + episode` has its own state, and runs
in one lane: an element of a SIMD vector on a CPU, or a thread on a GPU.

A state with a delay of n steps has a ring buffer for the n - 1 values in transit. The buffers stay in the job's memory
between runs, and are never initialized: a state holds its value until its buffer has been written once.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.compiler.ir_builder import ELEMENT_TYPES, IrBuilder, Operand, i32, i64
from evoctl.compiler.lowering import Buffer, Lowering
from evoctl.graph import BOOL, INT, Node, Op, Program, Type
from evoctl.graph.passes import count_operations, inline_calls, sort_topologically
from evoctl.graph.program import State

_MAX_HOISTED_WEIGHTS = 24


class BatchAxis(Enum):
    """The axis along which an input varies: it has one row for each element of that axis."""

    CANDIDATE = auto()
    EPISODE = auto()
    ROLLOUT = auto()
    JOB = auto()  # a single row; for an input that varies by step, index it with the step number
    STEP = auto()  # the step number itself, which the kernel supplies


class JobField(IntEnum):
    """The indices of the 64-bit words in a job descriptor. The addresses of the inputs follow them."""

    NEXT_BLOCK = 0  # CPU threads claim blocks of lanes by incrementing it atomically
    ROLLOUT_COUNT = auto()
    EPISODE_COUNT = auto()
    FIRST_STEP = auto()
    STEP_COUNT = auto()
    RESUME = auto()  # nonzero to load the state instead of initializing it
    # The rest are addresses.
    WEIGHTS = auto()
    STATE = auto()
    OUTPUTS = auto()
    RING_BUFFERS = auto()


class Kernel(ABC):
    """A compiled `program`, with the `batch_axes` of its inputs by name.

    Guards are not evaluated. To apply them, embed the Program in another with `Program.step`.
    """

    # A larger job would take more memory, and its chunks would be too short to amortize saving its state.
    max_rollouts_per_job: ClassVar[int]

    def __init__(self, program: Program, batch_axes: Mapping[str, BatchAxis]) -> None:
        self.program = program
        self.batch_axes = batch_axes
        self.step_cost = count_operations(program.roots)  # operations per step and lane
        self.state_columns = {state.var.name: column for column, state in enumerate(program.states)}
        self.ring_word_count = sum(state.var.delay_steps - 1 for state in program.states)  # per rollout
        self.output_columns: dict[str, slice] = {}
        self.output_count = 0
        for name, values in program.outputs.items():
            self.output_columns[name] = slice(self.output_count, self.output_count + len(values))
            self.output_count += len(values)

    @property
    def job_capacity(self) -> int:
        """The most rollouts that one job should have, which its ring buffers may limit."""
        if not self.ring_word_count:
            return self.max_rollouts_per_job
        return min(self.max_rollouts_per_job, self._get_ring_capacity(4 * self.ring_word_count))

    @abstractmethod
    def _get_ring_capacity(self, bytes_per_rollout: int) -> int:
        """Return the number of rollouts whose ring buffers fit in the memory budget of a job."""

    @abstractmethod
    def create_job(self, weights: ArrayLike, episode_count: int, inputs: Mapping[str, ArrayLike]) -> Job:
        """Return a job at step 0. `weights` has the shape (candidate, weight)."""

    @abstractmethod
    def get_chunk_step_count(self, rollout_count: int) -> int:
        """Return the most steps that one `Job.run` should take, so that Python handles Ctrl-C promptly."""

    def get_compaction_steps(self, episode_lengths: NDArray[np.int32]) -> list[int]:
        """Return the steps at which `Job.drop_finished` saves time, if the rollouts have these `episode_lengths`."""
        return []


class Job(ABC):
    """The weights, inputs and state of a batch of rollouts of one kernel."""

    def __init__(self, kernel: Kernel, weights: ArrayLike, episode_count: int, inputs: Mapping[str, ArrayLike]) -> None:
        program = kernel.program
        self.kernel = kernel
        self.weights = np.ascontiguousarray(weights, dtype=np.float64)
        candidate_count, weight_count = self.weights.shape
        if weight_count != program.weight_count:
            raise ValueError(f"Expected {program.weight_count} weights for each candidate, not {weight_count}.")
        self.episodes = episode_count
        self.rollout_count = candidate_count * episode_count
        self.step_count = 0
        row_counts = {
            BatchAxis.CANDIDATE: candidate_count,
            BatchAxis.EPISODE: episode_count,
            BatchAxis.ROLLOUT: self.rollout_count,
            BatchAxis.JOB: 1,
            BatchAxis.STEP: 0,
        }
        self.inputs = {}
        for array in program.inputs:
            axis = kernel.batch_axes[array.name]
            values = np.ascontiguousarray(() if axis is BatchAxis.STEP else inputs[array.name], dtype=array.type)
            self.inputs[array.name] = values.reshape(row_counts[axis], array.length)

    @abstractmethod
    def run(self, step_count: int, worker_count: int = 1) -> None:
        """Run `step_count` more steps, and record their outputs. The first call starts from the initial state."""

    def restart(self, weights: ArrayLike, inputs: Mapping[str, ArrayLike]) -> Job:
        """Return a job of the same size at step 0. It may reuse the arrays of this job."""
        return self.kernel.create_job(weights, self.episodes, inputs)

    def drop_finished(self, alive: str) -> int:
        """Return the number of rollouts whose state `alive` is true. Later runs may skip the others."""
        return int(np.count_nonzero(self.get_state(alive)))

    def get_state(self, name: str) -> NDArray[Any]:
        """Return the state `name`, with the shape (rollout,)."""
        column = self.kernel.state_columns[name]
        return _reinterpret_words(self._get_state_words(column), self.kernel.program.states[column].var.type)

    def get_output(self, name: str) -> NDArray[Any]:
        """Return the output `name` of the last `run`, shaped (step, rollout, element). The next `run` overwrites it."""
        words = self._get_output_words()[:, :, self.kernel.output_columns[name]]
        return _reinterpret_words(words, self.kernel.program.outputs[name][0].type)

    @abstractmethod
    def _get_state_words(self, column: int) -> NDArray[np.int32]: ...

    @abstractmethod
    def _get_output_words(self) -> NDArray[np.int32]: ...


def _reinterpret_words(words: NDArray[np.int32], type: Type) -> NDArray[Any]:
    return words != 0 if type is BOOL else words.view(type)


class KernelEmitter(ABC):
    """Emits the loop over steps, which exits early when the state named `alive` is false in all lanes.

    A subclass sets `job`, binds the weights and inputs in `lowering.arrays`, and then calls `emit_step_loop`.
    """

    multiply_add_intrinsic: ClassVar[str]
    job: Mapping[JobField, Operand]

    def __init__(
        self, program: Program, batch_axes: Mapping[str, BatchAxis], alive: str | None, builder: IrBuilder
    ) -> None:
        roots = inline_calls(program.all_roots)
        self.program = program.replace_roots(roots)
        self.batch_axes = batch_axes
        self.alive = alive
        self.builder = builder
        self.lowering = Lowering(builder, roots, self.reserve_memory, self.multiply_add_intrinsic)

    @abstractmethod
    def reserve_memory(self, length: int, element_type: str) -> Operand:
        """Return the address of new memory for `length` elements in each lane."""

    @abstractmethod
    def load_words(self, buffer: Buffer, length: int, table: Operand) -> None:
        """Emit a copy to `buffer` from `table`, which has `length` 32-bit words for each rollout."""

    @abstractmethod
    def store_words(self, buffer: Buffer, length: int, table: Operand) -> None:
        """Emit the reverse of `load_words`."""

    @abstractmethod
    def emit_ring_address(self, index: Operand, word_count: int) -> Operand:
        """Return the address of the lanes' word `index`, of the `word_count` that each rollout has in ring buffers."""

    def emit_row_index(self, rollout: Operand, axis: BatchAxis) -> Operand:
        """Return the row of `rollout` in a table that varies by candidate, episode or rollout."""
        if axis is BatchAxis.ROLLOUT:
            return rollout
        instruction = "udiv" if axis is BatchAxis.CANDIDATE else "urem"
        return self.builder.binary(instruction, rollout, self.job[JobField.EPISODE_COUNT])

    def emit_step_loop(self) -> None:
        builder = self.builder
        lowering = self.lowering
        states = self.program.states
        step_inputs = [array for array in self.program.inputs if self.batch_axes[array.name] is BatchAxis.STEP]
        updated_states = [state for state in states if state.next is not state.var]
        top_level = lowering.blocks[None]
        state_dependent = self._find_dependents([*step_inputs, *(state.var for state in states)])
        step_dependent = self._find_dependents([*step_inputs, *(state.var for state in updated_states)])
        reloaded_weights = self._select_reloaded_weights(state_dependent)

        for array in step_inputs:
            lowering.arrays[array] = lowering.allocate_buffer(1, INT)._replace(is_varying=False)
        lowering.emit_nodes(node for node in top_level if node not in state_dependent)
        state_words = self._pack_words([state.initial for state in states])
        with builder.if_then(builder.compare("icmp ne", self.job[JobField.RESUME], i64(0))):
            self.load_words(state_words, len(states), self.job[JobField.STATE])
        for column, state in enumerate(states):
            typed_words = state_words._replace(element_type=ELEMENT_TYPES[state.var.type])
            lowering.values[state.var] = lowering.load_element(typed_words, i32(column))
        lowering.emit_nodes(node for node in top_level if node in state_dependent and node not in step_dependent)

        step_count = self.job[JobField.STEP_COUNT]
        with builder.if_then(builder.compare("icmp ne", step_count, i64(0))):
            with builder.loop(step_count, [lowering.values[state.var] for state in updated_states]) as loop:
                lowering.values.update(zip((state.var for state in updated_states), loop.carried, strict=True))
                step = builder.cast("trunc", builder.binary("add", loop.index, self.job[JobField.FIRST_STEP]), "i32")
                for array in step_inputs:
                    builder.store(step, lowering.arrays[array].pointer)
                for node in (node for node in top_level if node in step_dependent):
                    lowering.emit_nodes([*(arg for arg in node.args if arg in reloaded_weights), node])
                self._store_outputs(loop.index)
                loop.updates = self._emit_updates(updated_states, step)
                for state, update in zip(updated_states, loop.updates, strict=True):
                    if state.var.name == self.alive:
                        loop.condition = self._reduce_any(update)
            columns = {state.var: column for column, state in enumerate(states)}
            for state, update in zip(updated_states, loop.updates, strict=True):
                lowering.store_element(state_words, i32(columns[state.var]), update)
        self.store_words(state_words, len(states), self.job[JobField.STATE])

    def _select_reloaded_weights(self, state_dependent: set[Node]) -> set[Node]:
        """Return the reads of weights to repeat at each use, instead of once before the loop over steps.

        So many would be spilled anyway, and the register allocator takes seconds for hundreds of such live values.
        """
        tables = set(self.program.weights)
        reads = {node for node in self.lowering.blocks[None] if node.op is Op.READ and node.args[0] in tables}
        return reads - state_dependent if len(reads) > _MAX_HOISTED_WEIGHTS else set()

    def _emit_updates(self, states: Sequence[State], step: Operand) -> list[Operand]:
        """Return the values of `states` after `step`. A delayed state exchanges its next value with its ring buffer."""
        builder = self.builder
        word_count = sum(state.var.delay_steps - 1 for state in self.program.states)
        offset = 0
        updates = []
        for state in states:
            update = builder.broadcast(self.lowering.values[state.next])
            if length := state.var.delay_steps - 1:
                index = builder.binary("add", builder.binary("urem", step, i32(length)), i32(offset))
                address = self.emit_ring_address(builder.cast("zext", index, "i64"), word_count)
                oldest = builder.load(update.type, address)
                builder.store(update, address)
                is_filled = builder.compare("icmp uge", step, i32(length))
                update = builder.select(is_filled, oldest, self.lowering.values[state.var])
                offset += length
            updates.append(update)
        return updates

    def _find_dependents(self, sources: Sequence[Node]) -> set[Node]:
        dependents = set(sources)
        for node in sort_topologically(self.lowering.blocks[None]):
            if not dependents.isdisjoint(node.args):
                dependents.add(node)
        return dependents

    def _reduce_any(self, mask: Operand) -> Operand:
        if mask.is_varying:
            mask = self.builder.call("i32", f"llvm.vector.reduce.or.v{self.builder.width}i32", mask)
        return self.lowering.test_sign_bit(mask)

    def _store_outputs(self, step: Operand) -> None:
        builder = self.builder
        outputs = [node for values in self.program.outputs.values() for node in values]
        words_per_step = builder.binary("mul", self.job[JobField.ROLLOUT_COUNT], i64(len(outputs)))
        offset = builder.binary("mul", step, words_per_step)
        self.store_words(
            self._pack_words(outputs), len(outputs), builder.gep("i32", self.job[JobField.OUTPUTS], offset)
        )

    def _pack_words(self, nodes: Sequence[Node]) -> Buffer:
        """Return a new buffer with the values of `nodes` as 32-bit words, regardless of their types."""
        words = self.lowering.allocate_buffer(len(nodes), INT)
        for index, node in enumerate(nodes):
            self.lowering.store_element(words, i32(index), self.lowering.values[node])
        return words
