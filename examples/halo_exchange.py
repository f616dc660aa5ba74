"""Diffusion on a periodic grid split by rows. TMA updates each rank's halo rows in place."""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jax_ext
from jax_ext._testing import processes

AXIS = "rows"
ROWS, COLUMNS, STEPS = 64, 1000, 10
STRIP = 256

SOURCE = """
#include <jax_ext/collective.cuh>
#include <jax_ext/hopper.cuh>
using namespace jax_ext;

// Rows 0 and last are halos. Each block serves one strip of columns, at the border with the rank
// above: it fetches that rank's last real row, and hands it our first.
__global__ void exchange_halos(const __grid_constant__ Team team, SharedTensorMap grid, int last) {
  __shared__ alignas(128) float theirs[STRIP], ours[STRIP];
  __shared__ Mbarrier loaded;
  const int column = blockIdx.x * STRIP;
  team.sync();
  if (threadIdx.x == 0) {
    const TensorMap& here = grid.on(team.rank);
    const TensorMap& above = grid.on((team.rank + team.size - 1) % team.size);
    loaded.init(1);
    loaded.arrive_expecting(sizeof theirs + sizeof ours);
    tma_load(theirs, above, loaded, last - 1, column);
    tma_load(ours, here, loaded, 1, column);
    loaded.wait(0);
    tma_store(here, theirs, 0, column);
    tma_store(above, ours, last, column);
    tma_store_commit();
    tma_store_wait();
  }
  team.sync();
}
"""


def with_lax(grid: jax.Array) -> jax.Array:
    size = lax.axis_size(AXIS)
    down = [(rank, (rank + 1) % size) for rank in range(size)]
    top = lax.ppermute(grid[-2], AXIS, down)
    bottom = lax.ppermute(grid[1], AXIS, [pair[::-1] for pair in down])
    return grid.at[0].set(top).at[-1].set(bottom)


@jax_ext.kernel(SOURCE, reference=with_lax)
def exchange_halos(grid: jax_ext.Buffer) -> jax_ext.Launch:
    rows, columns = grid.shape
    strips = jax_ext.Shared(jax_ext.TensorMap(grid, (1, STRIP)))
    return jax_ext.Launch(
        args=[jax_ext.Team(AXIS), strips, rows - 1],
        outputs=grid,
        grid=-(-columns // STRIP),
        block=32,
        constants={"STRIP": STRIP},
    )


def diffuse(rows: jax.Array, fill_halos: Callable[[jax.Array], jax.Array]) -> jax.Array:
    def step(_: int, grid: jax.Array) -> jax.Array:
        grid = fill_halos(grid)
        sides = jnp.roll(grid[1:-1], 1, 1) + jnp.roll(grid[1:-1], -1, 1)
        return grid.at[1:-1].set((grid[:-2] + grid[2:] + sides) / 4)

    return lax.fori_loop(0, STEPS, step, jnp.pad(rows, [(1, 1), (0, 0)]))[1:-1]


def run(_: argparse.Namespace) -> None:
    ranks = jax.device_count()
    start = np.random.default_rng(0).random((ranks * ROWS, COLUMNS), np.float32)
    want = np.asarray(
        diffuse(jnp.asarray(start), lambda grid: jnp.pad(grid[1:-1], [(1, 1), (0, 0)], "wrap"))
    )

    mesh = jax.make_mesh((ranks,), (AXIS,))
    split = jax.shard_map(
        lambda rows: diffuse(rows, exchange_halos), mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS)
    )
    sharding = jax.NamedSharding(mesh, P(AXIS))
    got = jax.jit(split)(jax.make_array_from_callback(start.shape, sharding, start.__getitem__))
    for shard in got.addressable_shards:
        np.testing.assert_allclose(shard.data, want[shard.index], rtol=1e-6)
    route = "the kernel" if jax.default_backend() == "gpu" else "the reference, without a GPU"
    processes.say(f"{STEPS} steps on {ranks} x {ROWS} rows with {route} match one device.")


if __name__ == "__main__":
    processes.main(run, argparse.ArgumentParser(description=__doc__))
