"""An expert's activation and its derivative, as programs for an epilogue."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, use_abstract_mesh

from jax_ext._gemm.epilogue.program import Program
from jax_ext._gemm.epilogue.tracing import to_program
from jax_ext._ops.gated_matmul.reference import ACTIVATIONS

_SUBJECT = "moe.experts's activation"


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """That of gpt-oss. At the limit a value keeps its whole gradient, as in PyTorch."""
    gate = jnp.where(gate > 7, 7, gate)
    up = jnp.where(up > 7, 7, jnp.where(up < -7, -7, up))
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


_NAMED: dict[str, Callable[..., jax.Array]] = {**ACTIVATIONS, "clamped_swiglu": _clamped_swiglu}


def programs(activation: Any) -> tuple[Program, Program]:
    """Of the function and its derivative, from a name or a function."""
    function = _NAMED.get(activation) if isinstance(activation, str) else activation
    if not callable(function):
        raise ValueError(f"{_SUBJECT} is {activation!r}; pass a function, or one of {[*_NAMED]}")

    def hidden(gate: jax.Array, up: jax.Array) -> jax.Array:
        if _needs_both(function):
            return _checked(function(gate, up))
        return _checked(function(gate)) * up

    def with_gradients(*inputs: jax.Array) -> list[jax.Array]:
        result, backward = jax.vjp(hidden, *inputs[:2])
        return [result, *backward(inputs[2])]

    return _traced(hidden, 2), _traced(with_gradients, 3)


def _needs_both(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("gate")
    except TypeError:
        return True
    return isinstance(function, jnp.ufunc) and function.nin == 2


def _checked(hidden: Any) -> jax.Array:
    if not isinstance(hidden, jax.Array) or hidden.shape:
        raise TypeError(f"{_SUBJECT} makes {hidden!r} of single values; return one such value")
    return hidden.astype(np.float32)


def _traced(function: Callable[..., Any], inputs: int) -> Program:
    with use_abstract_mesh(AbstractMesh((), ())):  # Single values are on none.
        jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), np.float32)] * inputs)
    program, views = to_program(jaxpr, (), products=inputs)
    if views:
        raise TypeError(f"{_SUBJECT} uses an array from its closure; use Python's numbers there")
    return program
