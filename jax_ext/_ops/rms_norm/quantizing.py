"""Lets a norm quantise its rows for the fp8 layers that take them. No bit changes."""

from typing import Any

from jax import export
from jax.extend.core import JaxprEqn, Var

from jax_ext._base import compat
from jax_ext._dispatch.inlining import Program, renamed
from jax_ext._ops.fp8.formats import BLOCK
from jax_ext._ops.fp8.rules import quantize_p
from jax_ext._ops.rms_norm.launch import why_unsupported
from jax_ext._ops.rms_norm.rules import norm_p


def kind_of(equation: JaxprEqn) -> str | None:
    """Of one that can be joined."""
    if equation.primitive not in (norm_p, quantize_p):
        return None
    if equation.params["batches"] or not compat.is_plain(equation):
        return None
    params = equation.params["params"]
    types: list[Any] = [x.aval for x in equation.invars]
    if equation.primitive is quantize_p:
        return None if params.operands[0].is_matrix else "quantizer"
    if params.is_backward or params.fp8 or export.is_symbolic_dim(width := types[1].size):
        return None
    return None if width % BLOCK or why_unsupported(*types, params=params) else "norm"


def with_quantizing_norms(program: Program) -> Program | None:
    equations, names, norms = list[JaxprEqn](), dict[Var, Var](), dict[Var, int]()
    for written in program[0]:
        equation, kind = written.replace(invars=renamed(written.invars, names)), kind_of(written)
        source: Any = next(iter(equation.invars), None)
        at = norms.get(source) if isinstance(source, Var) else None
        if at is not None and equation.primitive.name == "name":
            names[equation.outvars[0]] = source
        elif at is not None and kind == "quantizer" and (both := _joined(equations[at], equation)):
            equations[at] = both
            names.update(zip(equation.outvars, both.outvars[-2:], strict=True))
        else:
            if kind == "norm":
                norms[equation.outvars[0]] = len(equations)
            equations.append(equation)

    joined = [at for at in norms.values() if equations[at].params["params"].fp8]
    results = renamed(program[1], names)
    used = {x for xs in [results, *(y.invars for y in equations)] for x in xs if isinstance(x, Var)}
    for at in joined:
        if (norm := equations[at]).outvars[0] not in used:
            equations[at] = _changed(norm, norm.outvars[1:], has_floats=False)
    return (equations, results) if joined else None


def _joined(norm: JaxprEqn, quantizer: JaxprEqn) -> JaxprEqn | None:
    """Several layers may take the same rows. Those with other scales keep their quantiser."""
    wanted = "power_of_two" if quantizer.params["params"].options.power_of_two else True
    if present := norm.params["params"].fp8:
        return norm if present == wanted else None
    return _changed(norm, [*norm.outvars, *quantizer.outvars], fp8=wanted)


def _changed(norm: JaxprEqn, results: list[Var], **changes: object) -> JaxprEqn:
    params = norm.params["params"]._replace(**changes)
    return norm.replace(outvars=results, params=norm.params | {"params": params})
