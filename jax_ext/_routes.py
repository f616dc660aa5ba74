"""Tells the user which route a call takes on a GPU: by a warning, or through `explain`."""

import enum
import functools
import os
import secrets
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ext import _device, _native

NOTE_TARGET = "jax_ext_note"

# What a function evaluates at compile time runs even under `explain`, notes and all.
for _platform in ("cpu", "CUDA"):
    jax.ffi.register_ffi_target(NOTE_TARGET, _native.EMPTY, platform=_platform)


class Route(enum.StrEnum):
    KERNEL = "kernel"
    NCCL = "nccl"
    LAX = "lax"
    SEPARATE = "separate"
    REFERENCE = "reference"
    NONE = "none"

    @property
    def in_words(self) -> str:
        return {
            Route.KERNEL: "our kernel",
            Route.NCCL: "NCCL's host API",
            Route.LAX: "jax.lax",
            Route.SEPARATE: "separate operations",
            Route.REFERENCE: "its reference",
            Route.NONE: "no kernel",
        }[self]


class Choice(NamedTuple):
    operation: str
    operands: tuple[str, ...]
    route: Route
    reason: str
    is_final: bool
    # On an Auto mesh, what tells the call apart once XLA has partitioned it.
    partitioned_as: object = None


class Notebook:
    """What `explain` has been told. A custom call marks each note's place in the program."""

    def __init__(self, *, marks: bool = True) -> None:
        """Without `marks` it only keeps fallbacks quiet, and the program can be compiled."""
        self.marks, self.name = marks, secrets.token_hex()
        self.notes: list[object] = []
        # For each call that XLA has partitioned: `partitioned_as`, a shard's module and its notes.
        self.shards: list[tuple[object, Any, Notebook]] = []
        open_notebooks[self.name] = self


open_notebooks = weakref.WeakValueDictionary[str, Notebook]()

# JAX's caches are keyed by it, so a program with notes never stands in for one without.
notebook = jax.make_user_context(None)


def note(fact: object) -> None:
    """Call it while tracing."""
    if (book := notebook.value) and book.marks:
        jax.ffi.ffi_call(NOTE_TARGET, (), has_side_effect=True)(index=len(book.notes))
        book.notes.append(fact)


def note_route(
    operation: str,
    operands: Sequence[Any],
    route: Route,
    reason: str,
    *,
    is_final: bool = True,
    partitioned_as: object = None,
) -> None:
    types = tuple(f"{x.dtype}{list(x.shape)}" for x in operands)
    note(Choice(operation, types, route, reason, is_final, partitioned_as))


def note_no_work(operation: str, operands: Sequence[Any]) -> None:
    note_route(operation, operands, Route.NONE, "there is nothing to compute or to send")


def report_fallback(
    operation: str, operands: Sequence[Any], reason: str, route: Route = Route.LAX
) -> None:
    if os.environ.get("JAX_EXT_STRICT", "0") not in ("", "0") and not notebook.value:
        raise RuntimeError(
            f"{operation} has no kernel here: {reason}. "
            f"Unset JAX_EXT_STRICT to let it use {route.in_words}."
        )
    report_route(operation, operands, reason, route)


def report_route(operation: str, operands: Sequence[Any], reason: str, route: Route) -> None:
    note_route(operation, operands, route, reason)
    if not notebook.value:
        _warn_once(f"{operation} uses {route.in_words}: {reason}")


def why_not_hopper() -> str | None:
    capability = _device.target_gpu().capability
    if capability == _device.HOPPER:
        return None
    return f"the kernel needs a Hopper GPU (sm_90), and this one is sm_{capability}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
