"""Starts `jax.distributed` processes on this machine. They listen on loopback only."""

import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO

import jax
from jaxlib import _jax

_PR_SET_PDEATHSIG = 1


def run(
    arguments: Sequence[str],
    ranks: int,
    *,
    gpus: int,
    deadline_s: float | None = None,
    logs: Sequence[IO[str]] | None = None,
    environment: Mapping[str, str] | None = None,
) -> list[int]:
    """Runs `python ARGUMENTS` once a rank, on the CPU if `gpus` is 0, and returns the exit codes.

    When one rank fails or the deadline passes, the rest are killed.
    """
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    settings = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "NCCL_IB_DISABLE": "1"}
    if not gpus:
        settings["JAX_PLATFORMS"] = "cpu"
    elif ranks > gpus:
        settings |= {
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
            "NCCL_NVLS_ENABLE": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
    settings = {**os.environ, **settings, **(environment or {})}
    end = time.monotonic() + (deadline_s or float("inf"))
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(ranks):
            place = {"LOCAL_RANKS": f"{port} {ranks} {rank} {rank % max(gpus, 1)}"}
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
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]


def join() -> bool:
    """Joins the other ranks, if `run` started this process."""
    if "LOCAL_RANKS" not in os.environ:
        return False
    port, ranks, rank, gpu = map(int, os.environ["LOCAL_RANKS"].split())
    # End with the parent, however that ends. jax.distributed catches SIGTERM and carries on.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # JAX has no setting for the address that its CPU collectives listen on.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_num_cpu_devices", 1)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, ranks, rank, [gpu], coordinator_bind_address=address)
    return True
