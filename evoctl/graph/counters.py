"""Modular arithmetic on the readings of counters. Each result is exact for any finite float32 reading.

Only the low bits of a reading matter, so the signed and the unsigned form of a count are equivalent.
"""

from evoctl.graph.functions import define_function, rint
from evoctl.graph.tracing import Value, where

MAX_EXACT_BITS = 24  # float32 represents every integer of this width


@define_function("reduce_count", has_safe_division=True)
def reduce_count(count: Value, modulus: Value) -> Value:
    """Return `count` minus the nearest multiple of `modulus`, which is a power of two."""
    return count - modulus * rint(count / modulus)


@define_function("subtract_counts", bounds=lambda _a, _b, modulus: (-modulus[1] / 2, modulus[1] / 2))
def subtract_counts(count: Value, reference: Value, modulus: Value) -> Value:
    """Return `count - reference` modulo the power of two `modulus`, within [-modulus / 2, modulus / 2)."""
    difference = reduce_count(reduce_count(count, modulus) - reduce_count(reference, modulus), modulus)
    return where(difference + difference < modulus, difference, -difference)
