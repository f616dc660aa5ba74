"""The arguments that make a kernel collective. ffi/kernels/team.cuh is their device side."""

import math
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_ext import _native
from jax_ext._buffer import Buffer
from jax_ext._compiler import nccl_header_version

type IndexGroups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Team:
    """The devices along some manual mesh axes, or equal-sized groups of them."""

    axes: tuple[str, ...]
    index_groups: IndexGroups | None = None

    def replica_groups(self, mesh: Mesh | AbstractMesh) -> np.ndarray:
        """One row a group: its devices' positions in the flattened mesh, in rank order."""
        positions = np.arange(mesh.size, dtype=np.int64).reshape(mesh.axis_sizes)
        ours = [mesh.axis_names.index(axis) for axis in self.axes]
        moved = np.moveaxis(positions, ours, range(-len(ours), 0))
        groups = moved.reshape(-1, math.prod(moved.shape[-len(ours) :]))
        if self.index_groups is None:
            return groups
        return groups[:, self.index_groups].reshape(-1, len(self.index_groups[0]))


@dataclass(frozen=True)
class Shared:
    """A buffer that the team's other ranks can reach."""

    buffer: Buffer


def why_no_device_api() -> str | None:
    """What the installed NCCL lacks. Whether ranks can reach each other shows only at run time."""
    headers, loaded = nccl_header_version(), _native.loaded_nccl_version()
    fix = "upgrade nvidia-nccl-cu13"
    if not headers:
        return "NCCL's headers are not installed; install jax_ext's cuda13 extra"
    if headers < _native.OLDEST_NCCL:
        needed = _dotted(_native.OLDEST_NCCL)
        return f"the kernel needs NCCL {needed}, but {_dotted(headers)} is installed; {fix}"
    if 0 < loaded < headers:
        return f"NCCL {_dotted(loaded)} is loaded, but its headers are {_dotted(headers)}; {fix}"
    return None


def _dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
