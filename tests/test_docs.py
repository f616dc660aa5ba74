"""The Python snippets of the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/kernels.md",
        "docs/collectives.md",
        "docs/memory.md",
        "docs/products.md",
        "docs/fused.md",
    ],
)
def test_snippets(platform, page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    names = {}
    for snippet in snippets:
        exec(snippet, names)
