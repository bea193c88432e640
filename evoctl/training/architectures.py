"""Selection of the architectures to train: those of `auto`, one that the user names, or that of a saved run."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Self

from evoctl.contract import Contract, check_compatible, copy_labels
from evoctl.controllers.architecture import (
    Architecture,
    create_warm_start_architecture,
    quantize_architecture,
    reuse_quantization,
    trace_architecture,
)
from evoctl.controllers.families.custom import trace_custom_law
from evoctl.controllers.families.neat import build_neat_architecture
from evoctl.controllers.families.pid import iterate_loops
from evoctl.controllers.families.registry import validate_spec
from evoctl.controllers.pretrained import apply_action_limits
from evoctl.controllers.spec import LQR_SPEC, PID_SPEC, Spec
from evoctl.errors import InputError
from evoctl.linear.architectures import build_plant_architecture
from evoctl.optimizers import get_optimizer_class
from evoctl.plants.simulation import Simulation
from evoctl.runs.run import open_run
from evoctl.runs.settings import Settings
from evoctl.tasks.task import Task
from evoctl.user_code import is_file_reference

CustomLaw = Callable[..., Any]  # a control law that is passed as a function, where the command line names a file

_MAX_PID_LOOPS = 12  # with more, a PID is a linear controller with three times the weights


@dataclass(frozen=True)
class ArchitectureSet:
    """The architectures of one run, by spec. Each is built on first use, because most runs need only some."""

    build: Callable[[str], Architecture]  # raises InputError if the task permits no such controller
    search_specs: Sequence[str]  # trained from scratch, in turn
    baseline_specs: Sequence[str] = ()  # tuned first, in this order
    refinement_specs: Mapping[str, str] = field(default_factory=dict)  # by baseline: the network that is built on it

    @classmethod
    def from_architecture(cls, architecture: Architecture) -> Self:
        return cls(lambda _: architecture, [architecture.spec])

    def iterate_available(self, specs: Sequence[str]) -> Iterator[Architecture]:
        """Yield the architecture of each of `specs` that the task permits."""
        for spec in specs:
            with suppress(InputError):
                yield self.build(spec)


def get_controller_name(controller: Any) -> Any:
    """Return the settings value for a function `controller`, or any other value unchanged for `Settings` to check."""
    return f"{getattr(controller, '__name__', type(controller).__name__)}()" if callable(controller) else controller


def select_architectures(task: Task, settings: Settings, law: CustomLaw | None = None) -> ArchitectureSet:
    """Return the architectures to train.

    `law` is the function that `settings.controller` names, if the controller was passed as one.
    """
    if settings.start_from:
        return ArchitectureSet.from_architecture(_load_start_architecture(task, settings.start_from, settings, law))
    if law:
        traced = trace_architecture(functools.partial(trace_custom_law, law), Spec(settings.controller), task.contract)
        return ArchitectureSet.from_architecture(quantize_architecture(traced, settings.precision))
    optimizer = get_optimizer_class(settings.optimizer)
    # A file can change between calls, so it bypasses the cache.
    build_from_spec = _build_from_spec.__wrapped__ if is_file_reference(settings.controller) else _build_from_spec

    @functools.cache
    def build(spec: str) -> Architecture:
        simulation = task.training_simulation
        return build_from_spec(spec, task.contract, simulation, settings.precision, optimizer.evolves_topology)

    if settings.controller.lower() != "auto":
        return ArchitectureSet.from_architecture(build(settings.controller))
    architectures = _select_auto_architectures(task, build)
    if optimizer.requires_hidden_units or optimizer.evolves_topology:  # an evolved topology starts as a linear one
        return ArchitectureSet.from_architecture(build(architectures.search_specs[-1]))
    return architectures


def _select_auto_architectures(task: Task, build: Callable[[str], Architecture]) -> ArchitectureSet:
    contract = task.contract
    options = set()
    if task.is_rig and not contract.is_discrete:
        options.add("clip")  # squashing would couple the gain near the set-point to the range of the action
    if contract.is_symmetric:
        options.add("mirror")
    network_options = {*options, "direct"}
    if contract.is_symmetric and not task.trains_on_surrogate:
        network_options.add("offset")  # at a symmetric equilibrium, quantized sensors read zero and would never change
    linear = _format_spec("linear", (), options)
    mlp = _format_spec("mlp", (8,), network_options)
    if not task.is_rig:
        return ArchitectureSet(build, [mlp], [linear])

    # With noise and delay, a linear controller mostly lacks memory, including that of its previous actions.
    has_action_feedback = not contract.is_discrete and not any(output.features for output in contract.outputs)
    feedback = {"previous"} if has_action_feedback else set()
    residual_options = {"direct", *feedback, *(options & {"mirror"})}
    refinements = {
        PID_SPEC: _format_spec("rnn", (4,), {*residual_options, PID_SPEC}),
        LQR_SPEC: _format_spec("rnn", (4,), {*residual_options, LQR_SPEC}),
        linear: _format_spec("rnn", (4,), network_options | feedback),
    }
    if len(list(iterate_loops(contract))) > _MAX_PID_LOOPS:
        del refinements[PID_SPEC]
    handover = _format_spec("mlp", (8,), {*network_options, "handover"})
    return ArchitectureSet(build, [handover, mlp], list(refinements), refinements)


def _format_spec(family: str, sizes: tuple[int, ...], options: set[str]) -> str:
    return str(Spec(family, sizes, frozenset(options)))


@functools.lru_cache(maxsize=16)
def _build_from_spec(
    spec: str, contract: Contract, simulation: Simulation | None, precision: str, evolves_topology: bool
) -> Architecture:
    if evolves_topology:
        return quantize_architecture(build_neat_architecture(spec, contract), precision)
    return build_plant_architecture(spec, contract, simulation, precision)


def _load_start_architecture(task: Task, run: str, settings: Settings, law: CustomLaw | None) -> Architecture:
    """Return the Program of `run`, with a search space around its weights."""
    controller = open_run(run).controller
    check_compatible(controller.contract, task.contract, task.name)
    controller = replace(controller, contract=copy_labels(controller.contract, task.contract))  # a fit may have none
    if not _matches_spec(settings.controller, controller.spec, law):
        raise InputError(f"{run} holds a {controller.spec} controller, not {settings.controller}. Omit --controller.")
    limited = apply_action_limits(controller, task.contract)
    if not controller.quantized:
        return quantize_architecture(create_warm_start_architecture(limited), settings.precision)
    if settings.precision != controller.precision:
        raise InputError(
            f"{run} holds an {controller.precision} controller, and only a float32 one can be converted. "
            f"Add --precision {controller.precision}, or start from a float32 run."
        )
    if limited.program.outputs != controller.program.outputs:
        raise InputError(f"{run} was quantized for other limits on its actions. Start from a float32 run.")
    return reuse_quantization(create_warm_start_architecture(controller), controller.quantized)


def _matches_spec(name: str, saved_spec: str, law: CustomLaw | None) -> bool:
    """Return whether the controller setting `name` permits a saved controller with `saved_spec`."""
    if name == saved_spec or name.lower() in ("auto", saved_spec):
        return True
    if law or is_file_reference(name):
        return not law and PurePath(name).name == saved_spec
    return str(validate_spec(name)) == saved_spec
