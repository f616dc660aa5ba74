"""Writes a launch's compile-time constants as C++."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_LIBRARY_TYPES = {
    "float16": ("__half", "cuda_fp16.h"),
    "bfloat16": ("__nv_bfloat16", "cuda_bf16.h"),
    "float8_e4m3fn": ("__nv_fp8_e4m3", "cuda_fp8.h"),
    "float8_e5m2": ("__nv_fp8_e5m2", "cuda_fp8.h"),
}


def prelude(constants: Mapping[str, object]) -> str:
    """Declarations, not macros, so that a name such as N leaves included headers alone."""
    lines = [_declaration(name, value) for name, value in constants.items()]
    # Headers come first, so that our names cannot clash with what they declare locally.
    includes = {header for _, header in lines}
    return "".join(
        [*(f"#include <{header}>\n" for header in sorted(includes)), *(line for line, _ in lines)]
    )


def _declaration(name: str, value: Any) -> tuple[str, str]:
    """One line of C++, and the header that it needs."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"constants has the name {name!r}; use a C++ identifier")
    if isinstance(value, np.dtype | type):
        dtype = np.dtype(value).name
        c_type, header = _LIBRARY_TYPES.get(dtype, (_C_TYPES.get(dtype), "stdint.h"))
        if c_type is None:
            raise TypeError(
                f"constant {name} is {dtype}, which has no CUDA type; "
                f"use one of {[*_C_TYPES, *_LIBRARY_TYPES]}"
            )
        return f"using {name} = {c_type};\n", header
    if type(value) is int and -(2**31) <= value < 2**31:
        value = np.int32(value)
    number = np.asarray(value if isinstance(value, int | float | np.generic) else None)
    if number.dtype.name not in _C_TYPES:
        raise TypeError(
            f"constant {name} is {value!r}; use a bool, an integer of up to 64 bits, "
            "a float of 32 or 64 bits, or a dtype"
        )
    # By its bits, since C++ has no literal for infinity, NaN or the lowest integer.
    bits = f"uint{8 * number.itemsize}_t({number.view(f'u{number.itemsize}')}ull)"
    c_type = _C_TYPES[number.dtype.name]
    return f"constexpr {c_type} {name} = __builtin_bit_cast({c_type}, {bits});\n", "stdint.h"
