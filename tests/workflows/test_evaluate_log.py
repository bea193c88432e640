"""From `eval --log` through `fit` to `train --start-from`."""

import csv
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import evoctl
from evoctl import fit
from evoctl.rollouts.policy import predict_actions
from evoctl.runs.run import open_run

pytestmark = pytest.mark.usefixtures("workdir")


class Slider(evoctl.Plant):
    dt, duration = 0.1, 1.0
    position = evoctl.State(range=(-1.0, 1.0))
    reading = evoctl.Sensor(range=(-1, 1), unit='=1+1,"m" (x)')
    push = evoctl.Actuator(range=(-0.4, 0.4), unit="m/s")

    def dynamics(self):
        return {"position": self.push}

    def measure(self):
        return {"reading": self.position}

    def cost(self):
        return self.position**2


def train_and_log(task, episodes=5, generations=10, controller="linear"):
    teacher = evoctl.train(task, controller=controller, generations=generations, workers=1)
    score = evoctl.evaluate(teacher, episodes=episodes, seed=7, task=task, log="log.csv")
    return teacher, score, np.loadtxt("log.csv", delimiter=",", skiprows=1)


def test_log_matches_gymnasium_replay():
    _, score, rows = train_and_log("Pendulum-v1", episodes=2, generations=1)
    env = gymnasium.make("Pendulum-v1")
    for episode, step, reward, *observation, action in rows:
        if step == 0:
            expected = env.reset(seed=int(episode))[0]
        np.testing.assert_array_equal(np.float32(observation), expected)
        expected, expected_reward, *_ = env.step(np.float32([action]))
        assert reward == expected_reward
    assert rows[:, 2].sum() / 2 == pytest.approx(score.mean_return)


def test_plant_log_escapes_units_and_round_trips_through_fit():
    teacher, score, rows = train_and_log(Slider, generations=1)
    assert rows[:, 2].sum() / 5 == pytest.approx(score.mean_return)
    np.testing.assert_array_equal(predict_actions(open_run(teacher).controller, rows[:, 3:4]), np.float32(rows[:, 4:]))
    header = next(csv.reader(Path("log.csv").read_text().splitlines()))
    assert header[3:] == ['obs.reading (=1+1,"m" [x])', "act.push (-0.4 to 0.4 m/s)"]
    fitted = fit("log.csv", controller="linear")
    assert (fitted.inputs, fitted.outputs) == (("obs.reading",), ("act.push",))
    assert np.abs(predict_actions(open_run(fitted).controller, [[-1e6], [1e6]])) == pytest.approx(0.4)


def test_logging_runs_each_episode_once():
    seeds = []

    class Recording(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed, options=options)

    def make_env():
        return Recording(gymnasium.make("CartPole-v1"))

    run = evoctl.train(make_env, controller="linear", generations=1, workers=1)
    seeds.clear()
    evoctl.evaluate(run, episodes=3, seed=7, task=make_env, log="log.csv")
    assert [seeds.count(seed) for seed in (7, 8, 9)] == [1, 1, 1]


def test_only_episode_log_is_overwritten():
    teacher, _, _ = train_and_log("CartPole-v1", episodes=2, generations=1)
    evoctl.evaluate(teacher, episodes=1, seed=3, log="log.csv")
    assert set(np.loadtxt("log.csv", delimiter=",", skiprows=1)[:, 0]) == {3}
    Path("foreign.csv").write_text(foreign := "episode,step,reward,obs,act\n0,0,1,2,3\n")
    with pytest.raises(evoctl.InputError, match="left alone"):
        evoctl.evaluate(teacher, log="foreign.csv")
    assert Path("foreign.csv").read_text() == foreign
    with pytest.raises(evoctl.InputError, match="--episodes 12500 or fewer"):
        evoctl.evaluate(teacher, episodes=20_000, log="log.csv")


def test_discrete_imitation_is_refined_in_simulation():
    train_and_log("MountainCar-v0", generations=30)
    imitation = fit("log.csv", controller="tree:2")
    refined = evoctl.train("MountainCar-v0", start_from=imitation, generations=40, workers=1)
    before, after = (evoctl.evaluate(run, episodes=20, task="MountainCar-v0") for run in (imitation, refined))
    assert after.mean_return > before.mean_return


def test_unbounded_fit_is_refined_within_task_limits():
    position = np.linspace(-1, 1, 20)
    np.savetxt("plain.csv", np.column_stack([position, -0.2 * position]), delimiter=",")
    imitation = fit("plain.csv", controller="linear")
    refined = evoctl.train(Slider, start_from=imitation, generations=30, workers=1)
    before, after = (evoctl.evaluate(run, episodes=20, task=Slider) for run in (imitation, refined))
    assert after.mean_return > before.mean_return
    assert predict_actions(open_run(refined).controller, [[-50], [50]])[:, 0] == pytest.approx([0.4, -0.4])
