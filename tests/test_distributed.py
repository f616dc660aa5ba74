"""psum across jax.distributed processes. On one GPU they take turns, which tests no timing."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from psum_cases import CASES, assert_shards, per_rank, sum_over_x
from support import whole_numbers

import jax_ext
from jax_ext._collective import Team
from jax_ext._compiler.headers import KERNELS


def world():
    return Mesh(jax.devices(), "x")


def check_sum(mesh, count):
    x = whole_numbers(count, (mesh.size, count), np.float32)
    assert_shards(per_rank(mesh, sum_over_x)(x), x.sum(0))


def all_cases():
    for case in CASES:
        print(case.__name__)
        case(world())
    if jax.default_backend() == "gpu":
        # Every rank has the same bits: those of adding in rank order.
        x = np.random.default_rng(0).normal(size=(jax.device_count(), 100_001)).astype(np.float32)
        assert_shards(per_rank(world(), sum_over_x)(x), sum(x[1:], x[0]))


def test_two_cpu_processes(run_ranks):
    assert all(CASES[-1].__name__ in log for log in run_ranks(all_cases, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_gpu_processes(run_ranks, ranks):
    assert all(CASES[-1].__name__ in log for log in run_ranks(all_cases, ranks))


def programs_queued_without_waiting():
    grid = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    x = whole_numbers(0, (4, 1 << 16), np.float32)
    want = np.tile(x.reshape(2, 2, -1).sum(0), (2, 1))

    def slow(x):
        return jax.lax.fori_loop(0, 10, lambda i, total: total + jax_ext.psum(i * x, "a"), 0 * x)

    # A program with nested groups makes XLA split its own communicators again.
    def nested(x):
        return [reduce(x, axes) for reduce in (jax_ext.psum, jax.lax.psum) for axes in ("a", both)]

    both = ("a", "b")
    results = [per_rank(grid, body, jax.P(both))(x) for body in (slow, nested, slow)]
    assert_shards(results, [45 * want, [want, x.sum(0)] * 2, 45 * want])


@pytest.mark.gpu
def test_programs_queued_without_waiting(run_ranks):
    run_ranks(programs_queued_without_waiting, 4)


def uneven_allocations():
    rank, held = jax.process_index(), []
    check_sum(world(), 256)
    for count in (1 << 12, 1 << 20, 1 << 24):
        # Only two of the ranks grow their collective memory, and only one holds arrays.
        if rank < 2:
            check_sum(Mesh(jax.devices()[:2], "x"), 3 * count)
        if rank == 0:
            held.append(jnp.ones(count + 7))
            time.sleep(0.2)
        check_sum(world(), count)
        check_sum(world(), 256)


@pytest.mark.gpu
@pytest.mark.parametrize("preallocate", ["false", "true"])
def test_ranks_that_allocate_differently(run_ranks, preallocate):
    memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": preallocate, "XLA_CLIENT_MEM_FRACTION": "0.05"}
    run_ranks(uneven_allocations, 3, environment=memory)


def one_rank_stays_away():
    check_sum(world(), 256)
    os.environ["JAX_EXT_TIMEOUT_S"] = "1"
    if jax.process_index() == 0:
        with pytest.raises(Exception, match=r"'jax_ext_psum': rank 1 .* within 1 s"):
            check_sum(world(), 256)


def ranks_disagree_on_the_shape():
    check_sum(world(), 256)
    with pytest.raises(Exception, match=r"'jax_ext_psum': rank \d .* another shape"):
        check_sum(world(), 512 + jax.process_index())


def separate_hosts():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    with pytest.raises(Exception, match=r"device API cannot reach all 2 ranks.*jax\.lax"):
        check_sum(world(), 256)


def windows_disabled():
    os.environ["NCCL_WIN_ENABLE"] = "0"
    with pytest.raises(Exception, match="NCCL_WIN_ENABLE"):
        check_sum(world(), 256)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "body", [one_rank_stays_away, ranks_disagree_on_the_shape, separate_hosts, windows_disabled]
)
def test_fault_is_an_error(run_ranks, body):
    run_ranks(body, 2, deadline_s=90)


LONELY = """
#include "team.cuh"
__global__ void lonely(const __grid_constant__ jax_ext::Team team, float*) {
  if (team.rank == 0) jax_ext::TeamBarrier(team, "lonely_operation").sync();
}
"""


def one_kernel_skips_the_barrier():
    lonely = jax_ext.kernel(LONELY, name="lonely", include_dirs=[KERNELS])(
        lambda x: jax_ext.Launch(args=[Team(("x",)), x], outputs=x, grid=1, block=64)
    )
    jax.block_until_ready(per_rank(world(), lonely)(np.ones((2, 4), np.float32)))


@pytest.mark.gpu
def test_device_barrier_gives_up(run_ranks):
    timeout = {"JAX_EXT_TIMEOUT_S": "1"}
    logs = run_ranks(one_kernel_skips_the_barrier, 2, environment=timeout, expect_failure=True)
    assert "lonely_operation" in logs[0]
    assert "did not arrive" in logs[0]


def rank_one_fails():
    assert jax.process_index() == 0, "planted failure"


def test_fixture_reports_each_log_and_keeps_its_deadline(run_ranks):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)--- rank 1 ---.*planted failure"):
        run_ranks(rank_one_fails, 2)
    with pytest.raises(pytest.fail.Exception, match=r"exit codes \[-9, -9\]"):
        run_ranks(all_cases, 2, deadline_s=0.1)
