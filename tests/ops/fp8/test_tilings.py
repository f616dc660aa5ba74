"""Each kernel with each of its tiles, on operands whose products are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, on_the_cpu, poisoned, whole_numbers
from support.grouped import exact_fp8, random_sizes
from support.kernels import assert_pipelined, machine_code

from jax_ext._gemm.config import Tiling
from jax_ext._ops.fp8.formats import Rows, Scaled
from jax_ext._ops.fp8.kernels import gate
from jax_ext._ops.fp8.kernels.matmul import multiply
from jax_ext._ops.fp8.kernels.steps import KernelSteps
from jax_ext._ops.fp8.kernels.tiles import CLUSTERS, DENSE_TILES, GRADIENT_TILES, TILES
from jax_ext._ops.fp8.kernels.weight_gradient import outer
from jax_ext._ops.fp8.reference import LaxSteps
from jax_ext._ops.moe.activation import programs
from jax_ext._testing.cases.fp8 import ROWS, WEIGHTS, dequantized
from jax_ext._testing.cases.ragged_dot import grouped_outer, grouped_product

BF16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
WHOLE = [Tiling(*tile, *cluster) for tile in TILES for cluster in CLUSTERS]
SHARED = [Tiling(*tile, split_k=3) for tile in TILES[::2]]
SHARED += [Tiling(*tile, 2, stream_k=24) for tile in TILES[:2]]
TILINGS = [(x, True) for x in WHOLE] + [(x, False) for x in WHOLE[::2] + SHARED]
NARROW = [
    Tiling(*tile, **way)
    for tile in DENSE_TILES[len(TILES) :]
    for way in ({}, {"cluster_n": 2}, {"split_k": 2})
]
NARROW += [Tiling(128, 64, 2), Tiling(128, 64, stream_k=96), Tiling(64, 32, stream_k=120)]


def each_tiling(tiles):
    return pytest.mark.parametrize(
        ("tiling", "grouped"),
        [pair for pair in TILINGS if pair[0][:2] in tiles],
        ids=lambda x: x.in_words if isinstance(x, Tiling) else x,
    )


def problem(tiling, grouped):
    """A dtype, the result's two sides and the contraction's, and a generator."""
    at = TILINGS.index((tiling, grouped))
    rng = np.random.default_rng(at)
    sides = rng.integers([130, 260, 300], [700, 900, 1500]).tolist()
    if tiling.stream_k:  # Its tiles must not overlap.
        sides = [512, 768, 1400]
    return [BF16, F32][at // 3 % 2], *sides, rng


@pytest.mark.gpu
@each_tiling(TILES)
def test_rows(tiling, grouped):
    dtype, m, n, k, rng = problem(tiling, grouped)
    sizes = random_sizes(rng, m, 9) if grouped else np.int32([m])
    x, w = exact_fp8(rng, (m, k), ROWS), exact_fp8(rng, (len(sizes), n, k), WEIGHTS)

    def run(x, w, groups):
        return multiply(Scaled(*x), [Scaled(*w)], Rows(groups), dtype, tiling)

    want = grouped_product(dequantized(*x, ROWS), dequantized(*w, WEIGHTS).mT, sizes)
    assert_equal(poisoned(run, x, w, [sizes] * grouped), want.astype(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("tiling", NARROW, ids=lambda x: x.in_words)
def test_narrow_tiles(tiling, dtype):
    def run(x, w):
        return multiply(Scaled(*x), [Scaled(*w)], Rows(), dtype, tiling)

    for m, n, k in [(512, 768, 1400), *[(5, 296, 1100), (91, 520, 300)] * (not tiling.stream_k)]:
        x, w = exact_fp8(m, (m, k), ROWS), exact_fp8(n, (1, n, k), WEIGHTS)
        want = dequantized(*x, ROWS) @ dequantized(*w, WEIGHTS)[0].T
        assert_equal(poisoned(run, x, w), want.astype(dtype))


@pytest.mark.gpu
@each_tiling(GRADIENT_TILES)
def test_weight_gradient(tiling, grouped):
    dtype, m, n, rows, rng = problem(tiling, grouped)
    sizes = random_sizes(rng, rows, 5) if grouped else np.int32([rows])
    # A scale changes with the feature and the block, but not within a block.
    ends = np.cumsum(sizes)
    group = np.searchsorted(ends[:-1], np.arange(rows), "right")
    block = group + (np.arange(rows) - (ends - sizes)[group]) // 128
    a, b = (
        whole_numbers(rng, (rows, side), F32) * 2 ** whole_numbers(rng, (20, side), F32, 2)[block]
        for side in (m, n)
    )
    want = grouped_outer(a, b, sizes)
    a[ends[-1] :] = b[ends[-1] :] = np.nan
    steps = KernelSteps(True, None, len(sizes))

    def run(a, b, groups):
        pair = (steps.quantize(x, Rows(groups), False, True)[1] for x in (a, b))
        return outer(*pair, groups, len(sizes), dtype, tiling)

    assert_equal(poisoned(run, a, b, [sizes] * grouped), want.astype(dtype))


def in_blocks(by_tokens, sizes):
    """The floats that the kernels' blocks of tokens stand for."""
    values = np.float32(by_tokens.values)
    with np.errstate(all="ignore"):
        blocks = values * np.float32(by_tokens.scales)[:, : values.shape[1], None]
    firsts = (np.cumsum(sizes) - sizes) // 128 + np.arange(len(sizes))
    rows = blocks.mT.reshape(-1, values.shape[1])
    return np.concatenate(
        [rows[128 * first :][:size] for first, size in zip(firsts, sizes, strict=True)]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", CLUSTERS, ids=str)
@pytest.mark.parametrize("grouped", [True, False])
def test_epilogues_have_the_bits_of_the_lax_route(cluster, grouped):
    rng = np.random.default_rng([*cluster, grouped])
    m, k, n = rng.integers([300, 130, 260], [900, 400, 700]).tolist()
    sizes = random_sizes(rng, m, 5) if grouped else np.int32([m])
    rows = Rows([sizes], rng.permutation(m).astype(np.int32)) if grouped else Rows()
    x, kept = (Scaled(*exact_fp8(rng, (m, side), ROWS)) for side in (k, n))
    ws = [Scaled(*exact_fp8(rng, (len(sizes), n, k), WEIGHTS)) for _ in range(2)]
    biases = [*whole_numbers(rng, (2, len(sizes), n), F32)] * grouped
    weights = 2 ** whole_numbers(rng, m, F32) if grouped else None
    # It is not zero past the last column, where the products are.
    activation, derivative = programs(lambda gate, up: (jax.nn.relu(gate) + 1) * (up + 2))

    def both(steps, x, ws, biases, kept, weights, tables):
        rows = Rows(*tables)
        forward = steps[0](x, ws, biases, rows, activation, True)
        pair = [kept, Scaled(kept.values[::-1], kept.scales)]
        return forward, steps[1](x, ws[0], pair, weights, rows, derivative, 2)

    how = {"power_of_two": True, "tiling": Tiling(128, 256, *cluster)}
    kernels = [functools.partial(f, **how) for f in (gate.gate, gate.gate_gradient)]
    plain, arrays = LaxSteps(True, None, len(sizes)), (x, ws, biases, kept, weights, rows[:2])
    got, (d_pair, d_weights, by_tokens) = jax.jit(functools.partial(both, kernels))(*arrays)
    want, backward = on_the_cpu(functools.partial(both, [plain.gate, plain.gate_gradient]), *arrays)

    def at(index, arrays):
        return jax.tree.map(lambda x: np.asarray(x)[index], arrays)

    held = np.arange(sizes.sum())
    chosen = rows.choices[held] if grouped else held
    assert_equal(at(held, [got[0], d_pair]), at(held, [want[0], backward[0]]))
    assert_equal(at(chosen, got[1:]), at(chosen, want[1:]))
    assert_equal([in_blocks(x, sizes) for x in by_tokens], at(held, backward[2]))
    if grouped:
        np.testing.assert_allclose(*at(chosen, [d_weights, backward[1]]), rtol=1e-5, atol=1)


@pytest.mark.parametrize(
    "tiling", [WHOLE[1], WHOLE[4], WHOLE[9], Tiling(128, 64)], ids=lambda x: x.in_words
)
def test_products_neither_spill_nor_serialise(tiling):
    x, w = exact_fp8(0, (512, 512), ROWS), exact_fp8(0, (1, 512, 512), WEIGHTS)

    def gradient(x):
        by_tokens = KernelSteps(False, None, 1).quantize(x, Rows(), False, True)[1]
        return outer(by_tokens, by_tokens, [], 1, F32, tiling)

    assert_pipelined(machine_code(lambda: multiply(Scaled(*x), [Scaled(*w)], Rows(), BF16, tiling)))
    if tiling[:2] in GRADIENT_TILES:
        assert_pipelined(machine_code(gradient, Scaled(*x)))
