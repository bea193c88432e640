import numpy as np
import pytest

import evoctl as ev
from evoctl.linear.linearization import find_farthest_initial_state, linearize
from evoctl.plants.builtin.rigs import Balancer, Furuta, Servo, TCLab
from tests.support.linear_plants import Heading, Mass, Tank


class Arm(ev.Plant):
    """Horizontal at its operating point, where the gravity torque has zero derivative."""

    dt = 0.005
    duration = 1.0
    angle = ev.State(range=(-1, 1))
    rate = ev.State()
    goal = ev.Setpoint((-1, 1))
    setpoint = ev.Sensor((-1, 1))
    encoder = ev.Sensor((-1, 1), tracks="setpoint")
    torque = ev.Actuator((-20, 20))

    def dynamics(self):
        return {"angle": self.rate, "rate": self.torque - 10 * np.cos(self.angle) - self.rate}

    def measure(self):
        return {"setpoint": self.goal, "encoder": self.angle}

    def cost(self):
        return abs(self.goal - self.angle)


@pytest.mark.parametrize(("plant", "poles"), [(Furuta, [-18.24, -2.04, 0, 14.64]), (Balancer, [-241, -6.52, 0, 7.44])])
def test_upright_linearization_has_published_poles(plant, poles):
    exact = type("Exact", (plant,), {"substeps": 8})().with_hardware({"params": {"all": {"spread": 0}}})
    actual = np.log(np.linalg.eigvals(linearize(exact.simulation).a[:4, :4])) / plant.dt
    np.testing.assert_allclose(np.sort(actual), poles, rtol=3e-3, atol=1e-3)


def test_operating_point_follows_setpoints():
    model = linearize(TCLab().simulation)
    assert (model.operating_point["heater1"], model.operating_point["heater2"]) == pytest.approx((45, 45), abs=1e-3)
    np.testing.assert_allclose(model.action_feedforward, np.eye(2), atol=1e-4)
    assert linearize(Tank().simulation).operating_point == pytest.approx({"level": 300, "pump": 30}, abs=1e-3)


@pytest.mark.parametrize("plant", [Arm, Heading])
def test_feedforward_moves_angle_with_setpoint(plant):
    np.testing.assert_allclose(linearize(plant().simulation).state_feedforward[:2, 0], [1, 0], atol=1e-3)


def test_periodic_states_and_setpoints_are_detected():
    assert linearize(Heading().simulation).periodic_names == {"angle", "goal"}
    assert linearize(Furuta().simulation).periodic_names == {"rod"}


def test_delays_and_lags_become_states():
    expected = {"level", "error.delayed1", "error.delayed2", "pump.lagged", "pump.last"}
    assert set(linearize(Tank().simulation).state_names) == expected


def test_sensor_delay_does_not_change_state_scales():
    delayed = Mass().with_hardware({"sensors": {"position": {"delay": 3.0}}})
    np.testing.assert_allclose(linearize(delayed.simulation).state_scales, [1, 1 / 1.9])


def test_overridden_quantization_and_dead_zone_do_not_affect_jacobian():
    coarse = Mass().with_hardware({"sensors": {"position": {"step": 0.1}}, "actuators": {"0": {"dead_zone": 1}}})
    model = linearize(coarse.simulation)
    np.testing.assert_allclose([*model.b[:, 0], *model.c[0]], [0.005, 0.1, 1, 0], atol=1e-9)


def test_initial_state_beyond_its_scale_is_reported():
    assert find_farthest_initial_state(Furuta().simulation) == ("rod", pytest.approx(np.pi))
    assert find_farthest_initial_state(Servo().simulation) is None
