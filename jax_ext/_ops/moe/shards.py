"""A pass of the expert layer on one device of a mesh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._ops.moe.layer import Arrays


def on_own_experts(shard: Shard, arrays: Arrays, run: Callable[[Arrays], Arrays]) -> Arrays:
    """The device's parts of the results."""

    def with_bias_once(arrays: Arrays) -> Arrays:
        """b_down has no width, so only one of the width's parts may count it."""
        if "b_down" not in arrays or "n" not in shard.parts:
            return arrays
        bias: jax.Array = arrays["b_down"]
        return arrays | {"b_down": jnp.where(shard.part("n") == 0, bias, np.zeros((), bias.dtype))}

    if "g" in shard.parts:
        first = shard.part("g") * (shard.sides["g"] // shard.parts["g"])
        arrays = arrays | {"ids": jnp.maximum(arrays["ids"], -1) - first}
    return with_bias_once(run(with_bias_once(arrays)))
