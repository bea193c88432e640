"""The checksum ignores formatting, and nothing else."""

import re
import subprocess
import sys
import textwrap

import pytest

from evoctl.codegen.checksum import Integrity, inspect_file
from evoctl.workflows.export import TARGETS
from tests.verification.samples import CONTINUOUS, Sample

HEADER = "swing.h"
LINK_HEADER = "swing_link.h"
MODULE = "swing.py"
PROPERTIES = "library.properties"
SKETCH = "ControlLoop.ino"


@pytest.fixture(scope="module")
def texts():
    controller = Sample("rnn:3", CONTINUOUS, "int16", 0).create_controller()
    files = {path: text for render in TARGETS.values() for path, text in render(controller, "swing").items()}
    return {path.rpartition("/")[2]: text for path, text in files.items()}


@pytest.fixture
def get_integrity(texts, tmp_path):
    def inspect_changed(file_name, transform):
        changed_text = transform(texts[file_name])
        assert changed_text != texts[file_name]
        (tmp_path / file_name).write_bytes(changed_text.encode())
        return inspect_file(tmp_path / file_name).integrity

    return inspect_changed


@pytest.mark.parametrize("file_name", [HEADER, MODULE, PROPERTIES, SKETCH])
@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace("    ", "\t") + "\n\n",
        lambda text: re.sub(r"(?<!\\)\n", "  \n\n", text),
    ],
    ids=["crlf", "byte_order_mark", "tabs", "blank_lines"],
)
def test_whitespace_change_is_not_an_edit(file_name, transform, get_integrity):
    assert get_integrity(file_name, transform) is Integrity.INTACT


@pytest.mark.parametrize("line_length", [40, 320])
def test_ruff_format_is_not_an_edit(line_length, get_integrity):
    command = [sys.executable, "-m", "ruff", "format", "--isolated", f"--line-length={line_length}"]
    command += ["--config", "format.quote-style='single'", "-"]
    assert (
        get_integrity(MODULE, lambda text: subprocess.check_output(command, input=text, text=True)) is Integrity.INTACT
    )


def wrap_like_clang_format(text):
    def wrap_comment(match):
        margin = " * " if match[1] == " *" else "// "
        return "\n".join(textwrap.wrap(match[0], 24, subsequent_indent=margin, break_long_words=False))

    text = re.sub(r"(?m)^( \*|//) .*", wrap_comment, text)
    text = re.sub(r"(?m)^#define (\S+) (?=\S)", "#  define \\1   \\\\\n    ", text)
    return text.replace(")\n{", ") {").replace(" *state", "* state").replace('them.")', '"\n    "them.")')


@pytest.mark.parametrize("file_name", [HEADER, LINK_HEADER, SKETCH])
def test_wrapped_comments_macros_and_strings_are_not_an_edit(file_name, get_integrity):
    assert get_integrity(file_name, wrap_like_clang_format) is Integrity.INTACT


@pytest.mark.parametrize(
    ("file_name", "pattern", "replacement"),
    [
        (HEADER, "10000UL", "10001UL"),
        (HEADER, "nominal", "maximum"),
        (HEADER, r"\Z", "/* reviewed */"),
        (HEADER, r" \* Checksum.*\n", ""),
        (HEADER, r"_\(entry\) \(entry\)", "_ (entry) (entry)"),
        (HEADER, r"(_N_ACT 2)\n", r"\1 "),
        (HEADER, r"\+\+i", "+ +i"),
        (MODULE, r"\n    return mismatch_count", "\n        return mismatch_count"),
        (MODULE, r"\n    return mismatch_count", "\n  return mismatch_count"),
        (MODULE, "PERIOD_S = 0.01", "PERIOD_S = 0.02"),
        (MODULE, r"\Z", "# reviewed\n"),
        (MODULE, r"\Z", "\0"),
        (PROPERTIES, "version=1.0.0", "version=1.0.1"),
        (SKETCH, r"would block\n", "would block "),
        (LINK_HEADER, "contains the controller", "containsthe controller"),
    ],
)
def test_changed_code_or_comment_is_an_edit(file_name, pattern, replacement, get_integrity):
    assert get_integrity(file_name, lambda text: re.sub(pattern, replacement, text, count=1)) is Integrity.EDITED
