"""The user's hold on the native runtime, and view of what it holds."""

from typing import Self

from jax_ext import _native

_STATS = ("bytes_held", "bytes_in_use", "windows", "workspace_bytes", "host_bytes", "modules")
_FREEING_SECONDS = 1.0


class Runtime:
    """Keeps the runtime, with its pools and loaded kernels, until this is closed or dropped.

    Compiled programs, symmetric arrays and memory shared with NumPy do the same. The runtime starts
    with the first of them, and frees everything after the last.
    """

    def __init__(self) -> None:
        self._token: _native.Owner | None = _native.hold_runtime()

    def close(self) -> None:
        """Lets go. It waits for nothing, and may be called again."""
        self._token = None

    def __enter__(self) -> Self:
        if self._token is None:
            raise ValueError("this Runtime is closed; make a new one")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def memory_stats() -> dict[str, int]:
    """What jax_ext holds in this process, summed over its devices. It starts nothing.

    If something is being freed, this waits up to a second for that.

    The keys are:

    - `bytes_held`: The size of the symmetric heaps.
    - `bytes_in_use`: The part of them that this process's arrays take.
    - `windows`: NCCL windows, on the heaps, the workspaces and XLA's collective memory.
    - `workspace_bytes`: The collectives' own memory.
    - `host_bytes`: The memory of `host_empty`.
    - `modules`: Loaded kernels.
    """
    _native.wait_for_cleaner(_FREEING_SECONDS)
    counters = _native.counters()
    return {name: counters[name] for name in _STATS}
