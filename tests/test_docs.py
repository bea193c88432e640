"""The manual's links, commands and imports exist."""

import re
from pathlib import Path

import pytest

from evoctl.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_matches(pattern, page):
    return re.findall(pattern, page.read_text(encoding="utf-8").replace("\\\n", ""), re.MULTILINE)


def list_anchors(page):
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in find_matches(r"^#+ (.+)", page)}


def test_readme_lists_every_page():
    assert {ROOT / link for link in find_matches(r"\]\((docs/[\w-]+\.md)\)", ROOT / "README.md")} == set(PAGES[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_references_exist(page):
    for path, anchor in find_matches(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)
    for path in find_matches(r"\b(?:benchmarks|evoctl|examples|tests)/[\w/]+\.py", page):
        assert (ROOT / path).exists()
    for name, arguments in find_matches(r"(?:^ *|^\$ |`)evoctl ([a-z]+)([^`#\n]*--[^`#\n]*)", page):
        flags = {flag for option in main.get_command(None, name).params for flag in option.opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags
    for statement in find_matches(r"^ *(from evoctl\S* import .+)", page):
        exec(statement, {})
