"""`moe.experts`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_arrays, boolean, promoted, stands_for_an_array, unwrapped
from jax_ext._base.mesh_types import check_summed, check_whole, vary_alike
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding.explicit import not_reduced
from jax_ext._ops.collectives.leaves import AxisIndexGroups
from jax_ext._ops.expert_parallel.api import peers_of
from jax_ext._ops.expert_parallel.routes import Transfer
from jax_ext._ops.fp8 import mlp as in_fp8
from jax_ext._ops.fp8.formats import Tokens
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.moe import arguments, rounds
from jax_ext._ops.moe.layer import Arrays, ExpertsParams, Layout, Room
from jax_ext._ops.moe.rules import bind_experts

_NAME = "moe.experts"
_WORDS = {"g": "experts", "h": "hidden", "n": "width", "p": "2"}


def experts(
    x: ArrayLike | Tokens,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    *,
    activation: str | Callable[..., jax.Array] = "silu",
    b_gate: ArrayLike | None = None,
    b_up: ArrayLike | None = None,
    b_down: ArrayLike | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    expert_offset: ArrayLike | None = None,
    fp8: in_fp8.Fp8 = False,
    axis_name: Hashable | None = None,
    axis_index_groups: AxisIndexGroups = None,
    capacity: int | None = None,
    drop: bool = False,
) -> Any:
    """Each token's weighted sum of its experts' gated MLPs. No token is dropped unless you ask.

    The backward pass keeps the arguments and the two pre-activations. There is no forward mode.

    Args:
      x: The tokens, of shape `(..., H)`. Or the `fp8.Tokens` that `dispatch` gives.
      expert_ids: Integers of shape `(..., k)`. One outside the experts adds nothing and gets no
        gradient, and one that is repeated counts each time.
      weights: Floats of the same shape.
      w_gate: Weights of shape `(E, H, N)`.
      w_up: Weights of the same shape. With None, `w_gate` holds both, the gate first: `2 * N` or
        `2, N` then stands for its N.
      w_down: Weights of shape `(E, N, H)`.
      activation: A name as in `gated_matmul`, or `"clamped_swiglu"` for that of gpt-oss. Or an
        elementwise function, in float32: of the gate, which up then multiplies, or of both.
      b_gate: Biases of shape `(E, N)`, fused if the weights are.
      b_up: Likewise.
      b_down: Biases of shape `(E, H)`.
      transposed: The weights are `(E, N, H)` and `(E, H, N)`, as PyTorch stores them.
      interleaved: In fused weights and biases, the gate's and up's columns take turns.
      expert_offset: An integer, which may be traced. The weights then hold the experts from this
        one on.
      fp8: As in `gated_mlp`. Frozen `(values, scales)` are always `(E, N, H)` and `(E, H, N)`.
      axis_name: Inside `shard_map`, the axes that the experts are split over. The weights then hold
        this device's run of them, the ids count all, and tokens travel to their experts and back.
      axis_index_groups: As for `psum`, of equal sizes.
      capacity: The most choices that a device computes at a time, which bounds its memory. Any more
        take further rounds. By default all, or with `axis_name` twice the mean and at least 8192.
      drop: Takes no further round. The result is then a pair, whose second is the number of this
        device's own choices that were dropped, as in `dispatch`.
    """
    is_fused = w_up is None
    if boolean(f"{_NAME}'s interleaved", interleaved) and not is_fused:
        raise TypeError(f"{_NAME}'s interleaved is for fused weights; pass None as w_up")
    if (b_up is None) != (is_fused or b_gate is None):
        raise TypeError(
            f"{_NAME} takes b_up if and only if it has w_up and b_gate; pass both or none"
        )
    layout = Layout(
        "interleaved" if interleaved else "concatenated" if is_fused else "separate",
        boolean(f"{_NAME}'s transposed", transposed),
    )
    matrices = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    biases = {"b_gate": b_gate, "b_up": b_up, "b_down": b_down}
    biases = {name: value for name, value in biases.items() if value is not None}
    ids = arguments.local_ids(_NAME, expert_ids, expert_offset)
    floats = jnp.asarray(*as_arrays(_NAME, x=x.master if isinstance(x, Tokens) else x))
    arguments.check_tokens(_NAME, floats, ids.shape)
    shares = arguments.router_weights(_NAME, weights, ids.shape)
    fp8 = in_fp8.is_wanted(_NAME, fp8, x, *matrices.values()) and (fp8 or True)
    compute = functools.partial(_on_one_device, layout, in_fp8.options_now(activation, fp8), fp8)
    if boolean(f"{_NAME}'s drop", drop) and capacity is None:
        raise TypeError(f"{_NAME}'s drop is True, but there is no capacity to drop at; pass one")
    if axis_name is None and axis_index_groups is not None:
        raise TypeError(f"{_NAME} takes axis_index_groups only with axis_name; pass that too")
    if axis_name is None and capacity is None:
        return named(f"jax_ext.{_NAME}", compute(None, x, ids, shares, (matrices, biases)))
    if axis_name is not None and (expert_offset is not None or isinstance(x, Tokens)):
        raise TypeError(
            f"{_NAME} with axis_name dispatches the tokens and counts the experts itself; pass x "
            "as floats, and no expert_offset"
        )

    # This checks the experts' arrays, before any transfer is traced.
    result = jax.eval_shape(lambda: compute(None, x, ids, shares, (matrices, biases)))
    own = jax.tree.map(
        lambda y: jnp.asarray(unwrapped(y)), (matrices, biases), is_leaf=stands_for_an_array
    )
    given, peers = [floats, ids, shares, *jax.tree.leaves(own)], None
    check_whole(f"{_NAME} with axis_name or capacity", given)
    if axis_name is not None:
        peers = peers_of(_NAME, axis_name, given, axis_index_groups)
        capacity = rounds.default_capacity(ids.size) if capacity is None else capacity
    limit = arguments.capacity(_NAME, capacity, ids.shape, peers.team.size if peers else 1)
    held = len(jax.tree.leaves(own[0]["w_down"])[0])
    if not (ids.size and held and result.size):
        y = jnp.zeros_like(floats, result.dtype)
        return (y, jnp.zeros_like(ids, shape=())) if drop else y
    tokens = x if isinstance(x, Tokens) else floats if fp8 else floats.astype(result.dtype)
    tokens, ids, shares = jax.tree.map(lambda y: y.reshape(-1, y.shape[-1]), (tokens, ids, shares))
    layer = rounds.Layer(compute, peers, Transfer(ids.shape[1], held, limit, False, fp8))
    y, dropped = rounds.in_rounds(layer, ids, (tokens, shares, own), drop)
    y = named(f"jax_ext.{_NAME}", y.reshape(floats.shape))
    return (y, dropped) if drop else y


def _on_one_device(
    layout: Layout,
    options: Options,
    fp8: in_fp8.Fp8,
    room: Room | None,
    x: Any,
    ids: jax.Array,
    weights: jax.Array,
    own: Any,
) -> jax.Array:
    (matrices, biases), routing = own, {"ids": ids, "weights": weights}
    if room and (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
        room = room._replace(has_gaps=False)
    run = functools.partial(_in_16_bits, layout._replace(room=room), options, routing, biases)
    if not fp8:
        return run(x, **matrices)

    letters = {name: layout.letters(name).replace("h", "k") for name in matrices}
    layer = in_fp8.Mlp(_NAME, run, x, matrices, letters)
    routed = {name: ("tc", value) for name, value in routing.items()}
    arrays = dict(zip(biases, map(jnp.asarray, as_arrays(_NAME, **biases)), strict=True))
    if "b_gate" in biases:
        sides = layer.sides | {"p": 2}
        arrays["b_gate"] = arrays["b_gate"].reshape([sides[x] for x in layout.letters("b_gate")])
        routed |= {
            x: ("gn", y) for x, y in zip(["b_gate", "b_up"], layout.pair(arrays, "b"), strict=True)
        }
    if "b_down" in biases:
        routed["b_down"] = "gk", arrays["b_down"]
    return layer.run(options._replace(room=room), routed=routed)


def _in_16_bits(
    layout: Layout, options: Options, routing: Arrays, biases: Any, x: Any, **weights: Any
) -> Any:
    given = {"x": x, **weights, **biases}
    given = {name: y for name, y in given.items() if y is not None or name != "w_up"}
    arrays = dict(zip(given, promoted(_NAME, **given), strict=True))
    arguments.check_floats(_NAME, arrays["x"])
    arrays = _in_layout(arrays | routing, layout)
    check_summed(_NAME, [*arrays.values()])
    arrays = dict(zip(arrays, vary_alike([*map(not_reduced, arrays.values())]), strict=True))

    activation, derivative = options.programs
    params = ExpertsParams(layout, activation, derivative, options.precision, (*arrays,), ("y",))
    if not (routing["ids"].size and arrays["w_down"].size):
        return jnp.zeros_like(arrays["x"])
    return bind_experts(arrays, params)["y"]


def _in_layout(arrays: Arrays, layout: Layout) -> Arrays:
    """Checks the weights and biases, and gives fused ones their dimension of side 2."""
    down, hidden = arrays["w_down"], arrays["x"].shape[-1]
    if down.ndim != 3 or (sides := layout.sides(arrays))["h"] != hidden or not sides["n"]:
        words = ", ".join(map(_WORDS.__getitem__, layout.letters("w_down")))
        raise TypeError(
            f"{_NAME}'s w_down has shape {down.shape}, but must be ({words}), with x's hidden size "
            f"of {hidden} and a width above 0; check its order, and the argument transposed"
        )

    def checked(name: str, array: jax.Array) -> jax.Array:
        letters = layout.letters(name)
        if "t" in letters:
            return array
        shape = stored = tuple(sides[x] for x in letters)
        if "p" in letters:
            at = min(map(letters.index, "pn"))
            stored = (*shape[:at], 2 * sides["n"], *shape[at + 2 :])
        if array.shape not in (shape, stored):
            raise TypeError(
                f"{_NAME}'s {name} has shape {array.shape}, but w_down's of {down.shape} needs "
                f"{stored}; check its order, and the argument transposed"
            )
        if (
            array.shape != shape
            and "pn" in letters
            and jax.typeof(array).sharding.spec.partitions[at]
        ):
            raise ValueError(
                f"{_NAME}'s {name} is {jax.typeof(array)}, but a device needs the same columns of "
                f"the gate and of up; keep it as {shape}, and split the width"
            )
        return array.reshape(shape)

    return {name: checked(name, array) for name, array in arrays.items()}
