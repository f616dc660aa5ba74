"""`gated_mlp` and `moe.experts` in fp8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, on_the_cpu
from support.kernels import kernels_in, lower_for_gpu

import jax_ext
from jax_ext import fp8, moe
from ops.fp8.recipe import Recipe, assert_near, by_groups, step

# A value near a tie may round either way, and each product rounds again. fp8 itself is off by 0.07.
TOLERANCE = 0.02
mlp = functools.partial(jax_ext.gated_mlp, fp8=True)


def operands(m, k, n, groups=(), out=None):
    """x, the three weights and a cotangent."""
    rng = np.random.default_rng(0)
    shapes = [(*groups, k, n), (*groups, k, n), (*groups, n, out or k)]
    weights = [rng.standard_normal(shape, np.float32) * shape[-2] ** -0.5 for shape in shapes]
    x, dy = (rng.standard_normal((m, side), np.float32) for side in (k, out or k))
    return x, *weights, dy


def routing(tokens, experts, k):
    """With padding, and an expert that nobody chooses."""
    rng = np.random.default_rng(1)
    ids = rng.integers(-1, experts + 1, (tokens, k), np.int32)
    return np.where(ids == 1, 0, ids), rng.uniform(0.1, 1, ids.shape).astype(np.float32)


def expect_of_experts(ids, x, weights, w_gate, w_up, w_down, b_gate, b_up, b_down, dy):
    found = [np.zeros(y.shape) for y in (x, x, weights, w_gate, w_up, w_down, b_gate, b_up, b_down)]
    for e in range(len(w_down)):
        token, choice = np.nonzero(ids == e)
        weight, own = weights[token, choice, None], (w[e] for w in (w_gate, w_up, w_down))
        y, dx, *gradients, d_weight = Recipe().mlp(
            x[token], *own, dy[token], b_gate[e], b_up[e], weight
        )
        np.add.at(found[0], token, weight * (y + b_down[e]))
        np.add.at(found[1], token, dx)
        found[2][token, choice] = d_weight + dy[token] @ b_down[e]
        gradients.append((Recipe().tokens(weight) * Recipe().tokens(dy[token])).sum(0))
        for whole, part in zip(found[3:], gradients, strict=True):
            whole[e] = part
    return found


@pytest.mark.parametrize(
    ("sides", "option"),
    [((400, 256, 384, (), 128), True), ((130, 200, 135), "power_of_two")],
    ids=str,
)
def test_gated_mlp(platform, sides, option):
    arrays = operands(*sides)
    got = jax.jit(step(functools.partial(mlp, fp8=option)))(*arrays)
    assert_near(got, Recipe(option is not True).mlp(*arrays)[:5], TOLERANCE)
    assert_near(got, step(jax_ext.gated_mlp)(*map(jnp.bfloat16, arrays)), 0.1)
    assert_equal(mlp(*arrays[:4], fp8=option), got[0])


@pytest.mark.parametrize("offset", [None, 1])
def test_grouped_gated_mlp(platform, offset):
    sizes = np.int32([3, 300, 0, 129, 1])
    x, *weights, dy = operands(450, 136, 300, [3 if offset else 5])
    want = by_groups(Recipe().mlp, sizes, x, weights, dy, offset or 0)
    x[433:] = dy[433:] = np.nan
    run = functools.partial(mlp, group_sizes=sizes, group_offset=offset)
    assert_near(jax.jit(step(run))(x, *weights, dy), want, TOLERANCE)


@pytest.mark.parametrize("width", [256, 72])
@pytest.mark.parametrize("join", [np.concatenate, np.stack])
def test_fused_weights_give_the_same(platform, width, join):
    x, *inward, w_down, dy = operands(130, 136, width)
    joined = functools.partial(join, axis=1)
    y, dx, *d_inward, d_down = jax.jit(step(mlp))(x, *inward, w_down, dy)
    got = jax.jit(step(lambda x, w, down: mlp(x, w, None, down)))(x, joined(inward), w_down, dy)
    assert_near(got, (y, dx, joined(d_inward), d_down), 1e-6)


def test_experts(platform):
    (x, *matrices, dy), (ids, weights) = operands(300, 264, 136, [5]), routing(300, 5, 3)
    biases = [w[:, 0] * 8 for w in matrices]

    def layer(x, weights, *arrays):
        named = dict(zip(["b_gate", "b_up", "b_down"], arrays[3:], strict=True))
        return moe.experts(x, ids, weights, *arrays[:3], **named, fp8=True)

    run, arrays = jax.jit(step(layer)), (x, weights, *matrices, *biases, dy)
    assert_near(got := run(*arrays), expect_of_experts(ids, *arrays), TOLERANCE)
    assert_equal(run(*arrays), got)
    x[7] = np.nan
    assert np.isnan(run(*arrays)[0]).any(1).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fusion", ["separate", "concatenated", "interleaved"])
def test_layouts_of_experts(platform, fusion, transposed):
    (x, *matrices, dy), (ids, weights) = operands(130, 136, 128, [3]), routing(130, 3, 2)
    arrays = [*map(jnp.bfloat16, (x, *matrices, matrices[0][:, 0], matrices[1][:, 0], dy))]

    def layer(fusion, transposed, x, gate, up, down, b_gate, b_up):
        if fusion != "separate":
            axis = -1 if fusion == "interleaved" else -2
            gate, b_gate = (
                jnp.stack(y, axis).reshape(*y[0].shape[:-1], -1)
                for y in [(gate, up), (b_gate, b_up)]
            )
            up = b_up = None
        stored = jax.tree.map(lambda w: w.mT if transposed else w, (gate, up, down))
        how = {"transposed": transposed, "interleaved": fusion == "interleaved", "fp8": True}
        return moe.experts(x, ids, weights, *stored, b_gate=b_gate, b_up=b_up, **how)

    with jax.numpy_dtype_promotion("strict"):
        got, want = (
            jax.jit(step(functools.partial(layer, *how)))(*arrays)
            for how in [(fusion, transposed), ("separate", False)]
        )
    assert_near(got, want, 1e-3)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("groups", [(), (3,)], ids=["gated_mlp", "experts"])
def test_weights_that_are_already_quantised(platform, groups, is_fused):
    (x, gate, up, down, dy), (ids, weights) = operands(130, 136, 256, groups), routing(130, 3, 2)
    matrices = (np.concatenate([gate, up], -1), None, down) if is_fused else (gate, up, down)

    def layer(x, matrices, **how):
        if groups:
            return moe.experts(x, ids, weights, *matrices, **how)
        return jax_ext.gated_mlp(x, *matrices, **how)

    want = jax.jit(step(functools.partial(layer, fp8=True)))(x, matrices, dy)
    y, dx, gradients = jax.jit(step(layer))(x, jax.tree.map(fp8.quantize_weights, matrices), dy)
    assert_equal((y, dx, tuple(w and w.master for w in gradients)), want)
    stored = jax.tree.map(lambda w: fp8.quantize(w.mT, (128, 128)), matrices)
    assert_equal(jax.jit(step(lambda x: layer(x, stored)))(x, dy), want[:2])
    text = lower_for_gpu(layer, x, stored)
    assert "transpose" not in text
    assert "fp8_quantize_weights" not in kernels_in(text)


@pytest.mark.gpu
def test_a_cpu_shows_the_same_training_curve():
    x, *weights, _ = operands(400, 256, 384, (), 128)
    target = np.tanh(x[:, :128] * x[:, 128:])

    def curve(weights):
        def update(weights, _):
            loss, gradients = jax.value_and_grad(lambda w: jnp.mean((mlp(x, *w) - target) ** 2))(
                weights
            )
            return [w - 10 * g for w, g in zip(weights, gradients, strict=True)], loss

        return jax.lax.scan(update, weights, length=30)[1]

    got, want = jax.jit(curve)(weights), on_the_cpu(curve, weights)
    assert got[-1] < got[0] / 4
    np.testing.assert_allclose(got, want, rtol=0.01)


def test_no_tokens_and_no_choices():
    x, *weights, dy = operands(0, 8, 8)
    assert_equal(step(mlp)(x, *weights, dy), (x, x, *(0 * w for w in weights)))
    x, *weights, dy = operands(4, 8, 8, [2])
    layer = functools.partial(moe.experts, fp8=True)
    run = step(lambda x, *w: layer(x, np.zeros((4, 0), int), x[:, :0], *w))
    assert_equal(run(x, *weights, dy), (0 * x, 0 * x, *(0 * w for w in weights)))


def test_under_scan_remat_and_vmap():
    x, *weights, dy = operands(64, 136, 72, [2])

    def stack(x, *weights):
        layer = jax.checkpoint(jax.vmap(mlp, (0, None, None, None)))
        return jax.lax.scan(lambda x, w: (layer(x, *w), None), x, weights)[0]

    def unrolled(x, *weights):
        return mlp(mlp(x, *(w[0] for w in weights)), *(w[1] for w in weights))

    assert_near(*(jax.jit(step(f))(x, *weights, dy) for f in (stack, unrolled)), 1e-6)


@pytest.mark.parametrize("groups", [(), (32,)], ids=["gated_mlp", "experts"])
def test_saves_at_most_six_tenths(groups):
    tokens, hidden, width = (16384, 7168, 2048) if groups else (8192, 4096, 14336)
    shapes = [(tokens, hidden), *[(*groups, hidden, width)] * 2, (*groups, width, hidden)]
    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]

    def saved(in_fp8):
        def layer(x, *w):
            if groups:
                return moe.experts(x, jnp.zeros((tokens, 8), int), x[:, :8], *w, fp8=in_fp8)
            return jax_ext.gated_mlp(x, *w, fp8=in_fp8)

        leaves = jax.tree.leaves(jax.eval_shape(lambda *x: jax.vjp(layer, *x)[1], *types))
        activations = [x for x in leaves if x.shape[0] == tokens]
        return np.array([sum(x.size * x.dtype.itemsize for x in y) for y in (leaves, activations)])

    assert (saved(True) <= 0.6 * saved(False)).all()


def test_epilogues_do_the_quantising():
    arrays = [*map(jnp.bfloat16, operands(256, 256, 256))]
    traced = jax.make_jaxpr(step(mlp))(*arrays)
    names = [x.primitive.name.removeprefix("jax_ext_fp8_") for x in traced.eqns]
    # Those of x and of the three weights.
    assert [x for x in names if x != "name"] == ["quantize"] * 4 + [
        "gate",
        "matmul",
        "mlp_gradients",
    ]
    calls = jax_ext.explain(step(mlp), *arrays)
    assert sum(call.flops for call in calls) == 18 * 256**3


def test_bad_arguments():
    x, gate, up, down, _ = operands(8, 16, 24)
    fused = fp8.quantize(np.concatenate([gate, up], 1).T, (128, 128))
    for call, error, message in [
        (lambda: mlp(x, gate, up, down, fp8="e4m3"), ValueError, "fp8 is 'e4m3'; pass False"),
        (lambda: mlp(x, gate, up, down.T), TypeError, "check their order"),
        (lambda: mlp(x, gate, up, down, activation="tan"), ValueError, "activation is 'tan'"),
        (lambda: mlp(x, fused, None, down), TypeError, "quantise them apart"),
        (lambda: mlp(x, gate, up, fp8.quantize(down.T)), TypeError, "need scales of shape"),
        (lambda: mlp(x, gate, up, None), TypeError, "w_down is a NoneType"),
    ]:
        with pytest.raises(error, match=message):
            call()
