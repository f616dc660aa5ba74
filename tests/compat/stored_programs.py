"""The programs in fixtures/. Run this file to export those that the current format lacks.

Between them they use every attribute and every parameter record that a stored program can.
Released fixtures never change, so neither do the results of these functions.
"""

import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import P
from kernel.test_im2col import PLANE, from_next_rank, gather
from ring_across_hosts import ring_put
from support.arrays import small_operands
from support.kernels import GATHERED, gather_rows, reverse_grid, saxpy

import jax_ext
from jax_ext import _native
from jax_ext._ops.collectives import network
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern
from jax_ext._ops.collectives.tuning import Tuning

FIXTURES = Path(__file__).parents[1] / "fixtures"
TARGETS = ["jax_ext_launch", "jax_ext_collective", "jax_ext_uncaptured_collective"]
RANKS = 2
OPERANDS = small_operands((128, 64), (64, 64))


def on_one_device(x, w):
    grouped = jax_ext.ragged_dot(x, jnp.stack([w, -w]), jnp.array([50, 70]))
    return saxpy(jnp.float32(jax_ext.matmul(x, w)), jnp.float32(grouped), scale=3.0)


def on_each_rank(x, w):
    with jax_ext.collective_tuning(push_bytes=0):
        direct = jax_ext.psum(x, "x")
    return [
        direct,
        jax_ext.all_gather(x, "x", tiled=True),
        jax_ext.all_gather_matmul(x, w, "x"),
        jax_ext.matmul_psum_scatter(x, w, "x"),
        jax_ext.psum_rms_norm(x, x, w[0], "x")[1],
    ]


def on_ranks(mesh):
    return jax.shard_map(on_each_rank, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))


def patches(mesh):
    """Users' kernels, one with NCCL's device communicator."""

    def own_and_next(x):
        return gather(x, PLANE.loads(), case=PLANE), from_next_rank(x)

    return jax.shard_map(own_and_next, mesh=mesh, in_specs=P(), out_specs=P("x"))


def sum_in_the_heap(mesh):
    def on_each(x):
        with jax_ext.collective_tuning(push_bytes=0, symmetric=True):
            return jax_ext.psum(x, "x")

    return jax.shard_map(on_each, mesh=mesh, in_specs=P("x"), out_specs=P("x"))


def checked(mesh):
    """A mean, slices that the kernel checks, and sizes that the route without one does."""

    def on_each(x, w):
        other = jnp.arange(RANKS) != jax.lax.axis_index("x")
        starts, sizes = jnp.zeros(RANKS, int), len(x) * other
        swapped = jax_ext.ragged_all_to_all(x, 0 * x, starts, sizes, starts, sizes, axis_name="x")
        wide = jax_ext.ragged_dot(jnp.float32(x), jnp.float32(w)[None], sizes.sum()[None])
        return [jax_ext.pmean(x, "x"), swapped, wide]

    return jax.shard_map(on_each, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))


def overlapped(mesh):
    """Started calls, of several arrays and types."""

    def on_each(x, w):
        with jax_ext.collective_tuning(push_bytes=0):
            gathered = jax_ext.all_gather_start(x, "x", tiled=True)
        sums = jax_ext.psum_start([x, jnp.float32(x[:3])], "x")
        scaled = jax_ext.start(saxpy, jnp.float32(x), jnp.float32(x))
        return [jax_ext.matmul(x, w), gathered.done(), *sums.done(), scaled.done()]

    return jax.shard_map(on_each, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))


def across_hosts(mesh):
    """Kernels with GIN: a user's, and the built-in collectives' own."""

    def on_each(x):
        gather = CollectiveParams("all_gather", Pattern.ALL_GATHER, jax_ext.Team("x"), Tuning())
        return [ring_put(x, axis_name="x"), network.copy(x, gather).reshape(-1, x.shape[1])]

    return jax.shard_map(on_each, mesh=mesh, in_specs=P("x"), out_specs=P("x"))


def dispatched(mesh):
    """Tokens that go to one or both ranks and come back, pushed and then directly."""

    def there_and_back(x, push_tokens):
        ids = jnp.arange(len(x))[:, None] % jnp.array([1, 2])
        # A program keeps its grids, and these must fit one of 8 virtual GPUs.
        with jax_ext.collective_tuning(push_tokens=push_tokens, max_blocks=16):
            sent = jax_ext.moe.dispatch(x, ids, jnp.ones(ids.shape), RANKS, "x")
        return jax_ext.moe.combine(sent.x, sent)

    def on_each(x):
        return [there_and_back(x, len(x)), there_and_back(x, 0)]

    return jax.shard_map(on_each, mesh=mesh, in_specs=P("x"), out_specs=P("x"))


def structs(table, bias):
    """A struct with a tensor map and an offset, a zeroed output, and a cooperative launch."""
    return reverse_grid(gather_rows(table, bias).ravel())


def export(function, *operands):
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    exporter = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=unchecked)
    return exporter(*operands)


def stored(name, since=1):
    """The program of that name in every format that has it."""
    paths = [FIXTURES / f"format-{n}/{name}.gz" for n in range(since, _native.FORMAT_VERSION + 1)]
    return [jax.export.deserialize(bytearray(gzip.decompress(x.read_bytes()))) for x in paths]


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths of this machine.
    (folder := FIXTURES / f"format-{_native.FORMAT_VERSION}").mkdir(exist_ok=True)
    mesh = jax.sharding.AbstractMesh((RANKS,), ("x",))

    def typed(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    x, w = typed(OPERANDS[0], P("x")), typed(OPERANDS[1], P())
    for name, exported in [
        ("one_device", export(on_one_device, *OPERANDS)),
        ("ranks", export(on_ranks(mesh), x, w)),
        ("patches", export(patches(mesh), typed(PLANE.images(), P()))),
        ("symmetric", export(sum_in_the_heap(mesh), x)),
        ("checked", export(checked(mesh), x, w)),
        ("overlapped", export(overlapped(mesh), x, w)),
        ("across_hosts", export(across_hosts(mesh), x)),
        ("dispatched", export(dispatched(mesh), x)),
        ("structs", export(structs, *GATHERED.operands)),
    ]:
        if not (path := folder / f"{name}.gz").exists():
            path.write_bytes(gzip.compress(exported.serialize(), mtime=0))
