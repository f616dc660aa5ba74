"""`ragged_all_to_all` with random slices, and with bad ones."""

import os
import re

import jax
import numpy as np
import pytest
from support.arrays import assert_equal, whole_numbers
from support.mesh import assert_shards, exit_together, line, per_rank, world

from jax_ext._testing.cases.ragged_all_to_all import expect_sent_and_fetched, send, send_and_fetch
from ops.ragged_all_to_all.cases import (
    BAD_SLICES,
    bad_slices_fail_on_every_rank,
    random_slices,
    send_bad_slices,
)


def test_bad_slices_on_cpu_devices():
    bad_slices_fail_on_every_rank(line())
    for vector, entry, words in BAD_SLICES:
        with pytest.raises(Exception, match=words):
            run = jax.vmap(send, axis_name="x")
            jax.block_until_ready(run(*send_bad_slices(3, vector, entry)))


def bad_slices_reach_the_kernel():
    vector, entry, words = BAD_SLICES[int(os.environ["CASE"])]
    mesh, last = world(), jax.device_count() - 1
    arrays = send_bad_slices(mesh.size, vector, entry, per_peer=600)
    if on_all := vector == 3:  # In different blocks, each of which hears of the other's fault.
        arrays[-1][0, 0] = entry
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(per_rank(mesh, send)(*arrays))
    if on_all:
        last = jax.process_index()
    elif jax.process_index() < jax.process_count() - 1:
        last, words = jax.process_index(), f"rank {last} found a fault"
    assert re.search(f"'jax_ext_ragged_all_to_all' on rank {last}, .*{words}", str(caught.value))
    exit_together()


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["1", "7", "8"])
def test_kernel_refuses_bad_slices(run_ranks, case):
    run_ranks(bad_slices_reach_the_kernel, 2, environment={"CASE": case})


@pytest.mark.several_gpus
def test_kernel_refuses_bad_slices_in_one_process(run_alone):
    run_alone(bad_slices_reach_the_kernel, CASE="7")


@pytest.mark.parametrize("seed", range(8))
def test_random_slices(seed):
    random = np.random.default_rng(seed)
    size, sent = int(random.integers(2, 5)), int(random.integers(4, 40))
    slices, rows = random_slices(seed, size, random.integers(1, 4), sent, bool(seed % 2))
    operand, output = (whole_numbers(n, (size, n, 3), np.float32, 99) for n in (sent, rows))
    arrays = operand, output, output, *slices
    want = expect_sent_and_fetched(*arrays)
    assert_shards(per_rank(line(size), send_and_fetch)(*arrays), want)
    assert_equal(jax.jit(jax.vmap(send_and_fetch, axis_name="x"))(*arrays), want)
