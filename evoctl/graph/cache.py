"""Memoization keyed on the structure of Programs, not on their identity."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from evoctl.graph.node import Node, get_attribute_key
from evoctl.graph.ops import Op
from evoctl.graph.passes import sort_topologically
from evoctl.graph.program import Program

_CACHE_SIZE = 16


@dataclass(frozen=True)
class _KeyedCall:
    key: Hashable
    run: Callable[[], Any] = field(compare=False)


def cache_by_program[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Return `function` with an LRU cache. Arguments must be Programs or hashable; results must not be mutated."""
    run_cached = functools.lru_cache(_CACHE_SIZE)(lambda call: call.run())

    @functools.wraps(function)
    def call_cached(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        values = (*args, *kwargs.values())
        key = (*(_make_program_key(value) if isinstance(value, Program) else value for value in values), *kwargs)
        result: Result = run_cached(_KeyedCall(key, functools.partial(function, *args, **kwargs)))
        return result

    return call_cached


def _make_program_key(program: Program) -> str:
    """Return the structure of `program` as text, which distinguishes 0 from -0 and makes NaN equal to itself."""
    groups = [program.inputs, program.weights, *program.states, *program.outputs.values(), *program.fallback.values()]
    layout = list(map(len, groups)), len(program.states), list(program.outputs), list(program.fallback)
    roots = [*(node for group in groups for node in group), *(guard.condition for guard in program.guards)]
    return repr((layout, [guard.status for guard in program.guards], _describe_graph(roots)))


def _describe_graph(roots: Sequence[Node]) -> object:
    indices = {node: index for index, node in enumerate(sort_topologically(roots))}
    # The repr of an enum member is computed in Python, so convert each to str first.
    rows = [
        (str(node.op), str(node.type), _describe_attributes(node), [indices[arg] for arg in node.args])
        for node in indices
    ]
    return rows, [indices[root] for root in roots]


def _describe_attributes(node: Node) -> object:
    if node.op is Op.CALL:
        return node.function.name, _describe_graph([*node.function.params, node.function.result])
    return (node.name, node.length, get_attribute_key(node)) if node.op is Op.VAR else get_attribute_key(node)
