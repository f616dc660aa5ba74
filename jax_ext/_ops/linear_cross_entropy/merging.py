"""Takes a loss from its backward pass, which makes the logits again anyway.

That saves one product in four. It needs a cotangent that does not depend on the loss, as that of a
mean or a weighted sum does not.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import mlir

from jax_ext._base import compat
from jax_ext._dispatch import inlining
from jax_ext._ops.linear_cross_entropy.rules import loss_p

_passes = weakref.WeakKeyDictionary[Jaxpr, frozenset[bool]]()


def lower_merged(equations: compat.Equations, jaxpr: Jaxpr, values: Sequence[Any]) -> Any:
    """The results, or None to leave the function as it is."""
    if len(_passes_in(jaxpr)) < 2:
        return None
    names, constants = dict[Var, Any](), dict[Any, tuple[Var, Any]]()

    def constant(value: Any, aval: Any) -> Var:
        return constants.setdefault((id(value), aval), (Var(aval), value))[0]

    flat = inlining.inlined(jaxpr, names, lambda _, body: bool(_passes_in(body)), None, constant)
    merged = written = [*flat]
    for backward in filter(_is_backward, written):
        forward = next((x for x in merged if _is_forward_of(x, backward)), None)
        merged = (forward and _merged(merged, forward, backward)) or merged
    if merged is written:
        return None
    inputs, results = [*jaxpr.constvars, *jaxpr.invars], inlining.renamed(jaxpr.outvars, names)
    for variable, value in constants.values():
        inputs, values = [*inputs, variable], [*values, mlir.ir_constant(value, aval=variable.aval)]
    whole = jaxpr.replace(constvars=[], invars=inputs, outvars=results, eqns=merged)
    return equations.lower(whole, values)


def _passes_in(jaxpr: Jaxpr) -> frozenset[bool]:
    if jaxpr not in _passes:
        own = frozenset(_is_backward(x) for x in jaxpr.eqns if x.primitive is loss_p)
        bodies = (inlining.body_of(x, with_constants=True) for x in jaxpr.eqns)
        _passes[jaxpr] = own.union(*map(_passes_in, filter(None, bodies)))
    return _passes[jaxpr]


def _is_backward(equation: JaxprEqn) -> bool:
    return equation.primitive is loss_p and equation.params["params"].has_gradients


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
