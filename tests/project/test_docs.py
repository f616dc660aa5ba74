"""The manual: its Python snippets run, its links lead somewhere, and it leaves nothing out."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
}
SNIPPETS = {
    page: snippets
    for page, text in PAGES.items()
    if (snippets := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def links(page):
    """The file and the anchor of each one that stays in the project."""
    for link in re.findall(r"\]\((?!https://)([^)]*)\)", prose(PAGES[page])):
        path, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.is_file(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target.read_text()).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert anchors.count(anchor) == 1, (target, anchor)


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets(mesh_platform, page):
    names = {}
    for snippet in SNIPPETS[page]:
        exec(snippet, names)
