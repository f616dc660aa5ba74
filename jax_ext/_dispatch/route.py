"""The choice between a kernel and its fallback, and how the user hears of it."""

import enum
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_ext._dispatch import explain_log


class Route(enum.StrEnum):
    KERNEL = "kernel"
    NCCL = "nccl"
    CUBLAS = "cublas"
    LAX = "lax"
    SEPARATE = "separate"
    REFERENCE = "reference"
    NONE = "none"

    @property
    def in_words(self) -> str:
        return {
            Route.KERNEL: "our kernel",
            Route.NCCL: "NCCL's host API",
            Route.CUBLAS: "cuBLAS, through XLA",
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


class Way(NamedTuple):
    """How an operation serves a group that spans hosts. Without `compute`, it cannot."""

    route: Route
    reason: str
    compute: Callable[..., Sequence[Any]] | None = None


class HandOff(NamedTuple):
    """A message for `explain`: the call's launch has found cuBLAS faster than its kernel."""

    reason: str


def may_use_cublas() -> bool:
    return os.environ.get("JAX_EXT_CUBLAS") != "0"


def choose_route(
    operation: str,
    operands: Sequence[Any],
    fallback: Route,
    why_unsupported: str | None,
    reach: tuple[Route, str | None] | None,
    partitioned_as: object,
) -> Route:
    """For a call on a GPU.

    With peers, `reach` has the route for those that are out of reach, and why these are, if known.
    """
    beyond, why_beyond = reach or (None, None)
    if why_beyond and beyond == fallback:  # No argument could change that, so it is no error.
        _report(operation, operands, why_beyond, fallback)
        return fallback
    if why_unsupported:
        report_fallback(operation, operands, why_unsupported, fallback)
        return fallback
    route, reason = Route.KERNEL, "it takes these operands on this GPU"
    if why_beyond and beyond == Route.NCCL:
        route, reason = Route.NCCL, why_beyond
    elif reach:
        otherwise = (
            "NCCL's host API serves" if beyond == Route.NCCL else "the first run is an error"
        )
        reason = f"it needs peer access; without that {otherwise}"
    elif partitioned_as:
        reason = "its tiles follow from the shards that XLA chooses while it compiles"
    record_route(operation, operands, route, reason, not (reach or partitioned_as), partitioned_as)
    return route


def record_route(
    operation: str,
    operands: Sequence[Any],
    route: Route,
    reason: str,
    is_final: bool = True,
    partitioned_as: object = None,
) -> None:
    types = tuple(f"{x.dtype}{list(x.shape)}" for x in operands)
    explain_log.record(Choice(operation, types, route, reason, is_final, partitioned_as))


def report_fallback(
    operation: str, operands: Sequence[Any], reason: str, route: Route = Route.LAX
) -> None:
    if os.environ.get("JAX_EXT_STRICT", "0") not in ("", "0") and not explain_log.current.value:
        raise RuntimeError(
            f"{operation} has no kernel here: {reason}. "
            f"Unset JAX_EXT_STRICT to let it use {route.in_words}."
        )
    _report(operation, operands, reason, route)


def _report(operation: str, operands: Sequence[Any], reason: str, route: Route) -> None:
    record_route(operation, operands, route, reason)
    if not explain_log.current.value:
        _warn_once(f"{operation} uses {route.in_words}: {reason}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
