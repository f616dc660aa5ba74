"""Rough times on an H100, by which collectives are placed. A wrong one costs only time."""

import math
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_ext._base.devices import most_blocks_beside, multiprocessor_count
from jax_ext._dispatch import flops, topology
from jax_ext._dispatch.sharding import batches as batched
from jax_ext._ops.collective_matmul.rules import gather_p, scatter_p
from jax_ext._ops.collectives.algorithm import link_bytes
from jax_ext._ops.collectives.launch import packets_of
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.collectives.rules import collective_p
from jax_ext._ops.collectives.tuning import Tuning
from jax_ext._ops.collectives.varying import vary_p
from jax_ext._ops.expert_parallel.routes import Transfer
from jax_ext._ops.expert_parallel.rules import dispatch_p, fetch_p, send_p

# In a microsecond: of a multiprocessor, of the GPU, and what a block of NCCL's sends over NVLink.
_MULTIPLICATIONS, MEMORY_BYTES, _BLOCK_BYTES = 2.65e6, 2.5e6, 22e3
_NETWORK_SLOWDOWN, _LINK_BLOCKS = 8, 16
STREAM_MICROSECONDS = 15  # Two streams take about half of this to wait for each other.
LEAST_BLOCKS = 2
_FUSED_PRODUCTS = gather_p, scatter_p
TRANSFERS = dispatch_p, send_p, fetch_p
_KERNELS = (
    "jax_ext_",
    "ffi_call",
    "pallas_call",
    "mosaic",
    "dot_product_attention",
    "conv_",
    "ragged_dot",
)


def microseconds(equation: JaxprEqn) -> float | None:
    """None for a light equation, which XLA may fuse. 0 for one that nothing should run beside."""
    primitive, params = equation.primitive, equation.params
    types: list[Any] = [x.aval for x in equation.invars]
    if primitive is collective_p and params["collective"].is_anchor:
        return block_microseconds(equation) / params["collective"].tuning.overlap_blocks
    if primitive in (collective_p, vary_p):
        return None
    if primitive.name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        count = _size(equation.outvars[0].aval) * math.prod(types[0].shape[x] for x in contracted)
        return _of_kernel(equation, count * types[0].dtype.itemsize // 2)
    if primitive.name.startswith(_KERNELS):
        if team_blocks(equation):
            return 0
        count = 0
        if primitive in flops.multiplications:
            element = batched.elements(types, params["batches"])
            count = flops.multiplications[primitive](*element, params=params["params"])
            count *= math.prod(batch.size for batch in params["batches"])
        return _of_kernel(equation, count)
    inner = [microseconds(x) for jaxpr in jaxprs_in_params(params) for x in jaxpr.eqns]
    if all(x is None for x in inner):
        return None
    # A `while` may go on for long after a collective beside it has ended.
    repeats = {"scan": params.get("length"), "while": 0, "cond": 0.5}.get(primitive.name, 1)
    return (repeats if isinstance(repeats, int | float) else 0) * sum(filter(None, inner))


def product_microseconds(multiplications: int) -> float:
    return multiplications / _MULTIPLICATIONS / multiprocessor_count()


def price_of_overlap(beside: float, tuning: Tuning) -> float:
    """What work of so many microseconds loses to a call beside it."""
    return STREAM_MICROSECONDS + beside * LEAST_BLOCKS / tuning.multiprocessors


def block_microseconds(equation: JaxprEqn) -> float:
    """What a collective or a transfer of tokens would take with one block."""
    if equation.primitive in TRANSFERS:
        x, by_token = (cast(ShapedArray, y.aval) for y in equation.invars[:2])
        peers, how = equation.params["peers"], equation.params["how"]
        return _LINK_BLOCKS * transfer_microseconds(by_token.shape[0], x, peers, how)
    collective = equation.params["collective"]
    packets = sum(packets_of(x.aval, collective.pattern) for x in equation.invars)
    sent = link_bytes(collective.pattern, collective.team.size, packets)
    return sent * (_NETWORK_SLOWDOWN if collective.is_distant else 1) / _BLOCK_BYTES


def transfer_microseconds(tokens: int, x: Any, peers: Peers, how: Transfer) -> float:
    """On a full link. While tracing, only a team's size can show that it spans hosts."""
    ranks, row_bytes = peers.team.size, x.shape[1] * (1 if how.fp8 else x.dtype.itemsize)
    count = topology.host_count()
    hosts = math.ceil(ranks * count / jax.device_count()) if count > 1 else 1
    copies = max(how.likely_copies(ranks), _NETWORK_SLOWDOWN * how.likely_copies(hosts))
    return tokens * copies * row_bytes / (_LINK_BLOCKS * _BLOCK_BYTES)


def later_block_microseconds(equation: JaxprEqn) -> float:
    """Likewise, of the gather within a host that follows one along a rail."""
    ranks, result = equation.params["collective"].later_ranks, equation.outvars[0].aval
    return (
        link_bytes(Pattern.ALL_GATHER, ranks, packets_of(result, Pattern.ALL_GATHER)) / _BLOCK_BYTES
    )


def team_blocks(equation: JaxprEqn) -> int:
    """The multiprocessors that a fused operation or a user's kernel holds while it waits."""
    if peers := equation.params.get("peers"):
        is_product = equation.primitive in _FUSED_PRODUCTS
        return int(peers.tuning.multiprocessors if is_product else peers.blocks)
    plan = equation.params.get("plan")
    return math.prod(plan.grid) if plan and plan.team else 0


def needs_whole_gpu(equation: JaxprEqn) -> bool:
    """Such a call goes to the stream of XLA's collectives, in `streams.queue_behind_xla`."""
    plan = equation.params.get("plan")
    waits_for_all = equation.primitive in _FUSED_PRODUCTS or bool(plan and plan.cooperative)
    return waits_for_all and team_blocks(equation) > most_blocks_beside()


def _size(aval: Any) -> int:
    return aval.size if isinstance(aval, ShapedArray) and isinstance(aval.size, int) else 0


def _of_kernel(equation: JaxprEqn, multiplications: int) -> float:
    types: list[Any] = [x.aval for x in [*equation.invars, *equation.outvars]]
    moved = sum(_size(x) and _size(x) * x.dtype.itemsize for x in types)
    return max(moved / MEMORY_BYTES, product_microseconds(multiplications))
