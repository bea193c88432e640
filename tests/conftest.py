import os

import pytest


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """Change to an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn skips into failures under EVOCTL_NO_SKIPS. CI installs every tool, so a skip there is a gap in coverage."""
    report = yield
    if report.skipped and os.environ.get("EVOCTL_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skips are not allowed here: {report.longrepr}"
    return report
