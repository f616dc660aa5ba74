"""jax_ext.ragged_dot and its gradients beside PyTorch, Pallas, tokamax and XLA, in bfloat16."""

import argparse
import collections
import itertools
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grouped_peers
import harness
import jax
import jax.numpy as jnp
import numpy as np
import torch
from grouped_peers import Pass

from jax_ext._testing import cases, timer

CASE = cases.for_team(1)["ragged_dot"]


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    groups: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def operands(self) -> list[tuple[int, ...]]:
        """x, w and dy."""
        return [*CASE.shapes(*self), (self.m, self.n)]


TUNED_ON = [
    Shape(8192, 14336, 4096, 8),
    Shape(131072, 1536, 2048, 128),
    Shape(131072, 2048, 768, 128),
    Shape(512, 1536, 2048, 128),
    Shape(16384, 4096, 14336, 8),
]
HELD_OUT = [
    Shape(65536, 4096, 7168, 32),
    Shape(32768, 2880, 2880, 32),
    Shape(24576, 1408, 2048, 64),
    Shape(32768, 2048, 1024, 64),
]
ROUTINGS = ("equal", "uniform", "skewed")

EACH_TARGET, MEAN_TARGET, BANDWIDTH_TARGET = 1.0, 1.08, 0.92
# XLA makes a masked copy of the rows for each group.
XLA_MOST_BYTES = 8 << 30


def as_tensor(x: Any) -> torch.Tensor:
    return torch.from_dlpack(jax.block_until_ready(x))


def relative_error(got: Any, want: torch.Tensor) -> float:
    error = (as_tensor(got) - want).norm(dtype=torch.float32) / want.norm(dtype=torch.float32)
    return float(error)


def in_turn(function: Callable[..., Any], sets: Sequence[Any], *rest: Any) -> Callable[[int], Any]:
    """The calls of a burst take different sets of inputs, so that L2 does not hold them."""
    return lambda turn: function(*sets[turn % len(sets)], *rest)


def profiled(calls: dict[str, Callable[[int], Any]]) -> dict[str, float]:
    return timer.medians(calls, timer.torch_profiler, rounds=3)


def group_sizes(routing: str, shape: Shape) -> np.ndarray:
    """Equal, or from rows that each pick a group: any alike, or the r-th with odds of 1 / r."""
    if routing == "equal":
        return np.diff(np.arange(shape.groups + 1) * shape.m // shape.groups).astype(np.int32)
    rng = np.random.default_rng(0)
    odds = (1.0 + rng.permutation(shape.groups)) ** (-1 if routing == "skewed" else 0)
    return rng.multinomial(shape.m, odds / odds.sum()).astype(np.int32)


def jax_implementations(shape: Shape) -> dict[str, dict[str, Pass]]:
    found = {"ours": grouped_peers.differentiated(CASE.ours)}
    found |= {f"Pallas {s}": grouped_peers.with_pallas(*s) for s in grouped_peers.PALLAS_SETTINGS}
    if tokamax := grouped_peers.with_tokamax():
        found["tokamax"] = tokamax
    if 2 * shape.groups * shape.m * (shape.n + shape.k) <= XLA_MOST_BYTES:
        found["XLA"] = grouped_peers.differentiated(CASE.plain)
    return found


def compile_all(shape: Shape) -> dict[tuple[str, str], Any]:
    """By implementation and pass. A peer that refuses the shape is left out."""

    def build(name: str, function: Pass) -> Any:
        arrays = (jax.ShapeDtypeStruct(s, "bfloat16") for s in shape.operands)
        try:
            return jax.jit(function).lower(*arrays, group_sizes("equal", shape)).compile()
        except (ValueError, NotImplementedError) as error:
            if name == "ours":
                raise
            return print(f"{shape}: {name} refuses: {str(error)[:80]!r}")

    with ThreadPoolExecutor() as pool:
        jobs = {
            (name, which): pool.submit(build, name, function)
            for name, passes in jax_implementations(shape).items()
            for which, function in passes.items()
        }
    return {key: job.result() for key, job in jobs.items() if job.result()}


def agreeing(calls: dict[str, Callable[[int], Any]], label: str) -> dict[str, Callable[[int], Any]]:
    """Ours must agree with PyTorch. Another peer that does not is reported, and not timed."""
    want, kept = calls["PyTorch"](0), {}
    for name, call in calls.items():
        result = call(0)
        error = 0 if name == "dense" else relative_error(result, want)
        assert name != "ours" or error < harness.TOLERANCE, f"{label} is off by {error}"
        if error < harness.TOLERANCE:
            kept[name] = call
        else:
            print(f"{label}: {name} is off by {error:.2g}")
    return kept


def compare(shape: Shape, routings: Sequence[str], copy_rate: float) -> dict[str, list[float]]:
    """Prints a line for each pass and routing, and returns the speeds over the fastest peer's."""
    programs, ratios = compile_all(shape), collections.defaultdict(list)
    sets = harness.random_inputs(shape.operands, most=timer.TORCH_CALLS)
    tensors = jax.tree.map(as_tensor, sets)
    for which, routing in itertools.product(grouped_peers.PASSES, routings):
        sizes = jnp.asarray(group_sizes(routing, shape))
        ends = as_tensor(sizes.cumsum())
        calls = {"PyTorch": in_turn(grouped_peers.WITH_TORCH[which], tensors, ends)}
        calls["dense"] = in_turn(grouped_peers.DENSE[which], tensors, ends)
        for (name, of), program in programs.items():
            if of == which:
                calls[name] = in_turn(program, sets, sizes)
        label = f"{shape} {which} {routing}"
        times = profiled(agreeing(calls, label))
        ours, dense = times.pop("ours"), times.pop("dense")
        ratios[which].append(min(times.values()) / ours)

        # Sorted, so that each library's best setting is written last.
        peers = {name.split()[0]: us for name, us in sorted(times.items(), key=lambda x: -x[1])}
        tflops = CASE.flops(*shape) / ours / 1e6
        line = f"{label:36} ours {ours:6.0f} us {tflops:3.0f} TFLOP/s"
        line += f" | dense {dense:.0f} | " + " ".join(
            f"{name} {us:.0f}" for name, us in sorted(peers.items())
        )
        line += f" | {harness.at_least(ratios[which][-1], EACH_TARGET)}"
        if shape.m <= 8 * shape.groups:
            # The weights' gradient reads none of them, and writes them all.
            moved, target = (
                (shape.groups, None)
                if which == "dw"
                else (int(jnp.count_nonzero(sizes)), BANDWIDTH_TARGET)
            )
            rate = 2 * moved * shape.k * shape.n / ours
            line += f" | of a copy's rate {harness.at_least(rate / copy_rate, target)}"
        print(line, flush=True)
    torch.cuda.empty_cache()
    return ratios


def scaling(shape: Shape) -> None:
    """One call with ten times the rows, against ten calls, so that both heat the card alike."""

    def calls(function: Pass, factor: int) -> Callable[[int], Any]:
        scaled = shape._replace(m=factor * shape.m)
        (operands,) = harness.random_inputs(scaled.operands, most=1)
        sizes = jnp.asarray(group_sizes("skewed", scaled))
        program = jax.jit(function).lower(*operands, sizes).compile()
        return lambda _: [program(*operands, sizes) for _ in range(10 // factor)][-1]

    growth = []
    for which, function in grouped_peers.differentiated(CASE.ours).items():
        times = profiled({"1": calls(function, 1), "10": calls(function, 10)})
        growth.append(f"{which} {10 * times['10'] / times['1']:.2f}")
    print(f"{shape} skewed, time at ten times the rows:", ", ".join(growth), flush=True)


def copy_bytes_a_microsecond() -> float:
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    times = profiled({"copy": lambda _: torch.neg(source, out=target)})
    return 2 * source.nbytes / times["copy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="MxNxKxG", help="default: those with targets")
    parser.add_argument("--routing", choices=ROUTINGS, help="time only this kind of groups")
    options = parser.parse_args()
    given = [Shape(*map(int, shape.split("x"))) for shape in options.shapes]
    routings = [options.routing] if options.routing else ROUTINGS
    harness.start_beside_torch()
    copy_rate = copy_bytes_a_microsecond()
    print(f"A copy moves {copy_rate / 1e6:.2f} TB/s. Speeds are over the fastest peer's.")
    ratios = [compare(shape, routings, copy_rate) for shape in given or TUNED_ON + HELD_OUT]
    for which in grouped_peers.PASSES:
        mean = statistics.geometric_mean(r for of_shape in ratios for r in of_shape[which])
        print(f"{which}, geometric mean: {harness.at_least(mean, MEAN_TARGET)}")
    if not options.routing:
        for shape in given or TUNED_ON[:4]:
            scaling(shape)


if __name__ == "__main__":
    main()
