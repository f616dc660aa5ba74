"""Trains one mixture-of-experts layer of Qwen3-30B-A3B's size, or a small one without a GPU.

With --ranks, or with 2, 4 or 8 GPUs, the experts and the tokens are split over the devices. It
first checks a small layer against plain JAX, and then prints the loss, the time and the memory.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P, lax
from reporting import describe_devices, describe_kernels, relative_error
from sharding import shard

from jax_ext import moe
from jax_ext._testing import processes
from jax_ext._testing.processes import say

AXIS = "expert"
# bfloat16 rounds by up to 2**-9, and a value is rounded a handful of times on its way.
TOLERANCE = 2e-2
LEARNING_RATE = 1e-3
# The hidden size, the experts, their width, and those that each token goes to.
QWEN3_30B_A3B, SMALL = (2048, 128, 768, 8), (128, 8, 64, 2)


class Weights(NamedTuple):
    router: Any
    gate: Any
    up: Any
    down: Any


SPECS = P(AXIS), Weights(router=P(), gate=P(AXIS), up=P(AXIS), down=P(AXIS))


def layer(x: jax.Array, w: Weights, k: int, axis_name: str | None = None) -> jax.Array:
    ids, shares, *_ = moe.route(jnp.dot(x, w.router, preferred_element_type=jnp.float32), k)
    return moe.experts(x, ids, shares, w.gate, w.up, w.down, axis_name=axis_name)


def split_layer(x: jax.Array, w: Weights, k: int) -> jax.Array:
    """Each token travels to the devices that hold its experts, and back."""
    mesh = jax.sharding.Mesh(jax.devices(), AXIS)
    on_each = functools.partial(layer, k=k, axis_name=AXIS)
    return jax.shard_map(on_each, mesh=mesh, in_specs=SPECS, out_specs=P(AXIS))(x, w)


def plain_layer(x: jax.Array, w: Weights, k: int) -> jax.Array:
    """In float32, with every token through every expert."""
    x, w = jax.tree.map(jnp.float32, (x, w))
    logits, ids = lax.top_k(x @ w.router, k)
    shares = jnp.einsum("tke,tk->te", jax.nn.one_hot(ids, len(w.gate)), jax.nn.softmax(logits))
    return jnp.einsum("te,eth->th", shares, (jax.nn.silu(x @ w.gate) * (x @ w.up)) @ w.down)


@functools.partial(jax.jit, static_argnums=(0, 1))
def seeded(size: tuple[int, ...], tokens: int) -> tuple[jax.Array, Weights, jax.Array]:
    """An input, weights and a target."""
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def normal(*shape: int, fan_in: int = 1) -> jax.Array:
        return (jax.random.normal(next(keys), shape) * fan_in**-0.5).astype(jnp.bfloat16)

    hidden, experts, width, _ = size
    shapes = [(hidden, experts), *2 * [(experts, hidden, width)], (experts, width, hidden)]
    weights = Weights(*(normal(*shape, fan_in=shape[-2]) for shape in shapes))
    return normal(tokens, hidden), weights, normal(tokens, hidden)


def check(ours: Callable[..., jax.Array], place: Callable[..., Any]) -> None:
    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function: Any, x: jax.Array, w: Weights, dy: jax.Array) -> Any:
        y, backward = jax.vjp(functools.partial(function, k=SMALL[-1]), x, w)
        dx, dw = backward(dy.astype(y.dtype))
        return {"y": y, "dx": dx, **{f"d_{name}": grad for name, grad in dw._asdict().items()}}

    inputs = seeded(SMALL, 200)
    want = with_gradients(plain_layer, *jax.device_put(inputs, jax.local_devices(backend="cpu")[0]))
    errors = jax.tree.map(relative_error, with_gradients(ours, *place(inputs)), want)
    say("Relative error:", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit(f"The layer is wrong: {errors}")


def train(
    ours: Callable[..., Any], x: jax.Array, w: Weights, target: jax.Array, steps: int
) -> None:
    def loss(w: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.square(jnp.float32(ours(x, w)) - target).mean()

    def step(w: Weights, x: jax.Array, target: jax.Array) -> tuple[Weights, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(w, x, target)
        # Signed steps are large enough for bfloat16 weights, and need no optimizer state.
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * jnp.sign(g), w, gradients), value

    compiled = jax.jit(step, donate_argnums=0).lower(w, x, target).compile()
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        w, value = jax.block_until_ready(compiled(w, x, target))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))

    memory: Any = compiled.memory_analysis()
    say("Loss:", " ".join(f"{value:.4f}" for value in losses))
    say(f"Step: {1e3 * statistics.median(seconds):.2f} ms, the median of {steps}")
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    say(f"Peak memory: {peak / 2**20:.0f} MiB, for a step's arguments and temporaries")
    say("jax_ext kernels:", describe_kernels(compiled.as_text() or ""))
    if steps > 1 and not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")


def run(options: argparse.Namespace) -> None:
    on_gpu, devices, few = jax.default_backend() == "gpu", jax.device_count(), SMALL[1]
    ranks = options.ranks or (devices if on_gpu and few % devices == 0 else 1)
    hidden, experts, width, k = size = QWEN3_30B_A3B if on_gpu else SMALL
    tokens = options.tokens or (16384 if on_gpu else 256)
    if few % ranks or tokens % ranks:
        sys.exit(f"--ranks is {ranks}; use a divisor of {few} and of --tokens, {tokens}.")
    say(describe_devices(ranks), f"JAX {jax.__version__}, bfloat16.")
    ours, mesh = split_layer if ranks > 1 else layer, jax.sharding.Mesh(jax.devices(), AXIS)

    def place(inputs: Any) -> Any:
        return shard(inputs, (*SPECS, P(AXIS)), mesh) if ranks > 1 else inputs

    check(ours, place)
    say(f"{tokens} tokens, hidden {hidden}, {experts} experts of width {width}, top {k}")
    x, w, target = place(seeded(size, tokens))
    train(functools.partial(ours, k=k), x, w, target, options.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=processes.positive, help="of all ranks together")
    parser.add_argument("--steps", type=processes.positive, default=8)
    processes.main(run, parser)


if __name__ == "__main__":
    main()
