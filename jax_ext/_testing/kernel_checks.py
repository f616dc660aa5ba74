"""Checks of kernels written as a user would: on one device, and reaching into peers' memory."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ext
from jax_ext import Buffer, Launch, Shared, Team, TensorMap
from jax_ext._testing.check import AXIS, Check, Comparison, Needs, on_each, ring, whole_operands

_STRIP = 256
_COUNT = 4 * _STRIP - 24  # The last strip is short.

_ON_ONE_DEVICE = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;

__global__ void double_by_tma(const __grid_constant__ TensorMap x,
                              const __grid_constant__ TensorMap y, int count) {
  __shared__ alignas(128) float strip[STRIP];
  __shared__ Mbarrier loaded;
  const int start = blockIdx.x * STRIP;
  if (start >= count) return;
  loaded.init(1);
  loaded.arrive_expecting(sizeof strip);
  tma_load(strip, x, loaded, start);
  loaded.wait(0);
  for (float& value : strip) value *= 2;
  fence_async_proxy();
  tma_store(y, strip, start);
  tma_store_commit();
  tma_store_wait();
}
"""

_WITH_PEERS = """
#include <jax_ext/collective.cuh>
#include <jax_ext/hopper.cuh>
using namespace jax_ext;

// Adds the previous rank's `x` and our own to the next rank's `y`.
__global__ void relay(const __grid_constant__ Team team, Shared<float> y, Shared<const float> x) {
  team.sync();
  y.on((team.rank + 1) % team.size)[threadIdx.x] +=
      x.on((team.rank + team.size - 1) % team.size)[threadIdx.x] + x.on(team.rank)[threadIdx.x];
  team.sync();
}

// Stores that sum there.
__global__ void relay_by_tma(const __grid_constant__ Team team, SharedTensorMap y,
                             SharedTensorMap x) {
  __shared__ alignas(128) float theirs[STRIP], ours[STRIP];
  __shared__ Mbarrier loaded;
  const int start = blockIdx.x * STRIP;
  team.sync();
  if (threadIdx.x == 0) {
    loaded.init(1);
    loaded.arrive_expecting(sizeof theirs + sizeof ours);
    tma_load(theirs, x.on((team.rank + team.size - 1) % team.size), loaded, start);
    tma_load(ours, x.on(team.rank), loaded, start);
    loaded.wait(0);
    for (int i = 0; i < STRIP; ++i) ours[i] += theirs[i];
    fence_async_proxy();
    tma_store(y.on((team.rank + 1) % team.size), ours, start);
    tma_store_commit();
    tma_store_wait();
  }
  team.sync();
}

__global__ void sum_by_multimem(const __grid_constant__ Team team, Shared<const int> x, int* y) {
  int sum = ABSENT;
  team.sync();
  if (const int* all = x.multimem()) {
    asm volatile("fence.proxy.alias;" ::: "memory");
    asm volatile("multimem.ld_reduce.relaxed.sys.global.add.s32 %0, [%1];"
                 : "=r"(sum)
                 : "l"(__cvta_generic_to_global(all + threadIdx.x))
                 : "memory");
  }
  y[threadIdx.x] = sum;
  team.sync();
}
"""
_ABSENT = -1 << 20
_CONSTANTS = {"STRIP": _STRIP, "ABSENT": _ABSENT}


def _relay_with_lax(x: jax.Array) -> jax.Array:
    onward = ring(lax.axis_size(AXIS))
    return lax.ppermute(lax.ppermute(x, AXIS, onward) + x, AXIS, onward)


@jax_ext.kernel(_ON_ONE_DEVICE, reference=lambda x: 2 * x)
def double_by_tma(x: Buffer) -> Launch:
    y = Buffer(x.shape, x.dtype)
    args = [TensorMap(x, (_STRIP,)), TensorMap(y, (_STRIP,)), x.size]
    grid = max(jax_ext.multiprocessor_count(), -(-x.size // _STRIP))
    return Launch(args=args, outputs=y, grid=grid, block=1, constants=_CONSTANTS)


@jax_ext.kernel(_WITH_PEERS, reference=lambda y, x, symmetric=False: y + _relay_with_lax(x))
def relay(y: Buffer, x: Buffer, *, symmetric: bool = False) -> Launch:
    args = [Team(AXIS), Shared(y, symmetric=symmetric), Shared(x, symmetric=symmetric)]
    return Launch(args=args, outputs=y, grid=1, block=x.size, constants=_CONSTANTS)


@jax_ext.kernel(_WITH_PEERS, reference=_relay_with_lax)
def relay_by_tma(x: Buffer) -> Launch:
    y = Buffer(x.shape, x.dtype)
    args = [Team(AXIS), Shared(TensorMap(y, (_STRIP,))), Shared(TensorMap(x, (_STRIP,)))]
    return Launch(args=args, outputs=y, grid=-(-x.size // _STRIP), block=32, constants=_CONSTANTS)


@jax_ext.kernel(_WITH_PEERS, reference=lambda x: jnp.full_like(x, _ABSENT))
def sum_by_multimem(x: Buffer) -> Launch:
    y = Buffer(x.shape, x.dtype)
    # Only a symmetric array is sure to lie at one place on every rank, as multimem needs.
    args = [Team(AXIS), Shared(x, symmetric=True), y]
    return Launch(args=args, outputs=y, grid=1, block=x.size, constants=_CONSTANTS)


def checks(ranks: int) -> Iterator[Check]:
    one, two = (
        whole_operands(ranks, *[(_COUNT,)] * n, dtype=np.float32, limit=999) for n in (1, 2)
    )
    names = "kernel", "Buffer", "Launch", "TensorMap", "multiprocessor_count"
    yield Check(names, "TMA", Needs.DEVICE, Comparison(double_by_tma, one, lambda x: 2 * x))

    def relayed(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return y + np.roll(x, 1, 0) + np.roll(x, 2, 0)

    def with_peers(label: str, comparison: Comparison, *names: str) -> Check:
        return Check(("Team", "Shared", "kernel", *names), label, Needs.PEER_MEMORY, comparison)

    by_tma = Comparison(relay_by_tma, one, lambda x: relayed(0 * x, x))
    in_heap = Comparison(
        lambda y, x: relay(y, x, symmetric=True), two, relayed, symmetric=True, donate=(0,)
    )
    yield with_peers("peers' buffers", Comparison(relay, two, relayed).back_to_back())
    yield with_peers("peers' tensor maps", by_tma.back_to_back(), "TensorMap")
    yield with_peers("peers' symmetric arrays", in_heap, "symmetric")
    summed = Comparison(
        sum_by_multimem,
        whole_operands(ranks, (_STRIP,), dtype=np.int32, limit=999),
        lambda x: on_each(ranks, x.sum(0)),
        symmetric=True,
        why_not_checked=_why_no_multimem,
    )
    yield with_peers("multimem", summed)


def _why_no_multimem(sums: jax.Array) -> str | None:
    absent = all((np.asarray(shard.data) == _ABSENT).all() for shard in sums.addressable_shards)
    return "these devices have no multimem" if absent else None
