"""`collective_tuning`: the user's say in how collectives choose their algorithm."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jax_ext._base.coercion import integer
from jax_ext._base.devices import multiprocessor_count

# NVLink moves about this much in the 0.7 us that one trip over it takes.
_TRIP_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class Tuning:
    # A push saves four trips of the barriers and reads, at the price of a pass through a mailbox.
    push_bytes: int = 4 * _TRIP_BYTES
    # One shot saves one trip.
    one_shot_bytes: int = _TRIP_BYTES
    # They hold twice what the link carries during a round trip.
    max_blocks: int = 32
    max_multiprocessors: int | None = None
    symmetric: bool = False

    @property
    def multiprocessors(self) -> int:
        """What a kernel may occupy."""
        present = multiprocessor_count()
        return min(present, self.max_multiprocessors or present)


_context = jax.make_user_context(Tuning())


def current_tuning() -> Tuning:
    return _context.value


@contextmanager
def collective_tuning(
    *,
    push_bytes: int | None = None,
    one_shot_bytes: int | None = None,
    max_blocks: int | None = None,
    max_multiprocessors: int | None = None,
    symmetric: bool | None = None,
) -> Iterator[None]:
    """Overrides how the built-in collectives that are traced inside it choose their algorithm.

    Results do not depend on it, but every rank must use the same values. None keeps a value.

    Args:
      push_bytes: A collective pushes through mailboxes if that sends at most this many bytes over
        a rank's link, and the message fits them. Otherwise it works on its peers' buffers directly.
      one_shot_bytes: A pushed all-reduce takes one trip, not two, if that sends at most this many
        more bytes.
      max_blocks: The most thread blocks for an operation without a matrix product.
      max_multiprocessors: The most that any of them occupies, `all_gather_matmul` and
        `matmul_psum_scatter` too. At first, the whole GPU.
      symmetric: The reductions' operands are arrays of `jax_ext.symmetric`, which spares large ones
        a copy. `psum` and its like then need theirs donated.
    """
    given = {
        "push_bytes": push_bytes,
        "one_shot_bytes": one_shot_bytes,
        "max_blocks": max_blocks,
        "max_multiprocessors": max_multiprocessors,
    }
    changes: dict[str, Any] = {
        name: integer(name, value) for name, value in given.items() if value is not None
    }
    for name, value in changes.items():
        if value < (least := int(name.startswith("max_"))):
            raise ValueError(f"{name} is {value}; use {least} or more")
    if not isinstance(symmetric, bool | None):
        raise TypeError(f"symmetric is {symmetric!r}; pass True, False or None")
    if symmetric is not None:
        changes["symmetric"] = symmetric
    with _context(dataclasses.replace(current_tuning(), **changes)):
        yield
