"""User-defined plants: integration, episode rules, overrides and error messages."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import evoctl as ev
from evoctl.plants.builtin import PLANTS
from evoctl.plants.float64 import Float64Tracer
from evoctl.plants.model_checks import check_plant
from evoctl.plants.simulation import Simulation
from evoctl.rollouts import reference
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task


class DampedPendulum(ev.Plant):
    dt = 0.05
    duration = 2.0
    damping = ev.Param(0.3)
    angle = ev.State(range=(-1, 1))
    speed = ev.State()
    reading = ev.Sensor((-1, 1))
    torque = ev.Actuator((-1, 1))
    mirror = ("angle", "speed", "reading", "torque")

    def dynamics(self):
        return {"angle": self.speed, "speed": self.torque - 9 * np.sin(self.angle) - self.damping * self.speed}

    def measure(self):
        return {"reading": self.angle}

    def cost(self):
        return self.angle**2


def create_variant(**overrides):
    return type("DampedPendulum", (DampedPendulum,), overrides)


@pytest.mark.parametrize(("substeps", "tolerance"), [(1, 1e-4), (4, 3e-7)])
def test_integration_agrees_with_scipy(substeps, tolerance):
    plant = create_variant(substeps=substeps)(damping=0.5)
    initial_angle = plant.reset(seed=0)[0][0]
    actual = [plant.step([0.5])[0][0] for _ in range(40)]

    def compute_derivatives(_, x):
        return x[1], 0.5 - 9 * math.sin(x[0]) - 0.5 * x[1]

    expected = solve_ivp(
        compute_derivatives, (0, 2.1), [initial_angle, 0], t_eval=0.05 * np.arange(1, 41), rtol=1e-11, atol=1e-12
    ).y[0]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_chatter_cost_applies_by_default():
    plant = create_variant(cost=lambda self: 0.0)()
    plant.reset(seed=0)
    assert [plant.step([torque])[1] for torque in (1, 1, -1)] == pytest.approx([-0.1, 0, -0.4])


def test_failure_is_penalized_for_remaining_steps():
    plant = create_variant(cost=lambda self: 1.0, failed=lambda self: self.time > 0.01)()
    plant.reset(seed=0)
    rewards, terminated = zip(*(plant.step([0])[1:3] for _ in range(2)), strict=True)
    assert terminated == (False, True)
    assert sum(rewards) < -40


@pytest.mark.parametrize(("violation_time", "is_success"), [(1.0, True), (1.45, True), (1.5, False), (1.95, False)])
def test_success_must_hold_throughout_success_window(violation_time, is_success):
    plant = create_variant(success_window=0.5, succeeded=lambda self: abs(self.time - violation_time) > 0.01)()
    plant.reset(seed=0)
    *_, (_, _, _, truncated, info) = (plant.step([0]) for _ in range(40))
    assert (truncated, info) == (True, {"is_success": is_success})


def test_numpy_reductions_and_matrices_do_not_mix_episodes(workdir):
    def dynamics(self):
        derivatives = np.array([[0, 1, 0], [0, -self.damping, 1]]) @ np.array([self.angle, self.speed, self.torque])
        return {"angle": derivatives[0], "speed": np.sum([derivatives[1], -9 * np.sin(self.angle)])}

    def cost(self):
        return np.where(~(self.angle > 9), np.linalg.norm([self.angle, 0.0]) ** 2, 100.0)

    run = ev.train(DampedPendulum, controller="linear", generations=1)
    for episode_count in (1, 20):
        expected = ev.evaluate(run, episodes=episode_count)
        actual = ev.evaluate(run, episodes=episode_count, task=create_variant(dynamics=dynamics, cost=cost))
        assert (actual.mean_return, actual.std_return) == pytest.approx((expected.mean_return, expected.std_return))


def test_assigned_parameter_is_stored_in_run(workdir):
    plant = DampedPendulum()
    plant.reset(seed=0)
    plant.damping = np.float32(4)
    assert (plant.damping, DampedPendulum().damping) == (4, 0.3)
    run = ev.train(plant, controller="linear", generations=1)
    assert run.mean_return == ev.train(DampedPendulum(damping=4), controller="linear", generations=1).mean_return
    assert ev.evaluate(run.run, task=DampedPendulum) == ev.evaluate(run)
    with pytest.raises(ev.InputError, match=r"trained for a period of 0\.05 s"):
        ev.evaluate(run, task=create_variant(dt=0.1))


def test_deterministic_plant_with_cost_keeps_training_after_first_success(workdir):
    deterministic_plant = create_variant(angle=ev.State(1.0), succeeded=lambda self: abs(self.angle) < 2)
    short_run, long_run = (
        ev.train(deterministic_plant, controller="linear", generations=count, stress=False) for count in (1, 20)
    )
    assert short_run.solved
    assert long_run.mean_return > short_run.mean_return


def test_fixed_parameter_is_python_float():
    def dynamics(self):
        return {"angle": self.speed, "speed": self.torque - math.sqrt(self.damping) * self.angle}

    assert load_task(create_variant(dynamics=dynamics)).is_compiled


def test_plant_can_be_pickled_after_reset():
    plant = DampedPendulum(damping=0.5)
    plant.reset(seed=0)
    assert pickle.loads(pickle.dumps(plant)).step([0.5])[1] == plant.step([0.5])[1]


def test_evaluation_is_independent_of_batch_size(workdir, monkeypatch):
    run = ev.train(
        create_variant(succeeded=lambda self: self.angle > 0), controller="linear", generations=1, max_steps=9
    )
    single_batch = ev.evaluate(run, episodes=7)
    monkeypatch.setattr(reference, "_MAX_BATCH_SIZE", 3)
    small_batches = ev.evaluate(run, episodes=7)
    assert (small_batches.mean_return, small_batches.success_rate) == pytest.approx(
        (single_batch.mean_return, single_batch.success_rate)
    )


def test_building_model_does_not_modify_plant():
    plant = create_variant(dt=np.float64(0.05), substeps=2.0)()
    model = plant.simulation.model
    assert list(vars(plant)) == ["simulation"]
    assert (type(model.dt), type(model.substeps)) == (float, int)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.dt = 0.1


def test_simulation_runs_replaced_equations():
    model = DampedPendulum().simulation.model
    equations = {**model.equations, "dynamics": lambda values: {"angle": 2 * values["torque"]}}
    simulation = Simulation(dataclasses.replace(model, equations=equations))
    assert simulation.advance_states({"angle": 1.0, "torque": 0.5}) == pytest.approx({"angle": 1.05})


def test_methods_and_mirror_property_can_read_declarations():
    plant = create_variant(
        mirror=property(lambda self: [*self.simulation.states, *self.simulation.sensors, "torque"]),
        measure=lambda self: dict.fromkeys(self.simulation.sensors, self.angle),
    )()
    check_plant(plant.simulation)
    assert plant.mirror == list(plant.simulation.model.mirror) == ["angle", "speed", "reading", "torque"]


def compute_cost_with_branch(self):
    return 1.0 if self.angle > 0 else 2.0


def compute_cost_with_math(self):
    return math.sin(self.angle)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cost": compute_cost_with_branch}, r"(?s)np\.where.*test_plant.py, line \d+: return 1.0 if self.angle > 0"),
        ({"cost": compute_cost_with_math}, r"(?s)np\.sin\(x\).*test_plant.py, line \d+: return math.sin"),
        ({"damping": ev.Param(400.0)}, r"too fast for its dt.*Set substeps = \d+"),
        ({"dynamics": lambda self: {"angle": np.sqrt(self.torque)}}, "diverges.*'angle'"),
        ({"mirror": ("angle", "reading", "torque")}, "mirror does not hold.*'angle'"),
        ({"cost": lambda self: (self.angle - 0.2) ** 2}, r"mirror does not hold.*cost\(\)"),
        ({"mirror": ("angel",)}, "Did you mean 'angle'"),
        ({"dynamics": lambda self: {"sped": 1.0}}, "Did you mean 'speed'"),
        ({"dynamics": lambda self: [1.0, 2.0]}, "must return a dict"),
        ({"measure": lambda self: {}}, "no value for the sensor 'reading'"),
        ({"cost": lambda self: self.reading}, "sensor 'reading' has no value here"),
        ({"cost": lambda self: None}, "needs a `return`"),
        ({"failed": lambda self: None}, r"failed\(\) must `return` a comparison"),
        ({"succeeded": lambda self: self.angle}, r"succeeded\(\) must `return` a comparison"),
        ({"failed": lambda self: self.angle > 1 | self.speed > 1}, "brackets around each comparison"),
        ({"sucess_window": 1.0}, "Did you mean 'success_window'"),
        ({"extra": (ev.State(),)}, "Remove the comma"),
        ({"torque": ev.Actuator((-1, 1), step=1024)}, "exceeds the width of its range"),
        ({"torque": (ev.Actuator((-1, 1)),)}, "Remove the comma"),
        ({"cost": lambda self, x, u: x}, r"cost\(\) must take self and nothing else"),
        ({"measure": lambda self: {"reading": self.angle + np.random.normal()}}, "a different 'reading' on each call"),
        ({"dt": None}, "needs `dt`"),
        ({"step": ev.Param(1.0)}, "a name that Plant reserves"),
    ],
)
def test_invalid_plant_raises_input_error(overrides, message):
    with pytest.raises(ev.InputError, match=message):
        load_task(create_variant(**overrides))


@pytest.mark.parametrize("name", PLANTS)
def test_builtin_plants_pass_model_checks(name):
    check_plant(PLANTS[name]().simulation)


@pytest.mark.parametrize("function", [np.sin, np.cos, np.sign, np.minimum, np.maximum, np.divide])
def test_scalar_templates_match_numpy(function):
    tracer = Float64Tracer(on_arrays=False)
    traced_function = tracer.compile_function(
        "x", function(*(tracer.add_argument("x", index) for index in range(function.nin)))
    )
    for operands in itertools.product([0.0, -0.7, 2.0, math.inf, -math.inf, math.nan], repeat=function.nin):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(traced_function(operands), function(*operands), rtol=1e-15)


def test_suggested_substeps_pass_integration_check():
    with pytest.raises(ev.InputError) as raised:
        load_task(create_variant(damping=ev.Param(400.0)))
    suggested_substeps = int(str(raised.value).rstrip(".").rpartition(" ")[2])
    assert load_task(create_variant(damping=ev.Param(400.0), substeps=suggested_substeps)).is_compiled


@pytest.mark.parametrize(
    ("cost", "step_cost"),
    [
        (lambda self: (self.angle > -9) + (self.angle < 9), 2),
        (lambda self: (self.angle > 9) - (self.angle < 9), -1),
        (lambda self: -(self.angle < 9), -1),
        (lambda self: 200 * np.square(self.angle < 9) + np.sign(self.angle < 9), 201),
        (lambda self: np.clip(self.angle, a_min=9, a_max=None) + np.clip(self.angle, -20, a_max=-10), -1),
        (lambda self: np.where(self.damping, self.angle < 9, self.angle), 1),
        (lambda self: (self.angle + 20).clip(0, 3), 3),
    ],
)
def test_numpy_semantics_match_in_training_and_evaluation(workdir, cost, step_cost):
    run = ev.train(create_variant(cost=cost, chatter=0, mirror=()), controller="linear", generations=1, population=4)
    assert run.validation_return == run.mean_return == -40 * step_cost


@pytest.mark.parametrize(
    ("declaration", "value", "expected_range"),
    [
        (ev.Param(2, range=(1, 4)), 4, (2, 8)),
        (ev.Param(2, range=(1, 4)), -2, (-4, -1)),
        (ev.Param(2, range=(1, 4)), 0, None),
        (ev.Param(0, range=(-1, 1)), 5, (4, 6)),
    ],
)
def test_range_is_rescaled_with_parameter_value(declaration, value, expected_range):
    param = create_variant(damping=declaration)(damping=value).simulation.model.params["damping"]
    assert (param.value, param.sampling_range) == (value, expected_range)


def test_last_parameter_override_takes_precedence():
    plant = DampedPendulum(damping=2).with_hardware({"params": {"damping": {"range": (1, 5)}}})
    assert plant.with_hardware({"params": {"damping": {"spread": 0.5}}}).simulation.sampling_ranges["damping"] == (1, 3)
    plant.damping = 30
    assert (plant.damping, "damping" in plant.simulation.sampling_ranges) == (30, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"start": lambda self: {"speed": self.angle > 0}}, "'speed' starts as a condition"),
        ({"cost": lambda self: np.where(self.angle > 0, 2000, 0) ** 3}, "can pass 32 bits"),
        ({"failed": lambda self: 0}, "must `return` a comparison"),
        ({"cost": lambda self: np.array([self.angle])}, "must return one value, not an array"),
    ],
)
def test_wrong_value_type_raises_input_error(overrides, message):
    with pytest.raises(ev.InputError, match=message):
        load_task(create_variant(**overrides))


def test_declarations_with_numpy_numbers_are_serializable(workdir):
    reading = ev.Sensor(np.float32([-1, 1]), unit=None, features=[ev.Feature("rate", np.float32(2), np.int64(1))])
    run = ev.train(create_variant(reading=reading), controller="linear", generations=1, population=4)
    (input,) = open_run(run).controller.contract.inputs
    assert (input.unit, input.features) == ("", (ev.Feature("rate", 2, 1),))
