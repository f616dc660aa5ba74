"""Cuts the experts' backward pass in two, so that the tokens' gradient travels home meanwhile.

The weights' gradients are half of its work, and the transfer needs none of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from jax_ext._ops.fp8.rules import mlp_gradients_p
from jax_ext._ops.moe.rules import experts_p
from jax_ext._ops.overlap.dataflow import Step


def with_halves(steps: Sequence[Step], results: Sequence[Any]) -> list[Step]:
    """Both halves have the `whole` equation. The second takes the results of the first."""
    found, sent, used = list[Step](), set[Var](), {x for x in results if isinstance(x, Var)}
    for step in reversed(steps):
        early = [x for x in step.outputs if x in sent]
        late = [x for x in step.outputs if x in used and x not in sent]
        if early and late and _is_backward_pass(step):
            whole, time = step.equation, (step.microseconds or 0) / 2
            parts = whole.replace(invars=[*early], outvars=late), whole.replace(outvars=early)
            found += [Step(x, time, step.position, whole) for x in parts]
        else:
            found.append(step)
        if step.is_transfer or (early and not step.is_anchor):
            sent.update(step.inputs)
        used.update(step.inputs)

    ordered, anchors = list[Step](), 0
    for step in reversed(found):
        ordered.append(dataclasses.replace(step, position=anchors))
        anchors += step.is_anchor
    return ordered


def _is_backward_pass(step: Step) -> bool:
    primitive, params = step.equation.primitive, step.equation.params
    is_ours = primitive is mlp_gradients_p or (
        primitive is experts_p and params["params"].is_backward
    )
    return is_ours and step.is_anchor and not params["batches"]
