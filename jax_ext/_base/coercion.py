"""Turns users' arguments into integers and arrays, or says what is wrong with them."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def boolean(argument: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} is {value!r}; pass True or False")
    return bool(value)


def integer(argument: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{argument} takes integers that are known while tracing, but got {value!r}"
        ) from None


def integers(argument: str, values: Any) -> tuple[int, ...]:
    """`values` as a tuple; a single integer counts as a sequence of one."""
    sequence = values if isinstance(values, Sequence) or np.ndim(values) else [values]
    return tuple(integer(argument, value) for value in sequence)


def stands_for_an_array(value: object) -> bool:
    """As a model's parameter object does, which `jax.numpy` takes in an array's place."""
    return not isinstance(value, jax.Array) and hasattr(value, "__jax_array__")


def unwrapped(value: Any) -> Any:
    return value.__jax_array__() if stands_for_an_array(value) else value


def unwrapped_leaves(tree: Any) -> Any:
    """A parameter object that is a pytree stays one, as in `jax.lax`."""
    return jax.tree.map(unwrapped, tree)


def as_arrays(operation: str, **arguments: object) -> list[Any]:
    """The arguments, as arrays or numbers of JAX's or NumPy's."""
    arrays = [unwrapped(value) for value in arguments.values()]
    for argument, value in zip(arguments, arrays, strict=True):
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"{operation}'s {argument} is a {type(value).__name__}; pass an array")
    return arrays


def promoted(operation: str, **arguments: Any) -> list[jax.Array]:
    """The arguments as arrays of their common dtype."""
    arrays = as_arrays(operation, **arguments)
    return [jnp.asarray(value, jnp.result_type(*arrays)) for value in arrays]


def as_floats(operation: str, **arguments: object) -> list[jax.Array]:
    arrays = [*map(jnp.asarray, as_arrays(operation, **arguments))]
    for argument, array in zip(arguments, arrays, strict=True):
        if not jnp.issubdtype(array.dtype, np.floating):
            raise TypeError(f"{operation}'s {argument} is {array.dtype}; pass floats")
    return arrays


def as_int32(operation: str, argument: str, value: Any) -> jax.Array:
    (value,) = as_arrays(operation, **{argument: value})
    xp, array = (jnp, value) if isinstance(value, jax.Array) else (np, np.asarray(value))
    if not jnp.issubdtype(array.dtype, np.integer):
        raise TypeError(f"{operation}'s {argument} is {array.dtype}; pass integers")
    if not np.can_cast(array.dtype, np.int32):
        # Wrapping round would turn an excessive value into a plausible one.
        array = xp.clip(array, max(np.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return jnp.asarray(array.astype(np.int32))
