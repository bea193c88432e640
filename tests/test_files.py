import pytest

from evoctl.errors import InputError
from evoctl.files import check_overwrite


def is_generated(path):
    return path.read_text() == "generated"


def test_check_overwrite_accepts_unused_path_and_generated_file(tmp_path):
    path = tmp_path / "output"
    check_overwrite(path, is_generated, "")
    assert not path.exists()
    path.write_text("generated")
    check_overwrite(path, is_generated, "")


@pytest.mark.parametrize(
    "create",
    [lambda path: path.write_text("notes"), lambda path: path.mkdir(), lambda path: path.symlink_to("missing")],
    ids=["foreign file", "directory", "dangling link"],
)
def test_check_overwrite_rejects_other_paths(tmp_path, create):
    create(tmp_path / "output")
    with pytest.raises(InputError, match=r"output was not made by evoctl.* left alone\. Choose another\.$"):
        check_overwrite(tmp_path / "output", is_generated, "Choose another.")
