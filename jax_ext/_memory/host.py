"""Exchanges arrays with NumPy, without a copy where the memory allows it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ext import _native
from jax_ext._base.devices import first_gpu
from jax_ext._memory import views
from jax_ext._memory.views import Bytes, Device

# What XLA asks of a CPU array. It serves its GPU kernels and TMA too.
_ALIGNMENT = 64


def host_empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An uninitialised NumPy array that `from_numpy` can share with any device of this process.

    With a GPU it is pinned and mapped, so kernels read and write the very bytes that NumPy sees.
    """
    dtype = np.dtype(dtype)
    if reason := views.why_no_view(dtype):
        raise TypeError(f"host_empty could not share this array: {reason}")
    shape = views.checked_shape(shape, dtype)
    gpu = first_gpu()
    ordinal = views.ordinal(gpu) if gpu else _native.HOST
    owner, address = _native.allocate_pinned(ordinal, math.prod(shape) * dtype.itemsize)
    return views.in_numpy(owner, address, shape, dtype, writeable=True)


def from_numpy(array: np.ndarray, *, device: Device = None, copy: bool | None = None) -> jax.Array:
    """A JAX array with the values of a NumPy array.

    While they share memory, write to `array` only when no computation is using the result.

    Args:
      array: Stays alive as long as the result shares its memory.
      device: A CPU or GPU of this process. None means JAX's default device.
      copy: True always copies. False shares the memory, or raises a ValueError with the reason.
        None shares if it can.
    """
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"array is a {type(array).__name__}; pass a plain numpy.ndarray")
    if not jnp.issubdtype(array.dtype, np.number) and array.dtype != np.bool_:
        raise TypeError(f"array's dtype is {array.dtype}; JAX holds only numbers and bool")
    _check_copy(copy)
    views.check_not_traced("from_numpy")
    device = _checked_device(device)
    if not copy:
        address = _address_on(device, array)
        if isinstance(address, int):
            memory = Bytes(_native.hold(array), address)
            return views.in_jax(memory, array.shape, array.dtype, device)
        # An empty array has no bytes to copy.
        if copy is False and (array.size or views.why_no_view(array.dtype)):
            raise ValueError(f"copy is False, but array cannot be shared: {address}")
    return _copied(array, device)


def to_numpy(array: jax.Array, *, copy: bool | None = None) -> np.ndarray:
    """A NumPy array with the values of a JAX array, once they are ready.

    Args:
      array: A view keeps its memory alive. On a GPU it cannot be donated until the view is gone.
      copy: True gives a new, writeable array. False gives a read-only view, or raises a ValueError
        with the reason. None gives a view if it can, and otherwise a read-only copy.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"array is a {type(array).__name__}; pass a jax.Array, outside jit")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError("array holds PRNG keys; pass jax.random.key_data(array)")
    if array.is_deleted():
        raise ValueError("array was deleted or donated; pass the result that replaced it")
    _check_copy(copy)
    address = _address_on_host(array)
    if isinstance(address, int):
        # JAX's capsule holds the buffer, even if the array is deleted.
        owner = array.addressable_data(0).__dlpack__(), _native.hold_runtime()
        view = views.in_numpy(owner, address, array.shape, array.dtype, writeable=False)
        return view.copy() if copy else view
    if copy is False and array.size:
        raise ValueError(f"copy is False, but array cannot be shared: {address}")
    return np.array(array, copy=copy or None)


def _check_copy(copy: object) -> None:
    if not isinstance(copy, bool | None):
        raise TypeError(f"copy is {copy!r}; pass True, False or None")


def _checked_device(device: Device) -> Device:
    if device is None:
        device = jax.config.jax_default_device
        if isinstance(device, str | None):
            device = jax.local_devices(backend=device)[0]
    if not isinstance(device, jax.Device):
        raise TypeError(f"device is {device!r}; pass one of jax.local_devices()")
    if device not in device.client.local_devices():
        raise ValueError(f"device is {device}, in another process; pass a local one")
    return device


def _address_on(device: Device, array: np.ndarray) -> int | str:
    """Where the device sees the array's memory, or why it cannot use it."""
    address = array.ctypes.data
    if not array.dtype.isnative:
        return "it is byte-swapped, and JAX needs the native byte order"
    if reason := views.why_no_view(array.dtype):
        return reason
    if not array.size:
        return "it is empty"
    if not array.flags.writeable:
        return "it is read-only, and a computation may write to an array that is donated"
    if not array.flags.c_contiguous:
        return f"its strides are {array.strides}, and JAX needs a contiguous row-major array"
    if address % _ALIGNMENT:
        return (
            f"it starts {address % _ALIGNMENT} bytes off the {_ALIGNMENT}-byte alignment that JAX "
            "needs; allocate it with jax_ext.host_empty"
        )
    if device.platform == "cpu":
        return address
    if pinned := _native.find_pinned(views.ordinal(device), address, array.nbytes):
        return pinned[1]
    return f"{device} sees only pinned memory; allocate it with jax_ext.host_empty"


def _address_on_host(array: jax.Array) -> int | str:
    """Where NumPy sees the array's memory, or why it cannot use it."""
    if reason := views.why_no_view(array.dtype):
        return reason
    if not array.size:
        return "it is empty"
    if not array.is_fully_replicated or not array.sharding.addressable_devices:
        return "it is split over devices; pass the data of one of its addressable_shards"
    if not views.is_row_major(array):
        return "its layout is not row-major"
    shard: Any = array.addressable_data(0).block_until_ready()
    address = shard.unsafe_buffer_pointer()
    if shard.device.platform == "cpu":
        return address
    if pinned := _native.find_pinned(views.ordinal(shard.device), address, array.nbytes):
        return pinned[0]
    return (
        f"it is in the memory of {shard.device}; keep it in pinned_host memory, or in an array "
        "from jax_ext.host_empty"
    )


def _copied(array: np.ndarray, device: Device) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    # On the CPU, device_put may share the memory that it is given.
    values = np.array(array, dtype, copy=device.platform == "cpu" or None)
    if dtype.kind in "iu" and dtype.itemsize < array.itemsize and (values != array).any():
        raise OverflowError(f"array has values that {dtype} cannot hold; set jax_enable_x64")
    # The transfer must end before the caller can write to the array again.
    return jax.device_put(values, device).block_until_ready()
