"""Products of two dtypes: of a cotangent in the result's, and an operand in its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.numerics import DType, at_least_float32

# The terms of 8 bits that hold all of a number's.
_EXACT_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}


def widened(a: jax.Array, b: jax.Array, result: DType) -> tuple[jax.Array, jax.Array, DType]:
    """For the `lax` route: the operands in one dtype, and a result's that suits that."""
    if a.dtype == b.dtype:
        return a, b, result
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(at_least_float32(x.dtype) for x in (a, b)))
    return a.astype(dtype), b.astype(dtype), dtype


def pairs_of_terms(a: jax.Array, b: jax.Array, precision: Any) -> list[tuple[jax.Array, jax.Array]]:
    """For the kernels: bfloat16 operands whose products add up to that of `a` and `b`.

    Two terms keep 16 bits and float32's range, where `lax` by default keeps TensorFloat-32's 11.
    """
    is_highest = any(word in str(precision).lower() for word in ("highest", "float32"))
    most = 3 if is_highest and "tensorfloat" not in str(precision).lower() else 2
    of_a, of_b = (terms(x, min(most, _EXACT_TERMS[x.dtype.name])) for x in (a, b))
    return [(x, y) for i, x in enumerate(of_a) for y in of_b[: most - i]]


def terms(x: jax.Array, count: int) -> list[jax.Array]:
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    # Cut and not rounded, so that nothing overflows and all terms have one sign.
    wide = x.astype(np.float32)
    bits = lax.bitcast_convert_type(wide, np.uint32) & np.uint32(0xFFFF0000)
    high = lax.bitcast_convert_type(bits, np.float32)
    rest = jnp.where(jnp.isinf(wide), 0, wide - high)
    return [high.astype(jnp.bfloat16), *terms(rest, count - 1)]
