"""Marks that skip a test, with the reason, when a system tool is missing."""

import shutil
from pathlib import Path

import pytest

from evoctl.verification.chips import CHIPS


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)} on PATH")


requires_avr = pytest.mark.skipif(
    not (shutil.which("avr-gcc") and Path("/usr/include/simavr").is_dir()),
    reason="needs Debian's gcc-avr, avr-libc and libsimavr-dev",
)

UNICORN_CHIPS = [name for name, chip in CHIPS.items() if chip.unicorn_model]
ALL_CHIPS = [name if name in UNICORN_CHIPS else pytest.param(name, marks=requires_avr) for name in CHIPS]
