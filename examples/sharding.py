"""Puts the examples' arrays on a mesh, which may span processes."""

from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh


def shard(arrays: Any, specs: Any, mesh: Mesh) -> Any:
    """Splits each array of a pytree as its spec says. Every process passes the whole arrays."""

    def one(x: jax.Array | np.ndarray, spec: P) -> jax.Array:
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(one, arrays, specs)
