"""Measure steps per second on Gymnasium environments, relative to a bare loop of `env.step`.

    pip install 'gymnasium[box2d,mujoco]'
    python benchmarks/stepped.py [TASK...]

The workload is a few generations of the default population, sampled around a briefly trained network. The bare loop
replays the same episodes from recorded actions, including resets, so it runs no controller. Each figure is a median
over rounds in which the implementations alternate.
"""

import statistics
import time
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
from common import SUBSTITUTE_TASK, create_parser, create_temporary_directory, parse_options, print_header, print_row

import evoctl
from evoctl.controllers.architecture import create_warm_start_architecture
from evoctl.rollouts.backends import create_process_pool
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task
from evoctl.training.schedule import create_schedule

TASKS = ["LunarLander-v3", "LunarLanderContinuous-v3", "Swimmer-v5", "Hopper-v5", "BipedalWalker-v3"]
CONTROLLER = "mlp:8"
WARM_UP_EVALUATIONS = 72
EPISODES_PER_CANDIDATE = 2  # as in the first stage of training


class ActionRecorder(gymnasium.Wrapper):
    """Appends the seed and the list of actions of each episode to `recordings`."""

    def __init__(self, env, recordings):
        super().__init__(env)
        self.recordings = recordings

    def reset(self, *, seed=None, options=None):
        self.actions = []
        self.recordings.append((seed, self.actions))
        return self.env.reset(seed=seed)

    def step(self, action):
        self.actions.append(action)
        return self.env.step(action)


def create_workload(task_name, task, options):
    """Return the controller's Program, the generations to run, and the seed and actions of each of their episodes."""
    with create_temporary_directory() as directory:
        settings = {"controller": CONTROLLER, "evaluations": WARM_UP_EVALUATIONS, "max_steps": options.max_steps}
        architecture = create_warm_start_architecture(
            open_run(evoctl.train(task_name, out=directory, **settings)).controller
        )
    population = create_schedule(task, None).population
    generator = np.random.default_rng(0)
    generations = []
    recordings = []
    step_count = 0
    recording_task = replace(task, make_env=lambda: ActionRecorder(task.make_env(), recordings))
    with closing(EnvironmentBackend(recording_task)) as backend:
        while step_count < options.steps_per_round:
            episodes = Episodes(len(generations) * EPISODES_PER_CANDIDATE, EPISODES_PER_CANDIDATE)
            generations.append((architecture.space.sample(generator, population), episodes))
            step_count += backend.run(architecture.program, *generations[-1]).step_count
    return architecture.program, generations, recordings


def replay_episodes(env, recordings):
    """Step `env` through `recordings`, and return the step count."""
    step_count = 0
    for seed, actions in recordings:
        env.reset(seed=seed)
        for action in actions:
            env.step(action)
        step_count += len(actions)
    return step_count


def measure_rates(run_workload):
    """Return the steps per wall second and per CPU second of this process. `run_workload` returns a step count."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    step_count = run_workload()
    return step_count / (time.perf_counter() - wall_start), step_count / (time.process_time() - cpu_start)


def benchmark_task(task_name, options):
    """Print the table row of `task_name`."""
    task = load_task(task_name, options.max_steps)
    program, generations, recordings = create_workload(task_name, task, options)
    with (
        closing(task.make_env()) as env,
        closing(EnvironmentBackend(task)) as in_process,
        closing(create_process_pool(task, 1, start_eagerly=True)) as one_worker,
        closing(create_process_pool(task, 2, start_eagerly=True)) as two_workers,
    ):
        workloads = [
            lambda: replay_episodes(env, recordings),
            lambda: sum(in_process.run(program, *generation).step_count for generation in generations),
            lambda: sum(one_worker.run(program, *generation).step_count for generation in generations),
            lambda: sum(two_workers.run(program, *generation).step_count for generation in generations),
        ]
        # The first round starts the workers, and is discarded.
        rates = np.array([list(map(measure_rates, workloads)) for _ in range(1 + options.round_count)])[1:]
    wall_rates, cpu_rates = rates.T
    bare_rate, _, one_worker_rate, two_worker_rate = wall_rates
    bare_cpu_rate, in_process_cpu_rate, _, _ = cpu_rates
    print_row(
        task_name,
        f"{statistics.median(bare_rate):,.0f}",
        f"{statistics.median(in_process_cpu_rate / bare_cpu_rate):.0%}",
        f"{statistics.median(one_worker_rate / bare_rate):.0%}",
        f"{statistics.median(two_worker_rate / bare_rate / 2):.0%}",
        f"{statistics.median(two_worker_rate / one_worker_rate):.2f}",
    )


def main():
    parser = create_parser(__doc__, steps_per_round=15_000, round_count=3, max_steps=250)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    options = parse_options(parser, tasks=[SUBSTITUTE_TASK], steps_per_round=100, round_count=1, max_steps=10)
    print_header("Task", "Bare steps/s", "By CPU time", "One worker", "Each of two", "Two over one")
    for task_name in options.tasks:
        benchmark_task(task_name, options)


if __name__ == "__main__":
    main()
