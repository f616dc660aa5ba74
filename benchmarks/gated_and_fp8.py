"""jax_ext.gated_matmul and jax_ext.fp8 beside XLA."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import timing
from jax import lax

import jax_ext
from jax_ext import fp8

# M, N and K, and the least speed relative to each peer's.
GATED_TARGETS = {(4096, 14336, 4096): 1.08, (16, 14336, 4096): None}
FP8_TARGETS = {(4096, 4096, 7168): {"dequantising": 1.8, "unscaled": 0.78}, (16, 7168, 16384): {}}

type Pair = tuple[jax.Array, jax.Array]


def plain_gated(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> jax.Array:
    return jax.nn.silu(x @ w_gate) * (x @ w_up)


def unscaled(x: Pair, w: Pair) -> jax.Array:
    return lax.dot_general(x[0], w[0], (((1,), (1,)), ((), ())), preferred_element_type="bfloat16")


def dequantising(x: Pair, w: Pair) -> jax.Array:
    def widen(values: jax.Array, scales: jax.Array) -> jax.Array:
        blocks = values.reshape(scales.shape[0], -1, scales.shape[1], 128).astype(jnp.float32)
        return (blocks * scales[:, None, :, None]).astype(jnp.bfloat16).reshape(values.shape)

    return widen(*x) @ widen(*w).T


def measure(
    functions: dict[str, Callable[..., jax.Array]], sets: list, right: str
) -> dict[str, float]:
    programs = {name: timing.over_sets(function) for name, function in functions.items()}
    got, want = (jnp.float32(programs[name](sets)[0]) for name in ("ours", right))
    error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
    assert error < 1e-2, f"ours is off by {error}"
    return timing.device_microseconds(programs, sets)


def report(label: str, flops: int, times: dict[str, float], targets: dict) -> None:
    ours = times.pop("ours")
    peers = (
        f"{name} {us:.1f} us, speed over it {timing.verdict(us / ours, targets.get(name))}"
        for name, us in times.items()
    )
    print(
        f"{label}: ours {ours:.1f} us {flops / ours / 1e6:.0f} TFLOP/s |",
        " | ".join(peers),
        flush=True,
    )


def main() -> None:
    timing.start()
    for (m, n, k), target in GATED_TARGETS.items():
        sets = timing.random_inputs([(m, k), (k, n), (k, n)], "bfloat16")
        times = measure({"ours": jax_ext.gated_matmul, "XLA": plain_gated}, sets, "XLA")
        report(f"gated {m}x{n}x{k}", 4 * m * n * k, times, {"XLA": target})

    quantize = jax.jit(lambda x, w: (fp8.quantize(x), fp8.quantize(w, (128, 128))))
    for (m, n, k), targets in FP8_TARGETS.items():
        wide = timing.random_inputs([(m, k), (n, k)], "bfloat16")
        functions = {"ours": fp8.matmul, "dequantising": dequantising, "unscaled": unscaled}
        times = measure(functions, [quantize(*pair) for pair in wide], "dequantising")
        report(f"fp8 {m}x{n}x{k}", 2 * m * n * k, times, targets)
        (us,) = timing.device_microseconds(
            {"x": timing.over_sets(lambda x, _: fp8.quantize(x))}, wide
        ).values()
        print(f"quantizing its {m}x{k} activations: {us:.1f} us")


if __name__ == "__main__":
    main()
