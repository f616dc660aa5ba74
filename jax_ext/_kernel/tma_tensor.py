"""What every kind of tensor map says of its tensor, with the driver's rules for that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_ext._base.coercion import integer, integers
from jax_ext._kernel.buffer import Buffer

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


class Tensor:
    """A view of a buffer, and how TMA moves its elements. `TensorMap` explains the arguments."""

    def __init__(
        self,
        buffer: Buffer,
        *,
        lowest_rank: int,
        shape: int | Sequence[int] | None,
        strides: int | Sequence[int] | None,
        offset: int,
        dtype: DTypeLike | None,
        interleave: int | None,
        swizzle: int | None,
        l2_promotion: int | None,
        fill: str,
        float32_as: str | None,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"TensorMap's buffer is a {type(buffer).__name__}; pass a jax_ext.Buffer, "
                "such as an argument of the function that @jax_ext.kernel decorates"
            )
        self.buffer = buffer
        self.dtype = buffer.dtype if dtype is None else np.dtype(dtype)
        self.interleave, self.swizzle = interleave, swizzle
        self._data_type = _data_type(self.dtype, fill, float32_as)
        self._modes = (
            _code("interleave", interleave, _INTERLEAVES),
            _code("swizzle", swizzle, _SWIZZLES),
            _code("l2_promotion", l2_promotion, _L2_PROMOTIONS),
            _code("fill", fill, _FILLS),
        )

        # The elements in one step along the last dimension.
        self._group = interleave // self.dtype.itemsize if interleave else 1
        self.shape = self._whole_shape() if shape is None else integers("TensorMap's shape", shape)
        self._check_shape(lowest_rank)
        rank = len(self.shape)
        row_major = [self._group * math.prod(self.shape[i + 1 :]) for i in range(rank)]
        self._strides = self.per_dimension("strides", row_major if strides is None else strides)
        self._offset = integer("TensorMap's offset", offset)
        self._check_interleave()
        self._check_layout()

    def words(self, *columns: Sequence[int]) -> tuple[int, ...]:
        """The stored form, ending in `columns`: see docs/design/program-format.md."""
        size = self.dtype.itemsize
        byte_strides = [stride * size for stride in self._strides[:-1]]
        columns = (self.shape, byte_strides, *columns)
        return (
            *(self._offset * size, self._data_type, len(self.shape), *self._modes),
            *(value for column in columns for value in reversed(column)),
        )

    def per_dimension(self, argument: str, values: object) -> tuple[int, ...]:
        result = integers(f"TensorMap's {argument}", values)
        require(
            len(result) == len(self.shape),
            f"{argument} is {result}; give one entry for each dimension of {self.shape}",
        )
        return result

    def check_tile(self, box: tuple[int, ...], elements: int) -> None:
        """The rules for shared memory, where a copy of `box` puts that many elements."""
        size = self.dtype.itemsize
        row = f"box has rows of {box[-1]} {self.dtype} elements, or {box[-1] * size} bytes"
        require(
            box[-1] * size % 16 == 0,
            f"{row}, but they must be a multiple of 16 bytes ({16 // size} elements)",
        )
        if self.interleave is None and self.swizzle:
            require(
                box[-1] * size <= self.swizzle,
                f"{row}, but with swizzle={self.swizzle} they must fit the swizzle span; "
                f"use at most {self.swizzle // size} elements, and several copies",
            )
        moved = size * elements
        require(
            moved <= _MAX_BOX_BYTES,
            f"box {box} is {moved} bytes, but shared memory holds {_MAX_BOX_BYTES}; shrink it",
        )

    def _whole_shape(self) -> tuple[int, ...]:
        buffer = self.buffer
        if buffer.size == 0 or buffer.ndim == 0:
            return buffer.shape
        outer = buffer.shape[:-1]
        columns, rest = divmod(buffer.nbytes, math.prod(outer) * self.dtype.itemsize)
        require(not rest, f"dtype {self.dtype} does not divide the rows of {buffer}; pass shape")
        if self.interleave is None:
            return (*outer, columns)
        require(
            columns == self._group,
            f"interleave is {self.interleave}, so the last dimension of {buffer} must be one "
            f"group of {self._group} elements; reshape it, or pass shape",
        )
        return outer

    def _check_shape(self, lowest_rank: int) -> None:
        shape = self.shape
        require(
            lowest_rank <= len(shape) <= 5,
            f"shape is {shape}, but this kind of map takes ranks {lowest_rank} to 5; reshape it",
        )
        require(
            min(shape) >= 1,
            f"shape is {shape}, but TMA takes no empty tensor; handle that case before the kernel",
        )
        require(max(shape) <= 2**32, f"shape is {shape}, but a side is at most 2**32; split it")

    def _check_interleave(self) -> None:
        require(
            self.interleave is None or len(self.shape) >= 3,
            f"interleave needs rank 3 or more, but shape is {self.shape}; add a dimension",
        )
        require(
            self.interleave != 32 or self.swizzle == 32,
            f"swizzle is {self.swizzle}, but interleave=32 needs swizzle=32",
        )

    def _check_layout(self) -> None:
        size, strides = self.dtype.itemsize, self._strides
        alignment = 32 if self.interleave == 32 else 16
        multiple = f"a multiple of {alignment} bytes ({alignment // size} {self.dtype} elements)"
        require(
            strides[-1] == self._group, f"strides is {strides}, but the last must be {self._group}"
        )
        for axis, stride in enumerate(strides[:-1]):
            subject = f"strides[{axis}] of shape {self.shape} is {stride * size} bytes"
            require(0 <= stride * size < 2**40, f"{subject}, but must be from 0 to below 2**40")
            require(
                stride * size % alignment == 0,
                f"{subject}, but must be {multiple}; pad the last dimension",
            )
        require(
            self._offset >= 0 and self._offset * size % alignment == 0,
            f"offset is {self._offset}, but must be 0 or more, and {multiple}",
        )
        last = sum((side - 1) * stride for side, stride in zip(self.shape, strides, strict=True))
        end = (self._offset + last + self._group) * size
        require(
            end <= self.buffer.nbytes,
            f"shape {self.shape}, strides {strides} and offset {self._offset} reach byte {end}, "
            f"but {self.buffer} has {self.buffer.nbytes}; describe less of it",
        )


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(f"TensorMap's {complaint}")


def check_steps(argument: str, steps: tuple[int, ...]) -> None:
    require(
        all(1 <= step <= 8 for step in steps),
        f"{argument} is {steps}, but each must be from 1 to 8; "
        "for longer steps, pass a view with larger strides",
    )


def _code(argument: str, value: object, codes: Mapping[Any, int]) -> int:
    require(value in list(codes), f"{argument} is {value!r}; use one of {list(codes)}")
    return codes[value]


def _data_type(dtype: np.dtype[Any], fill: str, float32_as: str | None) -> int:
    require(
        dtype.itemsize <= 8 and Buffer(8, dtype).nbytes == 8 * dtype.itemsize,
        f"elements are {dtype}, but TMA moves elements of 1, 2, 4 or 8 bytes; "
        f"pass dtype='{'float64' if dtype.itemsize > 8 else 'uint8'}'",
    )
    require(
        fill != "nan" or (dtype.name in _DATA_TYPES and jax.dtypes.issubdtype(dtype, np.floating)),
        f"fill is 'nan', which needs floats of 16 bits or more, not {dtype}; use fill='zero'",
    )
    if dtype == np.float32:
        return _code("float32_as", float32_as, _FLOAT32_AS)
    require(float32_as is None, f"float32_as needs float32 elements, not {dtype}; leave it out")
    # A copy keeps the bits, so a type that the driver lacks travels as an unsigned integer.
    return _DATA_TYPES.get(dtype.name, _UNSIGNED_OF_SIZE[dtype.itemsize])
