"""What all our JAX primitives have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

type Results = Sequence[jax.Array]
type Rule = Callable[..., Any]


def new_primitive(
    name: str, result_types: Rule, lower: Rule | None, sees_sources: bool = False, **on: Rule
) -> Primitive:
    """With a list of results, and lowering rules for any platform and `on` some.

    JAX lowers equal calls once, apart from the program. With `sees_sources` it lowers each in its
    place, so that the rule can see what made the operands.
    """
    primitive = Primitive(name.replace(".", "_"))
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    for platform, rule in [(None, lower), *on.items()]:
        if rule:
            mlir.register_lowering(primitive, rule, platform=platform, cacheable=not sees_sources)
    return primitive


def jvp_through(function: Callable[..., Results], primals: Results, tangents: Sequence[Any]) -> Any:
    """A primitive's rule, from a function that JAX can differentiate. Zeros stay symbolic."""
    changes = {at: x for at, x in enumerate(tangents) if type(x) is not ad.Zero}

    def of_varied(varied: dict[int, jax.Array]) -> Results:
        return function(*(varied.get(at, x) for at, x in enumerate(primals)))

    return jax.jvp(of_varied, [{at: primals[at] for at in changes}], [changes])


def platform_of(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def with_context(function: Callable[..., Results]) -> Rule:
    """A lowering rule that traces `function(ctx, *operands, **static)`."""

    def rule(ctx: Any, *operands: Any, **static: Any) -> Any:
        for position, aval in enumerate(ctx.avals_in):
            is_symbolic = any(map(jax.export.is_symbolic_dim, aval.shape))
            if is_symbolic and "cuda" in ctx.module_context.platforms:
                raise TypeError(
                    f"jax_ext's kernels are built for one shape, but operand {position} is {aval}; "
                    "export the program once for each shape"
                )
        return mlir.lower_fun(functools.partial(function, ctx))(ctx, *operands, **static)

    return rule
