"""Makes `jax.Array`s whose shards lie in a symmetric heap."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from jax_ext._memory import views
from jax_ext._memory.heap import heap_for
from jax_ext._memory.views import Device


def empty(
    shape: int | Sequence[int], dtype: DTypeLike, sharding: Sharding | PartitionSpec
) -> jax.Array:
    """An uninitialised array whose shards lie in the symmetric heap of the sharding's devices.

    All the processes of those devices must make the same calls in the same order. They may drop
    the arrays at any time.

    Args:
      shape: Of the whole array.
      dtype: Any of a byte or more.
      sharding: Or a `PartitionSpec` for the mesh of `jax.set_mesh`.

    Raises:
      ValueError: In all processes, if they ask for different arrays.
      MemoryError: In all processes, if one has no room.
    """
    return _allocate("empty", shape, dtype, sharding, None)


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike, sharding: Sharding | PartitionSpec
) -> jax.Array:
    """As `empty`. When it returns, every process's shards hold zero bits."""
    return _allocate("zeros", shape, dtype, sharding, {})


def put(array: jax.Array) -> jax.Array:
    """As `empty`, for a copy of `array`. When it returns, every process's shards are copied."""
    views.check_not_traced("symmetric.put")
    if not isinstance(array, jax.Array):
        raise TypeError(f"array is a {type(array).__name__}; shard it with jax.device_put first")
    _refuse_keys(array.dtype)
    if not views.is_row_major(array):
        array = jax.device_put(array, Format(Layout(tuple(range(array.ndim))), array.sharding))
    shards: Any = array.block_until_ready().addressable_shards
    sources = {shard.device: shard.data.unsafe_buffer_pointer() for shard in shards}
    return _allocate("put", array.shape, array.dtype, array.sharding, sources)


def _allocate(
    function: str,
    shape: int | Sequence[int],
    dtype: DTypeLike,
    sharding: Sharding | PartitionSpec,
    sources: Mapping[Device, int] | None,
) -> jax.Array:
    """A device that `sources` lacks gets zeros."""
    views.check_not_traced(f"symmetric.{function}")
    sharding, shards = _checked_sharding(sharding), []
    heap = heap_for(sharding) if sharding.addressable_devices else None
    try:
        dtype = _checked_dtype(dtype)
        shape = views.checked_shape(shape, dtype)
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
            raise ValueError(
                f"sharding has {sharding.spec}, but shape is {shape}; shorten the spec"
            )
        shard_shape = sharding.shard_shape(shape)
    except Exception:
        if heap:
            heap.report_failure()
        raise
    if heap:
        blocks = heap.allocate(
            math.prod(shard_shape) * dtype.itemsize,
            f"{function} {shape} {shard_shape} {dtype.type}",
            None if sources is None else [sources.get(device, 0) for device in heap.local_devices],
        )
        shards = [
            views.in_jax(block, shard_shape, dtype, device)
            for block, device in zip(blocks, heap.local_devices, strict=True)
        ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)


def _refuse_keys(dtype: Any) -> None:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError("a symmetric array cannot hold PRNG keys; use jax.random.key_data")


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    _refuse_keys(dtype)
    # As in jax.numpy, Python's own types mean the default width.
    is_python = any(dtype is kind for kind in (int, float, complex))
    dtype = jax.dtypes.canonicalize_dtype(dtype) if is_python else np.dtype(dtype)
    if reason := views.why_no_view(dtype):
        raise TypeError(f"this array cannot be symmetric: {reason}")
    return dtype


def _checked_sharding(sharding: Sharding | PartitionSpec) -> Sharding:
    if isinstance(sharding, PartitionSpec):
        if jax.sharding.get_mesh().empty:
            raise ValueError(f"sharding is {sharding}; use jax.set_mesh, or pass a NamedSharding")
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding)
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding is {sharding!r}; pass a jax.NamedSharding")
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        raise ValueError("sharding has an abstract mesh; pass one with devices")
    if sharding.memory_kind != "device":
        raise ValueError(f"sharding is in {sharding.memory_kind} memory; use device memory")
    return sharding
