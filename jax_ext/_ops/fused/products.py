"""`all_gather_matmul` and `matmul_psum_scatter`: the primitives and their rules.

The first primitive can also return the gathered rows, and the second add rows to its product.
That makes each the other's transpose in x, and lets w's gradient use rows that have already come.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ext import _types
from jax_ext._ops.collectives.exchange import all_gather, psum_scatter
from jax_ext._ops.collectives.tuning import Pattern
from jax_ext._ops.fused import product_kernels
from jax_ext._ops.fused.rules import Peers, fused_primitive, peers_along
from jax_ext._ops.products import matmul
from jax_ext._ops.products.matmul_kernel import Form
from jax_ext._ops.products.operands import default_precision, promoted
from jax_ext._ops.rules import Results


def all_gather_matmul(x: ArrayLike, w: ArrayLike, axis_name: Hashable) -> jax.Array:
    """`all_gather(x, axis_name, tiled=True) @ w`, with the transfer hidden behind the product.

    Args:
      x: This device's rows, of shape `(M, ..., K)`.
      w: This device's weights, of shape `(K, N)`.
      axis_name: The name of a `shard_map` or `vmap` axis, or a tuple of names.
    """
    x, w = _checked("all_gather_matmul", x, w)
    if not (peers := peers_along("all_gather_matmul", axis_name, [x, w])):
        return matmul.matmul(all_gather(x, axis_name, tiled=True), w)
    (y,) = _gather(_rows(x), w, peers, _plain_form(x), keep_rows=False)
    return y.reshape(peers.team.size * len(x), *x.shape[1:-1], w.shape[1])


def matmul_psum_scatter(x: ArrayLike, w: ArrayLike, axis_name: Hashable) -> jax.Array:
    """`psum_scatter(x @ w, axis_name, tiled=True)`, with the transfer hidden behind the product.

    Each device's product is rounded to the operands' dtype. Those are added in float32, in rank
    order.

    Args:
      x: Of shape `(M, ..., K)`, where M is a multiple of the number of devices.
      w: This device's weights, of shape `(K, N)`.
      axis_name: The name of a `shard_map` or `vmap` axis, or a tuple of names.
    """
    x, w = _checked("matmul_psum_scatter", x, w)
    peers = peers_along("matmul_psum_scatter", axis_name, [x, w])
    if len(x) % (ranks := lax.axis_size(axis_name)):
        raise ValueError(
            f"matmul_psum_scatter's x has shape {x.shape}, but its first dimension is split over "
            f"{ranks} ranks; pad it to a multiple of that"
        )
    if not peers:
        return psum_scatter(matmul.matmul(x, w), axis_name, tiled=True)
    y = _scatter(_rows(x), w, [], peers, _plain_form(x))
    return y.reshape(len(x) // ranks, *x.shape[1:-1], w.shape[1])


def _checked(operation: str, x: ArrayLike, w: ArrayLike) -> list[jax.Array]:
    x, w = promoted(operation, x=x, w=w)
    if x.ndim < 2 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise TypeError(
            f"{operation}'s x has shape {x.shape} and w has shape {w.shape}, "
            "but they must be (M, ..., K) and (K, N); reshape them, or check their order"
        )
    return [x, w]


def _rows(x: jax.Array) -> jax.Array:
    return lax.collapse(x, 0, x.ndim - 1)


def _plain_form(x: jax.Array) -> Form:
    return Form(False, False, False, x.dtype, default_precision())


def _product(x: jax.Array, w: jax.Array, form: Form) -> jax.Array:
    weights = "nk" if form.transpose_b else "kn"
    return matmul.product(x, w, matmul.Form("mk", weights, "mn", form.dtype, form.precision))


def _weights_gradient(x: jax.Array, g: jax.Array, form: Form) -> jax.Array:
    weights = "nk" if form.transpose_b else "kn"
    return matmul.product(x, g, matmul.Form("mk", "mn", weights, form.dtype, form.precision))


def _gather(x: jax.Array, w: jax.Array, peers: Peers, form: Form, keep_rows: bool) -> Results:
    operands = _types.vary_alike([x, w], peers.axes)
    return gather_p.bind(*operands, peers=peers, form=form, keep_rows=keep_rows)


def _scatter(x: jax.Array, w: jax.Array, addends: Results, peers: Peers, form: Form) -> jax.Array:
    operands = _types.vary_alike([x, w, *addends], peers.axes)
    return scatter_p.bind(*operands, peers=peers, form=form)[0]


def _gather_types(x: Any, w: Any, *, peers: Peers, form: Form, keep_rows: bool) -> list[Any]:
    rows, columns, inner = form.sides(x.shape, w.shape)
    shapes = [(peers.team.size * rows, side) for side in (columns, inner)[: 1 + keep_rows]]
    return [_types.result_type([x, w], shape, x.dtype) for shape in shapes]


def _scatter_types(x: Any, w: Any, *_: Any, peers: Peers, form: Form) -> list[Any]:
    rows, columns, _inner = form.sides(x.shape, w.shape)
    return [_types.result_type([x, w], (rows // peers.team.size, columns), x.dtype)]


def _gathered(x: jax.Array, peers: Peers) -> jax.Array:
    return _rows(peers.run(Pattern.ALL_GATHER, x))


def _scattered(x: jax.Array, peers: Peers) -> jax.Array:
    ranks = peers.team.size
    return peers.run(Pattern.REDUCE_SCATTER, x.reshape(ranks, len(x) // ranks, x.shape[1]))


def _gather_composed(
    x: jax.Array, w: jax.Array, *, peers: Peers, form: Form, keep_rows: bool
) -> Results:
    gathered = _gathered(x, peers)
    return [_product(gathered, w, form), gathered][: 1 + keep_rows]


def _scatter_composed(
    x: jax.Array, w: jax.Array, *addends: jax.Array, peers: Peers, form: Form
) -> Results:
    return [_scattered(sum(addends, _product(x, w, form)), peers)]


def _has_work(x: Any, w: Any, *addends: Any, peers: Peers, **_: Any) -> bool:
    # Reverse mode transposes the addend away, so only forward mode and higher orders run with one.
    return bool(peers.team.size > 1 and x.size and w.size and not addends)


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _gather_jvp(
    primals: Results, tangents: Sequence[Any], *, peers: Peers, form: Form, keep_rows: bool
) -> Any:
    (x, w), (dx, dw) = primals, tangents
    y, *gathered = _gather(x, w, peers, form, keep_rows or not _is_zero(dw))
    terms = [] if _is_zero(dw) else [_product(gathered[0], dw, form)]
    kept = gathered[:keep_rows]
    if _is_zero(dx):
        return [y, *kept], [*terms, *(ad.Zero(jax.typeof(rows).to_tangent_aval()) for rows in kept)]
    dy, *dkept = _gather(dx, w, peers, form, keep_rows)
    return [y, *kept], [sum(terms, dy), *dkept]


def _scatter_jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers, form: Form) -> Any:
    (x, w, *addends), (dx, dw, *daddends) = primals, tangents
    terms = [term for term in daddends if not _is_zero(term)]
    terms += [] if _is_zero(dw) else [_product(x, dw, form)]
    addend = [sum(terms[1:], terms[0])] if terms else []
    dy = _scattered(addend[0], peers) if _is_zero(dx) else _scatter(dx, w, addend, peers, form)
    return [_scatter(x, w, addends, peers, form)], [dy]


def _flipped(form: Form) -> Form:
    return form._replace(transpose_b=not form.transpose_b)


def _gather_transpose(
    cotangents: Sequence[Any], x: Any, w: Any, *, peers: Peers, form: Form, keep_rows: bool
) -> list[Any]:
    g, addends = cotangents[0], [h for h in cotangents[1:] if not _is_zero(h)]
    if not ad.is_undefined_primal(x):
        dw = None if _is_zero(g) else _weights_gradient(_gathered(x, peers), g, form)
        return [None, dw]
    if _is_zero(g):
        return [_scattered(addends[0], peers) if addends else None, None]
    return [_scatter(g, w, addends, peers, _flipped(form)), None]


def _scatter_transpose(
    cotangents: Sequence[Any], x: Any, w: Any, *addends: Any, peers: Peers, form: Form
) -> list[Any]:
    (g,), dx, dw = cotangents, None, None
    if _is_zero(g):
        return [None] * (2 + len(addends))
    linear = [ad.is_undefined_primal(h) for h in addends]
    if ad.is_undefined_primal(x):
        dx, *gathered = _gather(g, w, peers, _flipped(form), keep_rows=any(linear))
    else:
        gathered = [_gathered(g, peers)]
    if ad.is_undefined_primal(w):
        dw = _weights_gradient(x, gathered[0], form)
    return [dx, dw, *(gathered[0] if wanted else None for wanted in linear)]


def _more_rows(function: Any) -> Any:
    """A batching rule for a batch of x alone, which goes between its rows."""

    def batch(operands: Results, dims: Sequence[int | None], **params: Any) -> Any:
        if dims[0] is None or list(dims[1:]) != [None]:
            return None
        x = jnp.moveaxis(operands[0], dims[0], 1)
        if not (count := x.shape[1]):
            return None
        results = function(_rows(x), operands[1], **params)
        return [y.reshape(len(y) // count, count, y.shape[1]) for y in results], [1] * len(results)

    return batch


gather_p = fused_primitive(
    "jax_ext.all_gather_matmul",
    result_types=_gather_types,
    composed=_gather_composed,
    has_work=_has_work,
    why_unsupported=product_kernels.why_unsupported,
    with_kernel=product_kernels.gather,
    batch=_more_rows(_gather),
)
scatter_p = fused_primitive(
    "jax_ext.matmul_psum_scatter",
    result_types=_scatter_types,
    composed=_scatter_composed,
    has_work=_has_work,
    why_unsupported=product_kernels.why_unsupported,
    with_kernel=product_kernels.scatter,
    batch=_more_rows(lambda x, w, **params: [_scatter(x, w, [], **params)]),
)
ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
ad.primitive_transposes[scatter_p] = _scatter_transpose
