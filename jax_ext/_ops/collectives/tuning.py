"""`collective_tuning`: the user's say in how collectives choose their algorithm."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
    # As many as a device decodes at a time. For more, a second copy costs more than the trips.
    push_tokens: int = 128
    # They hold twice what the link carries during a round trip.
    max_blocks: int = 32
    max_multiprocessors: int | None = None
    symmetric: bool = False
    # By TMA, about so many fill a link.
    overlap_blocks: int = 16
    # The switch spares a third of the bytes, but NCCL's call takes some 15 us longer to begin.
    switch_bytes: int = 8 << 20
    rank_order: bool = False
    round_per_host: bool = False

    @property
    def multiprocessors(self) -> int:
        """What a kernel may occupy."""
        present = multiprocessor_count()
        return min(present, self.max_multiprocessors or present)

    def for_new_arrays(self) -> "Tuning":
        """What the user said of an operand does not hold for those that are made from it."""
        return dataclasses.replace(self, symmetric=False)


_context = jax.make_user_context(Tuning())


def current_tuning() -> Tuning:
    return _context.value


@contextmanager
def collective_tuning(
    file: str | os.PathLike[str] | None = None,
    *,
    push_bytes: int | None = None,
    one_shot_bytes: int | None = None,
    push_tokens: int | None = None,
    max_blocks: int | None = None,
    max_multiprocessors: int | None = None,
    symmetric: bool | None = None,
    overlap_blocks: int | None = None,
    switch_bytes: int | None = None,
    rank_order: bool | None = None,
    round_per_host: bool | None = None,
) -> Iterator[None]:
    """Overrides how the built-in collectives that are traced inside it choose their algorithm.

    Every rank must use the same values. None keeps a value. Results do not depend on them, but for
    those of a sum that is left to the switch or that spans hosts.

    Args:
      file: Values that `python -m jax_ext tune` has written. The other arguments override them.
      push_bytes: A collective pushes through mailboxes if that sends at most this many bytes over
        a rank's link, and the message fits them. Otherwise it works on its peers' buffers directly.
      one_shot_bytes: A pushed all-reduce takes one trip, not two, if that sends at most this many
        more bytes.
      push_tokens: `moe.dispatch` and `moe.combine` take one trip, through receive buffers, for
        up to this many tokens a device.
      max_blocks: The most thread blocks for an operation without a matrix product.
      max_multiprocessors: The most that any of them occupies, `all_gather_matmul` and
        `matmul_psum_scatter` too. At first, the whole GPU.
      symmetric: The reductions' operands are arrays of `jax_ext.symmetric`, which spares large ones
        a copy. `psum` and its like then need theirs donated.
      overlap_blocks: The most thread blocks for a collective that runs beside other work. With 0,
        none does.
      switch_bytes: On GPUs with multimem, `psum` and `pmean` leave float arrays of at least this
        many bytes to NCCL, which can add them in the switch. NCCL then chooses the order and the
        rounding, as it does for `jax.lax.psum`.
      rank_order: They never do, and across hosts every term travels by itself. Floats are then
        always added in the order of the ranks.
      round_per_host: Across hosts, each host's sum of bfloat16 is rounded before it travels. That
        is one more rounding, and halves its bytes.
    """
    given = {
        "push_bytes": push_bytes,
        "one_shot_bytes": one_shot_bytes,
        "push_tokens": push_tokens,
        "max_blocks": max_blocks,
        "max_multiprocessors": max_multiprocessors,
        "symmetric": symmetric,
        "overlap_blocks": overlap_blocks,
        "switch_bytes": switch_bytes,
        "rank_order": rank_order,
        "round_per_host": round_per_host,
    }
    changes = {} if file is None else _read(Path(file))
    changes |= {name: _checked(name, value) for name, value in given.items() if value is not None}
    with _context(dataclasses.replace(current_tuning(), **changes)):
        yield


def _checked(name: str, value: object) -> Any:
    if isinstance(getattr(Tuning, name), bool):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}; pass True, False or None")
        return value
    if (number := integer(name, value)) < (least := int(name.startswith("max_"))):
        raise ValueError(f"{name} is {value}; use {least} or more")
    return number


def _read(file: Path) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(Tuning)]
    try:
        values = json.loads(file.read_bytes())
        if not isinstance(values, dict) or not {*values} <= {*names}:
            raise ValueError(f"it must be an object whose keys are among {', '.join(names)}")
        return {name: _checked(name, value) for name, value in values.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"file '{file}' holds no tuning: {error}. Write it with python -m jax_ext tune"
        ) from None
