"""jax_ext.moe beside SonicMoE and the unfused layer: whole layers with their routers, in bf16."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import moe_peers
import numpy as np
import torch
from moe_peers import Call, Layer
from ragged_dot import copy_bytes_a_microsecond, in_turn, profiled

from jax_ext import moe
from jax_ext._testing.timer import TORCH_CALLS


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    k: int
    over_unfused: float | None = None  # The targets.
    over_sonic: float = 1.0


SHAPES = {
    "Qwen3-30B-A3B": Shape(16384, 2048, 768, 128, 8, 1.25, 1.05),
    "Fine-grained": Shape(24576, 1536, 256, 128, 8, 1.5, 1.05),
    # These played no part in tuning.
    "Mixtral-8x7B": Shape(8192, 4096, 14336, 8, 2),
    "gpt-oss-20b": Shape(16384, 2880, 2880, 32, 4),
    "Qwen3-Next": Shape(16384, 2048, 512, 512, 10),
    "DeepSeek-V3/8": Shape(16384, 7168, 2048, 32, 8),
}
FIRST = SHAPES["Qwen3-30B-A3B"]
ROUTINGS = ("uniform", "skewed")
DECODED_TOKENS, BANDWIDTH_TARGET, TEMPORARIES_TARGET = (1, 8, 64, 256), 0.92, 2113 // 2


def normal(*sides: int, fan_in: int = 1) -> jax.Array:
    """PyTorch makes it, as XLA would compile a program for each shape."""
    x = torch.empty(sides, dtype=torch.bfloat16, device="cuda").normal_(std=fan_in**-0.5)
    torch.cuda.synchronize()
    return jnp.from_dlpack(x)


def seeded(shape: Shape) -> tuple[Layer, jax.Array]:
    """With a cotangent."""
    torch.manual_seed(0)
    x, *weights = (
        normal(*y.shape, fan_in=y.shape[-2] if at else 1) for at, y in enumerate(types(shape))
    )
    return Layer(x, *weights), normal(*x.shape)


def types(shape: Shape) -> Layer:
    tokens, hidden, width, experts = shape[:4]
    inwards, outwards = (experts, hidden, width), (experts, width, hidden)
    sides = (tokens, hidden), (hidden, experts), inwards, inwards, outwards
    return Layer(*(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in sides))


def routed(layer: Layer, routing: str) -> Layer:
    """Skewed, a constant feature lowers the r-th expert's logit by half the logarithm of r."""
    if routing == "uniform":
        return layer
    ranks = 1 + np.random.default_rng(0).permutation(len(layer.gate))
    router = layer.router.at[0].set(jnp.bfloat16(-np.log(ranks) / 2))
    return layer._replace(x=layer.x.at[:, 0].set(1), router=router)


@functools.cache
def compiled(function: Callable[..., jax.Array], which: str, shape: Shape) -> Any:
    def run(layer: Layer, dy: jax.Array) -> Any:
        if which == "forward":
            return [function(layer, shape.k)]
        y, backward = jax.vjp(functools.partial(function, k=shape.k), layer)
        return [y, *backward(dy)[0]]

    return jax.jit(run).lower(types(shape), types(shape).x).compile()


def call_of(function: Any, which: str, shape: Shape, *operands: Any) -> Call:
    """It returns the result and the tokens' gradient alone, so that a burst fits the memory."""
    return lambda _: compiled(function, which, shape)(*operands)[:2]


def check(calls: dict[str, Call], label: str) -> None:
    """In the median over tokens, as logits that nearly tie may send one elsewhere."""
    found = {name: jax.block_until_ready(call(0)) for name, call in calls.items()}
    torch.cuda.synchronize()
    for name, arrays in found.items():
        for pair in zip(arrays, found["unfused"], strict=True):
            got, want = (torch.from_dlpack(x).float() for x in pair)
            error = ((got - want).norm(dim=1) / want.norm(dim=1)).median()
            assert error < harness.TOLERANCE, f"{label}: {name} is off by {error}"


JAX_LAYERS = {"ours": moe_peers.ours, "unfused": moe_peers.unfused}
PASSES = {"forward": 6, "step": 18}  # With their FLOPs for each choice, hidden value and column.


def compare(name: str, shape: Shape) -> None:
    uniform, dy = seeded(shape)
    for routing in ROUTINGS:
        layer = routed(uniform, routing)
        sonic = moe_peers.sonic(layer, dy, shape.k) if moe_peers.has_sonic() else None
        for which, factor in PASSES.items():
            calls = {x: call_of(f, which, shape, layer, dy) for x, f in JAX_LAYERS.items()}
            calls |= {"SonicMoE": sonic[which]} if sonic else {}
            check(calls, label := f"{name} {which} {routing}")
            targets = {"unfused": shape.over_unfused, "SonicMoE": shape.over_sonic}
            flops = factor * shape.tokens * shape.k * shape.hidden * shape.width
            harness.report(label, profiled(calls), targets, flops)
    mebibytes = {x: temporaries(f, shape) for x, f in JAX_LAYERS.items()}
    verdict = harness.below(mebibytes["ours"], TEMPORARIES_TARGET + 1) * (shape == FIRST)
    print(f"{name}, a step's temporaries in MiB: {mebibytes} {verdict}")
    torch.cuda.empty_cache()


def temporaries(function: Any, shape: Shape) -> int:
    return compiled(function, "step", shape).memory_analysis().temp_size_in_bytes >> 20


def decoding() -> None:
    copy_rate, (whole, _) = copy_bytes_a_microsecond(), seeded(FIRST)
    print(f"A copy moves {copy_rate / 1e6:.2f} TB/s.")
    for tokens in DECODED_TOKENS:
        # Each call of a burst has other tokens, so that L2 does not hold its experts.
        shape = FIRST._replace(tokens=tokens)
        parts = np.split(np.asarray(whole.x)[: TORCH_CALLS * tokens], TORCH_CALLS)
        layers = jax.block_until_ready(jax.device_put([whole._replace(x=x) for x in parts]))
        sets = [(layer, layer.x) for layer in layers]
        calls = {x: in_turn(compiled(f, "forward", shape), sets) for x, f in JAX_LAYERS.items()}
        check(calls, label := f"{tokens} tokens")
        counts = [moe.route(x.x @ x.router, shape.k).counts for x in layers]
        times = profiled(calls)
        chosen = np.count_nonzero(counts) / TORCH_CALLS
        rate = chosen * 6 * shape.hidden * shape.width / times["ours"]
        share = harness.at_least(rate / copy_rate, BANDWIDTH_TARGET if tokens >= 8 else None)
        harness.report(f"{label}, of a copy's rate {share}", times, {})


def scaling() -> None:
    """One call with ten times the tokens, against ten calls, so that both heat the card alike."""
    large = FIRST._replace(tokens=10 * FIRST.tokens)
    one, ten = (call_of(moe_peers.ours, "step", x, *seeded(x)) for x in (FIRST, large))
    ten(0)
    times = profiled({"1": lambda turn: [one(turn) for _ in range(10)][-1], "10": ten})
    memory = temporaries(moe_peers.ours, large) / temporaries(moe_peers.ours, FIRST)
    print(f"Ten times the tokens: time {10 * times['10'] / times['1']:.2f}, memory {memory:.2f}")


def main() -> None:
    runs: dict[str, Callable[[], None]] = {
        x: functools.partial(compare, x, y) for x, y in SHAPES.items()
    }
    runs |= {"decoding": decoding, "scaling": scaling}
    chosen = harness.start_parts(__doc__, [*runs])
    if not moe_peers.has_sonic():
        print("SonicMoE is left out; pip install sonic-moe to time it.")
    jobs = [(which, SHAPES[name]) for name in chosen if name in SHAPES for which in PASSES]
    jobs += [("forward", FIRST._replace(tokens=n)) for n in DECODED_TOKENS if "decoding" in chosen]
    with ThreadPoolExecutor() as pool:
        started = [pool.submit(compiled, f, *job) for f in JAX_LAYERS.values() for job in jobs]
    for future in started:
        future.result()
    for name in chosen:
        runs[name]()


if __name__ == "__main__":
    main()
