"""The primitives of `all_gather_matmul` and `matmul_psum_scatter`, and their rules.

The first primitive can also return the gathered rows, and the second add rows to its product.
That makes each the other's transpose in x, and lets w's gradient use rows that have already come.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ext._base.mesh_types import result_type, vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.route import Route, Way
from jax_ext._ops.collective_matmul import in_parts, launch, reference
from jax_ext._ops.collective_matmul.reference import ProductParams
from jax_ext._ops.collectives.peers import Peers, team_of


def bind_gather(
    x: jax.Array, w: jax.Array, peers: Peers, params: ProductParams, keep_rows: bool
) -> Results:
    operands = vary_alike([x, w], peers.axes)
    return gather_p.bind(*operands, peers=peers, params=params, keep_rows=keep_rows)


def bind_scatter(
    x: jax.Array, w: jax.Array, addends: Results, peers: Peers, params: ProductParams
) -> jax.Array:
    operands = vary_alike([x, w, *addends], peers.axes)
    return scatter_p.bind(*operands, peers=peers, params=params)[0]


def _gather_types(
    x: Any, w: Any, *, peers: Peers, params: ProductParams, keep_rows: bool
) -> list[Any]:
    rows, columns, inner = params.sides(x, w)
    shapes = [(peers.team.size * rows, side) for side in (columns, inner)[: 1 + keep_rows]]
    return [result_type([x, w], shape, x.dtype) for shape in shapes]


def _scatter_types(x: Any, w: Any, *_: Any, peers: Peers, params: ProductParams) -> list[Any]:
    rows, columns, _inner = params.sides(x, w)
    return [result_type([x, w], (rows // peers.team.size, columns), x.dtype)]


def _has_work(x: Any, w: Any, *addends: Any, peers: Peers, **_: Any) -> bool:
    # Reverse mode transposes the addend away, so only forward mode and higher orders run with one.
    return bool(peers.team.size > 1 and x.size and w.size and not addends)


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _gather_jvp(
    primals: Results,
    tangents: Sequence[Any],
    *,
    peers: Peers,
    params: ProductParams,
    keep_rows: bool,
) -> Any:
    (x, w), (dx, dw) = primals, tangents
    y, *gathered = bind_gather(x, w, peers, params, keep_rows or not _is_zero(dw))
    gathered = named("jax_ext.all_gather_matmul.gathered", gathered)
    order = params.by_rank(peers)
    terms = [] if _is_zero(dw) else [reference.product(gathered[0], dw, params, order)]
    kept = gathered[:keep_rows]
    if _is_zero(dx):
        return [y, *kept], [*terms, *(ad.Zero(jax.typeof(rows).to_tangent_aval()) for rows in kept)]
    dy, *dkept = bind_gather(dx, w, peers, params, keep_rows)
    return [y, *kept], [sum(terms, dy), *dkept]


def _scatter_jvp(
    primals: Results, tangents: Sequence[Any], *, peers: Peers, params: ProductParams
) -> Any:
    (x, w, *addends), (dx, dw, *daddends) = primals, tangents
    terms = [term for term in daddends if not _is_zero(term)]
    terms += [] if _is_zero(dw) else [reference.product(x, dw, params, params.by_run(peers))]
    addend = [sum(terms[1:], terms[0])] if terms else []
    dy = (
        reference.scattered(addend[0], peers)
        if _is_zero(dx)
        else bind_scatter(dx, w, addend, peers, params)
    )
    return [bind_scatter(x, w, addends, peers, params)], [dy]


def _flipped(params: ProductParams) -> ProductParams:
    return params._replace(transpose_b=not params.transpose_b)


def _gather_transpose(
    cotangents: Sequence[Any],
    x: Any,
    w: Any,
    *,
    peers: Peers,
    params: ProductParams,
    keep_rows: bool,
) -> list[Any]:
    g, addends = cotangents[0], [h for h in cotangents[1:] if not _is_zero(h)]
    if not ad.is_undefined_primal(x):
        if _is_zero(g):
            return [None, None]
        gathered = reference.all_gathered(x, peers)
        return [None, reference.weights_gradient(gathered, g, params, params.by_rank(peers))]
    if _is_zero(g):
        return [reference.scattered(addends[0], peers) if addends else None, None]
    return [bind_scatter(g, w, addends, peers, _flipped(params)), None]


def _scatter_transpose(
    cotangents: Sequence[Any], x: Any, w: Any, *addends: Any, peers: Peers, params: ProductParams
) -> list[Any]:
    (g,), dx, dw = cotangents, None, None
    if _is_zero(g):
        return [None] * (2 + len(addends))
    linear = [ad.is_undefined_primal(h) for h in addends]
    if ad.is_undefined_primal(x):
        dx, *gathered = bind_gather(g, w, peers, _flipped(params), keep_rows=any(linear))
    else:
        gathered = [reference.all_gathered(g, peers)]
    if ad.is_undefined_primal(w):
        dw = reference.weights_gradient(x, gathered[0], params, params.by_run(peers))
    return [dx, dw, *(gathered[0] if wanted else None for wanted in linear)]


def _more_rows(function: Any) -> Any:
    """A batching rule for a batch of x alone, which goes between its rows."""

    def batch(operands: Results, dims: Sequence[int | None], **static: Any) -> Any:
        if dims[0] is None or list(dims[1:]) != [None]:
            return None
        x = jnp.moveaxis(operands[0], dims[0], 1)
        if not (count := x.shape[1]):
            return None
        results = function(reference.as_rows(x), operands[1], **static)
        return [y.reshape(len(y) // count, count, y.shape[1]) for y in results], [1] * len(results)

    return batch


gather_p = define_op(
    "jax_ext.all_gather_matmul",
    result_types=_gather_types,
    reference=reference.gather_separately,
    has_work=_has_work,
    why_unsupported=launch.why_unsupported,
    launch=launch.gather,
    across_hosts=lambda *_, **__: Way(Route.SEPARATE, in_parts.REASON, in_parts.gather),
    fallback=Route.SEPARATE,
    team=team_of,
    batch=_more_rows(bind_gather),
    jvp=_gather_jvp,
    transpose=_gather_transpose,
)
scatter_p = define_op(
    "jax_ext.matmul_psum_scatter",
    result_types=_scatter_types,
    reference=reference.scatter_separately,
    has_work=_has_work,
    why_unsupported=launch.why_unsupported,
    launch=launch.scatter,
    across_hosts=lambda *_, **__: Way(Route.SEPARATE, in_parts.REASON, in_parts.scatter),
    fallback=Route.SEPARATE,
    team=team_of,
    batch=_more_rows(lambda x, w, **static: [bind_scatter(x, w, [], **static)]),
    jvp=_scatter_jvp,
    transpose=_scatter_transpose,
)
