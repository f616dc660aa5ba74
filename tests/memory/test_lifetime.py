"""The runtime starts with its first user and ends with its last, in whatever order they go.

Each body has processes of its own, since any compiled program in them would keep the runtime.
"""

import gc
import os
import random
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.bindings import driver
from jax.experimental import multihost_utils, serialize_executable
from kernel.test_packer import packing
from support.kernels import saxpy
from support.mesh import IN_GRAPHS, assert_shards, check_sum, per_rank, sharded, sum_over_x, world
from support.programs import eventually, run_python

import jax_ext
from jax_ext import _native, symmetric
from jax_ext._cli import job
from memory import symmetric_cases as cases
from memory.symmetric_cases import jitted, split, stat


def is_gpu():
    return jax.default_backend() == "gpu"


def is_running():
    _native.wait_for_cleaner(10)
    return _native.counters()["runtimes"] == 1


def assert_stops():
    eventually(lambda: not any(jax_ext.memory_stats().values()) and not is_running())


def executable():
    """Forgotten by JAX's caches, so that only the result holds it."""
    function, operands = (saxpy, [np.ones(4, np.float32)] * 2) if is_gpu() else packing()
    compiled = jax.jit(function).lower(*operands).compile()
    jax.clear_caches()
    return compiled


def zeros():
    return symmetric.zeros(jax.device_count(), np.int32, split(world()))


HOLDERS = [
    jax_ext.Runtime,
    executable,
    zeros,
    lambda: zeros().addressable_data(0).__dlpack__(),
    lambda: jax_ext.host_empty(4, np.int32).__dlpack__(max_version=(1, 0)),
]


def holders_go_in_any_order():
    assert_stops()
    whims = random.Random(0)
    for last in range(len(HOLDERS)):
        others = [at for at in range(len(HOLDERS)) if at != last]
        order = [*whims.sample(others, len(others)), last]
        held = {at: make() for at, make in enumerate(HOLDERS)}
        for at in order:
            gc.collect()
            assert is_running(), order
            thread = threading.Thread(target=held.__delitem__, args=[at])
            thread.start()
            thread.join()
        assert_stops()


def handles():
    with jax_ext.Runtime() as runtime:
        zeros()
        assert stat("bytes_held") and is_running()
    assert_stops()
    runtime.close()
    with pytest.raises(ValueError, match="closed"), runtime:
        pass


def one_process():
    holders_go_in_any_order()
    handles()


def test_one_process(platform, run_ranks):
    run_ranks(one_process, 1)


def one_process_stops_and_the_other_does_not():
    mesh, kept = world(), []
    for number in range(6):
        values = np.full((mesh.size, 64), number, np.int32)
        array = symmetric.put(sharded(mesh, values))
        if is_gpu():
            check_sum(mesh, 256)
            cases.donated_steps_keep_the_address(mesh, steps=2)
        assert_shards(*zip(*kept, (array, values), strict=True))
        # Two rounds in a row, so that one keeps arrays of a heap that the other has ended.
        kept = [*kept, (array, values)] if jax.process_index() == number // 2 % 2 else []
        del array
        jax.clear_caches()
        if not kept:
            assert_stops()
    del kept
    assert_stops()


def test_processes_stop_at_different_times(platform, run_ranks):
    run_ranks(one_process_stops_and_the_other_does_not, 2)


def one_process_keeps_its_graphs():
    x, run = np.float32([[1] * 64, [2] * 64]), None
    for _ in range(3):
        run = run or per_rank(world(), sum_over_x, compiler_options=IN_GRAPHS)
        for _ in range(4):
            assert_shards(run(x), np.float32(3))
        assert _native.counters()["captured_calls"]
        if jax.process_index() == 0:
            run = None
            jax.clear_caches()
            assert_stops()
        job.gather(None)  # A peer that had begun its next call would keep this runtime alive.


def host_route_starts_again():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    for _ in range(3):
        x = np.ones((2, 64), jnp.bfloat16)
        with jax_ext.Runtime():
            assert_shards(per_rank(world(), sum_over_x)(x), 2 * x)
            assert stat("workspace_bytes") >= 32 << 20
        jax.clear_caches()
        assert_stops()


def dropping_everything_waits_for_no_peer():
    mesh = world()
    totals, table, gain = cases.operands(mesh)
    step = jitted(mesh, lambda x, y: cases.accumulate(pause_on_rank_one(x, 3), y))
    step = step.lower(totals, table).compile()
    totals, places = step(totals, table)
    start = time.monotonic()
    del step, table
    jax.clear_caches()
    if jax.process_index() == 0:
        del totals
    gc.collect()
    assert time.monotonic() - start < 2 and not places.is_ready() and stat("modules") == 2
    if jax.process_index() == 1:
        assert_shards(totals, gain)
        del totals
    assert_stops()


PAUSE = """
__global__ void pause(void*, const int* seconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < *seconds * 1000000000ull);
}
"""


def pause_on_rank_one(x, seconds):
    pause = jax_ext.kernel(PAUSE, name="pause")(
        lambda x, seconds: jax_ext.Launch(args=[x, seconds], outputs=x, grid=1, block=1)
    )
    return pause(x, seconds * jax.lax.axis_index("x"))


def release_after_shutdown():
    totals, table, gain = cases.operands(world())
    step = jitted(world(), cases.accumulate)
    assert_shards(step(totals, table)[0], gain)
    jax.distributed.shutdown()
    time.sleep(2 * jax.process_index())  # Rank 0 has exited by then.
    del step, totals, table
    jax.clear_caches()
    assert_stops()


def exit_with_work_in_flight():
    totals, table, _ = cases.operands(world())
    step = jitted(world(), lambda x, y: cases.accumulate(pause_on_rank_one(x, 2), y))
    sys.kept = jax_ext.Runtime(), step(totals, table)[: jax.process_index()]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "body",
    [
        one_process_keeps_its_graphs,
        host_route_starts_again,
        dropping_everything_waits_for_no_peer,
        release_after_shutdown,
        exit_with_work_in_flight,
    ],
)
def test_two_gpu_processes(run_ranks, body):
    run_ranks(body, 2, deadline_s=90)


def free_gpu_bytes():
    """Once both processes have got here."""
    multihost_utils.sync_global_devices("before")
    driver.cuCtxSetCurrent(
        driver.cuDevicePrimaryCtxRetain(jax.local_devices()[0].local_hardware_id)[1]
    )
    status, free, _ = driver.cuMemGetInfo()
    multihost_utils.sync_global_devices("after")
    assert not status
    return free


def starts_and_stops():
    mesh = world()

    def body(totals, table):
        totals = cases.accumulate(totals, table)[0]
        return totals, sum_over_x(jnp.tile(totals, 1 << 14))[:, :64]

    stored = serialize_executable.serialize(
        jitted(mesh, body).lower(*cases.operands(mesh)[:2]).compile()
    )
    jax.clear_caches()

    def one_round():
        totals, table, gain = cases.operands(mesh)
        results = serialize_executable.deserialize_and_load(*stored)(totals, table)
        assert_shards(results, [gain, gain.sum(0, np.int32)])
        assert all(stat(name) for name in ("bytes_held", "windows", "workspace_bytes", "modules"))

    free = []
    for number in range(102):
        one_round()
        assert_stops()
        # XLA's communicator and pools stay after the first round.
        if number in (0, 1, 101):
            free.append(free_gpu_bytes())
    print("free bytes:", free)
    # On H100s a round can lose 8 KiB (docs/guides/memory.md), which shows in steps of 2 MiB a
    # process. The least allocation of ours, leaked in every round, would take 400 MiB.
    assert free[-2] - free[-1] <= 8 << 20


@pytest.mark.gpu
def test_stress_of_starts_and_stops(run_ranks):
    run_ranks(starts_and_stops, 2)


EXITS = """
import ctypes, sys, jax, jax.numpy as jnp, jax_ext, numpy as np
from jax_ext import _native
from jax_ext._cli import job

def shared():
    return jax_ext.from_numpy(jax_ext.host_empty(1024, np.float32), copy=False)

# Views that last until the end.
kept = jax_ext.to_numpy(shared(), copy=False), shared().__dlpack__(), jax_ext.Runtime()

# A consumer that calls the deleter on a thread that Python knows nothing of.
host = jax_ext.host_empty(4, np.float32)
references = sys.getrefcount(host)
capsule = _native.dlpack_capsule(_native.hold(host), host.ctypes.data, [4], (2, 32), (1, 0))
api, libc, thread, used = ctypes.pythonapi, ctypes.CDLL(None), ctypes.c_ulong(), b"used_dltensor"
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
tensor = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
api.PyCapsule_SetName(ctypes.py_object(capsule), used)
deleter = ctypes.c_void_p.from_address(tensor + 56)
libc.pthread_create(ctypes.byref(thread), None, deleter, ctypes.c_void_p(tensor))
libc.pthread_join(thread, None)
del capsule
jax_ext.memory_stats()
assert sys.getrefcount(host) == references

# XLA's thread releases the first operand while this one waits for it with the GIL.
work = jax.jit(lambda x: jax.lax.fori_loop(0, 30_000, lambda _, y: jnp.sin(y) + x, x))
work(work(shared())).unsafe_buffer_pointer()

# XLA's threads release these while the interpreter ends.
class Slow:
    def __del__(self, sleep=__import__("time").sleep):
        sleep(1.5)

slow = Slow()
whole = jax.sharding.make_single_device_sharding(jax.devices()[0])
for x in [shared(), jax_ext.symmetric.zeros(1024, np.float32, whole), shared(), shared()]:
    work(x)
del x
"""


def test_exit(platform):
    settings = {"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}
    run = run_python("-P", "-c", EXITS, env=os.environ | settings)
    assert run.returncode == 0 and "leaked" not in run.stderr, run.stderr
