from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg

import evoctl as ev
from evoctl.controllers.families.neat import build_neat_architecture
from evoctl.controllers.families.networks import scale_initial_steps
from evoctl.linear import lqr
from evoctl.linear.architectures import build_plant_architecture, create_warm_start_space, get_base_spec
from evoctl.linear.linearization import linearize
from evoctl.linear.margins import compute_margins
from evoctl.plants.builtin.rigs import Furuta, Servo, TCLab
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import create_plant_task
from evoctl.training.schedule import create_schedule
from evoctl.training.trainer import tune_architecture
from tests.support.linear_plants import Mass


class Hover(Mass):
    """Rests at the position 0.5, with a force of 2."""

    position = ev.Sensor((0, 1), noise=0.001)

    def dynamics(self):
        return {"x": self.v, "v": self.force - 2}

    def cost(self):
        return (self.x - 0.5) ** 2


class Acrobot(ev.Plant):
    """A double pendulum with a motor at its elbow, which starts hanging."""

    dt = 0.005
    duration = 6.0
    success_window = 2.0
    failure_cost = 4.0
    q1 = ev.State(range=(-0.05, 0.05))
    q2 = ev.State(range=(-0.05, 0.05))
    w1 = ev.State()
    w2 = ev.State()
    shoulder = ev.Sensor((-np.pi, np.pi), features=["sincos"])
    elbow = ev.Sensor((-np.pi, np.pi), features=["sincos"])
    shoulder_rate = ev.Sensor((-20, 20))
    elbow_rate = ev.Sensor((-20, 20))
    torque = ev.Actuator((-6, 6))
    mirror = ("q1", "q2", "w1", "w2", "shoulder", "elbow", "shoulder_rate", "elbow_rate", "torque")

    def dynamics(self):
        m22 = 0.0509
        m12 = m22 + 0.032 * np.cos(self.q2)
        m11 = 0.1078 + 0.064 * np.cos(self.q2)
        coriolis = 0.032 * np.sin(self.q2)
        gravity = 1.569 * np.sin(self.q1 + self.q2)
        f1 = coriolis * (2 * self.w1 + self.w2) * self.w2 - 2.254 * np.sin(self.q1) - gravity
        f2 = self.torque - coriolis * self.w1**2 - gravity
        determinant = m11 * m22 - m12**2
        return {
            "q1": self.w1,
            "q2": self.w2,
            "w1": (m22 * f1 - m12 * f2) / determinant,
            "w2": (m11 * f2 - m12 * f1) / determinant,
        }

    def measure(self):
        return {"shoulder": self.q1, "elbow": self.q2, "shoulder_rate": self.w1, "elbow_rate": self.w2}

    def compute_height(self):
        return -0.2 * np.cos(self.q1) - 0.3 * np.cos(self.q1 + self.q2)

    def cost(self):
        return 1 - 2 * self.compute_height() + 0.002 * self.torque**2 + 0.0005 * (self.w1**2 + self.w2**2)

    def failed(self):
        return (abs(self.w1) > 50) | (abs(self.w2) > 50)

    def succeeded(self):
        return self.compute_height() > 0.45


SIMULATIONS = {plant: plant().simulation for plant in (Mass, Hover, Servo, TCLab, Furuta)}


def build(spec, plant, precision="float32"):
    simulation = SIMULATIONS.get(plant) or plant().simulation
    return build_plant_architecture(spec, simulation.model.contract, simulation, precision)


def compute_actions(architecture, candidate, readings):
    controller = architecture.create_controller(np.asarray(candidate, float))
    policy = PolicyBatch(compile_policy(controller.program), controller.weights, 1)
    return np.array([policy(np.array([row], np.float32, ndmin=2))[0].copy() for row in readings])


def sample_candidate(space, seed=0):
    return space.sample(np.random.default_rng(seed), 1, 1.0)[0]


def create_constant_network_candidate(architecture, base_candidate, score):
    """Return a candidate whose network has only an output bias, so that its score is `score`."""
    candidate = create_warm_start_space(architecture, np.asarray(base_candidate, float)).start.copy()
    candidate[architecture.space.layout.output[0]] = score
    return candidate


@pytest.mark.parametrize(
    ("spec", "plant", "precision"),
    [
        ("rnn:3+pid+previous+direct", TCLab, "float32"),
        ("mlp:3,2+lqr+offset", TCLab, "float32"),
        ("mlp:3+pid+clip+mirror", Servo, "int16"),
        ("rnn:2+lqr+previous+direct", Servo, "int16"),
    ],
)
def test_zero_output_weights_give_base_actions(spec, plant, precision):
    base = build(get_base_spec(spec), plant, precision)
    hybrid = build(spec, plant, precision)
    base_candidate = sample_candidate(base.space)
    candidate = create_warm_start_space(hybrid, base_candidate).start.copy()
    layout = hybrid.space.layout
    candidate[layout.hidden] = sample_candidate(hybrid.space)[layout.hidden]
    inputs = base.contract.inputs
    steps = np.random.default_rng(0).normal(0, 0.002, (100, len(inputs)))
    readings = [(input.low + input.high) / 2 for input in inputs] + steps.cumsum(axis=0)
    expected = compute_actions(base, base_candidate, readings)
    assert len(np.unique(expected)) > 20
    np.testing.assert_array_equal(compute_actions(hybrid, candidate, readings), expected)
    candidate[layout.output] = 0.1
    assert not np.array_equal(compute_actions(hybrid, candidate, readings), expected)


def test_pid_anti_windup_sees_residual():
    architecture = build("mlp:1+pid+clip", Mass)
    candidate = create_constant_network_candidate(architecture, [0, 1, 0], 0.4)  # the residual is 4 of at most 5
    actions = compute_actions(architecture, candidate, [-1.0] * 100 + [1.0] * 5)[:, 0]
    assert actions[[0, 99]] == pytest.approx([4.1, 5])
    assert actions[-1] == pytest.approx(4.5, abs=0.11)


def test_kalman_filter_receives_residual():
    architecture = build("mlp:1+lqr+clip", Mass)
    controller = architecture.create_controller(create_constant_network_candidate(architecture, np.zeros(8), 0.05))
    policy = PolicyBatch(compile_policy(controller.program), controller.weights, 1)
    position = velocity = 0.0
    for _ in range(600):
        force = float(policy(np.array([[position]], np.float32))[0, 0])
        position += 0.1 * velocity + 0.005 * force
        velocity += 0.1 * force
    # A filter that received only the LQR's demand would cancel the residual of 0.5 as a disturbance.
    assert position == pytest.approx(0.5 / controller.get_real_tables()["feedback_0_0"][0], rel=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-6), ("int16", 1e-3)])
def test_handover_is_lqr_near_operating_point(precision, tolerance):
    architecture = build("rnn:3+handover+previous", Mass, precision)
    candidate = sample_candidate(architecture.space)
    candidate[:8] = 0.0
    readings = 0.02 * np.sin(np.arange(50))
    expected = compute_actions(build("lqr", Mass, precision), candidate[:8], readings)
    assert abs(expected).max() > 50 * tolerance
    np.testing.assert_allclose(compute_actions(architecture, candidate, readings), expected, atol=tolerance)


def test_handover_has_margins_of_lqr():
    architecture = build("rnn:2+handover+offset", Furuta)
    candidate = sample_candidate(architecture.space)
    candidate[:12] = 0.0
    controllers = [architecture.create_controller(candidate), build("lqr", Furuta).create_controller(candidate[:12])]
    actual, expected = (compute_margins(SIMULATIONS[Furuta], controller)[0].nominal for controller in controllers)
    assert expected.is_stable
    assert actual.format_summary() == expected.format_summary()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("int16", 1e-2)])
@pytest.mark.parametrize("log_level", [-0.5, 0.5])
def test_handover_share_matches_scipy_value_function(precision, tolerance, log_level):
    members = {
        "position": ev.Sensor((-1, 1)),
        "speed": ev.Sensor((-1, 1)),
        "measure": lambda self: {"position": self.x, "speed": self.v},
    }
    architecture = build("mlp:1+handover+clip", type("Measured", (Mass,), members), precision)
    # Negligible added weights leave the cost's Q and R, and a large process noise makes the estimate the reading.
    candidate = create_constant_network_candidate(architecture, [-6, -6, 0, 0, 3, 3, -6, 0], 0.5)
    candidate[-1] = log_level
    a = np.array([[1, 0.1], [0, 1]])
    b = np.array([[0.005], [0.1]])
    s = scipy.linalg.solve_discrete_are(a, b, np.diag([3, 0.5]), 0.2)
    gain = np.linalg.solve(0.2 + b.T @ s @ b, b.T @ s @ a)[0]
    level = 10**log_level * 5**2 / (gain @ np.linalg.solve(s, gain))
    for state in np.array([[0.3, 0.1], [1.0, -0.5], [-1.5, -1.0], [6.0, 0.0]]):
        share = 1 / (1 + (state @ s @ state / level) ** 2)
        expected = share * np.clip(-gain @ state, -5, 5) + (1 - share) * 0.5 * 1.25 * 5
        actual = compute_actions(architecture, candidate, [state])[0, 0]
        assert actual == pytest.approx(expected, abs=5 * tolerance)


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_disturbance_estimate_does_not_wind_up_while_network_acts(precision):
    def compute_arrival_action(spec):
        architecture = build(spec, Furuta, precision)
        candidate = architecture.space.start.copy()
        candidate[6:12] = [2, 2, 3, 3, 0, 0]  # fast state estimates, and a slow disturbance estimate
        hanging = [[0.0, 2.5]] * 500
        upright_after_one_turn = [[0.0, 2 * np.pi]] * 60
        return compute_actions(architecture, candidate, hanging + upright_after_one_turn)[-1, 0]

    assert abs(compute_arrival_action("lqr")) > 2
    assert abs(compute_arrival_action("mlp:1+handover")) < 0.1


@pytest.mark.parametrize("spec", ["rnn:2+pid+direct+offset", "mlp:2,3+lqr", "mlp:2+handover+direct"])
def test_warm_start_and_presets_scale_only_their_entries(spec):
    architecture = build(spec, Mass)
    base = build(get_base_spec(spec), Mass)
    count = base.space.size
    base_candidate = sample_candidate(base.space)
    space = create_warm_start_space(architecture, base_candidate)
    assert space.is_warm_start
    np.testing.assert_array_equal(space.start[:count], base_candidate)
    factors = space.scale / architecture.space.scale
    assert (factors[:count] < 0.5).all()
    assert (factors[space.layout.hidden] == 1).all()
    assert ((factors[space.layout.output] == 1) == ("handover" in spec)).all()

    tables = architecture.create_controller(space.start).get_real_tables()
    hidden_count = sum(len(values) for name, values in tables.items() if name.startswith("layer"))
    output_count = sum(len(tables.get(name, ())) for name in ("output", "direct", "offsets"))
    expected = np.repeat([1, 2, 3, 1], [count, hidden_count, output_count, int("handover" in spec)])
    np.testing.assert_allclose(scale_initial_steps(architecture.program, space, 2, 3).scale / space.scale, expected)


def test_weights_do_not_depend_on_batch():
    architecture = build("mlp:2+handover", Furuta)
    candidates = architecture.space.sample(np.random.default_rng(0), 16, 6.0)
    np.testing.assert_array_equal(architecture.get_weights(candidates), list(map(architecture.get_weights, candidates)))


@pytest.mark.parametrize("spec", ["pid", "mlp:2+pid"])
def test_pid_regulates_to_operating_point(spec):
    architecture = build(spec, Hover)
    candidate = architecture.space.start.copy()
    candidate[1] = 10  # kp, which follows the bias
    assert compute_actions(architecture, candidate, [0.5, 0.4, 0.7])[:, 0] == pytest.approx([2, 3, 0], abs=1e-2)


def test_pid_has_reference_without_linear_model():
    architecture = build("pid", type("Delayed", (Hover,), {"force": ev.Actuator((-5, 5), delay=9.0)}))
    assert compute_actions(architecture, [10, 0, 0], [0.5, 0.4])[:, 0] == pytest.approx([0, 1], abs=1e-2)


def test_simulation_is_linearized_once(monkeypatch):
    calls = []
    monkeypatch.setattr(lqr, "linearize", lambda simulation: calls.append(simulation) or linearize(simulation))
    simulation = type("Uncached", (Mass,), {})().simulation
    for spec in ("pid", "lqr", "mlp:1+pid", "mlp:1+lqr", "mlp:1+handover"):
        build_plant_architecture(spec, simulation.model.contract, simulation, "float32")
    assert calls == [simulation]


def test_base_spec():
    specs = ["mlp+pid", "RNN:4+LQR", "mlp+handover+mirror", "pid", "lqr", "mlp", "auto", "law.py:control"]
    assert list(map(get_base_spec, specs)) == ["pid", "lqr", "lqr", *[None] * 5]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mlp+pid+lqr", "more than one"),
        ("linear+pid", "linear option"),
        ("lqr+mirror", "takes no size or option"),
        ("rnn+handover", "requires equations"),
    ],
)
def test_invalid_spec_is_refused(spec, message):
    with pytest.raises(ev.InputError, match=message):
        build_plant_architecture(spec, SIMULATIONS[Mass].model.contract, None, "float32")


def test_neat_refuses_base_controller():
    with pytest.raises(ev.InputError, match="another optimizer"):
        build_neat_architecture("mlp+pid", SIMULATIONS[Mass].model.contract)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "spec", "precision"),
    [
        ("tclab", "rnn:2+pid+previous", "int16"),
        ("servo", "rnn:2+lqr+mirror", "int8"),
        ("furuta", "mlp:4+handover+mirror+offset", "float32"),
        ("furuta", "rnn:2+handover+previous", "int16"),
    ],
)
def test_trained_hybrid_exports_and_verifies(workdir, task, spec, precision):
    run = ev.train(task, controller=spec, precision=precision, generations=3, episodes=2, workers=1)
    ev.export(run, target="c")
    assert ev.verify(run).ok


@pytest.mark.slow
def test_handover_swings_up_and_balances_acrobot():
    task = create_plant_task("Acrobot", Acrobot())
    spec = "mlp:8+handover+direct+mirror+offset"
    architecture = build_plant_architecture(spec, task.contract, task.training_simulation, "float32")
    schedule = replace(
        create_schedule(task),
        stage_episode_counts=(8, 8, 8),
        fine_tuning_episode_count=None,
        max_full_validation_episode_count=1024,
    )
    controller = tune_architecture(task, architecture, Settings(generations=300, workers=1), schedule)
    assert evaluate_controller(controller, task, Episodes(0, 200)).success_rate >= 0.97
