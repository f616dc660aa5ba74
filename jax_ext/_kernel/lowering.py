"""Lowers a plan to a self-contained custom call: see docs/design/program-format.md."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jax_ext import _native
from jax_ext._base import compat
from jax_ext._base.devices import HOPPER, target_gpu
from jax_ext._base.mesh_types import result_type
from jax_ext._compiler import Binary, Cubin, gin_headers, nccl_header_version
from jax_ext._dispatch import topology
from jax_ext._dispatch.team import Team
from jax_ext._kernel import donation, pending
from jax_ext._kernel.arguments import Descriptor, leaves
from jax_ext._kernel.bounds import check_bounds
from jax_ext._kernel.parameters import encode
from jax_ext._kernel.plan import Plan

LAUNCH_TARGET = "jax_ext_launch"
COLLECTIVE_TARGET = "jax_ext_collective"
UNCAPTURED_TARGET = "jax_ext_uncaptured_collective"
ON_THE_NETWORK = "jax_ext_network"  # A frontend attribute of the built-ins' calls between hosts.

# JAX holds these until its CUDA plugin loads, so no back end starts here.
jax.ffi.register_ffi_type("jax_ext_call_site", _native.STATE, platform="CUDA")
jax.ffi.register_ffi_target(LAUNCH_TARGET, _native.LAUNCH, platform="CUDA")
jax.ffi.register_ffi_target(COLLECTIVE_TARGET, _native.COLLECTIVE, platform="CUDA")
jax.ffi.register_ffi_target(UNCAPTURED_TARGET, _native.UNCAPTURED_COLLECTIVE, platform="CUDA")


def why_unsupported(plan: Plan) -> str | None:
    """What keeps the plan from running on this GPU."""
    capability = target_gpu().capability
    if capability < HOPPER:
        has_maps = any(isinstance(argument, Descriptor) for argument in leaves(plan.arguments))
        if has_maps or plan.cluster != (1, 1, 1):
            return f"tensor maps and clusters need a Hopper GPU (sm_90), not sm_{capability}"
    if isinstance(plan.code, Cubin):
        built_for = build(plan).capability
        if built_for // 10 != capability // 10 or built_for > capability:
            return f"the cubin is for sm_{built_for}; build one for this GPU, sm_{capability}"
    if plan.team and not plan.host_call:
        return topology.why_no_device_api()
    return None


def build(plan: Plan) -> Binary:
    return plan.code.build(*build_settings(plan))


def build_settings(plan: Plan) -> tuple[int, str]:
    """The capability and the prelude."""
    timeout = f"#define JAX_EXT_TIMEOUT_S {_native.timeout_seconds()}\n"
    gin = gin_headers.DEFINITION * bool(plan.gin and not plan.only_host)
    return target_gpu().capability, timeout + gin + plan.prelude


def attributes(plan: Plan, operand_count: int, binary: Binary | None = None) -> dict[str, Any]:
    binary = binary or build(plan)
    check_bounds(plan, binary)
    optional: dict[str, Any] = {}
    if plan.cooperative or binary.syncs_grid:
        optional["cooperative"] = np.int64(1)
    results = enumerate([*plan.outputs, *plan.scratch], operand_count)
    if zeroed := [(at, result.zeroed_bytes) for at, result in results if result.zeroed_bytes]:
        optional["zeroed"] = np.array(zeroed, np.int64).ravel()
    return optional | {
        "format": np.int64(_native.FORMAT_VERSION),
        "name": plan.code.name,
        "cubin": binary.cubin,
        "symbol": binary.symbol,
        "digest": hashlib.sha256(binary.cubin + binary.symbol.encode()).hexdigest(),
        "capability": np.int64(binary.capability),
        "parameters": encode(plan.code.name, plan.arguments, binary.parameters),
        "buffer_count": np.int64(operand_count + len(plan.outputs) + len(plan.scratch)),
        "grid": np.array(plan.grid, np.int64),
        "block": np.array(plan.block, np.int64),
        "cluster": np.array(plan.cluster, np.int64),
        "shared_memory": np.int64(plan.shared_memory),
        "start_early": np.int64(plan.starts_early),
    }


def _team_attributes(
    plan: Plan, binary: Binary, groups: np.ndarray, mesh: Mesh | AbstractMesh
) -> dict[str, Any]:
    has_device_comm = any(
        isinstance(argument, Team) and parameter.size > _native.TEAM_HEADER_BYTES
        for argument, parameter in zip(plan.arguments, binary.parameters, strict=True)
    )
    may_write_to_peers = bool(plan.shared_buffers or (plan.gin and not plan.host_call))
    stored = {
        "groups": groups.ravel(),
        "group_size": np.int64(groups.shape[1]),
        "nccl_version": np.int64(nccl_header_version() if has_device_comm else 0),
        "fingerprint": _fingerprint(plan),
        "multimem": np.int64(binary.uses_multimem or bool(plan.multimem_buffers)),
        "peer_atomics": np.int64(binary.uses_system_atomics and may_write_to_peers),
    }
    words = {"wide": plan.is_wide, "only_host": plan.only_host, "receive_bytes": plan.receive_bytes}
    stored |= {name: np.int64(word) for name, word in words.items() if word}
    may_stage = plan.is_wide and not plan.only_host and groups.shape[1] > 1
    if may_stage and (processes := topology.processes_of(groups, mesh)) is not None:
        stored |= {"processes": processes.ravel(), "process_size": np.int64(processes.shape[1])}
    lists = {
        "host_call": plan.host_call,
        "switch_call": plan.switch_call,
        "symmetric": plan.symmetric_buffers,
        "needs_multimem": plan.multimem_buffers,
        "gin": plan.gin._words if plan.gin else (),
        "staged": sum(plan.staged, ()),
    }
    return stored | {name: np.array(words, np.int64) for name, words in lists.items() if words}


def lower(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], plan: Plan) -> Sequence[Any]:
    aliases = {out.operand: at for at, out in enumerate(plan.outputs) if out.operand is not None}
    target, extra, groups = LAUNCH_TARGET, {}, None
    if plan.team:
        mesh = topology.mesh_of(ctx)
        groups = plan.team._replica_groups(mesh)
        target = COLLECTIVE_TARGET if _can_capture(plan, groups, mesh) else UNCAPTURED_TARGET
        if plan.symmetric_buffers:
            donation.process_has_symmetric_arrays = True
        spaces = _memory_spaces(plan, len(operands), aliases)
        marks = {ON_THE_NETWORK: "true"} if plan.gin and plan.host_call else {}
        extra = {"mhlo.frontend_attributes": mlir.ir_attribute(spaces | marks)}

    def describe(binary: Binary) -> dict[str, Any]:
        own = attributes(plan, len(operands), binary)
        return own if groups is None else own | _team_attributes(plan, binary, groups, mesh)

    stored = pending.once_built(ctx, plan.code, build_settings(plan), describe)
    scratch = [result_type(ctx.avals_in, space.shape, space.dtype) for space in plan.scratch]
    rule = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, extra_attributes=extra)
    # XLA would fuse the call with slices around it, and then hide its addresses from Initialize.
    isolate = stablehlo.optimization_barrier if plan.shared_buffers else lambda values: values[0]
    operands = [isolate([operand]) for operand in operands]
    results = rule(ctx.replace(avals_out=[*ctx.avals_out, *scratch]), *operands, **stored)
    return [isolate([result]) for result in list(results)[: len(plan.outputs)]]


def _can_capture(plan: Plan, groups: np.ndarray, mesh: Mesh | AbstractMesh) -> bool:
    """XLA captures again on one rank alone, which our kernels allow and NCCL's host API doesn't."""
    return not plan.host_call or (
        not (plan.switch_call or plan.is_wide) and topology.expects_device_api(groups, mesh)
    )


def _fingerprint(plan: Plan) -> np.int64:
    """Equal on ranks that make the same call, even if their compilers differ."""
    call = (
        plan.code.name,
        plan.prelude,
        plan.arguments,
        plan.outputs,
        plan.grid,
        plan.symmetric_buffers,
        plan.switch_call,
        plan.multimem_buffers,
        plan.staged,
        plan.host_call,
        plan.part_of,
    )
    return np.frombuffer(hashlib.sha256(repr(call).encode()).digest(), np.int64)[0]


def _memory_spaces(plan: Plan, operand_count: int, aliases: dict[int, int]) -> dict[str, str]:
    """Asks XLA to place the shared buffers in memory that peers can map."""
    # It would copy a symmetric array there, and a wide team makes copies of its own.
    shared = set() if plan.is_wide else {x.buffer for x in plan.staged}
    results = {buffer - operand_count for buffer in shared if buffer >= operand_count}
    operands = {at for at in range(operand_count) if at in shared or aliases.get(at) in results}
    space = compat.COLLECTIVE_MEMORY_SPACE
    return {
        f"{side}_memory_spaces": "{" + ",".join(f"{at}:{space}" for at in sorted(positions)) + "}"
        for side, positions in [("operands", operands), ("results", results)]
        if positions
    }
