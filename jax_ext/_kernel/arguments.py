"""A launch's arguments in hashable form. `buffer` counts the operands, then the results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_ext._dispatch.team import Team
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.shared import Shared
from jax_ext._kernel.tensor_map import TensorMap


@dataclass(frozen=True)
class Pointer:
    buffer: int
    dtype: np.dtype[Any]
    shared: bool = False


@dataclass(frozen=True)
class Scalar:
    # Bytes, because 0.0 == -0.0 and 1 == 1.0 would confuse JAX's caches.
    data: bytes
    dtype: np.dtype[Any]
    untyped: bool  # A Python number, which takes the parameter's type.


@dataclass(frozen=True)
class Descriptor:
    buffer: int
    words: tuple[int, ...]
    is_im2col: bool
    shared: bool = False

    @property
    def rank(self) -> int:
        return self.words[2]


type Argument = Pointer | Scalar | Descriptor | Team | None


def buffer_of(value: object) -> Buffer | None:
    if isinstance(value, TensorMap):
        return value._buffer
    if isinstance(value, Shared):
        return buffer_of(value._target)
    return value if isinstance(value, Buffer) else None


def freeze(at: int, value: object, positions: Mapping[Buffer, int]) -> Argument:
    match value:
        case Buffer():
            return Pointer(positions[value], value.dtype)
        case TensorMap():
            return Descriptor(positions[value._buffer], value._words, value._is_im2col)
        case Shared(_target=Buffer() as buffer):
            return Pointer(positions[buffer], buffer.dtype, shared=True)
        case Shared(_target=TensorMap() as tensor_map):
            return Descriptor(
                positions[tensor_map._buffer], tensor_map._words, tensor_map._is_im2col, shared=True
            )
        case Team() | None:
            return value
        case int() | float() | np.generic() | np.ndarray(ndim=0):
            number = np.asarray(value)
            is_number = number.dtype == np.bool_ or jax.dtypes.issubdtype(number.dtype, np.number)
            is_plain_struct = number.dtype.names and not number.dtype.hasobject
            if (is_number or is_plain_struct) and _is_native(number.dtype):
                untyped = not isinstance(value, np.generic | np.ndarray)
                return Scalar(number.tobytes(), number.dtype, untyped)
    raise TypeError(
        f"args[{at}] is {value!r}; use a Buffer, a TensorMap, a Team, Shared, None, a number of "
        "up to 64 bits or a NumPy scalar in native byte order. A JAX array must be an operand of "
        "the call"
    )


def _is_native(dtype: np.dtype[Any]) -> bool:
    """`isnative` does not look inside a field that is an array."""
    return dtype == dtype.newbyteorder("=")
