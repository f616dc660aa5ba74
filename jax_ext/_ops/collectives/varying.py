"""`pvary`, whose gradient is our `psum`."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_ext._base.coercion import unwrapped_leaves
from jax_ext._base.mesh_types import checks_vma
from jax_ext._dispatch.primitives import Results, new_primitive
from jax_ext._dispatch.team import Team
from jax_ext._ops.collectives.leaves import split_axes
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern
from jax_ext._ops.collectives.rules import bind_collective
from jax_ext._ops.collectives.tuning import current_tuning


def pvary(x: Any, axis_name: Hashable) -> Any:
    """`x`, typed as varying along an axis, so that `psum` sums its gradient.

    JAX retypes a replicated value by itself where it meets a varying one, and then sums its
    gradient with `lax.psum`. An array that varies already stays as it is, and so does any without
    `check_vma`.

    Args:
      x: An array, or a pytree of arrays.
      axis_name: The name of a `shard_map` axis, or a tuple of names.
    """
    axes, tuning = split_axes(axis_name)[0], current_tuning()

    def vary(leaf: Any) -> Any:
        manual = jax.typeof(leaf).mat
        if not checks_vma() or not (missing := tuple(y for y in axes if y not in manual.varying)):
            return leaf
        array = jnp.asarray(leaf)
        if manual.reduced or manual.unreduced or not jnp.issubdtype(array.dtype, jnp.inexact):
            return lax.pcast(leaf, missing, to="varying")
        total = CollectiveParams("psum", Pattern.ALL_REDUCE, Team(missing), tuning.for_new_arrays())
        return vary_p.bind(array, total=total)[0]

    return jax.tree.map(vary, unwrapped_leaves(x))


def _result_type(x: Any, *, total: CollectiveParams) -> list[Any]:
    # A constant from outside the shard_map has no mesh yet.
    sharding = x.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    manual = x.mat.update(varying=x.mat.varying | {*total.team._axes})
    return [x.update(sharding=sharding, manual_axis_type=manual)]


def _jvp(primals: Results, tangents: Results, **static: Any) -> Any:
    return vary_p.bind(*primals, **static), vary_p.bind(*tangents, **static)


def _transpose(cotangents: Sequence[Any], _: Any, *, total: CollectiveParams) -> list[Any]:
    (x,) = cotangents
    return [None if isinstance(x, ad.Zero) else bind_collective(x, total, invariant=True)]


vary_p = new_primitive("jax_ext.pvary", _result_type, lambda _, x, total: [x])
ad.primitive_jvps[vary_p] = _jvp
ad.primitive_transposes[vary_p] = _transpose
batching.fancy_primitive_batchers[vary_p] = lambda _, x, dims, **static: (
    vary_p.bind(*x, **static),
    dims,
)
