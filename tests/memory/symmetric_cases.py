"""Checks of symmetric arrays. Each takes a 1-D mesh, whose devices may be in several processes."""

import random
import re
import time

import halo_exchange
import jax
import numpy as np
import pytest
from jax import P
from support.arrays import BYTE_DTYPES, random_bits, whole_numbers
from support.mesh import EACH, IN_GRAPHS, assert_shards, sharded, sum_over_x
from support.programs import eventually

import jax_ext
from jax_ext import Buffer, Launch, Shared, Team, _native, symmetric
from jax_ext._memory import views


def split(mesh):
    return jax.NamedSharding(mesh, EACH)


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def stat(name):
    return jax_ext.memory_stats()[name]


def every_dtype_keeps_its_bits(mesh):
    with jax.enable_x64():
        for dtype in BYTE_DTYPES:
            values = random_bits((mesh.size * 3, 5), dtype)
            assert_shards(symmetric.put(sharded(mesh, values)), values, bits=True)
            zeros = symmetric.zeros(values.shape, dtype, split(mesh))
            assert_shards(zeros, np.zeros_like(values), bits=True)
            assert (zeros.shape, zeros.sharding) == (values.shape, split(mesh))


def odd_shapes(mesh):
    for shape, spec in [((), P()), ((0, 3), P()), ((mesh.size, 0), EACH), ((3, 0, 2), P())]:
        values = np.ones(shape, np.float32)
        assert_shards(symmetric.put(sharded(mesh, values, spec)), values)
    with jax.set_mesh(mesh):
        zeros = symmetric.zeros((3, mesh.size), float, P(None, "x"))
        assert_shards(zeros + 1, np.float32(1))


def rounds_leave_the_heap_flat(mesh):
    sizes = random.Random(0)

    def churn(rounds):
        for _ in range(rounds):
            symmetric.empty((mesh.size, sizes.randrange(1 << 20)), np.uint8, split(mesh))

    churn(10)
    before, registrations = jax_ext.memory_stats(), _native.counters()["registrations"]
    churn(10_000)
    after = jax_ext.memory_stats()
    assert after["bytes_in_use"] <= before["bytes_in_use"]
    assert (after["bytes_held"], after["windows"]) == (before["bytes_held"], before["windows"])
    assert _native.counters()["registrations"] == registrations


def heap_grows_and_sheds(mesh):
    shards, step = len(mesh.local_devices), 24 << 20
    held, in_use = stat("bytes_held"), stat("bytes_in_use")
    arrays = [symmetric.empty((mesh.size, step), np.uint8, split(mesh)) for _ in range(3)]
    eventually(lambda: 3 * shards * step <= stat("bytes_in_use") <= in_use + 3 * shards * step)
    del arrays
    eventually(lambda: stat("bytes_in_use") <= in_use)
    for count in range(4, 9):
        symmetric.empty((mesh.size, count * step), np.uint8, split(mesh))
        eventually(lambda: stat("bytes_in_use") <= in_use)
    assert stat("bytes_held") <= held + shards * 8 * step


def processes_free_at_different_times(mesh):
    sizes, whims, kept = random.Random(0), random.Random(jax.process_index()), []
    for seed in range(100):
        values = whole_numbers(seed, (mesh.size, sizes.randrange(1, 50_000)), np.int32)
        kept.append((symmetric.put(sharded(mesh, values)), values))
        if whims.random() < 0.3:
            assert_shards(*zip(*kept, strict=True))
            kept = whims.sample(kept, len(kept) // 3)
            time.sleep(whims.random() / 200)


def outside_writes_show_on_the_host(mesh):
    """As those of PyTorch or of a peer. In one process, where the whole array can be read."""
    array = symmetric.zeros((mesh.size, 4), np.int32, split(mesh))
    shards = [shard.data for shard in array.addressable_shards]
    for value in range(3):
        source = np.full(4, value, np.int32)
        for shard, address in zip(shards, addresses(array), strict=True):
            _native.fill(views.ordinal(shard.device), address, source.ctypes.data, source.nbytes)
        for x in (array, *shards):
            assert (np.asarray(x) == value).all() and (jax.device_get(x) == value).all()


def no_room_is_an_error(mesh):
    with pytest.raises(MemoryError, match=r"no room.*XLA_CLIENT_MEM_FRACTION"):
        symmetric.empty((mesh.size, 1 << 50), np.uint8, split(mesh))
    assert_shards(symmetric.zeros(mesh.size, np.int32, split(mesh)), np.int32(0))


def different_requests_are_an_error(mesh):
    last = jax.process_index() == jax.process_count() - 1
    for count, dtype in [(64 + last, np.int32), (64, np.float32 if last else np.int32)]:
        with pytest.raises(ValueError, match=r"different sizes, shapes or dtypes \(256 and 2"):
            symmetric.zeros((mesh.size, count), dtype, split(mesh))
        assert_shards(symmetric.zeros(mesh.size, np.int32, split(mesh)), np.int32(0))
    with pytest.raises(ValueError, match="divi" if last else "cannot be made"):
        symmetric.zeros(mesh.size + last, np.int32, split(mesh))
    assert_shards(symmetric.zeros(mesh.size, np.int32, split(mesh)), np.int32(0))


CASES = [
    every_dtype_keeps_its_bits,
    odd_shapes,
    rounds_leave_the_heap_flat,
    heap_grows_and_sheds,
    processes_free_at_different_times,
    no_room_is_an_error,
]

SOURCE = """
#include <jax_ext/collective.cuh>
using namespace jax_ext;

// Adds the previous rank's `table` to the next rank's `totals`, and reports our two addresses.
__global__ void accumulate(const __grid_constant__ Team team, Shared<int> totals,
                           Shared<const int> table, unsigned* places) {
  team.sync();
  totals.on((team.rank + 1) % team.size)[threadIdx.x] +=
      table.on((team.rank + team.size - 1) % team.size)[threadIdx.x];
  reinterpret_cast<const int**>(places)[0] = totals.on(team.rank);
  reinterpret_cast<const int**>(places)[1] = table.on(team.rank);
  team.sync();
}
"""


@jax_ext.kernel(SOURCE)
def accumulate(totals, table, *, axis="x"):
    places = Buffer((1, 4), np.uint32)
    args = [Team(axis), Shared(totals, symmetric=True), Shared(table, symmetric=True), places]
    return Launch(args=args, outputs=(totals, places), grid=1, block=totals.size)


def jitted(mesh, body, *, donate=0, spec=EACH, **options):
    mapped = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(mapped, donate_argnums=donate, **options)


def operands(mesh, spec=EACH):
    """Zeroed totals, a table, and what one step of `accumulate` adds."""
    table = whole_numbers(0, (mesh.size, 64), np.int32)
    totals = symmetric.zeros(table.shape, np.int32, jax.NamedSharding(mesh, spec))
    return totals, symmetric.put(sharded(mesh, table, spec)), np.roll(table, 2, 0)


def assert_no_copy_of(shape, compiled):
    text = re.sub(r'cubin = "[^"]*"', "", compiled.as_text())
    assert "custom-call(" in text, text
    assert not re.search(rf"= \(?{re.escape(shape)}.* (copy|copy-start|fusion)\(", text), text


def donated_steps_keep_the_address(mesh, steps=1000):
    totals, table, gain = operands(mesh)
    places = [addresses(totals), addresses(table)]
    registrations = _native.counters()["registrations"]
    step = jitted(mesh, accumulate).lower(totals, table).compile()
    assert_no_copy_of("s32[1,64]", step)
    for _ in range(steps):
        totals, seen = step(totals, table)
        assert addresses(totals) == places[0]
    rows = np.concatenate([shard.data for shard in seen.addressable_shards])
    assert rows.view(np.uint64).T.tolist() == places
    assert_shards(totals, steps * gain)
    assert _native.counters()["registrations"] == registrations


def loops_and_graphs_keep_the_address(mesh):
    def loop(totals, table):
        return jax.lax.fori_loop(0, 3, lambda _, carry: accumulate(carry, table)[0], totals)

    totals, table, gain = operands(mesh)
    place, captured = addresses(totals), _native.counters()["captured_calls"]
    in_graphs = jitted(mesh, loop, compiler_options=IN_GRAPHS)
    step = in_graphs.lower(totals, table).compile()
    assert_no_copy_of("s32[1,64]", step)
    for _ in range(4):
        totals = step(totals, table)
    assert_shards(totals, 12 * gain)
    assert addresses(totals) == place and _native.counters()["captured_calls"] > captured


def moved_arrays_are_an_error(mesh):
    totals, table, gain = operands(mesh)
    ordinary = sharded(mesh, gain)
    for run, operand in [
        (jitted(mesh, accumulate, donate=()), table),
        (jitted(mesh, lambda x, y: accumulate(x, y + 1)), table),
        (jitted(mesh, accumulate), ordinary),
    ]:
        with pytest.raises(Exception, match=r"'accumulate': .* not in the symmetric heap.*donate"):
            jax.block_until_ready(run(operands(mesh)[0], operand))
    assert_shards(jitted(mesh, accumulate)(totals, table)[0], gain)


def swapped_results_keep_their_memory(mesh):
    def swap(first, second, table):
        return accumulate(second, table)[0], accumulate(first, table)[0]

    def swap_in_a_loop(first, second, table):
        def step(_, pair):
            return swap(*pair, table)[::-1]

        return jax.lax.fori_loop(0, 1, step, (first, second))[::-1]

    for body in (swap, swap_in_a_loop):
        first, table, gain = operands(mesh)
        second = symmetric.put(table)
        places = addresses(second), addresses(first)
        got = jitted(mesh, body, donate=(0, 1))(first, second, table)
        assert_shards(got, [whole_numbers(0, gain.shape, np.int32) + gain, gain])
        assert tuple(map(addresses, got)) == places
    assert (
        tuple(map(addresses, jax.jit(lambda *xs: xs[::-1], donate_argnums=(0, 1))(*got)))
        == places[::-1]
    )


def tensor_maps_take_them(mesh):
    @jax_ext.kernel(halo_exchange.SOURCE)
    def exchange_halos(grid):
        strips = Shared(jax_ext.TensorMap(grid, (1, 256)), symmetric=True)
        args = [Team("x"), strips, 3]
        return Launch(args=args, outputs=grid, grid=1, block=32, constants={"STRIP": 256})

    want = whole_numbers(0, (mesh.size, 4, 256), np.float32)
    grid = symmetric.put(sharded(mesh, want.reshape(-1, 256)))
    want[:, 0], want[:, 3] = np.roll(want[:, 2], 1, 0), np.roll(want[:, 1], -1, 0)
    place, grid = addresses(grid), jitted(mesh, exchange_halos)(grid)
    assert_shards(grid, want.reshape(-1, 256))
    assert addresses(grid) == place


def built_ins_take_them(mesh):
    values = whole_numbers(0, (mesh.size, mesh.size, 1 << 20), np.float32)
    x, want = symmetric.put(sharded(mesh, values)), values.sum(0)
    assert_shards(jitted(mesh, sum_over_x, donate=())(x), want)
    with jax_ext.collective_tuning(symmetric=True):
        scatter = jitted(mesh, lambda x: jax_ext.psum_scatter(x[0], "x")[None], donate=())
        assert_shards(scatter(x), want)
        total = jitted(mesh, sum_over_x).lower(x).compile()
    assert_no_copy_of(f"f32[1,{mesh.size},{1 << 20}]", total)
    place, x = addresses(x), total(x)
    assert_shards(x, want)
    assert addresses(x) == place


def many_segments_keep_their_windows(mesh):
    """More than the 32 that XLA's memory may have."""
    shape = (mesh.size, 257 << 20)
    fillers = [symmetric.empty(shape, np.uint8, split(mesh)) for _ in range(34)]
    donated_steps_keep_the_address(mesh, steps=3)
    windows, fillers = stat("windows"), fillers[:0]
    eventually(lambda: stat("bytes_in_use") < 1 << 20)
    symmetric.empty((mesh.size, 300 << 20), np.uint8, split(mesh))
    shards = len(mesh.local_devices)
    assert stat("windows") < 8 * shards < 34 * shards < windows
    assert stat("bytes_held") < shards << 30


def one_axis_of_a_grid(mesh):
    grid, spec = jax.sharding.Mesh(mesh.devices.reshape(2, -1), ("y", "x")), P(("y", "x"))
    totals, table, gain = operands(grid, spec)
    step = jitted(grid, lambda x, y: accumulate(x, y, axis="y")[0], spec=spec)
    totals, registrations = step(totals, table), _native.counters()["registrations"]
    assert_shards(step(totals, table), 2 * np.roll(gain, -2, 0))
    assert _native.counters()["registrations"] == registrations


KERNEL_CASES = [
    donated_steps_keep_the_address,
    loops_and_graphs_keep_the_address,
    moved_arrays_are_an_error,
    swapped_results_keep_their_memory,
    tensor_maps_take_them,
]
