"""Writes a launch's compile-time constants as C++."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ext._compiler import macros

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
    lines = [_declaration(name, value) for name, value in constants.items()]
    # Headers come first, so that our names cannot clash with what they declare locally.
    includes = [f"#include <{header}>\n" for header in sorted({header for _, header in lines})]
    definitions = [macros.definition(name, _literal(value)) for name, value in constants.items()]
    return "".join([*includes, *(line for line, _ in lines), *definitions])


def _literal(value: Any) -> str | None:
    """An integer, as the preprocessor reads it too."""
    if isinstance(value, np.dtype | type) or (number := _number(value)).dtype.kind == "f":
        return None
    if number.dtype == np.bool_:
        return str(number).lower()
    is_unsigned = number.dtype.kind == "u" and number.itemsize >= 4
    suffix = "u" * is_unsigned + "ll" * (number.itemsize == 8)
    return f"{number}{suffix}" if number >= 0 else f"({number + 1}{suffix} - 1)"


def _number(value: Any) -> np.ndarray:
    if type(value) is int and -(2**31) <= value < 2**31:
        value = np.int32(value)
    return np.asarray(value if isinstance(value, int | float | np.generic) else None)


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
    number = _number(value)
    if number.dtype.name not in _C_TYPES:
        raise TypeError(
            f"constant {name} is {value!r}; use a bool, an integer of up to 64 bits, "
            "a float of 32 or 64 bits, or a dtype"
        )
    # By its bits, since C++ has no literal for infinity, NaN or the lowest integer.
    bits = f"uint{8 * number.itemsize}_t({number.view(f'u{number.itemsize}')}ull)"
    c_type = _C_TYPES[number.dtype.name]
    return f"constexpr {c_type} {name} = __builtin_bit_cast({c_type}, {bits});\n", "stdint.h"
