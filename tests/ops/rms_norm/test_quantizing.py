"""A norm quantises its rows for the fp8 layers that take them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.kernels import kernels_in, lower_for_gpu
from support.mesh import sharded

import jax_ext
from jax_ext import fp8
from ops.fp8.recipe import assert_near, step, uneven
from ops.moe.test_sharded import grid, partition_as_gpus_do  # noqa: F401

BF16 = jnp.bfloat16


def layers(x, scale, w, between=lambda x: x, powers=(False,), uses_floats=False):
    norm = jax.jit(functools.partial(jax_ext.rms_norm, eps=0.25))
    normed, stream = norm(x, scale, residual=x[..., ::-1])
    normed = between(normed)
    ys = [fp8.einsum("...k,kn->...n", normed, w, power_of_two=power) for power in powers]
    return jnp.concatenate([*ys, stream, *[normed] * uses_floats], -1)


def both(**options):
    """The barrier hides the norm from the layers."""

    def run(x, scale, w, between):
        layer = functools.partial(layers, between=between, **options)
        return step(layer)(x, scale, w, jnp.cos(jnp.float32(layer(x, scale, w) > 0)))

    hidden = jax.custom_jvp(lambda x: lax.optimization_barrier(x))
    hidden.defjvp(lambda x, dx: (hidden(*x), *dx))
    return [functools.partial(run, between=x) for x in (lambda x: x, hidden)]


def seeded(shape, dtype=BF16):
    shapes = shape, (1, shape[-1]), (shape[-1], 128)
    x, scale, w = (uneven(at, sides).astype(dtype) for at, sides in enumerate(shapes))
    x[..., 1, :] = 0
    return x, scale[0], w


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 70, 4096), BF16, {}),
        ((301, 128), np.float32, {"powers": (True,), "uses_floats": True}),
        ((40, 1152), jnp.float16, {"powers": (False, True, False)}),
        ((9, 384), np.float32, {}),
        ((9, 200), BF16, {}),
    ],
    ids=str,
)
def test_no_bit_changes(platform, shape, dtype, options):
    exact = {"xla_allow_excess_precision": False}
    got, want = (jax.jit(x, compiler_options=exact)(*seeded(shape, dtype)) for x in both(**options))
    assert_near(got, want, 0)


@pytest.mark.parametrize(
    ("options", "results"),
    [({}, 3), ({"uses_floats": True}, 4), ({"powers": (False, False)}, 3)],
    ids=str,
)
def test_a_launch_is_saved(plans, options, results):
    def kernels(**more):
        layer = functools.partial(layers, **options, **more)
        return kernels_in(lower_for_gpu(lambda *x: jax.vjp(layer, *x)[0], *seeded((16, 256))))

    assert "fp8_quantize" not in kernels()
    assert [len(x.outputs) for x in plans if x.code.name == "jax_ext_rms_norm"] == [results]
    assert "fp8_quantize" in kernels(between=jnp.negative)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_sharded(mesh_platform, kind):
    mesh, operands = grid(kind, mesh_platform), seeded((4, 256, 256))
    given = [sharded(mesh, *pair) for pair in zip(operands, [P("x", "y"), P(), P()], strict=True)]
    assert_near(*(jax.jit(run)(*given) for run in both()), 0.01)


def test_a_symbolic_width():
    (width,) = jax.export.symbolic_shape("width")
    types = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(9, width), (width,)])
    exported, operands = jax.export.export(jax.jit(jax_ext.rms_norm))(*types), seeded((9, 256))[:2]
    assert_near(exported.call(*operands), jax_ext.rms_norm(*operands), 0.01)
