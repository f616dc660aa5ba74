"""fp8 layers on several devices, beside their bfloat16 namesakes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.traffic import moved
from jax import P
from jax.sharding import AxisType, NamedSharding, reshard
from support.arrays import assert_equal, small_operands
from support.kernels import kernels_in, lower_for_gpu
from support.mesh import line, sharded

import jax_ext
from jax_ext import fp8, moe
from ops.fp8.recipe import assert_near, step
from ops.fp8.test_mlp import operands, routing
from ops.moe.test_sharded import grid, partition_as_gpus_do  # noqa: F401

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
# No device has a whole block of tokens.
BATCH, SEQUENCE = 8, 20


def compiled(function, mesh, arrays, specs):
    """A step whose result lies as its cotangent does, and each gradient as its array."""
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=y)
        for x, y in zip(arrays, shardings, strict=True)
    ]
    with jax.set_mesh(mesh if mesh.explicit_axes else None):
        run = jax.jit(step(function), out_shardings=(shardings[-1], *shardings[:-1]))
        return run.lower(*types).compile()


def results(function, mesh, arrays, specs):
    placed = [sharded(mesh, *pair) for pair in zip(arrays, specs, strict=True)]
    return compiled(function, mesh, arrays, specs)(*placed)


def assert_no_more_traffic(ours, namesake, mesh, arrays, specs, tokens):
    """With as many tokens as a training step has. Those are the arrays at these positions."""
    if mesh.devices.flat[0].platform == "cpu":
        many = [
            jax.ShapeDtypeStruct((len(x) * (101 if at in tokens else 1), *x.shape[1:]), x.dtype)
            for at, x in enumerate(arrays)
        ]
        found, limit = (moved(compiled(f, mesh, many, specs), mesh.size) for f in (ours, namesake))
        assert found <= 1.02 * limit


def out_sharding(mesh, spec):
    return {"out_sharding": spec} if mesh.explicit_axes else {}


# Of x (batch, sequence, hidden), w (hidden, heads, head) and the result.
PRODUCTS = {
    "FSDP": (P(("x", "y")), P(("x", "y")), P(("x", "y"))),
    "FSDP and sequence": (P("x", "y"), P("x"), P("x", "y")),
    "FSDP and heads": (P("x"), P("x", "y"), P("x", None, "y")),
    "contraction": (P("x", None, "y"), P("y"), P("x", "y")),
}


@KINDS
@pytest.mark.parametrize("layout", PRODUCTS)
def test_einsum(mesh_platform, kind, layout):
    """Such small whole numbers survive quantising, in any blocks."""
    mesh, specs = grid(kind, mesh_platform), PRODUCTS[layout]
    shapes = (BATCH, SEQUENCE, 1024), (1024, 8, 64), (BATCH, SEQUENCE, 8, 64)
    arrays, how = small_operands(*shapes), out_sharding(mesh, specs[-1])
    ours = functools.partial(fp8.einsum, "btd,dhk->bthk", power_of_two=True, **how)
    namesake = functools.partial(jax_ext.einsum, "btd,dhk->bthk", **how)
    assert_equal(*(results(f, mesh, arrays, specs) for f in (ours, namesake)))
    assert_no_more_traffic(ours, namesake, mesh, arrays, specs, [0, 2])


@KINDS
@pytest.mark.parametrize("spec", [P("x", "y"), P(None, None, ("x", "y"))], ids=str)
def test_shards_that_cut_blocks_are_still_right(kind, spec):
    mesh, arrays = grid(kind, "cpu"), small_operands((8, 200), (200, 6, 4), (8, 6, 4))
    ours = functools.partial(
        fp8.einsum, "td,dhk->thk", power_of_two=True, **out_sharding(mesh, P())
    )
    got = results(ours, mesh, arrays, [P("y", "x"), spec, P()])
    assert_equal(got, step(functools.partial(jnp.einsum, "td,dhk->thk"))(*arrays))


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AxisType.Auto, (P("x"), P("y"), P("x"))),
        (AxisType.Auto, (P("x"), P(None, "x", "y"), P("x", "y"))),
        (AxisType.Explicit, (P(None, "x"), P(None, "x", "y"), P(None, "y"))),
    ],
    ids=["rows and groups", "rows and columns", "contraction and columns"],
)
def test_ragged_dot(mesh_platform, kind, specs):
    mesh, sizes = grid(kind, mesh_platform), np.int32([50, 0, 90, 7])
    arrays = small_operands((160, 256), (4, 256, 512), (160, 512))
    how = {"group_sizes": sizes, **out_sharding(mesh, specs[-1])}
    ours = functools.partial(fp8.ragged_dot, power_of_two=True, **how)
    namesake = functools.partial(jax_ext.ragged_dot, **how)
    assert_equal(*(results(f, mesh, arrays, specs) for f in (ours, namesake)))
    # The namesake may gather the groups and repeat the work, which this backward pass never does.
    if not specs[1][0]:
        assert_no_more_traffic(ours, namesake, mesh, arrays, specs, [0, 2])


# Of the tokens; and the axes of the experts, the weights' hidden size and the width.
MLPS = {
    "FSDP": (P(("x", "y")), None, ("x", "y"), None),
    "FSDP and width": (P("x"), None, "x", "y"),
    "tokens and experts": (P("x"), "y", None, None),
}


def assert_like_one_device(layer, mesh, arrays, specs):
    """Blocks of tokens differ with the shards, and so the rounding of the weights' gradients."""
    got = results(functools.partial(layer, fp8=True), mesh, arrays, specs)
    want = jax.jit(step(functools.partial(layer, fp8=True, is_whole=True)))(*arrays)
    assert_near(got[:2], want[:2], 0.01)
    assert_near(got, want, 0.07)
    tokens = [at for at, x in enumerate(arrays) if len(x) == len(arrays[0])]
    assert_no_more_traffic(functools.partial(layer, fp8=True), layer, mesh, arrays, specs, tokens)


@KINDS
@pytest.mark.parametrize(("layout", "is_fused"), [("FSDP", False), ("FSDP and width", True)])
def test_gated_mlp(mesh_platform, kind, layout, is_fused):
    mesh, (tokens, _, h, n) = grid(kind, mesh_platform), MLPS[layout]
    x, gate, up, down, dy = map(jnp.bfloat16, operands(BATCH * SEQUENCE, 1024, 512))
    inward, specs = (
        ([jnp.stack([gate, up], 1)], [P(h, None, n)]) if is_fused else ([gate, up], [P(h, n)] * 2)
    )

    def layer(x, *w, is_whole=False, **how):
        how |= {} if is_whole else out_sharding(mesh, tokens)
        return jax_ext.gated_mlp(x, w[0], None if is_fused else w[1], w[-1], **how)

    assert_like_one_device(layer, mesh, [x, *inward, down, dy], [tokens, *specs, P(n, h), tokens])


@KINDS
@pytest.mark.parametrize("layout", ["FSDP and width", "tokens and experts"])
def test_experts(mesh_platform, kind, layout):
    mesh, (tokens, g, h, n) = grid(kind, mesh_platform), MLPS[layout]
    x, *matrices, dy = map(jnp.bfloat16, operands(96, 256, 512, [4]))
    ids, weights = routing(96, 4, 2)

    def layer(x, weights, gate, up, down, b_down, is_whole=False, **how):
        own = np.resize(ids, weights.shape)
        own = reshard(own, tokens) if mesh.explicit_axes and not is_whole else own
        return moe.experts(x, own, weights, gate, up, down, b_down=b_down, **how)

    arrays = [x, weights, *matrices, matrices[2][:, 0], dy]
    specs = [tokens, tokens, P(g, h, n), P(g, h, n), P(g, n, h), P(g), tokens]
    assert_like_one_device(layer, mesh, arrays, specs)


def test_in_shard_map():
    x, *weights, dy = operands(512, 136, 72, [4])
    ids, shares = routing(512, 4, 2)

    def layers(x, ids, shares, *w):
        dense = jax_ext.gated_mlp(x, *(y[0] for y in w), fp8=True)
        stacked = fp8.einsum("etk,ekn->etn", x.reshape(4, -1, 136), w[0]).reshape(-1, 72)
        grouped = fp8.ragged_dot(stacked, w[2], np.int32([9, 0, 100, 3]))
        return (
            dense
            + grouped
            + moe.experts(x, ids, shares, *w, b_gate=w[0][:, 0], b_up=w[1][:, 0], fp8=True)
        )

    mapped = jax.shard_map(
        layers, mesh=line(4), in_specs=(*[P("x")] * 3, *[P()] * 3), out_specs=P("x")
    )

    def one_by_one(x, *w):
        parts = zip(*(jnp.split(y, 4) for y in (x, ids, shares)), strict=True)
        return jnp.concatenate([layers(*part, *w) for part in parts])

    run = step(lambda x, *w: mapped(x, ids, shares, *w))
    assert_near(jax.jit(run)(x, *weights, dy), jax.jit(step(one_by_one))(x, *weights, dy), 1e-3)
    placed = [sharded(line(4), y, P()) for y in (x, *weights, dy)]
    assert "fp8_gate_gradient" in kernels_in(lower_for_gpu(run, *placed))


def test_shard_map_may_not_split_quantised_matrices():
    """One spec would give a device block (i, j) of one orientation, and (j, i) of the other."""
    x, w = small_operands((8, 512), (512, 512))
    run = jax.shard_map(
        functools.partial(fp8.einsum, "tk,kn->tn"),
        mesh=grid(AxisType.Auto, "cpu"),
        in_specs=(P(None, "x"), P("x", "y")),
        out_specs=P("x", "y"),
    )
    with pytest.raises(TypeError, match=r"matrices of \(512, 512\); call .* inside shard_map"):
        run(x, fp8.quantize_weights(w))


def test_a_gradient_is_split_though_nothing_saved_is():
    mesh, arrays = grid(AxisType.Explicit, "cpu"), small_operands((8, 200), (200, 256), (8, 256))
    ours = functools.partial(fp8.einsum, "tk,kn->tn", power_of_two=True)
    assert_equal(results(ours, mesh, arrays, [P(), P("x"), P()]), step(jnp.matmul)(*arrays))


def test_unreduced_results_and_reduced_weights():
    mesh, (x, w, dy) = grid(AxisType.Explicit, "cpu"), small_operands((8, 256), (256, 16), (8, 16))

    def partial_sums(einsum, x, w):
        return reshard(einsum("tk,kn->tn", x, w, out_sharding=P(unreduced={"x"})), P())

    def late_gradient(einsum, x, w):
        return einsum("tk,kn->tn", x, reshard(w, P(reduced={"x"})))

    ours = functools.partial(fp8.einsum, power_of_two=True)
    for function, specs in [
        (partial_sums, [P(None, "x"), P("x"), P()]),
        (late_gradient, [P("x"), P(), P("x")]),
    ]:
        got = results(functools.partial(function, ours), mesh, (x, w, dy), specs)
        assert_equal(got, step(jnp.matmul)(x, w, dy))
