"""Device time by PyTorch's profiler, which sees the kernels of both JAX and PyTorch."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

CALLS = 3  # In a burst.
_MARKER = "spin_kernel"  # What torch.cuda._sleep launches.


def as_tensor(x: Any) -> torch.Tensor:
    return torch.from_dlpack(jax.block_until_ready(x))


def relative_error(got: Any, want: torch.Tensor) -> float:
    error = (as_tensor(got) - want).norm(dtype=torch.float32) / want.norm(dtype=torch.float32)
    return float(error)


def in_turn(function: Callable[..., Any], sets: Sequence[Any], *rest: Any) -> Callable[[int], Any]:
    """The calls of a burst take different sets of inputs, so that L2 does not hold them."""
    return lambda turn: function(*sets[turn % len(sets)], *rest)


def device_microseconds(
    calls: Mapping[str, Callable[[int], object]], rounds: int = 3
) -> dict[str, float]:
    """The median kernel time of a call, in short bursts. The order turns round each time."""
    order = [name for turn in range(rounds) for name in list(calls)[:: -1 if turn % 2 else 1]]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        for name in order:
            # No burst should inherit a clock that the one before it lowered.
            time.sleep(0.01)
            jax.block_until_ready([calls[name](turn) for turn in range(CALLS)])
            torch.cuda.synchronize()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()

    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    bursts = [0.0]
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _MARKER in event.name:
            bursts.append(0)
        else:
            bursts[-1] += event.time_range.elapsed_us() / CALLS
    timed = list(zip(order, bursts[:-1], strict=True))
    assert all(us for _, us in timed), f"the profiler missed a burst: {timed}"
    return {name: statistics.median(us for n, us in timed if n == name) for name in calls}
