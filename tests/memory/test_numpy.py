"""from_numpy, to_numpy and host_empty, and who keeps the memory alive."""

import gc
import random
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from support.arrays import BYTE_DTYPES, assert_equal, random_bits
from support.kernels import lower_for_gpu
from support.mesh import sharded
from support.programs import eventually

import jax_ext
from jax_ext import Launch, TensorMap, _native, from_numpy, host_empty, to_numpy


def shareable(values):
    array = host_empty(values.shape, values.dtype)
    array[...] = values
    return array


def ramp(*shape):
    return shareable(np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape))


@pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
def test_sharing_both_ways(platform, default_device, dtype):
    with jax.enable_x64():
        for shape in [(), (7,), (3, 1, 5)]:
            host = shareable(random_bits(shape, dtype))
            array = from_numpy(host, copy=False)
            view = to_numpy(array, copy=False)
            assert array.devices() == {default_device} and not view.flags.writeable
            assert array.unsafe_buffer_pointer() == host.ctypes.data == view.ctypes.data
            for other in (view, np.asarray(jnp.copy(array))):
                assert (other.shape, other.dtype, other.tobytes()) == (shape, dtype, host.tobytes())


def read_only():
    array = ramp(3)
    array.flags.writeable = False
    return array


UNSHAREABLE = [
    (read_only, "read-only"),
    (lambda: np.broadcast_to(ramp(3), (2, 3)), "read-only"),
    (lambda: ramp(3, 4).T, "strides are .4, 16."),
    (lambda: ramp(3, 4)[:, :2], "contiguous"),
    (lambda: ramp(8)[::2], "contiguous"),
    (lambda: ramp(17)[::-1], "contiguous"),
    (lambda: ramp(8).byteswap(inplace=True).view(">f4"), "byte-swapped"),
    (lambda: ramp(8)[4:], "16 bytes off the 64-byte alignment"),
    (lambda: np.arange(3), "int64, which JAX makes int32 unless jax_enable_x64"),
    (lambda: np.arange(3).astype(">i8"), "byte-swapped"),
    (lambda: np.arange(3).astype(jnp.int4), "a byte or more"),
]


@pytest.mark.parametrize(("make", "reason"), UNSHAREABLE)
def test_what_cannot_be_shared_is_copied_or_refused(platform, make, reason):
    array = make()
    want = np.float64(array)
    with pytest.raises(ValueError, match=f"copy is False.*{reason}"):
        from_numpy(array, copy=False)
    for copy in (None, True):
        result = from_numpy(array, copy=copy)
        np.testing.assert_array_equal(np.float64(to_numpy(result)), want)
        jax.jit(lambda x: x + x, donate_argnums=0)(result).block_until_ready()
        np.testing.assert_array_equal(np.float64(array), want)


def test_random_views_are_right_and_never_silently_copied(platform):
    whims, shared = random.Random(0), 0
    for _ in range(200):
        base = ramp(*(whims.choice([1, 2, 16]) for _ in range(whims.randrange(1, 4))))
        steps = [slice(whims.choice([None, 1]), None, whims.choice([1, 1, 1, 2, -1]))] * base.ndim
        view = base[tuple(steps[: whims.randrange(base.ndim + 1)])]
        view = view.transpose(whims.sample(range(view.ndim), view.ndim))
        np.testing.assert_array_equal(to_numpy(from_numpy(view)), view, strict=True)
        try:
            array = from_numpy(view, copy=False)
        except ValueError:
            continue
        assert not view.size or array.unsafe_buffer_pointer() == view.ctypes.data
        shared += 1
    assert 40 < shared < 160


@pytest.mark.parametrize("copy", [None, False, True])
def test_empty_arrays(platform, copy):
    for host in (host_empty((0, 3), jnp.bfloat16), np.ones((2, 0), np.bool_).T):
        back = to_numpy(from_numpy(host, copy=copy), copy=copy)
        assert (back.shape, back.dtype) == (host.shape, host.dtype)


def test_copies_are_apart(platform):
    host = ramp(64)
    array = from_numpy(host, copy=True)
    host[:] = -1
    for source in (array, from_numpy(host)):
        want = np.asarray(source).tolist()
        to_numpy(source, copy=True)[:] = 7
        assert to_numpy(source).tolist() == want
    assert array.tolist() == list(range(64))


def test_devices_and_shardings():
    devices = jax.devices("cpu")
    assert from_numpy(ramp(4), device=devices[2], copy=False).devices() == {devices[2]}
    with jax.default_device("cpu"), jax.set_mesh(mesh := Mesh(devices, "x")):
        assert from_numpy(ramp(4)).devices() == {devices[0]}
    whole = jax.device_put(ramp(8), NamedSharding(mesh, jax.P()))
    assert_equal(to_numpy(whole, copy=False), ramp(8))
    parts = sharded(mesh, ramp(8))
    assert_equal(to_numpy(parts), ramp(8))
    with pytest.raises(ValueError, match="split over devices"):
        to_numpy(parts, copy=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_numpy([1]), TypeError, "pass a plain numpy.ndarray"),
        (lambda: from_numpy(np.ma.ones(1)), TypeError, "pass a plain numpy.ndarray"),
        (lambda: from_numpy(np.array(["a"])), TypeError, "dtype"),
        (lambda: from_numpy(np.array([2**40])), OverflowError, "int32 cannot hold"),
        (lambda: from_numpy(ramp(1), copy=0), TypeError, "copy is 0"),
        (lambda: from_numpy(ramp(1), device="gpu"), TypeError, "device is 'gpu'"),
        (jax.jit(lambda: from_numpy(ramp(1))), TypeError, "outside jit"),
        (lambda: to_numpy(ramp(1)), TypeError, "pass a jax.Array"),
        (lambda: jax.jit(to_numpy)(1), TypeError, "outside jit"),
        (lambda: to_numpy(jax.random.key(0)), TypeError, "key_data"),
        (lambda: [x := jnp.ones(1), x.delete(), to_numpy(x)], ValueError, "deleted or donated"),
        (lambda: host_empty(1, np.float64), TypeError, "jax_enable_x64"),
        (lambda: host_empty(1, ">f4"), TypeError, "dtype is >f4"),
        (lambda: host_empty(-1, "f"), ValueError, "negative"),
        (lambda: host_empty(1 << 50, "f"), MemoryError, "no room for .* host memory"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_numpy_owner_lives_until_the_last_view(platform):
    host = ramp(64)
    owner, array = weakref.ref(host), from_numpy(host, copy=False)
    view = to_numpy(array, copy=False)[5:]
    del host
    array.delete()
    del array
    gc.collect()
    assert owner() is not None and view[0] == 5
    del view
    eventually(lambda: owner() is None)


def test_a_view_outlives_donation():
    array = jnp.arange(1000)
    view = to_numpy(array, copy=False)
    jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()
    del array
    assert view.tolist() == list(range(1000))


class Exporter:
    """Hands out a capsule that has been made already."""

    def __init__(self, capsule, device):
        self.__dlpack__, self.__dlpack_device__ = lambda **_: capsule, lambda: device


EXPORTS = {
    "NumPy, legacy": lambda x: x.__dlpack__(),
    "NumPy, versioned": lambda x: x.__dlpack__(max_version=(1, 0)),
    "JAX": lambda x: from_numpy(x, copy=False).__dlpack__(),
    "a view, versioned": lambda x: to_numpy(from_numpy(x)).__dlpack__(max_version=(1, 0)),
    "ours": lambda x: _native.dlpack_capsule(_native.hold(x), x.ctypes.data, [4], (2, 32), (1, 0)),
}


@pytest.mark.parametrize("consumed", [False, True])
@pytest.mark.parametrize("export", EXPORTS)
def test_a_capsule_releases_its_owner_once(export, consumed):
    host = ramp(4)
    references = sys.getrefcount(host)
    holder = EXPORTS[export](host)
    assert ("versioned" in repr(holder)) == ("versioned" in export)
    if consumed:
        holder = np.from_dlpack(Exporter(holder, (1, 0)))
        assert holder.tolist() == [0, 1, 2, 3]
    gc.collect()
    assert sys.getrefcount(host) == references + 1
    del holder
    eventually(lambda: sys.getrefcount(host) == references)


def test_host_memory_is_returned(platform):
    gc.collect()
    before = jax_ext.memory_stats()["host_bytes"]
    array = from_numpy(host_empty(1 << 20, np.uint8), copy=False)
    assert jax_ext.memory_stats()["host_bytes"] > before
    del array
    eventually(lambda: jax_ext.memory_stats()["host_bytes"] <= before)


@pytest.mark.gpu
def test_a_gpu_refuses_what_it_cannot_see(default_device):
    pageable = np.zeros(128, np.uint8)
    with pytest.raises(ValueError, match=r"only pinned memory.*host_empty"):
        from_numpy(pageable[-pageable.ctypes.data % 64 :], copy=False)
    with pytest.raises(ValueError, match="in the memory of cuda"):
        to_numpy(jnp.ones(4), copy=False)
    pinned = jax.device_put(
        ramp(4), make_single_device_sharding(default_device, memory_kind="pinned_host")
    )
    view = to_numpy(pinned, copy=False)
    assert view.ctypes.data == pinned.unsafe_buffer_pointer() and view.tolist() == [0, 1, 2, 3]


DOUBLE = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;

__global__ void double_by_tma(const __grid_constant__ TensorMap map) {
  __shared__ alignas(128) float tile[256];
  __shared__ Mbarrier loaded;
  loaded.init(1);
  loaded.arrive_expecting(sizeof tile);
  tma_load(tile, map, loaded, 0);
  loaded.wait(0);
  for (float& value : tile) value *= 2;
  fence_async_proxy();
  tma_store(map, tile, 0);
  tma_store_commit();
  tma_store_wait();
}
"""


@jax_ext.kernel(DOUBLE)
def double_by_tma(x):
    return Launch(args=[TensorMap(x, (256,))], outputs=x, grid=1, block=1)


def test_the_tma_kernel_compiles():
    assert "jax_ext_launch" in lower_for_gpu(double_by_tma, ramp(256))


@pytest.mark.gpu
def test_tma_reads_and_writes_numpys_bytes():
    host = ramp(256)
    array, double = from_numpy(host, copy=False), jax.jit(double_by_tma, donate_argnums=0)
    array = double(array).block_until_ready()
    assert host.tolist() == list(range(0, 512, 2))
    host[:] = 3
    assert np.shares_memory(to_numpy(double(array), copy=False), host) and (host == 6).all()


def test_every_way_to_read_sees_numpys_writes(platform):
    host = host_empty(16, np.float32)
    host[:] = 0
    arrays = [from_numpy(host, copy=False)]
    if platform == "gpu":  # Updated in place, it is a new array on the same memory.
        arrays = [jax.jit(lambda x: x + 1, donate_argnums=0)(arrays.pop())]
    arrays += [arrays[0].addressable_data(0), jax.device_put(arrays[0])]
    jax.block_until_ready(arrays)
    for value in (2, 3):
        host[:] = value
        for array in arrays:
            assert np.asarray(array)[0] == jax.device_get(array)[0] == array.tolist()[0] == value
            assert str(array).startswith(f"[{value}.")
