"""A model of `psum` in bfloat16 over hosts of 8 H100s. It measures nothing, and needs no GPU."""

import math

from jax_ext._ops.collectives import network, stages
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._testing.cases.collectives import in_words

EACH = 8
# In microseconds, and in bytes a microsecond.
LAUNCH, HOP, NVLINK_RATE, MEMORY_RATE = 5, 1, 370e3, 2.5e6


def along_the_rail(hosts: int, chunk_bytes: int) -> float:
    job = Pattern.ALL_TO_ALL, hosts, chunk_bytes
    return min(network.microseconds_by_gin(*job), network.microseconds_by_nccl(*job))


def ours(hosts: int, size: int, widens: bool) -> float:
    parts = stages.part_count(size // EACH)
    part = size // parts
    chunk = max(part // EACH // hosts, 16)
    rail = along_the_rail(hosts, chunk * (1 + widens)) + along_the_rail(hosts, chunk)
    # XLA copies a part out and back in, and adds up what has come.
    passes = (4 * (parts > 1) + widens) * part / MEMORY_RATE
    within = 2 * (LAUNCH + (EACH - 1) / EACH * part / NVLINK_RATE) + passes
    return parts * max(rail, within) + min(rail, within)


def textbook(hosts: int, size: int) -> float:
    """The faster of a ring over all ranks and a tree over the hosts, on all network cards."""
    ranks, rate = hosts * EACH, min(NVLINK_RATE, EACH * network.NETWORK_RATE)
    ring = 2 * (ranks * HOP + hosts * network.TRIP + (ranks - 1) / ranks * size / rate)
    tree = 2 * (EACH * HOP + math.log2(hosts) * network.TRIP + size / rate)
    return LAUNCH + min(ring, tree)


def main() -> None:
    sizes = [16, 1 << 10, 256 << 10]
    print("A model, in microseconds: ours / with round_per_host / a ring or a tree.")
    print("| Hosts |", " | ".join(map(in_words, sizes)), "|")
    for hosts in (2, 4, 8, 16, 32, 64, 128):
        rows = (
            (
                ours(hosts, kib << 10, True),
                ours(hosts, kib << 10, False),
                textbook(hosts, kib << 10),
            )
            for kib in sizes
        )
        print(f"| {hosts} |", " | ".join(" / ".join(f"{x:.0f}" for x in xs) for xs in rows), "|")


if __name__ == "__main__":
    main()
