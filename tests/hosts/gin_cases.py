"""Checks of users' kernels with GIN that hold on any hosts. Each takes a 1-D mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from memory.symmetric_cases import jitted
from ring_across_hosts import ring_put
from support.arrays import whole_numbers
from support.mesh import IN_GRAPHS, assert_shards, per_rank, sharded

import jax_ext
from jax_ext import Buffer, Gin, Launch, Shared, Team, _native
from jax_ext._testing import gin_checks

SOURCE = """
#include <jax_ext/gin.cuh>
using namespace jax_ext;

__global__ void describe(const __grid_constant__ Team team, Shared<int> y) {
  int* words = y.on(team.rank);
  for (ncclTeam part : {team.world(), team.lsa(), team.rail()}) {
    *words++ = part.rank, *words++ = part.nRanks;
  }
  for (int peer = 0; peer < team.size; ++peer) *words++ = team.reaches(peer) + !!y.on(peer);
}

// Block b puts row b to rank b, from a scratch buffer that it then overwrites.
__global__ void trade(const __grid_constant__ Team team, const short* x, Shared<short> scratch,
                      Shared<short> y, int count) {
  Gin gin(team);
  short* row = scratch.on(team.rank) + blockIdx.x * count;
  for (int i = threadIdx.x; i < count; i += blockDim.x) row[i] = x[blockIdx.x * count + i];
  for (int round = 0; round < 3; ++round) gin.barrier();
  gin.put(blockIdx.x, y, team.rank * count, scratch, blockIdx.x * count, count, 0);
  gin.flush();
  for (int i = threadIdx.x; i < count; i += blockDim.x) row[i] = -1;
  if (blockIdx.x == 0) gin.wait(0, team.size);
}

// With NCCL's own calls alone. It then takes a signal most of the way round its 32 bits.
__global__ void by_nccl(const __grid_constant__ Team team, Shared<const int> x, Shared<int> y) {
  constexpr unsigned kLeap = 0x7ffffff0;
  Gin gin(team);
  const ncclGin network = gin.nccl();
  const int next = (team.rank + 1) % team.size;
  ncclBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), ncclTeamTagWorld(), network, 0);
  barrier.sync(ncclCoopCta(), cuda::memory_order_relaxed, ncclGinFenceLevel::Relaxed);
  const uint64_t before = network.readCounter(0);
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int half = 0; half < 2; ++half) {
      network.put(team.world(), next, y.window(next), y.offset(next) + 16 * half,
                  x.window(team.rank), x.offset(team.rank) + 16 * half, 16, ncclGin_None{},
                  ncclGin_WeakCounterInc{0});
    }
    network.signal(team.world(), next, ncclGin_StrongSignalAdd{0, kLeap});
  }
  network.waitCounter(ncclCoopCta(), 0, before + 2);
  gin.wait(0, kLeap);
}

__global__ void misuse(const __grid_constant__ Team team, int*, int peer, int signal) {
  Gin gin(team);
  gin.signal(peer, signal);
  gin.wait(0);
}
"""


@jax_ext.kernel(SOURCE)
def describe():
    team = Team("x", gin=Gin())
    y = Buffer(6 + team.size, np.int32)
    return Launch(args=[team, Shared(y)], outputs=y, grid=1, block=32)


@jax_ext.kernel(SOURCE)
def trade(x):
    scratch, y = Buffer(x.shape, x.dtype), Buffer(x.shape, x.dtype)
    args = [Team("x", gin=Gin()), x, Shared(scratch), Shared(y), x.shape[1]]
    return Launch(args=args, outputs=y, grid=x.shape[0], block=64)


@jax_ext.kernel(SOURCE)
def by_nccl(x):
    y, team = Buffer(x.shape, x.dtype), Team("x", gin=Gin(counters=1, barriers=1))
    return Launch(args=[team, Shared(x), Shared(y)], outputs=y, grid=1, block=32)


@jax_ext.kernel(SOURCE)
def misuse(x, *, peer, signal):
    return Launch(args=[Team("x", gin=Gin()), x, peer, signal], outputs=x, grid=1, block=32)


def teams_follow_the_hosts(mesh):
    hosts = np.array([getattr(device, "partition_index", 0) for device in mesh.devices])
    starts = np.flatnonzero(np.diff(hosts, prepend=-1, append=-1))
    near, ranks = np.gcd.reduce(starts), np.arange(mesh.size)
    teams = [ranks, mesh.size, ranks % near, near, ranks // near, mesh.size // near]
    reached = 2 * (ranks[:, None] // near == ranks // near)
    want = np.concatenate([np.stack(np.broadcast_arrays(*teams), 1), reached], 1)
    assert_shards(per_rank(mesh, lambda _: describe())(np.int32(ranks)), np.int32(want))


def puts_of_any_size(mesh):
    for count in (1, 4096, 700_001 // mesh.size):  # The last needs a larger arena.
        x = whole_numbers(count, (mesh.size, mesh.size, count), np.int16, 999)
        assert_shards(per_rank(mesh, trade)(x), x.swapaxes(0, 1))


def graphs_replay_signals(mesh):
    def body(x):
        shift = functools.partial(ring_put, axis_name="x")
        return shift(shift(x) + 1)

    run, before = per_rank(mesh, body, compiler_options=IN_GRAPHS), _native.counters()
    for seed in range(6):
        x = whole_numbers(seed, (mesh.size, 1000), np.int32, 999)
        assert_shards(run(x), np.roll(x, 2, 0) + 1)
    counted = {name: count - before[name] for name, count in _native.counters().items()}
    assert counted["captured_calls"] and counted["rendezvous"] <= 3 * len(mesh.local_devices)


def symmetric_arrays_stay_in_place(mesh):
    y, x = (whole_numbers(n, (mesh.size, *[3][:n], 2002), np.float32, 99) for n in (1, 0))
    in_heap = [jax_ext.symmetric.put(sharded(mesh, np.concatenate(a))) for a in (y, x)]
    step = jitted(mesh, functools.partial(gin_checks.forward, symmetric=True))
    address = in_heap[0].addressable_data(0).unsafe_buffer_pointer()
    for _ in range(3):
        in_heap[0] = step(*in_heap)
    assert_shards(in_heap[0], np.concatenate(gin_checks.expect_forwarded(y, x)))
    assert in_heap[0].addressable_data(0).unsafe_buffer_pointer() == address


def started_beside_a_collective(mesh):
    def body(x):
        future = jax_ext.start(ring_put, x, axis_name="x")
        total = jax_ext.psum(x @ x, "x") @ x
        return total, future.done()

    x = whole_numbers(0, (mesh.size, 64, 64), np.float32, 1)
    assert_shards(per_rank(mesh, body)(x), [(x @ x).sum(0) @ x, np.roll(x, 1, 0)])


CASES = [
    teams_follow_the_hosts,
    puts_of_any_size,
    graphs_replay_signals,
    symmetric_arrays_stay_in_place,
    started_beside_a_collective,
]


def nccls_own_calls_and_signals_that_wrap(mesh):
    """Only where there is a network."""
    x = whole_numbers(0, (mesh.size, 8), np.int32, 999)
    run = per_rank(mesh, lambda x: lax.fori_loop(0, 5, lambda _, y: by_nccl(y) + jnp.int32(1), x))
    assert_shards(jax.block_until_ready(run(x)), np.roll(x, 5, 0) + 5)
