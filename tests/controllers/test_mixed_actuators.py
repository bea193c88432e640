"""A plant with both a continuous and a switched actuator, from its Gymnasium interface to its exports."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import evoctl as ev
from evoctl.contract import Contract, Feature, Input, Output, check_compatible
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.errors import InputError
from evoctl.plants.spaces import create_action_decoder, create_outputs, flatten_action
from tests.support.targets import KernelTarget, build_c_target, build_python_target, record_actions, record_responses


class Chamber(ev.Plant):
    """A heater with a continuous drive, and a cooler that is off, at half power or at full power."""

    dt, duration, success_window = 1.0, 200.0, 20.0
    chatter = 0.001

    ambient = ev.Param(25.0, range=(23.0, 27.0))
    goal = ev.Setpoint((12.0, 38.0))
    temperature = ev.State(25.0)

    setpoint = ev.Sensor((10, 40))
    thermometer = ev.Sensor((10, 40), tracks="setpoint", features=["integral"])
    heater = ev.Actuator((0, 100), delay=1.0)
    cooler = ev.Actuator(levels=(0.0, 15.0, 30.0), delay=1.0)

    def dynamics(self):
        return {"temperature": (self.ambient - self.temperature + 0.4 * self.heater - self.cooler) / 30}

    def measure(self):
        return {"setpoint": self.goal, "thermometer": self.temperature}

    def cost(self):
        return abs(self.goal - self.temperature)

    def succeeded(self):
        return abs(self.goal - self.temperature) < 1.0


def compute_drives(setpoint, thermometer_error, thermometer_integral, kp=ev.Tunable(20, range=(1, 60))):
    return {"heater": kp * thermometer_error + thermometer_integral, "cooler": np.where(setpoint < 28, 30.0, 0.0)}


def make_mixed_contract(choice_count=3):
    inputs = (Input("x", -1.0, 1.0, features=(Feature("integral"),)), Input("y", -1.0, 1.0))
    outputs = (Output("mode", 0.0, choice_count - 1.0, 0.0, discrete=True), Output("u", -2.0, 2.0, 0.0))
    return Contract(inputs, outputs, 0.01)


def test_plant_has_tuple_action_space_and_applies_levels():
    plant = Chamber(ambient=25.0)
    assert plant.action_space == spaces.Tuple([spaces.Box(0, 100, ()), spaces.Discrete(3)])
    check_env(plant, skip_render_check=True)
    assert plant.action_space.contains(create_action_decoder(plant.action_space)(np.float32([[50, 2]]))[0])
    plant = plant.with_hardware({"params": {"ambient": {"value": 25.0, "spread": 0.0}}})
    plant.reset(seed=0)
    readings = [plant.step((50.0, 2))[0][1] for _ in range(31)]
    assert readings[-1] == pytest.approx(25 + (0.4 * 50 - 30) * (1 - np.exp(-1)), abs=1e-4)


def test_nested_action_space_round_trips():
    space = spaces.Dict(drive=spaces.Box(-1, 1, (2,)), modes=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(1)]))
    outputs = create_outputs(space)
    assert [output.name for output in outputs] == ["act.drive[0]", "act.drive[1]", "act.modes[0]", "act.modes[1][0]"]
    assert [output.discrete for output in outputs] == [False, False, True, True]
    (action,) = create_action_decoder(space)(np.float32([[0.5, -1, 2, 1]]))
    assert space.contains(action)
    assert flatten_action(space, action) == [0.5, -1, 2, 1]


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize(("spec", "choice_count"), [("pid", 2), ("linear", 3), ("rnn:2+previous", 3)])
def test_exports_return_valid_mixed_actions(spec, choice_count, precision, tmp_path):
    architecture = quantize_architecture(build_architecture(spec, make_mixed_contract(choice_count)), precision)
    generator = np.random.default_rng(3)
    controller = architecture.create_controller(architecture.space.sample(generator, 1)[0])
    rows = generator.uniform(-1, 1, (100, 2))
    modes, drives = record_actions(KernelTarget(controller), rows).T
    assert len(set(modes)) > 1
    assert set(modes) <= set(range(choice_count))
    assert len(set(drives)) > 10
    expected = record_responses(KernelTarget(controller), rows)
    assert record_responses(build_c_target(controller, tmp_path), rows) == expected
    assert record_responses(build_python_target(controller, tmp_path), rows) == expected


def test_switched_output_does_not_hold_integral():
    architecture = build_architecture("linear+clip+nobias", make_mixed_contract(2))
    # The inputs are x, its integral and y. The mode is at its limit, with the larger gain on the integral.
    target = KernelTarget(architecture.create_controller(np.array([0, 9, 0, 0, 0.1, 0], float)))
    modes, drives = record_actions(target, np.tile([-0.1, 0.0], (20, 1))).T
    assert (modes == 1).all()
    assert (np.diff(drives) > 0).all()


def test_contracts_with_different_output_kinds_are_incompatible():
    mixed = make_mixed_contract()
    continuous = Contract(mixed.inputs, (Output("mode", 0.0, 2.0, 0.0), mixed.outputs[1]), 0.01)
    with pytest.raises(InputError, match=r"2 continuous outputs, but .* the outputs 0 to 2, continuous"):
        check_compatible(continuous, mixed, "task")


def test_lqr_rejects_switched_actuator(workdir):
    with pytest.raises(InputError, match="switched"):
        ev.train(Chamber, controller="lqr")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("controller", "precision"), [("pid", "int16"), ("linear+clip", "float32"), (compute_drives, "int16")]
)
def test_mixed_plant_trains_and_verifies(controller, precision, workdir):
    trained = ev.train(Chamber, controller=controller, precision=precision, generations=60, workers=1)
    assert trained.mean_return > trained.constant_action_return / 4  # neither actuator alone reaches every set-point
    ev.export(trained, ["c", "python"])
    assert ev.verify(trained).ok


@pytest.mark.slow
def test_environment_with_tuple_actions_trains_with_effects(workdir):
    class Reservoir(gymnasium.Env):
        observation_space = spaces.Box(-1, 1, (1,))
        action_space = spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(2)])

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.level = self.np_random.uniform(-1, 1)
            self.step_count = 0
            return np.float32([self.level]), {}

        def step(self, action):
            assert self.action_space.contains(action)
            self.level += 0.1 * (float(action[0][0]) - action[1])
            self.step_count += 1
            return np.float32([self.level]), -abs(self.level), False, self.step_count >= 20, {}

    effects = {"act[0][0]": {"lag": 0.3}, "act[1]": {"delay": 1}}
    trained = ev.train(Reservoir, controller="linear", generations=8, workers=1, actuators=effects)
    assert trained.mean_return > trained.constant_action_return / 2
