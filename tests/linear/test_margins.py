import dataclasses
import functools
import json
import math

import control
import numpy as np
import pytest

import evoctl as ev
from evoctl.controllers.architecture import build_architecture, quantize_architecture, trace_architecture
from evoctl.controllers.families.custom import Memory, Tunable, trace_custom_law
from evoctl.controllers.spec import Spec
from evoctl.linear.architectures import build_plant_architecture
from evoctl.linear.lqr import build_lqr_architecture
from evoctl.linear.margins import MarginEvaluator, compute_margins
from evoctl.plants.builtin.quadrotor import Quadrotor
from evoctl.plants.builtin.rigs import Balancer, Servo, TCLab
from evoctl.plants.effects import DelayBuffers
from evoctl.rollouts.policy import create_policy_batch
from tests.support.linear_plants import Tank

DT = 0.02


class Lever(ev.Plant):
    """x'' = stiffness x - 2 x' + gain force, which is unstable if `stiffness` is positive."""

    dt = DT
    duration = 20.0
    gain = ev.Param(1.0)
    stiffness = ev.Param(4.0)
    x = ev.State(0.0)
    v = ev.State(0.0)
    position = ev.Sensor((-1, 1), features=[ev.Feature("rate", 10, 0.02), ev.Feature("integral", 1)])
    force = ev.Actuator((-50, 50), delay=DT)

    def dynamics(self):
        return {"x": self.v, "v": self.stiffness * self.x - 2 * self.v + self.gain * self.force}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return self.x**2 + 1e-3 * self.force**2


class Process(ev.Plant):
    """2 exp(-30 s) / ((60 s + 1)(10 s + 1))."""

    dt = 0.1
    duration = 1200.0
    gain = ev.Param(2.0, spread=0.1)
    time_constant = ev.Param(60.0, spread=0.1)
    x1 = ev.State(0.0)
    x2 = ev.State(0.0)
    output = ev.Sensor((-1, 1), delay=15.0, features=[ev.Feature("rate", smoothing=2.0)])
    u = ev.Actuator((-2, 2), delay=15.0)

    def dynamics(self):
        return {"x1": (self.gain * self.u - self.x1) / self.time_constant, "x2": (self.x1 - self.x2) / 10}

    def measure(self):
        return {"output": self.x2}

    def cost(self):
        return abs(self.x2)


class Coupled(ev.Plant):
    dt = DT
    duration = 20.0
    x1 = ev.State(0.0)
    x2 = ev.State(0.0)
    y1 = ev.Sensor((-1, 1), delay=DT)
    y2 = ev.Sensor((-1, 1), delay=2.5 * DT)
    u1 = ev.Actuator((-9, 9), delay=DT)
    u2 = ev.Actuator((-9, 9), delay=3 * DT)

    def dynamics(self):
        return {"x1": 0.5 * self.x1 + self.x2 + self.u1 + 0.6 * self.u2, "x2": -self.x2 - 0.8 * self.u1 + self.u2}

    def measure(self):
        return {"y1": self.x1, "y2": self.x2}

    def cost(self):
        return self.x1**2 + self.x2**2


class Static(ev.Plant):
    """Its reading is the previous command."""

    dt = 1.0
    duration = 1e5
    x = ev.State(0.0)
    y = ev.Sensor((-1, 1))
    u = ev.Actuator((-9, 9))

    def advance(self):
        return {"x": self.u}

    def measure(self):
        return {"y": self.x}

    def cost(self):
        return self.x**2


def apply_pid(position_error, position_integral, position_rate, k=Tunable(1, range=(-9, 9))):  # noqa: B008
    return k * (20 * position_error + 10 * position_integral - 5 * position_rate)


def apply_gain(y, k=Tunable(0.5, range=(-9, 9))):  # noqa: B008
    return -k * y


def create_law(function, simulation, precision="float32"):
    law = functools.partial(trace_custom_law, function)
    architecture = quantize_architecture(trace_architecture(law, Spec("law"), simulation.model.contract), precision)
    return architecture.create_controller(architecture.space.start)


def create_controller(spec, simulation, precision="float32", candidate=None):
    if spec == "lqr":
        architecture = build_lqr_architecture(simulation, precision)
    else:
        architecture = quantize_architecture(build_architecture(spec, simulation.model.contract), precision)
    return architecture.create_controller(architecture.space.start if candidate is None else np.array(candidate, float))


def get_nominal_margins(simulation, controller):
    return compute_margins(simulation, controller)[0].nominal


def create_delay(steps):
    whole, fraction = divmod(steps, 1)
    z = control.tf([1, 0], 1, DT)
    return control.ss(z ** -int(whole) * (1 - fraction + fraction / z if fraction else 1) * control.tf(1, 1, DT))


def create_lever_loop(stiffness, delay_steps, lag=0.0):
    z = control.tf([1, 0], 1, DT)
    plant = control.c2d(control.ss([[0, 1], [stiffness, -2]], [[0], [1]], [[1, 0]], 0), DT)
    decay = math.exp(-DT / 0.02)
    pid = 20 + 10 * DT * z / (z - 1) + 5 * (1 - decay) * (z - 1) / (DT * (z - decay))
    if lag:
        decay = math.exp(-DT / lag)
        share = (1 - decay) * lag / DT
        plant = plant * control.ss(decay, 1 - decay, share, 1 - share, DT)
    return control.ss(pid) * plant * create_delay(delay_steps)


def check_against_python_control(margins, loop):
    frequencies = 2 * np.pi * margins.frequencies_hz
    np.testing.assert_allclose(margins.loop_gain, loop(np.exp(1j * frequencies * DT)), rtol=1e-4, atol=1e-6)
    frequencies = np.geomspace(0.02, 0.999 * np.pi / DT, 600)
    response = control.frd(loop(np.exp(1j * frequencies * DT)), frequencies, smooth=True)
    gains, phases, distances, _, crossovers, _ = control.stability_margins(response, returnall=True)
    actual = margins.nominal
    assert actual.gain_increase_db == pytest.approx(20 * np.log10(gains[gains > 1].min()), abs=0.01)
    assert actual.gain_decrease_db == pytest.approx(-20 * np.log10(gains[gains < 1].max(initial=0)), abs=0.01)
    assert actual.gain_margin_db == min(actual.gain_increase_db, actual.gain_decrease_db)
    assert actual.phase_margin_deg == pytest.approx(abs(phases).min(), abs=0.02)
    assert actual.delay_margin_s == pytest.approx((np.radians(phases % 360) / crossovers).min(), rel=1e-3)
    assert actual.peak_sensitivity == pytest.approx(1 / distances.min(), rel=1e-3)
    assert actual.disk_margin == pytest.approx(control.disk_margins(loop, frequencies)[0], rel=5e-3)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore::DeprecationWarning:control")
@pytest.mark.parametrize(("stiffness", "delay_steps", "lag"), [(4, 1, 0), (-30, 2.25, 0), (4, 0.5, 0.03)])
def test_single_loop_matches_python_control(stiffness, delay_steps, lag):
    effects = {"actuators": {"force": {"delay": delay_steps * DT, "lag": lag}}}
    simulation = Lever(stiffness=stiffness).with_hardware(effects).simulation
    (margins,) = compute_margins(simulation, create_law(apply_pid, simulation))
    loop = create_lever_loop(stiffness, delay_steps, lag)
    check_against_python_control(margins, loop)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore::DeprecationWarning:control")
def test_each_of_two_loops_matches_python_control_with_the_other_closed():
    def apply_gains(y1, y2, k=Tunable(1, range=(0, 9))):  # noqa: B008
        return [-k * (5 * y1 - y2), -k * (2 * y1 + 4 * y2)]

    simulation = Coupled().simulation
    plant = control.c2d(control.ss([[0.5, 1], [0, -1]], [[1, 0.6], [-0.8, 1]], np.eye(2), 0), DT)
    sensors, actuators = (control.append(*map(create_delay, steps)) for steps in [(1, 2.5), (1, 3)])
    loop = np.array([[5, -1], [2, 4]]) * sensors * plant * actuators
    results = compute_margins(simulation, create_law(apply_gains, simulation))
    assert [margins.actuator for margins in results] == ["u1", "u2"]
    for index, margins in enumerate(results):
        broken = control.feedback(loop, np.diag(np.arange(2) != index).astype(float))[index, index]
        check_against_python_control(margins, broken)


class IntegratorChains(ev.Plant):
    """Chains of two and five integrators, each driven by both actuators, as a quadrotor's height and position are."""

    dt = DT
    duration = 200.0
    x = ev.State(shape=7)
    y = ev.Sensor((-1, 1), shape=7)
    u = ev.Actuator((-9, 9), shape=2)
    state_matrix = np.diag([1.0, 0, 1, 1, 1, 1], 1)
    input_matrix = np.outer(np.eye(7)[1], [1, 0.7]) + np.outer(np.eye(7)[6], [-0.6, 1])

    def dynamics(self):
        return {"x": self.state_matrix @ self.x + self.input_matrix @ self.u}

    def measure(self):
        return {"y": self.x}

    def cost(self):
        return self.x @ self.x + self.u @ self.u


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore::DeprecationWarning:control")
@pytest.mark.parametrize("delay_steps", [(0, 0), (1, 2.5)])
def test_coupled_integrator_chains_match_closed_loop_poles_and_python_control(delay_steps):
    plant = control.ss(IntegratorChains.state_matrix, IntegratorChains.input_matrix, np.eye(7), 0).sample(DT)
    gains = control.dlqr(plant, 1e3 * np.eye(7), np.eye(2))[0] / 5

    def apply_gains(obs, k=Tunable(1, range=(0, 99))):  # noqa: B008
        return list(-k * (gains @ np.array(obs)))

    effects = {f"u_{index}": {"delay": steps * DT} for index, steps in enumerate(delay_steps)}
    simulation = IntegratorChains().with_hardware({"actuators": effects}).simulation
    controller = create_law(apply_gains, simulation)
    loop = gains * plant * control.append(*map(create_delay, delay_steps))
    factors = np.geomspace(0.03, 30, 20)
    expected = [abs(np.linalg.eigvals(loop.A - factor * loop.B @ loop.C)).max() < 1 for factor in factors]
    assert 3 < sum(expected) < 17
    assert MarginEvaluator(simulation, controller.program).evaluate(factors[:, None]).is_stable.tolist() == expected
    if not any(delay_steps):  # the phase crossover is then at half the sample rate, where python-control finds none
        return
    for index, margins in enumerate(compute_margins(simulation, controller)):
        broken = control.feedback(loop, np.diag(np.arange(2) != index).astype(float))[index, index]
        check_against_python_control(margins, broken)


@pytest.mark.parametrize("stiffness", [4, 0, -3000])
def test_population_stability_matches_closed_loop_poles(stiffness):
    simulation = Lever(stiffness=stiffness).simulation.with_substeps(16)
    simulation = simulation.with_overrides({"sensors": {"position": {"delay": 2 * DT}}})
    evaluator = MarginEvaluator(simulation, create_law(apply_pid, simulation).program)
    gains = np.r_[-np.geomspace(0.05, 9, 10), np.geomspace(0.05, 9, 40)]
    margins = evaluator.evaluate(gains[:, None])
    loop = create_lever_loop(stiffness, 3)
    expected = [abs(np.linalg.eigvals(loop.A - gain * loop.B @ loop.C)).max() < 1 for gain in gains]
    assert 0 < sum(expected) < 40
    assert margins.is_stable.tolist() == expected
    assert margins.has_equilibrium.all()
    assert evaluator.is_open_loop_unstable == (stiffness > 0)
    is_unstable = ~margins.is_stable
    assert not np.any([margins.gain_margin_db[is_unstable], margins.phase_margin_deg[is_unstable]])
    assert np.isinf(margins.peak_sensitivity[is_unstable]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:control")
def test_stability_with_a_short_and_a_long_delay_matches_closed_loop_poles():
    simulation = Coupled().with_hardware({"sensors": {"y2": {"delay": 150 * DT}}}).simulation
    program = build_architecture("linear+nobias+clip", simulation.model.contract).program
    gains = np.random.default_rng(0).normal([[9, 0], [0, 0.5]], [[6, 3], [2, 1]], (100, 2, 2))
    # The readings are normalized to +-2, and a score of 1 is 1.25 half ranges.
    margins = MarginEvaluator(simulation, program).evaluate(-gains.reshape(-1, 4) / (2 * 1.25 * 9))
    plant = control.c2d(control.ss([[0.5, 1], [0, -1]], [[1, 0.6], [-0.8, 1]], np.eye(2), 0), DT)
    sensors, actuators = (control.append(*map(create_delay, steps)) for steps in [(1, 150), (1, 3)])
    loop = sensors * plant * actuators
    expected = abs(np.linalg.eigvals(loop.A - loop.B @ gains @ loop.C)).max(axis=1) < 1
    assert 10 < expected.sum() < 90
    assert margins.is_stable.tolist() == expected.tolist()


# The hidden units have no biases, and the direct path is a PID.
RNN_WEIGHTS = [0.1, 0.2, 0.0, 0.3, -0.2, -0.1, 0.1, 0.05, 0.1, 0.4, -0.2, 0.3, -0.15, -0.4, 0.05]


def is_diverging(simulation, controller, step_count=700):
    """Return whether the oscillation from a small displacement grows, in the simulator and the compiled controller."""
    policy = create_policy_batch(controller, 1)
    variables = simulation.start_at_midpoint() | {"x": 0.003}
    delay_buffers = DelayBuffers(simulation.buffered_delays, variables)
    positions = []
    for step in range(step_count):
        action = policy(np.array([simulation.observe(variables, step)], np.float32))[0].tolist()
        variables = delay_buffers.delay_updates(simulation.advance(variables, action, step)[0])
        positions.append(variables["x"])
    return bool(np.ptp(positions[-150:]) > 0.003)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize(
    ("spec", "candidate"), [("pid", [20, 10, 5]), ("lqr", None), ("rnn:2+direct+nobias", RNN_WEIGHTS)]
)
def test_simulated_loop_diverges_beyond_its_margins(spec, candidate, precision):
    simulation = Lever().simulation
    controller = create_controller(spec, simulation, precision, candidate)
    margins = get_nominal_margins(simulation, controller)
    for factor in (0.85, 1.15):
        variants = [
            {"params": {"gain": 10 ** (factor * margins.gain_increase_db / 20)}},
            {"params": {"gain": 10 ** (-factor * margins.gain_decrease_db / 20)}},
            {"actuators": {"force": {"delay": DT + factor * margins.delay_margin_s}}},
        ]
        actual = [is_diverging(simulation.with_overrides(overrides), controller) for overrides in variants]
        assert actual == [factor > 1] * 3


def test_simc_rule_on_long_delay_matches_continuous_response():
    def apply_simc(output_error, output_rate, output_integral, k=Tunable(1, range=(0, 9))):  # noqa: B008
        return k * (0.583 * output_error + 0.00833 * output_integral - 5 * output_rate)

    def compute_peak(gain, time_constant):
        s = 1j * np.geomspace(1e-3, 1, 5000)
        pid = 0.583 + 0.00833 / s + 5 * s / (2 * s + 1)
        return (1 / abs(1 + pid * gain * np.exp(-30.05 * s) / (time_constant * s + 1) / (10 * s + 1))).max()

    simulation = Process().simulation
    controller = create_law(apply_simc, simulation)
    (margins,) = compute_margins(simulation, controller)
    assert margins.nominal.peak_sensitivity == pytest.approx(compute_peak(2, 60), rel=2e-3)
    assert margins.nominal.peak_sensitivity == pytest.approx(1.6, abs=0.02)
    assert margins.worst.peak_sensitivity == pytest.approx(compute_peak(2.2, 54), rel=2e-3)
    assert margins.worst_parameters["peak_sensitivity"] == pytest.approx({"gain": 2.2, "time_constant": 54})
    assert margins.format_lines() == [
        "Margins at u: gain 9.5 dB, phase 61 deg, delay 64.05 s, peak sensitivity 1.61",
        "  worst in the parameters' ranges: gain 8.0 dB, phase 57 deg, delay 53.21 s, peak sensitivity 1.78",
        "  most sensitive at gain=2.2, time_constant=54",
    ]
    for corner_count, expected in [(0, margins.nominal), (4, margins.worst)]:
        actual = MarginEvaluator(simulation, controller.program, corner_count).evaluate(np.ones((3, 1)))._asdict()
        assert actual == {name: pytest.approx([getattr(expected, name)] * 3, rel=0.01) for name in actual}


@pytest.mark.parametrize("delay_steps", [0, 7, 200, 10_000])
def test_pure_delay_has_closed_form_margins(delay_steps, monkeypatch):
    monkeypatch.setattr("evoctl.plants.effects.MAX_DELAY_STEPS", 10**6, raising=False)
    simulation = Static().with_hardware({"sensors": {"y": {"delay": delay_steps}}}).simulation
    evaluator = MarginEvaluator(simulation, create_law(apply_gain, simulation).program)
    margins = evaluator.evaluate(np.array([[0.5], [0.9], [1.02], [8.0]]))
    assert margins.is_stable.tolist() == [True, True, False, False]
    assert margins.gain_margin_db == pytest.approx([6.02, 0.915, 0, 0], abs=0.01)
    assert margins.peak_sensitivity == pytest.approx([2, 10, np.inf, np.inf], rel=0.02)


def test_infinite_margins_are_null_in_json():
    simulation = Static().simulation
    (margins,) = compute_margins(simulation, create_law(apply_gain, simulation))
    encoded = json.loads(json.dumps(margins.to_json(), allow_nan=False))
    assert [encoded["gain_margin_db"], encoded["peak_sensitivity"]] == pytest.approx([6.0206, 2], rel=1e-4)
    assert [encoded[key] for key in ("actuator", "phase_margin_deg", "delay_margin_s")] == ["u", None, None]
    assert margins.format_lines() == [
        "Margins at u: gain 6.0 dB, phase infinite, delay infinite, peak sensitivity 2.00"
    ]


@pytest.mark.parametrize(
    ("plant", "precision"),
    [(Servo, "float32"), (Tank, "int16"), pytest.param(TCLab, "float32", marks=pytest.mark.slow)],
)
def test_lqr_margins_do_not_depend_on_dead_zone_rate_limit_or_step(plant, precision):
    simulation = plant().simulation
    ideal = simulation.with_overrides({"actuators": {"all": {"dead_zone": 0, "rate_limit": 0, "step": 0}}})
    actual = get_nominal_margins(simulation, create_controller("lqr", simulation, precision))
    expected = get_nominal_margins(ideal, create_controller("lqr", ideal))
    assert actual.is_stable
    assert dataclasses.asdict(actual) == pytest.approx(dataclasses.asdict(expected), rel=5e-3)


@pytest.mark.slow
@pytest.mark.slow
def test_quadrotor_lqr_is_stable_with_the_same_margins_at_each_rotor():
    simulation = Quadrotor().simulation
    margins = [result.nominal for result in compute_margins(simulation, create_controller("lqr", simulation))]
    assert [result.is_stable for result in margins] == [True] * 4
    assert [result.phase_margin_deg for result in margins] == pytest.approx([margins[0].phase_margin_deg] * 4, abs=0.1)


def test_lqr_population_with_dead_zone_and_unobservable_bias_is_stable():
    for plant in (Servo, Balancer):
        simulation = plant().simulation
        architecture = build_lqr_architecture(simulation, "float32")
        candidates = np.random.default_rng(0).normal(0, 0.3, (32, architecture.space.size))
        margins = MarginEvaluator(simulation, architecture.program).evaluate(architecture.get_weights(candidates))
        assert margins.is_stable.all()


@pytest.mark.parametrize("spec", ["rnn:2+lqr", "mlp:2+handover"])
def test_untrained_hybrid_has_the_margins_of_its_lqr(spec):
    simulation = Lever().simulation
    architecture = build_plant_architecture(spec, simulation.model.contract, simulation, "float32")
    actual = get_nominal_margins(simulation, architecture.create_controller(architecture.space.start))
    expected = get_nominal_margins(simulation, create_controller("lqr", simulation))
    assert actual.is_stable
    assert dataclasses.asdict(actual) == pytest.approx(dataclasses.asdict(expected), rel=1e-3)


def test_controller_states_that_affect_no_action_are_ignored():
    def apply_law(y, timer=Memory(), latch=Memory(range=(-1, 1)), k=Tunable(0.5, range=(0, 9))):  # noqa: B008
        demand = np.where(abs(y) < 0.5, -k * y, timer + latch)
        return {"u": demand, "timer": np.minimum(timer + 1, 1e12), "latch": 3 * latch + y}

    simulation = Static().simulation
    assert get_nominal_margins(simulation, create_law(apply_law, simulation)).peak_sensitivity == pytest.approx(2)


def test_unmeasured_angle_of_a_turning_shaft_is_ignored():
    class Motor(Static):
        angle = ev.State(0.0)

        def advance(self):
            return {"x": self.u, "angle": self.angle + self.x}

        def cost(self):
            return (self.x - 0.5) ** 2

    def apply_integral(y, total=Memory(), k=Tunable(0.5, range=(0, 9))):  # noqa: B008
        return dict.fromkeys(("u", "total"), total + k * (0.5 - y))

    simulation = Motor().simulation
    margins = get_nominal_margins(simulation, create_law(apply_integral, simulation))
    # L = k / (z - 1)
    assert margins.gain_margin_db == pytest.approx(20 * math.log10(4), abs=1e-3)
    assert margins.phase_margin_deg == pytest.approx(math.degrees(math.acos(0.25)), abs=0.01)


def test_controller_with_offset_is_linearized_where_it_settles():
    def apply_cubic(y, k=Tunable(1, range=(0, 9))):  # noqa: B008
        return 0.625 - k * y**3  # the fixed point is 0.5, where the slope is -0.75

    simulation = Static().simulation
    margins = get_nominal_margins(simulation, create_law(apply_cubic, simulation))
    assert margins.gain_margin_db == pytest.approx(-20 * math.log10(0.75), abs=1e-3)


def test_network_is_linearized_at_the_equilibrium_that_a_transient_reaches():
    def apply_bistable(y, memory=Memory(0.0, range=(-2, 2)), k=Tunable(0.5, range=(0, 9))):  # noqa: B008
        # The memory has an unstable fixed point near 0, and settles near 1.
        return {"u": -k * memory * y, "memory": np.tanh(2 * memory + 0.2 * k)}

    memory = 0.0
    for _ in range(50):
        memory = math.tanh(2 * memory + 0.1)
    simulation = Static().simulation
    margins = get_nominal_margins(simulation, create_law(apply_bistable, simulation))
    assert margins.gain_margin_db == pytest.approx(-20 * math.log10(0.5 * memory), abs=1e-3)


@pytest.mark.parametrize(
    "compute_demand", [lambda y: 20 - y, lambda y: -np.sign(y), lambda y: 0.95 + 0 * y], ids=["limit", "relay", "far"]
)
def test_loop_without_smooth_equilibrium_has_no_margins(compute_demand):
    def apply_law(y, k=Tunable(1, range=(0, 9))):  # noqa: B008
        return k * compute_demand(y)

    simulation = Static().simulation
    (margins,) = compute_margins(simulation, create_law(apply_law, simulation))
    assert dataclasses.astuple(margins.nominal) == (0, 0, 0, 0, 0, 0, math.inf, False, False)
    assert "no smooth, unsaturated equilibrium" in margins.format_lines()[0]


def test_plant_without_operating_point_or_continuous_actuators_has_no_margins():
    class Runaway(Static):
        def advance(self):
            return {"x": self.x + 10 + self.u}

    class Switched(Static):
        u = ev.Actuator(levels=(-1, 1))

    for plant in (Runaway, Switched):
        simulation = plant().simulation
        controller = create_law(apply_gain, simulation)
        assert compute_margins(simulation, controller) == []
        with pytest.raises(ev.InputError, match=r"no equilibrium|switched"):
            MarginEvaluator(simulation, controller.program)


def test_many_parameters_are_searched_for_their_worst_corner():
    names = [f"factor{index}" for index in range(20)]
    attributes = {name: ev.Param(1.0, spread=0.02) for name in names}

    def advance(self):
        factors = [getattr(self, name) for name in names]
        return {"x": self.u * math.prod(factors[::2]) / math.prod(factors[1::2])}

    simulation = type("Uncertain", (Static,), attributes | {"advance": advance})().simulation
    (margins,) = compute_margins(simulation, create_law(apply_gain, simulation))
    assert margins.worst.gain_margin_db == pytest.approx(-20 * math.log10(0.5 * 1.02**10 / 0.98**10), abs=1e-3)
