"""The messages that calls leave for `explain` while they are lowered."""

import math
import secrets
import weakref
from dataclasses import dataclass
from typing import Any

import jax

from jax_ext import _native

TARGET = "jax_ext_message"

# What a function evaluates at compile time runs even under `explain`, messages and all.
for _platform in ("cpu", "CUDA"):
    jax.ffi.register_ffi_target(TARGET, _native.EMPTY, platform=_platform)


@dataclass(frozen=True)
class Kernel:
    name: str
    method: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    spill_bytes: int

    def __str__(self) -> str:
        spills = f"{self.spill_bytes} bytes of spills or stack" if self.spill_bytes else "no spills"
        return (
            f"{self.name}{self.method and ': '}{self.method}\n"
            f"    {math.prod(self.grid)} x {math.prod(self.block)} threads, {self.registers} "
            f"registers, {self.shared_bytes:,} bytes of shared memory, {spills}"
        )


class ExplainLog:
    """What `explain` has been told. A custom call marks each message's place in the program."""

    def __init__(self, *, marks: bool = True) -> None:
        """Without `marks` it only keeps fallbacks quiet, and the program can be compiled."""
        self.marks, self.name = marks, secrets.token_hex()
        self.messages: list[object] = []
        # For each call that XLA has partitioned: `partitioned_as`, a shard's module and its log.
        self.shards: list[tuple[object, Any, ExplainLog]] = []
        open_logs[self.name] = self


open_logs = weakref.WeakValueDictionary[str, ExplainLog]()

# JAX's caches are keyed by it, so a program with messages never stands in for one without.
current = jax.make_user_context(None)


def record(message: object) -> None:
    """Call it while tracing."""
    if (log := current.value) and log.marks:
        jax.ffi.ffi_call(TARGET, (), has_side_effect=True)(index=len(log.messages))
        log.messages.append(message)
