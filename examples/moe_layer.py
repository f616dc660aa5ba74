"""Trains one mixture-of-experts layer of Qwen3-30B-A3B's size, or a small one without a GPU.

It first checks a small layer against plain JAX, and then prints the loss, the time and the memory.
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
import local_ranks
import numpy as np
from jax import lax

import jax_ext

# bfloat16 rounds by up to 2**-9, and a value is rounded a handful of times on its way.
TOLERANCE = 2e-2
LEARNING_RATE = 1e-3


class Size(NamedTuple):
    hidden: int
    experts: int
    chosen: int  # The experts that each token goes to.
    width: int


QWEN3_30B_A3B = Size(hidden=2048, experts=128, chosen=8, width=768)
SMALL = Size(hidden=128, experts=8, chosen=2, width=64)


class Weights(NamedTuple):
    router: Any
    gate: Any
    up: Any
    down: Any


def route(x: jax.Array, router: jax.Array, chosen: int) -> tuple[jax.Array, jax.Array]:
    """Each token's experts, and their shares of its result."""
    logits, experts = lax.top_k(jnp.dot(x, router, preferred_element_type=jnp.float32), chosen)
    return experts, jax.nn.softmax(logits)


@jax.custom_vjp
def permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`rows[order]`. Its gradient is a gather too, where JAX would use a slower scatter."""
    return rows[order]


permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse), lambda inverse, g: (g[inverse], None, None)
)


def moe(x: jax.Array, w: Weights, chosen: int) -> jax.Array:
    experts, shares = route(x, w.router, chosen)
    order = jnp.argsort(experts.ravel())
    inverse = jnp.argsort(order)
    sizes = jnp.bincount(experts.ravel(), length=len(w.gate))

    rows = permute(jnp.repeat(x, chosen, axis=0), order, inverse)
    hidden = jax_ext.gated_matmul(rows, w.gate, w.up, group_sizes=sizes)
    results = permute(jax_ext.ragged_dot(hidden, w.down, sizes), inverse, order)
    return (results.reshape(len(x), chosen, -1) * shares[..., None]).sum(1).astype(x.dtype)


def plain_moe(x: jax.Array, w: Weights, chosen: int) -> jax.Array:
    """In float32, with every token through every expert."""
    experts, shares = route(x, w.router, chosen)
    x, w = jax.tree.map(jnp.float32, (x, w))
    results = (jax.nn.silu(x @ w.gate) * (x @ w.up)) @ w.down
    return jnp.einsum("tce,tc,eth->th", jax.nn.one_hot(experts, len(w.gate)), shares, results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def seeded(size: Size, tokens: int) -> tuple[jax.Array, Weights, jax.Array]:
    """An input, weights and a target."""
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def normal(*shape: int, fan_in: int = 1) -> jax.Array:
        return (jax.random.normal(next(keys), shape) * fan_in**-0.5).astype(jnp.bfloat16)

    hidden, experts, _, width = size
    shapes = [(hidden, experts), *2 * [(experts, hidden, width)], (experts, width, hidden)]
    weights = Weights(*(normal(*shape, fan_in=shape[-2]) for shape in shapes))
    return normal(tokens, hidden), weights, normal(tokens, hidden)


def check_against_plain_jax() -> None:
    def results(layer: Callable[..., jax.Array], x: jax.Array, w: Weights, dy: jax.Array) -> Any:
        y, backward = jax.vjp(functools.partial(layer, chosen=SMALL.chosen), x, w)
        dx, dw = backward(dy.astype(y.dtype))
        return {"y": y, "dx": dx, **{f"d_{name}": grad for name, grad in dw._asdict().items()}}

    inputs, run = seeded(SMALL, 200), jax.jit(results, static_argnums=0)
    got = jax.tree.map(np.float32, run(moe, *inputs))
    want = run(plain_moe, *jax.device_put(inputs, jax.devices("cpu")[0]))
    want = jax.tree.map(np.float32, want)
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), got, want)
    print("Relative error:", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit("The layer differs from plain JAX.")


def train(size: Size, tokens: int, steps: int) -> None:
    def loss(w: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.square(jnp.float32(moe(x, w, size.chosen)) - target).mean()

    def step(w: Weights, x: jax.Array, target: jax.Array) -> tuple[Weights, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(w, x, target)
        # Signed steps are large enough for bfloat16 weights, and need no optimizer state.
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * jnp.sign(g), w, gradients), value

    x, w, target = seeded(size, tokens)
    compiled = jax.jit(step, donate_argnums=0).lower(w, x, target).compile()
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        w, value = jax.block_until_ready(compiled(w, x, target))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))

    memory: Any = compiled.memory_analysis()
    print("Loss:", " ".join(f"{value:.4f}" for value in losses))
    print(f"Step: {1e3 * statistics.median(seconds):.2f} ms, the median of {steps}")
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    print(f"Peak memory: {peak / 2**20:.0f} MiB, for a step's arguments and temporaries")
    if steps > 1 and not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=local_ranks.positive, default=16384 if on_gpu else 256)
    parser.add_argument("--steps", type=local_ranks.positive, default=8)
    options = parser.parse_args()
    size = QWEN3_30B_A3B if on_gpu else SMALL
    where = jax.devices()[0].device_kind if on_gpu else "the CPU, where jax_ext uses jax.lax"
    print(f"Running on {where}. JAX {jax.__version__}, bfloat16.")
    check_against_plain_jax()
    print(
        f"{options.tokens} tokens, hidden {size.hidden}, {size.experts} experts "
        f"of width {size.width}, top {size.chosen}"
    )
    train(size, options.tokens, options.steps)


if __name__ == "__main__":
    main()
