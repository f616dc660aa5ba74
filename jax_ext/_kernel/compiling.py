"""What can be settled only when JAX compiles: with the whole program, and XLA's options for it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_ext._base import compat
from jax_ext._kernel import donation, lowering, started, streams

_MODE, _OLDER_SWITCH = "xla_gpu_command_buffer_scheduling_mode", "xla_gpu_graph_enable_concurrent"
_ORDERED_MODES = ("LHS", "SERIALIZE")
_TEAM_TARGETS = lowering.COLLECTIVE_TARGET, lowering.UNCAPTURED_TARGET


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
        has_teams = any(x.encode() in code for x in _TEAM_TARGETS)
        has_streams = streams.ANNOTATION.encode() in code and b"jax_ext_" in code
        if not (pairs or has_teams or has_streams):
            return module
        changed = ir.Module.parse(code)
        if pairs:
            donation.pair(changed, pairs)
        if has_streams:
            streams.drop_barriers_aside(changed)
        calls = streams.calls_to(changed, _TEAM_TARGETS)
        has_streams |= streams.queue_behind_xla(changed, calls)
        # Only a call that XLA makes itself can be given a channel, and be ordered with the others.
        if has_streams or started.START_COLLECTIVE.encode() in code or _may_reorder(options):
            for call in calls:
                call.attributes["call_target_name"] = ir.StringAttr.get(lowering.UNCAPTURED_TARGET)
    return changed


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


compat.before_compiling(_prepared)
