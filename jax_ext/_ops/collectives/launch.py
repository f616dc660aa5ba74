"""Launches the kernels of ffi/kernels/collectives."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.team import Team
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._kernel.shared import Shared
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, THREADS, Algorithm
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern

# In the order of reduction.cuh, with the values of nccl.h.
_NCCL_OPERATIONS = {"sum": 0, "max": 2, "min": 3, "mean": 0}
_NCCL_AVERAGE = 4
NCCL_TYPES = {"uint8": 1, "int32": 2, "uint32": 3, "float16": 6, "float32": 7, "bfloat16": 9}
_ROUTES = np.dtype([("destinations", "i1", 8), ("sources", "i1", 8)])
_MOST_ELEMENTS = 5
_BULK_THREADS, _BULK_STAGES, _STAGE_PACKETS = 128, 12, 1024


def packets_of(x: Any, pattern: Pattern) -> int:
    """Of one rank's chunk, or for an all-reduce of the whole array."""
    return ceil_div(Buffer(x.shape[pattern.scatters :], x.dtype).nbytes, PACKET_BYTES)


def in_packets(
    arrays: Results, collective: CollectiveParams, run: Callable[[Results], Results]
) -> Results:
    """Each chunk must start on a packet. XLA fuses the padding with the operations around it."""
    scatters = collective.pattern.scatters

    def padded(x: jax.Array) -> jax.Array:
        rows = x.reshape(*x.shape[:scatters], -1)
        per_packet = 8 * PACKET_BYTES // Buffer(8, x.dtype).nbytes
        return jnp.pad(rows, [(0, 0)] * scatters + [(0, -rows.shape[-1] % per_packet)])

    return [
        y[..., : math.prod(x.shape[scatters:])].reshape(collective.result_shape(x.shape))
        for x, y in zip(arrays, run([*map(padded, arrays)]), strict=True)
    ]


def launch(
    arrays: Results, collective: CollectiveParams, chosen: Algorithm, in_switch: bool = False
) -> Results:
    describe, file = _describe_copy, "bulk_copy" if collective.is_overlapped else "direct_copy"
    if chosen.pushes:
        describe, file = _describe_push, "push"
    elif collective.pattern.reduces:
        describe, file = _describe_reduce, "direct_reduce"
    run = _kernel(file, f"jax_ext_{collective.name}", describe)
    return run([*arrays], call=_Call(collective, chosen, in_switch))


@functools.cache
def _kernel(file: str, name: str, describe: Callable[..., Launch]) -> Callable[..., Results]:
    source = KERNELS / "collectives" / f"{file}.cu"
    return kernel(source, name=name, options=[f"-DKERNEL={name}"])(describe)


@dataclasses.dataclass(frozen=True)
class _Call:
    collective: CollectiveParams
    chosen: Algorithm
    in_switch: bool

    def result(self, x: Buffer) -> Buffer:
        return Buffer(self.collective.result_shape(x.shape), x.dtype)

    def chunk(self, x: Buffer) -> int:
        """The packets that one rank sends to one other."""
        shares = self.collective.team.size if self.chosen.shares_result else 1
        return ceil_div(packets_of(x, self.collective.pattern), shares)

    def elements(self, arrays: Sequence[Buffer]) -> list[np.dtype[Any]]:
        """The types that the kernel reduces. Sorted, so that more calls share a kernel."""
        dtypes = {x.dtype for x in arrays if self.collective.pattern.reduces}
        return sorted(dtypes, key=str) or [np.dtype(np.uint32)]

    def fields(self, arrays: Sequence[Buffer], results: Sequence[Buffer]) -> list[dict[str, Any]]:
        """What the `Leaf` of push.cu and that of direct_reduce.cu have in common."""
        elements = self.elements(arrays)
        return [
            {
                "x": x,
                "y": y,
                "whole": max(x.nbytes, y.nbytes) // PACKET_BYTES,
                "packets": self.chunk(x),
                "tail_bytes": x.nbytes % PACKET_BYTES,
                "element": elements.index(x.dtype) if self.collective.pattern.reduces else 0,
            }
            for x, y in zip(arrays, results, strict=True)
        ]

    @property
    def routes(self) -> Any:
        routes = np.full((2, 8), -1, np.int8)
        for source, destination in self.collective.pairs:
            routes[0, source], routes[1, destination] = destination, source
        return routes.reshape(-1).view(_ROUTES)[0]

    def host_call(self, x: Buffer, elements: list[np.dtype[Any]], widens: bool) -> list[int]:
        pattern, operation, ranks = (
            self.collective.pattern,
            self.collective.operation,
            self.collective.team.size,
        )
        element = x.dtype if pattern.reduces else np.dtype(np.uint8)
        wide = _accumulator(element, operation) if widens else element
        converts = jnp.issubdtype(element, np.floating) and wide != element
        # Converting also scales a mean's terms. Otherwise NCCL does.
        averages = operation == "mean" and not converts
        return [
            int(pattern),
            x.nbytes // (ranks if pattern.scatters else 1) // element.itemsize,
            NCCL_TYPES[wide.name],
            _NCCL_AVERAGE if averages else _NCCL_OPERATIONS[operation],
            element.itemsize + 256 * elements.index(element) if converts else 0,
            *(self.routes["destinations"][:ranks].tolist() if pattern == Pattern.PERMUTE else ()),
        ]

    def launch(
        self, arrays: Sequence[Buffer], args: Sequence[object], results: object, **changes: Any
    ) -> Builtin:
        collective, chosen, elements = self.collective, self.chosen, self.elements(arrays)
        others = (elements + elements[:1] * _MOST_ELEMENTS)[1:_MOST_ELEMENTS]
        constants = {
            **reduction_constants(collective.team, elements[0], collective.operation),
            **exchange_constants(chosen, collective.pattern),
            **{f"T{at}": dtype for at, dtype in enumerate(others, 1)},
            "ELEMENTS": len(elements),
            "LEAVES": len(arrays),
            "HAS_TAILS": any(x.nbytes % PACKET_BYTES for x in arrays),
        }

        def host_calls(widens: bool) -> tuple[int, ...]:
            return tuple(word for x in arrays for word in self.host_call(x, elements, widens))

        method = chosen.in_words + ", or the switch" * self.in_switch
        plain = Builtin(
            method=method + f", of {len(arrays)} arrays" * (len(arrays) > 1),
            args=[collective.team, *args],
            outputs=results,
            grid=chosen.blocks,
            block=chosen.threads,
            # In pairs, the blocks take no multiprocessor that a GEMM's cluster of two would miss.
            cluster=2 if collective.is_overlapped and chosen.blocks % 2 == 0 else 1,
            constants=constants | changes.pop("constants", {}),
            part_of=collective.part_of,
            host_call=host_calls(widens=True),
            switch_call=host_calls(widens=False) if self.in_switch else (),
        )
        return dataclasses.replace(plain, **changes)


def _describe_push(arrays: Sequence[Buffer], *, call: _Call) -> Launch:
    results, piece = [*map(call.result, arrays)], call.chosen.piece
    *firsts, pieces = itertools.accumulate(
        (ceil_div(call.chunk(x), piece) for x in arrays), initial=0
    )
    pairs = zip(call.fields(arrays, results), firsts, strict=True)
    leaves = [fields | {"first_piece": first} for fields, first in pairs]
    arrived = call.collective.pattern.reduces * call.collective.team.size * piece
    return call.launch(
        arrays,
        [{"at": leaves, "pieces": pieces, "piece_packets": piece}, call.routes],
        results,
        shared_memory=arrived * PACKET_BYTES,
        starts_early=not call.collective.is_overlapped,
    )


def _describe_reduce(arrays: Sequence[Buffer], *, call: _Call) -> Launch:
    results = arrays if call.chosen.shares_result else [*map(call.result, arrays)]
    symmetric = call.collective.tuning.symmetric
    leaves = [x | {"x": Shared(x["x"], symmetric=symmetric)} for x in call.fields(arrays, results)]
    return call.launch(arrays, [{"at": leaves}], results)


def _describe_copy(arrays: Sequence[Buffer], *, call: _Call) -> Launch:
    results = [*map(call.result, arrays)]
    pairs = zip(arrays, results, strict=True)
    args = [
        {"at": [{"x": x, "y": Shared(y), "packets": call.chunk(x)} for x, y in pairs]},
        call.routes,
    ]
    if not call.collective.is_overlapped:
        return call.launch(arrays, args, results)
    return call.launch(
        arrays,
        args,
        results,
        block=_BULK_THREADS,
        # A stage also has a barrier, and up to 8 targets with their size.
        shared_memory=_BULK_STAGES * (_STAGE_PACKETS * PACKET_BYTES + 80),
        constants={
            "THREADS": _BULK_THREADS,
            "STAGES": _BULK_STAGES,
            "STAGE_PACKETS": _STAGE_PACKETS,
        },
    )


def reduction_constants(team: Team, dtype: np.dtype, operation: str = "sum") -> dict[str, object]:
    """For reduction.cuh."""
    return {"RANKS": team.size, "OPERATION": list(_NCCL_OPERATIONS).index(operation), "T": dtype}


def exchange_constants(chosen: Algorithm, pattern: Pattern) -> dict[str, object]:
    """For exchange.cuh and push.cuh."""
    return {
        "THREADS": THREADS,
        "ITEMS": chosen.items,
        "SCATTERS": pattern.scatters or chosen.shares_result,
        "REDUCES": pattern.reduces,
        "SHARES_RESULT": chosen.shares_result,
        "PERMUTES": pattern == Pattern.PERMUTE,
    }


def _accumulator(dtype: np.dtype, operation: str) -> np.dtype:
    """As `widen` in reduction.cuh."""
    if jnp.issubdtype(dtype, np.floating):
        return np.dtype(np.float32 if operation in ("sum", "mean") else np.int32)
    return np.dtype(np.uint32) if operation == "sum" and dtype == np.int32 else dtype
