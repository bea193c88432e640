import numpy as np
import pytest
import scipy.linalg

import evoctl as ev
from evoctl.contract import BAD_INPUT
from evoctl.controllers.architecture import create_warm_start_architecture, quantize_architecture
from evoctl.linear.kalman import KalmanFilter, solve_discrete_riccati
from evoctl.linear.linearization import linearize
from evoctl.linear.lqr import LqrDesign, build_lqr_architecture, solve_lqr
from evoctl.plants.builtin.rigs import Balancer, Servo, TCLab
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.runs.run import open_run
from evoctl.tasks.loading import create_plant_task
from tests.support.linear_plants import Heading, Mass


def create_untuned_controller(plant, precision):
    architecture = build_lqr_architecture(plant().simulation, precision)
    return architecture.create_controller(architecture.space.start)


def create_policy(controller):
    return PolicyBatch(compile_policy(controller.program), controller.weights, 1)


def step_policy(policy, *readings):
    return float(policy(np.array([readings], np.float32))[0, 0])


def test_riccati_solver_matches_closed_form_and_scipy():
    one = np.ones((1, 1))
    assert solve_lqr(one, one, one, one)[0] == pytest.approx((5**0.5 - 1) / 2)
    generator = np.random.default_rng(0)
    a, b, factor = (generator.normal(size=shape) for shape in [(5, 4, 4), (5, 4, 2), (4, 4)])
    q = factor @ factor.T
    r = np.diag([0.1, 3])
    expected = [scipy.linalg.solve_discrete_are(*pair, q, r) for pair in zip(a, b, strict=True)]
    np.testing.assert_allclose(solve_discrete_riccati(a, b, q, r), expected, rtol=1e-7)


@pytest.mark.parametrize("chatter", [0.0, 20.0])
def test_feedback_gain_matches_scipy_on_textbook_matrices(chatter):
    simulation = type("Smooth", (Mass,), {"chatter": chatter})().simulation
    actual, _ = LqrDesign(simulation, linearize(simulation)).solve_regulator(np.array([[0.0, 0.0, 1.0, 1.0]]))
    # The third state is the last command.
    a = np.array([[1, 0.1, 0], [0, 1, 0], [0, 0, 0]])
    b = np.array([[0.005], [0.1], [1]])
    chatter_weight = chatter / 25
    r = np.array([[0.2 + chatter_weight]])
    cross_term = np.array([[0], [0], [-chatter_weight]])
    p = scipy.linalg.solve_discrete_are(a, b, np.diag([3, 0.5, chatter_weight]), r, s=cross_term)
    expected = np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a + cross_term.T)[0][: 3 if chatter else 2]
    np.testing.assert_allclose(actual[0, 0], expected, rtol=1e-4)


def test_kalman_gain_matches_scipy():
    simulation = Mass().simulation
    model = linearize(simulation)
    a = np.array([[1, 0.1, 0.005], [0, 1, 0.1], [0, 0, 1]])
    c = np.array([[1.0, 0, 0]])
    process_noise = np.diag(np.square(1e-3 * np.array([*model.state_scales, 5])))
    covariance = scipy.linalg.solve_discrete_are(a.T, c.T, process_noise, 1e-4)
    expected = covariance @ c.T / (covariance[0, 0] + 1e-4)
    np.testing.assert_allclose(KalmanFilter(simulation, model).compute_gains(np.ones((1, 4)))[0], expected, rtol=1e-4)


@pytest.mark.parametrize("plant", [Servo, TCLab, Balancer])
def test_int16_cost_matches_float32_when_built_or_converted(plant):
    task = create_plant_task(plant.__name__, plant())
    reference = create_untuned_controller(plant, "float32")
    converted = quantize_architecture(create_warm_start_architecture(reference), "int16")
    controllers = [create_untuned_controller(plant, "int16"), converted.create_controller(converted.space.start)]
    expected = evaluate_controller(reference, task, Episodes(0, 20)).mean_return
    for controller in controllers:
        assert controller.precision == "int16"
        assert evaluate_controller(controller, task, Episodes(0, 20)).mean_return == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_non_finite_reading_gives_fallback_and_keeps_state(precision):
    controller = create_untuned_controller(Mass, precision)
    policy = create_policy(controller)
    reference = create_policy(controller)
    for reading in (0.1, 0.12, 0.11):
        assert step_policy(policy, reading) == step_policy(reference, reading) != 0
        assert step_policy(policy, np.nan) == 0
        assert policy.statuses[0] == BAD_INPUT


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_loop_recovers_from_extreme_readings(precision):
    policy = create_policy(create_untuned_controller(Mass, precision))
    for _ in range(200):
        step_policy(policy, 3e38)
        assert policy.statuses[0] == 0
    position = 0.2
    velocity = 0.0
    for _ in range(1000):
        force = step_policy(policy, position)
        position += 0.1 * velocity + 0.005 * force
        velocity += 0.1 * force
    assert abs(position) < 1e-3


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_wrapped_angle_is_tracked_over_many_turns(precision):
    policy = create_policy(create_untuned_controller(Heading, precision))
    angle = 0.0
    rate = 0.0
    for goal in np.arange(2.0, 100.0, 2.0):
        for _ in range(200):
            rate += 0.02 * (4 * step_policy(policy, goal, angle) - 2 * rate)
            angle += 0.02 * rate
        assert angle == pytest.approx(goal, abs=0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"force": ev.Actuator(levels=(-1, 1))}, "switched"),
        ({"dynamics": lambda self: {"x": self.v, "v": self.force + 9}}, "no equilibrium"),
        ({"force": ev.Actuator((-5, 5), delay=9.0)}, "92 states.*longer dt"),
        ({"dynamics": lambda self: {"x": self.force, "v": self.v}}, "No LQR stabilizes"),
        ({"dynamics": lambda self: {"x": self.x, "v": self.force}}, "No LQR stabilizes"),
    ],
)
def test_unsuitable_plant_is_refused_with_cause(overrides, message):
    with pytest.raises(ev.InputError, match=message):
        build_lqr_architecture(type("Unsuitable", (Mass,), overrides)().simulation, "float32")


@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
@pytest.mark.slow
def test_trained_controller_exports_and_verifies(workdir, precision):
    run = ev.train("servo", controller="lqr", precision=precision, generations=10, workers=1)
    assert (run.controller, run.solved) == ("lqr", True)
    ev.export(run, target="c")
    assert ev.verify(run).ok


def test_interrupted_run_resumes_to_same_controller(workdir):
    def interrupt(record):
        if record.generation == 3:
            raise KeyboardInterrupt

    settings = {"controller": "lqr", "precision": "int16", "generations": 8, "workers": 1}
    expected = ev.train("servo", **settings)
    interrupted = ev.train("servo", progress=interrupt, **settings)
    assert interrupted.generations == 3
    resumed = ev.train(resume=interrupted)
    assert open_run(resumed).controller.fingerprint == open_run(expected).controller.fingerprint
