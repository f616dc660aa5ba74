"""A layer that quantises its operands, and its derivative.

A layer is a primitive until it is differentiated, so that `vmap` meets it first. Otherwise the
backward pass would make the weights' gradients once for each element.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.primitives import Results, jvp_through, new_primitive
from jax_ext._dispatch.sharding import explicit
from jax_ext._gemm.groups import RowGroups
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import Forms
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.fp8.rules import Lettered, bind
from jax_ext._ops.fp8.weights import oriented, quantized


class Layer(NamedTuple):
    name: str
    # Takes this, the quantised operands, the groups, and whether a backward pass follows. It gives
    # the result, and what that pass needs of its own.
    forward: Callable[..., tuple[jax.Array, Lettered]]
    backward: Primitive
    result: Field
    sharding: NamedSharding | None
    options: Options
    letters: tuple[tuple[str, str], ...] = ()  # By the operands' names.


def apply(layer: Layer, operands: Lettered, groups: RowGroups) -> jax.Array:
    """The operands have x, and `Forms` whose names start with w_ or are w."""
    layer = layer._replace(letters=tuple((name, x[0]) for name, x in operands.items()))
    leaves, tree = jax.tree.flatten(({name: x[1] for name, x in operands.items()}, [*groups]))
    leaves = vary_alike([*map(explicit.not_reduced, leaves)])
    if layer.sharding and layer.sharding.spec.unreduced:  # JAX expands those before it lowers.
        return _differentiable(*leaves, layer=layer, tree=tree)[0]
    return _layer_p.bind(*leaves, layer=layer, tree=tree)[0]


def _forward(
    layer: Layer, arrays: dict[str, Any], groups: RowGroups, keeps: bool
) -> tuple[jax.Array, dict[str, tuple[str, Any]]]:
    """Also what the backward pass may need."""
    operands, saved = {}, {}
    for name, letters in layer.letters:
        if isinstance(x := arrays[name], Forms) and name == "x":
            both = [(letters, x.straight)]
        elif isinstance(x, Forms):
            both = oriented(x, letters, "n" if name == "w_down" else "k", keeps, layer.options)
        elif name == "x":
            both = [(letters, quantized(x, "tk", ["straight"], layer.options)["straight"])]
        else:
            both = [(letters, x)]
        operands[name], saved[name] = both[0], both[-1]
    y, kept = layer.forward(layer, operands, groups, keeps)
    return y, saved | dict(kept)


def _plain(*leaves: jax.Array, layer: Layer, tree: Any) -> Results:
    arrays, groups = tree.unflatten(leaves)
    return [_forward(layer, arrays, groups, False)[0]]


def _differentiable(*leaves: jax.Array, layer: Layer, tree: Any) -> Results:
    letters = dict(layer.letters)
    types = tree.unflatten([*map(jax.typeof, leaves)])[0]

    def forward(*primals: Any) -> tuple[Results, Any]:
        arrays, groups = tree.unflatten([x.value for x in primals])
        varied = tree.unflatten([x.perturbed for x in primals])[0]
        wanted = [name for name in letters if _is_wanted(layer, name, varied[name], types[name])]
        y, saved = _forward(layer, arrays, groups, True)
        if not {"w", "w_gate", "w_up"} & {*wanted}:
            del saved["x"]
        # Keys are the part of a residual that is known while tracing.
        by_key = {(at, name, own): x for at, (name, (own, x)) in enumerate(saved.items())}
        return [y], (by_key, groups, dict.fromkeys(wanted))

    def backward(residuals: Any, cotangents: Results) -> tuple[Any, ...]:
        by_key, groups, wanted = residuals
        operands = {"y": (layer.result.letters, cotangents[0])}
        operands |= {name: (own, x) for (_, name, own), x in sorted(by_key.items())}
        results = [_gradient(name, letters[name], types[name]) for name in wanted]
        has_work = results and not isinstance(cotangents[0], SymbolicZero)
        found = bind(layer.backward, operands, groups, results, layer.options) if has_work else {}
        # A gradient goes to an operand's first array, which for weights is their master.
        gradients = [
            None if at else found.get(name)
            for name in sorted(types)
            for at in range(len(jax.tree.leaves(types[name])))
        ]
        return (*gradients, *[None] * len(groups))

    run = jax.custom_vjp(functools.partial(_plain, layer=layer, tree=tree))
    run.defvjp(forward, backward, symbolic_zeros=True)
    return run(*leaves)


def _is_wanted(layer: Layer, name: str, is_varied: Any, aval: Any) -> bool:
    if not isinstance(aval, Forms):
        return bool(is_varied) and jnp.issubdtype(aval.dtype, jnp.floating)
    if aval.master is None and any(jax.tree.leaves(is_varied)):
        raise TypeError(
            f"{layer.name}'s {name} is a pair of values and scales, which has no gradient; "
            "pass it through lax.stop_gradient, or train floats"
        )
    return bool(is_varied.master)


def _gradient(name: str, letters: str, aval: Any) -> Field:
    aval = aval.master if isinstance(aval, Forms) else aval
    sharding = explicit.sharding_of(aval)
    return Field(name, letters, aval.dtype, sharding.spec if sharding else None)


def _jvp(primals: Results, tangents: Sequence[Any], **static: Any) -> Any:
    return jvp_through(functools.partial(_differentiable, **static), primals, tangents)


def _batch(leaves: Results, dims: Sequence[int | None], *, layer: Layer, tree: Any) -> Any:
    """More tokens, if only they are mapped."""
    if all(dim is None for dim in dims):
        return _layer_p.bind(*leaves, layer=layer, tree=tree), [None]
    positions = tree.unflatten(range(len(leaves)))[0]
    tokens = jax.tree.leaves([positions[x] for x, letters in layer.letters if letters[0] == "t"])
    if layer.options.room or any(
        dim is not None and at not in tokens for at, dim in enumerate(dims)
    ):
        run = functools.partial(_differentiable, layer=layer, tree=tree)
        return jax.vmap(run, tuple(dims))(*leaves), [0]
    stacked = jax.vmap(lambda *x: x, [dims[at] for at in tokens])(*(leaves[at] for at in tokens))
    changed = dict(zip(tokens, stacked, strict=True))
    layer = layer._replace(sharding=explicit.with_batch(layer.sharding, leaves, dims))
    operands = vary_alike([changed.get(at, x) for at, x in enumerate(leaves)])
    return _layer_p.bind(*operands, layer=layer, tree=tree), [0]


_layer_p = new_primitive(
    "jax_ext.fp8.layer",
    lambda *types, **static: jax.make_jaxpr(functools.partial(_plain, **static))(*types).out_avals,
    mlir.lower_fun(_plain),
)
ad.primitive_jvps[_layer_p] = _jvp
batching.fancy_primitive_batchers[_layer_p] = lambda _, *given, **static: _batch(*given, **static)
