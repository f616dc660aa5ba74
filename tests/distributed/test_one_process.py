"""Several GPUs in one process, as most JAX programs have them. Their ranks run side by side."""

import functools
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compat import test_stored_programs
from jax import lax
from jax.sharding import Mesh
from kernel import peer_kernel_cases, test_im2col
from memory import symmetric_cases, test_lifetime
from ops import fused_cases
from ops.collectives import cases as collective_cases
from ops.collectives.cases import ALGORITHMS, whole_family
from ops.expert_parallel import cases as expert_cases
from ops.expert_parallel.changing_routes import wrong_elements
from ops.overlap import cases as overlap_cases
from project.test_examples import EXAMPLES, MLP
from support.arrays import whole_numbers
from support.kernels import saxpy
from support.mesh import (
    EACH,
    IN_GRAPHS,
    assert_shards,
    check_sum,
    per_rank,
    sharded,
    sum_over_x,
    world,
)
from support.programs import output_of

import jax_ext
from distributed import test_processes
from distributed.mixed_calls import CALLS_IN_A_ROUND, mixed_calls
from distributed.test_fused import large_buffers_are_not_staged, replays
from jax_ext import _native
from jax_ext._testing.cases.collective_matmul import expect_gathered, gather

pytestmark = pytest.mark.several_gpus


def by_name(values):
    return pytest.mark.parametrize("body", values, ids=lambda body: body.__name__)


@by_name(
    [
        *collective_cases.CASES,
        collective_cases.nan_wins_an_extreme,
        collective_cases.sums_have_the_bits_of_rank_order,
        *overlap_cases.CASES,
        *expert_cases.CASES,
        *overlap_cases.KERNEL_CASES,
        *peer_kernel_cases.CASES,
        *fused_cases.CASES,
        *fused_cases.KERNEL_CASES,
        replays,
        large_buffers_are_not_staged,
        *symmetric_cases.KERNEL_CASES,
        symmetric_cases.built_ins_take_them,
    ]
)
def test_case(body):
    body(world())
    assert not _native.counters()["host_calls"]


@pytest.mark.several_gpus(least=4)
def test_one_axis_of_a_grid():
    symmetric_cases.one_axis_of_a_grid(world())


@by_name(
    [
        *(x for x in test_processes.WHOLE_PROGRAMS if x is not test_processes.windows_stay_few),
        test_processes.programs_queued_without_waiting,
        test_im2col.patches_of_peers,
    ]
)
def test_program(body):
    body()


def cold_first_call():
    """Every device's thread loads the kernels, and connects, at the same moment."""

    def body(x, w):
        fused = gather(x, w)[: len(x)]
        return whole_family(jax_ext, saxpy(jnp.float32(fused), jnp.float32(x)))

    size = jax.device_count()
    x, w = whole_numbers(0, (size, size, 64)), whole_numbers(1, (size, 64, 64), limit=1)
    assert not _native.counters()["modules"]
    got = per_rank(world(), body)(x, w)
    rows = 2 * np.float32(expect_gathered(x, w)[:, :size]) + np.float32(x)
    assert_shards(got, collective_cases.simulated(whole_family, rows))


def on_the_host_api():
    checks = [
        collective_cases.every_algorithm,
        collective_cases.reductions_of_each_dtype,
        collective_cases.means_whose_sums_overflow,
        overlap_cases.many_leaves,
        overlap_cases.every_start,
    ]
    test_processes.on_the_host_api(checks)


def one_rank_skips_a_branch():
    def body(x):
        return lax.cond(lax.axis_index("x") > 0, lambda: jax_ext.all_gather(x, "x")[0], lambda: x)

    check_sum(world(), 256)
    os.environ["JAX_EXT_TIMEOUT_S"] = "1"
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(per_rank(world(), body)(np.ones((jax.device_count(), 8), "f")))
    words = r"'jax_ext_all_gather' on rank [1-7], GPU [1-7]: rank 0 did not arrive"
    assert re.search(words, str(caught.value)), caught.value
    os._exit(0)  # The GPU's context has ended.


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        (cold_first_call, {}),
        (on_the_host_api, {"NCCL_WIN_ENABLE": "0"}),
        (one_rank_skips_a_branch, {}),
        (test_processes.windows_stay_few, {}),
        (test_processes.non_blocking_communicators, test_processes.NON_BLOCKING),
        (test_lifetime.one_process, {}),
        (test_lifetime.exit_with_work_in_flight, {}),
        (test_stored_programs.run_fixtures, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_in_a_new_process(run_alone, body, settings):
    run_alone(body, **settings)


def steps_on(mesh, seed, rounds=30):
    """Queues programs without waiting, and then checks them all."""
    body = collective_cases.by_each_algorithm(functools.partial(whole_family, jax_ext))
    runs = [per_rank(mesh, body, compiler_options=options) for options in (None, IN_GRAPHS)]
    x = whole_numbers(seed, (mesh.size, mesh.size, 300 + seed), np.float32)
    want = collective_cases.simulated(whole_family, x)
    # On virtual GPUs, loading a kernel would hold up the ranks of another thread's program.
    with jax.default_device(None):  # As on those threads, or JAX would compile again there.
        for each in runs:
            jax.block_until_ready(each(x))

    def run():
        got = [runs[at % 2](at * x) for at in range(rounds)]
        for at, results in enumerate(got):
            assert_shards(results, [jax.tree.map(lambda y: at * y, want)] * len(ALGORITHMS))  # noqa: B023

    return run


def other_meshes():
    devices = np.array(jax.devices())
    return [Mesh(x, "x") for x in (devices, devices[::-1], devices[-2:])]


def test_two_meshes_over_the_same_devices():
    meshes, pending = other_meshes(), []
    runs = [per_rank(mesh, collective_cases.by_each_algorithm(sum_over_x)) for mesh in meshes]
    for seed in range(30):
        x = whole_numbers(seed, (meshes[seed % 3].size, 5000), np.float32)
        pending.append((runs[seed % 3](x), [x.sum(0)] * len(ALGORITHMS)))
    assert_shards(*zip(*pending, strict=True))


@pytest.mark.parametrize("other", [0, 1, 2], ids=["same mesh", "reversed", "part of it"])
def test_two_python_threads(other):
    steps = [steps_on(world(), 0), steps_on(other_meshes()[other], 1)]
    start = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda run: (start.wait(), run()), steps))


def test_each_device_runs_its_own_calls_of_one_kernel():
    def on(device):
        x = jax.device_put(np.full((64, 64), device.id + 1, jnp.bfloat16), device)
        return [jax_ext.matmul(x, x) for _ in range(50)][-1]

    with ThreadPoolExecutor(jax.device_count()) as threads:
        for device, y in zip(jax.devices(), threads.map(on, jax.devices()), strict=True):
            assert y.device == device and (y == 64 * (device.id + 1) ** 2).all()


def test_100_000_mixed_collectives():
    # Virtual GPUs share a context. So a run must fit the launch queue, and a first run be alone.
    rounds, mesh, before = 5, world(), _native.counters()

    def program(multiprocessors, options):
        @jax.shard_map(mesh=mesh, in_specs=EACH, out_specs=EACH, check_vma=False)
        def step(counts):
            with jax_ext.collective_tuning(max_multiprocessors=multiprocessors):
                return counts + jnp.array([1, *mixed_calls(counts[0, 0], rounds=rounds)], np.uint32)

        return jax.jit(step, compiler_options=options)

    # A collective matmul on most of the GPU would keep the others out of command buffers.
    in_graphs = {**IN_GRAPHS, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    runs = program(None, None), program(4, in_graphs)
    count = -(-100_000 // (rounds * CALLS_IN_A_ROUND))
    counts = sharded(mesh, np.zeros((mesh.size, 3), np.uint32))  # Runs, wrong elements and calls.
    for at in range(count):
        counts = runs[at % 2](counts)
        if at < len(runs):
            counts.block_until_ready()
    assert_shards(counts, np.uint32([count, 0, count * rounds * CALLS_IN_A_ROUND]))
    after = _native.counters()
    assert after["captured_calls"] > before["captured_calls"] and not after["host_calls"]


def test_10_000_steps_of_changing_routing():
    steps, mesh = 10, world()

    @jax.shard_map(mesh=mesh, in_specs=EACH, out_specs=EACH, check_vma=False)
    def run(counts):
        return counts + jnp.array([steps, wrong_elements(counts[0, 0], steps=steps)], np.uint32)

    run = jax.jit(run, compiler_options=IN_GRAPHS)
    counts = run(sharded(mesh, np.zeros((mesh.size, 2), np.uint32))).block_until_ready()
    for _ in range(10_000 // steps - 1):
        counts = run(counts)
    assert_shards(counts, np.uint32([10_000, 0]))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([MLP], "7 x jax_ext_matmul, 2 x jax_ext_psum\n"),
        ([MLP, "--sequence-parallel"], "2 x jax_ext_matmul_psum_scatter\n"),
        ([EXAMPLES / "moe_layer.py", "--tokens", 512], "1 x jax_ext_experts_up,"),
        ([EXAMPLES / "ring_shift.py"], "the kernel"),
        ([EXAMPLES / "halo_exchange.py"], "the kernel"),
        ([EXAMPLES / "symmetric_mailbox.py"], "the kernel"),
        (["-P", "-m", "jax_ext", "selftest"], " 0 faults"),
    ],
    ids=["mlp", "sequence parallel", "moe", "ring", "halo", "mailbox", "selftest"],
)
def test_example(arguments, words):
    assert words in (text := output_of(*arguments))
    assert all("multimem" in line for line in re.findall("^not checked.*", text, re.MULTILINE))
