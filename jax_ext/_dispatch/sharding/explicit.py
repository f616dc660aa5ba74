"""An operation on Explicit mesh axes. Types say how its arrays lie, so it is a `shard_map`."""

import functools
import math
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
from jax_ext._dispatch.sharding.notation import Subscripts
from jax_ext._dispatch.sharding.splits import Array, OnShards, Split, Work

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


def specs_of(arrays: Sequence[jax.Array]) -> tuple[PartitionSpec | None, ...]:
    return tuple(y.spec if (y := sharding_of(jax.typeof(x))) else None for x in arrays)


def not_reduced(x: jax.Array) -> jax.Array:
    """For an operation whose backward pass gives whole sums."""
    sharding = jax.typeof(x).sharding
    plain = sharding.update(spec=PartitionSpec(*sharding.spec.partitions))
    return reshard(x, plain) if sharding.spec.reduced else x


def with_batch(
    sharding: NamedSharding | None, operands: Sequence[jax.Array], dims: Sequence[int | None]
) -> NamedSharding | None:
    """A result's sharding once `vmap` has put a first dimension before it."""
    if sharding is None:
        return None
    aval, dim = next(
        (jax.typeof(x), d) for x, d in zip(operands, dims, strict=True) if d is not None
    )
    partitions = (aval.sharding.spec.partitions[dim], *sharding.spec.partitions)
    return sharding.update(spec=sharding.spec.update(partitions=partitions))


def like_operands(subscripts: Subscripts, operands: Sequence[Any], results: Any) -> list[Any]:
    """The results' types, with each dimension split as the first operand that splits its letter."""
    mesh = mesh_around(operands)
    held = {
        letter: _axes(partition)
        for letters, aval in reversed([*zip(subscripts.operands, operands, strict=True)])
        for letter, partition in zip(letters, aval.sharding.spec.partitions, strict=True)
        if partition
    }

    def typed(letters: str, aval: Any) -> Any:
        taken: list[Axes] = []
        for axes, side in zip((held.get(x, ()) for x in letters), aval.shape, strict=True):
            is_free = not any(set(axes) & set(earlier) for earlier in taken)
            fits = side % math.prod(mesh.shape[axis] for axis in axes) == 0
            taken.append(axes if is_free and fits else ())
        return aval.update(sharding=NamedSharding(mesh, PartitionSpec(*(x or None for x in taken))))

    return [*map(typed, subscripts.results, results)]


def ending_in(spec: PartitionSpec | None, aval: Any) -> Any:
    """A type whose last dimensions lie as `spec` says."""
    if spec is None:
        return aval
    leading = aval.sharding.spec.partitions[: aval.ndim - len(spec)]
    return aval.update(sharding=aval.sharding.update(spec=PartitionSpec(*leading, *spec)))


def over_shards(
    on_shards: OnShards, work: Work, operands: Sequence[jax.Array], results: Sequence[ShapedArray]
) -> Sequence[jax.Array]:
    avals, subscripts = [*map(jax.typeof, operands), *results], work.subscripts
    mesh = mesh_around(avals)
    idle = {axis for axis in mesh.auto_axes if mesh.shape[axis] == 1}
    wanted = [NamedSharding(mesh, result.sharding.spec) for result in results]
    unreduced = results[0].sharding.spec.unreduced
    if idle != set(mesh.auto_axes) and not unreduced:
        # With all axes Auto, XLA can still tell a kernel its shard. Under shard_map it could not.
        whole = functools.partial(on_shards, None)
        return auto_axes(whole, axes=mesh.explicit_axes, out_sharding=wanted)(operands)

    named = {
        _split(mesh, axes[:count]): axes[:count]
        for aval in avals
        for axes in map(_axes, aval.sharding.spec.partitions)
        for count in range(1, len(axes) + 1)
    }
    arrays, count = [_described(mesh, aval) for aval in avals], len(operands)
    division = splits.choose(work, arrays[:count], arrays[count:], named.__contains__)
    chosen = {letter: named[split] for letter, split in division.splits.items()}
    summed = [
        [axis for letter in subscripts.summed(at) for axis in chosen.get(letter, ())]
        for at in range(len(results))
    ]
    scatters = [{letter: chosen[over] for letter, over in x.items()} for x in division.scatters]
    of_results = [
        chosen | {x: (*chosen.get(x, ()), *axes) for x, axes in own.items()} for own in scatters
    ]

    def total(x: jax.Array, at: int) -> jax.Array:
        for letter, axes in scatters[at].items():
            dim = subscripts.results[at].index(letter)
            x = lax.psum_scatter(x, axes, scatter_dimension=dim, tiled=True)
        done = unreduced.union(*scatters[at].values())
        x = lax.psum(x, tuple(axis for axis in summed[at] if axis not in done))
        # Along these axes each device has the whole sum, of which only one may count.
        if repeated := tuple(sorted(unreduced.difference(summed[at]))):
            x = jnp.where(lax.axis_index(repeated) == 0, x, 0)
        x = varying_over(x, unreduced)
        return lax.pcast(x, tuple(sorted(unreduced)), to="unreduced") if unreduced else x

    shard = division.shard(
        subscripts,
        [aval.shape for aval in avals],
        lambda letter: lax.axis_index(chosen[letter]),
        lambda letter, x: lax.psum(x, chosen[letter]),
        total if any(summed) or unreduced else None,
    )
    specs = tuple(PartitionSpec(*map(chosen.get, letters)) for letters in subscripts.operands)
    mapped = jax.shard_map(
        lambda *shards: list(on_shards(shard, shards)),
        mesh=mesh,
        in_specs=specs,
        out_specs=[
            PartitionSpec(*map(axes.get, letters), unreduced=unreduced)
            for axes, letters in zip(of_results, subscripts.results, strict=True)
        ],
        axis_names={*mesh.explicit_axes, *idle},
        check_vma=bool(unreduced),
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return reshard(mapped(*reshard(tuple(operands), shardings)), wanted)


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
