"""The dense network that all families share. A layer's table has a row for each neuron: its bias, then its weights."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evoctl.controllers.outputs import Activation, identity
from evoctl.graph import Array, Signal, Value, scan, set_name_hint

# A sum of up to this many products is unrolled, so that a microcontroller keeps the inputs in registers.
MAX_UNROLLED_INPUTS = 16
# A longer sum is a loop, unrolled by this factor to amortize the loop overhead.
_UNROLL_FACTOR = 8
# Up to this many outputs are accumulated in the loop of the last hidden layer, which then needs no array.
_MAX_FUSED_OUTPUTS = 4

NeuronFunction = Callable[[Signal], Value]  # from the index of a neuron to its activation


def dot(table: Array, offset: Value, values: Sequence[Value], initial: Value = 0) -> Value:
    """Return `initial` plus the sum of `table[offset + index] * values[index]`, accumulated in index order."""
    if len(values) <= MAX_UNROLLED_INPUTS:
        return sum((table[offset + index] * value for index, value in enumerate(values)), initial)
    array = values if isinstance(values, Array) else set_name_hint(Array.from_values(values), "terms")

    def accumulate_block(iteration: Signal, sums: list[Signal]) -> tuple[list[Value], list[Value]]:
        start = iteration * _UNROLL_FACTOR
        block = [array[start + index] for index in range(_UNROLL_FACTOR)]
        return [dot(table, set_name_hint(offset + start, "first"), block, set_name_hint(sums[0], "sum"))], []

    iteration_count = len(values) // _UNROLL_FACTOR
    tail_start = iteration_count * _UNROLL_FACTOR
    tail_offset = offset + tail_start
    tail = array[tail_start:]
    return dot(table, tail_offset, tail, scan(iteration_count, accumulate_block, [initial + 0.0])[0][0])


@dataclass(frozen=True)
class Layer:
    table: Array
    size: int  # the number of neurons
    has_bias: bool
    activation: Activation = identity

    @property
    def row_length(self) -> int:
        return len(self.table) // self.size

    def get_bias(self, neuron: Value) -> Value:
        return self.table[neuron * self.row_length] if self.has_bias else 0.0

    def get_weight_offset(self, neuron: Value) -> Value:
        """Return the index in `table` of the first weight of `neuron`."""
        return neuron * self.row_length + int(self.has_bias)

    def compute_sum(self, inputs: Sequence[Value], neuron: Value) -> Value:
        return dot(self.table, self.get_weight_offset(neuron), inputs, self.get_bias(neuron))

    def compute_activation(self, inputs: Sequence[Value], neuron: Value) -> Value:
        return self.activation(self.compute_sum(inputs, neuron))

    def compute_outputs(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """Return the activation of every neuron."""
        if self.size <= _MAX_FUSED_OUTPUTS:
            return [self.compute_activation(inputs, neuron) for neuron in range(self.size)]
        return map_neurons(self.size, functools.partial(self.compute_activation, inputs), "scores")

    def compute_fused_outputs(self, hidden_size: int, compute_hidden: NeuronFunction) -> Sequence[Value]:
        """Return `compute_outputs` of a hidden layer, bit for bit, without storing that layer if this one is small."""
        if self.size > _MAX_FUSED_OUTPUTS:
            return self.compute_outputs(map_neurons(hidden_size, compute_hidden, "hidden"))

        def accumulate_neuron(hidden_index: Signal, sums: list[Signal]) -> tuple[list[Value], list[Value]]:
            value = set_name_hint(compute_hidden(hidden_index), "hidden")
            weights = (self.table[hidden_index + self.get_weight_offset(neuron)] for neuron in range(self.size))
            pairs = zip(sums, weights, strict=True)
            return [set_name_hint(total, "score") + weight * value for total, weight in pairs], []

        biases = [self.get_bias(neuron) for neuron in range(self.size)]
        return [self.activation(total) for total in scan(hidden_size, accumulate_neuron, biases)[0]]


@dataclass(frozen=True, kw_only=True)
class MirroredLayer(Layer):
    """A layer whose neurons subtract their mirror image. Its inputs are `even_count` even ones, then the odd ones."""

    even_count: int

    def compute_activation(self, inputs: Sequence[Value], neuron: Value) -> Value:
        # The neuron and its image share both sums, so only the activation function is evaluated twice.
        even_sum = self.compute_sum(inputs[: self.even_count], neuron)
        odd_sum = dot(self.table, self.get_weight_offset(neuron) + self.even_count, inputs[self.even_count :])
        return self.activation(odd_sum + even_sum) + self.activation(odd_sum - even_sum)


def trace_dense_network(layers: Sequence[Layer], inputs: Sequence[Value]) -> Sequence[Value]:
    """Return the outputs of the last of `layers`, each of which applies its own activation."""
    *hidden_layers, output_layer = layers
    if not hidden_layers:
        return output_layer.compute_outputs(inputs)
    *stored_layers, fused_layer = hidden_layers
    for depth, layer in enumerate(stored_layers, start=1):
        inputs = map_neurons(layer.size, functools.partial(layer.compute_activation, inputs), f"hidden{depth}")
    return output_layer.compute_fused_outputs(
        fused_layer.size, functools.partial(fused_layer.compute_activation, inputs)
    )


def map_neurons(size: int, compute_neuron: NeuronFunction, name: str) -> Array:
    """Return the array `name` of `compute_neuron` for each index below `size`, traced as one loop."""
    activations = scan(size, lambda neuron, _: ((), [compute_neuron(neuron)]))[1][0]
    set_name_hint(activations, name)
    return activations
