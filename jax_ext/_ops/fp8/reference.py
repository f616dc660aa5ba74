"""The steps of fp8 layers in plain JAX. They round where the kernels do.

Weights are `(G, N, K)`, for a result of N columns. An array in blocks of tokens is here the floats
that it stands for.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.numerics import DType, ceil_div, search_sorted
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.epilogue.program import Program
from jax_ext._gemm.launch import padded_to
from jax_ext._ops.fp8.formats import (
    BLOCK,
    E4M3,
    OF_ROWS,
    OF_WEIGHTS,
    Block,
    Rows,
    Scaled,
    scales_shape,
)
from jax_ext._ops.moe.sorting import Permutation, by_choice, sort_with_lax, unsort_with_lax
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax

_FLOAT32 = np.dtype(np.float32)
_LARGEST = float(jnp.finfo(E4M3).max)


def _in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Of shape (..., blocks down, rows, blocks across, columns), padded with zeros."""
    x = jnp.atleast_2d(x)
    *leading, down, across = scales_shape(x.shape, block)
    extra = [(0, -side % step) for side, step in zip(x.shape[-2:], block, strict=True)]
    padded = jnp.pad(x, [(0, 0)] * len(leading) + extra)
    return padded.reshape(*leading, down, block[0], across, block[1])


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    *leading, down, rows, across, columns = blocks.shape
    padded = blocks.reshape(*leading, down * rows, across * columns)
    return padded[..., : (1, *shape)[-2], : shape[-1]].reshape(shape)


def _scales_for(largest: jax.Array, zero_bits: int) -> jax.Array:
    """Rounded up, so that so many of their lowest bits are zero."""
    # A block of zeros still needs a scale that can be divided by.
    scales = jnp.maximum(largest * (1 / _LARGEST), np.finfo(np.float32).smallest_normal)
    if not zero_bits:
        return scales
    low = np.uint32((1 << zero_bits) - 1)
    rounded = (lax.stop_gradient(scales).view(np.uint32) + low & ~low).view(np.float32)
    return jnp.where(jnp.isnan(scales), scales, rounded)


def _narrowed(x: jax.Array) -> jax.Array:
    """To bfloat16's bits. XLA would drop a pair of casts."""
    return lax.reduce_precision(x, 8, 7)


def quantized(x: jax.Array, block: Block, power_of_two: bool) -> Scaled:
    blocks = _in_blocks(x.astype(np.float32), block)
    largest = jnp.abs(blocks).max((-3, -1), keepdims=True, initial=0)
    # A maximum on the CPU may pass over NaN.
    largest = jnp.where(jnp.isnan(blocks).any((-3, -1), keepdims=True), np.nan, largest)
    scales = _scales_for(largest, 23 * power_of_two)
    values = _from_blocks((blocks / scales).astype(E4M3), x.shape)
    return Scaled(values, scales.reshape(scales_shape(x.shape, block)))


def dequantized(values: jax.Array, scales: jax.Array, block: Block) -> jax.Array:
    blocks = _in_blocks(values.astype(np.float32), block)
    return _from_blocks(blocks * scales[..., :, None, :, None], values.shape)


class LaxSteps(NamedTuple):
    power_of_two: bool
    precision: Any
    held: int  # The matrices of each array of weights.

    def quantize_weights(self, w: jax.Array, *_: bool) -> tuple[Scaled, Scaled]:
        """Straight and transposed. The flags say which of them are wanted."""
        straight = quantized(w, OF_WEIGHTS, self.power_of_two)
        return straight, straight.swapped()

    def quantize(self, x: Any, rows: Rows, *wanted: bool) -> tuple[Any, Any]:
        """In blocks along each row, and in blocks of tokens. It may be quantised already."""
        x = dequantized(*x, OF_ROWS) if isinstance(x, Scaled) else x.astype(np.float32)
        if rows.choices is not None:
            x = x[rows.choices // (rows.per_token or len(rows.choices) // len(x))]
        return self._by_rows(x), self._by_tokens(x, rows) if wanted[1] else None

    def multiply(self, x: Scaled, weights: Sequence[Scaled], rows: Rows, dtype: DType) -> jax.Array:
        """Two arrays of weights follow each other along K, each padded to whole blocks."""
        a, b = dequantized(*x, OF_ROWS), [dequantized(*w, OF_WEIGHTS) for w in weights]
        whole = jnp.concatenate([padded_to(w, BLOCK) for w in b], -1) if b[1:] else b[0]
        if not rows.groups:
            return jnp.matmul(a, whole[0].T, precision=self.precision).astype(dtype)
        return self._ragged(a, whole, rows, transpose_weights=True).astype(dtype)

    def outer(self, a: jax.Array, b: jax.Array, rows: Rows, dtype: DType) -> jax.Array:
        """For each group `a.T @ b`, of arrays in blocks of tokens."""
        if not rows.groups:
            return jnp.matmul(a.T, b, precision=self.precision).astype(dtype)[None]
        return self._ragged(a, b, rows, contract_rows=True).astype(dtype)

    def gate(
        self,
        x: Scaled,
        weights: Sequence[Scaled],
        biases: Sequence[jax.Array],
        rows: Rows,
        program: Program,
        keeps: bool,
    ) -> list[Scaled]:
        """The hidden values, and the two pre-activations by choice. The weights may be fused."""
        pair = [_narrowed(self.multiply(x, [w], rows, _FLOAT32)) for w in weights]
        pair = pair if pair[1:] else jnp.split(pair[0], 2, -1)
        if biases:
            group = self._places(len(x.values), rows)[0]
            pair = [
                _narrowed(y + b[group].astype(y.dtype)) for y, b in zip(pair, biases, strict=True)
            ]
        kept = [_unsorted(y, rows) for y in pair if keeps]
        return [*map(self._by_rows, [*program.evaluate(pair), *kept])]

    def gate_gradient(
        self,
        dy: Scaled,
        w_down: Scaled,
        kept: Sequence[Scaled],
        weights: jax.Array | None,
        rows: Rows,
        program: Program,
        parts: int,
    ) -> tuple[Scaled, Any, list[Any]]:
        """The pre-activations' cotangents side by side, and the gradient of a router's `weights`.

        Then in blocks of tokens: the weighted hidden values, and those cotangents in `parts`.
        """
        choices = slice(None) if rows.kept_at is None else rows.kept_at
        product = _narrowed(self.multiply(dy, [w_down], rows, _FLOAT32))
        pair = [dequantized(*x, OF_ROWS)[choices] for x in kept]
        factor = 1 if weights is None else weights.reshape(-1, 1)[choices]
        hidden, *d_pair = program.evaluate([*pair, factor * product])
        d_pair = [*map(_narrowed, d_pair)]
        joined = jnp.concatenate([padded_to(d, BLOCK) for d in d_pair], -1)
        by_tokens = [_narrowed(factor * hidden), *([joined] if parts == 1 else d_pair)]
        return (
            self._by_rows(joined),
            _unsorted((product * hidden).sum(-1), rows),
            [self._by_tokens(x, rows) for x in by_tokens],
        )

    def sort(self, ids: jax.Array) -> Permutation:
        return sort_with_lax(ids, self.held)

    def unsort(self, y: jax.Array, *rest: Any, **_: bool) -> jax.Array:
        return unsort_with_lax(y, *rest)

    def _by_rows(self, x: jax.Array) -> Scaled:
        return quantized(x, OF_ROWS, self.power_of_two)

    def _by_tokens(self, x: jax.Array, rows: Rows) -> jax.Array:
        """Their scales fit bfloat16, which halves what the product has to read of them."""
        count = ceil_div(len(x), BLOCK) + self.held
        block = self._places(len(x), rows)[1]
        # As integers, magnitudes keep their order, and NaN is the largest.
        bits = jnp.zeros_like(x, np.uint32, (count, x.shape[1]))
        largest = bits.at[block].max(abs(x).view(np.uint32), mode="drop").view(np.float32)
        scales = by_choice(_scales_for(largest, 23 if self.power_of_two else 16), block)
        return (x / jnp.where(scales == 0, 1, scales)).astype(E4M3).astype(np.float32) * scales

    def _places(self, count: int, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """Each row's group, and its block of tokens. A row of no group is past the last."""
        row = jnp.arange(count, dtype=np.int32)
        if not rows.groups:
            return jnp.zeros_like(row), row // BLOCK
        bounds = grouping.bounds(rows.groups, count, self.held)
        group = search_sorted(bounds[1:-1], row)
        block = bounds[group] // BLOCK + group + (row - bounds[group]) // BLOCK
        return group, jnp.where((bounds[0] <= row) & (row < bounds[-1]), block, 2**31 - 1)

    def _ragged(self, a: jax.Array, b: jax.Array, rows: Rows, **how: bool) -> jax.Array:
        params = RaggedDotParams(self.held, _FLOAT32, self.precision, **how)
        return ragged_with_lax(a, b, *rows.groups, params=params)[0]


def _unsorted(x: jax.Array, rows: Rows) -> jax.Array:
    if rows.kept_at is None:
        return x
    return jnp.zeros_like(x).at[rows.choices].set(x, unique_indices=True)
