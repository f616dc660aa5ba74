"""Lets MkDocs build the pages as they are written for a forge.

The site has the repository's layout, so the same relative links work in both.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
LANGUAGES = {".py": "python", ".cu": "cuda", ".cuh": "cuda"}


class Listing(File):
    """A page that shows a source file."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def at_root(path: str) -> File:
        return File(path, str(ROOT), config.site_dir, config.use_directory_urls)

    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        if file.inclusion.is_included():
            files.append(at_root(f"docs/{file.src_uri}"))
    for page in ROOT.glob("*.md"):
        files.append(at_root(page.name))

    for page in files.documentation_pages():
        for link in re.findall(r"\]\(([\w./-]+)\)", page.content_string):
            path = os.path.normpath(Path(page.src_uri).parent / link)
            if path not in files.src_uris and (ROOT / path).is_file():
                files.append(listing(path, config))
    return files


def listing(path: str, config: MkDocsConfig) -> File:
    file = Listing(
        path,
        None,
        config.site_dir,
        config.use_directory_urls,
        dest_uri=f"{path}.html",
        inclusion=InclusionLevel.NOT_IN_NAV,
    )
    language, code = LANGUAGES.get(Path(path).suffix, "text"), (ROOT / path).read_text()
    file.content_string = f"# `{path}`\n\n````{language}\n{code}````\n"
    return file


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Puts the docstrings of the API's names under their tables."""

    def with_docstrings(table: re.Match[str]) -> str:
        names = re.findall(r"^\| \[`([\w.]+)`\]", table[0], re.MULTILINE)
        return table[0] + "".join(f"\n::: jax_ext.{name}\n" for name in names)

    if page.file.src_uri != "docs/reference/api.md":
        return markdown
    return re.sub(r"(^\|.*\n)+", with_docstrings, markdown, flags=re.MULTILINE)
