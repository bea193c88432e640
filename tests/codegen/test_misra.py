"""cppcheck's MISRA C:2012 addon reports only the deviations that docs/exports.md explains."""

import re
import subprocess
from pathlib import Path

from evoctl.codegen.c import render_c_header
from tests.codegen.test_precisions import sample_case
from tests.verification.tools import require_programs

PAGE = Path(__file__).parents[2] / "docs" / "exports.md"
HEADERS = {
    "sampled": ("softmax", "float32"),
    "law": ("law", "float32"),
    "law16": ("law", "int16"),
    "deep": ("mlp:19,3+tanh", "int16"),
    "memory": ("rnn:3+previous", "int8"),
    "tree": ("tree:3", "int8"),
}


@require_programs("cppcheck")
def test_findings_match_documented_deviations(tmp_path):
    for name, case in HEADERS.items():
        architecture, candidate, _ = sample_case(*case)
        (tmp_path / f"{name}.h").write_text(render_c_header(architecture.create_controller(candidate), name))
    (tmp_path / "all.c").write_text("".join(f'#include "{name}.h"\n' for name in HEADERS))
    command = "cppcheck -q --addon=misra --enable=warning,style,portability -D__GNUC__ --template={id} all.c"
    findings = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True, check=True).stderr.split()
    deviations = re.findall(r"^\| `([^`]+)` \|", PAGE.read_text().partition("## MISRA")[2], re.MULTILINE)
    assert {finding.removeprefix("misra-c2012-") for finding in findings} == set(deviations)
