import numpy as np
import pytest

from evoctl.controllers.families.custom import Tunable
from evoctl.graph import functions
from evoctl.linear.differentiation import DifferentiableProgram
from evoctl.rollouts.policy import predict_actions
from tests.linear.test_margins import Coupled, create_controller, create_law

READINGS = np.array([[0.31, 0.57], [-0.42, 0.23], [0.13, -0.71]])

FORMULAS = {
    "trigonometry": lambda a, b: np.sin(3 * a) * np.cos(b) + np.arctan2(a, b) + functions.wrap(12 * a) / 9,
    "activations": lambda a, b: np.tanh(a) + functions.softsign(4 * b) + functions.logistic(a - b),
    "powers": lambda a, b: np.exp(a) + np.sqrt(abs(b) + 0.1) + a / (2 + abs(b)),
    "limits": lambda a, b: np.maximum(a, b) + np.clip(b, -0.5, 0.5) + np.where((a > 0) & (b > 0), a, 2 * b),
    "table": lambda a, b: np.interp(a, [-1, 0, 0.2, 1], [0, 1, 3, 2]) + b,
    "modulo": lambda a, b: (a - b + 6) % 4 - 2,
    "quantizer": lambda a, b: np.rint(4000 * a) / 4000 + np.floor(4000 * b) / 4000,
}


def check_against_compiled_controller(controller, step, tolerance):
    program = DifferentiableProgram(controller.program, np.ones(2))
    actions, jacobians = program.evaluate(np.tile(controller.weights, (len(READINGS), 1)), READINGS)
    np.testing.assert_allclose(actions, predict_actions(controller, READINGS), atol=tolerance / 5)
    for column, offset in enumerate(step * np.eye(2)):
        difference = predict_actions(controller, READINGS + offset) - predict_actions(controller, READINGS - offset)
        np.testing.assert_allclose(jacobians[..., column], difference / (2 * step), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_matches_differences_of_compiled_controller(name, precision):
    def apply_formula(y1, y2, k=Tunable(0.8, range=(0, 2))):  # noqa: B008
        return [k * FORMULAS[name](y1, y2), y1]

    check_against_compiled_controller(create_law(apply_formula, Coupled().simulation, precision), 0.02, 0.02)


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize(("spec", "weight_count"), [("mlp:20,3", 131), ("mlp:4+tanh", 22)])
def test_network_matches_differences_of_compiled_controller(spec, weight_count, precision):
    candidate = np.random.default_rng(0).normal(0, 0.3, weight_count)
    check_against_compiled_controller(create_controller(spec, Coupled().simulation, precision, candidate), 0.05, 0.1)
