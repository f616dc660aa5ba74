"""The checked, hashable plan that is made from a `Launch`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ext import _native
from jax_ext._base.coercion import boolean, integer, integers
from jax_ext._base.devices import MAX_SHARED_BYTES
from jax_ext._compiler import Code, Source
from jax_ext._compiler.constants import prelude
from jax_ext._dispatch.gin import Gin
from jax_ext._dispatch.team import Team
from jax_ext._kernel.arguments import (
    Argument,
    Descriptor,
    Pointer,
    buffer_of,
    freeze,
    given_leaves,
    leaves,
)
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._kernel.shared import Shared

type Triple = tuple[int, int, int]


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    operand: int | None  # The operand that it updates in place.
    zeroed_bytes: int = 0


class Staged(NamedTuple):
    """A shared buffer outside the symmetric heap, which a wide team copies to an arena."""

    buffer: int
    nbytes: int
    is_read: bool
    is_written: bool


@dataclass(frozen=True)
class Plan:
    code: Code
    prelude: str
    arguments: tuple[Argument, ...]
    outputs: tuple[Result, ...]
    scratch: tuple[Result, ...]
    grid: Triple
    block: Triple
    cluster: Triple
    shared_memory: int
    symmetric_buffers: tuple[int, ...]
    cooperative: bool = False
    method: str = ""
    host_call: tuple[int, ...] = ()
    switch_call: tuple[int, ...] = ()
    starts_early: bool = False
    multimem_buffers: tuple[int, ...] = ()
    only_host: bool = False
    part_of: str = ""
    staged: tuple[Staged, ...] = ()
    receive_bytes: int = 0

    def __repr__(self) -> str:
        return f"{self.code.name}<<<{self.grid}, {self.block}>>>"

    @property
    def team(self) -> Team | None:
        return next((argument for argument in self.arguments if isinstance(argument, Team)), None)

    @property
    def gin(self) -> Gin | None:
        return self.team._gin if self.team else None

    @property
    def is_wide(self) -> bool:
        return bool(self.team and (self.gin or self.team.size > _native.MAX_RANKS))

    @property
    def shared_buffers(self) -> set[int]:
        places = (Pointer, Descriptor)
        return {x.buffer for x in leaves(self.arguments) if isinstance(x, places) and x.shared}


def make_plan(code: Code, operands: Sequence[Buffer], launch: Launch) -> Plan:
    if launch.constants and not isinstance(code, Source):
        raise ValueError("constants need source code, not a cubin or PTX; pass them in args")
    if not isinstance(launch.args, Sequence):
        raise TypeError(f"args is {launch.args!r}; pass a list with one entry a parameter")
    used = list(dict.fromkeys(filter(None, map(buffer_of, given_leaves(launch.args)))))
    outputs = jax.tree.leaves(launch.outputs)
    _check_outputs(outputs, available=[*operands, *used])
    scratch = [buffer for buffer in used if buffer not in operands and buffer not in outputs]
    # An in/out buffer is listed twice, and keeps its position among the results.
    positions = {buffer: at for at, buffer in enumerate([*operands, *outputs, *scratch])}

    def result(buffer: Buffer) -> Result:
        operand = operands.index(buffer) if buffer in operands else None
        if operand is None and jax.dtypes.canonicalize_dtype(buffer.dtype) != buffer.dtype:
            raise ValueError(f"{buffer} needs jax_enable_x64; enable it, or use a 32-bit dtype")
        return Result(buffer.shape, buffer.dtype, operand, buffer.nbytes * buffer._zeroed)

    grid, block, cluster = _geometry(launch)
    if 0 in grid and any(x.size and not x._zeroed and x not in operands for x in outputs):
        raise ValueError(f"grid is {grid}, so nothing would write the outputs; use 1 or more")
    shared_memory = integer("shared_memory", launch.shared_memory)
    if not 0 <= shared_memory <= MAX_SHARED_BYTES:
        raise ValueError(f"shared_memory is {shared_memory}; use 0 to {MAX_SHARED_BYTES} bytes")
    plan = Plan(
        code,
        prelude(launch.constants),
        tuple(freeze(f"args[{at}]", value, positions) for at, value in enumerate(launch.args)),
        tuple(map(result, outputs)),
        tuple(map(result, scratch)),
        grid,
        block,
        cluster,
        shared_memory,
        tuple(positions[buffer] for buffer in _symmetric_operands(launch, operands)),
        boolean("cooperative", launch.cooperative),
        multimem_buffers=tuple(positions[x._target] for x in _shared(launch) if x._multimem),
    )
    movable = plan.shared_buffers - set(plan.symmetric_buffers)
    staged = sorted(
        Staged(at, buffer.nbytes, buffer in operands, buffer in outputs)
        for buffer, at in positions.items()
        if at in movable
    )
    plan = replace(plan, staged=tuple(staged))
    if isinstance(launch, Builtin):
        plan = replace(
            plan,
            method=launch.method,
            host_call=launch.host_call,
            switch_call=launch.switch_call,
            only_host=launch.only_host,
            part_of=launch.part_of,
            starts_early=launch.starts_early,
            receive_bytes=launch.receive_bytes,
        )
    _check_collective(plan)
    return plan


def _shared(launch: Launch) -> list[Any]:
    return [x for x in given_leaves(launch.args) if isinstance(x, Shared)]


def _symmetric_operands(launch: Launch, operands: Sequence[Buffer]) -> list[Buffer]:
    marked = [buffer_of(x) for x in _shared(launch) if x._symmetric]
    for buffer in marked:
        if buffer not in operands:
            raise ValueError(
                f"Shared has symmetric=True for {buffer}, which XLA would allocate; pass an array "
                "of jax_ext.symmetric as an operand, and list it in outputs to update it"
            )
    return [buffer for buffer in operands if buffer in marked]


def _check_collective(plan: Plan) -> None:
    teams = sum(isinstance(argument, Team) for argument in plan.arguments)
    if teams > 1 or (plan.shared_buffers and not teams):
        raise ValueError(f"args has {teams} Teams, but a collective kernel takes one; pass one")
    if plan.team and math.prod(plan.grid) > _native.MAX_TEAM_BLOCKS:
        raise ValueError(
            f"grid is {plan.grid}, but a collective kernel has at most {_native.MAX_TEAM_BLOCKS} "
            "blocks, which must all run at once; use fewer that loop over the work"
        )
    # With GIN it is one for each rank of a host, which the first run checks.
    if plan.team and not plan.gin and math.prod(plan.block) < plan.team.size:
        raise ValueError(
            f"block is {plan.block}, but a barrier takes a thread for each of the team's "
            f"{plan.team.size} ranks; use more threads"
        )


def _check_outputs(outputs: Sequence[object], available: Sequence[Buffer]) -> None:
    if not outputs:
        raise ValueError(
            "outputs is empty, so JAX would drop the call; list what the kernel writes"
        )
    for at, output in enumerate(outputs):
        if not isinstance(output, Buffer):
            raise TypeError(f"outputs holds {output!r}; use a jax_ext.Buffer")
        if output in outputs[:at]:
            raise ValueError(f"outputs holds {output} twice; list each buffer once")
        if output not in available:
            raise ValueError(
                f"output {at}, {output}, is never passed to the kernel; add it to args"
            )


def _geometry(launch: Launch) -> tuple[Triple, Triple, Triple]:
    grid = _triple("grid", launch.grid, 0, (2**31 - 1, 65535, 65535))
    block = _triple("block", launch.block, 1, (1024, 1024, 64))
    cluster = _triple("cluster", launch.cluster, 1, (8, 8, 8))
    if math.prod(block) > 1024:
        raise ValueError(f"block is {block}, but a block has at most 1024 threads; shrink it")
    if math.prod(cluster) > 8:
        raise ValueError(f"cluster is {cluster}, but a cluster has at most 8 blocks; shrink it")
    if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        raise ValueError(f"grid is {grid}; round it up to a multiple of cluster {cluster}")
    return grid, block, cluster


def _triple(argument: str, value: object, least: int, most: Triple) -> Triple:
    given = integers(argument, value)
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{argument} is {given}; give 1 to 3 entries, for x, y and z")
    x, y, z = (*given, 1, 1)[:3]
    if not all(least <= side <= limit for side, limit in zip((x, y, z), most, strict=True)):
        raise ValueError(f"{argument} is {given}; keep its entries from {least} to {most}")
    return x, y, z
