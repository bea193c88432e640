import pytest

from evoctl.errors import EvoctlError, suggest_name
from evoctl.files import write_atomically


@pytest.mark.parametrize(("typed", "meant"), [("m0", "cortex-m0"), ("Cortex-M4", "cortex-m4f"), ("esp32", None)])
def test_a_part_of_a_name_or_a_near_miss_is_corrected(typed, meant):
    assert suggest_name(typed, ["cortex-m4f", "cortex-m0", "rv32imc"]) == (f" Did you mean '{meant}'?" if meant else "")


@pytest.mark.parametrize("path", ["taken/new.h", "taken/deeper/new.h"])
def test_a_file_in_place_of_a_folder_is_not_blamed_on_a_full_disk(path, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(EvoctlError, match="is not a directory. Choose another output directory"):
        write_atomically(tmp_path / path, "")
