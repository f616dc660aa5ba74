"""The primitive of `moe.experts`, which runs either of its passes, and its rules.

The pre-activations lie in the order of the choices, and each pass sorts for itself. So the two may
be divided between devices in different ways.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.sharding.batches import Batches
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._ops.moe import launch, reference
from jax_ext._ops.moe.layer import KEPT, Arrays, ExpertsParams
from jax_ext._ops.moe.sorting import is_held, why_no_sort


def bind_experts(arrays: Arrays, params: ExpertsParams) -> Arrays:
    operands = [arrays[name] for name in params.operands]
    results = experts_p.bind(*operands, params=params, batches=(), sharding=None)
    return dict(zip(params.results, results, strict=True))


def _by_name(operands: Any, params: ExpertsParams) -> dict[str, Any]:
    return dict(zip(params.operands, operands, strict=True))


def multiplications(*operands: Any, params: ExpertsParams) -> int:
    arrays = _by_name(operands, params)
    sides = params.layout.sides(arrays)
    return (6 if params.is_backward else 3) * arrays["ids"].size * sides["h"] * sides["n"]


def _results(*operands: Any, params: ExpertsParams) -> list[jax.ShapeDtypeStruct]:
    arrays = _by_name(operands, params)
    x, width = arrays["x"], params.layout.sides(arrays)["n"]
    types = {
        "y": x,
        **dict.fromkeys(KEPT, jax.ShapeDtypeStruct((*arrays["ids"].shape, width), x.dtype)),
    }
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

    def spelled(name: str, is_result: bool) -> str:
        own = params.layout.letters(name)
        words = [x if x in "tgn" else "_" for x in own]
        words += [f"+{x}" for x in "tgn" if is_result and x not in own]
        return " ".join(words).replace("t", "...")

    operands = ", ".join(spelled(name, False) for name in params.operands)
    return f"{operands} -> {', '.join(spelled(name, True) for name in params.results)}"


def _on_shard(
    shard: Shard, _: Callable[..., Results], *operands: Any, params: ExpertsParams, batches: Batches
) -> Results:
    arrays = _by_name(operands, params)
    held = shard.sides["g"] // shard.parts.get("g", 1)
    if "g" in shard.parts:
        arrays["ids"] = jnp.maximum(arrays["ids"], -1) - shard.part("g") * held

    def once(x: jax.Array) -> jax.Array:
        """b_down has no width, so only one of the width's parts may count it."""
        return (
            jnp.where(shard.part("n") == 0, x, np.zeros((), x.dtype)) if "n" in shard.parts else x
        )

    if "b_down" in arrays:
        arrays["b_down"] = once(arrays["b_down"])
    parts = experts_p.bind(
        *vary_alike([*arrays.values()]), params=params, batches=batches, sharding=None
    )
    found = dict(zip(params.results, parts, strict=True))
    if "b_down" in found:
        found["b_down"] = once(found["b_down"])
    if "g" in shard.parts:  # The kernel leaves the other devices' choices unwritten.
        ids = arrays["ids"]
        lacking = [
            dim for dim, x in enumerate(batches) if params.operands.index("ids") not in x.operands
        ]
        is_own = jnp.expand_dims(is_held(ids, held), [*lacking, -1])
        found |= {x: jnp.where(is_own, found[x], 0) for x in KEPT if x in found}
    return [shard.total(x, at) if shard.total else x for at, x in enumerate(found.values())]


def refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "jax_ext.moe has first derivatives in reverse mode alone; for others, build the layer from "
        "jax_ext.ragged_dot"
    )


experts_p = define_op(
    "jax_ext.moe.experts",
    result_types=_results,
    reference=functools.partial(_on_rows, reference),
    why_unsupported=_why_unsupported,
    launch=functools.partial(_on_rows, launch, around=launch.in_whole_pieces),
    jvp=refuse_derivative,
    sharding=Sharding(_rule, _on_shard, is_gemm=False, groups_at=0, is_heavy=True),
)
