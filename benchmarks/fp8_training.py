"""Trains a small transformer in bf16 and in fp8, on the bytes of Python's standard library."""

import argparse
import functools
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jax_ext
from jax_ext import fp8

LAYERS, HIDDEN, HEADS, WIDTH, BYTES = 4, 256, 4, 768, 256
BATCH, SEQUENCE, HELD_OUT = 32, 256, 512  # The last in sequences.
RECIPES = {"bf16": False, "fp8": True, "fp8, powers of two": "power_of_two"}
TARGET = 0.005


def sequences() -> np.ndarray:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8)
    rows = text[: len(text) - len(text) % (SEQUENCE + 1)].reshape(-1, SEQUENCE + 1)
    return np.random.default_rng(0).permutation(rows)


def initial(rng: np.random.Generator) -> Any:
    def normal(*shape: int) -> np.ndarray:
        return 0.02 * rng.standard_normal(shape, np.float32)

    sides = [(HIDDEN, 3 * HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 2 * WIDTH), (WIDTH, HIDDEN)]
    layers = [normal(LAYERS, *pair) for pair in sides]
    return normal(BYTES, HIDDEN), normal(SEQUENCE, HIDDEN), layers, normal(HIDDEN, BYTES)


def norm(x: jax.Array) -> jax.Array:
    return jnp.bfloat16(x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6))


def loss(recipe: Any, parameters: Any, rows: jax.Array) -> jax.Array:
    """As in DeepSeek-V3, the embedding, attention and the head stay in bf16."""
    embedding, positions, layers, head = jax.tree.map(jnp.bfloat16, parameters)
    in_fp8 = functools.partial(fp8.einsum, power_of_two=recipe == "power_of_two")
    dense = functools.partial(in_fp8 if recipe else jax_ext.einsum, "btk,kn->btn")

    def block(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        heads = dense(norm(x), weights[0]).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += dense(mixed.reshape(x.shape), weights[1])
        return x + jax_ext.gated_mlp(norm(x), weights[2], None, weights[3], fp8=recipe), None

    x = jnp.float32(jax.nn.one_hot(rows[:, :-1], BYTES, dtype="bfloat16") @ embedding + positions)
    logits = jnp.float32(norm(lax.scan(block, x, layers)[0]) @ head)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.int32(rows[:, 1:])).mean()


def train(recipe: Any, parameters: Any, batches: jax.Array, held_out: jax.Array) -> jax.Array:
    """The loss at the end, on text that it has not seen."""
    schedule = optax.warmup_cosine_decay_schedule(0, 2e-3, len(batches) // 10, len(batches), 1e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))
    of_batch = functools.partial(loss, recipe)

    def step(state: Any, rows: jax.Array) -> tuple[Any, None]:
        updates, moments = optimizer.update(jax.grad(of_batch)(state[0], rows), *state[::-1])
        return (optax.apply_updates(state[0], updates), moments), None

    (trained, _), _ = lax.scan(step, (parameters, optimizer.init(parameters)), batches)
    return lax.map(functools.partial(of_batch, trained), held_out).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    harness.start()
    held_out, rest = np.split(sequences(), [HELD_OUT])
    runs = [
        (
            initial(rng),
            rng.choice(rest, (options.steps, BATCH)),
            held_out.reshape(-1, BATCH, SEQUENCE + 1),
        )
        for rng in map(np.random.default_rng, range(options.seeds))
    ]

    def compiled(recipe: Any) -> Any:
        return jax.jit(functools.partial(train, recipe)).lower(*runs[0]).compile()

    with ThreadPoolExecutor() as pool:
        programs = dict(zip(RECIPES, pool.map(compiled, RECIPES.values()), strict=True))
    losses = {name: np.array([run(*x) for x in runs]) for name, run in programs.items()}
    mean = losses["bf16"].mean()
    spread = np.ptp(losses["bf16"]) / mean
    print(f"{options.steps} steps on {rest.size} bytes. bf16's seeds spread over {spread:.2%}.")
    for name, found in losses.items():
        change = found.mean() / mean - 1
        verdict = harness.below(abs(change), round(max(TARGET, float(spread)), 4)) * (
            name != "bf16"
        )
        print(f"{name}: losses {found.round(4)}, their mean {change:+.2%} of bf16's {verdict}")


if __name__ == "__main__":
    main()
