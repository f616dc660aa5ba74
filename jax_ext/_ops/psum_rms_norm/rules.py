"""The primitive of `psum_rms_norm`, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ext._base.mesh_types import varying_over
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.route import Route, Way
from jax_ext._ops.collectives.peers import Peers, team_of
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.psum_rms_norm.launch import why_unsupported, with_kernel
from jax_ext._ops.psum_rms_norm.reference import separately
from jax_ext._ops.rms_norm.reference import normalised


def _result_types(x: Any, residual: Any, weight: Any, *, peers: Peers, eps: float) -> list[Any]:
    varying = (x.mat.varying - peers.axes) | residual.mat.varying
    return [
        like.update(weak_type=False, manual_axis_type=x.mat.update(varying=axes))
        for like, axes in [(x, varying | weight.mat.varying), (residual, varying)]
    ]


def _jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers, eps: float) -> Any:
    (x, _, weight), (dx, dresidual, dweight) = primals, tangents
    normed, rows = norm_p.bind(*primals, peers=peers, eps=eps)
    rows = named("jax_ext.psum_rms_norm.residual", rows)
    terms = [] if type(dx) is ad.Zero else [peers.run(Pattern.ALL_REDUCE, dx).astype(rows.dtype)]
    terms += [] if type(dresidual) is ad.Zero else [dresidual]
    drows = jnp.zeros_like(rows)
    if terms:
        drows = varying_over(sum(terms[1:], terms[0]), jax.typeof(rows).mat.varying)
    # The backward pass then keeps the new residual alone, and not the norm's float32 steps.
    norm = jax.checkpoint(functools.partial(normalised, eps=eps, dtype=x.dtype), prevent_cse=False)
    if type(dweight) is ad.Zero:
        _, dnormed = jax.jvp(lambda rows: norm(rows, weight), [rows], [drows])
    elif terms:
        _, dnormed = jax.jvp(norm, [rows, weight], [drows, dweight])
    else:
        dnormed = norm(rows, dweight)
    return [normed, rows], [dnormed, drows]


def _batch(operands: Results, dims: Sequence[Any], **static: Any) -> Any:
    if None in dims[:2] or dims[2] is not None:
        return None
    x, residual = (jnp.moveaxis(a, dim, 0) for a, dim in zip(operands[:2], dims, strict=False))
    return norm_p.bind(x, residual, operands[2], **static), [0, 0]


norm_p = define_op(
    "jax_ext.psum_rms_norm",
    result_types=_result_types,
    reference=separately,
    has_work=lambda x, *_, peers, eps: bool(peers.team.size > 1 and x.size),
    why_unsupported=why_unsupported,
    launch=with_kernel,
    fallback=Route.SEPARATE,
    team=team_of,
    across_hosts=lambda *_, **__: Way(Route.SEPARATE, "the sum goes in stages", separately),
    batch=_batch,
    jvp=_jvp,
)
