"""The expert layer on several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.traffic import moved
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from support.mesh import sharded

from jax_ext import moe
from jax_ext._dispatch.sharding import auto
from ops.moe.layers import Size, assert_near, expected, ours, plain, seeded, stored, with_gradients

SIZE = Size(tokens=96, hidden=64, width=128, experts=8, k=2)
# The axes that split the tokens, the experts, the weights' hidden size and the width.
SPLITS = {
    "tokens": (("x", "y"), None, None, None),
    "width": (None, None, None, ("x", "y")),
    "tokens and width": ("x", None, None, "y"),
    "FSDP and width": ("x", None, "x", "y"),
    "tokens and experts": ("x", "y", None, None),
}


@pytest.fixture(autouse=True)
def partition_as_gpus_do(monkeypatch):
    monkeypatch.setattr(auto, "PLATFORMS", ("cpu", "cuda"))


def grid(kind, platform):
    devices = jax.devices(platform)
    shape = (2, len(devices) // 2) if len(devices) > 1 else (1, 1)
    return jax.make_mesh(shape, ("x", "y"), (kind, kind), devices=devices)


def specs(t, g, h, n):
    of_weights = {"w_gate": P(g, h, n), "w_up": P(g, h, n), "w_down": P(g, n, h)}
    return {
        "x": P(t),
        "weights": P(t),
        **of_weights,
        "b_gate": P(g, n),
        "b_up": P(g, n),
        "b_down": P(g),
    }


def compiled_step(layer, mesh, arguments, of_arrays, **options):
    """With its operands. Gradients lie as their arguments do."""
    of_arrays = {name: of_arrays[name] for name in arguments[0]}
    tokens = of_arrays["x"]
    operands = jax.tree.map(
        functools.partial(sharded, mesh), arguments, (of_arrays, tokens, tokens)
    )
    results = jax.tree.map(lambda spec: NamedSharding(mesh, spec), {"y": tokens, **of_arrays})
    with jax.set_mesh(mesh if mesh.explicit_axes else None):
        step = jax.jit(functools.partial(with_gradients, layer, **options), out_shardings=results)
        return step.lower(*operands).compile(), operands


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
@pytest.mark.parametrize("split", SPLITS)
def test_results_and_traffic(mesh_platform, kind, split):
    mesh, of_arrays = grid(kind, mesh_platform), specs(*SPLITS[split])
    arguments = seeded(SIZE, biases=True)
    step, operands = compiled_step(ours, mesh, arguments, of_arrays)
    assert_near(step(*operands), expected(*arguments), 0.02)
    text = step.as_text()
    assert "FSDP" in split or not ("all-gather" in text or "all-to-all" in text)
    if mesh_platform == "cpu" and kind == AxisType.Auto and "experts" not in split:
        arguments = seeded(SIZE, dtype=np.float32)
        amounts = [moved(compiled_step(f, mesh, arguments, of_arrays)[0], 4) for f in (ours, plain)]
        assert amounts[0] <= amounts[1]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
@pytest.mark.parametrize("fusion", ["concatenated", "interleaved"])
def test_fused_weights_split_by_their_width(kind, fusion):
    arrays, ids, dy = seeded(SIZE)
    fused, want = (stored(x, fusion) for x in (arrays, expected(arrays, ids, dy)))
    of_arrays = specs("x", None, None, "y")
    if fusion == "concatenated":
        fused, want = (x | {"w_gate": x["w_gate"].reshape(8, 64, 2, 128)} for x in (fused, want))
        of_arrays["w_gate"] = P(None, None, None, "y")
    options = {"interleaved": fusion == "interleaved"}
    step, operands = compiled_step(ours, grid(kind, "cpu"), (fused, ids, dy), of_arrays, **options)
    assert_near(step(*operands), want, 0.02)
    assert "all-gather" not in step.as_text() and "all-to-all" not in step.as_text()


def test_reduced_weights():
    def layer(arrays, ids):
        reduced = {x: jax.reshard(arrays[x], P(reduced={"x"})) for x in ("w_gate", "w_down")}
        return ours(arrays | reduced, ids)

    mesh, arguments = grid(AxisType.Explicit, "cpu"), seeded(SIZE)
    step, operands = compiled_step(layer, mesh, arguments, specs("x", None, None, None))
    assert_near(step(*operands), expected(*arguments), 0.02)


def test_a_split_between_the_gate_and_up_is_an_error():
    arrays, ids, dy = seeded(SIZE)
    arguments = stored(arrays, "concatenated"), ids, dy
    with pytest.raises(ValueError, match=r"keep it as \(8, 64, 2, 128\)"):
        compiled_step(ours, grid(AxisType.Explicit, "cpu"), arguments, specs(None, None, None, "y"))


def test_shard_map_with_an_offset(mesh_platform):
    mesh, of_arrays = grid(AxisType.Auto, mesh_platform), specs("x", "y", None, None)

    @jax.shard_map(mesh=mesh, in_specs=(of_arrays, P("x")), out_specs=P("x"))
    def layer(arrays, ids):
        offset = lax.axis_index("y") * len(arrays["w_down"])
        return lax.psum(ours(arrays, ids, expert_offset=offset), "y")

    arguments = seeded(SIZE, biases=True)
    step, operands = compiled_step(layer, mesh, arguments, of_arrays)
    assert_near(step(*operands), expected(*arguments), 0.02)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
@pytest.mark.parametrize(
    "options",
    [{}, {"score": "sigmoid", "bias": np.arange(16) / 64, "groups": 4, "top_groups": 2}],
    ids=["free", "limited"],
)
def test_routing_stays_on_each_devices_tokens(mesh_platform, kind, options):
    mesh = grid(kind, mesh_platform)
    logits = np.random.default_rng(0).standard_normal((2, 12, 16), np.float32)

    def loss(logits):
        found = moe.route(logits, 3, **options)
        return jnp.sum(found.weights * found.expert_ids), found

    want = jax.jit(jax.grad(loss, has_aux=True))(logits)
    with jax.set_mesh(mesh):
        operand = sharded(mesh, logits, P("x", "y"))
        step = jax.jit(jax.grad(loss, has_aux=True)).lower(operand).compile()
    assert "all-gather" not in step.as_text()
    for a, b in zip(jax.tree.leaves(step(operand)), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-5)
