"""TMA descriptors, with the driver's rules checked while tracing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_ext._buffer import Buffer, integer, integers

# The values are cuda.h's.
_DATA_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_FLOAT32_AS = {None: 7, "ftz": 10, "tf32": 11, "tf32_ftz": 12}
_INTERLEAVES = {None: 0, 16: 1, 32: 2}
_SWIZZLES = {None: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTIONS = {None: 0, 64: 1, 128: 2, 256: 3}
_FILLS = {"zero": 0, "nan": 1}

# The driver's limit on a box, which cuda.h does not mention: a multiprocessor's shared memory.
_MAX_BOX_BYTES = 228 * 1024


class TensorMap:
    """Describes a buffer to TMA. The kernel takes it as a `const __grid_constant__` parameter.

    Every sequence is in JAX's order, outermost dimension first, and counts elements.

    Args:
      buffer: What the map describes.
      box: The extent of one copy.
      shape: The tensor's shape, if not the buffer's.
      strides: The distance between neighbours along each dimension, if not row-major. The last
        must be 1, or with `interleave` one group.
      offset: Where the tensor starts in the buffer.
      dtype: Reads the buffer's bytes as this type, like `Array.view`.
      element_strides: A copy takes every n-th element of its box.
      interleave: The bytes of a channel group, for a layout such as (N, C/8, H, W, 8). The map
        leaves out the group's own dimension, and the last one of the rest counts groups.
      swizzle: The bytes of a tile's row that are shuffled to avoid bank conflicts.
      l2_promotion: The bytes that L2 fetches at a time.
      fill: What a load gives outside the tensor.
      float32_as: Makes a load of float32 round to tf32, flush subnormals to zero, or both.
    """

    def __init__(
        self,
        buffer: Buffer,
        box: int | Sequence[int],
        *,
        shape: int | Sequence[int] | None = None,
        strides: int | Sequence[int] | None = None,
        offset: int = 0,
        dtype: DTypeLike | None = None,
        element_strides: int | Sequence[int] | None = None,
        interleave: Literal[16, 32] | None = None,
        swizzle: Literal[32, 64, 128] | None = None,
        l2_promotion: Literal[64, 128, 256] | None = None,
        fill: Literal["zero", "nan"] = "zero",
        float32_as: Literal["ftz", "tf32", "tf32_ftz"] | None = None,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"TensorMap's buffer is a {type(buffer).__name__}; pass a jax_ext.Buffer, "
                "such as an argument of the function that @jax_ext.kernel decorates"
            )
        self._buffer = buffer
        self._dtype = buffer.dtype if dtype is None else np.dtype(dtype)
        self._interleave, self._swizzle = interleave, swizzle
        data_type = _data_type(self._dtype, fill, float32_as)
        modes = (
            _code("interleave", interleave, _INTERLEAVES),
            _code("swizzle", swizzle, _SWIZZLES),
            _code("l2_promotion", l2_promotion, _L2_PROMOTIONS),
            _code("fill", fill, _FILLS),
        )

        # The elements in one step along the last dimension.
        self._group = interleave // self._dtype.itemsize if interleave else 1
        self._shape = self._whole_shape() if shape is None else integers("TensorMap's shape", shape)
        self._check_shape()
        rank = len(self._shape)
        row_major = [self._group * math.prod(self._shape[i + 1 :]) for i in range(rank)]
        self._strides = self._per_dimension("strides", row_major if strides is None else strides)
        self._offset = integer("TensorMap's offset", offset)
        self._box = self._per_dimension("box", box)
        self._steps = self._per_dimension(
            "element_strides", [1] * rank if element_strides is None else element_strides
        )
        self._check_interleave()
        self._check_layout()
        self._check_box()

        size = self._dtype.itemsize
        byte_strides = [stride * size for stride in self._strides[:-1]]
        columns = (self._shape, byte_strides, self._box, self._steps)
        # The stored form: see "Program format" in docs/architecture.md.
        self._words = (
            *(self._offset * size, data_type, rank, *modes),
            *(value for column in columns for value in reversed(column)),
        )

    def __repr__(self) -> str:
        return f"TensorMap({self._buffer}, box={self._box})"

    def _whole_shape(self) -> tuple[int, ...]:
        buffer = self._buffer
        if buffer.size == 0 or buffer.ndim == 0:
            return buffer.shape
        outer = buffer.shape[:-1]
        columns, rest = divmod(buffer.nbytes, math.prod(outer) * self._dtype.itemsize)
        _require(not rest, f"dtype {self._dtype} does not divide the rows of {buffer}; pass shape")
        if self._interleave is None:
            return (*outer, columns)
        _require(
            columns == self._group,
            f"interleave is {self._interleave}, so the last dimension of {buffer} must be one "
            f"group of {self._group} elements; reshape it, or pass shape",
        )
        return outer

    def _per_dimension(self, argument: str, values: object) -> tuple[int, ...]:
        result = integers(f"TensorMap's {argument}", values)
        _require(
            len(result) == len(self._shape),
            f"{argument} is {result}; give one entry for each dimension of {self._shape}",
        )
        return result

    def _check_shape(self) -> None:
        shape = self._shape
        _require(1 <= len(shape) <= 5, f"shape is {shape}, but TMA takes ranks 1 to 5; reshape it")
        _require(
            min(shape) >= 1,
            f"shape is {shape}, but TMA takes no empty tensor; handle that case before the kernel",
        )
        _require(max(shape) <= 2**32, f"shape is {shape}, but a side is at most 2**32; split it")

    def _check_interleave(self) -> None:
        _require(
            self._interleave is None or len(self._shape) >= 3,
            f"interleave needs rank 3 or more, but shape is {self._shape}; add a dimension",
        )
        _require(
            self._interleave != 32 or self._swizzle == 32,
            f"swizzle is {self._swizzle}, but interleave=32 needs swizzle=32",
        )

    def _check_layout(self) -> None:
        size, strides = self._dtype.itemsize, self._strides
        alignment = 32 if self._interleave == 32 else 16
        multiple = f"a multiple of {alignment} bytes ({alignment // size} {self._dtype} elements)"
        _require(
            strides[-1] == self._group, f"strides is {strides}, but the last must be {self._group}"
        )
        for axis, stride in enumerate(strides[:-1]):
            subject = f"strides[{axis}] of shape {self._shape} is {stride * size} bytes"
            _require(0 <= stride * size < 2**40, f"{subject}, but must be from 0 to below 2**40")
            _require(
                stride * size % alignment == 0,
                f"{subject}, but must be {multiple}; pad the last dimension",
            )
        _require(
            self._offset >= 0 and self._offset * size % alignment == 0,
            f"offset is {self._offset}, but must be 0 or more, and {multiple}",
        )
        last = sum((side - 1) * stride for side, stride in zip(self._shape, strides, strict=True))
        end = (self._offset + last + self._group) * size
        _require(
            end <= self._buffer.nbytes,
            f"shape {self._shape}, strides {strides} and offset {self._offset} reach byte {end}, "
            f"but {self._buffer} has {self._buffer.nbytes}; describe less of it",
        )

    def _check_box(self) -> None:
        box, size = self._box, self._dtype.itemsize
        _require(
            all(1 <= side <= 256 for side in box),
            f"box is {box}, but each side must be from 1 to 256; use several copies",
        )
        _require(
            all(1 <= step <= 8 for step in self._steps),
            f"element_strides is {self._steps}, but each must be from 1 to 8",
        )
        row = f"box has rows of {box[-1]} {self._dtype} elements, or {box[-1] * size} bytes"
        _require(
            box[-1] * size % 16 == 0,
            f"{row}, but they must be a multiple of 16 bytes ({16 // size} elements)",
        )
        if self._interleave is None and self._swizzle:
            _require(
                box[-1] * size <= self._swizzle,
                f"{row}, but with swizzle={self._swizzle} they must fit the swizzle span; "
                f"use at most {self._swizzle // size} elements, and several copies",
            )
        moved = size * math.prod(side // step for side, step in zip(box, self._steps, strict=True))
        _require(
            moved <= _MAX_BOX_BYTES,
            f"box {box} is {moved} bytes, but shared memory holds {_MAX_BOX_BYTES}; shrink it",
        )


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(f"TensorMap's {complaint}")


def _code(argument: str, value: object, codes: Mapping[Any, int]) -> int:
    _require(value in list(codes), f"{argument} is {value!r}; use one of {list(codes)}")
    return codes[value]


def _data_type(dtype: np.dtype[Any], fill: str, float32_as: str | None) -> int:
    _require(
        dtype.itemsize <= 8 and Buffer(8, dtype).nbytes == 8 * dtype.itemsize,
        f"elements are {dtype}, but TMA moves elements of 1, 2, 4 or 8 bytes; "
        f"pass dtype='{'float64' if dtype.itemsize > 8 else 'uint8'}'",
    )
    _require(
        fill != "nan" or (dtype.name in _DATA_TYPES and jax.dtypes.issubdtype(dtype, np.floating)),
        f"fill is 'nan', which needs floats of 16 bits or more, not {dtype}; use fill='zero'",
    )
    if dtype == np.float32:
        return _code("float32_as", float32_as, _FLOAT32_AS)
    _require(float32_as is None, f"float32_as needs float32 elements, not {dtype}; leave it out")
    # A copy keeps the bits, so a type that the driver lacks travels as an unsigned integer.
    return _DATA_TYPES.get(dtype.name, _UNSIGNED_OF_SIZE[dtype.itemsize])
