"""A result in another dtype than its operands has a cotangent in that dtype, as in lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, small_operands
from support.kernels import lower_for_gpu

import jax_ext

SIZES = np.int32([40, 0, 24])


def dense(x, w, dtype):
    return jax_ext.matmul(x, w[0], preferred_element_type=dtype)


def batched(x, w, dtype):
    stack = jax_ext.matmul(x.reshape(2, 32, -1), w[:2], preferred_element_type=dtype)
    return stack.reshape(64, -1)


def grouped(x, w, dtype):
    return jax_ext.ragged_dot(x, w, SIZES, preferred_element_type=dtype)


GROUP_OF_ROW = {dense: [0] * 64, batched: [0] * 32 + [1] * 32, grouped: np.repeat([0, 1, 2], SIZES)}
every_product = pytest.mark.parametrize("product", GROUP_OF_ROW, ids=lambda f: f.__name__)


def gradients(product, x, w, g):
    return jax.vjp(functools.partial(product, dtype=g.dtype), x, w)[1](g)


def assert_rounded_once(product, x, w, g):
    member = np.eye(len(w))[GROUP_OF_ROW[product]]
    a, b, c = map(np.float64, (x, w, g))
    want = np.einsum("mg,mn,gkn->mk", member, c, b), np.einsum("mg,mk,mn->gkn", member, a, c)
    assert all(map(np.any, want))
    got = jax.jit(gradients, static_argnums=0)(product, x, w, g)
    assert_equal(got, tuple(gradient.astype(x.dtype) for gradient in want))


@every_product
@pytest.mark.parametrize(
    ("operands", "result"),
    [("bfloat16", "float32"), ("float16", "float32"), ("bfloat16", "float16")],
)
def test_low_bits_survive_a_cancellation(platform, product, operands, result):
    """Each gradient is the difference of cotangents that the operands' dtype cannot tell apart."""
    signs = (-1.0) ** np.arange(64)
    x, w = signs[:, None].repeat(16, 1), np.broadcast_to(signs[:32], (3, 16, 32))
    step = 2.0 ** (-10 if result == "float16" else -13)
    g = 1 + step * np.random.default_rng(0).integers(0, 2, (64, 32))
    assert_rounded_once(product, x.astype(operands), w.astype(operands), g.astype(result))


@every_product
@pytest.mark.parametrize("result", ["float32", "bfloat16"])
@pytest.mark.parametrize(("cotangent", "operand"), [(2.0**18, 2.0**-12), (2.0**-30, 2.0**12)])
def test_cotangent_beyond_the_range_of_float16(platform, product, result, cotangent, operand):
    x, w, g = small_operands((64, 16), (3, 16, 32), (64, 32), dtype=np.float64)
    operand *= 1 + 2.0**-10  # So that it needs all its bits.
    arrays = np.float16(operand * x), np.float16(operand * w), (cotangent * g).astype(result)
    assert_rounded_once(product, *arrays)


@every_product
def test_second_derivatives_keep_to_the_kernels(platform, product):
    def second(product, x, w):
        def first(x, w):
            return jax.grad(lambda x, w: jnp.square(product(x, w, np.float32)).sum(), (0, 1))(x, w)

        return jax.grad(lambda x, w: sum(jnp.float32(g).sum() for g in first(x, w)), (0, 1))(x, w)

    def plain(x, w, dtype):
        weights = w[np.asarray(GROUP_OF_ROW[product])]
        return jnp.einsum("mk,mkn->mn", x, weights, preferred_element_type=dtype)

    x, w = small_operands((64, 8), (3, 8, 8))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(second, static_argnums=0)(plain, np.float32(x), np.float32(w))
    got = jax.jit(second, static_argnums=0)(product, x, w)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=float(abs(b).max()) / 64)
    assert "dot_general" not in lower_for_gpu(functools.partial(second, product), x, w)


@pytest.mark.gpu
def test_highest_precision_keeps_every_bit():
    x, w = np.ones((1, 8), jnp.bfloat16), np.tile([1, -1], (1, 8, 1)).astype(jnp.bfloat16)
    g = np.float32([[1 + 2.0**-8 + 2.0**-20, 1 + 2.0**-8]])
    with jax.default_matmul_precision("highest"):
        assert (gradients(dense, x, w, g)[0] == 2.0**-20).all()
