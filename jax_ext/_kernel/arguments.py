"""A launch's arguments in hashable form. `buffer` counts the operands, then the results."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.lib.recfunctions import recursive_fill_fields

from jax_ext._dispatch.team import Team
from jax_ext._kernel.buffer import Buffer, Offset
from jax_ext._kernel.shared import Shared
from jax_ext._kernel.tensor_map import TensorMap

_MAX_PARAMETER_BYTES = 32764
_LEAVES = (Buffer, int, float, TensorMap, Offset, Team)


@dataclass(frozen=True)
class Pointer:
    buffer: int
    dtype: np.dtype[Any]
    shared: bool = False
    offset: int = 0  # In bytes.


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


@dataclass(frozen=True)
class Struct:
    """Or an array. Its layout is known only once the kernel is compiled."""

    values: tuple["Argument", ...]
    names: tuple[str, ...] | None  # None if the values are in the order of the fields.
    rest_is_zero: bool = False


type Argument = Pointer | Scalar | Descriptor | Struct | Team | None


def leaves(arguments: Iterable[Argument]) -> Iterator[Argument]:
    for argument in arguments:
        yield from leaves(argument.values) if isinstance(argument, Struct) else [argument]


def given_leaves(values: Iterable[object]) -> Iterator[object]:
    """As `leaves`, of what the user wrote."""
    for value in values:
        members = _members(value)
        yield from [value] if members is None else given_leaves(members.values())


def _members(value: Any) -> Mapping[Any, object] | None:
    """Of what stands for a struct or an array, by name or by position."""
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def buffer_of(value: object) -> Buffer | None:
    if isinstance(value, TensorMap):
        return value._buffer
    if isinstance(value, Offset):
        return value.buffer
    if isinstance(value, Shared):
        return buffer_of(value._target)
    return value if isinstance(value, Buffer) else None


def freeze(path: str, value: object, positions: Mapping[Buffer, int]) -> Argument:
    if (members := _members(value)) is not None:
        return _struct(path, members, isinstance(value, Mapping), positions)
    match value:
        case Offset(buffer, nbytes):
            return Pointer(positions[buffer], buffer.dtype, offset=nbytes)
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
                if is_plain_struct:  # Its padding is uninitialised, so it would differ among ranks.
                    number = recursive_fill_fields(number[None], np.zeros(1, number.dtype))
                untyped = not isinstance(value, np.generic | np.ndarray)
                return Scalar(number.tobytes(), number.dtype, untyped)
    raise TypeError(
        f"{path} is {value!r}; use a Buffer, a TensorMap, a Team, Shared, None, a number of up to "
        "64 bits, a NumPy scalar in native byte order, or a dict or tuple of those for a struct. "
        "A JAX array must be an operand of the call"
    )


def _struct(
    path: str, members: Mapping[Any, object], is_mapping: bool, positions: Mapping[Buffer, int]
) -> Struct:
    given = {key: value for key, value in members.items() if key is not ...}
    is_named = all(isinstance(key, str) for key in given)
    if (is_mapping and not is_named) or members.get(..., 0) != 0:
        raise TypeError(
            f"{path} is {members!r}; its keys must be the fields' names, "
            "and `...: 0` makes the other fields zero"
        )
    if any(isinstance(value, Team) for value in given.values()):
        raise TypeError(f"{path} holds a Team; make that a parameter of its own")
    for key, value in given.items():
        if isinstance(value, np.ndarray) and value.ndim and value.nbytes <= _MAX_PARAMETER_BYTES:
            given[key] = [*value]
    values = tuple(
        freeze(f"{path}.{key}" if is_named else f"{path}[{key}]", value, positions)
        for key, value in given.items()
    )
    return Struct(values, tuple(given) if is_named else None, ... in members)


def _is_native(dtype: np.dtype[Any]) -> bool:
    """`isnative` does not look inside a field that is an array."""
    return dtype == dtype.newbyteorder("=")
