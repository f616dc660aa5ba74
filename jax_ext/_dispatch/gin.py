"""What a kernel declares in order to reach ranks on other hosts."""

from dataclasses import dataclass
from typing import ClassVar

from jax_ext._base.coercion import boolean, integer

_RANGES = {
    "signals": (0, 65536),
    "counters": (0, 65536),
    "barriers": (0, 1024),
    "contexts": (1, 64),
}


@dataclass(frozen=True, kw_only=True)
class Gin:
    """What a kernel needs of NCCL's GPU-initiated networking. Pass it as a `Team`'s `gin`.

    The kernel can then include `<jax_ext/gin.cuh>`, and its team can span hosts.

    Attributes:
      signals: In each context. A put adds to one when it has arrived.
      counters: In each context, for NCCL's own `ncclGin`.
      barriers: Of each kind, for NCCL's own barrier sessions. `Gin::barrier` needs none.
      contexts: Separate queues in the network card, to spread many blocks' puts over.
      rail_only: The kernel puts only within its host and its rail. That takes fewer connections,
        and is all that some networks have.
    """

    signals: int = 1
    counters: int = 0
    barriers: int = 0
    contexts: int = 1
    rail_only: bool = False

    _has_links: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if not least <= (count := integer(f"Gin's {name}", getattr(self, name))) <= most:
                raise ValueError(f"Gin's {name} is {count}; use {least} to {most}")
            vars(self)[name] = count
        vars(self)["rail_only"] = boolean("Gin's rail_only", self.rail_only)

    @property
    def _words(self) -> tuple[int, ...]:
        """As a program stores it."""
        counts = self.contexts, self.signals, self.counters, self.barriers
        return *counts, self.rail_only, self._has_links


class Links(Gin):
    """Of the built-in collectives. The runtime works out their counts from the team's size."""

    _has_links = True
