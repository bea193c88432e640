"""A controller's Program with the search space of its weights, in float32 or quantized."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import Contract
from evoctl.controllers.builder import ControllerBuilder
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.registry import resolve_spec
from evoctl.controllers.inputs import InputStage
from evoctl.controllers.pipeline import Law
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from evoctl.graph import Program
from evoctl.optimizers import MaskedNetwork, SearchSpace
from evoctl.quantization.program import QuantizedProgram, prune_zero_weights
from evoctl.quantization.rules import QuantizationError
from evoctl.quantization.scales import quantize_program

_WARM_START_STEP_FRACTION = 0.05  # of the RMS of a table's weights
# How far a quantized weight can move from its start, in initial steps. Each doubling costs one bit of resolution.
_HEADROOM_STEPS = {"int16": 32, "int8": 8}


@dataclass(frozen=True, eq=False)
class Architecture:
    spec: str
    contract: Contract
    program: Program
    space: SearchSpace

    def get_weights(self, candidates: Floats) -> Floats:
        """Return the Program's weights for `candidates`, shape (..., space.size). Kernels round them to float32."""
        return candidates if self.program.weights else candidates[..., :0]

    def create_controller(self, candidate: Floats, provenance: dict[str, Any] | None = None) -> Controller:
        return Controller(self.spec, self.contract, self.program, self.get_weights(candidate), provenance or {})


@dataclass(frozen=True, eq=False)
class QuantizedArchitecture(Architecture):
    """An integer controller. The optimizer searches real numbers, and every candidate is rounded to counts."""

    source: Architecture
    quantized: QuantizedProgram
    # These have an entry for each of the Program's weights.
    resolutions: Floats
    min_counts: Floats
    max_counts: Floats

    def get_weights(self, candidates: Floats) -> Floats:
        counts: Floats = np.rint(self.source.get_weights(candidates) / self.resolutions)
        return counts.clip(self.min_counts, self.max_counts)

    def create_controller(self, candidate: Floats, provenance: dict[str, Any] | None = None) -> Controller:
        quantized = self.quantized
        weights = self.get_weights(candidate)
        if isinstance(self.space.layout, MaskedNetwork):  # keep only the connections that NEAT added
            program, kept_indices = prune_zero_weights(quantized.program, weights)
            weight_bits = tuple(quantized.weight_bits[index] for index in kept_indices)
            quantized = replace(quantized, program=program, weight_bits=weight_bits)
            weights = weights[kept_indices]
        float_program = quantized.create_float_program(self.contract)
        return Controller(self.spec, self.contract, float_program, weights, provenance or {}, quantized)


def build_architecture(text: str, contract: Contract) -> Architecture:
    """Return the architecture that the spec string `text` names."""
    family, spec = resolve_spec(text)
    return trace_architecture(family.law, spec, contract)


def trace_architecture(law: Law, spec: Spec, contract: Contract) -> Architecture:
    """Return the architecture that `law` traces. Every controller, trained or fitted, is built here."""
    if "mirror" in spec.options and not contract.is_symmetric:
        raise InputError(
            f"The controller {spec} needs a plant whose `mirror` names every actuator and at least one sensor. "
            "Remove +mirror."
        )
    builder = ControllerBuilder(contract, spec)
    inputs = InputStage(builder)
    actions = law(builder, inputs)
    inputs.store_integrals(actions)
    return Architecture(str(spec), contract, builder.build_program(actions), builder.create_search_space())


def create_warm_start_architecture(controller: Controller) -> Architecture:
    """Return an architecture that searches the Program of `controller` in small steps from its weights."""
    tables = controller.get_tables()
    if not tables:
        raise InputError(f"The controller {controller.spec} has no weights to train.")
    lengths = [table.length for table in tables]
    rms_values = [np.sqrt(np.square(values, dtype=float).mean()) or 1.0 for values in tables.values()]
    scale = _WARM_START_STEP_FRACTION * np.repeat(rms_values, lengths)
    low, high = np.repeat([table.declared_range or (-np.inf, np.inf) for table in tables], lengths, axis=0).T
    start = controller.weights
    space = SearchSpace(start, scale, np.minimum(low, start), np.maximum(high, start), is_warm_start=True)
    return Architecture(controller.spec, controller.contract, controller.program, space)


def quantize_architecture(source: Architecture, precision: str) -> Architecture:
    """Return the float architecture `source` converted to `precision`. For float32 that is `source` itself."""
    if precision == "float32":
        return source
    space = source.space
    max_magnitudes = np.minimum(
        np.abs(space.start) + _HEADROOM_STEPS[precision] * space.scale, np.maximum(-space.low, space.high)
    )
    try:
        quantized = quantize_program(source.program, source.contract, precision, source.get_weights(max_magnitudes))
    except QuantizationError as error:
        raise InputError(f"The controller {source.spec} has no {precision} form: {error}.") from error
    return _create_quantized_architecture(source, quantized, quantized.weight_resolutions)


def reuse_quantization(source: Architecture, quantized: QuantizedProgram) -> Architecture:
    """Return an architecture for the integer Program `fixed`, whose weights `source` already searches in counts."""
    return _create_quantized_architecture(source, quantized, np.ones(source.space.size))


def _create_quantized_architecture(
    source: Architecture, quantized: QuantizedProgram, resolutions: Floats
) -> QuantizedArchitecture:
    tables = quantized.program.weights
    space = source.space
    lengths = [table.length for table in tables]
    ranges = np.reshape([table.declared_range or table.bounds for table in tables], (-1, 2))
    min_counts, max_counts = ranges.repeat(lengths, axis=0).T
    if space.size == len(resolutions):
        low = np.maximum(space.low, min_counts * resolutions)
        high = np.minimum(space.high, max_counts * resolutions)
        # An initial step far below one count would round every candidate to the same controller.
        scale = np.maximum(space.scale, resolutions)
        space = replace(space, start=space.start.clip(low, high), scale=scale, low=low, high=high)
    program = quantized.create_float_program(source.contract)
    return QuantizedArchitecture(
        source.spec, source.contract, program, space, source, quantized, resolutions, min_counts, max_counts
    )
