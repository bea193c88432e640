"""Graph traversal and rewriting, and the limits that are checked before a graph is compiled or run.

A node that the roots do not reach is dead, so there is no dead-code elimination pass.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter

from evoctl.graph.node import MAX_NODES, Function, LoopParts, Node, get_attribute_key, rebuild_node, require
from evoctl.graph.ops import INT, OPS, TYPE_BOUNDS, Op, compute_int_bounds, is_subinterval

LEAF_OPS = (Op.CONST, Op.TABLE, Op.VAR)
_UNMERGED_OPS = frozenset({Op.VAR, Op.INDEX, Op.TABLE})
_BITWISE_OPS = frozenset({Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR})
_get_serial = attrgetter("serial")

# These are far above what real Programs need.
MAX_OPERATIONS = 100_000_000  # executed in one step
MAX_NESTING = 12  # of loops, and of calls
MAX_COLLECTED = 1_000_000  # array elements that loops collect

# Maps a node and its rewritten arguments to its replacement, or to None to keep the operation.
Rule = Callable[[Node, list[Node]], Node | None]


def sort_topologically(roots: Iterable[Node]) -> list[Node]:
    """Return `roots` and their transitive arguments, in order of creation."""
    visited = set(roots)
    pending = list(visited)
    while pending:
        for arg in pending.pop().args:
            if arg not in visited:
                visited.add(arg)
                pending.append(arg)
    return sorted(visited, key=_get_serial)


def get_value_sources(node: Node) -> Sequence[Node]:
    """Return the operands that the value of `node` is computed from, without conditions and loop indices."""
    if node.op is Op.RESULT:
        parts = LoopParts.from_node(node.args[0])
        return [(*parts.updates, *parts.collected)[node.position]]
    return node.args[1:] if node.op in (Op.SELECT, Op.CARRY) else node.args


def count_uses(roots: Sequence[Node]) -> Counter[Node]:
    """Return how often each node occurs as an argument or in `roots`."""
    return Counter([*roots, *(arg for node in sort_topologically(roots) for arg in node.args)])


def find_functions(roots: Iterable[Node]) -> list[Function]:
    """Return the functions that `roots` call, directly or not, with callees before their callers."""
    functions: dict[Function, None] = {}

    def visit_calls(roots: Iterable[Node]) -> None:
        for node in sort_topologically(roots):
            if node.op is Op.CALL and node.function not in functions:
                visit_calls([node.function.result])
                functions[node.function] = None

    visit_calls(roots)
    return list(functions)


def rewrite(roots: Sequence[Node], rule: Rule) -> list[Node]:
    """Return copies of `roots` with `rule` applied to each node, constants folded and common subexpressions merged."""
    return _rewrite(roots, rule, {})


def _rewrite(roots: Sequence[Node], rule: Rule, canonical_nodes: dict[Hashable, Node]) -> list[Node]:
    copies: dict[Node, Node] = {}
    for node in sort_topologically(roots):
        args = [copies[arg] for arg in node.args]
        copy = rule(node, args) or rebuild_node(node, args)
        if copy.op in OPS:  # a primitive has no attribute, and its arguments determine its type
            copy = canonical_nodes.setdefault((copy.op, copy.args), copy)
        elif copy.op not in _UNMERGED_OPS:
            copy = canonical_nodes.setdefault((copy.op, copy.args, copy.type, get_attribute_key(copy)), copy)
        if node.name and not copy.name and copy.op is not Op.CONST:
            copy.name = node.name
        copies[node] = copy
    return [copies[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Return copies of `roots` in which each key of `replacements` is replaced by its value."""
    return rewrite(roots, lambda node, _: replacements.get(node))


def inline_calls(roots: Sequence[Node]) -> list[Node]:
    """Return copies of `roots` without calls, with the subexpressions that the bodies have in common merged."""
    canonical_nodes: dict[Hashable, Node] = {}

    def inline_body(roots: Sequence[Node], arguments: Mapping[Node, Node]) -> list[Node]:
        def expand_call(node: Node, args: list[Node]) -> Node | None:
            if node.op is not Op.CALL:
                return arguments.get(node)
            return inline_body([node.function.result], dict(zip(node.function.params, args, strict=True)))[0]

        return _rewrite(roots, expand_call, canonical_nodes)

    return inline_body(roots, {})


def schedule_blocks(roots: Iterable[Node]) -> dict[Node | None, list[Node]]:
    """Return the nodes of each loop body by loop index, and the top-level nodes under None, in topological order."""
    blocks: dict[Node | None, list[Node]] = {None: []}
    for node in sort_topologically(roots):
        innermost = max(node.loops, key=_get_serial) if node.loops else None
        blocks.setdefault(innermost, []).append(node)
    return blocks


def count_operations(roots: Iterable[Node]) -> int:
    """Return the approximate number of operations executed to compute `roots`, including loops and calls."""
    roots = list(roots)
    function_counts: dict[Function, int] = {}

    def count_body(roots: Iterable[Node]) -> int:
        blocks = schedule_blocks(roots)
        block_counts: dict[Node | None, int] = {}
        innermost_first = sorted(blocks, key=lambda index: -index.serial if index else 1)
        for index in innermost_first:
            count = 0
            for node in blocks[index]:
                if node.op is Op.LOOP:
                    count += block_counts[node.args[0]]
                elif node.op is Op.CALL:
                    count += function_counts[node.function]
                elif node.op not in LEAF_OPS:
                    count += 1
            block_counts[index] = count * (index.trip_count if index else 1)
        return block_counts[None]

    for function in find_functions(roots):
        function_counts[function] = count_body([function.result])
    return count_body(roots)


def check_integer_arithmetic(roots: Sequence[Node]) -> None:
    """Raise a `GraphError` if the user's formula `roots` uses bitwise integer operations or can overflow int32."""
    int_bounds = TYPE_BOUNDS[INT]
    for node in sort_topologically(roots):
        if node.type is not INT:
            continue
        require(
            node.op not in _BITWISE_OPS,
            "&, | and ^ combine comparisons; bitwise operations on numbers are not supported. Write (a > 0) & (b > 0), "
            "x**2 for a power, and np.logical_not for ~ on a parameter that is never sampled.",
        )
        operands = [arg.bounds for arg in node.args]
        if node.op in (Op.ADD, Op.SUB, Op.MUL) and int_bounds not in operands:
            require(
                is_subinterval(compute_int_bounds(node.op, operands) or int_bounds, int_bounds),
                "An integer sum or product can pass 32 bits. Write one operand as a float, with a point: 2000.0.",
            )


def check_size(roots: Sequence[Node]) -> None:
    """Raise a `GraphError` if the graph of `roots` exceeds one of the `MAX_` limits."""
    function_sizes: dict[Function, tuple[int, int]] = {}
    call_depth_message = f"Function calls nest over {MAX_NESTING} deep."

    def measure_body(body: Sequence[Node], caller_depth: int) -> tuple[int, int]:
        """Return the node count of `body` with its calls inlined, and the depth of its calls."""
        require(caller_depth <= MAX_NESTING, call_depth_message)
        graph = sort_topologically(body)
        callees = [node.function for node in graph if node.op is Op.CALL]
        for function in set(callees).difference(function_sizes):
            function_sizes[function] = measure_body([function.result], caller_depth + 1)
        node_count = len(graph) + sum(function_sizes[function][0] for function in callees)
        call_depth = max((1 + function_sizes[function][1] for function in callees), default=0)
        require(call_depth <= MAX_NESTING, call_depth_message)
        require(
            node_count <= MAX_NODES,
            f"The step has over {MAX_NODES:,} operations with its calls inlined ({node_count:,}). Make it smaller.",
        )
        require(all(len(node.loops) <= MAX_NESTING for node in graph), f"Loops nest over {MAX_NESTING} deep.")
        element_count = sum(node.length for node in graph if node.op is Op.RESULT)
        require(element_count <= MAX_COLLECTED, f"Loops collect over {MAX_COLLECTED:,} values ({element_count:,}).")
        return node_count, call_depth

    measure_body(roots, 0)
    operation_count = count_operations(roots)
    require(
        operation_count <= MAX_OPERATIONS, f"One step takes over {MAX_OPERATIONS:,} operations ({operation_count:,})."
    )
