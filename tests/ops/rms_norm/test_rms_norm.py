"""`rms_norm`, beside the same formula in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support.arrays import assert_close, on_the_cpu
from support.kernels import disassemble, kernels_in, lower_for_gpu, spills
from support.mesh import sharded

import jax_ext
from jax_ext._kernel import lowering
from ops.moe.test_sharded import grid, partition_as_gpus_do  # noqa: F401

BF16, EPS = jnp.bfloat16, 0.25


def ours(x, weight, residual=None):
    return jax_ext.rms_norm(x, weight, residual=residual, eps=EPS)


def plain(x, weight, residual=None):
    rows = jnp.float32(x) if residual is None else jnp.float32(x) + residual
    normed = rows * ((rows**2).mean(-1, keepdims=True) + EPS) ** -0.5 * weight
    normed = normed.astype(x.dtype)
    return normed if residual is None else (normed, rows.astype(residual.dtype))


def with_gradients(norm, *operands):
    """The cotangents are the operands again, in another order."""
    results, backward = jax.vjp(norm, *operands)
    return results, backward(
        jax.tree.map(lambda y: operands[0][..., ::-1].astype(y.dtype), results)
    )


def seeded(shape, *dtypes):
    random, shapes = np.random.default_rng(0), [shape, shape[-1:], shape]
    return [
        (random.integers(-64, 65, x) / 32).astype(y) for x, y in zip(shapes, dtypes, strict=False)
    ]


def check(norm, operands, twin=plain):
    got = jax.jit(functools.partial(with_gradients, norm))(*operands)
    want = on_the_cpu(functools.partial(with_gradients, twin), *map(np.asarray, operands))
    assert jax.tree.map(lambda y: y.dtype, got) == jax.tree.map(lambda y: y.dtype, want)
    assert_close(got, want, 2**-6)


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        ((3, 700, 4096), (BF16, np.float32, BF16)),
        ((9001, 128), (BF16, BF16)),
        ((2001, 576), (jnp.float16, jnp.float16, np.float32)),
        ((301, 5123), (np.float32, np.float32, np.float32)),
        ((140, 16384), (BF16, np.float32, BF16)),
        ((3,), (np.float32, BF16)),
    ],
    ids=str,
)
def test_results(platform, shape, dtypes):
    check(ours, seeded(shape, *dtypes))


def test_no_rows():
    (normed, _), (_, of_weight, _) = with_gradients(ours, *seeded((0, 8), BF16, BF16, BF16))
    assert normed.shape == (0, 8) and of_weight.shape == (8,) and not of_weight.any()


def test_vmap_is_one_launch_for_each_pass(platform):
    mapped, operands = jax.vmap(ours, (0, None, 0)), seeded((5, 64), BF16, BF16, BF16)
    check(mapped, operands)
    text = lower_for_gpu(functools.partial(with_gradients, mapped), *operands)
    assert kernels_in(text) == ["rms_norm", "rms_norm_gradient"] and "while" not in text
    calls = jax_ext.explain(functools.partial(with_gradients, mapped), *operands)
    assert [call.operation for call in calls] == ["jax_ext.rms_norm"] * 2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_sharded(mesh_platform, kind):
    mesh, specs = grid(kind, mesh_platform), (P("x", "y"), P(), P("x", "y"))
    operands = seeded((4, 8, 64), BF16, np.float32, BF16)
    check(ours, [sharded(mesh, *pair) for pair in zip(operands, specs, strict=True)])


@pytest.mark.parametrize(
    "specs", [(P("x", None, "y"),) * 2, (P("x"), P("x", "y")), (P("x", "y"), P("x")), (P("x"), P())]
)
def test_a_gradient_lies_as_its_operand_does(specs):
    mesh, operands = grid(AxisType.Explicit, "cpu"), seeded((4, 8, 64), BF16, np.float32, BF16)
    pairs = zip(operands, [specs[0], P(), specs[1]], strict=True)

    def gradients(norm):
        return jax.jit(jax.grad(lambda *x: sum(jnp.sin(y).sum() for y in norm(*x)), (0, 1, 2)))

    assert_close(
        gradients(ours)(*(sharded(mesh, *x) for x in pairs)), gradients(plain)(*operands), 2**-6
    )


def test_a_replicated_weight_under_shard_map():
    specs = {"in_specs": (P("x"), P(), P("x")), "out_specs": P("x")}
    mapped = jax.shard_map(ours, mesh=grid(AxisType.Auto, "cpu"), **specs)
    check(mapped, seeded((8, 64), BF16, np.float32, BF16))


@pytest.mark.parametrize("width", [4096, 7168])
def test_nothing_spills(plans, width):
    lower_for_gpu(
        functools.partial(with_gradients, ours), *seeded((8, width), BF16, np.float32, BF16)
    )
    assert len(plans) == 2 and not any(spills(disassemble(lowering.build(x).cubin)) for x in plans)


def test_bad_arguments():
    x, weight = seeded((4, 8), BF16, BF16)
    with pytest.raises(TypeError, match=r"x and weight have shapes \(4, 8\) and \(7,\)"):
        ours(x, weight[1:])
    with pytest.raises(TypeError, match="residual is int32; pass floats"):
        ours(x, weight, np.int32(x))
    wide = seeded((1, 16392), BF16, BF16)
    assert "rows of up to 16384" in jax_ext.explain(ours, *wide)[0].reason
