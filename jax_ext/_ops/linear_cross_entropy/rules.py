"""The primitive of `linear_cross_entropy`, and its rules.

With a cotangent it gives the gradients too. It then needs nothing from a forward pass.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._base import compat
from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch import flops
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.origins import Origin
from jax_ext._dispatch.primitives import Results, jvp_through
from jax_ext._dispatch.sharding.batches import Batches, mapped_over, with_more_tokens
from jax_ext._dispatch.sharding.explicit import specs_of
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._ops.linear_cross_entropy import launch, reference
from jax_ext._ops.linear_cross_entropy.chunks import in_chunks, loss_dtype
from jax_ext._ops.linear_cross_entropy.loss import LossParams, Vocabulary


def bind_loss(*operands: jax.Array, params: LossParams, batches: Batches = ()) -> Results:
    return loss_p.bind(*vary_alike(operands), params=params, batches=batches, sharding=None)


def _results(x: Any, w: Any, *_: Any, params: LossParams) -> list[jax.ShapeDtypeStruct]:
    types = {
        "loss": (x.shape[:-1], loss_dtype(x)),
        "x": (x.shape, x.dtype),
        "w": (w.shape[:: -1 if params.flips else 1], w.dtype),
    }
    return [jax.ShapeDtypeStruct(*types[name]) for name in params.results]


def _rule(_: Any, __: Any, *by_token: Any, params: LossParams) -> str:
    """The tokens may be split, and the vocabulary unless it already is."""
    words, summed = ("_", "") if params.vocabulary else ("v", "+v")
    w = [words if x == "v" else "_" for x in params.w]
    results = {
        "loss": f"... {summed}",
        "x": f"... _ {summed}",
        "w": " ".join([*w[:: -1 if params.flips else 1], "+..."]),
    }
    operands = ["... _", " ".join(w), *["..."] * len(by_token)]
    return f"{', '.join(operands)} -> {', '.join(results[x] for x in params.results)}"


def _on_shard(
    shard: Shard, _: Any, *operands: Any, params: LossParams, batches: Batches
) -> Results:
    own = params._replace(specs=())
    if "v" in shard.parts:
        part, total = (functools.partial(x, "v") for x in (shard.part, shard.sum_along))
        own = own._replace(vocabulary=Vocabulary(shard.parts["v"], part, total))
    parts = bind_loss(*operands, params=own, batches=batches)
    return [shard.total(x, at) if shard.total else x for at, x in enumerate(parts)]


def _batch(
    operands: Results, dims: Sequence[int | None], *, params: LossParams, **static: Any
) -> Any:
    if "w" in params.results or static["batches"]:
        return None
    has_tokens = [at != 1 for at in range(len(operands))]
    return with_more_tokens(functools.partial(bind_loss, params=params), operands, dims, has_tokens)


def _as_stored(origins: Sequence[Origin], operands: Results, params: LossParams) -> Any:
    """For `embedding.T`, whose transpose XLA then cancels."""
    x, w, *rest = operands
    if not origins[1].is_swapped:
        return operands, params
    swapped = params._replace(transposed=not params.transposed, flips=not params.flips)
    return [x, w.mT, *rest], swapped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_backward(params: LossParams, *operands: jax.Array) -> jax.Array:
    return bind_loss(*operands, params=params)[0]


def _backward(params: LossParams, operands: Results, cotangent: jax.Array) -> tuple[Any, ...]:
    if split := params.vocabulary:
        cotangent = split.total(jnp.where(split.part() == 0, cotangent, 0))
    backward = params._replace(results=("x", "w"), specs=specs_of(operands[:2]))
    return *bind_loss(*operands, cotangent, params=backward), None


_with_backward.defvjp(lambda params, *x: (bind_loss(*x, params=params)[0], x), _backward)


def _jvp(
    primals: Results, tangents: Sequence[Any], *, params: LossParams, batches: Batches, **_: Any
) -> Any:
    """The `custom_vjp` comes in only here, so that `vmap` meets the primitive before it."""
    if params.has_gradients:
        raise TypeError(
            "jax_ext.linear_cross_entropy has only first derivatives; for others, compute the "
            "logits with jax_ext.matmul"
        )
    loss = mapped_over(batches, lambda *operands: [_with_backward(params, *operands)])
    return jvp_through(loss, primals, tangents)


def _without_unused(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """Frozen weights save a product."""
    if not any(is_used):
        return [False] * len(equation.invars), None
    params = equation.params["params"]
    results, specs = (tuple(itertools.compress(x, is_used)) for x in (params.results, params.specs))
    return [True] * len(equation.invars), equation.replace(
        outvars=[*itertools.compress(equation.outvars, is_used)],
        params=equation.params | {"params": params._replace(results=results, specs=specs)},
    )


def _multiplications(x: Any, w: Any, *_: Any, params: LossParams) -> int:
    return len({"loss", *params.results}) * x.size // x.shape[-1] * w.size


loss_p = define_op(
    "jax_ext.linear_cross_entropy",
    result_types=_results,
    reference=functools.partial(in_chunks, reference),
    why_unsupported=lambda x, w, *_, params: why_no_gemm([x, w], x.dtype),
    launch=functools.partial(in_chunks, launch),
    jvp=_jvp,
    batch=_batch,
    rewrite=_as_stored,
    sharding=Sharding(_rule, _on_shard, is_gemm=False, is_heavy=True, specs=lambda x: x.specs),
)
compat.on_unused_results(loss_p, _without_unused)
flops.multiplications[loss_p] = _multiplications
