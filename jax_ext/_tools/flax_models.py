"""`adopt`, which sets the hooks of a Flax model's layers. Only calling it imports Flax."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_ext._base.coercion import boolean
from jax_ext._ops.fp8 import products as in_fp8
from jax_ext._ops.matmul import general

type InFp8 = Callable[[str], bool]

# By its name: what a hook holds if the model has left it alone, and ours in 16 bits and in fp8.
_HOOKS: dict[str, tuple[tuple[Any, ...], Any, Any]] = {
    "dot_general": ((None, lax.dot_general), general.dot_general, in_fp8.dot_general),
    "einsum_op": ((jnp.einsum,), general.einsum, in_fp8.einsum),
}


def adopt[T](model: T, *, fp8: bool | InFp8 = False) -> T:
    """A Flax model whose linear layers use our products. Its parameters are the same.

    A layer that already has a product of the model's own keeps it.

    Args:
      model: An NNX or Linen module, which stays as it is. With NNX, the two share their variables.
      fp8: Multiplies in block-scaled fp8. A function chooses the layers, by paths such as
        `"layers/0/attention/query"`.
    """
    import flax.linen

    is_for_all = not callable(fp8) and boolean("adopt's fp8", fp8)
    chooses = fp8 if callable(fp8) else lambda _: is_for_all
    if isinstance(model, flax.linen.Module):
        return _of_linen(model, chooses)
    if not any(kind.__module__.startswith("flax.nnx") for kind in type(model).__mro__):
        raise TypeError(f"adopt's model is a {type(model).__name__}; pass an NNX or Linen module")
    return _of_nnx(model, chooses)


def _set_hooks(layer: Any, path: Any, chooses: InFp8) -> None:
    for name, (defaults, *ours) in _HOOKS.items():
        is_free = any(getattr(layer, name, False) is x for x in (*defaults, *ours))
        if is_free and getattr(layer, f"{name}_cls", None) is None:
            # A Linen module is frozen, but this one is the copy that `apply` has made.
            object.__setattr__(layer, name, ours[bool(chooses("/".join(map(str, path))))])


def _of_nnx(model: Any, chooses: InFp8) -> Any:
    from flax import nnx

    graph, variables = nnx.split(model)
    adopted = nnx.merge(graph, variables)
    for path, layer in nnx.iter_modules(adopted):
        _set_hooks(layer, path, chooses)
    return adopted


def _of_linen(model: Any, chooses: InFp8) -> Any:
    """Its layers exist only while it runs."""
    import flax.linen

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and context.module.scope:
            _set_hooks(context.module, context.module.path, chooses)
        return method(*args, **kwargs)

    @flax.linen.nowrap
    @functools.wraps(type(model).apply)
    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        with flax.linen.intercept_methods(intercept):
            return flax.linen.Module.apply(self, *args, **kwargs)

    adopted = copy.copy(model)
    object.__setattr__(
        adopted, "__class__", type(type(model).__name__, (type(model),), {"apply": apply})
    )
    return adopted
