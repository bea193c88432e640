"""Compiled controllers that Python steps, or evaluates on many rows at once, bit for bit as their exports do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.arrays import Floats
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.compiler.llvm import get_simd_width
from evoctl.contract import ACTION, OBSERVATION, RANDOM_STATE
from evoctl.controllers.controller import Controller
from evoctl.controllers.pretrained import Network
from evoctl.errors import InputError
from evoctl.graph import INT, Program, Tracer
from evoctl.graph.cache import cache_by_program

_STATUS = "status"


@cache_by_program
def compile_policy(controller: Program, width: int | None = None) -> CpuKernel:
    """Return the kernel of `controller` with all its guards, as it is exported. `width` is the number of lanes."""
    tracer = Tracer()
    (observation,) = controller.inputs
    step = tracer.embed_program(
        controller, {OBSERVATION: tracer.add_input(OBSERVATION, observation.length, observation.type)}
    )
    tracer.add_output(ACTION, step.outputs[ACTION], step.outputs[ACTION][0].type)
    tracer.add_output(_STATUS, [step.status], INT)
    return CpuKernel(tracer.build_program(), {OBSERVATION: BatchAxis.ROLLOUT}, width=width or get_simd_width())


class PolicyBatch:
    """Instances of one compiled controller, each with weights and state of its own.

    Write to `observations` and call `step`; `actions` and `statuses` then hold the results.
    """

    def __init__(self, kernel: CpuKernel, weights: ArrayLike, instances_per_row: int = 1) -> None:
        """Create `instances_per_row` instances for each row of `weights`."""
        (observation,) = kernel.program.inputs
        rows = np.array(weights, dtype=np.float64, ndmin=2)
        self.observations = np.zeros((len(rows) * instances_per_row, observation.length), observation.type)
        self._job = job = CpuJob(kernel, rows, instances_per_row, {OBSERVATION: self.observations})
        self.weights = job.weights
        job.run(0)
        self._initial_state = job.state_words[0].copy()
        job.run(1)
        self.actions: NDArray[Any] = job.get_output(ACTION)[0]
        self.statuses: NDArray[np.int32] = job.get_output(_STATUS)[0, :, 0]
        self.reset()

    def reset(self, instance: int | slice | NDArray[np.bool] = slice(None)) -> None:
        self._job.state_words[instance] = self._initial_state

    def seed(self, seed: int) -> None:
        self._job.get_state(RANDOM_STATE)[:] = seed

    def step(self) -> None:
        self._job.run(1)

    def __call__(self, observations: NDArray[np.float32]) -> NDArray[Any]:
        """Step every instance on its row of `observations`, and return `actions`."""
        self.observations[:] = observations
        self.step()
        return self.actions


def create_policy_batch(controller: Controller, instance_count: int) -> PolicyBatch:
    """Return `instance_count` instances of `controller`, as it is exported."""
    return PolicyBatch(compile_policy(controller.program), controller.weights, instance_count)


def predict_actions(controller: Controller, rows: ArrayLike) -> NDArray[Any]:
    """Return a row of actions for each of `rows`. `controller` must have no state."""
    program = controller.program
    tables = controller.get_tables()
    with np.errstate(over="ignore"):
        rows = np.array(rows, np.float32, ndmin=2, copy=None)
    if rows.shape[1:] != (len(controller.contract.inputs),):
        raise InputError(f"Give rows of {len(controller.contract.inputs)} inputs, not an array of shape {rows.shape}.")
    # Passed as inputs, the weights are read in place. As weights, they would be copied for every block of rows.
    tracer = Tracer()
    arrays = {
        array.name: tracer.add_input(array.name, array.length, array.type) for array in (*program.inputs, *tables)
    }
    actions = program.trace_step(arrays, ()).outputs[ACTION]
    tracer.add_output(ACTION, actions, actions[0].type)
    return _evaluate_rows(tracer, {table.name: values for table, values in tables.items()}, rows)


def predict_raw_outputs(network: Network, weights: Floats, inputs: Floats) -> NDArray[np.float32]:
    """Return the outputs of `network` for each row of normalized `inputs`. It compiles far faster than a controller."""
    tracer = Tracer()
    sizes = {name: values.size for name, values in network.tables.items()}
    tables = {name: tracer.add_input(name, size) for name, size in sizes.items()}
    tracer.add_output(ACTION, network.compute_scores(tables, tracer.add_input(OBSERVATION, inputs.shape[1])))
    return _evaluate_rows(
        tracer, dict(zip(sizes, np.split(weights, np.cumsum([*sizes.values()])[:-1]), strict=True)), inputs
    )


def _evaluate_rows(tracer: Tracer, tables: Mapping[str, NDArray[Any]], rows: NDArray[Any]) -> NDArray[Any]:
    job = CpuJob(
        _compile_row_kernel(tracer.build_program()), np.empty((1, 0)), len(rows), {**tables, OBSERVATION: rows}
    )
    job.run(1)
    return np.asarray(job.get_output(ACTION)[0])


@cache_by_program  # the folds of a fit often differ only in their weights
def _compile_row_kernel(program: Program) -> CpuKernel:
    axes = {array.name: BatchAxis.JOB for array in program.inputs} | {OBSERVATION: BatchAxis.EPISODE}
    return CpuKernel(program, axes, width=get_simd_width())
