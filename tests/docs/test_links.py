"""Every relative link in the docs resolves, including the links from SECURITY.md to the tests."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATTERNS = ("*.md", "docs/*.md", "openapi/*.md", "examples/*.md", "examples/*/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in list_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_broken(page):
    links = re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text())
    assert [link for link in links if is_broken(page, link)] == []


def test_each_security_guarantee_links_to_its_tests():
    sections = re.split(r"^### ", (ROOT / "SECURITY.md").read_text(), flags=re.MULTILINE)[1:]
    assert [bool(re.search(r"^Tests: .*\(tests/", text, re.MULTILINE)) for text in sections] == [True] * 10
