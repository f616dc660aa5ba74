"""What each of fp8's primitives computes on one device, in steps that either route has."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._gemm import groups as grouping
from jax_ext._gemm.epilogue.program import Program
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import Rows
from jax_ext._ops.fp8.kernels.steps import KernelSteps
from jax_ext._ops.fp8.reference import LaxSteps
from jax_ext._ops.moe.layer import KEPT, Room
from jax_ext._ops.moe.reference import through_bias
from jax_ext._ops.moe.sorting import Permutation, is_kept, of_choices

type Steps = LaxSteps | KernelSteps
# By name, as in `moe.experts`. Weights are (G, N, K) for the products that they are in.
type Arrays = dict[str, Any]

_FLOAT32 = np.dtype(np.float32)
_INWARD, _BIASES = ("w_gate", "w_up"), ("b_gate", "b_up")


class Options(NamedTuple):
    power_of_two: bool = False
    precision: Any = None  # For the `lax` route.
    programs: tuple[Program, ...] = ()  # An activation and its derivative.
    room: Room | None = None


class Params(NamedTuple):
    operands: tuple[Field, ...]  # Any groups follow them.
    results: tuple[Field, ...]  # In a backward pass, named for what they are the gradients of.
    options: Options
    clears: bool = False  # Or else what belongs to a row of no group may stay unwritten.

    def wants(self, *names: str) -> bool:
        return any(field.name in names for field in self.results)

    def result(self, name: str) -> Field:
        return next(field for field in self.results if field.name == name)


def quantize(steps: Steps, arrays: Arrays, _: Rows, params: Params) -> Arrays:
    names = ["straight", "transposed"]
    if params.operands[0].is_matrix:
        found = steps.quantize_weights(arrays["x"], *map(params.wants, names))
    else:
        found = steps.quantize(arrays["x"], Rows(), True, False)
    return dict(zip(names, found, strict=True))


def product(steps: Steps, arrays: Arrays, rows: Rows, params: Params) -> Arrays:
    return {"y": steps.multiply(arrays["x"], [arrays["w"]], rows, params.result("y").dtype)}


def product_gradients(steps: Steps, arrays: Arrays, rows: Rows, params: Params) -> Arrays:
    found = {}
    dy, dy_by_tokens = steps.quantize(arrays["y"], rows, params.wants("x"), params.wants("w"))
    if params.wants("x"):
        found["x"] = steps.multiply(dy, [arrays["w"]], rows, params.result("x").dtype)
    if params.wants("w"):
        x = _by_tokens(steps, arrays["x"], rows)
        found["w"] = _weight_gradient(steps, "w", x, dy_by_tokens, rows, params)
    return found


def gate(steps: Steps, arrays: Arrays, rows: Rows, params: Params) -> Arrays:
    found = _gate(steps, arrays["x"], arrays, rows, params)
    if params.clears and rows.groups:
        row = jnp.arange(len(arrays["x"].values), dtype=np.int32)
        bounds = grouping.bounds(rows.groups, len(row), steps.held)
        return _cleared(found, (bounds[0] <= row) & (row < bounds[-1]))
    return found


def experts(steps: Steps, arrays: Arrays, _: Rows, params: Params) -> Arrays:
    order, room = steps.sort(arrays["ids"]), params.options.room
    rows = _sorted_rows(order, room)
    found = _gate(steps, steps.quantize(arrays["x"], rows, True, False)[0], arrays, rows, params)
    hidden = found.pop("hidden")
    if params.clears:
        found = _cleared(found, is_kept(order, room))
    if params.wants("y"):
        y = steps.multiply(hidden, [arrays["w_down"]], rows, params.result("y").dtype)
        b_down = (arrays["b_down"].astype(y.dtype), arrays["ids"]) if "b_down" in arrays else None
        found["y"] = steps.unsort(
            y, order.rows, arrays["weights"], b_down, has_gaps=_has_gaps(room)
        )
    return found


def mlp_gradients(steps: Steps, arrays: Arrays, rows: Rows, params: Params) -> Arrays:
    """Of a gated MLP, or of experts."""
    room, weights = params.options.room, arrays.get("weights")
    if order := steps.sort(arrays["ids"]) if "ids" in arrays else None:
        rows = _sorted_rows(order, room)
        weights = arrays["weights"].ravel()[rows.choices] if room else weights
    inward = [name for name in _INWARD if name in arrays]
    dy, dy_by_tokens = steps.quantize(arrays["y"], rows, True, params.wants("w_down", "b_down"))
    d_pair, d_weights, by_tokens = steps.gate_gradient(
        dy,
        arrays["w_down"],
        [arrays[name] for name in KEPT],
        weights,
        rows,
        params.options.programs[1],
        len(inward) if params.wants("w_down", *_INWARD, *_BIASES) else 0,
    )

    found = {}
    if params.wants("x"):
        dx = steps.multiply(d_pair, [arrays[x] for x in inward], rows, params.result("x").dtype)
        found["x"] = steps.unsort(dx, order.rows, has_gaps=_has_gaps(room)) if order else dx
    if params.wants("w_down"):
        found["w_down"] = _weight_gradient(
            steps, "w_down", by_tokens[0], dy_by_tokens, rows, params
        )
    if params.wants(*_INWARD):
        x = _by_tokens(steps, arrays["x"], rows)
        for name, d in zip(inward, by_tokens[1:], strict=True):
            if params.wants(name):
                found[name] = _weight_gradient(steps, name, x, d, rows, params)
    if not order:
        return found

    found["weights"] = of_choices(d_weights, order, room)
    if params.wants(*_BIASES):
        # Any other constant would be rounded with its scale.
        sevens = jnp.full_like(rows.choices, 7, _FLOAT32)
        sums = [_weighted_sums(steps, sevens, d, rows) / 7 for d in by_tokens[1:]]
        found |= zip(_BIASES, jnp.split(jnp.concatenate(sums, -1), 2, -1), strict=True)
    if "b_down" in arrays:
        found["weights"] += through_bias(arrays, order.rows)
    if params.wants("b_down"):
        weights = arrays["weights"].ravel()[rows.choices]
        found["b_down"] = _weighted_sums(steps, weights, dy_by_tokens, rows)
    return found


def _sorted_rows(order: Permutation, room: Room | None) -> Rows:
    if not room:
        return Rows([order.group_sizes], order.choices)
    return Rows([order.group_sizes], order.choices[: room.rows], order.rows.shape[-1])


def _has_gaps(room: Room | None) -> bool:
    return bool(room and room.has_gaps)


def _gate(steps: Steps, x: Any, arrays: Arrays, rows: Rows, params: Params) -> Arrays:
    weights, biases = ([arrays[y] for y in names if y in arrays] for names in (_INWARD, _BIASES))
    found = steps.gate(x, weights, biases, rows, params.options.programs[0], params.wants(*KEPT))
    return dict(zip(["hidden", *KEPT], found, strict=False))


def _cleared(arrays: Arrays, is_held: jax.Array) -> Arrays:
    return jax.tree.map(lambda x: jnp.where(is_held[:, None], x, np.zeros((), x.dtype)), arrays)


def _by_tokens(steps: Steps, x: Any, rows: Rows) -> Any:
    return steps.quantize(x, rows, False, True)[1]


def _weight_gradient(steps: Steps, name: str, x: Any, dy: Any, rows: Rows, params: Params) -> Any:
    """In the order of the weights as they are stored."""
    result = params.result(name)
    is_like_operand = any(field[:2] == result[:2] for field in params.operands)
    a, b = (x, dy) if is_like_operand else (dy, x)
    return steps.outer(a, b, rows, result.dtype)


def _weighted_sums(steps: Steps, weights: jax.Array, x: Any, rows: Rows) -> jax.Array:
    """Of each group's rows."""
    column = _by_tokens(steps, weights[:, None], Rows(rows.groups))
    return steps.outer(column, x, rows, _FLOAT32)[:, 0]
