"""Dtypes, precision and rounding, as all operations treat them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type DType = np.dtype[Any]
HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")


def result_dtype(preferred: Any, default: Any) -> DType:
    return jax.dtypes.canonicalize_dtype(np.dtype(default if preferred is None else preferred))


def at_least_float32(dtype: DType) -> DType:
    """For floats. JAX's own promotion refuses 8-bit ones, and in strict mode all."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def default_precision() -> str | None:
    """For the `lax` route, which is traced after `jax.default_matmul_precision` may have ended."""
    return jax.config.jax_default_matmul_precision


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def search_sorted(ends: jax.Array, values: jax.Array) -> jax.Array:
    """How many of `ends` are at most each value. JAX's own fails in a partly manual `shard_map`."""
    count, found = len(ends), jnp.zeros_like(values)
    for bit in reversed(range(count.bit_length())):
        more = found + (1 << bit)
        found = jnp.where(
            (more <= count) & (ends[jnp.minimum(more, count) - 1] <= values), more, found
        )
    return found
