"""`evoctl.from_sklearn`, which saves a fitted scikit-learn estimator as a run."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.arrays import Floats
from evoctl.contract import OBSERVATION, Contract, Output
from evoctl.controllers.outputs import ClassificationHead, RegressionHead
from evoctl.controllers.pretrained import FittedModel, apply_action_limits
from evoctl.data.log import normalize_name
from evoctl.data.units import Conversion, find_conversion, find_named_indices, split_unit_suffix
from evoctl.errors import EvoctlError, InputError
from evoctl.fitting.columns import assign_to_signals, get_signal_unit
from evoctl.fitting.dataset import create_input, create_unbounded_output
from evoctl.fitting.sklearn_import import ImportedEstimator
from evoctl.graph.ops import FLOAT_MAX
from evoctl.rollouts.policy import predict_actions
from evoctl.runs.run import RunSource, create_run_directory, open_run
from evoctl.tasks.loading import TaskSource, load_task
from evoctl.workflows.fit import save_fitted_run

TOLERANCE = 0.01  # a fraction of an output's range, or for a classifier of the row count
_BATCH_ROWS = 2000  # KernelRidge allocates the kernel matrix of all the rows passed to predict()
_CANCELLATION_HINT = "large weights cancel. Fit it with a larger alpha, or after a StandardScaler."


@dataclass(frozen=True)
class Converted:
    """The result of `from_sklearn`. It can be passed wherever a run is expected."""

    run: Path
    controller: str
    weights: int
    difference: float  # from the estimator: the maximum error, or for a classifier the fraction that differ

    def predict(self, rows: ArrayLike) -> NDArray[Any]:
        """Return the exported controller's actions for each of `rows`."""
        return predict_actions(open_run(self.run).controller, rows)

    def __fspath__(self) -> str:
        return str(self.run)


def from_sklearn(
    model: Any, rows: ArrayLike | None = None, *, task: TaskSource | None = None, out: RunSource = None
) -> Converted:
    """Save the fitted estimator `model` in the run directory `out`, and return a summary of the conversion.

    Raise EvoctlError unless the float32 controller's predictions match those of `model` on `rows`. `rows` are typical
    inputs of `model.predict`, which `verify` also uses; by default they are generated from the data that `model`
    stores. If `task` is not None, the controller has its signals, in its order, and its limits.
    """
    with warnings.catch_warnings(), np.errstate(over="ignore"):
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        imported = ImportedEstimator(model)
        converted = imported.create_model()
        has_names = hasattr(model, "feature_names_in_")
        names = [
            str(model.feature_names_in_[index]) if has_names else f"x{index}" for index in range(imported.input_count)
        ]
        if has_names and list(getattr(rows, "columns", names)) != names:
            raise InputError(f"The columns of rows must be the model's features, in its order: {', '.join(names)}.")
        input_rows = _validate_rows(imported.sample_inputs() if rows is None else rows, imported.input_count)
        batches = np.array_split(input_rows, -(-len(input_rows) // _BATCH_ROWS))
        expected = np.concatenate([model.predict(batch) for batch in batches], dtype=float).reshape(len(input_rows), -1)
        expected_rounded = np.concatenate([model.predict(_round_to_float32(batch)) for batch in batches], dtype=float)
    loaded_task = None if task is None else load_task(task)
    if loaded_task:
        _check_task_signals(_create_contract(names, converted, input_rows), loaded_task.contract, loaded_task.name)
        if has_names:
            converted, input_rows, names = _match_task_inputs(converted, input_rows, names, loaded_task.contract)
    controller = converted.create_controller(_create_contract(names, converted, _round_to_float32(input_rows)))
    actual = predict_actions(controller, input_rows)
    is_discrete = controller.contract.is_discrete
    difference, is_within_tolerance = _compare_predictions(actual, expected, is_discrete)
    if not is_within_tolerance:
        is_from_rounding = np.abs(expected_rounded.reshape(expected.shape) - expected).max() > difference / 4
        cause = _describe_rounding(names, input_rows) if is_from_rounding else _CANCELLATION_HINT
        raise EvoctlError(f"In float32 this model differs from scikit-learn's by {difference:.3g}, because {cause}")
    if loaded_task:
        controller = replace(apply_action_limits(controller, loaded_task.contract), contract=loaded_task.contract)
    estimator_name = type(imported.estimator).__name__
    run_directory = create_run_directory(out, estimator_name)
    provenance = {"data": f"scikit-learn's {estimator_name}"} | ({"task": loaded_task.name} if loaded_task else {})
    save_fitted_run(run_directory, controller, input_rows, provenance)
    return Converted(run_directory, controller.spec, len(controller.weights), difference)


def _validate_rows(rows: ArrayLike, input_count: int) -> Floats:
    array = np.asarray(rows, float)
    if array.shape[1:] != (input_count,) or not array.size or not np.abs(array).max() <= FLOAT_MAX:
        raise InputError(
            f"rows must have shape (row_count, {input_count}), at least one row, and finite float32 values."
        )
    return array


def _round_to_float32(rows: Floats) -> Floats:
    return rows.astype(np.float32).astype(float)


def _match_task_inputs(
    model: FittedModel, rows: Floats, names: list[str], task: Contract
) -> tuple[FittedModel, Floats, list[str]]:
    """Return `model`, `rows` and the feature `names` in the order and the units of the inputs of `task`."""
    unprefixed_names = [name.removeprefix(f"{OBSERVATION}.") for name in names]
    matches = [find_named_indices(unprefixed_names, input.name, get_signal_unit(input)) for input in task.inputs]
    order = assign_to_signals(range(len(names)), matches)
    rows = rows[:, order]
    scalings = []
    for input_index, (input, feature_index) in enumerate(zip(task.inputs, order, strict=True)):
        name = unprefixed_names[feature_index]
        expected_unit = get_signal_unit(input)
        unit = (
            ""
            if normalize_name(name) == normalize_name(input.name)
            else split_unit_suffix(name, expected_unit, unprefixed_names)[1]
        )
        conversion = find_conversion(unit, expected_unit)
        if conversion is None:
            raise InputError(
                f"The feature {name} is in {unit!r}, which cannot be converted to {expected_unit!r}, the unit of "
                f"{input.name}. Fit the model on values in {expected_unit}, in a column named {input.name}."
            )
        if conversion != Conversion():
            warnings.warn(f"Converted the feature {name} from {unit} to {expected_unit}.", stacklevel=3)
        rows[:, input_index] = conversion.apply(rows[:, input_index])
        scaling = model.scalings[feature_index]
        offset = scaling.offset * conversion.factor + conversion.offset
        scalings.append(replace(scaling, offset=offset, factor=scaling.factor / conversion.factor))
    return (
        FittedModel(scalings, model.network.reorder_inputs(order), model.heads),
        rows,
        [names[index] for index in order],
    )


def _describe_rounding(names: list[str], rows: Floats) -> str:
    """Return the end of a message about the input that float32 rounds most, relative to its range in `rows`."""
    errors = np.abs(rows - _round_to_float32(rows)).max(axis=0)
    index = int(np.argmax(errors / np.maximum(np.ptp(rows, axis=0), np.finfo(np.float32).tiny)))
    return (
        f"float32 rounds the input {names[index]}, near {rows[:, index].mean():.3g}, by up to {errors[index]:.3g}. "
        "Subtract its offset before fitting, and on the device before converting it to float."
    )


def _create_contract(names: list[str], model: FittedModel, rows: Floats) -> Contract:
    inputs = map(create_input, names, rows.min(axis=0).tolist(), rows.max(axis=0).tolist(), strict=True)
    return Contract(tuple(inputs), tuple(_create_output(f"y{index}", head) for index, head in enumerate(model.heads)))


def _create_output(name: str, head: RegressionHead | ClassificationHead) -> Output:
    if isinstance(head, RegressionHead):
        return create_unbounded_output(name)
    low = float(head.classes[0])
    high = float(head.classes[-1])
    return Output(name, low, high, float(min(head.classes, key=abs)), discrete=True)


def _compare_predictions(actual: NDArray[Any], expected: Floats, is_discrete: bool) -> tuple[float, bool]:
    """Return the difference of `actual` from `expected`, and whether it is within TOLERANCE."""
    if actual.shape != expected.shape:
        raise InputError("This model predicts several labels at once. Use a decision tree or an MLP for that.")
    residuals = np.abs(actual - expected)
    difference = float(np.mean(residuals > 0) if is_discrete else residuals.max())
    tolerances = TOLERANCE * np.ptp(expected, axis=0) + 1e-5 * np.abs(expected).max(axis=0)
    return difference, bool(difference <= TOLERANCE if is_discrete else (residuals <= tolerances).all())


def _check_task_signals(model: Contract, task: Contract, task_name: str) -> None:
    """Raise InputError unless the signals of `model` match those of `task`.

    A classifier's classes may be a subset of the task's discrete actions.
    """
    has_same_counts = len(model.inputs) == len(task.inputs) and len(model.outputs) == len(task.outputs)
    has_valid_classes = not model.is_discrete or all(
        expected.low <= actual.low and actual.high <= expected.high
        for actual, expected in zip(model.outputs, task.outputs, strict=False)
    )
    if not (has_same_counts and model.is_discrete == task.is_discrete and has_valid_classes):
        raise InputError(
            f"The model has {model.describe_shape()}, but the task {task_name} needs {task.describe_shape()}."
        )
