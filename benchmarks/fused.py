"""Times the fused operations beside their unfused pairs, with ranks as threads, in bfloat16.

Every contender has the same budget of multiprocessors. A pair is the fastest of our collective and
NCCL's, with and without windows, followed by the fastest of a few settings of its other kernel.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from thread_timing import NCCL_SUM, Timer, Times, allocate_for_each_way, announce, medians

import jax_ext
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm.config import Problem
from jax_ext._gemm.dense import DenseParams
from jax_ext._gemm.search import choose_tiling
from jax_ext._kernel.launch import Builtin
from jax_ext._ops.collective_matmul import launch
from jax_ext._ops.matmul.launch import multiply
from jax_ext._ops.psum_rms_norm.launch import norm_constants, norm_problem, row_split
from jax_ext._testing import threads
from jax_ext._testing.threads import AXIS, Rank, Step, cuda, nccl

ROWS, HIDDEN, WIDTH = 1024, 8192, 28672  # Llama-3-70B's MLP, with these rows on each rank.
NORM_ROWS = (1, 32, 128)
SENT_ROWS, SENT_COLUMNS = 4096, 2048

BF16 = np.dtype(jnp.bfloat16)
NCCL_BF16 = 9
ARENA_BYTES = 768 << 20
NOISE = np.random.default_rng(0).standard_normal(1 << 23, np.float32).astype(BF16)

type Enqueue = Callable[[int], None]


class Way(NamedTuple):
    """One way to do a case's work on one rank."""

    work: Sequence[Step | Enqueue]
    result: int | None  # Its address, if it is to equal the first way's.


class Target(NamedTuple):
    """The most time for `subject`, over that of the fastest way whose name starts with `peer`."""

    subject: str
    peer: str
    ratio: float


class Case(NamedTuple):
    name: str
    ways: Callable[["Arena"], dict[str, Way]]
    result_count: int
    calls: int  # In one graph.
    targets: Sequence[Target]


class Arena:
    """Hands out one rank's memory. Arrays that are asked for alike get the same values."""

    def __init__(self, rank: Rank, memory: Mapping[str, int]) -> None:
        self.rank, self.free = rank, dict(memory)

    def empty(self, count: int, way: str = "ours") -> int:
        address = self.free[way]
        self.free[way] += 2 * count + -2 * count % 4096
        cuda("cuMemsetD8Async", address, 0xFF, 2 * count, self.rank.stream)
        return address

    def random(self, count: int, seed: int, way: str = "ours") -> int:
        address, values = self.empty(count, way), NOISE[1000 * (8 * seed + self.rank.index) :]
        for done in range(0, count, len(values)):
            self.rank.write(address + 2 * done, values[: count - done])
        return address

    def integers(self, values: np.ndarray) -> int:
        self.rank.write(address := self.empty(2 * values.size), values.astype(np.int32))
        return address


def lower(function: Callable[..., Any], ranks: int, *shapes: tuple[int, ...]) -> Any:
    return threads.lower(function, ranks, *(jax.ShapeDtypeStruct(s, BF16) for s in shapes))


def collective(way: str, ours: Any, name: str, x: int, y: int, count: int, rank: Rank) -> Any:
    if way == "ours":
        return ours, [x, y]
    operation = [] if name == "ncclAllGather" else [NCCL_SUM]
    return functools.partial(nccl, name, x, y, count, NCCL_BF16, *operation, rank.comm)


def plain_products(m: int, n: int, k: int, budget: int) -> list[Any]:
    problem, params = Problem(m, n, k), DenseParams(False, False, False, BF16)
    tilings = {choose(problem, budget) for choose in (choose_tiling, launch.choose_resident_tiling)}
    plain = functools.partial(multiply, params=params, multiprocessors=budget)
    return [lower(functools.partial(plain, tiling=t), 1, (m, k), (k, n)) for t in tilings]


PRODUCT_TARGETS = [Target("fused", "pair", 1.0), Target("fused", "product", 1.12)]


def gather_case(ranks: int, budget: int) -> Case:
    m, n, k = ranks * ROWS, WIDTH // ranks, HIDDEN
    fused = lower(lambda x, w: jax_ext.all_gather_matmul(x, w, AXIS), ranks, (ROWS, k), (k, n))
    gather = lower(lambda x: jax_ext.all_gather(x, AXIS), ranks, (ROWS, k))
    products = plain_products(m, n, k, budget)

    def ways(arena: Arena) -> dict[str, Way]:
        w, y = arena.random(k * n, 0), arena.empty(m * n)
        found = {"fused": Way([(fused, [arena.random(ROWS * k, 1), w, y, arena.empty(m * k)])], y)}
        for way in arena.free:
            x, whole = arena.random(ROWS * k, 1, way), arena.empty(m * k, way)
            first = collective(way, gather, "ncclAllGather", x, whole, ROWS * k, arena.rank)
            for at, product in enumerate(products):
                found[f"pair {way} {at}"] = Way([first, (product, [whole, w, y])], y)
                found.setdefault(f"product {at}", Way([(product, [whole, w, y])], y))
        return found

    return Case("all_gather_matmul", ways, m * n, 2, PRODUCT_TARGETS)


def scatter_case(ranks: int, budget: int) -> Case:
    m, n, k = ranks * ROWS, HIDDEN, WIDTH // ranks
    fused = lower(lambda x, w: jax_ext.matmul_psum_scatter(x, w, AXIS), ranks, (m, k), (k, n))
    scatter = lower(lambda x: jax_ext.psum_scatter(x, AXIS, tiled=True), ranks, (m, n))
    products = plain_products(m, n, k, budget)

    def ways(arena: Arena) -> dict[str, Way]:
        x, w, y = arena.random(m * k, 0), arena.random(k * n, 1), arena.empty(ROWS * n)
        found = {"fused": Way([(fused, [x, w, y, arena.empty(m * n)])], y)}
        for way in arena.free:
            whole, y = arena.empty(m * n, way), arena.empty(ROWS * n, way)
            last = collective(way, scatter, "ncclReduceScatter", whole, y, ROWS * n, arena.rank)
            for at, product in enumerate(products):
                found[f"pair {way} {at}"] = Way([(product, [x, w, whole]), last], y)
                found.setdefault(f"product {at}", Way([(product, [x, w, whole])], None))
        return found

    return Case("matmul_psum_scatter", ways, ROWS * n, 2, PRODUCT_TARGETS)


@jax_ext.kernel(Path(__file__).with_name("add_norm.cu"), include_dirs=[KERNELS])
def add_norm(
    x: jax_ext.Buffer, *others: jax_ext.Buffer, at_once: int, parts: int, threads: int, budget: int
) -> jax_ext.Launch:
    (rows, width), results = x.shape, [jax_ext.Buffer(x.shape, BF16) for _ in range(2)]
    batch = row_split(at_once, width // 8, parts, threads // 32)
    return Builtin(
        method="the norm alone",
        args=[x, *others, *results, norm_problem(rows, width, 1e-6)],
        outputs=results,
        grid=min(rows // at_once * parts, budget),
        block=threads,
        cluster=parts,
        constants={**norm_constants(x, x, x, batch, parts), "THREADS": threads},
        starts_early=True,
    )


def norm_case(ranks: int, budget: int, rows: int) -> Case:
    shapes, count = [(rows, HIDDEN), (rows, HIDDEN), (HIDDEN,)], rows * HIDDEN
    fused = lower(functools.partial(jax_ext.psum_rms_norm, axis_name=AXIS), ranks, *shapes)
    psum = lower(lambda x: jax_ext.psum(x, AXIS), ranks, shapes[0])
    at_once = min(-(-rows // budget), 4)
    settings = [(at_once, 1, 512), (at_once, 1, 1024), (max(at_once // 2, 1), 1, 512)]
    settings += [(1, parts, 1024 // parts) for parts in (2, 8) if rows * parts <= budget]
    norms = [
        lower(functools.partial(add_norm, at_once=a, parts=p, threads=t, budget=budget), 1, *shapes)
        for a, p, t in dict.fromkeys(settings)
    ]

    def ways(arena: Arena) -> dict[str, Way]:
        others = [arena.random(count, 1), arena.random(HIDDEN, 2)]
        others += [normed := arena.empty(count), arena.empty(count)]
        x = arena.random(count, 0)
        found = {"fused": Way([(fused, [x, *others, x])], normed)}
        for way, (at, norm) in itertools.product(arena.free, enumerate(norms)):
            x = arena.random(count, 0, way)
            first = collective(way, psum, "ncclAllReduce", x, x, count, arena.rank)
            found[f"pair {way} {at}"] = Way([first, (norm, [x, *others])], normed)
        return found

    return Case(f"psum_rms_norm, {rows}", ways, count, 50, [Target("fused", "pair", 0.8)])


def ragged_sizes(ranks: int) -> dict[str, np.ndarray]:
    """The rows from each rank to each. Every rank sends SENT_ROWS in all."""
    random, odds = np.random.default_rng(0), 1 / np.arange(1, ranks + 1) ** 2
    return {
        "even": np.full((ranks, ranks), SENT_ROWS // ranks),
        "skewed": random.multinomial(SENT_ROWS, odds / odds.sum(), ranks),
        "one peer": np.roll(np.eye(ranks, dtype=int), 1, 1) * SENT_ROWS,
    }


def ragged_case(ranks: int) -> Case:
    def send(x: jax.Array, y: jax.Array, slices: jax.Array) -> jax.Array:
        return jax_ext.ragged_all_to_all(x, y, *slices.astype(np.int32), axis_name=AXIS)

    shapes = [(SENT_ROWS, SENT_COLUMNS), (ranks * SENT_ROWS, SENT_COLUMNS), (4, ranks)]
    ours, count = lower(send, ranks, *shapes), SENT_ROWS * SENT_COLUMNS

    def with_nccl(rank: Rank, sizes: np.ndarray, x: int, y: int, stream: int) -> None:
        nccl("ncclGroupStart")
        for name, at, rows in [("Send", x, sizes[rank.index]), ("Recv", y, sizes[:, rank.index])]:
            for peer, (size, end) in enumerate(
                zip(rows.tolist(), rows.cumsum().tolist(), strict=True)
            ):
                place = at + 2 * (end - size) * SENT_COLUMNS
                nccl(f"nccl{name}", place, size * SENT_COLUMNS, NCCL_BF16, peer, rank.comm, stream)
        nccl("ncclGroupEnd")

    def ways(arena: Arena) -> dict[str, Way]:
        rank, found = arena.rank, {}
        for way in arena.free:
            x, y = arena.random(count, 0, way), arena.empty(ranks * count, way)
            for name, sizes in ragged_sizes(ranks).items():
                vectors = [sizes.cumsum(1) - sizes, sizes, sizes.cumsum(0) - sizes, sizes.T]
                step = (
                    ours,
                    [x, y, arena.integers(np.stack(vectors)[:, rank.index].ravel()), y],
                )
                theirs = functools.partial(with_nccl, rank, sizes, x, y)
                label, work = (name, step) if way == "ours" else (f"NCCL {name} {way}", theirs)
                found[label] = Way([work], y if name == "even" else None)
        return found

    targets = [Target(name, f"NCCL {name}", 1.0) for name in ragged_sizes(ranks)]
    targets += [Target(name, "even", 1.3) for name in ("skewed", "one peer")]
    return Case("ragged_all_to_all", ways, count, 10, targets)


def measure(rank: Rank, cases: Sequence[Case]) -> list[Times]:
    memory, timer, results = allocate_for_each_way(rank, ARENA_BYTES), Timer(rank), []
    for case in cases:
        graphs, kept, want = {}, [], None
        for name, way in case.ways(Arena(rank, memory)).items():
            rank.settle()
            parts = [part if callable(part) else rank.program([part]) for part in way.work]
            kept += parts
            rank.settle()
            for part in parts:
                if not callable(part):
                    part.initialize(rank.stream)

            def enqueue(stream: int, parts: Sequence[Any] = parts) -> None:
                for part in parts:
                    (part if callable(part) else part.execute)(stream)

            if way.result:
                cuda("cuMemsetD8Async", way.result, 0xFF, 2 * case.result_count, rank.stream)
            rank.settle()
            enqueue(rank.stream)
            rank.settle()
            if way.result:
                got = np.float32(rank.read(way.result, case.result_count, BF16)[::61])
                want = got if want is None else want
                # NCCL rounds a sum at each hop.
                assert np.linalg.norm(got - want) <= 1e-2 * np.linalg.norm(want), (case.name, name)
            rank.settle()
            graphs[name] = rank.capture(enqueue, case.calls)
        rank.settle()
        results.append(timer.in_turns(graphs, case.calls))
    return results


def report(ranks: int, cases: Sequence[Case]) -> None:
    by_rank = threads.run(ranks, lambda rank: measure(rank, cases))
    for case, *results in zip(cases, *by_rank, strict=True):
        times = medians(results)
        for subject, peer, most in case.targets:
            best = min((name for name in times if name.startswith(peer)), key=times.__getitem__)
            ratio = times[subject] / times[best]
            print(
                f"{ranks} ranks  {case.name:21}{subject:9}{times[subject]:8.2f}  {best:22}"
                f"{times[best]:8.2f}  ratio {ratio:.3f}  target {most}",
                *["MISSED"] * bool(ratio > most),
                flush=True,
            )


def set_up(ranks: int) -> int:
    """Returns a rank's budget: all multiprocessors, or a power of two if ranks share a GPU."""
    threads.start()
    count = threads.driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    budget, sharers = cuda("cuDeviceGetAttribute", count, 0), -(-ranks // cuda("cuDeviceGetCount"))
    if sharers > 1:
        budget = 1 << (budget // sharers).bit_length() - 1
    announce(ranks, budget)
    return budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=[2, 4, 8], default=8)
    ranks = parser.parse_args().ranks
    budget = set_up(ranks)
    with jax_ext.collective_tuning(max_blocks=budget, max_multiprocessors=budget):
        cases = [gather_case(ranks, budget), scatter_case(ranks, budget)]
        cases += [norm_case(ranks, budget, rows) for rows in NORM_ROWS]
        cases.append(ragged_case(ranks))
    report(ranks, cases)


if __name__ == "__main__":
    main()
