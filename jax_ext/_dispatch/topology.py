"""What is known before a run of whether ranks can reach each other's memory."""

import functools
import os
from collections.abc import Iterable
from typing import cast

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jax_ext import _native
from jax_ext._base.devices import first_gpu
from jax_ext._compiler import nccl_header_version


def why_no_device_api(ranks: int) -> str | None:
    """What is known to be missing. Whether ranks can reach each other shows only at run time."""
    headers, loaded = nccl_header_version(), _native.loaded_nccl_version()
    fix = "upgrade nvidia-nccl-cu13"
    if ranks > _native.MAX_RANKS:
        return f"a team has at most {_native.MAX_RANKS} ranks, not {ranks}"
    if not headers:
        return "NCCL's headers are not installed; install jax_ext's cuda13 extra"
    if headers < _native.OLDEST_NCCL:
        needed = dotted(_native.OLDEST_NCCL)
        return f"the kernel needs NCCL {needed}, but {dotted(headers)} is installed; {fix}"
    if 0 < loaded < headers:
        return f"NCCL {dotted(loaded)} is loaded, but its headers are {dotted(headers)}; {fix}"
    return None


def why_out_of_reach(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> str | None:
    """What is known before the run to keep a group's ranks from each other's memory."""
    for name in ("NCCL_WIN_ENABLE", "NCCL_CUMEM_ENABLE"):
        if os.environ.get(name) == "0":
            return f"{name} is 0"
    if "NCCL_HOSTID" in os.environ:
        return "NCCL_HOSTID is set"
    if isinstance(mesh, Mesh):
        hosts = np.array([host_of(device) for device in mesh.devices.flat])
        if np.ptp(hosts[groups], 1).any():
            return "the group spans hosts"
    elif host_count() > 1:
        return "the job spans hosts, and the mesh is abstract"
    return why_no_device_api(groups.shape[1])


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


def dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def mesh_of(ctx: mlir.LoweringRuleContext) -> Mesh | AbstractMesh:
    """That of the enclosing `shard_map`, with its devices if JAX knows them."""
    return cast(mlir.SPMDAxisContext, ctx.module_context.axis_context).mesh
