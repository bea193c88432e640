"""The solver of each family: closed-form least squares where it exists, and otherwise scikit-learn."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.controllers.builder import MAX_WEIGHTS, check_weight_count
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.networks import FittedDenseNetwork
from evoctl.controllers.families.registry import FAMILIES, LINEAR, MLP, RBF, TREE, Family
from evoctl.controllers.families.tree import FittedTree
from evoctl.controllers.outputs import ClassificationHead, RegressionHead
from evoctl.controllers.pretrained import FittedModel, Network, flatten_weights
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.fitting import kernel_ridge
from evoctl.fitting.kernel_ridge import check_kernel_size
from evoctl.fitting.problem import MIN_RIDGE_FRACTION, Problem, create_linear_loss, sample_row_indices
from evoctl.rollouts.policy import predict_raw_outputs


@dataclass(frozen=True)
class FitConfig:
    """The settings of a fit. A field that is None is selected from the data."""

    spec: Spec | None
    gamma: float | None = None
    alpha: float | None = None
    seed: int = 0

    @classmethod
    def parse(cls, controller: str, gamma: float | None, alpha: float | None, seed: int) -> FitConfig:
        """Return the config for the spec `controller`. Raise InputError if `gamma` or `alpha` does not apply to it."""
        spec = Spec.parse(controller)
        if spec == Spec("auto"):
            if gamma is None:
                return cls(None, None, alpha, seed)
            spec = Spec(RBF.name)
        family = FAMILIES.get(spec.family)
        if family is None or family not in SOLVERS:
            raise make_unknown_name_error("controller to fit", controller, ["auto", *(key.name for key in SOLVERS)])
        solver = SOLVERS[family]
        default_sizes = solver.default_sizes
        if len(spec.sizes) > family.max_size_count or spec.options - solver.options:
            raise InputError(
                f"{spec} has unsupported sizes or options. Use a spec like {Spec(spec.family, default_sizes)}."
            )
        if gamma is not None and family is not RBF:
            raise InputError(f"gamma sets the width of an rbf's kernel, and {spec} has none. Remove gamma.")
        if alpha is not None and solver.default_alpha is None:
            raise InputError(f"alpha is a penalty on weights, which {spec} does not use. Remove alpha.")
        return cls(replace(spec, sizes=spec.sizes or default_sizes), gamma, alpha, seed)


def check_size_limits(spec: Spec, problem: Problem) -> None:
    """Raise InputError if fitting `spec` to `problem` would exceed the memory or weight limit."""
    row_count, input_count = problem.inputs.shape
    score_count = sum(head.score_count for head in problem.heads)
    if FAMILIES[spec.family] is RBF:
        check_kernel_size(min(spec.sizes[0], row_count), input_count, score_count)
    elif FAMILIES[spec.family] is TREE:
        max_depth = (MAX_WEIGHTS // (1 + score_count)).bit_length() - 1
        if spec.sizes[0] > max_depth and row_count * (1 + score_count) > MAX_WEIGHTS:
            raise InputError(
                f"{spec} could exceed {MAX_WEIGHTS:,} weights. The deepest within the limit is tree:{max_depth}."
            )
    else:
        layer_shapes = pairwise([input_count, *spec.sizes, score_count])
        check_weight_count(spec, sum((1 + fan_in) * size for fan_in, size in layer_shapes))


_MLP_SAMPLE_ROWS = 5000
_MLP_ITERATIONS = 500
_MLP_REFINEMENT_ITERATIONS = 10
_MLP_MAX_ACTIVATIONS = 2_000_000  # rows times neurons in one batch, which bounds memory use


class Solution(NamedTuple):
    problem: Problem
    network: Network
    config: FitConfig  # with the selected spec and hyperparameters

    def create_controller(self, weights: Floats) -> Controller:
        model = FittedModel(self.problem.scalings, self.network, self.problem.heads)
        return model.create_controller(self.problem.contract, weights)

    def predict_actions(self, inputs: Floats, weights: Floats | None = None) -> Floats:
        """Return the actions for `inputs`, using `weights` or by default the solver's weights.

        The controller's overflow guards are omitted, which makes compilation faster.
        """
        weights = flatten_weights(self.network) if weights is None else weights
        scores = iter(predict_raw_outputs(self.network, weights, self.problem.scale_inputs(inputs)).T)
        actions = []
        for head, output in zip(self.problem.heads, self.problem.contract.outputs, strict=True):
            head_scores = list(islice(scores, head.score_count))
            if isinstance(head, RegressionHead):
                actions.append(head.compute_action(output, head_scores))
            else:
                index_head = ClassificationHead(tuple(range(len(head.classes))))
                actions.append(np.take(head.classes, index_head.compute_action(output, head_scores)))
        return np.stack(actions, axis=1, dtype=float)


def load_libraries(problem: Problem, config: FitConfig) -> None:
    """Import scikit-learn if fitting `problem` with `config` requires it.

    The import takes a second, and its BLAS library must be loaded before the thread count is limited.
    """
    family = FAMILIES[config.spec.family] if config.spec else None
    sizes = config.spec.sizes if config.spec else ()
    is_ridge = family is LINEAR and not problem.contract.is_discrete
    is_kernel_ridge = family is RBF and len(problem.inputs) <= min(sizes[0], kernel_ridge.MAX_TUNING_CENTERS)
    if not (is_ridge or is_kernel_ridge):
        importlib.import_module("sklearn.base")


def solve(problem: Problem, config: FitConfig) -> Solution:
    """Return the solution of `problem`. `config.spec` must not be None."""
    spec = config.spec
    gamma = config.gamma
    alpha = config.alpha
    assert spec
    family = FAMILIES[spec.family]
    solver = SOLVERS[family]
    problem = replace(problem, has_power_of_two_scales=True) if family is TREE else problem
    if family is RBF and gamma is None:
        gamma, alpha = kernel_ridge.tune_hyperparameters(
            problem.features, problem.targets, spec.sizes[0], alpha, config.seed
        )
    config = replace(config, gamma=gamma, alpha=solver.default_alpha if alpha is None else alpha)
    with warnings.catch_warnings():
        # Reaching the iteration limit is expected, and the remaining error is reported.
        warnings.filterwarnings("ignore", ".*failed to converge")
        return Solution(problem, solver.fit_network(problem, spec.sizes, config), config)


def _fit_linear(problem: Problem, _: tuple[int, ...], config: FitConfig) -> Network:
    """Return the ridge regression for `problem`, or a logistic regression for each output if it is discrete."""
    features = problem.features
    alpha = max(config.alpha or 0.0, MIN_RIDGE_FRACTION * features.size)
    if not problem.contract.is_discrete:
        return FittedDenseNetwork([create_linear_loss(features, problem.targets, alpha).find_minimum()])

    from sklearn.linear_model import LogisticRegression

    layers = []
    for column in problem.outputs.T:
        if np.ptp(column):
            # `sample_weight` sets the penalty, because the penalty's keyword differs between scikit-learn versions.
            classifier = LogisticRegression(tol=1e-6).fit(features, column, sample_weight=1 / alpha)
            layers.append(create_layer(classifier.coef_, classifier.intercept_))
        else:
            layers.append(create_layer(np.zeros(features.shape[1]), 1.0))
    return FittedDenseNetwork([np.vstack(layers)])


def _fit_tree(problem: Problem, sizes: tuple[int, ...], config: FitConfig) -> Network:
    """Return a regression tree for `problem`. On +-1 targets its loss is Gini impurity, so it also classifies."""
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(max_depth=sizes[0], random_state=config.seed).fit(problem.features, problem.targets)
    return convert_tree(tree, tree.tree_.value[:, :, 0])


def _fit_rbf(problem: Problem, sizes: tuple[int, ...], config: FitConfig) -> Network:
    assert config.gamma is not None and config.alpha is not None
    return kernel_ridge.fit_rbf(problem.features, problem.targets, sizes[0], config.gamma, config.alpha, config.seed)


def _fit_mlp(problem: Problem, sizes: tuple[int, ...], config: FitConfig) -> Network:
    """Return an MLP with hidden layers of `sizes`, fitted on a sample of `problem`, then refined on all rows."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    # float32 is twice as fast as float64, with the same accuracy.
    features = problem.features.astype(np.float32)
    scores = problem.targets.astype(np.float32)
    estimator_class = MLPClassifier if problem.contract.is_discrete else MLPRegressor
    targets = scores > 0 if problem.contract.is_discrete else scores
    targets = targets[:, 0] if targets.shape[1] == 1 else targets
    mlp = estimator_class(hidden_layer_sizes=sizes, activation="tanh", solver="lbfgs", tol=1e-6, warm_start=True)
    mlp.set_params(alpha=config.alpha, random_state=config.seed)
    row_count = len(targets)
    extreme_rows = [targets.argmin(axis=0), targets.argmax(axis=0)]
    stages = [(_MLP_ITERATIONS, sample_row_indices(row_count, _MLP_SAMPLE_ROWS, config.seed))]
    if row_count > _MLP_SAMPLE_ROWS:
        batch_count = -(-row_count // max(_MLP_SAMPLE_ROWS, _MLP_MAX_ACTIVATIONS // sum(sizes)))
        stages += [
            (_MLP_REFINEMENT_ITERATIONS, np.arange(offset, row_count, batch_count)) for offset in range(batch_count)
        ]
    for iteration_count, rows in stages:
        rows = np.union1d(rows, extreme_rows)  # so that no class is missing
        mlp.set_params(max_iter=iteration_count).fit(features[rows], targets[rows])
        for layers in mlp.coefs_, mlp.intercepts_:  # L-BFGS returns float64, which the next stage would then use
            layers[:] = [layer.astype(np.float32) for layer in layers]
    return convert_mlp(mlp)


@dataclass(frozen=True)
class Solver:
    """The function that fits one family, and its defaults."""

    fit_network: Callable[[Problem, tuple[int, ...], FitConfig], Network]
    default_sizes: tuple[int, ...]
    default_alpha: float | None  # None if the family has no weight penalty
    options: frozenset[str] = frozenset()  # the options that its spec accepts


# The families that can be fitted, in order of increasing cost on a microcontroller.
SOLVERS: dict[Family, Solver] = {
    LINEAR: Solver(_fit_linear, (), 1e-6),
    TREE: Solver(_fit_tree, (6,), None),
    RBF: Solver(_fit_rbf, (40,), 1e-3),
    MLP: Solver(_fit_mlp, (16,), 1e-2, frozenset({"tanh"})),
}


def create_layer(weights: Any, biases: Any) -> Floats:
    """Return a layer with a row for each neuron: its entry of `biases`, then its row of `weights`."""
    rows = np.atleast_2d(to_dense_array(weights))
    return np.column_stack([np.broadcast_to(biases, len(rows)), rows])


def to_dense_array(matrix: Any) -> Floats:
    """Return `matrix`, which may be sparse, as a float64 array."""
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, np.float64)


def convert_mlp(estimator: Any) -> FittedDenseNetwork:
    """Return the network of the fitted scikit-learn MLP `estimator`."""
    pairs = zip(estimator.coefs_, estimator.intercepts_, strict=True)
    return FittedDenseNetwork([create_layer(weights.T, biases) for weights, biases in pairs], estimator.activation)


def convert_tree(estimator: Any, scores: Floats) -> FittedTree:
    """Return the tree of `estimator`. `scores` has a row for each of its nodes."""
    nodes = estimator.tree_
    is_leaf = nodes.children_left < 0
    splits = np.flatnonzero(~is_leaf)
    leaves = np.flatnonzero(is_leaf)
    if not len(splits):
        return FittedTree(1, np.zeros(1, np.intp), np.ones((1, 2), np.intp), np.zeros(1), scores)
    node_indices = np.concatenate([splits, leaves]).argsort()
    children = node_indices[np.column_stack([nodes.children_left, nodes.children_right])[splits]]
    thresholds = _round_down(nodes.threshold[splits]).astype(np.float64)
    return FittedTree(nodes.max_depth, nodes.feature[splits], children, thresholds, scores[leaves])


def _round_down(thresholds: Floats) -> NDArray[np.float32]:
    """Return `thresholds` rounded down to float32, so that inputs branch as with float64 thresholds."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
