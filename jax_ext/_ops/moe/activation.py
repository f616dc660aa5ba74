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

type Gate = Callable[[jax.Array, jax.Array], jax.Array]

_SUBJECT = "moe.experts's activation"


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """That of gpt-oss. At the limit a value keeps its whole gradient, as in PyTorch."""
    gate = jnp.where(gate > 7, 7, gate)
    up = jnp.where(up > 7, 7, jnp.where(up < -7, -7, up))
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


_NAMED: dict[str, Callable[..., jax.Array]] = {**ACTIVATIONS, "clamped_swiglu": _clamped_swiglu}


def as_gate(activation: Any) -> Gate:
    """From a name, a function of the gate, or one of the gate and up."""
    function = _NAMED.get(activation) if isinstance(activation, str) else activation
    if not callable(function):
        raise ValueError(f"{_SUBJECT} is {activation!r}; pass a function, or one of {[*_NAMED]}")
    try:
        inspect.signature(function).bind("gate")
    except TypeError:
        return function
    return lambda gate, up: function(gate) * up


def forward_program(gate: Gate) -> Program:
    return _traced(lambda *pair: [_checked(gate(*pair))], 2)


def backward_program(gate: Gate) -> Program:
    def with_gradients(*inputs: jax.Array) -> list[jax.Array]:
        hidden, backward = jax.vjp(lambda *pair: _checked(gate(*pair)), *inputs[:2])
        return [hidden, *backward(inputs[2])]

    return _traced(with_gradients, 3)


def _checked(hidden: Any) -> jax.Array:
    if not isinstance(hidden, jax.Array) or hidden.shape:
        raise TypeError(f"{_SUBJECT} makes {hidden!r} of single values; return one such value")
    return hidden.astype(np.float32)


def _traced(function: Callable[..., list[jax.Array]], inputs: int) -> Program:
    with use_abstract_mesh(AbstractMesh((), ())):  # Single values are on none.
        jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), np.float32)] * inputs)
    program, views = to_program(jaxpr, (), products=inputs)
    if views:
        raise TypeError(f"{_SUBJECT} uses an array from its closure; use Python's numbers there")
    return program
