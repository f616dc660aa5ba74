"""An operation on Auto mesh axes. Only XLA knows its shards, and asks for their code as it goes.

`jax.experimental.custom_partitioning` does likewise, but stores an address in the program, which
makes JAX's persistent cache miss.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jax_ext import _native
from jax_ext._base import compat
from jax_ext._base.compat import HloSharding
from jax_ext._compiler import headers
from jax_ext._dispatch import explain_log
from jax_ext._dispatch.explain_log import ExplainLog
from jax_ext._dispatch.primitives import new_primitive
from jax_ext._dispatch.route import may_use_cublas
from jax_ext._dispatch.sharding import splits
from jax_ext._dispatch.sharding.splits import Array, OnShards, Split, Work
from jax_ext._dispatch.sharding.spmd import Spmd

# Elsewhere an operation is its reference, which XLA partitions by itself.
PLATFORMS = ("cuda",)

_TARGET = "jax_ext_partitioned"


# By the text that stands for each in a program.
_calls: dict[bytes, tuple[Work, OnShards, str, str]] = {}


def device_count(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> int:
    """Of those that XLA may divide the work between."""
    if mesh.empty:
        return getattr(ctx.module_context.axis_context, "num_devices", 1)
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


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


def can_partition(arguments: Sequence[Any]) -> bool:
    """Whether a program of these arguments can be compiled here, with our partitioner."""
    shardings = [getattr(x, "sharding", None) for x in arguments]
    meshes = [*(getattr(x, "mesh", None) for x in shardings), jax.sharding.get_mesh()]
    mesh = next((x for x in meshes if isinstance(x, Mesh) and not x.empty), None)
    return mesh is not None and mesh.devices.flat[0].platform.replace("gpu", "cuda") in PLATFORMS


def over_shards(
    on_shards: OnShards,
    work: Work,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    identity: str,
    platform: str,
) -> Sequence[jax.Array]:
    """`identity` must differ wherever `on_shards` does."""
    # The persistent cache sees no kernel here, so this must change whenever a kernel would.
    settings = _native.timeout_seconds(), may_use_cublas()
    key = f"{identity} {work!a} {platform} {settings} {_package_digest()}"
    if log := explain_log.current.value:  # It must not spare `explain` the partitioning either.
        key += f" {log.name}"
    _calls[key.encode()] = work, on_shards, identity, platform
    return _partitioned_p.bind(*operands, key=key, results=tuple(results))


@functools.cache
def _package_digest() -> str:
    python = Path(__file__).parents[2].rglob("*.py")
    files = [*python, *headers.KERNELS.rglob("*.*"), *headers.INCLUDE.rglob("*.*")]
    return hashlib.sha256(b"".join(sorted(map(Path.read_bytes, files)))).hexdigest()


def _lower(ctx: Any, *operands: Any, key: str, results: Any) -> Any:
    subscripts = _calls[key.encode()][0].subscripts
    shapes = [aval.shape for aval in [*ctx.avals_in, *results]]
    sides = splits.sides_of(subscripts, shapes)
    factors = {letter: min(each) for letter, each in sides.items()}

    def factors_of(letter: str, side: int) -> list[str]:
        if side == factors[letter]:
            return [letter]
        factors[within := f"{letter} {side}"] = side // factors[letter]
        return [letter, within] if factors[letter] > 1 else [within]

    arrays = [[*map(factors_of, *pair)] for pair in zip(subscripts.arrays, shapes, strict=True)]
    spellings = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    names = dict(zip(factors, spellings, strict=False))
    dims = [f"[{', '.join(''.join(names[x] for x in dim) for dim in array)}]" for array in arrays]
    # No factor is declared a reduction, or Shardy might add a second sum to ours.
    rule = (
        f"({', '.join(dims[: len(operands)])})->({', '.join(dims[len(operands) :])}) "
        f"{{{', '.join(f'{names[x]}={side}' for x, side in factors.items())}}}, custom"
    )
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in results]
    call = stablehlo.CustomCallOp(types, operands, _TARGET, backend_config=ir.StringAttr.get(key))
    call.attributes["sdy.sharding_rule"] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>")
    return call.results


def _partition(
    shapes: Sequence[Any], shardings: Sequence[Any], result_shape: Any, result: Any, key: bytes
) -> tuple[bytes, list[Any], Any]:
    """One device's code, and the shardings that it needs and gives."""
    work, on_shards, identity, platform = _calls[key]
    is_tuple, subscripts = result_shape.is_tuple(), work.subscripts
    arrays = [*map(_described, shapes, shardings)]
    result_shapes = result_shape.tuple_shapes() if is_tuple else [result_shape]
    results = [*map(_described, result_shapes, result.tuple_elements() if is_tuple else [result])]
    spmd = Spmd(subscripts, splits.choose(work, arrays, results))
    shard = spmd.shard([array.shape for array in [*arrays, *results]])

    needed, arrivals = zip(*map(spmd.operand, subscripts.operands, arrays), strict=True)
    gives, departures = zip(*map(spmd.result, itertools.count(), results), strict=True)
    types = [
        jax.ShapeDtypeStruct(wanted.tile(shape).dimensions(), shape.numpy_dtype())
        for wanted, shape in zip(needed, shapes, strict=True)
    ]

    def on_device(*operands: jax.Array) -> list[jax.Array]:
        arrived = [arrive(x) for arrive, x in zip(arrivals, operands, strict=True)]
        return [leave(x) for leave, x in zip(departures, on_shards(shard, arrived), strict=True)]

    def lower(log: ExplainLog | None, platform: str) -> Any:
        with explain_log.current(log):
            traced = jax.jit(on_device, keep_unused=True).trace(*types)
            return traced.lower(lowering_platforms=(platform,)).compiler_ir()

    # A new thread has none of the caller's context, such as its mesh.
    with ThreadPoolExecutor(1) as thread:
        if asking := explain_log.open_logs.get(key.decode().rpartition(" ")[2]):
            log, call = ExplainLog(), (identity, tuple(tuple(x.shape) for x in arrays))
            asking.shards.append((call, thread.submit(lower, log, "cuda").result(), log))
        silent = asking and ExplainLog(marks=False)
        code = mlir.module_to_bytecode(thread.submit(lower, silent, platform).result())
    given = HloSharding.tuple_sharding(result_shape, list(gives)) if is_tuple else gives[0]
    return code, list(needed), given


def _described(shape: Any, sharding: Any) -> Array:
    sides, sharding = shape.dimensions(), HloSharding.v3_to_v2_sharding(sharding)
    along: list[Split | None] = [None] * len(sides)
    if sharding.is_tiled():
        counts = sharding.tile_assignment_dimensions()
        places = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), counts)
        along = [tuple(x.tolist()) if x.any() else None for x in places[: len(sides)]]
    return Array(sides, shape.numpy_dtype().itemsize, along)


_partitioned_p = new_primitive(_TARGET, lambda *_, key, results: results, _lower)

compat.register_partitioner(_TARGET, _partition)
