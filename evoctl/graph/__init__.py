"""The intermediate representation: nodes, tracing, Programs, passes and elementary functions."""

from evoctl.graph import functions, numpy_functions
from evoctl.graph.functions import FunctionDefinition, define_function, get_definition
from evoctl.graph.node import GraphError, Node
from evoctl.graph.ops import BOOL, FLOAT, INT, UINT, Interval, Op, Type
from evoctl.graph.program import Program, Tracer
from evoctl.graph.tracing import (
    Array,
    Signal,
    Value,
    clip,
    convert,
    is_finite,
    maximum,
    minimum,
    repeat,
    scan,
    set_name_hint,
    where,
)

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "UINT",
    "Array",
    "FunctionDefinition",
    "GraphError",
    "Interval",
    "Node",
    "Op",
    "Program",
    "Signal",
    "Tracer",
    "Type",
    "Value",
    "clip",
    "convert",
    "define_function",
    "functions",
    "get_definition",
    "is_finite",
    "maximum",
    "minimum",
    "numpy_functions",
    "repeat",
    "scan",
    "set_name_hint",
    "where",
]
