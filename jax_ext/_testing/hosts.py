"""Makes the ranks of one machine look like several hosts, with a network that GIN can use."""

import contextlib
import ctypes
import functools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

_LIBRARY = "loopback_network.so"
_QUEUES = 256  # Of all ranks. With twice as many, the driver refuses to make their contexts.


class Traffic(NamedTuple):
    bytes: int
    messages: int


def environments(hosts: Sequence[int], folder: str) -> list[dict[str, str]]:
    """The settings for ranks on these hosts. It builds the network's library in `folder`."""
    library = Path(folder, _LIBRARY)
    source = Path(__file__).with_name("loopback_network.cc")
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return [
        {
            "NCCL_RMA_PLUGIN": str(library),
            "NCCL_HOSTID": f"host{host}",
            "JAX_PARTITION_INDEX": str(host),
            # As many as fit, or the network's copies could queue behind a kernel that awaits them.
            "CUDA_DEVICE_MAX_CONNECTIONS": str(min(32, _QUEUES // len(hosts))),
        }
        for host in hosts
    ]


def is_in_use() -> bool:
    return os.environ.get("NCCL_RMA_PLUGIN", "").endswith(_LIBRARY)


def once_idle[T](module: T, _: object) -> T:
    """Loading a program holds the driver until the GPU is idle, and the network needs it."""
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # Whoever uses the array hears of it.
            array.block_until_ready()
    return module


def sent() -> Traffic:
    """All that this process has put on the network."""
    return Traffic(_network().loopback_sent_bytes(), _network().loopback_sent_messages())


def delay(most_microseconds: int) -> None:
    """From now on, this process's puts are late at random, and so overtake each other."""
    _network().loopback_set_most_delay(ctypes.c_uint64(most_microseconds))


@functools.cache
def _network() -> ctypes.CDLL:
    library = ctypes.CDLL(os.environ["NCCL_RMA_PLUGIN"])
    library.loopback_sent_bytes.restype = library.loopback_sent_messages.restype = ctypes.c_uint64
    return library
