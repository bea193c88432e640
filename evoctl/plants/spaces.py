"""Conversion between Gymnasium spaces and flat, named signals."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evoctl.contract import Contract, Input, Output, get_default_fallback
from evoctl.errors import InputError
from evoctl.graph.ops import FLOAT_MAX

MAX_INPUTS = 4096
MAX_CHOICES = 1024


def create_inputs(space: Space[Any]) -> tuple[Input, ...]:
    """Return the inputs for `space`, in the order of `gymnasium.spaces.flatten`, with its bounds as ranges."""
    if not _has_fixed_size(space):
        raise InputError(
            f"The observation space {space} has no fixed size. Wrap the environment so that it returns Box, "
            "Discrete, MultiDiscrete or MultiBinary values, or Tuples and Dicts of them."
        )
    if (value_count := spaces.flatdim(space)) > MAX_INPUTS:
        raise InputError(
            f"The observation has {value_count:,} values, and the limit is {MAX_INPUTS:,}. "
            "Wrap the environment so that it returns a few features instead of an image."
        )
    return tuple(_generate_inputs(space, "obs"))


def _has_fixed_size(space: Space[Any]) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:
        return False


def _generate_inputs(space: Space[Any], name: str) -> Iterator[Input]:
    match space:
        case spaces.Box():
            for element_name, low, high in _iterate_elements(name, *_get_bounds(space)):
                yield Input(element_name, low, high)
        case spaces.Discrete() | spaces.MultiDiscrete():
            for element_name, first, last in _iterate_elements(name, *_get_integer_bounds(space)):
                yield from (
                    Input(f"{element_name} == {choice}", 0.0, 1.0, flag=True)
                    for choice in range(int(first), int(last) + 1)
                )
        case spaces.MultiBinary():
            yield from (
                Input(element_name, 0.0, 1.0, flag=True)
                for element_name, _, _ in _iterate_elements(name, *_get_integer_bounds(space))
            )
        case spaces.Dict():
            for key, subspace in space.spaces.items():
                yield from _generate_inputs(subspace, f"{name}.{key}")
        case spaces.Tuple():
            for index, subspace in enumerate(space.spaces):
                yield from _generate_inputs(subspace, f"{name}[{index}]")
        case _:
            yield from _generate_inputs(spaces.flatten_space(space), name)


def create_outputs(space: Space[Any], name: str = "act") -> tuple[Output, ...]:
    """Return an output for each element of the action `space`."""
    match space:
        case spaces.Box():
            is_integer = not np.issubdtype(space.dtype or float, np.floating)
            elements = _iterate_elements(name, *_get_bounds(space))
            return tuple(
                Output(element_name, low, high, get_default_fallback(low, high), whole=is_integer)
                for element_name, low, high in elements
            )
        case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
            elements = _iterate_elements(name, *_get_integer_bounds(space))
            outputs = [
                Output(element_name, low, high, get_default_fallback(low, high), discrete=True)
                for element_name, low, high in elements
            ]
            if sum(output.choice_count for output in outputs) > MAX_CHOICES:
                raise InputError(f"The action space {space} has over {MAX_CHOICES:,} choices. Use a Box.")
            return tuple(outputs)
        case spaces.Tuple() | spaces.Dict() if space.spaces:
            return tuple(
                output
                for key, subspace in _list_subspaces(space)
                for output in create_outputs(subspace, f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}")
            )
    raise InputError(
        f"The action space {space} is not supported. Wrap the environment so that it takes "
        "Box, Discrete, MultiDiscrete or MultiBinary actions, or Tuples and Dicts of them."
    )


def _list_subspaces(space: spaces.Tuple[Any] | spaces.Dict) -> list[tuple[Any, Space[Any]]]:
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _get_bounds(box: spaces.Box) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the bounds of `box` with infinities, which an integer Box stores as the limits of its type."""
    return np.where(box.bounded_below, box.low, -np.inf), np.where(box.bounded_above, box.high, np.inf)


def _get_integer_bounds(space: spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary) -> tuple[Any, Any]:
    """Return the first and the last valid integer of each element of `space`."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.ones(space.shape)
    first = np.asarray(space.start, dtype=float)
    return first, first + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def _iterate_elements(name: str, low: Any, high: Any) -> Iterator[tuple[str, float, float]]:
    for index in np.ndindex(np.shape(low)):
        yield name + "".join(f"[{axis}]" for axis in index), float(low[index]), float(high[index])


def create_observation_flattener(space: Space[Any]) -> Callable[[Any], Any]:
    """Return a function that converts an observation in `space` to a one-dimensional array."""
    if isinstance(space, spaces.Box):
        return np.ravel
    return lambda observation: spaces.flatten(space, observation)


def create_action_decoder(space: Space[Any]) -> Callable[[NDArray[Any]], Sequence[Any]]:
    """Return a function that converts controller outputs, of shape (episodes, outputs), to new actions in `space`."""
    if isinstance(space, spaces.Discrete):
        return lambda rows: rows[:, 0].astype(int, copy=False).tolist()
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys, subspaces = zip(*_list_subspaces(space), strict=True)
        decoders = list(map(create_action_decoder, subspaces))
        offsets = np.cumsum([len(create_outputs(subspace)) for subspace in subspaces])[:-1]

        def decode_parts(rows: NDArray[Any]) -> Sequence[Any]:
            columns = (decode(part) for decode, part in zip(decoders, np.split(rows, offsets, axis=1), strict=True))
            actions = list(zip(*columns, strict=True))
            is_dict = isinstance(space, spaces.Dict)
            return [dict(zip(keys, action, strict=True)) for action in actions] if is_dict else actions

        return decode_parts
    shape = space.shape or ()
    if not shape:  # iterating over a vector would give scalars, which a Box accepts only with a warning
        return lambda rows: [row.reshape(()) for row in rows.astype(space.dtype)]
    return lambda rows: rows.astype(space.dtype).reshape(len(rows), *shape)  # type: ignore[return-value]


def flatten_action(space: Space[Any], action: Any) -> list[float]:
    """Return the value of each output in `action`, which is in `space`. It is the inverse of the action decoder."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return [value for key, subspace in _list_subspaces(space) for value in flatten_action(subspace, action[key])]
    values: list[float] = np.ravel(action).tolist()
    return values


def create_spaces(contract: Contract) -> tuple[Space[Any], Space[Any]]:
    """Return the observation and action spaces of a plant. A sensor's range does not bound its readings.

    With both continuous and discrete outputs, the action space is a Tuple of a scalar Box or a Discrete for each.
    """
    observation_space = spaces.Box(-FLOAT_MAX, FLOAT_MAX, (len(contract.inputs),), np.float32)
    if contract.has_discrete_output and not contract.is_discrete:
        return observation_space, spaces.Tuple(
            spaces.Discrete(output.choice_count)
            if output.discrete
            else spaces.Box(np.float32(output.low), np.float32(output.high), ())
            for output in contract.outputs
        )
    if not contract.is_discrete:
        low, high = np.array([(output.low, output.high) for output in contract.outputs], np.float32).T
        return observation_space, spaces.Box(low, high)
    choice_counts = [output.choice_count for output in contract.outputs]
    return observation_space, spaces.Discrete(choice_counts[0]) if len(choice_counts) == 1 else spaces.MultiDiscrete(
        choice_counts
    )
