"""The transpose example beside XLA's transpose and a kernel that only copies."""

import runpy
from pathlib import Path

import harness
import jax.numpy as jnp

TARGET = 0.9


def main() -> None:
    harness.start()
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/tma_transpose.py"))
    # Negation reads and writes each element once. A plain copy would not show as a kernel.
    functions = {"ours": example["transpose"], "XLA": jnp.transpose, "copy": jnp.negative}
    for shape, dtype in [((8192, 8192), "float32"), ((16384, 16384), "bfloat16")]:
        sets = harness.random_inputs([shape], dtype)
        (x,) = sets[0]
        assert jnp.array_equal(example["transpose"](x), x.T)
        times = harness.kernel_times(functions, sets)
        rates = ", ".join(
            f"{name} {2 * x.nbytes / us / 1e6:.2f} TB/s" for name, us in times.items()
        )
        ratio = harness.at_least(times["copy"] / times["ours"], TARGET)
        print(f"{shape} {dtype}: {rates} | speed over the copy's {ratio}", flush=True)


if __name__ == "__main__":
    main()
