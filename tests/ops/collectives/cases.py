"""Checks of the built-in collectives that hold for any devices. Each takes a 1-D mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh
from support.arrays import whole_numbers
from support.mesh import EACH, assert_shards, per_rank, sharded, sum_over_x

import jax_ext
from jax_ext import collective_tuning, psum
from jax_ext._testing.check import ring

ALGORITHMS = [{}, {"one_shot_bytes": 0}, {"push_bytes": 0}]
MAILBOX_SCRAMBLE = 0x9E3779B97F4A7C15


def by_each_algorithm(body):
    def run(*arrays):
        results = []
        for settings in ALGORITHMS:
            with collective_tuning(**settings):
                results.append(body(*arrays))
        return results

    return run


def simulated(body, *arrays):
    """What `body` gives with lax's collectives, when a vmap stands in for the devices."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        run = jax.jit(jax.vmap(functools.partial(body, lax), axis_name="x"))
        return jax.tree.map(np.asarray, run(*arrays))


def assert_like_lax(mesh, body, *arrays, **options):
    """`body` takes the module of the collectives, and one rank's arrays."""
    got = per_rank(mesh, by_each_algorithm(functools.partial(body, jax_ext)), **options)(*arrays)
    assert_shards(got, [simulated(body, *arrays)] * len(ALGORITHMS))


def whole_family(ops, x, axes="x", **groups):
    """`x` has a row for each rank."""
    return {
        "psum": ops.psum(x, axes, **groups),
        "all_gather": ops.all_gather(x, axes, **groups),
        "psum_scatter": ops.psum_scatter(x, axes, **groups),
        "all_to_all": ops.all_to_all(x, axes, 0, 0, **groups),
        **({} if groups else {"ppermute": ops.ppermute(x, axes, ring(len(x)))}),
    }


def every_algorithm(mesh):
    for count in (5, 3001):
        x = whole_numbers(count, (mesh.size, mesh.size, count), np.float32)
        assert_like_lax(mesh, whole_family, x)


def large_messages(mesh):
    x = whole_numbers(0, (mesh.size, mesh.size, 1_000_003 // mesh.size), jnp.bfloat16)
    assert_shards(
        per_rank(mesh, functools.partial(whole_family, jax_ext))(x), simulated(whole_family, x)
    )


def reductions_of_each_dtype(mesh):
    def body(ops, tree):
        extremes = [reduce(tree["bfloat16"], "x") for reduce in (ops.pmax, ops.pmin)]
        others = ops.pmax(tree["int32"], "x"), ops.pmin(tree["uint32"], "x")
        return ops.psum(tree, "x"), extremes, others, ops.pmean(mesh.size * tree["float32"], "x")

    shapes = {"float32": (), "bfloat16": (1001,), "float16": (3, 7), "int32": (2,), "uint32": (9,)}
    tree = {
        dtype: whole_numbers(seed, (mesh.size, *shape), np.int32, 9).astype(dtype)
        for seed, (dtype, shape) in enumerate(shapes.items())
    }
    got = per_rank(mesh, by_each_algorithm(functools.partial(body, jax_ext)))(tree)
    for results in got:
        want = simulated(body, tree)
        assert_shards(results[:-1], want[:-1])
        # XLA divides by multiplying, and rounds twice.
        np.testing.assert_allclose(results[-1].addressable_data(0), want[-1][:1], rtol=1e-6)


def every_tail_of_a_packet(mesh):
    dtypes = ["float16", "bfloat16"]
    xs = [whole_numbers(n, (mesh.size, n), dtypes[n % 2], 30) for n in range(9, 16)]
    want = [np.float32(x).sum(0).astype(x.dtype) for x in xs]
    assert_shards(per_rank(mesh, by_each_algorithm(sum_over_x))(xs), [want] * len(ALGORITHMS))


def any_axis_tiled_or_not(mesh):
    def body(ops, x):
        return [
            ops.all_gather(x, "x", axis=-1),
            ops.all_gather(x, "x", axis=1, tiled=True),
            ops.all_gather(x[0, 0, 0], "x"),
            ops.psum_scatter(x, "x", scatter_dimension=1),
            ops.psum_scatter(x, "x", scatter_dimension=2, tiled=True),
            ops.all_to_all(x, "x", 1, 0),
            ops.all_to_all(x, "x", 1, 2),
            ops.all_to_all(x, "x", 2, 0, tiled=True),
        ]

    x = whole_numbers(0, (mesh.size, 3, mesh.size, 2 * mesh.size), np.float32, 99)
    assert_shards(per_rank(mesh, functools.partial(body, jax_ext))(x), simulated(body, x))


def moves_keep_every_bit(mesh):
    size, random = mesh.size, np.random.default_rng(0)
    words = random.integers(2**64, size=(size, size, 12), dtype=np.uint64)
    # -0.0, NaNs with payloads, zeros, and what a mailbox turns into its mark for an empty slot.
    words[..., :8] = [0x8000000080000000, 0x7FA00001FFC12345, 0, 0, *[MAILBOX_SCRAMBLE] * 3, 1]
    words[..., 9] = MAILBOX_SCRAMBLE
    arrays = [
        words.view(np.float32),
        words.view(np.complex64),
        words.view(np.int8)[..., :-3],
        # XLA's CPU back end widens narrow floats to move them, which loses NaNs' payloads.
        *(
            words.view(dtype)
            if mesh.devices.flat[0].platform == "gpu"
            else words.astype(bool).astype(dtype)
            for dtype in (jnp.bfloat16, jnp.float8_e5m2)
        ),
        words % 2 == 0,
        (words[..., 1:] % 8).astype(jnp.int4),
    ]

    def body(xs):
        return [
            jax_ext.all_gather(xs, "x"),
            jax_ext.all_to_all(xs, "x", 0, 0),
            jax_ext.ppermute(xs[0], "x", ring(size)),
        ]

    want = [[x[None] for x in arrays], [x.swapaxes(0, 1) for x in arrays], np.roll(arrays[0], 1, 0)]
    for settings in ALGORITHMS[::2]:
        with collective_tuning(**settings):
            assert_shards(per_rank(mesh, body)(arrays), want, bits=True)


def partial_permutations(mesh):
    x = whole_numbers(0, (mesh.size, 700), np.float32)
    last = mesh.size - 1
    perms = [[(0, last)], [(last, last)], []]
    want = np.zeros((len(perms), *x.shape), x.dtype)
    want[0, last], want[1, last] = x[0], x[last]
    body = by_each_algorithm(lambda x: [jax_ext.ppermute(x, "x", perm) for perm in perms])
    assert_shards(per_rank(mesh, body)(x), [list(want)] * len(ALGORITHMS))


def empty_arrays(mesh):
    # Summed again, because JAX 0.11.2 can crash on a shard_map that returns an empty array.
    def body(x):
        results = whole_family(jax_ext, x[:, :0])
        assert results["all_gather"].shape == (mesh.size, mesh.size, 0)
        return [result.sum() for result in results.values()]

    assert_shards(
        per_rank(mesh, body)(np.ones((mesh.size, mesh.size, 3), "f")), [np.float32(0)] * 5
    )


def bools_count_and_integers_wrap(mesh):
    inputs = np.ones((mesh.size, 3), bool), np.full((mesh.size, 3), 2**31 - 1, np.int32)
    got = per_rank(mesh, sum_over_x)(inputs)
    assert_shards(got, [x.sum(0, dtype=np.int32) for x in inputs])


def halves_are_summed_in_float32(mesh):
    x = np.ones((mesh.size, mesh.size, 100), jnp.bfloat16)
    x[0] = 256  # In bfloat16, adding ones to this one at a time changes nothing.
    got = per_rank(mesh, lambda x: (psum(x, "x"), jax_ext.psum_scatter(x, "x")))(x)
    assert_shards(got, [np.float32(x).sum(0).astype(x.dtype)] * 2)


def means_whose_sums_overflow(mesh):
    def body(xs):
        return jax_ext.pmean(xs, "x"), jax.grad(lambda x: jax_ext.pmean(x, "x").sum())(xs[2])

    values = [np.float16(30_000), jnp.bfloat16(2.0**127), np.float32(2.0**127), np.int32(2**30)]
    xs = [np.full((mesh.size, 9), value) for value in values]
    for settings in ALGORITHMS:
        with collective_tuning(**settings):
            means, gradient = per_rank(mesh, body)(xs)
        for mean, x in zip(means, xs, strict=True):
            assert mean.dtype == (x.dtype if x.dtype.kind != "i" else np.float32)
            # XLA and NCCL divide by multiplying, and round twice.
            np.testing.assert_allclose(
                np.float64(mean.addressable_data(0)), np.float64(x[:1]), 3e-7
            )
        np.testing.assert_allclose(gradient.addressable_data(0), 1 / mesh.size, 3e-7)


def independent_calls(mesh):
    ranks = np.arange(1, mesh.size + 1, dtype=np.float32)
    body = by_each_algorithm(lambda x: (psum(x, "x"), psum(10 * x, "x"), lax.psum(x, "x"), x))
    want = [ranks.sum(), 10 * ranks.sum(), ranks.sum(), ranks]
    assert_shards(per_rank(mesh, body)(ranks), [want] * len(ALGORITHMS))


def control_flow_and_vmap(mesh):
    def body(ops, x):
        def step(carry, rows):
            return carry + ops.psum_scatter(rows, "x"), ops.all_gather(carry, "x")

        def vmap(function, axis, x):
            if ops is jax_ext:
                return jax.vmap(function, axis)(x)
            # lax.psum_scatter's own rule for vmap loses track of the axis.
            return lax.map(function, jnp.moveaxis(x, axis, 0))

        first = ops.psum(x[0, 0, 0], "x") > 0
        return (
            lax.scan(step, x[0, 0], x),
            [
                lax.cond(flag, lambda: ops.all_to_all(x[0], "x", 0, 0), lambda: x[1])
                for flag in (first, ~first)
            ],
            vmap(functools.partial(whole_family, ops), 2, x.swapaxes(0, 1)),
            vmap(functools.partial(whole_family, ops), 0, x),
        )

    assert_like_lax(mesh, body, whole_numbers(0, (mesh.size, 3, mesh.size, 32), np.float32))


def derivatives_equal_those_of_lax(mesh):
    def derivatives(ops):
        def loss(x):
            results = whole_family(ops, x * x)
            results["invariant"] = ops.all_gather(x, "x", to="invarying")
            return sum((result * x[0]).sum() for result in results.values())

        return lambda x: (jax.grad(jax.checkpoint(loss))(x), jax.jvp(jax.grad(loss), (x,), (x,)))

    x = whole_numbers(0, (mesh.size, mesh.size, 9), np.float32)
    for check_vma in (True, False):
        got, want = (
            jax.tree.map(
                lambda y: np.asarray(y.addressable_data(mesh.local_mesh.size - 1)),
                per_rank(mesh, derivatives(ops), check_vma=check_vma)(x),
            )
            for ops in (jax_ext, lax)
        )
        np.testing.assert_equal(got, want)


def without_jit(mesh):
    x = whole_numbers(0, (mesh.size, 6), np.float32)
    gather = jax.shard_map(
        lambda x: jax_ext.all_gather(x, "x", tiled=True), mesh=mesh, in_specs=EACH, out_specs=EACH
    )
    assert_shards(gather(sharded(mesh, x)), np.tile(x, (mesh.size, 1)))


def permuted_devices(mesh):
    x = whole_numbers(0, (mesh.size, mesh.size, 50), np.float32)
    assert_like_lax(Mesh(np.roll(mesh.devices, 1), "x"), whole_family, x)


def _in_groups(x, groups, permutes=True):
    """The whole family's results, if each row of `groups` were a mesh of its own."""
    parts = [simulated(whole_family, x[group]) for group in np.asarray(groups)]
    order = np.argsort(np.ravel(groups))
    results = jax.tree.map(lambda *ys: np.concatenate(ys)[order], *parts)
    return {name: y for name, y in results.items() if permutes or name != "ppermute"}


def subgroups(mesh):
    if mesh.size % 2 or mesh.size < 4:
        return
    x = whole_numbers(0, (mesh.size, mesh.size, 50), np.float32)
    half = mesh.size // 2
    grid, ids = (
        Mesh(mesh.devices.reshape(2, half), ("a", "b")),
        np.arange(mesh.size).reshape(2, half),
    )
    teams = [("a", ids.T), ("b", ids), (("b", "a"), ids.T.reshape(1, -1))]

    def body(x):
        return [whole_family(jax_ext, x[: groups.shape[1]], axes) for axes, groups in teams]

    got = per_rank(grid, body, P(("a", "b")))(x)
    assert_shards(got, [_in_groups(x[:, : groups.shape[1]], groups) for _, groups in teams])

    blocks = x[:2, :2]
    partly_manual = per_rank(
        grid, lambda x: whole_family(jax_ext, x, "a"), P("a"), axis_names={"a"}
    )
    assert_shards(partly_manual(blocks), simulated(whole_family, blocks))

    groups = ids.T[:, ::-1].tolist()
    body = functools.partial(whole_family, jax_ext, axis_index_groups=groups)
    got = per_rank(mesh, body, check_vma=False)(x[:, :2])
    assert_shards(got, _in_groups(x[:, :2], groups, permutes=False))


CASES = [
    every_algorithm,
    large_messages,
    reductions_of_each_dtype,
    every_tail_of_a_packet,
    any_axis_tiled_or_not,
    moves_keep_every_bit,
    partial_permutations,
    empty_arrays,
    bools_count_and_integers_wrap,
    halves_are_summed_in_float32,
    means_whose_sums_overflow,
    independent_calls,
    control_flow_and_vmap,
    derivatives_equal_those_of_lax,
    without_jit,
    permuted_devices,
    subgroups,
]


def nan_wins_an_extreme(mesh):
    """On a GPU only: lax's CPU collectives drop NaN or keep it, depending on its rank."""
    x = np.tile(np.float32([1, -np.inf, 0, -2]), (mesh.size, 1))
    x[-1] = [np.nan, np.inf, -0.0, -3]
    got = per_rank(mesh, lambda x: [reduce(x, "x") for reduce in (jax_ext.pmax, jax_ext.pmin)])(x)
    assert_shards(got, list(np.float32([[np.nan, np.inf, 0, -2], [np.nan, -np.inf, 0, -3]])))


def sums_have_the_bits_of_rank_order(mesh):
    """With our kernels only."""
    x = np.random.default_rng(0).normal(size=(mesh.size, 10_001)).astype(np.float32)
    got = per_rank(mesh, by_each_algorithm(sum_over_x))(x)
    assert_shards(got, [sum(x[1:], x[0])] * len(ALGORITHMS), bits=True)
