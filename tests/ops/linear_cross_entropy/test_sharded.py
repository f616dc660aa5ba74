"""`linear_cross_entropy` with its tokens and its vocabulary split."""

import functools

import jax
import numpy as np
import pytest
from dispatch.traffic import moved
from jax import P
from jax.sharding import AxisType, NamedSharding
from support.mesh import sharded

import jax_ext
from ops.linear_cross_entropy.heads import (
    ALL_OPTIONS,
    assert_near,
    expected,
    seeded,
    with_gradients,
)
from ops.moe.test_sharded import grid, partition_as_gpus_do  # noqa: F401

TOKENS, WORDS, HIDDEN = 64, 8 * 251, 32
OPERANDS = seeded(TOKENS, WORDS, HIDDEN)
# Of the tokens and of the weights.
SPLITS = {
    "words": (P(), P(None, ("x", "y"))),
    "tokens and words": (P("x"), P(None, "y")),
    "FSDP and words": (P("x"), P("x", "y")),
}


def run_on(mesh, head, tokens, weights, step=with_gradients, options=ALL_OPTIONS):
    specs = tokens, weights, tokens, tokens
    operands = [sharded(mesh, *pair) for pair in zip(OPERANDS, specs, strict=True)]
    results = tuple(NamedSharding(mesh, spec) for spec in (tokens, tokens, weights))
    with jax.set_mesh(mesh if mesh.explicit_axes else None):
        program = jax.jit(functools.partial(step, head=head), out_shardings=results)
        compiled = program.lower(*operands).compile()
        assert_near(compiled(*operands), expected(*OPERANDS, **options), 0.008)
    return compiled


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
@pytest.mark.parametrize("split", SPLITS)
def test_under_jit(mesh_platform, kind, split):
    head = functools.partial(jax_ext.linear_cross_entropy, **ALL_OPTIONS)
    compiled = run_on(grid(kind, mesh_platform), head, *SPLITS[split])
    if split == "words":  # The tokens' gradient, and a few numbers for each token.
        assert moved(compiled, count := jax.device_count(mesh_platform)) < 8 * TOKENS * (
            HIDDEN + 5 * count
        )


@pytest.mark.parametrize(
    ("check_vma", "options"), [(True, ALL_OPTIONS), (False, ALL_OPTIONS), (True, {})]
)
def test_under_shard_map(mesh_platform, check_vma, options):
    mesh, (tokens, weights) = grid(AxisType.Auto, mesh_platform), SPLITS["tokens and words"]
    head = jax.shard_map(
        functools.partial(jax_ext.linear_cross_entropy, axis_name="y", **options),
        mesh=mesh,
        in_specs=(tokens, weights, tokens),
        out_specs=tokens,
        check_vma=check_vma,
    )
    run_on(mesh, head, tokens, weights, options=options)


def test_gradients_within_a_shard_map_take_three_products():
    mesh, (tokens, weights) = grid(AxisType.Auto, "cpu"), SPLITS["tokens and words"]
    head = functools.partial(jax_ext.linear_cross_entropy, axis_name="y", **ALL_OPTIONS)

    def step(*operands, head):
        specs = {
            "in_specs": (tokens, weights, tokens, tokens),
            "out_specs": (tokens, tokens, weights),
        }
        return jax.shard_map(functools.partial(with_gradients, head=head), mesh=mesh, **specs)(
            *operands
        )

    run_on(mesh, head, tokens, weights, step)
    calls = jax_ext.explain(functools.partial(step, head=head), *OPERANDS)
    assert sum(x.flops for x in calls) == 3 * 2 * TOKENS * WORDS * HIDDEN / mesh.size


def test_a_label_past_all_devices_words():
    x, w, *_ = OPERANDS
    head = functools.partial(jax_ext.linear_cross_entropy, axis_name=("x", "y"))
    mesh, specs = grid(AxisType.Auto, "cpu"), (P(), SPLITS["words"][1], P())
    run = jax.jit(jax.shard_map(head, mesh=mesh, in_specs=specs, out_specs=P()))
    np.testing.assert_array_equal(np.isnan(run(x[:2], w, np.int32([WORDS - 1, WORDS]))), [0, 1])
