"""A product on Auto mesh axes. Only XLA knows its shards, and asks for their code as it compiles.

`jax.experimental.custom_partitioning` does likewise, but stores an address in the program, which
makes JAX's persistent cache miss.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_ext import _compat, _native
from jax_ext._compat import HloSharding, OpSharding
from jax_ext._compiler import headers
from jax_ext._ops.sharding import splits
from jax_ext._ops.sharding.splits import OnShards, Subscripts

# For each device, which part of a dimension it has.
type Split = tuple[int, ...]

# Elsewhere a product is jax.lax's, which XLA partitions by itself.
PLATFORMS = ("cuda",)

_TARGET = "jax_ext_partitioned"
_FACTORS = [*"ijklmnopqrstuvwxyz", *(f"z_{n}" for n in range(1, 35))]

# By the text that stands for each in a program. Shapes are not part of it, so there are few.
_calls: dict[bytes, tuple[Subscripts, OnShards, str]] = {}


def may_split(subscripts: Subscripts, ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> bool:
    if set("".join(subscripts.operands)) <= set(subscripts.whole):
        return False
    if mesh.empty:
        return getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def why_not(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> str | None:
    if ctx.module_context.lowering_parameters.for_export:
        return (
            "an exported program cannot hold kernels for shards that XLA has yet to choose; "
            "use an Explicit mesh or jax.shard_map"
        )
    # XLA would number the devices anew within each group, so `_partition` could not name peers.
    if others := [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]:
        return (
            f"the mesh's axes {list(mesh.auto_axes)} are Auto, and {others} Manual; "
            "make the former Explicit, or give all to jax.shard_map"
        )
    return None


def over_shards(
    on_shards: OnShards,
    subscripts: Subscripts,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    identity: str,
    platform: str,
) -> Sequence[jax.Array]:
    """`identity` must differ wherever `on_shards` does."""
    # The persistent cache sees no kernel here, so this must change whenever a kernel would.
    key = f"{identity} {subscripts} {platform} {_native.timeout_seconds()} {_package_digest()}"
    _calls[key.encode()] = subscripts, on_shards, platform
    return _partitioned_p.bind(*operands, key=key, results=tuple(results))


@functools.cache
def _package_digest() -> str:
    python = Path(_compat.__file__).parent.rglob("*.py")
    files = [*python, *headers.KERNELS.rglob("*.*"), *headers.INCLUDE.rglob("*.*")]
    return hashlib.sha256(b"".join(sorted(map(Path.read_bytes, files)))).hexdigest()


def _lower(ctx: Any, *operands: Any, key: str, results: Any) -> Any:
    subscripts, _, _ = _calls[key.encode()]
    all_letters = [*subscripts.operands, *[subscripts.result] * len(results)]
    sides = {
        letter: side
        for letters, aval in zip(all_letters, [*ctx.avals_in, *results], strict=True)
        for letter, side in zip(letters, aval.shape, strict=True)
    }
    names = dict(zip(sides, _FACTORS, strict=False))
    dims = [f"[{', '.join(names[x] for x in letters)}]" for letters in all_letters]
    # No factor is declared a reduction, or Shardy might add a second sum to ours.
    rule = (
        f"({', '.join(dims[: len(operands)])})->({', '.join(dims[len(operands) :])}) "
        f"{{{', '.join(f'{names[x]}={side}' for x, side in sides.items())}}}, custom"
    )
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in results]
    call = stablehlo.CustomCallOp(types, operands, _TARGET, backend_config=ir.StringAttr.get(key))
    call.attributes["sdy.sharding_rule"] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>")
    return call.results


def _partition(
    shapes: Sequence[Any], shardings: Sequence[Any], result_shape: Any, result: Any, key: bytes
) -> tuple[bytes, list[Any], Any]:
    """One device's code, and the shardings that it needs and gives."""
    subscripts, on_shards, platform = _calls[key]
    is_tuple = result_shape.is_tuple()
    first_shape = result_shape.tuple_shapes()[0] if is_tuple else result_shape
    given = [*shardings, result.tuple_elements()[0] if is_tuple else result]
    *arrays, result_array = map(_described, [*shapes, first_shape], given)
    chosen = splits.choose(subscripts, arrays, result_array, _parts, _are_independent)

    def sharding(letters: str) -> Any:
        if not chosen:
            return HloSharding.replicate()
        tiles = _arranged([*map(chosen.get, letters)], [*chosen.values()])
        return HloSharding.subgroup_with_device_ordering(tiles, [OpSharding.Type.REPLICATED])

    total = None
    if summed := [chosen[letter] for letter in subscripts.summed if letter in chosen]:
        kept = map(chosen.get, subscripts.result)
        groups = np.moveaxis(_arranged([*kept, *summed], summed), -1, 0)
        rows = groups.reshape(-1, math.prod(map(_parts, summed))).tolist()
        total = functools.partial(_sum_p.bind, groups=tuple(map(tuple, rows)))

    needed, gives = [*map(sharding, subscripts.operands)], sharding(subscripts.result)
    shards = [
        jax.ShapeDtypeStruct(wanted.tile(shape).dimensions(), shape.numpy_dtype())
        for wanted, shape in zip(needed, shapes, strict=True)
    ]

    def lower() -> bytes:
        traced = jax.jit(lambda *xs: on_shards(total, xs), keep_unused=True).trace(*shards)
        return mlir.module_to_bytecode(traced.lower(lowering_platforms=(platform,)).compiler_ir())

    # A new thread has none of the caller's context, such as its mesh.
    with ThreadPoolExecutor(1) as thread:
        code = thread.submit(lower).result()
    if is_tuple:
        gives = HloSharding.tuple_sharding(result_shape, [gives] * len(result_shape.tuple_shapes()))
    return code, needed, gives


def _described(shape: Any, sharding: Any) -> splits.Array[Split]:
    sides, sharding = shape.dimensions(), HloSharding.v3_to_v2_sharding(sharding)
    if not sharding.is_tiled():
        return splits.Array(sides, [None] * len(sides))
    counts = sharding.tile_assignment_dimensions()
    places = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), counts)
    return splits.Array(
        sides, [tuple(x.tolist()) if x.any() else None for x in places[: len(sides)]]
    )


def _parts(split: Split | None) -> int:
    return max(split) + 1 if split else 1


def _are_independent(several: Sequence[Split]) -> bool:
    """Whether each combination of parts is on equally many devices."""
    _, counts = np.unique(several, axis=1, return_counts=True)
    return len(counts) == math.prod(map(_parts, several)) and not np.ptp(counts)


def _arranged(along: Sequence[Split | None], others: Sequence[Split | None]) -> np.ndarray:
    """The devices, with a dimension for each of `along`, and a last one for those left equal."""
    keys = [split for split in (*along, *others) if split]
    return np.lexsort(keys[::-1]).reshape(*map(_parts, along), -1)


def _lower_sum(_: mlir.LoweringRuleContext, x: Any, *, groups: Any) -> Any:
    total = stablehlo.AllReduceOp(
        [x.type],
        [x],
        ir.DenseElementsAttr.get(np.array(groups, np.int64)),
        channel_handle=stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE),
        use_global_device_ids=True,
    )
    scalar = ir.RankedTensorType.get([], x.type.element_type)
    with ir.InsertionPoint(block := total.regions[0].blocks.append(scalar, scalar)):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return total.results


_partitioned_p = Primitive(_TARGET)
_partitioned_p.multiple_results = True
_partitioned_p.def_abstract_eval(lambda *_, key, results: results)
mlir.register_lowering(_partitioned_p, _lower)

# lax.psum needs a mesh, and a program on Auto axes may have none.
_sum_p = Primitive("jax_ext_sum_of_shards")
_sum_p.def_abstract_eval(lambda x, groups: x)
mlir.register_lowering(_sum_p, _lower_sum)

_compat.register_partitioner(_TARGET, _partition)
