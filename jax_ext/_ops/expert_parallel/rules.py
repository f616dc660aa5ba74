"""The primitives of `moe.dispatch` and `moe.combine`, and their rules.

`send_p` and `fetch_p` move rows along known routes, and are each other's transpose. `dispatch_p`
also finds the routes. That makes it one launch with room for all, and one call for `start`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_ext._base.mesh_types import result_type, vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.route import Route, Way
from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives.peers import Peers, team_of
from jax_ext._ops.expert_parallel import launch, reference, stages
from jax_ext._ops.expert_parallel.routes import Routes, Transfer, plan
from jax_ext._ops.expert_parallel.stages import Stages
from jax_ext._ops.fp8.formats import E4M3, OF_ROWS, scales_shape
from jax_ext._ops.fp8.reference import dequantized

type Found = tuple[Results, Routes]  # The rows are one array, or values and scales.


def _bind(primitive: Any, *operands: jax.Array, peers: Peers, how: Transfer) -> Results:
    return primitive.bind(*vary_alike(operands, peers.axes), peers=peers, how=how)


def bind_dispatch(*operands: jax.Array, peers: Peers, how: Transfer) -> Found:
    """With fp8, the floats that the values and scales stand for come before them."""
    results = _bind(dispatch_p, *operands, peers=peers, how=how)
    return results[len(Routes._fields) :], Routes(*results[: len(Routes._fields)])


def bind_fetch(*operands: jax.Array, peers: Peers, how: Transfer) -> Results:
    return _bind(fetch_p, *operands, peers=peers, how=how._replace(fp8=False))


def _bind_send(*operands: jax.Array, **static: Any) -> Results:
    return _bind(send_p, *operands, **static)


def _payload_types(x: Any, rows: int, how: Transfer) -> list[Any]:
    shape = rows, x.shape[1]
    pairs: Any = [(shape, E4M3), (scales_shape(shape, OF_ROWS), np.float32)]
    return [result_type([x], *pair) for pair in (pairs if how.fp8 else [(shape, x.dtype)])]


def _dispatch_types(x: Any, ids: Any, _: Any, *, peers: Peers, how: Transfer) -> list[Any]:
    (tokens, k), ranks = ids.shape, peers.team.size
    rows = how.rows(tokens, ranks)
    pairs: Any = [
        ((rows, k), np.int32),
        ((rows, k), np.float32),
        ((rows,), np.int32),
        ((tokens, ranks), np.int32),
        ((), bool),
        *[((rows, x.shape[1]), x.dtype)] * bool(how.fp8),
    ]
    return [*(result_type([x], *pair) for pair in pairs), *_payload_types(x, rows, how)]


def _in_two_steps(x: Any, ids: Any, weights: Any, *, peers: Peers, how: Transfer) -> Found:
    routes = plan(ids, weights, peers, how)
    return _bind_send(x, routes.places, routes.sources, peers=peers, how=how), routes


def _with_kernel(x: jax.Array, *choices: jax.Array, **static: Any) -> Found:
    run: Any = launch.dispatch if launch.takes_one_launch(len(x), **static) else _in_two_steps
    return run(x, *choices, **static)


def _as_results(find: Callable[..., Found]) -> Callable[..., Results]:
    def run(x: jax.Array, *choices: jax.Array, peers: Peers, how: Transfer) -> Results:
        # Without columns, the routes still have to be those that a combine expects.
        payload, routes = find(
            x if x.size else jnp.pad(x, [(0, 0), (0, 1)]), *choices, peers=peers, how=how
        )
        payload = [y[:, : None if x.size else 0] for y in payload]
        floats = [dequantized(payload[0], payload[1], OF_ROWS).astype(x.dtype)] if how.fp8 else []
        return [*routes, *floats, *payload]

    return run


def _dispatch_across(hosts: Hosts, *_: Any, peers: Peers, how: Transfer) -> Way:
    def at_once(*operands: jax.Array, **_: object) -> Found:
        return Stages(hosts, peers, how).dispatch(bind_dispatch, _bind_send, *operands)

    return Way(
        Route.SEPARATE,
        stages.REASON,
        _as_results(_in_two_steps if how.capacity else at_once),
    )


def _across(method: Any, near: Any, hosts: Hosts, *_: Any, peers: Peers, how: Transfer) -> Way:
    def run(*operands: jax.Array, **_: object) -> Results:
        return method(Stages(hosts, peers, how), near, *operands)

    return Way(Route.SEPARATE, stages.REASON, run)


def _dispatch_jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers, how: Transfer) -> Any:
    """Quantising passes a tangent on unchanged."""
    payload, routes = bind_dispatch(*primals, peers=peers, how=how)
    (dx, _, d_weights), results = tangents, [*routes, *payload]
    found: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    send = functools.partial(_bind_send, peers=peers, how=how._replace(fp8=False))
    if type(dx) is not ad.Zero:
        (found[len(routes)],) = send(dx, routes.places, routes.sources)
    if type(d_weights) is not ad.Zero:
        (sent,) = send(d_weights, routes.places, routes.sources)
        found[1] = jnp.where(routes.expert_ids >= 0, sent, 0)
    return results, found


def _linear_jvp(bind: Any, primals: Results, tangents: Sequence[Any], **static: Any) -> Any:
    return [
        bind(x, *primals[1:], **static) for x in (primals[0], ad.instantiate_zeros(tangents[0]))
    ]


def _transpose(bind: Any, cotangents: Sequence[Any], _: Any, *routes: Any, **static: Any) -> Any:
    is_zero = type(cotangents[0]) is ad.Zero
    return [None if is_zero else bind(*cotangents, *routes, **static)[0], None, None]


def _empty(types: Callable[..., Any]) -> Callable[..., Results]:
    """The integers are ids and rows, of which -1 is none."""

    def run(*operands: jax.Array, **static: Any) -> Results:
        found = types(*map(jax.typeof, operands), **static)
        return [jnp.full_like(operands[0], -(x.dtype == np.int32), x.dtype, x.shape) for x in found]

    return run


def _send_types(x: Any, _: Any, sources: Any, *, how: Transfer, **__: object) -> list[Any]:
    return _payload_types(x, sources.size, how)


def _fetch_types(y: Any, places: Any, _: Any, *, how: Transfer, **__: object) -> list[Any]:
    return _payload_types(y, places.shape[0], how)


_define = functools.partial(
    define_op,
    why_unsupported=launch.why_unsupported,
    has_work=lambda x, other, *_, **__: bool(x.size and other.size),
    fallback=Route.SEPARATE,
    team=team_of,
)
dispatch_p = _define(
    "jax_ext.moe.dispatch",
    result_types=_dispatch_types,
    reference=_as_results(_in_two_steps),
    launch=_as_results(_with_kernel),
    has_work=lambda _, ids, *__, **___: bool(ids.size),
    without_work=_empty(_dispatch_types),
    across_hosts=_dispatch_across,
    jvp=_dispatch_jvp,
)
send_p = _define(
    "jax_ext.moe.dispatch_rows",
    result_types=_send_types,
    reference=reference.send,
    launch=launch.send,
    without_work=_empty(_send_types),
    across_hosts=functools.partial(_across, Stages.send, _bind_send),
    jvp=functools.partial(_linear_jvp, _bind_send),
    transpose=functools.partial(_transpose, bind_fetch),
)
fetch_p = _define(
    "jax_ext.moe.combine",
    result_types=_fetch_types,
    reference=reference.fetch,
    launch=launch.fetch,
    without_work=_empty(_fetch_types),
    across_hosts=functools.partial(_across, Stages.fetch, bind_fetch),
    jvp=functools.partial(_linear_jvp, bind_fetch),
    transpose=functools.partial(_transpose, _bind_send),
)
