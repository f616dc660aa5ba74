"""Checks of psum that hold for any devices, in one process or several. Each takes a 1-D mesh."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh
from support import assert_equal, whole_numbers

from jax_ext import psum

EACH = P("x")


def sharded(mesh, array, spec=EACH):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def per_rank(mesh, body, spec=EACH, **options):
    """Jits `body`, which takes and returns one rank's values. They are stacked outside."""

    def unstacked(*blocks):
        results = body(*jax.tree.map(lambda block: block[0], blocks))
        return jax.tree.map(lambda result: jnp.asarray(result)[None], results)

    run = jax.jit(jax.shard_map(unstacked, mesh=mesh, in_specs=spec, out_specs=spec, **options))
    return lambda *arrays: run(*jax.tree.map(lambda x: sharded(mesh, x, spec), arrays))


def assert_shards(got, want):
    """`want` broadcasts to each result. Checks the shards that this process holds."""
    for result, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        for shard in result.addressable_shards:
            assert_equal(shard.data, np.broadcast_to(wanted, result.shape)[shard.index])


def sum_over_x(x):
    return psum(x, "x")


def sizes_and_dtypes(mesh):
    shapes = [(), (1,), (7,), (3, 1001), (1_000_003,)]
    dtypes = ["float32", "bfloat16", "float16", "int32", "uint32"]
    tree = {
        f"{shape} {dtype}": abs(whole_numbers(seed, (mesh.size, *shape), np.int8, 9)).astype(dtype)
        for seed, shape in enumerate(shapes)
        for dtype in dtypes
    }
    want = {name: np.float64(x).sum(0).astype(x.dtype) for name, x in tree.items()}
    assert_shards(per_rank(mesh, sum_over_x)(tree), want)


def empty_arrays(mesh):
    # Summed again, because JAX 0.11.2 can crash on a shard_map that returns an empty array.
    run = per_rank(mesh, lambda x: psum(x[:0], "x").sum(0))
    assert_shards(run(np.ones((mesh.size, 2, 3), np.float32)), np.float32(0))


def bools_count_and_integers_wrap(mesh):
    inputs = np.ones((mesh.size, 3), bool), np.full((mesh.size, 3), 2**31 - 1, np.int32)
    got = per_rank(mesh, sum_over_x)(inputs)
    assert_shards(got, [x.sum(0, dtype=np.int32) for x in inputs])


def halves_are_summed_in_float32(mesh):
    x = np.ones((mesh.size, 100), jnp.bfloat16)
    x[0] = 256  # In bfloat16, adding ones to this one at a time changes nothing.
    assert_shards(per_rank(mesh, sum_over_x)(x), np.float32(x).sum(0).astype(x.dtype))


def independent_calls(mesh):
    ranks = np.arange(1, mesh.size + 1, dtype=np.float32)
    got = per_rank(mesh, lambda x: (psum(x, "x"), psum(10 * x, "x"), lax.psum(x, "x"), x))(ranks)
    assert_shards(got, [ranks.sum(), 10 * ranks.sum(), ranks.sum(), ranks])


def repeated_calls(mesh):
    run = per_rank(mesh, sum_over_x)
    for i in range(20):
        x = whole_numbers(i, (mesh.size, 5000), np.float32)
        assert_shards(run(x), x.sum(0))


def scan_and_vmap(mesh):
    def body(x):
        total, sums = lax.scan(lambda c, row: (c + psum(row, "x"), psum(c, "x")), jnp.zeros(33), x)
        return total, sums[1], jax.vmap(sum_over_x, 1)(x)

    x = whole_numbers(0, (mesh.size, 4, 33), np.float32)
    want = x.sum((0, 1)), mesh.size * x.sum(0)[0], x.sum(0).T
    assert_shards(per_rank(mesh, body)(x), want)


def derivatives_equal_those_of_lax(mesh):
    def derivatives(reduce):
        def loss(x):
            return (reduce(x * x, "x") * x).sum()

        return lambda x: (jax.grad(jax.checkpoint(loss))(x), jax.jvp(jax.grad(loss), (x,), (x,)))

    x = whole_numbers(0, (mesh.size, 9), np.float32)
    for check_vma in (True, False):
        got, want = (
            jax.block_until_ready(per_rank(mesh, derivatives(reduce), check_vma=check_vma)(x))
            for reduce in (psum, lax.psum)
        )
        assert_equal(*jax.tree.map(lambda x: x.addressable_data(0), (got, want)))


def permuted_devices(mesh):
    x = whole_numbers(0, (mesh.size, 50), np.float32)
    assert_shards(per_rank(Mesh(np.roll(mesh.devices, 1), "x"), sum_over_x)(x), x.sum(0))


def subgroups(mesh):
    if mesh.size % 2 or mesh.size < 4:
        return
    x = whole_numbers(0, (mesh.size, 50), np.float32)
    half = mesh.size // 2
    grid, blocks = Mesh(mesh.devices.reshape(2, half), ("a", "b")), x.reshape(2, half, 50)
    got = per_rank(
        grid, lambda x: [psum(x, axes) for axes in ("a", "b", ("b", "a"))], P(("a", "b"))
    )
    assert_shards(got(x), [np.tile(blocks.sum(0), (2, 1)), blocks.sum(1).repeat(half, 0), x.sum(0)])

    partly_manual = per_rank(grid, lambda x: psum(x, "a"), P("a"), axis_names={"a"})
    assert_shards(partly_manual(blocks), blocks.sum(0))

    groups = np.arange(mesh.size).reshape(2, half).T.tolist()
    grouped = per_rank(mesh, lambda x: psum(x, "x", axis_index_groups=groups), check_vma=False)
    assert_shards(grouped(x), np.tile(blocks.sum(0), (2, 1)))


CASES = [
    sizes_and_dtypes,
    empty_arrays,
    bools_count_and_integers_wrap,
    halves_are_summed_in_float32,
    independent_calls,
    repeated_calls,
    scan_and_vmap,
    derivatives_equal_those_of_lax,
    permuted_devices,
    subgroups,
]
