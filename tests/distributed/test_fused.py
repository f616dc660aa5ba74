"""The fused operations across processes."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from ops import fused_cases as cases
from ops.collective_matmul.cases import product_derivatives_equal_those_of_lax
from ops.ragged_all_to_all.cases import (
    bad_slices_fail_on_every_rank,
    ragged_gradients_add_rows_that_were_sent_twice,
    random_slices,
)
from support.arrays import whole_numbers
from support.mesh import IN_GRAPHS, assert_shards, per_rank, run_cases, world

import jax_ext
from jax_ext import _native
from jax_ext._testing.cases.collective_matmul import (
    expect_gathered,
    expect_scattered,
    gather,
    scatter,
)
from jax_ext._testing.cases.psum_rms_norm import norm
from jax_ext._testing.cases.ragged_all_to_all import expect_sent, send
from jax_ext._testing.check import BF16


def main_cases():
    run_cases([*cases.MAIN_CASES, ragged_gradients_add_rows_that_were_sent_twice])


def test_two_cpu_processes(run_ranks):
    assert all("sent_twice" in log for log in run_ranks(main_cases, 2))


def large_buffers_are_not_staged(mesh):
    def body(x, w, slices):
        y, _ = norm(jnp.sin(scatter(gather(jnp.sin(x), w), w)), x, w[0])
        return jnp.sin(send(y, jnp.cos(x), *slices))

    run = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x")))
    arrays = np.ones((2048, 1024), BF16), np.ones((1024, 1024), BF16), [np.ones(mesh.size, int)] * 4
    text = run.lower(*arrays).compile().as_text()
    assert text.count("custom-call(") == 4
    assert not re.findall(r"bf16\[\d+,[\d,]+\]\S* copy(?:-start)?\(.{80}", text)


def replays(mesh):
    def body(x, w, output, *slices):
        # Products that take much of the GPU stay out of command buffers.
        with jax_ext.collective_tuning(max_multiprocessors=4):
            return scatter(gather(x, w), w), norm(x, x, w[0])[1], send(x, output, *slices)

    run, before = per_rank(mesh, body, compiler_options=IN_GRAPHS), _native.counters()
    for seed in range(10):
        slices, _ = random_slices(seed, mesh.size, 2, 16)
        shapes = [(16, 16), (16, 16), (16 * mesh.size, 16)]
        x, w, output = (whole_numbers(seed + len(s), (mesh.size, *s), limit=1) for s in shapes)
        products = expect_scattered(expect_gathered(x, w), w)
        want = products, x.sum(0) + x, expect_sent(x, output, *slices)
        assert_shards(run(x, w, output, *slices), want)
    assert _native.counters()["captured_calls"] > before["captured_calls"]


def all_cases():
    run_cases([*cases.CASES, *cases.KERNEL_CASES, replays, large_buffers_are_not_staged])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "body"), [(2, all_cases), (3, main_cases), (4, all_cases), (8, main_cases)]
)
def test_gpu_processes(run_ranks, ranks, body):
    for log in run_ranks(body, ranks):
        assert "sent_twice" in log and "separate operations" not in log and "host API" not in log


def separate_hosts():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    main_cases()
    run_cases([bad_slices_fail_on_every_rank, product_derivatives_equal_those_of_lax])
    assert _native.counters()["host_calls"] and not _native.counters()["device_calls"]


@pytest.mark.gpu
def test_across_hosts(run_ranks):
    assert all("uses separate operations" in log for log in run_ranks(separate_hosts, 2))


def one_rank_skips_the_product():
    def body(x):
        return lax.cond(lax.axis_index("x") < x[0, 0], lambda: gather(x, x)[:8], lambda: x)

    run = per_rank(world(), body)
    jax.block_until_ready(run(np.full((2, 8, 8), 2, BF16)))
    os.environ["JAX_EXT_TIMEOUT_S"] = "1"
    jax.block_until_ready(run(np.ones((2, 8, 8), BF16)))


@pytest.mark.gpu
def test_survivor_names_the_product(run_ranks):
    log = run_ranks(one_rank_skips_the_product, 2, deadline_s=90, expect_failure=True)[0]
    assert "'jax_ext_all_gather_matmul' on rank 0, GPU 0: rank 1 did not arrive" in log, log
