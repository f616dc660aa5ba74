"""`dot_general`, `einsum` and `ragged_dot` in fp8, with their gradients."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.arrays import assert_equal, small_operands
from support.kernels import kernels_in, lower_for_gpu

from jax_ext import checkpoint_policies, fp8
from ops.fp8.recipe import Recipe, assert_near, by_groups, step, uneven

# The tensor cores keep about 14 bits within a block, and a value near a tie may round either way.
TOLERANCE = 1e-3
dot = functools.partial(fp8.einsum, "...k,kn->...n")


def operands(m, k, n, groups=()):
    return uneven(0, (m, k)), uneven(1, (*groups, k, n)), uneven(2, (m, n))


@pytest.mark.parametrize(
    ("sides", "power_of_two"),
    [
        ((384, 512, 640), False),
        ((300, 200, 135), True),
        ((1, 7, 5), False),
        ((5000, 128, 64), False),
    ],
    ids=str,
)
def test_all_three_products(platform, sides, power_of_two):
    arrays = operands(*sides)
    got = jax.jit(step(functools.partial(dot, power_of_two=power_of_two)))(*arrays)
    assert_near(got, Recipe(power_of_two).product(*arrays), TOLERANCE)


def test_outliers_zeros_and_subnormals(platform):
    x, w, dy = operands(384, 512, 640)
    x[5, 5], w[200, 200], dy[130, 400] = 1e4, -1e4, 1e4
    x[128:256, :128] = w[:128, 128:256] = dy[7] = 0
    x[300], dy[:, 9] = 1e-40, 1e-40
    got, want = jax.jit(step(dot))(x, w, dy), Recipe().product(x, w, dy)
    assert_near(got, want, TOLERANCE)
    # Blocks without an outlier lose nothing to it.
    assert_near([y[256:, 512:] for y in got[::2]], [y[256:, 512:] for y in want[::2]], TOLERANCE)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_reach_their_blocks_alone(platform, bad):
    x, w, dy = operands(384, 512, 640)
    x[3, 130] = dy[200, 7] = bad
    y, dx, dw = map(np.isnan, jax.jit(step(dot))(x, w, dy))
    assert_equal(y, np.broadcast_to(np.arange(384)[:, None] == 3, y.shape))
    assert_equal(dx, np.broadcast_to(np.arange(384)[:, None] == 200, dx.shape))
    assert_equal(dw, (np.arange(512)[:, None] // 128 == 1) | (np.arange(640) == 7))


@pytest.mark.parametrize("offset", [None, 1])
def test_groups_keep_to_themselves(platform, offset):
    sizes = np.int32([3, 300, 0, 129, 1])
    x, w, dy = operands(450, 272, 200, [3 if offset else 5])
    x[:3] *= 1e6
    want = by_groups(Recipe().product, sizes, x, [w], dy, offset or 0)
    x[433:] = dy[433:] = np.nan
    run = functools.partial(fp8.ragged_dot, group_sizes=sizes, group_offset=offset)
    got = jax.jit(step(run))(x, w, dy)
    assert_near([got[0][3:], got[1], *got[2]], [want[0][3:], want[1], *want[2]], TOLERANCE)
    assert_near(got[0], want[0], TOLERANCE)


def test_a_stack_is_one_launch_for_each_product(platform):
    arrays = [np.stack([x, -2 * x[::-1], x / 3]) for x in operands(150, 136, 72)]
    run = step(functools.partial(fp8.einsum, "etk,ekn->etn"))
    assert_near(jax.jit(run)(*arrays), Recipe().product(*arrays), TOLERANCE)
    assert "while" not in lower_for_gpu(run, *arrays)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("btd,dhk->bthk", [(2, 5, 8), (8, 3, 4)]),
        ("bthk,hkd->btd", [(2, 5, 3, 4), (3, 4, 8)]),
        ("btd,hdk->bhtk", [(2, 5, 8), (3, 8, 4)]),
        ("btkh,dhk->dtb", [(2, 5, 4, 3), (8, 3, 4)]),
        ("td,vd", [(5, 8), (6, 8)]),
        ("ebcm,emh->ebch", [(3, 2, 4, 8), (3, 8, 6)]),
        ("...ij,...jk", [(2, 3, 4, 5), (1, 5, 6)]),
        ("d,d->", [(8,), (8,)]),
        ("a,b->ba", [(3,), (4,)]),
        ("iij,jkl->ik", [(3, 3, 5), (5, 4, 2)]),
        ("td,dn->tn", [(0, 8), (8, 4)]),
        ("td,dn->tn", [(3, 0), (0, 4)]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_einsum_means_what_jax_means(subscripts, shapes):
    """Such small whole numbers survive quantising."""
    arrays = small_operands(*shapes, dtype=np.float32)
    plain = functools.partial(jnp.einsum, subscripts)
    dy = small_operands(jax.eval_shape(plain, *arrays).shape)[0]
    ours = functools.partial(fp8.einsum, subscripts, power_of_two=True)
    assert_equal(jax.jit(step(ours))(*arrays, dy), step(plain)(*arrays, dy))


def test_the_second_operand_is_the_weights_in_any_order_of_the_result():
    x, w, _ = operands(256, 256, 256)
    assert_equal(fp8.einsum("tk,kn->nt", x, w), dot(x, w).T)
    assert_equal(fp8.dot_general(x, w.T, (([1], [1]), ([], []))), dot(x, w))


@pytest.mark.parametrize(
    ("of_x", "of_w", "preferred", "result"),
    [
        ("bfloat16", "bfloat16", None, "bfloat16"),
        ("bfloat16", "float32", None, "float32"),
        ("float16", "float16", "float32", "float32"),
    ],
)
def test_dtypes(platform, of_x, of_w, preferred, result):
    x, w, dy = small_operands((40, 24), (24, 16), (40, 16))
    run = functools.partial(dot, preferred_element_type=preferred, power_of_two=True)
    x, w = x.astype(of_x), w.astype(of_w)
    want = step(jnp.matmul)(np.float32(x), np.float32(w), dy)
    dtypes = result, of_x, of_w
    assert_equal(jax.jit(step(run))(x, w, dy), tuple(map(jnp.asarray, want, dtypes)))


def test_vmap_over_tokens_makes_one_gradient():
    x, w, dy = operands(256, 136, 72)
    mapped = step(jax.vmap(jax.jit(dot), (0, None)))
    assert_equal(jax.jit(mapped)(x, w, dy), jax.jit(step(dot))(x, w, dy))
    assert "while" not in lower_for_gpu(mapped, x, w, dy)


def test_vmap_over_weights_and_over_gradients():
    arrays = [np.stack([x, -x[::-1]]) for x in operands(20, 136, 72)]
    want = Recipe().product(*arrays)
    assert_near(step(jax.vmap(dot))(*arrays), want, TOLERANCE)
    assert_near(jax.vmap(step(dot))(*arrays), want, TOLERANCE)


def test_transformations_that_pass_it_by():
    x, w, _ = operands(20, 136, 72)
    y = dot(x, w)
    assert_equal(jax.vmap(lambda a: a + dot(x, w))(np.zeros(2, np.float32)), jnp.stack([y, y]))
    cut = jax.custom_vjp(lambda y: y)
    cut.defvjp(lambda y: (y, None), lambda *_: (None,))
    assert_equal(jax.grad(lambda w: cut(dot(x, w)).sum())(w), np.zeros_like(w))
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 136"), x.dtype)
    run = jax.jit(lambda x: fp8.dot_general(x, w, (([1], [0]), ([], []))))
    assert_near(jax.export.export(run)(any_rows).call(x), y, 1e-6)


def test_one_argument_turns_a_flax_layer(platform):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind JAX.
    x, _, dy = operands(40, 136, 72)
    layers = [
        nnx.Linear(136, 72, dot_general=fp8.dot_general, rngs=nnx.Rngs(0)),
        nnx.LinearGeneral(136, (9, 8), dot_general=fp8.dot_general, rngs=nnx.Rngs(0)),
        nnx.Einsum("tk,kn->tn", (136, 72), einsum_op=fp8.einsum, rngs=nnx.Rngs(0)),
    ]
    for layer in layers:
        gradient = nnx.grad(lambda layer: jnp.sum(layer(x).reshape(dy.shape) * dy))(layer)
        y, _, dw = Recipe().product(x, layer.kernel[...].reshape(136, 72), dy)
        got = layer(x).reshape(y.shape), gradient.kernel[...].reshape(dw.shape)
        assert_near(got, (y, dw), TOLERANCE)


def test_quantised_weights_give_the_same():
    x, w, dy = operands(40, 136, 72)
    y, dx, dw = step(dot)(x, w, dy)
    got = step(dot)(x, fp8.quantize_weights(w), dy)
    assert_equal((*got[:2], got[2].master), (y, dx, dw))
    pair = fp8.quantize(w.T, (128, 128))
    assert_equal(step(lambda x: fp8.einsum("tk,nk->tn", x, pair))(x, dy), (y, dx))
    stack = jax.tree.map(lambda x: x[None], pair)
    assert_near(step(lambda x: fp8.ragged_dot(x, stack, np.int32([40])))(x, dy), (y, dx), 1e-6)


def in_the_loop(function, *arrays):
    """The kernels within a program's scans."""
    jaxpr = jax.make_jaxpr(function)(*arrays)
    loops = [eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive is lax.scan_p]
    texts = (lower_for_gpu(jax.extend.core.jaxpr_as_fun(x), *x.in_avals) for x in loops)
    return {name for text in texts for name in kernels_in(text)}


def test_microbatches_quantise_the_weights_once():
    x, w, _ = operands(256, 136, 72)
    batches = x.reshape(2, 128, -1)

    def loss(w, x):
        return jnp.sum(dot(x, w) ** 2)

    def of_a_loop(w):
        def total(w):
            return lax.map(functools.partial(loss, fp8.quantize_weights(w)), batches).sum()

        return jax.grad(total)(w)

    def in_a_loop(w):
        quantized = fp8.quantize_weights(w)
        return lax.map(lambda x: jax.grad(loss)(quantized, x).master, batches).sum(0)

    for function in (of_a_loop, in_a_loop):
        assert in_the_loop(function, w) == {"fp8_matmul", "fp8_outer", "fp8_quantize"}
    assert_near(of_a_loop(w), in_a_loop(w), 1e-6)


@pytest.mark.gpu
def test_two_uses_quantise_the_weights_once():
    x, w, dy = operands(384, 512, 640)
    run = jax.jit(step(lambda x, w: dot(x, w) + dot(x[::-1], w)))
    text = run.lower(x, w, dy).compile().as_text()
    assert len(re.findall(r" custom-call\(.*/jax_ext_fp8_quantize_weights/", text)) == 1


def test_saves_only_what_the_gradients_need_in_fp8():
    x, w, _ = (jnp.bfloat16(x) for x in operands(512, 256, 128))

    def saved(function, *arrays):
        return sorted(
            (x.size, x.dtype.name) for x in jax.tree.leaves(jax.vjp(function, *arrays)[1])
        )

    of_w = [(2, "float32"), (w.size, "float8_e4m3fn")]
    assert saved(dot, x, w) == sorted([*of_w, (1024, "float32"), (x.size, "float8_e4m3fn")])
    assert saved(lambda x: dot(x, w), x) == of_w


def test_checkpoint_policies_save_the_product():
    x, w, _ = operands(256, 136, 72)

    def products(policy):
        loss = jax.checkpoint(lambda x, w: jnp.sum(dot(x, w) ** 2), policy=policy)
        text = str(jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(x, w))
        return text.count("jax_ext_fp8_matmul[")

    by_name = jax.checkpoint_policies.save_only_these_names("jax_ext.fp8.einsum")
    policies = [checkpoint_policies.dots_with_no_batch_dims_saveable, by_name, None]
    assert [*map(products, policies)] == [1, 1, 2]


def test_bad_arguments():
    x, w, _ = operands(8, 16, 24)
    pair, sizes = fp8.quantize(w, (128, 128)), np.int32([8])
    for call, error, message in [
        (lambda: dot(np.int32(x), w), TypeError, "first operand is int32, but must be floats"),
        (lambda: dot(x, pair[0]), TypeError, "with its scales"),
        (lambda: dot(x, [1.0]), TypeError, "second operand is a list"),
        (lambda: dot(x, w.T), ValueError, "Size of label 'k'"),
        (lambda: dot(x, w, w), TypeError, "3 operands.*one call for each product"),
        (lambda: dot(x, w, precision="BF16_BF16_F32"), ValueError, "multiplies e4m3; pass None"),
        (lambda: dot(x, w, preferred_element_type="complex64"), TypeError, "use floats"),
        (lambda: dot(x, w, power_of_two=2), TypeError, "power_of_two is 2; pass True or False"),
        (lambda: fp8.einsum("tk,kn->t", x, pair), TypeError, "reshape them before you quantise"),
        (lambda: jax.grad(lambda s: dot(x, (pair[0], s)).sum())(pair[1]), TypeError, "no gradient"),
        (lambda: jax.hessian(lambda x: jnp.sum(dot(x, w) ** 2))(x), TypeError, "first derivatives"),
        (lambda: fp8.ragged_dot(x, w, sizes), TypeError, r"fp8.ragged_dot's lhs.*\(G, K, N\)"),
        (lambda: fp8.ragged_dot(x, w[None], sizes + 1), ValueError, "group_sizes"),
        (lambda: fp8.quantize_weights(w[0]), TypeError, "pass a matrix"),
    ]:
        with pytest.raises(error, match=message):
            call()
