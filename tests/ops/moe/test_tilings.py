"""Every tiling of the kernels that gather, with more tiles than blocks."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from support.arrays import assert_equal, whole_numbers
from support.kernels import disassemble, lower_for_gpu, spills

from jax_ext import moe
from jax_ext._gemm import gathered
from jax_ext._gemm.config import Problem, Tiling
from jax_ext._gemm.group_table import make_table
from jax_ext._gemm.search import whole_tilings
from jax_ext._kernel import lowering
from jax_ext._ops.ragged_dot.weight_gradient import GATHERING_TILES, Outer
from jax_ext._testing.cases.ragged_dot import grouped_outer
from ops.moe.layers import Size, assert_near, expected, ours, run, seeded, stored, with_gradients
from ops.ragged_dot.test_tilings import name

ROW_TILINGS = [Tiling(128, n, blocks) for n in (128, 256) for blocks in (1, 2)]
OUTER_TILINGS = list(whole_tilings(Problem(4096, 4096, 4096), *GATHERING_TILES))


@pytest.fixture
def gathering_with(monkeypatch):
    jax.clear_caches()
    yield lambda tiling: monkeypatch.setattr(gathered, "choose_gathered_tiling", lambda *_: tiling)
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ROW_TILINGS, ids=name)
@pytest.mark.parametrize("hidden", [56, 1224])
def test_rows(gathering_with, tiling, hidden):
    gathering_with(tiling)
    sizes = [0, 1, 31, 33, 64, 65, 100, 150, 200, 257, 330, 390, 448, 513, 1100, 3318]
    arrays, ids, dy = seeded(Size(sum(sizes) // 4, hidden, 712, len(sizes), 4))
    ids = (
        np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes)).reshape(ids.shape)
    )
    assert_near(run(arrays, np.int32(ids), dy), expected(arrays, ids, dy))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "transposes"), list(itertools.product(OUTER_TILINGS, [False, True])), ids=str
)
def test_outer(tiling, transposes):
    rng, (tokens, m, n, groups) = np.random.default_rng(0), (1300, 328, 280, 20)
    a, b = whole_numbers(rng, (tokens, m)), whole_numbers(rng, (2 * tokens, 2, n))
    order = moe.sort(np.minimum(rng.geometric(0.35, (tokens, 2)), 25) - 2, groups)
    options = {"gathers": True, "parts": 2, "transposes": transposes, "tiling": tiling}
    how = Outer.of((len(b), m, n), groups, groups, a.dtype, **options)
    got = how.run(
        gathered.Rows(a, order.choices), b, make_table([order.group_sizes], request=how.table)
    )
    for part in range(2):
        want = grouped_outer(a[order.choices // 2], b[:, part], order.group_sizes.tolist())
        assert_equal(got[part], (want.mT if transposes else want).astype(a.dtype))


@pytest.mark.parametrize("is_gpt_oss", [False, True])
def test_the_products_neither_spill_nor_serialise(plans, is_gpt_oss):
    arrays, ids, dy = seeded(Size(4096, 512, 512, 4, 2), biases=is_gpt_oss)
    options = {"interleaved": True, "activation": "clamped_swiglu"} if is_gpt_oss else {}
    arrays = stored(arrays, "interleaved" if is_gpt_oss else "separate")
    jax.clear_caches()
    lower_for_gpu(functools.partial(with_gradients, ours, **options), arrays, ids, dy)
    gathering = [x for x in plans if re.search("GEMM_GATHERS (1|true)", x.prelude)]
    assert len(gathering) == 4 + is_gpt_oss
    for plan in gathering:
        code = disassemble(lowering.build(plan).cubin)
        # ptxas waits after every instruction when it serialises them. An idle warpgroup only waits.
        assert not spills(code) and code.count("GMMA.") >= 2 * code.count("WARPGROUP.DEPBAR") > 0
