import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.kernel_ridge import KernelRidge

import evoctl
from evoctl import fit
from evoctl.cli.main import main
from evoctl.rollouts.policy import predict_actions
from evoctl.runs.run import open_run

pytestmark = pytest.mark.usefixtures("workdir")

X = np.random.default_rng(0).uniform(-1, 1, (300, 3)).astype(np.float32).astype(float)
SMOOTH_TARGET = 2 + np.tanh(X[:, 0] - X[:, 1]) + 0.5 * X[:, 2] ** 2


def write_log(*columns, header="", name="log.csv"):
    np.savetxt(name, np.column_stack(columns), "%.17g", ",", header=header, comments="")
    return name


def predict_rows(fitted, rows):
    return predict_actions(open_run(fitted).controller, rows)


def test_explicit_gamma_matches_kernel_ridge_and_reports_controller_errors():
    fitted = fit(
        write_log(X[:40], SMOOTH_TARGET[:40]), test=write_log(X[40:], SMOOTH_TARGET[40:], name="test.csv"), gamma=0.1
    )
    expected = KernelRidge(0.001, kernel="rbf", gamma=0.1).fit(X[:40], SMOOTH_TARGET[:40]).predict(X[40:])
    actual = predict_rows(fitted, X[40:])[:, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    residuals = np.abs(actual - SMOOTH_TARGET[40:])
    assert fitted.test_rmse == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=1e-12)
    assert fitted.test_within_10pct == np.mean(residuals <= 0.1 * SMOOTH_TARGET[40:])


@pytest.mark.parametrize(
    ("spec", "max_error_fraction"), [("linear", 0.45), ("tree:6", 0.4), ("rbf:30", 0.05), ("mlp:6", 0.05)]
)
def test_each_family_fits_outputs_in_any_units_and_its_exports_verify(spec, max_error_fraction):
    inputs = X * [1e-4, 5, 1e7] + [0, 300, 0]
    outputs = np.column_stack([1e3 * SMOOTH_TARGET, 1e-3 * X[:, 0]])
    fitted = fit(
        write_log(inputs[:200], outputs[:200]),
        outputs="4-5",
        controller=spec,
        test=write_log(inputs, outputs, name="t"),
    )
    assert np.all(fitted.test_rmse_by_output < max_error_fraction * outputs.std(axis=0))
    evoctl.export(fitted)
    assert evoctl.verify(fitted).ok
    np.testing.assert_array_equal(open_run(fitted).load_inputs(), inputs[:200].astype(np.float32))


@pytest.mark.parametrize("spec", ["linear", "tree:6", "rbf:30", "mlp:4"])
def test_discrete_outputs_are_classified(spec):
    gear = 1 + np.digitize(X[:, 0], [-0.3, 0.3]) * 2
    brake = X[:, 1] > 0
    header = "a,b,c,gear (choice 1 to 5),brake (choice 0 to 1),idle (choice 0 to 3)"
    fitted = fit(write_log(X, gear, brake, np.full(300, 2), header=header), outputs=["gear", 5, 6], controller=spec)
    actual = predict_rows(fitted, X)
    assert actual.dtype == np.int32
    assert set(actual[:, 0]) == {1, 3, 5}
    assert set(actual[:, 2]) == {2}
    assert fitted.test_accuracy > 0.95


@pytest.mark.parametrize(("y", "family"), [(X @ [1, 2, 3], "linear"), (np.sign(X[:, 0].round()), "tree")])
def test_auto_selects_cheapest_family_within_error_tolerance(y, family):
    assert fit(write_log(X.round(1) if family == "tree" else X, y), test="log.csv").controller.startswith(family)


def test_tree_reproduces_logged_levels_exactly():
    levels = np.array([0.0, 3.0, -700.0])[np.digitize(X[:, 0], [-0.5, 0.2])]
    np.testing.assert_array_equal(predict_rows(fit(write_log(X, levels), controller="tree:2"), X)[:, 0], levels)


@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e36])
def test_repeated_and_constant_columns_need_no_penalty(magnitude):
    name = write_log(X * magnitude, X * magnitude, np.full(300, 0.1), X[:, 0] * magnitude)
    assert fit(name, test=name, controller="linear", alpha=0).test_rmse < 1e-6 * magnitude


def test_cross_validation_detects_overfitting_with_duplicate_adjacent_rows():
    noise = np.random.default_rng(1).normal(size=100)
    fitted = fit(write_log(np.repeat(X[:100], 5, axis=0), np.repeat(noise, 5)), controller="tree:40")
    assert fitted.train_rmse < 1e-6
    assert fitted.test_rmse > 1
    assert fitted.test_rows == 500


@pytest.mark.parametrize(
    ("optimizer", "settings", "max_rmse_ratio"),
    [
        ("cmaes", {"gamma": 0.1}, 1.01),
        ("epso", {"gamma": 1.0, "population": 50, "generations": 500}, 1.2),
        ("cmaes", {"controller": "rbf:8"}, 1.01),
        ("pso", {"controller": "linear"}, 1.01),
        ("cmaes", {"controller": "mlp:2", "generations": 300}, 1.5),
        ("cmaes", {"controller": "tree:2"}, 1.2),
    ],
)
def test_evolution_reaches_sklearn_error(optimizer, settings, max_rmse_ratio):
    fitted = fit(
        write_log(X[:30], SMOOTH_TARGET[:30]),
        test=write_log(X, SMOOTH_TARGET, name="test.csv"),
        optimizer=optimizer,
        **settings,
    )
    assert fitted.test_rmse < max_rmse_ratio * fitted.sklearn.test_rmse


def test_evolution_ignores_solver_weights_and_is_reproducible():
    settings = {"test": write_log(X[:30], SMOOTH_TARGET[:30]), "gamma": 0.1, "optimizer": "eo", "generations": 2}
    first, same_seed, other_seed = (fit("log.csv", seed=seed, **settings) for seed in (1, 1, 2))
    assert first.train_rmse == same_seed.train_rmse != other_seed.train_rmse
    assert first.train_rmse > 5 * first.sklearn.train_rmse


def test_evolution_uses_minibatches_for_long_log():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    name = write_log(x, x[:, 0] > 2 * x[:, 1], header="a,b,push (choice 0 to 1)")
    assert fit(name, test=name, controller="linear", optimizer="cmaes", generations=60).test_accuracy > 0.99


def test_task_matches_columns_by_name_and_converts_units():
    name = write_log(np.degrees(X[:, 0]), X[:, 1], X[:, 0] - 2 * X[:, 1], header="Encoder (DEG),setpoint,volts")
    fitted = fit(name, test=name, task="servo", controller="linear")
    assert fitted.inputs == ("setpoint", "Encoder")
    np.testing.assert_allclose(predict_rows(fitted, [[0.25, 1.0]]), [[0.5]], atol=1e-5)


@pytest.mark.parametrize("header", ["EPISODE,REWARD,OBS.X,ACT.U (-1 TO 1)", "step,reward,obs.x,act.u (-1 to 1)"])
def test_edited_episode_log_excludes_reward_column(header):
    fitted = fit(write_log(X, X[:, 2], header=header), controller="linear", test="log.csv")
    assert predict_rows(fitted, [[0.5], [9]])[:, 0] == pytest.approx([0.5, 1])


def test_test_columns_are_matched_by_name():
    y = X @ [1, 2, 3]
    test = write_log(y, X[:, ::-1], X[:, 0], header="y,C,b,a,spare", name="test.csv")
    assert fit(write_log(X, y, header="a,b,c,y"), test=test, controller="linear").test_rmse < 1e-5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": "a,y", "outputs": "y"}, r"column 4 \(y\) is both"),
        ({"controller": "rnn:4"}, "Choose from: auto, linear, tree, rbf, mlp"),
        ({"controller": "rbf:4,4"}, "like rbf:40"),
        ({"controller": "mlp:400,400"}, "over 100,000 weights"),
        ({"controller": "tree", "gamma": 1}, "has none"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"population": 10}, "Add --optimizer"),
        ({"optimizer": "neat"}, "fixed set of weights"),
        ({"task": "CartPole-v1"}, "the task has 4 inputs"),
        ({"task": "MountainCar-v0", "inputs": "a,b"}, r"line 2, column 4 \(y\).* is not a choice from 0 to 2"),
        ({"test": "a (mm),b,c,y\n1,2,3,4"}, "in 'm' in log.csv, but in 'mm'"),
        ({"test": "a,b,y\n1,2,3"}, "no columns named 'c'"),
        ({"test": "1,2,3\n4,5,6"}, "has 3 columns"),
        ({"test": "a,b,c,y\n1,1e39,3,4"}, "line 2, column 2 .* too large for float32"),
    ],
)
def test_invalid_settings_raise_input_error_and_create_no_run(settings, message):
    if "test" in settings:
        Path("test.csv").write_text(settings["test"])
        settings = {"test": "test.csv"}
    with pytest.raises(evoctl.InputError, match=message):
        fit(write_log(X, SMOOTH_TARGET, header="a (m),b,c,y"), **settings)
    assert not list(Path().glob("runs/*"))


def test_kernel_over_memory_limit_is_rejected_with_maximum_size():
    with pytest.raises(evoctl.InputError, match=r"20,000 centres needs 9.60 GB .* is rbf:9128"):
        fit(write_log(np.arange(20_000), np.arange(20_000)), controller="rbf:1000000")


def test_command_prints_selected_and_excluded_columns():
    rows = "".join(f"{a:.3f};{b:.3f};{a + b:.3f};auto\n" for a, b, _ in X[:20]).replace(".", ",")
    Path("rig.csv").write_text("Rig 3\n\nangle (rad);speed;volts (V);mode\n" + rows)
    result = CliRunner().invoke(main, ["fit", "rig.csv", "--gamma", "1", "--optimizer", "cmaes", "--test", "rig.csv"])
    assert "Excluded column 4 (mode)" in result.stderr
    assert all(text in result.stdout for text in ("inputs   angle, speed", "outputs  volts", "(closed form)"))
    json_result = json.loads(CliRunner().invoke(main, ["fit", "rig.csv", "--controller", "linear", "--json"]).stdout)
    assert {"run", "seconds", "train_rmse", "train_within_10pct", "test_within_10pct"} <= set(json_result)
    assert json_result["test_rmse"] < 1e-3
