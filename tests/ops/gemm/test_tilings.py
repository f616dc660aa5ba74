"""Epilogues on tilings of each kind, with ragged edges, whether or not they would be chosen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gemm_epilogue import with_squares
from support.arrays import assert_equal, poisoned, whole_numbers
from support.grouped import random_sizes
from support.kernels import machine_code, spills

import jax_ext
from jax_ext._gemm.config import Tiling
from jax_ext._gemm.transposed import RowTiling
from jax_ext._ops.gemm import launch
from jax_ext._testing.cases.ragged_dot import grouped_product, spans

BF16 = jnp.bfloat16
TILINGS = [
    Tiling(128, 256, 2),
    Tiling(128, 224, 1, 2),
    Tiling(128, 160, 2, 2),
    Tiling(128, 64),
    Tiling(64, 256),
    Tiling(64, 192, split_k=3),
    Tiling(128, 256, split_k=2),
    Tiling(64, 16),
    Tiling(128, 32, 1, 2),
    Tiling(128, 208, 2),
    Tiling(64, 80, 2, 4),
]


@pytest.fixture
def tile_with(monkeypatch):
    def choose(tiling, held=2):
        monkeypatch.setattr("jax_ext._gemm.dense.choose_tiling", lambda *_: tiling)
        monkeypatch.setattr("jax_ext._gemm.transposed.choose_row_tiling", lambda *_: tiling)
        monkeypatch.setattr(launch, "_held_slots", lambda *_: held)
        jax.clear_caches()

    yield choose
    jax.clear_caches()


def epilogue(y, bias, scale, residual):
    return (y + bias) * scale + residual


def extras(rng, rows, columns, groups=()):
    shapes = [(*groups, 1, columns), (rows, 1), (rows, columns)]
    return [whole_numbers(rng, shape) for shape in shapes]


def check_dense(rng, m, n, k):
    a, b, rest = whole_numbers(rng, (m, k)), whole_numbers(rng, (k, n)), extras(rng, m, n)
    got = poisoned(functools.partial(jax_ext.gemm, epilogue=epilogue), a, b, *rest)
    assert_equal(got, epilogue(np.float32(a) @ np.float32(b), *map(np.float32, rest)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "held"), [*((x, 2) for x in TILINGS), (TILINGS[0], 1), (TILINGS[1], 0)], ids=str
)
def test_dense(tile_with, tiling, held):
    tile_with(tiling, held)
    rng = np.random.default_rng(TILINGS.index(tiling))
    for m, n, k in [(2531, 2443, 1000), (2300, 2600, 130), (41, 59, 200)]:
        check_dense(rng, m, n, k)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [Tiling(128, 256, 2), Tiling(64, 128)], ids=str)
def test_operands_too_wide_to_load_a_slot_ahead(tile_with, tiling):
    tile_with(tiling, 0)
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (2531, 300)), whole_numbers(rng, (300, 2443))
    rest = [whole_numbers(rng, (2531, 2443), np.float32) for _ in range(3)]
    got = poisoned(functools.partial(jax_ext.gemm, epilogue=epilogue), a, b, *rest)
    assert_equal(got, epilogue(np.float32(a) @ np.float32(b), *rest))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "sides"),
    [
        (Tiling(128, 256, 2, stream_k=66), (2560, 2560, 1000)),
        (Tiling(64, 128, stream_k=27), (150, 296, 1000)),
    ],
    ids=str,
)
def test_stream_k(tile_with, monkeypatch, tiling, sides):
    tile_with(tiling)
    monkeypatch.setattr(launch, "free_multiprocessors", lambda: 132)
    check_dense(np.random.default_rng(0), *sides)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tiling", [RowTiling(256, 2), RowTiling(128, 1), RowTiling(64, 2)], ids=str
)
def test_grouped(tile_with, tiling):
    tile_with(tiling)
    rng = np.random.default_rng(tiling.rows)
    for rows, k, n in [(4700, 900, 1301), (4700, 40, 1250)]:
        sizes = random_sizes(rng, rows, 9)
        x, w = whole_numbers(rng, (rows, k)), whole_numbers(rng, (9, k, n))
        bias, *rest = extras(rng, rows, n, [9])
        run = functools.partial(jax_ext.gemm, epilogue=epilogue, group_sizes=sizes)
        y, want = grouped_product(x, w, sizes), np.zeros((rows, n), np.float32)
        for group, at in enumerate(spans(sizes, rows)):
            want[at] = epilogue(y[at], *map(np.float32, [bias[group], *(z[at] for z in rest)]))
        assert_equal(poisoned(run, x, w, bias, *rest), want)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_a_row_reduction_sees_each_element_once(tile_with, tiling):
    tile_with(tiling)
    for m, n, k in [(2531, 2440, 200), (41, 56, 200)]:
        x, w = whole_numbers(m, (m, k), limit=1), whole_numbers(n, (k, n), limit=1)
        y, sums = with_squares(x, w)
        want = np.float32(x) @ np.float32(w)
        assert_equal([y, np.sum(np.asarray(sums), 0)], [want.astype(BF16), (want**2).sum(1)])


@pytest.mark.parametrize("stream_k", [0, 66])
def test_the_example_neither_spills_nor_serialises(tile_with, stream_k):
    tile_with(Tiling(128, 256, 2, stream_k=stream_k))
    code = machine_code(with_squares, *[jax.ShapeDtypeStruct((4096, 4096), BF16)] * 2)
    assert not spills(code)
    assert code.count("HGMMA.64x256x16") == 4 * code.count("WARPGROUP.ARRIVE") > 0


@pytest.mark.parametrize(
    ("a", "b", "dtype", "error", "message"),
    [
        ((2, 8, 8), (8, 8), BF16, TypeError, "each a matrix"),
        ((8, 8), (8, 8), np.float32, TypeError, "both must be bfloat16"),
        ((8, 16), (8, 16), BF16, TypeError, "K must be the same"),
        ((8, 8), (8, 12), BF16, ValueError, "multiples of 8.*pad them"),
        ((0, 8), (8, 8), BF16, ValueError, "no side 0"),
        ((2**31, 8), (8, 8), BF16, ValueError, r"sides below 2\*\*31"),
    ],
)
def test_bad_configs(a, b, dtype, error, message):
    with pytest.raises(error, match=message):
        jax_ext.GemmConfig(jax_ext.Buffer(a, dtype), jax_ext.Buffer(b, dtype))


def test_a_constant_cannot_replace_the_config():
    config = jax_ext.GemmConfig(*[jax_ext.Buffer((8, 8), BF16)] * 2)
    assert config.launch([], None, {"SCALE": 2}).constants["SCALE"] == 2
    with pytest.raises(ValueError, match=r"GEMM_TILE_M.*rename"):
        config.launch([], None, {"GEMM_TILE_M": 64})
