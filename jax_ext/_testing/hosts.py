"""Makes the ranks of one machine look like several hosts, with a network that GIN can use."""

import ctypes
import functools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Traffic(NamedTuple):
    bytes: int
    messages: int


def environments(hosts: Sequence[int], folder: str) -> list[dict[str, str]]:
    """The settings for ranks on these hosts. It builds the network's library in `folder`."""
    library = Path(folder, "loopback_network.so")
    source = Path(__file__).with_name("loopback_network.cc")
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return [
        {
            "NCCL_RMA_PLUGIN": str(library),
            "NCCL_HOSTID": f"host{host}",
            "JAX_PARTITION_INDEX": str(host),
            # Or the network's copies could queue behind the kernel that waits for them.
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        }
        for host in hosts
    ]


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
