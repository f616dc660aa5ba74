"""How long the first call of a matmul takes, with an empty kernel cache and with a full one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import jax

import jax_ext

TARGET_SECONDS = 3
SHAPES = [(4096, 4096, 4096), (16, 4096, 14336), (1000, 3000, 5000)]


def first_calls() -> None:
    harness.start()
    for m, n, k in SHAPES:
        (inputs,) = jax.block_until_ready(harness.random_inputs([(m, k), (k, n)], most=1))
        begin = time.perf_counter()
        jax.jit(jax_ext.matmul)(*inputs).block_until_ready()
        seconds = time.perf_counter() - begin
        print(f"  {m}x{n}x{k}: {seconds:.2f} s {harness.below(seconds, TARGET_SECONDS, ' s')}")


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for process in ("first", "second"):
            before = {entry.stat().st_ino for entry in Path(cache).iterdir()}
            # NVRTC has a cache of its own, which would hide the time to compile.
            environment = {**os.environ, "JAX_EXT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, __file__, "--child"], env=environment, check=True)
            written = {entry.stat().st_ino for entry in Path(cache).iterdir()} - before
            print(f"The {process} process compiled {len(written)} kernels.", flush=True)


if __name__ == "__main__":
    first_calls() if "--child" in sys.argv else main()
