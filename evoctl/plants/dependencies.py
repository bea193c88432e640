"""Dependency analysis of a plant's traced equations: which parameters, states and inputs affect which sensors."""

import math
from collections.abc import Iterable, Mapping
from itertools import product

import numpy as np

from evoctl.graph import FLOAT, Op, Signal, Value
from evoctl.graph.node import make_var
from evoctl.graph.passes import sort_topologically
from evoctl.plants.effects import Variables
from evoctl.plants.simulation import Simulation


class DependencyGraph:
    def __init__(self, simulation: Simulation, symbolic_params: Iterable[str] = ()) -> None:
        """Trace `simulation`. Parameters not in `symbolic_params` stay floats, so equations may branch on them."""
        self._simulation = simulation
        model = simulation.model
        names = ["time", *symbolic_params, *model.states, *model.accumulators, *model.setpoints, *model.disturbances]
        variables: Variables = {name: float(param.value) for name, param in model.params.items()}
        variables |= {name: Signal(make_var(name, FLOAT)) for name in names}
        commands = {name: Signal(make_var(name, FLOAT)) for name in model.actuators}
        self._sensor_sources = _find_sources(simulation.measure(variables))
        self._next_state_sources = _find_sources(simulation.advance_states(variables | commands))
        self._initial_state_sources = _find_sources(simulation.bind_values(variables).start())

    def find_responding_sensors(self) -> list[str]:
        """Return the sensors that depend on a changing state and are not set-points."""
        setpoint_sensors = {sensor.tracks for sensor in self._simulation.model.sensors.values()}
        return [
            name
            for name, sources in self._sensor_sources.items()
            if sources & self._next_state_sources.keys() and name not in setpoint_sensors
        ]

    def find_dependencies(self, sensors: Iterable[str]) -> set[str]:
        """Return every symbolic parameter, state and input on which the readings of `sensors` transitively depend."""
        names = set[str]().union(*(self._sensor_sources[name] for name in sensors))
        while new_names := set[str]().union(*(self._next_state_sources.get(name, ()) for name in names)) - names:
            names |= new_names
        initial_sources = set[str]().union(*(self._initial_state_sources.get(name, ()) for name in names))
        return names | (initial_sources & self._simulation.model.params.keys())

    def get_turn_size(self, sensor: str) -> float | None:
        """Return the jump in `sensor`, such as 360, when a state with `wrap=True` wraps, or None if there is none."""
        simulation = self._simulation
        variables = simulation.start_at_midpoint()
        for name in (name for name, state in simulation.model.states.items() if state.wrap):
            angles = variables[name] + math.pi * np.arange(3)
            first, middle, last = (float(simulation.measure(variables | {name: angle})[sensor]) for angle in angles)
            if not math.isclose(first, last, abs_tol=1e-4) and math.isclose(middle - first, last - middle):
                return abs(last - first)
        return None

    def is_bounded(self, sensor: str, span: float) -> bool:
        """Return whether the equations keep `sensor` within `span` for any state, as when they model a wraparound."""
        simulation = self._simulation
        variables = simulation.start_at_midpoint() | dict.fromkeys(simulation.model.actuators, 0.0) | {"time": 0.0}
        state_names = self._sensor_sources[sensor] & simulation.model.states.keys()
        readings = []
        with np.errstate(all="ignore"):
            for name, offset in product(state_names, (-1e4 * span, 1e4 * span)):
                displaced = variables | {name: np.float64(variables[name] + offset)}
                readings.append(simulation.measure(displaced | simulation.advance_states(displaced))[sensor])
        return bool(readings and np.ptp(readings) <= 1.001 * span)


def _find_sources(values: Mapping[str, Value]) -> dict[str, set[str]]:
    """Return, for each of `values`, the names of the variables from which it is computed."""
    sources: dict[str, set[str]] = {}
    for name, value in values.items():
        nodes = sort_topologically([value.node]) if isinstance(value, Signal) else ()
        sources[name] = {node.name for node in nodes if node.op is Op.VAR}
    return sources
