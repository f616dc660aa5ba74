"""What a user says about one launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One launch of a kernel.

    Attributes:
      args: One entry for each of the kernel's parameters: a `Buffer`, its `offset` or None for a
        pointer, a `TensorMap`, a number or NumPy scalar, or a dict or tuple of all these for a
        struct. A collective kernel also takes one `Team`, and `Shared` buffers and tensor maps.
      outputs: A `Buffer`, or a pytree of them, that the call returns. An operand listed here is
        updated in place. A new buffer that is not listed is scratch space.
      grid: The number of blocks along x, y and z. Missing entries are 1.
      block: The number of threads in a block, likewise.
      cluster: The number of blocks in a cluster, likewise. The default leaves that to the
        kernel's `__cluster_dims__`.
      shared_memory: The bytes of dynamic shared memory.
      cooperative: Runs all blocks at once, so that they may wait for each other. Source or PTX
        that calls `grid.sync()` gets that without asking.
      constants: Names that the source may use. A number becomes a `constexpr` value, and a dtype
        becomes a type. `#ifdef` sees them all, and `#if` the integers and bools.
    """

    args: Sequence[object]
    outputs: Any
    grid: int | Sequence[int]
    block: int | Sequence[int]
    cluster: int | Sequence[int] = 1
    shared_memory: int = 0
    cooperative: bool = False
    constants: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Builtin(Launch):
    """A launch with the settings that only the built-in operations have."""

    method: str  # Its tiles or algorithm, in words.
    host_call: tuple[int, ...] = ()  # How NCCL's host API can stand in for it.
    switch_call: tuple[int, ...] = ()  # How it does so by choice, if the ranks have multimem.
    only_host: bool = False  # It always does.
    part_of: str = ""  # The call that it is a stage of, which the ranks compare too.
    receive_bytes: int = 0  # Of each of the team's two receive buffers, its workspace then.
    starts_early: bool = False  # While the kernel before it still runs.


def int_struct(**fields: int) -> np.ndarray:
    """A kernel parameter that is a struct of `int`s."""
    return np.array(tuple(fields.values()), [(name, np.int32) for name in fields])
