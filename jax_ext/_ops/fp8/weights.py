"""The forms in which a layer takes its weights, and the two orientations that it needs.

Here any part of a `Weights` may be None.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ext._base.coercion import as_arrays
from jax_ext._base.numerics import FLOATS
from jax_ext._dispatch.residuals import named
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import BLOCK, E4M3, OF_WEIGHTS, Scaled, Weights, checked_pair
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.fp8.rules import bind, quantize_p


def is_quantized(w: object) -> bool:
    return isinstance(w, tuple | list) and any(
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


def checked_weights(operation: str, argument: str, w: Any, pair_is_transposed: bool) -> Weights:
    if isinstance(w, Weights):
        pairs = (checked_pair(operation, argument, x, OF_WEIGHTS) for x in w[1:])
        master, (straight, transposed) = checked_floats(operation, argument, w.master), pairs
        if (
            not master.shape
            == straight.values.shape
            == jax.eval_shape(jnp.matrix_transpose, transposed.values).shape
        ):
            raise TypeError(
                f"{operation}'s {argument} has parts of different shapes; "
                "reshape the weights before fp8.quantize_weights"
            )
        return Weights(master, *lax.stop_gradient((straight, transposed)))
    if not is_quantized(w):
        return Weights(checked_floats(operation, argument, w), None, None)
    pair = checked_pair(operation, argument, w, OF_WEIGHTS)
    return Weights(None, None, pair) if pair_is_transposed else Weights(None, pair, None)


def result_type(namesake: Callable[..., Any], x: jax.Array, weights: dict[str, Weights]) -> Any:
    """Of `namesake(x, **weights)`, with its errors. Quantised weights count as of x's dtype."""

    def as_array(w: Weights) -> jax.Array:
        if not (w.straight or w.transposed):
            return w.master
        return (w.straight or w.transposed.swapped()).values.astype(x.dtype)

    def run(x: jax.Array, weights: dict[str, Weights]) -> Any:
        return namesake(x, **{name: as_array(w) for name, w in weights.items()})

    return jax.make_jaxpr(run)(x, weights).out_avals[0]


def halves(operation: str, w: Weights, letters: str, width: int) -> dict[str, tuple[str, Weights]]:
    """Fused weights, whose `letters` have a p, as w_gate alone or with w_up. With their letters."""
    at, rank = min(map(letters.index, "pn")), len(letters)
    is_in_blocks = "pn" in letters and width % BLOCK == 0
    if not (w.straight or w.transposed):
        sides = (2, width) if "pn" in letters else (width, 2)
        master = w.master.reshape(
            *w.master.shape[:at], *sides, *w.master.shape[w.master.ndim - rank + at + 2 :]
        )
        if is_in_blocks:
            return {"w_gate": (letters, Weights(master, None, None))}
        pair = (Weights(x, None, None) for x in jnp.unstack(master, axis=letters.index("p")))
        return {
            x: (letters.replace("p", ""), y) for x, y in zip(["w_gate", "w_up"], pair, strict=True)
        }
    if not is_in_blocks or jax.tree.leaves(w)[0].ndim == rank:
        raise TypeError(
            f"{operation}'s w_gate is quantised and fused, so the gate and up must lie side by "
            f"side in one dimension, in whole blocks of {BLOCK}; quantise them apart, and pass w_up"
        )

    def split(arrays: Any, dim: int) -> Any:
        return jax.tree.map(
            lambda x: x.reshape(*x.shape[:dim], 2, x.shape[dim] // 2, *x.shape[dim + 1 :]), arrays
        )

    swapped_at = 2 * rank - 5 - at
    return {"w_gate": (letters, Weights(*split(w[:2], at), split(w.transposed, swapped_at)))}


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
    w: Weights, letters: str, inner: str, for_gradient: bool, options: Options
) -> list[tuple[str, Scaled]]:
    """With `inner` as their last dimension, and then `for_gradient` as their first."""
    names = ["straight", "transposed"][:: 1 if letters[-1] == inner else -1][: 1 + for_gradient]
    of_name = {"straight": letters, "transposed": swapped_letters(letters)}
    if not (w.straight or w.transposed):
        w = w._replace(**quantized(w.master, letters, names, options))

    def get(name: str) -> Scaled:
        if own := getattr(w, name):
            return own
        (other,) = of_name.keys() - {name}
        count = len(letters.lstrip("sg"))
        order = [of_name[other][-count:].index(x) - count for x in of_name[name][-count:]]
        return jax.tree.map(lambda x: jnp.moveaxis(x, order, range(-count, 0)), getattr(w, other))

    return [(of_name[name], get(name)) for name in names]
