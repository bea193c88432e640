import numpy as np
import pytest
from sklearn import linear_model as linear
from sklearn import preprocessing as scalers
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import evoctl
from evoctl import from_sklearn
from evoctl.runs.run import open_run

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

STANDARD_X = np.random.default_rng(0).normal(size=(260, 3)).astype(np.float32).astype(float)
UNSCALED_X = (STANDARD_X * [0.01, 5, 3e6] + [0.2, 300, 0]).astype(np.float32).astype(float)
Y = np.sin(STANDARD_X[:, 0]) + STANDARD_X[:, 1] * STANDARD_X[:, 2]
TWO_TARGETS = np.column_stack([Y, STANDARD_X[:, 0] ** 2])
LABELS = np.array([-3, 2, 7])[np.digitize(Y, [-0.4, 0.4])]


def create_mlp(activation, sizes=(5,), estimator_class=MLPRegressor):
    return estimator_class(hidden_layer_sizes=sizes, activation=activation, solver="lbfgs", max_iter=20, random_state=0)


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (KernelRidge(0.01, kernel="rbf", gamma=0.3), STANDARD_X, TWO_TARGETS),
        (KernelRidge(kernel="rbf"), STANDARD_X, Y),
        (KernelRidge(), STANDARD_X, Y),
        (linear.Ridge(), STANDARD_X, TWO_TARGETS),
        (linear.LinearRegression(fit_intercept=False), UNSCALED_X, Y),
        (linear.Lasso(0.01), STANDARD_X, Y),
        (GridSearchCV(linear.Ridge(), {"alpha": [1, 100]}), STANDARD_X, Y),
        (DecisionTreeRegressor(), UNSCALED_X, TWO_TARGETS),
        (DecisionTreeRegressor(), STANDARD_X, np.full(len(Y), 2.5)),
        (create_mlp("relu", (20, 4)), STANDARD_X, TWO_TARGETS),
        (create_mlp("logistic"), STANDARD_X, Y),
        (create_mlp("identity"), STANDARD_X, Y),
        (make_pipeline(scalers.StandardScaler(), create_mlp("tanh")), UNSCALED_X, Y),
        (make_pipeline(scalers.StandardScaler(with_mean=False), linear.Ridge()), UNSCALED_X, Y),
        (make_pipeline(scalers.MinMaxScaler((-1, 2), clip=True), linear.Ridge()), UNSCALED_X, Y),
        (make_pipeline(scalers.RobustScaler(), "passthrough", KernelRidge(kernel="rbf")), UNSCALED_X, Y),
        (
            TransformedTargetRegressor(create_mlp("tanh"), transformer=scalers.StandardScaler()),
            STANDARD_X,
            TWO_TARGETS + 2,
        ),
        (linear.LogisticRegression(), STANDARD_X, LABELS),
        (linear.RidgeClassifier(), STANDARD_X, Y > 0),
        (DecisionTreeClassifier(max_depth=4), STANDARD_X, np.column_stack([LABELS, Y > 1])),
        (make_pipeline(scalers.MaxAbsScaler(), create_mlp("relu", estimator_class=MLPClassifier)), UNSCALED_X, LABELS),
        (create_mlp("tanh", estimator_class=MLPClassifier), STANDARD_X, TWO_TARGETS > 0.5),
    ],
    ids=lambda value: "".join(repr(value).split())[:50] if hasattr(value, "fit") else "",
)
def test_predictions_match_sklearn(model, x, y):
    model = clone(model).fit(x[:60], y[:60])
    expected = model.predict(x).reshape(len(x), -1).astype(float)
    np.testing.assert_allclose(from_sklearn(model).predict(x), expected, atol=1e-4)


@pytest.mark.parametrize("scaler", ["passthrough", scalers.StandardScaler(), scalers.MinMaxScaler()], ids=str)
def test_tree_agrees_on_either_side_of_every_threshold(scaler):
    model = make_pipeline(clone(scaler) if scaler != "passthrough" else scaler, DecisionTreeRegressor(random_state=0))
    nodes = model.fit(UNSCALED_X[:60], Y[:60])[-1].tree_
    row_by_node = model[-1].decision_path(model[:-1].transform(UNSCALED_X[:60])).toarray().argmax(axis=0)
    rows = []
    for node in np.flatnonzero(nodes.feature >= 0):
        column = nodes.feature[node]
        threshold = model[:-1].inverse_transform(np.full((1, 3), nodes.threshold[node]))[0, column]
        nearby_rows = np.tile(UNSCALED_X[row_by_node[node]], (41, 1)).astype(np.float32)
        nearby_rows[:, column] = (np.float32(threshold).view(np.int32) + np.arange(-20, 21, dtype=np.int32)).view(
            np.float32
        )
        rows.append(nearby_rows.astype(float))
    expected = model.predict(np.vstack(rows))
    assert np.mean(np.ptp(expected.reshape(-1, 41), axis=1) > 0) > 0.8  # the rows lie on both sides of the thresholds
    np.testing.assert_array_equal(from_sklearn(model).predict(np.vstack(rows))[:, 0], expected.astype(np.float32))


@pytest.mark.parametrize(
    "model", [KernelRidge(kernel="rbf"), DecisionTreeRegressor(), create_mlp("relu", (4, 4)), linear.Ridge()], ids=str
)
def test_fallback_applies_to_non_finite_but_not_large_input(model):
    converted = from_sklearn(clone(model).fit(STANDARD_X[:20], 100 + 1e4 * Y[:20]))
    (module,) = evoctl.export(converted, "python").files
    exec(module.read_text(), namespace := {})
    controller = namespace["Controller"]()
    for non_finite_value in np.nan, np.inf:
        assert controller.step([0.0, non_finite_value, 0.0]) == [0.0]
        assert controller.status != 0
    for large_observation in [3e38, -3e38, 3e38], [-3e38, 1.0, 1e30]:
        assert np.isfinite(controller.step(large_observation)).all()
        assert controller.status == 0


def test_task_sets_action_limits():
    converted = from_sklearn(linear.Ridge().fit(STANDARD_X, 10 * STANDARD_X[:, 0]), task="Pendulum-v1")
    assert np.abs(converted.predict(STANDARD_X)).max() == 2
    assert open_run(converted).controller.provenance["task"] == "Pendulum-v1"
    with pytest.raises(evoctl.InputError, match="needs 4 inputs"):
        from_sklearn(linear.Ridge().fit(STANDARD_X, Y), task="CartPole-v1")


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (linear.Ridge(), None, "not fitted"),
        (RandomForestRegressor(2), Y, "cannot be imported"),
        (KernelRidge(kernel="poly"), Y, "cannot be imported"),
        (linear.PoissonRegressor(), Y**2, "cannot be imported"),
        (make_pipeline(scalers.PolynomialFeatures(), linear.Ridge()), Y, "PolynomialFeatures"),
        (DecisionTreeClassifier(), np.where(Y > 0, "up", "down"), "LabelEncoder"),
        (KernelRidge(1e-11, kernel="rbf", gamma=0.01), Y, "large weights cancel"),
    ],
)
def test_unsupported_or_inaccurate_model_is_rejected(model, y, message, tmp_path):
    with pytest.raises(evoctl.EvoctlError, match=message):
        from_sklearn(model if y is None else clone(model).fit(STANDARD_X, y))
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "model",
    [linear.Ridge(), KernelRidge(kernel="rbf"), DecisionTreeRegressor(max_depth=4), create_mlp("tanh")],
    ids=str,
)
def test_task_matches_features_by_name(model):
    model = clone(model).fit(STANDARD_X, Y)
    model.feature_names_in_ = np.array(["rate", "cos_angle", "sine"], object)
    actual = from_sklearn(model, STANDARD_X, task="Pendulum-v1").predict(STANDARD_X[:, [1, 2, 0]])[:, 0]
    np.testing.assert_allclose(actual, model.predict(STANDARD_X).clip(-2, 2), atol=1e-4)


def test_task_converts_the_unit_in_a_feature_name():
    degrees = STANDARD_X * [1, 1, 180 / np.pi]
    model = make_pipeline(scalers.MinMaxScaler(), linear.LinearRegression()).fit(degrees, STANDARD_X[:, 2] / 4)
    model[0].feature_names_in_ = np.array(["cos_angle", "sin_angle", "rate_dps"], object)
    with pytest.warns(UserWarning, match="Converted the feature rate_dps from dps to rad/s"):
        converted = from_sklearn(model, degrees, task="Pendulum-v1")
    np.testing.assert_allclose(converted.predict(STANDARD_X)[:, 0], STANDARD_X[:, 2] / 4, atol=1e-5)


def test_difference_includes_the_rounding_of_inputs_to_float32():
    offsets = np.random.default_rng(0).uniform(0, 1, (200, 1))
    rows = 2e8 + 1e4 * offsets
    model = make_pipeline(scalers.StandardScaler(), linear.LinearRegression()).fit(rows, rows[:, 0] - 2e8)
    converted = from_sklearn(model, rows)
    assert converted.difference == np.abs(converted.predict(rows)[:, 0] - model.predict(rows)).max() > 7
    rows = 2e8 + 100 * offsets
    with pytest.raises(evoctl.EvoctlError, match=r"float32 rounds the input x0, near 2e\+08"):
        from_sklearn(model.fit(rows, rows[:, 0] - 2e8), rows)
