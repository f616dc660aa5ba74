"""Makes JAX and NumPy arrays of memory that something else owns."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jax_ext import _native
from jax_ext._base import compat
from jax_ext._base.coercion import integers

type Device = Any  # jax.Device is not a type to mypy.

# dlpack.h's DLDataTypeCode and DLDeviceType.
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_CODES = {
    np.dtype(char): _KINDS[np.dtype(char).kind] for char in np.typecodes["AllInteger"] + "?efdFD"
} | {
    np.dtype("bfloat16"): 4,
    **{np.dtype(f"float8_{name}"): code for code, name in enumerate(_FLOAT8, 7)},
}
_DEVICE_TYPES = {"cpu": 1, "gpu": 2}

_MOST_BYTES = 1 << 56

with jax.core.eval_context():
    _NOT_TRACING = find_top_trace(())


class Bytes(NamedTuple):
    owner: _native.Owner
    address: int


def in_jax(memory: Bytes, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> jax.Array:
    """The memory must be ready, as no stream waits for it."""
    _read_shared_memory_afresh()
    kind, element = _DEVICE_TYPES[device.platform], (_CODES[dtype], 8 * dtype.itemsize)
    capsule = _native.dlpack_capsule(*memory, shape, element, (kind, device.local_hardware_id))
    return compat.from_dlpack_capsule(capsule, device, kind)


@functools.cache
def _read_shared_memory_afresh() -> None:
    """NumPy, another library or a peer may write to it, and JAX would go on showing old values."""

    def copy_if_shared(array: Any) -> Any:
        if not _native.has_lent() or array.is_deleted() or not array.size:
            return array
        # Asking for an address would wait with the GIL.
        shards = [shard.data for shard in array.block_until_ready().addressable_shards]
        if not any(_native.is_lent(shard.unsafe_buffer_pointer()) for shard in shards):
            return array
        with jax.core.eval_context():
            copies = jax.device_put(shards, [shard.sharding for shard in shards], may_alias=False)
            return jax.make_array_from_single_device_arrays(array.shape, array.sharding, copies)

    compat.before_reading_on_host(copy_if_shared)


def in_numpy(
    owner: object, address: int, shape: Sequence[int], dtype: np.dtype[Any], *, writeable: bool
) -> Any:
    view = _native.numpy_bytes if writeable else _native.read_only_numpy_bytes
    return np.ndarray(shape, dtype, view(owner, address, math.prod(shape) * dtype.itemsize))


def why_no_view(dtype: np.dtype[Any]) -> str | None:
    """What keeps a JAX array from holding this dtype as NumPy does."""
    if dtype not in _CODES:
        return (
            f"its dtype is {dtype}, and only those that JAX arrays hold in a byte or more will do"
        )
    if (held := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        return f"its dtype is {dtype}, which JAX makes {held} unless jax_enable_x64 is set"
    return None


def checked_shape(shape: int | Sequence[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    sides = integers("shape", shape)
    if min(sides, default=0) < 0:
        raise ValueError(f"shape is {sides}, but no side may be negative")
    if math.prod(filter(None, sides)) * dtype.itemsize >= _MOST_BYTES:
        raise ValueError(f"shape is {sides}, which no memory holds; ask for less")
    return sides


def is_row_major(array: Any) -> bool:
    layout = array.format.layout
    return layout is None or layout.major_to_minor == tuple(range(array.ndim))


def ordinal(device: Device) -> int:
    return _native.HOST if device.platform == "cpu" else device.local_hardware_id


def check_not_traced(function: str) -> None:
    """A trace would take the result for a constant, and copy it."""
    if find_top_trace(()) is not _NOT_TRACING:
        raise TypeError(
            f"jax_ext.{function} was called while JAX traces; call it outside jit and other "
            "transformations, and pass the array as an argument"
        )
