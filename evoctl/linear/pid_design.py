"""What a PID takes from a plant's equations: its operating point."""

import functools

from evoctl.contract import get_nominal_range
from evoctl.controllers.families.pid import PidOperatingPoint, get_bias
from evoctl.errors import EvoctlError
from evoctl.linear.linearization import compute_equilibrium_readings
from evoctl.linear.lqr import get_linear_model
from evoctl.plants.simulation import Simulation

# A smaller difference from the PID's default is within the error of the search for the operating point.
_READING_TOLERANCE = 1e-4  # of the sensor's range
_ACTION_TOLERANCE = 1e-2  # of half the actuator's range


@functools.lru_cache(maxsize=8)
def find_pid_operating_point(simulation: Simulation) -> PidOperatingPoint:
    """Return the references and biases for the plant of `simulation`, or the defaults if it has no equilibrium."""
    contract = simulation.model.contract
    try:
        model = get_linear_model(simulation)
        readings = model.equilibrium_readings.tolist()
        actions = [model.operating_point[name] for name in simulation.model.actuators]
    except EvoctlError:  # a plant with switched actuators or long delays can still have an equilibrium
        actions = []
        try:
            readings = compute_equilibrium_readings(simulation)
        except EvoctlError:
            return PidOperatingPoint()
    references = {
        index: readings[index]
        for index in contract.measured_indices
        if (input := contract.inputs[index]).tracks is None
        and abs(readings[index]) > _READING_TOLERANCE * (input.high - input.low)
    }
    biases = {
        index: action
        for index, action in enumerate(actions)
        if abs(action - get_bias(contract, index)) > _ACTION_TOLERANCE * get_nominal_range(contract.outputs[index])[1]
    }
    return PidOperatingPoint(references, biases)
