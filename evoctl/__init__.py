"""Evolve compact controllers in simulation, and export them bit for bit to C and Python."""

import importlib
from typing import TYPE_CHECKING, Any

from evoctl.errors import EvoctlError, InputError
from evoctl.version import __version__

if TYPE_CHECKING:
    from math import pi

    from evoctl.contract import Feature
    from evoctl.controllers.families.custom import Memory, Tunable
    from evoctl.graph import clip, where
    from evoctl.graph.functions import wrap
    from evoctl.plants.declarations import (
        Accumulator,
        Actuator,
        Disturbance,
        Param,
        Quaternion,
        Sensor,
        Setpoint,
        State,
    )
    from evoctl.plants.lti import from_lti
    from evoctl.plants.plant import Plant
    from evoctl.plants.quaternions import (
        conjugate_quaternion,
        differentiate_quaternion,
        from_euler_angles,
        multiply_quaternions,
        rotate_vector,
        to_euler_angles,
        to_rotation_matrix,
    )
    from evoctl.workflows.capture import capture
    from evoctl.workflows.compare import compare
    from evoctl.workflows.evaluate import evaluate
    from evoctl.workflows.export import export
    from evoctl.workflows.fit import fit
    from evoctl.workflows.from_sklearn import from_sklearn
    from evoctl.workflows.identify import identify
    from evoctl.workflows.init import init
    from evoctl.workflows.listing import catalogue
    from evoctl.workflows.report import report
    from evoctl.workflows.train import train
    from evoctl.workflows.upload import upload
    from evoctl.workflows.verify import verify

# Imported on first use, so that `evoctl --help` starts quickly.
_NAMES_BY_MODULE = {
    "math": ["pi"],
    "evoctl.contract": ["Feature"],
    "evoctl.controllers.families.custom": ["Memory", "Tunable"],
    "evoctl.graph": ["clip", "where"],
    "evoctl.graph.functions": ["wrap"],
    "evoctl.plants.declarations": [
        "Accumulator",
        "Actuator",
        "Disturbance",
        "Param",
        "Quaternion",
        "Sensor",
        "Setpoint",
        "State",
    ],
    "evoctl.plants.lti": ["from_lti"],
    "evoctl.plants.quaternions": [
        "conjugate_quaternion",
        "differentiate_quaternion",
        "from_euler_angles",
        "multiply_quaternions",
        "rotate_vector",
        "to_euler_angles",
        "to_rotation_matrix",
    ],
    "evoctl.plants.plant": ["Plant"],
    "evoctl.workflows.listing": ["catalogue"],
    "evoctl.workflows.capture": ["capture"],
    "evoctl.workflows.compare": ["compare"],
    "evoctl.workflows.evaluate": ["evaluate"],
    "evoctl.workflows.export": ["export"],
    "evoctl.workflows.fit": ["fit"],
    "evoctl.workflows.from_sklearn": ["from_sklearn"],
    "evoctl.workflows.identify": ["identify"],
    "evoctl.workflows.init": ["init"],
    "evoctl.workflows.report": ["report"],
    "evoctl.workflows.train": ["train"],
    "evoctl.workflows.upload": ["upload"],
    "evoctl.workflows.verify": ["verify"],
}

__all__ = [
    "Accumulator",
    "Actuator",
    "Disturbance",
    "EvoctlError",
    "Feature",
    "InputError",
    "Memory",
    "Param",
    "Plant",
    "Quaternion",
    "Sensor",
    "Setpoint",
    "State",
    "Tunable",
    "__version__",
    "capture",
    "catalogue",
    "clip",
    "compare",
    "conjugate_quaternion",
    "differentiate_quaternion",
    "evaluate",
    "export",
    "fit",
    "from_euler_angles",
    "from_lti",
    "from_sklearn",
    "identify",
    "init",
    "multiply_quaternions",
    "pi",
    "report",
    "rotate_vector",
    "to_euler_angles",
    "to_rotation_matrix",
    "train",
    "upload",
    "verify",
    "where",
    "wrap",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'evoctl' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
