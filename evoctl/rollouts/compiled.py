"""The training backend: the plant and the controller fused into one loop of machine code, in float32."""

import functools
import threading
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from evoctl.arrays import Floats
from evoctl.compiler.cpu import CpuKernel
from evoctl.compiler.cuda import CudaKernel
from evoctl.compiler.kernel import BatchAxis, Job
from evoctl.contract import ACTION, OBSERVATION
from evoctl.controllers.inputs import remove_input_guards
from evoctl.graph import Array, Program, Tracer, where
from evoctl.graph.cache import cache_by_program
from evoctl.plants.tracing import (
    ALIVE,
    KEY,
    LIVE_STEPS,
    NEEDS_INPUT_GUARDS,
    RESETS_CONTROLLER,
    RETURN,
    SAMPLES,
    SCORE,
    STEP,
    SUCCESS,
)
from evoctl.rollouts.base import NO_DEADLINE, Deadline, Episodes, EpisodeSamples, RolloutResult, concatenate_results

LOOP_INPUTS = {SAMPLES: BatchAxis.EPISODE, KEY: BatchAxis.EPISODE, STEP: BatchAxis.STEP}
CONTROLLER_PREFIX = "controller_"  # of the controller's weights and states in a closed loop

# Jobs are reused by the next generation, which saves allocating their buffers.
_MAX_CACHED_JOBS = 4
_MAX_CACHED_WEIGHT_BYTES = 2**20
_MAX_CACHED_RING_BYTES = 2**28
_DISCARDED_OUTPUT_COUNT = 16  # of a newly seeded generator, so that consecutive seeds are uncorrelated


class CompiledBackend:
    """A RolloutBackend for `episode`, a Program from `optimize_episode`. `width` is the number of SIMD lanes."""

    def __init__(
        self, episode: Program, horizon: int, worker_count: int, *, width: int | None = None, device: str = "cpu"
    ) -> None:
        self.worker_count = worker_count
        self._episode = episode
        self._horizon = horizon
        self._width = width
        self._device = device
        self._sample_count = next(array.length for array in episode.inputs if array.name == SAMPLES)
        self._loops: dict[int, _ClosedLoop] = {}  # by the id of the controller, which each loop keeps alive

    def get_kernel(self, controller: Program) -> CpuKernel | CudaKernel:
        """Return the machine code of the closed loop with `controller`, which is compiled on the first call."""
        return self._get_loop(controller).kernel

    def run(
        self,
        controller: Program,
        weights: Floats,
        episodes: Episodes,
        *,
        record: bool = False,
        deadline: Deadline = NO_DEADLINE,
    ) -> RolloutResult:
        if record:
            raise ValueError("The training kernel records no trajectories. Use the reference backend.")
        loop = self._get_loop(controller)
        fractions, noise_keys = episodes.samples or sample_latin_hypercube(episodes, self._sample_count)
        # A Program has no empty inputs, so a plant that samples nothing reads one unused column.
        samples = fractions if fractions.size else np.zeros(episodes.count)
        horizon = episodes.max_steps or self._horizon
        capacity = loop.kernel.job_capacity
        batch_size = max(1, capacity // episodes.count)
        results = []
        for first in range(0, len(weights), batch_size):
            for first_episode in range(0, episodes.count, capacity):
                rows = slice(first_episode, first_episode + capacity)
                keys = noise_keys[rows]
                inputs: dict[str, ArrayLike] = {SAMPLES: samples[rows], KEY: keys}
                results.append(
                    loop.run(weights[first : first + batch_size], len(keys), inputs, horizon, self.worker_count)
                )
        return results[0] if len(results) == 1 else concatenate_results(results, (len(weights), episodes.count))

    def close(self) -> None:
        self._loops.clear()

    def _get_loop(self, controller: Program) -> _ClosedLoop:
        if id(controller) not in self._loops:
            kernel = (
                CudaKernel(build_training_loop(self._episode, controller), LOOP_INPUTS, alive=ALIVE)
                if self._device == "cuda"
                else _compile_for_cpu(self._episode, controller, self._width)
            )
            self._loops[id(controller)] = _ClosedLoop(controller, kernel)
        return self._loops[id(controller)]


class _ClosedLoop:
    """One controller's kernel, and its recent jobs with the steps at which compacting their lanes paid off."""

    def __init__(self, controller: Program, kernel: CpuKernel | CudaKernel) -> None:
        self.controller = controller
        self.kernel = kernel
        self._cached_jobs: dict[tuple[int, int], tuple[Job, list[int]]] = {}

    def run(
        self, weights: Floats, episode_count: int, inputs: Mapping[str, ArrayLike], horizon: int, worker_count: int
    ) -> RolloutResult:
        kernel = self.kernel
        shape = (len(weights), episode_count)
        if shape in self._cached_jobs:
            job, compaction_steps = self._cached_jobs.pop(shape)
            job = job.restart(weights, inputs)
        else:
            copied_inputs = {name: np.array(values) for name, values in inputs.items()}
            job = kernel.create_job(weights.copy(), episode_count, copied_inputs)
            compaction_steps = []

        can_terminate = ALIVE in kernel.state_columns
        running_count = job.rollout_count
        while running_count and job.step_count < horizon:
            end_step = next((step for step in compaction_steps if job.step_count < step < horizon), horizon)
            job.run(min(kernel.get_chunk_step_count(running_count), end_step - job.step_count), worker_count)
            if can_terminate and job.step_count < horizon:
                running_count = job.drop_finished(ALIVE)

        step_count = job.rollout_count * horizon
        if can_terminate:
            lengths = job.get_state(LIVE_STEPS)
            step_count = int(lengths.sum())
            compaction_steps = kernel.get_compaction_steps(lengths)
        successes = job.get_state(SUCCESS).reshape(shape) if SUCCESS in kernel.state_columns else None
        if len(self._cached_jobs) >= _MAX_CACHED_JOBS:
            self._cached_jobs.clear()
        ring_bytes = 4 * kernel.ring_word_count * job.rollout_count
        if job.weights.nbytes <= _MAX_CACHED_WEIGHT_BYTES and ring_bytes <= _MAX_CACHED_RING_BYTES:
            self._cached_jobs[shape] = job, compaction_steps
        scores = job.get_state(SCORE).astype(np.float64).reshape(shape) if SCORE in kernel.state_columns else None
        returns = job.get_state(RETURN).astype(np.float64).reshape(shape)
        return RolloutResult(returns, step_count, successes).with_scores(scores)


@cache_by_program
def _compile_for_cpu(episode: Program, controller: Program, width: int | None) -> CpuKernel:
    return CpuKernel(build_training_loop(episode, controller), LOOP_INPUTS, alive=ALIVE, width=width)


def build_training_loop(episode: Program, controller: Program, *, with_outputs: bool = False) -> Program:
    """Return the result of `close_loop`, without the controller's input guards unless `episode` needs them."""
    if NEEDS_INPUT_GUARDS not in episode.outputs:
        controller = remove_input_guards(controller)
    return close_loop(episode, controller, with_outputs=with_outputs)


def close_loop(episode: Program, controller: Program, *, with_outputs: bool = False) -> Program:
    """Return one step of `episode` under `controller`. `with_outputs` adds the readings and the actions as outputs."""
    tracer = Tracer()
    (action_input,) = (array for array in episode.inputs if array.name == ACTION)
    plant_inputs = {
        array.name: tracer.add_input(array.name, array.length, array.type)
        for array in episode.inputs
        if array is not action_input
    }
    weights = tracer.adopt_weights(controller, prefix=CONTROLLER_PREFIX)
    plant_state = tracer.adopt_state(episode, plant_inputs)
    controller_state = tracer.adopt_state(controller, weights, prefix=CONTROLLER_PREFIX)

    # Readings depend on the state alone, and common subexpressions of the two plant steps are merged.
    zero_action = Array.from_values([0] * action_input.length, action_input.type)
    plant_outputs = episode.trace_step(plant_inputs | {ACTION: zero_action}, plant_state).outputs
    readings = plant_outputs[OBSERVATION]
    engaged_state = controller_state
    if RESETS_CONTROLLER in plant_outputs:
        (is_reset,) = plant_outputs[RESETS_CONTROLLER]
        pairs = zip(controller.trace_initial_state(weights), controller_state, strict=True)
        engaged_state = [where(is_reset, initial, state) for initial, state in pairs]
    controller_step = controller.trace_step(weights | {OBSERVATION: Array.from_values(readings)}, engaged_state)
    actions = controller_step.outputs[ACTION]
    plant_step = episode.trace_step(plant_inputs | {ACTION: Array.from_values(actions)}, plant_state)
    tracer.set_next_states([*plant_state, *controller_state], [*plant_step.state, *controller_step.state])
    if with_outputs:
        tracer.add_output(OBSERVATION, readings)
        tracer.add_output(ACTION, actions, action_input.type)
    return tracer.build_program()


def sample_latin_hypercube(episodes: Episodes, sample_count: int) -> EpisodeSamples:
    """Return `sample_count` fractions for each of `episodes`. Stratified ranges lower the variance of a mean."""
    samples = _sample_batch(episodes.seed, episodes.count, sample_count)
    batches = {(episode.first_seed, episode.batch_size) for episode in episodes.replayed}
    earlier_samples = {batch: _sample_batch(*batch, sample_count) for batch in batches}
    for index, (first_seed, batch_size, offset) in enumerate(episodes.replayed, -len(episodes.replayed)):
        source = earlier_samples[first_seed, batch_size]
        samples.fractions[index] = source.fractions[offset]
        samples.noise_keys[index] = source.noise_keys[offset]
    return samples


def _sample_batch(seed: int, episode_count: int, sample_count: int) -> EpisodeSamples:
    generator = _get_generator(threading.get_ident())
    bits = generator.bit_generator
    bits.state = {"bit_generator": "SFC64", "state": {"state": [seed] * 3 + [1]}, "has_uint32": 0, "uinteger": 0}
    noise_keys = bits.random_raw(_DISCARDED_OUTPUT_COUNT + episode_count)[_DISCARDED_OUTPUT_COUNT:].astype(np.uint32)
    sort_keys, offsets = generator.random((2, episode_count, sample_count))
    return EpisodeSamples((sort_keys.argsort(axis=0) + offsets) / episode_count, noise_keys)


@functools.lru_cache(64)
def _get_generator(thread_id: int) -> np.random.Generator:
    """Return the thread's generator, to be reseeded: creating one takes as long as thousands of steps."""
    return np.random.Generator(np.random.SFC64(0))
