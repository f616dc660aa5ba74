"""Times the collectives beside NCCL's own, with ranks as threads and equal budgets of blocks.

A size is that of the larger of a rank's input and result, in float32.
"""

import argparse
from collections.abc import Mapping

import contest
import numpy as np
from contest import Contest, Way

import jax_ext
from jax_ext._testing import cases, threads
from jax_ext._testing.threads import BLOCKS, Rank

SIZES = [1 << power for power in range(10, 27, 2)]
SMALL_BYTES, SMALL_TARGET, LARGE_TARGET = 256 << 10, 0.75, 1.05
OPERATIONS = {
    "all-reduce": ("psum", "ncclAllReduce"),
    "all-gather": ("all_gather", "ncclAllGather"),
    "reduce-scatter": ("psum_scatter", "ncclReduceScatter"),
    "all-to-all": ("all_to_all", "ncclAlltoAll"),
}


def make_contest(name: str, size: int, values: np.ndarray) -> Contest:
    ranks, (our_name, nccl_name), in_place = len(values), OPERATIONS[name], name == "all-reduce"
    case = cases.for_team(ranks)[our_name]
    ((count,),) = case.shapes(size // 4)
    inputs, nccl_count = values[:, :count], size // 4 // (1 if in_place else ranks)
    ours, want = threads.lower(case.ours, ranks, inputs[0]), case.expect(inputs)

    def ways(rank: Rank, memory: Mapping[str, int]) -> dict[str, Way]:
        found = {}
        for library, x in memory.items():
            y = x if in_place else x + max(SIZES)
            rank.write(x, inputs[rank.index])
            step = contest.collective(rank, library, ours, nccl_name, x, y, nccl_count, want.dtype)
            found[library] = Way([step], y, in_place)
        return found

    calls = 50 if size <= 1 << 20 else 10
    return Contest(f"{name} of {size} bytes", ways, want[0].size, calls, want)


def report(ranks: int, values: np.ndarray) -> None:
    rows = [(name, size) for name in OPERATIONS for size in SIZES]
    with jax_ext.collective_tuning(max_blocks=BLOCKS):
        contests = [make_contest(name, size, values) for name, size in rows]
    for (name, size), times in zip(rows, contest.run(ranks, contests, 2 * max(SIZES)), strict=True):
        ours, windows, plain = times.values()
        ratio = ours / min(windows, plain)
        target = SMALL_TARGET if size <= SMALL_BYTES else LARGE_TARGET
        print(
            f"{ranks:5} {name:15}{size >> 10:6} {ours:8.2f} {windows:8.2f} {plain:8.2f}"
            f" {ratio:6.2f} {target:6.2f}{'' if ratio <= target else ' MISSED'}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    options = parser.parse_args()
    threads.start()
    contest.announce(max(options.ranks), BLOCKS)
    print("ranks operation         KiB     ours  windows    plain  ratio target")
    random = np.random.default_rng(0)
    for ranks in options.ranks:
        values = random.integers(-99, 99, (ranks, max(SIZES) // 4), np.int8).astype(np.float32)
        report(ranks, values)


if __name__ == "__main__":
    main()
