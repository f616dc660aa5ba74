"""A function's equations, with the bodies of its calls in their place."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters import mlir

from jax_ext._base import compat

type Program = tuple[list[JaxprEqn], list[Any]]  # The equations and the results.

_CALLS = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")


def body_of(equation: JaxprEqn, with_constants: bool = False) -> Jaxpr | None:
    """Of a call that means nothing but its body."""
    if equation.primitive.name not in _CALLS or not compat.is_plain(equation):
        return None
    (body,) = jaxprs_in_params(equation.params)
    return body if with_constants or not body.constvars else None


def renamed(atoms: Sequence[Any], names: dict[Var, Any]) -> list[Any]:
    return [names.get(x, x) if isinstance(x, Var) else x for x in atoms]


def inlined(
    jaxpr: Jaxpr,
    names: dict[Var, Any],
    is_worth: Callable[[JaxprEqn, Jaxpr], bool],
    caller: Any = None,
    constant: Callable[[Any, Any], Var] | None = None,
) -> Iterator[JaxprEqn]:
    """One body may be inlined twice, so each result gets a new variable, noted in `names`.

    A body with constants needs `constant`, which gives a variable for a value of a type.
    """
    for equation in jaxpr.eqns:
        inputs, source = renamed(equation.invars, names), equation.source_info
        if caller:
            source = source.replace(name_stack=caller.name_stack + source.name_stack)
        outputs: list[Any] = [Var(x.aval) for x in equation.outvars]
        own = equation.replace(invars=inputs, outvars=outputs, source_info=source)
        if (body := body_of(own, bool(constant))) and is_worth(own, body):
            inner = dict(zip(body.invars, inputs, strict=True))
            if constant:
                pairs = zip(body.constvars, body.consts, strict=True)
                inner |= {x: constant(value, x.aval) for x, value in pairs}
            yield from inlined(body, inner, is_worth, source, constant)
            outputs = renamed(body.outvars, inner)
        else:
            yield own
        names.update(zip(equation.outvars, outputs, strict=True))


def join_pairs(
    kind_of: Callable[[JaxprEqn], Hashable], join: Callable[[Program], Program | None]
) -> None:
    """Has JAX lower any `join(program)` in place of a function with two kinds of equations.

    The others' kind is None. The program has the bodies of the calls that hold either.
    """
    known = weakref.WeakKeyDictionary[Jaxpr, frozenset[Hashable]]()

    def kinds_in(jaxpr: Jaxpr) -> frozenset[Hashable]:
        if jaxpr not in known:
            bodies = filter(None, (body_of(x, with_constants=True) for x in jaxpr.eqns))
            own = frozenset(map(kind_of, jaxpr.eqns)) - {None}
            known[jaxpr] = own.union(*map(kinds_in, bodies))
        return known[jaxpr]

    def lower(equations: compat.Equations, jaxpr: Jaxpr, values: Sequence[Any]) -> Any:
        if len(kinds_in(jaxpr)) < 2:
            return None
        names, constants = dict[Var, Any](), dict[Any, tuple[Var, Any]]()

        def constant(value: Any, aval: Any) -> Var:
            return constants.setdefault((id(value), aval), (Var(aval), value))[0]

        flat = [*inlined(jaxpr, names, lambda _, body: bool(kinds_in(body)), None, constant)]
        if not (joined := join((flat, renamed(jaxpr.outvars, names)))):
            return None
        inputs = [*jaxpr.constvars, *jaxpr.invars, *(x for x, _ in constants.values())]
        values = [*values, *(mlir.ir_constant(y, aval=x.aval) for x, y in constants.values())]
        whole = jaxpr.replace(constvars=[], invars=inputs, outvars=joined[1], eqns=joined[0])
        return equations.lower(whole, values)

    compat.around_equations(lower)
