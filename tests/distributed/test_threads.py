"""Ranks as threads, whose kernels run side by side. Each test has a process, which it may wreck."""

import functools
import os
import random
import re
import sys
import time

import numpy as np
import pytest
import symmetric_mailbox
from ops.collectives.cases import ALGORITHMS
from support.programs import eventually, run_python

import jax_ext
from distributed.fused_recordings import fused_recordings
from distributed.thread_stress import (
    SLOT_BYTES,
    Workload,
    helpers,
    make_call,
    stress,
    stress_channels,
)
from jax_ext import _native
from jax_ext._testing import threads
from jax_ext._testing.check import AXIS
from jax_ext._testing.threads import cuda, nccl

DIRECT = {"push_bytes": 0}


def run_threads(body, *arguments, **settings):
    code = f"import {__name__} as t; t.threads.start(); t.{body.__name__}(*{arguments})"
    run = run_python("-P", "-c", code, env=os.environ | settings)
    sys.stdout.write(run.stdout + run.stderr)
    return run


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_stress(ranks):
    assert f"100000 calls on {ranks} ranks were right" in run_threads(stress, ranks).stdout


@pytest.mark.gpu
def test_stress_of_channels():
    assert "100000 calls on 3 ranks were right" in run_threads(stress_channels, 3).stdout


SET_COUNTERS = """
#include <jax_ext/comm/team.cuh>
#include <jax_ext/abi/workspace_layout.h>
using namespace jax_ext::detail;

__global__ void set_counters(const __grid_constant__ BasicTeam team, const unsigned* value) {
  BarrierState& barrier = reinterpret_cast<BarrierState*>(team.workspace(team.rank))[blockIdx.x];
  if (threadIdx.x < kMaxRanks) barrier.arrivals[threadIdx.x] = barrier.rounds[threadIdx.x] = *value;
  auto* mailboxes = reinterpret_cast<MailboxCounters*>(team.workspace(team.rank) + kBarrierBytes);
  mailboxes->uses[blockIdx.x] = *value;
}
"""


def lower_set_counters(ranks):
    @jax_ext.kernel(SET_COUNTERS)
    def set_counters(value):
        args = [jax_ext.Team(AXIS), value]
        return jax_ext.Launch(args=args, outputs=value, grid=_native.MAILBOX_BLOCKS, block=32)

    return threads.lower(set_counters, ranks, np.zeros(1, np.uint32))


def counters_wrap(ranks):
    calls = [make_call(ranks, 0, 1, 20_000, settings) for settings in ALGORITHMS]
    setter, kernels = lower_set_counters(ranks), helpers(ranks)

    def body(rank):
        work = Workload(rank, kernels)
        program = work.program(calls, 0, rank.allocate(2 * SLOT_BYTES))
        values = [rank.put(np.uint32([start])) for start in (2**31 - 2, 2**32 - 2)]
        for setting in [rank.program([(setter, [value] * 2)]) for value in values]:
            rank.settle()
            rank.run(setting)
            rank.settle()
            for number in range(5):
                work.begin_round(number)
                rank.run(program)
        work.assert_right(2 * 5 * len(calls))

    threads.run(ranks, body)


def allocations_come_and_go(ranks):
    calls, kernels = [make_call(ranks, 2, 0, 1000, DIRECT)], helpers(ranks)

    def body(rank):
        work = Workload(rank, kernels)
        for seed in range(70):
            base = rank.allocate(2 * SLOT_BYTES)
            program = work.program(calls, seed, base)
            rank.settle()
            rank.run(program)
            rank.settle()
            assert _native.counters()["windows"] <= 33 * ranks
            nccl("ncclMemFree", base)
        work.assert_right(70)

    threads.run(ranks, body)


def communicators_are_replaced(ranks):
    """As XLA does it, without a word. The runtime then ends with dead and live teams."""
    calls, kernels = [make_call(ranks, 2, 0, 1000, DIRECT)], helpers(ranks)

    def body(rank, destroy):
        work = Workload(rank, kernels)
        program = work.program(calls, 0, rank.allocate(2 * SLOT_BYTES))
        rank.settle()
        rank.run(program)
        work.assert_right(1)
        rank.settle()
        if destroy:
            nccl("ncclCommDestroy", rank.comm)

    with jax_ext.Runtime():
        for destroy in (True, True, False, True):
            threads.run(ranks, functools.partial(body, destroy=destroy))
        assert jax_ext.memory_stats()["windows"]
    eventually(lambda: not any(jax_ext.memory_stats().values()))


def _mailboxes(ranks):
    """The example's kernel, and a block for each rank from one heap."""
    symmetric_mailbox.AXIS, words = AXIS, symmetric_mailbox.WORDS
    box = np.zeros(symmetric_mailbox.HEADER + 2 * words, np.uint32)
    box[: symmetric_mailbox.HEADER] = 2**32 - 1000  # So that the counters wrap.
    call = threads.lower(symmetric_mailbox.pass_on, ranks, box, box[:words])
    gpus = [rank % cuda("cuDeviceGetCount") for rank in range(ranks)]
    threads._nccl_library()
    return call, box, _native.allocate_symmetric(0, gpus, box.nbytes, 0, lambda message: [message])


def mailbox_without_barriers(ranks, steps=5000, batch=100):
    call, box, (_owner, boxes, _) = _mailboxes(ranks)
    sent = np.random.default_rng(0).integers(0, 2**32, (ranks, steps, 256), np.uint32)

    def body(rank):
        mine, messages = boxes[rank.index], rank.put(sent[rank.index])
        received, whims = rank.allocate(sent[0].nbytes), random.Random(rank.index)
        rank.write(mine, box)
        calls = [
            (call, [mine, messages + 1024 * at, mine, received + 1024 * at]) for at in range(steps)
        ]
        programs = [rank.program(calls[at : at + batch]) for at in range(0, steps, batch)]
        rank.settle()
        for program in programs:
            program.initialize(rank.stream)
            time.sleep(0.002 * (whims.random() < 0.3))
            program.execute(rank.stream)
            cuda("cuStreamSynchronize", rank.stream)
        got = rank.read(received, sent[0].size, np.uint32).reshape(steps, -1)
        assert not got[0].any() and (got[1:] == sent[rank.index - 1, :-1]).all()

    threads.run(ranks, body)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "body",
    [counters_wrap, allocations_come_and_go, communicators_are_replaced, mailbox_without_barriers],
)
def test_long_lives(body):
    assert run_threads(body, 3).returncode == 0


def one_rank_strays(settings, launches):
    """Both ranks announce one call. Rank 1 then launches one of another size, or none."""
    calls = [make_call(2, 3, 0, count, settings).attributes for count in (64, 68)]

    def body(rank):
        buffers = [rank.allocate(4096) for _ in range(2)]
        right, other = (rank.program([(call, buffers)]) for call in calls)
        rank.settle()
        right.initialize(rank.stream)
        if rank.index == 0 or launches:
            (other if rank.index else right).execute(rank.stream)
        cuda("cuStreamSynchronize", rank.stream)

    threads.run(2, body)


def wait_alone():
    call, box, (_owner, boxes, _) = _mailboxes(2)

    def body(rank):
        mine, spare = boxes[rank.index], rank.allocate(1024)
        rank.write(mine, box)
        program = rank.program([(call, [mine, spare, mine, spare])] * 2)
        rank.settle()
        program.initialize(rank.stream)
        if rank.index == 0:
            program.execute(rank.stream)
        cuda("cuStreamSynchronize", rank.stream)

    threads.run(2, body)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ([wait_alone], "pass_on.*did not arrive"),
        ([one_rank_strays, {}, False], "jax_ext_all_to_all.*did not arrive"),
        ([one_rank_strays, DIRECT, False], "jax_ext_all_to_all.*did not arrive"),
        (
            [one_rank_strays, {}, True],
            "jax_ext_all_to_all.*(a different collective|did not arrive)",
        ),
        ([one_rank_strays, DIRECT, True], "jax_ext_all_to_all.*a different collective"),
    ],
    ids=["wait alone", "push alone", "barrier alone", "pushes differ", "barriers differ"],
)
def test_kernel_fails_and_names_itself(call, words):
    run = run_threads(*call, JAX_EXT_TIMEOUT_S="2")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in run.stderr
    assert re.search(words, run.stdout + run.stderr)


def test_the_harness_lowers_without_a_gpu():
    assert all(
        isinstance(call, _native.Attributes) for call in [lower_set_counters(2), *helpers(2)]
    )
    assert make_call(3, 1, 2, 8, {}).attributes
    assert all(call.images.nbytes < 3 * 4 * SLOT_BYTES for call in fused_recordings(3))
