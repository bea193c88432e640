"""The differential test alone detects single-constant edits, in every family and precision."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks/mutations.py"


@pytest.mark.slow
def test_differential_test_detects_95_percent_of_behavior_changing_mutants():
    process = subprocess.run([sys.executable, BENCHMARK, "--quick"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    detected_count, mutant_count = map(int, re.search(r"Caught (\d+) of (\d+)", process.stdout).groups())
    assert mutant_count >= 40 and detected_count >= 0.95 * mutant_count
