"""Dispatch, combine and the split layer across simulated hosts."""

import functools

import jax
import numpy as np
import pytest
from ops.expert_parallel import cases
from ops.expert_parallel.changing_routes import wrong_elements
from support.arrays import whole_numbers
from support.mesh import assert_shards, per_rank, run_cases, world

from hosts.test_simulated import LAYOUTS, by_our_kernels, grid
from jax_ext import _native, moe
from jax_ext._cli import job
from jax_ext._testing import hosts

pytestmark = pytest.mark.gpu


def changing_routing(mesh, steps=20):
    run = per_rank(mesh, functools.partial(wrong_elements, steps=steps), check_vma=False)
    assert_shards(run(np.ones(mesh.size, np.uint32)), np.int32(0))


def traffic_is_the_least(mesh):
    """A token goes to each other host that it has chosen, once each way."""
    tokens, hidden, k, held = 600, 2048, 3, 4
    on = np.array([device.partition_index for device in mesh.devices])
    x = whole_numbers(0, (mesh.size, tokens, hidden))
    ids = np.random.default_rng(0).integers(0, mesh.size * held, (mesh.size, tokens, k), np.int32)
    is_needed = (on[ids // held][..., None] == np.unique(on)).any(2)
    crossings = (is_needed & (on[:, None, None] != np.unique(on))).sum()

    def body(x, ids, **options):
        sent = moe.dispatch(x, ids, np.ones(ids.shape, "f"), mesh.size * held, "x", **options)
        return moe.combine(sent.x.master if options.get("fp8") else sent.x, sent)

    for options, row_bytes in [
        ({}, 4),
        ({"capacity": 2 * tokens * k}, 4),
        ({"fp8": True}, 3.03125),
    ]:
        run = per_rank(mesh, functools.partial(body, **options))
        job.gather(None)
        before = hosts.sent().bytes
        jax.block_until_ready(run(x, ids))
        job.gather(None)
        ratio = sum(job.gather(hosts.sent().bytes - before)) / (crossings * hidden * row_bytes)
        print(f"{options}: bytes {ratio:.4f}")
        assert 1 <= ratio <= 1.05


def main_cases():
    by_our_kernels([traffic_is_the_least, *cases.CASES[:3]])


def other_cases():
    by_our_kernels([*cases.CASES[3:7], cases.the_split_layer_with_overlap, changing_routing])


def only_transfers():
    by_our_kernels([traffic_is_the_least, cases.tokens_arrive_once_and_return])


@pytest.mark.parametrize(
    ("layout", "body"),
    [
        ("2x2", main_cases),
        ("2x2", other_cases),
        ("2x4", main_cases),
        ("3x1", only_transfers),
        ("shuffled", only_transfers),
    ],
)
def test_results(run_ranks, layout, body):
    on = (LAYOUTS | {"3x1": grid(3, 1)})[layout]
    for log in run_ranks(body, len(on), hosts=on, deadline_s=400):
        assert "all ran" in log and "host API" not in log and "RuntimeWarning" not in log


def without_gin():
    run_cases([cases.tokens_arrive_once_and_return], world())
    assert _native.counters()["host_calls"] and not hosts.sent().messages


def test_without_gin(run_ranks):
    run_ranks(without_gin, 4, hosts=grid(2, 2), environment={"NCCL_GIN_ENABLE": "0"})
