"""What every product asks of its operands, and how they reach its kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import _routes, _types
from jax_ext._buffer import Buffer
from jax_ext._tensor_map import TensorMap

type DType = np.dtype[Any]

_WARP_ROWS = 16
_HALVES = ("bfloat16", "float16")
FLOATS = (*_HALVES, "float32")


def as_arrays(operation: str, **arguments: object) -> list[Any]:
    """The arguments, as arrays or numbers of JAX's or NumPy's."""
    arrays = [_types.unwrapped(value) for value in arguments.values()]
    for argument, value in zip(arguments, arrays, strict=True):
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"{operation}'s {argument} is a {type(value).__name__}; pass an array")
    return arrays


def promoted(operation: str, **arguments: Any) -> list[jax.Array]:
    """The arguments as arrays of their common dtype."""
    arrays = as_arrays(operation, **arguments)
    return [jnp.asarray(value, jnp.result_type(*arrays)) for value in arrays]


def as_int32(operation: str, argument: str, value: Any) -> jax.Array:
    (value,) = as_arrays(operation, **{argument: value})
    xp, array = (jnp, value) if isinstance(value, jax.Array) else (np, np.asarray(value))
    if not jnp.issubdtype(array.dtype, np.integer):
        raise TypeError(f"{operation}'s {argument} is {array.dtype}; pass integers")
    if not np.can_cast(array.dtype, np.int32):
        # Wrapping round would turn an excessive value into a plausible one.
        array = xp.clip(array, max(np.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return jnp.asarray(array.astype(np.int32))


def result_dtype(preferred: Any, default: Any) -> DType:
    return jax.dtypes.canonicalize_dtype(np.dtype(default if preferred is None else preferred))


def at_least_float32(dtype: DType) -> DType:
    """For floats. JAX's own promotion refuses 8-bit ones, and in strict mode all."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def default_precision() -> str | None:
    """For the `lax` route, which is traced after `jax.default_matmul_precision` may have ended."""
    return jax.config.jax_default_matmul_precision


def why_no_kernel(
    operands: Sequence[jax.Array], result: DType, takes: Sequence[str] = _HALVES
) -> str | None:
    if reason := _routes.why_not_hopper():
        return reason
    # Beside one of those, the other operand may be a cotangent of any of the results' dtypes.
    dtypes = {x.dtype.name for x in operands}
    if dtypes.isdisjoint(takes) or not dtypes <= {*takes, *FLOATS}:
        others = " and ".join(sorted(dtypes.difference(takes)))
        return f"the kernel takes {' or '.join(takes)} operands, not {others}"
    if result.name not in FLOATS:
        return f"the kernel gives bfloat16, float16 or float32, not {result}"
    # TMA's coordinates are 32-bit, and a tile may hang over the edge.
    if max(side for x in operands for side in x.shape) > 2**31 - 1024:
        shapes = " and ".join(str(x.shape) for x in operands)
        return f"the kernel takes sides below 2**31, not {shapes}"
    return None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(columns: int, dtype: DType) -> int:
    """TMA needs each row to start on 16 bytes."""
    return columns + -columns % (16 // dtype.itemsize)


def with_aligned_rows(x: jax.Array) -> jax.Array:
    extra = aligned(x.shape[-1], x.dtype) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def last_corner(side: int, tile: int, contiguous: bool = True) -> int:
    """Where the last tile starts. That is on 16 bytes if any array is contiguous along the side."""
    return max(0, side + (-side % 8 if contiguous else 0) - tile)


def operand_map(x: Buffer, box_rows: int) -> TensorMap:
    """A matrix, or a stack of them, loaded in rows of 128 bytes."""
    box = (1, box_rows, 128 // x.dtype.itemsize)
    return TensorMap(x, box, shape=(1, *x.shape)[-3:], swizzle=128)


def result_map(out: Buffer) -> TensorMap:
    """For the chunks that one warp stores."""
    box = (1, _WARP_ROWS, 128 // out.dtype.itemsize)
    return TensorMap(out, box[-out.ndim :], swizzle=128)


def int_struct(**fields: int) -> np.ndarray:
    """A kernel parameter that is a struct of `int`s."""
    return np.array(tuple(fields.values()), [(name, np.int32) for name in fields])
