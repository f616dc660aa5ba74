"""`matmul`: the primitive and its rules.

The primitive is a product of two arrays with a letter for each dimension, as in `einsum`. That
family holds its own derivatives and batches, and merges dimensions only within a device's shard.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ext import _types
from jax_ext._ops.products import matmul_kernel, mixed
from jax_ext._ops.products.operands import (
    DType,
    default_precision,
    promoted,
    result_dtype,
    why_no_kernel,
)
from jax_ext._ops.products.rules import define_bilinear, product_primitive
from jax_ext._ops.sharding import explicit
from jax_ext._ops.sharding.splits import Subscripts


class Form(NamedTuple):
    """Each letter is in at least two of the three arrays."""

    a: str
    b: str
    result: str
    dtype: DType
    precision: str | None  # For the `lax` route.


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """The matrix product, as `jax.numpy.matmul` defines it.

    On a Hopper GPU, bfloat16 and float16 operands use our kernel, which accumulates in float32.

    Args:
      a: An array of shape `(..., M, K)` or `(K,)`.
      b: An array of shape `(..., K, N)` or `(K,)`. Leading dimensions broadcast with those of `a`.
      preferred_element_type: The result's dtype, if not the operands'.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if K is split.
    """
    lhs, rhs = promoted("matmul", a=a, b=b)
    _check_shapes(lhs.shape, rhs.shape)
    sharding = explicit.result_sharding("matmul", jnp.matmul, [lhs, rhs], out_sharding)
    sides = jnp.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    batch = dict(zip(string.ascii_uppercase, sides, strict=False))
    rows, columns = "m" * (lhs.ndim > 1), "n" * (rhs.ndim > 1)
    (lhs, lhs_batch), (rhs, rhs_batch) = (_without_broadcast(x, batch) for x in (lhs, rhs))
    form = Form(
        lhs_batch + rows + "k",
        rhs_batch + "k" + columns,
        "".join(batch) + rows + columns,
        result_dtype(preferred_element_type, lhs.dtype),
        default_precision(),
    )
    return product(lhs, rhs, form, sharding)


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    shapes = f"matmul's a has shape {a} and b has shape {b}"
    if not a or not b:
        raise ValueError(f"{shapes}, but neither may be a scalar; use * to scale")
    if a[-1] != b[-2:][0]:
        raise TypeError(f"{shapes}, but a's columns must match b's rows; check their order")
    pairs = zip(reversed(a[:-2]), reversed(b[:-2]), strict=False)
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise ValueError(f"{shapes}, but their leading dimensions must be equal or 1")


def _without_broadcast(x: jax.Array, batch: dict[str, int]) -> tuple[jax.Array, str]:
    """`x` without the leading dimensions that would be repeated, and the letters of the rest."""
    letters = list(batch)[len(batch) - len(x.shape[:-2]) :]
    repeated = [dim for dim, letter in enumerate(letters) if x.shape[dim] != batch[letter]]
    return x.squeeze(repeated), "".join(c for dim, c in enumerate(letters) if dim not in repeated)


def product(
    a: jax.Array, b: jax.Array, form: Form, sharding: NamedSharding | None = None
) -> jax.Array:
    return matmul_p.bind(*_types.vary_alike([a, b]), form=form, batches=(), sharding=sharding)[0]


def _sides(a: Any, b: Any, form: Form) -> dict[str, int]:
    return dict(zip(form.a + form.b, a.shape + b.shape, strict=True))


def _results(a: Any, b: Any, *, form: Form) -> list[jax.ShapeDtypeStruct]:
    sides = _sides(a, b, form)
    return [jax.ShapeDtypeStruct([sides[letter] for letter in form.result], form.dtype)]


def _gradient(of_a: bool, form: Form) -> tuple[bool, Form]:
    if of_a:
        return True, form._replace(a=form.result, result=form.a)
    return False, form._replace(b=form.result, result=form.b)


def _unused_letter(form: Form) -> str:
    return next(letter for letter in string.ascii_letters if letter not in form.a + form.b)


def _batch(
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    form: Form,
    sharding: Any,
    **params: Any,
) -> Any:
    new = _unused_letter(form)
    a, b = (
        letters if dim is None else letters[:dim] + new + letters[dim:]
        for letters, dim in zip(form[:2], dims, strict=True)
    )
    batched = form._replace(a=a, b=b, result=new + form.result)
    return matmul_p.bind(
        *operands, form=batched, sharding=explicit.with_batch(sharding, operands, dims), **params
    ), [0]


def _with_lax(a: jax.Array, b: jax.Array, *, form: Form) -> list[jax.Array]:
    a, b, dtype = mixed.widened(a, b, form.dtype)
    wide = jnp.einsum(
        f"{form.a},{form.b}->{form.result}",
        a,
        b,
        precision=form.precision,
        preferred_element_type=dtype,
    )
    return [wide.astype(form.dtype)]


def _with_kernel(a: jax.Array, b: jax.Array, *, form: Form) -> list[jax.Array]:
    """Merges dimensions into the kernel's stack, M, N and K, with no copy wherever that can be."""
    if a.dtype != b.dtype:
        # The terms make one longer contraction, whose sum is rounded once.
        term = _unused_letter(form)
        a, b = map(jnp.stack, zip(*mixed.pairs_of_terms(a, b, form.precision), strict=True))
        form = form._replace(a=term + form.a, b=term + form.b)
    if form.result[-1:] not in form.b:
        a, b, form = b, a, form._replace(a=form.b, b=form.a)
    sides = _sides(a, b, form)
    n = _last_run(form.result, [form.b], outside=form.a)
    m = _last_run(form.result.removesuffix(n), [form.a], outside=form.b)
    stack = form.result.removesuffix(m + n)
    k = "".join(letter for letter in form.a if letter not in form.result)
    # The kernel either keeps a stack of products or adds it up.
    if sums_stack := not stack and (run := _last_run(k, form[:2])) != k:
        stack, k = k.removesuffix(run), run

    def size(letters: str) -> int:
        return math.prod(sides[letter] for letter in letters)

    def as_matrices(x: jax.Array, letters: str, outer: str) -> tuple[jax.Array, bool]:
        """Also whether K comes last. A vector is read as a row, as a column would need padding."""
        ends_with_k = not outer or letters[-1] in k
        rows, columns = (outer, k) if ends_with_k else (k, outer)
        x = x.transpose([letters.index(c) for c in stack + rows + columns if c in letters])
        matrix, held = (size(rows), size(columns)), [sides[c] if c in letters else 1 for c in stack]
        if math.prod(held) == 1:
            return x.reshape(matrix), ends_with_k
        spread = jnp.broadcast_to(x.reshape(*held, *matrix), (*(sides[c] for c in stack), *matrix))
        return spread.reshape(-1, *matrix), ends_with_k

    (a, a_ends_with_k), (b, b_ends_with_k) = as_matrices(a, form.a, m), as_matrices(b, form.b, n)
    merged = matmul_kernel.Form(not a_ends_with_k, b_ends_with_k, sums_stack, form.dtype)
    return [matmul_kernel.multiply(a, b, merged).reshape([sides[c] for c in form.result])]


def _last_run(letters: str, inside: Sequence[str], outside: str = "") -> str:
    """The longest end of `letters` that stands in one piece in each of `inside`."""
    ends = (letters[start:] for start in range(len(letters) + 1))
    return next(e for e in ends if all(e in x for x in inside) and set(e).isdisjoint(outside))


matmul_p = product_primitive(
    "jax_ext.matmul",
    subscripts=lambda a, b, form: Subscripts(form[:2], form.result),
    results=_results,
    with_lax=_with_lax,
    why_unsupported=lambda a, b, form: why_no_kernel([a, b], form.dtype),
    with_kernel=_with_kernel,
)
define_bilinear(matmul_p, _gradient)
batching.primitive_batchers[matmul_p] = _batch
