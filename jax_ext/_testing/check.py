"""A check, and the usual kind: a function of one rank's arrays beside NumPy's result for all."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

import jax_ext

type Inputs = Callable[[np.random.Generator], Sequence[np.ndarray]]

AXIS = "x"
BF16 = np.dtype(jnp.bfloat16)
# With new inputs each time, so that what an earlier one left behind is wrong.
_RUNS, _CALLS_IN_A_RUN = 2, 4


class Wrong(Exception):
    """The check ran to its end, so others can follow."""


class NotChecked(Exception):
    pass


class Needs(enum.Enum):
    DEVICE = enum.auto()
    PEERS = enum.auto()
    PEER_MEMORY = enum.auto()  # Peers on the same host.
    FUSION = enum.auto()  # Within a host, those and that lowering can tell.
    GIN = enum.auto()  # Across hosts, NCCL's GPU-initiated networking.


class Check(NamedTuple):
    names: tuple[str, ...]  # The public names that it exercises. It is listed under the first.
    label: str
    needs: Needs
    # Compiles kernels, on any thread and without the other processes. Calling the result checks.
    prepare: Callable[[Mesh], Callable[[], None]]

    @property
    def title(self) -> str:
        return f"{self.names[0]} ({self.label})"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The arrays of `inputs` and `expect` have the ranks along their first axis."""

    function: Callable[..., Any]
    inputs: Inputs
    expect: Callable[..., Any]  # It gets floats as float32, and its results are rounded.
    tolerance: float = 0
    # As `expect`, with every term positive. Rounded terms leave their errors where they cancel.
    magnitudes: Callable[..., Any] | None = None
    symmetric: bool = False
    donate: tuple[int, ...] = ()
    why_not_checked: Callable[[Any], str | None] = lambda results: None

    def __call__(self, mesh: Mesh) -> Callable[[], None]:
        mapped = jax.shard_map(self.function, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))
        # Sharing that work needs the same names in all processes' programs, and ours race.
        options = {"xla_gpu_shard_autotuning": False}
        program = jax.jit(mapped, donate_argnums=self.donate, compiler_options=options)
        joined = map(np.concatenate, self.inputs(np.random.default_rng(0)))
        program.lower(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split(mesh)) for x in joined)
        )

        def run(seed: int) -> tuple[Any, Any]:
            inputs = self.inputs(np.random.default_rng(seed))
            operands = [on_ranks(mesh, x) for x in inputs]
            if self.symmetric:
                operands = [jax_ext.symmetric.put(x) for x in operands]
            return jax.block_until_ready(program(*operands)), inputs

        def check() -> None:
            # A process that left at its first wrong result would strand the others.
            for got, inputs in [run(seed) for seed in range(_RUNS)]:
                if reason := self.why_not_checked(got):
                    raise NotChecked(reason)
                wide = [
                    np.float32(x) if jnp.issubdtype(x.dtype, np.floating) else x for x in inputs
                ]
                magnitudes = self.magnitudes and self.magnitudes(*wide)
                compare(got, self.expect(*wide), self.tolerance, magnitudes)

        return check

    def back_to_back(self) -> "Comparison":
        """Several calls in one program, with no rendezvous to keep the ranks in step."""

        def stacked(calls: Sequence[Any]) -> Any:
            return jax.tree.map(lambda *arrays: np.stack(arrays, 1), *calls)

        def for_each_call(expect: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *xs: stacked([expect(*(x[:, at] for x in xs)) for at in calls])

        calls = range(_CALLS_IN_A_RUN)
        return dataclasses.replace(
            self,
            function=lambda *xs: lax.map(lambda call: self.function(*call), xs),
            inputs=lambda random: stacked([self.inputs(random) for _ in calls]),
            expect=for_each_call(self.expect),
            magnitudes=self.magnitudes and for_each_call(self.magnitudes),
        )


def split(mesh: Mesh) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, P(AXIS))


def on_ranks(mesh: Mesh, stacked: np.ndarray) -> jax.Array:
    joined = np.concatenate(stacked)
    return jax.make_array_from_callback(joined.shape, split(mesh), joined.__getitem__, joined.dtype)


def compare(got: Any, want: Any, tolerance: float = 0, magnitudes: Any = None) -> None:
    """Checks this process's shards.

    An error may be `tolerance` of the magnitude, by default the value's, and of their mean.
    """
    trees = got, want, want if magnitudes is None else magnitudes
    for number, (result, *stacked) in enumerate(zip(*map(jax.tree.leaves, trees), strict=True)):
        joined, sizes = (np.concatenate(x).astype(result.dtype) for x in stacked)
        if joined.shape != result.shape:
            raise Wrong(f"result {number} has shape {result.shape}, not {joined.shape}")
        for shard in result.addressable_shards:
            a, b = (np.asarray(x).astype(np.float32) for x in (shard.data, joined[shard.index]))
            size = abs(np.float32(sizes[shard.index]))
            wrong = ~(abs(a - b) <= tolerance * (size + size.mean()))  # NaN is wrong too.
            if wrong.any():
                first = tuple(np.argwhere(wrong)[0].tolist())
                raise Wrong(
                    f"result {number} on {shard.device} has {wrong.sum()} of {wrong.size} values "
                    f"wrong: at {first} it is {a[first]}, not {b[first]}"
                )


def whole_operands(
    ranks: int, *shapes: Sequence[int], dtype: DTypeLike = BF16, limit: int = 1
) -> Inputs:
    """Their sums and products are exact in float32, in any order."""
    return lambda random: [
        random.integers(-limit, limit + 1, (ranks, *shape), np.int16).astype(dtype)
        for shape in shapes
    ]


def gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of the float operands, which come first. Takes the result's cotangent last."""

    def backward(*arrays: jax.Array) -> Any:
        count = sum(jnp.issubdtype(x.dtype, np.floating) for x in arrays[:-1])
        floats, indices, g = arrays[:count], arrays[count:-1], arrays[-1]
        return jax.vjp(lambda *xs: function(*xs, *indices), *floats)[1](g)

    return backward


def ring(size: int) -> list[tuple[int, int]]:
    return [(rank, (rank + 1) % size) for rank in range(size)]


def on_each(ranks: int, array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, (ranks, *array.shape))


def rounded(x: np.ndarray) -> np.ndarray:
    return x.astype(BF16).astype(np.float32)
