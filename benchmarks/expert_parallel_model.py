"""A model of dispatch in fp8 and combine in bfloat16, beside the figures that DeepEP publishes.

It measures nothing, and needs no GPU. The layer is DeepSeek-V3's, with uniform routing.
"""

from typing import NamedTuple

from hosts_model import EACH, LAUNCH, MEMORY_RATE, NVLINK_RATE

from jax_ext._ops.collectives import network
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.collectives.tuning import Tuning

HIDDEN, CHOICES = 7168, 8
ROW_BYTES = {"dispatch": HIDDEN + HIDDEN // 32, "combine": 2 * HIDDEN}
H800_RATE = 144e3  # Nine tenths of the peak that DeepEP states, as for the network.


class Published(NamedTuple):
    """From README.md (V2) and docs/legacy.md (V1) of github.com/deepseek-ai/DeepEP at dd758ca."""

    version: str
    hosts: int
    tokens: int
    figures: tuple[int, int]
    unit: str = "GB/s"


DEEP_EP = [
    Published("V1", 1, 4096, (153, 158)),
    Published("V2", 2, 8192, (90, 81)),
    Published("V2", 4, 8192, (61, 61)),
    Published("V1", 1, 128, (77, 114), "us"),
    Published("V1", 2, 128, (118, 195), "us"),
    Published("V1", 4, 128, (155, 273), "us"),
    Published("V1", 8, 128, (173, 314), "us"),
]


def copies(places: int) -> float:
    """How many of so many ranks or hosts a token goes to, its own included."""
    return places * (1 - (1 - 1 / places) ** CHOICES)


def ours(step: str, hosts: int, tokens: int, nvlink_rate: float) -> float:
    size = tokens * ROW_BYTES[step]
    arrived = size * copies(hosts * EACH)
    within = LAUNCH + (EACH - 1) / EACH * arrived / nvlink_rate
    if hosts * tokens <= Tuning().push_tokens:
        within += 2 * arrived / MEMORY_RATE  # Out of the receive buffer.
    else:
        within += LAUNCH * (3 if step == "dispatch" else 1)  # The routes, and the barriers.
    if hosts == 1:
        return within
    rail = network.microseconds_by_gin(Pattern.ALL_TO_ALL, hosts, int(size * copies(hosts) / hosts))
    # Quantising and sending the scales, or finding the rows and adding up the hosts' sums.
    passes = 3 * size if step == "dispatch" else (copies(hosts) + 1) * size
    return within + rail + 3 * LAUNCH + passes / MEMORY_RATE


def theirs(step: str, published: Published) -> float:
    """Its bandwidths count the rows that stay on their own rank or host too."""
    figure = published.figures[step == "combine"]
    rows = published.tokens * copies(EACH if published.hosts == 1 else published.hosts)
    return figure if published.unit == "us" else rows * ROW_BYTES[step] / (1e3 * figure)


def main() -> None:
    print("Microseconds: our model with an H100's NVLink / with an H800's / DeepEP as published.")
    print("| GPUs | Tokens a GPU | Dispatch | Combine | DeepEP states |")
    for row in DEEP_EP:
        cells = []
        for step in ROW_BYTES:
            times = [ours(step, row.hosts, row.tokens, x) for x in (NVLINK_RATE, H800_RATE)]
            cells.append(" / ".join(f"{x:,.0f}" for x in [*times, theirs(step, row)]))
        stated = "{} and {} {}, {}".format(*row.figures, row.unit, row.version)
        print(f"| {EACH * row.hosts} | {row.tokens:,} | {' | '.join(cells)} | {stated} |")


if __name__ == "__main__":
    main()
