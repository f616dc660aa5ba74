"""Where a kernel's headers are, and what identifies their contents."""

import functools
import hashlib
import importlib.util
import re
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from jax_ext import _native

# Device code is installed beside the native module, which an editable install keeps apart.
INCLUDE = Path(_native.__file__).parent / "include"
KERNELS = Path(_native.__file__).parent / "kernels"


def _package(name: str) -> Path | None:
    """The first on the path. NCCL's is the one whose library JAX loads."""
    spec = importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name)
    return Path(next(iter(spec.submodule_search_locations or ()))) if spec else None


def nccl_library() -> Path:
    """The file that JAX would load, or without a package its bare name."""
    return (package / "lib" if (package := _package("nvidia.nccl")) else Path()) / "libnccl.so.2"


@functools.cache
def nccl_folder() -> Path | str | None:
    package = _package("nvidia.nccl")
    return package / "include" if package else find_nvidia_header_directory("nccl")


@functools.cache
def nccl_header_version() -> int:
    """NCCL's version code, such as 23207, or 0 if it has no headers here."""
    if not (folder := nccl_folder()):
        return 0
    (code,) = re.findall(r"#define NCCL_VERSION_CODE (\d+)", Path(folder, "nccl.h").read_text())
    return int(code)


@functools.cache
def libraries() -> dict[Path, str]:
    """The header folders of NCCL and CUTLASS, each with a hash of the file with its version."""
    found = _versioned([(nccl_folder(), "nccl.h")])
    if cutlass := _package("cutlass_library"):
        core = _versioned([(cutlass / "source/include", "cutlass/version.h")])
        found |= core | {cutlass / "source/tools/util/include": max(core.values())}
    return found


@functools.cache
def toolkit() -> dict[Path, str]:
    """All of NVIDIA's header folders, likewise."""
    cuda = [
        (find_nvidia_header_directory("cudart"), "cuda_runtime_api.h"),
        (find_nvidia_header_directory("cccl"), "cuda/std/__cccl/version.h"),
    ]
    return libraries() | _versioned(cuda)


def _versioned(folders: list[tuple[Path | str | None, str]]) -> dict[Path, str]:
    return {
        Path(folder): hashlib.sha256(Path(folder, versioned).read_bytes()).hexdigest()
        for folder, versioned in folders
        if folder
    }
