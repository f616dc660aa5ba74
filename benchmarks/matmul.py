"""jax_ext.matmul and its gradients beside XLA and Pallas, in bfloat16."""

import argparse
import functools
import itertools
from collections.abc import Callable

import harness
import jax
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as pallas

from jax_ext._testing import cases
from jax_ext._testing.check import gradients

CASE = cases.for_team(1)["matmul"]
# M, N and K, and the least speed relative to XLA's.
TARGETS = {
    (4096, 4096, 4096): 0.97,
    (8192, 8192, 8192): 0.97,
    (4096, 14336, 4096): 0.97,
    (16, 14336, 4096): 0.95,
    (16, 4096, 14336): 0.95,
    (1000, 3000, 5000): 0.85,
}


def gradient(product: Callable[..., jax.Array], which: int) -> Callable[..., jax.Array]:
    return lambda *arrays: gradients(product)(*arrays)[which]


def pallas_candidates() -> dict[str, Callable[..., jax.Array]]:
    """Pallas's example kernel with 128 x 256 tiles and clusters, in several grid orders."""
    dimension = pallas.MatmulDimension
    return {
        f"{minor}{width}": functools.partial(
            pallas.matmul,
            c=None,
            config=pallas.TuningConfig(
                tile_m=128,
                tile_n=128,
                tile_k=64,
                max_concurrent_steps=4,
                grid_minor_dim=minor,
                grid_tile_width=width,
                wg_dimension=dimension.N,
                cluster_dimension=dimension.M,
            ),
        )
        for minor, width in itertools.product(dimension, (4, 8))
    }


def compare(
    label: str,
    sides: tuple[int, int, int],
    functions: dict[str, Callable[..., jax.Array]],
    sets: list[harness.Inputs],
) -> None:
    times = harness.kernel_times(functions, sets, like="XLA")
    ours, xla = times.pop("ours"), times.pop("XLA")
    flops, least_bytes = CASE.flops(*sides), CASE.least_bytes(sides)
    rates = f"{flops / ours / 1e6:4.0f} TFLOP/s {least_bytes / ours / 1e6:.2f} TB/s"
    line = f"{label:19} ours {ours:7.1f} us {rates} | XLA {xla:7.1f} us"
    line += f" | Pallas {min(times.values()):7.1f} us" if times else f" | {'':17}"
    line += f" | speed over XLA's {harness.at_least(xla / ours, TARGETS.get(sides))}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="MxNxK", help="default: those with targets")
    shapes = [tuple(map(int, shape.split("x"))) for shape in parser.parse_args().shapes]
    harness.start()
    for m, n, k in shapes or TARGETS:
        sets = harness.random_inputs([*CASE.shapes(m, n, k), (m, n)])
        products = {"ours": CASE.ours, "XLA": CASE.plain}
        # Pallas's kernel takes only whole tiles, and no transposed operand.
        peers = pallas_candidates() if m % 2048 == n % 2048 == k % 64 == 0 else {}
        compare(f"{m}x{n}x{k}", (m, n, k), products | peers, [s[:2] for s in sets])
        if min(m, n, k) < 4096:  # Only training's large shapes have targets for their gradients.
            continue
        for which, operand in enumerate("ab"):
            backward = {name: gradient(product, which) for name, product in products.items()}
            compare(f"{m}x{n}x{k} d{operand}", (m, n, k), backward, sets)


if __name__ == "__main__":
    main()
