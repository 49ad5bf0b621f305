"""Every link in the manual, and every page that the code names, leads somewhere."""

import re

import pytest
from helpers import ROOT, write
from pages import PAGES, anchors, links

pytestmark = pytest.mark.unit


def broken(targets, page):
    """The links on a page that lead to no file, or to no heading in it."""
    dead = []
    for target in targets:
        if target.startswith(("https://", "http://")):
            continue
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            dead.append(target)
    return dead


def test_a_missing_file_or_heading_counts_as_broken():
    text = "## `a.b`, twice\n## `a.b`, twice\n```\n# code\n```\n[1](#ab-twice-1) [2](#code) ![3](gone.png) [4](a.md#no)"
    page = write("a.md", text)
    assert broken(links(page), page) == ["#code", "gone.png", "a.md#no"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken(links(page), page) == []


def test_every_page_that_the_code_names_exists():
    folders = ("repo_builder", "templates", "examples", "scripts", "benchmarks", "docker")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    text = "\n".join(file.read_text(errors="replace") for file in files if file.suffix != ".pyc")
    named = set(re.findall(r"\bdocs/[\w.-]+\.md(?:#[\w-]+)?", text))
    assert named
    assert broken(named, ROOT / "README.md") == []


def test_the_readme_lists_every_page():
    listed = {target.partition("#")[0] for target in links(ROOT / "README.md")}
    assert {page.relative_to(ROOT).as_posix() for page in PAGES} - listed == {"README.md"}
