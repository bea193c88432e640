"""`Program`, the graph of one step of a plant or a controller, and `Tracer`, which builds one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.graph.node import LoopParts, Node, get_common_type, make_const, make_var, require
from evoctl.graph.ops import BOOL, FLOAT, INT, Interval, Op, Type
from evoctl.graph.passes import Rule, check_size, rewrite, sort_topologically, substitute
from evoctl.graph.tracing import Array, Signal, Value, as_node, where

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_ELEMENT_NAME = re.compile(r"\w+\[([0-9]{1,9})\]")


def _format_state_name(group: str, index: int | None) -> str:
    return group if index is None else f"{group}[{index}]"


class State(NamedTuple):
    """A scalar that persists between steps. An array state is a group of them.

    `var` has the value of `next` from `var.delay_steps` steps earlier, and `initial` until then. Only plants have
    delays of more than one step: the compiler implements them with ring buffers, and the exporters do not.

    Read `group` and `index`: their encoding in `var.name` is the stored form, which only this module parses.
    """

    var: Node
    initial: Node
    next: Node

    @property
    def group(self) -> str:
        """The name of the state, or of the array that it is an element of."""
        return self.var.name.partition("[")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        """The index in that array, or None for a scalar state."""
        match = _ELEMENT_NAME.fullmatch(self.var.name)
        return int(match[1]) if match else None


class Guard(NamedTuple):
    """If `condition` is false, the step returns `status` and the fallback outputs, and keeps its state."""

    status: int
    condition: Node


class StepResult(NamedTuple):
    """The signals that one step of a Program produces inside another trace."""

    outputs: dict[str, list[Signal]]
    state: list[Signal]
    status: Value


@dataclass(frozen=True)
class Program:
    """A function from inputs, weights and state to outputs and the next state. Construction validates it."""

    inputs: tuple[Node, ...]  # arrays
    weights: tuple[Node, ...]  # arrays; their concatenation is the vector that training optimizes
    states: tuple[State, ...]
    outputs: Mapping[str, tuple[Node, ...]]
    guards: tuple[Guard, ...] = ()  # the first that fails determines the status
    fallback: Mapping[str, tuple[Node, ...]] = field(default_factory=dict)  # constants, shaped like `outputs`

    def __post_init__(self) -> None:
        arrays = (*self.inputs, *self.weights)
        variables = (*arrays, *(state.var for state in self.states))
        for array in arrays:
            require(array.op is Op.VAR and array.length, f"The input or weights '{array.name}' must be an array.")
        duplicates = [name for name, count in Counter(var.name for var in variables).items() if count > 1]
        require(not duplicates, f"Variable names must be unique, but these are not: {duplicates}.")
        for name in (*(array.name for array in arrays), *self.outputs, *self.group_states()):
            require(_IDENTIFIER.fullmatch(name), f"{name!r} is not a valid name: use letters, digits and underscores.")
        for state in self.states:
            get_common_type(state, state.var.name)
            require(state.var.op is Op.VAR, f"State '{state.var.name}' must be a variable.")
            require(state.var.delay_steps == 1 or not self.guards, "A Program with guards cannot have delayed states.")
        for name, values in self.outputs.items():
            require(values, f"Output '{name}' is empty.")
            fallback = self.fallback.get(name, ())
            get_common_type([*values, *fallback], name)
            has_fallback = len(fallback) == len(values) and all(node.op is Op.CONST for node in fallback)
            require(has_fallback or not self.guards, f"Output '{name}' needs {len(values)} constant fallback values.")
        for guard in self.guards:
            type = get_common_type([guard.condition], "guard")
            require(type is BOOL, f"A guard's condition must be {BOOL}, not {type}.")
        check_closed(self.roots, variables)
        check_closed([state.initial for state in self.states], arrays)

    @property
    def weight_count(self) -> int:
        return sum(table.length for table in self.weights)

    @property
    def roots(self) -> list[Node]:
        """The results of one step: the guards' conditions, the outputs, then the next state."""
        outputs = [node for values in self.outputs.values() for node in values]
        return [*(guard.condition for guard in self.guards), *outputs, *(state.next for state in self.states)]

    @property
    def all_roots(self) -> list[Node]:
        """The `roots`, then the states' initial values."""
        return [*self.roots, *(state.initial for state in self.states)]

    def group_states(self) -> dict[str, list[State]]:
        """Return the states by `group`: one scalar, or the elements of an array in order."""
        groups: dict[str, list[State]] = {}
        for state in self.states:
            groups.setdefault(state.group, []).append(state)
        for name, group in groups.items():
            names = [state.var.name for state in group]
            is_valid = names == [name] or names == [_format_state_name(name, index) for index in range(len(group))]
            require(is_valid, f"The elements of state '{name}' must be numbered in order from 0.")
            get_common_type([state.var for state in group], name)
        return groups

    def find_state_dependencies(self, nodes: Iterable[Node]) -> tuple[State, ...]:
        """Return the states that `nodes` depend on, in this step or through earlier steps."""
        updates = {state.var: (state.next,) for state in self.states}
        reachable: set[Node] = set()
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in reachable:
                reachable.add(node)
                pending += updates.get(node, node.args)
        return tuple(state for state in self.states if state.var in reachable)

    def replace_roots(self, roots: Sequence[Node], variables: Mapping[Node, Node] | None = None) -> Program:
        """Return this Program with `roots` as its `all_roots`. `variables` maps replaced variables to new ones."""
        variables = variables or {}
        remaining = iter(roots)
        guards = tuple(Guard(guard.status, next(remaining)) for guard in self.guards)
        outputs = {name: tuple(next(remaining) for _ in values) for name, values in self.outputs.items()}
        next_values = [next(remaining) for _ in self.states]
        states = tuple(
            State(variables.get(state.var, state.var), next(remaining), next_value)
            for state, next_value in zip(self.states, next_values, strict=True)
        )
        inputs = tuple(variables.get(var, var) for var in self.inputs)
        weights = tuple(variables.get(var, var) for var in self.weights)
        return Program(inputs, weights, states, outputs, guards, self.fallback)

    def rewrite(self, rule: Rule) -> Program:
        """Return this Program with `rule` applied to each node."""
        return self.replace_roots(rewrite(self.all_roots, rule))

    def replace_variables(self, replacements: Mapping[Node, Node], rule: Rule = lambda *_: None) -> Program:
        """Return this Program with `replacements` for inputs, weights and states, and `rule` applied to other nodes."""
        roots = rewrite(self.all_roots, lambda node, args: replacements.get(node) or rule(node, args))
        return self.replace_roots(roots, replacements)

    def trace_initial_state(self, arrays: Mapping[str, Array]) -> list[Signal]:
        """Return the initial state inside another trace. `arrays` supplies the inputs and weights, by name."""
        return list(map(Signal, substitute([state.initial for state in self.states], self._bind_arrays(arrays))))

    def trace_step(self, arrays: Mapping[str, Array], state: Sequence[Value]) -> StepResult:
        """Return one step from `state` inside another trace, with the guards converted to selects."""
        variables = [declaration.var for declaration in self.states]
        current_state = {var: as_node(value, var.type) for var, value in zip(variables, state, strict=True)}
        results = iter(map(Signal, substitute(self.roots, self._bind_arrays(arrays) | current_state)))
        conditions = [next(results) for _ in self.guards]
        outputs = {name: [next(results) for _ in values] for name, values in self.outputs.items()}
        status = Signal(make_const(0, INT))
        is_valid = Signal(make_const(True, BOOL))
        for guard, condition in reversed(list(zip(self.guards, conditions, strict=True))):
            status = where(condition, status, guard.status)
            is_valid = is_valid & condition
        if self.guards:
            for name, values in outputs.items():
                pairs = zip(values, self.fallback[name], strict=True)
                outputs[name] = [where(is_valid, value, Signal(fallback)) for value, fallback in pairs]
        updates = zip(results, current_state.values(), strict=True)
        return StepResult(outputs, [where(is_valid, new, Signal(old)) for new, old in updates], status)

    def _bind_arrays(self, arrays: Mapping[str, Array]) -> dict[Node, Node]:
        return {var: arrays[var.name].node for var in (*self.inputs, *self.weights) if var.name in arrays}


def check_closed(roots: Sequence[Node], variables: Iterable[Node]) -> None:
    """Raise a `GraphError` if `roots` use a variable that is not in `variables`, or a loop's value outside it."""
    graph = sort_topologically(roots)
    free_variables = {node for node in graph if node.op is Op.VAR}.difference(variables)
    require(not free_variables, f"Signals from another trace were used: {sorted(var.name for var in free_variables)}.")
    loops = [node for node in graph if node.op is Op.LOOP]
    carries = {carry for loop in loops for carry in LoopParts.from_node(loop).carries}
    require(
        len({loop.args[0] for loop in loops}) == len(loops)
        and not any(root.loops for root in roots)
        and carries.issuperset(node for node in graph if node.op is Op.CARRY),
        "A value escaped from its loop.",
    )


class Tracer:
    """Collects the inputs, weights, state and outputs of a Program while Python code computes with their signals."""

    def __init__(self) -> None:
        self._inputs: list[Node] = []
        self._weights: list[Node] = []
        self._states: dict[Node, State] = {}
        self._outputs: dict[str, tuple[Node, ...]] = {}
        self._fallback: dict[str, tuple[Node, ...]] = {}
        self._guards: list[Guard] = []

    def add_input(self, name: str, length: int, type: Type = FLOAT) -> Array:
        self._inputs.append(make_var(name, type, length))
        return Array(self._inputs[-1])

    def add_weights(self, name: str, length: int, type: Type = FLOAT, range: Interval | None = None) -> Array:
        self._weights.append(make_var(name, type, length, range))
        return Array(self._weights[-1])

    def add_state(
        self,
        name: str,
        initial: Value = 0.0,
        type: Type = FLOAT,
        range: Interval | None = None,
        *,
        index: int | None = None,
        delay_steps: int = 1,
    ) -> Signal:
        """Return a new state, or element `index` of the array state `name`. It is constant until `set_next_state`."""
        var = make_var(_format_state_name(name, index), type, range=range, delay_steps=delay_steps)
        self._states[var] = State(var, as_node(initial, type), var)
        return Signal(var)

    def set_next_state(self, state: Signal, value: Value) -> None:
        self._states[state.node] = self._states[state.node]._replace(next=as_node(value, state.type))

    def set_next_states(self, states: Sequence[Signal], values: Sequence[Value]) -> None:
        for state, value in zip(states, values, strict=True):
            self.set_next_state(state, value)

    def add_output(
        self, name: str, values: Iterable[Value], type: Type = FLOAT, fallback: Iterable[float] = ()
    ) -> None:
        """Declare the output array `name`. `fallback` replaces `values` in a step in which a guard fails."""
        self._outputs[name] = tuple(as_node(value, type) for value in values)
        self._fallback[name] = tuple(as_node(value, type) for value in fallback)

    def add_guard(self, status: int, condition: Value) -> None:
        if condition is not True:
            self._guards.append(Guard(status, as_node(condition, BOOL)))

    def adopt_weights(self, program: Program, prefix: str = "") -> dict[str, Array]:
        """Declare the weights of `program` here, with `prefix` on their names. Return them by original name."""
        return {
            var.name: self.add_weights(prefix + var.name, var.length, var.type, var.declared_range)
            for var in program.weights
        }

    def adopt_state(self, program: Program, arrays: Mapping[str, Array], prefix: str = "") -> list[Signal]:
        """Declare and return the state of `program`, with `prefix` on its names and initial values from `arrays`."""
        return [
            self.add_state(
                prefix + state.group,
                initial,
                state.var.type,
                state.var.declared_range,
                index=state.index,
                delay_steps=state.var.delay_steps,
            )
            for state, initial in zip(program.states, program.trace_initial_state(arrays), strict=True)
        ]

    def embed_program(self, program: Program, inputs: Mapping[str, Array]) -> StepResult:
        """Adopt the weights and state of `program`, and return one step of it on `inputs`."""
        arrays = {**inputs, **self.adopt_weights(program)}
        state = self.adopt_state(program, arrays)
        result = program.trace_step(arrays, state)
        self.set_next_states(state, result.state)
        return result

    def build_program(self) -> Program:
        """Return the validated Program, with common subexpressions merged."""
        states = tuple(self._states.values())
        program = Program(
            tuple(self._inputs), tuple(self._weights), states, self._outputs, tuple(self._guards), self._fallback
        )
        check_size(program.roots)
        return program.rewrite(lambda *_: None)


def split_by_table(program: Program, weights: ArrayLike) -> dict[Node, NDArray[Any]]:
    """Return the slice of the vector `weights` that belongs to each weight table of `program`."""
    offsets = np.cumsum([table.length for table in program.weights], dtype=int)
    return dict(zip(program.weights, np.split(np.asarray(weights), offsets), strict=False))
