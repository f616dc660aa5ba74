"""A product on Explicit mesh axes. Types say how its arrays lie, so it becomes a `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.sharding import (
    AbstractMesh,
    NamedSharding,
    PartitionSpec,
    auto_axes,
    get_abstract_mesh,
    reshard,
)

from jax_ext._base.mesh_types import check_summed, varying_over
from jax_ext._dispatch.sharding import splits
from jax_ext._dispatch.sharding.splits import Array, OnShards, Split, Subscripts

type Axes = tuple[str, ...]
type OutSharding = NamedSharding | PartitionSpec | None


def mesh_around(avals: Sequence[Any]) -> AbstractMesh:
    """Empty if neither the context nor an array has one."""
    meshes = [get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def result_sharding(
    operation: str, like: Callable[..., jax.Array], operands: Sequence[jax.Array], out: OutSharding
) -> NamedSharding | None:
    """What JAX gives `like(*operands, out_sharding=out)`. It also raises JAX's errors."""
    check_summed(operation, operands)
    if out is None and not mesh_around([jax.typeof(x) for x in operands]).explicit_axes:
        return None
    (result,) = jax.make_jaxpr(functools.partial(like, out_sharding=out))(*operands).out_avals
    return sharding_of(result)


def sharding_of(aval: Any) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def with_batch(
    sharding: NamedSharding | None, operands: Sequence[jax.Array], dims: Sequence[int | None]
) -> NamedSharding | None:
    """A result's sharding once `vmap` has put a first dimension before it."""
    aval, dim = next(
        (jax.typeof(x), d) for x, d in zip(operands, dims, strict=True) if d is not None
    )
    if not aval.sharding.mesh.explicit_axes and sharding is None:
        return None
    sharding = sharding or aval.sharding.update(spec=PartitionSpec())
    partitions = (aval.sharding.spec.partitions[dim], *sharding.spec.partitions)
    return sharding.update(spec=sharding.spec.update(partitions=partitions))


def over_shards(
    on_shards: OnShards, subscripts: Subscripts, operands: Sequence[jax.Array], result: ShapedArray
) -> Sequence[jax.Array]:
    mesh = mesh_around([*map(jax.typeof, operands), result])
    idle = {axis for axis in mesh.auto_axes if mesh.shape[axis] == 1}
    unreduced = result.sharding.spec.unreduced
    if idle != set(mesh.auto_axes) and not unreduced:
        # With all axes Auto, XLA can still tell a kernel its shard. Under shard_map it could not.
        whole = functools.partial(on_shards, None)
        return auto_axes(whole, axes=mesh.explicit_axes, out_sharding=result.sharding)(operands)

    avals = [*map(jax.typeof, operands), result]
    named = {
        _split(mesh, axes[:count]): axes[:count]
        for aval in avals
        for axes in map(_axes, aval.sharding.spec.partitions)
        for count in range(1, len(axes) + 1)
    }
    *arrays, result_array = (_described(mesh, aval) for aval in avals)
    division = splits.choose(subscripts, arrays, result_array, named.__contains__)
    chosen = {letter: named[split] for letter, split in division.splits.items()}
    summed = [axis for letter in subscripts.summed for axis in chosen.get(letter, ())]
    scatters = {letter: chosen[over] for letter, over in division.scatters.items()}
    of_result = chosen | {x: (*chosen.get(x, ()), *axes) for x, axes in scatters.items()}

    def total(x: jax.Array) -> jax.Array:
        for letter, axes in scatters.items():
            dim = subscripts.result.index(letter)
            x = lax.psum_scatter(x, axes, scatter_dimension=dim, tiled=True)
        done = unreduced.union(*scatters.values())
        x = lax.psum(x, tuple(axis for axis in summed if axis not in done))
        # Along these axes each device has the whole sum, of which only one may count.
        if repeated := tuple(sorted(unreduced.difference(summed))):
            x = jnp.where(lax.axis_index(repeated) == 0, x, 0)
        x = varying_over(x, unreduced)
        return lax.pcast(x, tuple(sorted(unreduced)), to="unreduced") if unreduced else x

    shard = division.shard(
        subscripts,
        [aval.shape for aval in avals],
        lambda letter: lax.axis_index(chosen[letter]),
        total if summed or unreduced else None,
    )
    specs = tuple(PartitionSpec(*map(chosen.get, letters)) for letters in subscripts.operands)
    mapped = jax.shard_map(
        lambda *shards: on_shards(shard, shards),
        mesh=mesh,
        in_specs=specs,
        out_specs=PartitionSpec(*map(of_result.get, subscripts.result), unreduced=unreduced),
        axis_names={*mesh.explicit_axes, *idle},
        check_vma=bool(unreduced),
    )
    results = mapped(*reshard(tuple(operands), tuple(NamedSharding(mesh, s) for s in specs)))
    return reshard(results, NamedSharding(mesh, result.sharding.spec))


def _axes(partition: Any) -> Axes:
    return (partition,) if isinstance(partition, str) else tuple(partition or ())


def _split(mesh: AbstractMesh, axes: Axes) -> Split | None:
    places = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))
    part = np.zeros(mesh.axis_sizes, int)
    for axis in axes:
        part = part * mesh.shape[axis] + places[axis]
    return tuple(part.ravel().tolist()) if part.any() else None


def _described(mesh: AbstractMesh, aval: ShapedArray) -> Array:
    along = [_split(mesh, _axes(partition)) for partition in aval.sharding.spec.partitions]
    return Array(aval.shape, aval.dtype.itemsize, along)
