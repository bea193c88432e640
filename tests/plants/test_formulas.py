"""A formula has the same value in the training kernel, on arrays, in Gymnasium's step, and in plain Python."""

import math
import operator
import random
from types import SimpleNamespace

import numpy as np
import pytest

import evoctl as ev
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.plants.model_checks import check_plant
from evoctl.plants.tracing import trace_fast_episode
from tests.support.targets import evaluate_compiled


class FormulaPlant(ev.Plant):
    dt = 1.0
    duration = 2.0
    chatter = 0
    x = ev.State(range=(-64, 64))
    limited = ev.State(range=(-64, 64), limits=(-64, 64))
    sampled = ev.Param(0, range=(-64, 64))
    fixed = ev.Param(1.5)
    unsampled = ev.State()
    force = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"limited": 0.0}

    def cost(self):
        return self.x


def create_simulation(formulas, **overrides):
    sensors = {f"y{index}": ev.Sensor((-1, 1)) for index in range(len(formulas))}

    def measure(self):
        return {name: formula(self) for name, formula in zip(sensors, formulas, strict=True)}

    return type("FormulaVariant", (FormulaPlant,), {"measure": measure, **sensors, **overrides})().simulation


def evaluate_in_all_simulators(simulation, rows):
    """Return the readings one step after each row of (x, limited, sampled): compiled, on arrays and on scalars."""
    fractions = (np.array(rows) + 64) / 128
    noise_keys = np.zeros(len(rows), np.uint32)
    inputs = {"draws": fractions, "key": noise_keys[:, None], "act": np.zeros((len(rows), 1))}
    kernel = CpuKernel(
        trace_fast_episode(simulation), dict.fromkeys(inputs, BatchAxis.EPISODE) | {"step": BatchAxis.STEP}, width=4
    )
    job = CpuJob(kernel, np.zeros((1, 0)), len(rows), inputs)
    job.run(2)
    on_arrays = simulation.step(simulation.start(list(fractions.T), noise_keys), [0.0], 0)[2]
    on_scalars = [simulation.step(simulation.start(row, noise_keys[0]), [0.0], 0)[2] for row in fractions.tolist()]
    return job.get_output("obs")[-1], np.column_stack(np.broadcast_arrays(*on_arrays)), np.array(on_scalars, float)


# Only exact values are compared or rounded, so that float32 takes the same branches. All magnitudes stay small.
GRAMMAR = {
    "exact": "s.x; s.limited; s.sampled; s.unsampled; (s.x - s.fixed); (2 * s.sampled); np.where({comparison}, 3, -2)",
    "constant": "2; -3; 0.25; s.fixed; np.int64(3); np.float64(-0.5); np.where(s.fixed > 0, 2, 1)",
    "comparison": "({exact} > {constant}); ({constant} >= {exact}); ({exact} < {exact}); ({exact} == {exact})",
    "condition": "{comparison}; ({comparison} & {comparison}); ({comparison} | {comparison}); "
    "({comparison} ^ {comparison}); negate({comparison}); np.logical_and({exact}, {comparison}); "
    "np.logical_not({exact})",
    "simple": "{exact}; to_number({condition}); ({exact} % {constant}); ({exact} // {constant}); "
    "np.fmod({exact}, {constant}); np.floor({exact}); np.ceil({exact}); np.trunc({exact}); np.sign({exact}); "
    "np.heaviside({exact}, 0.5); np.cbrt({exact}); np.round({exact} / 3.3, 1); ev.wrap({exact}); round(1.0 * {exact})",
    "number": "({number} + {number}); ({number} - {number}); ({constant} * {number}); ({number} / {constant}); "
    "(-{number}); abs({number}); ({number} * np.cos({number})); np.sin({number}); np.tanh({number}) ** 3; "
    "np.sin(np.clip({number}, -0.3, 0.1)); np.cos(np.clip({number}, {constant}, 0.5)); np.exp(-abs({number})); "
    "np.log1p(abs({number})); np.expm1(np.sin({number})); np.sinh(np.cos({number})); 2 ** np.sin({number}); "
    "np.minimum({number}, {number}); np.maximum({constant}, {number}); np.where({condition}, {number}, {constant}); "
    "np.select([{comparison}, {comparison}], [{number}, {constant}], {number}); "
    "np.interp({number}, [-2, 0, 3], [1, 4, -1]); "
    "np.polyval([1, -2, 3], np.sin({number})); np.mean([{number}, {number}]); np.hypot({number}, {constant}); "
    "np.linalg.norm([{number}, {number}]); (np.array([{number}, {number}]) @ [1, -0.5]); np.arctan({number})",
}


def generate_formula(generator, kind="number", depth=3):
    class Subformulas:
        def __getitem__(self, symbol):
            return generate_formula(generator, "simple" if symbol == "number" and depth == 1 else symbol, depth - 1)

    return generator.choice(GRAMMAR[kind].split("; ")).format_map(Subformulas())


def test_random_formulas_match_python_in_every_simulator():
    generator = random.Random(0)
    expressions = [generate_formula(generator) for _ in range(80)]
    rows = [[0.0] * 3, *([generator.randint(-16, 16) / 4 for _ in range(3)] for _ in range(11))]

    def compile_formulas(**functions):
        return [eval(f"lambda s: {expression}", {"np": np, "ev": ev, **functions}) for expression in expressions]

    python_formulas = compile_formulas(negate=operator.not_, to_number=float)
    namespaces = (SimpleNamespace(x=x, limited=y, sampled=z, fixed=1.5, unsampled=0.0) for x, y, z in rows)
    expected = np.array([[formula(namespace) for formula in python_formulas] for namespace in namespaces])
    actual = evaluate_in_all_simulators(
        create_simulation(compile_formulas(negate=operator.invert, to_number=lambda condition: condition)), rows
    )
    for values, tolerance in zip(actual, (5e-5, 1e-12, 1e-12), strict=True):
        is_close = np.isclose(values, expected, rtol=tolerance, atol=tolerance).all(axis=0)
        assert not np.array(expressions)[~is_close].tolist()


def add_to_vector_in_place(self):
    vector = alias = np.array([self.x, self.sampled])
    alias += self.limited
    return vector[1]


# Formulas and their expected values for x = 41, limited = 2 and sampled = -3.
EDGE_CASES = [
    (lambda s: 10**10 * (s.x > 0), 1e10),
    (lambda s: np.where(s.x > 0, 10**20, 0), 1e20),
    (lambda s: (s.limited > 0) + (s.limited > 1), 2),
    (lambda s: (s.limited > 0) - (s.limited > 1), 0),
    (lambda s: s.x % 41, 0),
    (lambda s: s.x // (s.sampled + 44), 1),
    (lambda s: np.ceil(-s.x / 41), -1),
    (lambda s: np.logical_and(2 * (s.x > 0), s.sampled < 0), 1),
    (lambda s: np.where((s.x > 0) * (s.sampled < 0), 5, 6), 5),
    (lambda s: np.where(np.where(s.fixed > 0, True, False), s.x, 0), 41),
    (lambda s: np.where(s.x > 0, [s.x, s.sampled], 0)[1], -3),
    (lambda s: np.where(s.unsampled > 0, 1 / s.unsampled, 7), 7),
    (lambda s: np.maximum(s.x, [1, 50])[1], 50),
    (lambda s: (s.sampled ** np.array([1, 2]) / np.array([s.x, s.limited]))[1], 4.5),
    (lambda s: (s.x / np.array([s.x, s.limited]))[1], 20.5),
    (lambda s: np.std([s.x, s.sampled]), 22),
    (lambda s: 1e9 * np.sinh(1e-9 * s.x), 41),
    (lambda s: 1e9 * np.log1p(1e-9 * s.x) + 1e9 * np.expm1(1e-9 * s.sampled), 38),
    (lambda s: np.copysign(s.x, -s.unsampled), -41),
    (lambda s: round(s.x / 3, 1) + np.round(s.x, decimals=-1), 53.7),
    (lambda s: math.floor(s.x / 2) + math.ceil(s.x / 2) + divmod(s.x, 7)[1], 47),
    (add_to_vector_in_place, -1),
]


def test_edge_case_formulas_match_in_every_simulator():
    formulas, expected = zip(*EDGE_CASES, strict=True)
    with np.errstate(divide="ignore"):
        for (values,) in evaluate_in_all_simulators(create_simulation(formulas), [[41, 2, -3]]):
            np.testing.assert_allclose(values, expected, rtol=2e-6)


def add_to_time_in_place(self):
    time = self.time
    time += 2
    return time + self.time


# Formulas and their expected values for time = 1 and x = 41.
TIME_FORMULAS = [
    (lambda s: np.interp(s.time, [0, 2], [0, 6]) + np.polyval([1, 2], s.time), 6),
    (lambda s: np.select([s.time > 3, s.time > 0.5], [s.x, s.time], 9) + np.clip(s.time, max=0.5), 1.5),
    (lambda s: (np.array([1, 2]) * s.time)[1] + np.sum([s.time, s.x]) + np.linalg.norm([s.time, 0]), 45),
    (lambda s: np.sin(np.pi / 2 * np.array([s.time, s.time]))[0] + ev.wrap(s.time + 2 * np.pi), 2),
    (lambda s: round(s.time / 3, 1) + divmod(s.time, 0.75)[1] + math.floor(s.time) + 2**s.time + s.time**-2, 4.55),
    (lambda s: (s.time > 0) + (s.time > 0.5) - ~(s.time < 0) + ((s.time > 0) & (s.x > 0)) * (s.time == 1), 2),
    (lambda s: np.where(s.time > 0, 3, 1) / 2 + np.where(s.time, s.x, 0) + np.where(s.x > 0, s.time, 0), 43.5),
    (lambda s: s.time**0 + s.time**1 + np.maximum(s.x, s.time) + s.x / s.time - abs(-s.time), 83),
    (lambda s: np.logical_and(s.time, s.fixed > 0) + np.where(s.fixed > 0, s.time, 5) + np.sign(s.time - 2), 1),
    (add_to_time_in_place, 4),
]


def test_formulas_of_time_match_in_every_simulator():
    formulas, expected = zip(*TIME_FORMULAS, strict=True)
    with np.errstate(all="ignore"):
        for (values,) in evaluate_in_all_simulators(create_simulation(formulas), [[41, 2, -3]]):
            np.testing.assert_allclose(values, expected, rtol=2e-6)


def test_comparison_is_valid_derivative_or_cost():
    overrides = {"dynamics": lambda s: {"unsampled": s.x > 0}, "cost": lambda s: s.x > 0}
    simulation = create_simulation([lambda s: s.unsampled], **overrides)
    np.testing.assert_allclose(evaluate_in_all_simulators(simulation, [[1, 0, 0], [-1, 0, 0]]), [[[1], [0]]] * 3)


def test_state_with_constant_initial_value_is_symbolic():
    simulation = create_simulation([lambda s: s.x], start=lambda s: {"x": np.where(~(s.unsampled < 1), 5.0, s.sampled)})
    np.testing.assert_allclose(evaluate_in_all_simulators(simulation, [[1, 0, 2]]), 2)


def test_arccos_accepts_cosine_rounded_beyond_one():
    angles = np.float32(np.linspace(math.pi - 1e-3, math.pi, 1000))
    np.testing.assert_allclose(evaluate_compiled(lambda x: np.arccos(np.cos(x)), angles), angles, atol=2e-3)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda s: 2 * 10**9 * (s.x > 0) + 2 * 10**9 * (s.sampled > 0), "with a point"),
        (lambda s: np.where(s.x > 0, 3, 1) ^ 2, r"x\*\*2"),
        (lambda s: np.where(~(s.fixed > 0), s.x, 0), "np.logical_not"),
        (lambda s: ~(s.fixed > 0) | (s.x > 0), "np.logical_not"),
        (lambda s: (np.sin(s.fixed) > 0) + (np.cos(s.fixed) > 0) + s.x, r"1.0 \* "),
        (lambda s: np.interp(s.x, [0, 1], [0, s.sampled]), "tables of constants"),
        (lambda s: np.interp(s.x, [1, 0], [0, 1]), "rising order"),
        (lambda s: np.add(s.x, 1, where=False), "takes no where="),
        (lambda s: np.linalg.cholesky([[s.x, 0], [0, s.sampled]])[0, 0], "solve, inv and det work"),
        (lambda s: np.linalg.solve([[s.x, 1, 2], [0, 1, 2]], [1, 2])[0], "square matrix"),
        (lambda s: np.sin([s.x, 1.0])[0], "each element"),
    ],
)
def test_formulas_with_inconsistent_semantics_are_rejected(formula, message):
    with pytest.raises(ev.InputError, match=message):
        check_plant(create_simulation([formula]))


def test_fixed_parameter_supports_float_operations():
    formulas = [lambda s: np.sum(s.fixed) * s.x, lambda s: np.interp(s.x, [0, 1], [0, s.fixed]) if s.fixed > 0 else 0.0]
    simulation = create_simulation(formulas)
    check_plant(simulation)
    np.testing.assert_allclose(evaluate_in_all_simulators(simulation, [[2, 0, 0]]), [[[3, 1.5]]] * 3)
