"""Every link in the docs leads somewhere, and so does every page that the code names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        # Of two headings with one name, a link reaches the first, which may not be the one that was meant.
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `A` b\n## C\n## C\n[1](#a-b) [2](page.md) [3](gone.md) [4](page.md#d) [5](#c)\n")
    assert broken_links(page) == ["gone.md", "page.md#d", "#c"]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_pages_that_the_code_names_exist():
    folders = ["minirlhf", "kernels", "configs", "examples", "benchmarks"]
    files = [
        path
        for name in folders
        for path in (ROOT / name).rglob("*")
        if path.suffix in (".py", ".yaml", ".sh")
    ]
    named = {
        page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
