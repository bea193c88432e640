"""Vector declarations, linear algebra, quaternions and Gaussian samples, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

import evoctl as ev
from evoctl.graph.random import compute_normal_quantile
from evoctl.plants import quaternions
from evoctl.plants.declarations import Quaternion
from evoctl.plants.model_checks import check_plant
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import RANGE_FACTOR, Stress
from evoctl.rollouts.agreement import check_simulators_agree
from evoctl.rollouts.base import Episodes
from evoctl.tasks.loading import load_task
from evoctl.workflows.identify import identify
from tests.support.targets import make_random_controller

MATRIX = np.array([[0.0, 2.0, 1.0], [1.0, 0.0, -1.0], [3.0, 1.0, 0.5]])


class Tanks(ev.Plant):
    dt = 0.1
    duration = 5.0

    lag = ev.Param([1.0, 2.0], std=[0.1, 0.0])
    level = ev.State([1.0, -1.0], std=0.2)
    goal = ev.Setpoint([(-1, 1), (-2, 2)], shape=2)
    leak = ev.Disturbance(shape=2, std=0.1)
    setpoint = ev.Sensor((-2, 2), shape=2)
    gauge = ev.Sensor((-2, 2), shape=2, tracks="setpoint", unit=["m", "ft"])
    pump = ev.Actuator((-3, 3), shape=2)

    def dynamics(self):
        return {"level": (self.pump + self.leak - self.level) / self.lag}

    def measure(self):
        return {"setpoint": self.goal, "gauge": self.level}


def create_plant_class(base=Tanks, **attributes):
    return type("Variant", (base,), attributes)


def sample_starts(simulation, count=4000):
    fractions, keys = simulation.sample_episodes([np.random.default_rng(0)] * count)
    return simulation.start(list(fractions.T), keys)


def check_both_simulators(plant):
    task = load_task(plant)
    check_simulators_agree(task, make_random_controller("linear", task.contract), Episodes(0, 4))


def test_vectors_expand_to_scalar_signals():
    model = Tanks().simulation.model
    assert [(input.name, input.unit, input.tracks) for input in model.contract.inputs][1:] == [
        ("setpoint_1", "", None),
        ("gauge_0", "m", 0),
        ("gauge_1", "ft", 1),
    ]
    assert [output.name for output in model.contract.outputs] == ["pump_0", "pump_1"]
    assert model.setpoints["goal_1"].range == (-2, 2)
    check_both_simulators(Tanks())


def test_vector_step_and_default_cost_match_closed_form():
    plant = Tanks().with_hardware({"params": {"lag": {"value": [0.5, 4.0], "std": 0}}})
    before, _ = plant.reset(seed=0)
    after, reward, *_ = plant.step([0.0, 0.0])
    assert after[2:] == pytest.approx(before[2:] * np.exp(-0.1 / np.array([0.5, 4.0])), rel=1e-4)
    assert reward == pytest.approx(-abs(before[:2] - before[2:]).sum() / 4)


def test_overrides_address_a_vector_or_an_element():
    plant = Tanks(lag=[3.0, 4.0]).with_hardware({"sensors": {"gauge": {"noise": 0.1}, "gauge_1": {"noise": 0.2}}})
    assert plant.lag.tolist() == [3, 4]
    assert plant.simulation.params["lag_0"].std == pytest.approx(0.3)
    assert [sensor.noise for sensor in plant.simulation.sensors.values()] == [0, 0, 0.1, 0.2]
    assert Tanks(lag_1=5.0).lag.tolist() == [1, 5]


def test_mirror_names_whole_vectors():
    names = ("level", "goal", "leak", "setpoint", "gauge", "pump")
    check_plant(create_plant_class(mirror=names)().simulation)
    with pytest.raises(ev.InputError, match="mirror does not hold"):
        check_plant(create_plant_class(mirror=("level_0", *names[1:]))().simulation)


@pytest.mark.slow
def test_identify_recovers_a_vector_parameter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("evoctl.workflows.identify.plot_predictions", lambda *_: None)
    pumps = np.random.default_rng(0).uniform(-3, 3, (20, 2)).repeat(10, axis=0)
    levels = [np.array([1.0, -1.0])]
    for pump in pumps[:-1]:
        levels.append(pump + (levels[-1] - pump) * np.exp(-0.1 / np.array([1.3, 2.6])))
    rows = np.column_stack([0.1 * np.arange(200), levels, pumps])
    np.savetxt("log.csv", rows, delimiter=",", header="time,gauge_0,gauge_1,pump_0,pump_1", comments="")
    result = identify(Tanks, "log.csv", fit=["lag"])
    assert [result.params[name].value for name in ("lag_0", "lag_1")] == pytest.approx([1.3, 2.6], rel=0.01)


ARRAY_FORMULAS = {
    "elementwise": lambda v: np.sin(np.append(v, 1.0)) @ np.arange(4),
    "clip": lambda v: np.sum(np.clip(v, -0.2, [0.1, 0.3, 0.5])),
    "where": lambda v: np.mean(np.where(v > 0, v, 2.0)),
    "reductions": lambda v: np.max(v) + 2 * np.any(v > 0.5) + 4 * np.all(v > -0.5) + np.linalg.norm(v),
    "cross": lambda v: np.cross(v, MATRIX @ v)[1] + np.outer(v, v).sum(axis=0)[2],
    "solve_constant": lambda v: np.linalg.solve(MATRIX, v)[0],
    "solve_1": lambda v: np.linalg.solve([[2 + v[0]]], [v[1]])[0],
    "solve_2": lambda v: np.linalg.solve([[v[0], 2], [3, v[1]]], [v[2], 1])[1],
    "solve_zero_pivot": lambda v: np.linalg.solve(MATRIX * (2 + v), v) @ [1, 2, 3],
    "solve_5": lambda v: np.linalg.solve(np.roll(np.diag([3, 4, 5, 6, 7]), 2, 0) + v[0] / 2, [1, v[1], 0, 2, v[2]])[3],
    "inverse": lambda v: np.linalg.inv(MATRIX + np.diag(v) / 4)[0, 2],
    "determinant": lambda v: np.linalg.det(MATRIX + np.outer(v, v)) + np.linalg.det(np.outer(v, [0, 1, 1])),
    "euler": lambda v: quaternions.to_euler_angles(quaternions.from_euler_angles(*v)) @ [1, 2, 3],
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the singular determinant
def test_array_formulas_match_numpy_in_both_simulators():
    class Formulas(ev.Plant):
        dt = 1.0
        duration = 2.0
        v = ev.State(shape=3, range=(-1, 1))
        results = ev.Sensor((-1, 1), shape=len(ARRAY_FORMULAS))
        u = ev.Actuator((-1, 1))

        def advance(self):
            return {"v": -self.v}

        def measure(self):
            return {"results": [formula(self.v) for formula in ARRAY_FORMULAS.values()]}

        def cost(self):
            return self.u**2

    solve = np.linalg.solve
    simulation = Formulas().simulation
    start = sample_starts(simulation, 20)
    vectors = np.column_stack([start[f"v_{index}"] for index in range(3)])
    for (name, formula), actual in zip(ARRAY_FORMULAS.items(), simulation.measure(start).values(), strict=True):
        assert actual == pytest.approx([formula(vector) for vector in vectors]), name
    check_both_simulators(Formulas())
    assert np.linalg.solve is solve


def test_quaternion_functions_match_scipy():
    first, second = Rotation.random(2, rng=0)
    p, q = (rotation.as_quat(scalar_first=True) for rotation in (first, second))
    rates = np.array([0.3, -1.0, 2.0])
    assert quaternions.rotate_vector(p, rates) == pytest.approx(first.apply(rates))
    product = quaternions.multiply_quaternions(p, quaternions.conjugate_quaternion(q))
    assert quaternions.to_rotation_matrix(product) == pytest.approx((first * second.inv()).as_matrix())
    angles = first.as_euler("ZYX")[::-1]
    assert quaternions.to_euler_angles(p) == pytest.approx(angles)
    assert abs(quaternions.from_euler_angles(*angles) @ p) == pytest.approx(1)
    later = (first * Rotation.from_rotvec(1e-7 * rates)).as_quat(scalar_first=True)
    assert quaternions.differentiate_quaternion(p, rates) == pytest.approx((later - p) / 1e-7, abs=1e-5)


class Gimbal(ev.Plant):
    dt = 0.1
    duration = 5.0
    attitude = Quaternion(max_angle=np.pi)
    reading = ev.Sensor((-1, 1), shape=4)
    rates = ev.Actuator((-8, 8), shape=3)

    def dynamics(self):
        return {"attitude": quaternions.differentiate_quaternion(self.attitude, self.rates)}

    def measure(self):
        return {"reading": self.attitude}

    def cost(self):
        return 1 - self.attitude[0] ** 2


def get_rotations(variables):
    return Rotation.from_quat(np.column_stack([variables[f"attitude_{axis}"] for axis in "xyzw"]))


def test_random_attitude_is_uniform_and_stays_normalized():
    simulation = Gimbal().simulation
    variables = sample_starts(simulation)
    # Under a uniform rotation, every element of the matrix is uniform.
    for element in get_rotations(variables).as_matrix().reshape(-1, 9).T:
        assert stats.kstest(element, stats.uniform(-1, 2).cdf).pvalue > 0.001
    variables, _ = simulation.advance(variables, [8.0, -8.0, 8.0], 0)
    assert sum(variables[f"attitude_{axis}"] ** 2 for axis in "wxyz") == pytest.approx(1, abs=1e-12)
    check_both_simulators(Gimbal())


def test_stress_scales_the_angle_about_the_declared_attitude():
    center = Rotation.from_rotvec([1, 2, 0])
    plant = create_plant_class(Gimbal, attitude=Quaternion(center.as_quat(scalar_first=True), max_angle=0.4))()
    start = sample_starts(Simulation(plant.simulation.model, Stress()))
    relative_angles = (center.inv() * get_rotations(start)).magnitude() / start[RANGE_FACTOR]
    assert relative_angles.max() == pytest.approx(0.4, rel=1e-3)


def test_normal_quantile_matches_scipy():
    fractions = stats.norm.cdf(np.linspace(-5, 5, 201))
    assert compute_normal_quantile(fractions) == pytest.approx(stats.norm.ppf(fractions), abs=1e-5)
    assert abs(compute_normal_quantile(np.array([0.0, 1.0]))).max() < 5.3


@pytest.mark.parametrize("stress", [None, Stress()])
def test_gaussian_samples(stress):
    start = sample_starts(Simulation(Tanks().simulation.model, stress))
    factor = start.get(RANGE_FACTOR, 1)
    standardized = [
        (start["lag_0"] - 1) / 0.1,
        (start["level_1"] + 1) / (0.2 * factor),
        start["leak_0.size"] / (0.1 * factor),
    ]
    for samples in standardized:
        assert stats.kstest(samples, "norm").pvalue > 0.001
    assert start["lag_1"] == 2
    assert abs(np.corrcoef(start["leak_0.size"], start["leak_1.size"])[0, 1]) < 0.06
    assert (start["leak_0.begins"] == start["leak_1.begins"]).all()


@pytest.mark.parametrize(
    ("create_attributes", "message"),
    [
        (lambda: {"level": ev.State([1, 2], shape=3)}, r"one for each of the shape \(3,\)"),
        (lambda: {"level": ev.State([1, "a"])}, "must be a number"),
        (lambda: {"level": ev.State(shape=2.5)}, "whole number"),
        (lambda: {"level": ev.State(shape=2, std=1, range=(0, 1))}, "not both"),
        (lambda: {"leak": ev.Disturbance(shape=2)}, "either range"),
        (lambda: {"level_1": ev.State()}, "element of 'level'"),
        (lambda: {"attitude": Quaternion(max_angle=90)}, "radians"),
        (lambda: {"attitude": Quaternion((0, 0, 0))}, r"\(w, x, y, z\)"),
        (lambda: {"dynamics": lambda self: {"level": [1, 2, 3]}}, r"shape \(3,\) for 'level'"),
        (lambda: {"failed": lambda self: self.level > 1}, "np.any"),
        (lambda: {"q": Quaternion(), "dynamics": lambda self: {"q_w": 1.0}}, "part of the quaternion"),
    ],
)
def test_invalid_vectors_raise_input_error(create_attributes, message):
    with pytest.raises(ev.InputError, match=message):
        load_task(create_plant_class(**create_attributes()))
