"""The one list of controller families. A new family needs no template and no change to the compiler."""

import functools
from dataclasses import dataclass, replace
from pathlib import PurePath

from evoctl.controllers.families import custom, networks, pid, rbf, tree
from evoctl.controllers.pipeline import Law, NetworkTracer, create_network_law, create_sampling_law
from evoctl.controllers.spec import BASE_SPECS, LQR_SPEC, PID_SPEC, Spec
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.user_code import is_file_reference, load_object


@dataclass(frozen=True, eq=False)
class Family:
    """A kind of controller and its capabilities. `fitting.solvers.SOLVERS` maps families to their solvers."""

    name: str
    summary: str
    law: Law
    default_sizes: tuple[int, ...] = ()
    max_size_count: int = 0  # how many sizes a spec may list
    options: frozenset[str] = frozenset({"raw"})
    supports_topology_search: bool = False  # whether NEAT can evolve it, with the size as its limit on hidden nodes
    is_recurrent: bool = False
    trace_network: NetworkTracer | None = None  # if the family can be combined with a base controller


_LINEAR_OPTIONS = frozenset({"clip", "mirror", "nobias", "offset", "previous", "raw", "tanh"})
_NETWORK_OPTIONS = _LINEAR_OPTIONS | {"direct", *BASE_SPECS}

LINEAR = Family(
    "linear",
    "a weighted sum of the inputs",
    create_network_law(networks.trace_linear, is_linear=True),
    options=_LINEAR_OPTIONS,
    supports_topology_search=True,
)
SOFTMAX = Family(
    "softmax", "linear logits, from which a discrete action is sampled", create_sampling_law(networks.trace_logits)
)
MLP = Family(
    "mlp",
    "a feed-forward network: mlp:16, mlp:32,32",
    create_network_law(networks.trace_mlp),
    default_sizes=(16,),
    max_size_count=8,
    options=_NETWORK_OPTIONS,
    supports_topology_search=True,
    trace_network=networks.trace_mlp,
)
RNN = Family(
    "rnn",
    "a recurrent network with one hidden layer: rnn:4",
    create_network_law(networks.trace_rnn),
    default_sizes=(4,),
    max_size_count=1,
    options=_NETWORK_OPTIONS,
    supports_topology_search=True,
    is_recurrent=True,
    trace_network=networks.trace_rnn,
)
PID = Family(
    PID_SPEC, "a PID loop for each actuator, with gains in the plant's units", pid.trace_pid, options=frozenset()
)
RBF = Family(
    "rbf",
    "Gaussian radial basis functions, with the number of centres: rbf:8",
    create_network_law(rbf.trace_rbf),
    default_sizes=(8,),
    max_size_count=1,
)
TREE = Family(
    "tree",
    "a decision tree, with its depth: tree:3",
    create_network_law(tree.trace_tree),
    default_sizes=(3,),
    max_size_count=1,
)

FAMILIES = {family.name: family for family in (LINEAR, SOFTMAX, MLP, RNN, PID, RBF, TREE)}


def resolve_spec(text: str) -> tuple[Family, Spec]:
    """Return the family whose law alone implements the spec string `text`, and the validated spec."""
    if is_file_reference(text):
        name = PurePath(text).name
        law = functools.partial(custom.trace_custom_law, load_object(text))
        return Family(name, "a user's control law", law), Spec(name)
    spec = validate_spec(text)
    if spec.family == LQR_SPEC or spec.base_spec:
        raise InputError(
            f"The controller {spec} cannot be fitted, or evolved by neat. "
            f"Use `evoctl train TASK --controller {spec}` with another optimizer, such as the default."
        )
    return FAMILIES[spec.family], spec


def validate_spec(text: str) -> Spec:
    """Return the spec of the built-in family that `text` names, with its default sizes, or raise InputError."""
    spec = Spec.parse(text)
    if spec.family == LQR_SPEC:
        if spec != Spec(LQR_SPEC):
            raise InputError(
                f"The controller {LQR_SPEC} takes no size or option, so {spec} is not valid. "
                "To add a network to it, use mlp+lqr or mlp+handover."
            )
        return spec
    if spec.family not in FAMILIES:
        raise make_unknown_name_error("controller", spec.family, ["auto", *FAMILIES, LQR_SPEC, "file.py:function"])
    family = FAMILIES[spec.family]
    if len(spec.sizes) > family.max_size_count:
        expected = {0: "no size", 1: "one size"}.get(family.max_size_count, f"up to {family.max_size_count} sizes")
        raise InputError(f"The controller {spec.family} takes {expected}, so {spec} is not valid.")
    if unsupported := sorted(spec.options - family.options):
        raise make_unknown_name_error(f"{spec.family} option", unsupported[0], sorted(family.options))
    if len(spec.options & BASE_SPECS.keys()) > 1:
        raise InputError(f"The controller {spec} has more than one of +pid, +lqr and +handover. Choose one.")
    return replace(spec, sizes=spec.sizes or family.default_sizes)
