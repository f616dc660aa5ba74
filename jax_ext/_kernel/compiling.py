"""What can be settled only when JAX compiles: with the whole program, and XLA's options for it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_ext._base import compat
from jax_ext._kernel import donation, lowering

_MODE, _OLDER_SWITCH = "xla_gpu_command_buffer_scheduling_mode", "xla_gpu_graph_enable_concurrent"
_ORDERED_MODES = ("LHS", "SERIALIZE")


def _prepared(module: Any, options: Mapping[str, object]) -> Any:
    """The module to compile. The caller's may be compiled again with other options."""
    with module.context, ir.Location.unknown():
        pairs = donation.pairs_to_change(module)
        attributes = module.operation.attributes
        if (
            not pairs
            and "mhlo.num_partitions" in attributes
            and attributes["mhlo.num_partitions"].value == 1
        ):
            return module
        code = mlir.module_to_bytecode(module)
        # A team's calls share its workspace, so they must run one at a time, in one order.
        uncapture = lowering.COLLECTIVE_TARGET.encode() in code and (
            _may_reorder(options) or b"_xla_stream_annotation" in code
        )
        if pairs or uncapture:
            module = ir.Module.parse(code)
        if pairs:
            donation.pair(module, pairs)
        if uncapture:
            module.operation.walk(_keep_out_of_command_buffers)
    return module


def _may_reorder(options: Mapping[str, object]) -> bool:
    """Whether a command buffer would order its calls by their buffers alone."""
    flags = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(flags):  # XLA then reads the flags from there.
        flags = Path(flags).read_text()
    settings = dict(re.findall(r"--(\w+)=?[\"']?(\w*)", flags)) | dict(options)
    return str(settings.get(_MODE, "LHS")) not in _ORDERED_MODES or any(
        name.startswith(_OLDER_SWITCH) and str(value).lower() not in ("false", "0")
        for name, value in settings.items()
    )


def _keep_out_of_command_buffers(op: Any) -> Any:
    target = op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value
    if target == lowering.COLLECTIVE_TARGET:
        op.attributes["call_target_name"] = ir.StringAttr.get(lowering.UNCAPTURED_TARGET)
    return ir.WalkResult.ADVANCE


compat.before_compiling(_prepared)
