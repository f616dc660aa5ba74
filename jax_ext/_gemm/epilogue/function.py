"""The `Function` that a kernel calls on each piece: its source, and its fields."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_ext._base.numerics import DType
from jax_ext._gemm.epilogue import codegen
from jax_ext._gemm.epilogue.program import Program
from jax_ext._gemm.launch import digit
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch

PIECE_COLUMNS = 8


class Access(NamedTuple):
    """How an operand is read: an `Input` of <jax_ext/gemm/epilogue/arrays.cuh>."""

    dtype: DType
    rows: Literal["First", "Same", "Digit", "Group"]
    has_columns: bool
    digit: tuple[int, int] = (1, 1)


class Function(NamedTuple):
    program: Program
    accesses: tuple[Access, ...] = ()
    products: int = 1
    packs: bool = False  # The last two results are one array, of shape (rows, 2, columns).
    in_place: int = 0  # So many of the last results overwrite as many of the last operands.

    def in_kernel(self, file: Path, name: str, describe: Callable[..., Launch]) -> Any:
        """The kernel of a file that uses this function."""
        return kernel_after(self._text, file, name, describe)

    def fields(
        self, operands: Sequence[Buffer], rows: int, columns: int
    ) -> tuple[dict[str, object], list[Buffer]]:
        """Also its results, whose rows are padded to whole pieces as the operands' must be."""
        columns += -columns % PIECE_COLUMNS
        results = [Buffer((rows, columns), dtype) for dtype in self.program.dtypes]
        results[len(results) - self.in_place :] = operands[len(operands) - self.in_place :]
        fields: dict[str, object] = {"columns": columns}
        for at, (x, access) in enumerate(zip(operands, self.accesses, strict=True)):
            fields[f"input{at}"] = {"data": x, "digit": digit(*access.digit)}
        starts: list[object] = [*results]
        if self.packs:
            results[-2:] = [pair := Buffer((rows, 2, columns), results[-1].dtype)]
            starts[-2:] = [pair, pair.offset(columns)]
        return fields | {f"output{at}": {"data": x} for at, x in enumerate(starts)}, results

    @property
    def _text(self) -> str:
        def each(template: str, dtypes: Sequence[DType]) -> list[str]:
            return [
                template.format(at=at, T=codegen.C_TYPES[x.name], Value=codegen.value_type(x))
                for at, x in enumerate(dtypes)
            ]

        def lines(template: str, dtypes: Sequence[DType]) -> str:
            return "\n    ".join(each(template, dtypes))

        products = [np.dtype(np.float32)] * self.products
        inputs, outputs = [x.dtype for x in self.accesses], self.program.dtypes
        arguments = [
            *each("piece{at}.values[i]", products),
            *each("{Value}(in{at}[i])", inputs),
            *each("out{at}[i]", outputs),
        ]
        pieces = ", ".join(each("const Piece& piece{at}", products))
        members = "\n    ".join(
            f"Input<{kind}, Rows::k{x.rows}, {int(x.has_columns)}> input{at};"
            for at, (kind, x) in enumerate(zip(each("{T}", inputs), self.accesses, strict=True))
        )
        members += "".join(
            f"\n    Output<{kind}, {1 + (self.packs and at >= len(outputs) - 2)}> output{at};"
            for at, kind in enumerate(each("{T}", outputs))
        )
        return f"""#include "jax_ext/gemm/epilogue/arrays.cuh"
using namespace jax_ext::gemm;
{codegen.scalar_function(self.program, [*products, *inputs])}
struct Function {{
    {members}
    int columns;
  struct Operands {{
    {lines("decltype(input{at}.load({{}}, 0)) in{at};", inputs)}
  }};
  __device__ __forceinline__ Operands load(const Piece& piece) const {{
    return {{{lines("input{at}.load(piece, columns),", inputs)}}};
  }}
  __device__ __forceinline__ void operator()({pieces}, const Operands& operands) const {{
    {lines("const Eight<{T}> in{at} = operands.in{at}.unpacked();", inputs)}
    {lines("Eight<{Value}> out{at};", outputs)}
    #pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) apply({", ".join(arguments)});
    {lines("output{at}.store(piece0, columns, out{at});", outputs)}
  }}
  __device__ __forceinline__ void clear(const Piece& piece) const {{
    {lines("output{at}.store(piece, columns, Eight<{Value}>{{}});", outputs)}
  }}
  __device__ __forceinline__ void prefetch(const Work& work, int down, int across) const {{
    {lines("input{at}.prefetch(work, down, across, columns);", inputs)}
  }}
}};
"""


def with_program(
    program: Program, inputs: int, file: Path, name: str, describe: Callable[..., Launch]
) -> Any:
    """The kernel of a file that calls a program of so many floats as `apply`."""
    header = '#include "jax_ext/gemm/epilogue/scalars.h"\n'
    function = codegen.scalar_function(program, [np.dtype(np.float32)] * inputs)
    return kernel_after(header + function, file, name, describe)


@functools.lru_cache(256)
def kernel_after(generated: str, file: Path, name: str, describe: Callable[..., Launch]) -> Any:
    """The kernel of a file that needs generated code before it."""
    return kernel(generated + file.read_text(), name=name, include_dirs=[file.parent])(describe)
