"""Expert parallelism in one process: the transfers beside lax and a copy, and the split layer
beside the unsplit one.

    export CUDA_MODULE_LOADING=EAGER
    python -m jax_ext._testing.virtual_gpus 8 benchmarks/expert_parallel.py [transfers] [layer]

On virtual GPUs, all ranks' bytes pass through one memory, and a rank has its share of the
multiprocessors. The copy and the unsplit layer run in a process that has the whole GPU.
"""

import functools
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh

import jax_ext
from jax_ext import moe
from jax_ext._testing import timer
from jax_ext._testing.cases.expert_parallel import plain_combine, plain_dispatch
from jax_ext._testing.check import AXIS

CHOICES = 8


class Model(NamedTuple):
    hidden: int
    width: int
    experts: int
    k: int = CHOICES


MODELS = {"DeepSeek-V3": Model(7168, 2048, 256), "Qwen3-30B-A3B": Model(2048, 768, 128)}
TOKENS = 4096, 128
# One GPU holds all ranks' weights and gradients, so the first keeps a quarter of its experts.
LAYERS = {
    "DeepSeek-V3, 64 experts": Model(7168, 2048, 64),
    "Qwen3-30B-A3B": MODELS["Qwen3-30B-A3B"],
}
LAYER_TOKENS = 4096
SKEWS = {"uniform": 0.0, "skewed": 1.0}  # The deviation of the experts' log popularity.
OVER_LAX, OF_COPY, OVER_UNSPLIT = 2, 0.8, 1.15
UNROLLED_BYTES, CHAIN_BYTES = 1 << 25, 1 << 30
COPY_BYTES, QUEUED_COPIES = 1 << 31, 12
ROUNDS, QUEUED_STEPS = 5, 3
KEPT: list[object] = []


def routing(model: Model, tokens: int, skew: float) -> np.ndarray:
    random = np.random.default_rng(0)
    keys = skew * random.standard_normal(model.experts) + random.gumbel(
        size=(tokens, model.experts)
    )
    return np.argpartition(-keys, model.k)[:, : model.k].astype(np.int32)


def normal(mesh: Mesh, *shape: int) -> jax.Array:
    def own() -> jax.Array:
        key = jax.random.key(lax.axis_index(AXIS), impl="unsafe_rbg")
        return jax.random.normal(key, (shape[0] // mesh.size, *shape[1:]), jnp.bfloat16) / 32

    return jax.block_until_ready(on(mesh, own)())


def on(mesh: Mesh, body: Callable[..., Any]) -> Any:
    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False)
    )


def wall_times(calls: Mapping[str, Callable[[], Any]], queued: int = 1) -> dict[str, float]:
    """With several calls `queued`, the host prepares one while the last runs."""

    def turn(call: Callable[[], Any]) -> None:
        for _ in range(queued - 1):
            call()
        jax.block_until_ready(call())

    for call in calls.values():
        jax.block_until_ready(call())
    turns = {name: functools.partial(turn, call) for name, call in calls.items()}
    return {name: us / queued for name, us in timer.medians(turns, timer.wall, ROUNDS).items()}


class Chains:
    """Times what further calls add to a program, which leaves out its dispatch from the host."""

    def __init__(self, mesh: Mesh, calls: dict[str, Any], operands: Any) -> None:
        # XLA keeps the rows of all unrolled calls. In a loop, short ones would await the host.
        unroll = 16 if operands[0].nbytes <= UNROLLED_BYTES else 1
        # The longer chain must add far more time than the host's varies.
        repeats = unroll if unroll > 1 else max(CHAIN_BYTES // operands[0].nbytes, 1)
        self._lengths = 2 * repeats, 8 * repeats

        def chain(call: Callable[..., Any], length: int, *arrays: jax.Array) -> jax.Array:
            def link(_: Any, ids: jax.Array) -> jax.Array:
                # All its results are made, and the next call waits for them.
                results = lax.optimization_barrier(call(*arrays[:-1], ids))
                return ids + (
                    sum(jnp.float32(x.ravel()[0]) for x in jax.tree.leaves(results)) == 1e30
                )

            return lax.fori_loop(0, length, link, arrays[-1], unroll=unroll)

        lowered = {
            f"{name} {length}": on(mesh, functools.partial(chain, call, length)).lower(*operands)
            for name, call in calls.items()
            for length in self._lengths
        }
        with ThreadPoolExecutor() as threads:
            compiled = threads.map(lambda x: x.compile(), lowered.values())
        self._programs = dict(zip(lowered, compiled, strict=True))
        self._names = [*calls]
        # On virtual GPUs, freeing a program waits for all kernels, and can leave a rank waiting.
        KEPT.append(self._programs)

    def times(self, operands: Sequence[jax.Array]) -> dict[str, float]:
        calls = {name: functools.partial(run, *operands) for name, run in self._programs.items()}
        times, (few, many) = wall_times(calls), self._lengths
        return {x: (times[f"{x} {many}"] - times[f"{x} {few}"]) / (many - few) for x in self._names}


def ours(
    x: Any, weights: Any, ids: Any, *, held: int, back: bool, push_tokens: Any = None, **how: Any
) -> Any:
    with jax_ext.collective_tuning(push_tokens=push_tokens):
        sent = moe.dispatch(x, ids, weights, held * lax.axis_size(AXIS), AXIS, **how)
    rows: Any = (sent.x.values, sent.x.scales) if "fp8" in how else sent.x
    return moe.combine(rows, sent) if back else rows, sent.expert_ids, sent.weights


def plain(x: Any, weights: Any, ids: Any, *, held: int, back: bool) -> Any:
    (rows, *choices), routes = plain_dispatch(x, weights, ids, held)
    return plain_combine(rows, routes) if back else rows, *choices


def transfers(mesh: Mesh, name: str, tokens: int, copy_rate: float) -> None:
    model = MODELS[name]
    held, x = model.experts // mesh.size, normal(mesh, mesh.size * tokens, model.hidden)
    ways: dict[str, Any] = {"without zeros": functools.partial(ours, zero_fill=False)}
    if tokens <= 128:
        ways["direct"] = functools.partial(ours, zero_fill=False, push_tokens=0)
    calls = {
        f"{way}{suffix}": functools.partial(call, held=held, back=bool(suffix))
        for way, call in ({"ours": ours, "lax": plain} | ways).items()
        for suffix in ("", " and back")
    }
    calls["fp8"] = functools.partial(calls["without zeros"], fp8=True)
    all_ids = {label: routing(model, len(x), skew) for label, skew in SKEWS.items()}

    def operands(ids: np.ndarray) -> list[jax.Array]:
        return [x, *jax.device_put((np.ones(ids.shape, np.float32), ids), x.sharding)]

    first = operands(all_ids["skewed"])
    KEPT.append(checks := [on(mesh, calls[f"{way} and back"]) for way in ("ours", "lax")])
    got, want = (jax.block_until_ready(check(*first))[0] for check in checks)
    assert (np.asarray(got.addressable_data(1)) == np.asarray(want.addressable_data(1))).all()
    chains = Chains(mesh, calls, first)
    for label, ids in all_ids.items():
        there = chains.times(operands(ids))
        back = {way: there[f"{way} and back"] - there[way] for way in ["ours", "lax", *ways]}
        rows = (ids[..., None] // held == np.arange(mesh.size)).any(1).sum()
        floor = (len(x) + rows) * model.hidden * 2 / copy_rate
        print(f"{name}, {tokens} tokens a rank, {label}: a copy takes {floor:.1f} us")
        for step, times in {"dispatch": there, "combine": back}.items():
            print(
                f"  {step} {times['ours']:.1f} us, over lax",
                harness.at_least(times["lax"] / times["ours"], OVER_LAX),
                f"of a copy {harness.at_least(floor / times['ours'], OF_COPY)}",
                *(f"| {way} {times[way]:.1f} us, {floor / times[way]:.2f}" for way in ways),
            )
        print(f"  dispatch in fp8, without zeros {there['fp8']:.1f} us", flush=True)


def layer_times(mesh: Mesh, tokens: int) -> dict[str, dict[str, float]]:
    """Forward and backward. `alone` has as many products on each rank, and no transfer."""

    def step(how: Any, ids: jax.Array, dy: jax.Array, x: jax.Array, *rest: jax.Array) -> Any:
        def layer(x: jax.Array, *rest: jax.Array) -> Any:
            y = moe.experts(x, ids if how else ids % len(rest[1]), *rest, **how)
            return y[0] if "drop" in how else y

        y, backward = jax.vjp(layer, x, *rest)
        return y, backward(dy)

    ways: dict[str, Any] = {"alone": {}}
    if mesh.size > 1:
        ways["split"] = {"axis_name": AXIS}
        ways["one round"] = ways["split"] | {"capacity": 2 * LAYER_TOKENS * CHOICES, "drop": True}
    programs, times = {way: on(mesh, functools.partial(step, x)) for way, x in ways.items()}, {}
    for name, model in LAYERS.items():
        hidden, width, experts, k = model
        shapes = [(tokens, hidden)] * 2 + [(tokens, k), *[(experts, hidden, width)] * 2]
        arrays = [normal(mesh, *shape) for shape in [*shapes, (experts, width, hidden)]]
        for label, skew in SKEWS.items():
            ids = jax.device_put(routing(model, tokens, skew), arrays[0].sharding)
            calls = {way: functools.partial(run, ids, *arrays) for way, run in programs.items()}
            times[f"{name}, {label}"] = wall_times(calls, QUEUED_STEPS)
        del arrays, calls
    return times


def on_the_whole_gpu(tokens: int) -> dict[str, Any]:
    mesh = Mesh(jax.devices()[:1], AXIS)
    x = normal(mesh, COPY_BYTES // 2)
    # By the driver and by a kernel. Which is faster depends on the card.
    copies = {f.__name__: functools.partial(jax.jit(f), x) for f in (jnp.copy, jnp.negative)}
    times = {"copy": min(wall_times(copies, QUEUED_COPIES).values())}
    del x, copies
    return times | (layer_times(mesh, tokens) if tokens else {})


def main() -> None:
    if tokens := os.environ.get("UNSPLIT_TOKENS"):
        return print(json.dumps(on_the_whole_gpu(int(tokens))))
    if "VIRTUAL_GPUS" in os.environ and os.environ.get("CUDA_MODULE_LOADING") != "EAGER":
        sys.exit("Set CUDA_MODULE_LOADING=EAGER, or XLA's ragged all-to-all hangs on virtual GPUs.")
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.6"  # The rest is for collective memory.
    os.environ["VIRTUAL_GPU_GRAPHS"] = "8192"  # The chains have about 50,000 kernels in all.
    parts, mesh = harness.start_parts(__doc__, ["transfers", "layer"]), Mesh(jax.devices(), AXIS)
    if mesh.size < 2:
        sys.exit("This takes several GPUs, which may be virtual.")
    total = mesh.size * LAYER_TOKENS
    settings = os.environ | {"UNSPLIT_TOKENS": str(total * ("layer" in parts))}
    shares_a_gpu = "VIRTUAL_GPUS" in settings
    if shares_a_gpu:
        del settings["LD_PRELOAD"], settings["VIRTUAL_GPUS"]
        os.environ["NCCL_MAX_NCHANNELS"] = str(min(32, 128 // mesh.size))  # As many as fit.
    whole = json.loads(subprocess.check_output([sys.executable, __file__], env=settings))
    gpus = 1 if shares_a_gpu else mesh.size
    copy_rate = gpus * 2 * COPY_BYTES / whole["copy"]
    print(f"{mesh.size} ranks on {gpus} GPU(s). A copy moves {copy_rate / 1e6:.2f} TB/s.")
    for name, count in itertools.product(MODELS, TOKENS) if "transfers" in parts else ():
        transfers(mesh, name, count, copy_rate)
    for name, times in layer_times(mesh, total).items() if "layer" in parts else ():
        split, alone, unsplit = times["split"], times["alone"], whole[name]["alone"] / gpus
        print(
            f"{name}: split {split:.0f} us, unsplit {unsplit:.0f} us: {split / unsplit:.3f}",
            harness.below(split / unsplit, OVER_UNSPLIT),
            f"| with drop=True {times['one round']:.0f} us: {times['one round'] / unsplit:.3f}",
            f"| with even shares and no transfer {alone:.0f} us: {alone / unsplit:.3f}",
        )


if __name__ == "__main__":
    main()
