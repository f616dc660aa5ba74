"""Makes one call of collectives that differ only in their arrays."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import Var

from jax_ext._dispatch.team import Team
from jax_ext._ops.collectives.dividing import why_unsupported
from jax_ext._ops.collectives.rules import has_work
from jax_ext._ops.overlap.dataflow import Slots, Step

# Beyond this, a launch costs little beside the transfer. So arrays that are ready or needed at
# other times go on their own, which lets more of them overlap.
_BUCKET_BYTES = 16 << 20


def has_kernel(step: Step) -> bool:
    if not step.is_collective:
        return False
    x, collective = step.equation.invars[0].aval, step.equation.params["collective"]
    return has_work(x, collective) and not why_unsupported(x, collective)


def combined(steps: Sequence[Step], is_distant: Callable[[Team], bool]) -> list[Step]:
    """A collective waits for others until an anchor needs any of them."""
    slots = Slots(steps)
    found, waiting, last = list[Step](), list[Step](), list[Step]()
    awaited, final = set[Var](), set[Var]()

    def release(held: list[Step]) -> None:
        for level in _levels(held):
            for bucket in _buckets([x for x in level if has_kernel(x)], slots):
                found.append(_as_one(bucket, is_distant))
            found.extend(x for x in level if not has_kernel(x))
        held.clear()

    for step in steps:
        waits = not awaited.isdisjoint(step.inputs)
        if step.is_anchor:
            if waits:
                release(waiting)
                awaited.clear()
            found.append(step)
        # Gradients, which no anchor needs, can all wait for the end.
        elif not final.isdisjoint(step.inputs) or (
            has_kernel(step) and slots.needed[step] == slots.end
        ):
            last.append(step)
            final.update(step.outputs)
        elif waits or has_kernel(step):
            waiting.append(step)
            awaited.update(step.outputs)
        else:
            found.append(step)
    release(waiting)
    release(last)
    return found


def _levels(steps: Sequence[Step]) -> list[list[Step]]:
    """By the collectives on the longest way to each. Those of one level are independent."""
    levels, of_value = collections.defaultdict[int, list[Step]](list), dict[Var, int]()
    for step in steps:
        level = max((of_value.get(x, 0) for x in step.inputs), default=0) + has_kernel(step)
        of_value.update(dict.fromkeys(step.outputs, level))
        levels[level].append(step)
    return [levels[level] for level in sorted(levels)]


def _buckets(steps: Sequence[Step], slots: Slots) -> Iterator[list[Step]]:
    def span(step: Step) -> tuple[int, int]:
        return slots.needed[step], slots.ready[step]

    kinds = collections.defaultdict[Any, list[Step]](list)
    for step in steps:
        equation = step.equation
        # A call across hosts has chosen its stages' sizes.
        own = equation.params["collective"].part_of and step
        when = step.is_started, step.is_started and step.position
        kinds[*equation.params.values(), *when, own].append(step)
    for alike in kinds.values():
        bucket, total = list[Step](), 0
        for step in sorted(alike, key=span):
            types: list[Any] = [step.equation.invars[0].aval, step.outputs[0].aval]
            size = max(x.size * x.dtype.itemsize for x in types)
            if bucket and span(step) != span(bucket[-1]) and total + size > _BUCKET_BYTES:
                yield bucket
                bucket, total = [], 0
            bucket.append(step)
            total += size
        yield bucket


def _as_one(bucket: Sequence[Step], is_distant: Callable[[Team], bool]) -> Step:
    first = bucket[0]
    collective = first.equation.params["collective"]
    collective = dataclasses.replace(collective, is_distant=is_distant(collective.team))
    equation = first.equation.replace(
        invars=[x.equation.invars[0] for x in bucket],
        outvars=[x.outputs[0] for x in bucket],
        params=first.equation.params | {"collective": collective},
    )
    return Step(equation, None, first.position)
