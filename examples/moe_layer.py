"""Trains one mixture-of-experts layer of Qwen3-30B-A3B's size, or a small one without a GPU.

With --ranks, or with 2, 4 or 8 GPUs, the experts and the tokens are split over the devices. It
first checks a small layer against plain JAX and one device, and then prints the loss, the time and
the memory.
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
import numpy as np
from jax import P, lax
from reporting import describe_devices, describe_kernels, relative_error
from sharding import shard

import jax_ext
from jax_ext._testing import processes
from jax_ext._testing.processes import say

AXIS = "expert"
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


WEIGHT_SPECS = Weights(router=P(), gate=P(AXIS), up=P(AXIS), down=P(AXIS))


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


def local_experts(rows: jax.Array, w: Weights, sizes: jax.Array) -> jax.Array:
    hidden = jax_ext.gated_matmul(rows, w.gate, w.up, group_sizes=sizes)
    return jax_ext.ragged_dot(hidden, w.down, sizes)


def remote_experts(rows: jax.Array, w: Weights, sizes: jax.Array) -> jax.Array:
    """Sends each expert's rows to the device that holds it, and brings the results back."""
    ranks, rank, held = lax.axis_size(AXIS), lax.axis_index(AXIS), len(w.gate)
    # Of each slice, by sender, receiver and the receiver's expert.
    counts = jax_ext.all_gather(sizes, AXIS).reshape(ranks, ranks, held)

    def starts(*axes: int) -> jax.Array:
        """If slices lie end to end along the last two of `axes`."""
        laid = counts.transpose(axes)
        ends = laid.reshape(ranks, -1).cumsum(1).reshape(laid.shape)
        return (ends - laid).transpose(np.argsort(axes))

    # They arrive sorted by expert, as the grouped products need them.
    slices = jnp.stack([starts(0, 1, 2), counts, starts(1, 2, 0)])
    sent, arrived = slices[:, rank].reshape(3, -1), slices[::-1, :, rank].reshape(3, -1)

    def trade(rows: jax.Array, room: int, mine: jax.Array, theirs: jax.Array) -> jax.Array:
        output = jnp.zeros((room, rows.shape[1]), rows.dtype)
        here, sizes, there = mine
        return jax_ext.ragged_all_to_all(
            rows, output, here, sizes, there, theirs[1], axis_name=AXIS
        )

    # Room for every row of every rank, so none is dropped. The products skip the rest.
    received = trade(rows, ranks * len(rows), sent, arrived)
    return trade(local_experts(received, w, counts[:, rank].sum(0)), len(rows), arrived, sent)


def moe(
    x: jax.Array, w: Weights, chosen: int, apply_experts: Callable[..., jax.Array] = local_experts
) -> jax.Array:
    experts, shares = route(x, w.router, chosen)
    order = jnp.argsort(experts.ravel())
    inverse = jnp.argsort(order)
    sizes = jnp.bincount(experts.ravel(), length=w.router.shape[1])

    rows = permute(jnp.repeat(x, chosen, axis=0), order, inverse)
    results = permute(apply_experts(rows, w, sizes), inverse, order)
    return (results.reshape(len(x), chosen, -1) * shares[..., None]).sum(1).astype(x.dtype)


def sharded_moe(x: jax.Array, w: Weights, chosen: int) -> jax.Array:
    layer = functools.partial(moe, chosen=chosen, apply_experts=remote_experts)
    mesh = jax.sharding.Mesh(jax.devices(), AXIS)
    return jax.shard_map(layer, mesh=mesh, in_specs=(P(AXIS), WEIGHT_SPECS), out_specs=P(AXIS))(
        x, w
    )


def over_ranks(inputs: tuple[Any, Weights, Any]) -> tuple[jax.Array, Weights, jax.Array]:
    return shard(inputs, (P(AXIS), WEIGHT_SPECS, P(AXIS)), jax.sharding.Mesh(jax.devices(), AXIS))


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


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(layer: Callable[..., jax.Array], x: jax.Array, w: Weights, dy: jax.Array) -> Any:
    y, backward = jax.vjp(functools.partial(layer, chosen=SMALL.chosen), x, w)
    dx, dw = backward(dy.astype(y.dtype))
    return {"y": y, "dx": dx, **{f"d_{name}": grad for name, grad in dw._asdict().items()}}


def compare(label: str, got: Any, want: Any) -> None:
    errors = jax.tree.map(relative_error, got, want)
    say(f"Relative error {label}:", ", ".join(f"{name} {e:.1e}" for name, e in errors.items()))
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit(f"The layer is wrong {label}: {errors}")


def check(ranks: int) -> None:
    x, w, dy = inputs = seeded(SMALL, 200)
    on_cpu = jax.device_put(inputs, jax.local_devices(backend="cpu")[0])
    compare("against plain JAX", with_gradients(moe, *inputs), with_gradients(plain_moe, *on_cpu))
    if ranks == 1:
        return
    # Positive tokens shun the last rank's experts, if the router's weights for those are negative.
    router = w.router.at[:, -SMALL.experts // ranks :].set(-1)
    idle = abs(x), w._replace(router=router), dy
    for label, case in [("against one device", inputs), ("when a rank gets no token", idle)]:
        got = with_gradients(sharded_moe, *over_ranks(case))
        compare(label, got, with_gradients(moe, *case))
    shards = got["d_down"].addressable_shards
    if any(shard.data.any() for shard in shards if shard.device == jax.devices()[-1]):
        sys.exit("The last rank got tokens.")


def train(size: Size, tokens: int, steps: int, ranks: int) -> None:
    layer = sharded_moe if ranks > 1 else moe

    def loss(w: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.square(jnp.float32(layer(x, w, size.chosen)) - target).mean()

    def step(w: Weights, x: jax.Array, target: jax.Array) -> tuple[Weights, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(w, x, target)
        # Signed steps are large enough for bfloat16 weights, and need no optimizer state.
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * jnp.sign(g), w, gradients), value

    x, w, target = over_ranks(seeded(size, tokens)) if ranks > 1 else seeded(size, tokens)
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
    on_gpu, devices = jax.default_backend() == "gpu", jax.device_count()
    ranks = options.ranks or (devices if on_gpu and SMALL.experts % devices == 0 else 1)
    size = QWEN3_30B_A3B if on_gpu else SMALL
    tokens = options.tokens or (16384 if on_gpu else 256)
    if SMALL.experts % ranks or tokens % ranks:
        sys.exit(f"--ranks is {ranks}; use a divisor of {SMALL.experts} and of --tokens, {tokens}.")
    say(describe_devices(ranks), f"JAX {jax.__version__}, bfloat16.")
    check(ranks)
    say(
        f"{tokens} tokens, hidden {size.hidden}, {size.experts} experts "
        f"of width {size.width}, top {size.chosen}"
    )
    train(size, tokens, options.steps, ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=processes.positive, help="of all ranks together")
    parser.add_argument("--steps", type=processes.positive, default=8)
    processes.main(run, parser)


if __name__ == "__main__":
    main()
