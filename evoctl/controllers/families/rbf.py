"""Radial basis function networks: a weighted sum of Gaussians, one around each center."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from evoctl.arrays import Floats
from evoctl.contract import NORMALIZED_HALF_RANGE
from evoctl.controllers.builder import ControllerBuilder, NormalizedInput
from evoctl.controllers.families.dense import MAX_UNROLLED_INPUTS, Layer
from evoctl.controllers.spec import Spec
from evoctl.graph import Array, Signal, Value, functions, scan, set_name_hint

# Table names. They are stored in controller.json and appear in exports.
_CENTERS_TABLE = "centres"
_COEFFICIENTS_TABLE = "heights"


def trace_rbf(builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int) -> Sequence[Value]:
    """Return the scores of a trainable network. Its centers are weights too, and its Gaussians overlap."""
    (center_count,) = builder.spec.sizes
    centers = builder.add_weights(_CENTERS_TABLE, center_count * len(inputs), NORMALIZED_HALF_RANGE / 2)
    coefficients = builder.add_weights(_COEFFICIENTS_TABLE, score_count * (1 + center_count), 2.0)
    output_layer = Layer(coefficients, score_count, has_bias=True)
    return _sum_basis_functions(centers, 1 / len(inputs), output_layer, [input.value for input in inputs])


@dataclass(frozen=True, eq=False)
class FittedRbf:
    """The result of kernel ridge regression. Only the coefficients are weights."""

    centers: Floats  # shape (center_count, input_count)
    gamma: float
    coefficients: Floats  # shape (score_count, center_count)

    max_gain = 0.0

    @property
    def spec(self) -> Spec:
        return Spec("rbf", (len(self.centers),))

    @property
    def tables(self) -> dict[str, Floats]:
        return {_COEFFICIENTS_TABLE: self.coefficients}

    def compute_scores(self, tables: Mapping[str, Array], inputs: Sequence[Value]) -> Sequence[Value]:
        centers = set_name_hint(Array.from_values(self.centers.ravel().tolist()), _CENTERS_TABLE)
        output_layer = Layer(tables[_COEFFICIENTS_TABLE], len(self.coefficients), has_bias=False)
        return _sum_basis_functions(centers, self.gamma, output_layer, inputs)

    def reorder_inputs(self, order: list[int]) -> Self:
        return replace(self, centers=self.centers[:, order])


def _sum_basis_functions(centers: Array, gamma: float, output_layer: Layer, inputs: Sequence[Value]) -> Sequence[Value]:
    def compute_basis_value(center_index: Signal) -> Value:
        squared_distance = _compute_squared_distance(centers, center_index * len(inputs), inputs)
        return functions.exp(-gamma * set_name_hint(squared_distance, "distance"))

    return output_layer.compute_fused_outputs(len(centers) // len(inputs), compute_basis_value)


def _compute_squared_distance(centers: Array, offset: Value, inputs: Sequence[Value]) -> Value:
    """Return the squared distance from `inputs` to the center that starts at `centers[offset]`."""

    def square_difference(index: Value, value: Value) -> Value:
        return set_name_hint(value - centers[offset + index], "gap") ** 2

    if len(inputs) <= MAX_UNROLLED_INPUTS:
        return sum(square_difference(index, value) for index, value in enumerate(inputs))
    array = set_name_hint(Array.from_values(inputs), "terms")
    return scan(len(inputs), lambda index, sums: ([sums[0] + square_difference(index, array[index])], []), [0.0])[0][0]
