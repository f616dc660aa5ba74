"""The host's time for one collective in a JAX program, beside an FFI call that does nothing."""

import argparse
import sys
import time
from collections.abc import Callable

import harness
import jax
import jax.numpy as jnp
from jax import P

import jax_ext
from jax_ext import _native
from jax_ext._testing import processes
from jax_ext._testing.processes import say

FEW, MANY = 20, 220
TARGET_US = 10

jax.ffi.register_ffi_target("jax_ext_empty", _native.EMPTY, platform="CUDA")


def empty(x: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call("jax_ext_empty", x)(x)


@jax_ext.kernel("__global__ void lone_kernel(float*) {}")
def lone_kernel(x: jax_ext.Buffer) -> jax_ext.Launch:
    return jax_ext.Launch(args=[x], outputs=x, grid=1, block=32)


def dispatch_microseconds(
    call: Callable[[jax.Array], jax.Array], count: int, calls: int, graphs: bool
) -> float:
    """How long the host takes to queue a chain of calls, on ranks that start together."""

    def chain(x: jax.Array) -> jax.Array:
        for _ in range(calls):
            x = call(x)
        return x

    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    mapped = jax.shard_map(chain, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    options = {} if graphs else {"xla_gpu_enable_command_buffer": ""}
    run = jax.jit(mapped, compiler_options=options)
    with jax.set_mesh(mesh):
        x = jnp.zeros(count)
    times = []
    for _ in range(7):
        # All ranks' clocks are this machine's.
        tick = (time.monotonic() // 0.05 + 1) * 0.05
        while time.monotonic() < tick:
            pass
        result = run(x)
        times.append(time.monotonic() - tick)
        result.block_until_ready()
    return 1e6 * min(times[2:])  # Noise, and a rank that starts late, only add.


def measure(_: argparse.Namespace) -> None:
    def per_call(call: Callable[[jax.Array], jax.Array], count: int, graphs: bool) -> float:
        few, many = (dispatch_microseconds(call, count, calls, graphs) for calls in (FEW, MANY))
        return (many - few) / (MANY - FEW)

    if jax.device_count() < 2:
        sys.exit("Collectives need two devices; pass --ranks 2.")
    harness.start()
    floor = per_call(empty, 256, graphs=False)
    launch = per_call(lone_kernel, 256, graphs=False)
    say(f"An empty FFI call takes {floor:.1f} us, and a kernel without peers {launch:.1f} us.")
    for algorithm, count in [("push", 256), ("direct", 1 << 20)]:
        for graphs in (False, True):
            ours = per_call(lambda x: jax_ext.psum(x, "x"), count, graphs)
            say(
                f"psum, {algorithm}, {'in' if graphs else 'without'} command buffers: "
                f"{ours:.1f} us, {ours - floor:.1f} above an empty call's {floor:.1f}",
                harness.below(ours - floor, TARGET_US),
            )


if __name__ == "__main__":
    processes.main(measure, argparse.ArgumentParser(description=__doc__))
