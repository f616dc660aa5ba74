"""A complete user kernel: a matrix transpose through TMA."""

import jax
import jax.numpy as jnp

import jax_ext

SOURCE = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;

struct Tiles { T in[TILE][TILE], out[TILE][TILE]; Mbarrier loaded; };

__global__ void transpose(const __grid_constant__ TensorMap x,
                          const __grid_constant__ TensorMap y, int tiles_across) {
  Tiles& tiles = dynamic_shared<Tiles>();
  const int row = blockIdx.x / tiles_across * TILE, column = blockIdx.x % tiles_across * TILE;
  if (threadIdx.x == 0) {
    tiles.loaded.init(1);
    tiles.loaded.arrive_expecting(sizeof tiles.in);
    tma_load(tiles.in, x, tiles.loaded, row, column);
  }
  __syncthreads();
  tiles.loaded.wait(0);
  for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
    const int c = i % TILE, r = (i / TILE + c) % TILE;  // Diagonals avoid bank conflicts.
    tiles.out[c][r] = tiles.in[r][c];
  }
  fence_async_proxy();
  __syncthreads();
  if (threadIdx.x == 0) {
    tma_store(y, tiles.out, column, row);
    tma_store_commit();
    tma_store_wait_read();
  }
}
"""


@jax_ext.kernel(SOURCE, reference=lambda x, tile=64: x.T)
def transpose(x: jax_ext.Buffer, *, tile: int = 64) -> jax_ext.Launch:
    y = jax_ext.Buffer(x.shape[::-1], x.dtype)
    down, across = (-(-side // tile) for side in x.shape)
    return jax_ext.Launch(
        args=[jax_ext.TensorMap(x, (tile, tile)), jax_ext.TensorMap(y, (tile, tile)), across],
        outputs=y,
        grid=down * across,
        block=256,
        shared_memory=2 * tile * tile * x.dtype.itemsize + 8,
        constants={"T": x.dtype, "TILE": tile},
    )


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (1000, 2000))
    assert jnp.array_equal(jax.jit(transpose)(x), x.T)
    route = "the TMA kernel" if jax.default_backend() == "gpu" else "the reference, without a GPU"
    print(f"Transposed {x.shape} with {route}.")
