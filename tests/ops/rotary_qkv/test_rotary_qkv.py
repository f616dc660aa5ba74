"""`rotary_qkv`, beside a product of complex numbers."""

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


def frequencies(qkv):
    return np.float32(1e4 ** -np.linspace(0, 1, qkv.shape[-1] // 2))


def ours(positions, qkv, *weights, kv_heads=1):
    options = {"kv_heads": kv_heads, "norm_weights": weights or None, "eps": EPS}
    return jax_ext.rotary_qkv(qkv, positions, frequencies(qkv), **options)


def plain(positions, qkv, *weights, kv_heads=1):
    *pair, values = jnp.split(jnp.float32(qkv), [qkv.shape[-2] - n * kv_heads for n in (2, 1)], -2)
    for at, weight in enumerate(weights):
        pair[at] *= ((pair[at] ** 2).mean(-1, keepdims=True) + EPS) ** -0.5 * weight
    turn = jnp.exp(1j * (jnp.float32(positions)[..., None, None] * frequencies(qkv)))
    pair = [jax.lax.complex(*jnp.split(x, 2, -1)) * turn for x in pair]
    parts = *(jnp.concatenate([x.real, x.imag], -1) for x in pair), values
    return tuple(x.astype(qkv.dtype) for x in parts)


def with_gradients(function, positions, *floats):
    """The cotangents are the results again, in another order."""
    results, backward = jax.vjp(functools.partial(function, positions), *floats)
    return results, backward(tuple(x[..., ::-1] for x in results))


def seeded(shape, dtype=BF16, norms=True):
    random = np.random.default_rng(0)
    qkv, *weights = (random.integers(-64, 65, x) / 32 for x in [shape, *[shape[-1]] * 2 * norms])
    positions = random.integers(0, 2**22, shape[:-2], np.int32)
    return [positions, qkv.astype(dtype), *map(np.float32, weights)]


def check(function, operands, twin=plain, tolerance=2**-6):
    got = jax.jit(functools.partial(with_gradients, function))(*operands)
    want = on_the_cpu(functools.partial(with_gradients, twin), *map(np.asarray, operands))
    assert jax.tree.map(lambda y: y.dtype, got) == jax.tree.map(lambda y: y.dtype, want)
    assert_close(got, want, tolerance)


@pytest.mark.parametrize(
    ("shape", "kv_heads", "dtype", "norms"),
    [
        ((2, 700, 4, 10, 128), 1, BF16, True),
        ((301, 13, 96), 3, np.float32, True),
        ((301, 7, 80), 2, jnp.float16, False),
        ((33, 3, 512), 1, np.float32, False),
        ((5, 16), 2, BF16, True),
    ],
    ids=str,
)
def test_results(platform, shape, kv_heads, dtype, norms):
    function, twin = (functools.partial(f, kv_heads=kv_heads) for f in (ours, plain))
    check(function, seeded(shape, dtype, norms), twin, 2**-15 if dtype == np.float32 else 2**-6)


def test_values_pass_unchanged(platform):
    positions, qkv, *weights = seeded((9, 3, 32))
    qkv[:, 2, :2] = np.inf, np.nan
    queries, keys, values = ours(positions, qkv, *weights)
    np.testing.assert_array_equal(np.float32(values), np.float32(qkv[:, 2:]))
    assert jnp.isfinite(queries).all() and jnp.isfinite(keys).all()


def test_no_rows():
    (queries, *_), (_, *of_weights) = with_gradients(ours, *seeded((0, 4, 16)))
    assert queries.shape == (0, 2, 16) and not np.any(of_weights)


@pytest.mark.parametrize("norms", [False, True])
def test_vmap_is_one_launch_for_each_pass(platform, norms):
    positions, *floats = seeded((3, 5, 4, 32), norms=norms)
    mapped = jax.vmap(ours, (None, 0, *[None] * 2 * norms))
    check(mapped, [positions[0], *floats])
    text = lower_for_gpu(functools.partial(with_gradients, mapped), positions[0], *floats)
    assert kernels_in(text) == ["rotary_qkv", "rotary_qkv_gradient"] and "while" not in text
    calls = jax_ext.explain(functools.partial(with_gradients, mapped), positions[0], *floats)
    assert [call.operation for call in calls] == ["jax_ext.rotary_qkv"] * 2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_sharded(mesh_platform, kind):
    mesh, (positions, *floats) = grid(kind, mesh_platform), seeded((4, 8, 4, 3, 32))
    pairs = zip([positions[0, :, :1], *floats], [P(), P("x", None, "y"), P(), P()], strict=True)
    check(ours, [sharded(mesh, *pair) for pair in pairs])


def test_replicated_weights_under_shard_map():
    specs = {"in_specs": (P("x"), P("x"), P(), P()), "out_specs": P("x")}
    check(jax.shard_map(ours, mesh=grid(AxisType.Auto, "cpu"), **specs), seeded((8, 3, 32)))


def test_nothing_spills(plans):
    lower_for_gpu(functools.partial(with_gradients, ours), *seeded((8, 10, 128)))
    assert len(plans) == 2 and not any(spills(disassemble(lowering.build(x).cubin)) for x in plans)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frequencies": np.ones(16)}, r"shapes \(4, 3, 16\) and \(16,\)"),
        ({"frequencies": np.ones(8, BF16)}, "frequencies is bfloat16.*float32"),
        ({"kv_heads": 2}, "kv_heads is 2, but the 3 heads"),
        ({"kv_heads": 0}, "kv_heads is 0"),
        ({"positions": np.ones(3, int)}, r"\(3,\), which must broadcast to \(4,\)"),
        ({"positions": np.ones(4)}, "positions is float64; pass integers"),
        ({"norm_weights": np.ones(16)}, "norm_weights is no pair"),
        ({"norm_weights": [np.ones(16), np.ones(8)]}, r"each must be a head's, \(16,\)"),
        ({"eps": -1}, "eps is -1"),
    ],
)
def test_bad_arguments(change, message):
    right = {"positions": 0, "frequencies": np.ones(8), "kv_heads": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        jax_ext.rotary_qkv(np.ones((4, 3, 16), BF16), **right | change)


def test_what_it_leaves_to_jax():
    with pytest.raises(TypeError, match="none for its frequencies"):
        jax.grad(lambda x: jax_ext.rotary_qkv(np.ones((3, 2)), 1, x, kv_heads=1)[0].sum())(
            np.ones(1)
        )
    check(ours, operands := seeded((4, 3, 24)))
    assert "multiple of 16, up to 512, not 24" in jax_ext.explain(ours, *operands)[0].reason
