"""Ranks that die, stay away or disagree. The others must get an error, in bounded time."""

import importlib.metadata
import os
import re
import time

import jax
import numpy as np
import pytest
from ring_shift import ring_shift
from support.kernels import saxpy
from support.mesh import (
    EACH,
    IN_GRAPHS,
    check_sum,
    exit_together,
    per_rank,
    sharded,
    sum_over_x,
    world,
)

import jax_ext
from jax_ext import _native
from jax_ext._dispatch import topology

pytestmark = pytest.mark.gpu

ONES = np.ones((2, 256), np.float32)


def warm_up_then_hurry():
    check_sum(world(), 256)
    os.environ["JAX_EXT_TIMEOUT_S"] = "1"


def one_rank_stays_away():
    warm_up_then_hurry()
    if jax.process_index() == 0:
        with pytest.raises(Exception, match=r"'jax_ext_psum': rank 1 .* within 1 s"):
            check_sum(world(), 256)


def ranks_disagree_on_the_shape():
    check_sum(world(), 256)
    with pytest.raises(Exception, match=r"'jax_ext_psum': rank \d .* another shape"):
        check_sum(world(), 512 + jax.process_index())


GREEDY = """
#include <jax_ext/collective.cuh>
__global__ void greedy(const __grid_constant__ jax_ext::Team team, float*) { team.sync(); }
"""


def blocks_cannot_all_run():
    greedy = jax_ext.kernel(GREEDY, name="greedy")(
        lambda x: jax_ext.Launch(args=[jax_ext.Team("x"), x], outputs=x, grid=1024, block=1024)
    )
    with pytest.raises(Exception, match="'greedy': grid has 1024 blocks, but"):
        jax.block_until_ready(per_rank(world(), greedy)(ONES))
    check_sum(world(), 256)


@pytest.mark.parametrize(
    "body", [one_rank_stays_away, ranks_disagree_on_the_shape, blocks_cannot_all_run]
)
def test_fault_is_an_exception(run_ranks, body):
    run_ranks(body, 2, deadline_s=120)


def one_rank_dies():
    warm_up_then_hurry()
    if jax.process_index() == 1:
        os._exit(0)  # Any other code would make the fixture end the survivor.
    check_sum(world(), 256)


def one_rank_skips_a_branch():
    """Both ranks start the program, so only the device can notice."""
    warm_up_then_hurry()

    def body(x):
        return jax.lax.cond(
            jax.lax.axis_index("x") == 0, lambda: jax_ext.all_gather(x, "x")[0], lambda: x
        )

    jax.block_until_ready(per_rank(world(), body)(ONES))


def rank_0_makes_a_new_call_in_place_of_a_known_one():
    """The other has skipped the rendezvous, and its kernel must not wait for the timeout."""
    os.environ["JAX_EXT_TIMEOUT_S"] = "600"
    known = per_rank(world(), sum_over_x)
    jax.block_until_ready(known(ONES))
    if jax.process_index() == 0:
        time.sleep(2)
        with pytest.raises(Exception, match=r"rank 1 .* different collective"):
            check_sum(world(), 512)
    else:
        with pytest.raises(Exception, match="GPU 0: rank 0 is in a different collective"):
            jax.block_until_ready(known(ONES))
    exit_together()


def test_a_rank_that_went_ahead_learns_of_a_mismatch(run_ranks):
    run_ranks(rank_0_makes_a_new_call_in_place_of_a_known_one, 2, deadline_s=45)


def one_host_stays_away():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    run = per_rank(world(), sum_over_x, compiler_options=IN_GRAPHS)
    for _ in range(3):
        jax.block_until_ready(run(ONES))
    print("captured:", bool(_native.counters()["captured_calls"]))
    warm_up_then_hurry()
    if jax.process_index() == 0:
        jax.block_until_ready(run(ONES))


def one_host_stays_away_from_a_graph():
    topology.expects_device_api = lambda *_: True
    one_host_stays_away()


def one_host_stays_away_from_a_full_queue():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"

    def body(x):
        return jax.lax.fori_loop(0, 5000, lambda _, y: x + sum_over_x(y), x)

    # Both ranks compile, because XLA shares out the tuning.
    x = sharded(world(), ONES)
    run = (
        jax.jit(jax.shard_map(body, mesh=world(), in_specs=EACH, out_specs=EACH)).lower(x).compile()
    )
    warm_up_then_hurry()
    if jax.process_index() == 0:
        jax.block_until_ready(run(x))


def one_host_stays_away_while_the_other_loads_kernels():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    warm_up_then_hurry()
    if jax.process_index() == 0:
        stuck = per_rank(world(), sum_over_x)(ONES)
        jax.block_until_ready([stuck, saxpy(ONES, ONES)])


def hosts_disagree():
    """On a shape, or in one program on a branch. Each process gets an exception."""
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    check_sum(world(), 256)

    def branches(x):
        def sum_of(count):
            return lambda: x.at[:count].set(sum_over_x(x[:count]))

        return jax.lax.cond(jax.lax.axis_index("x") == 0, sum_of(64), sum_of(128))

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        if os.environ["CASE"] == "shape":
            check_sum(world(), 512 + jax.process_index())
        jax.block_until_ready(per_rank(world(), branches)(ONES))
    rank = jax.process_index()
    words = f"'jax_ext_psum' on rank {rank}, GPU 0: rank {1 - rank} is in a different collective"
    assert words in str(caught.value), caught.value
    exit_together()


@pytest.mark.parametrize("case", ["shape", "branch"])
def test_host_api_notices_ranks_that_disagree(run_ranks, case):
    settings = {"CASE": case, "XLA_FLAGS": "--xla_gpu_shard_autotuning=false"}
    run_ranks(hosts_disagree, 2, deadline_s=120, environment=settings)


def one_rank_dies_before_the_communicator_exists():
    mesh = world()
    if jax.process_index() == 1:
        os._exit(0)
    check_sum(mesh, 256)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (one_rank_dies, ["jax_ext_psum", "rank 1 of the group did not arrive"]),
        (
            one_rank_skips_a_branch,
            ["Error: jax_ext kernel 'jax_ext_all_gather'", "1 did not arrive"],
        ),
        (one_host_stays_away, ["captured: False", "jax_ext_psum", "did not arrive"]),
        (one_host_stays_away_from_a_graph, ["captured: True", "jax_ext_psum", "did not arrive"]),
        (one_host_stays_away_while_the_other_loads_kernels, ["jax_ext_psum", "did not arrive"]),
        (one_host_stays_away_from_a_full_queue, ["jax_ext_psum", "did not arrive"]),
    ],
)
def test_survivor_names_the_operation(run_ranks, body, words):
    log = run_ranks(body, 2, deadline_s=45, expect_failure=True)[0]
    assert all(word in log for word in words), log


def one_rank_stays_away_from_the_first_program():
    mesh = world()
    time.sleep(100 * jax.process_index())
    check_sum(mesh, 256)


@pytest.mark.parametrize(
    ("body", "settings", "word"),
    [
        (one_rank_dies_before_the_communicator_exists, {"RANK_HEARTBEAT_S": "6"}, "heartbeat"),
        (
            one_rank_stays_away_from_the_first_program,
            {"XLA_FLAGS": "--xla_gpu_execution_terminate_timeout=5s"},
            "failed to finish in 5s",
        ),
    ],
)
def test_what_ends_a_wait_in_nccls_set_up(run_ranks, body, settings, word):
    log = run_ranks(body, 2, deadline_s=45, environment=settings, expect_failure=True)[0]
    assert word in log, log


def older_library():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"  # Or it refuses to share a GPU.
    check_sum(world(), 256)
    with pytest.raises(Exception, match=r"NCCL 2\.[23]\d\.\d+ is loaded.* 2\.\d+\.\d+"):
        jax.block_until_ready(per_rank(world(), lambda x: ring_shift(x, axis_name="x"))(ONES))


def test_older_nccl_is_named(run_ranks):
    older = [
        package.locate_file("nvidia/nccl/lib/libnccl.so.2")
        for package in importlib.metadata.distributions(name="nvidia-nccl-cu13")
        if package.version < "2.32"
    ]
    if not older:
        pytest.skip("needs an nvidia-nccl-cu13 older than 2.32 later on the path")
    for log in run_ranks(older_library, 2, environment={"LD_PRELOAD": str(older[0])}):
        assert re.search(r"host API: NCCL 2\.\d+\.\d+ is loaded, and 2\.32\.0 is needed", log), log
