"""Block-scaled e4m3 arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.coercion import as_arrays
from jax_ext._base.numerics import ceil_div
from jax_ext._gemm.groups import RowGroups

BLOCK = 128

type Block = Sequence[int]

E4M3 = np.dtype(jnp.float8_e4m3fn)
OF_ROWS, OF_WEIGHTS = (1, BLOCK), (BLOCK, BLOCK)


class Scaled(NamedTuple):
    """An element stands for its value times its block's scale."""

    values: Any
    scales: Any

    def swapped(self) -> Self:
        """The transpose of weights."""
        return type(self)(self.values.mT, self.scales.mT)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """Weights that are quantised ahead of their uses. Only `quantize_weights` makes them.

    Attributes:
      master: The array that they came from. In a gradient, this is the part that counts.
      straight: Its values and scales, in blocks of 128x128.
      transposed: The same with the last two dimensions swapped.
      sides: Those two dimensions, as they were quantised.
    """

    master: Any
    straight: Any
    transposed: Any
    sides: tuple[int, ...] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """Tokens that `moe.dispatch` has quantised. `moe.experts` takes them as its x.

    Attributes:
      master: The floats that they stand for, which `jit` computes only if they are used. Gradients
        pass through this part alone.
      values: In e4m3.
      scales: In float32, one for 128 values of a row.
    """

    master: Any
    values: Any
    scales: Any


class Forms(NamedTuple):
    """What a layer was given of its weights or tokens. Any of these may be None."""

    master: Any
    straight: Any = None
    transposed: Any = None

    @property
    def is_quantized(self) -> bool:
        return bool(self.straight or self.transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the master, whether or not there is one."""
        shape = jax.tree.leaves(self)[0].shape
        is_swapped = self.master is None and not self.straight
        return (*shape[:-2], *shape[:-3:-1]) if is_swapped else shape


class Rows(NamedTuple):
    """The rows of a layer's products."""

    groups: RowGroups = ()
    choices: Any = None  # Of experts: for each row, which of the tokens' choices it is.
    per_token: int = 0  # The choices, if the rows are not all of them. Nothing then lies by choice.

    @property
    def kept_at(self) -> Any:
        """Where each row's pre-activations lie, or None for the row itself."""
        return None if self.per_token else self.choices


def scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], *map(ceil_div, shape[-2:], block[-len(shape) :]))


def checked_pair(operation: str, argument: str, pair: Any, block: Block) -> Scaled:
    subject, fix = f"{operation}'s {argument}", f"use fp8.quantize({argument}, {block})"
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{subject} is not a pair of values and scales; {fix}")
    named = {f"{argument}[{at}]": part for at, part in enumerate(pair)}
    values, scales = map(jnp.asarray, as_arrays(operation, **named))
    if (values.dtype, scales.dtype) != (E4M3, np.float32):
        raise TypeError(
            f"{subject} has {values.dtype} values and {scales.dtype} scales, but they must be "
            f"{E4M3} and float32; convert them, or {fix}"
        )
    if block == OF_WEIGHTS and values.ndim < 2:
        raise TypeError(f"{subject} has values of shape {values.shape}; pass a matrix")
    if scales.shape != (wanted := scales_shape(values.shape, block)):
        raise TypeError(
            f"{subject} has values of shape {values.shape}, which need scales of shape {wanted}, "
            f"not {scales.shape}; {fix}"
        )
    return Scaled(values, scales)
