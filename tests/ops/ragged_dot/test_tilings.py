"""Every tiling of the grouped kernels, on seeded shapes with ragged edges."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, poisoned, whole_numbers
from support.grouped import exact_fp8, random_sizes
from support.kernels import assert_pipelined, machine_code

import jax_ext
from jax_ext._gemm.config import Problem, Tiling
from jax_ext._gemm.search import whole_tilings
from jax_ext._gemm.transposed import RowTiling
from jax_ext._ops.gated_matmul import launch as gated
from jax_ext._ops.gated_matmul.reference import GatedParams
from jax_ext._ops.ragged_dot.launch import GroupedParams, multiply_rows
from jax_ext._ops.ragged_dot.weight_gradient import contract_rows
from jax_ext._testing.cases.fp8 import dequantized
from jax_ext._testing.cases.ragged_dot import grouped_outer, grouped_product

BF16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)

ROW_TILINGS = [RowTiling(*pair) for pair in itertools.product([64, 128, 256], [1, 2])]
OUTER_TILINGS = list(whole_tilings(Problem(4096, 4096, 4096)))


def name(tiling):
    return "-".join(map(str, tiling[:5]))


def problems(rng, groups=9):
    """Rows, K, N and sizes: with more tiles than blocks, of many steps and of one."""
    # An odd and an even number of blocks across, whether those have 64 columns or 128.
    for k, n in [(rng.integers(800, 1000), 1280), (rng.integers(1, 64), 1216)]:
        rows = int(rng.integers(4000, 5000))
        yield rows, int(k), n + int(rng.integers(1, 63)), random_sizes(rng, rows, groups)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ROW_TILINGS, ids=name)
@pytest.mark.parametrize(
    "params",
    [GroupedParams(BF16), GroupedParams(BF16, True), GroupedParams(F32)],
    ids=["nn", "nt", "f32"],
)
def test_rows(tiling, params):
    rng = np.random.default_rng(ROW_TILINGS.index(tiling))
    for rows, k, n, sizes in problems(rng):
        x, w = whole_numbers(rng, (rows, k)), whole_numbers(rng, (len(sizes), k, n))

        def run(x, w, sizes):
            return multiply_rows(x, w, [sizes], params, tiling)

        got = poisoned(run, x, w.mT if params.transpose_weights else w, sizes)
        assert_equal(got, grouped_product(x, w, sizes).astype(params.dtype))


@pytest.mark.gpu
def test_every_height_of_a_group():
    sizes = np.random.default_rng(0).permutation(300).astype(np.int32)
    x, w = whole_numbers(0, (sizes.sum(), 72)), whole_numbers(1, (300, 72, 256))
    got = multiply_rows(x, w, [sizes], GroupedParams(BF16), RowTiling(256, 2))
    assert_equal(got, grouped_product(x, w, sizes).astype(BF16))
    got = contract_rows(x, x, [sizes], 300)
    assert_equal(got, grouped_outer(x, x, sizes).astype(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ROW_TILINGS, ids=name)
@pytest.mark.parametrize("grouped", [True, False])
def test_gated(tiling, grouped):
    rng = np.random.default_rng(ROW_TILINGS.index(tiling))
    params = GatedParams(BF16, "relu", keep_factors=True)
    for rows, k, n, sizes in problems(rng, 9 if grouped else 1):
        x, ws = whole_numbers(rng, (rows, k)), whole_numbers(rng, (2, len(sizes), k, n))
        got = gated.with_kernel(x, *ws, *[sizes] * grouped, params=params, tiling=tiling)
        gate, up = (grouped_product(x, w, sizes if grouped else [rows]).astype(BF16) for w in ws)
        assert_equal(got, [np.maximum(gate, 0).astype(BF16) * up, gate, up])


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", OUTER_TILINGS, ids=name)
def test_outer(tiling):
    rng = np.random.default_rng(OUTER_TILINGS.index(tiling))
    rows, m, n = rng.integers((2000, 520, 520), (3000, 800, 800)).tolist()
    a, b = whole_numbers(rng, (rows, m)), whole_numbers(rng, (rows, n))
    sizes = random_sizes(rng, rows, 20)
    run = functools.partial(contract_rows, held=20, tiling=tiling)
    assert_equal(poisoned(run, a, b, [sizes]), grouped_outer(a, b, sizes).astype(BF16))
    if OUTER_TILINGS.index(tiling) % 3 == 0:
        wide = poisoned(functools.partial(run, dtype=F32), a, b, [sizes])
        assert_equal(wide, grouped_outer(a, b, sizes))


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_with_the_chosen_tilings(platform, seed):
    rng = np.random.default_rng(seed)
    rows, k, n, groups = np.exp(rng.uniform(0, np.log([3000, 600, 3000, 12]))).astype(int).tolist()
    sizes = random_sizes(rng, rows, groups)
    x, ws = whole_numbers(rng, (rows, k)), whole_numbers(rng, (2, groups, k, n))
    y, backward = jax.vjp(lambda w: jax_ext.ragged_dot(x, w, sizes), ws[0])
    dy = whole_numbers(rng, y.shape)
    assert_equal(y, grouped_product(x, ws[0], sizes).astype(BF16))
    assert_equal(backward(dy)[0], grouped_outer(x, dy, sizes).astype(BF16))

    gate, up = (np.float32(x) @ np.float32(ws[:, 0])).astype(BF16)
    got = poisoned(functools.partial(jax_ext.gated_matmul, activation="relu"), x, *ws[:, 0])
    assert_equal(got, np.maximum(gate, 0).astype(BF16) * up)

    a, b = exact_fp8(rng, (rows, k), (1, 128)), exact_fp8(rng, (n, k), (128, 128))
    want = dequantized(*a, (1, 128)) @ dequantized(*b, (128, 128)).T
    assert_equal(poisoned(jax_ext.fp8.matmul, a, b), want.astype(BF16))


X = jax.ShapeDtypeStruct((8192, 2048), BF16)
SIZES = jax.ShapeDtypeStruct((8,), np.int32)


@pytest.mark.parametrize(
    "params",
    [GroupedParams(BF16), GroupedParams(F32, True), GatedParams(BF16, "gelu", True)],
)
def test_rows_neither_spill_nor_serialise(params):
    def run(x, w, sizes):
        if isinstance(params, GatedParams):
            return gated.with_kernel(x, w, w, sizes, params=params, tiling=RowTiling(256, 2))
        return multiply_rows(x, w, [sizes], params, RowTiling(256, 2))

    assert_pipelined(machine_code(run, X, jax.ShapeDtypeStruct((8, 2048, 2048), BF16), SIZES))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_outer_neither_spills_nor_serialises(dtype):
    run = functools.partial(contract_rows, held=8, tiling=Tiling(128, 256, 2), dtype=dtype)
    assert_pipelined(machine_code(run, X, X, [SIZES]))
