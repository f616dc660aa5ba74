"""Checks of the fused operations that hold for any devices. Each takes a 1-D mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collective_cases import ALGORITHMS, by_each_algorithm
from fused_support import (
    BF16,
    expect_fetched,
    expect_gathered,
    expect_norm,
    expect_scattered,
    expect_sent,
    random_slices,
    traded,
)
from jax import P, lax
from jax.sharding import Mesh
from mesh_support import assert_shards, per_rank
from support import whole_numbers

import jax_ext
from jax_ext._ops.fused import product_kernels
from jax_ext._ops.fused.rules import peers_along
from jax_ext._ops.products.matmul_kernel import Form
from jax_ext._ops.products.matmul_tiling import Tiling


def gather(x, w, axes="x"):
    return jax_ext.all_gather_matmul(x, w, axes)


def scatter(x, w, axes="x"):
    return jax_ext.matmul_psum_scatter(x, w, axes)


def norm(x, residual, weight, axes="x"):
    return jax_ext.psum_rms_norm(x, residual, weight, axes, eps=0.5)


def send(operand, output, here, sizes, there, received, axes="x", **groups):
    return jax_ext.ragged_all_to_all(
        operand, output, here, sizes, there, received, axis_name=axes, **groups
    )


def plain_gather(x, w, axes="x"):
    return lax.all_gather(x, axes, tiled=True) @ w


def plain_scatter(x, w, axes="x"):
    return lax.psum_scatter(x @ w, axes, tiled=True)


def plain_norm(x, residual, weight, axes="x"):
    rows = lax.psum(x, axes) + residual
    return rows * lax.rsqrt(jnp.square(rows).mean(-1, keepdims=True) + 0.5) * weight, rows


def assert_close(got, want, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        for shard in a.addressable_shards:
            wanted = np.float64(np.asarray(b)[shard.index])
            limit = tolerance * (np.abs(wanted) + np.abs(wanted).mean())
            assert (np.abs(np.float64(shard.data) - wanted) <= limit).all()


def on_vmap_axis(body, *arrays):
    """In float32 on the CPU, with a vmap standing in for the devices."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        results = jax.jit(jax.vmap(body, axis_name="x"))(*jax.tree.map(np.float32, arrays))
        return jax.tree.map(np.asarray, results)


def products_of_any_shape(mesh):
    size = mesh.size
    for m, n, k, dtype in [(1, 5, 7, BF16), (300, 520, 1100, BF16), (130, 64, 72, np.float16)]:
        x, w = (whole_numbers(k, (size, *s), dtype) for s in [(size * m, k), (k, n)])
        got = per_rank(mesh, lambda x, w: (gather(x[: len(x) // size], w), scatter(x, w)))(x, w)
        assert_shards(got, [expect_gathered(x[:, :m], w), expect_scattered(x, w)])


def products_within_a_budget(mesh):
    x, w = (whole_numbers(0, (mesh.size, *s)) for s in [(mesh.size * 50, 4, 200), (200, 600)])
    for budget in (1, 5):
        with jax_ext.collective_tuning(max_multiprocessors=budget):
            got = per_rank(mesh, lambda x, w: (gather(x, w), scatter(x, w)))(x, w)
        assert_shards(got, [expect_gathered(x, w), expect_scattered(x, w)])


def products_have_the_bits_of_the_pair(mesh):
    def body(x, w):
        pairs = [
            jax_ext.matmul(jax_ext.all_gather(x, "x", tiled=True), w),
            jax_ext.psum_scatter(jax_ext.matmul(x, w), "x", tiled=True),
        ]
        return [(a == b).all() for a, b in zip([gather(x, w), scatter(x, w)], pairs, strict=True)]

    random, shapes = np.random.default_rng(0), [(mesh.size * 70, 64), (64, 200)]
    x, w = (random.normal(size=(mesh.size, *shape)).astype(BF16) for shape in shapes)
    assert_shards(per_rank(mesh, body)(x, w), [np.True_] * 2)


def _derivatives(function, *arrays):
    y, backward = jax.vjp(function, *arrays)
    cotangent = jax.tree.map(lambda y: jnp.sign(y) + (y == 0), y)
    return y, backward(cotangent), jax.jvp(function, arrays, arrays)[1]


def product_derivatives_equal_those_of_lax(mesh):
    def body(functions, x, w):
        return [_derivatives(function, x, w) for function in functions]

    shapes = [(mesh.size * 3, 24), (24, 10)]
    x, w = (whole_numbers(1, (mesh.size, *shape), limit=1) for shape in shapes)
    want = on_vmap_axis(functools.partial(body, [plain_gather, plain_scatter]), x, w)
    got = per_rank(mesh, functools.partial(body, [gather, scatter]))(x, w)
    assert_shards(got, jax.tree.map(lambda y: y.astype(BF16), want))


def norms_of_any_shape(mesh):
    for seed, (shape, dtypes) in enumerate(
        [
            ((1, 8192), [BF16] * 3),
            ((3, 5, 1003), [BF16, np.float32, np.float32]),
            ((70, 40), [np.float32, np.float16, BF16]),
            ((150, 2056), [np.float16] * 3),
        ]
    ):
        arrays = [
            whole_numbers(seed + at, (mesh.size, *side), dtype, 9)
            for at, (side, dtype) in enumerate(zip([shape, shape, shape[-1:]], dtypes, strict=True))
        ]
        normed, rows = expect_norm(*arrays, eps=0.5)
        first, *others = per_rank(mesh, by_each_algorithm(norm))(*arrays)
        assert first[0].dtype == normed.dtype
        assert_close(first[0], normed, 4 * jnp.finfo(normed.dtype).eps)
        assert_shards([first[1], *(other[1] for other in others)], [rows] * len(ALGORITHMS))
        for other in others:
            assert_close(other[0], normed, 4 * jnp.finfo(normed.dtype).eps)


def norm_derivatives_equal_those_of_lax(mesh):
    shapes = [(4, 64), (4, 64), (64,)]
    arrays = [whole_numbers(at, (mesh.size, *s), np.float32) + 0.1 for at, s in enumerate(shapes)]
    want = on_vmap_axis(functools.partial(_derivatives, plain_norm), *arrays)
    assert_close(per_rank(mesh, functools.partial(_derivatives, norm))(*arrays), want, 1e-4)


def ragged_rows_of_any_size(mesh):
    cases = [((), np.int8, 1), ((3,), BF16, 2), ((2, 33), np.float32, 40), ((2048,), BF16, 3)]
    cases.append(((), np.int32, 1100 // mesh.size))  # More slices than a block has threads.
    for seed, (row, dtype, per_peer) in enumerate(cases):
        slices, rows = random_slices(seed, mesh.size, per_peer, 200)
        arrays = [whole_numbers(n, (mesh.size, n, *row), dtype, 99) for n in (200, rows)]
        assert_shards(per_rank(mesh, send)(*arrays, *slices), expect_sent(*arrays, *slices))


def ragged_slices_that_are_empty_or_touch(mesh):
    """An empty slice may have any offsets. The others end where a neighbour or an array does."""
    size, huge = mesh.size, 2**31 - 1
    empty = [(-1, 0, 0), (0, 0, -huge - 1), (huge, 0, huge), (0, 0, 1)]
    slices = np.int32([[*empty, (6, 4, 4 * rank)] * size for rank in range(size)])
    slices = [*np.moveaxis(slices, 2, 0), traded(slices[..., 1])]
    operand, output = (whole_numbers(n, (size, n, 8), np.float32, 99) for n in (10, 4 * size))

    def body(operand, output, *slices):
        y, backward = jax.vjp(lambda x: send(x, output, *slices), operand)
        return y, backward(output)[0]

    want = expect_sent(operand, output, *slices), expect_fetched(output, 10, *slices)
    assert_shards(per_rank(mesh, body)(operand, output, *slices), want)


HUGE = 2**31 - 1
# The vector to change, its last entry on the last rank, and the error.
BAD_SLICES = [
    *((0, here, "outside operand") for here in (-1, 7, HUGE)),
    *((1, size, "negative size") for size in (-2, HUGE)),
    *((2, there, "outside operand") for there in (-1, HUGE)),
    (2, 1, "same row"),
    (3, 3, "recv_sizes differs"),
]


def send_bad_slices(size, vector, entry, per_peer=1):
    """The arguments of `send`, for each rank."""
    count = size * per_peer
    there = 4 * np.arange(count).reshape(size, 1, per_peer).repeat(size, 1).reshape(size, count)
    slices = np.int32([0 * there, 0 * there + 4, there, 0 * there + 4])
    slices[vector, -1, -1] = entry
    return [np.ones((size, rows, 8), np.float32) for rows in (10, 4 * count)] + list(slices)


def bad_slices_fail_on_every_rank(mesh):
    """On the route without a kernel, after which the devices can go on."""
    run = per_rank(mesh, lambda *arrays: lax.psum(send(*arrays), "x"))
    for vector, entry, words in BAD_SLICES:
        with pytest.raises(Exception, match=f"jax_ext.ragged_all_to_all: .*{words}"):
            jax.block_until_ready(run(*send_bad_slices(mesh.size, vector, entry)))
    assert_shards(run(*send_bad_slices(mesh.size, 0, 6)), np.float32(mesh.size))


def ragged_gradients_add_rows_that_were_sent_twice(mesh):
    def body(operand, output, cotangent, *slices):
        _, backward = jax.vjp(lambda *arrays: send(*arrays, *slices), operand, output)
        again = jax.linear_transpose(lambda g: backward(g)[0], cotangent)
        return *backward(cotangent), again(operand)[0]

    for overlapping, row, dtype in [(False, (70,), BF16), (True, (3,), np.float32)]:
        slices, rows = random_slices(0, mesh.size, 2, 90, overlapping)
        shapes = [(mesh.size, n, *row) for n in (90, rows, rows)]
        operand, output, g = (whole_numbers(at, shape, dtype) for at, shape in enumerate(shapes))
        want = [
            expect_fetched(g, 90, *slices),
            expect_sent(0 * operand, g, *slices),
            expect_sent(operand, 0 * output, *slices),
        ]
        assert_shards(per_rank(mesh, body)(operand, output, g, *slices), want)


def in_a_loop_and_under_vmap(mesh):
    def body(functions, x, w):
        gather, scatter, norm = functions

        def step(carry, _):
            y = scatter(jnp.sign(gather(carry, w)), w)
            return jnp.sign(norm(y, carry, w[0])[1]), None

        batched = jax.vmap(lambda x: lax.scan(step, x, length=3)[0], 1)(x)
        return batched, lax.map(lambda w: gather(x[:, 0], w), jnp.stack([w, -w]))

    x, w = (whole_numbers(2, (mesh.size, *shape), limit=1) for shape in [(5, 2, 16), (16, 16)])
    plain = [plain_gather, lambda x, w: _own_rows(lax.psum(x @ w, "x")), plain_norm]
    want = on_vmap_axis(functools.partial(body, plain), x, w)
    got = per_rank(mesh, functools.partial(body, [gather, scatter, norm]))(x, w)
    assert_shards(got, jax.tree.map(lambda y: y.astype(BF16), want))


def _own_rows(x):
    """lax.psum_scatter's own rule for vmap loses track of the axis."""
    return x.reshape(lax.axis_size("x"), -1, *x.shape[1:])[lax.axis_index("x")]


def one_axis_of_a_larger_mesh(mesh):
    if mesh.size != 4:
        return
    grid = Mesh(mesh.devices.reshape(2, 2), ("a", "b"))
    x, w = (whole_numbers(3, (4, *shape)) for shape in [(6, 16), (16, 8)])
    slices, rows = random_slices(0, 2, 1, 6)
    output = whole_numbers(4, (4, rows, 16))

    def body(x, w, output, *slices):
        new_residual = norm(x, x, w[:, 0], "a")[1]
        return gather(x, w, "a"), scatter(x, w, "a"), new_residual, send(x, output, *slices, "a")

    def in_group(x, w, output):
        sent = expect_sent(x, output, *slices)
        return expect_gathered(x, w), expect_scattered(x, w), x.sum(0) + x, sent

    groups = [in_group(x[b::2], w[b::2], output[b::2]) for b in range(2)]
    want = jax.tree.map(lambda *ys: np.stack(ys, 1).reshape(4, *ys[0].shape[1:]), *groups)
    spread = np.repeat(slices, 2, 1)
    assert_shards(per_rank(grid, body, P(("a", "b")))(x, w, output, *spread), want)
    in_groups = functools.partial(send, axis_index_groups=[[0, 2], [1, 3]])
    assert_shards(per_rank(mesh, in_groups)(x, output, *spread), want[-1])


MAIN_CASES = [products_of_any_shape, norms_of_any_shape, ragged_rows_of_any_size]
CASES = [
    *MAIN_CASES,
    products_within_a_budget,
    product_derivatives_equal_those_of_lax,
    norm_derivatives_equal_those_of_lax,
    ragged_slices_that_are_empty_or_touch,
    ragged_gradients_add_rows_that_were_sent_twice,
    in_a_loop_and_under_vmap,
    one_axis_of_a_larger_mesh,
]


def a_rows_norm_has_the_same_bits_in_any_batch(mesh):
    def body(x, residual, weight):
        results = [by_each_algorithm(norm)(x[:n], residual[:n], weight) for n in (1, 3, 40)]
        rows = jnp.stack([normed[0] for by_algorithm in results for normed, _ in by_algorithm])
        return (rows == rows[0]).all()

    random, shapes = np.random.default_rng(0), [(40, 2900), (40, 2900), (2900,)]
    arrays = [random.normal(size=(mesh.size, *shape)).astype(np.float32) for shape in shapes]
    assert_shards(per_rank(mesh, body)(*arrays), np.True_)


def products_in_every_kind_of_tiling(mesh):
    tilings = [Tiling(128, 256, 2, 1), Tiling(128, 224, 1, 2), Tiling(128, 160), Tiling(64, 192, 2)]

    def body(x, w):
        with jax_ext.collective_tuning(max_multiprocessors=6):
            peers = peers_along("test", "x", [x, w])
        results = []
        for tiling, transposed in zip(tilings, [False, True] * 2, strict=True):
            options = {
                "peers": peers,
                "form": Form(False, transposed, False, BF16),
                "tiling": tiling,
            }
            operands = x, w.T if transposed else w
            results += product_kernels.gather(*operands, keep_rows=True, **options)
            results += product_kernels.scatter(*operands, **options)
        return results

    x, w = (whole_numbers(0, (mesh.size, *s)) for s in [(mesh.size * 277, 1100), (1100, 700)])
    want = [expect_gathered(x, w), np.concatenate(x), expect_scattered(x, w)]
    assert_shards(per_rank(mesh, body)(x, w), want * len(tilings))


KERNEL_CASES = [
    products_in_every_kind_of_tiling,
    products_have_the_bits_of_the_pair,
    a_rows_norm_has_the_same_bits_in_any_batch,
]
