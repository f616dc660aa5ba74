"""The JAX primitives behind a launch, and behind a kernel without a sharding rule."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jax_ext._base.mesh_types import result_type
from jax_ext._compiler import Binary
from jax_ext._dispatch import explain_log
from jax_ext._dispatch.explain_log import Kernel
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results, new_primitive
from jax_ext._dispatch.route import Route, Way
from jax_ext._dispatch.topology import Hosts
from jax_ext._kernel import lowering, pending
from jax_ext._kernel.definition import Reference
from jax_ext._kernel.plan import Plan


def _result_types(*operands: Any, plan: Plan, **_: object) -> list[Any]:
    return [result_type(operands, output.shape, output.dtype) for output in plan.outputs]


def with_reference(*operands: jax.Array, plan: Plan, reference: Reference | None) -> Results:
    if reference is None:
        raise NotImplementedError(
            f"kernel '{plan.code.name}' runs only on an NVIDIA GPU; "
            "give jax_ext.kernel a reference function for other platforms"
        )
    results = reference(*operands)
    got, want = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (results, plan.outputs))
    if got != want:
        raise TypeError(
            f"the reference of kernel '{plan.code.name}' returns {got}, "
            f"but the kernel's outputs are {want}; make them agree"
        )
    return results


def why_unsupported(*_: Any, plan: Plan, reference: Reference | None) -> str | None:
    reason = lowering.why_unsupported(plan)
    return reason and _needs_reference(reason, plan, reference)


def _needs_reference(reason: str, plan: Plan, reference: Reference | None) -> str:
    if reference is None:
        raise RuntimeError(f"kernel '{plan.code.name}' cannot run here: {reason}")
    return reason


def _launch(*operands: jax.Array, plan: Plan, **_: object) -> Results:
    return launch_p.bind(*operands, plan=plan)


def _across_hosts(hosts: Hosts, *_: Any, plan: Plan, reference: Reference | None) -> Way:
    if plan.gin or hosts.reach_by_pointer:
        needs = "GIN across hosts" if plan.gin else "peer access"
        return Way(
            Route.KERNEL, f"it needs {needs}; without that the first run is an error", _launch
        )
    reason = "its ranks are not known to be on one host; give its Team a gin, and use puts"
    return Way(Route.REFERENCE, _needs_reference(reason, plan, reference))


def without_blocks(*operands: jax.Array, plan: Plan, **_: object) -> Results:
    """Every output is then empty, zeroed, or an operand left as it was."""
    return [
        jnp.zeros(x.shape, x.dtype) if x.operand is None else operands[x.operand]
        for x in plan.outputs
    ]


def _lower_launch(ctx: mlir.LoweringRuleContext, *operands: Any, plan: Plan) -> Any:
    if (log := explain_log.current.value) and log.marks:
        _explain(ctx, operands, plan, log.messages)
    return lowering.lower(ctx, operands, plan)


def _explain(ctx: mlir.LoweringRuleContext, operands: Any, plan: Plan, messages: list[Any]) -> None:
    at = len(messages)

    def keep_a_place(*_: jax.Array) -> Results:
        explain_log.record(None)
        return []

    def describe(binary: Binary) -> pending.Attributes:
        registers, static_bytes, spills = binary.resources()
        shared = static_bytes + plan.shared_memory
        messages[at] = Kernel(
            plan.code.name, plan.method, plan.grid, plan.block, registers, shared, spills
        )
        return {}

    mlir.lower_fun(keep_a_place)(ctx.replace(), *operands)  # A context serves one such call.
    pending.once_built(ctx, plan.code, lowering.build_settings(plan), describe)


# A built-in operation has chosen its route already, and binds this itself.
launch_p = new_primitive("jax_ext.launch", _result_types, None, cuda=_lower_launch)
kernel_p = define_op(
    "jax_ext.kernel",
    result_types=_result_types,
    reference=with_reference,
    launch=_launch,
    why_unsupported=why_unsupported,
    fallback=Route.REFERENCE,
    needs_hopper=False,
    has_work=lambda *_, plan, reference: 0 not in plan.grid,
    without_work=without_blocks,
    team=lambda plan, reference: plan.team,
    out_of_reach=Route.KERNEL,
    across_hosts=_across_hosts,
    title=lambda plan, reference: f"kernel '{plan.code.name}'",
)
