"""What the benchmarks in JAX share: their start, their inputs, kernel times and verdicts."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._testing import timer
from jax_ext._testing.processes import say

type Inputs = Sequence[jax.Array]

TOLERANCE = 1e-2  # In norm.
# So much more than the L2 cache that whatever stays there, under any policy, hardly helps.
_ROTATED_BYTES = 1 << 30


def start() -> None:
    """Prints what is being measured on, and forbids fallbacks."""
    if jax.default_backend() != "gpu":
        sys.exit("The benchmarks need a Hopper GPU.")
    os.environ["JAX_EXT_STRICT"] = "1"
    say(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")


def start_beside_torch() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs room too.
    start()


def start_parts(description: str | None, parts: Sequence[str]) -> Sequence[str]:
    """Starts, and gives the parts that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {parts}")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"{unknown} is not among {parts}")
    start_beside_torch()
    return chosen


def random_inputs(
    shapes: Sequence[tuple[int, ...]], dtype: str = "bfloat16", most: int = 8
) -> list[Inputs]:
    """Sets of normal random arrays. Zeros would run faster, as they draw less power."""
    keys = iter(jax.random.split(jax.random.key(0), most * len(shapes)))
    sets: list[Inputs] = []
    while len(sets) < most and sum(x.nbytes for xs in sets for x in xs) < _ROTATED_BYTES:
        sets.append([jax.random.normal(next(keys), shape, dtype) for shape in shapes])
    return sets


@jax.jit
def distance(got: jax.Array, want: jax.Array) -> jax.Array:
    """In norm, as a share of `want`'s."""
    return jnp.linalg.norm(jnp.float32(got) - want) / jnp.linalg.norm(jnp.float32(want))


def kernel_times(
    functions: Mapping[str, Callable[..., Any]],
    sets: Sequence[Inputs],
    like: str | None = None,
    but: str | None = None,
    rounds: int = 5,
) -> dict[str, float]:
    """Microseconds a call. All results `but` one must first be close to that of `like`."""
    programs = {
        name: jax.jit(lambda sets, f=f: [f(*inputs) for inputs in sets])
        for name, f in functions.items()
    }
    if like:
        want = programs[like](sets)[0]
        for name in (name for name in programs if name != but):
            error = distance(programs[name](sets)[0], want)
            assert error < TOLERANCE, f"{name} is off by {error}"
    return timer.medians(programs, functools.partial(timer.cupti, sets=sets), rounds)


def at_least(ratio: float, target: float | None) -> str:
    if target is None:
        return f"{ratio:.3f}"
    return f"{ratio:.3f} (target {target}, {'met' if ratio >= target else 'MISSED'})"


def report(
    label: str, times: dict[str, float], targets: Mapping[str, float | None], flops: int = 0
) -> None:
    """Prints our time beside each peer's. `targets` has the least speed relative to some."""
    ours = times.pop("ours")
    rate = f" {flops / ours / 1e6:.0f} TFLOP/s" if flops else ""
    peers = (
        f"{name} {us:.1f} us, speed over it {at_least(us / ours, targets.get(name))}"
        for name, us in times.items()
    )
    print(f"{label}: ours {ours:.1f} us{rate} |", " | ".join(peers), flush=True)


def below(figure: float, target: float, unit: str = "") -> str:
    return f"(target {target}{unit}, {'met' if figure < target else 'MISSED'})"
