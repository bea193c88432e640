"""Export of a controller as one Python module."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.codegen.bumpless import plan_transfer, trace_reset_from
from evoctl.codegen.checksum import add_checksum
from evoctl.codegen.emitter import Expression, format_call
from evoctl.codegen.metadata import STATUS_NAMES, describe_export
from evoctl.codegen.module import (
    FIXED_ACTION,
    ExportWriter,
    TranslationUnit,
    Weights,
    create_file_allocator,
    trace_float_interface,
    trace_float_reset,
)
from evoctl.codegen.names import NameAllocator
from evoctl.codegen.python_emitter import PythonEmitter, format_list
from evoctl.codegen.rendering import render_template
from evoctl.codegen.test_vectors import compute_known_answers
from evoctl.contract import RANDOM_STATE
from evoctl.controllers.controller import Controller
from evoctl.graph import BOOL, FLOAT, INT, UINT, Node, Program, Type
from evoctl.graph.node import Function

_TYPECODES = {FLOAT: "f", INT: "i", UINT: "I", BOOL: "B", Type.INT16: "h", Type.INT8: "b"}
_VALUES_PER_LINE = 5


def render_python_module(controller: Controller, name: str) -> str:
    """Return the text of the module `name`.py."""
    names = create_file_allocator()
    constants: dict[str, float] = {}
    reset_from = trace_reset_from(controller.core_program, plan_transfer(controller))
    core = _PythonWriter(controller.core_program, reset_from, controller.get_core_tables(), constants, names)
    interface = None
    if controller.quantized:
        program = trace_float_interface(controller)
        interface = _PythonWriter(program, trace_float_reset(controller, program.inputs[0]), {}, constants, names)
    writers = [core, interface] if interface else [core]
    # Render the bodies first, because that collects the helpers and constants that they use.
    bodies = {
        "reset": core.render_reset(),
        "step": interface.render_float_step() if interface else core.render_step(),
        "step_fixed": interface and core.render_step(),
        "reset_from": interface.render_float_reset_from() if interface else core.render_reset_from(),
        "reset_from_fixed": interface and core.render_reset_from(),
        "functions": [function for writer in writers for function in writer.render_functions()],
    }
    answers = compute_known_answers(controller)
    text = render_template(
        "python/module.py.j2",
        name=name,
        metadata=describe_export(controller),
        fixed=controller.quantized,
        is_discrete=controller.contract.is_discrete,
        random_field=RANDOM_STATE if controller.is_stochastic else None,
        constants={constant: _encode_hex(np.array(value, np.float32)) for constant, value in constants.items()},
        tables=core.render_tables(),
        helpers={helper for writer in writers for helper in writer.unit.helpers},
        vectors={
            "obs": _format_vectors(answers.observations),
            "act": _format_vectors(answers.actions),
            "sequence_length": answers.sequence_length,
        },
        **bodies,
    )
    return add_checksum(text, ".py")


def _encode_hex(values: NDArray[Any]) -> str:
    """Return the little-endian bytes of `values` in hexadecimal."""
    return values.astype(values.dtype.newbyteorder("<")).tobytes().hex()


def _format_vectors(rows: NDArray[Any]) -> dict[str, Any]:
    return {"typecode": _TYPECODES[Type(rows.dtype.name)], "rows": list(map(_encode_hex, rows))}


class _PythonWriter(ExportWriter[PythonEmitter]):
    state_prefix = "self."

    def __init__(
        self, program: Program, reset_from: Program, weights: Weights, constants: dict[str, float], names: NameAllocator
    ) -> None:
        super().__init__(TranslationUnit(program, reset_from, weights, "_{}", names))
        self._constants = constants

    def render_reset(self) -> list[str]:
        allocations = [
            f"self.{field} = [0] * {len(states)}"
            for field, states in self.fields.items()
            if states[0].index is not None
        ]
        return allocations + super().render_reset()

    def create_emitter(self, roots: Sequence[Node], bindings: Mapping[Node, str]) -> PythonEmitter:
        return PythonEmitter(self.unit, self._constants, roots, bindings)

    def format_table(self, table: Node) -> dict[str, Any]:
        rows = [
            (_encode_hex(line), ", ".join(f"{value:.5g}" for value in line.tolist()))
            for line in self.unit.split_table(table, _VALUES_PER_LINE)
        ]
        return {"typecode": _TYPECODES[table.type], "rows": rows}

    def format_signature(
        self, emitter: PythonEmitter, function: Function, name: str, params: Sequence[Expression]
    ) -> str:
        return format_call(name, *params).text

    def emit_fixed_step_call(self, emitter: PythonEmitter, observations: Sequence[Expression]) -> None:
        emitter.emit_assignment(FIXED_ACTION, format_call("self.step_fixed", format_list(observations)))

    def emit_fixed_reset_call(
        self, emitter: PythonEmitter, observations: Sequence[Expression], actions: Sequence[Expression]
    ) -> None:
        emitter.emit_return(format_call("self.reset_from_fixed", format_list(observations), format_list(actions)))

    def emit_status_return(self, emitter: PythonEmitter, status: int) -> None:
        emitter.emit_assignment("self.status", Expression(STATUS_NAMES[status]))
        emitter.emit_return(Expression("self.status"))

    def emit_step_return(self, emitter: PythonEmitter, status: int | None, actions: Sequence[Expression]) -> None:
        if status is not None:
            emitter.emit_assignment("self.status", Expression(STATUS_NAMES[status]))
        emitter.emit_return(format_list(actions))
