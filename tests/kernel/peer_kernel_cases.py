"""Users' collective kernels, and checks of them that need GPUs. Each check takes a 1-D mesh."""

import jax
import jax.numpy as jnp
import numpy as np
from halo_exchange import AXIS, exchange_halos
from jax import P, lax
from jax.sharding import Mesh
from ring_shift import ring_shift
from support.arrays import whole_numbers
from support.mesh import assert_shards, per_rank

import jax_ext
from jax_ext import Buffer, Launch, Shared, Team

SOURCE = """
#include <jax_ext/collective.cuh>
using namespace jax_ext;

// Adds the previous rank's `first` and `input` to the next rank's `second`, then overwrites the
// next rank's `first`. `copied` gets our `input` by way of the next rank's scratch.
__global__ void relay(Shared<float> first, int count, Shared<float> copied,
                      Shared<const float> input, const __grid_constant__ Team team,
                      Shared<float> scratch, Shared<float> second) {
  const int i = threadIdx.x, next = (team.rank + 1) % team.size;
  const int previous = (team.rank + team.size - 1) % team.size;
  team.sync_relaxed();
  if (i < count) {
    second.on(next)[i] += first.on(previous)[i] + input.on(previous)[i];
    scratch.on(next)[i] = input.on(team.rank)[i];
  }
  team.sync();
  if (i < count) {
    first.on(next)[i] = team.rank;
    copied.on(next)[i] = scratch.on(next)[i];
  }
  team.sync();
}

__global__ void describe(const __grid_constant__ Team team, Shared<int> out) {
  int* facts = out.on(team.rank);
  const int next = (team.rank + 1) % team.size;
  const ncclCoopCta block{};
  ncclLsaBarrierSession<ncclCoopCta> barrier(block, team.comm, ncclTeamTagLsa(), blockIdx.x);
  const bool met = barrier.sync(block, cuda::memory_order_acq_rel, 1ull << 37) == ncclSuccess;
  if (threadIdx.x == 0) {
    facts[0] = team.rank, facts[1] = team.size;
    facts[2] = team.comm.rank, facts[3] = team.comm.nRanks;
    facts[4] = met && ncclGetPeerPointer(out.window(next), out.offset(next), next) == out.on(next);
    facts[5] = !out.multimem() || team.comm.lsaMultimem.mcBasePtr;
  }
}
"""


@jax_ext.kernel(SOURCE)
def relay(second, x, first):
    copied, scratch = Buffer(x.shape, x.dtype), Buffer(x.shape, x.dtype)
    return Launch(
        args=[
            Shared(first),
            x.size,
            Shared(copied),
            Shared(x),
            Team("x"),
            Shared(scratch),
            Shared(second),
        ],
        outputs=(first, copied, second),
        grid=1,
        block=128,
    )


@jax_ext.kernel(SOURCE)
def describe(*, axes, groups=None):
    out = Buffer(6, jnp.int32)
    team = Team(axes, axis_index_groups=groups)
    return Launch(args=[team, Shared(out)], outputs=out, grid=1, block=32)


def several_in_outs_in_any_position(mesh):
    second, x, first = whole_numbers(0, (3, mesh.size, 100), np.float32, 99)
    previous = np.roll(np.arange(mesh.size, dtype=np.float32), 1)[:, None]
    want = previous, np.roll(x, 1, 0), second + np.roll(first + x, 2, 0)
    # The operands are results too, so they must survive.
    got = per_rank(mesh, lambda *xs: (relay(*xs), xs))(second, x, first)
    assert_shards(got, (want, (second, x, first)))


def buffers_that_lie_side_by_side(mesh):
    def body(xs):
        shift = jax.vmap(lambda x: ring_shift(x, axis_name="x"))
        return [ring_shift(x + 1, axis_name="x") for x in xs], shift(jnp.stack([xs[0], -xs[0]]))

    xs = [whole_numbers(count, (mesh.size, count), np.float32, 99) for count in (3, 70_001, 64)]
    stacked = np.roll(np.stack([xs[0], -xs[0]], 1), 1, 0)
    assert_shards(per_rank(mesh, body)(xs), ([np.roll(x + 1, 1, 0) for x in xs], stacked))


def tensor_maps_of_peers(mesh):
    x = whole_numbers(0, (mesh.size, 5, 600), np.float32, 99)
    want = x.copy()
    want[:, 0], want[:, -1] = np.roll(x[:, -2], 1, 0), np.roll(x[:, 1], -1, 0)
    assert_shards(per_rank(Mesh(mesh.devices, AXIS), exchange_halos, P(AXIS))(x), want)


def metadata_follows_the_mesh(mesh):
    def check(mesh, axes, ranks, groups=None):
        size = max(ranks) + 1
        got = per_rank(mesh, lambda: describe(axes=axes, groups=groups), P(mesh.axis_names))()
        assert_shards(got, np.int32([[rank, size, rank, size, 1, 1] for rank in ranks]))

    if mesh.size == 1:
        return
    check(Mesh(np.roll(mesh.devices, 1), "x"), "x", range(mesh.size))
    if mesh.size == 4:
        check(Mesh(mesh.devices.reshape(2, 2), ("a", "b")), ("b", "a"), [0, 2, 1, 3])
        check(mesh, "x", [1, 1, 0, 0], groups=((2, 0), (3, 1)))


def result_is_a_scan_carry(mesh):
    x = whole_numbers(0, (mesh.size, 9), np.float32)
    run = per_rank(
        mesh, lambda x: lax.fori_loop(0, 5, lambda _, y: ring_shift(y, axis_name="x"), x)
    )
    assert_shards(run(x), np.roll(x, 5, 0))


IN_THE_SWITCH = """
#include <jax_ext/collective.cuh>
using namespace jax_ext;

__global__ void sum_in_the_switch(const __grid_constant__ Team team, Shared<T> x) {
  T* mine = x.multimem() + (team.rank * blockDim.x + threadIdx.x) * Vector<T>::kSize;
  team.sync_relaxed();
  multimem_store(mine, multimem_load_sum(mine));
  fence_multimem();
  team.sync();
}
"""


@jax_ext.kernel(IN_THE_SWITCH)
def sum_in_the_switch(x):
    team = Team("x")
    return Launch(
        args=[team, Shared(x, multimem=True)],
        outputs=x,
        grid=1,
        block=x.nbytes // 16 // team.size,
        constants={"T": x.dtype},
    )


def multimem_adds_or_is_refused(mesh):
    x = whole_numbers(0, (mesh.size, 128 * mesh.size), np.float32)
    try:
        got = jax.block_until_ready(per_rank(mesh, sum_in_the_switch)(x))
    except jax.errors.JaxRuntimeError as error:
        assert "Shared with multimem=True, but this group has no multimem" in str(error)
    else:
        assert_shards(got, x.sum(0))


CASES = [
    several_in_outs_in_any_position,
    buffers_that_lie_side_by_side,
    tensor_maps_of_peers,
    metadata_follows_the_mesh,
    result_is_a_scan_carry,
    multimem_adds_or_is_refused,
]
