"""NumPy arrays of symbolic scalars, and linear algebra on them.

On a plain object array, NumPy takes the truth value of each comparison and calls `element.sin()` for `np.sin`. Here
each function is applied to the elements, so it works wherever it works on scalars.
"""

import functools
import itertools
import numbers
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.graph.node import GraphError, require

MAX_SOLVE_SIZE = 12  # the traced elimination grows with the cube of the size


class SymbolicArray(np.ndarray[Any, np.dtype[np.object_]]):
    """An array whose elements are symbolic scalars or constants."""

    def __array_ufunc__(  # type: ignore[override]
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (None,), **options: Any
    ) -> Any:
        if ufunc is np.matmul:
            result = _multiply_matrices(*operands)
        elif method == "__call__":
            result = apply_elementwise(ufunc, operands)
        else:
            options = {name: value for name, value in options.items() if name in ("axis", "keepdims", "initial")}
            reduction = getattr(np.frompyfunc(ufunc, 2, 1), method)
            operands = tuple(map(_to_object_array, operands))
            if options.get("axis", 0) is None and not options.get("keepdims"):
                operands = (operands[0].ravel(),)
            result = _wrap_result(reduction(*operands, **options))
        if isinstance(target := out[0], np.ndarray) and target.dtype == object:  # as in `vector += x`
            target[...] = result
            return target
        return result

    def __array_function__(self, function: Callable[..., Any], types: Any, operands: Any, options: Any) -> Any:
        if function is np.where:
            return apply_elementwise(_select_element, operands)
        if function in (np.round, np.around):
            return apply_elementwise(functools.partial(function, **options), operands)
        if function in _LINEAR_ALGEBRA:
            return _LINEAR_ALGEBRA[function](*operands, **options)
        return _wrap_result(super().__array_function__(function, types, operands, options))

    def clip(self, min: Any = None, max: Any = None, **_: Any) -> Any:  # type: ignore[override]
        result = self if min is None else np.maximum(min, self)
        return result if max is None else np.minimum(max, result)


def create_array(elements: Any) -> NDArray[Any]:
    """Return the nested sequence `elements` as a float array if all are constants, or else as a SymbolicArray."""
    array = _to_object_array(elements)
    return array.astype(float) if all(map(_is_constant, array.flat)) else array.view(SymbolicArray)


def apply_elementwise(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Return the results of `function` on the elements of `operands`, which are broadcast together."""
    return _wrap_result(np.frompyfunc(function, len(operands), 1)(*map(_to_object_array, operands)))


def _to_object_array(value: Any) -> NDArray[np.object_]:
    return np.array(value, object)


def _wrap_result(result: Any) -> Any:
    if isinstance(result, np.ndarray) and result.dtype == object:
        return result.view(SymbolicArray) if result.ndim else result.item()
    return result


def _is_constant(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool)


def _is_zero(value: Any) -> bool:
    return _is_constant(value) and value == 0


def _select_element(condition: Any, if_true: Any, if_false: Any) -> Any:
    if _is_constant(condition):
        return if_true if condition else if_false
    return np.where(condition, if_true, if_false)


def _sum_products(left: Any, right: Any) -> Any:
    """Return the inner product of two sequences, without the terms that have a constant zero as a factor."""
    terms = [a * b for a, b in zip(left, right, strict=True) if not (_is_zero(a) or _is_zero(b))]
    return functools.reduce(operator.add, terms) if terms else 0.0


def _multiply_matrices(left: Any, right: Any) -> Any:
    left = _to_object_array(left)
    right = _to_object_array(right)
    is_valid = left.ndim in (1, 2) and right.ndim in (1, 2) and left.shape[-1] == right.shape[0]
    require(is_valid, f"`@` needs vectors or matrices with a common inner size, not {left.shape} and {right.shape}.")
    products = [[_sum_products(row, column) for column in np.atleast_2d(right.T)] for row in np.atleast_2d(left)]
    return _wrap_result(_to_object_array(products).reshape(left.shape[:-1] + right.shape[1:]))


def _to_square_matrix(matrix: Any) -> NDArray[np.object_]:
    array = _to_object_array(matrix)
    if array.ndim != 2 or not 0 < array.shape[0] == array.shape[1] <= MAX_SOLVE_SIZE:
        raise GraphError(
            f"On signals, np.linalg needs a square matrix of 1 to {MAX_SOLVE_SIZE} rows, not the shape {array.shape}."
        )
    return array


def _solve(a: Any, b: Any) -> Any:
    """Return x in `a @ x = b`. A singular symbolic `a` gives infinities or NaN."""
    if (constant := create_array(a)).dtype != object:
        return _multiply_matrices(np.linalg.inv(constant), b)
    matrix = _to_square_matrix(a)
    right_side = _to_object_array(b)
    size = len(matrix)
    require(right_side.shape[:1] == (size,), f"np.linalg.solve needs b with {size} rows, not {right_side.shape}.")
    if size == 2:  # Cramer's rule is forward stable at this size, and takes one division
        (p, q), (r, s) = matrix
        return _multiply_matrices([[s, -q], [-r, p]], right_side) * (1 / _compute_determinant(matrix))
    rows, _ = _eliminate(np.column_stack([matrix, right_side]))
    solution = np.empty_like(rows[:, size:])
    for index in reversed(range(size)):
        known = slice(index + 1, size)
        residuals = rows[index, size:] - [_sum_products(rows[index, known], column) for column in solution[known].T]
        solution[index] = apply_elementwise(operator.mul, (residuals, 1 / rows[index, index]))
    return _wrap_result(solution.reshape(right_side.shape))


def _eliminate(matrix: NDArray[np.object_]) -> tuple[NDArray[np.object_], Any]:
    """Return `matrix` in upper triangular form, and the sign of the row permutation, by Gaussian elimination.

    Partial pivoting exchanges rows with selections, because a trace has no branches.
    """
    rows = matrix.copy()
    sign = 1.0
    for pivot in range(len(rows)):
        lower_rows = [index for index in range(pivot + 1, len(rows)) if not _is_zero(rows[index, pivot])]
        for index in lower_rows:
            is_larger = abs(rows[index, pivot]) > abs(rows[pivot, pivot])
            pair = rows[[pivot, index], pivot:]
            rows[[pivot, index], pivot:] = apply_elementwise(_select_distinct, (is_larger, pair[::-1], pair))
            sign = _select_element(is_larger, -sign, sign)
        for index, column in itertools.product(lower_rows, range(pivot + 1, rows.shape[1])):
            if not _is_zero(rows[pivot, column]):
                rows[index, column] -= rows[index, pivot] * (1 / rows[pivot, pivot]) * rows[pivot, column]
    return rows, sign


def _select_distinct(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select like `_select_element`, and preserve structural zeros."""
    return 0.0 if _is_zero(if_true) and _is_zero(if_false) else _select_element(condition, if_true, if_false)


def _invert(a: Any) -> Any:
    return _solve(a, np.eye(len(a)))


def _compute_determinant(a: Any) -> Any:
    matrix = _to_square_matrix(a)
    if len(matrix) == 2:
        return matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0]
    rows, sign = _eliminate(matrix)
    pivots = rows.diagonal()
    # After a zero pivot, the later ones are NaN.
    is_singular = functools.reduce(operator.or_, [pivot == 0 for pivot in pivots])
    return _select_element(is_singular, 0.0, functools.reduce(operator.mul, pivots, sign))


_LINEAR_ALGEBRA: dict[Callable[..., Any], Callable[..., Any]] = {
    np.linalg.solve: _solve,
    np.linalg.inv: _invert,
    np.linalg.det: _compute_determinant,
}
_patch_lock = threading.RLock()


def _dispatch_linear_algebra(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    is_symbolic = any(np.asarray(operand).dtype == object for operand in (*operands, *options.values()))
    return (_LINEAR_ALGEBRA[function] if is_symbolic else function)(*operands, **options)


@contextmanager
def enable_linear_algebra() -> Iterator[None]:
    """Let np.linalg's solve, inv and det accept lists and plain object arrays of symbolic scalars.

    NumPy has no dispatch protocol for those, so the functions are replaced while the context is active. They are
    unchanged for numeric arguments.
    """
    with _patch_lock:
        previous = {function.__name__: getattr(np.linalg, function.__name__) for function in _LINEAR_ALGEBRA}
        for function in _LINEAR_ALGEBRA:
            setattr(np.linalg, function.__name__, functools.partial(_dispatch_linear_algebra, function))
        try:
            yield
        finally:
            vars(np.linalg).update(previous)
