"""`explain`: lowers a function for a GPU, and reads the messages that our calls leave in it."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import ir

from jax_ext._base.devices import first_gpu
from jax_ext._dispatch import explain_log
from jax_ext._dispatch.explain_log import ExplainLog, Kernel
from jax_ext._dispatch.flops import Flops
from jax_ext._dispatch.route import Choice, HandOff, Route
from jax_ext._dispatch.sharding import auto

_PACKAGE = f"{Path(__file__).parents[1]}/"


@dataclass(frozen=True)
class Call:
    operation: str
    operands: tuple[str, ...]
    source: str
    route: str
    reason: str
    is_final: bool
    kernels: tuple[Kernel, ...] = ()
    flops: int = 0

    def __str__(self) -> str:
        title = f"{self.operation}({', '.join(self.operands)}){self.source and ' at '}{self.source}"
        doubt = "" if self.is_final else ", settled only at run time"
        route = f"{Route(self.route).in_words}{doubt}: {self.reason}"
        work = [f"{self.flops:,} FLOPs"] * bool(self.flops)
        return "\n  ".join([title, route, *map(str, self.kernels), *work])


class Explanation(tuple[Call, ...]):
    def __repr__(self) -> str:
        gpu = first_gpu()
        target = gpu.device_kind if gpu else "an H100, as there is no GPU here"
        return "\n".join([f"Calls of jax_ext: {len(self)}, for {target}", *map(str, self)])


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the calls of jax_ext that `fn(*args, **kwargs)` makes on a GPU. It runs nothing.

    Arrays may be `jax.ShapeDtypeStruct`s. Without a GPU, the answer is for an H100.

    Returns:
      A sequence to print, of calls in the lowered program's order, where collectives may have moved
      or merged. docs/start/built-in-operations.md lists their fields.
    """
    if not callable(fn):
        raise TypeError(f"explain's fn is {fn!r}; pass the function, and then its arguments")
    jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    with explain_log.current(log := ExplainLog()):
        module = jitted.trace(*args, **kwargs).lower(lowering_platforms=("cuda",)).compiler_ir()
    calls = _calls(module, log)
    on_shards = _on_shards(jitted, args, kwargs) if any(key for _, key in calls) else {}
    return Explanation(
        settled for call, key in calls for settled in _settled(call, on_shards.get(key, set()))
    )


def _calls(module: Any, log: ExplainLog) -> list[tuple[Call, object]]:
    """Each with its `partitioned_as`."""
    functions = ir.SymbolTable(module.operation)
    calls: list[Call] = []
    keys = []
    for index, source in _messages(functions["main"], functions, ""):
        match log.messages[index]:
            case Choice(operation, operands, route, reason, is_final, partitioned_as):
                calls.append(Call(operation, operands, source, route.value, reason, is_final))
                keys.append(partitioned_as)
            case Kernel() as kernel if calls[-1].route == Route.KERNEL:
                calls[-1] = replace(calls[-1], kernels=(*calls[-1].kernels, kernel))
            case HandOff(reason):
                calls[-1] = replace(calls[-1], route=Route.CUBLAS.value, reason=reason)
            case Flops(total):
                calls[-1] = replace(calls[-1], flops=total)
    return list(zip(calls, keys, strict=True))


def _on_shards(jitted: Any, args: Any, kwargs: Any) -> dict[object, set[tuple[Call, ...]]]:
    """Has XLA partition the program, if it is for GPUs that are here."""
    with explain_log.current(log := ExplainLog(marks=False)):
        traced = jitted.trace(*args, **kwargs)
        if not auto.can_partition([*jax.tree.leaves((args, kwargs))]):
            return {}
        # Tuning would launch kernels, and wait for the other processes.
        traced.lower().compile({"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False})
    found = collections.defaultdict(set)
    for key, module, messages in log.shards:
        found[key].add(tuple(call for call, _ in _calls(module, messages)))
    return found


def _settled(call: Call, outcomes: set[tuple[Call, ...]]) -> list[Call]:
    """What becomes of a call on its shards. Calls that look alike may be split differently."""
    if not outcomes:
        return [call]
    first, *parts = max(outcomes, key=lambda calls: (len(calls), repr(calls)))
    return [
        replace(x, source=call.source, is_final=len(outcomes) == 1)
        for x in (replace(first, operands=call.operands), *parts)
    ]


def _messages(parent: Any, functions: Any, source: str) -> Iterator[tuple[int, str]]:
    """Each message's index, and the user's line that led to it."""
    for op in (op for region in parent.regions for block in region for op in block):
        if op.operation.name == "func.call":
            yield from _messages(functions[op.callee.value], functions, _source(op) or source)
        elif hasattr(op, "call_target_name") and op.call_target_name.value == explain_log.TARGET:
            yield op.attributes["mhlo.backend_config"]["index"].value, _source(op) or source
        else:
            yield from _messages(op, functions, source)


def _source(op: Any) -> str:
    frames = re.findall(r'"([^"]+)":(\d+)', str(op.location))
    callers = [
        f"{file}:{line}"
        for (callee, _), (file, line) in itertools.pairwise(frames)
        if callee.startswith(_PACKAGE) and callee != __file__ and not file.startswith(_PACKAGE)
    ]
    # Equal calls share a lowering, whose first caller comes before the real one.
    return callers[-1] if callers else ""
