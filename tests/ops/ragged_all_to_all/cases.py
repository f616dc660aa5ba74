"""Checks of `ragged_all_to_all` on any devices, beside NumPy. Each takes a 1-D mesh."""

import jax
import numpy as np
import pytest
from jax import lax
from support.arrays import whole_numbers
from support.mesh import assert_shards, per_rank

from jax_ext._testing.cases.collectives import traded
from jax_ext._testing.cases.ragged_all_to_all import (
    expect_fetched,
    expect_sent,
    expect_sent_and_fetched,
    send,
    send_and_fetch,
)
from jax_ext._testing.check import BF16


def random_slices(seed, ranks, per_peer, rows, overlapping=False):
    """Skewed slices, some empty, with gaps and in no order; and the rows that a receiver needs."""
    random, count = np.random.default_rng(seed), ranks * per_peer
    odds = random.dirichlet(np.full(count, 0.3), ranks)
    sizes = np.stack([random.multinomial(rows * 3 // 4, p) for p in odds])

    def placed(sizes, slack):
        order = random.permutation(len(sizes))
        gaps = random.multinomial(slack, np.full(len(sizes), 1 / len(sizes)))
        return ((sizes[order] + gaps).cumsum() - sizes[order])[np.argsort(order)]

    here = np.stack([placed(mine, rows // 4) for mine in sizes])
    there = traded(np.stack([placed(arriving, 3) for arriving in traded(sizes)]))
    here = here % (rows // 4) if overlapping else here
    return np.int32([here, sizes, there, traded(sizes)]), int((there + sizes).max()) + 1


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

    arrays = operand, output, output, *slices
    assert_shards(per_rank(mesh, send_and_fetch)(*arrays), expect_sent_and_fetched(*arrays))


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
