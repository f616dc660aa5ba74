"""The record of an operation, which `selftest`, `bench`, the benchmarks and the tests share."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_ext._testing.check import AXIS, BF16, Check, Comparison, Needs, whole_operands

type Size = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str  # The public one.
    needs: Needs
    ours: Callable[..., Any]  # Of one rank's operands, with its peers along AXIS.
    plain: Callable[..., Any]  # The same in plain JAX: what `ours` is timed beside.
    baseline: str  # `plain` in words.
    expect: Callable[..., Any]  # The same in NumPy, for all ranks at once: see Comparison.
    shapes: Callable[..., Sequence[Size]]  # Of one rank's random operands, from a size's numbers.
    checked: Mapping[str, Size]  # The sizes for `selftest`, by their labels.
    timed: Mapping[str, Size]  # For `bench`.
    timed_gradients: Collection[Size] = ()
    flops: Callable[..., int] = lambda *size: 0
    # Checks draw whole numbers of this type and size.
    dtype: DTypeLike = BF16
    limit: int = 1
    tolerance: float = 0
    magnitudes: Callable[..., Any] | None = None
    variants: Mapping[str, Comparison] = dataclasses.field(default_factory=dict)  # More checks.
    # From the random operands to all of them, where there are also scales or indices.
    complete_checked: Callable[[Any, np.random.Generator], Any] = lambda operands, random: operands
    complete_timed: Callable[[Any, jax.Array], Any] = lambda operands, key: operands

    def checks(self, ranks: int) -> Iterator[Check]:
        def at(size: Size) -> Comparison:
            draw = whole_operands(ranks, *self.shapes(*size), dtype=self.dtype, limit=self.limit)
            return Comparison(
                self.ours,
                lambda random: self.complete_checked(draw(random), random),
                self.expect,
                self.tolerance,
                self.magnitudes,
            )

        sized = {label: at(size) for label, size in self.checked.items()}
        for label, comparison in {**sized, **self.variants}.items():
            prepare = comparison if self.needs == Needs.DEVICE else comparison.back_to_back()
            yield Check((self.name,), label, self.needs, prepare)

    def timed_inputs(self, size: Size, key: jax.Array) -> list[jax.Array]:
        """Normal random numbers. Zeros would run faster, as they draw less power."""
        operands = [
            jax.random.normal(jax.random.fold_in(key, at), shape, BF16)
            for at, shape in enumerate(self.shapes(*size))
        ]
        return self.complete_timed(operands, key)

    def least_bytes(self, size: Size, ranks: int = 1) -> int:
        """Of one rank's operands and results."""

        def arrays() -> Any:
            operands = self.timed_inputs(size, jax.random.key(0))
            return operands, self.plain(*operands)

        types = jax.make_jaxpr(arrays, axis_env=[(AXIS, ranks)])().out_avals
        return sum(x.size * x.dtype.itemsize for x in types)


def by_sides(*sizes: Size) -> dict[str, Size]:
    return {"x".join(map(str, size)): size for size in sizes}


def gemm_flops(m: int, n: int, k: int, *_: int) -> int:
    return 2 * m * n * k
