"""What NVRTC needs to compile NCCL's GIN headers, for the back ends that jax_ext/gin.cuh enables.

A test holds the resulting layouts to nvcc's.
"""

import collections
import functools
import re
from pathlib import Path

from jax_ext._compiler import headers

DEFINITION = "#define JAX_EXT_GIN\n"  # In the prelude of a kernel that has declared GIN.

_FOLDER = "nccl_device/gin"
_SYSTEM = {
    "errno.h": "#define EIO 5\n#define EBUSY 16\n#define EINVAL 22\n",
    "linux/types.h": "".join(f"typedef uint{n}_t __be{n};\n" for n in (16, 32, 64)),
    "new": "",
}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ATTRIBUTE = r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)\s*"
_OPENING = re.compile(rf"((?:typedef\s+)?(?:struct|union))\s*((?:{_ATTRIBUTE})*)(\w*\s*\{{)")
_CLOSING = re.compile(rf"\}}\s*((?:{_ATTRIBUTE})*)(\w*\s*;)")


@functools.cache
def stand_ins() -> dict[str, str]:
    """By the names under which they are included. NVRTC takes these before any file."""
    found = {name: f"#pragma once\n#include <stdint.h>\n{text}" for name, text in _SYSTEM.items()}
    files = sorted(x for x in Path(headers.nccl_folder() or "", _FOLDER).rglob("*") if x.is_file())
    texts = {file.name: _COMMENT.sub(" ", file.read_text()) for file in files}
    for spelling in re.findall(r'#include "(.*?)"', "".join(texts.values())):
        if "__attribute__" in (text := texts.get(Path(spelling).name, "")):
            # Its `typeof` for compilers other than GCC would keep a reference.
            text = text.replace("TYPEOF(x) decltype(x)", "TYPEOF(x) typeof(x)")
            found[spelling] = _without_attributes(text)
    return found


def without_unused_variables(ptx: str) -> str:
    """NVRTC keeps every constant of libcu++, which would be most of each stored call's bytes."""
    uses = collections.Counter(re.findall(r"\b_Z\w+", ptx))
    variable = re.compile(r"^\.global [^;=\n]*\b(_Z\w+)[^;\n]*;\n", re.MULTILINE)
    return variable.sub(lambda found: found[0] * (uses[found[1]] > 1), ptx)


def _without_attributes(text: str) -> str:
    """NVRTC ignores GCC's `packed` and `aligned`, and would misplace what the network reads."""
    for start in reversed([x.start() for x in _OPENING.finditer(text)]):  # Inner ones first.
        opening = _OPENING.match(text, start)
        closing = opening and _CLOSING.match(text, _matching_brace(text, opening.end() - 1))
        if not (opening and closing and (attributes := opening[2] + closing[1])):
            continue
        aligned = "".join(f"alignas({n}) " for n in re.findall(r"aligned_*\((\d+)\)", attributes))
        body = text[opening.end() : closing.start()]
        own = f"{opening[1]} {aligned}{opening[3]}{body}}} {closing[2]}"
        if "packed" in attributes:
            own = f'_Pragma("pack(push, 1)") {own} _Pragma("pack(pop)")'
        text = text[:start] + own + text[closing.end() :]
    return text


def _matching_brace(text: str, opening: int) -> int:
    depth = 0
    for brace in re.compile("[{}]").finditer(text, opening):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.start()
    return len(text)
