"""The context in which a controller is traced, and the steps that finalize its Program."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from evoctl.arrays import Floats
from evoctl.contract import ACTION, BAD_RESULT, Contract, get_fallback_actions
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from evoctl.graph import FLOAT, Array, Interval, Node, Op, Program, Signal, Tracer, Value
from evoctl.graph import node as nodes
from evoctl.graph.functions import are_all_finite, flush_to_zero, resolve_definition
from evoctl.graph.node import Function
from evoctl.graph.passes import rewrite, sort_topologically
from evoctl.optimizers import NetworkLayout, SearchSpace

MAX_WEIGHTS = 100_000
# Far larger than a search requires, and small enough that no weighted sum of normalized inputs can overflow.
WEIGHT_LIMIT = 64.0


@dataclass(frozen=True)
class NormalizedInput:
    """One input of a network, scaled so that its nominal range is +-2."""

    value: Value
    is_odd: bool = False  # whether it changes sign under the plant's mirror symmetry
    integrated_input: int | None = None  # the index of the input whose `integral` this is


class ControllerBuilder:
    """A tracer, with the search space of the weights that are added to it."""

    def __init__(self, contract: Contract, spec: Spec) -> None:
        self.contract = contract
        self.spec = spec
        self.tracer = Tracer()
        self.layout: NetworkLayout | None = None
        self.is_warm_start = False  # whether the user chose the initial weights
        self.weight_count = 0
        self.guarded_values: list[Value] = []  # not proven finite, so the step checks them
        self.integral_gains: dict[int, list[Value]] = {}  # of a linear law: by input index, a gain for each score
        self._space_blocks: list[Floats] = []  # for each table: start, scale, low and high, shape (4, length)

    def has_option(self, option: str) -> bool:
        return option in self.spec.options

    def check_capacity(self, count: int) -> None:
        """Raise InputError if `count` more weights would exceed MAX_WEIGHTS."""
        check_weight_count(self.spec, self.weight_count + count)

    def add_weights(
        self,
        name: str,
        count: int,
        scale: ArrayLike,
        *,
        start: ArrayLike = 0.0,
        range: Interval = (-WEIGHT_LIMIT, WEIGHT_LIMIT),
    ) -> Array:
        """Add and return a table of `count` weights, which are searched from `start` with the step size `scale`."""
        self.check_capacity(count)
        self.weight_count += count
        self._space_blocks.append(np.array([np.broadcast_to(row, count) for row in (start, scale, *range)], float))
        return self.tracer.add_weights(name, count, range=range)

    def set_next_state(self, state: Signal, value: Value, *, bounded: bool = False) -> None:
        """Set `state` to `value` for the next step. `value` is guarded unless `bounded` asserts that it is finite."""
        if state.type is FLOAT:
            value = flush_to_zero(value)
            if not bounded:
                self.guarded_values.append(value)
        self.tracer.set_next_state(state, value)

    def create_search_space(self) -> SearchSpace:
        """Return the space of the weights. A space cannot be empty, so without weights it has one unused entry."""
        start, scale, low, high = np.hstack(self._space_blocks or [np.array([[0.0], [1.0], [-1.0], [1.0]])])
        return SearchSpace(start, scale, low, high, self.layout, is_warm_start=self.is_warm_start)

    def build_program(self, actions: Sequence[Value]) -> Program:
        """Return the Program that outputs `actions`, or the fallback actions if a guard fails."""
        self.tracer.add_guard(BAD_RESULT, are_all_finite(self.guarded_values))
        self.tracer.add_output(ACTION, actions, self.contract.action_type, get_fallback_actions(self.contract))
        return _flush_subnormal_quotients(self.tracer.build_program())


def check_weight_count(spec: Spec, weight_count: int) -> None:
    if weight_count > MAX_WEIGHTS:
        raise InputError(f"The controller {spec} has over {MAX_WEIGHTS:,} weights. Choose a smaller one.")


def _flush_subnormal_quotients(program: Program) -> Program:
    """Return `program` with subnormal quotients flushed to zero. Soft floats in zig and avr-libc misround those."""

    @functools.cache
    def rewrite_function(function: Function) -> Function:
        definition = resolve_definition(function)
        if (definition and definition.has_safe_division) or not any(
            node.op in (Op.DIV, Op.CALL) for node in sort_topologically([function.result])
        ):
            return function
        return replace(function, result=rewrite([function.result], flush_quotient)[0])

    def flush_quotient(node: Node, args: list[Node]) -> Node | None:
        if node.op is Op.CALL:
            return nodes.make_call(rewrite_function(node.function), args)
        if node.op is Op.DIV and node.type is FLOAT:
            quotient: Node = flush_to_zero(Signal(nodes.make_primitive(Op.DIV, *args))).node
            return quotient
        return None

    return program.rewrite(flush_quotient)
