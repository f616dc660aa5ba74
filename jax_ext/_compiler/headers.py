"""Where a kernel's headers are, and what identifies their contents."""

import functools
import hashlib
import importlib.util
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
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


def _float_limits(prefix: str, suffix: str, info: np.finfo[Any]) -> str:
    """libcu++ defines these only under other names."""
    values = {"MAX": info.max, "MIN": info.tiny, "EPSILON": info.eps}
    values["TRUE_MIN"] = info.smallest_subnormal
    limits = {
        **{name: float(value).hex() + suffix for name, value in values.items()},
        "MANT_DIG": info.nmant + 1,
        "DIG": info.precision,
        "DECIMAL_DIG": math.ceil(1 + (info.nmant + 1) * math.log10(2)),
        "MIN_EXP": f"({info.minexp + 1})",
        "MAX_EXP": info.maxexp,
        "MIN_10_EXP": f"({math.ceil(math.log10(info.tiny))})",
        "MAX_10_EXP": math.floor(math.log10(info.max)),
    }
    return "".join(
        f"#ifndef {prefix}_{name}\n#define {prefix}_{name} {value}\n#endif\n"
        for name, value in limits.items()
    )


_FLOATS = (
    "#pragma once\n#define FLT_RADIX 2\n"
    + _float_limits("FLT", "f", np.finfo(np.float32))
    + _float_limits("DBL", "", np.finfo(np.float64))
)
# NVRTC declares the functions itself.
_MATH = """#pragma once
#include <stdint.h>
#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000u)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000u)
#endif
"""
_BUILT_IN = "stddef.h stdbool.h stdlib.h stdio.h string.h assert.h cstddef cstdio cassert"
C_LIBRARY = {
    "stdint.h": _INTEGERS,
    **dict.fromkeys(["cstdint", *_BUILT_IN.split()], "#include <stdint.h>\n"),
    **dict.fromkeys(["limits.h", "climits"], "#include <cuda/std/climits>\n"),
    **dict.fromkeys(["float.h", "cfloat"], _FLOATS),
    "math.h": _MATH,
}


def _nccl_package() -> Path | None:
    """The first on the path, whose library JAX loads."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    return Path(next(iter(spec.submodule_search_locations or ()))) if spec else None


def nccl_library() -> Path:
    """The file that JAX would load, or without a package its bare name."""
    return (package / "lib" if (package := _nccl_package()) else Path()) / "libnccl.so.2"


@functools.cache
def _nccl_folder() -> Path | str | None:
    package = _nccl_package()
    return package / "include" if package else find_nvidia_header_directory("nccl")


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
