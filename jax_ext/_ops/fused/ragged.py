"""`ragged_all_to_all`: the primitives and their rules.

One primitive sends slices. The other is its transpose: it fetches what lies where they were sent,
and adds that up. Both take the four vectors of offsets and sizes as `slices`.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ext import _types
from jax_ext._collective import checked_groups
from jax_ext._ops.fused import ragged_kernels, ragged_lax
from jax_ext._ops.fused.rules import Peers, fused_primitive, peers_along
from jax_ext._ops.products.operands import as_arrays, as_int32
from jax_ext._ops.rules import Results


def ragged_all_to_all(
    operand: ArrayLike,
    output: ArrayLike,
    input_offsets: ArrayLike,
    send_sizes: ArrayLike,
    output_offsets: ArrayLike,
    recv_sizes: ArrayLike,
    *,
    axis_name: Hashable,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
) -> jax.Array:
    """Sends slices of rows into other devices' `output`, as `jax.lax.ragged_all_to_all` defines it.

    The run fails on all devices if a slice has a negative size or lies outside either array, two
    are sent to one row, or `recv_sizes` is wrong.

    Args:
      operand: The rows to send from, of shape `(N, ...)`.
      output: The rows to write into, of shape `(M, ...)`. The result keeps those that nobody
        writes.
      input_offsets: Where each slice starts in `operand`. The first equal share of the slices goes
        to the first device, and so on.
      send_sizes: Each slice's number of rows.
      output_offsets: Where each slice goes in its receiver's `output`.
      recv_sizes: The sizes of the slices that arrive. That is the `all_to_all` of `send_sizes`.
      axis_name: The name of a `shard_map` or `vmap` axis, or a tuple of names.
      axis_index_groups: Groups of indices along the axis, each of which trades on its own.
    """
    operand, output = map(
        jnp.asarray, as_arrays("ragged_all_to_all", operand=operand, output=output)
    )
    if not (operand.ndim and output.ndim) or operand.shape[1:] != output.shape[1:]:
        raise TypeError(
            f"ragged_all_to_all's operand has shape {operand.shape} and output has shape "
            f"{output.shape}, but they must be (N, ...) and (M, ...); make their rows alike"
        )
    if operand.dtype != output.dtype:
        raise TypeError(
            f"ragged_all_to_all's operand is {operand.dtype} and output is {output.dtype}; "
            "convert one of them"
        )
    if (rows := max(len(operand), len(output))) >= 2**31:
        raise ValueError(
            f"ragged_all_to_all's operand or output has {rows} rows, but offsets are int32; "
            "reshape it into fewer, longer rows"
        )
    groups = axis_index_groups
    peers = peers_along("ragged_all_to_all", axis_name, [], groups)
    ranks = lax.axis_size(axis_name)
    ranks = ranks if groups is None else len(checked_groups(groups, ranks)[0])
    slices = _checked_vectors(
        ranks,
        input_offsets=input_offsets,
        send_sizes=send_sizes,
        output_offsets=output_offsets,
        recv_sizes=recv_sizes,
    )
    if not peers:
        axis = ragged_lax.Axis(axis_name, groups, ranks, is_vmap=True)
        return ragged_lax.send(operand, output, slices, axis)
    _types.check_whole("jax_ext.ragged_all_to_all", [operand, output, *slices])
    if jax.dtypes.issubdtype(operand.dtype, jax.dtypes.prng_key):
        data = _send(jax.random.key_data(operand), jax.random.key_data(output), slices, peers)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(output))
    return _send(operand, output, slices, peers)


def _checked_vectors(ranks: int, **arguments: Any) -> list[jax.Array]:
    vectors = [as_int32("ragged_all_to_all", name, value) for name, value in arguments.items()]
    for name, vector in zip(arguments, vectors, strict=True):
        if vector.shape != (vectors[0].size,) or not vector.size or vector.size % ranks:
            raise TypeError(
                f"ragged_all_to_all's {name} has shape {vector.shape}; make the offsets and sizes "
                f"vectors of one length, with one or more entries for each of the {ranks} ranks"
            )
    return vectors


def _send(operand: jax.Array, output: jax.Array, slices: Results, peers: Peers) -> jax.Array:
    return send_p.bind(*_types.vary_alike([operand, output, *slices], peers.axes), peers=peers)[0]


def _fetch(source: jax.Array, slices: Results, peers: Peers, rows: int) -> jax.Array:
    operands = _types.vary_alike([source, *slices], peers.axes)
    return fetch_p.bind(*operands, peers=peers, rows=rows)[0]


def _axis(peers: Peers) -> ragged_lax.Axis:
    return ragged_lax.Axis(peers.team._axes, peers.team._index_groups, peers.team.size)


def _send_composed(
    operand: jax.Array, output: jax.Array, *slices: jax.Array, peers: Peers
) -> Results:
    return [ragged_lax.send(operand, output, slices, _axis(peers))]


def _fetch_composed(source: jax.Array, *slices: jax.Array, peers: Peers, rows: int) -> Results:
    return [ragged_lax.fetch(source, slices, _axis(peers), rows)]


def _send_jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers) -> Any:
    operand, output, *slices = primals
    doperand, doutput = map(ad.instantiate_zeros, tangents[:2])
    return [_send(operand, output, slices, peers)], [_send(doperand, doutput, slices, peers)]


def _send_transpose(
    cotangents: Sequence[Any], operand: Any, output: Any, *slices: jax.Array, peers: Peers
) -> list[Any]:
    (g,), gradients = cotangents, list[Any]([None] * 6)
    if type(g) is ad.Zero:
        return gradients
    if ad.is_undefined_primal(operand):
        gradients[0] = _fetch(g, slices, peers, operand.aval.shape[0])
    if ad.is_undefined_primal(output):
        gradients[1] = ragged_lax.without_received(g, slices, _axis(peers))
    return gradients


def _fetch_jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers, rows: int) -> Any:
    source, *slices = primals
    return [[_fetch(x, slices, peers, rows)] for x in (source, ad.instantiate_zeros(tangents[0]))]


def _fetch_transpose(
    cotangents: Sequence[Any], source: Any, *slices: jax.Array, peers: Peers, rows: int
) -> list[Any]:
    if type(g := cotangents[0]) is ad.Zero:
        return [None] * 5
    return [_send(g, jnp.zeros(source.aval.shape, g.dtype), slices, peers), *[None] * 4]


send_p = fused_primitive(
    "jax_ext.ragged_all_to_all",
    result_types=lambda operand, output, *_, peers: [output.update(weak_type=False)],
    composed=_send_composed,
    has_work=lambda operand, output, *_, peers: bool(operand.size and output.size),
    why_unsupported=ragged_kernels.why_no_send,
    with_kernel=lambda *operands, peers: [ragged_kernels.send(*operands, peers=peers)],
)
fetch_p = fused_primitive(
    "jax_ext.ragged_all_to_all_transpose",
    result_types=lambda source, *_, peers, rows: [
        _types.result_type([source], (rows, *source.shape[1:]), source.dtype)
    ],
    composed=_fetch_composed,
    has_work=lambda source, *_, peers, rows: bool(source.size and rows),
    why_unsupported=ragged_kernels.why_no_fetch,
    with_kernel=lambda *operands, **params: [ragged_kernels.fetch(*operands, **params)],
)
ad.primitive_jvps[send_p] = _send_jvp
ad.primitive_jvps[fetch_p] = _fetch_jvp
ad.primitive_transposes[send_p] = _send_transpose
ad.primitive_transposes[fetch_p] = _fetch_transpose
