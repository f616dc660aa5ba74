"""The processes and devices that `selftest`, `bench` and `tune` run on."""

import collections
import contextlib
import faulthandler
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ext import _native
from jax_ext._base import compat
from jax_ext._cli import libraries
from jax_ext._dispatch import topology
from jax_ext._testing.check import AXIS

_COMPILE_SECONDS = 240
_STDERR = 2
_USUAL_MOST_RANKS = 64
OWN_GPUS = "give each process of a host its own GPUs, with JAX_LOCAL_DEVICE_IDS"

_gatherings = itertools.count()


def start(detect: bool, coordinator: str | None, processes: int | None, index: int | None) -> None:
    """Joins the other processes, if any. Exits unless there are GPUs, or the CPU was asked for."""
    try:
        _native.timeout_seconds()
    except ValueError as error:
        sys.exit(str(error))
    if detect or coordinator:
        # JAX would listen on every interface, even for a job that stays on this host.
        stays_here = re.fullmatch(r"(localhost|127\.[\d.]+|\[::1\]):\d+", coordinator or "")
        try:
            jax.distributed.initialize(
                coordinator,
                processes,
                index,
                cluster_detection_method=None if detect else "deactivate",
                coordinator_bind_address=coordinator if stays_here else None,
            )
        except ValueError as error:
            sys.exit(
                f"JAX found no cluster: {error} Give --coordinator, --processes, --process-id."
            )
    if jax.config.jax_platforms != "cpu" and (reason := libraries.why_no_gpu()):
        sys.exit(
            f"{reason}\nRun `python -m jax_ext doctor` for the fix, "
            "or set JAX_PLATFORMS=cpu to try the lax route alone."
        )


def on_gpus() -> bool:
    return jax.default_backend() == "gpu"


def meshes() -> list[Mesh]:
    """All the devices, in teams along AXIS: within hosts first, then of whole hosts if several."""
    devices = sorted(jax.devices(), key=topology.host_of)
    each_host = math.gcd(*collections.Counter(map(topology.host_of, devices)).values())
    within = topology.block_size(each_host)
    # Every process works out all of a team's results, so a team should not be much larger.
    wider = [
        size for size in range(2 * within, len(devices) + 1, within) if len(devices) % size == 0
    ]
    across = [size for size in wider if size <= _USUAL_MOST_RANKS][-1:] or wider[:1]
    sizes = [size for size in (within, *across) if size > 1] or [1]
    return [Mesh(np.reshape(devices, (-1, size)), ("teams", AXIS)) for size in sizes]


def spans_hosts(mesh: Mesh) -> bool:
    return any(topology.host_count(team) > 1 for team in mesh.devices)


def has_stages(mesh: Mesh) -> bool:
    """Whether its teams span hosts, or are too large for the kernels of one."""
    return spans_hosts(mesh) or mesh.shape[AXIS] > _native.MAX_RANKS


def why_unfused(mesh: Mesh) -> str | None:
    """JAX_EXT_STRICT allows this fallback, so the commands look for it."""
    teams = np.arange(mesh.size).reshape(mesh.devices.shape)
    return topology.why_out_of_reach(teams, mesh) if on_gpus() else None


def gather(value: Any, seconds: float | None = None) -> list[Any]:
    """Every process's `value`, which JSON must be able to hold. Ends this one if another is late.

    It leaves the devices alone, since they may be broken, or inside another collective.
    """
    if jax.process_count() == 1:
        return [value]
    store, key = compat.key_value_store(), f"jax_ext/{next(_gatherings)}"
    store.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
    values, milliseconds = [], int(1000 * (seconds or _patience()))
    for process in range(jax.process_count()):
        try:
            values.append(
                json.loads(store.blocking_key_value_get(f"{key}/{process}", milliseconds))
            )
        except jax.errors.JaxRuntimeError:
            print(f"\nProcess {process} does not answer, so this one stops.", file=sys.stderr)
            abandon()
    return values


def abandon() -> NoReturn:
    """Fails at once, where an orderly exit would wait for the other processes."""
    sys.stdout.flush()
    os._exit(1)


def _patience() -> float:
    return _native.timeout_seconds() + _COMPILE_SECONDS


@contextlib.contextmanager
def deadline() -> Iterator[None]:
    """Ends a process that hangs, since waits inside XLA and NCCL have no timeout."""
    faulthandler.dump_traceback_later(_patience(), exit=True, file=_STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def hardware() -> dict[str, Any]:
    """Collective."""
    gpus = [libraries.gpu_uuid(gpu) for gpu in jax.local_devices()] if on_gpus() else []
    everyones = [uuid for uuids in gather(gpus) for uuid in uuids]
    shared = len(set(everyones)) < len(everyones)
    if shared and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        sys.exit(f"Several processes have the same GPU, which NCCL refuses; {OWN_GPUS}.")
    return {
        "platform": jax.default_backend(),
        "device_kind": " and ".join(sorted({device.device_kind for device in jax.devices()})),
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "team_size": meshes()[0].shape[AXIS],
        "ranks_share_a_gpu": shared,
    }


def describe(hardware: dict[str, Any]) -> str:
    text = "{devices} x {device_kind} in {processes} process(es), in teams of {team_size}"
    return text.format(**hardware) + ", with ranks that share a GPU" * hardware["ranks_share_a_gpu"]
