"""NEAT's phenotype: one Program that covers every topology, pruned to the evolved connections for the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.contract import Contract
from evoctl.controllers.architecture import Architecture, trace_architecture
from evoctl.controllers.builder import WEIGHT_LIMIT, ControllerBuilder, NormalizedInput
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.dense import dot
from evoctl.controllers.families.registry import FAMILIES, resolve_spec
from evoctl.controllers.pipeline import create_network_law, get_activation
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from evoctl.graph import FLOAT, Signal, Value, set_name_hint
from evoctl.graph.tracing import as_node
from evoctl.optimizers import MaskedNetwork, SearchSpace

MAX_HIDDEN_NODES = 128  # every candidate evaluates all possible connections

ConnectionMask = NDArray[np.bool]  # a row for each node and a column for each source, as in MaskedNetwork


@dataclass(frozen=True, eq=False)
class NeatArchitecture(Architecture):
    """An architecture with every possible connection. A connection that a genome lacks has the weight 0."""

    network: MaskedNetwork
    connection_mask: ConnectionMask

    def get_weights(self, candidates: Floats) -> Floats:
        return candidates[..., self.connection_mask.ravel()]

    def create_controller(self, candidate: Floats, provenance: dict[str, Any] | None = None) -> Controller:
        """Return a controller with only the connections that affect the actions, which stay the same bit for bit."""
        is_nonzero = (candidate.astype(np.float32) != 0).reshape(self.connection_mask.shape)
        mask = _prune_connections(self.network, self.connection_mask & is_nonzero)
        if not mask.any():
            return super().create_controller(candidate, provenance)  # a table cannot be empty
        pruned = _MaskedNetworkTracer(Spec.parse(self.spec), mask).trace_architecture(self.contract)
        return pruned.create_controller(candidate[mask.ravel()], provenance)


def build_neat_architecture(text: str, contract: Contract) -> NeatArchitecture:
    """Return NEAT's architecture for the spec `text`: `mlp:N` and `rnn:N` allow N hidden nodes, and `linear` none."""
    family, spec = resolve_spec(text)
    if not family.supports_topology_search or len(spec.sizes) > 1 or sum(spec.sizes) > MAX_HIDDEN_NODES:
        raise InputError(
            f"neat grows its own network, so it cannot train {spec}. Give mlp:N or rnn:N, where N is the limit on "
            f"hidden nodes (at most {MAX_HIDDEN_NODES}), or choose another optimizer."
        )
    tracer = _MaskedNetworkTracer(spec)
    traced = tracer.trace_architecture(contract)
    network = tracer.network
    start, scale, limit = (np.full(network.size, value) for value in (0.0, 1.0, WEIGHT_LIMIT))
    space = SearchSpace(start, scale, -limit, limit, network)
    mask = _get_possible_connections(network, spec)
    return NeatArchitecture(traced.spec, contract, traced.program, space, network, mask)


class _MaskedNetworkTracer:
    """Traces the network with the connections in `mask`, or with all possible ones if that is None."""

    network: MaskedNetwork  # set during tracing, when the number of inputs is known

    def __init__(self, spec: Spec, mask: ConnectionMask | None = None) -> None:
        self._spec = spec
        self._mask = mask

    def trace_architecture(self, contract: Contract) -> Architecture:
        # NEAT searches only connections, so the biases of the outputs serve as the offsets.
        spec_without_offset = replace(self._spec, options=self._spec.options - {"offset"})
        architecture = trace_architecture(create_network_law(self._trace_network), spec_without_offset, contract)
        return replace(architecture, spec=str(self._spec))

    def _trace_network(
        self, builder: ControllerBuilder, inputs: Sequence[NormalizedInput], score_count: int
    ) -> Sequence[Value]:
        spec = self._spec
        is_recurrent = FAMILIES[spec.family].is_recurrent
        network = self.network = MaskedNetwork(len(inputs), sum(spec.sizes), score_count, recurrent=is_recurrent)
        mask = _get_possible_connections(network, spec) if self._mask is None else self._mask
        table = builder.add_weights("connections", int(mask.sum()), 1.0)
        activation = get_activation(builder)
        first_node_column = network.input_count + 1
        stateful_nodes = np.flatnonzero(np.triu(mask[:, first_node_column:]).any(axis=0)).tolist()

        def compute_scores(input_values: list[Value], state_name: str, output_bias: float = 1.0) -> list[Value]:
            states = {
                node: builder.tracer.add_state(state_name, index=index, range=(-2, 2))
                for index, node in enumerate(stateful_nodes)
            }
            values = [*input_values, 1.0, *(states.get(node, 0.0) for node in range(network.row_count))]
            sums = []
            weight_offset = 0
            for node, is_source in enumerate(mask):
                initial: Value = 0.0
                if node >= network.hidden_count:
                    # A sum that starts from a traced +0 is never -0, so zero weights cannot change any bit of it.
                    initial = Signal(as_node(0.0, FLOAT))
                    values[network.input_count] = output_bias
                sources = [values[column] for column in np.flatnonzero(is_source)]
                sums.append(dot(table, weight_offset, sources, initial))
                values[first_node_column + node] = set_name_hint(activation(sums[-1]), "node")
                weight_offset += len(sources)
            for node, state in states.items():
                builder.set_next_state(state, values[first_node_column + node], bounded=True)
            return sums[network.hidden_count :]

        scores = compute_scores([input.value for input in inputs], "memory")
        if not builder.has_option("mirror"):
            return scores
        mirrored_inputs = [-input.value if input.is_odd else input.value for input in inputs]
        mirrored_scores = compute_scores(mirrored_inputs, "mirrored_memory", float("offset" not in spec.options))
        return [score - mirrored_score for score, mirrored_score in zip(scores, mirrored_scores, strict=True)]


def _get_possible_connections(network: MaskedNetwork, spec: Spec) -> ConnectionMask:
    node, column = np.indices((network.row_count, network.column_count))
    is_forward = column <= network.input_count + np.minimum(node, network.hidden_count)
    mask: ConnectionMask = is_forward | network.recurrent
    mask[:, network.input_count] = "nobias" not in spec.options
    mask[network.hidden_count :, network.input_count] |= "offset" in spec.options
    return mask


def _prune_connections(network: MaskedNetwork, mask: ConnectionMask) -> ConnectionMask:
    """Return `mask` without the nodes that no input reaches, which stay at 0, and those that reach no output."""
    first_node_column = network.input_count + 1
    is_reachable = np.arange(network.column_count) < first_node_column
    reaches_output = np.arange(network.row_count) >= network.hidden_count
    for _ in range(network.row_count):
        is_reachable[first_node_column:] = mask[:, is_reachable].any(axis=1)
        reaches_output |= mask[reaches_output, first_node_column:].any(axis=0)
    pruned_mask: ConnectionMask = mask & is_reachable & reaches_output[:, None]
    return pruned_mask
