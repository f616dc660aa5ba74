"""The GPU that kernels are built for."""

from typing import Any, NamedTuple

import jax

HOPPER = 90
MAX_SHARED_BYTES = 227 * 1024


class Gpu(NamedTuple):
    capability: int
    multiprocessors: int


_H100_SXM = Gpu(HOPPER, 132)


def first_gpu() -> Any:
    """This process's first GPU, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def target_gpu() -> Gpu:
    """This process's first GPU, or an H100 when lowering on a machine that has none."""
    if not (device := first_gpu()):
        return _H100_SXM
    return Gpu(int(device.compute_capability.replace(".", "")), device.core_count)


def multiprocessor_count() -> int:
    """The GPU's number of multiprocessors, to size a persistent grid. Without a GPU, 132."""
    return target_gpu().multiprocessors


def most_blocks_beside() -> int:
    """Of a kernel that may wait for peers beside another. As `Device::IsCrowdedBy`."""
    return 3 * multiprocessor_count() // 8


# For what is lowered within it, the multiprocessors that a collective beside it holds.
reserved = jax.make_user_context(0)


def free_multiprocessors() -> int:
    return max(1, multiprocessor_count() - reserved.value)


def why_not_hopper() -> str | None:
    capability = target_gpu().capability
    if capability == HOPPER:
        return None
    return f"the kernel needs a Hopper GPU (sm_90), and this one is sm_{capability}"
