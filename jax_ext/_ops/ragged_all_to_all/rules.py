"""The primitives of `ragged_all_to_all`, and their rules.

One primitive sends slices. The other is its transpose: it fetches what lies where they were sent,
and adds that up. Both take the four vectors of offsets and sizes as `slices`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ext._base.mesh_types import result_type, vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.route import Route, Way
from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives.peers import Peers, team_of
from jax_ext._ops.ragged_all_to_all import launch, network, reference
from jax_ext._ops.ragged_all_to_all.reference import Axis


def bind_send(operand: jax.Array, output: jax.Array, slices: Results, peers: Peers) -> jax.Array:
    return send_p.bind(*vary_alike([operand, output, *slices], peers.axes), peers=peers)[0]


def _fetch(source: jax.Array, slices: Results, peers: Peers, rows: int) -> jax.Array:
    operands = vary_alike([source, *slices], peers.axes)
    return fetch_p.bind(*operands, peers=peers, rows=rows)[0]


def _axis(peers: Peers) -> Axis:
    return Axis(peers.team._axes, peers.team._index_groups, peers.team.size)


def _send_composed(
    operand: jax.Array, output: jax.Array, *slices: jax.Array, peers: Peers
) -> Results:
    return [reference.send(operand, output, slices, _axis(peers))]


def _fetch_composed(source: jax.Array, *slices: jax.Array, peers: Peers, rows: int) -> Results:
    return [reference.fetch(source, slices, _axis(peers), rows)]


def _send_across(hosts: Hosts, *_: Any, peers: Peers) -> Way:
    def send(operand: jax.Array, output: jax.Array, *slices: jax.Array, **_: object) -> Results:
        return [reference.send(operand, output, slices, network.axis_of(peers, hosts))]

    return Way(Route.SEPARATE, network.REASON, send)


def _fetch_across(hosts: Hosts, *_: Any, peers: Peers, rows: int) -> Way:
    def fetch(source: jax.Array, *slices: jax.Array, **_: object) -> Results:
        return [reference.fetch(source, slices, network.axis_of(peers, hosts), rows)]

    return Way(Route.SEPARATE, network.REASON, fetch)


def _send_jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers) -> Any:
    operand, output, *slices = primals
    doperand, doutput = map(ad.instantiate_zeros, tangents[:2])
    return [bind_send(operand, output, slices, peers)], [
        bind_send(doperand, doutput, slices, peers)
    ]


def _send_transpose(
    cotangents: Sequence[Any], operand: Any, output: Any, *slices: jax.Array, peers: Peers
) -> list[Any]:
    (g,), gradients = cotangents, list[Any]([None] * 6)
    if type(g) is ad.Zero:
        return gradients
    if ad.is_undefined_primal(operand):
        gradients[0] = _fetch(g, slices, peers, operand.aval.shape[0])
    if ad.is_undefined_primal(output):
        gradients[1] = reference.without_received(g, slices, _axis(peers))
    return gradients


def _fetch_jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers, rows: int) -> Any:
    source, *slices = primals
    return [[_fetch(x, slices, peers, rows)] for x in (source, ad.instantiate_zeros(tangents[0]))]


def _fetch_transpose(
    cotangents: Sequence[Any], source: Any, *slices: jax.Array, peers: Peers, rows: int
) -> list[Any]:
    if type(g := cotangents[0]) is ad.Zero:
        return [None] * 5
    return [bind_send(g, jnp.zeros(source.aval.shape, g.dtype), slices, peers), *[None] * 4]


send_p = define_op(
    "jax_ext.ragged_all_to_all",
    result_types=lambda operand, output, *_, peers: [output.update(weak_type=False)],
    reference=_send_composed,
    has_work=lambda operand, output, *_, peers: bool(operand.size and output.size),
    why_unsupported=launch.why_no_send,
    launch=launch.send,
    across_hosts=_send_across,
    fallback=Route.SEPARATE,
    team=team_of,
    jvp=_send_jvp,
    transpose=_send_transpose,
)
fetch_p = define_op(
    "jax_ext.ragged_all_to_all_transpose",
    result_types=lambda source, *_, peers, rows: [
        result_type([source], (rows, *source.shape[1:]), source.dtype)
    ],
    reference=_fetch_composed,
    has_work=lambda source, *_, peers, rows: bool(source.size and rows),
    why_unsupported=launch.why_no_fetch,
    launch=launch.fetch,
    across_hosts=_fetch_across,
    fallback=Route.SEPARATE,
    team=team_of,
    jvp=_fetch_jvp,
    transpose=_fetch_transpose,
)
