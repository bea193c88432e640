"""Controllers whose weights are already known: from a fit, an imported model or an earlier run."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import ACTION, Contract, get_fallback_actions
from evoctl.controllers.architecture import trace_architecture
from evoctl.controllers.builder import ControllerBuilder, NormalizedInput
from evoctl.controllers.controller import Controller
from evoctl.controllers.inputs import InputStage
from evoctl.controllers.outputs import ClassificationHead, RegressionHead, clamp_action
from evoctl.controllers.pipeline import trace_pipeline
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from evoctl.graph import Array, Signal, Value, clip, set_name_hint
from evoctl.graph.node import make_const
from evoctl.graph.ops import FLOAT_MAX

FittedHead = RegressionHead | ClassificationHead

_MAX_SUM = 2.0**100  # float32 overflows at 2**128, which leaves headroom for the weights to grow
_MIN_INPUT_LIMIT_EXPONENT = 20
_WEIGHT_HEADROOM = 2.0  # later training may grow a weight to this multiple of the largest magnitude in its table


class Network(Protocol):
    """A network with fitted weights."""

    @property
    def spec(self) -> Spec: ...

    @property
    def tables(self) -> dict[str, Floats]:
        """The weights, by table name."""

    @property
    def max_gain(self) -> float:
        """An upper bound on the ratio of any sum to the largest input, or 0 if no input can cause an overflow."""

    def compute_scores(self, tables: Mapping[str, Array], inputs: Sequence[Value]) -> Sequence[Value]:
        """Trace and return the scores for `inputs`, with the symbolic `tables` as weights."""

    def reorder_inputs(self, order: list[int]) -> Self:
        """Return the network whose input `index` is input `order[index]` of this one."""


@dataclass(frozen=True)
class InputScaling:
    """The preprocessing of one reading: `(reading - offset) * factor`, clipped to `low` and `high`."""

    offset: float = 0.0
    factor: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    def scale_reading(self, reading: Value, limit: float = math.inf) -> Value:
        """Return `reading` scaled, with a magnitude of at most `limit`."""
        return clip((reading - self.offset) * self.factor, max(self.low, -limit), min(self.high, limit))


@dataclass(frozen=True)
class FittedModel:
    """The three stages of the pipeline, with fitted values."""

    scalings: Sequence[InputScaling]  # one for each input
    network: Network
    heads: Sequence[FittedHead]  # one for each output

    def create_controller(self, contract: Contract, weights: Floats | None = None) -> Controller:
        """Return the float32 controller. `weights`, in the order of the network's tables, replace the fitted ones."""
        if contract.has_discrete_output and not contract.is_discrete:
            raise InputError(
                "A fitted model's outputs must be all continuous or all discrete. Fit each kind separately, or use "
                "`evoctl train`."
            )
        if weights is None:
            weights = flatten_weights(self.network)
        max_magnitude = np.abs(weights).max()
        if not max_magnitude <= FLOAT_MAX / _WEIGHT_HEADROOM:
            raise InputError(
                f"The model has a weight of magnitude {max_magnitude:.3g}, which does not fit float32. "
                "Scale the data, and fit it again."
            )
        architecture = trace_architecture(functools.partial(self._trace_law, weights), self.network.spec, contract)
        return architecture.create_controller(weights.astype(np.float32).astype(float))

    def _trace_law(self, weights: Floats, builder: ControllerBuilder, inputs: InputStage) -> list[Value]:
        for index in builder.contract.counter_indices:
            inputs.check_absolute_reading(index)
        scaled_inputs = self._scale_readings(builder.contract, inputs.readings)
        actions = trace_pipeline(builder, scaled_inputs, functools.partial(self._trace_network, weights), self.heads)
        if not builder.contract.is_discrete:
            builder.guarded_values += actions
        return actions

    def _scale_readings(self, contract: Contract, readings: Sequence[Value]) -> list[NormalizedInput]:
        """Return `readings` scaled, and clipped so that no sum in the network or the heads can overflow."""
        head_gains = (abs(head.scale) for head in self.heads if isinstance(head, RegressionHead))
        gain = self.network.max_gain * max([1.0, *head_gains])
        limit = 2.0 ** max(_MIN_INPUT_LIMIT_EXPONENT, math.floor(math.log2(_MAX_SUM / gain))) if gain else math.inf
        return [
            NormalizedInput(
                set_name_hint(scaling.scale_reading(reading, limit), f"{input.name}_scaled")
                if scaling != InputScaling() or gain
                else reading
            )
            for input, scaling, reading in zip(contract.inputs, self.scalings, readings, strict=True)
        ]

    def _trace_network(
        self, weights: Floats, builder: ControllerBuilder, inputs: Sequence[NormalizedInput], _score_count: int
    ) -> Sequence[Value]:
        tables = {}
        for name, values in self.network.tables.items():
            table_weights = weights[builder.weight_count :][: values.size]
            limit = _WEIGHT_HEADROOM * (float(np.abs(table_weights).max()) or 1.0)
            tables[name] = builder.add_weights(name, values.size, 1.0, range=(-limit, limit))
        return self.network.compute_scores(tables, [input.value for input in inputs])


def flatten_weights(network: Network) -> Floats:
    """Return the weights of `network` as one vector, in the order of its tables."""
    return np.concatenate([values.ravel() for values in network.tables.values()])


def apply_action_limits(controller: Controller, task: Contract) -> Controller:
    """Return `controller` with the action limits and the fallback of `task`, which a fit may not have known."""

    def list_constraints(contract: Contract) -> list[Any]:
        return [(output.low, output.high, output.whole, output.fallback) for output in contract.outputs]

    program = controller.program
    if list_constraints(controller.contract) != list_constraints(task):
        actions = program.outputs[ACTION]
        if not task.is_discrete:
            actions = tuple(
                node if output.discrete else clamp_action(output, Signal(node)).node
                for output, node in zip(task.outputs, actions, strict=True)
            )
        fallback = tuple(make_const(value, actions[0].type) for value in get_fallback_actions(task))
        program = replace(program, outputs={ACTION: actions}, fallback={ACTION: fallback})
    # Only a stateful controller depends on the period for which it was built.
    period = controller.contract.period if program.states else task.period
    return replace(controller, contract=Contract(controller.contract.inputs, task.outputs, period), program=program)
