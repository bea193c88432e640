import pytest

from evoctl.data import read_log


@pytest.fixture(scope="session")
def read_text_log(tmp_path_factory):
    """Return a function that writes text to a file, without newline translation, and reads it as a log."""
    path = tmp_path_factory.mktemp("logs") / "log.csv"

    def read_text(text):
        path.write_bytes(text.encode())
        return read_log(path)

    return read_text
