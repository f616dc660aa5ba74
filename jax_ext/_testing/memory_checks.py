"""Checks of symmetric arrays, and of memory that is shared with NumPy."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

import jax_ext
from jax_ext._testing import check

_COUNT = 1 << 19  # Of float32, too many for a push.


def checks(ranks: int) -> Iterator[check.Check]:
    yield check.Check(
        ("symmetric", "Runtime", "memory_stats"),
        "empty, zeros and put",
        check.Needs.DEVICE,
        lambda mesh: functools.partial(_symmetric_arrays, mesh),
    )
    in_place = check.Comparison(
        _sum_in_the_heap,
        check.whole_operands(ranks, (_COUNT,), dtype=np.float32, limit=999),
        lambda x: check.on_each(ranks, x.sum(0)),
        symmetric=True,
        donate=(0,),
    )
    yield check.Check(
        ("symmetric", "collective_tuning"), "psum in place", check.Needs.PEER_MEMORY, in_place
    )
    names = "from_numpy", "to_numpy", "host_empty"
    yield check.Check(names, "without a copy", check.Needs.DEVICE, lambda _: _sharing_with_numpy)


def _sum_in_the_heap(x: jax.Array) -> jax.Array:
    with jax_ext.collective_tuning(symmetric=True):
        return jax_ext.psum(x, check.AXIS)


def _symmetric_arrays(mesh: Mesh) -> None:
    inputs = check.whole_operands(mesh.shape[check.AXIS], (_COUNT,), dtype=np.float32, limit=999)
    (values,) = inputs(np.random.default_rng(0))
    with jax_ext.Runtime():
        copy = jax_ext.symmetric.put(check.on_ranks(mesh, values))
        zeros = jax_ext.symmetric.zeros(copy.shape, copy.dtype, check.split(mesh))
        empty = jax_ext.symmetric.empty(copy.shape, copy.dtype, check.split(mesh))
        check.compare([copy, zeros], [values, 0 * values])
        taken = sum(s.data.nbytes for x in (copy, zeros, empty) for s in x.addressable_shards)
        if (counted := jax_ext.memory_stats()["bytes_in_use"]) < taken:
            raise check.Wrong(
                f"memory_stats counts {counted} bytes in use, but arrays take {taken}"
            )


def _sharing_with_numpy() -> None:
    host, ramp = jax_ext.host_empty(1024, np.float32), np.arange(1024, dtype=np.float32)
    for device in jax.local_devices():
        array = jax_ext.from_numpy(host, device=device, copy=False)
        for offset in (1, 2):
            host[:] = ramp + offset
            check.compare(2 * array, 2 * (ramp[None] + offset))
        if not np.shares_memory(jax_ext.to_numpy(array, copy=False), host):
            raise check.Wrong(f"to_numpy copied an array on {device}")
