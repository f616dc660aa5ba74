"""The arguments that make a kernel collective. <jax_ext/collective.cuh> is their device side."""

import math
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, get_abstract_mesh

from jax_ext import _native
from jax_ext._buffer import Buffer, integers
from jax_ext._compiler import nccl_header_version
from jax_ext._tensor_map import TensorMap

type IndexGroups = tuple[tuple[int, ...], ...]


def axis_names(axis_name: Hashable) -> tuple[Hashable, ...]:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    for name in names:
        if not isinstance(name, int):
            lax.axis_size(name)  # Raises for a name that nothing binds.
    if len(set(names)) != len(names):
        raise ValueError(f"axis_name is {axis_name!r}; name each axis once")
    return names


def checked_groups(groups: Sequence[Sequence[int]], size: int) -> IndexGroups:
    checked = tuple(integers("axis_index_groups", group) for group in groups)
    if sorted(sum(checked, ())) != list(range(size)) or not all(checked):
        raise ValueError(
            f"axis_index_groups is {groups}; "
            f"put each index from 0 to {size - 1} in one group, and leave no group empty"
        )
    return checked


@dataclass(frozen=True, init=False, repr=False)
class Team:
    """The devices that run a collective kernel together. Make it inside `shard_map`.

    The kernel takes it as a `const __grid_constant__ jax_ext::Team`.

    Args:
      axis_name: A manual mesh axis, or a tuple of them. Ranks count as `lax.axis_index` does.
      axis_index_groups: Splits those devices into teams of equal size. A device's rank is then its
        position in its group.
    """

    _axes: tuple[str, ...]
    _index_groups: IndexGroups | None
    _size: int

    def __init__(
        self, axis_name: Hashable, *, axis_index_groups: Sequence[Sequence[int]] | None = None
    ) -> None:
        axes, mesh = axis_names(axis_name), get_abstract_mesh()
        if not axes or not set(axes) <= set(mesh.manual_axes):
            raise ValueError(
                f"Team's axis_name is {axis_name!r}, but it takes the axes of an enclosing "
                f"shard_map; use some of {mesh.manual_axes}"
            )
        size, groups = math.prod(mesh.shape[axis] for axis in axes), None
        if axis_index_groups is not None:
            groups = checked_groups(axis_index_groups, size)
            size = len(groups[0])
            if any(len(group) != size for group in groups):
                raise ValueError(f"axis_index_groups is {axis_index_groups}; use equal sizes")
        vars(self).update(_axes=axes, _index_groups=groups, _size=size)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def __repr__(self) -> str:
        groups = f", axis_index_groups={self._index_groups}" if self._index_groups else ""
        return f"Team({self._axes}{groups})"

    def _replica_groups(self, mesh: Mesh | AbstractMesh) -> np.ndarray:
        """One row a group: its devices' positions in the flattened mesh, in rank order."""
        positions = np.arange(mesh.size, dtype=np.int64).reshape(mesh.axis_sizes)
        ours = [mesh.axis_names.index(axis) for axis in self._axes]
        moved = np.moveaxis(positions, ours, range(-len(ours), 0))
        groups = moved.reshape(-1, math.prod(moved.shape[-len(ours) :]))
        if self._index_groups is None:
            return groups
        return groups[:, self._index_groups].reshape(-1, self.size)

    def _check_not_hidden_by(self, vmap_axis: Hashable) -> None:
        if vmap_axis in self._axes:
            raise ValueError(f"axis_name {vmap_axis!r} names a mesh axis and a vmap; rename one")


class Shared:
    """Lets the team's other ranks reach a buffer: an input, an output, an in/out or scratch.

    For a `Buffer` the kernel takes a `jax_ext::Shared<T>`. For a `TensorMap` it takes a
    `jax_ext::SharedTensorMap`, which has that map for each rank's buffer.

    With `symmetric`, the buffer is an operand that must be an array of `jax_ext.symmetric`. Peers
    reach it where it lies, and XLA makes no copy. Any other array is an error when the kernel runs.
    """

    def __init__(self, target: Buffer | TensorMap, *, symmetric: bool = False) -> None:
        if not isinstance(target, Buffer | TensorMap):
            raise TypeError(f"Shared got {target!r}; pass a jax_ext.Buffer or a jax_ext.TensorMap")
        if isinstance(target, Buffer) and target.size == 0:
            raise ValueError(f"Shared got {target}, which has no address; handle that case first")
        if not isinstance(symmetric, bool):
            raise TypeError(f"symmetric is {symmetric!r}; pass True or False")
        self._target, self._symmetric = target, symmetric

    def __repr__(self) -> str:
        return f"Shared({self._target}{', symmetric=True' * self._symmetric})"


def why_no_device_api(ranks: int) -> str | None:
    """What is known to be missing. Whether ranks can reach each other shows only at run time."""
    headers, loaded = nccl_header_version(), _native.loaded_nccl_version()
    fix = "upgrade nvidia-nccl-cu13"
    if ranks > _native.MAX_RANKS:
        return f"a team has at most {_native.MAX_RANKS} ranks, not {ranks}"
    if not headers:
        return "NCCL's headers are not installed; install jax_ext's cuda13 extra"
    if headers < _native.OLDEST_NCCL:
        needed = _dotted(_native.OLDEST_NCCL)
        return f"the kernel needs NCCL {needed}, but {_dotted(headers)} is installed; {fix}"
    if 0 < loaded < headers:
        return f"NCCL {_dotted(loaded)} is loaded, but its headers are {_dotted(headers)}; {fix}"
    return None


def why_out_of_reach(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> str | None:
    """What is known before the run to keep a group's ranks from each other's memory."""
    for name in ("NCCL_WIN_ENABLE", "NCCL_CUMEM_ENABLE"):
        if os.environ.get(name) == "0":
            return f"{name} is 0"
    if "NCCL_HOSTID" in os.environ:
        return "NCCL_HOSTID is set"
    if isinstance(mesh, Mesh):
        hosts = np.array([_host_of(device) for device in mesh.devices.flat])
        if np.ptp(hosts[groups], 1).any():
            return "the group spans hosts"
    elif host_count() > 1:
        return "the job spans hosts, and the mesh is abstract"
    return why_no_device_api(groups.shape[1])


def expects_device_api(groups: np.ndarray, mesh: Mesh | AbstractMesh) -> bool:
    return isinstance(mesh, Mesh) and not why_out_of_reach(groups, mesh)


def host_count(devices: Iterable[object] | None = None) -> int:
    """Of `devices`, or else of the whole job."""
    return len(set(map(_host_of, jax.devices() if devices is None else devices)))


def _host_of(device: object) -> int:
    # JAX gives the GPUs of one host, or of one NVLink domain, the same partition index.
    return getattr(device, "partition_index", 0)


def _dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
