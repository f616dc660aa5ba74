"""The fused operations for the stress run, with their memory before and after: see stress.cu."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from ops.collectives.cases import ALGORITHMS
from ops.ragged_all_to_all.cases import random_slices
from support.arrays import whole_numbers

import jax_ext
from jax_ext import _native
from jax_ext._testing import threads
from jax_ext._testing.cases.collective_matmul import (
    expect_gathered,
    expect_scattered,
    gather,
    scatter,
)
from jax_ext._testing.cases.psum_rms_norm import expect_norm, norm
from jax_ext._testing.cases.ragged_all_to_all import expect_fetched, expect_sent, send
from jax_ext._testing.check import BF16


class Recording(NamedTuple):
    attributes: _native.Attributes
    images: np.ndarray  # [rank][variant][before, after][word]
    bounds: tuple[int, int, int]  # `compared_from`, `compared_to` and `rounded_to`
    places: list[int]  # Of the call's operands and results, in words.


def _words(x):
    """One row a rank, in whole lines of 256 bytes."""
    words = np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint16)
    return np.pad(words, [(0, 0), (0, -words.shape[1] % 128)], constant_values=0xFFFF)


def _record(function, variants, *, scratch=0, order=None, rounded=0, updated=None):
    """A variant is a list of operands and one of results. The first `rounded` results are inexact.

    `order` lists the call's buffers among those, and `updated` is the operand that the first result
    starts as.
    """
    images = []
    for operands, results in variants:
        inputs, outputs = ([_words(x) for x in arrays] for arrays in (operands, results))
        spare = np.full((len(inputs[0]), scratch), 0xFFFF, np.uint16)
        poison = [np.full_like(y, 0xFFFF) for y in outputs]
        poison[0] = poison[0] if updated is None else inputs[updated]
        images.append([np.hstack([*inputs, *middle, spare]) for middle in (poison, outputs)])
    starts = list(itertools.accumulate((x.shape[1] for x in [*inputs, *outputs]), initial=0))
    return Recording(
        threads.lower(function, len(operands[0]), *(x[0] for x in operands)),
        np.ascontiguousarray(np.moveaxis(images, 2, 0)),
        (starts[len(inputs)], starts[-1], starts[len(inputs) + rounded]),
        starts if order is None else [starts[at] for at in order],
    )


def _operands(ranks, *shapes):
    return [
        [whole_numbers([variant, at], (ranks, *shape)) for at, shape in enumerate(shapes)]
        for variant in range(2)
    ]


def _products(ranks, m, n, k):
    yield _record(
        gather,
        [(pair, [expect_gathered(*pair)]) for pair in _operands(ranks, (m, k), (k, n))],
        scratch=ranks * m * k,
    )
    yield _record(
        scatter,
        [(pair, [expect_scattered(*pair)]) for pair in _operands(ranks, (ranks * m, k), (k, n))],
        scratch=ranks * m * n,
    )


def _norm(ranks, rows, width):
    operands = _operands(ranks, (rows, width), (rows, width), (width,))
    variants = [(arrays, expect_norm(*arrays)) for arrays in operands]
    return _record(norm, variants, order=[0, 1, 2, 3, 4, 0], rounded=1)


def _ragged(ranks, rows, width):
    def send_stacked(operand, output, slices):
        return send(operand, output, *slices)

    def fetch(source, slices):
        operand = jax.ShapeDtypeStruct((rows, width), BF16)
        return jax.linear_transpose(lambda x: send(x, 0 * source, *slices), operand)(source)

    drawn = [random_slices(seed, ranks, 2, rows, overlapping=bool(seed)) for seed in range(2)]
    operands = _operands(ranks, (rows, width), (max(room for _, room in drawn), width))
    # What follows the result must stay as it is.
    guard = np.full((ranks, 8 * width), 0xFFFF, np.uint16)
    sends, fetches = [], []
    for (x, output), (slices, _) in zip(operands, drawn, strict=True):
        stacked = slices.swapaxes(0, 1)
        sends.append(([x, output, stacked], [expect_sent(x, output, *slices), guard]))
        fetches.append(([output, stacked], [expect_fetched(output, rows, *slices), guard]))
    yield _record(send_stacked, sends, order=[0, 3, 2, 3], updated=1)
    yield _record(fetch, fetches)


def fused_recordings(ranks):
    found = []
    # With few blocks, each has several tiles and a shard several K chunks.
    for budget, shape in [(threads.BLOCKS, (40, 136, 72)), (3, (136, 264, 640))]:
        with jax_ext.collective_tuning(max_multiprocessors=budget):
            found += [*_products(ranks, *shape), *_ragged(ranks, *shape[:2])]
    for settings, shape in itertools.product(ALGORITHMS, [(1, 4096), (19, 1000)]):
        with jax_ext.collective_tuning(max_multiprocessors=threads.BLOCKS, **settings):
            found.append(_norm(ranks, *shape))
    return found
