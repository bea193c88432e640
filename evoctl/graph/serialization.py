"""Conversion of Programs to and from JSON data. Loading constructs each node, so it applies the checks of tracing."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from evoctl.graph import node as nodes
from evoctl.graph.node import MAX_NODES, Function, GraphError, LoopParts, Node, require
from evoctl.graph.ops import BOOL, FLOAT, OPS, Number, Op, Type
from evoctl.graph.passes import LEAF_OPS, check_size, find_functions, sort_topologically
from evoctl.graph.program import Guard, Program, State, check_closed
from evoctl.validation import JsonNode

_NUMBER_READERS: dict[Type, Callable[[JsonNode], Number]] = {FLOAT: JsonNode.as_float, BOOL: JsonNode.as_bool}


def encode_number(value: Number) -> Number | str:
    """Return a float as the shortest decimal that parses to the same float32, or as a string if it is not finite."""
    if not isinstance(value, float):
        return value
    return float(str(np.float32(value))) if math.isfinite(value) else str(value)


def dump_program(program: Program) -> dict[str, Any]:
    """Return `program` as JSON data, in which nodes and functions refer to each other by index."""
    functions = find_functions(program.all_roots)
    declarations = [*program.inputs, *program.weights, *(node for state in program.states for node in state)]
    fallbacks = [node for values in program.fallback.values() for node in values]
    rows, indices = _dump_nodes([*declarations, *program.roots, *fallbacks], functions)
    return {
        "functions": [_dump_function(function, functions) for function in functions],
        "nodes": rows,
        "inputs": [indices[node] for node in program.inputs],
        "weights": [indices[node] for node in program.weights],
        "states": [[indices[node] for node in state] for state in program.states],
        "outputs": {name: [indices[node] for node in values] for name, values in program.outputs.items()},
        "guards": [[guard.status, indices[guard.condition]] for guard in program.guards],
        "fallback": {name: [indices[node] for node in values] for name, values in program.fallback.items()},
    }


def _dump_function(function: Function, functions: list[Function]) -> dict[str, Any]:
    rows, indices = _dump_nodes([*function.params, function.result], functions)
    params = [indices[param] for param in function.params]
    return {"name": function.name, "nodes": rows, "params": params, "result": indices[function.result]}


def _dump_nodes(roots: Sequence[Node], functions: list[Function]) -> tuple[list[Any], dict[Node, int]]:
    # A constant is listed at its first use, because its serial depends on what this process traced earlier.
    operations = (node for node in sort_topologically(roots) if node.op not in (Op.CONST, Op.TABLE))
    ordered = (entry for node in operations for entry in (*node.args, node))
    indices = {node: index for index, node in enumerate(dict.fromkeys([*ordered, *roots]))}
    rows = []
    for node in indices:
        row = {"op": node.op.value} | _dump_attributes(node, functions)
        if node.args:
            row["args"] = [indices[arg] for arg in node.args]
        if node.name:
            row["name"] = node.name
        rows.append(row)
    return rows, indices


def _dump_attributes(node: Node, functions: list[Function]) -> dict[str, Any]:
    match node.op:
        case Op.CONST:
            return {"type": node.type.value, "value": encode_number(node.value)}
        case Op.TABLE:
            return {"type": node.type.value, "values": list(map(encode_number, node.values))}
        case Op.VAR:
            bounds = node.declared_range and [
                encode_number(bound) if node.type is FLOAT else bound for bound in map(float, node.declared_range)
            ]
            delay = {"delay": node.delay_steps} if node.delay_steps > 1 else {}
            return {"type": node.type.value, "length": node.length, "range": bounds} | delay
        case Op.CALL:
            return {"function": functions.index(node.function)}
        case Op.INDEX:
            return {"n": node.trip_count}
        case Op.LOOP:
            return {"n": node.carry_count}
        case Op.CARRY | Op.RESULT:
            return {"n": node.position}
    return {}


def load_program(
    data: Mapping[str, Any] | JsonNode, *, allow_fast_math: bool = False, allow_delays: bool = False
) -> Program:
    """Return the Program that `dump_program` converted to `data`. Each function keeps its stored body.

    Operations that are not exportable raise a `GraphError`, unless `allow_fast_math` is true. So do delayed states,
    unless `allow_delays` is true.
    """
    document = data if isinstance(data, JsonNode) else JsonNode(data)
    loader = _GraphLoader(allow_fast_math, allow_delays)
    for entry in document.get_field("functions").iter_items():
        loader.add_function(entry)
    graph = loader.load_nodes(document.get_field("nodes"))

    def load_named_arrays(key: str) -> dict[str, tuple[Node, ...]]:
        return {name: _select_nodes(indices, graph) for name, indices in document.get_field(key).get_fields().items()}

    guards = (guard.iter_items(2) for guard in document.get_field("guards").iter_items())
    program = Program(
        _select_nodes(document.get_field("inputs"), graph),
        _select_nodes(document.get_field("weights"), graph),
        tuple(State(*_select_nodes(indices, graph, 3)) for indices in document.get_field("states").iter_items()),
        load_named_arrays("outputs"),
        tuple(Guard(status.as_int(), condition.select_from(graph)) for status, condition in guards),
        load_named_arrays("fallback"),
    )
    check_size(program.all_roots)
    return program


def _select_nodes(indices: JsonNode, graph: Sequence[Node], expected_count: int | None = None) -> tuple[Node, ...]:
    return tuple(index.select_from(graph) for index in indices.iter_items(expected_count))


class _GraphLoader:
    def __init__(self, allow_fast_math: bool, allow_delays: bool) -> None:
        self._allow_fast_math = allow_fast_math
        self._allow_delays = allow_delays
        self._functions: list[Function] = []

    def add_function(self, entry: JsonNode) -> None:
        graph = self.load_nodes(entry.get_field("nodes"))
        params = _select_nodes(entry.get_field("params"), graph)
        result = entry.get_field("result").select_from(graph)
        name = entry.get_field("name").as_str()
        for node in (*params, result):
            nodes.get_common_type([node], name)
        variables = {param for param in params if param.op is Op.VAR}
        require(len(variables) == len(params), f"The parameters of function {name!r} must be distinct variables.")
        check_closed([result], params)
        self._functions.append(Function(name, params, result))

    def load_nodes(self, rows: JsonNode) -> list[Node]:
        graph: list[Node] = []
        for row in rows.iter_items():
            require(len(graph) < MAX_NODES, f"it has over {MAX_NODES:,} nodes")
            name = str(row.as_dict().get("name", ""))
            try:
                node = self._load_node(row, name, graph)
            except GraphError as error:
                raise GraphError(f"at {row.path}, {error}") from error
            except (TypeError, IndexError) as error:
                raise GraphError(f"{row.path} has the wrong number of 'args'") from error
            node.name = node.name or name
            graph.append(node)
        return graph

    def _load_node(self, row: JsonNode, name: str, graph: Sequence[Node]) -> Node:
        op_name = row.get_field("op").as_str()
        require(op_name in Op, f"the operation {op_name!r} is unknown")
        op = Op(op_name)
        if op in LEAF_OPS:
            is_allowed = "delay" not in row.as_dict() or self._allow_delays
            require(is_allowed, "a state with a 'delay' is for plants only, and is not valid in a controller")
            return _load_leaf(op, row, name)
        if op is Op.INDEX:
            return nodes.make_loop_index(row.get_field("n").as_int())
        if op in OPS:
            is_allowed = OPS[op].is_exportable or self._allow_fast_math
            require(is_allowed, f"the operation {op_name!r} is for fast math only, and is not valid in a controller")
        args = _select_nodes(row.get_field("args"), graph)
        match op:
            case Op.STACK:
                return nodes.make_stack(args)
            case Op.READ:
                return nodes.make_read(*args)
            case Op.SELECT:
                return nodes.make_select(*args)
            case Op.CALL:
                return nodes.make_call(row.get_field("function").select_from(self._functions), args)
            case Op.CARRY:
                return nodes.make_carry(args[0], args[1], row.get_field("n").as_int())
            case Op.LOOP:
                return nodes.make_loop(LoopParts.from_args(args, row.get_field("n").as_int()))
            case Op.RESULT:
                return nodes.make_loop_result(args[0], row.get_field("n").as_int())
        return nodes.make_primitive(op, *args)


def _load_leaf(op: Op, row: JsonNode, name: str) -> Node:
    type_name = row.get_field("type").as_str()
    require(type_name in Type, f"the type {type_name!r} is unknown")
    type = Type(type_name)
    read_number = _NUMBER_READERS.get(type, JsonNode.as_int)
    if op is Op.CONST:
        return nodes.make_const(read_number(row.get_field("value")), type)
    if op is Op.TABLE:
        return nodes.make_table(map(read_number, row.get_field("values").iter_items()), type)
    length = row.get_field("length").as_int()
    delay_steps = row.get_field("delay").as_int() if "delay" in row.as_dict() else 1
    bounds = row.get_field("range")
    if bounds.value is None:
        return nodes.make_var(name, type, length, delay_steps=delay_steps)
    low, high = map(JsonNode.as_float, bounds.iter_items(2))
    return nodes.make_var(name, type, length, (low, high), delay_steps=delay_steps)
