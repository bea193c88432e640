"""Checks of a plant's equations before training: divergence, integration error, repeatability and mirror symmetry."""

from contextlib import suppress

import numpy as np

from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Value
from evoctl.plants.declarations import Actuator, Sensor
from evoctl.plants.effects import Variables
from evoctl.plants.model import EQUATION_NAMES, PlantModel
from evoctl.plants.simulation import Simulation
from evoctl.plants.tracing import trace_episode

_EPISODE_COUNT = 32
_STEP_COUNT = 60
_ACTION_HOLD_STEPS = 6  # random actions that change at every step would average to zero
_DIVERGENCE_THRESHOLD = 1e30
# One step of the integrator may differ from two of half the length by this fraction of a state's dispersion.
_INTEGRATION_TOLERANCE = 0.05


def check_plant(simulation: Simulation) -> None:
    """Raise InputError if the plant cannot be trained reliably."""
    model = simulation.model
    trace_episode(simulation)  # first, because tracing errors identify the user's line
    with np.errstate(all="ignore"):
        _check_magnitudes(model)
        samples = _sample_random_episodes(simulation)
        _check_repeatability(simulation, samples)
        _check_fixed_parameters(simulation, samples)
        if model.defines_method("dynamics") and not _is_integration_accurate(simulation, samples, model.substeps):
            raise _make_stiffness_error(simulation, samples)
        if model.mirror:
            _check_mirror(simulation, samples)


def _check_magnitudes(model: PlantModel) -> None:
    """Reject effects and windows so large that they must be in the wrong unit."""
    signals: dict[str, Sensor | Actuator] = {**model.sensors, **model.actuators}
    for name, signal in signals.items():
        low, high = signal.bounds if isinstance(signal, Actuator) else signal.range
        for effect in ("step", "noise", "bias", "dead_zone"):
            if (magnitude := getattr(signal, effect, 0)) > high - low:
                raise InputError(
                    f"The {effect} of '{name}', {magnitude:g}, exceeds the width of its range, {high - low:g}. "
                    "Give it in the signal's unit."
                )
    if (model.success_window or 0) > model.duration:
        raise InputError(
            f"{model.name}'s success_window={model.success_window:g} exceeds its duration={model.duration:g}. "
            "Both are in seconds."
        )


def _sample_random_episodes(simulation: Simulation) -> Variables:
    """Return the variables and the actuators' values, as arrays over all steps of episodes with random actions.

    Raise InputError if a state, a reading or the cost diverges.
    """
    model = simulation.model
    outputs = model.contract.outputs
    generator = np.random.default_rng(0)
    fractions, noise_keys = simulation.sample_episodes([generator] * _EPISODE_COUNT)
    variables = simulation.start(list(fractions.T), noise_keys)
    # Fixed parameters stay floats, on which the equations may branch.
    constants = {name: variables[name] for name in model.params if name not in simulation.sampling_ranges}
    is_alive = np.ones(_EPISODE_COUNT, bool)
    step_samples = []
    for step in range(min(_STEP_COUNT, model.horizon)):
        if step % _ACTION_HOLD_STEPS == 0:
            actions: list[Value] = [
                generator.integers(output.choice_count, size=_EPISODE_COUNT)
                if output.levels
                else generator.uniform(output.low, output.high, _EPISODE_COUNT)
                for output in outputs
            ]
            commands = {
                output.name: np.take(output.levels, action) if output.levels else action
                for output, action in zip(outputs, actions, strict=True)
            }
        values = variables | commands
        step_samples.append(
            {name: np.broadcast_to(values[name], _EPISODE_COUNT)[is_alive] for name in values.keys() - constants}
        )
        readings = simulation.measure(variables)
        # Without `DelayBuffers` a long delay is four steps, so the actions reach the plant in these short episodes.
        variables, outcome = simulation.advance(variables, actions, step)
        results = {name: variables[name] for name in [*model.states, *model.accumulators]}
        results |= readings | {"cost": outcome.reward}
        for name, value in results.items():
            if not (np.abs(np.broadcast_to(value, _EPISODE_COUNT)[is_alive]) < _DIVERGENCE_THRESHOLD).all():
                raise _make_divergence_error(simulation, constants | step_samples[0], name, step)
        is_alive &= np.logical_not(outcome.terminated)
    return constants | {name: np.concatenate([sample[name] for sample in step_samples]) for name in step_samples[0]}


def _make_divergence_error(simulation: Simulation, initial_values: Variables, name: str, step: int) -> InputError:
    model = simulation.model
    if (
        step
        and model.defines_method("dynamics")
        and not _is_integration_accurate(simulation, initial_values, model.substeps)
    ):
        return _make_stiffness_error(simulation, initial_values)
    return InputError(
        f"{model.name} diverges: under random actions, '{name}' exceeds {_DIVERGENCE_THRESHOLD:g} or is NaN after "
        f"{(step + 1) * model.dt:g} s. Look for a wrong sign, a division by zero or the root of a negative "
        "number; give the state `limits`; or let failed() end such episodes."
    )


def _is_integration_accurate(simulation: Simulation, samples: Variables, substeps: int) -> bool:
    """Return whether doubling `substeps` leaves the next states of `samples` within the tolerance."""
    coarse, fine = (simulation.with_substeps(count).advance_states(samples) for count in (substeps, 2 * substeps))
    for name, reference in fine.items():
        error = np.abs(coarse[name] - reference)
        if simulation.model.states[name].wrap:
            error = np.minimum(error, 2 * np.pi - error)
        # Medians are robust to discontinuities, and to the last steps of a diverging episode.
        dispersion = np.median(np.abs(reference - np.median(reference)))
        if not np.median(error) <= _INTEGRATION_TOLERANCE * (dispersion + 1e-9):
            return False
    return True


def _make_stiffness_error(simulation: Simulation, samples: Variables) -> InputError:
    model = simulation.model
    initial_values = {name: values[:_EPISODE_COUNT] if np.ndim(values) else values for name, values in samples.items()}
    counts = (model.substeps * 2**exponent for exponent in range(1, 10))
    required_substeps = next(
        (count for count in counts if _is_integration_accurate(simulation, initial_values, count)), None
    )
    hint = f"Set substeps = {required_substeps}." if required_substeps else "Check its time constants and their units."
    return InputError(
        f"{model.name} is too fast for its dt: RK4 integration with dt={model.dt:g} and substeps={model.substeps} "
        f"exceeds the {_INTEGRATION_TOLERANCE:.0%} error tolerance. {hint}"
    )


def _evaluate_equations(simulation: Simulation, values: Variables) -> dict[str, Value]:
    """Return the next states, the true readings, the cost and the termination conditions at `values`."""
    equations = simulation.bind_values(values)
    objective = {"cost()": equations.cost(), "failed()": equations.failed(), "reached()": equations.reached()}
    return simulation.advance_states(values) | simulation.measure(values) | objective


def _check_repeatability(simulation: Simulation, samples: Variables) -> None:
    """Reject equations that call a random generator, whose result would become a constant of the trace."""
    first_results = _evaluate_equations(simulation, samples)
    second_results = _evaluate_equations(Simulation(simulation.model), samples)  # a new simulation traces again
    for name, value in first_results.items():
        if not np.array_equal(value, second_results[name], equal_nan=True):
            raise InputError(
                f"{simulation.model.name}'s equations return a different '{name}' on each call, and np.random cannot "
                "be compiled. For randomness, declare a Param's spread, a Disturbance or a Sensor's noise."
            )


def _check_fixed_parameters(simulation: Simulation, samples: Variables) -> None:
    """Reject equations that depend on the semantics of Python floats and booleans, for which `~True` is -2."""
    model = simulation.model
    fixed_params = [name for name in model.params if name not in simulation.sampling_ranges]
    if not fixed_params:
        return
    with_floats = simulation.bind_values(samples)
    with_arrays = simulation.bind_values(samples | {name: np.array([samples[name]]) for name in fixed_params})
    for method in filter(model.defines_method, EQUATION_NAMES):
        is_consistent = True
        with suppress(Exception):  # a method may use a float in ways that a sampled parameter does not support
            actual, expected = (getattr(equations, method)() for equations in (with_floats, with_arrays))
            is_mapping = isinstance(actual, dict)
            pairs = zip(actual.values(), expected.values(), strict=True) if is_mapping else [(actual, expected)]
            is_consistent = all(np.allclose(*pair, equal_nan=True) for pair in pairs)
        if not is_consistent:
            raise InputError(
                f"{model.name}.{method}() would change if its fixed parameters were sampled. On Python booleans "
                "`~` returns -1 or -2, so write np.logical_not(self.a > 0); and add comparisons as 1.0 * (self.a > 0)."
            )


def _check_mirror(simulation: Simulation, samples: Variables) -> None:
    model = simulation.model
    signal_names = [*model.states, *model.setpoints, *model.disturbances, *model.sensors, *model.actuators]
    signal_names += model.accumulators
    for name in model.mirror:
        if name not in signal_names:
            raise make_unknown_name_error(f"name in {model.name}.mirror:", name, signal_names)
    for name, actuator in model.actuators.items():
        commands = list(actuator.range or actuator.levels)
        if name in model.mirror and commands != [-command for command in reversed(commands)]:
            raise InputError(f"{model.name}.mirror names '{name}', whose values {commands} are not symmetric about 0.")

    def mirror_values(values: Variables) -> Variables:
        return {name: -value if name in model.mirror else value for name, value in values.items()}

    expected = mirror_values(_evaluate_equations(simulation, samples))
    actual = _evaluate_equations(simulation, mirror_values(samples))
    for name, value in expected.items():
        if not np.isclose(actual[name], value, rtol=1e-6, atol=1e-9).mean() > 0.95:
            requirement = "change sign" if name in model.mirror else "be unchanged"
            raise InputError(
                f"{model.name}.mirror does not hold: in the mirror image '{name}' should {requirement}. "
                "List every state, set-point, disturbance, sensor and actuator that changes sign, or remove `mirror`."
            )
