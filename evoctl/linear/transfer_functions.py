"""Batches of transfer matrices, in a polynomial form whose frequency response is one matrix product."""

import numpy as np

from evoctl.arrays import Complexes, Floats, Indices
from evoctl.linear.closed_loop import StateSpace

# The polynomials lose up to half a bit for each state, so a larger system is solved at each frequency instead.
_MAX_POLYNOMIAL_ORDER = 56
_BALANCING_ITERATIONS = 6


class TransferMatrices:
    """The transfer matrices of a batch of systems, on the circle z = radius * exp(i angle).

    The polynomials are in the bilinear variable s = (z - radius) / (z + radius). Unlike those in z, they stay accurate
    when a high sample rate clusters the poles at 1.
    """

    def __init__(self, system: StateSpace, radius: float) -> None:
        self._system = system
        self._radius = radius
        self._order = system.a.shape[-1]
        if self._order <= _MAX_POLYNOMIAL_ORDER:
            self._coefficients = _compute_coefficients(system, radius)

    def evaluate(self, rows: Indices, angles: Floats) -> tuple[Complexes, Complexes]:
        """Return the responses of the systems `rows`, shape (outputs, inputs, rows, angles), and their denominators.

        `angles` has a row for each of `rows`, or one for all. A denominator is det(I - a / z), up to a real factor.
        """
        a, b, c, d = self._system
        if self._order > _MAX_POLYNOMIAL_ORDER:
            z = np.broadcast_to(self._radius * np.exp(1j * angles), (len(rows), angles.shape[1]))
            responses = []
            signs = []
            for row, row_z in zip(rows, z[..., None, None], strict=True):
                matrices = np.eye(self._order) - a[row] / row_z
                responses.append(c[row] @ np.linalg.solve(matrices, b[row] / row_z) + d[row])
                signs.append(np.linalg.slogdet(matrices).sign)
            return np.transpose(responses, (2, 3, 0, 1)), np.array(signs)
        # s = u / v, and the polynomials are homogeneous in u and v, so that they stay finite where z is -radius.
        u = -0.5 * np.expm1(-1j * angles)
        powers = np.ones((2, self._order + 1, *angles.shape), complex)
        powers[:, 1:] = np.array([u, 1 - u])[:, None]
        powers = powers.cumprod(axis=1)
        basis = (powers[0] * powers[1, ::-1]).view(float).swapaxes(0, 1)
        coefficients = self._coefficients[rows]
        if len(angles) == 1:
            values = (coefficients.reshape(-1, self._order + 1) @ basis[0]).reshape(*coefficients.shape[:2], -1)
        else:
            values = coefficients @ basis
        values = values.view(complex).swapaxes(0, 1)
        denominators = values[0]
        return (values[1:] * (1 / denominators)).reshape(*d.shape[1:], *denominators.shape), denominators


def _compute_coefficients(system: StateSpace, radius: float) -> Floats:
    """Return the denominator and then each numerator by ascending power of s, shape (systems, polynomials, order + 1).

    With z = radius (1 + s) / (1 - s), (z - a)^-1 b is (1 - s) (s - a_s)^-1 b_s.
    """
    a, b, c, d = system
    system_count, order, input_count = b.shape
    if not order:
        return np.hstack([np.ones((system_count, 1)), d.reshape(system_count, -1)])[..., None]
    shift = radius * np.eye(order)
    bilinear = np.linalg.solve(a + shift, np.concatenate([a - shift, b], axis=2))
    a, b, c = _balance_states(bilinear[..., :order], bilinear[..., order:], c)
    # Each input has its own Hessenberg form.
    matrices = np.zeros((system_count, input_count, 1 + order + c.shape[1], 1 + order))
    matrices[:, :, 1 : order + 1, 0] = b.mT
    matrices[:, :, 1:, 1:] = np.concatenate([a, c], axis=1)[:, None]
    matrices = _reduce_to_hessenberg(matrices.reshape(-1, *matrices.shape[2:]), order + 1)
    subdiagonal = np.diagonal(matrices[:, : order + 1], -1, 1, 2)

    # determinants[:, k] is that of the trailing submatrix of s - a_s from row k, by expansion along its first row.
    determinants = np.zeros((len(matrices), order + 1, order + 1))
    determinants[:, order, 0] = 1.0
    for k in reversed(range(order)):
        factors = matrices[:, k + 1, k + 1 :].copy()
        factors[:, 1:] *= subdiagonal[:, k + 1 :].cumprod(axis=1)
        determinants[:, k] = -np.vecmat(factors, determinants[:, k + 1 :])
        determinants[:, k, 1:] += determinants[:, k + 1, :-1]
    numerators = (matrices[:, order + 1 :, 1:] * subdiagonal.cumprod(axis=1)[:, None]) @ determinants[:, 1:]
    numerators[..., 1:] -= numerators[..., :-1].copy()
    denominators = determinants[::input_count, :1]
    numerators = numerators.reshape(system_count, input_count, -1, order + 1).swapaxes(1, 2)
    numerators = numerators + d[..., None] * denominators[:, None]
    return np.concatenate([denominators, numerators.reshape(system_count, -1, order + 1)], axis=1)


def _balance_states(a: Floats, b: Floats, c: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the system with its states scaled so that each row has about the norm of its column (Osborne, 1960)."""
    couplings = abs(a) * (1 - np.eye(a.shape[-1]))
    input_norms = abs(b).sum(axis=2)
    output_norms = abs(c).sum(axis=1)
    scales = np.ones_like(input_norms)
    for _ in range(_BALANCING_ITERATIONS):
        row_norms = np.matvec(couplings, scales) + input_norms
        column_norms = np.vecmat(1 / scales, couplings) + output_norms
        # Half of the step, in logarithms, because all states move at once.
        scales = np.where(row_norms * column_norms > 0, np.sqrt(scales * np.sqrt(row_norms / column_norms)), scales)
    return a * scales[:, None] / scales[..., None], b / scales[..., None], c * scales[:, None]


def _reduce_to_hessenberg(matrices: Floats, size: int) -> Floats:
    """Return `matrices` after the Householder similarity transforms that make the first `size` rows Hessenberg."""
    for column in range(size - 2):
        trailing = slice(column + 1, size)
        vectors = matrices[:, trailing, column].copy()
        vectors[:, 0] += np.copysign(np.sqrt(np.vecdot(vectors, vectors)), vectors[:, 0])
        vectors *= np.sqrt(2 / np.maximum(np.vecdot(vectors, vectors), 1e-300))[:, None]
        rows = matrices[:, trailing, column:]
        rows -= vectors[..., None] * (vectors[:, None] @ rows)
        columns = matrices[:, :, trailing]
        columns -= (columns @ vectors[..., None]) * vectors[:, None]
    return matrices
