"""The search space, and the network layouts that tell ESP and NEAT the structure of a flat weight vector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from evoctl.arrays import Floats, Indices
from evoctl.errors import InputError


@dataclass(frozen=True, eq=False)
class NetworkLayout:
    """The assignment of weights to hidden neurons."""

    neurons: Sequence[Indices]
    """For each hidden neuron, the indices into theta of its incoming, recurrent and outgoing weights.

    An index that several neurons list belongs to the first. Some, such as output biases, are in none.
    """


@dataclass(frozen=True, eq=False)
class MaskedNetwork(NetworkLayout):
    """A weight matrix that can represent every topology of up to `hidden_count` hidden nodes.

    The network holds one value for each of its `column_count` sources:

        value = [inputs..., 1.0 (the bias), hidden slots..., outputs...]

    Its `row_count` nodes are the hidden slots and then the outputs, so node `row` is `value[input_count + 1 + row]`.
    `theta[row * column_count + column]` is the weight from `value[column]` to node `row`, and is 0.0 where the
    connection is absent or disabled. One step sets the inputs and then, in place:

        for row in range(row_count):
            total = sum(theta[row * column_count + column] * value[column] for column in range(column_count))
            value[input_count + 1 + row] = activation(total)

    A node therefore reads this step's value of the nodes before it, and the previous step's value of itself and the
    nodes after it (0.0 after a reset). Unless the network is `recurrent`, those weights and all weights from an output
    are 0.0: a row needs only its first `input_count + 1 + min(row, hidden_count)` columns, and there is no state.
    An unused slot has no connections. The caller chooses the activations.
    """

    neurons: Sequence[Indices] = field(init=False, repr=False)
    input_count: int
    hidden_count: int
    output_count: int
    recurrent: bool = False

    def __post_init__(self) -> None:
        if self.input_count < 1 or self.output_count < 1 or self.hidden_count < 0:
            raise InputError(f"{self} needs at least one input and one output, and 0 or more hidden slots.")
        indices = np.arange(self.size).reshape(self.row_count, self.column_count)
        neurons = [
            np.concatenate([indices[slot], indices[self.hidden_count :, self.input_count + 1 + slot]])
            for slot in range(self.hidden_count)
        ]
        object.__setattr__(self, "neurons", neurons)

    @property
    def row_count(self) -> int:
        return self.hidden_count + self.output_count

    @property
    def column_count(self) -> int:
        return self.input_count + 1 + self.row_count

    @property
    def size(self) -> int:
        """The length of theta."""
        return self.row_count * self.column_count


DEFAULT_INITIAL_SPREAD = 2.0
"""By default the initial population lies within this many times `scale` of `start`."""

_MAX_BOUND = 1e100
"""The finite substitute for an infinite bound, so that a diverging search cannot overflow."""


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """The initial point, initial step size and bounds of a search. Each array has shape (size,)."""

    start: Floats
    scale: Floats
    """The typical initial step size. Settings that are lengths are multiples of it."""
    low: Floats
    high: Floats
    """Bounds may be infinite."""
    layout: NetworkLayout | None = None
    is_warm_start: bool = False
    """Whether `start` is a trained solution, which is then included in the initial population."""

    def __post_init__(self) -> None:
        shape = np.shape(self.start)
        if len(shape) != 1 or shape == (0,):
            raise InputError(f"`start` must be a vector of one or more weights, not shape {shape}.")
        for name in ("start", "scale", "low", "high"):
            values = np.asarray(getattr(self, name), dtype=np.float64)
            if values.shape not in ((), shape):
                raise InputError(f"`{name}` has shape {values.shape}. Give one number, or {shape[0]}.")
            object.__setattr__(self, name, np.full(shape, values))
        if not np.all(np.isfinite(self.start) & (self.low <= self.start) & (self.start <= self.high)):
            raise InputError("Every `start` must be finite and lie between `low` and `high`.")
        if not np.all(np.isfinite(self.scale) & (self.scale > 0)):
            raise InputError("Every `scale` must be finite and above zero.")

    @classmethod
    def box(cls, size: int, low: ArrayLike, high: ArrayLike, layout: NetworkLayout | None = None) -> Self:
        """Return a space of `size` weights with finite bounds, which the initial population covers."""
        low = np.asarray(low, dtype=np.float64)
        high = np.asarray(high, dtype=np.float64)
        if size < 1 or not {low.shape, high.shape} <= {(), (size,)}:
            raise InputError(
                "A box needs a `size` of 1 or more, and bounds that are numbers or of that size, "
                f"not size {size} with `low` of shape {low.shape} and `high` of shape {high.shape}."
            )
        if not np.all(np.isfinite(low) & np.isfinite(high) & (low < high)):
            raise InputError(
                f"A box needs finite bounds with low < high, not low={low} and high={high}. "
                "For infinite bounds, use SearchSpace(start, scale, low, high)."
            )
        return cls(np.full(size, (low + high) / 2), (high - low) / (2 * DEFAULT_INITIAL_SPREAD), low, high, layout)

    @classmethod
    def from_start(cls, start: ArrayLike, scale: ArrayLike = 1.0, layout: NetworkLayout | None = None) -> Self:
        """Return an unbounded space centered on `start`."""
        return cls(np.asarray(start), np.asarray(scale), np.array(-np.inf), np.array(np.inf), layout)

    @property
    def size(self) -> int:
        return len(self.start)

    def sample(self, rng: np.random.Generator, count: int, spread: float = DEFAULT_INITIAL_SPREAD) -> Floats:
        """Return `count` uniform random points within `spread * scale` of `start`, and within the bounds."""
        radius = spread * self.scale
        low = self.clip(self.start - radius)
        high = self.clip(self.start + radius)
        return self.clip(rng.uniform(low, high, (count, self.size)))

    def sample_initial_population(self, rng: np.random.Generator, count: int, spread: float) -> Floats:
        """Return `count` sampled points. For a warm start, the first is `start`."""
        individuals = self.sample(rng, count, spread)
        if self.is_warm_start:
            individuals[0] = self.start
        return individuals

    def contains(self, points: Floats) -> bool:
        """Return whether all `points` are within the bounds."""
        low, high = self._common_range
        if low == -np.inf and high == np.inf:
            return True
        # Two reductions decide the usual case several times faster than an elementwise comparison.
        if low <= points.min() and points.max() <= high:
            return True
        return bool(np.all((self.low <= points) & (points <= self.high)))

    def clip(self, points: Floats) -> Floats:
        """Return `points` clipped to the bounds."""
        return points.clip(*self._finite_bounds)

    def reflect(self, points: Floats) -> Floats:
        """Return `points` reflected into the bounds. Unlike clipping, this creates no plateau beyond a bound."""
        if self.contains(points):
            return points
        clipped = self.clip(points)
        overshoot = points - clipped
        period = np.maximum(2 * (self.high - self.low), np.finfo(np.float64).tiny)
        phase = np.fmod(np.abs(overshoot), period)
        return self.clip(clipped - np.copysign(np.minimum(phase, period - phase), overshoot))

    @cached_property
    def _common_range(self) -> tuple[float, float]:
        """The interval that is within the bounds of every weight."""
        return float(self.low.max()), float(self.high.min())

    @cached_property
    def _finite_bounds(self) -> tuple[Floats, Floats]:
        """The bounds, made finite. If all weights share them they are scalars, which clip four times as fast."""
        bounds = np.clip([self.low, self.high], -_MAX_BOUND, _MAX_BOUND)
        low, high = bounds[:, 0] if np.all(bounds == bounds[:, :1]) else bounds
        return low, high
