"""Where a kernel's headers are, and what identifies their contents."""

import functools
import hashlib
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from jax_ext import _native

# Device code is installed beside the native module, which an editable install keeps apart.
INCLUDE = Path(_native.__file__).parent / "include"
KERNELS = Path(_native.__file__).parent / "kernels"

# NVRTC has no C library. These stand in for the headers that device code tends to include.
_INTEGERS = "#pragma once\n" + "".join(
    f"typedef signed {c_type} int{bits}_t; typedef unsigned {c_type} uint{bits}_t;\n"
    for bits, c_type in [
        (8, "char"),
        (16, "short"),
        (32, "int"),
        (64, "long long"),
        ("ptr", "long long"),
    ]
)
_BUILT_IN = "stddef.h stdbool.h stdlib.h stdio.h string.h assert.h math.h cstddef cstdio cassert"
C_LIBRARY = {
    "stdint.h": _INTEGERS,
    **dict.fromkeys(["cstdint", *_BUILT_IN.split()], "#include <stdint.h>\n"),
    **dict.fromkeys(["limits.h", "climits"], "#include <cuda/std/climits>\n"),
}

_INCLUDE_LINE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


@functools.cache
def _nccl_folder() -> str | None:
    # JAX loads the library of the first such package on the path, so take the headers from there.
    if importlib.util.find_spec("nvidia") and (spec := importlib.util.find_spec("nvidia.nccl")):
        return str(Path(next(iter(spec.submodule_search_locations or ())), "include"))
    return find_nvidia_header_directory("nccl")


@functools.cache
def nccl_header_version() -> int:
    """NCCL's version code, such as 23207, or 0 if it has no headers here."""
    if not (folder := _nccl_folder()):
        return 0
    (code,) = re.findall(r"#define NCCL_VERSION_CODE (\d+)", Path(folder, "nccl.h").read_text())
    return int(code)


@functools.cache
def toolkit() -> dict[Path, str]:
    """NVIDIA's header folders, each with a hash of the file that states its version."""
    folders = [
        (_nccl_folder(), "nccl.h"),
        (find_nvidia_header_directory("cudart"), "cuda_runtime_api.h"),
        (find_nvidia_header_directory("cccl"), "cuda/std/__cccl/version.h"),
    ]
    return {
        Path(folder): hashlib.sha256(Path(folder, versioned).read_bytes()).hexdigest()
        for folder, versioned in folders
        if folder
    }


def hash_included(text: str, folders: Sequence[Path]) -> str:
    """A hash of every file in `folders` that `text` may include, directly or not."""
    digest = hashlib.sha256()
    seen: set[Path] = set()
    pending: list[tuple[bytes, list[Path]]] = [(text.encode(), [])]
    while pending:
        content, beside = pending.pop()
        digest.update(hashlib.sha256(content).digest())
        for name in _INCLUDE_LINE.findall(content):
            for folder in [*beside, *folders]:
                path = folder / name.decode()
                if path.is_file() and path.resolve() not in seen:
                    seen.add(path.resolve())
                    pending.append((path.read_bytes(), [path.parent]))
    return digest.hexdigest()
