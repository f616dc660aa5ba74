"""Takes a loss from its backward pass, which makes the logits again anyway.

That saves one product in four. It needs a cotangent that does not depend on the loss, as that of a
mean or a weighted sum does not.
"""

from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_ext._base import compat
from jax_ext._dispatch.inlining import Program
from jax_ext._ops.linear_cross_entropy.rules import loss_p


def is_backward(equation: JaxprEqn) -> bool | None:
    """None for another operation."""
    return equation.params["params"].has_gradients if equation.primitive is loss_p else None


def with_merged_passes(program: Program) -> Program | None:
    merged = written = program[0]
    for backward in filter(is_backward, written):
        forward = next((x for x in merged if _is_forward_of(x, backward)), None)
        merged = (forward and _merged(merged, forward, backward)) or merged
    return None if merged is written else (merged, program[1])


def _is_forward_of(equation: JaxprEqn, backward: JaxprEqn) -> bool:
    params = backward.params["params"]._replace(results=("loss",), specs=())
    return (
        equation.primitive is loss_p
        and equation.params == backward.params | {"params": params}
        and equation.invars == backward.invars[:-1]
        and all(map(compat.is_plain, (equation, backward)))
    )


def _merged(equations: list[JaxprEqn], forward: JaxprEqn, backward: JaxprEqn) -> Any:
    """What uses the loss moves behind the backward pass. None if something cannot."""
    at, end = (next(i for i, x in enumerate(equations) if x is y) for y in (forward, backward))
    waiting, before, after = {*forward.outvars}, list[JaxprEqn](), list[JaxprEqn]()

    def waits(equation: JaxprEqn) -> bool:
        return any(isinstance(x, Var) and x in waiting for x in equation.invars)

    for equation in equations[at + 1 : end]:
        # Effects keep their order.
        if waits(equation) or (
            compat.has_effects(equation) and any(map(compat.has_effects, after))
        ):
            after.append(equation)
            waiting.update(equation.outvars)
        else:
            before.append(equation)
    if waits(backward):
        return None
    params = backward.params["params"]
    params = params._replace(results=("loss", *params.results), specs=(None, *params.specs))
    both = backward.replace(
        outvars=[*forward.outvars, *backward.outvars], params=backward.params | {"params": params}
    )
    return [*equations[:at], *before, both, *after, *equations[end + 1 :]]
