"""Loading a Task from a name, a Plant or an environment."""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from evoctl.contract import Contract
from evoctl.errors import InputError, suggest_name
from evoctl.plants.builtin import PLANTS
from evoctl.plants.builtin.classic import COMPILED_MODELS
from evoctl.plants.model_checks import check_plant
from evoctl.plants.overrides import PlantOverrides
from evoctl.plants.plant import Plant
from evoctl.plants.simulation import Simulation
from evoctl.tasks.probe import ProbeLimit, probe_environment
from evoctl.tasks.task import Env, Task, wrap_task_errors
from evoctl.tasks.wrappers import EffectsWrapper, remove_scalers
from evoctl.user_code import find_local_module, is_file_reference, load_object

_COMPARED_STEP_COUNT = 20  # between an environment and its compiled model
_NO_PROBE_LIMIT = ProbeLimit()


# A name, as on the command line, or a Plant, an environment class, or a function that returns either.
TaskSource = str | Plant | Callable[[], Env]

_shared_plants: dict[type[Plant], Plant] = {}


def is_user_code(name: str) -> bool:
    """Return whether loading the task `name` would import code other than evoctl's and Gymnasium's."""
    return ":" in name


def get_object_name(name: str) -> str | None:
    """Return the class or function name in `name` if `get_task_name` derived it from an object, or else None."""
    object_name = name.partition(":")[2]
    # A Gymnasium id ends in a version.
    is_object = object_name and not is_file_reference(name) and not re.search(r"-v\d+$", object_name)
    return object_name.rpartition(".")[2] if is_object else None


def load_task(
    source: TaskSource,
    max_steps: int | None = None,
    hardware: PlantOverrides | None = None,
    probe_limit: ProbeLimit = _NO_PROBE_LIMIT,
) -> Task:
    """Return the task of `source`, cut at `max_steps` and with the overrides `hardware`. This runs the user's code."""
    name = get_task_name(source)
    if name.lower() in PLANTS and not hardware:
        return create_plant_task(name, _get_shared_plant(PLANTS[name.lower()]), max_steps)
    make_env = _get_env_factory(source)
    with wrap_task_errors(name):
        env = make_env()
        if isinstance(env, Plant):
            plant = env.with_hardware(hardware or {})
            with wrap_task_errors(name, InputError):
                check_plant(plant.simulation)
            return create_plant_task(name, plant, max_steps)
        if not isinstance(env, gymnasium.Env):
            remedy = " Port it from gym to gymnasium." if hasattr(env, "reset") and hasattr(env, "seed") else ""
            raise InputError(f"{name} gave {type(env).__name__}, not a Plant or a gymnasium.Env.{remedy}")
        with closing(env):
            is_registered_id = isinstance(source, str) and not is_file_reference(name)
            env, removed_wrappers = remove_scalers(env)
            if removed_wrappers:
                make_env = functools.partial(_make_unscaled, make_env)
            task = _load_surrogate_task(name, make_env, env, max_steps) if is_registered_id else None
            task = task or _load_environment_task(name, make_env, env, max_steps, probe_limit)
            if removed_wrappers:
                names = ", ".join(removed_wrappers)
                note = f"Left out {names}: the controller uses the environment's own units and limits."
                task = replace(task, notes=(note, *task.notes))
            if not hardware:
                return task
            EffectsWrapper(env, task.contract, hardware)  # validates the overrides before any work is done
    make_wrapped_env = functools.partial(_make_with_effects, make_env, task.contract, hardware)
    simulation = task.training_simulation and task.training_simulation.with_overrides(hardware)
    return replace(task, make_env=make_wrapped_env, training_simulation=simulation, overrides=hardware)


def _get_shared_plant(plant_class: type[Plant]) -> Plant:
    """Return the process's one instance of the built-in `plant_class`, so that it is compiled once."""
    if plant_class not in _shared_plants:
        _shared_plants[plant_class] = plant_class()
    return _shared_plants[plant_class]


def create_plant_task(name: str, plant: Plant, max_steps: int | None = None) -> Task:
    simulation = plant.simulation
    horizon = min(simulation.model.horizon, max_steps or simulation.model.horizon)
    make_env = functools.partial(plant.with_hardware, {})
    return Task(
        name,
        make_env,
        simulation.model.contract,
        horizon,
        training_simulation=simulation,
        reference_simulation=simulation,
        overrides=plant.hardware,
        is_shortened=horizon < simulation.model.horizon,
    )


def _load_surrogate_task(name: str, make_env: Callable[[], Env], env: Env, max_steps: int | None) -> Task | None:
    """Return the task with a compiled model of `env`, or None if there is none."""
    limit, threshold = (env.spec.max_episode_steps, env.spec.reward_threshold) if env.spec else (None, None)
    horizon = min(filter(None, (limit, max_steps)), default=None)
    if not (horizon and (simulation := _find_compiled_model(env))):
        return None
    contract = simulation.model.contract
    if not hasattr(env.unwrapped, "dt") and not hasattr(env.unwrapped, "tau"):
        contract = replace(contract, period=None)
    is_shortened = bool(limit and horizon != limit)
    return Task(name, make_env, contract, horizon, simulation, threshold=threshold, is_shortened=is_shortened)


def _load_environment_task(
    name: str, make_env: Callable[[], Env], env: Env, max_steps: int | None, probe_limit: ProbeLimit
) -> Task:
    measured = probe_environment(env, make_env, max_steps, probe_limit)
    return Task(
        name,
        make_env,
        measured.contract,
        measured.horizon,
        threshold=measured.threshold,
        has_time_limit=bool(measured.time_limit or max_steps or measured.truncates_itself),
        is_shortened=bool(measured.time_limit and measured.horizon != measured.time_limit),
        timing=measured.timing,
        notes=tuple(measured.notes),
    )


def _make_unscaled(make_env: Callable[[], Env]) -> Env:
    return remove_scalers(make_env())[0]


def _make_with_effects(make_env: Callable[[], Env], contract: Contract, hardware: PlantOverrides) -> Env:
    return EffectsWrapper(make_env(), contract, hardware)


def get_task_name(source: TaskSource) -> str:
    """Return the name of `source` that settings and runs record."""
    if isinstance(source, str):
        return source
    definition = source if hasattr(source, "__qualname__") else type(source)
    return f"{definition.__module__}:{definition.__qualname__}"


def _get_env_factory(source: TaskSource) -> Callable[[], Env]:
    if isinstance(source, str):
        if source.lower() in PLANTS:
            return PLANTS[source.lower()]
        module, _, name = source.partition(":")
        if name.isidentifier() and Path(f"{module}.py").is_file():  # an id would end in a version
            raise InputError(f"Name the task's file in full: {module}.py:{name}")
        if not is_file_reference(source):
            if find_local_module(source) and str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))  # last, so that it hides no installed module
            return functools.partial(_make_registered, source)
        source = load_object(source)
    if isinstance(source, Plant):
        return functools.partial(source.with_hardware, {})
    if not callable(source):
        raise InputError(f"A task must be a Plant, a gymnasium.Env class or a function that returns one, not {source}.")
    _check_no_required_arguments(source)
    return source


def _check_no_required_arguments(factory: Callable[..., Any]) -> None:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # an extension type may have no signature
        return
    named = [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if required := [parameter.name for parameter in named if parameter.default is parameter.empty]:
        name = getattr(factory, "__name__", type(factory).__name__)
        arguments = ", ".join(f"{parameter}=..." for parameter in required)
        raise InputError(
            f"{name} requires {', '.join(required)}, but a task is called with no arguments. Add default values, or "
            f"name a function that supplies them: def make_task(): return {name}({arguments})"
        )


def _make_registered(id: str) -> Env:
    try:
        with warnings.catch_warnings():
            # Naming an old version, or none, is deliberate.
            warnings.filterwarnings("ignore", message=".*(is out of date|latest versioned environment)")
            return gymnasium.make(id, disable_env_checker=True)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        module = id.partition(":")[0]
        if getattr(error.__cause__, "name", None) == module:
            raise InputError(
                f"The task {id} needs the module {module}, which is not installed and is not in the current directory."
            ) from error
        raise InputError(f"The task {id} needs a package that is not installed: {error}") from error
    except gymnasium.error.Error as error:
        raise _make_unknown_task_error(id) from error


def _make_unknown_task_error(id: str) -> InputError:
    if Path(id).exists():
        return InputError(
            f"{id} is a file or directory, not a task. Settings go with --config, and a run with --resume."
        )
    if object_name := get_object_name(id):
        return InputError(
            f"Unknown task {id!r}. Pass a class or a function itself, or name it as FILE.py:{object_name}."
        )
    suggestion = suggest_name(id, (*PLANTS, *gymnasium.registry))
    return InputError(
        f"Unknown task {id!r}.{suggestion} Give a Gymnasium id, a plant from `evoctl list`, or file.py:Name."
    )


def _find_compiled_model(env: Env) -> Simulation | None:
    """Return the compiled model of `env`, if it has the stock class, arguments and wrappers, and steps the same."""
    spec = env.spec
    if spec is None or spec.entry_point not in COMPILED_MODELS or spec.kwargs or spec.additional_wrappers:
        return None
    plant_class = COMPILED_MODELS[str(spec.entry_point)]
    return _get_shared_plant(plant_class).simulation if _has_same_steps(env, plant_class()) else None


def _has_same_steps(env: Env, plant: Plant) -> bool:
    has_same_start = np.allclose(env.reset(seed=0)[0], plant.reset(seed=0)[0], atol=1e-6)
    env.action_space.seed(0)
    steps = []
    for _ in range(_COMPARED_STEP_COUNT):
        action = env.action_space.sample()
        results = env.step(action), plant.step(action)
        steps.append([[*observation, reward, terminated] for observation, reward, terminated, _, _ in results])
        if any(results[0][2:4]):
            break
    expected, actual = np.array(steps).swapaxes(0, 1)
    return has_same_start and np.allclose(expected, actual, atol=1e-4)
