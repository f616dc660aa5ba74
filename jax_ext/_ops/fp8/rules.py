"""fp8's primitives, one for each pass, and their rules."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jax_ext._base import compat
from jax_ext._base.mesh_types import vary_alike
from jax_ext._base.numerics import FLOATS
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.sharding.batches import Batches
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.launch import why_too_long
from jax_ext._kernel.buffer import Buffer
from jax_ext._ops.fp8 import fields, passes
from jax_ext._ops.fp8.fields import Field, by_name, each_array, sides_of
from jax_ext._ops.fp8.formats import E4M3, Rows
from jax_ext._ops.fp8.kernels.steps import KernelSteps
from jax_ext._ops.fp8.passes import Arrays, Options, Params
from jax_ext._ops.fp8.reference import LaxSteps
from jax_ext._ops.moe.shards import on_own_experts
from jax_ext._ops.moe.sorting import why_no_sort

type Lettered = Mapping[str, tuple[str, Any]]  # By name, the letters and an array or a `Scaled`.


def bind(
    primitive: Primitive,
    operands: Lettered,
    groups: RowGroups,
    results: Sequence[Field],
    options: Options,
    sharding: Any = None,
) -> Arrays:
    arrays = {name: jax.tree.leaves(x) for name, (_, x) in operands.items()}
    given = (Field(name, letters, arrays[name][0].dtype) for name, (letters, _) in operands.items())
    is_checked = jax.config.jax_debug_nans or jax.config.jax_debug_infs
    params = Params((*given,), (*results,), options, is_checked)
    leaves = vary_alike([*itertools.chain(*arrays.values()), *groups])
    return by_name(results, primitive.bind(*leaves, params=params, batches=(), sharding=sharding))[
        0
    ]


def multiplications(*operands: Any, params: Params) -> int:
    sides = sides_of(params.operands, operands)

    def size(letters: str) -> int:
        return math.prod(math.prod(sides.get(letter, ())) for letter in letters)

    skips_x = "y" in by_name(params.operands, operands)[0] and not params.wants("x")
    used = [x for x in params.operands if not skips_x or x.name == "w_down"]
    matrices = (x.letters.lstrip("sg") for x in [*used, *params.results] if x.is_matrix)
    room = params.options.room
    return (room.likely if room else size("stmc")) * sum(map(size, matrices))


def _results(*operands: Any, params: Params) -> list[jax.ShapeDtypeStruct]:
    sides = sides_of(params.operands, operands)
    if room := params.options.room:
        sides = {**sides, "r": (room.rows,)}
    return [x for field in params.results for x in field.types(sides)]


def _run(kind: Any, compute: Callable[..., Arrays], *operands: Any, params: Params) -> Results:
    sides = sides_of(params.operands, operands)
    arrays, groups = by_name(params.operands, operands)
    held = math.prod(sides.get("s", sides.get("g", ())))
    if held > 1 and "s" in sides and "t" in sides:  # A stack is groups of one size.
        groups = [jnp.full_like(operands[0], math.prod(sides["t"]), np.int32, held)]
    flat = {x.name: jax.tree.map(x.flat, arrays[x.name]) for x in params.operands}
    found = compute(kind(*params.options[:2], held), flat, Rows(groups), params)
    pairs = zip(
        jax.tree.leaves([found[x.name] for x in params.results]),
        _results(*operands, params=params),
        strict=True,
    )
    return [x.reshape(like.shape).astype(like.dtype) for x, like in pairs]


def _why_unsupported(*operands: Any, params: Params) -> str | None:
    arrays, sides = by_name(params.operands, operands)[0], sides_of(params.operands, operands)
    if "ids" in arrays and (reason := why_no_sort(arrays["ids"].size, *sides["g"])):
        return reason
    if others := {x.dtype.name for x in params.results} - {E4M3.name, *FLOATS}:
        return f"the kernel gives bfloat16, float16 or float32, not {others.pop()}"
    # The kernels count the rows of a whole stack.
    return why_too_long(
        [Buffer((math.prod(x.shape[:-1]), *x.shape[-1:]), x.dtype) for x in operands]
    )


def _rule(whole: str, *operands: Any, params: Params) -> str:
    sides, groups = sides_of(params.operands, operands), by_name(params.operands, operands)[1]
    if room := params.options.room:
        sides, whole = {**sides, "r": (room.rows,)}, f"{whole}tgr"
    return fields.rule(params.operands, params.results, sides, whole, groups)


def _on_shard(
    primitive: Primitive, shard: Shard, *operands: Any, params: Params, batches: Batches
) -> Results:
    arrays, groups = by_name(params.operands, operands)
    groups = [*grouping.on_shard(shard, groups)[0]] if groups else []
    results = tuple(x._replace(spec=None) for x in params.results)
    # Devices that share the groups add up their rows.
    own = params._replace(results=results, clears=params.clears or "g" in shard.parts)

    def run(arrays: Arrays) -> Arrays:
        leaves = vary_alike(jax.tree.leaves([*arrays.values(), *groups]))
        found = primitive.bind(*leaves, params=own, batches=batches, sharding=None)
        return by_name(results, found)[0]

    found = on_own_experts(shard, arrays, run) if "ids" in arrays else run(arrays)
    parts = jax.tree.leaves([*found.values()])
    return [shard.total(x, at) if shard.total else x for at, x in enumerate(parts)]


def _without_unused(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if not any(is_used):
        return [False] * len(equation.invars), None
    params = equation.params["params"]
    used = {*itertools.compress(each_array(params.results), is_used)}
    return [True] * len(equation.invars), equation.replace(
        outvars=[
            x
            for x, y in zip(equation.outvars, each_array(params.results), strict=True)
            if y in used
        ],
        params=equation.params
        | {"params": params._replace(results=tuple(x for x in params.results if x in used))},
    )


def _refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "jax_ext.fp8.matmul has no derivative, and the other fp8 products have first derivatives "
        "in reverse mode alone; train with fp8.dot_general, or write a jax.custom_vjp"
    )


def _define(name: str, compute: Callable[..., Arrays], whole: str = "", **how: Any) -> Primitive:
    primitive = define_op(
        f"jax_ext.fp8.{name}",
        result_types=_results,
        reference=functools.partial(_run, LaxSteps, compute),
        why_unsupported=_why_unsupported,
        launch=functools.partial(_run, KernelSteps, compute),
        jvp=_refuse_derivative,
        sharding=Sharding(
            functools.partial(_rule, whole),
            lambda shard, _, *operands, **static: _on_shard(primitive, shard, *operands, **static),
            specs=lambda params: [x.spec for x in each_array(params.results)],
            **how,
        ),
    )
    compat.on_unused_results(primitive, _without_unused)
    return primitive


_SEVERAL_STEPS: Any = {"is_gemm": False, "groups_at": 0, "is_heavy": True}

quantize_p = _define("quantize", passes.quantize, is_gemm=False)
product_p = _define("matmul", passes.product, groups_at=4)
product_gradients_p = _define("matmul_gradients", passes.product_gradients, **_SEVERAL_STEPS)
gate_p = _define("gate", passes.gate, "k", **_SEVERAL_STEPS)
experts_p = _define("experts", passes.experts, "k", **_SEVERAL_STEPS)
mlp_gradients_p = _define("mlp_gradients", passes.mlp_gradients, "ko", **_SEVERAL_STEPS)
