"""The string that names a controller, such as `mlp:32,32+mirror`."""

import re
from dataclasses import dataclass

from evoctl.errors import InputError, make_unknown_name_error
from evoctl.user_code import is_file_reference

LQR_SPEC = "lqr"  # the one family that needs the plant's equations, and so is built in `evoctl.linear`
PID_SPEC = "pid"
HANDOVER_OPTION = "handover"
# The options that combine a network with a linear controller, and the spec of that base controller.
BASE_SPECS = {"pid": PID_SPEC, "lqr": LQR_SPEC, HANDOVER_OPTION: LQR_SPEC}

OPTIONS = {
    "clip": "clip a continuous action at its limits instead of squashing it",
    "direct": "add a linear path from the inputs to the outputs",
    "handover": "let a network act far from the operating point, and an LQR near it",
    "lqr": "add a network's output to an LQR's",
    "mirror": "enforce the plant's mirror symmetry exactly",
    "nobias": "omit the biases",
    "offset": "add a constant to each output, so that a mirrored controller can leave a symmetric equilibrium",
    "pid": "add a network's output to a PID's",
    "previous": "feed back the previous action",
    "raw": "ignore the features that the plant declares",
    "tanh": "use tanh instead of softsign",
}
# Activations that only an imported network has. They parse as options, but no family accepts them for training.
_IMPORTED_ACTIVATIONS = ("identity", "logistic", "relu")


def is_function_spec(text: str) -> bool:
    """Return whether `text` is the spec of a control law that was passed as a Python function: `name()`."""
    return text.endswith("()")


def is_custom_spec(text: str) -> bool:
    """Return whether `text` is the spec of a user's control law, as a function or as `file.py:function`."""
    return is_file_reference(text) or is_function_spec(text)


@dataclass(frozen=True)
class Spec:
    family: str  # for a user's control law, its whole spec string
    sizes: tuple[int, ...] = ()
    options: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, text: str) -> Spec:
        """Return the parts of `text`, which may be the spec of any trained, fitted or imported controller."""
        if is_custom_spec(text):
            return cls(text)
        prefix, *options = "".join(text.lower().split()).split("+")
        family, colon, sizes = prefix.partition(":")
        if colon and not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", sizes):
            raise InputError(f"In the controller {text!r}, sizes must be positive integers, as in mlp:32,32.")
        for option in options:
            if option not in OPTIONS and option not in _IMPORTED_ACTIVATIONS:
                raise make_unknown_name_error("controller option", option, OPTIONS)
        return cls(family, tuple(map(int, sizes.split(","))) if colon else (), frozenset(options))

    @property
    def base_spec(self) -> str | None:
        """The spec of the controller with which an option combines the network, or None if there is no such option."""
        return next((base for option, base in BASE_SPECS.items() if option in self.options), None)

    def __str__(self) -> str:
        sizes = ":" + ",".join(map(str, self.sizes)) if self.sizes else ""
        return "+".join([self.family + sizes, *sorted(self.options)])
