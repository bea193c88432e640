"""The pipeline of every network controller, trained or fitted: preprocessed inputs, a network, and output heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from evoctl.contract import Output, get_nominal_range
from evoctl.controllers.builder import ControllerBuilder, NormalizedInput
from evoctl.controllers.inputs import ActionFeedback, InputStage
from evoctl.controllers.outputs import Activation, Head, RandomGenerator, SamplingHead, create_head, identity
from evoctl.errors import InputError
from evoctl.graph import Value, clip, functions, set_name_hint

# Traces a control law, and returns a valid action for each output.
Law = Callable[[ControllerBuilder, InputStage], Sequence[Value]]
# Adds a network's weights to the builder, and returns the requested number of unbounded scores.
NetworkTracer = Callable[[ControllerBuilder, Sequence[NormalizedInput], int], Sequence[Value]]

OFFSET_TABLE = "offsets"
_OFFSET_STEP_SIZE = 0.1
_RESIDUAL_LIMIT = 2.0  # in half ranges of the actuator, so that a residual can move a demand from limit to limit


def trace_pipeline(
    builder: ControllerBuilder, inputs: Sequence[NormalizedInput], trace_network: NetworkTracer, heads: Sequence[Head]
) -> list[Value]:
    """Return the actions for the preprocessed `inputs`. `heads` has one head for each output."""
    score_count = sum(head.score_count for head in heads)
    scores = [set_name_hint(score, "score") for score in trace_network(builder, inputs, score_count)]
    if builder.has_option("offset"):
        offsets = builder.add_weights(OFFSET_TABLE, score_count, _OFFSET_STEP_SIZE)
        scores = [score + offset for score, offset in zip(scores, offsets, strict=True)]
    if builder.guarded_values:  # the scores depend on values that may not be finite
        builder.guarded_values += scores
    remaining_scores = iter(scores)
    return [
        head.compute_action(output, list(islice(remaining_scores, head.score_count)))
        for head, output in zip(heads, builder.contract.outputs, strict=True)
    ]


@dataclass(frozen=True)
class _ResidualHead:
    """A term that is added to a base controller's demand, in the actuator's unit. It is zero for a zero score."""

    squash: Activation

    score_count = 1

    def compute_action(self, output: Output, scores: Sequence[Value]) -> Value:
        normalized = clip(_RESIDUAL_LIMIT * self.squash(scores[0]), -_RESIDUAL_LIMIT, _RESIDUAL_LIMIT)
        return set_name_hint(get_nominal_range(output)[1] * normalized, f"{output.name}_residual")


class NetworkStage:
    """A network on the declared features. Trace its actions or its residuals, then call `store_actions`."""

    def __init__(
        self, builder: ControllerBuilder, inputs: InputStage, trace_network: NetworkTracer, *, is_linear: bool = False
    ) -> None:
        """See `create_network_law` for `is_linear`."""
        self._builder = builder
        self._trace_network = trace_network
        self._features = inputs.trace_features(has_exact_anti_windup=is_linear and not builder.contract.is_discrete)
        self._feedback = ActionFeedback(builder)
        self._squash = identity if builder.has_option("clip") else get_activation(builder)

    def trace_actions(self) -> list[Value]:
        """Return a valid action for each output."""
        return self._trace_heads([create_head(output, self._squash) for output in self._builder.contract.outputs])

    def trace_residuals(self) -> list[Value]:
        """Return a term to add to the demand of each output."""
        return self._trace_heads([_ResidualHead(self._squash)] * len(self._builder.contract.outputs))

    def store_actions(self, actions: Sequence[Value]) -> None:
        """Store the controller's final `actions`, which the network may read in the next step."""
        self._feedback.store_actions(actions)

    def _trace_heads(self, heads: Sequence[Head]) -> list[Value]:
        return trace_pipeline(self._builder, self._features + self._feedback.get_inputs(), self._trace_network, heads)


def create_network_law(trace_network: NetworkTracer, *, is_linear: bool = False) -> Law:
    """Return the law that applies `trace_network` to the declared features, with the default heads.

    `is_linear` states that the scores are linear in the inputs, and that the network sets `builder.integral_gains`.
    """

    def trace_law(builder: ControllerBuilder, inputs: InputStage) -> list[Value]:
        network = NetworkStage(builder, inputs, trace_network, is_linear=is_linear)
        actions = network.trace_actions()
        network.store_actions(actions)
        return actions

    return trace_law


def create_sampling_law(trace_logits: NetworkTracer) -> Law:
    """Return the law that draws each discrete action from the softmax of the scores of `trace_logits`."""

    def trace_law(builder: ControllerBuilder, inputs: InputStage) -> list[Value]:
        if not builder.contract.is_discrete:
            raise InputError(
                f"{builder.spec.family} samples discrete actions, but the task has continuous actions. "
                "Use linear or mlp."
            )
        features = inputs.trace_features()
        generator = RandomGenerator(builder)
        heads = [SamplingHead(output.choice_count, generator) for output in builder.contract.outputs]
        actions = trace_pipeline(builder, features, trace_logits, heads)
        generator.store_state()
        return actions

    return trace_law


def get_activation(builder: ControllerBuilder) -> Activation:
    """Return the activation that `builder.spec` selects for a trained network."""
    return functions.tanh if builder.has_option("tanh") else functions.softsign
