"""What the primitives of all built-in operations have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

type Results = Sequence[jax.Array]


def new_primitive(operation: str, result_types: Callable[..., Sequence[Any]]) -> Primitive:
    """A primitive with a list of results."""
    primitive = Primitive(operation.replace(".", "_"))
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    return primitive


def with_context(function: Callable[..., Any], multiple_results: bool = True) -> Callable[..., Any]:
    """A lowering rule that traces `function(ctx, *operands, **params)`."""

    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        if "cuda" in ctx.module_context.platforms:
            _check_fixed_shapes(ctx.avals_in)
        traced = mlir.lower_fun(functools.partial(function, ctx), multiple_results)
        return traced(ctx, *operands, **params)

    return rule


def _check_fixed_shapes(operands: Sequence[Any]) -> None:
    for position, aval in enumerate(operands):
        if any(map(jax.export.is_symbolic_dim, aval.shape)):
            raise TypeError(
                f"jax_ext's kernels are built for one shape, but operand {position} is {aval}; "
                "export the program once for each shape"
            )
