"""The forms in which a layer takes its operands, and the two orientations of its weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ext._base.coercion import as_arrays
from jax_ext._base.numerics import FLOATS
from jax_ext._dispatch.residuals import named
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import (
    BLOCK,
    E4M3,
    OF_ROWS,
    OF_WEIGHTS,
    Forms,
    Scaled,
    Tokens,
    Weights,
    checked_pair,
)
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.fp8.rules import bind, quantize_p


def is_quantized(w: object) -> bool:
    return isinstance(w, Weights | Tokens | tuple | list) and any(
        getattr(x, "dtype", None) == E4M3 for x in jax.tree.leaves(w)
    )


def checked_floats(operation: str, argument: str, value: Any) -> jax.Array:
    array = jnp.asarray(*as_arrays(operation, **{argument: value}))
    if array.dtype.name not in FLOATS:
        fix = "pass it with its scales, as a pair" if array.dtype == E4M3 else "convert it"
        raise TypeError(
            f"{operation}'s {argument} is {array.dtype}, but must be floats of 16 or 32 bits; {fix}"
        )
    return array


def checked_tokens(operation: str, x: Any) -> Forms:
    if not isinstance(x, Tokens):
        return Forms(checked_floats(operation, "x", x))
    master = checked_floats(operation, "x", x.master)
    pair = checked_pair(operation, "x", (x.values, x.scales), OF_ROWS)
    if pair.values.shape != master.shape:
        raise TypeError(
            f"{operation}'s x has values of shape {pair.values.shape} and a master of shape "
            f"{master.shape}; pass it as moe.dispatch gave it"
        )
    return Forms(master, lax.stop_gradient(pair))


def checked_weights(operation: str, argument: str, w: Any, pair_is_transposed: bool) -> Forms:
    if isinstance(w, Weights):
        # One spec for both orientations would give a device different blocks of them.
        if (master := checked_floats(operation, argument, w.master)).shape[-2:] != w.sides:
            raise TypeError(
                f"{operation}'s {argument} has shape {master.shape}, but was quantised as matrices "
                f"of {w.sides}; call fp8.quantize_weights after any reshape, and inside shard_map"
            )
        both = [
            checked_pair(operation, argument, x, OF_WEIGHTS) for x in (w.straight, w.transposed)
        ]
        return Forms(master, *lax.stop_gradient(both))
    if not is_quantized(w):
        return Forms(checked_floats(operation, argument, w))
    pair = checked_pair(operation, argument, w, OF_WEIGHTS)
    return Forms(None, transposed=pair) if pair_is_transposed else Forms(None, pair)


def result_type(namesake: Callable[..., Any], x: jax.Array, weights: dict[str, Forms]) -> Any:
    """Of `namesake(x, **weights)`, with its errors. Quantised weights count as of x's dtype."""

    def as_array(w: Forms) -> jax.Array:
        if not w.is_quantized:
            return w.master
        return (w.straight or w.transposed.swapped()).values.astype(x.dtype)

    def run(x: jax.Array, weights: dict[str, Forms]) -> Any:
        return namesake(x, **{name: as_array(w) for name, w in weights.items()})

    return jax.make_jaxpr(run)(x, weights).out_avals[0]


def halves(operation: str, w: Forms, letters: str, width: int) -> dict[str, tuple[str, Forms]]:
    """Fused weights, whose `letters` have a p, as w_gate alone or with w_up. With their letters."""
    is_in_blocks = "pn" in letters and width % BLOCK == 0
    has_p = len(w.shape) == len(letters)
    if w.is_quantized and (has_p or not is_in_blocks):
        raise TypeError(
            f"{operation}'s w_gate is quantised and fused, so the gate and up must lie side by "
            f"side in one dimension, in whole blocks of {BLOCK}; quantise them apart, and pass w_up"
        )

    def split(arrays: Any, is_last: bool) -> Any:
        def one(x: jax.Array) -> jax.Array:
            *stack, rows, columns = x.shape
            pair = (2, (columns if is_last else rows) // 2)[:: 1 if "pn" in letters else -1]
            return x.reshape(*stack, *((rows, *pair) if is_last else (*pair, columns)))

        return arrays if has_p else jax.tree.map(one, arrays)

    is_last = letters[-1] != "k"
    w = Forms(*map(split, w, [is_last, is_last, not is_last]))
    if is_in_blocks:
        return {"w_gate": (letters, w)}
    gate, up = (Forms(x) for x in jnp.unstack(w.master, axis=letters.index("p")))
    return {"w_gate": (own := letters.replace("p", ""), gate), "w_up": (own, up)}


def swapped_letters(letters: str) -> str:
    stack = letters[0] * (letters[0] in "sg")
    matrix = letters.removeprefix(stack)
    first = 2 if matrix[0] == "p" else 1
    return stack + matrix[first:] + matrix[:first]


def quantized(
    master: jax.Array, letters: str, names: list[str], options: Options
) -> dict[str, Scaled]:
    """`names` are of the orientations."""
    results = [
        Field(name, letters if name == "straight" else swapped_letters(letters), E4M3)
        for name in names
    ]
    # Calls for the same array must be equal, for XLA to merge them.
    found = bind(quantize_p, {"x": (letters, master)}, (), results, Options(options.power_of_two))
    return named("jax_ext.fp8.quantize", found)


def oriented(
    w: Forms, letters: str, inner: str, for_gradient: bool, options: Options
) -> list[tuple[str, Scaled]]:
    """With `inner` as their last dimension, and then `for_gradient` as their first."""
    names = ["straight", "transposed"][:: 1 if letters[-1] == inner else -1][: 1 + for_gradient]
    of_name = {"straight": letters, "transposed": swapped_letters(letters)}
    if not w.is_quantized:
        w = w._replace(**quantized(w.master, letters, names, options))

    def get(name: str) -> Scaled:
        if own := getattr(w, name):
            return own
        (other,) = of_name.keys() - {name}
        count = len(letters.lstrip("sg"))
        order = [of_name[other][-count:].index(x) - count for x in of_name[name][-count:]]
        return jax.tree.map(lambda x: jnp.moveaxis(x, order, range(-count, 0)), getattr(w, other))

    return [(of_name[name], get(name)) for name in names]
