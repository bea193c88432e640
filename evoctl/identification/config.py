"""The TOML file that passes an identified model to `evoctl train --config`."""

import hashlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evoctl.files import check_overwrite, format_toml, write_atomically
from evoctl.identification.uncertainty import Estimate
from evoctl.plants.overrides import PlantOverrides
from evoctl.user_code import is_file_reference


def create_overrides(params: Mapping[str, Estimate], delays: Mapping[str, Estimate]) -> PlantOverrides:
    """Return the plant overrides that apply the estimates in `params` and `delays`."""
    return {
        "params": {name: _create_param_override(estimate) for name, estimate in params.items()},
        "actuators": {name: {"delay": estimate.value} for name, estimate in delays.items()},
    }


def check_config_path(path: Path) -> None:
    """Raise InputError if `path` exists and is not unmodified output, because users add settings to that file."""
    check_overwrite(path, _is_generated, "Pass a different --out.")


def _is_generated(path: Path) -> bool:
    banner, _, body = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return banner == _format_banner(body)


def write_config(path: Path, task: str, overrides: PlantOverrides) -> None:
    """Write `task` and `overrides` to `path`, under a banner that contains their checksum."""
    task_file, _, plant_name = task.rpartition(":")
    if is_file_reference(task) and not Path(task_file).is_absolute():  # paths in the file are relative to its directory
        task = f"{Path(os.path.relpath(task_file, path.parent)).as_posix()}:{plant_name}"
    body = format_toml({"task": task, **overrides})
    write_atomically(path, f"{_format_banner(body)}\n{body}")


def _format_banner(body: str) -> str:
    return f"# Written by evoctl identify, for evoctl train --config ({hashlib.sha256(body.encode()).hexdigest()[:8]})."


def _create_param_override(estimate: Estimate) -> dict[str, Any]:
    """Return the override for `estimate`: a spread, or a range if that is asymmetric or includes zero."""
    assert estimate.training_range
    value = estimate.value
    low, high = estimate.training_range
    if math.isclose(high - value, value - low) and low * high > 0:
        return {"value": value, "spread": float(f"{(high - value) / abs(value):.2g}")}
    return {"value": value, "range": [float(f"{low:.6g}"), float(f"{high:.6g}")]}
