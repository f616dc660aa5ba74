"""Tells the user when a GPU runs something other than our kernel."""

import functools
import os
import warnings

from jax_ext import _device


def report_fallback(operation: str, reason: str, substitute: str = "jax.lax") -> None:
    if os.environ.get("JAX_EXT_STRICT", "0") not in ("", "0"):
        raise RuntimeError(
            f"{operation} has no kernel here: {reason}. "
            f"Unset JAX_EXT_STRICT to let it use {substitute}."
        )
    report_route(operation, reason, substitute)


def report_route(operation: str, reason: str, substitute: str) -> None:
    _warn_once(f"{operation} uses {substitute}: {reason}")


def why_not_hopper() -> str | None:
    capability = _device.target_gpu().capability
    if capability == _device.HOPPER:
        return None
    return f"the kernel needs a Hopper GPU (sm_90), and this one is sm_{capability}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
