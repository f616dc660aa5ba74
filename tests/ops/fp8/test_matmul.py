"""`fp8.matmul`, on the CPU by lax and on the GPU by the kernel."""

import functools
import re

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
from ops.fp8.recipe import uneven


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
    assert re.findall(r"stablehlo\.(?!reshape)\w+", text) == ["stablehlo.custom_call"]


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
