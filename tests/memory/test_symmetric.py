"""Symmetric arrays: in one process, across several, in kernels, and in other libraries."""

import functools
import importlib.util
import os
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from support.kernels import lower_for_gpu
from support.mesh import assert_shards, run_cases, sum_over_x, world
from support.programs import eventually

import jax_ext
from jax_ext import _native, symmetric
from jax_ext._base import compat
from memory import symmetric_cases as cases
from memory.symmetric_cases import addresses, split, stat


@pytest.mark.parametrize("case", [*cases.CASES, cases.outside_writes_show_on_the_host])
def test_one_process(mesh_platform, case):
    with jax_ext.Runtime():
        case(Mesh(jax.devices(mesh_platform), "x"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.KERNEL_CASES)
def test_kernels_on_one_rank(default_device, case):
    case(Mesh([default_device], "x"))


def allocations():
    with jax_ext.Runtime():
        run_cases([*cases.CASES, cases.different_requests_are_an_error])


def allocations_without_shared_memory():
    """As on separate hosts."""

    def refuse(*_):
        raise RuntimeError

    if jax.process_index() == 1:
        _native.HostExchange = refuse
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    checks = [cases.processes_free_at_different_times, cases.different_requests_are_an_error]
    run_cases([*checks, cases.no_room_is_an_error])


@pytest.mark.parametrize("body", [allocations, allocations_without_shared_memory])
def test_two_processes(platform, run_ranks, body):
    run_ranks(body, 2)


def kernels_on_two():
    with jax_ext.Runtime():
        checks = [cases.built_ins_take_them, cases.many_segments_keep_their_windows]
        run_cases([*cases.KERNEL_CASES, *checks])


def kernels_on_four():
    cases.donated_steps_keep_the_address(world(), steps=50)
    run_cases([cases.one_axis_of_a_grid, cases.moved_arrays_are_an_error])


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "body"), [(2, kernels_on_two), (4, kernels_on_four)])
def test_kernels_across_processes(run_ranks, ranks, body):
    run_ranks(body, ranks)


def one_process_has_no_room():
    mesh = world()
    kept = symmetric.zeros(2, np.int32, split(mesh))
    if jax.process_index() == 1:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (1 << 29), -1))
    with pytest.raises(MemoryError, match="1 of 2 processes have no room"):
        symmetric.empty((2, 1 << 30), np.uint8, split(mesh))
    assert_shards([kept, symmetric.zeros(2, np.int32, split(mesh))], [np.int32(0)] * 2)
    assert stat("bytes_held") < 1 << 29


def test_one_process_has_no_room(run_ranks):
    run_ranks(one_process_has_no_room, 2)


def test_a_freed_block_is_used_again(default_device):
    with jax_ext.Runtime():
        make = functools.partial(
            symmetric.empty, 99, np.int8, make_single_device_sharding(default_device)
        )
        first, second = make(), make()
        place = addresses(first)
        assert place != addresses(second)
        first.delete()
        assert addresses(make()) == place


def test_put_of_another_layout(platform, default_device):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    by_columns = Format(Layout((1, 0)), make_single_device_sharding(default_device))
    array = jax.jit(lambda x: x + 0, out_shardings=by_columns)(values)
    assert array.format.layout.major_to_minor == (1, 0)
    assert_shards(symmetric.put(array), values)
    np.testing.assert_array_equal(jax_ext.to_numpy(array), values)


def on_cpus(*spec, **options):
    return NamedSharding(Mesh(jax.devices("cpu"), "x"), P(*spec), **options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: symmetric.empty(4, jnp.int4, on_cpus()), TypeError, "int4.*a byte or more"),
        (lambda: symmetric.empty(4, np.float64, on_cpus()), TypeError, "jax_enable_x64"),
        (lambda: symmetric.empty(4, object, on_cpus()), TypeError, "dtype is object"),
        (lambda: symmetric.empty(-4, "f", on_cpus()), ValueError, "no side may be negative"),
        (lambda: symmetric.empty(2**70, "f", on_cpus()), ValueError, "no memory holds"),
        (lambda: symmetric.empty(4.0, "f", on_cpus()), TypeError, "shape takes integers"),
        (lambda: symmetric.empty(6, "f", on_cpus("x")), ValueError, "divi"),
        (lambda: symmetric.empty(4, "f", on_cpus(None, "x")), ValueError, "shorten the spec"),
        (lambda: symmetric.empty(4, "f", None), TypeError, "pass a jax.NamedSharding"),
        (lambda: symmetric.empty(4, "f", P("x")), ValueError, "use jax.set_mesh"),
        (
            lambda: symmetric.empty(4, "f", on_cpus(memory_kind="pinned_host")),
            ValueError,
            "use device memory",
        ),
        (jax.jit(lambda: symmetric.zeros(4, "f", on_cpus())), TypeError, "outside jit"),
        (lambda: jax.jit(symmetric.put)(1.0), TypeError, "outside jit"),
        (lambda: symmetric.put(np.ones(4)), TypeError, "jax.device_put first"),
        (lambda: symmetric.put(jax.random.key(0)), TypeError, "key_data"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def lowered(body, *operands):
    mapped = jax.shard_map(body, mesh=on_cpus().mesh, in_specs=P("x"), out_specs=P("x"))
    return lower_for_gpu(mapped, *operands)


def test_symmetric_operands_stay_out_of_collective_memory():
    text = lowered(cases.accumulate, *[np.ones((4, 64), np.int32)] * 2)
    assert "memory_spaces" not in text and "symmetric = " in text


def test_only_the_reductions_own_operand_is_symmetric():
    x = np.ones((4, 4 << 20), np.float32)

    def scatter(x):
        return jax_ext.psum_scatter(x, "x", scatter_dimension=1, tiled=True)

    with jax_ext.collective_tuning(symmetric=True):
        assert "memory_spaces" not in lowered(sum_over_x, x)
        text = lowered(lambda x: jax.jvp(scatter, [x], [2 * x]), x)
    assert text.count("symmetric = ") == 1
    assert text.count(f'operands_memory_spaces = "{{0:{compat.COLLECTIVE_MEMORY_SPACE}}}"') == 1


def shards_in_other_libraries():
    import cupy
    import torch

    mesh = world()
    for dtype in (np.float32, jnp.bfloat16, jnp.float8_e4m3fn):
        array = symmetric.zeros((mesh.size, 8), dtype, split(mesh))
        assert [torch.from_dlpack(array.addressable_data(0)).data_ptr()] == addresses(array)

    totals, table, gain = cases.operands(mesh)
    tensor, other = (x.from_dlpack(totals.addressable_data(0)) for x in (torch, cupy))
    assert [other.data.ptr] == addresses(totals)
    tensor += 5
    torch.cuda.synchronize()
    other *= 2
    cupy.cuda.Device().synchronize()
    del tensor, other
    totals = cases.jitted(mesh, cases.accumulate)(totals, table)[0]
    assert_shards(totals, 10 + gain)

    # The tensor alone keeps the memory, and the runtime.
    tensor = torch.from_dlpack(totals.addressable_data(0))
    del array, totals, table
    jax.clear_caches()
    eventually(lambda: stat("bytes_in_use") == 256)
    assert tensor.tolist() == [(10 + gain)[jax.process_index()].tolist()]
    del tensor
    eventually(lambda: not any(jax_ext.memory_stats().values()))


@pytest.mark.gpu
def test_pytorch_and_cupy(run_ranks):
    for library in ("torch", "cupy"):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    run_ranks(shards_in_other_libraries, 2)
