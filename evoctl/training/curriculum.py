"""Easier versions of a plant, on which a trial starts if an earlier one found the plant itself too hard."""

import functools
from dataclasses import replace

from evoctl.graph import Interval
from evoctl.plants.declarations import Disturbance, Param, State
from evoctl.plants.model import PlantModel
from evoctl.plants.overrides import PlantOverrides
from evoctl.plants.simulation import Simulation

DIFFICULTIES = (0.25, 0.5, 0.75)  # in the order of training; 1 is the plant itself


def has_easier_version(model: PlantModel) -> bool:
    has_effects = any(sensor.delay or sensor.noise or sensor.bias for sensor in model.sensors.values()) or any(
        actuator.delay or actuator.lag for actuator in model.actuators.values()
    )
    declarations: list[Param | State] = [*model.params.values(), *model.states.values()]
    has_ranges = any(declaration.sampling_range for declaration in declarations)
    return bool(has_effects or has_ranges or model.disturbances)


@functools.lru_cache(maxsize=len(DIFFICULTIES))
def create_easier_simulation(simulation: Simulation, difficulty: float) -> Simulation:
    """Return `simulation` with its delays, lags, sensor errors, disturbances and ranges times `difficulty`."""
    model = simulation.model
    declarations = dict(model.declarations)
    for name, declaration in declarations.items():
        if isinstance(declaration, State | Disturbance) and declaration.std:
            declarations[name] = replace(declaration, std=difficulty * declaration.std)
        elif isinstance(declaration, State) and declaration.range:
            declarations[name] = replace(declaration, range=_narrow_range(declaration.range, difficulty))
        elif isinstance(declaration, Disturbance) and declaration.range:
            low, high = declaration.range
            declarations[name] = replace(declaration, range=(difficulty * low, difficulty * high))

    def scale_delay(delay: float) -> float:
        return int(difficulty * round(delay / model.dt, 6)) * model.dt  # a switched actuator needs whole steps

    overrides: PlantOverrides = {
        "params": {
            name: {"range": _narrow_range(param.sampling_range, difficulty)}
            for name, param in model.params.items()
            if param.sampling_range
        },
        "sensors": {
            name: {
                "delay": scale_delay(sensor.delay),
                "noise": difficulty * sensor.noise,
                "bias": difficulty * sensor.bias,
            }
            for name, sensor in model.sensors.items()
        },
        "actuators": {
            name: {"delay": scale_delay(actuator.delay), "lag": difficulty * actuator.lag}
            for name, actuator in model.actuators.items()
        },
    }
    return Simulation(replace(model, declarations=declarations).with_overrides(overrides))


def _narrow_range(bounds: Interval, factor: float) -> Interval:
    center = sum(bounds) / 2
    return center + factor * (bounds[0] - center), center + factor * (bounds[1] - center)
