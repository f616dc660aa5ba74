"""A function's equations as one list, and what depends on what among them."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_ext._base import compat
from jax_ext._dispatch.inlining import body_of, inlined, renamed
from jax_ext._ops.collectives.rules import collective_p
from jax_ext._ops.overlap import costs

STARTED = "jax_ext.start"  # The name of a scope.
_has_movable = weakref.WeakKeyDictionary[Jaxpr, bool]()


@dataclass(eq=False)
class Step:
    equation: JaxprEqn
    microseconds: float | None  # As `costs` has it.
    position: int  # The anchors before it, as the program was written.
    whole: JaxprEqn | None = None  # If it is one half of that.

    @property
    def is_anchor(self) -> bool:
        """Anchors keep their order. Slot k is the time before the k-th."""
        return self.microseconds is not None

    @property
    def inputs(self) -> list[Var]:
        return [x for x in self.equation.invars if isinstance(x, Var)]

    @property
    def outputs(self) -> Sequence[Var]:
        return self.equation.outvars

    @functools.cached_property
    def is_started(self) -> bool:
        """A stage must leave time for the next, so it is placed as if nobody had started it."""
        is_stage = self.is_collective and self.equation.params["collective"].part_of
        return _is_started_kernel(self.equation) and not is_stage

    @functools.cached_property
    def is_collective(self) -> bool:
        equation = self.equation
        return (
            equation.primitive is collective_p and compat.is_plain(equation) and not self.is_anchor
        )

    @property
    def is_transfer(self) -> bool:
        """Whether it moves an expert layer's tokens, and has been started."""
        return self.equation.primitive in costs.TRANSFERS and self.is_started


def has_movable(jaxpr: Jaxpr) -> bool:
    """Whether it has a collective or a started kernel, outside any loop or branch."""
    if jaxpr not in _has_movable:
        _has_movable[jaxpr] = any(
            x.primitive is collective_p
            or _is_started_kernel(x)
            or ((body := body_of(x)) and _is_worth_inlining(x, body))
            for x in jaxpr.eqns
        )
    return _has_movable[jaxpr]


def flattened(jaxpr: Jaxpr) -> tuple[list[Step], list[Any]]:
    """With the bodies of the calls that have something to move. Also its results."""
    steps, names, anchors = [], dict[Var, Any](), 0
    for equation in inlined(jaxpr, names, _is_worth_inlining):
        time = None if _is_started_kernel(equation) else costs.microseconds(equation)
        steps.append(Step(equation, time or 0 if compat.has_effects(equation) else time, anchors))
        anchors += steps[-1].is_anchor
    return steps, renamed(jaxpr.outvars, names)


def in_place_of(step: Step, jaxpr: Jaxpr) -> list[Step]:
    """The steps of a function that has no anchor, on the step's own operands and results."""
    names = dict(zip(jaxpr.invars, step.equation.invars, strict=True))
    equations = [*inlined(jaxpr, names, _is_worth_inlining, step.equation.source_info)]
    results = dict(zip(renamed(jaxpr.outvars, names), step.outputs, strict=True))
    return [
        Step(
            x.replace(invars=renamed(x.invars, results), outvars=renamed(x.outvars, results)),
            None,
            step.position,
        )
        for x in equations
    ]


def _is_started(equation: JaxprEqn) -> bool:
    return any(scope.name == STARTED for scope in equation.source_info.name_stack.stack)


def _is_started_kernel(equation: JaxprEqn) -> bool:
    is_ours = equation.primitive.name.startswith("jax_ext_")
    return (
        is_ours
        and _is_started(equation)
        and compat.is_plain(equation)
        and not costs.needs_whole_gpu(equation)
    )


def _is_worth_inlining(call: JaxprEqn, body: Jaxpr) -> bool:
    return _is_started(call) or has_movable(body)


class Slots:
    """For each step, the first slot that has its operands, and the last before it is needed."""

    def __init__(self, steps: Sequence[Step], anchors: Sequence[Step] | None = None) -> None:
        self.anchors = [x for x in steps if x.is_anchor] if anchors is None else anchors
        self.of_anchor = {step: slot for slot, step in enumerate(self.anchors)}
        self.end = len(self.anchors)
        self.ready, self.needed = dict[Step, int](), dict[Step, int]()
        made, used = dict[Var, int](), dict[Var, int]()
        for step in steps:
            self.ready[step] = max((made.get(x, 0) for x in step.inputs), default=0)
            after = self.of_anchor[step] + 1 if step.is_anchor else self.ready[step]
            made.update(dict.fromkeys(step.outputs, after))
        for step in reversed(steps):
            self.needed[step] = min((used.get(x, self.end) for x in step.outputs), default=self.end)
            before = self.of_anchor.get(step, self.needed[step])
            used.update({x: min(used.get(x, before), before) for x in step.inputs})
