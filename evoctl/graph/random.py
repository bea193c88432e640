"""Counter-based random numbers: a sample depends only on its key, not on the lane or on earlier samples."""

import zlib

import numpy as np

from evoctl.graph.functions import define_function, evaluate_polynomial, log, sqrt
from evoctl.graph.ops import FLOAT, INT, UINT
from evoctl.graph.tracing import Value, convert, is_symbolic, maximum, where

# 2**32 divided by the golden ratio: adding it visits every 32-bit value before it repeats.
GOLDEN_RATIO_INCREMENT = 0x9E3779B9

# Giles, "Approximating the erfinv function": erfinv(x) / x in w - 2.5 and in sqrt(w) - 3, for w = -log(1 - x**2).
_CENTRAL_ERFINV = (
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
)
_TAIL_ERFINV = (
    *(2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773),
    *(-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257),
)


@define_function("scramble", type=UINT)
def fmix32(bits: Value) -> Value:
    """Return MurmurHash3's finalizer of `bits`. Each input bit flips about half of the output bits."""
    with np.errstate(over="ignore"):
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def to_unit_interval(bits: Value) -> Value:
    """Return a float in [0, 1) from the 24 high bits of `bits`."""
    high_bits = convert(bits >> 8, INT)
    return (convert(high_bits, FLOAT) if is_symbolic(high_bits) else high_bits) * 2.0**-24


def compute_normal_quantile(fraction: Value) -> Value:
    """Return the standard normal value below which `fraction` of samples lie. It is within +-5.3, even at 0 and 1."""
    w = -log(maximum(4 * fraction * (1 - fraction), 2.0**-22))
    tail = evaluate_polynomial(sqrt(maximum(w, 5.0)) - 3, _TAIL_ERFINV)
    return 2**0.5 * (2 * fraction - 1) * where(w < 5, evaluate_polynomial(w - 2.5, _CENTRAL_ERFINV), tail)


class Noise:
    """The random numbers of one episode, each determined by the episode's `key`, a `channel` name and a `counter`."""

    def __init__(self, key: Value) -> None:
        self._key = key

    def uniform(self, channel: str, counter: Value) -> Value:
        """Return a uniform sample from [0, 1)."""
        return to_unit_interval(self._generate_bits(channel, counter))

    def normal(self, channel: str, counter: Value) -> Value:
        """Return an approximately standard normal sample within +-3.5: a scaled sum of four random bytes."""
        bits = self._generate_bits(channel, counter)
        pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
        total = convert((pairs & 0xFFFF) + (pairs >> 16), INT)
        return (total - 510.0) * (3 / (256**2 - 1)) ** 0.5

    def _generate_bits(self, channel: str, counter: Value) -> Value:
        with np.errstate(over="ignore"):
            state = self._key + convert(counter, UINT) * GOLDEN_RATIO_INCREMENT
            return fmix32(state ^ zlib.crc32(channel.encode()))
