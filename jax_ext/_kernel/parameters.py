"""Holds a launch's arguments to the kernel's real parameters, and stores them as integers.

ffi/core/parameters.cc reads the result; see docs/design/program-format.md.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ext import _native
from jax_ext._compiler import ParameterType, TensorCopy, structs
from jax_ext._dispatch.team import Team
from jax_ext._kernel.arguments import Argument, Descriptor, Pointer, Scalar

_POINTER, _SCALAR, _TENSOR_MAP, _TEAM, _SHARED, _SHARED_TENSOR_MAP = range(6)
_IM2COL, _SHARED_IM2COL = 6, 7
_NOT_NUMBERS = ("pointer", "tensor map", "team", "shared buffer", "shared tensor map", "struct")


class _MismatchError(Exception):
    """Says what the argument is, and how to fix it."""


def encode(name: str, arguments: Sequence[Argument], types: Sequence[ParameterType]) -> np.ndarray:
    if len(arguments) != len(types):
        raise TypeError(
            f"kernel '{name}' takes {len(types)} parameters ({', '.join(map(_spell, types))}), "
            f"but args has {len(arguments)}; give one entry for each"
        )
    words: list[int] = []
    for at, (argument, expected) in enumerate(zip(arguments, types, strict=True)):
        try:
            words += _record(argument, expected)
        except _MismatchError as error:
            parameter = f"parameter {at} of kernel '{name}' is {_spell(expected)}"
            raise TypeError(f"{parameter}, but args[{at}] is {error}") from None
    return np.array(words, np.int64)


def _spell(expected: ParameterType) -> str:
    if expected.pointee:
        return (
            f"a {expected.kind} {'to' if expected.kind == 'pointer' else 'of'} {expected.pointee}"
        )
    if expected.kind in (None, "struct"):
        return f"a {expected.kind or 'value'} of {expected.size} bytes"
    return f"a {expected.kind}" if expected.kind in _NOT_NUMBERS else str(expected.kind)


def _expect(expected: ParameterType, size: int, kinds: Sequence[str], what: str) -> None:
    if expected.size != size or expected.kind not in (None, *kinds):
        raise _MismatchError(f"{what}; make args follow the kernel's signature")


def _record(argument: Argument, expected: ParameterType) -> list[int]:
    match argument:
        case Pointer(buffer, dtype, shared):
            if shared:
                _expect(expected, 8, ["shared buffer"], "a Shared buffer")
            else:
                _expect(expected, 8, ["pointer"], "a Buffer, which is passed as a pointer")
            if expected.pointee and not _can_point_to(np.dtype(expected.pointee), dtype):
                raise _MismatchError(f"a Buffer of {dtype}; convert it, or take a void* on purpose")
            return [_SHARED if shared else _POINTER, buffer]
        case None:
            _expect(expected, 8, ["pointer"], "None, which is passed as a null pointer")
            return [_SCALAR, 8, 0]
        case Scalar():
            data = _scalar_bytes(argument, expected)
            padded = data.ljust(-(-len(data) // 8) * 8, b"\0")
            return [_SCALAR, len(data), *np.frombuffer(padded, np.int64)]
        case Descriptor(buffer, words, is_im2col, shared):
            if shared:
                _expect(expected, 8, ["shared tensor map"], "a Shared TensorMap")
                tag = _SHARED_IM2COL if is_im2col else _SHARED_TENSOR_MAP
            else:
                _expect(expected, 128, ["tensor map"], "a TensorMap")
                tag = _IM2COL if is_im2col else _TENSOR_MAP
            _check_copies(TensorCopy(is_im2col, argument.rank), expected.copies)
            return [tag, buffer, *words]
        case Team():
            _expect(expected, max(expected.size, _native.TEAM_HEADER_BYTES), ["team"], "a Team")
            return [_TEAM, expected.size]


def _check_copies(given: TensorCopy, copies: Sequence[TensorCopy]) -> None:
    def spell(copy: TensorCopy) -> str:
        return f"{'an im2col' if copy.is_im2col else 'a tiled'} map of rank {copy.rank}"

    if copies and given not in copies:
        raise _MismatchError(
            f"{spell(given)}, and the kernel's copies take {' or '.join(map(spell, copies))}; "
            "use TensorMap.im2col for tma_load_im2col alone, and one coordinate a dimension"
        )


def _can_point_to(pointee: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Bytes, and unsigned integers of the same width, are how kernels move bits."""
    if pointee == dtype or pointee in (np.int8, np.uint8):
        return True
    if dtype.kind == "c" and pointee == np.finfo(dtype).dtype:
        return True
    return pointee.kind == "u" and pointee.itemsize == dtype.itemsize


def _scalar_bytes(scalar: Scalar, expected: ParameterType) -> bytes:
    if not scalar.untyped:
        # An enum or a vector type such as float2 counts as a struct.
        kinds = [scalar.dtype.name, "struct"]
        _expect(expected, len(scalar.data), kinds, f"{scalar.dtype}, of {len(scalar.data)} bytes")
        if expected.fields and (reason := structs.why_different(scalar.dtype, expected.fields)):
            raise _MismatchError(
                f"laid out otherwise: {reason}; give its dtype the struct's fields, in their "
                "order, with align=True"
            )
        return scalar.data
    value = np.frombuffer(scalar.data, scalar.dtype).item()
    if expected.kind is None:
        raise _MismatchError(
            f"the Python number {value}, and compiled code does not say which type to make it; "
            "use a NumPy scalar such as numpy.int32"
        )
    if expected.kind in _NOT_NUMBERS:
        raise _MismatchError(f"the number {value}; make args follow the kernel's signature")
    dtype = np.dtype(expected.kind)
    if jax.dtypes.issubdtype(dtype, np.floating):
        fits = not np.isfinite(value) or abs(value) <= float(jax.dtypes.finfo(dtype).max)
    else:
        low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = isinstance(value, int) and low <= value <= high
    if not fits:
        raise _MismatchError(f"{value}, which that type cannot hold; change one of them")
    return np.array(value).astype(dtype).tobytes()
