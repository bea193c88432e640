from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import pytest

from evoctl.errors import InputError
from evoctl.validation import declare_field, validate_fields, validate_float, validate_int, validate_range


def test_numpy_values_are_converted_to_builtin_types():
    results = validate_float("x", np.float32(0.5)), validate_int("x", np.int8(3)), validate_int("x", 4.0, 4, 4)
    assert list(map(repr, results)) == ["0.5", "3", "4"]
    assert repr(validate_range("x", np.array([1, 2]))) == "(1.0, 2.0)"
    assert validate_range("x", [0, np.inf], finite=False) == (0, np.inf)


@pytest.mark.parametrize("value", [None, "3", True, np.True_, np.nan, np.inf, 10**400, [1], 0, 11, 2.5])
def test_validate_int_rejects_non_integer_and_out_of_range_values(value):
    with pytest.raises(InputError, match="The count must be a whole number from 1 to 10, not "):
        validate_int("The count", value, 1, 10)


@pytest.mark.parametrize("bounds", [None, 3, "12", (1,), (1, 2, 3), (2, 1), (1, 1), (0, np.nan), (0, np.inf), (0, "1")])
def test_validate_range_rejects_invalid_bounds(bounds):
    with pytest.raises(InputError, match="two finite numbers, low then high"):
        validate_range("The range", bounds)


@dataclass(frozen=True)
class Options:
    count: int = declare_field(1, low=1, high=10)
    rate: float | None = declare_field(None, low=0)
    active: bool = declare_field(True)
    path: str = declare_field("runs")
    unchecked: int = 0

    def __post_init__(self):
        validate_fields(self, "The option")


def test_validate_fields_converts_declared_fields_to_annotated_types():
    assert repr(astuple(Options(2.0, 3, False, Path("a"), "x"))) == "(2, 3.0, False, 'a', 'x')"
    assert Options().rate is None


@pytest.mark.parametrize(
    ("name", "value"), [("count", 11), ("count", None), ("rate", -1), ("active", 1), ("path", 3), ("path", " ")]
)
def test_validate_fields_names_invalid_field(name, value):
    with pytest.raises(InputError, match=f"^The option {name} "):
        Options(**{name: value})
