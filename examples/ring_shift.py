"""A complete collective kernel: each rank writes its array into the next rank's result."""

import argparse

import jax
import jax.numpy as jnp
from jax import P, lax

import jax_ext
from jax_ext._testing import processes

SOURCE = """
#include <jax_ext/collective.cuh>
using namespace jax_ext;

__global__ void ring_shift(const __grid_constant__ Team team, const T* x, Shared<T> y, int count) {
  T* next = y.on((team.rank + 1) % team.size);
  team.sync();  // The next rank's kernel has started, so its result is ours to write.
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    next[i] = x[i];
  }
  team.sync();  // The previous rank has written our result.
}
"""


def with_lax(x: jax.Array, *, axis_name: str) -> jax.Array:
    size = lax.axis_size(axis_name)
    return lax.ppermute(x, axis_name, [(rank, (rank + 1) % size) for rank in range(size)])


@jax_ext.kernel(SOURCE, reference=with_lax)
def ring_shift(x: jax_ext.Buffer, *, axis_name: str) -> jax_ext.Launch:
    y = jax_ext.Buffer(x.shape, x.dtype)
    return jax_ext.Launch(
        args=[jax_ext.Team(axis_name), x, jax_ext.Shared(y), x.size],
        outputs=y,
        grid=16,
        block=256,
        constants={"T": x.dtype},
    )


def run(_: argparse.Namespace) -> None:
    ranks = jax.device_count()

    @jax.jit
    @jax.shard_map(mesh=jax.make_mesh((ranks,), ("ring",)), in_specs=(), out_specs=P())
    def count_wrong() -> jax.Array:
        rank, steps = lax.axis_index("ring"), jnp.arange(100_000) * ranks
        received = ring_shift(steps + rank, axis_name="ring")
        return jax_ext.psum(jnp.sum(received != steps + (rank - 1) % ranks), "ring")

    assert count_wrong() == 0
    route = "the kernel" if jax.default_backend() == "gpu" else "the reference, without a GPU"
    processes.say(f"Shifted round a ring of {ranks} with {route}.")


if __name__ == "__main__":
    processes.main(run, argparse.ArgumentParser(description=__doc__))
