"""The manual: its Python snippets run, its links lead somewhere, and it leaves nothing out."""

import inspect
import re
from pathlib import Path

import pytest

import jax_ext

ROOT = Path(__file__).parents[2]
API, SUPPORT = "docs/reference/api.md", "docs/reference/support.md"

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


def public(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        yield from (
            public(value, f"{name}.") if inspect.ismodule(value) else [(prefix + name, value)]
        )


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links("README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in listed] == ["README.md"]


def test_the_api_reference_has_every_public_name():
    rows = re.findall(r"^\| \[`([\w.]+)`\]\(\.\./\.\./(\S+)\)", PAGES[API], re.MULTILINE)
    assert dict(rows) == {
        name: value.__module__.replace(".", "/") + ".py" for name, value in public(jax_ext)
    }
    assert [name for name, value in public(jax_ext) if not value.__doc__] == []


def test_the_table_of_support_has_every_operation():
    first_cells = "".join(re.findall(r"^\|[^|]*", PAGES[SUPPORT], re.MULTILINE))
    operations = {name for name, value in public(jax_ext) if "._ops." in value.__module__}
    others = {"Future", "collective_tuning", "fp8.Tokens", "fp8.Weights"}
    others |= {"moe.Dispatched", "moe.Permutation", "moe.Routing"}
    assert operations - set(re.findall(r"`([\w.]+)`", first_cells)) == others


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets(mesh_platform, page):
    names = {}
    for snippet in SNIPPETS[page]:
        exec(snippet, names)
