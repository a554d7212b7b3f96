"""Runs the manual's Python. The blocks of one page share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if BLOCK.search(PAGES[page])), ids=lambda page: page.name
)
def test_the_examples_run(page, on_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in BLOCK.finditer(PAGES[page]):
        above = "\n" * PAGES[page].count("\n", 0, block.start(1))  # so that errors name the line
        exec(compile(above + block[1], str(page), "exec"), names)


def test_links_between_pages_lead_somewhere():
    links = [(p, to) for p in PAGES for to in re.findall(r"\]\(([^):#]+)[#)]", PAGES[p])]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
