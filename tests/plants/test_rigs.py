"""The laboratory plants against the poles and gains that follow from their published constants."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from evoctl.plants.builtin.rigs import Balancer, Furuta, Servo, TCLab

PLANT_CLASSES = [Furuta, Balancer, Servo, TCLab]


def linearize(plant_class, **operating_point):
    """Return the Jacobians A and B of the dynamics at `operating_point`, with nominal parameters."""
    simulation = plant_class().simulation
    values = dict.fromkeys([*simulation.model.states, *simulation.model.actuators, *simulation.model.disturbances], 0.0)
    values |= {name: param.value for name, param in simulation.model.params.items()} | operating_point

    def compute_derivatives(name, offset):
        return np.array(list(simulation.bind_values(values | {name: values[name] + offset}).dynamics().values()))

    state_names = simulation.bind_values(values).dynamics()
    jacobian = np.transpose(
        [
            (compute_derivatives(name, 1e-6) - compute_derivatives(name, -1e-6)) / 2e-6
            for name in [*state_names, *simulation.model.actuators]
        ]
    )
    return jacobian[:, : len(state_names)], jacobian[:, len(state_names) :]


def compute_poles(matrix):
    return np.sort(np.linalg.eigvals(matrix).real)


def test_furuta_poles_and_input_gains_match_published_model():
    a, b = linearize(Furuta)
    np.testing.assert_allclose(compute_poles(a), [-18.24, -2.04, 0, 14.64], atol=0.01)
    np.testing.assert_allclose(b.ravel(), [0, 0, 49.7, 49.1], atol=0.05)


def test_undamped_furuta_conserves_energy():
    plant = Furuta(motor_constant=0.0).with_hardware({"params": {"all": {"spread": 0}}})
    simulation = plant.simulation
    values = {name: param.value for name, param in simulation.model.params.items()}
    values |= {"arm_damping": 0, "rod_damping": 0, "volts": 0, "arm": 0, "rod": 1, "arm_rate": 3, "rod_rate": -2}

    def compute_energy(rod, arm_rate, rod_rate, **_):
        m = 0.024
        r = 0.085
        half_length = 0.129 / 2
        arm_energy = (0.095 * r**2 / 12 + m * r**2 + m * (half_length * np.sin(rod)) ** 2) * arm_rate**2 / 2
        coupling_energy = -m * half_length * r * np.cos(rod) * arm_rate * rod_rate
        rod_energy = 2 / 3 * m * (half_length * rod_rate) ** 2
        potential_energy = m * 9.81 * half_length * np.cos(rod)
        return arm_energy + coupling_energy + rod_energy + potential_energy

    initial_energy = compute_energy(**values)
    for _ in range(500):
        values |= simulation.advance_states(values)
    assert compute_energy(**values) == pytest.approx(initial_energy, rel=1e-4)


def test_balancer_poles_match_published_model():
    np.testing.assert_allclose(compute_poles(linearize(Balancer)[0]), [-241, -6.52, 0, 7.44], rtol=3e-3, atol=1e-6)


def test_servo_time_constant_and_gain_match_published_model():
    a, b = linearize(Servo)
    assert (-1 / a[1, 1], -b[1, 0] / a[1, 1]) == pytest.approx((0.0254, 1.53))


def test_tclab_dc_gain_and_setpoints_match_published_model():
    a, b = linearize(TCLab)
    dc_gain = -np.linalg.solve(a, b)[2:]
    np.testing.assert_allclose(dc_gain[:, 0], [0.60, 0.10], atol=0.005)
    simulation = TCLab().simulation
    nominal_values = {name: param.value for name, param in simulation.model.params.items()}
    readings = simulation.measure(nominal_values | {"heat1": 30, "heat2": 65, "probe1": 0, "probe2": 0})
    np.testing.assert_allclose([readings["setpoint1"], readings["setpoint2"]], 21 + dc_gain @ [30, 65])


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|alternative render modes)")
@pytest.mark.parametrize("plant_class", PLANT_CLASSES)
def test_plant_is_gymnasium_environment_with_delay(plant_class):
    check_env(plant_class())
    assert all(actuator.delay >= plant_class.dt for actuator in plant_class().simulation.model.actuators.values())
