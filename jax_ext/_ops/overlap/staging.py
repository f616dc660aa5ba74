"""Replaces a collective across hosts by its stages, so that each can run beside other work."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax_ext._base import compat
from jax_ext._dispatch.team import Team
from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives.rules import bind_collective
from jax_ext._ops.collectives.stages import has_stages, in_stages
from jax_ext._ops.overlap import dataflow
from jax_ext._ops.overlap.combining import has_kernel
from jax_ext._ops.overlap.dataflow import Step
from jax_ext._ops.overlap.windows import Schedule


def with_stages(steps: Sequence[Step], hosts_of: Callable[[Team], Hosts | None]) -> list[Step]:
    """A call that nothing can run beside stays whole, and overlaps its own stages."""

    def hosts(step: Step) -> Hosts | None:
        if not has_kernel(step):
            return None
        collective = step.equation.params["collective"]
        found = hosts_of(collective.team)
        return found if found and has_stages(collective, found) else None

    def expanded(step: Step) -> list[Step]:
        if not (found := hosts(step)):
            return [step]
        static = {"collective": step.equation.params["collective"], "hosts": found}
        run = functools.partial(in_stages, **static, bind=bind_collective, in_parts=False)
        parts = dataflow.in_place_of(step, compat.trace_like(step.equation, run))
        return [x for part in parts for x in expanded(part)]

    if not any(map(hosts, steps)):
        return [*steps]
    trial = [*map(dataclasses.replace, steps)]  # A schedule changes its steps.
    windows = Schedule(trial, may_overlap=True).windows
    pairs = zip(steps, trial, strict=True)
    return [x for step, twin in pairs for x in (expanded(step) if twin in windows else [step])]
