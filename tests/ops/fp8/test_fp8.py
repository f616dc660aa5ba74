"""Block-scaled fp8, on the CPU by lax and on the GPU by the kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.arrays import assert_equal, poisoned
from support.grouped import exact_fp8
from support.kernels import lower_for_gpu

from jax_ext import fp8
from jax_ext._testing.cases.fp8 import ROWS, WEIGHTS, dequantized
from jax_ext._testing.cases.ragged_dot import grouped_product


def uneven(seed, shape):
    """Normal numbers whose size changes along both of the last dimensions."""
    rng = np.random.default_rng(seed)
    down, across = (np.repeat(np.exp(rng.normal(size=n // 50 + 1)), 50)[:n] for n in shape[-2:])
    return np.float32(rng.standard_normal(shape) * down[:, None] * across)


@pytest.mark.parametrize("block", [ROWS, WEIGHTS], ids=str)
@pytest.mark.parametrize("shape", [(128, 256), (130, 300), (2, 5, 7)], ids=str)
def test_quantize(platform, block, shape):
    x = uneven(0, shape)
    values, scales = map(np.asarray, jax.jit(fp8.quantize, static_argnums=1)(x, block))
    assert (values.shape, values.dtype, scales.dtype) == (shape, jnp.float8_e4m3fn, np.float32)
    for *leading, down, across in np.ndindex(scales.shape):
        part = x[*leading, down * block[0] :, across * 128 :][: block[0], :128]
        np.testing.assert_allclose(scales[*leading, down, across], abs(part).max() / 448, 1e-6)
    # Half a unit in the last of four bits, or of the smallest subnormal.
    bound = np.maximum(abs(x) / 16, dequantized(np.full(shape, 2.0**-10), scales, block))
    assert np.all(abs(dequantized(values, scales, block) - x) <= bound * 1.001)


def test_quantize_on_an_explicit_mesh():
    x = uneven(0, (8, 256))
    want = fp8.quantize(x)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        by_rows = jax.device_put(x, P("x"))
        assert_equal(fp8.quantize(by_rows, [1, 128]), want)
        with pytest.raises(ValueError, match=r"quantize takes whole arrays.*shard_map"):
            fp8.quantize(by_rows, WEIGHTS)


def test_quantize_extremes(platform):
    largest = np.finfo(np.float32).max
    x = np.float32([[0, 0], [largest, -largest], [1e-37, 0], [1, np.nan], [1, np.inf]])
    with np.errstate(all="ignore"):
        back = dequantized(*map(np.asarray, fp8.quantize(x)), ROWS)
    np.testing.assert_allclose(back[:3], x[:3], rtol=1 / 16)
    assert np.isnan(back[3:]).all()


@pytest.mark.parametrize(
    ("x", "n"),
    [((130, 384), 576), ((1, 7), 5), ((300,), 130), ((2, 3, 200), 40), ((0, 128), 8)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_dense_product_is_exact(platform, x, n, dtype):
    flat = exact_fp8(0, (int(np.prod(x[:-1])), x[-1]), ROWS)
    w = exact_fp8(1, (n, x[-1]), WEIGHTS)
    want = dequantized(*flat, ROWS) @ dequantized(*w, WEIGHTS).T
    rows = [a.reshape(*x[:-1], a.shape[-1]) for a in flat]
    got = poisoned(functools.partial(fp8.matmul, preferred_element_type=dtype), rows, w)
    assert_equal(got, want.reshape(*x[:-1], n).astype(dtype or jnp.bfloat16))


@pytest.mark.parametrize("offset", [None, 1])
def test_grouped_product_is_exact(platform, offset):
    sizes = np.int32([3, 130, 0, 5])
    x, w = exact_fp8(0, (150, 272), ROWS), exact_fp8(1, (2 if offset else 4, 200, 272), WEIGHTS)
    want = grouped_product(dequantized(*x, ROWS), dequantized(*w, WEIGHTS).mT, sizes, offset or 0)
    x[0][138:] = x[1][138:] = np.nan
    run = functools.partial(fp8.matmul, group_sizes=sizes, group_offset=offset)
    assert_equal(poisoned(run, x, w), want.astype(jnp.bfloat16))


def test_close_to_the_dequantised_product(platform):
    x, w = fp8.quantize(uneven(0, (300, 7168))), fp8.quantize(uneven(1, (576, 7168)), WEIGHTS)
    want = np.float64(dequantized(*x, ROWS)) @ dequantized(*w, WEIGHTS).T
    got = np.float64(fp8.matmul(x, w, preferred_element_type=jnp.float32))
    # The tensor cores keep about 14 bits within a block.
    assert np.linalg.norm(got - want) < 5e-4 * np.linalg.norm(want)


def test_vmap_and_shard_map(platform):
    x, w = exact_fp8(0, (3, 8, 128), ROWS), exact_fp8(1, (40, 128), WEIGHTS)
    mesh, split = jax.sharding.Mesh(jax.devices(platform)[:4], "x"), P(None, "x")
    run = jax.shard_map(
        jax.vmap(fp8.matmul, (0, None)), mesh=mesh, in_specs=(split, P()), out_specs=split
    )
    want = dequantized(*x, ROWS) @ dequantized(*w, WEIGHTS).T
    assert_equal(jax.jit(run)(x, w), want.astype(jnp.bfloat16))


def test_takes_a_checkpoint_as_it_is_stored():
    text = lower_for_gpu(
        fp8.matmul, exact_fp8(0, (64, 256), ROWS), exact_fp8(1, (576, 256), WEIGHTS)
    )
    assert text.count("stablehlo.") == text.count("@jax_ext_launch") == 1


def test_has_no_derivative():
    w = fp8.quantize(np.ones((8, 8), np.float32), WEIGHTS)
    with pytest.raises(TypeError, match=r"fp8\.matmul has no derivative.*custom_vjp"):
        jax.grad(lambda x: fp8.matmul(fp8.quantize(x), w).sum())(np.ones((8, 8), np.float32))


def test_bad_arguments():
    ones = np.ones((200, 256), np.float32)
    x, w = fp8.quantize(ones), fp8.quantize(ones, WEIGHTS)
    for call, error, message in [
        (lambda: fp8.quantize(ones, (1, 64)), ValueError, r"block is \(1, 64\); use"),
        (lambda: fp8.quantize(np.ones(3, int)), TypeError, "pass floats"),
        (lambda: fp8.quantize(ones[0], WEIGHTS), TypeError, "too few dimensions"),
        (lambda: fp8.matmul(ones, w), TypeError, r"x is not a pair.*quantize\(x, \(1, 128\)\)"),
        (lambda: fp8.matmul(x[::-1], w), TypeError, "x has float32 values"),
        (lambda: fp8.matmul(x, x), TypeError, r"w has .* need scales of shape \(2, 2\)"),
        (lambda: fp8.matmul(x, fp8.quantize(ones.T, WEIGHTS)), TypeError, r"\(..., N, K\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
