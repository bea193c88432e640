"""Construction of a `PlantModel` from a user's class, and validation of that class."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from evoctl.errors import InputError
from evoctl.graph import Value
from evoctl.graph.symbolic_array import enable_linear_algebra
from evoctl.graph.tracing import is_vector
from evoctl.plants.declarations import Accumulator, Declaration, Quaternion, Sensor, convert_to_builtin
from evoctl.plants.model import EQUATION_NAMES, MAX_HORIZON, PlantModel
from evoctl.plants.vectors import Vector, VectorLayout
from evoctl.validation import validate_bool, validate_float, validate_int

_OPTIONAL_NAMES = (
    *("failed", "succeeded", "episode_score"),
    *("success_window", "substeps", "failure_cost", "goal_reward", "chatter", "mirror", "stress_testing"),
)
_SCALAR_METHODS = ("cost", "episode_score", "failed", "reached", "succeeded")
_SYNONYMS = {"success": "succeeded", "is_success": "succeeded", "failure": "failed", "terminated": "failed"}
_RESERVED_NAMES = """
    advance chatter close cost dt duration dynamics episode_score errors failed hardware measure metadata mirror reached
    render reset simulation spec start step substeps succeeded time
""".split()  # noqa: SIM905


def build_model(plant: Any, base_class: type) -> PlantModel:
    """Return the model of `plant`, whose class derives from `base_class`. `plant` is not modified.

    Raise InputError if a declaration, a setting or the signature of a method is invalid.
    """
    plant_class = type(plant)
    name = plant_class.__name__
    _check_attribute_names(
        name, _collect_attributes(cls for cls in plant_class.__mro__ if cls not in base_class.__mro__)
    )
    declarations = _collect_declarations(plant_class)
    scalars, vectors = _expand_declarations(declarations, name)
    timing = _validate_timing(plant, name)
    for setting in ("chatter", "success_window", "failure_cost", "goal_reward"):
        validate_float(f"{name}'s {setting}", getattr(plant, setting) or 0)
    methods = {method: getattr(plant_class, method) for method in EQUATION_NAMES}
    defined_methods = [method for method in EQUATION_NAMES if methods[method] is not getattr(base_class, method)]
    if "accumulate" in defined_methods and not any(isinstance(item, Accumulator) for item in scalars.values()):
        defined_methods.remove("accumulate")  # without accumulators the name is free, as for a helper
    _check_methods(plant, name, defined_methods, scalars.values())

    view_attributes = dict(timing)
    call_method = _MethodCaller(plant, view_attributes, vectors, scalars).call_method
    model = PlantModel(
        name=name,
        declarations=scalars,
        vectors=vectors,
        quaternions={key: item for key, item in declarations.items() if isinstance(item, Quaternion)},
        overrides=plant.hardware,
        equations={method: functools.partial(call_method, method) for method in methods},
        methods=methods,
        defined_methods=frozenset(defined_methods),
        mirror=(),
        chatter=plant.chatter,
        failure_cost=plant.failure_cost,
        goal_reward=plant.goal_reward,
        success_window=plant.success_window,
        stress_testing=validate_bool(f"{name}'s stress_testing", plant.stress_testing),
        **timing,
    )
    if len(holds := {setpoint.hold for setpoint in model.setpoints.values() if setpoint.hold}) > 1:
        raise InputError(f"{name}'s set-points must all have the same hold, not {sorted(holds)}.")

    # Methods and a `mirror` property may read the declarations, as in `self.simulation.sensors`.
    mirror = _create_view(plant, view_attributes | {"simulation": model}).mirror
    mirror = (mirror,) if isinstance(mirror, str) and mirror else mirror
    model = replace(model, mirror=tuple(vectors.expand_names(mirror)))
    view_attributes["simulation"] = model
    return model


def _create_view(plant: Any, attributes: Mapping[str, Any]) -> Any:
    """Return a shallow copy of `plant` in which `attributes` shadow the declarations of the same name."""
    view = object.__new__(type(plant))
    vars(view).update(vars(plant), **attributes)
    return view


class _MethodCaller:
    """Calls a plant's methods as functions of scalars by name."""

    def __init__(
        self,
        plant: Any,
        attributes: Mapping[str, Any],
        vectors: VectorLayout,
        declarations: Mapping[str, Declaration],
    ) -> None:
        self._plant = plant
        self._attributes = attributes
        self._vectors = vectors
        self._accumulator_names = {name for name, item in declarations.items() if isinstance(item, Accumulator)}

    def call_method(self, method: str, values: Mapping[str, Value]) -> Any:
        """Return the result of `method` on a view of the plant that has `values`. Arrays become scalars."""
        if method in ("dynamics", "advance", "measure"):  # so linearization and identification can omit accumulators
            values = {name: value for name, value in values.items() if name not in self._accumulator_names}
        attributes = self._vectors.pack_values(values)
        for name in EQUATION_NAMES:
            if callable(callee := values.get(name)):
                attributes[name] = functools.partial(self._call_replacement, callee)
        view = _create_view(self._plant, {**self._attributes, **attributes})
        with enable_linear_algebra():
            result = getattr(view, method)()
        source = f"{type(self._plant).__name__}.{method}()"
        if isinstance(result, dict):
            return self._vectors.unpack_values(result, source)
        if is_vector(result) and method in _SCALAR_METHODS:
            raise InputError(f"{source} must return one value, not an array. Reduce it with np.sum, np.any or np.all.")
        return result

    def _call_replacement(self, callee: Callable[[], Mapping[str, Value]]) -> Mapping[str, Value]:
        return self._vectors.pack_values(callee())


def _expand_declarations(
    declarations: Mapping[str, Declaration], plant_name: str
) -> tuple[dict[str, Declaration], VectorLayout]:
    """Return `declarations` with each vector replaced by its elements, and the layout of those vectors."""
    scalars: dict[str, Declaration] = {}
    vectors = VectorLayout()
    for name, declaration in declarations.items():
        elements = declaration.expand_elements(name)
        if declaration.shape:
            vectors[name] = Vector(declaration.shape, list(elements))
            if collisions := sorted(elements.keys() & {*declarations, *scalars}):
                raise InputError(
                    f"{plant_name} declares '{collisions[0]}', which is an element of '{name}'. Rename it."
                )
        scalars |= elements
    return scalars, vectors


def _collect_attributes(classes: Iterable[type]) -> dict[str, Any]:
    """Return the attributes of `classes`, which are in method resolution order, with those of base classes first."""
    return {name: attribute for cls in reversed(list(classes)) for name, attribute in vars(cls).items()}


def _collect_declarations(plant_class: type) -> dict[str, Declaration]:
    attributes = _collect_attributes(plant_class.__mro__)
    declarations = {name: attribute for name, attribute in attributes.items() if isinstance(attribute, Declaration)}
    for name in declarations:
        if name in _RESERVED_NAMES:
            raise InputError(f"{plant_class.__name__} declares '{name}', a name that Plant reserves. Rename it.")
    return declarations


def _check_attribute_names(plant_name: str, attributes: Mapping[str, Any]) -> None:
    """Reject a misspelled optional name, or a comma after a declaration. Either would be silently ignored."""
    for name, attribute in attributes.items():
        if name.startswith("__"):
            continue
        if isinstance(attribute, tuple) and any(isinstance(element, Declaration) for element in attribute):
            raise InputError(f"{plant_name}.{name} is a tuple. Remove the comma after its declaration.")
        if name in _RESERVED_NAMES or isinstance(attribute, Declaration):
            continue
        suggestion = _SYNONYMS.get(name) or next(iter(difflib.get_close_matches(name, _OPTIONAL_NAMES, 1, 0.8)), name)
        if suggestion not in attributes:
            raise InputError(f"{plant_name} has '{name}'. Did you mean '{suggestion}'? If not, rename it.")


def _validate_timing(plant: Any, plant_name: str) -> dict[str, Any]:
    """Return `dt`, `duration` and `substeps` by name, as built-in numbers."""
    timing = {name: convert_to_builtin(getattr(plant, name, None)) for name in ("dt", "duration")}
    for name, seconds in timing.items():
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise InputError(f"{plant_name} needs `{name}`, a positive number of seconds, not {seconds!r}.")
    dt, duration = timing.values()
    if not dt <= duration <= MAX_HORIZON * dt:
        raise InputError(
            f"{plant_name}'s duration must be between 1 and {MAX_HORIZON:,} times its dt, "
            f"not duration={duration:g} with dt={dt:g}."
        )
    return timing | {"substeps": validate_int(f"{plant_name}'s substeps", plant.substeps, 1, 10_000)}


def _check_methods(
    plant: Any, plant_name: str, defined_methods: Collection[str], declarations: Collection[Declaration]
) -> None:
    if ("dynamics" in defined_methods) == ("advance" in defined_methods):
        raise InputError(
            f"{plant_name} needs exactly one of dynamics(), for continuous time, and advance(), for discrete time."
        )
    if "measure" not in defined_methods:
        raise InputError(f"{plant_name} needs measure(), which returns the value of each sensor.")
    is_tracking = any(isinstance(item, Sensor) and item.tracks for item in declarations)
    if not (is_tracking or "cost" in defined_methods or "episode_score" in defined_methods):
        raise InputError(
            f"{plant_name} needs cost(), which returns the cost to minimize, or a sensor that `tracks` a set-point."
        )
    if any(isinstance(item, Accumulator) for item in declarations):
        if "accumulate" not in defined_methods:
            raise InputError(f"{plant_name} needs accumulate(), which returns the next value of each accumulator.")
        if hasattr(type(plant), "score") and "episode_score" not in defined_methods:
            raise InputError(f"{plant_name} has 'score'. Did you mean 'episode_score'? If not, rename it.")
    for method in defined_methods:
        try:
            inspect.signature(getattr(plant, method)).bind()
        except TypeError, ValueError:
            raise InputError(
                f"{plant_name}.{method}() must take self and nothing else. Read states, parameters and actuators as "
                "self.NAME."
            ) from None
