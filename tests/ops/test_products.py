"""What all matrix products have: policies that save them, and a count of their work."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from support.kernels import lower_for_gpu
from support.mesh import line

import jax_ext
from jax_ext import checkpoint_policies as policies
from ops.test_residuals import OPERATIONS, W, X

# Each with its FLOPs on one of two ranks, as a multiple of those of X @ W.
PRODUCTS = {
    "matmul": 1,
    "ragged_dot": 1,
    "gated_matmul": 2,
    "gemm": 1,
    "fp8.matmul": 1,
    "all_gather_matmul": 2,
    "matmul_psum_scatter": 1,
}
FLOPS = 2 * X.size * W.shape[1]


def on_two_ranks(function):
    return jax.shard_map(function, mesh=line(2), in_specs=P(), out_specs=P(), check_vma=False)


def step(function, policy):
    def loss(x, w):
        return jnp.sum(function(x, w) ** 2)

    return jax.value_and_grad(jax.checkpoint(loss, policy=policy) if policy else loss, (0, 1))


def products(function, policy):
    """In a step; for a policy of None, without `jax.checkpoint`."""
    jaxpr = jax.make_jaxpr(on_two_ranks(step(function, policy)))(X, W)
    return len(
        re.findall(r"= (jax_ext_\w*(matmul|gemm|dot|product|scatter)|dot_general)\[", str(jaxpr))
    )


@pytest.mark.parametrize("name", [*PRODUCTS, "jax"])
def test_a_saved_product_does_not_run_again(name):
    function, *_ = OPERATIONS.get(name, [jnp.matmul])
    saving = [
        policies.dots_saveable,
        policies.dots_with_no_batch_dims_saveable,
        policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    ]
    counts = {products(function, policy) for policy in [*saving, None]}
    assert counts == {products(function, jax.checkpoint_policies.nothing_saveable) - 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jax_ext.einsum("bqd,bkd->bqk", x.reshape(2, 128, -1), w.reshape(2, 64, -1)),
        lambda x, w: jax.vmap(OPERATIONS["ragged_dot"][0])(x[None], w[None]),
    ],
    ids=["einsum", "vmap"],
)
def test_a_batch_of_both_operands_is_told_apart(function):
    saved = products(function, policies.checkpoint_dots)
    assert products(function, policies.checkpoint_dots_with_no_batch_dims) == saved + 1


def test_an_offloaded_product_waits_on_the_host():
    policy = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    assert "bf16<host>[256,128]" in str(jax.make_jaxpr(step(jax_ext.matmul, policy))(X, W))


@pytest.mark.parametrize("name", PRODUCTS)
def test_flops_reach_xla_and_explain(name):
    function, want = on_two_ranks(OPERATIONS[name][0]), PRODUCTS[name] * FLOPS
    operands = jax.device_put((X, W), jax.NamedSharding(line(2), P()))
    text = lower_for_gpu(function, *operands)
    declared = re.findall(r'cost_estimate_json = "\{\\22flops\\22: (\d+)\}"', text)
    assert len(declared) == text.count("cubin = ") and sum(map(int, declared)) == want
    *_, call = jax_ext.explain(function, *operands)
    assert call.flops == want and f"{want:,} FLOPs" in str(call)
