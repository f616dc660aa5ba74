"""The team of a fused operation, and the separate collectives that it can fall back on."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from jax_ext._base.mesh_types import check_whole
from jax_ext._dispatch.team import Team
from jax_ext._ops.collectives.leaves import AxisIndexGroups, team_along
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern
from jax_ext._ops.collectives.rules import bind_collective
from jax_ext._ops.collectives.tuning import Tuning, current_tuning


class Peers(NamedTuple):
    team: Team
    tuning: Tuning
    part_of: str = ""  # As a collective's.

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(self.team._axes)

    @property
    def blocks(self) -> int:
        """The most for a kernel without a matrix product."""
        return min(self.tuning.max_blocks, self.tuning.multiprocessors)

    def run(self, pattern: Pattern, x: jax.Array) -> jax.Array:
        """An unfused collective. Chunks for or from the ranks lie along the first axis."""
        collective = CollectiveParams(
            pattern.usual_name, pattern, self.team, self.tuning, part_of=self.part_of
        )
        return bind_collective(x, collective, invariant=pattern == Pattern.ALL_REDUCE)


def peers_along(
    name: str, axis_name: Hashable, operands: Sequence[jax.Array], groups: AxisIndexGroups = None
) -> Peers | None:
    """None if a `vmap` binds any of the axes."""
    check_whole(f"jax_ext.{name}", operands)
    team = team_along(name, operands, axis_name, groups)
    return Peers(team, current_tuning().for_new_arrays()) if team else None


def team_of(peers: Peers, **_: object) -> Team:
    """From a fused operation's static parameters."""
    return peers.team
