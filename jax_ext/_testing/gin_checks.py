"""Checks of a kernel that reaches its peers by GIN, written as a user would."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import lax

import jax_ext
from jax_ext import Buffer, Gin, Launch, Shared, Team
from jax_ext._testing.check import AXIS, Check, Comparison, Needs, ring, whole_operands

_BLOCKS, _COUNT = 2, 1001  # The second block's part of a row is not aligned.

_SOURCE = """
#include <jax_ext/gin.cuh>
using namespace jax_ext;

// Each block has a context, and a part of the rows. It sends `x` to the second row of the next
// rank's `y`, by way of the first row of a rank on that one's host and on its own rail.
__global__ void forward(const __grid_constant__ Team team, Shared<float> y, Shared<const float> x) {
  enum { kOnRail, kOnHost };
  Gin gin(team, blockIdx.x);
  const ncclTeam lsa = team.lsa();
  const bool is_last = lsa.rank == lsa.nRanks - 1;
  const int row = gridDim.x * COUNT, start = blockIdx.x * COUNT;
  gin.barrier();
  gin.put((team.rank + is_last * lsa.nRanks) % team.size, y, start, x, start, COUNT, kOnRail);
  gin.wait(kOnRail);
  gin.put(team.rank + 1 - is_last * lsa.nRanks, y, row + start, y, start, COUNT, kOnHost);
  gin.wait(kOnHost);
  gin.flush();
  for (int i = threadIdx.x; i < COUNT; i += blockDim.x) y.on(team.rank)[start + i] = 0;
}
"""


def _with_lax(y: jax.Array, x: jax.Array, *, symmetric: bool = False) -> jax.Array:
    return y.at[0].set(0).at[1].set(lax.ppermute(x, AXIS, ring(lax.axis_size(AXIS))))


@jax_ext.kernel(_SOURCE, reference=_with_lax)
def forward(y: Buffer, x: Buffer, *, symmetric: bool = False) -> Launch:
    team = Team(AXIS, gin=Gin(signals=2, contexts=_BLOCKS, rail_only=True))
    args = [team, Shared(y, symmetric=symmetric), Shared(x, symmetric=symmetric)]
    return Launch(args=args, outputs=y, grid=_BLOCKS, block=128, constants={"COUNT": _COUNT})


def expect_forwarded(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.stack([0 * x, np.roll(x, 1, 0), y[:, 2]], 1)


def checks(ranks: int) -> Iterator[Check]:
    row = _BLOCKS * _COUNT
    operands = whole_operands(ranks, (3, row), (row,), dtype=np.float32, limit=999)
    staged = Comparison(forward, operands, expect_forwarded).back_to_back()
    in_heap = Comparison(
        lambda y, x: forward(y, x, symmetric=True),
        operands,
        expect_forwarded,
        symmetric=True,
        donate=(0,),
    )
    yield Check(("Gin",), "puts", Needs.GIN, staged)
    yield Check(("Gin",), "puts of symmetric arrays", Needs.GIN, in_heap)
