"""Turns a convolution's window into the corners that an im2col tensor map holds."""

from collections.abc import Sequence

import numpy as np

from jax_ext._base.coercion import integers
from jax_ext._kernel.tma_tensor import check_steps, require

# The bits of a corner, and of a load's offset, by the tensor's rank.
_BITS = {3: 16, 4: 8, 5: 5}


class Window:
    """Slides over the spatial dimensions of `shape`. `TensorMap.im2col` explains the arguments.

    Its first element starts at `lower`, and goes no further than the last pixel plus `upper`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        window: int | Sequence[int],
        strides: int | Sequence[int] | None,
        padding: Sequence[tuple[int, int]] | None,
        dilation: int | Sequence[int] | None,
    ) -> None:
        self._shape = shape
        ones = (1,) * (len(shape) - 2)
        self._sides = self._positive("window", window)
        self.strides = ones if strides is None else self._positive("window_strides", strides)
        check_steps("window_strides", self.strides)
        self._dilation = ones if dilation is None else self._positive("window_dilation", dilation)
        self._padding = ((0, 0),) * len(ones) if padding is None else self._pairs(padding)
        self.lower, self.upper = zip(*map(self._corners, range(len(ones))), strict=True)

    def _positive(self, argument: str, values: object) -> tuple[int, ...]:
        result = integers(f"TensorMap's {argument}", values)
        require(
            len(result) == len(self._shape) - 2 and min(result) >= 1,
            f"{argument} is {result}; give one positive entry for each spatial dimension of "
            f"{self._shape}, which are all but the first and the last",
        )
        return result

    def _pairs(self, padding: object) -> tuple[tuple[int, ...], ...]:
        entries = np.array(padding, object)
        require(
            entries.shape == (len(self._sides), 2),
            f"padding is {padding!r}; give one (low, high) pair for each spatial dimension of "
            f"{self._shape}, as jax.lax.padtype_to_pads does for a name such as 'SAME'",
        )
        return tuple(integers("TensorMap's padding", pair) for pair in entries)

    def _corners(self, axis: int) -> tuple[int, int]:
        rank, size = len(self._shape), self._shape[axis + 1]
        offsets, limit = 2 ** _BITS[rank], 2 ** (_BITS[rank] - 1)
        low, high = self._padding[axis]
        span = (self._sides[axis] - 1) * self._dilation[axis] + 1
        window = f"window[{axis}] spans {span} pixels with its dilation"
        require(
            span <= offsets,
            f"{window}, but at rank {rank} a load's offsets cover {offsets}; "
            "split the window among several maps",
        )
        require(
            span <= low + size + high,
            f"{window}, but that side of {self._shape} has {low + size + high} with its padding; "
            "pad it more, or handle the empty result before the kernel",
        )
        require(
            max(size, low + size + high) < 2**31,
            f"shape is {self._shape}, but coordinates have 32 bits, so a spatial side must be "
            "below 2**31 with its padding; split it",
        )
        for end, value, least in [("low", low, 1 - limit), ("high", high, span - 1 - limit)]:
            most = least + offsets - 1
            require(
                least <= value <= most,
                f"padding[{axis}] is {(low, high)}, but at rank {rank}, for a window that spans "
                f"{span}, its {end} end must be from {least} to {most}; pad or slice the array",
            )
        return -low, high - (span - 1)
