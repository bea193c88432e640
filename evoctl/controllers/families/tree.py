"""Decision trees, traversed by one loop. Each split compares one input with a threshold, and a tie goes left."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.contract import NORMALIZED_HALF_RANGE
from evoctl.controllers.builder import MAX_WEIGHTS, ControllerBuilder, NormalizedInput
from evoctl.controllers.spec import Spec
from evoctl.graph import INT, Array, Signal, Type, Value, clip, convert, scan, set_name_hint, where


def trace_tree(builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int) -> Sequence[Value]:
    """Return the scores of a trainable, complete tree, in which the input index of each split is a weight too."""
    depth = min(builder.spec.sizes[0], MAX_WEIGHTS.bit_length())  # this depth already exceeds MAX_WEIGHTS
    split_count = 2**depth - 1
    input_count = len(inputs)
    split_inputs = builder.add_weights(
        "split_inputs", split_count, input_count / 4, start=input_count / 2, range=(0, input_count)
    )
    thresholds = builder.add_weights("thresholds", split_count, NORMALIZED_HALF_RANGE / 4)
    leaves = builder.add_weights("leaves", (split_count + 1) * score_count, 1.0)
    values = set_name_hint(Array.from_values(input.value for input in inputs), "terms")

    def select_child(_: Signal, carried: list[Signal]) -> tuple[list[Value], list[Value]]:
        node = set_name_hint(carried[0], "node")
        return [2 * node + 1 + (values[convert(split_inputs[node], INT)] > thresholds[node])], []

    return _get_leaf_scores(leaves, scan(depth, select_child, [0])[0][0] - split_count, score_count)


@dataclass(frozen=True, eq=False)
class FittedTree:
    """A tree of any shape with at least one split. Its nodes are numbered from the root, splits before leaves."""

    depth: int
    split_inputs: Indices  # the input index of each split
    children: Indices  # shape (split_count, 2): left and right
    thresholds: Floats
    leaves: Floats  # shape (leaf_count, score_count)

    max_gain = 0.0

    @property
    def spec(self) -> Spec:
        return Spec("tree", (self.depth,))

    @property
    def tables(self) -> dict[str, Floats]:
        return {"thresholds": self.thresholds, "leaves": self.leaves}

    def compute_scores(self, tables: Mapping[str, Array], inputs: Sequence[Value]) -> Sequence[Value]:
        split_inputs = _create_index_table(self.split_inputs, "split_inputs")
        children = _create_index_table(self.children.flat, "children")
        values = set_name_hint(Array.from_values(inputs), "terms")
        split_count = len(self.thresholds)

        def select_child(_: Signal, carried: list[Signal]) -> tuple[list[Value], list[Value]]:
            """Return the next node. A leaf is its own successor, so the traversal takes constant time."""
            node = set_name_hint(carried[0], "node")
            split = set_name_hint(clip(node, 0, split_count - 1), "split")
            goes_right = set_name_hint(values[split_inputs[split]] > tables["thresholds"][split], "goes_right")
            child = set_name_hint(children[2 * split + goes_right], "child")
            return [set_name_hint(where(node < split_count, child, node), "next_node")], []

        leaf_index = scan(self.depth, select_child, [0])[0][0] - split_count
        return _get_leaf_scores(tables["leaves"], leaf_index, self.leaves.shape[1])

    def reorder_inputs(self, order: list[int]) -> Self:
        return replace(self, split_inputs=np.argsort(order)[self.split_inputs])


def _get_leaf_scores(leaves: Array, leaf_index: Value, score_count: int) -> list[Value]:
    offset = set_name_hint(leaf_index, "leaf") * score_count
    return [leaves[offset + index] for index in range(score_count)]


def _create_index_table(values: Iterable[np.intp], name: str) -> Array:
    """Return the constant table `name` of `values`, in the narrowest integer type that holds them."""
    indices = list(map(int, values))
    index_type = next(type for type in (Type.INT8, Type.INT16, INT) if max(indices) <= np.iinfo(type).max)
    table = Array.from_values(indices, index_type)
    set_name_hint(table, name)
    return table
