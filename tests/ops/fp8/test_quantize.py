"""The quantiser, on the CPU by lax and on the GPU by the kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.arrays import assert_equal
from support.kernels import kernels_in, lower_for_gpu

from jax_ext import fp8
from jax_ext._testing.cases.fp8 import ROWS, WEIGHTS, dequantized
from ops.fp8.recipe import rounded, uneven


@functools.partial(jax.jit, static_argnums=(1, 2))
def in_plain_jax(x, block, power_of_two):
    *leading, rows, columns = x.shape
    extra = [(0, 0)] * len(leading) + [(0, -rows % block[0]), (0, -columns % 128)]
    padded = jnp.pad(jnp.float32(x), extra)
    blocks = padded.reshape(*leading, -1, block[0], padded.shape[-1] // 128, 128)
    scales = jnp.maximum(abs(blocks).max((-3, -1), keepdims=True) / 448, 2.0**-126)
    if power_of_two:
        fraction, exponent = jnp.frexp(scales)
        scales = ((exponent - (fraction == 0.5) + 127) << 23).view(np.float32)
    values = (blocks / scales).astype(jnp.float8_e4m3fn).reshape(padded.shape)
    return values[..., :rows, :columns], scales.squeeze((-3, -1))


def hard(shape, dtype):
    """With blocks of zeros, of subnormal numbers and of an outlier."""
    x = uneven(0, shape) / 8
    x[..., 0, 0] *= 1e4
    x[..., 1, :] = 0
    x[..., 2, :] *= jnp.finfo(dtype).smallest_normal
    x[..., 128:, 128:256] = 0
    return x.astype(dtype)


def assert_same_bits(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(*(np.ascontiguousarray(x).view(np.uint8) for x in (a, b)))


@pytest.mark.parametrize(
    ("shape", "dtype", "power_of_two"),
    [
        ((384, 1024), "bfloat16", False),
        ((2, 130, 300), "bfloat16", True),
        ((257, 391), "float32", False),
        ((3, 5, 7), "float16", False),
    ],
    ids=str,
)
def test_has_the_bits_of_plain_jax(platform, shape, dtype, power_of_two):
    x = hard(shape, dtype)
    for block in (ROWS, WEIGHTS):
        want = in_plain_jax(x, block, power_of_two)
        assert_same_bits(fp8.quantize(x, block, power_of_two=power_of_two), want)
    both = fp8.quantize_weights(x, power_of_two=power_of_two)
    assert_same_bits(jax.tree.leaves(both), [x, *want, *(y.mT for y in want)])


@pytest.mark.parametrize("block", [ROWS, WEIGHTS], ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_follows_the_recipe(block, power_of_two):
    x = uneven(0, (2, 130, 300))
    values, scales = fp8.quantize(x, block, power_of_two=power_of_two)
    found = dequantized(values, scales, block)
    np.testing.assert_allclose(found, rounded(x, block, power_of_two), rtol=1e-6)
    # Half a unit in the last of four bits, or of the smallest subnormal.
    bound = np.maximum(abs(x) / 16, dequantized(np.full(x.shape, 2.0**-10), scales, block))
    assert np.all(abs(found - x) <= bound * 1.001)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_extremes(platform, power_of_two):
    large = np.finfo(np.float32).max / (1 + power_of_two)
    x = np.float32([[0, 0], [large, -large], [1e-37, 0], [1, np.nan], [1, np.inf]])
    with np.errstate(all="ignore"):
        back = dequantized(*map(np.asarray, fp8.quantize(x, power_of_two=power_of_two)), ROWS)
        np.testing.assert_allclose(back[:3], x[:3], rtol=1 / 16)
        assert np.isnan(back[3:]).all()
        pair = fp8.quantize(x[[0, 3, 4]][:, None], WEIGHTS, power_of_two=power_of_two)
        back = dequantized(*map(np.asarray, pair), WEIGHTS)
    assert not back[0].any()
    assert np.isnan(back[1:]).all()


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (200,)], ids=str)
def test_odd_shapes(shape):
    values, scales = fp8.quantize(np.ones(shape, np.float32))
    assert (values.shape, scales.shape) == (shape, (*shape[:-1], -(-shape[-1] // 128)))
    assert (np.float32(values) == 448).all()


@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=str)
@pytest.mark.parametrize("shape", [(8, 256), (512, 512)], ids=str)
def test_an_explicit_mesh_changes_no_bit(shape, spec):
    x = uneven(0, shape)
    want = fp8.quantize(x), fp8.quantize_weights(x)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        split = jax.device_put(x, spec)
        assert_equal((fp8.quantize(split, [1, 128]), fp8.quantize_weights(split)), want)


def test_transformations_see_plain_jax():
    x = uneven(0, (3, 4, 200))

    def restored(quantize):
        return lambda x: jnp.sum(jnp.float32((pair := quantize(x))[0]) * pair[1][..., :1])

    plain = functools.partial(in_plain_jax, block=ROWS, power_of_two=False)
    got, want = (jax.jit(jax.grad(restored(f)))(x) for f in (fp8.quantize, plain))
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert_equal(jax.vmap(fp8.quantize)(x), fp8.quantize(x))
    assert kernels_in(lower_for_gpu(jax.vmap(fp8.quantize), x)) == ["fp8_quantize"]
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), "bfloat16")
    assert jax.export.export(jax.jit(fp8.quantize), platforms=["cuda"])(any_rows)
