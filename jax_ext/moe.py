"""A mixture-of-experts layer: its router, its experts, and the parts to build another from."""

from jax_ext._ops.expert_parallel.api import (
    Dispatched,
    combine,
    combine_start,
    dispatch,
    dispatch_start,
)
from jax_ext._ops.moe.api import experts
from jax_ext._ops.moe.parts import ragged_dot, sort, unsort
from jax_ext._ops.moe.routing import Routing, route
from jax_ext._ops.moe.sorting import Permutation

__all__ = [
    "Dispatched",
    "Permutation",
    "Routing",
    "combine",
    "combine_start",
    "dispatch",
    "dispatch_start",
    "experts",
    "ragged_dot",
    "route",
    "sort",
    "unsort",
]
