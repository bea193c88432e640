import numpy as np
import pytest

from evoctl.contract import Contract, Input, Output
from evoctl.fitting import cross_validation
from evoctl.fitting.cross_validation import cross_validate
from evoctl.fitting.problem import Problem, assign_folds
from evoctl.fitting.solvers import FitConfig, solve

CONTRACT = Contract((Input("x", -1, 1),), (Output("y", -9, 9, 0),))


@pytest.fixture
def solve_calls(monkeypatch):
    """Return a list of the family and row count of each `solve` call. For speed, each call fits a linear model."""
    calls = []

    def record_call(problem, config):
        calls.append((config.spec.family, len(problem.inputs)))
        return solve(problem, FitConfig.parse("linear", None, None, 0))

    monkeypatch.setattr(cross_validation, "solve", record_call)
    return calls


def run_cross_validation(row_count):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, row_count, 1))
    validator = cross_validation.CrossValidator(Problem(CONTRACT, x, y), FitConfig(None))
    validator.solve()
    return cross_validate(validator, None)[0]


def test_family_selection_and_testing_reuse_solutions(solve_calls):
    assert run_cross_validation(50).row_count == 50
    assert sorted(solve_calls) == sorted(
        [
            ("linear", 50),
            *[(family, 40) for family in (solver_family.name for solver_family in cross_validation.SOLVERS)] * 5,
        ]
    )


def test_long_log_selects_family_on_two_folds_of_a_sample(solve_calls):
    assert run_cross_validation(30_000).row_count == 6000
    assert [row_count < 2000 for family, row_count in solve_calls if family == "mlp"] == [True, True]
    assert solve_calls[-2:] == [("linear", 30_000), ("linear", 24_000)]


def test_held_out_fold_does_not_affect_family_selection(monkeypatch):
    def get_residuals(_, spec, fold):
        return np.full((1, 1), 9.0 if (spec.family, fold) == ("linear", 3) else 1.0)

    monkeypatch.setattr(cross_validation.CrossValidator, "_get_residuals", get_residuals)
    x = np.linspace(-1, 1, 50)[:, None]
    validator = cross_validation.CrossValidator(Problem(CONTRACT, x, x), FitConfig(None))
    assert [validator.solve(fold).config.spec.family for fold in (None, 2, 3)] == ["tree", "tree", "linear"]
    np.testing.assert_array_equal(validator.solve(3).problem.inputs, x[assign_folds(50, 0) != 3])
