"""Helpers that several test files use."""

import contextlib
import gc
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import seats
from cuda.pathfinder import find_nvidia_binary_utility

import jax_ext
from jax_ext import _lowering

SAXPY = """
__global__ void saxpy(const float* x, const float* y, float* out, float scale, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = scale * x[i] + y[i];
}
"""


@jax_ext.kernel(SAXPY, reference=lambda x, y, scale=2.0: scale * x + y)
def saxpy(x, y, *, scale=2.0):
    out = jax_ext.Buffer(x.shape, x.dtype)
    return jax_ext.Launch(
        args=[x, y, out, scale, x.size], outputs=out, grid=-(-x.size // 128), block=128
    )


def whole_numbers(seed, shape, dtype=jnp.bfloat16, limit=3):
    """Small integers, whose products and sums are exact in float32."""
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(dtype)


def small_operands(*shapes, dtype=jnp.bfloat16):
    """Of -1, 0 and 1, so that results this small are exact even in bfloat16."""
    return [whole_numbers(seed, shape, dtype, limit=1) for seed, shape in enumerate(shapes)]


def with_gradients(function):
    def run(*args):
        out, backward = jax.vjp(function, *args)
        return out, backward(whole_numbers(9, out.shape, out.dtype, limit=1))

    return run


# Every dtype of JAX's that takes a byte or more. JAX 0.12 names three that no array can have yet.
BYTE_DTYPES = sorted(
    {
        x.dtype
        for name, x in vars(jnp).items()
        if isinstance(x, type(jnp.float32))
        and jax.dtypes.itemsize_bits(x.dtype) >= 8
        and name not in ("complex32", "bcomplex32", "float8_e5m3fnu")
    }
    | {np.dtype(bool)},
    key=str,
)


def random_bits(shape, dtype):
    limit = 2 if dtype == np.bool_ else 256
    bits = np.random.default_rng(0).integers(0, limit, (*shape, dtype.itemsize), np.uint8)
    return bits.view(dtype)[..., 0]


def eventually(holds):
    """JAX releases buffers and programs on other threads, and on its next call."""
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline, jax_ext.memory_stats()
        gc.collect()
        time.sleep(0.002)


def assert_equal(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64))


def poisoned(function, *args):
    """Runs `function` with its result in a buffer that was filled with NaN."""
    result = jax.eval_shape(function, *args)
    poison = jnp.asarray(np.full(result.shape, np.nan, result.dtype))
    run = jax.jit(lambda _, *rest: function(*rest), donate_argnums=0, keep_unused=True)
    address = poison.unsafe_buffer_pointer()
    out = run(poison, *args)
    assert out.unsafe_buffer_pointer() == address or not out.size
    return out


def on_cpu(*arguments):
    return run_python(*arguments, env={**os.environ, "JAX_PLATFORMS": "cpu"})


def lower_for_gpu(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def plan_of(function, *args):
    """The plan of the last kernel that `function` calls directly."""
    *_, plan = [
        e.params["plan"] for e in jax.make_jaxpr(function)(*args).eqns if "plan" in e.params
    ]
    return plan


def machine_code(function, *args):
    return disassemble(_lowering.build(plan_of(function, *args)).cubin)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def spills(code):
    return re.findall(r"\b(?:STL|LDL)\b", code)


def run_python(*arguments, prefix=(), **options):
    ranks = dict(itertools.pairwise(arguments)).get("--ranks")
    with seats.taken(ranks) if ranks else contextlib.nullcontext():
        return subprocess.run(
            [*prefix, sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
            **options,
        )
