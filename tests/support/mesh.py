"""Helpers for tests on a mesh, whose devices may be in one process or several."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh

import jax_ext
from jax_ext._cli import job
from support.arrays import whole_numbers

EACH = P("x")
IN_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}


def world():
    return Mesh(jax.devices(), "x")


def exit_together():
    """For ranks whose GPU's context has ended. The coordinator's end would abort the others."""
    job.gather(None)
    time.sleep(jax.process_index() == 0)
    os._exit(0)


def run_cases(checks, mesh=None):
    for case in checks:
        start = time.monotonic()
        case(mesh or world())
        print(f"{case.__name__}: {time.monotonic() - start:.1f} s")


def sharded(mesh, array, spec=EACH):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def per_rank(mesh, body, spec=EACH, compiler_options=None, **options):
    """Jits `body`, which takes and returns one rank's values. They are stacked outside."""

    def unstacked(*blocks):
        results = body(*jax.tree.map(lambda block: block[0], blocks))
        return jax.tree.map(lambda result: jnp.asarray(result)[None], results)

    mapped = jax.shard_map(unstacked, mesh=mesh, in_specs=spec, out_specs=spec, **options)
    run = jax.jit(mapped, compiler_options=compiler_options)
    return lambda *arrays: run(*jax.tree.map(lambda x: sharded(mesh, x, spec), arrays))


def assert_shards(got, want, *, bits=False):
    """`want` broadcasts to each result. Checks the shards that this process holds."""
    leaves = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True)
    for (path, result), wanted in leaves:
        for shard in result.addressable_shards:
            a, b = np.asarray(shard.data), np.broadcast_to(wanted, result.shape)[shard.index]
            assert a.dtype == b.dtype, path
            if bits:
                assert a.tobytes() == b.tobytes(), path
            else:
                np.testing.assert_array_equal(np.float64(a), np.float64(b), str(path))


def sum_over_x(x):
    return jax_ext.psum(x, "x")


def check_sum(mesh, count):
    x = whole_numbers(count, (mesh.size, count), np.float32)
    assert_shards(per_rank(mesh, sum_over_x)(x), x.sum(0))


def line(size=4):
    return Mesh(jax.devices("cpu")[:size], "x")


def on_vmap_axis(body, *arrays):
    """In float32 on the CPU, with a vmap standing in for the devices."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        results = jax.jit(jax.vmap(body, axis_name="x"))(*jax.tree.map(np.float32, arrays))
        return jax.tree.map(np.asarray, results)


def derivatives(function, *arrays):
    y, backward = jax.vjp(function, *arrays)
    cotangent = jax.tree.map(lambda y: jnp.sign(y) + (y == 0), y)
    return y, backward(cotangent), jax.jvp(function, arrays, arrays)[1]
