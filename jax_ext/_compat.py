"""Every difference between the JAX versions that we support, and all use of its private parts."""

import functools
from collections.abc import Callable
from typing import Any

import jax.version
import jaxlib.version
from jax._src import distributed, xla_bridge
from jaxlib import _jax, xla_client

HloSharding: Any = xla_client.HloSharding
OpSharding: Any = xla_client.OpSharding

# XLA's number for the memory that peers can map.
COLLECTIVE_MEMORY_SPACE = 7 if jaxlib.version.__version_info__ >= (0, 12) else 1

# Whether lax.all_gather takes any `to` for "varying" where check_vma is off.
ALL_GATHER_TO_NEEDS_CHECK_VMA = jax.version.__version_info__ >= (0, 12)


def from_dlpack_capsule(capsule: Any, device: Any, device_type: int) -> Any:
    """Never copies. `jax.dlpack.from_dlpack` makes this call, but takes several times as long."""
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device, None, False, device_type)


def key_value_store() -> Any:
    """The coordinator's, under jax.distributed."""
    return distributed.global_state.client


def expand_unreduced(primitive: Any, expand: Callable[..., Any]) -> None:
    """JAX 0.12 replaces unreduced arrays before lowering, and so all primitives that make one."""
    if jax.version.__version_info__ >= (0, 12):
        primitive.is_high = lambda *_, sharding, **__: bool(sharding and sharding.spec.unreduced)
        primitive.to_lojax = expand


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """Has XLA call `partition` for a custom call, on every back end. It starts none."""
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        target,
        # Only GSPMD, which Shardy has replaced, propagates shardings through these two.
        prop_user_sharding=lambda sharding, *_: sharding,
        infer_sharding_from_operands=lambda *_: None,
        partition=partition,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)
