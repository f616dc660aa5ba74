from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

FORMAT_VERSION: int
MAX_RANKS: int
MAX_TEAM_BLOCKS: int
TEAM_HEADER_BYTES: int
MAILBOX_BLOCKS: int
INBOX_PACKETS: int
PROGRESS_SLOTS: int
OLDEST_NCCL: int
STATE: Any
REGISTER_SEGMENT: dict[str, object]
EMPTY: dict[str, object]
LAUNCH: dict[str, object]
COLLECTIVE: dict[str, object]
UNCAPTURED_COLLECTIVE: dict[str, object]
START_LAUNCH: dict[str, object]
START_COLLECTIVE: dict[str, object]
DONE: dict[str, object]
END_OF_RUN: Any
CHECK_ON_CPU: dict[str, object]
CHECK_ON_GPU: dict[str, object]

def loaded_nccl_version() -> int: ...
def ask_nccl(ordinals: Sequence[int], /) -> tuple[str | None, bool]: ...
def describe_gpu(ordinal: int, /) -> tuple[bytes, bool]: ...
def timeout_seconds() -> float: ...

# Faults.
BAD_GROUP_SIZES: int
SLICE_OUT_OF_BOUNDS: int
OTHER_RECEIVE_SIZES: int
SLICES_OVERLAP: int

def describe_fault(cause: int, /) -> str: ...
def has_multicast(ordinal: int) -> bool: ...
def faults() -> list[str]: ...

# Lifetime.
class Owner: ...

def hold_runtime() -> Owner: ...
def hold(held: object, /) -> Owner: ...
def wait_for_cleaner(seconds: float, /) -> bool: ...
def counters() -> dict[str, int]: ...

# Memory.
HOST: int
MESSAGE_WORDS: int
type _AllGather = Callable[[Sequence[int]], Sequence[Sequence[int]]]

class HostExchange:
    def __init__(self, name: str, rank: int, size: int, /) -> None: ...
    def seal(self) -> bool: ...
    def all_gather(self, words: Sequence[int], /) -> list[list[int]]: ...

def allocate_symmetric(
    heap: int,
    ordinals: Sequence[int],
    size: int,
    fingerprint: int,
    all_gather: _AllGather,
    /,
) -> tuple[Owner, list[int], bool]: ...
def rendezvous_over_heap(
    heap: int, ordinals: Sequence[int], ready: bool, all_gather: _AllGather, /
) -> None: ...
def allocate_pinned(ordinal: int, size: int, /) -> tuple[Owner, int]: ...
def fill(ordinal: int, destination: int, source: int, size: int, /) -> None: ...
def find_pinned(ordinal: int, address: int, size: int, /) -> tuple[int, int] | None: ...

# Views.
def numpy_bytes(owner: object, address: int, size: int, /) -> np.ndarray: ...
def read_only_numpy_bytes(owner: object, address: int, size: int, /) -> np.ndarray: ...
def has_lent() -> bool: ...
def is_lent(address: int, /) -> bool: ...
def dlpack_capsule(
    owner: Owner,
    address: int,
    shape: Sequence[int],
    code_and_bits: tuple[int, int],
    device: tuple[int, int],
    /,
) -> object: ...

# For tests and benchmarks.
PACK_STATE: Any
PACK: dict[str, object]

class Attributes:
    def __init__(self, attributes: dict[str, int | bytes | list[int]], /) -> None: ...

class Program:
    def __init__(self, ordinal: int, comm: int, /) -> None: ...
    def append(
        self, attributes: Attributes, buffers: Sequence[int], /, is_started: bool = False
    ) -> None: ...
    def initialize(self, stream: int, /) -> None: ...
    def execute(self, stream: int, /) -> None: ...
