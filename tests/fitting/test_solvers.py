import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

from evoctl.contract import Contract, Input, Output
from evoctl.controllers.pretrained import flatten_weights
from evoctl.fitting.kernel_ridge import compute_kernel
from evoctl.fitting.problem import Problem, create_linear_loss
from evoctl.fitting.solvers import FitConfig, solve
from evoctl.rollouts.policy import predict_actions

X = np.random.default_rng(0).normal(3, 2, (120, 2))
CONTINUOUS_CASE = (Output("a", -0.5, 0.5, 0), Output("b", 0, 9, 0)), np.column_stack([np.sin(X[:, 0]), X[:, 1]])
DISCRETE_CASE = (
    (Output("a", 0, 6, 0, discrete=True), Output("b", 0, 1, 0, discrete=True)),
    np.column_stack([3.0 * np.digitize(X[:, 0], [2, 4]), X[:, 1] > 3]),
)


def test_closed_form_matches_sklearn_ridge():
    ridge = Ridge(7.0).fit(X, CONTINUOUS_CASE[1])
    expected = np.column_stack([ridge.intercept_, ridge.coef_])
    np.testing.assert_allclose(create_linear_loss(X, CONTINUOUS_CASE[1], 7.0).find_minimum(), expected, rtol=1e-9)


def test_kernel_is_accurate_with_large_offset():
    np.testing.assert_allclose(compute_kernel(X + 1e7, X[:9] + 1e7, 0.3), rbf_kernel(X, X[:9], gamma=0.3), atol=1e-8)


@pytest.mark.parametrize("spec", ["linear", "tree:3", "rbf:8", "mlp:3,2"])
@pytest.mark.parametrize(("outputs", "y"), [CONTINUOUS_CASE, DISCRETE_CASE], ids=["continuous", "discrete"])
def test_solution_predictions_are_bit_identical_to_controller(spec, outputs, y):
    contract = Contract((Input("p", -3, 9), Input("q", -3, 9)), outputs)
    solution = solve(Problem(contract, X[:60], y[:60]), FitConfig.parse(spec, None, None, 0))
    controller = solution.create_controller(flatten_weights(solution.network))
    np.testing.assert_array_equal(solution.predict_actions(X), predict_actions(controller, X))


def test_closed_form_does_not_import_sklearn(workdir):
    np.savetxt("log.csv", X[:20], delimiter=",")
    code = "import evoctl, sys; [evoctl.fit('log.csv', test='log.csv', controller=c) for c in ('linear', 'rbf')]"
    subprocess.run([sys.executable, "-c", code + "; assert 'sklearn' not in sys.modules"], check=True)
