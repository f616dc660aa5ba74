"""A division of an operation in XLA's terms: shardings, and collectives between numbered devices.

Those of `jax.lax` need a mesh, and a program on Auto axes may have none.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_ext._base.compat import HloSharding, OpSharding
from jax_ext._dispatch.primitives import new_primitive
from jax_ext._dispatch.sharding import splits
from jax_ext._dispatch.sharding.notation import Subscripts
from jax_ext._dispatch.sharding.splits import Array, Division, Shard, Split

type Along = Sequence[Split | None]  # For each dimension.
type Move = Callable[[jax.Array], jax.Array]


class Spmd:
    def __init__(self, subscripts: Subscripts, division: Division) -> None:
        self._subscripts, self._division = subscripts, division
        self._splits = [*division.splits.values()]

    def shard(self, shapes: Sequence[Sequence[int]]) -> Shard:
        chosen = self._division.splits
        is_partial = any(chosen.keys() - set(letters) for letters in self._subscripts.results)
        return self._division.shard(
            self._subscripts,
            shapes,
            lambda letter: jnp.asarray(chosen[letter], np.int32)[_device_p.bind()[0]],
            lambda letter, x: _sum_p.bind(x, groups=self._groups([chosen[letter]]))[0],
            self._total if is_partial else None,
        )

    def operand(self, letters: str, array: Array) -> tuple[Any, Move]:
        """The sharding to ask XLA for, and what is left to do on the device."""
        along = [*map(self._division.splits.get, letters)]
        source, target, move = self._trade(array.splits, along, array.shape)
        return self._sharding(_swapped(along, source, target)), move

    def result(self, at: int, array: Array) -> tuple[Any, Move]:
        """The sharding to give XLA, and what comes before that on the device."""
        along = [*map(self._division.of_result(at).get, self._subscripts.results[at])]
        source, target, move = self._trade(along, array.splits, array.shape)
        return self._sharding(_swapped(along, source, target)), move

    def _trade(self, before: Along, after: Along, shape: Sequence[int]) -> tuple[int, int, Move]:
        """An all-to-all that moves a split to another dimension, if the array is also replicated.

        XLA would gather the whole array there, as it compares our shardings with its own wrongly.
        """
        for source, split in enumerate(before):
            if (
                split in self._splits
                and split in after
                and math.prod(map(splits.parts, before)) < len(split)
            ):
                target = after.index(split)
                is_even = (
                    shape[source] % splits.parts(split) == shape[target] % splits.parts(split) == 0
                )
                if is_even and not after[source] and not before[target]:
                    groups = self._groups([split])
                    return (
                        source,
                        target,
                        functools.partial(_traded, groups=groups, split=target, join=source),
                    )
        return 0, 0, lambda x: x

    def _total(self, x: jax.Array, at: int) -> jax.Array:
        chosen, scatters = self._division.splits, self._division.scatters[at]
        for letter, over in scatters.items():
            dim = self._subscripts.results[at].index(letter)
            x = _sum_p.bind(x, groups=self._groups([chosen[over]]), split=dim)[0]
        summed = self._subscripts.summed(at)
        rest = [x for x in summed if x in chosen and x not in scatters.values()]
        return _sum_p.bind(x, groups=self._groups([chosen[x] for x in rest]))[0] if rest else x

    def _sharding(self, along: Along) -> Any:
        if not self._splits:
            return HloSharding.replicate()
        tiles = _arranged(along, self._splits)
        return HloSharding.subgroup_with_device_ordering(tiles, [OpSharding.Type.REPLICATED])

    def _groups(self, along: Sequence[Split]) -> tuple[tuple[int, ...], ...]:
        """Of the devices that differ only in their parts of these splits."""
        others = [split for split in self._splits if split not in along]
        groups = np.moveaxis(_arranged([*others, *along], along), -1, 0)
        return tuple(map(tuple, groups.reshape(-1, math.prod(map(splits.parts, along))).tolist()))


def _swapped(along: Along, first: int, second: int) -> Along:
    return [along[{first: second, second: first}.get(dim, dim)] for dim in range(len(along))]


def _arranged(along: Along, others: Along) -> np.ndarray:
    """The devices, with a dimension for each of `along`, and a last one for those left equal."""
    keys = [split for split in (*along, *others) if split]
    return np.lexsort(keys[::-1]).reshape(*map(splits.parts, along), -1)


def _traded(x: jax.Array, **how: Any) -> jax.Array:
    return _trade_p.bind(x, **how)[0]


def _moved_type(x: Any, *, groups: Any, split: int | None = None, join: int | None = None) -> Any:
    count = len(groups[0])
    shape = [
        n // count if dim == split else n * count if dim == join else n
        for dim, n in enumerate(x.shape)
    ]
    return [x.update(shape=tuple(shape))]


def _among(groups: Any) -> dict[str, Any]:
    return {
        "replica_groups": ir.DenseElementsAttr.get(np.array(groups, np.int64)),
        "channel_handle": stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE),
    }


def _lower_sum(ctx: Any, x: Any, *, groups: Any, split: int | None = None) -> Any:
    total: Any
    if split is None:
        total = stablehlo.AllReduceOp([x.type], [x], **_among(groups), use_global_device_ids=True)
    else:
        result = ir.RankedTensorType.get(ctx.avals_out[0].shape, x.type.element_type)
        total = stablehlo.ReduceScatterOp(
            result, x, split, **_among(groups), use_global_device_ids=True
        )
    scalar = ir.RankedTensorType.get([], x.type.element_type)
    with ir.InsertionPoint(block := total.regions[0].blocks.append(scalar, scalar)):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return total.results


def _lower_trade(_: Any, x: Any, *, groups: Any, split: int, join: int) -> Any:
    return stablehlo.AllToAllOp([x], split, join, len(groups[0]), **_among(groups)).results


_sum_p = new_primitive("jax_ext.sum_of_shards", _moved_type, _lower_sum)
_trade_p = new_primitive("jax_ext.trade_of_shards", _moved_type, _lower_trade)
_device_p = new_primitive(
    "jax_ext.device_of_shard",
    lambda: [ShapedArray((), np.dtype(np.uint32))],
    lambda _: [stablehlo.partition_id()],
)
