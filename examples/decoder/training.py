"""The decoder's training step, and how its state lies on a mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import P, lax

from .model import BF16, Config, Decoder
from .ops import Ops

AXES = "data", "expert", "tensor"
# By the name of a parameter or of its layer. The others are whole on each device.
SPECS = {
    "embedding": P("tensor", "data"),
    "head": P("tensor", "data"),
    "qkv": P("data", "tensor"),
    "out": P("tensor", None, None, "data"),
    "gate_up": P("data", None, "tensor"),
    "down": P("tensor", "data"),
    "experts_gate_up": P("expert", "data", None, "tensor"),
    "experts_down": P("expert", "tensor", "data"),
}


class Training:
    """Call its methods under a mesh with `AXES`.

    A state has the parameters, their matrices in bfloat16, and AdamW's moments. The update writes
    those copies as it goes, which saves reading all parameters again to cast them.
    """

    def __init__(self, config: Config, ops: Ops, learning_rate: optax.ScalarOrSchedule) -> None:
        self.model = Decoder(config, ops)
        adamw = optax.adamw(learning_rate, b2=0.95)
        self.optimizer = optax.chain(optax.clip_by_global_norm(1), adamw)

    def initial_state(self, parameters: Any = None) -> Any:
        if parameters is None:
            rows = jnp.zeros((jax.sharding.get_abstract_mesh().size, 17), jnp.int32)
            model = Decoder(self.model.config, Ops())
            parameters = model.init(jax.random.key(0), rows)
        return as_state(parameters, self.optimizer.init(parameters))

    def step(self, state: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        parameters, copies, moments = state
        used = jax.tree.map(lambda x, copy: x if copy is None else copy, parameters, copies)
        (_, loss), gradients = jax.value_and_grad(self.model.apply, has_aux=True)(used, rows)
        gradients = jax.tree.map(jnp.float32, gradients)
        updates, moments = self.optimizer.update(gradients, moments, parameters)
        return as_state(optax.apply_updates(parameters, updates), moments), loss


def as_state(parameters: Any, moments: Any) -> Any:
    def names(path: Any) -> list[str]:
        return jax.tree_util.keystr(path, simple=True, separator=" ").split()

    def copy(path: Any, x: jax.Array) -> jax.Array | None:
        """The embedding's gradient is a sum over a word's tokens, which needs float32."""
        return x.astype(BF16) if x.ndim > 1 and "embedding" not in names(path) else None

    def place(path: Any, x: jax.Array) -> jax.Array:
        spec = next((SPECS[name] for name in names(path) if name in SPECS), P())
        return lax.with_sharding_constraint(x, spec)

    copies = jax.tree.map_with_path(copy, parameters)
    return jax.tree.map_with_path(place, (parameters, copies, moments))
