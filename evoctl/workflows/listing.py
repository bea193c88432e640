"""`evoctl list`: the available tasks, controllers and optimizers, and the saved runs."""

import inspect
from dataclasses import dataclass

import gymnasium

from evoctl.controllers.families.registry import FAMILIES
from evoctl.controllers.spec import LQR_SPEC, OPTIONS
from evoctl.errors import InputError
from evoctl.optimizers import OPTIMIZERS, get_optimizer_class
from evoctl.plants.builtin import PLANTS
from evoctl.plants.builtin.classic import COMPILED_MODELS
from evoctl.runs.run import RunStatus, list_runs, open_run


@dataclass(frozen=True)
class Listing:
    """The result of `catalogue`. Each field maps names to one-line descriptions."""

    tasks: dict[str, str]
    controllers: dict[str, str]
    controller_options: dict[str, str]
    optimizers: dict[str, str]
    runs: dict[str, str]


def catalogue() -> Listing:
    """Return the compiled tasks, the controller families, the optimizers, and the saved runs, oldest first."""
    compiled_models = {
        env_id: COMPILED_MODELS[spec.entry_point]
        for env_id, spec in gymnasium.registry.items()
        if spec.entry_point in COMPILED_MODELS
    }
    return Listing(
        tasks={
            name: (inspect.getdoc(plant) or "").partition("\n")[0] for name, plant in (compiled_models | PLANTS).items()
        },
        controllers={"auto": "the best of the linear controllers, or a network that beats it"}
        | {name: family.summary for name, family in FAMILIES.items()}
        | {LQR_SPEC: "an LQR with a Kalman filter, designed from a plant's equations"},
        controller_options={f"+{option}": summary for option, summary in OPTIONS.items()},
        optimizers={"auto": get_optimizer_class("auto").name}
        | {name: optimizer.summary for name, optimizer in OPTIMIZERS.items()},
        runs={str(status.directory): _describe_run(status) for status in list_runs()},
    )


def _describe_run(status: RunStatus) -> str:
    try:
        controller = open_run(status.directory).controller
    except InputError as error:
        return str(error)
    description = f"{controller.spec}, {len(controller.weights)} weights"
    validation_return = controller.provenance.get("validation_return")
    if isinstance(validation_return, float):
        description += f", validation return {validation_return:.1f}"
    return description if status.finished else f"{description}, not finished"
