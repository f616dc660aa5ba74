"""Collectives across jax.distributed processes. On one GPU they take turns, so races hide."""

import functools
import os
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from kernel import peer_kernel_cases
from ops.collectives import cases
from ops.overlap import cases as overlap_cases
from ring_shift import ring_shift
from support.arrays import whole_numbers
from support.mesh import (
    EACH,
    IN_GRAPHS,
    assert_shards,
    check_sum,
    per_rank,
    run_cases,
    sharded,
    sum_over_x,
    world,
)

import jax_ext
from jax_ext import _native
from jax_ext._dispatch import topology


def on_cpus():
    run_cases(cases.CASES)


def test_two_cpu_processes(run_ranks):
    assert all(cases.CASES[-1].__name__ in log for log in run_ranks(on_cpus, 2))


def on_the_device_api(checks):
    run_cases([*checks, cases.nan_wins_an_extreme, cases.sums_have_the_bits_of_rank_order])
    assert _native.counters()["device_calls"] and not _native.counters()["host_calls"]


def all_cases():
    on_the_device_api([*cases.CASES, *peer_kernel_cases.CASES])


def overlapped_cases():
    on_the_device_api([*overlap_cases.CASES, *overlap_cases.KERNEL_CASES])


def main_cases():
    checks = [cases.every_algorithm, cases.large_messages, cases.halves_are_summed_in_float32]
    on_the_device_api([*checks, peer_kernel_cases.several_in_outs_in_any_position])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "body"),
    [(2, all_cases), (3, main_cases), (4, all_cases), (8, main_cases), (3, overlapped_cases)],
)
def test_gpu_processes(run_ranks, ranks, body):
    assert all("sums_have_the_bits" in log for log in run_ranks(body, ranks))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [cases.every_algorithm, *peer_kernel_cases.CASES[:3]])
def test_one_rank(default_device, case):
    case(Mesh([default_device], "x"))


def on_the_host_api(checks):
    run_cases(checks)
    counters = _native.counters()
    assert counters["host_calls"] and not counters["device_calls"]
    shift = per_rank(world(), functools.partial(ring_shift, axis_name="x"))
    with pytest.raises(Exception, match=r"'ring_shift': it needs its peers' memory.*WIN_ENABLE"):
        jax.block_until_ready(shift(np.ones((jax.device_count(), 4), np.float32)))
    check_sum(world(), 256)


def sums_longer_than_the_staging_buffer(mesh):
    x = whole_numbers(0, (mesh.size, mesh.size, 9_000_001 // mesh.size), jnp.bfloat16)
    got = per_rank(mesh, lambda x: (sum_over_x(x), jax_ext.psum_scatter(x, "x")))(x)
    assert_shards(got, [np.float32(x).sum(0).astype(x.dtype)] * 2)


def separate_hosts():
    os.environ["NCCL_HOSTID"] = f"host{min(jax.process_index(), 1)}"
    checks = [
        cases.every_algorithm,
        cases.reductions_of_each_dtype,
        cases.moves_keep_every_bit,
        cases.partial_permutations,
        cases.halves_are_summed_in_float32,
        cases.means_whose_sums_overflow,
        cases.nan_wins_an_extreme,
        sums_longer_than_the_staging_buffer,
        overlap_cases.many_leaves,
        overlap_cases.every_start,
    ]
    on_the_host_api(checks)
    assert not _native.counters()["captured_calls"]


def windows_disabled():
    os.environ["NCCL_WIN_ENABLE"] = "0"
    # As on a machine without peer access, where lowering cannot foresee it.
    topology.expects_device_api = lambda *_: True
    on_the_host_api(
        [cases.every_algorithm, functools.wraps(replays)(functools.partial(replays, rounds=5))]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "body"), [(3, separate_hosts), (2, windows_disabled)])
def test_without_the_device_api(run_ranks, ranks, body):
    assert all("use NCCL's host API" in log for log in run_ranks(body, ranks))


def replays(mesh, rounds=100):
    body = cases.by_each_algorithm(sum_over_x)
    run, before = per_rank(mesh, body, compiler_options=IN_GRAPHS), _native.counters()
    for i in range(rounds):
        x = np.float32(i + np.arange(mesh.size))[:, None].repeat(64, 1)
        assert_shards(run(x), [x.sum(0)] * len(cases.ALGORITHMS))
    return {name: count - before[name] for name, count in _native.counters().items()}


def command_buffers():
    counted = replays(world())
    assert 0 < counted["captured_calls"] <= counted["device_calls"], counted
    assert counted["device_calls"] < 50 * jax.local_device_count(), counted
    shift = per_rank(world(), lambda x: ring_shift(x, axis_name="x"), compiler_options=IN_GRAPHS)
    for seed in range(5):
        x = whole_numbers(seed, (jax.device_count(), 1000), np.float32)
        assert_shards(shift(x), np.roll(x, 1, 0))
    assert _native.counters()["captured_calls"] > counted["captured_calls"]


def large_messages_are_not_staged():
    def each(name):
        def one(x):
            return jnp.cos(cases.whole_family(jax_ext, jnp.sin(x))[name])

        return jax.jit(jax.shard_map(one, mesh=world(), in_specs=EACH, out_specs=EACH))

    x = sharded(world(), np.ones((jax.device_count() ** 2, 1 << 20), np.float32))
    for name in ("psum", "all_gather", "psum_scatter", "all_to_all", "ppermute"):
        text = re.sub(r'cubin = "[^"]*"', "", each(name).lower(x).compile().as_text())
        assert text.count("custom-call(") == 1 and not re.search(r" copy(-start)?\(", text), text


def windows_stay_few():
    for count in range(1000, 1050):
        with jax_ext.collective_tuning(push_bytes=0):
            run = per_rank(world(), sum_over_x)
            x = whole_numbers(count, (jax.device_count(), 4 * count), np.float32)
            results = [run(x) for _ in range(20)]
        assert_shards(results[-1], x.sum(0))
    counters, ranks = _native.counters(), jax.local_device_count()
    assert counters["windows"] <= 4 * ranks, counters
    assert counters["workspace_bytes"] < ranks * jax.device_count() * (6 << 20), counters


def messages_grow_while_a_rank_is_late():
    ranks = np.arange(jax.device_count(), dtype=np.int32)

    def is_right(count, x):
        ramp = jnp.arange(count, dtype=np.int32)
        return (sum_over_x(x + ramp) == ranks.sum(dtype=np.int32) + len(ranks) * ramp).all()

    for power in range(10, 29, 3):
        time.sleep(0.2 * (jax.process_index() == power % 2))
        run = per_rank(world(), functools.partial(is_right, (1 << power) // 4))
        assert_shards(run(ranks), np.True_)


CONCURRENT = {**IN_GRAPHS, "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


def concurrent_command_buffers():
    body = cases.by_each_algorithm(sum_over_x)
    run, before = per_rank(world(), body, compiler_options=CONCURRENT), _native.counters()
    for seed in range(10):
        xs = list(whole_numbers(seed, (6, jax.device_count(), 3000), np.float32))
        assert_shards(run(xs), [[x.sum(0) for x in xs]] * len(cases.ALGORITHMS))
    assert _native.counters()["captured_calls"] == before["captured_calls"]


WHOLE_PROGRAMS = [
    command_buffers,
    concurrent_command_buffers,
    large_messages_are_not_staged,
    windows_stay_few,
    messages_grow_while_a_rank_is_late,
]


@pytest.mark.gpu
@pytest.mark.parametrize("body", WHOLE_PROGRAMS)
def test_two_processes(run_ranks, body):
    run_ranks(body, 2)


def non_blocking_communicators():
    run_cases([cases.every_algorithm, peer_kernel_cases.metadata_follows_the_mesh])
    assert _native.counters()["device_calls"] and not _native.counters()["host_calls"]


NON_BLOCKING = {
    "XLA_FLAGS": "--xla_gpu_nccl_blocking_communicators=false --xla_gpu_nccl_async_execution=true"
}


@pytest.mark.gpu
def test_non_blocking_communicators(run_ranks):
    run_ranks(non_blocking_communicators, 2, environment=NON_BLOCKING)


def programs_queued_without_waiting():
    grid = Mesh(np.reshape(jax.devices(), (2, -1)), ("a", "b"))
    x = whole_numbers(0, (grid.size, 1 << 16), np.float32)
    want = np.tile(x.reshape(2, -1, 1 << 16).sum(0), (2, 1))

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
    with jax_ext.collective_tuning(push_bytes=0):
        check_sum(world(), 256)
        for count in (1 << 12, 1 << 20, 1 << 24):
            # Only two of the ranks grow their collective memory, and only one holds arrays.
            if rank < 2:
                check_sum(Mesh(jax.devices()[:2], "x"), 3 * count)
            if rank == 0:
                held = [jnp.ones(count + 7), *held[1:], jnp.ones(count)]
                time.sleep(0.2)
            check_sum(world(), count)
            check_sum(world(), 256)


@pytest.mark.gpu
@pytest.mark.parametrize("preallocate", ["false", "true"])
def test_ranks_that_allocate_differently(run_ranks, preallocate):
    memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": preallocate, "XLA_CLIENT_MEM_FRACTION": "0.05"}
    run_ranks(uneven_allocations, 3, environment=memory)


def rank_one_fails():
    assert jax.process_index() == 0, "planted failure"


def test_fixture_reports_each_log_and_keeps_its_deadline(run_ranks):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)--- rank 1 ---.*planted failure"):
        run_ranks(rank_one_fails, 2)
    with pytest.raises(pytest.fail.Exception, match=r"exit codes \[-9, -9\]"):
        run_ranks(on_cpus, 2, deadline_s=0.1)
