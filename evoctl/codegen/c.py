"""Export of a controller as one C header, with its weight tables interleaved for the loops that read them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.codegen.bumpless import plan_transfer, trace_reset_from
from evoctl.codegen.c_emitter import C_TYPES, CEmitter, format_literal, get_index_type
from evoctl.codegen.checksum import add_checksum
from evoctl.codegen.emitter import Expression
from evoctl.codegen.metadata import STATUS_NAMES, describe_export
from evoctl.codegen.module import (
    FIXED_ACTION,
    FIXED_OBSERVATION,
    ExportWriter,
    TranslationUnit,
    Weights,
    create_file_allocator,
    trace_float_interface,
    trace_float_reset,
)
from evoctl.codegen.names import NameAllocator
from evoctl.codegen.rendering import render_template
from evoctl.codegen.test_vectors import compute_known_answers
from evoctl.contract import ACTION, OBSERVATION, RANDOM_STATE
from evoctl.controllers.controller import Controller
from evoctl.graph import FLOAT, Array, Node, Op, Program, Signal, Type
from evoctl.graph.node import Function, make_const, make_var
from evoctl.graph.passes import rewrite, sort_topologically, substitute

_FLOATS_PER_LINE = 6
_INTEGERS_PER_LINE = 12
_PUBLIC_SUFFIXES = """
    action fixed_action fixed_obs from_counter reset reset_from reset_from_fixed seed self_test state status step
    step_fixed
"""


def render_c_header(controller: Controller, name: str) -> str:
    """Return the text of the header `name`.h, whose identifiers all start with `name`."""
    names = create_file_allocator()
    program, weights = interleave_tables(controller.core_program, controller.get_core_tables())
    core = _CWriter(program, trace_reset_from(program, plan_transfer(controller)), weights, name, names)
    answers = compute_known_answers(controller)
    text = render_template(
        "c/header.h.j2",
        name=name,
        macro=name.upper(),
        metadata=describe_export(controller),
        period_us=get_period_us(controller),
        action_type=C_TYPES[controller.contract.action_type],
        random_field=RANDOM_STATE if controller.is_stochastic else None,
        fields=core.render_fields(),
        core={
            "reset": core.render_reset(),
            "step": core.render_step(),
            "reset_from": core.render_reset_from(),
            **core.render_definitions(),
        },
        fixed=controller.quantized and _render_float_interface(controller, name, names),
        vectors={
            "obs": _format_vectors(answers.observations),
            "act": _format_vectors(answers.actions),
            "sequence_length": answers.sequence_length,
        },
    )
    return add_checksum(text, ".h")


def get_period_us(controller: Controller) -> int | None:
    """Return the period to the nearest microsecond, or None if it is unknown or rounds to 0."""
    return round((controller.contract.period or 0) * 1e6) or None


def get_scales(controller: Controller) -> dict[str, float]:
    """Return the scales of an integer controller by the unprefixed names of their macros, such as OBS0_SCALE."""
    quantized = controller.quantized
    groups = {"OBS": quantized.input_scales, "ACT": quantized.output_scales} if quantized else {}
    return {f"{prefix}{index}_SCALE": scale for prefix, scales in groups.items() for index, scale in enumerate(scales)}


def _render_float_interface(controller: Controller, name: str, names: NameAllocator) -> dict[str, Any]:
    program = trace_float_interface(controller)
    writer = _CWriter(program, trace_float_reset(controller, program.inputs[0]), {}, name, names)
    scales = {
        macro: f"INT32_C({scale:.0f})" if scale.is_integer() and scale < 2**31 else format_literal(scale, FLOAT)
        for macro, scale in get_scales(controller).items()
    }
    bodies = {"step": writer.render_float_step(), "reset_from": writer.render_float_reset_from()}
    return {"scales": scales, **bodies, **writer.render_definitions()}


def _format_vectors(rows: NDArray[Any]) -> dict[str, Any]:
    type = Type(rows.dtype.name)
    return {"type": C_TYPES[type], "rows": [[format_literal(value, type) for value in row] for row in rows.tolist()]}


class _CWriter(ExportWriter[CEmitter]):
    state_prefix = "state->"

    def __init__(
        self, program: Program, reset_from: Program, weights: Weights, name: str, names: NameAllocator
    ) -> None:
        super().__init__(TranslationUnit(program, reset_from, weights, name + "_{}_", names))
        self._name = name
        self._macro = name.upper()

    def render_definitions(self) -> dict[str, Any]:
        """Return the functions, tables and helpers that the bodies rendered so far use."""
        return {"functions": self.render_functions(), "tables": self.render_tables(), "helpers": self.unit.helpers}

    def render_fields(self) -> list[str]:
        """Return the declarations of the members of the state struct."""
        return [
            f"{C_TYPES[states[0].var.type]} {field}" + ("" if states[0].index is None else f"[{len(states)}]")
            for field, states in self.fields.items()
        ]

    def render_float_step(self) -> list[str]:
        return [*self._declare_fixed_buffers(), *super().render_float_step()]

    def render_float_reset_from(self) -> list[str]:
        return [*self._declare_fixed_buffers(), *super().render_float_reset_from()]

    def _declare_fixed_buffers(self) -> list[str]:
        return [
            f"{self._name}_fixed_obs {FIXED_OBSERVATION}[{self._macro}_N_OBS];",
            f"{self._name}_fixed_action {FIXED_ACTION}[{self._macro}_N_ACT];",
        ]

    def create_emitter(self, roots: Sequence[Node], bindings: Mapping[Node, str]) -> CEmitter:
        public_names = (f"{self._name}_{suffix}" for suffix in _PUBLIC_SUFFIXES.split())
        return CEmitter(
            self.unit, roots, bindings, ["state", OBSERVATION, ACTION, FIXED_OBSERVATION, FIXED_ACTION, *public_names]
        )

    def format_table(self, table: Node) -> dict[str, Any]:
        lines = self.unit.split_table(table, _FLOATS_PER_LINE if table.type is FLOAT else _INTEGERS_PER_LINE)
        return {
            "type": C_TYPES[table.type],
            "length": table.length,
            "index_type": get_index_type(table.length),
            "rows": [[format_literal(value, table.type) for value in line.tolist()] for line in lines],
        }

    def format_signature(self, emitter: CEmitter, function: Function, name: str, params: Sequence[Expression]) -> str:
        declarations = [
            f"{emitter.get_c_type(node)} {param}" for node, param in zip(function.params, params, strict=True)
        ]
        return f"{emitter.get_c_type(function.result)} {name}({', '.join(declarations) or 'void'})"

    def emit_fixed_step_call(self, emitter: CEmitter, observations: Sequence[Expression]) -> None:
        emitter.emit_element_assignments(FIXED_OBSERVATION, observations)
        call = f"{self._name}_step_fixed(state, {FIXED_OBSERVATION}, {FIXED_ACTION})"
        emitter.emit_line(f"const {self._name}_status status = {call};")

    def emit_fixed_reset_call(
        self, emitter: CEmitter, observations: Sequence[Expression], actions: Sequence[Expression]
    ) -> None:
        emitter.emit_element_assignments(FIXED_OBSERVATION, observations)
        emitter.emit_element_assignments(FIXED_ACTION, actions)
        emitter.emit_return(Expression(f"{self._name}_reset_from_fixed(state, {FIXED_OBSERVATION}, {FIXED_ACTION})"))

    def emit_status_return(self, emitter: CEmitter, status: int) -> None:
        emitter.emit_return(Expression(f"{self._macro}_{STATUS_NAMES[status]}"))

    def emit_step_return(self, emitter: CEmitter, status: int | None, actions: Sequence[Expression]) -> None:
        emitter.emit_element_assignments(ACTION, actions)
        emitter.emit_return(Expression("status" if status is None else f"{self._macro}_{STATUS_NAMES[status]}"))


def interleave_tables(program: Program, weights: Weights) -> tuple[Program, Weights]:
    """Return an equivalent Program and its weights, with the tables that one loop reads merged into one.

    The loop then needs only one pointer, which matters on a chip with few registers.
    """
    reads = [node for node in sort_topologically(program.roots) if node.op is Op.READ and node.args[0] in weights]
    looped_tables = {read.args[0] for read in reads if read.loops}
    loop_indices = {
        table: _find_loop_index([read for read in reads if read.args[0] is table])
        for table in weights
        if table in looped_tables
    }
    for index in filter(None, loop_indices.values()):
        tables = [table for table, table_index in loop_indices.items() if table_index is index]
        formats = {(table.type, None if table.type is FLOAT else table.declared_range) for table in tables}
        if len(tables) > 1 and len(formats) == 1:
            table_reads = [read for read in reads if read.args[0] in tables]
            if merged := _merge_tables(program, weights, tables, table_reads, index):
                return interleave_tables(*merged)
    return program, weights


def _find_loop_index(reads: list[Node]) -> Node | None:
    """Return the loop index that is the only variable in the subscripts of `reads`, or None if there is none."""
    nodes = sort_topologically(read.args[1] for read in reads)
    variables = [node for node in nodes if node.op not in (Op.CONST, Op.ADD, Op.MUL)]
    return variables[0] if len(variables) == 1 and variables[0].op is Op.INDEX else None


def _merge_tables(
    program: Program, weights: Weights, tables: list[Node], reads: list[Node], index: Node
) -> tuple[Program, Weights] | None:
    """Return `program` and `weights` with `tables` merged, or None if the merged table would be larger.

    The merged table has a row for each iteration of the loop over `index`, then the values read outside that loop.
    """
    loop_reads = [read for read in reads if read.loops]
    outer_reads = [read for read in reads if not read.loops]
    length = len(loop_reads) * index.trip_count + len(outer_reads)
    if length > sum(table.length for table in tables):
        return None
    values = []
    for iteration in range(index.trip_count):
        subscripts = substitute([read.args[1] for read in loop_reads], {index: make_const(iteration, index.type)})
        for read, subscript in zip(loop_reads, subscripts, strict=True):
            values.append(weights[read.args[0]][int(subscript.value)])
    values += [weights[read.args[0]][int(read.args[1].value)] for read in outer_reads]
    used_names = {table.name for table in weights}
    name = next(name for suffix in itertools.count() if (name := f"neurons{suffix or ''}") not in used_names)
    merged = make_var(name, tables[0].type, length, tables[0].declared_range)

    def redirect_read(node: Node, _: list[Node]) -> Node | None:
        if node.op is Op.INDEX:
            return node
        if node not in reads:
            return None
        row = Signal(index) if node.loops else index.trip_count
        column = (loop_reads if node.loops else outer_reads).index(node)
        element: Node = Array(merged)[row * len(loop_reads) + column].node
        return element

    roots = rewrite(program.all_roots, redirect_read)
    other_weights = {table: table_values for table, table_values in weights.items() if table not in tables}
    program = replace(program, weights=(*program.weights, merged)).replace_roots(roots)
    return replace(program, weights=(*other_weights, merged)), other_weights | {merged: np.array(values)}
