"""Train on the quadrotor and the DFKI double pendulums, and score the exported C in separate simulators.

    python benchmarks/external.py [TASK ...] [--seeds 5] [--episodes 500] [--flags="--time 2 --no-stress"]

`--flags` go to `evoctl train`. The simulators here are plain NumPy, written from the benchmarks' definitions, and share
no code with evoctl's plants.
"""

import json
import shlex

import numpy as np
from common import create_parser, create_temporary_directory, parse_options, print_header, print_row, run_train_command
from scipy.spatial.transform import Rotation

from evoctl.codegen.c import render_c_header
from evoctl.runs.run import open_run
from evoctl.verification.targets import HostTarget
from evoctl.verification.toolchain import find_host_compiler

GRAVITY = 9.81

MASS = 0.027
INERTIA = np.array([3.85e-6, 3.85e-6, 5.9675e-6])
ROTOR_POSITIONS = 0.028 * np.array([[1, -1, 0], [-1, -1, 0], [-1, 1, 0], [1, 1, 0]])
# For each rotor, the body torque of one newton of thrust.
ROTOR_TORQUES = np.cross(ROTOR_POSITIONS, [0, 0, 1]) + 0.005964552 * np.outer([-1, 1, -1, 1], [0, 0, 1])
MAX_RPM = 21702
OBSERVATION_NOISE = np.repeat([0.001, 0.001, 0.002, 0.002], [3, 9, 3, 3])

M1, M2, L1, L2, R1, R2, I1, I2 = 0.5234602302, 0.6255677234, 0.2, 0.3, 0.2, 0.2556930544, 0.0318871996, 0.0508698481
DRIVEN_JOINTS = {"dfki-pendubot": 0, "dfki-acrobot": 1}
CRITERION_SCALES = {"Swing-up time": 20, "Energy": 60, "Torque cost": 20, "Smoothness": 0.1, "Velocity cost": 400}


def integrate_rk4(compute_derivative, state, dt, *inputs):
    """Return `state` after one Runge-Kutta step of `dt` with constant `inputs`."""
    k1 = compute_derivative(state, *inputs)
    k2 = compute_derivative(state + dt / 2 * k1, *inputs)
    k3 = compute_derivative(state + dt / 2 * k2, *inputs)
    k4 = compute_derivative(state + dt * k3, *inputs)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def split_quadrotor_state(state):
    """Return the position, the quaternion (w, x, y, z), the velocity, the body rates and the rpm of each episode."""
    return np.split(state, [3, 7, 10, 13], axis=1)


def compute_quadrotor_derivative(state, action, force, torque):
    _, quaternion, velocity, rates, rpm = split_quadrotor_state(state)
    scalar, vector = np.split(quaternion, [1], axis=1)
    thrusts = 3.16e-10 * rpm**2
    body_thrust = thrusts.sum(axis=1, keepdims=True) * [0, 0, 1]
    world_thrust = body_thrust + 2 * np.cross(vector, np.cross(vector, body_thrust) + scalar * body_thrust)
    return np.hstack(
        [
            velocity,
            -0.5 * (vector * rates).sum(axis=1, keepdims=True),
            0.5 * (scalar * rates + np.cross(vector, rates)),
            (world_thrust + force) / MASS - [0, 0, GRAVITY],
            (thrusts @ ROTOR_TORQUES + torque - np.cross(rates, INERTIA * rates)) / INERTIA,
            ((action + 1) / 2 * MAX_RPM - rpm) / 0.15,
        ]
    )


def sample_quadrotor_start(generator, episode_count):
    """Return the initial state of each episode. Attitudes come from rejection sampling."""
    attitudes = Rotation.random(20 * episode_count + 200, rng=generator)
    quaternion = attitudes[attitudes.magnitude() <= 1.57][:episode_count].as_quat(scalar_first=True)
    pose = np.hstack([generator.uniform(-0.2, 0.2, (episode_count, 3)), quaternion])
    pose[generator.random(episode_count) < 0.1] = [0, 0, 0, 1, 0, 0, 0]
    return np.hstack([pose, generator.uniform(-1, 1, (episode_count, 6)), np.full((episode_count, 4), MAX_RPM / 2)])


def score_quadrotor(policy, episode_count):
    """Return the survival rate, the survivors' mean distance in the last second, and the mean return, by name."""
    generator = np.random.default_rng(0)
    state = sample_quadrotor_start(generator, episode_count)
    force = generator.normal(0, 0.01324, (episode_count, 3))
    torque = generator.normal(0, 2.649e-5, (episode_count, 3))
    is_alive = np.ones(episode_count, bool)
    returns = np.zeros(episode_count)
    distances = []
    for _ in range(500):
        position, quaternion, velocity, rates, _ = split_quadrotor_state(state)
        rotation = Rotation.from_quat(quaternion, scalar_first=True).as_matrix().reshape(-1, 9)
        observation = generator.normal(np.hstack([position, rotation, velocity, rates]), OBSERVATION_NOISE)
        action = policy(observation).astype(float).clip(-1, 1)
        squares = np.hstack([40 * position**2, velocity**2, (action - 0.334) ** 2])
        returns += is_alive * (2 - 0.5 * (squares.sum(axis=1) + 5 * (1 - quaternion[:, 0] ** 2)))
        next_state = integrate_rk4(compute_quadrotor_derivative, state, 0.01, action, force, torque)
        next_state[:, 3:7] /= np.linalg.norm(next_state[:, 3:7], axis=1, keepdims=True)
        is_alive &= (abs(next_state[:, :3]) <= 0.6).all(axis=1)
        state[is_alive] = next_state[is_alive]
        distances.append(np.linalg.norm(state[:, :3], axis=1))
    distance = np.array(distances[-100:])[:, is_alive].mean() if is_alive.any() else np.inf
    return {"Survival rate": is_alive.mean(), "Distance (m)": distance, "Return": returns.mean()}


def compute_pendulum_derivative(state, torques):
    q1, q2, rate1, rate2 = state
    h = M2 * L1 * R2
    mass = [[I1 + I2 + M2 * L1**2 + 2 * h * np.cos(q2), I2 + h * np.cos(q2)], [I2 + h * np.cos(q2), I2]]
    coriolis = h * np.sin(q2) * np.array([[-2 * rate2, -rate2], [rate1, 0]])
    gravity = -GRAVITY * (M2 * R2 * np.sin(q1 + q2) + np.array([(M1 * R1 + M2 * L1) * np.sin(q1), 0]))
    return np.concatenate([state[2:], np.linalg.solve(mass, torques + gravity - coriolis @ state[2:])])


def score_pendulum(policy, joint):
    """Return the leaderboard's score and its five criteria by name, with the motor at `joint`."""
    dt = 0.002
    states = np.zeros((5001, 4))
    torques = np.zeros(5000)
    for step in range(len(torques)):
        torques[step] = np.clip(policy(states[step][None])[0, 0], -6, 6)
        states[step + 1] = integrate_rk4(
            compute_pendulum_derivative, states[step], dt, torques[step] * np.eye(2)[joint]
        )
    is_up = -L1 * np.cos(states[:, 0]) - L2 * np.cos(states[:, 0] + states[:, 1]) > 0.45
    criteria = [
        dt * min(np.flatnonzero(~is_up)[-1] + 1, len(torques)),
        abs(torques * np.diff(states[:, joint])).sum(),
        dt * (torques**2).sum(),
        np.diff(torques).std(),
        dt * (states[:-1, 2:] ** 2).sum(),
    ]
    score = is_up[-1] * (1 - np.tanh(np.pi * np.divide(criteria, list(CRITERION_SCALES.values()))).mean())
    return {"Score": score} | dict(zip(CRITERION_SCALES, criteria, strict=True))


def benchmark_seed(task, seed, options):
    """Train on `task` with `seed`, and return the figures of its compiled C export by name."""
    with create_temporary_directory() as directory:
        process = run_train_command(task, directory / "run", "--seed", seed, *shlex.split(options.flags))
        controller = open_run(directory / "run").controller
        header = directory / "controller.h"
        header.write_text(render_c_header(controller, header.stem))
        episode_count = 1 if task in DRIVEN_JOINTS else options.episodes
        target = HostTarget(header, controller, find_host_compiler(), instance_count=episode_count)
        target.reset()
        if task in DRIVEN_JOINTS:
            figures = score_pendulum(target.step_all, DRIVEN_JOINTS[task])
        else:
            figures = score_quadrotor(target.step_all, episode_count)
    summary = json.loads(process.stdout)
    return figures | {
        "Return in evoctl": summary["mean_return"],
        "Weights": summary["weights"],
        "Seconds": process.wall_seconds,
        "CPU seconds": process.cpu_seconds,
    }


def main():
    parser = create_parser(__doc__)
    tasks = ["quadrotor", *DRIVEN_JOINTS]
    parser.add_argument("tasks", nargs="*", default=tasks, metavar="TASK", help=", ".join(tasks))
    parser.add_argument("--seeds", type=int, default=5, help="the number of training seeds, from 0")
    parser.add_argument("--episodes", type=int, default=500, help="for the quadrotor")
    parser.add_argument("--flags", default="", help="for `evoctl train`")
    smoke_flags = "--controller linear --time 0.1 --no-stress --workers 1"
    options = parse_options(parser, tasks=["quadrotor", "dfki-acrobot"], seeds=1, episodes=4, flags=smoke_flags)
    if unknown_tasks := set(options.tasks) - set(tasks):
        parser.error(f"unknown task {unknown_tasks.pop()}; choose from {', '.join(tasks)}")
    for task in options.tasks:
        print(f"\nevoctl train {task} {options.flags}\n")
        rows = []
        for seed in range(options.seeds):
            figures = benchmark_seed(task, seed, options)
            if not rows:
                print_header("Seed", *figures)
            rows.append(list(figures.values()))
            print_row(seed, *(f"{value:.4g}" for value in rows[-1]))
        print_row("Median", *(f"{value:.4g}" for value in np.median(rows, axis=0)))


if __name__ == "__main__":
    main()
