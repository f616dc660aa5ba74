"""Across simulated hosts, whose ranks are processes that take turns on the GPU."""

import functools
import itertools
import os
import re
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from distributed.mixed_calls import CALLS_IN_A_ROUND, mixed_calls
from kernel import peer_kernel_cases
from ops import fused_cases
from ops.collective_matmul import cases as product_cases
from ops.collectives import cases
from ops.overlap import cases as overlap_cases
from ops.ragged_all_to_all import cases as ragged_cases
from ring_across_hosts import ring_put
from support.arrays import whole_numbers
from support.mesh import (
    assert_shards,
    check_sum,
    exit_together,
    per_rank,
    run_cases,
    sum_over_x,
    world,
)

import jax_ext
from hosts import gin_cases
from jax_ext import _native
from jax_ext._cli import job, selftest
from jax_ext._testing import hosts
from jax_ext._testing.cases.ragged_all_to_all import expect_sent, packed_slices, send
from jax_ext._testing.check import ring

pytestmark = pytest.mark.gpu

DELAY_US = 3000  # Longer than a rank's turn on the GPU.


def grid(count, each):
    return [host for host in range(count) for _ in range(each)]


def connect_nccl(mesh):
    """NCCL's first send can hold the driver until the GPU is idle, and our network needs it."""
    shift = functools.partial(jax_ext.ppermute, axis_name="x", perm=ring(mesh.size))
    x = whole_numbers(0, (mesh.size, 1 << 20))
    assert_shards(per_rank(mesh, shift)(x), np.roll(x, 1, 0))


def by_our_kernels(checks, mesh=None):
    connect_nccl(mesh or world())
    hosts.delay(DELAY_US)
    run_cases(checks, mesh)
    assert _native.counters()["staged_calls"] and hosts.sent().messages
    print("all ran")


def main_cases(mesh=None):
    by_our_kernels(
        [
            cases.large_messages,
            cases.derivatives_equal_those_of_lax,
            product_cases.product_derivatives_equal_those_of_lax,
            fused_cases.in_a_loop_and_under_vmap,
            ragged_cases.ragged_gradients_add_rows_that_were_sent_twice,
            *gin_cases.CASES[:2],
        ],
        mesh,
    )


def other_cases():
    by_our_kernels(
        [
            cases.reductions_of_each_dtype,
            cases.moves_keep_every_bit,
            cases.partial_permutations,
            cases.halves_are_summed_in_float32,
            cases.means_whose_sums_overflow,
            cases.nan_wins_an_extreme,
            cases.subgroups,
            overlap_cases.many_leaves,
            overlap_cases.every_start,
            overlap_cases.weights_are_prefetched,
            ragged_cases.ragged_slices_that_are_empty_or_touch,
            *gin_cases.CASES[2:],
            gin_cases.nccls_own_calls_and_signals_that_wrap,
        ]
    )


LAYOUTS = {
    "2x1": grid(2, 1),
    "2x2": grid(2, 2),
    "2x4": grid(2, 4),
    "4x2": grid(4, 2),
    "2x8": grid(2, 8),
    "shuffled": [0, 1, 1, 0],
}


@pytest.mark.parametrize(
    ("layout", "body"), [*((name, main_cases) for name in LAYOUTS), ("2x2", other_cases)]
)
def test_results(run_ranks, layout, body):
    on = LAYOUTS[layout]
    for log in run_ranks(body, len(on), hosts=on, deadline_s=400):
        assert "all ran" in log and "host API" not in log and "RuntimeWarning" not in log


def without_the_last_rank():
    """XLA compiles nothing for a job whose hosts differ, but a mesh may leave devices out."""
    if jax.process_index() < 3:
        main_cases(jax.sharding.Mesh(jax.devices()[:3], "x"))
    job.gather(None, seconds=240)


def test_hosts_with_unequal_numbers_of_ranks(run_ranks):
    # Otherwise each compilation waits for the rank that stays out.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false"
    logs = run_ranks(without_the_last_rank, 4, hosts=grid(2, 2), environment={"XLA_FLAGS": flags})
    assert all("all ran" in log and "host API" not in log for log in logs[:3])


def count_traffic():
    """Beside the least that one rank must send to the other hosts."""
    mesh = world()
    size, count = mesh.size, len({device.partition_index for device in mesh.devices})
    each, (_, piece) = size // count, _native.link_layout(count)

    def check(name, body, x, chunks, peers=count - 1):
        """Each of `chunks` goes to `peers` others."""
        run = per_rank(mesh, body)
        jax.block_until_ready(run(*x))
        job.gather(None)
        before = hosts.sent()
        jax.block_until_ready(run(*x))
        job.gather(None)
        sent = np.mean(job.gather(np.subtract(hosts.sent(), before).tolist()), 0)
        least = peers * np.array([sum(chunks), sum(-(-chunk // piece) for chunk in chunks)])
        print(f"{name}: bytes {sent[0] / least[0]:.4f}, messages {sent[1] / least[1]:.4f}")
        assert (0.999 * least <= sent).all() and (sent <= 1.05 * least).all(), (name, sent, least)

    x = whole_numbers(0, (size, size, 1 << 19), jnp.bfloat16)
    chunk, wide = x[0, 0].nbytes, 2 if each > 1 else 1

    def rounded_sum(x):
        with jax_ext.collective_tuning(round_per_host=True):
            return sum_over_x(x)

    check("psum", sum_over_x, [x], [wide * chunk, chunk])
    check("psum, rounded", rounded_sum, [x], [chunk, chunk])
    check("pmax", lambda x: jax_ext.pmax(x, "x"), [x], [chunk, chunk])
    check("psum_scatter", lambda x: jax_ext.psum_scatter(x, "x"), [x], [wide * chunk])
    check("all_gather", lambda x: jax_ext.all_gather(x[0], "x"), [x], [chunk])
    check("all_to_all", lambda x: jax_ext.all_to_all(x, "x", 0, 0), [x], [each * chunk])
    swap = functools.partial(jax_ext.ppermute, axis_name="x", perm=[(0, size - 1), (size - 1, 0)])
    check("ppermute", lambda x: swap(x[0, :50_000]), [x], [100_000], 2 / size)

    sizes = np.random.default_rng(0).integers(0, 200, (size, size))
    rows, slices = whole_numbers(1, (size, 200 * size, 512)), packed_slices(sizes)
    before = hosts.sent().bytes
    got = per_rank(mesh, send)(rows, 0 * rows, *slices)
    assert_shards(got, expect_sent(rows, 0 * rows, *slices))
    job.gather(None)
    on = np.arange(size) // each
    ratio = sum(job.gather(hosts.sent().bytes - before)) / sizes[on[:, None] != on].sum() / 1024
    print(f"ragged_all_to_all: bytes {ratio:.4f}")
    assert 1 <= ratio <= 1.05


@pytest.mark.parametrize("layout", [grid(2, 2), grid(3, 1)], ids=["2x2", "3x1"])
def test_traffic_is_the_least(run_ranks, layout):
    assert "ragged_all_to_all: bytes" in run_ranks(count_traffic, len(layout), hosts=layout)[0]


def many_calls():
    hosts.delay(DELAY_US)
    rounds = -(-int(os.environ["CALLS"]) // CALLS_IN_A_ROUND)
    body = functools.partial(mixed_calls, rounds=rounds)
    start, run = time.monotonic(), per_rank(world(), body, check_vma=False)
    wrong, calls = run(np.ones(jax.device_count(), np.uint32))
    assert_shards([wrong, calls], [np.int32(0), np.int32(rounds * CALLS_IN_A_ROUND)])
    print(f"{rounds * CALLS_IN_A_ROUND} calls were right, in {time.monotonic() - start:.0f} s")


@pytest.mark.parametrize(("layout", "calls"), [("2x1", 10_000), ("2x2", 500)])
def test_mixed_calls_under_delays(run_ranks, layout, calls):
    on, settings = LAYOUTS[layout], {"CALLS": str(calls)}
    logs = run_ranks(many_calls, len(on), hosts=on, environment=settings, deadline_s=500)
    assert all("calls were right" in log for log in logs)


def a_host_is_killed():
    shift = functools.partial(ring_put, axis_name="x")
    run = per_rank(world(), shift if os.environ["BY_USER"] else sum_over_x)
    x = np.ones((2, 1000), np.float32)
    jax.block_until_ready(run(x))
    job.gather(None)
    if jax.process_index() == 1:
        os.execl("/bin/true", "true")  # As sudden as a kill, but the launcher lets the other go on.
    os.environ["JAX_EXT_TIMEOUT_S"], start = "2", time.monotonic()
    with pytest.raises(Exception, match="rank 1 did not arrive within JAX_EXT_TIMEOUT_S"):
        jax.block_until_ready(run(x))
    print(f"It took {time.monotonic() - start:.0f} s", flush=True)
    os._exit(0)


@pytest.mark.parametrize("by_user", ["", "1"], ids=["psum", "kernel"])
def test_a_killed_host_is_an_error_on_the_others(run_ranks, by_user):
    logs = run_ranks(a_host_is_killed, 2, hosts=[0, 1], environment={"BY_USER": by_user})
    assert re.search("It took [2-5] s", logs[0])


def hosts_disagree():
    runs = [per_rank(world(), sum_over_x), per_rank(world(), lambda x: jax_ext.pmax(x, "x"))]
    x = np.ones((2, 1001), np.float32)
    for run in runs:
        jax.block_until_ready(run(x))
    with pytest.raises(Exception, match="is in a different collective"):
        jax.block_until_ready(runs[jax.process_index()](x))
    exit_together()


def signal_was_not_declared():
    run = per_rank(world(), functools.partial(gin_cases.misuse, peer=0, signal=1))
    with pytest.raises(Exception, match=r"'misuse'.*raise the count in jax_ext\.Gin"):
        jax.block_until_ready(run(np.zeros((2, 1), np.int32)))
    exit_together()


@pytest.mark.parametrize("body", [hosts_disagree, signal_was_not_declared])
def test_faults(run_ranks, body):
    run_ranks(body, 2, hosts=[0, 1], deadline_s=90)


def without_gin():
    run_cases([cases.large_messages, ragged_cases.ragged_gradients_add_rows_that_were_sent_twice])
    assert not _native.counters()["staged_calls"] and not hosts.sent().messages
    with pytest.raises(Exception, match=r"'ring_put'.*NCCL has no GIN here.*NCCL_GIN_ENABLE=0"):
        shift = per_rank(world(), functools.partial(ring_put, axis_name="x"))
        jax.block_until_ready(shift(np.ones((4, 8), np.int32)))
    check_sum(world(), 256)


def test_without_gin(run_ranks):
    logs = run_ranks(without_gin, 4, hosts=grid(2, 2), environment={"NCCL_GIN_ENABLE": "0"})
    assert all("use NCCL's host API: NCCL has no GIN here" in log for log in logs)


def checks_itself():
    assert selftest.run(selftest.known_names()) == 0


def test_selftest(run_ranks):
    log = run_ranks(checks_itself, 4, hosts=grid(2, 2), deadline_s=400)[0]
    for name in ("psum", "ppermute", "all_gather_matmul", "ragged_all_to_all", "Gin"):
        assert re.search(f"passed +{name} .*across hosts", log)


OWN_SHARED_MEMORY = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char* own(const char* name, char* room) {
  return strncmp(name, "/jax_ext", 8) ? name : (sprintf(room, "%s-%d", name, getpid()), room);
}
int shm_open(const char* name, int flags, unsigned mode) {
  return ((int (*)())dlsym(RTLD_NEXT, "shm_open"))(own(name, (char[300]){0}), flags, mode);
}
int shm_unlink(const char* name) {
  return ((int (*)())dlsym(RTLD_NEXT, "shm_unlink"))(own(name, (char[300]){0}));
}
"""


def in_containers():
    check_sum(world(), 256)
    run_cases([*peer_kernel_cases.CASES[:3], fused_cases.in_a_loop_and_under_vmap])
    assert _native.counters()["staged_calls"] and not _native.counters()["host_calls"]
    run_cases([cases.large_messages])


def test_ranks_that_share_no_dev_shm(run_ranks, tmp_path):
    library = tmp_path / "own.so"
    command = ["cc", "-std=gnu11", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=OWN_SHARED_MEMORY, text=True, check=True)
    logs = run_ranks(in_containers, 2, environment={"LD_PRELOAD": str(library)})
    assert all("large_messages" in log for log in logs)


def nine_on_one_host():
    run_cases([*peer_kernel_cases.CASES[:3], gin_cases.puts_of_any_size, cases.large_messages])


def test_more_than_eight_ranks_on_a_host(run_ranks):
    assert all("large_messages" in log for log in run_ranks(nine_on_one_host, 9))


@pytest.mark.several_gpus
@pytest.mark.parametrize("case", gin_cases.CASES, ids=lambda case: case.__name__)
def test_a_kernel_with_gin_runs_within_a_host(case):
    case(world())


def new_calls_behind_new_kernels():
    """In one group, and in pairs that share no collective."""
    for size, count in itertools.product({2, jax.device_count()}, range(1, 9)):
        devices = jax.devices()[: jax.device_count() // size * size]
        mesh = jax.sharding.Mesh(np.reshape(devices, (-1, size)), ("y", "x"))
        x = whole_numbers(count, (mesh.size, size, count), np.int16, 999)
        run = per_rank(mesh, lambda x, n=count: gin_cases.trade(x + n), jax.P(("y", "x")))
        traded = x.reshape(-1, size, size, count).swapaxes(1, 2).reshape(x.shape)
        assert_shards(run(x), traded + count)


@pytest.mark.several_gpus
def test_ranks_of_one_process_meet_while_xla_loads_their_kernels(run_alone):
    run_alone(new_calls_behind_new_kernels, JAX_EXT_TIMEOUT_S="20")


@pytest.mark.parametrize("case", gin_cases.CASES[:2], ids=lambda case: case.__name__)
def test_a_kernel_with_gin_runs_alone(default_device, case):
    case(jax.sharding.Mesh([default_device], "x"))
