"""A Llama-style MLP, forward and backward, split over devices with jax_ext's operations.

It checks itself against plain JAX in float32, and prints the error, the time and the kernels.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from reporting import describe_devices, describe_kernels, relative_error
from sharding import shard

import jax_ext
from jax_ext._testing import processes, timer

AXIS = "model"
# bfloat16 rounds by up to 2**-9, and a value is rounded a handful of times on its way.
TOLERANCE = 2e-2


class Weights(NamedTuple):
    gate: Any
    up: Any
    down: Any


WEIGHT_SPECS = Weights(gate=P(None, AXIS), up=P(None, AXIS), down=P(AXIS, None))


def parallel_mlp(x: jax.Array, w: Weights) -> jax.Array:
    hidden = jax_ext.gated_matmul(jax_ext.pvary(x, AXIS), w.gate, w.up)
    return jax_ext.psum(jax_ext.matmul(hidden, w.down), AXIS)


def sequence_parallel_mlp(x: jax.Array, w: Weights) -> jax.Array:
    """Each device has its own tokens, before and after."""
    both = jax_ext.all_gather_matmul(x, jnp.concatenate([w.gate, w.up], axis=1), AXIS)
    gate, up = jnp.split(both, 2, axis=1)
    return jax_ext.matmul_psum_scatter(jax.nn.silu(gate) * up, w.down, AXIS)


def plain_mlp(x: jax.Array, w: Weights) -> jax.Array:
    return (jax.nn.silu(x @ w.gate) * (x @ w.up)) @ w.down


def forward_and_backward(mlp: Callable[..., jax.Array], **compiler_options: object) -> Any:
    def step(x: jax.Array, w: Weights, dy: jax.Array) -> dict[str, jax.Array]:
        y, backward = jax.vjp(mlp, x, w)
        dx, dw = backward(dy)
        return {"y": y, "dx": dx, **{f"d_{name}": grad for name, grad in dw._asdict().items()}}

    return jax.jit(step, compiler_options=compiler_options)


def seeded(seed: int, rows: int, columns: int, scale: float = 1) -> np.ndarray:
    values = jax.random.normal(jax.random.key(seed), (rows, columns)) * scale
    return np.asarray(values.astype(jnp.bfloat16))


def seeded_weights(hidden: int, width: int) -> Weights:
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return Weights(*(seeded(i, *shape, scale=shape[0] ** -0.5) for i, shape in enumerate(shapes)))


def load_weights(path: Path, layer: int) -> Weights:
    from safetensors import SafetensorError, safe_open

    keys = [f"model.layers.{layer}.mlp.{name}_proj.weight" for name in Weights._fields]
    try:
        with safe_open(path, framework="numpy") as file:
            # Checkpoints store (outputs, inputs).
            return Weights(*(file.get_tensor(key).T.astype(jnp.bfloat16) for key in keys))
    except (OSError, SafetensorError) as error:
        sys.exit(f"--checkpoint {path}: {error}. Give a safetensors file that holds {keys[0]}.")


def run(options: argparse.Namespace) -> None:
    on_gpu = jax.default_backend() == "gpu"
    if options.checkpoint:
        w = load_weights(options.checkpoint, options.layer)
    else:
        w = seeded_weights(*((4096, 14336) if on_gpu else (256, 768)))
    hidden, width = w.gate.shape
    if width % jax.device_count():
        sys.exit(
            f"The width {width} does not split over {jax.device_count()} ranks; change --ranks."
        )
    tokens = options.tokens or (2048 if on_gpu else 128)
    if options.sequence_parallel and tokens % jax.device_count():
        sys.exit(f"{tokens} tokens do not split over {jax.device_count()} ranks; change --tokens.")
    inputs = (seeded(3, tokens, hidden), w, seeded(4, tokens, hidden))

    # The check runs once, and XLA would spend half a minute tuning its float32 products.
    check = forward_and_backward(
        plain_mlp, xla_gpu_autotune_level=0, xla_gpu_enable_triton_gemm=False
    )
    with jax.default_matmul_precision("highest"):
        want = check(*jax.tree.map(jnp.float32, inputs))

    mesh = jax.make_mesh((jax.device_count(),), (AXIS,))
    layer, rows = (
        (sequence_parallel_mlp, P(AXIS)) if options.sequence_parallel else (parallel_mlp, P())
    )
    sharded = shard(inputs, (rows, WEIGHT_SPECS, rows), mesh)
    mlp = jax.shard_map(layer, mesh=mesh, in_specs=(rows, WEIGHT_SPECS), out_specs=rows)
    step = forward_and_backward(mlp).lower(*sharded).compile()
    errors = jax.tree.map(relative_error, step(*sharded), want)
    times = timer.medians({"step": lambda: jax.block_until_ready(step(*sharded))}, timer.wall, 10)

    if jax.process_index() == 0:
        print(describe_devices(jax.device_count()))
        print(f"{tokens} tokens, hidden {hidden}, width {width}, bfloat16, JAX {jax.__version__}")
        print("Relative error:", ", ".join(f"{name} {e:.1e}" for name, e in errors.items()))
        print(f"Forward and backward: {times['step'] / 1e3:.2f} ms")
        print("jax_ext kernels:", describe_kernels(step.as_text()), flush=True)
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit(f"Rank {jax.process_index()} differs from plain JAX: {errors}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a Llama-style safetensors file")
    parser.add_argument("--layer", type=int, default=0, help="the checkpoint's layer (default: 0)")
    parser.add_argument("--tokens", type=processes.positive, help="rows of the input")
    parser.add_argument(
        "--sequence-parallel", action="store_true", help="split the tokens too, and fuse"
    )
    processes.main(run, parser)


if __name__ == "__main__":
    main()
