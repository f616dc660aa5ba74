"""`GemmConfig`, the host's side of <jax_ext/gemm.cuh>."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_ext._base.coercion import boolean
from jax_ext._base.devices import multiprocessor_count
from jax_ext._base.numerics import HALVES
from jax_ext._gemm.dense import Dense
from jax_ext._gemm.launch import why_too_long
from jax_ext._gemm.layout import matrices
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Launch


class GemmConfig:
    """Chooses the tiles of `a @ b` as `gemm` does, for a kernel on `<jax_ext/gemm.cuh>`.

    Args:
      a: A bfloat16 or float16 buffer of shape `(M, K)`. K and N are multiples of 8.
      b: One of the same dtype, of shape `(K, N)`.
      transpose_b: `b` is `(N, K)`.
    """

    def __init__(self, a: Buffer, b: Buffer, *, transpose_b: bool = False) -> None:
        operands = f"GemmConfig's a is {a!r} and b is {b!r}"
        if not all(isinstance(x, Buffer) and x.ndim == 2 for x in (a, b)):
            raise TypeError(f"{operands}; pass two of a kernel's buffers, each a matrix")
        if a.dtype != b.dtype or a.dtype.name not in HALVES:
            raise TypeError(f"{operands}, but both must be bfloat16 or both float16; cast them")
        k, n = b.shape[:: -1 if boolean("GemmConfig's transpose_b", transpose_b) else 1]
        if a.shape[1] != k:
            raise TypeError(f"{operands}, but K must be the same in both; check transpose_b")
        if k % 8 or n % 8 or not (a.size and b.size):
            raise ValueError(
                f"{operands}, but K and N must be multiples of 8, and no side 0; pad them"
            )
        if reason := why_too_long([a, b]):
            raise ValueError(f"{operands}, but {reason}; split them")
        self._operands = a, b
        self._dense = Dense.choose(matrices(a.shape[0], n, k, transpose_b), multiprocessor_count())

    @property
    def partials(self) -> int:
        """The number of values that `Piece::partial` takes in each row."""
        return self._dense.partials

    def launch(
        self, args: Sequence[object], outputs: Any, constants: Mapping[str, object] | None = None
    ) -> Launch:
        """The kernel takes the product, and then `args`. The rest is as in `Launch`."""
        launch = self._dense.launch(*self._operands, args, outputs)
        if taken := sorted(launch.constants.keys() & (constants or {}).keys()):
            raise ValueError(f"constants has {taken}, which the product uses; rename them")
        return dataclasses.replace(launch, constants={**launch.constants, **(constants or {})})
