"""A collective across hosts, as collectives within each host and along each rail.

docs/design/hosts.md has the algorithms, and what they send.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.numerics import ceil_div
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives.algorithm import PACKET_BYTES
from jax_ext._ops.collectives.dividing import by_kind, packed
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern, mean_scale

type Bind = Callable[[jax.Array, CollectiveParams], jax.Array]
type Step = Callable[[jax.Array], jax.Array]

# Smaller arrays share their messages, at the price of a copy.
_PACKED_BYTES = 1 << 20
# On a rail, a part takes about 45 us: several times the stages' launches and trips.
_PART_BYTES, _MOST_PARTS, _PART_MULTIPLE = 2 << 20, 8, 256
# Up to here messages cost more than bytes, so every host gets every term.
ONE_SHOT_BYTES = 256
_UNROLLED_TERMS = 64


def has_stages(collective: CollectiveParams, hosts: Hosts) -> bool:
    """Otherwise the chunks go straight to their owners."""
    is_nested = hosts.each > 1 and collective.pattern != Pattern.PERMUTE
    return collective.pattern.reduces or is_nested or not hosts.is_in_order


def part_count(rail_bytes: int) -> int:
    """Of a call that runs on its own. One part's rail stage overlaps the next one's in the host."""
    return min(max(rail_bytes // _PART_BYTES, 1), _MOST_PARTS)


def in_stages(
    arrays: Results, collective: CollectiveParams, hosts: Hosts, bind: Bind, *, in_parts: bool
) -> Results:
    call = f"{collective.part_of}{collective.name}{[f'{x.dtype}{x.shape}' for x in arrays]}"
    may_overlap = in_parts and bool(collective.tuning.overlap_blocks)
    stages = _Stages(replace(collective, part_of=call), hosts, bind, may_overlap)
    return small_together(arrays, collective, stages.run)


def small_together(arrays: Results, collective: CollectiveParams, run: Step) -> Results:
    """Runs the collective on each large array, and once on the small ones of a dtype."""

    def of_kind(is_small: bool, some: Results) -> Results:
        return packed(some, collective, run) if is_small else [*map(run, some)]

    return by_kind(arrays, lambda x: x.nbytes < _PACKED_BYTES, of_kind)


@functools.partial(jax.jit, static_argnums=1)  # That keeps the indices out of the caller's jaxpr.
def _taken(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    return x[np.array(order)]


def reordered(x: jax.Array, order: Sequence[int]) -> jax.Array:
    return x if [*order] == sorted(order) else _taken(x, tuple(map(int, order)))


@dataclass
class _Stages:
    """Arrays are flat here, after any first axis for the ranks."""

    collective: CollectiveParams
    hosts: Hosts
    bind: Bind
    in_parts: bool

    def run(self, x: jax.Array) -> jax.Array:
        pattern, ranks = self.collective.pattern, self.collective.team.size
        rows = x.reshape(*x.shape[: pattern.scatters], -1)
        count = rows.shape[-1]
        multiple = 1
        if pattern == Pattern.ALL_REDUCE:  # Every chunk then starts on a packet.
            multiple = ranks * PACKET_BYTES // x.dtype.itemsize
            rows = jnp.pad(rows, (0, -count % multiple))
        parts = 1
        if self.in_parts and self._is_nested:
            whole = rows.nbytes * (ranks if pattern == Pattern.ALL_GATHER else 1)
            parts = part_count(whole // (1 if pattern == Pattern.ALL_TO_ALL else self.hosts.each))
        multiple *= _PART_MULTIPLE
        step = ceil_div(count, parts * multiple) * multiple
        pieces = jnp.split(rows, [*range(step, count, step)], -1)
        # Stage by stage, since those within the host keep their order.
        for stage in self._steps(x.dtype, overlaps=len(pieces) > 1):
            pieces = [*map(stage, pieces)]
        y = jnp.concatenate(pieces, -1)[..., :count]
        return y.reshape(self.collective.result_shape(x.shape))

    @property
    def _is_nested(self) -> bool:
        pattern = self.collective.pattern
        is_ordered = pattern.reduces and self.collective.tuning.rank_order
        return self.hosts.each > 1 and pattern != Pattern.PERMUTE and not is_ordered

    def _widens(self, dtype: np.dtype) -> bool:
        """Whether a host's sum must travel as float32, so that the result is rounded only once."""
        if dtype.itemsize != 2 or self.collective.operation not in ("sum", "mean"):
            return False
        # It could also overflow float16 where the whole sum does not.
        may_overflow = dtype == np.float16 and self.collective.operation == "sum"
        return may_overflow or not self.collective.tuning.round_per_host

    def _stage(
        self, pattern: Pattern, rows: Sequence[Sequence[int]] | None = None, **changes: object
    ) -> Step:
        whole = self.collective
        fields = {
            "name": whole.name if pattern == whole.pattern else pattern.usual_name,
            "team": whole.team._among(rows) if rows else whole.team,
            "tuning": whole.tuning.for_new_arrays(),
            "is_distant": rows is not self.hosts.blocks,
            "operation": whole.operation if pattern.reduces else "sum",
        }
        stage = replace(whole, pattern=pattern, **fields | changes)  # type: ignore[arg-type]
        return lambda x: self.bind(x, stage)

    def _steps(self, dtype: np.dtype, overlaps: bool) -> list[Step]:
        if self._is_nested:
            return self._nested(dtype, overlaps)
        pattern, order = self.collective.pattern, self.hosts.order
        if pattern.reduces:
            return [self._reduction(None, self.collective.team.size, dtype)]
        # NCCL reaches by pointer only among neighbours in rank.
        places = np.argsort(order).tolist()
        pairs = tuple((places[a], places[b]) for a, b in self.collective.pairs)
        return [
            *[lambda x: reordered(x, order)] * pattern.scatters,
            self._stage(pattern, [order], pairs=pairs),
            *[lambda x: reordered(x, places)] * pattern.gathers,
        ]

    def _nested(self, dtype: np.dtype, overlaps: bool) -> list[Step]:
        blocks, rails = self.hosts.blocks, [*zip(*self.hosts.blocks, strict=True)]
        each, count, order = self.hosts.each, len(blocks), self.hosts.order

        def in_host(pattern: Pattern) -> Step:
            return self._stage(pattern, blocks, is_anchor=overlaps)

        def by_rail(x: jax.Array) -> jax.Array:
            return reordered(x, order).reshape(count, each, -1).swapaxes(0, 1)

        def by_rank(x: jax.Array) -> jax.Array:
            """From an array by host, and then by rail."""
            return reordered(x.reshape(count * each, -1), np.argsort(order).tolist())

        def swapped(x: jax.Array) -> jax.Array:
            return x.swapaxes(0, 1)

        def reduced_in_host(x: jax.Array) -> jax.Array:
            if not self._widens(dtype):
                return in_host(Pattern.REDUCE_SCATTER)(x)
            return _total(in_host(Pattern.ALL_TO_ALL)(x), self.collective.operation, np.dtype("f4"))

        match self.collective.pattern:
            case Pattern.ALL_GATHER:
                along = self._stage(Pattern.ALL_GATHER, rails, later_ranks=0 if overlaps else each)
                return [along, in_host(Pattern.ALL_GATHER), swapped, by_rank]
            case Pattern.ALL_TO_ALL:
                along = self._stage(Pattern.ALL_TO_ALL, rails)
                return [by_rail, in_host(Pattern.ALL_TO_ALL), swapped, along, by_rank]
            case Pattern.REDUCE_SCATTER:
                along = self._reduction(rails, count, dtype)
                return [by_rail, reduced_in_host, along]
        return [
            lambda x: x.reshape(each, -1),
            reduced_in_host,
            self._reduction(rails, count, dtype),
            in_host(Pattern.ALL_GATHER),
            jnp.ravel,
        ]

    def _reduction(self, rows: Sequence[Sequence[int]] | None, ranks: int, dtype: np.dtype) -> Step:
        """Terms travel as they are, and are added where they arrive."""
        total = functools.partial(_total, operation=self.collective.operation, dtype=dtype)
        trade, gather = (self._stage(x, rows) for x in (Pattern.ALL_TO_ALL, Pattern.ALL_GATHER))

        def all_reduce(x: jax.Array) -> jax.Array:
            # Between two ranks, one shot sends no more than two.
            if (ranks == 2 and x.dtype == dtype) or x.nbytes <= ONE_SHOT_BYTES:
                return total(gather(x))
            return gather(total(trade(x.reshape(ranks, -1)))).ravel()

        if self.collective.pattern == Pattern.ALL_REDUCE:
            return all_reduce
        return lambda x: total(trade(x))


def _total(terms: jax.Array, operation: str, dtype: np.dtype) -> jax.Array:
    """Of the rows, one after the other, so that every rank gets the same bits."""
    combine = {"max": lax.max, "min": lax.min}.get(operation, lax.add)
    scale = mean_scale(len(terms))
    if jnp.issubdtype(dtype, np.floating):
        terms = terms.astype(np.float32)
    if operation == "mean":
        terms = terms * scale
    if len(terms) <= _UNROLLED_TERMS:
        total = functools.reduce(combine, terms)
    else:
        step = lambda total, term: (combine(total, term), None)  # noqa: E731
        total, _ = lax.scan(step, terms[0], terms[1:], unroll=_UNROLLED_TERMS)
    return (total / (len(terms) * scale) if operation == "mean" else total).astype(dtype)
