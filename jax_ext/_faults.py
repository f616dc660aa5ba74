"""Brings faults that show only on the device to Python, as exceptions that say what happened."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jax_ext import _compat, _native

_TARGET = "jax_ext_check"
jax.ffi.register_ffi_target(_TARGET, _native.CHECK_ON_CPU, platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _native.CHECK_ON_GPU, platform="CUDA")
_compat.declare_stable(_TARGET)


def check(operation: str, cause: jax.Array) -> jax.Array:
    """Fails the run unless `cause`, an int32 of `_native`'s, is 0. Add the result to what needs it.

    For the routes without a kernel. On a GPU the host waits for `cause`.
    """
    return _check_p.bind(cause, name=operation)


def _raise_on_host(cause: jax.Array, *, name: str) -> jax.Array:
    def verdict(cause: Any) -> Any:
        if cause:
            raise ValueError(f"{name}: {_native.describe_fault(int(cause))}")
        return cause

    return jax.pure_callback(verdict, jax.ShapeDtypeStruct((), np.int32), cause)


def _batch(causes: Sequence[jax.Array], _: object, *, name: str) -> tuple[jax.Array, None]:
    return check(name, causes[0].max(initial=0)), None


_check_p = Primitive(_TARGET)
_check_p.def_impl(functools.partial(xla.apply_primitive, _check_p))
_check_p.def_abstract_eval(lambda cause, name: cause)
batching.primitive_batchers[_check_p] = _batch
mlir.register_lowering(_check_p, mlir.lower_fun(_raise_on_host, multiple_results=False))
for _platform in ("cpu", "cuda"):
    _rule = jax.ffi.ffi_lowering(_TARGET, operand_output_aliases={0: 0})
    mlir.register_lowering(_check_p, _rule, platform=_platform)


def _with_reasons(message: str) -> str:
    """A kernel that gives up ends the GPU's context, so all later CUDA errors are its doing."""
    if "cuda" not in message.lower() or not (faults := _native.faults()):
        return message
    process = f" (process {index})" if (index := _compat.process_id()) is not None else ""
    reasons = "".join(f"{fault}{process}\n" for fault in faults if fault not in message)
    return reasons + message


_compat.rewrite_runtime_errors(_with_reasons)
