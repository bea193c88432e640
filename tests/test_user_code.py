import pytest

from evoctl.errors import InputError
from evoctl.user_code import is_file_reference, load_object


@pytest.mark.parametrize(
    ("reference", "source", "message"),
    [
        ("rig.py", "", "as in rig.py:Name"),
        ("rig.py::Rig", "", "after one colon, as in rig.py:Name"),
        ("rig.py:Rig", "", "'Rig'. There are none"),
        ("rig.py:rig", "class Rig: ...", "Did you mean 'Rig'"),
        ("rig.py:Rig", "import sys; sys.exit()", "exits when it is loaded"),
    ],
)
def test_invalid_reference_raises_input_error_on_every_load(reference, source, message, workdir):
    (workdir / "rig.py").write_text(source)
    assert is_file_reference(reference)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            load_object(reference)
