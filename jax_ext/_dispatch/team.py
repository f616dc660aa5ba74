"""The devices that take part in a collective."""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, get_abstract_mesh

from jax_ext._base.coercion import integers
from jax_ext._dispatch.gin import Gin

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
      gin: What the kernel needs of the network. With it, the team may span hosts.
    """

    _axes: tuple[str, ...]
    _index_groups: IndexGroups | None
    _size: int
    _gin: Gin | None

    def __init__(
        self,
        axis_name: Hashable,
        *,
        axis_index_groups: Sequence[Sequence[int]] | None = None,
        gin: Gin | None = None,
    ) -> None:
        if not isinstance(gin, Gin | None):
            raise TypeError(f"Team's gin is {gin!r}; pass a jax_ext.Gin, such as Gin(signals=1)")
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
        vars(self).update(_axes=axes, _index_groups=groups, _size=size, _gin=gin)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def __repr__(self) -> str:
        groups = f", axis_index_groups={self._index_groups}" if self._index_groups else ""
        return f"Team({self._axes}{groups}{f', gin={self._gin}' if self._gin else ''})"

    def _with(self, gin: Gin) -> "Team":
        vars(team := copy.copy(self)).update(_gin=gin)
        return team

    def _among(self, rows: Sequence[Sequence[int]]) -> "Team":
        """Each of its groups becomes one for each row of ranks."""
        groups = self._index_groups or [range(self.size)]
        smaller = [[group[rank] for rank in row] for group in groups for row in rows]
        return Team(self._axes, axis_index_groups=smaller)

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
