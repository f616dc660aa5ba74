"""`adopt`, which sets the hooks of a Flax model's layers. Only calling it imports Flax."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ext._base.coercion import boolean
from jax_ext._ops.fp8 import products as in_fp8
from jax_ext._ops.matmul import general

type InFp8 = bool | Callable[[str], bool]

# By its name: what a hook holds if the model has left it alone, and ours in 16 bits and in fp8.
_HOOKS: dict[str, tuple[tuple[Any, ...], Any, Any]] = {
    "dot_general": ((None, lax.dot_general), general.dot_general, in_fp8.dot_general),
    "einsum_op": ((jnp.einsum,), general.einsum, in_fp8.einsum),
}
# Part of the key of JAX's caches. Under `nn.jit`, a model and its adoption would share a trace.
_running: Any = jax.make_user_context(frozenset())


def adopt[T](model: T, *, fp8: bool | Callable[[str], bool] = False) -> T:
    """A Flax model whose linear layers use our products. Its parameters are the same.

    A layer that already has a product of the model's own keeps it.

    Args:
      model: An NNX or Linen module, which stays as it is. With NNX, the two share their variables.
      fp8: Multiplies in block-scaled fp8. A function chooses the layers, by paths within the model
        such as `"layers/0/attention/query"`.
    """
    import flax.linen

    chosen = fp8 if callable(fp8) else boolean("adopt's fp8", fp8)
    if isinstance(model, flax.linen.Module):
        return _of_linen(model, chosen)
    if not any(kind.__module__.startswith("flax.nnx") for kind in type(model).__mro__):
        raise TypeError(f"adopt's model is a {type(model).__name__}; pass an NNX or Linen module")
    return _of_nnx(model, chosen)


@dataclasses.dataclass(frozen=True)
class _Hook:
    """Unlike a product of ours that the model has chosen, a later adoption may replace it."""

    name: str
    is_fp8: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, *ours = _HOOKS[self.name]
        return ours[self.is_fp8](*args, **kwargs)


def _hooks(layer: Any, path: Sequence[object], fp8: InFp8) -> dict[str, _Hook]:
    def is_free(name: str) -> bool:
        held = getattr(layer, name, False)
        is_default = isinstance(held, _Hook) or any(held is x for x in _HOOKS[name][0])
        return is_default and getattr(layer, f"{name}_cls", None) is None

    return {
        name: _Hook(name, bool(fp8("/".join(map(str, path))) if callable(fp8) else fp8))
        for name in filter(is_free, _HOOKS)
    }


def _of_nnx(model: Any, fp8: InFp8) -> Any:
    from flax import nnx

    graph, variables = nnx.split(model)
    adopted = nnx.merge(graph, variables)
    for path, layer in nnx.iter_modules(adopted):
        vars(layer).update(_hooks(layer, path, fp8))
    return adopted


def _of_linen(model: Any, fp8: InFp8) -> Any:
    if model.scope:
        dir(model)  # Runs `setup`, whose layers the two then share.
    else:
        model = model.clone()  # With one identity, a parent would take the two for one layer.
    return _as(_linen_class(vars(type(model)).get("_adopts", type(model)), fp8), model)


def _as(kind: Any, model: Any) -> Any:
    twin = object.__new__(kind)
    vars(twin).update(vars(model))
    return twin


@functools.lru_cache(256)
def _linen_class(base: Any, fp8: InFp8) -> Any:
    """Linen's layers exist only while a model runs, so each of its methods sets their hooks."""
    import flax.linen

    def hooked(method: Any) -> Any:
        @flax.linen.nowrap
        @functools.wraps(method)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            root = self.path if self.scope and method is not base.apply else ()
            with (
                _running(_running.value | {(root, fp8)}),
                flax.linen.intercept_methods(functools.partial(_intercept, root, fp8)),
            ):
                return method(self, *args, **kwargs)

        return run

    def pickled(self: Any) -> Any:
        return functools.partial(adopt, fp8=fp8), (_as(base, self),)

    methods = {
        name: hooked(method)
        for name, method in inspect.getmembers_static(base, inspect.isfunction)
        # Linen has marked those that may make layers, and it calls `setup` itself.
        if name == "apply" or (hasattr(method, "method_handler_wrapped") and name != "setup")
    }
    return type(base.__name__, (base,), methods | {"_adopts": base, "__reduce__": pickled})


def _intercept(root: Any, fp8: InFp8, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    is_call = context.method_name == "__call__" and layer.scope
    hooks = _hooks(layer, layer.path[len(root) :], fp8) if is_call else {}
    held = {name: getattr(layer, name) for name in hooks}
    # A hook may be another thread's, which must not outlast its call.
    before = {name: _HOOKS[name][0][-1] if isinstance(x, _Hook) else x for name, x in held.items()}
    vars(layer).update(hooks)
    try:
        return method(*args, **kwargs)
    finally:
        vars(layer).update(before)  # The original may share a bound layer.
