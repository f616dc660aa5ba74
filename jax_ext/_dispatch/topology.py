"""What is known before a run of whether ranks can reach each other's memory."""

import collections
import functools
import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jax_ext import _native
from jax_ext._base.devices import first_gpu
from jax_ext._compiler import nccl_header_version


class Hosts(NamedTuple):
    """A group's ranks in equal blocks, each of up to MAX_RANKS on one host."""

    blocks: tuple[tuple[int, ...], ...]
    reach_by_pointer: bool  # They are known to be all on one host.

    @property
    def each(self) -> int:
        return len(self.blocks[0])

    @property
    def order(self) -> list[int]:
        return [rank for block in self.blocks for rank in block]

    @property
    def is_in_order(self) -> bool:
        return self.order == sorted(self.order)


def hosts_of(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> Hosts | None:
    """None for a group that one call serves, by a kernel within a host or by NCCL's host API."""
    by_host = collections.defaultdict(list)
    # All groups run one program, so two ranks count as neighbours only if they are in every group.
    for rank, hosts in enumerate(_hosts(groups, mesh).T.tolist()):
        by_host[*hosts].append(rank)
    if groups.shape[1] <= _native.MAX_RANKS and (len(by_host) == 1 or why_no_windows()):
        return None
    each = block_size(math.gcd(*map(len, by_host.values())))
    blocks = np.concatenate([*by_host.values()]).reshape(-1, each).tolist()
    return Hosts(tuple(map(tuple, blocks)), not _why_not_one_host(groups, mesh))


def block_size(devices: int) -> int:
    return max(size for size in range(1, _native.MAX_RANKS + 1) if devices % size == 0)


def _hosts(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> np.ndarray:
    if not isinstance(mesh, Mesh):
        return np.zeros_like(groups)
    return np.array([host_of(device) for device in mesh.devices.flat])[groups]


def processes_of(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> np.ndarray | None:
    """Groups that split no process's devices, or None if `groups` split none."""
    owners = np.zeros(mesh.size, np.int64)
    if isinstance(mesh, Mesh):
        owners[:] = [process_of(device) for device in mesh.devices.flat]
    elif jax.device_count() == jax.process_count() > 1:
        return None
    _, counts = np.unique(owners, return_counts=True)
    if sum(len(set(row)) for row in owners[groups].tolist()) == len(counts):
        return None
    if np.ptp(counts):  # Groups have one size.
        return np.arange(mesh.size).reshape(1, -1)
    return np.argsort(owners, stable=True).reshape(len(counts), -1)


def why_no_device_api() -> str | None:
    """What is known to be missing. Whether ranks can reach each other shows only at run time."""
    headers, loaded = nccl_header_version(), _native.loaded_nccl_version()
    fix = "upgrade nvidia-nccl-cu13"
    if not headers:
        return "NCCL's headers are not installed; install jax_ext's cuda13 extra"
    if headers < _native.OLDEST_NCCL:
        needed = dotted(_native.OLDEST_NCCL)
        return f"the kernel needs NCCL {needed}, but {dotted(headers)} is installed; {fix}"
    if 0 < loaded < headers:
        return f"NCCL {dotted(loaded)} is loaded, but its headers are {dotted(headers)}; {fix}"
    return None


def why_no_windows() -> str | None:
    for name in ("NCCL_WIN_ENABLE", "NCCL_CUMEM_ENABLE"):
        if os.environ.get(name) == "0":
            return f"{name} is 0"
    return why_no_device_api()


def _why_not_one_host(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> str | None:
    if np.ptp(_hosts(groups, mesh), 1).any():
        return "the group spans hosts"
    if host_count() > 1:
        if not isinstance(mesh, Mesh):
            return "the job spans hosts, and the mesh is abstract"
    elif "NCCL_HOSTID" in os.environ:  # JAX does not know of it.
        return "NCCL_HOSTID is set"
    return why_no_windows()


def why_out_of_reach(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> str | None:
    """What is known before the run to keep a group from the kernels for one host."""
    if (ranks := groups.shape[1]) > _native.MAX_RANKS:
        return f"the kernel takes up to {_native.MAX_RANKS} ranks, not {ranks}"
    return _why_not_one_host(groups, mesh)


def expects_device_api(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> bool:
    return isinstance(mesh, Mesh) and not why_out_of_reach(groups, mesh)


@functools.cache
def has_multicast() -> bool:
    """Whether this machine's GPUs could have multimem. A communicator may still lack it."""
    return bool(gpu := first_gpu()) and _native.has_multicast(gpu.local_hardware_id)


def host_count(devices: Iterable[object] | None = None) -> int:
    """Of `devices`, or else of the whole job."""
    return len(set(map(host_of, jax.devices() if devices is None else devices)))


def host_of(device: object) -> int:
    # JAX gives the GPUs of one host, or of one NVLink domain, the same partition index.
    return getattr(device, "partition_index", 0)


def process_of(device: Any) -> int:
    return int(device.process_index)


def dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def mesh_of(ctx: mlir.LoweringRuleContext) -> Mesh | AbstractMesh:
    """That of the enclosing `shard_map`, with its devices if JAX knows them."""
    return cast(mlir.SPMDAxisContext, ctx.module_context.axis_context).mesh
