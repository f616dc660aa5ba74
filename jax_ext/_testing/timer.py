"""Times contenders in turn, by one of several clocks. All times are microseconds."""

import ctypes
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_ext._testing.threads import Rank, cuda

# Runs contenders in the order given, and has one time or more for each of these turns.
type Clock[T] = Callable[[Sequence[T]], Iterable[list[float]]]

TORCH_CALLS = 3  # In a burst.
_TORCH_MARKER = "spin_kernel"  # What torch.cuda._sleep launches.


def medians[T](
    contenders: Mapping[str, T], clock: Clock[T], rounds: int, *, shuffled: bool = False
) -> dict[str, float]:
    """The order turns round or is shuffled, as a card's speed depends on what it has just done."""
    names, order = list(contenders), []
    for at in range(rounds):
        step = -1 if at % 2 else 1
        order += random.Random(at).sample(names, len(names)) if shuffled else names[::step]
    times: dict[str, list[float]] = {name: [] for name in names}
    for name, burst in zip(order, clock([contenders[name] for name in order]), strict=True):
        assert burst and all(burst), f"the clock saw no work of {name}"
        times[name] += burst
    return {name: statistics.median(times[name]) for name in names}


def wall(
    turns: Sequence[Callable[[], object]], gather: Callable[[Any], list[Any]] = lambda own: [own]
) -> Iterator[list[float]]:
    """The host's time. With `gather`, processes start together and the slowest counts."""
    for call in turns:
        gather(None)
        start = time.perf_counter()
        call()
        elapsed = time.perf_counter() - start
        yield [1e6 * max(gather(elapsed))]


def cupti(turns: Sequence[Callable[..., Any]], sets: Sequence[Any]) -> Iterator[list[float]]:
    """Kernel time for one set of inputs, in short bursts of a program that takes them all."""
    from jax.experimental.mosaic.gpu import profiler

    for program in turns:
        _, burst = profiler.measure(program, iterations=max(2, 8 // len(sets)))(sets)
        yield [1e3 * milliseconds / len(sets) for milliseconds in burst or []]


def torch_profiler(turns: Sequence[Callable[[int], object]]) -> list[list[float]]:
    """Kernel time of JAX and of PyTorch alike. A call is told its place in the burst."""
    import torch

    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        for call in turns:
            # No burst should inherit a clock that the one before it lowered.
            time.sleep(0.01)
            jax.block_until_ready([call(at) for at in range(TORCH_CALLS)])
            torch.cuda.synchronize()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()

    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    bursts = [0.0]
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _TORCH_MARKER in event.name:
            bursts.append(0)
        else:
            bursts[-1] += event.time_range.elapsed_us() / TORCH_CALLS
    return [[burst] for burst in bursts[:-1]]


def graph_replay(rank: Rank) -> Clock[Any]:
    """A clock for graphs, on the slowest of the ranks that are threads. Each makes its own."""
    # It holds the GPU until every rank has queued all its work.
    gate = ctypes.c_uint32.from_address(cuda("cuMemAllocHost", 4))
    gate.value = 0
    start, stop = cuda("cuEventCreate", 0), cuda("cuEventCreate", 0)

    def on_this_rank(graph: Any) -> list[float]:
        cuda("cuStreamWaitValue32", rank.stream, ctypes.addressof(gate), gate.value + 1, 0)
        rank.replay(graph)  # Brings the ranks into step.
        cuda("cuEventRecord", start, rank.stream)
        rank.replay(graph)
        cuda("cuEventRecord", stop, rank.stream)
        rank.rendezvous()
        gate.value += 1
        rank.settle()
        return [1e3 * cuda("cuEventElapsedTime", start, stop)]

    return lambda turns: np.max(rank.gather(list(map(on_this_rank, turns))), 0).tolist()
