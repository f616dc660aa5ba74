"""Splits lowered launches into a start on the side stream, and a later done."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_ext import _native
from jax_ext._base import compat
from jax_ext._kernel import lowering

type Values = Sequence[Any]

START_LAUNCH, START_COLLECTIVE, DONE = "jax_ext_start", "jax_ext_start_collective", "jax_ext_done"
_STARTS = {
    lowering.LAUNCH_TARGET: START_LAUNCH,
    lowering.COLLECTIVE_TARGET: START_COLLECTIVE,
    lowering.UNCAPTURED_TARGET: START_COLLECTIVE,
}

jax.ffi.register_ffi_type("jax_ext_end_of_run", _native.END_OF_RUN, platform="CUDA")
for _target, _handler in [
    (START_LAUNCH, _native.START_LAUNCH),
    (START_COLLECTIVE, _native.START_COLLECTIVE),
    (DONE, _native.DONE),
]:
    jax.ffi.register_ffi_target(_target, _handler, platform="CUDA")
    compat.declare_stable(_target)


def target_of(op: Any) -> str | None:
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else None


class Started:
    """Of the launches that `lower` adds to the current block, those that feed no other.

    `buffers` are what they write. Those may pass through barriers, but through nothing else.
    """

    def __init__(
        self, lower: Callable[[], Sequence[Any]], hold: Callable[[Values], Values]
    ) -> None:
        """`hold` gives a launch's operands back, no sooner than it may start."""
        self._later, self._results = _lowered_aside(lower)  # What waits for the done stays there.
        added = [x.operation for x in self._later.operations]
        self._launches = _last_launches(added)
        self.buffers = [x for launch in self._launches for x in launch.results]
        waiting = set(self.buffers)
        for op in added:
            if not waiting.isdisjoint(op.operands):
                waiting.update(op.results)
                continue
            if op in self._launches:
                for at, operand in enumerate(hold([*op.operands])):
                    # Or XLA, short of memory, might free it and make it again for the done.
                    op.operands[at] = _barrier(operand)
                op.attributes["call_target_name"] = ir.StringAttr.get(_STARTS[target_of(op) or ""])
                # Or XLA would merge equal starts, but not their dones.
                op.attributes["has_side_effect"] = ir.BoolAttr.get(True)
            _emit(op)

    def finish(self) -> list[Any]:
        """The results of `lower`, which may be used from here on."""
        buffers, finished = iter(self.buffers), dict[Any, Any]()
        for launch in self._launches:
            done = _done(launch, [next(buffers) for _ in launch.results])
            # Or XLA might hand the done a slice of a larger array for its result.
            finished.update(zip(launch.results, map(_barrier, done.results), strict=True))
        for op in [*self._later.operations]:
            for at, operand in enumerate(op.operands):
                op.operands[at] = finished.get(operand, operand)
            _emit(op)
        self._later.owner.erase()
        return [finished.get(x, x) for x in self._results]


class Deferred:
    """Of what `lower` adds to the current block, holds back all that no early result needs."""

    def __init__(self, lower: Callable[[], Sequence[Any]], is_early: Sequence[bool]) -> None:
        self._later, results = _lowered_aside(lower)
        needed, early = {*itertools.compress(results, is_early)}, []
        for op in reversed([x.operation for x in self._later.operations]):
            if not needed.isdisjoint(op.results):
                needed.update(op.operands)
                early.append(op)
        for op in reversed(early):
            _emit(op)

    def finish(self, hold: Callable[[Values], Values]) -> None:
        """`hold` is as for `Started`."""
        for op in [x.operation for x in self._later.operations]:
            if target_of(op) in _STARTS:
                (op.operands[0],) = hold([op.operands[0]])
            _emit(op)
        self._later.owner.erase()


def _lowered_aside(lower: Callable[[], Sequence[Any]]) -> tuple[Any, Sequence[Any]]:
    """A block with its operations, and its results. The module owns that, in case of an error."""
    block = ir.Operation.create("stablehlo.case", regions=1).regions[0].blocks.append()
    with ir.InsertionPoint(block):
        return block, lower()


def _barrier(value: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def _emit(op: Any) -> None:
    ir.InsertionPoint.current.insert(op.detach_from_parent())


def _last_launches(added: Sequence[Any]) -> list[Any]:
    # An operation with a body may use a launch's result where this does not look.
    if any(op.regions and op.name in ("stablehlo.while", "stablehlo.case") for op in added):
        return []
    # The network takes longest, so the launches that follow its own wait for the done.
    candidates = [op for op in added if target_of(op) in _STARTS]
    candidates = [*filter(_is_on_the_network, candidates)] or candidates
    launches, feeding = [], set[Any]()
    for op in reversed(added):
        feeds, is_launch = not feeding.isdisjoint(op.results), op in candidates
        if is_launch and not feeds:
            launches.append(op)
        if is_launch or feeds:
            feeding.update(op.operands)
    return launches[::-1]


def _is_on_the_network(launch: Any) -> bool:
    name = "mhlo.frontend_attributes"
    return name in launch.attributes and lowering.ON_THE_NETWORK in launch.attributes[name]


def _done(launch: Any, buffers: Sequence[Any]) -> Any:
    """It takes all that the launch reads and writes, so that XLA keeps those for it."""
    aliases = launch.attributes["output_operand_aliases"]
    overwritten = {stablehlo.OutputOperandAlias(x).operand_index for x in aliases}
    read = [x for at, x in enumerate(launch.operands) if at not in overwritten]
    operands = [*buffers, *read]

    def row_major(values: Sequence[Any]) -> Any:
        orders = (np.arange(x.type.rank)[::-1].copy() for x in values)
        return ir.ArrayAttr.get(
            [ir.DenseIntElementsAttr.get(x, type=ir.IndexType.get()) for x in orders]
        )

    in_place = [
        stablehlo.OutputOperandAlias.get([at] if len(buffers) > 1 else [], at, [])
        for at in range(len(buffers))
    ]
    return stablehlo.CustomCallOp(
        [x.type for x in buffers],
        operands,
        DONE,
        # Or XLA could drop it, and give its buffers away while the launch runs.
        has_side_effect=True,
        backend_config=mlir.ir_attribute({"name": "started"}),
        api_version=mlir.ir_attribute(np.int32(4)),
        operand_layouts=row_major(operands),
        result_layouts=row_major(buffers),
        output_operand_aliases=ir.ArrayAttr.get(in_place),
    )
