"""Conversion of a fitted scikit-learn estimator and its scalers to a FittedModel."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import linear_model, preprocessing, svm
from sklearn.base import BaseEstimator, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.kernel_ridge import KernelRidge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.tree import BaseDecisionTree
from sklearn.utils.validation import check_is_fitted

from evoctl.arrays import Floats
from evoctl.controllers.families.networks import FittedDenseNetwork
from evoctl.controllers.families.rbf import FittedRbf
from evoctl.controllers.families.tree import FittedTree
from evoctl.controllers.outputs import ClassificationHead, RegressionHead
from evoctl.controllers.pretrained import FittedModel, InputScaling, Network
from evoctl.errors import InputError
from evoctl.fitting.kernel_ridge import check_kernel_size
from evoctl.fitting.solvers import convert_mlp, convert_tree, create_layer, to_dense_array

_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)
_MODELS_WITH_LINK = (linear_model.PoissonRegressor, linear_model.GammaRegressor, linear_model.TweedieRegressor)
_SAMPLE_ROW_COUNT = 1000


class ImportedEstimator:
    """A fitted estimator, separated into its scalers and its network.

    `estimator` may be wrapped in a Pipeline with scalers, a TransformedTargetRegressor or a hyperparameter search.
    """

    def __init__(self, estimator: Any) -> None:
        if not isinstance(estimator, BaseEstimator):
            raise InputError(f"model must be a fitted scikit-learn estimator, not {type(estimator).__name__}.")
        self.scalers: list[Any] = []
        self.target_scalers: list[Any] = []
        self.estimator = self._unwrap(estimator)
        self.input_count = int(self.estimator.n_features_in_)
        if len(self.scalers) > 1 or len(self.target_scalers) > 1:
            raise InputError("The model scales its inputs or its outputs twice. Fit it with one scaler for each.")
        self.scalings = _convert_scaler(self.scalers[0]) if self.scalers else [InputScaling()] * self.input_count
        self.classification_heads = (
            _create_classification_heads(self.estimator) if is_classifier(self.estimator) else []
        )
        self.network, self.score_count = self._convert_network()

    def create_model(self) -> FittedModel:
        heads: list[RegressionHead | ClassificationHead] = [*self.classification_heads] or [
            RegressionHead()
        ] * self.score_count
        if self.target_scalers:
            heads = [
                RegressionHead(scaling.offset, 1 / scaling.factor)
                for scaling in _convert_scaler(self.target_scalers[0])
            ]
        if isinstance(self.network, FittedTree) and self.scalers:
            return FittedModel([InputScaling()] * self.input_count, self._unscale_thresholds(self.network), heads)
        return FittedModel(self.scalings, self.network, heads)

    def sample_inputs(self) -> Floats:
        """Return rows that resemble the training inputs, using the rows, thresholds or scaler that the model stores."""
        generator = np.random.default_rng(0)
        network = self.network
        features = generator.uniform(-1, 1, (_SAMPLE_ROW_COUNT, self.input_count))
        if isinstance(self.estimator, KernelRidge):
            features = to_dense_array(self.estimator.X_fit_[:_SAMPLE_ROW_COUNT])
        elif isinstance(network, FittedTree):
            for index in np.unique(network.split_inputs):
                thresholds = network.thresholds[network.split_inputs == index]
                half_width = 0.6 * np.ptp(thresholds) or max(1.0, abs(thresholds[0]) / 10)
                features[:, index] = (thresholds.min() + thresholds.max()) / 2 + half_width * features[:, index]
        return to_dense_array(self.scalers[0].inverse_transform(features)) if self.scalers else features

    def _unwrap(self, estimator: Any) -> Any:
        """Return the innermost estimator of `estimator`, and record the scalers of its wrappers."""
        try:
            check_is_fitted(estimator)
        except NotFittedError, TypeError:
            raise InputError(f"This {type(estimator).__name__} is not fitted. Call its fit() first.") from None
        if isinstance(estimator, Pipeline):
            self.scalers += [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")]
            return self._unwrap(estimator[-1])
        if isinstance(estimator, TransformedTargetRegressor):
            self.target_scalers.append(estimator.transformer_)
            return self._unwrap(estimator.regressor_)
        return self._unwrap(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator

    def _convert_network(self) -> tuple[Network, int]:
        """Return the estimator's network and its score count."""
        estimator = self.estimator
        if isinstance(estimator, BaseDecisionTree):
            scores = self._get_tree_scores()
            return convert_tree(estimator, scores), scores.shape[1]
        if isinstance(estimator, KernelRidge) and estimator.kernel == "rbf":
            coefficients = np.atleast_2d(to_dense_array(estimator.dual_coef_).T)
            check_kernel_size(coefficients.shape[1], self.input_count, len(coefficients))
            gamma = 1 / self.input_count if estimator.gamma is None else float(estimator.gamma)
            return FittedRbf(to_dense_array(estimator.X_fit_), gamma, coefficients), len(coefficients)
        if isinstance(estimator, KernelRidge) and estimator.kernel == "linear":
            network = FittedDenseNetwork([create_layer((estimator.X_fit_.T @ estimator.dual_coef_).T, 0.0)])
        elif isinstance(estimator, MLPRegressor | MLPClassifier) and estimator.out_activation_ != "exp":
            network = convert_mlp(estimator)
        elif _is_linear(estimator):
            network = FittedDenseNetwork([create_layer(estimator.coef_, estimator.intercept_)])
        else:
            raise InputError(
                f"{estimator!r} cannot be imported. Supported estimators: linear models, KernelRidge with the rbf "
                "or the linear kernel, decision trees and MLPs. For others, log their predictions and use `evoctl fit`."
            )
        return network, len(network.layers[-1])

    def _get_tree_scores(self) -> Floats:
        """Return the scores of each tree node, shape (node_count, score_count)."""
        values = self.estimator.tree_.value  # shape (node_count, output_count, class_count)
        if not self.classification_heads:
            return to_dense_array(values[:, :, 0])
        predicted_classes = (
            np.take(head.classes, values[:, index].argmax(axis=1))
            for index, head in enumerate(self.classification_heads)
        )
        return np.hstack(
            [
                head.encode_targets(classes)
                for head, classes in zip(self.classification_heads, predicted_classes, strict=True)
            ]
        )

    def _unscale_thresholds(self, tree: FittedTree) -> FittedTree:
        """Return `tree` with thresholds on the unscaled inputs.

        InputScaling in float32 would shift a threshold by a few bits. Instead, bisect with the scaler itself to find
        the largest float32 input that takes the left branch of each split.
        """
        splits = np.arange(len(tree.thresholds))
        infinity_index = 0x7F800000  # the bit pattern of float32 infinity
        left = np.full(len(splits), -infinity_index)
        right = np.full(len(splits), infinity_index)
        while (right - left > 1).any():
            middle = left + (right - left + 1) // 2
            rows = np.zeros((len(splits), self.input_count))
            rows[splits, tree.split_inputs] = _get_float32_at_index(middle.clip(1 - infinity_index, infinity_index - 1))
            features = self.scalers[0].transform(rows)[splits, tree.split_inputs].astype(np.float32)
            goes_left = (features <= tree.thresholds) & (middle < right)
            left = np.where(goes_left, middle, left)
            right = np.where(goes_left, right, middle)
        return replace(tree, thresholds=_get_float32_at_index(left))


def _get_float32_at_index(indices: NDArray[np.int64]) -> Floats:
    """Return the float32 values at `indices` in the ordered sequence of all of them, in which 0.0 has index 0."""
    return np.copysign(np.abs(indices).astype(np.uint32).view(np.float32), indices, dtype=np.float64)


def _is_linear(estimator: Any) -> bool:
    is_linear_class = isinstance(estimator, (svm.LinearSVR, svm.LinearSVC, *_list_linear_models()))
    return is_linear_class and not isinstance(estimator, _MODELS_WITH_LINK) and hasattr(estimator, "intercept_")


def _list_linear_models() -> list[type]:
    return [class_ for name in linear_model.__all__ if isinstance(class_ := getattr(linear_model, name), type)]


def _create_classification_heads(classifier: Any) -> list[ClassificationHead]:
    classes = classifier.classes_
    if isinstance(classifier, MLPClassifier) and classifier.out_activation_ == "logistic":
        classes = classes if classifier.n_outputs_ == 1 else [np.arange(2)] * classifier.n_outputs_  # multilabel
    classification_heads = []
    for labels in classes if isinstance(classes, list) else [classes]:
        if labels.dtype.kind not in "biuf" or np.abs(labels.astype(float)).max() > 2**24:
            raise InputError(
                f"Class labels must be integers of magnitude at most 2**24, but the model has {labels.tolist()[:5]}. "
                "Fit it on labels from a LabelEncoder."
            )
        classification_heads.append(ClassificationHead(tuple(map(int, labels))))
    return classification_heads


def _convert_scaler(scaler: Any) -> list[InputScaling]:
    """Return the scaling of each column of `scaler`. Raise InputError if its class is not supported."""
    if not isinstance(scaler, _SCALERS):
        names = ", ".join(class_.__name__ for class_ in _SCALERS)
        raise InputError(f"The step {scaler!r} cannot be imported. Supported scalers: {names}.")
    zeros = np.zeros((1, scaler.n_features_in_))
    scale = 1.0 if scaler.scale_ is None else scaler.scale_
    factors = zeros[0] + (scale if isinstance(scaler, preprocessing.MinMaxScaler) else 1 / scale)
    limits = getattr(scaler, "feature_range", (-1, 1)) if getattr(scaler, "clip", False) else (-np.inf, np.inf)
    pairs = zip(scaler.inverse_transform(zeros)[0].tolist(), factors.tolist(), strict=True)
    return [InputScaling(offset, factor, *map(float, limits)) for offset, factor in pairs]
