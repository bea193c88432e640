"""The file-level part of an export that C and Python have in common: its symbols, and the writer of its functions.

A file has one translation unit for the controller's step. For an integer controller it has a second one, for the
conversion from and to floats.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from evoctl.codegen.emitter import Expression, FunctionEmitter
from evoctl.codegen.names import NameAllocator
from evoctl.contract import ACTION, BAD_INPUT, OBSERVATION, OK, get_fallback_actions
from evoctl.controllers.controller import Controller
from evoctl.graph import FLOAT, INT, Array, FunctionDefinition, Node, Op, Program, Tracer, functions
from evoctl.graph.intervals import OverflowAnalysis
from evoctl.graph.node import Function, make_const, make_var
from evoctl.graph.passes import find_functions, sort_topologically
from evoctl.graph.program import Guard, State
from evoctl.graph.random import fmix32
from evoctl.quantization import integer_functions
from evoctl.quantization.program import quantize_reading

type Weights = Mapping[Node, NDArray[Any]]

FIXED_OBSERVATION = "fixed_obs"
FIXED_ACTION = "fixed_act"

# The helpers that the templates define. No table or function of a Program may use these names.
_HELPER_NAMES = """
    abs check_length clamp16 clamp32 compile_without_fast_math_options div divide exponent f32 float from_bits
    has_same_bits i32 is_finite_magnitude max min mul pow2 read_observation require_ieee table to_bits to_int
"""

# The id, parameters and locals of a function are stored in controller.json and are part of its fingerprint, so they
# cannot be renamed there. An export shows these standard terms instead.
_EXPORTED_NAMES: dict[FunctionDefinition | None, dict[str, str]] = {
    functions.clamp_input: {"against_overflow": "clamp_input"},
    functions.copysign_one: {"polarity": "copysign_one"},
    functions.check_finite: {"finite": "is_finite"},
    functions.flush_to_zero: {"zero_if_tiny": "flush_to_zero"},
    functions.fraction: {"rest": "complement"},
    fmix32: {"scramble": "fmix32"},
    quantize_reading: {"quantise": "quantize"},
    integer_functions.atan2: {"along": "rotated_x", "across": "rotated_y", "below": "is_below", "pull": "y_step"},
    integer_functions.exp2_negative: {"half_to_the": "exp2_negative", "part": "fraction"},
    integer_functions.fraction: {"rest": "complement"},
    integer_functions.softsign: {"size": "magnitude", "coarse": "coarse_magnitude", "gap": "vertex_distance"},
    integer_functions.sqrt: {"trial": "candidate"},
    integer_functions.tanh: {"size": "magnitude", "entry": "index", "below": "lower_value"},
    integer_functions.wrap: {"turn": "counts_per_turn", "half": "half_turn"},
}


def _get_exported_name(function: Function, stored_name: str) -> str:
    return _EXPORTED_NAMES.get(functions.resolve_definition(function), {}).get(stored_name, stored_name)


def create_file_allocator() -> NameAllocator:
    """Return an allocator for the private names of one file, which its translation units share."""
    helpers = _HELPER_NAMES.split()
    return NameAllocator([*helpers, *(f"{helper}_int" for helper in helpers)])


def get_state_fields(program: Program) -> dict[str, list[State]]:
    """Return the states of `program` by the name of the field that stores them in an export."""
    names = NameAllocator(["status", "step", "step_fixed", "reset", "reset_from", "reset_from_fixed", "seed"])
    return {names.allocate(group): states for group, states in program.group_states().items()}


def get_state_element_names(program: Program) -> dict[Node, str]:
    """Return the field of each state variable of `program`, with its subscript if the field is an array."""
    return {
        state.var: field if state.index is None else f"{field}[{state.index}]"
        for field, states in get_state_fields(program).items()
        for state in states
    }


def trace_float_interface(controller: Controller) -> Program:
    """Return the Program that quantizes the readings for `step_fixed` of `controller`, and dequantizes its actions."""
    contract = controller.contract
    quantized = controller.quantized
    assert quantized
    tracer = Tracer()
    readings = list(tracer.add_input(OBSERVATION, len(contract.inputs)))
    action_counts = list(tracer.add_input(FIXED_ACTION, len(contract.outputs), INT))
    actions = quantized.trace_dequantization(action_counts, contract)
    tracer.add_guard(BAD_INPUT, functions.are_all_finite(readings))
    tracer.add_output(FIXED_OBSERVATION, quantized.trace_quantization(readings), INT, [0] * len(readings))
    tracer.add_output(ACTION, actions, contract.action_type, get_fallback_actions(contract))
    return tracer.build_program()


def trace_float_reset(controller: Controller, observation: Node) -> Program:
    """Return the Program that quantizes `observation` and the actions for `reset_from_fixed` of `controller`."""
    quantized = controller.quantized
    assert quantized
    action = make_var(ACTION, controller.contract.action_type, len(controller.contract.outputs))
    floats = [value for array in (observation, action) if array.type is FLOAT for value in Array(array)]
    counts = {
        FIXED_OBSERVATION: quantized.trace_quantization(Array(observation)),
        FIXED_ACTION: quantized.trace_action_quantization(Array(action)),
    }
    outputs = {name: tuple(value.node for value in values) for name, values in counts.items()}
    fallback = {name: (make_const(0, INT),) * len(values) for name, values in counts.items()}
    guard = Guard(BAD_INPUT, functions.are_all_finite(floats).node)
    return Program((observation, action), (), (), outputs, (guard,), fallback).rewrite(lambda *_: None)


class TranslationUnit:
    """The file-level symbols of a step and its `reset_from`: their tables, functions and template helpers."""

    def __init__(
        self, program: Program, reset_from: Program, weights: Weights, name_pattern: str, names: NameAllocator
    ) -> None:
        """Allocate the symbols from `names`. `name_pattern`, such as "_{}", makes a name private.

        `reset_from` shares the variables of the step `program`, and has the applied action as one more input.
        """
        self.program = program
        self.reset_from = reset_from
        # They call the same functions, so the bounds of a parameter must cover both.
        outputs = {f"root{index}": (node,) for index, node in enumerate([*program.roots, *reset_from.roots])}
        program = replace(program, inputs=(*program.inputs, reset_from.inputs[-1]), outputs=outputs, guards=())
        self.overflow_analysis = OverflowAnalysis(program)
        self.helpers: set[str] = set()
        self._name_pattern = name_pattern
        self.function_names = {
            function: name_pattern.format(names.allocate(_get_exported_name(function, function.name)))
            for function in find_functions(program.all_roots)
        }
        nodes = sort_topologically([*program.all_roots, *(function.result for function in self.function_names)])
        self.tables = {
            node: np.array(node.values, node.type) if node.op is Op.TABLE else weights[node]
            for node in nodes
            if node.op is Op.TABLE or node in weights
        }
        self.table_names = {node: name_pattern.format(names.allocate(node.name or "constants")) for node in self.tables}

    def require_helper(self, name: str) -> str:
        """Record that the file must define the helper `name`, and return its private name."""
        self.helpers.add(name)
        return self._name_pattern.format(name)

    def split_table(self, table: Node, max_line_length: int) -> list[NDArray[Any]]:
        """Return the values of `table` in lines of at most `max_line_length` values. Each row starts a new line."""
        values = self.tables[table]
        stride = self._strides.get(table) or table.length
        rows = (values[start : start + stride] for start in range(0, len(values), stride))
        return [row[start : start + max_line_length] for row in rows for start in range(0, len(row), max_line_length)]

    @functools.cached_property
    def _strides(self) -> dict[Node, int]:
        """The stride at which a loop reads each table, which is the number of weights per neuron."""
        strides: dict[Node, int] = {}
        for read in sort_topologically(self.program.roots):
            if read.op is Op.READ and read.loops and read.args[0] in self.tables and read.args[0] not in strides:
                products = (
                    node
                    for node in sort_topologically([read.args[1]])
                    if node.op is Op.MUL and node.args[0].op is Op.INDEX
                )
                if (product := next(products, None)) and product.args[1].op is Op.CONST:
                    strides[read.args[0]] = max(0, int(product.args[1].value))
        return strides


class ExportWriter[Emitter: FunctionEmitter](ABC):
    """Renders the tables and function bodies of one translation unit, as values for the templates.

    Rendering a body records the helpers that it uses, so read `unit.helpers` last.
    """

    state_prefix: ClassVar[str]  # precedes the name of a state field

    def __init__(self, unit: TranslationUnit) -> None:
        self.unit = unit
        self.fields = get_state_fields(unit.program)
        self._program = unit.program
        self._state_elements = get_state_element_names(unit.program)

    def render_tables(self) -> list[dict[str, Any]]:
        return [{"name": name, **self.format_table(table)} for table, name in self.unit.table_names.items()]

    def render_functions(self) -> list[dict[str, Any]]:
        """Return the signature and the body's lines of each function that the Program calls."""
        return [self._render_function(function, name) for function, name in self.unit.function_names.items()]

    def _render_function(self, function: Function, name: str) -> dict[str, Any]:
        emitter = self.create_emitter([function.result], {})
        for node in (*function.params, *emitter.use_counts):
            emitter.name_hints[node] = _get_exported_name(function, node.name)
        params = emitter.bind_parameters(function.params)
        (result,) = emitter.emit_values([function.result])
        emitter.emit_return(emitter.cast_to_variable(function.result, result))
        return {"signature": self.format_signature(emitter, function, name, params), "lines": emitter.lines}

    def render_reset(self) -> list[str]:
        """Return the lines that store the initial state."""
        initial_values = [state.initial for state in self._program.states]
        emitter = self.create_emitter(initial_values, {})
        self._emit_state_stores(emitter, initial_values)
        return emitter.lines

    def render_step(self) -> list[str]:
        """Return the lines of one step: the guards, the state update and the actions."""
        program = self._program
        observation = program.inputs[0]
        emitter = self.create_emitter(program.roots, {observation: OBSERVATION})
        if observation not in emitter.use_counts:
            emitter.emit_discard(Expression(OBSERVATION))
        # Load the state into locals first, so that storing one element cannot affect the next value of another.
        for state in program.states:
            if state.var in emitter.use_counts:
                emitter.bind_variable(state.var, Expression(self.state_prefix + self._state_elements[state.var]))
        self._emit_guards(emitter)
        emitter.emit_values(program.roots)
        self._emit_state_stores(emitter, [state.next for state in program.states])
        self.emit_step_return(emitter, OK, emitter.emit_values(program.outputs[ACTION]))
        return emitter.lines

    def render_float_step(self) -> list[str]:
        """Return the lines of the step that wraps `step_fixed`. The Program must come from `trace_float_interface`."""
        program = self._program
        emitter = self.create_emitter(program.roots, {array: array.name for array in program.inputs})
        self._emit_guards(emitter)
        self.emit_fixed_step_call(emitter, emitter.emit_values(program.outputs[FIXED_OBSERVATION]))
        self.emit_step_return(emitter, None, emitter.emit_values(program.outputs[ACTION]))
        return emitter.lines

    def render_reset_from(self) -> list[str]:
        """Return the lines of `reset_from`. They store the state last, so that a fault leaves it unchanged."""
        emitter = self._start_reset_from()
        self._emit_state_stores(emitter, [state.next for state in self.unit.reset_from.states])
        self.emit_status_return(emitter, OK)
        return emitter.lines

    def render_float_reset_from(self) -> list[str]:
        """Return the lines that wrap `reset_from_fixed`. The unit's `reset_from` must come from `trace_float_reset`."""
        emitter = self._start_reset_from()
        outputs = self.unit.reset_from.outputs
        self.emit_fixed_reset_call(emitter, *(emitter.emit_values(values) for values in outputs.values()))
        return emitter.lines

    def _start_reset_from(self) -> Emitter:
        """Return an emitter for the unit's `reset_from` that has emitted its guards."""
        program = self.unit.reset_from
        emitter = self.create_emitter(program.roots, {array: array.name for array in program.inputs})
        for array in program.inputs:
            if array not in emitter.use_counts:
                emitter.emit_discard(Expression(array.name))
        for guard in program.guards:
            with self._emit_guard(emitter, guard):
                self.emit_status_return(emitter, guard.status)
        return emitter

    def _emit_guards(self, emitter: Emitter) -> None:
        for guard in self._program.guards:
            with self._emit_guard(emitter, guard):
                fallback = [emitter.format_expression(node, []) for node in self._program.fallback[ACTION]]
                self.emit_step_return(emitter, guard.status, fallback)

    def _emit_guard(self, emitter: Emitter, guard: Guard) -> AbstractContextManager[None]:
        """Emit the condition of `guard`, and return the context for the statements that run if it is false."""
        name = "are_inputs_finite" if guard.status == BAD_INPUT else "are_results_finite"
        emitter.default_names[guard.condition] = name
        (condition,) = emitter.emit_values([guard.condition])
        return emitter.emit_branch(emitter.format_not(condition))

    def _emit_state_stores(self, emitter: Emitter, values: Sequence[Node]) -> None:
        for state, value in zip(self._program.states, emitter.emit_values(values), strict=True):
            emitter.emit_assignment(self.state_prefix + self._state_elements[state.var], value)

    @abstractmethod
    def create_emitter(self, roots: Sequence[Node], bindings: Mapping[Node, str]) -> Emitter: ...

    @abstractmethod
    def format_table(self, table: Node) -> dict[str, Any]:
        """Return the language-specific template values of `table`."""

    @abstractmethod
    def format_signature(
        self, emitter: Emitter, function: Function, name: str, params: Sequence[Expression]
    ) -> str: ...

    @abstractmethod
    def emit_fixed_step_call(self, emitter: Emitter, observations: Sequence[Expression]) -> None:
        """Emit a call of `step_fixed` on `observations` that stores its actions in `FIXED_ACTION`."""

    @abstractmethod
    def emit_fixed_reset_call(
        self, emitter: Emitter, observations: Sequence[Expression], actions: Sequence[Expression]
    ) -> None:
        """Emit the return of the status of `reset_from_fixed` on `observations` and `actions`."""

    @abstractmethod
    def emit_status_return(self, emitter: Emitter, status: int) -> None:
        """Emit the return of `status` alone."""

    @abstractmethod
    def emit_step_return(self, emitter: Emitter, status: int | None, actions: Sequence[Expression]) -> None:
        """Emit the return of `actions` with `status`, or with the status of `step_fixed` if that is None."""
