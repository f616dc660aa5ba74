"""Times the collectives beside NCCL's own, with ranks as threads and equal budgets of blocks.

A size is that of the larger of a rank's input and result, in float32.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from thread_timing import NCCL_SUM, Timer, Times, allocate_for_each_way, announce, medians

import jax_ext
from jax_ext import _native
from jax_ext._testing import threads
from jax_ext._testing.threads import AXIS, BLOCKS, Rank, cuda, nccl

SIZES = [1 << power for power in range(10, 27, 2)]
SMALL_BYTES, SMALL_TARGET, LARGE_TARGET = 256 << 10, 0.75, 1.05
NCCL_FLOAT = 7


class Operation(NamedTuple):
    ours: Callable[[jax.Array], jax.Array]
    nccl_name: str
    reduces: bool
    # Rank r's result, from all ranks' inputs.
    expect: Callable[[np.ndarray, int], np.ndarray]


def chunks(inputs: np.ndarray) -> np.ndarray:
    return inputs.reshape(len(inputs), len(inputs), -1)


OPERATIONS = {
    "all-reduce": Operation(
        lambda x: jax_ext.psum(x, AXIS), "ncclAllReduce", True, lambda xs, r: xs.sum(0)
    ),
    "all-gather": Operation(
        lambda x: jax_ext.all_gather(x, AXIS), "ncclAllGather", False, lambda xs, r: xs
    ),
    "reduce-scatter": Operation(
        lambda x: jax_ext.psum_scatter(x, AXIS, tiled=True),
        "ncclReduceScatter",
        True,
        lambda xs, r: chunks(xs)[:, r].sum(0),
    ),
    "all-to-all": Operation(
        lambda x: jax_ext.all_to_all(x, AXIS, 0, 0, tiled=True),
        "ncclAlltoAll",
        False,
        lambda xs, r: chunks(xs)[:, r],
    ),
}


class Case(NamedTuple):
    name: str
    size: int
    inputs: np.ndarray
    call: _native.Attributes


def make_case(name: str, size: int, values: np.ndarray) -> Case:
    ranks = len(values)
    inputs = values[:, : size // 4 // (ranks if name == "all-gather" else 1)]
    return Case(name, size, inputs, threads.lower(OPERATIONS[name].ours, ranks, inputs[0]))


def contenders(rank: Rank, case: Case, buffers: dict[str, list[int]], calls: int) -> dict[str, Any]:
    """Checks each way of running the case, and returns a graph of `calls` calls for each."""
    operation, graphs = OPERATIONS[case.name], {}
    want = operation.expect(case.inputs, rank.index).ravel()
    for way, (x, y) in buffers.items():
        whole = case.name == "all-reduce"
        y = x if whole else y
        enqueue: Callable[[int], None]
        if way == "ours":
            program = rank.program([(case.call, [x, y])])
            rank.settle()
            program.initialize(rank.stream)
            enqueue = program.execute
        else:
            count = case.size // 4 // (1 if whole else rank.size)
            arguments = [x, y, count, NCCL_FLOAT, *[NCCL_SUM] * operation.reduces, rank.comm]
            enqueue = functools.partial(nccl, operation.nccl_name, *arguments)
        cuda("cuMemsetD8Async", y, 0xFF, case.size, rank.stream)
        rank.write(x, case.inputs[rank.index])
        rank.settle()
        enqueue(rank.stream)
        rank.settle()
        assert np.array_equal(rank.read(y, want.size, np.float32), want), (way, case[:2])
        rank.settle()
        graphs[way] = rank.capture(enqueue, calls)
        rank.settle()
    return graphs


def measure(rank: Rank, cases: list[Case]) -> list[Times]:
    most = max(case.size for case in cases)
    buffers = {way: [at, at + most] for way, at in allocate_for_each_way(rank, 2 * most).items()}
    timer, results = Timer(rank), []
    for case in cases:
        calls = 50 if case.size <= 1 << 20 else 10
        results.append(timer.in_turns(contenders(rank, case, buffers, calls), calls))
    return results


def report(ranks: int, cases: list[Case]) -> None:
    by_rank = threads.run(ranks, lambda rank: measure(rank, cases))
    for case, *results in zip(cases, *by_rank, strict=True):
        ours, windows, plain = medians(results).values()
        ratio = ours / min(windows, plain)
        target = SMALL_TARGET if case.size <= SMALL_BYTES else LARGE_TARGET
        print(
            f"{ranks:5} {case.name:15}{case.size >> 10:6} {ours:8.2f} {windows:8.2f} {plain:8.2f}"
            f" {ratio:6.2f} {target:6.2f}{'' if ratio <= target else ' MISSED'}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    options = parser.parse_args()
    threads.start()
    announce(max(options.ranks), BLOCKS)
    print("ranks operation         KiB     ours  windows    plain  ratio target")
    random = np.random.default_rng(0)
    for ranks in options.ranks:
        values = random.integers(-99, 99, (ranks, max(SIZES) // 4), np.int8).astype(np.float32)
        with jax_ext.collective_tuning(max_blocks=BLOCKS):
            cases = [make_case(name, size, values) for name in OPERATIONS for size in SIZES]
        report(ranks, cases)


if __name__ == "__main__":
    main()
