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
from jax_ext import _native
from jax_ext._testing import timer

type Span = tuple[float, float]

SIDES = {"ours": jax_ext, "lax": lax}
LLAMA_LAYER = [(4096, 4096)] * 2 + [(4096, 1024)] * 2 + [(4096, 14336)] * 3 + [(4096,)] * 2
LEAVES_TARGET, HIDDEN_TARGET, EACH_TARGET = 1.3, 0.8, 1.0
REPEATS, LAYERS, WIDTH, TOKENS, RUNS = 4, 8, 4096, (1024, 4096), 4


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


def wall_times(
    programs: Mapping[str, Any], *arguments: Any, unchecked: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The results must first be close."""
    first, *others = (jax.tree.leaves(run(*arguments))[-1] for run in programs.values())
    for other in others:
        got, want = (np.float32(x.addressable_data(0)) for x in (first, other))
        assert np.linalg.norm(got - want) <= 3 * harness.TOLERANCE * np.linalg.norm(want)

    def queue(run: Any) -> None:
        for _ in range(RUNS - 1):
            run(*arguments)
        jax.block_until_ready(run(*arguments))

    turns = {
        name: functools.partial(queue, run)
        for name, run in {**programs, **(unchecked or {})}.items()
    }
    return {name: us / RUNS for name, us in timer.medians(turns, timer.wall, 7).items()}


def repeat(ops: Any, tree: Any) -> Any:
    for _ in range(REPEATS):
        tree = lax.optimization_barrier(ops.pmean(tree, "x"))
    return tree


def leaves() -> None:
    trees: dict[str, tuple[Sequence[tuple[int, ...]], str]] = {
        "200 leaves of 16 KiB": ([(4096,)] * 200, "float32"),
        "a Llama-3-8B layer's gradients": (LLAMA_LAYER, "bfloat16"),
    }
    jax.ffi.register_ffi_target("empty", _native.EMPTY, platform="CUDA")
    for label, (shapes, dtype) in trees.items():
        tree = normal(shapes, dtype)
        means = {
            name: on_all(functools.partial(x.pmean, axis_name="x")) for name, x in SIDES.items()
        }
        # What JAX takes to pass the arrays in and out.
        floor = on_all(lambda tree: jax.ffi.ffi_call("empty", tree)(*tree))
        times = wall_times(means, tree, unchecked={"an empty call": floor})
        harness.report(f"pmean of {label}", times, {"lax": LEAVES_TARGET})
        times = {name: busy_time(functools.partial(run, tree)) for name, run in means.items()}
        harness.report("  its time on the GPU", times, {})
        repeated = {name: on_all(functools.partial(repeat, ops)) for name, ops in SIDES.items()}
        harness.report(
            f"  {REPEATS} in one program", wall_times(repeated, tree), {"lax": LEAVES_TARGET}
        )


def loss(weights: Iterable[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(jax_ext.matmul(x, w))
    return jnp.square(x.astype(np.float32)).sum()


def step(ops: Any, shards: Sequence[jax.Array], x: jax.Array) -> Any:
    return jax.grad(lambda xs: loss((ops.all_gather(w, "x", tiled=True) for w in xs), x))(shards)


def started_step(shards: Sequence[jax.Array], x: jax.Array) -> Any:
    def one_ahead(shards: Sequence[jax.Array]) -> Iterator[jax.Array]:
        following = jax_ext.all_gather_start(shards[0], "x", tiled=True)
        for shard in shards[1:]:
            future, following = following, jax_ext.all_gather_start(shard, "x", tiled=True)
            yield future.done()
        yield following.done()

    return jax.grad(lambda xs: loss(one_ahead(xs), x))(shards)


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


def busy_time(run: Callable[[], Any]) -> float:
    kernels = [*kernels_of(run)]
    return (
        length([*transfers(kernels), *(x for name, x in kernels if not is_collective(name))]) / 1e3
    )


def is_collective(kernel: str) -> bool:
    return any(word in kernel for word in ("all_gather", "psum", "pmean", "nccl"))


def transfers(kernels: Sequence[tuple[str, Span]]) -> list[Span]:
    """Each from when its last rank begins it, as the others only wait till then."""
    calls = sorted((span for name, span in kernels if is_collective(name)), key=lambda x: x[1])
    return [(x, y) for x, y in np.reshape(calls, (-1, jax.device_count(), 2)).max(1)]


def hidden_share(run: Callable[[], Any]) -> float:
    kernels = [*kernels_of(run)]
    work, moving = [x for name, x in kernels if not is_collective(name)], transfers(kernels)
    both = length(work) + length(moving) - length(work + moving)
    return both / min(length(work), length(moving))


def layers() -> None:
    def in_turn(*arrays: Any) -> Any:
        with jax_ext.collective_tuning(overlap_blocks=0):
            return step(jax_ext, *arrays)

    programs = {name: on_all(functools.partial(step, ops)) for name, ops in SIDES.items()}
    programs |= {"started by hand": on_all(started_step), "in turn": on_all(in_turn)}
    shards = normal([(WIDTH // jax.device_count(), WIDTH)] * LAYERS, "bfloat16", WIDTH**-0.5)
    for tokens in TOKENS:
        (x,) = normal([(tokens, WIDTH)], "bfloat16")
        label = f"{LAYERS} layers that gather their weights, {tokens} tokens a rank"
        harness.report(label, wall_times(programs, shards, x), {"lax": EACH_TARGET})
        for name, run in programs.items():
            target = None if name in ("lax", "in turn") else HIDDEN_TARGET
            share = hidden_share(functools.partial(run, shards, x))
            print(f"  {name} hides {harness.at_least(share, target)}")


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
