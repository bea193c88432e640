"""The quadrotor against l2f, and the double pendulums against mechanics and the leaderboard's formulas."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from evoctl.graph.passes import count_operations
from evoctl.linear.linearization import linearize
from evoctl.plants.builtin import PLANTS
from evoctl.plants.tracing import NEEDS_INPUT_GUARDS, trace_fast_episode

PENDULUMS = {"dfki-pendubot": 0, "dfki-acrobot": 1}
M1, M2, L1, L2, R1, R2, I1, I2 = 0.5234602302, 0.6255677234, 0.2, 0.3, 0.2, 0.2556930544, 0.0318871996, 0.0508698481


def create_l2f_parameters(l2f, device, environment, force, torque):
    """Return l2f's parameters for the paper's Crazyflie, whose disturbance has one mean for all axes."""
    parameters = l2f.Parameters()
    l2f.initial_parameters(device, environment, parameters)
    document = json.loads(l2f.parameters_to_json(device, environment, parameters))
    inertia = np.diag([3.85e-6, 3.85e-6, 5.9675e-6])
    document["dynamics"] |= {
        "mass": 0.027,
        "J": inertia.tolist(),
        "J_inv": np.linalg.inv(inertia).tolist(),
        "rotor_thrust_coefficients": [[0, 0, 3.16e-10]] * 4,
        "rotor_torque_constants": [0.005964552] * 4,
        "rotor_time_constants_rising": [0.15] * 4,
        "rotor_time_constants_falling": [0.15] * 4,
        "action_limit": {"min": 0, "max": 21702},
    }
    document["disturbances"] = {"random_force": {"mean": force, "std": 0}, "random_torque": {"mean": torque, "std": 0}}
    l2f.parameters_from_json(device, environment, json.dumps(document), parameters)
    return parameters


@pytest.mark.slow
def test_quadrotor_matches_l2f_step_by_step():
    simulation = PLANTS["quadrotor"]().simulation
    l2f = pytest.importorskip("l2f")
    device = l2f.Device()
    environment = l2f.Environment()
    rng = l2f.Rng()
    l2f.initialize_environment(device, environment)
    l2f.initialize_rng(device, rng, 0)
    parameters = create_l2f_parameters(l2f, device, environment, force=0.01, torque=-2e-5)
    state = l2f.State()
    l2f.sample_initial_state(device, environment, parameters, state, rng)
    generator = np.random.default_rng(0)
    variables = simulation.start(*simulation.sample_episode(generator))
    variables |= simulation.vectors.unpack_values({"force": 0.01, "torque": -2e-5}, "")
    fields = {"position": "p", "orientation": "q", "linear_velocity": "v", "angular_velocity": "omega"}

    def read_fields(variables):
        vectors = simulation.vectors.pack_values(variables)
        return {field: vectors[name] for field, name in fields.items()} | {"rpm": 21702 * vectors["speed"]}

    for step in range(200):
        for field, values in read_fields(variables).items():
            setattr(state, field, values)
        observation = l2f.Observation()
        l2f.observe(device, environment, parameters, state, observation, rng)
        assert list(simulation.measure(variables).values()) == pytest.approx(observation.observation[:18], abs=1e-5)
        action = generator.uniform(-0.3, 1, 4).tolist()
        next_state = l2f.State()
        l2f.step(device, environment, parameters, state, action, next_state, rng)
        variables, _ = simulation.advance(variables, action, step)
        for field, values in read_fields(variables).items():
            assert values == pytest.approx(getattr(next_state, field), rel=2e-6, abs=5e-6), field


def test_quadrotor_start_and_disturbances_have_the_published_distributions():
    simulation = PLANTS["quadrotor"]().simulation
    fractions, keys = simulation.sample_episodes([np.random.default_rng(0)] * 4000)
    start = simulation.start(list(fractions.T), keys)
    is_level = (start["q_w"] == 1) & (start["p_0"] == 0)
    assert is_level.mean() == pytest.approx(0.1, abs=0.015)
    angles = 2 * np.arccos(start["q_w"][~is_level])
    samples_and_distributions = [
        ((angles - np.sin(angles)) / (1.57 - np.sin(1.57)), stats.uniform()),
        (start["p_2"][~is_level], stats.uniform(-0.2, 0.4)),
        (start["v_1"], stats.uniform(-1, 2)),
        (start["omega_0"], stats.uniform(-1, 2)),
        (start["force_1"], stats.norm(0, 0.01324)),
        (start["torque_2"], stats.norm(0, 2.649e-5)),
    ]
    for samples, distribution in samples_and_distributions:
        assert stats.kstest(samples, distribution.cdf).pvalue > 0.001


def test_quadrotor_return_is_the_published_reward_up_to_the_failure():
    plant = PLANTS["quadrotor"]().with_hardware({"sensors": {"all": {"noise": 0}}})
    observation, _ = plant.reset(seed=1)
    expected = 0.0
    terminated = False
    while not terminated:
        position, rotation, velocity, _ = np.split(observation.astype(float), [3, 12, 15])
        assert abs(position).max() <= 0.6
        squared_w = (1 + rotation[::4].sum()) / 4
        expected += 2 - 0.5 * (40 * position @ position + 5 * (1 - squared_w) + velocity @ velocity + 4 * 0.334**2)
        observation, reward, terminated, _, info = plant.step(np.zeros(4))
    assert abs(observation[:3]).max() > 0.6
    assert reward == pytest.approx(expected, rel=1e-5)
    assert not info["is_success"]


def test_quadrotor_kernel_needs_neither_input_guards_nor_extended_precision():
    episode = trace_fast_episode(PLANTS["quadrotor"]().simulation)
    assert NEEDS_INPUT_GUARDS not in episode.outputs
    assert count_operations(episode.roots) < 1300


def test_operating_points_are_hover_and_upright():
    hover = linearize(PLANTS["quadrotor"]().simulation)
    assert hover.operating_point["rotor_2"] == pytest.approx(0.334, abs=1e-3)
    yaw_index = hover.state_names.index("q_z")
    assert hover.state_cost[yaw_index, yaw_index] == pytest.approx(2.5, rel=0.01)  # from 1 - w**2 on the unit sphere
    for name in PENDULUMS:
        upright = linearize(PLANTS[name]().simulation)
        assert upright.state_names == ["q_0", "q_1", "rate_0", "rate_1"]
        assert np.cos([upright.operating_point["q_0"], upright.operating_point["q_1"]]) == pytest.approx([-1, 1])


def compute_mechanical_energy(q1, q2, rate1, rate2):
    """Return the energy of the two links, from the velocity of the second one's center of mass."""
    velocity = L1 * rate1 * np.exp(1j * q1) + R2 * (rate1 + rate2) * np.exp(1j * (q1 + q2))
    kinetic = I1 * rate1**2 + M2 * abs(velocity) ** 2 + (I2 - M2 * R2**2) * (rate1 + rate2) ** 2
    return kinetic / 2 - 9.81 * (M1 * R1 * np.cos(q1) + M2 * (L1 * np.cos(q1) + R2 * np.cos(q1 + q2)))


@pytest.mark.parametrize(("name", "joint"), PENDULUMS.items())
def test_pendulum_energy_balance_and_leaderboard_score(name, joint):
    simulation = PLANTS[name]().simulation
    variables = simulation.start([], 0)
    rows = []
    torques = 1.5 * np.sin(np.arange(600) / 50)
    for step, torque in enumerate(torques):
        rows.append(list(simulation.measure(variables).values()))
        variables, outcome = simulation.advance(variables, [float(torque)], step)
    states = np.array([*rows, list(simulation.measure(variables).values())])
    work = torques * np.diff(states[:, joint])
    energy = compute_mechanical_energy(*states.T)
    assert np.ptp(energy) > 0.3
    assert energy[1:] - energy[0] == pytest.approx(np.cumsum(work), abs=1e-5)
    assert outcome.score == 0

    # Move the pendulum upright for one more step, without torque.
    upright = {"q_0": np.pi, "q_1": 0.0, "rate_0": 0.0, "rate_1": 0.0}
    work[-1] = torques[-1] * (upright[f"q_{joint}"] - states[-2, joint])
    _, outcome = simulation.advance(variables | upright, [0.0], 600)
    criteria = [
        1.2 / 20,
        abs(work).sum() / 60,
        0.002 * (torques**2).sum() / 20,
        np.diff([*torques, 0]).std() / 0.1,
        0.002 * (states[:-1, 2:] ** 2).sum() / 400,
    ]
    assert outcome.score == pytest.approx(1 - np.tanh(np.pi * np.array(criteria)).mean(), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "joint"), PENDULUMS.items())
def test_benchmark_script_computes_the_criteria_of_the_plant(name, joint, monkeypatch):
    benchmark_directory = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmark_directory)
    score_pendulum = runpy.run_path(str(benchmark_directory / "external.py"))["score_pendulum"]

    def compute_action(observations):
        return np.array([[0.4 - 0.05 * observations[0, 2 + joint]]])

    expected = score_pendulum(compute_action, joint)
    plant = PLANTS[name]()
    observation, _ = plant.reset(seed=0)
    for _ in range(5000):
        observation, _, _, _, info = plant.step(compute_action(observation[None]))
    actual = [info["accumulators"][key] for key in ("swing_up_time", "energy", "torque_cost", "velocity_cost")]
    keys = ("Swing-up time", "Energy", "Torque cost", "Velocity cost")
    assert actual == pytest.approx([expected[key] for key in keys], rel=1e-3)
