"""One episode of a Plant, as values by name: for the user to read, and in a TOML file that `eval --episode` replays."""

import textwrap
import tomllib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np

from evoctl.analysis.metrics import format_number
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.files import check_overwrite, format_toml, read_limited, write_atomically
from evoctl.graph.random import Noise
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.base import EpisodeSamples
from evoctl.validation import validate_float, validate_int

_MAX_FILE_BYTES = 2**20
_CHECKSUM_PREFIX = "# evoctl replaces this file only while it matches the checksum "
_MAX_LISTED_SETPOINTS = 8  # of one set-point's values


@dataclass(frozen=True)
class EpisodeInputs:
    """All that is random in an episode. Unlike a fraction, a value keeps its meaning if the plant's ranges change."""

    noise_key: int  # determines the set-points, the disturbances, the biases and the noise
    values: dict[str, float]  # of each sampled parameter and start state

    @classmethod
    def from_samples(cls, simulation: Simulation, samples: EpisodeSamples, index: int) -> EpisodeInputs:
        declarations = {**simulation.params, **simulation.states}
        values = {}
        for (name, (low, high)), fraction in zip(
            simulation.sampling_ranges.items(), samples.fractions[index].tolist(), strict=True
        ):
            is_declared = name in declarations  # the levels of a quaternion's rotation are not
            values[name] = float(
                declarations[name].compute_quantile(fraction) if is_declared else low + (high - low) * fraction
            )
        return cls(int(samples.noise_keys[index]), values)

    def to_samples(self, simulation: Simulation) -> EpisodeSamples:
        """Return this episode of `simulation`. Raise InputError unless it samples exactly these `values`."""
        ranges = simulation.sampling_ranges
        for name in self.values:
            if name in ranges:
                continue
            if name in simulation.params or name in simulation.states:
                raise InputError(f"'{name}' is constant in {simulation.model.name}. Remove it, or give it a range.")
            raise make_unknown_name_error(f"parameter or state of {simulation.model.name}:", name, ranges)
        if missing_names := [name for name in ranges if name not in self.values]:
            raise InputError(f"{simulation.model.name} also samples {', '.join(missing_names)}. Add each to [values].")
        declarations = {**simulation.params, **simulation.states}
        fractions = [
            NormalDist(item.value, item.std).cdf(self.values[name])
            if (item := declarations.get(name)) and item.std
            else (self.values[name] - low) / (high - low)
            for name, (low, high) in ranges.items()
        ]
        return EpisodeSamples(np.array([fractions], float), np.array([self.noise_key], np.uint32))


@dataclass(frozen=True)
class Condition:
    """One random quantity of an episode."""

    kind: str  # "parameter", "start state", "set-point", "disturbance" or "bias"
    name: str
    values: list[float]  # one, or for a set-point its final value in each of the first holds
    unit: str
    range: tuple[float, float] | None  # as declared
    onset: float | None = None  # of a disturbance, in seconds
    shapes: tuple[str, ...] = ()  # of each of a set-point's `values`, unless all are steps

    def format_value(self) -> str:
        prefixes = [f"{shape} to " for shape in self.shapes] or [""] * len(self.values)
        numbers = (prefix + format_number(value, 4) for prefix, value in zip(prefixes, self.values, strict=True))
        text = f"{', '.join(numbers)} {self.unit}".rstrip()
        return text if self.onset is None else f"{text} from {format_number(self.onset, 4)} s"

    def format_range(self) -> str:
        return "" if self.range is None else " to ".join(format_number(bound, 4) for bound in self.range)


def list_conditions(simulation: Simulation, samples: EpisodeSamples) -> Iterator[Condition]:
    """Yield the random quantities of the first episode of `samples`, except its sensor noise."""
    model = simulation.model
    noise_key = samples.noise_keys[0]
    variables = simulation.start(samples.fractions[0].tolist(), noise_key)
    for name, param in model.params.items():
        if param.sampling_range:
            yield Condition("parameter", name, [float(variables[name])], param.unit, param.sampling_range)
    rotated_names = {
        element
        for name, item in model.quaternions.items()
        if item.max_angle
        for element in model.vectors[name].element_names
    }
    replaced_names = simulation.bind_values(variables).start()  # computed from their samples, so they leave the range
    for name, state in model.states.items():
        if state.sampling_range or name in rotated_names:
            bounds = None if name in replaced_names else state.sampling_range
            yield Condition("start state", name, [float(variables[name])], state.unit, bounds)
    for name, setpoint in model.setpoints.items():
        steps = range(0, model.horizon, model.count_steps(setpoint.hold or model.duration))[:_MAX_LISTED_SETPOINTS]
        segments = [simulation.scenario.get_segment(variables, Noise(noise_key), name, step) for step in steps]
        values = [float(segment.final_value) for segment in segments]
        shapes = tuple(shape for segment in segments for shape, is_drawn in segment.has_shape.items() if is_drawn)
        shapes = () if set(shapes) == {"step"} else shapes
        yield Condition("set-point", name, values, setpoint.unit, setpoint.range, shapes=shapes)
    for name, disturbance in model.disturbances.items():
        onset = max(0.0, float(np.ceil(variables[f"{name}.begins"])) * model.dt)
        bounds = disturbance.range
        if bounds and disturbance.either_sign:
            magnitude = max(map(abs, bounds))
            bounds = (-magnitude, magnitude)
        yield Condition("disturbance", name, [float(variables[f"{name}.size"])], disturbance.unit, bounds, onset)
    for name, sensor in model.sensors.items():
        if sensor.bias:
            yield Condition("bias", name, [float(variables[f"{name}.bias"])], sensor.unit, (-sensor.bias, sensor.bias))


def check_episode_path(path: Path) -> None:
    """Raise InputError unless `path` is unused, or is an unedited episode file."""
    check_overwrite(path, _is_unedited, "Rename it, and search again.")


def write_episode_file(path: Path, inputs: EpisodeInputs, conditions: list[Condition]) -> None:
    """Write `inputs` to `path`, with the `conditions` that follow from its noise key as comments."""
    check_episode_path(path)
    lines = ["One episode, for `evoctl eval --episode FILE`. The noise key determines the sensor noise, and these:"]
    lines += [
        f"  {condition.kind} {condition.name} = {' '.join(condition.format_value().split())}"
        for condition in conditions
        if condition.name not in inputs.values
    ]
    comment = "".join(filter(lambda character: character.isprintable() or character == "\n", "\n".join(lines)))
    body = f"{textwrap.indent(comment, '# ')}\n{format_toml({'noise_key': inputs.noise_key, 'values': inputs.values})}"
    write_atomically(path, f"{body}\n{_format_checksum_line(body)}")


def read_episode_file(path: Path, simulation: Simulation) -> EpisodeSamples:
    """Return the episode of `simulation` in the file `path`. Raise InputError if it is invalid or for another plant."""
    content = read_limited(path, _MAX_FILE_BYTES)
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
        values = table.pop("values", {})
        if table.keys() != {"noise_key"} or not isinstance(values, Mapping):
            raise InputError("It must have a noise_key and the table [values], as `evoctl eval --worst-case` writes.")
        noise_key = validate_int("noise_key", table["noise_key"], 0, 2**32 - 1)
        inputs = EpisodeInputs(noise_key, {name: validate_float(name, value) for name, value in values.items()})
        return inputs.to_samples(simulation)
    except (InputError, UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"Cannot replay the episode file {path}: {error}") from error


def _format_checksum_line(body: str) -> str:
    return f"{_CHECKSUM_PREFIX}{zlib.crc32(body.encode()):08x}\n"


def _is_unedited(path: Path) -> bool:
    text = read_limited(path, _MAX_FILE_BYTES).decode(errors="replace").replace("\r\n", "\n")
    body = text.partition(f"\n{_CHECKSUM_PREFIX}")[0]
    return text == f"{body}\n{_format_checksum_line(body)}"
