"""Emission of a graph as the statements of one function: the part that C and Python have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import NamedTuple

from evoctl.codegen.names import NameAllocator
from evoctl.graph import BOOL, FLOAT, INT, Node, Op
from evoctl.graph.node import LoopParts
from evoctl.graph.passes import LEAF_OPS, count_uses, schedule_blocks, sort_topologically

OPERATOR_SYMBOLS = {
    Op.ADD: "+", Op.SUB: "-", Op.NEG: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=", Op.SHL: "<<", Op.SHR: ">>",
}  # fmt: skip

_MAX_INLINE_LENGTH = 72  # in characters
# Storing a conjunction in a variable, instead of branching on it directly, costs an AVR up to 40 bytes of flash.
_MAX_INLINE_CONJUNCTION_LENGTH = 79
_DEFAULT_NAMES = {
    Op.ADD: "sum",
    Op.SUB: "sum",
    Op.MUL: "product",
    Op.MIN: "clamped",
    Op.MAX: "clamped",
    Op.SELECT: "selected",
}
_UNCONDITIONAL_OPS = (*LEAF_OPS, Op.INDEX, Op.CARRY, Op.LOOP, Op.RESULT, Op.STACK)

# A select node, and the position of one of its arms among its arguments.
type Arm = tuple[Node, int]
_TRUE_ARM = 1
_FALSE_ARM = 2


class Precedence(IntEnum):
    LOWEST = auto()  # C and Python rank these operators differently, so their operands are always parenthesized
    SUM = auto()
    PRODUCT = auto()
    UNARY = auto()
    ATOM = auto()


_ARITHMETIC_PRECEDENCES = {"+": Precedence.SUM, "-": Precedence.SUM, "*": Precedence.PRODUCT, "/": Precedence.PRODUCT}


class Expression(NamedTuple):
    text: str
    precedence: Precedence = Precedence.ATOM
    is_native_int: bool = False  # in C, whether its type is `int`, which may have only 16 bits

    def __str__(self) -> str:
        return self.text

    def format_operand(self, min_precedence: int = Precedence.UNARY) -> str:
        """Return the text, in parentheses if its precedence is below `min_precedence`."""
        return self.text if self.precedence >= min_precedence else f"({self.text})"


def format_infix(left: Expression, symbol: str, right: Expression) -> Expression:
    """Return `left symbol right`, parenthesized to keep the graph's evaluation order, which determines the rounding."""
    precedence = _ARITHMETIC_PRECEDENCES.get(symbol)
    if precedence is None:
        return Expression(f"{left.format_operand()} {symbol} {right.format_operand()}", Precedence.LOWEST)
    return Expression(f"{left.format_operand(precedence)} {symbol} {right.format_operand(precedence + 1)}", precedence)


def format_prefix(symbol: str, operand: Expression) -> Expression:
    return Expression(symbol + operand.format_operand(Precedence.ATOM), Precedence.UNARY)


def format_call(function: str, *args: object) -> Expression:
    return Expression(f"{function}({', '.join(map(str, args))})")


def format_number(text: str) -> Expression:
    return Expression(text, Precedence.UNARY if text.startswith("-") else Precedence.ATOM)


class BranchAnalysis:
    """Finds the nodes that only one arm of a select uses. An export skips them; the JIT computes both arms."""

    def __init__(self, roots: Sequence[Node]) -> None:
        use_counts = count_uses(roots)
        nodes = sort_topologically(roots)
        # For each node, the arms that enclose all its uses, outermost first.
        paths: dict[Node, tuple[Arm, ...]] = dict.fromkeys(roots, ())
        for node in reversed(nodes):
            for position, arg in enumerate(node.args):
                path = (*paths[node], (node, position)) if node.op is Op.SELECT and position else paths[node]
                if arg.loops != node.loops or arg.op in _UNCONDITIONAL_OPS:
                    path = ()
                previous_path = paths.get(arg, path)
                paths[arg] = tuple(arm for arm, other in zip(path, previous_path, strict=False) if arm == other)
        # A select becomes an `if` statement if one of its arms needs a variable.
        self.if_statements = {
            select for node in nodes if node.name or use_counts[node] > 1 for select, _ in paths[node]
        }
        self._paths = {node: [arm for arm in path if arm[0] in self.if_statements] for node, path in paths.items()}
        self.arm_blocks: dict[Arm, list[Node]] = {}
        for node in nodes:
            if self._paths[node]:
                self.arm_blocks.setdefault(self._paths[node][-1], []).append(node)

    def is_conditional(self, node: Node) -> bool:
        return bool(self._paths[node])

    def is_redundant_min(self, node: Node) -> bool:
        """Return whether `node` is an integer min(x, y) that is evaluated only if x <= y."""
        if node.op is not Op.MIN or node.type is FLOAT:
            return False
        conditions = (select.args[0] for select, position in self._paths[node] if position == _TRUE_ARM)
        return any(condition.op is Op.LE and condition.args == node.args for condition in conditions)


def _is_affine_index(node: Node) -> bool:
    """Return whether `node` is a loop index, multiplied and offset by constants."""
    while node.op in (Op.ADD, Op.MUL) and node.args[1].op is Op.CONST:
        node = node.args[0]
    return node.op is Op.INDEX


class FunctionEmitter(ABC):
    """Emits the body of a function into `lines`. A node gets a variable if it has a name or several uses."""

    def __init__(self, roots: Sequence[Node], bindings: Mapping[Node, str], reserved_names: Iterable[str]) -> None:
        """Prepare to emit `roots`. `bindings` has the names of the nodes that are defined outside the function."""
        self.lines: list[str] = []
        self.expressions = {node: Expression(name) for node, name in bindings.items()}
        self.use_counts = count_uses(roots)
        self.name_hints: dict[Node, str] = {}  # take priority over the nodes' names
        self.default_names: dict[Node, str] = {}  # for the variables of nodes that have no name
        self._names = NameAllocator([*reserved_names, *bindings.values()])
        self._branches = BranchAnalysis(roots)
        blocks = schedule_blocks(roots)
        self._blocks = {
            index: [node for node in block if not self._branches.is_conditional(node)]
            for index, block in blocks.items()
        }
        self._depth = 0
        self._emitted: set[Node] = set()
        self._loop_results: dict[Node, list[Expression]] = {}
        # A loop-invariant value needs a variable, because inlining would move it into the loop.
        enclosing_loops = {node: index for index, block in blocks.items() for node in block}
        self._hoisted = {
            arg
            for node in self.use_counts
            for arg in node.args
            if (
                node.args[0] not in arg.loops
                if node.op is Op.LOOP
                else node.op is not Op.CARRY and enclosing_loops[arg] is not enclosing_loops[node]
            )
        }

    def emit_line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def indent(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    def bind_parameters(self, params: Sequence[Node]) -> list[Expression]:
        """Name the function's parameters `params`, and return their expressions."""
        for param in params:
            self.expressions[param] = self.format_variable(self._allocate_name(param), param)
            if param not in self.use_counts:
                self.emit_discard(self.expressions[param])
        return [self.expressions[param] for param in params]

    def bind_variable(self, var: Node, source: Expression) -> None:
        """Copy `source` to a local variable, which then represents `var`."""
        self.expressions[var] = self.emit_definition(self._allocate_name(var), var, source)

    def emit_values(self, roots: Sequence[Node]) -> list[Expression]:
        """Emit the remaining statements that `roots` depend on, and return the expressions of `roots`."""
        dependencies = set(sort_topologically(roots))
        self._emit_block(node for node in self._blocks[None] if node in dependencies)
        return [self.expressions[root] for root in roots]

    def _emit_block(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self._emitted:
                continue
            self._emitted.add(node)
            if node.op is Op.LOOP:
                self._loop_results[node] = self._emit_loop(node)
            elif node.op is Op.RESULT:
                self.expressions[node] = self._loop_results[node.args[0]][node.position]
            elif node in self._branches.if_statements:
                self.expressions[node] = self.emit_declaration(self._allocate_name(node), node)
                self._emit_select(node, node)
            elif self.is_elided(node):
                self.expressions[node] = self.expressions[node.args[0]]
            elif node not in self.expressions:
                self.expressions[node] = self._emit_value(node)

    def _emit_value(self, node: Node) -> Expression:
        args = [self.expressions[arg] for arg in node.args]
        if node.op is Op.STACK:
            return self.emit_array(self._allocate_name(node), node, args)
        expression = self.format_expression(node, args)
        is_atomic = node.op in (Op.CONST, Op.TABLE) or (node.op is Op.READ and node.args[1].op is Op.CONST)
        is_index_arithmetic = (
            node.type is INT
            and node.op in (Op.ADD, Op.MUL)
            and all(arg.op in (Op.INDEX, Op.CONST) for arg in node.args)
        )
        can_inline = self.use_counts[node] == 1 and not node.name and node not in self._hoisted
        max_length = _MAX_INLINE_CONJUNCTION_LENGTH if node.op is Op.AND and node.type is BOOL else _MAX_INLINE_LENGTH
        if is_atomic or is_index_arithmetic or (can_inline and len(expression.text) <= max_length):
            return expression
        return self.emit_definition(self._allocate_name(node), node, expression)

    def _allocate_name(self, node: Node, default: str = "") -> str:
        hint = self.name_hints.get(node) or node.name or default or self.default_names.get(node)
        if hint:
            return self._names.allocate(hint)
        if node.length:
            return self._names.allocate("values")
        if node.type is BOOL:
            return self._names.allocate("condition")
        return self._names.allocate("offset" if _is_affine_index(node) else _DEFAULT_NAMES.get(node.op, "value"))

    def _emit_select(self, select: Node, target: Node) -> None:
        """Emit `select` as an `if` statement that assigns the variable of `target`, as do the selects nested in it."""
        for position, condition in ((_TRUE_ARM, self.expressions[select.args[0]]), (_FALSE_ARM, None)):
            value = select.args[position]
            block = self._branches.arm_blocks.get((select, position), [])
            is_nested = value in block and value in self._branches.if_statements
            with self._names.open_scope(), self.emit_branch(condition):
                self._emit_block(node for node in block if not (is_nested and node is value))
                if is_nested:
                    self._emit_select(value, target)
                else:
                    result = self.cast_to_variable(target, self.expressions[value])
                    self.emit_assignment(self.expressions[target].text, result)

    def _emit_loop(self, loop: Node) -> list[Expression]:
        """Emit `loop`, and return the expressions of its results by position."""
        parts = LoopParts.from_node(loop)
        results = {node.position: node for node in self.use_counts if node.op is Op.RESULT and node.args[0] is loop}
        carry_count = len(parts.carries)
        for position, carry in enumerate(parts.carries):
            result_name = results[position].name if position in results else ""
            name = self._allocate_name(carry, result_name or "accumulator")
            initial = self.expressions[carry.args[1]]
            self.expressions[carry] = self.emit_definition(name, carry, initial, is_mutable=True)
        arrays = {
            position: self.emit_empty_array(self._allocate_name(node), node)
            for position, node in sorted(results.items())
            if position >= carry_count
        }
        index = self.format_variable(self._names.allocate("ijkl"[min(self._depth, 3)]), parts.index)
        self.expressions[parts.index] = index
        with self.emit_for(index, parts.index.trip_count):
            self._emit_block(self._blocks[parts.index])
            for position, value in enumerate(parts.collected, start=carry_count):
                if position in arrays:
                    element = self.cast_to_element(results[position], self.expressions[value])
                    self.emit_assignment(f"{arrays[position]}[{index}]", element)
                else:
                    self.emit_discard(self.expressions[value])
            self._emit_carry_updates(parts)
        self._names.release(index.text)
        for position, carry in enumerate(parts.carries):
            if position not in results:
                self.emit_discard(self.expressions[carry])
        array_positions = range(carry_count, carry_count + len(parts.collected))
        return [
            *(self.expressions[carry] for carry in parts.carries),
            *(arrays.get(position, index) for position in array_positions),
        ]

    def _emit_carry_updates(self, parts: LoopParts) -> None:
        """Emit a parallel assignment: an update that reads an earlier carry is first stored in a temporary."""
        assignments = []
        for position, (carry, update) in enumerate(zip(parts.carries, parts.updates, strict=True)):
            expression = self.expressions[update]
            if position and not set(parts.carries[:position]).isdisjoint(sort_topologically([update])):
                expression = self.emit_definition(self._names.allocate("next"), update, expression)
            if update is not carry:
                assignments.append((self.expressions[carry].text, self.cast_to_variable(carry, expression)))
        for target, expression in assignments:
            self.emit_assignment(target, expression)

    def is_elided(self, node: Node) -> bool:
        """Return whether the expression of the first argument of `node` replaces that of `node`."""
        return self._branches.is_redundant_min(node)

    def format_variable(self, name: str, node: Node) -> Expression:
        """Return the expression that reads the variable `name`, which stores `node`."""
        return Expression(name)

    def cast_to_variable(self, node: Node, expression: Expression) -> Expression:
        """Return `expression` in the type of the variable that stores `node`."""
        return expression

    def cast_to_element(self, array: Node, expression: Expression) -> Expression:
        """Return `expression` in the element type of the variable that stores `array`."""
        return expression

    @abstractmethod
    def format_expression(self, node: Node, args: Sequence[Expression]) -> Expression:
        """Return the expression of `node`, given the expressions `args` of its arguments."""

    @abstractmethod
    def format_not(self, condition: Expression) -> Expression: ...

    @abstractmethod
    def emit_definition(self, name: str, node: Node, expression: Expression, *, is_mutable: bool = False) -> Expression:
        """Define the variable `name` for `node`, initialized to `expression`, and return it."""

    @abstractmethod
    def emit_declaration(self, name: str, node: Node) -> Expression:
        """Declare the uninitialized variable `name` for `node`, and return it."""

    @abstractmethod
    def emit_assignment(self, target: str, expression: Expression) -> None: ...

    @abstractmethod
    def emit_return(self, expression: Expression) -> None: ...

    @abstractmethod
    def emit_discard(self, expression: Expression) -> None:
        """Mark `expression` as intentionally unused, to suppress a compiler warning."""

    @abstractmethod
    def emit_array(self, name: str, node: Node, items: Sequence[Expression]) -> Expression: ...

    @abstractmethod
    def emit_empty_array(self, name: str, node: Node) -> Expression: ...

    @abstractmethod
    @contextmanager
    def emit_for(self, index: Expression, trip_count: int) -> Iterator[None]:
        """Enclose the context's statements in a loop in which `index` runs from 0 to `trip_count - 1`."""

    @abstractmethod
    @contextmanager
    def emit_branch(self, condition: Expression | None) -> Iterator[None]:
        """Enclose the context's statements in an `if`, or in its `else` if `condition` is None."""
