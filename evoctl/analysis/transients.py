"""The transients of a Plant's episodes: the intervals between its set-point changes and its disturbances."""

import numpy as np

from evoctl.analysis.metrics import Transients
from evoctl.graph.random import Noise
from evoctl.plants.simulation import Simulation
from evoctl.plants.step_response import MIN_LOAD_FRACTION
from evoctl.rollouts.base import EpisodeSamples


def find_transients(
    simulation: Simulation, samples: EpisodeSamples, step_count: int, *, starts_at_rest: bool
) -> tuple[Transients, Transients]:
    """Return the transients that follow the start or a step of the set-points, and those that follow a disturbance.

    They cover the first `step_count` steps of the episodes `samples`. If a plant `starts_at_rest`, with no error, and
    is then disturbed, its start is no transient.
    """
    model = simulation.model
    shape = (step_count, len(samples.noise_keys))
    variables = simulation.start(list(samples.fractions.T), samples.noise_keys)
    noise = Noise(samples.noise_keys)
    is_setpoint_event = np.zeros(shape, bool)
    is_step = np.ones(shape, bool)
    for name, setpoint in model.setpoints.items():
        first_steps = np.arange(0, step_count, model.count_steps(setpoint.hold or model.duration))
        is_setpoint_event[first_steps] = True
        is_step[first_steps] &= simulation.scenario.get_segment(variables, noise, name, first_steps[:, None]).is_step

    is_disturbance_event = np.zeros(shape, bool)
    if model.disturbances:
        signals = variables | simulation.scenario.compute_signals(variables, noise, np.arange(step_count)[:, None])
        for name, disturbance in model.disturbances.items():
            edges = np.diff(np.broadcast_to(signals[name] != 0, shape).astype(np.int8), axis=0, prepend=0)
            length = model.count_steps(disturbance.lasts or model.duration)
            is_load = length >= MIN_LOAD_FRACTION * simulation.scenario.segment_steps
            is_disturbance_event |= edges != 0 if is_load else edges > 0
    is_setpoint_event[0] = bool(model.setpoints) or not (starts_at_rest and is_disturbance_event.any())
    return (
        Transients.from_events(is_setpoint_event & is_step, is_setpoint_event | is_disturbance_event),
        Transients.from_events(is_disturbance_event & ~is_setpoint_event, is_setpoint_event),
    )
