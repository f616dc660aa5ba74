"""The experts and their gradients in plain JAX. They round where the kernels do."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._ops.moe.layer import KEPT, Arrays, ExpertsParams
from jax_ext._ops.moe.sorting import by_choice, sort_with_lax, unsort_with_lax
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax

_FLOAT32 = np.dtype(np.float32)


class _Sorted:
    """A layer's choices by expert, and products of rows in that order."""

    def __init__(self, arrays: Arrays, params: ExpertsParams) -> None:
        self.ids, self.transposed = arrays["ids"], params.layout.transposed
        self.room, self.order = (
            params.layout.room,
            sort_with_lax(self.ids, held := len(arrays["w_down"])),
        )
        self._choices = self.order.choices[: params.layout.rows(self.ids).rows]
        self._params = RaggedDotParams(held, arrays["x"].dtype, params.precision)

    def tokens(self, x: jax.Array) -> jax.Array:
        return x[self._choices // self.ids.shape[1]]

    def choices(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.ids.size, *x.shape[2:])[self._choices]

    def product(self, a: jax.Array, b: jax.Array, **how: object) -> jax.Array:
        params = self._params._replace(**how)  # type: ignore[arg-type]
        return ragged_with_lax(a, b, self.order.group_sizes, params=params)[0]

    def weight_gradient(self, rows: jax.Array, cotangent: jax.Array) -> jax.Array:
        return self.product(*[rows, cotangent][:: -1 if self.transposed else 1], contract_rows=True)

    def sums(self, rows: jax.Array) -> jax.Array:
        """Of each expert's. A scatter would add in an order that changes from run to run."""
        return self.product(jnp.ones_like(rows[:, :1]), rows, contract_rows=True)[:, 0]


def forward(arrays: Arrays, params: ExpertsParams) -> Arrays:
    layout, how, dtype = params.layout, _Sorted(arrays, params), arrays["x"].dtype
    x = how.tokens(arrays["x"])
    pair = [
        how.product(x, w, transpose_weights=layout.transposed) for w in layout.pair(arrays, "w")
    ]
    if "b_gate" in arrays:
        biases = (by_choice(b, how.choices(how.ids)) for b in layout.pair(arrays, "b"))
        pair = [y + b for y, b in zip(pair, biases, strict=True)]
    (hidden,) = params.activation.evaluate([y.astype(_FLOAT32) for y in pair])
    y = how.product(hidden.astype(dtype), arrays["w_down"], transpose_weights=layout.transposed)
    b_down = (arrays["b_down"], how.ids) if "b_down" in arrays else None
    kept = dict(
        zip(KEPT, pair if how.room else (by_choice(x, how.order.rows) for x in pair), strict=True)
    )
    return {"y": unsort_with_lax(y, how.order.rows, arrays["weights"], b_down), **kept}


def backward(arrays: Arrays, params: ExpertsParams) -> Arrays:
    layout, how, dtype = params.layout, _Sorted(arrays, params), arrays["x"].dtype
    x, dy = how.tokens(arrays["x"]), how.tokens(arrays["y"])
    weights = how.choices(arrays["weights"])[:, None]
    backwards = not layout.transposed
    unweighted = how.product(dy, arrays["w_down"], transpose_weights=backwards).astype(_FLOAT32)
    pair = [(arrays[x] if how.room else how.choices(arrays[x])).astype(_FLOAT32) for x in KEPT]
    hidden, *d_pair = params.derivative.evaluate([*pair, weights * unweighted])
    d_pair = [d.astype(dtype) for d in d_pair]
    d_gate, d_up = (
        how.product(d, w, transpose_weights=backwards, dtype=_FLOAT32)
        for d, w in zip(d_pair, layout.pair(arrays, "w"), strict=True)
    )
    found = {
        "x": unsort_with_lax((d_gate + d_up).astype(dtype), how.order.rows),
        "weights": by_choice((unweighted * hidden).sum(1), how.order.rows),
        "w_down": how.weight_gradient((weights * hidden).astype(dtype), dy),
        **layout.unpaired([how.weight_gradient(x, d) for d in d_pair], "w"),
    }
    if "b_gate" in arrays:
        found |= layout.unpaired([*map(how.sums, d_pair)], "b")
    if "b_down" in arrays:
        found["b_down"] = how.sums(weights * dy.astype(_FLOAT32))
        found["weights"] += through_bias(arrays, how.order.rows)
    return found


def through_bias(arrays: Arrays, rows: jax.Array) -> jax.Array:
    """What b_down adds to the gradient of the router's weights."""
    biases = by_choice(arrays["b_down"], arrays["ids"]).astype(_FLOAT32)
    return jnp.where(rows >= 0, (biases * arrays["y"][:, None].astype(_FLOAT32)).sum(-1), 0)
