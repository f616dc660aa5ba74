"""Starts `jax.distributed` processes on this machine. They listen on loopback only."""

import argparse
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import jax
from jaxlib import _jax

from jax_ext._base import compat
from jax_ext._testing import hosts as simulated

_PR_SET_PDEATHSIG = 1
_CPU_DEVICES = 4


def main(
    example: Callable[[argparse.Namespace], None],
    parser: argparse.ArgumentParser,
    before_ranks: Callable[[argparse.Namespace], object] = lambda options: None,
) -> None:
    """Runs an example on this process's devices, or with --ranks in that many processes.

    `before_ranks` runs once before those start, to fetch files or to refuse bad options.
    """
    parser.add_argument("--ranks", type=positive, help="start this many processes, one device each")
    parser.add_argument("--hosts", type=positive, help="make the ranks look like so many hosts")
    options = parser.parse_args()
    if options.hosts and (not options.ranks or options.ranks % options.hosts):
        parser.error(f"--hosts is {options.hosts}; give --ranks a multiple of that")
    if join():
        example(options)
    elif options.ranks:
        before_ranks(options)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process only counts the GPUs.
        gpus = jax.device_count() if jax.default_backend() == "gpu" else 0
        hosts = [rank * (options.hosts or 0) // options.ranks for rank in range(options.ranks)]
        codes = run(sys.argv, options.ranks, gpus=gpus, hosts=hosts if options.hosts else None)
        if any(codes):
            sys.exit(f"The ranks exited with {codes}.")
    else:
        jax.config.update("jax_num_cpu_devices", _CPU_DEVICES)
        example(options)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def say(*words: object, end: str = "\n") -> None:
    """Prints in the first process alone."""
    if jax.process_index() == 0:
        print(*words, end=end, flush=True)


def nccl_settings(*, share_a_gpu: bool) -> dict[str, str]:
    """Keeps NCCL on loopback, and lets ranks share GPUs if they must."""
    settings = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "NCCL_IB_DISABLE": "1"}
    if share_a_gpu:
        settings |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return settings


def run(
    arguments: Sequence[str],
    ranks: int,
    *,
    gpus: int,
    deadline_s: float | None = None,
    logs: Sequence[IO[str]] | None = None,
    environment: Mapping[str, str] | None = None,
    hosts: Sequence[int] | None = None,
) -> list[int]:
    """Runs `python ARGUMENTS` once a rank, on the CPU if `gpus` is 0, and returns the exit codes.

    When one rank fails or the deadline passes, the rest are killed. `hosts` puts each rank on a
    simulated host.
    """
    # Bound until the end, or another program could take the port while the coordinator starts.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    settings = nccl_settings(share_a_gpu=ranks > gpus)
    if not gpus:
        settings["JAX_PLATFORMS"] = "cpu"
    elif ranks > gpus:
        settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    settings = {**os.environ, **settings, **(environment or {})}
    end = time.monotonic() + (deadline_s or float("inf"))
    processes: list[subprocess.Popen[bytes]] = []
    folder = tempfile.TemporaryDirectory()
    try:
        places = simulated.environments(hosts, folder.name) if hosts else [{}] * ranks
        for rank, on_host in enumerate(places):
            place = on_host | {"LOCAL_RANKS": f"{port} {ranks} {rank} {rank % max(gpus, 1)}"}
            log = logs[rank] if logs else None
            command = [sys.executable, *arguments]
            processes.append(
                subprocess.Popen(command, env=settings | place, stdout=log, stderr=log)
            )
        while time.monotonic() < end:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.05)
    finally:
        reserved.close()
        for process in processes:
            process.kill()
        folder.cleanup()
    return [process.wait() for process in processes]


def keep_cpu_collectives_on_loopback() -> None:
    """JAX has no setting for the address that they listen on."""
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )


def _end_at_once(*error: Any) -> None:
    """A normal exit would wait for the other ranks, which may be waiting for this one."""
    sys.stdout.flush()
    traceback.print_exception(*error)
    os._exit(1)


def join(**options: Any) -> bool:
    """Joins the other ranks, if `run` started this process. `options` go to jax.distributed."""
    if "LOCAL_RANKS" not in os.environ:
        return False
    port, ranks, rank, gpu = map(int, os.environ["LOCAL_RANKS"].split())
    # End with the parent, however that ends. jax.distributed catches SIGTERM and carries on.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.excepthook = _end_at_once
    keep_cpu_collectives_on_loopback()
    jax.config.update("jax_num_cpu_devices", 1)
    if simulated.is_in_use():
        compat.before_compiling(simulated.once_idle)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, ranks, rank, [gpu], coordinator_bind_address=address, **options
    )
    return True
