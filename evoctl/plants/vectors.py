"""Vector and matrix declarations. A model has only their scalar elements; a plant's methods see arrays."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from evoctl.errors import InputError
from evoctl.graph import Value
from evoctl.graph.symbolic_array import create_array
from evoctl.graph.tracing import is_vector

type Shape = tuple[int, ...]

# Each element has its own value of these settings, if one is given for each. An interval adds an axis of length 2.
_SCALAR_SETTINGS = frozenset(
    "value spread std fallback delay step noise bias rate_limit dead_zone lag counter_bits unit description".split()  # noqa: SIM905
)
_INTERVAL_SETTINGS = frozenset({"range", "limits", "trip"})


def get_element_names(name: str, shape: Shape) -> list[str]:
    """Return the names of the elements of the array `name` in row-major order, as in `rotation_0_2`."""
    return ["_".join([name, *map(str, index)]) for index in np.ndindex(shape)]


def split_settings(settings: Mapping[str, Any], shape: Shape) -> list[dict[str, Any]]:
    """Return the `settings` of each element of an array of `shape`. A single value applies to every element."""
    elements = [dict(settings) for _ in np.ndindex(shape)]
    for key, value in settings.items():
        if (
            key == "features" and isinstance(value, tuple) and value and all(isinstance(item, tuple) for item in value)
        ):  # a list for each element
            if len(value) != len(elements):
                raise InputError(
                    f"Give one list of features, or one for each of {len(elements)} elements, not {value!r}."
                )
            for element, features in zip(elements, value, strict=True):
                element[key] = features
        item_shape = (2,) if key in _INTERVAL_SETTINGS else ()
        array = np.array(value, object)
        if key not in _SCALAR_SETTINGS | _INTERVAL_SETTINGS or array.ndim <= len(item_shape):
            continue
        if array.shape != shape + item_shape:
            raise InputError(f"Give one {key} for all elements, or one for each of the shape {shape}, not {value!r}.")
        for element, item in zip(elements, array.reshape(-1, *item_shape).tolist(), strict=True):
            element[key] = tuple(item) if item_shape else item
    return elements


class Vector(NamedTuple):
    """A declaration that has a shape."""

    shape: Shape
    element_names: list[str]


class VectorLayout(dict[str, Vector]):
    """A plant's vectors by name."""

    def get_vector_name(self, element_name: str) -> str:
        """Return the name of the vector that contains `element_name`, or that name itself if it is a scalar's."""
        return next((name for name, vector in self.items() if element_name in vector.element_names), element_name)

    def expand_names(self, names: Iterable[str]) -> list[str]:
        """Return `names` with the name of each vector replaced by those of its elements."""
        return [element for name in names for element in (self[name].element_names if name in self else [name])]

    def pack_values(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Return the scalar `values` with the elements of each complete vector replaced by one array."""
        packed = dict(values)
        for name, (shape, element_names) in self.items():
            if all(element in packed for element in element_names):
                packed[name] = create_array([packed.pop(element) for element in element_names]).reshape(shape)
        return packed

    def unpack_values(self, values: Mapping[str, Value], source: str) -> dict[str, Value]:
        """Return `values`, which the method `source` returned, with each array replaced by its elements."""
        scalars = {}
        for name, value in values.items():
            if name not in self and not is_vector(value):
                scalars[name] = value
                continue
            array = np.array(value, object)
            shape, element_names = self.get(name) or (array.shape, get_element_names(name, array.shape))
            if array.ndim and array.shape != shape:
                raise InputError(f"{source} returns the shape {array.shape} for '{name}', which has the shape {shape}.")
            scalars.update(zip(element_names, np.broadcast_to(array, shape).flat, strict=True))
        return scalars

    def expand_overrides(self, entries: Mapping[str, Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
        """Return the override `entries` with one for each element of a vector. An element's own settings prevail."""
        expanded: dict[str, Mapping[str, Any]] = {}
        for name in filter(self.__contains__, entries):
            expanded.update(zip(self[name].element_names, split_settings(entries[name], self[name].shape), strict=True))
        return expanded | {
            name: {**expanded.get(name, {}), **entry} for name, entry in entries.items() if name not in self
        }
