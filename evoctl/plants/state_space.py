"""State-space realizations of python-control and scipy.signal systems, conditioned for simulation in float32."""

import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, signal

from evoctl.arrays import Floats
from evoctl.errors import InputError

_MIN_HANKEL_RATIO = 1e-9  # to the largest Hankel singular value; a state below it has no effect in float32
_MIN_COEFFICIENT_RATIO = 1e-13  # to the largest in its matrix; a smaller one is the rounding error of a zero


class StateSpace(NamedTuple):
    """y = c x + d u, with dx/dt = a x + b u or, if `period` is not None, x[k + 1] - x[k] = a x[k] + b u[k].

    The increment form keeps the digits of poles near 1, which fast sampling produces.
    """

    a: Floats
    b: Floats
    c: Floats
    d: Floats
    period: float | None

    def transform(self, projection: Floats, basis: Floats) -> Self:
        """Return this system in the state `projection @ x`, where `projection @ basis` is the identity."""
        return self._replace(a=projection @ self.a @ basis, b=projection @ self.b, c=self.c @ basis)

    def scale_states(self, scales: Floats) -> Self:
        """Return this system in the state `x / scales`."""
        return self.transform(np.diag(1 / scales), np.diag(scales))

    def get_augmented_matrix(self) -> Floats:
        """Return [[a, b], [0, 0]]: the matrix of the system whose state includes the constant input."""
        return np.pad(np.hstack([self.a, self.b]), ((0, self.b.shape[1]), (0, 0)))

    def with_transition(self, transition: Floats, period: float) -> Self:
        """Return the discrete system whose augmented state is multiplied by `transition` in each `period`."""
        state_count = len(self.a)
        a, b = np.hsplit((transition - np.eye(len(transition)))[:state_count], [state_count])
        return self._replace(a=a, b=b, period=period)

    def discretize(self, dt: float) -> Self:
        """Return the exact system for an input that is held for `dt`, which is a multiple of any `period`."""
        if self.period == dt:
            return self
        matrix = self.get_augmented_matrix()
        if self.period is None:
            return self.with_transition(linalg.expm(matrix * dt), dt)
        return self.with_transition(np.linalg.matrix_power(np.eye(len(matrix)) + matrix, round(dt / self.period)), dt)

    def to_continuous_roots(self, roots: NDArray[Any]) -> NDArray[np.complex128]:
        """Return the poles or zeros `roots` of this system as points of the s-plane."""
        roots = roots.astype(complex)
        return roots if self.period is None else np.log(np.where(roots == -1, 1e-300, 1 + roots)) / self.period

    def compute_poles(self) -> NDArray[np.complex128]:
        """Return the poles in the s-plane."""
        return self.to_continuous_roots(np.linalg.eigvals(self.a))

    def compute_zeros(self) -> NDArray[np.complex128]:
        """Return the finite transmission zeros in the s-plane, or none unless the system is square."""
        if self.d.shape[0] != self.d.shape[1]:
            return np.zeros(0, complex)
        mass = linalg.block_diag(np.eye(len(self.a)), np.zeros_like(self.d))
        roots = linalg.eigvals(np.block([[self.a, self.b], [self.c, self.d]]), mass)
        return self.to_continuous_roots(roots[np.isfinite(roots)])

    def sample_step_response(self, step_count: int) -> tuple[Floats, Floats]:
        """Return the states and the outputs of a discrete system after 1, 2, 4, ... steps, up to `step_count` or more.

        Their shape is (samples, states or outputs, inputs), for a unit step on each input.
        """
        increment = self.get_augmented_matrix()
        samples = []
        for _ in range(step_count.bit_length() + 1):
            samples.append(increment[: len(self.a), len(self.a) :])
            increment = 2 * increment + increment @ increment
        return np.array(samples), self.c @ np.array(samples) + self.d


def convert_system(system: Any, default_period: float | None) -> StateSpace:
    """Return a realization of the python-control or scipy.signal `system`, which is read by its attributes.

    `default_period` applies to a discrete system that states none.
    """
    period = getattr(system, "dt", None) or None
    if period is True:
        if default_period is None:
            raise InputError("The discrete system has no sampling period. Pass it as dt.")
        period = default_period
    if isinstance(system, signal.ZerosPolesGain):
        shift = 0 if period is None else 1
        numerator = system.gain * np.atleast_1d(np.poly(system.zeros - shift))
        matrices = _realize_fractions([[(numerator, np.atleast_1d(np.poly(system.poles - shift)))]], 0)
    elif all(hasattr(system, name) for name in "ABCD"):
        a, b, c, d = (_to_real_array(getattr(system, name)) for name in "ABCD")
        matrices = [a if period is None else a - np.eye(len(a)), b, c, d]
    elif isinstance(system, signal.TransferFunction):
        fractions = [[(numerator, system.den)] for numerator in np.atleast_2d(system.num)]
        matrices = _realize_fractions(fractions, 0 if period is None else 1)
    elif hasattr(system, "num") and hasattr(system, "den"):
        fractions = [list(zip(*rows, strict=True)) for rows in zip(system.num, system.den, strict=True)]
        matrices = _realize_fractions(fractions, 0 if period is None else 1)
    else:
        raise InputError(
            "from_lti needs a transfer function, zeros and poles, or a state-space system from python-control or "
            f"scipy.signal, as in scipy.signal.lti([1], [10, 1]), not {type(system).__name__}."
        )
    a, b, c, d = matrices
    return _balance_diagonally(StateSpace(a, b, c, d, None if period is None else float(period)))


def _to_real_array(values: Any) -> Floats:
    array = np.real_if_close(np.asarray(values))
    if np.iscomplexobj(array) or not np.isfinite(array).all():
        raise InputError("The system's coefficients must be real and finite. Give complex roots in conjugate pairs.")
    return array.astype(float)


def _realize_fractions(fractions: list[list[tuple[Any, Any]]], shift: int) -> list[Floats]:
    """Return a, b, c and d for a matrix of (numerator, denominator) in z, as a system in the variable z - `shift`.

    Each entry has its own states, in controllable canonical form.
    """
    d = np.zeros((len(fractions), len(fractions[0])))
    blocks = []
    for output, input in np.ndindex(d.shape):
        numerator, denominator = (_shift_polynomial(part, shift) for part in fractions[output][input])
        order = len(denominator) - 1
        if len(numerator) > len(denominator):
            raise InputError(
                f"The transfer function from input {input} to output {output} has more zeros than poles, so it "
                "cannot be simulated. Add the fast poles that the real system has."
            )
        numerator = np.pad(numerator, (len(denominator) - len(numerator), 0)) / denominator[0]
        denominator = denominator / denominator[0]
        d[output, input] = numerator[0]
        a = np.eye(order, k=-1)
        a[:1] = -denominator[1:]
        b = np.outer(np.arange(order) == 0, np.eye(d.shape[1])[input])
        c = np.outer(np.eye(d.shape[0])[output], (numerator - numerator[0] * denominator)[1:])
        blocks.append((a, b, c))
    a_blocks, b_blocks, c_blocks = zip(*blocks, strict=True)
    return [linalg.block_diag(*a_blocks), np.vstack(b_blocks), np.hstack(c_blocks), d]


def _shift_polynomial(coefficients: Any, shift: int) -> Floats:
    """Return the coefficients of p(x + `shift`), highest power first, without leading zeros."""
    shifted: Floats = np.poly1d(_to_real_array(coefficients))(np.poly1d([1.0, shift])).coeffs
    return shifted


def _balance_diagonally(system: StateSpace) -> StateSpace:
    if not system.a.size:
        return system
    _, (scales, _) = linalg.matrix_balance(system.a, permute=False, separate=True)
    return system.scale_states(scales)


def hold_feedthrough(system: StateSpace) -> StateSpace:
    """Return the discrete `system` with `d` applied to the previous input, which becomes a part of the state."""
    is_direct = system.d.any(axis=0)
    selection = np.eye(len(is_direct))[is_direct]
    return system._replace(
        a=linalg.block_diag(system.a, -np.eye(len(selection))),
        b=np.vstack([system.b, selection]),
        c=np.hstack([system.c, system.d[:, is_direct]]),
        d=np.zeros_like(system.d),
    )


def delay_outputs(system: StateSpace) -> StateSpace:
    """Return the discrete `system` divided by z, which has no feed-through: its last states are the delayed outputs."""
    output_count, state_count = system.c.shape
    return system._replace(
        a=np.block([[system.a, np.zeros((state_count, output_count))], [system.c, -np.eye(output_count)]]),
        b=np.vstack([system.b, system.d]),
        c=np.eye(output_count, state_count + output_count, state_count),
        d=np.zeros_like(system.d),
    )


def reduce_realization(system: StateSpace, dt: float, step_count: int) -> StateSpace:
    """Return a minimal, balanced realization of `system`, for `step_count` steps of `dt`.

    Its `a` is in real Schur form, so rounding a fast mode's coefficients cannot move a slow pole. A state of 1
    moves an output by about 1. The inputs and the outputs should have similar scales.
    """
    if not system.a.size:
        return system
    discrete = system.discretize(dt)
    # Discounting the growth of unstable modes keeps them from masking the others.
    discount = 1 / max(1.0, abs(1 + np.linalg.eigvals(discrete.a)).max())
    transition = discount * (np.eye(len(discrete.a)) + discrete.a)
    reachable = _factor_gramian(transition, discrete.b, step_count)
    observable = _factor_gramian(transition.T, discrete.c.T, step_count)
    left, hankel_values, right = np.linalg.svd(observable.T @ reachable, full_matrices=False)
    order = np.count_nonzero(hankel_values > _MIN_HANKEL_RATIO * hankel_values[0])
    weights = hankel_values[:order] ** -0.5
    projection = (observable @ left[:, :order] * weights).T
    basis = reachable @ right[:order].T * weights
    balanced = system.transform(np.linalg.solve(projection @ basis, projection), basis)
    if not order:
        return balanced
    triangular, rotation = linalg.schur(balanced.a)
    balanced = balanced.transform(rotation.T, rotation)._replace(a=triangular)
    a, b, c = (np.where(abs(part) > _MIN_COEFFICIENT_RATIO * abs(part).max(), part, 0.0) for part in balanced[:3])
    balanced = balanced._replace(a=a, b=b, c=c)
    # The scale of a state is the largest deviation whose free response moves an output by about 1.
    free = discount * (np.eye(order) + balanced.discretize(dt).a)
    powers = itertools.accumulate(range(step_count.bit_length()), lambda power, _: power @ power, initial=free)
    peaks = np.max([abs(c @ power) for power in (np.eye(order), *powers)], axis=(0, 1))
    return balanced.scale_states(2.0 ** -np.round(np.log2(np.maximum(peaks, math.ulp(1.0)))))


def _factor_gramian(transition: Floats, columns: Floats, step_count: int) -> Floats:
    """Return a square root of the Gramian over at least `step_count` steps, by the squared Smith iteration."""
    for _ in range(step_count.bit_length()):
        columns = np.linalg.qr(np.hstack([columns, transition @ columns]).T, mode="r").T
        transition = transition @ transition
    return columns
