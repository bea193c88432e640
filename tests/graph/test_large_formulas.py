"""Large interpolation tables against NumPy, and the early refusal of a formula that exceeds the node limit."""

import numpy as np
import pytest

import evoctl as ev
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.fast_math import apply_fast_math
from evoctl.compiler.kernel import BatchAxis
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.graph import Tracer, node, repeat
from evoctl.graph.passes import sort_topologically
from evoctl.tasks.loading import load_task
from tests.support.targets import KernelTarget, make_contract, record_actions

GRIDS = {
    "uniform": np.linspace(-2, 3, 3000),
    "cubic": np.linspace(-1.2, 1.4, 3000) ** 3,
    "logarithmic": np.geomspace(1e-6, 1e6, 34),
    "with a jump": np.sort([*np.linspace(0, 4, 65), 1 + 1e-12]),
}


def trace_formula(formula):
    tracer = Tracer()
    tracer.add_output("y", [formula(tracer.add_input("x", 1)[0])])
    return tracer.build_program()


def evaluate_formula(formula, points):
    kernel = CpuKernel(apply_fast_math(trace_formula(formula)), {"x": BatchAxis.EPISODE}, width=4)
    job = CpuJob(kernel, np.zeros((1, 0)), len(points), {"x": points})
    job.run(1)
    return job.get_output("y").ravel()


@pytest.mark.parametrize("name", GRIDS)
def test_large_table_matches_numpy(name):
    xs = GRIDS[name]
    generator = np.random.default_rng(0)
    ys = generator.uniform(-1, 1, len(xs))
    between = np.interp(generator.uniform(0, len(xs), 2000), range(len(xs)), xs)
    points = np.float32([*xs, *between, -1e30, 1e30, -np.inf, np.inf, np.nan])
    points = points[points != 1]  # float32 cannot distinguish the two sides of the jump
    # The table is stored in float32, and its random values make the slopes steep.
    expected = np.interp(points, xs if name == "with a jump" else np.float32(xs), ys)
    tolerance = 1e-3 if name == "uniform" else 1e-6  # a computed index can be off by one, within rounding of a point
    np.testing.assert_allclose(evaluate_formula(lambda x: np.interp(x, xs, ys), points), expected, atol=tolerance)


def test_table_lookup_works_in_a_loop():
    xs = GRIDS["cubic"]

    def iterate_cosine(x):
        return repeat(3, lambda values: [np.interp(values[0], xs, np.cos(xs))], [x])[0]

    points = np.linspace(-1, 1, 50)
    np.testing.assert_allclose(evaluate_formula(iterate_cosine, points), np.cos(np.cos(np.cos(points))), atol=1e-5)


@pytest.mark.parametrize("exponent", [1, 3])
def test_node_count_does_not_grow_with_table(exponent):
    def count_nodes(point_count):
        xs = np.linspace(-1, 1, point_count) ** exponent
        return len(sort_topologically(trace_formula(lambda x: np.interp(x, xs, xs**2)).roots))

    assert count_nodes(5000) <= count_nodes(50) < 50


def test_integer_law_keeps_precision_of_logarithmic_table(workdir):
    xs = np.geomspace(1e-3, 1e3, 40)
    (workdir / "law.py").write_text(
        "import numpy as np, evoctl as ev\n"
        "def compute_action(x0, gain=ev.Tunable(1.0, range=(0.9, 1.1))):\n"
        f"    return gain * np.interp(x0, {xs.tolist()}, {np.sin(xs).tolist()})"
    )
    architecture = quantize_architecture(build_architecture("law.py:compute_action", make_contract(1)), "int16")
    rows = np.random.default_rng(0).uniform(-2, 2, (300, 1))
    actions = record_actions(KernelTarget(architecture.create_controller(architecture.space.start)), rows)[:, 0]
    np.testing.assert_allclose(actions, np.interp(rows[:, 0], xs, np.sin(xs)), atol=2e-4)


def test_oversized_plant_is_refused_while_it_is_traced(monkeypatch):
    monkeypatch.setattr(node, "_MAX_TRACED_NODES", 2000)
    iterations = iter(range(10**6))

    class Oversized(ev.Plant):
        dt = 0.1
        duration = 1.0
        x = ev.State(1.0)
        y = ev.Sensor((-1, 1))
        u = ev.Actuator((-1, 1))

        def dynamics(self):
            rate = self.x
            for _ in iterations:
                rate = rate * self.u
            return {"x": rate}

        def measure(self):
            return {"y": self.x}

        def cost(self):
            return self.x

    with pytest.raises(ev.InputError, match="over 100,000 operations"):
        load_task(Oversized)
    assert next(iterations) <= 2000
    assert len(trace_formula(lambda x: sum(x * index for index in range(1000))).roots) == 1  # the limit has ended
