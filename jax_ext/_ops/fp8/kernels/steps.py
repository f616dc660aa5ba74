"""The steps of fp8 layers as launches. `LaxSteps` says what each does.

What belongs to a row of no group is never written, and never read for a result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ext._base.numerics import DType
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS
from jax_ext._gemm.launch import padded_to
from jax_ext._ops.fp8.formats import Rows, Scaled
from jax_ext._ops.fp8.kernels import gate, matmul, quantize, weight_gradient
from jax_ext._ops.fp8.kernels.arrays import ByTokens
from jax_ext._ops.moe.sorting import Permutation, sort_with_kernel, unsort_with_kernel


class KernelSteps(NamedTuple):
    power_of_two: bool
    precision: Any
    held: int

    def quantize_weights(self, w: jax.Array, *wanted: bool) -> Any:
        return quantize.quantize_weights(w, wanted, self.power_of_two)

    def quantize(self, x: Any, rows: Rows, *wanted: bool) -> Any:
        return quantize.quantize(x, rows, self.held, wanted, self.power_of_two)

    def multiply(self, x: Scaled, weights: Sequence[Scaled], rows: Rows, dtype: DType) -> jax.Array:
        return matmul.multiply(x, weights, rows, dtype)

    def outer(self, a: ByTokens, b: ByTokens, rows: Rows, dtype: DType) -> jax.Array:
        return weight_gradient.outer(a, b, rows.groups, self.held, dtype)

    def gate(self, *operands: Any) -> list[Scaled]:
        return gate.gate(*operands, power_of_two=self.power_of_two)

    def gate_gradient(self, *operands: Any) -> tuple[Scaled, Any, list[Any]]:
        return gate.gate_gradient(*operands, power_of_two=self.power_of_two)

    def sort(self, ids: jax.Array) -> Permutation:
        return sort_with_kernel(ids, self.held)[0]

    def unsort(
        self, y: jax.Array, rows: jax.Array, weights: Any = None, biases: Any = None, **how: bool
    ) -> jax.Array:
        biases = biases and (padded_to(biases[0], PIECE_COLUMNS), biases[1])
        sums = unsort_with_kernel(padded_to(y, PIECE_COLUMNS), rows, weights, biases, **how)
        return sums[:, : y.shape[1]]
