"""The linear, softmax, feed-forward and recurrent families, their warm starts, and fitted dense networks."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.controllers.builder import ControllerBuilder, NormalizedInput
from evoctl.controllers.families.dense import Layer, MirroredLayer, map_neurons, trace_dense_network
from evoctl.controllers.outputs import Activation, identity
from evoctl.controllers.pipeline import OFFSET_TABLE, get_activation
from evoctl.controllers.spec import Spec
from evoctl.graph import Array, Program, Value, functions
from evoctl.graph.program import split_by_table
from evoctl.optimizers import NetworkLayout, SearchSpace

# Table names. They are stored in controller.json and appear in exports.
_LINEAR_TABLE = "gains"
_HIDDEN_TABLE_PREFIX = "layer"
_OUTPUT_TABLE = "output"
_DIRECT_TABLE = "direct"

_LOGIT_WEIGHT_LIMIT = 100.0  # sampled actions are nearly uniform unless the logits are far apart
_RECURRENT_STEP_FACTOR = 0.3  # large initial recurrent weights would dominate the inputs
_WARM_START_STEP_FACTOR = 0.1  # for the output weights of a network that starts from a working linear controller

_ACTIVATIONS: dict[str, Activation] = {
    "identity": identity,
    "logistic": functions.logistic,
    "relu": functions.relu,
    "tanh": functions.tanh,
}
_UNBOUNDED_ACTIVATIONS = ("identity", "relu")


def trace_linear(builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int) -> Sequence[Value]:
    return _trace_linear_path(builder, _LINEAR_TABLE, inputs, score_count, has_bias=_has_biases(builder))


def trace_logits(builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int) -> Sequence[Value]:
    limit = _LOGIT_WEIGHT_LIMIT
    table = builder.add_weights(_LINEAR_TABLE, score_count * len(inputs), limit / 2, range=(-limit, limit))
    return Layer(table, score_count, has_bias=False).compute_outputs([input.value for input in inputs])


def trace_mlp(builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int) -> Sequence[Value]:
    layers, layer_inputs = _add_network_layers(builder, inputs, score_count)
    return _add_direct_path(builder, inputs, trace_dense_network(layers, layer_inputs))


def trace_rnn(builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int) -> Sequence[Value]:
    """Trace an Elman network, whose hidden layer also reads its previous activations, and return its scores."""
    (size,) = builder.spec.sizes
    states = [builder.tracer.add_state("memory", index=neuron, range=(-2, 2)) for neuron in range(size)]
    recurrent_inputs = [NormalizedInput(state, is_odd=True) for state in states]
    (hidden_layer, output_layer), layer_inputs = _add_network_layers(builder, inputs, score_count, recurrent_inputs)
    hidden = map_neurons(size, functools.partial(hidden_layer.compute_activation, layer_inputs), "hidden")
    for state, value in zip(states, hidden, strict=True):
        builder.set_next_state(state, value, bounded=True)
    return _add_direct_path(builder, inputs, output_layer.compute_outputs(hidden))


def _add_network_layers(
    builder: ControllerBuilder,
    inputs: Sequence[NormalizedInput],
    score_count: int,
    recurrent_inputs: Sequence[NormalizedInput] = (),
) -> tuple[list[Layer], list[Value]]:
    """Add the hidden layers of `builder.spec` and an output layer. Return them, and the first one's ordered inputs."""
    sizes = builder.spec.sizes
    activation = get_activation(builder)
    has_bias = _has_biases(builder)
    inputs = [*inputs, *recurrent_inputs]

    # Only the first layer of a mirrored network can have biases, because it subtracts its own mirror image.
    has_first_bias = not builder.has_option("nobias")
    start = builder.weight_count
    name = _get_hidden_table_name(1)
    layers = [_add_layer(builder, name, len(inputs), sizes[0], has_first_bias, activation, len(recurrent_inputs))]
    neuron_indices = np.arange(start, builder.weight_count).reshape(sizes[0], -1)
    if builder.has_option("mirror"):
        inputs = sorted(inputs, key=lambda input: input.is_odd)
        even_count = sum(not input.is_odd for input in inputs)
        layers[0] = MirroredLayer(layers[0].table, sizes[0], has_first_bias, activation, even_count=even_count)

    for depth, (fan_in, size) in enumerate(pairwise(sizes), start=2):
        layers.append(_add_layer(builder, _get_hidden_table_name(depth), fan_in, size, has_bias, activation))

    start = builder.weight_count
    layers.append(_add_layer(builder, _OUTPUT_TABLE, sizes[-1], score_count, has_bias))
    if len(sizes) == 1:
        outgoing_indices = np.arange(start, builder.weight_count).reshape(score_count, -1)[:, -sizes[0] :].T
        neuron_indices = np.hstack([neuron_indices, outgoing_indices])
    builder.layout = NetworkLayout(list(neuron_indices))
    return layers, [input.value for input in inputs]


def _add_layer(
    builder: ControllerBuilder,
    name: str,
    fan_in: int,
    size: int,
    has_bias: bool,
    activation: Activation = identity,
    recurrent_count: int = 0,
) -> Layer:
    """Add the table `name`, and return its layer. The last `recurrent_count` of the `fan_in` inputs are recurrent."""
    step_sizes = np.full(has_bias + fan_in, min(1.0, 2 / math.sqrt(max(fan_in, 1))))
    step_sizes[len(step_sizes) - recurrent_count :] *= _RECURRENT_STEP_FACTOR
    weight_count = size * len(step_sizes)
    builder.check_capacity(weight_count)  # before np.tile allocates that many
    return Layer(builder.add_weights(name, weight_count, np.tile(step_sizes, size)), size, has_bias, activation)


def _trace_linear_path(
    builder: ControllerBuilder, name: str, inputs: Sequence[NormalizedInput], score_count: int, *, has_bias: bool
) -> Sequence[Value]:
    """Return weighted sums of `inputs`, and record the gains of each integral, whose signs anti-windup requires."""
    inputs = [input for input in inputs if input.is_odd or not builder.has_option("mirror")]
    layer = _add_layer(builder, name, len(inputs), score_count, has_bias)
    scores = layer.compute_outputs([input.value for input in inputs])
    for column, input in enumerate(inputs):
        if input.integrated_input is not None:
            gains = [layer.table[layer.get_weight_offset(row) + column] for row in range(score_count)]
            builder.integral_gains[input.integrated_input] = gains
    return scores


def _add_direct_path(
    builder: ControllerBuilder, inputs: Sequence[NormalizedInput], scores: Sequence[Value]
) -> Sequence[Value]:
    """Return `scores`, plus a linear function of `inputs` if the spec has +direct."""
    if not builder.has_option("direct"):
        return scores
    direct_scores = _trace_linear_path(builder, _DIRECT_TABLE, inputs, len(scores), has_bias=False)
    return [score + direct_score for score, direct_score in zip(scores, direct_scores, strict=True)]


def _has_biases(builder: ControllerBuilder) -> bool:
    """Return whether the layers have biases. A bias does not change sign, so it would break mirror symmetry."""
    return not (builder.has_option("nobias") or builder.has_option("mirror"))


def _get_hidden_table_name(depth: int) -> str:
    return f"{_HIDDEN_TABLE_PREFIX}{depth}"


@dataclass(frozen=True, eq=False)
class FittedDenseNetwork:
    """A feed-forward network with fitted weights. With one layer it is linear."""

    layers: Sequence[Floats]  # each has shape (neuron_count, 1 + fan_in), with the biases in column 0
    activation: str = "identity"  # of the hidden layers

    @property
    def spec(self) -> Spec:
        sizes = tuple(len(layer) for layer in self.layers[:-1])
        return Spec("mlp", sizes, frozenset({self.activation})) if sizes else Spec("linear")

    @property
    def tables(self) -> dict[str, Floats]:
        hidden = {_get_hidden_table_name(depth): layer for depth, layer in enumerate(self.layers[:-1], start=1)}
        return hidden | {_OUTPUT_TABLE if hidden else _LINEAR_TABLE: self.layers[-1]}

    @property
    def max_gain(self) -> float:
        unbounded_layers = self.layers if self.activation in _UNBOUNDED_ACTIVATIONS else self.layers[:1]
        return math.prod(max(1.0, np.abs(layer[:, 1:]).sum(axis=1).max()) for layer in unbounded_layers)

    def compute_scores(self, tables: Mapping[str, Array], inputs: Sequence[Value]) -> Sequence[Value]:
        activations = [_ACTIVATIONS[self.activation]] * (len(self.layers) - 1) + [identity]
        layers = [
            Layer(tables[name], len(rows), has_bias=True, activation=activation)
            for (name, rows), activation in zip(self.tables.items(), activations, strict=True)
        ]
        return trace_dense_network(layers, inputs)

    def reorder_inputs(self, order: list[int]) -> Self:
        first_layer, *other_layers = self.layers
        return replace(self, layers=[first_layer[:, [0, *(index + 1 for index in order)]], *other_layers])


@dataclass(frozen=True, eq=False)
class HybridLayout(NetworkLayout):
    """The layout of a candidate that holds a base controller's parameters, and then a network's weights."""

    base_count: int
    hidden: Indices  # of the weights of the hidden layers
    output: Indices  # of the network's other weights; if those are zero, so are its scores

    @classmethod
    def from_program(cls, program: Program, layout: NetworkLayout, base_count: int) -> Self:
        """Return the layout for `program` and its `layout`, if its network starts at `base_count` in a candidate."""
        indices = _WeightIndices.from_program(program)
        shift = base_count - indices.hidden[0]
        output = np.concatenate([indices.output, indices.direct, indices.offsets])
        return cls([neuron + shift for neuron in layout.neurons], base_count, indices.hidden + shift, output + shift)


@dataclass(frozen=True)
class _WeightIndices:
    """The indices of a Program's weights, by their role in the network. A role that it lacks has none."""

    hidden: Indices
    output: Indices
    direct: Indices
    linear: Indices
    offsets: Indices

    @classmethod
    def from_program(cls, program: Program) -> Self:
        tables = split_by_table(program, np.arange(program.weight_count))

        def find_indices(prefix: str) -> Indices:
            matches = [indices for table, indices in tables.items() if table.name.startswith(prefix)]
            return np.concatenate([np.empty(0, np.intp), *matches])

        prefixes = (_HIDDEN_TABLE_PREFIX, _OUTPUT_TABLE, _DIRECT_TABLE, _LINEAR_TABLE, OFFSET_TABLE)
        return cls(*map(find_indices, prefixes))


def warm_start_from_linear(
    linear: Program, gains: Floats, network: Program, space: SearchSpace, feedback_count: int
) -> SearchSpace | None:
    """Return `space` with a start at which `network` computes the same actions as `linear` does with `gains`.

    Return None if `linear` is not of the linear family or `network` has no direct path. `fed_back` is 0, or the
    number of continuous actions if `network` alone has those as additional inputs.
    """
    indices = _WeightIndices.from_program(network)
    if len(_WeightIndices.from_program(linear).linear) != linear.weight_count or not len(indices.direct):
        return None
    start = space.start.copy()
    scale = space.scale.copy()
    if feedback_count:
        gains = np.pad(gains.reshape(feedback_count, -1), [(0, 0), (0, feedback_count)]).ravel()
    if bias_count := len(gains) - len(indices.direct):  # the direct path has no biases, so the output layer takes them
        rows = gains.reshape(bias_count, -1)
        start[indices.output.reshape(bias_count, -1)[:, 0]] = rows[:, 0]
        gains = rows[:, 1:].ravel()
    start[indices.direct] = gains
    scale[np.r_[indices.output, indices.direct]] *= _WARM_START_STEP_FACTOR
    return replace(space, start=start.clip(space.low, space.high), scale=scale, is_warm_start=True)


def scale_initial_steps(network: Program, space: SearchSpace, hidden: float, output: float) -> SearchSpace:
    """Return `space` with its step sizes multiplied by `hidden` for hidden layers, and by `output` for other weights.

    The parameters of a base controller keep their step sizes. If `space` is not the weight vector of `network`, as
    NEAT's is not, `hidden` applies to all of it.
    """
    factors = np.full(space.size, hidden)
    if isinstance(space.layout, HybridLayout):
        factors[:] = 1.0
        factors[space.layout.hidden] = hidden
        factors[space.layout.output] = output
    elif space.size == network.weight_count:
        factors[:] = output
        factors[_WeightIndices.from_program(network).hidden] = hidden
    return replace(space, scale=space.scale * factors)
