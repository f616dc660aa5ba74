"""The experts and their gradients as a series of launches.

Rows of no expert are never written, and never read for a result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import mixed
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS, with_program
from jax_ext._gemm.epilogue.program import Program
from jax_ext._gemm.gathered import Gathered, Operands, Rows
from jax_ext._gemm.transposed import Transposed
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Launch
from jax_ext._ops.moe.layer import KEPT, Arrays, ExpertsParams, Layout, Room
from jax_ext._ops.moe.reference import through_bias
from jax_ext._ops.moe.sorting import is_kept, of_choices, sort_with_kernel, unsort_with_kernel
from jax_ext._ops.ragged_dot import launch as ragged
from jax_ext._ops.ragged_dot.weight_gradient import Outer

_FLOAT32 = np.dtype(np.float32)
_NO_PAIR: Any = None, None


def in_whole_pieces(
    function: Callable[[Arrays, ExpertsParams], Arrays], arrays: Arrays, params: ExpertsParams
) -> Arrays:
    """Pads the hidden size and the width to 16 bytes, and cuts the results back."""
    letters, sides = params.layout.letters, params.layout.sides(arrays)

    def padded(name: str, x: jax.Array) -> jax.Array:
        for letter in letters(name):
            if letter in "hn" and (extra := -sides[letter] % PIECE_COLUMNS):
                # Before the activation the last column is repeated, as it might make NaN of zero.
                mode = "edge" if letter == "n" and name != "w_down" else "constant"
                x = jnp.pad(x, [(0, extra * (own == letter)) for own in letters(name)], mode)
        return x

    found = function({name: padded(name, x) for name, x in arrays.items()}, params)
    return {
        name: x[tuple(slice(sides.get(own)) for own in letters(name))] for name, x in found.items()
    }


def _merged(w: jax.Array, name: str, layout: Layout) -> jax.Array:
    """Fused weights or biases as they are stored."""
    at = min(map(layout.letters(name).index, "pn"))
    return lax.collapse(w, at, at + 2)


def _inward_weights(arrays: Arrays, layout: Layout) -> list[jax.Array]:
    if layout.fusion == "separate":
        return [arrays["w_gate"], arrays["w_up"]]
    return [_merged(arrays["w_gate"], "w_gate", layout)]


def _sorted_product(room: Room, inner: int, w: jax.Array, transpose_weights: bool) -> Transposed:
    x, sizes = (jax.ShapeDtypeStruct(shape, w.dtype) for shape in ((room.rows, inner), w.shape[:1]))
    return Transposed.choose(x, w, [sizes], transpose_weights, likely=room.likely)


def forward(arrays: Arrays, params: ExpertsParams) -> Arrays:
    layout, x, ids = params.layout, arrays["x"], arrays["ids"]
    held, n = map(layout.sides(arrays).__getitem__, "gn")
    room = layout.rows(ids)
    up = Gathered.choose(room.rows, held, n, layout.transposed, products=2, likely=room.likely)
    down = _sorted_product(room, n, arrays["w_down"], layout.transposed)
    order, tables = sort_with_kernel(ids, held, [y.strips.table(clears=False) for y in (up, down)])

    is_concatenated = layout.fusion == "concatenated"
    weights = [arrays["w_gate"]] if is_concatenated else _inward_weights(arrays, layout)
    biases = [arrays[name] for name in ("b_gate", "b_up") if name in arrays]
    run = _with_program(params.activation, 2, "up", _up)
    operands = Rows(x, order.choices, ids.shape[1]), weights, tables[0]
    (hidden, *kept), _ = run(
        operands, biases, how=up, layout=layout, keeps="gate" in params.results
    )
    if params.clears:
        kept = [jnp.where(is_kept(order, layout.room)[:, None], y, 0) for y in kept]
    y = ragged.run(down, (hidden, [arrays["w_down"]], tables[1:]), x.dtype)
    b_down = (arrays["b_down"], ids) if "b_down" in arrays else None
    return {
        "y": unsort_with_kernel(y, order.rows, arrays["weights"], b_down, has_gaps=room.has_gaps),
        **{
            name: x if layout.room else x.reshape(*ids.shape, n)
            for name, x in zip(KEPT, kept, strict=False)
        },
    }


def backward(arrays: Arrays, params: ExpertsParams) -> Arrays:
    layout, x, ids, dtype = params.layout, arrays["x"], arrays["ids"], arrays["x"].dtype
    held, h, n = map(layout.sides(arrays).__getitem__, "ghn")
    room, k = layout.rows(ids), ids.shape[1]
    rows, backwards, inward = room.rows, not layout.transposed, _inward_weights(arrays, layout)
    parts, width = len(inward), 2 * n // len(inward)  # Of the pre-activations' cotangent.

    def outer(m: int, n: int, dtype: Any = dtype, **how: Any) -> Outer:
        return Outer.of((rows, m, n), held, held, dtype, gathers=True, likely=room.likely, **how)

    to_hidden = Gathered.choose(rows, held, n, backwards, likely=room.likely)
    to_x = _sorted_product(room, 2 * n, inward[0], backwards)
    outers = {
        "w_down": outer(h, n, transposes=backwards),
        "w_gate": outer(h, width, parts=parts, transposes=layout.transposed),
        "b_down": outer(h, PIECE_COLUMNS, _FLOAT32),
        "b_gate": Outer.of((rows, PIECE_COLUMNS, width), held, held, dtype, parts=parts),
    }
    outers = {name: how for name, how in outers.items() if name in arrays}
    requests = {name: how.table for name, how in outers.items()}
    requests |= {
        "hidden": to_hidden.strips.table(clears=False),
        "x": to_x.strips.table(clears=False),
    }
    order, made = sort_with_kernel(ids, held, [*requests.values()])
    tables = dict(zip(requests, made, strict=True))

    dy = Rows(arrays["y"], order.choices, k)
    run = _with_program(params.derivative, 3, "hidden_gradient", _hidden)
    operands = dy, [arrays["w_down"]], tables["hidden"]
    saved = [arrays[name] for name in (*KEPT, "weights")]
    (hidden, d_pair, d_weights), _ = run(operands, saved, how=to_hidden, layout=layout)
    d_pair = d_pair.reshape(rows, parts, width)
    dx = ragged.run(to_x, (d_pair, inward, [tables["x"]]), dtype)
    found = {
        "x": unsort_with_kernel(dx, order.rows, has_gaps=room.has_gaps),
        "weights": of_choices(d_weights.sum(1), order, layout.room),
    }

    def gradients(name: str, a: Any, b: jax.Array) -> list[jax.Array]:
        return outers[name].run(a, b, tables[name])

    def as_stored(names: Sequence[str], values: Sequence[jax.Array]) -> Arrays:
        return {x: y.reshape(arrays[x].shape) for x, y in zip(names, values, strict=False)}

    (found["w_down"],) = gradients("w_down", dy, hidden)
    found |= as_stored(["w_gate", "w_up"], gradients("w_gate", Rows(x, order.choices, k), d_pair))
    if "b_gate" in arrays:
        sums = gradients("b_gate", jnp.ones_like(x, shape=(rows, PIECE_COLUMNS)), d_pair)
        found |= as_stored(["b_gate", "b_up"], [y[:, 0] for y in sums])
    if "b_down" in arrays:
        # A weight is two 16-bit terms, in columns of their own.
        weights = arrays["weights"].reshape(-1, 1)[order.choices[:rows]]
        terms = jnp.concatenate(mixed.terms(weights, 2), 1).astype(dtype)
        (of_terms,) = gradients("b_down", dy, jnp.pad(terms, [(0, 0), (0, PIECE_COLUMNS - 2)]))
        found["b_down"] = of_terms[..., :2].sum(-1).astype(dtype)
        found["weights"] += through_bias(arrays, order.rows)
    return found


def _with_program(program: Program, inputs: int, name: str, describe: Callable[..., Launch]) -> Any:
    file = KERNELS / f"moe/{name}.cu"
    return with_program(program, inputs, file, f"jax_ext_experts_{name}", describe)


def _up(
    operands: Operands[Buffer], biases: list[Any], *, how: Gathered, layout: Layout, keeps: bool
) -> Launch:
    shape, dtype, stride = (how.strips.rows, how.columns), operands[0].data.dtype, how.columns
    hidden, *kept = [Buffer(shape, dtype) for _ in range(3 if keeps else 1)]
    if len(biases) == 1:
        apart = PIECE_COLUMNS if layout.fusion == "interleaved" else how.columns
        biases, stride = [biases[0], biases[0].offset(apart)], 2 * how.columns
    fields = {
        "hidden": hidden,
        **dict(zip(["kept_gate", "kept_up"], kept or _NO_PAIR, strict=True)),
        **dict(zip(["gate_bias", "up_bias"], biases or _NO_PAIR, strict=True)),
        "columns": how.columns,
        "bias_stride": stride,
    }
    return how.launch(
        operands,
        [fields],
        [hidden, *kept],
        KEEPS=keeps,
        HAS_BIASES=bool(biases),
        BY_ROW=bool(layout.room),
    )


def _hidden(
    operands: Operands[Buffer], saved: Sequence[Buffer], *, how: Gathered, layout: Layout
) -> Launch:
    rows, dtype = how.strips.rows, operands[0].data.dtype
    results = {
        "weighted_hidden": Buffer((rows, how.columns), dtype),
        "d_pair": Buffer((rows, 2 * how.columns), dtype),
        "d_weights": Buffer((rows, how.partials), _FLOAT32),
    }
    fields = dict(zip([*KEPT, "weights"], saved, strict=True)) | results
    sides = {"columns": how.columns, "partials": how.partials}
    is_interleaved = layout.fusion == "interleaved"
    return how.launch(
        operands,
        [fields | sides],
        [*results.values()],
        INTERLEAVED=is_interleaved,
        BY_ROW=bool(layout.room),
    )
