"""The primitives of `gemm`, dense and grouped, and their rules. `derivative.py` has one more."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import NamedSharding

from jax_ext._base import compat
from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.op import define_op, define_unfused
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.sharding import explicit, notation
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._ops.gemm import reference
from jax_ext._ops.gemm.launch import with_kernel
from jax_ext._ops.gemm.reference import GemmParams, row_letters

_tell_of_split = define_unfused(
    "jax_ext.gemm",
    "the devices split its contraction, and the epilogue needs whole sums; "
    "use matmul there, and apply the epilogue after it",
)


def bind_gemm(operands: Results, params: GemmParams, sharding: NamedSharding | None) -> Results:
    a, b, *rest = operands = vary_alike(operands)
    if not (a.size and b.size):  # The epilogue of an empty sum need not be zero.
        return _unfused(a, b, *rest, params=params, sharding=sharding)
    primitive = grouped_gemm_p if params.split(rest)[1] else gemm_p
    return primitive.bind(*operands, params=params, batches=(), sharding=sharding)


def _unfused(
    a: jax.Array, b: jax.Array, *rest: jax.Array, params: GemmParams, sharding: Any
) -> Results:
    views, groups = params.split(rest)
    y = reference.product(a, b, groups, params, sharding)
    return reference.finish(y, views, groups, len(b), params)


def _rule(a: Any, b: Any, *rest: Any, params: GemmParams) -> str:
    groups, dense, count = params.split(rest)[1], params.dense(a), len(params.program.results)
    results = ["mn" if groups else dense.result] * count
    if params.packs:
        results[-2:] = [results[-1].replace("n", "_n")]
    if not groups:
        return notation.spell([dense.a, dense.b, *params.views], results)
    # After a split contraction's sum, a device has the rows of all groups.
    views = [x.replace("A", "m").replace("g", "_") for x in params.views]
    return grouping.rule(["mk", "g" + dense.b, *views], results, groups)


def _on_shard(
    shard: Shard, bind: Callable[..., Results], *operands: Any, params: GemmParams, **_: Any
) -> Results:
    a, b, *rest = operands
    views, all_groups = params.split(rest)
    groups, held = grouping.on_shard(shard, all_groups) if all_groups else ((), 0)
    pairs = [*zip(views, params.views, strict=True)]
    # Where groups are split, the product may be fewer bytes to add up than the results.
    is_wide = sum(x.itemsize for x in params.program.dtypes) > reference.FLOAT32.itemsize
    if not shard.total or not ("k" in shard.parts or is_wide):
        if "g" in shard.parts:  # The other devices add zeros to a row.
            own = shard.part("g") * held + jnp.arange(held, dtype=jnp.int32)
            views = [reference.by_row(x, own) if "g" in letters else x for x, letters in pairs]
        return bind(a, b, *views, *groups, params=params)

    a = _tell_of_split(a, b) if "k" in shard.parts else a
    y = shard.total(reference.product(a, b, groups, params), 0)
    whole = "mn" if groups else params.dense(a).result

    def kept(x: jax.Array, letters: str) -> jax.Array:
        """The part that goes with this device's part of the sum."""
        for letter, summed in shard.scatters[0].items():
            if letter in letters:
                side = y.shape[whole.index(letter)]
                x = lax.dynamic_slice_in_dim(
                    x, shard.part(summed) * side, side, letters.index(letter)
                )
        return x

    if not groups:
        return reference.finish(y, [kept(*pair) for pair in pairs], (), 0, params)
    group, is_held = reference.rows_of_groups(all_groups, shard.sides["m"], shard.sides["g"])
    if "m" in shard.parts:
        rows = shard.part("m") * len(a) + jnp.arange(len(a), dtype=jnp.int32)
        group, is_held = reference.by_row(group, rows), reference.by_row(is_held, rows)
    views = [kept(x, letters.replace("A", "m")) for x, letters in pairs]
    return reference.on_rows(y, views, params, kept(group, "m"), kept(is_held, "m"))


def _why_unsupported(a: Any, b: Any, *_: Any, params: GemmParams) -> str | None:
    rows: Any = jax.ShapeDtypeStruct((a.size // a.shape[-1], a.shape[-1]), a.dtype)
    return why_no_gemm([rows, b], reference.FLOAT32)


def _batch(
    operands: Results, dims: Sequence[int | None], *, params: GemmParams, sharding: Any, **_: Any
) -> Any:
    (a, b, *rest), (of_a, of_b, *of_rest) = operands, dims
    if of_a is None or of_b is not None or params.split(rest)[1]:
        results = jax.vmap(lambda *x: _unfused(*x, params=params, sharding=sharding), dims)(
            *operands
        )
        return results, [0] * len(results)
    # Just more rows.
    a, *rest = (
        x if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip([a, *rest], [of_a, *of_rest], strict=True)
    )
    later = str.maketrans(row_letters(a)[:-1], row_letters(a)[1:])
    views = tuple(
        "A" * (dim is not None) + letters.translate(later)
        for letters, dim in zip(params.views, of_rest, strict=True)
    )
    batched = explicit.with_batch(sharding, operands, dims)
    results = bind_gemm([a, b, *rest], params._replace(views=views), batched)
    return results, [0] * len(results)


def _without_unused(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """A derivative asks for the product before it knows whether it will need it."""
    if not any(is_used):
        return [False] * len(equation.invars), None
    params: GemmParams = equation.params["params"]
    if params.packs:  # A pair's sharding follows from the first result's, so all of them stay.
        return [True] * len(equation.invars), equation
    program = params.program.with_results([*itertools.compress(params.program.results, is_used)])
    is_read = [at + 1 in program.positions for at in range(len(params.views))]
    program = program.with_positions(
        {x: at for at, x in enumerate(sorted({0, *program.positions}))}
    )
    params = params._replace(program=program, views=(*itertools.compress(params.views, is_read),))
    is_needed = [True, True, *is_read] + [True] * (len(equation.invars) - 2 - len(is_read))
    return is_needed, equation.replace(
        invars=[*itertools.compress(equation.invars, is_needed)],
        outvars=[*itertools.compress(equation.outvars, is_used)],
        params=equation.params | {"params": params},
    )


def _define(groups_at: int | None) -> Primitive:
    primitive = define_op(
        "jax_ext.gemm",
        result_types=reference.results,
        reference=reference.with_lax,
        why_unsupported=_why_unsupported,
        launch=with_kernel,
        batch=_batch,
        sharding=Sharding(_rule, _on_shard, groups_at=groups_at, sums=1),
    )
    compat.on_unused_results(primitive, _without_unused)
    return primitive


gemm_p, grouped_gemm_p = _define(None), _define(2)
