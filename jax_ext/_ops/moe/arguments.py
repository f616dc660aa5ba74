"""Checks of the arguments that the functions of `jax_ext.moe` have in common."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.coercion import as_arrays, as_int32, integer


def local_ids(operation: str, expert_ids: Any, offset: Any) -> jax.Array:
    """Counted from the first expert that is held. A negative id stays one of no expert."""
    ids = as_int32(operation, "expert_ids", expert_ids)
    if not ids.ndim:
        raise TypeError(f"{operation}'s expert_ids is a scalar; pass an array of shape (..., k)")
    if offset is None:
        return ids
    first = as_int32(operation, "expert_offset", offset)
    if first.shape not in [(), (1,)]:
        raise TypeError(f"{operation}'s expert_offset has shape {first.shape}; pass one integer")
    return jnp.where(ids < 0, -1, ids - first.reshape(()))


def router_weights(operation: str, weights: Any, shape: tuple[int, ...]) -> jax.Array:
    (array,) = map(jnp.asarray, as_arrays(operation, weights=weights))
    if array.shape != shape or not jnp.issubdtype(array.dtype, np.floating):
        raise TypeError(
            f"{operation}'s weights is {jax.typeof(array)}; pass floats of shape {shape}, "
            "one for each choice"
        )
    return array.astype(np.float32)


def capacity(operation: str, given: Any, choices: tuple[int, ...], ranks: int) -> int | None:
    """None for one that nothing can exceed."""
    if (most := ranks * math.prod(choices)) >= 2**31:
        raise ValueError(
            f"{operation}'s expert_ids have {most} choices on all devices together, but it takes "
            "fewer than 2**31; call it on parts of the tokens"
        )
    if given is None:
        return None
    if (count := integer(f"{operation}'s capacity", given)) < max(choices[-1], 1):
        raise ValueError(
            f"{operation}'s capacity is {count}, which one token could exceed; it counts a "
            f"device's choices, so use {max(choices[-1], 1)} or more"
        )
    return count if count < most else None


def check_floats(operation: str, array: jax.Array) -> None:
    if not jnp.issubdtype(array.dtype, np.floating) or array.dtype.itemsize not in (2, 4):
        raise TypeError(f"{operation}'s operands are {array.dtype}; pass floats of 16 or 32 bits")


def check_tokens(operation: str, x: jax.Array, choices: tuple[int, ...]) -> None:
    if x.ndim == 0 or x.shape[:-1] != choices[:-1]:
        raise TypeError(
            f"{operation}'s x has shape {x.shape} and the choices have shape {choices}, but they "
            "must be (..., hidden) and (..., k), with the same tokens; reshape them"
        )
