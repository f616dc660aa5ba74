"""TMA descriptors, with the driver's rules checked while tracing."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from jax.typing import DTypeLike

from jax_ext._base.coercion import integers
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.tma_tensor import Tensor, check_steps, require
from jax_ext._kernel.tma_window import Window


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
        tensor = Tensor(
            buffer,
            lowest_rank=1,
            shape=shape,
            strides=strides,
            offset=offset,
            dtype=dtype,
            interleave=interleave,
            swizzle=swizzle,
            l2_promotion=l2_promotion,
            fill=fill,
            float32_as=float32_as,
        )
        box = tensor.per_dimension("box", box)
        steps = tensor.per_dimension(
            "element_strides", [1] * len(box) if element_strides is None else element_strides
        )
        require(
            all(1 <= side <= 256 for side in box),
            f"box is {box}, but each side must be from 1 to 256; use several copies",
        )
        check_steps("element_strides", steps)
        tensor.check_tile(box, math.prod(n // step for n, step in zip(box, steps, strict=True)))
        self._buffer, self._box, self._is_im2col = buffer, box, False
        self._words = tensor.words(box, steps)

    @classmethod
    def im2col(
        cls,
        buffer: Buffer,
        box: Sequence[int],
        *,
        window: int | Sequence[int],
        window_strides: int | Sequence[int] | None = None,
        padding: Sequence[tuple[int, int]] | None = None,
        window_dilation: int | Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int = 0,
        dtype: DTypeLike | None = None,
        swizzle: Literal[32, 64, 128] | None = None,
        l2_promotion: Literal[64, 128, 256] | None = None,
        fill: Literal["zero", "nan"] = "zero",
        float32_as: Literal["ftz", "tf32", "tf32_ftz"] | None = None,
    ) -> Self:
        """A map for `tma_load_im2col`, which gathers a convolution's patches.

        The tensor is (N, W, C), (N, H, W, C) or (N, D, H, W, C). A load takes the same pixel of
        the window at successive positions, which are in the order of the convolution's result.
        The window's arguments have one entry for each spatial dimension, and mean what they do
        in `jax.lax`. The arguments from `shape` on are those of `TensorMap`.

        Args:
          buffer: What the map describes.
          box: The pixels and the channels of one load, which is the shape of its tile.
          window: The window's shape.
          window_strides: The distance between its positions. The default is 1.
          padding: A (low, high) pair a dimension, which may be negative. The default is none.
          window_dilation: The distance between the window's pixels. The default is 1.
        """
        tensor = Tensor(
            buffer,
            lowest_rank=3,
            shape=shape,
            strides=strides,
            offset=offset,
            dtype=dtype,
            interleave=None,
            swizzle=swizzle,
            l2_promotion=l2_promotion,
            fill=fill,
            float32_as=float32_as,
        )
        box = integers("TensorMap's box", box)
        require(len(box) == 2, f"box is {box}; for im2col give (pixels, channels)")
        require(
            1 <= box[0] <= 1024 and 1 <= box[1] <= 256,
            f"box is {box}, but a load takes 1 to 1024 pixels of 1 to 256 channels; "
            "use several copies",
        )
        tensor.check_tile(box, math.prod(box))
        sliding = Window(tensor.shape, window, window_strides, padding, window_dilation)
        self = cls.__new__(cls)
        self._buffer, self._box, self._is_im2col = buffer, box, True
        self._words = tensor.words(box, (1, *sliding.strides, 1), sliding.lower, sliding.upper)
        return self

    def __repr__(self) -> str:
        return f"TensorMap{'.im2col' * self._is_im2col}({self._buffer}, box={self._box})"
