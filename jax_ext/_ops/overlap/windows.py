"""Chooses which calls run beside which anchors, and on how many multiprocessors."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jax_ext._base import compat
from jax_ext._base.devices import most_blocks_beside
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.expert_parallel.rules import fetch_p
from jax_ext._ops.overlap import costs
from jax_ext._ops.overlap.combining import has_kernel
from jax_ext._ops.overlap.dataflow import Slots, Step

_MARGIN = 1.5  # Over a collective's estimated time.


class Window(NamedTuple):
    """A call starts in slot `begin`, should have ended by `end`, and is awaited in `done`."""

    begin: int
    end: int
    done: int


class Schedule:
    """The steps in the order in which they are lowered. One with a window stands at its start."""

    def __init__(self, steps: Sequence[Step], may_overlap: bool) -> None:
        self._slots = Slots(steps, _reordered(Slots(steps), steps)) if may_overlap else Slots(steps)
        times = (x.microseconds or 0 for x in self._slots.anchors)
        self._clock = [*itertools.accumulate(times, initial=0.0)]
        self.windows = dict[Step, Window]()
        self.slot = dict[Step, int]()
        self.steps = self._place(steps, may_overlap)
        self.reserved = dict.fromkeys(self._slots.anchors, 0)
        self._share_multiprocessors()

    def _place(self, steps: Sequence[Step], may_overlap: bool) -> list[Step]:
        # A slot has what can go at once, then what waits for a call to end, then its anchor.
        made, order = dict[Var, tuple[int, int]](), {}
        for step in steps:
            after = order[step] = max((made.get(x, (0, 0)) for x in step.inputs), default=(0, 0))
            if step.is_anchor:
                slot = self._slots.of_anchor[step]
                order[step], after = (slot, 2), (slot + 1, 0)
            elif may_overlap and (window := self._window(step, after[0])):
                self.windows[step] = window
                order[step], after = max(after, (window.begin, 0)), (window.done, 1)
            made.update(dict.fromkeys(step.outputs, after))
            self.slot[step] = order[step][0]
        return sorted(steps, key=order.__getitem__)

    def _window(self, step: Step, ready: int) -> Window | None:
        clock, needed = self._clock, self._slots.needed[step]
        position = min(max(ready, step.position), needed)
        if step.is_transfer:
            # A combine goes at once, as its rows are the larger array.
            begin = ready if step.equation.primitive is fetch_p else position
            if not (most := step.equation.params["peers"].tuning.overlap_blocks) or begin >= needed:
                return None
            time = costs.block_microseconds(step.equation) / most
            return Window(begin, self._end(begin, time, needed), needed)
        if not has_kernel(step):
            is_started = step.is_started and not step.is_collective
            return Window(position, needed, needed) if is_started and position < needed else None
        collective = step.equation.params["collective"]
        if not collective.tuning.overlap_blocks or ready >= needed:
            return None
        time = costs.block_microseconds(step.equation) / collective.tuning.overlap_blocks
        if collective.later_ranks and needed - ready > 1:
            later = costs.later_block_microseconds(step.equation) / collective.tuning.overlap_blocks
            latest = bisect.bisect_right(clock, clock[needed] - _MARGIN * later) - 1
            needed = max(ready + 1, min(latest, needed - 1))
        # Late for a gather and early for the others, so that the larger array lives briefly.
        begin, end = ready, needed
        if collective.pattern == Pattern.ALL_GATHER:
            latest = bisect.bisect_right(clock, clock[end] - _MARGIN * time) - 1
            begin = max(ready, min(latest, position if step.is_started else end, end - 1))
        end = self._end(begin, time, end)
        if step.is_started:
            return Window(begin, end, needed)
        beside = clock[end] - clock[begin]
        price = costs.price_of_overlap(beside, collective.tuning)
        return Window(begin, end, end) if min(time, beside) > price else None

    def _end(self, begin: int, time: float, latest: int) -> int:
        enough = bisect.bisect_left(self._clock, self._clock[begin] + _MARGIN * time)
        return min(latest, max(begin + 1, enough))

    def _share_multiprocessors(self) -> None:
        """Calls run one after another, so each hurries for the others that share its window."""
        load = [0.0] * self._slots.end
        for step, (begin, end, _) in self.windows.items():
            if step.is_collective or step.is_transfer:
                beside = max(self._clock[end] - self._clock[begin], 1)
                for slot in range(begin, end):
                    load[slot] += _MARGIN * costs.block_microseconds(step.equation) / beside
        for step, (begin, end, _) in self.windows.items():
            blocks = min(costs.team_blocks(step.equation), most_blocks_beside())
            if step.is_collective or step.is_transfer:
                blocks = _take_blocks(step, max(load[begin:end]))
            for anchor in self._slots.anchors[begin:end]:
                if anchor.microseconds:
                    self.reserved[anchor] = max(self.reserved[anchor], blocks)


def _take_blocks(step: Step, wanted: float) -> int:
    params = step.equation.params
    tuning = params["peers" if step.is_transfer else "collective"].tuning
    most = min(
        tuning.overlap_blocks, tuning.max_blocks, tuning.multiprocessors, most_blocks_beside()
    )
    blocks = min(costs.LEAST_BLOCKS * math.ceil(wanted / costs.LEAST_BLOCKS), most)
    if step.is_transfer:
        changed = {"how": params["how"]._replace(blocks=blocks)}
    else:
        tuning = dataclasses.replace(tuning, max_blocks=blocks)
        collective = dataclasses.replace(params["collective"], tuning=tuning, is_overlapped=True)
        changed = {"collective": collective}
    step.equation = step.equation.replace(params=params | changed)
    return blocks


def _reordered(slots: Slots, steps: Sequence[Step]) -> list[Step]:
    """Finds work for a collective that is needed at once.

    A backward pass makes a weight's gradient just before an activation's. Only the second is summed
    for the next layer, so the first can go beside that sum.
    """
    anchors, free = [*slots.anchors], 0
    urgent = (
        slots.ready[x]
        for x in steps
        if has_kernel(x) and slots.ready[x] == slots.needed[x] and _is_long(x)
    )
    for slot in sorted(urgent):
        pair = anchors[slot - 2 : slot]
        if not free + 2 <= slot < slots.end or any(
            x.whole or compat.has_effects(x.equation) for x in pair
        ):
            continue
        if slots.needed[pair[0]] > slot:
            anchors[slot - 2 : slot], free = pair[::-1], slot
    return anchors


def _is_long(step: Step) -> bool:
    blocks = step.equation.params["collective"].tuning.overlap_blocks
    return (
        bool(blocks)
        and costs.block_microseconds(step.equation) > blocks * costs.STREAM_MICROSECONDS
    )
