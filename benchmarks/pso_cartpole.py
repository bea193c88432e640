"""Compare PSO (15 particles, 8 weights) with Stable-Baselines3's DQN on CartPole-v0, on one core.

    pip install stable-baselines3
    python benchmarks/pso_cartpole.py [pso] [dqn]

Each trains until its mean validation return is 195, and is then evaluated on 100 test episodes in Gymnasium. Episodes
and steps count training only; validation steps have their own column. PSO's time includes compilation and validation,
and DQN's excludes validation. Neither includes importing the library.
"""

import statistics
import time
import warnings
from typing import NamedTuple

import gymnasium
from common import check_peer, create_parser, create_temporary_directory, parse_options, print_header, print_row

import evoctl

TASK = "CartPole-v0"
TARGET = 195
PARTICLE_COUNT = 15
EPISODES_PER_CANDIDATE = 8
DQN_VALIDATION_EPISODE_COUNT = 20
# The tuned settings of rl-baselines3-zoo for CartPole.
DQN_SETTINGS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}


class TrainingResult(NamedTuple):
    iterations: float
    episodes: float
    steps: float
    validation_steps: float
    weights: float
    seconds: float
    test_return: float


def train_pso(seed, options):
    settings = {"population": PARTICLE_COUNT, "episodes": EPISODES_PER_CANDIDATE, "stop_at": TARGET}
    with create_temporary_directory() as directory:
        run = evoctl.train(TASK, optimizer="pso", controller="softmax", seed=seed, workers=1, out=directory, **settings)
        test = evoctl.evaluate(run, episodes=options.test_episode_count, seed=seed * options.test_episode_count)
    return TrainingResult(
        iterations=run.generations,
        episodes=run.evaluations * EPISODES_PER_CANDIDATE,
        steps=run.steps,
        validation_steps=run.validation_steps,
        weights=run.weights,
        seconds=run.seconds,
        test_return=test.mean_return,
    )


def train_dqn(seed, options):
    """Return the TrainingResult of DQN. An iteration is 256 steps followed by 128 gradient updates."""
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.callbacks import BaseCallback

    torch.set_num_threads(1)
    env = gymnasium.make(TASK)

    def run_episode(reset_seed):
        observation, _ = env.reset(seed=reset_seed)
        step_count = 0
        done = False
        while not done:
            observation, _, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
            step_count += 1
            done = terminated or truncated
        return step_count

    class ValidationCallback(BaseCallback):
        """Validates before each iteration, and stops training at TARGET."""

        iterations = episodes = validation_steps = 0
        validation_seconds = 0.0
        solved = False

        def _on_rollout_start(self):
            if model.num_timesteps > model.learning_starts:
                validation_start_time = time.perf_counter()
                step_counts = [run_episode(2**29 + index) for index in range(DQN_VALIDATION_EPISODE_COUNT)]
                self.iterations += 1
                self.validation_steps += sum(step_counts)
                self.solved = statistics.mean(step_counts) >= TARGET
                self.validation_seconds += time.perf_counter() - validation_start_time

        def _on_step(self):
            self.episodes += int(self.locals["dones"][0])
            return not self.solved

    start_time = time.perf_counter()
    callback = ValidationCallback()
    model = DQN("MlpPolicy", gymnasium.make(TASK), seed=seed, device="cpu", **DQN_SETTINGS)
    model.learn(options.max_dqn_steps, callback=callback)
    seconds = time.perf_counter() - start_time - callback.validation_seconds
    test_seeds = range(seed * options.test_episode_count, (seed + 1) * options.test_episode_count)
    return TrainingResult(
        iterations=callback.iterations,
        episodes=callback.episodes,
        steps=model.num_timesteps,
        validation_steps=callback.validation_steps,
        weights=sum(tensor.numel() for tensor in model.q_net.parameters()),
        seconds=seconds,
        test_return=statistics.mean(map(run_episode, test_seeds)),
    )


METHODS = {"pso": train_pso, "dqn": train_dqn}


def main():
    parser = create_parser(__doc__, seed_counts={"pso": 100, "dqn": 5}, test_episode_count=100, max_dqn_steps=50_000)
    parser.add_argument("methods", nargs="*", choices=list(METHODS))
    options = parse_options(parser, seed_counts={"pso": 1, "dqn": 1}, test_episode_count=2, max_dqn_steps=1100)
    methods = [name for name in options.methods or METHODS if name != "dqn" or check_peer("DQN", "stable_baselines3")]
    warnings.filterwarnings("ignore", message=".*is out of date")
    print_header(
        "", "Iterations", "Episodes", "Plant steps", "Validation steps", "Weights", "Seconds", "Test return", "Solved"
    )
    for name in methods:
        results = [METHODS[name](seed, options) for seed in range(options.seed_counts[name])]
        mean = TrainingResult(*map(statistics.mean, zip(*results, strict=True)))
        print_row(
            name.upper(),
            f"{mean.iterations:.2f}",
            *(f"{count:,.0f}" for count in (mean.episodes, mean.steps, mean.validation_steps, mean.weights)),
            f"{mean.seconds:.3g}",
            f"{mean.test_return:.1f}",
            f"{sum(result.test_return >= TARGET for result in results)} of {len(results)}",
        )


if __name__ == "__main__":
    main()
