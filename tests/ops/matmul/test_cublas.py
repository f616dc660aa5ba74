"""The hand-off to cuBLAS, which the other tests switch off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.arrays import assert_equal, small_operands, whole_numbers, with_gradients
from support.kernels import kernels_in, lower_for_gpu

import jax_ext

# 132 tiles of 256x64 cover the result exactly, and none of ours does.
M, N, K = 1024, 2112, 7168


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    monkeypatch.delenv("JAX_EXT_CUBLAS")
    monkeypatch.setattr("jax_ext._ops.matmul.launch.free_multiprocessors", lambda: 132)
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_explain_says_so():
    operands = small_operands((M, K), (K, N))
    (call,) = jax_ext.explain(jax_ext.matmul, *operands)
    assert (call.route, call.kernels, call.flops) == ("cublas", (), 2 * M * N * K)
    assert f"cuBLAS, through XLA: its tiles suit {M}x{N}x{K} better" in str(call)
    text = lower_for_gpu(jax_ext.matmul, *operands)
    assert "dot_general" in text and not kernels_in(text)


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("JAX_EXT_CUBLAS", "0")
    (call,) = jax_ext.explain(jax_ext.matmul, *small_operands((M, K), (K, N)))
    assert call.route == "kernel"


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (jax_ext.matmul, [(4096, 4096), (4096, 4096)]),
        (jax_ext.matmul, [(8, 64), (64, 8)]),
        (functools.partial(jax_ext.matmul, preferred_element_type=jnp.float16), [(M, K), (K, N)]),
        (functools.partial(jax_ext.gemm, epilogue=jnp.negative), [(M, K), (K, N)]),
    ],
    ids=["large", "small", "converted", "epilogue"],
)
def test_other_products_keep_the_kernel(product, shapes):
    assert [call.route for call in jax_ext.explain(product, *small_operands(*shapes))] == ["kernel"]


def test_a_shard_decides():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    a, b = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in [((2 * M, K), P("x")), ((K, N), P())]
    )
    assert [call.route for call in jax_ext.explain(jax_ext.matmul, a, b)] == ["cublas"]


@pytest.mark.gpu
@pytest.mark.parametrize("result", ["bfloat16", "float32"])
def test_results_and_gradients(result):
    def product(einsum):
        return functools.partial(einsum, "btd,vd->btv", preferred_element_type=result)

    a, b = whole_numbers(0, (2, M // 2, K), limit=1), whole_numbers(1, (N, K), limit=1)
    assert jax_ext.explain(product(jax_ext.einsum), a, b)[0].route == "cublas"
    want = (np.float32(a) @ np.float32(b).T).astype(result)
    assert_equal(jax.jit(product(jax_ext.einsum))(a, b), want)
    ours, theirs = (jax.jit(with_gradients(product(f)))(a, b) for f in (jax_ext.einsum, jnp.einsum))
    for got, near in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        got, near = np.float32(got), np.float32(near)
        assert np.linalg.norm(got - near) < 0.01 * np.linalg.norm(near)
