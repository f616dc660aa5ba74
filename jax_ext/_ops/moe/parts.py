"""The parts of a layer: `moe.sort`, `moe.ragged_dot` and `moe.unsort`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_arrays, integer, promoted
from jax_ext._base.mesh_types import check_whole, result_type, vary_alike
from jax_ext._base.numerics import default_precision
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.residuals import named
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS
from jax_ext._gemm.gathered import Gathered, Operands, Rows
from jax_ext._gemm.group_table import make_table
from jax_ext._gemm.launch import aligned, matrix, why_no_gemm, with_aligned_rows
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch
from jax_ext._ops.moe import arguments, sorting
from jax_ext._ops.moe.rules import refuse_derivative
from jax_ext._ops.moe.sorting import Permutation
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax, results
from jax_ext._ops.ragged_dot.rules import bind_ragged_dot
from jax_ext._ops.ragged_dot.weight_gradient import Outer


def sort(
    expert_ids: ArrayLike, experts: int, *, expert_offset: ArrayLike | None = None
) -> Permutation:
    """Orders a router's choices by expert, and within one expert by token.

    Args:
      expert_ids: Integers of shape `(..., k)`. One outside the experts is in no group.
      experts: How many there are.
      expert_offset: An integer, which may be traced. The experts are then those from this one on.
    """
    ids = arguments.local_ids("moe.sort", expert_ids, expert_offset)
    if (count := integer("moe.sort's experts", experts)) < 0:
        raise ValueError(f"moe.sort's experts is {count}; pass their number")
    check_whole("moe.sort", [ids])
    return named("jax_ext.moe.sort", Permutation(*_sort_p.bind(ids, experts=count)))


def ragged_dot(x: ArrayLike, w: ArrayLike, permutation: Permutation) -> jax.Array:
    """`jax_ext.ragged_dot` of the sorted choices' tokens, which the kernel gathers as it loads.

    Args:
      x: The tokens, of shape `(..., K)`.
      w: The experts' weights, of shape `(E, K, N)`.
      permutation: From `sort`. The result has its rows, and zeros in those of no expert.
    """
    name = "moe.ragged_dot"
    _check_permutation(name, permutation)
    tokens, weights = promoted(name, x=x, w=w)
    arguments.check_floats(name, tokens)
    arguments.check_tokens(name, tokens, permutation.rows.shape)
    if weights.shape[:-1] != (leading := (permutation.group_sizes.size, tokens.shape[-1])):
        raise TypeError(
            f"{name}'s w has shape {weights.shape}, but the permutation and x need one of "
            f"({leading[0]}, {leading[1]}, N); check its order"
        )
    check_whole(name, [tokens, weights])
    tokens, weights, *order = vary_alike([tokens, weights, *permutation])
    params = RaggedDotParams(len(weights), tokens.dtype, default_precision())
    return named(f"jax_ext.{name}", _ragged_dot(params, tokens, weights, Permutation(*order)))


def unsort(y: ArrayLike, permutation: Permutation, weights: ArrayLike | None = None) -> jax.Array:
    """Adds up each token's sorted rows, in float32 and in the order of its choices.

    Args:
      y: Floats with a row for each choice, in sorted order. Those of no expert are not read.
      permutation: From `sort`.
      weights: One for each choice, of `expert_ids`' shape.
    """
    name = "moe.unsort"
    _check_permutation(name, permutation)
    (rows,) = map(jnp.asarray, as_arrays(name, y=y))
    arguments.check_floats(name, rows)
    if rows.shape[:-1] != permutation.choices.shape:
        raise TypeError(
            f"{name}'s y has shape {rows.shape}, but must be a matrix with a row for each of the "
            f"permutation's {permutation.choices.size} choices"
        )
    shape = permutation.rows.shape
    scales = [] if weights is None else [arguments.router_weights(name, weights, shape)]
    check_whole(name, [rows, *scales])
    rows, *rest = vary_alike([rows, *permutation, *scales])
    return named(f"jax_ext.{name}", _unsort(rows, Permutation(*rest[:3]), rest[3:]))


def _check_permutation(operation: str, permutation: object) -> None:
    if not isinstance(permutation, Permutation) or not (
        all(getattr(x, "dtype", None) == np.int32 for x in permutation)
        and permutation.choices.shape == (permutation.rows.size,)
        and permutation.group_sizes.ndim == 1 <= permutation.rows.ndim
    ):
        raise TypeError(f"{operation}'s permutation is not one that moe.sort made; pass that")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ragged_dot(params: RaggedDotParams, x: jax.Array, w: jax.Array, order: Permutation) -> Any:
    return gathered_p.bind(x, w, order.choices, order.group_sizes, params=params)[0]


def _ragged_dot_backward(params: RaggedDotParams, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, w, order = saved
    rows = bind_ragged_dot(dy, w, [order.group_sizes], params._replace(transpose_weights=True))
    outer = params._replace(contract_rows=True)
    (dw,) = gathered_p.bind(x, dy, order.choices, order.group_sizes, params=outer)
    return _unsort(rows, order, []), dw, None


_ragged_dot.defvjp(lambda params, *x: (_ragged_dot(params, *x), x), _ragged_dot_backward)


@jax.custom_vjp
def _unsort(y: jax.Array, order: Permutation, weights: Sequence[jax.Array]) -> jax.Array:
    return _unsort_p.bind(y, order.rows, *weights)[0]


def _unsort_forward(y: jax.Array, order: Permutation, weights: Sequence[jax.Array]) -> Any:
    return _unsort(y, order, weights), (y if weights else None, order, weights)


def _unsort_backward(saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    y, order, weights = saved
    is_held, wide = order.rows >= 0, cotangent[..., None, :].astype(np.float32)
    terms = jnp.where(is_held[..., None], wide * weights[0][..., None] if weights else wide, 0)
    dy = terms.reshape(order.rows.size, cotangent.shape[-1])[order.choices].astype(cotangent.dtype)
    dots = [(sorting.by_choice(y, order.rows).astype(np.float32) * wide).sum(-1) for _ in weights]
    return dy, None, [jnp.where(is_held, x, 0) for x in dots]


_unsort.defvjp(_unsort_forward, _unsort_backward)


def _as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _gathered_types(x: Any, b: Any, choices: Any, _: Any, *, params: RaggedDotParams) -> Any:
    return results(jax.ShapeDtypeStruct((choices.size, x.shape[-1]), x.dtype), b, params=params)


def _gathered_with_lax(*operands: jax.Array, params: RaggedDotParams) -> Results:
    x, b, choices, sizes = operands
    rows = _as_matrix(x)
    return ragged_with_lax(rows[choices // (choices.size // len(rows))], b, sizes, params=params)


def _gathered_with_kernel(*operands: jax.Array, params: RaggedDotParams) -> Results:
    x, b, choices, sizes = operands
    rows, held = Rows(with_aligned_rows(_as_matrix(x)), choices), params.held
    count, k, n = choices.size, x.shape[-1], b.shape[-1]
    if params.contract_rows:
        outer = Outer.of((count, k, n), held, held, params.dtype, gathers=True)
        return outer.run(rows, with_aligned_rows(b), make_table([sizes], request=outer.table))
    how = Gathered.choose(count, held, n, transpose_weights=False)
    padded, _ = _launch((rows, [with_aligned_rows(b)], *how.strips.tables([sizes])), how=how)
    return [padded[:, :n]]


@kernel(KERNELS / "moe/gathered_dot.cu", name="jax_ext_gathered_dot")
def _launch(operands: Operands[Buffer], *, how: Gathered) -> Launch:
    dtype = operands[0].data.dtype
    out = Buffer((how.strips.rows, aligned(how.columns, dtype)), dtype)
    return how.launch(operands, [matrix(out)], out)


def _unsort_with_kernel(y: jax.Array, *rest: jax.Array) -> Results:
    padded = jnp.pad(y, [(0, 0), (0, -y.shape[1] % PIECE_COLUMNS)])
    return [sorting.unsort_with_kernel(padded, *rest)[..., : y.shape[1]]]


def _define(name: str, types: Callable[..., Any], **rules: Any) -> Any:
    def result_types(*operands: Any, **static: Any) -> list[Any]:
        return [result_type(operands, x.shape, x.dtype) for x in types(*operands, **static)]

    def zeros(*operands: jax.Array, **static: Any) -> Results:
        return [jnp.zeros_like(operands[0], x.dtype, x.shape) for x in types(*operands, **static)]

    defaults = {"has_work": lambda *arrays, **_: all(x.size for x in arrays), "without_work": zeros}
    rules = {**defaults, "why_unsupported": lambda *_, **__: None, **rules}
    return define_op(
        f"jax_ext.moe.{name}", result_types=result_types, jvp=refuse_derivative, **rules
    )


def _sort_with_lax(ids: jax.Array, *, experts: int) -> Results:
    return [*sorting.sort_with_lax(ids, experts)]


_sort_p = _define(
    "sort",
    lambda ids, experts: [
        jax.ShapeDtypeStruct(shape, np.int32) for shape in [(ids.size,), ids.shape, (experts,)]
    ],
    reference=_sort_with_lax,
    launch=lambda ids, experts: [*sorting.sort_with_kernel(ids, experts)[0]],
    why_unsupported=lambda ids, experts: sorting.why_no_sort(ids.size, experts),
    has_work=lambda ids, experts: bool(ids.size and experts),
    without_work=_sort_with_lax,
)
gathered_p = _define(
    "ragged_dot",
    _gathered_types,
    reference=_gathered_with_lax,
    launch=_gathered_with_kernel,
    why_unsupported=lambda x, b, *_, params: why_no_gemm([x, b], params.dtype),
)
_unsort_p = _define(
    "unsort",
    lambda y, rows, *_: [jax.ShapeDtypeStruct((*rows.shape[:-1], y.shape[1]), y.dtype)],
    reference=lambda *operands: [sorting.unsort_with_lax(*operands)],
    launch=_unsort_with_kernel,
)
