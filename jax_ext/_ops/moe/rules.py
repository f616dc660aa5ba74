"""The primitive of `moe.experts`, which runs either of its passes, and its rules.

The pre-activations lie in the order of the choices, and each pass sorts for itself. So the two may
be divided between devices in different ways.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax

from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results, jvp_through
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding.batches import Batches, mapped_over, with_more_tokens
from jax_ext._dispatch.sharding.explicit import specs_of
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._ops.moe import launch, reference
from jax_ext._ops.moe.layer import KEPT, Arrays, ExpertsParams
from jax_ext._ops.moe.shards import on_own_experts
from jax_ext._ops.moe.sorting import why_no_sort


def bind_experts(arrays: Arrays, params: ExpertsParams) -> Arrays:
    operands = [arrays[name] for name in params.operands]
    results = experts_p.bind(*operands, params=params, batches=(), sharding=None)
    return dict(zip(params.results, results, strict=True))


def _by_name(operands: Any, params: ExpertsParams) -> dict[str, Any]:
    return dict(zip(params.operands, operands, strict=True))


def multiplications(*operands: Any, params: ExpertsParams) -> int:
    arrays = _by_name(operands, params)
    sides, rows = params.layout.sides(arrays), params.layout.rows(arrays["ids"]).likely
    return (6 if params.is_backward else 3) * rows * sides["h"] * sides["n"]


def _results(*operands: Any, params: ExpertsParams) -> list[jax.ShapeDtypeStruct]:
    arrays = _by_name(operands, params)
    x, width = arrays["x"], params.layout.sides(arrays)["n"]
    rows = (room.rows,) if (room := params.layout.room) else arrays["ids"].shape
    types = {"y": x, **dict.fromkeys(KEPT, jax.ShapeDtypeStruct((*rows, width), x.dtype))}
    found = [(types | arrays)[name] for name in params.results]
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in found]


def _on_rows(
    passes: Any, *operands: jax.Array, params: ExpertsParams, around: Any = None
) -> Results:
    """Runs the `forward` or `backward` of a module, which take the tokens as one dimension."""
    arrays = _by_name(operands, params)
    rank = arrays["x"].ndim - 1
    flat = {
        name: x.reshape(-1, *x.shape[rank:]) if "t" in params.layout.letters(name) else x
        for name, x in arrays.items()
    }
    run = passes.backward if params.is_backward else passes.forward
    found = around(run, flat, params) if around else run(flat, params)
    types = _results(*operands, params=params)
    return [found[name].reshape(x.shape) for name, x in zip(params.results, types, strict=True)]


def _why_unsupported(*operands: Any, params: ExpertsParams) -> str | None:
    arrays = _by_name(operands, params)
    x, w = arrays["x"], arrays["w_down"]
    return why_no_gemm([x, w], x.dtype) or why_no_sort(arrays["ids"].size, w.shape[0])


def _rule(*_: Any, params: ExpertsParams) -> str:
    """Tokens, experts and the width may be split. An array that lacks one is a sum over it."""
    divisible = "n" if params.layout.room else "tgn"

    def spelled(name: str, is_result: bool) -> str:
        own = params.layout.letters(name)
        words = [x if x in divisible else "_" for x in own]
        words += [f"+{x}" for x in divisible if is_result and x not in own]
        return " ".join(words).replace("t", "...")

    operands = ", ".join(spelled(name, False) for name in params.operands)
    return f"{operands} -> {', '.join(spelled(name, True) for name in params.results)}"


def _on_shard(
    shard: Shard, _: Callable[..., Results], *operands: Any, params: ExpertsParams, batches: Batches
) -> Results:
    # Devices that share the experts add up their pre-activations.
    own = params._replace(clears=params.clears or "g" in shard.parts, specs=())

    def run(arrays: Arrays) -> Arrays:
        leaves = vary_alike([*arrays.values()])
        parts = experts_p.bind(*leaves, params=own, batches=batches, sharding=None)
        return dict(zip(params.results, parts, strict=True))

    found = on_own_experts(shard, _by_name(operands, params), run)
    return [shard.total(x, at) if shard.total else x for at, x in enumerate(found.values())]


def refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "jax_ext.moe has first derivatives in reverse mode alone; for others, build the layer from "
        "jax_ext.ragged_dot"
    )


def _batch(operands: Results, dims: Sequence[int | None], **static: Any) -> Any:
    params = static["params"]
    if params.is_backward or params.layout.room or static["batches"]:
        return None
    has_tokens = ["t" in params.layout.letters(name) for name in params.operands]
    return with_more_tokens(functools.partial(experts_p.bind, **static), operands, dims, has_tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_backward(params: ExpertsParams, *operands: jax.Array) -> jax.Array:
    return bind_experts(_by_name(operands, params), params)["y"]


def _forward(params: ExpertsParams, *operands: jax.Array) -> tuple[jax.Array, Arrays]:
    arrays = _by_name(operands, params)
    is_checked = jax.config.jax_debug_nans or jax.config.jax_debug_infs
    kept = bind_experts(arrays, params._replace(results=("y", *KEPT), clears=is_checked))
    return kept.pop("y"), arrays | named("jax_ext.moe.experts.factors", kept)


def _backward(params: ExpertsParams, saved: Arrays, dy: jax.Array) -> tuple[Any, ...]:
    floats = tuple(name for name in params.operands if name != "ids")
    specs = specs_of([saved[name] for name in floats])
    backward = params._replace(operands=(*params.operands, *KEPT, "y"), results=floats, specs=specs)
    return tuple(map(bind_experts({**saved, "y": dy}, backward).get, params.operands))


_with_backward.defvjp(_forward, _backward)


def _jvp(
    primals: Results, tangents: Sequence[Any], *, params: ExpertsParams, batches: Batches, **_: Any
) -> Any:
    """The `custom_vjp` comes in only here, so that `vmap` meets the primitive before it."""
    if params.results != ("y",):
        refuse_derivative()
    layer = mapped_over(batches, lambda *operands: [_with_backward(params, *operands)])
    return jvp_through(layer, primals, tangents)


experts_p = define_op(
    "jax_ext.moe.experts",
    result_types=_results,
    reference=functools.partial(_on_rows, reference),
    why_unsupported=_why_unsupported,
    launch=functools.partial(_on_rows, launch, around=launch.in_whole_pieces),
    jvp=_jvp,
    batch=_batch,
    sharding=Sharding(
        _rule,
        _on_shard,
        is_gemm=False,
        groups_at=0,
        is_heavy=True,
        specs=lambda params: params.specs,
    ),
)
