"""`linear_cross_entropy` on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.kernels import assert_pipelined, disassemble, kernels_in, lower_for_gpu, spills

import jax_ext
from jax_ext import linear_cross_entropy
from jax_ext._gemm.config import Tiling
from jax_ext._kernel import lowering
from jax_ext._ops.linear_cross_entropy import chunks, launch
from ops.linear_cross_entropy.heads import (
    ALL_OPTIONS,
    assert_near,
    check,
    expected,
    seeded,
    with_gradients,
)

BF16 = jnp.bfloat16
LLAMA = [
    jax.ShapeDtypeStruct(*x)
    for x in [((8192, 4096), BF16), ((4096, 128256), BF16), ((8192,), np.int32)]
]


def mean(x, w, labels, **options):
    return linear_cross_entropy(x, w, labels, **options).mean()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_ROOM_BYTES", 0)
    monkeypatch.setattr(chunks, "_LEAST_TOKENS", 256)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("seed", range(6))
def test_random_heads(platform, seed):
    random = np.random.default_rng(seed)
    sides = (int(random.integers(1, most)) for most in (600, 3000, 200))
    options = {name: x for name, x in ALL_OPTIONS.items() if seed == 0 or random.random() < 0.4}
    check(*sides, [BF16, jnp.float16][seed % 3 == 2], transposed=bool(seed % 2), **options)


@pytest.mark.parametrize("sides", [(1, 2, 1), (8, 1, 8)], ids=str)
def test_the_smallest(platform, sides):
    check(*sides)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tiling",
    [Tiling(128, 256, 2), Tiling(128, 160, 2, 2), Tiling(64, 192, split_k=3), Tiling(64, 16)],
    ids=str,
)
def test_tilings(monkeypatch, small_chunks, tiling):
    monkeypatch.setattr("jax_ext._gemm.dense.choose_tiling", lambda *_: tiling)
    check(768, 20_003, 392, **ALL_OPTIONS)
    check_rows_of_any_size(768, 20_003, 392)


@pytest.mark.parametrize(("tokens", "transposed"), [(700, True), (16_000, False), (16_000, True)])
def test_chunks_add_no_error(platform, small_chunks, tokens, transposed):
    """63 sums in bfloat16 would be off by 1%."""
    check(tokens, 333, 40, transposed=transposed)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_a_long_sum_keeps_small_terms(dtype):
    sums, term = (
        launch.added(dtype, True, jnp.float32([3, -3, 0, -np.inf, -np.nan]), 1),
        jnp.float32([1, 1, 0, 1, 1]) / 4096,
    )
    for _ in range(128):
        sums = launch.added(dtype, True, term, 1, *sums)
    want = [3 + 1 / 32, -3 + 1 / 32, 0, -np.inf, np.nan]
    np.testing.assert_array_equal(np.float32(sums[0]), want)


def test_float32():
    operands = seeded(50, 77, 24, np.float32)
    with jax.default_matmul_precision("highest"):
        got = jax.jit(with_gradients)(*operands)
    assert_near(got, expected(*operands), 1e-5)


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 1e-25), (BF16, 1e25), (jnp.float16, 1e-2)])
def test_unlikely_words_get_their_gradients(platform, dtype, scale):
    """Those of words that are no label are all far below the labels' own."""
    x, w, labels, g = seeded(256, 30_000, 64, dtype, spread=1)
    operands = 64 * x, w / 64, labels, scale * g
    _, _, got = jax.jit(with_gradients)(*operands)
    is_rare = ~np.isin(np.arange(30_000), labels)
    got, want = (np.float64(y)[:, is_rare] for y in (got, expected(*operands)[2]))
    assert np.linalg.norm(got - want) < 0.005 * np.linalg.norm(want)


def test_large_logits_and_certain_labels(platform):
    x, w, labels, g = seeded(128, 500, 64, spread=300)
    labels[::2] = (np.float32(x) @ np.float32(w)).argmax(1)[::2]
    got, want = jax.jit(with_gradients)(x, w, labels, g), expected(x, w, labels, g)
    np.testing.assert_allclose(got[0], want[0], 1e-5, 1e-3)
    assert_near((want[0], *got[1:]), want)


def check_rows_of_any_size(*sides, **options):
    """Logits lie around 0, far from it, or astride the limit of those stored as exponentials."""
    x, w, labels, g = seeded(*sides, spread=2)
    w[0], x[:, 0] = 1, np.resize([0, 0, -200, 0, 90, -45, -39, 35, 0, -10, 60], len(x))
    g *= np.resize([1, 1, 1e-30, 1, 1e-12], len(x))
    got = jax.jit(functools.partial(with_gradients, **options))(x, w, labels, g)
    want = expected(x, w, labels, g, **options)
    np.testing.assert_allclose(got[0], want[0], 1e-5, 1e-3)
    assert_near((want[0], *got[1:]), want)
    errors, sizes = (np.linalg.norm(y[:, 1:], axis=1) for y in (got[1] - want[1], want[1]))
    assert (errors <= 0.01 * sizes).all()


@pytest.mark.parametrize("z_loss", [0, 1e-3])
def test_rows_of_any_size(platform, z_loss):
    check_rows_of_any_size(300, 9001, 64, z_loss=z_loss)


def test_a_z_loss_that_cancels_the_softmax(platform):
    x, w, labels, g = seeded(8, 2, 8)
    w[0], x[:] = [1, 4], [-8, *[0] * 7]
    got = jax.jit(functools.partial(with_gradients, z_loss=1 / 16))(x, w, labels, g)
    assert_near(got, expected(x, w, labels, g, z_loss=1 / 16), 0.01)


def test_labels_out_of_range(platform):
    x, w, _, g = seeded(8, 50, 16)
    labels = np.array([3, 50, -1, 2**32 + 3, -100, 55, -100, 49])
    x[6], g[5] = np.nan, 0
    loss, dx, dw = with_gradients(x, w, labels, g)
    np.testing.assert_array_equal(np.isnan(loss), [0, 1, 1, 1, 0, 1, 0, 0])
    np.testing.assert_array_equal(np.isnan(dx).all(1), [0, 1, 1, 1, 0, 0, 0, 0])
    assert loss[4] == loss[6] == 0 and not dx[4:7].any() and np.isnan(dw).any()
    g[1:4] = 0
    assert np.isfinite(with_gradients(x, w, labels, g)[2]).all()


def test_which_label_is_ignored():
    x, w, *_ = seeded(3, 200, 8)
    run = functools.partial(linear_cross_entropy, x, w)
    assert (run(np.uint8([156, 0, 1])) > 0).all()  # 156 has the bits of -100.
    np.testing.assert_array_equal(run(np.int8([0, 1, 0]), ignore_index=0) == 0, [1, 0, 1])
    assert np.isnan(run(np.int8([-100, 1, 0]), ignore_index=None)[0])


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3)], ids=str)
def test_leading_dimensions(leading):
    x, w, labels, g = operands = seeded(int(np.prod(leading)), 20, 8)
    loss, dx, dw = with_gradients(
        x.reshape(*leading, 8), w, *(y.reshape(leading) for y in (labels, g))
    )
    assert loss.shape == leading
    assert_near((loss.ravel(), dx.reshape(x.shape), dw), expected(*operands))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f, (0, None, 0)),
        lambda f: lambda x, w, labels: jax.vmap(f)(x, jnp.stack([w, w]), labels),
        lambda f: lambda x, w, labels: jax.lax.map(lambda y: f(y[0], w, y[1]), (x, labels)),
        jax.checkpoint,
        lambda f: lambda x, w, labels: f(x, jax.lax.optimization_barrier(w.T).T, labels),
    ],
    ids=["vmap", "vmap of weights", "scan", "checkpoint", "a transpose"],
)
def test_transformations(platform, transform):
    x, w, *rest = operands = seeded(64, 100, 32)
    run = jax.jit(functools.partial(with_gradients, head=transform(linear_cross_entropy)))
    loss, dx, dw = run(x.reshape(2, 32, 32), w, *(y.reshape(2, 32) for y in rest))
    assert_near((loss.ravel(), dx.reshape(x.shape), dw), expected(*operands))


def products(function):
    calls = jax_ext.explain(function, *LLAMA)
    return sum(call.flops for call in calls) / (2 * 8192 * 4096 * 128256)


def test_products_that_are_made():
    def weighted(x, w, labels):
        mask = labels > 5
        return (jax.jit(linear_cross_entropy)(x, w, labels) * mask).sum() / mask.sum()

    def squared(*operands):
        return jnp.square(linear_cross_entropy(*operands)).sum()

    assert products(mean) == 1
    assert products(jax.value_and_grad(mean)) == 2
    for loss, count in [(mean, 3), (jax.jit(weighted), 3), (squared, 4)]:
        assert products(jax.value_and_grad(loss, (0, 1))) == count


def test_an_inner_jit_may_close_over_arrays():
    x, w, labels, weights = seeded(16, 30, 8)

    def loss(x, w):
        return linear_cross_entropy(x, w, labels) @ weights

    merged, apart = (jax.value_and_grad(f, (0, 1)) for f in (jax.jit(loss), loss))
    assert len(jax_ext.explain(merged, x, w)) == 1
    assert_near(
        jax.tree.leaves(jax.jit(merged)(x, w)), [*map(np.float64, jax.tree.leaves(apart(x, w)))]
    )


def test_a_loss_is_used_between_the_passes(capsys):
    x, w, labels, _ = seeded(16, 30, 8)

    def loss(x, w):
        first = linear_cross_entropy(x, w, labels)
        jax.debug.print("first {}", first.shape[0] + 0 * first[0], ordered=True)
        jax.debug.print("second", ordered=True)
        return (jax.lax.stop_gradient(first) * linear_cross_entropy(2 * x, w, labels) + first).sum()

    run = jax.value_and_grad(loss, (0, 1))
    got = jax.block_until_ready(jax.jit(run)(x, w))
    assert capsys.readouterr().out.split() == ["first", "16.0", "second"]
    want = run(x, w)
    assert_near([got[0], *got[1]], [*map(np.float64, [want[0], *want[1]])])


def test_a_tied_embedding_is_read_where_it_lies():
    x, labels = jax.ShapeDtypeStruct((8192, 768), BF16), LLAMA[2]
    step = jax.value_and_grad(lambda x, table, labels: mean(x, table.T, labels), (0, 1))
    text = lower_for_gpu(step, x, jax.ShapeDtypeStruct((50257, 768), BF16), labels)
    calls = [line for line in text.splitlines() if "custom_call" in line]
    assert "logits" in kernels_in(text) and not any("768x502" in line for line in calls)
    assert "stablehlo.pad" not in text


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["plain", "all options"])
def test_machine_code(plans, options):
    lower_for_gpu(jax.grad(functools.partial(mean, **options), (0, 1)), *LLAMA)
    codes = {disassemble(lowering.build(plan).cubin) for plan in plans}
    for code in codes:
        assert_pipelined(code) if "GMMA" in code else None
        assert not spills(code)
    assert sum("GMMA" in code for code in codes) >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("times", [1, 10])
def test_temporaries(times):
    x, w, labels = LLAMA
    many = [jax.ShapeDtypeStruct((times * 8192, *y.shape[1:]), y.dtype) for y in (x, labels)]
    step = jax.jit(jax.value_and_grad(mean, (0, 1))).lower(many[0], w, many[1]).compile()
    assert step.memory_analysis().temp_size_in_bytes < 1 << 30


X, W, LABELS, _ = seeded(4, 16, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": W.T}, r"\(H, V\).*check transposed"),
        ({"transposed": True}, r"\(V, H\).*check transposed"),
        ({"w": W[:, :0]}, "V above 0"),
        ({"labels": LABELS[:3]}, r"labels have shape \(3,\)"),
        ({"labels": np.float32(LABELS)}, "labels is float32; pass integers"),
        ({"x": np.int32(X), "w": np.int32(W)}, "pass floats"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5; pass a number from 0 to 1"),
        ({"z_loss": np.nan}, "z_loss is nan"),
        ({"z_loss": jnp.ones(())}, "known while tracing"),
        ({"soft_cap": 0}, "soft_cap is 0"),
        ({"ignore_index": 0.5}, "ignore_index takes integers"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear_cross_entropy(**{"x": X, "w": W, "labels": LABELS} | changes)


def test_an_axis_of_vmap_is_refused():
    with pytest.raises(ValueError, match="enclosing shard_map"):
        jax.vmap(lambda x: mean(x, W, LABELS, axis_name="v"), axis_name="v")(X[None])


def test_there_is_no_second_derivative():
    with pytest.raises(TypeError, match="only first derivatives"):
        jax.grad(lambda x: jax.grad(mean)(x, W, LABELS).sum())(X)
