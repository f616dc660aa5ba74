"""Whole programs on all of one process's GPUs, with jax_ext's collectives and with lax's."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jax_ext
from jax_ext._testing import timer

type Span = tuple[float, float]

SIDES = {"ours": jax_ext, "lax": lax}
LLAMA_LAYER = [(4096, 4096)] * 2 + [(4096, 1024)] * 2 + [(4096, 14336)] * 3 + [(4096,)] * 2
LEAVES_TARGET, HIDDEN_TARGET, EACH_TARGET = 1.3, 0.8, 1.0
LAYERS, WIDTH, TOKENS, RUNS = 8, 4096, 8192, 8


def on_all(body: Callable[..., Any]) -> Any:
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    )


def normal(shapes: Sequence[tuple[int, ...]], dtype: str, scale: float = 1) -> list[jax.Array]:
    """Each device has an array of each shape."""

    def one(shape: tuple[int, ...]) -> Any:
        def make(seeds: jax.Array) -> jax.Array:
            return scale * jax.random.normal(jax.random.key(seeds[0]), shape, dtype)

        return on_all(make)

    makers, count = {shape: one(shape) for shape in shapes}, jax.device_count()
    return [makers[x](np.arange(count) + count * at) for at, x in enumerate(shapes)]


def wall_times(programs: Mapping[str, Any], *arguments: Any) -> dict[str, float]:
    """The results must first be close."""
    first, *others = (jax.tree.leaves(run(*arguments))[-1] for run in programs.values())
    for other in others:
        got, want = (np.float32(x.addressable_data(0)) for x in (first, other))
        assert np.linalg.norm(got - want) <= 3 * harness.TOLERANCE * np.linalg.norm(want)

    def queue(run: Any) -> None:
        for _ in range(RUNS - 1):
            run(*arguments)
        jax.block_until_ready(run(*arguments))

    turns = {name: functools.partial(queue, run) for name, run in programs.items()}
    return {name: us / RUNS for name, us in timer.medians(turns, timer.wall, 7).items()}


def leaves() -> None:
    trees = {
        "200 leaves of 16 KiB": ([(4096,)] * 200, "float32"),
        "a Llama-3-8B layer's gradients": (LLAMA_LAYER, "bfloat16"),
    }
    for label, (shapes, dtype) in trees.items():
        means = {
            name: on_all(functools.partial(x.pmean, axis_name="x")) for name, x in SIDES.items()
        }
        times = wall_times(means, normal(shapes, dtype))
        harness.report(f"pmean of {label}", times, {"lax": LEAVES_TARGET})


def step(ops: Any, shards: Sequence[jax.Array], x: jax.Array) -> Any:
    def loss(shards: Sequence[jax.Array]) -> jax.Array:
        y = x
        for shard in shards:
            y = jnp.tanh(jax_ext.matmul(y, ops.all_gather(shard, "x", tiled=True)))
        return jnp.square(y.astype(np.float32)).sum()

    return jax.grad(loss)(shards)


def kernels_of(run: Callable[[], Any]) -> Iterator[tuple[str, Span]]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for plane in profile.planes:
        for line in plane.lines if "GPU" in plane.name else ():
            if line.name.startswith("Stream"):
                yield from ((x.name, (x.start_ns, x.end_ns)) for x in line.events)


def length(spans: Iterable[Span]) -> float:
    """Of their union."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def hidden_share(run: Callable[[], Any]) -> float:
    """A collective counts from when its last rank begins it, as the others only wait till then."""
    kernels = sorted(kernels_of(run), key=lambda kernel: kernel[1][1])
    products = [span for name, span in kernels if "matmul" in name]
    calls = [
        span for name, span in kernels if any(x in name for x in ("gather", "scatter", "nccl"))
    ]
    moving = [(x, y) for x, y in np.reshape(calls, (-1, jax.device_count(), 2)).max(1)]
    both = length(products) + length(moving) - length(products + moving)
    return both / min(length(products), length(moving))


def layers() -> None:
    def in_turn(*arrays: Any) -> Any:
        with jax_ext.collective_tuning(overlap_blocks=0):
            return step(jax_ext, *arrays)

    shards = normal([(WIDTH // jax.device_count(), WIDTH)] * LAYERS, "bfloat16", WIDTH**-0.5)
    (x,) = normal([(TOKENS, WIDTH)], "bfloat16")
    programs = {name: on_all(functools.partial(step, ops)) for name, ops in SIDES.items()}
    programs["ours in turn"] = on_all(in_turn)
    label = f"{LAYERS} layers that gather their weights"
    harness.report(label, wall_times(programs, shards, x), {"lax": EACH_TARGET})
    for name, run in programs.items():
        share = hidden_share(functools.partial(run, shards, x))
        print(
            f"  {name} hides {harness.at_least(share, HIDDEN_TARGET if name == 'ours' else None)}"
        )


def host() -> None:
    (x,) = normal([(256,)], "float32")
    sums = {name: on_all(functools.partial(ops.psum, axis_name="x")) for name, ops in SIDES.items()}
    harness.report("one small psum", wall_times(sums, x), {"lax": EACH_TARGET})

    def dispatch(turns: Sequence[Any]) -> Iterator[list[float]]:
        for run in turns:
            times = []
            for _ in range(20):
                start = time.perf_counter()
                y = run(x)
                times.append(1e6 * (time.perf_counter() - start))
                y.block_until_ready()
            yield times

    harness.report("  its host time", timer.medians(sums, dispatch, 20), {"lax": EACH_TARGET})


def main() -> None:
    runs = {run.__name__: run for run in (leaves, layers, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *runs])
    chosen, most_blocks = parser.parse_args().parts or runs, None
    if count := os.environ.get("VIRTUAL_GPUS"):
        print(f"{count} ranks share one GPU, so this shows nothing of NVLink.")
        # Both sides get as many blocks as fit.
        most_blocks = min(32, 128 // int(count))
        os.environ["NCCL_MAX_NCHANNELS"] = str(most_blocks)
    harness.start()
    with jax_ext.collective_tuning(max_blocks=most_blocks):
        for name in chosen:
            runs[name]()


if __name__ == "__main__":
    main()
