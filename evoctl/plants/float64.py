"""A float64 tracer: it runs Python once on symbolic values, and emits a straight-line function of the same operations.

A plant's methods are written for scalars. On arrays of episodes, `np.sum([a, b])` would add the episodes together,
and on Python floats, `~(a > b)` would be -2. The traced function has the semantics of a graph trace, and runs faster.
It shares no arithmetic with the graph, so evaluation stays independent of the training kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from evoctl.graph.tracing import SymbolicScalar, is_int32


class Operation(NamedTuple):
    """The templates of one operation, in which {0}, {1} and {2} are the operands.

    Without a `scalar` or `array` template, the NumPy function is called. Without `llvm`, the step runs in Python.
    """

    scalar: str | None = None  # Python on floats: NumPy's result in a fraction of the time
    array: str | None = None  # Python on arrays
    llvm: str | None = None  # on doubles, with 0 and 1 for conditions; `$` names the result and prefixes temporaries


def _create_llvm_comparison(predicate: str) -> str:
    return f"$c = fcmp {predicate} double {{0}}, {{1}}\n$ = uitofp i1 $c to double"


def _create_comparison(symbol: str, predicate: str) -> Operation:
    # A NumPy scalar would compare to np.bool, for which addition is a logical OR.
    expression = f"{{0}} {symbol} {{1}}"
    return Operation(f"True if {expression} else False", expression, _create_llvm_comparison(predicate))


def _create_extremum(symbol: str, predicate: str) -> Operation:
    """Return a minimum or a maximum that propagates NaN."""
    return Operation(
        scalar=f"{{0}} if {{0}} {symbol} {{1}} or {{0}} != {{0}} else {{1}}",
        llvm=f"$c = fcmp {predicate} double {{0}}, {{1}}\n$n = fcmp uno double {{0}}, 0.0\n"
        "$p = or i1 $c, $n\n$ = select i1 $p, double {0}, double {1}",
    )


# Calls the C library's function of the same name by its address, because llvmlite crashes on an unresolved symbol.
LIBM_CALL = "$ = call double inttoptr (i64 {address} to ptr)(double {0})"

# By the name of the NumPy function.
OPERATIONS = {
    "add": Operation("{0} + {1}", None, "$ = fadd double {0}, {1}"),
    "subtract": Operation("{0} - {1}", None, "$ = fsub double {0}, {1}"),
    "multiply": Operation("{0} * {1}", "{0} * {1}", "$ = fmul double {0}, {1}"),
    "divide": Operation("{0} / {1} if {1} else divide({0}, {1})", None, "$ = fdiv double {0}, {1}"),
    "negative": Operation("-{0}", None, "$ = fneg double {0}"),
    "absolute": Operation("abs({0})", "abs({0})", "$ = call double @llvm.fabs.f64(double {0})"),
    "sign": Operation(
        scalar="1.0 if {0} > 0 else -1.0 if {0} < 0 else abs({0})",
        llvm="$c = fcmp one double {0}, 0.0\n$u = call double @llvm.copysign.f64(double 1.0, double {0})\n"
        "$a = call double @llvm.fabs.f64(double {0})\n$ = select i1 $c, double $u, double $a",
    ),
    "minimum": _create_extremum("<", "olt"),
    "maximum": _create_extremum(">", "ogt"),
    "less": _create_comparison("<", "olt"),
    "less_equal": _create_comparison("<=", "ole"),
    "greater": _create_comparison(">", "ogt"),
    "greater_equal": _create_comparison(">=", "oge"),
    "equal": Operation(llvm=_create_llvm_comparison("oeq")),
    "bitwise_and": Operation("{0} & {1}", "{0} & {1}", "$ = fmul double {0}, {1}"),
    "bitwise_or": Operation(
        "{0} | {1}", "{0} | {1}", "$c = fcmp une double {0}, 0.0\n$ = select i1 $c, double 1.0, double {1}"
    ),
    "invert": Operation(llvm="$ = fsub double 1.0, {0}"),
    "where": Operation(
        "{1} if {0} else {2}", None, "$c = fcmp une double {0}, 0.0\n$ = select i1 $c, double {1}, double {2}"
    ),
    "sin": Operation("sin({0}) if -inf < {0} < inf else nan", None, LIBM_CALL),
    "cos": Operation("cos({0}) if -inf < {0} < inf else nan", None, LIBM_CALL),
    "sqrt": Operation(llvm=LIBM_CALL),
    "floor": Operation(llvm=LIBM_CALL),
    "rint": Operation(llvm=LIBM_CALL),
}
_NUMPY_ONLY = Operation()
_TEMPLATE_GLOBALS = {"divide": np.divide, "sin": math.sin, "cos": math.cos, "inf": math.inf, "nan": math.nan}
_BOOLEAN_FUNCTION_PREFIXES = ("equal", "not_equal", "invert", "isfinite", "logical_", "bitwise_")


def get_operation(name: str) -> Operation:
    """Return the templates for the NumPy function `name`, which are all None if it is not in OPERATIONS."""
    return OPERATIONS.get(name, _NUMPY_ONLY)


class Float64Value(SymbolicScalar, np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic scalar that records each operation in its tracer."""

    def __init__(self, tracer: Float64Tracer, name: str, operation: str = "", operands: Sequence[Any] = ()) -> None:
        self._tracer = tracer
        self.name = name
        self.operation = operation  # the name of the NumPy function that computes it; empty for an argument
        self.operands = operands

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Float64Value:
        return self._tracer.record(function, *operands)


class Float64Tracer:
    """Records operations as Python expressions for scalars or, if `on_arrays` is true, for arrays of episodes."""

    def __init__(self, *, on_arrays: bool) -> None:
        self._on_arrays = on_arrays
        self._values: dict[str, Float64Value] = {}  # by expression, to eliminate common subexpressions
        self._constants: dict[str, tuple[str, Any]] = {}

    @property
    def values(self) -> list[Float64Value]:
        """The results of the recorded operations, in evaluation order."""
        return list(self._values.values())

    def add_argument(self, parameter: str, key: str | int | None = None) -> Float64Value:
        """Return the symbol for `parameter` of the traced function, or for `parameter[key]`."""
        return Float64Value(self, parameter if key is None else f"{parameter}[{key!r}]")

    def record(self, function: Callable[..., Any], *operands: Any) -> Float64Value:
        """Record a call of the NumPy `function`, and return the symbol for its result."""
        if function is np.power and isinstance(operands[1], int) and operands[1] == 2:
            return self.record(np.multiply, operands[0], operands[0])
        arguments = list(map(self._format_value, operands))
        operation = get_operation(function.__name__)
        if template := operation.array if self._on_arrays else operation.scalar:
            expression = template.format(*arguments)
        else:
            result_type = "bool" if function.__name__.startswith(_BOOLEAN_FUNCTION_PREFIXES) else "float"
            if result_type == "float" and isinstance(function, np.ufunc):
                arguments.append("dtype=float")  # conditions count as 0 and 1; NumPy would add them as a logical OR
            expression = f"{self._format_value(function)}({', '.join(arguments)})"
            if not self._on_arrays:
                expression = f"{result_type}({expression})"
        result = Float64Value(self, f"v{len(self._values)}", function.__name__, operands)
        return self._values.setdefault(expression, result)

    def compile_function(self, parameters: str, result: Any) -> Callable[..., Any]:
        """Return a function of `parameters` that computes `result`, which may nest symbols in dicts and sequences."""
        body = [f"{value.name} = {expression}" for expression, value in self._values.items()]
        lines = [f"def run_trace({parameters}):", *body, f"return {self._format_value(result)}"]
        namespace: dict[str, Any] = _TEMPLATE_GLOBALS | dict(self._constants.values())
        exec("\n    ".join(lines), namespace)
        function: Callable[..., Any] = namespace["run_trace"]
        return function

    def _format_value(self, value: Any) -> str:
        """Return a Python expression for `value`. A constant becomes a global of the traced function."""
        if isinstance(value, np.generic | np.ndarray) and (not value.ndim or value.dtype == object):
            value = value.tolist()
        if isinstance(value, int) and not is_int32(value):
            value = float(value)
        if isinstance(value, Float64Value):
            return value.name
        if isinstance(value, dict):
            entries = (f"{self._format_value(key)}: {self._format_value(item)}" for key, item in value.items())
            return "{" + ", ".join(entries) + "}"
        if isinstance(value, list | tuple):
            return "(" + "".join(f"{self._format_value(item)}, " for item in value) + ")"
        key = repr(value) if isinstance(value, int | float | str) else f"at {id(value)}"
        return self._constants.setdefault(key, (f"c{len(self._constants)}", value))[0]
