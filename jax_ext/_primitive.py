"""The JAX primitive behind every kernel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ext import _lowering, _routes, _types
from jax_ext._launch import Plan
from jax_ext._routes import Route

PEERS_SHOW_LATER = "it needs peer access and one /dev/shm; without them the first run is an error"


@dataclass(frozen=True)
class Reference:
    """A kernel's reference function with one call's options, comparable by value."""

    function: Callable[..., Any]
    operand_tree: Any = field(repr=False)
    options: tuple[tuple[str, Any], ...] = field(repr=False)
    spelling: str  # Tells apart options that compare equal, such as 1 and 1.0.

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        result = self.function(*self.operand_tree.unflatten(operands), **dict(self.options))
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(result)]


kernel_p = Primitive("jax_ext_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(functools.partial(xla.apply_primitive, kernel_p))


@kernel_p.def_abstract_eval
def _result_types(*operands: ShapedArray, plan: Plan, **_: object) -> list[ShapedArray]:
    return [_types.result_type(operands, output.shape, output.dtype) for output in plan.outputs]


def _refuse_derivative(*_: object, plan: Plan, **__: object) -> None:
    raise TypeError(f"kernel '{plan.code.name}' has no derivative; give it one with jax.custom_vjp")


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    """Launches once for each element, since only the kernel's author knows a better way."""
    if team := params["plan"].team:
        team._check_not_hidden_by(axis.name)
    return bind_each(kernel_p, operands, dims, **params)


def bind_each(
    primitive: Primitive, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    """A batching rule that loops, for a primitive with a list of results."""
    mapped = {at: jnp.moveaxis(operands[at], d, 0) for at, d in enumerate(dims) if d is not None}
    for at, x in mapped.items():
        _types.check_unsplit(f"under vmap, operand {at} of {primitive.name}", x, 0)

    def bind(element: dict[int, jax.Array]) -> list[jax.Array]:
        return primitive.bind(*(element.get(at, x) for at, x in enumerate(operands)), **params)

    results = lax.map(bind, mapped) if mapped else bind({})
    return results, [0 if mapped else None] * len(results)


def _lower_reference(
    ctx: mlir.LoweringRuleContext, *operands: Any, plan: Plan, reference: Reference | None
) -> Any:
    if reference is None:
        raise NotImplementedError(
            f"kernel '{plan.code.name}' runs only on an NVIDIA GPU; "
            "give jax_ext.kernel a reference function for other platforms"
        )

    def checked(*arrays: jax.Array) -> list[jax.Array]:
        results = reference(*arrays)
        got, want = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (results, plan.outputs))
        if got != want:
            raise TypeError(
                f"the reference of kernel '{plan.code.name}' returns {got}, "
                f"but the kernel's outputs are {want}; make them agree"
            )
        return results

    return mlir.lower_fun(checked)(ctx, *operands)


def _lower_cuda(
    ctx: mlir.LoweringRuleContext, *operands: Any, plan: Plan, reference: Reference | None
) -> Any:
    subject, reason = f"kernel '{plan.code.name}'", _lowering.why_unsupported(plan)
    if reason and reference is None:
        raise RuntimeError(f"{subject} cannot run here: {reason}")

    def report(*arrays: jax.Array) -> list[jax.Array]:
        if reason:
            _routes.report_fallback(subject, arrays, reason, Route.REFERENCE)
        elif 0 in plan.grid:
            _routes.note_no_work(subject, arrays)
        else:
            if not plan.method:  # A built-in operation has spoken for its kernels.
                needs = PEERS_SHOW_LATER if plan.team else "it can run on this GPU"
                _routes.note_route(subject, arrays, Route.KERNEL, needs, is_final=not plan.team)
            _routes.note(plan)
        return []

    mlir.lower_fun(report)(ctx.replace(), *operands)  # A context serves one such call.
    if reason:
        return _lower_reference(ctx, *operands, plan=plan, reference=reference)
    if 0 in plan.grid:
        return mlir.lower_fun(functools.partial(_without_launch, plan))(ctx, *operands)
    return _lowering.lower(ctx, operands, plan)


def _without_launch(plan: Plan, *operands: jax.Array) -> list[jax.Array]:
    """With no blocks, every output is empty or an operand left as it was."""
    return [
        jnp.zeros(output.shape, output.dtype)
        if output.operand is None
        else operands[output.operand]
        for output in plan.outputs
    ]


ad.primitive_jvps[kernel_p] = _refuse_derivative
batching.fancy_primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, _lower_reference)
mlir.register_lowering(kernel_p, _lower_cuda, platform="cuda")
