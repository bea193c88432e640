"""A builder of LLVM assembly as text, which is faster to construct than llvmlite's IR objects."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from evoctl.graph import BOOL, FLOAT, Type
from evoctl.graph.ops import Number

# Conditions are 32-bit masks, as SIMD comparisons produce them. Vectors of i1 would be packed and unpacked.
ELEMENT_TYPES = {FLOAT: "float", BOOL: "i32", Type.INT: "i32", Type.UINT: "i32", Type.INT16: "i16", Type.INT8: "i8"}


class Operand(NamedTuple):
    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def is_varying(self) -> bool:
        """Whether the operand is a vector, with one value for each lane."""
        return self.type.startswith("<")


def i32(value: int) -> Operand:
    return Operand("i32", str(value))


def i64(value: int) -> Operand:
    return Operand("i64", str(value))


def make_literal(value: Number, type: Type) -> Operand:
    if type is FLOAT:
        return Operand("float", "0x" + struct.pack(">d", value).hex().upper())
    return Operand(ELEMENT_TYPES[type], str(-int(value) if type is BOOL else (int(value) + 2**31) % 2**32 - 2**31))


def _format_alignment(type: str) -> str:
    return f", align {min(4 * int(type[1:].split()[0]), 64)}" if type.startswith("<") else ""


@dataclass
class Loop:
    """The interface of a loop to its body, which sets `updates`, and may set a `condition` for the next iteration."""

    index: Operand
    carried: list[Operand]
    updates: list[Operand] = field(default_factory=list)
    condition: Operand | None = None


class IrBuilder:
    """Builds the body of one function, and its declarations, for vectors of `width` lanes.

    A method that emits one instruction is named after it. `unroll` requests full unrolling of constant-count loops.
    """

    def __init__(self, width: int, unroll: bool = False) -> None:
        self.width = width
        self.unroll = unroll
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        self._name_counter = itertools.count()

    def make_unique_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._name_counter)}"

    def get_vector_type(self, element_type: str) -> str:
        return element_type if self.width == 1 else f"<{self.width} x {element_type}>"

    def get_matching_type(self, operand: Operand, element_type: str) -> str:
        """Return a vector of `element_type` if `operand` is a vector, or else `element_type`."""
        return self.get_vector_type(element_type) if operand.is_varying else element_type

    def emit(self, type: str, instruction: str) -> Operand:
        name = self.make_unique_name("%v")
        self.lines.append(f"{name} = {instruction}")
        return Operand(type, name)

    def broadcast(self, operand: Operand) -> Operand:
        """Return `operand` as a vector: a scalar is repeated in every lane."""
        return operand if operand.is_varying else self.splat(operand, self.width)

    def splat(self, scalar: Operand, count: int) -> Operand:
        if count == 1:
            return scalar
        type = f"<{count} x {scalar.type}>"
        if not scalar.text.startswith("%"):
            return Operand(type, f"splat ({scalar})")
        first = self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
        return self.emit(type, f"shufflevector {first}, {type} poison, <{count} x i32> zeroinitializer")

    def broadcast_operands(self, *operands: Operand) -> Sequence[Operand]:
        """Return `operands`, all broadcast to vectors if any of them is one."""
        is_varying = any(operand.is_varying for operand in operands)
        return [self.broadcast(operand) for operand in operands] if is_varying else operands

    def binary(self, instruction: str, a: Operand, b: Operand) -> Operand:
        a, b = self.broadcast_operands(a, b)
        return self.emit(a.type, f"{instruction} {a}, {b.text}")

    def compare(self, instruction: str, a: Operand, b: Operand) -> Operand:
        a, b = self.broadcast_operands(a, b)
        return self.emit(self.get_matching_type(a, "i1"), f"{instruction} {a}, {b.text}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        condition, a, b = self.broadcast_operands(condition, a, b)
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def cast(self, instruction: str, operand: Operand, element_type: str) -> Operand:
        type = self.get_matching_type(operand, element_type)
        return operand if type == operand.type else self.emit(type, f"{instruction} {operand} to {type}")

    def call(self, type: str, function: str, *args: Operand) -> Operand:
        self.declarations[f"declare {type} @{function}({', '.join(arg.type for arg in args)})"] = None
        return self.emit(type, f"call {type} @{function}({', '.join(map(str, args))})")

    def gep(self, type: str, base: Operand, index: Operand) -> Operand:
        """Return the address of element `index` of the array of `type` at `base`."""
        return self.emit(self.get_matching_type(index, "ptr"), f"getelementptr inbounds {type}, {base}, {index}")

    def load(self, type: str, pointer: Operand) -> Operand:
        return self.emit(type, f"load {type}, {pointer}{_format_alignment(type)}")

    def store(self, value: Operand, pointer: Operand) -> None:
        self.lines.append(f"store {value}, {pointer}{_format_alignment(value.type)}")

    def start_block(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block = name

    def jump(self, target: str) -> None:
        self.lines.append(f"br label %{target}")

    def branch(self, condition: Operand, if_true: str, if_false: str) -> None:
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}")

    @contextmanager
    def if_then(self, condition: Operand) -> Iterator[None]:
        """Emit a conditional block. It has no phi nodes, so its results must be stored in memory."""
        then_block = self.make_unique_name("then")
        exit_block = self.make_unique_name("endif")
        self.branch(condition, then_block, exit_block)
        self.start_block(then_block)
        yield
        self.jump(exit_block)
        self.start_block(exit_block)

    @contextmanager
    def loop(self, count: Operand, initial: Sequence[Operand] = ()) -> Iterator[Loop]:
        """Emit a loop of `count` iterations, which must be at least 1. The carried values start as `initial`."""
        starts = [Operand(count.type, "0"), *initial]
        index, *carried = phis = [Operand(start.type, self.make_unique_name("%v")) for start in starts]
        preheader = self.block
        header = self.make_unique_name("loop")
        exit_block = self.make_unique_name("done")
        self.jump(header)
        self.start_block(header)
        phi_line_index = len(self.lines)
        self.lines.append("")
        loop = Loop(index, carried)
        yield loop
        next_index = self.binary("add nuw nsw", index, Operand(count.type, "1"))
        is_in_range = self.compare("icmp ult", next_index, count)
        self.branch(
            self.binary("and", is_in_range, loop.condition) if loop.condition else is_in_range, header, exit_block
        )
        if self.unroll and count.text.isdigit():
            metadata = self.make_unique_name("!")
            self.declarations[f'{metadata} = distinct !{{{metadata}, !{{!"llvm.loop.unroll.full"}}}}'] = None
            self.lines[-1] += f", !llvm.loop {metadata}"
        self.lines[phi_line_index] = "\n".join(
            f"{phi.text} = phi {phi.type} [{start.text}, %{preheader}], [{update.text}, %{self.block}]"
            for phi, start, update in zip(phis, starts, [next_index, *loop.updates], strict=True)
        )
        self.start_block(exit_block)
