"""The rounds of a ragged all-to-all across hosts, which leave their padding at home."""

import jax
import numpy as np

from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives.network import copy_rows
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern
from jax_ext._ops.collectives.stages import reordered
from jax_ext._ops.ragged_all_to_all.reference import Axis

REASON = "rows are packed for each rank, and go in rounds"


def axis_of(peers: Peers, hosts: Hosts) -> Axis:
    team, order = peers.team, hosts.order
    by_host = team if hosts.is_in_order else team._among([order])
    collective = CollectiveParams("all_to_all", Pattern.ALL_TO_ALL, by_host, peers.tuning)

    def all_to_all(x: jax.Array, rows: jax.Array | None) -> jax.Array:
        if rows is None:
            return peers.run(Pattern.ALL_TO_ALL, x)
        y = copy_rows(reordered(x, order), reordered(rows.T, order).T, collective)
        return reordered(y, np.argsort(order).tolist())

    return Axis(team._axes, team._index_groups, team.size, all_to_all=all_to_all)
