"""A collective kernel for any hosts: each rank puts its array into the next rank's result."""

import argparse

import jax
import jax.numpy as jnp
from jax import P, lax
from ring_shift import with_lax

import jax_ext
from jax_ext._testing import processes

SOURCE = """
#include <jax_ext/gin.cuh>
using namespace jax_ext;

__global__ void ring_put(const __grid_constant__ Team team, Shared<const T> x, Shared<T> y, int n) {
  Gin gin(team);
  gin.barrier();  // The next rank's kernel has started, so its result is ours to write.
  gin.put((team.rank + 1) % team.size, y, 0, x, 0, n, /*signal=*/0);
  gin.wait(/*signal=*/0);  // The previous rank's put has arrived.
}
"""


@jax_ext.kernel(SOURCE, reference=with_lax)
def ring_put(x: jax_ext.Buffer, *, axis_name: str) -> jax_ext.Launch:
    team, y = jax_ext.Team(axis_name, gin=jax_ext.Gin(signals=1)), jax_ext.Buffer(x.shape, x.dtype)
    args = [team, jax_ext.Shared(x), jax_ext.Shared(y), x.size]
    return jax_ext.Launch(args=args, outputs=y, grid=1, block=256, constants={"T": x.dtype})


def run(_: argparse.Namespace) -> None:
    ranks = jax.device_count()

    @jax.jit
    @jax.shard_map(mesh=jax.sharding.Mesh(jax.devices(), "ring"), in_specs=(), out_specs=P())
    def count_wrong() -> jax.Array:
        own = jnp.arange(100_000) * ranks + lax.axis_index("ring")
        x, wrong = own, 0 * own[0]
        for step in range(1, ranks + 1):
            x = ring_put(x, axis_name="ring")
            wrong += jnp.sum(x != own - own[0] + (own[0] - step) % ranks)
        return jax_ext.psum(wrong, "ring")

    assert count_wrong() == 0
    route = "the kernel" if jax.default_backend() == "gpu" else "the reference, without a GPU"
    processes.say(f"Went round a ring of {ranks} with {route}.")


if __name__ == "__main__":
    processes.main(run, argparse.ArgumentParser(description=__doc__))
