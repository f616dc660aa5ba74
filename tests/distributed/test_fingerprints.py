"""Ranks that make the same call get the same fingerprint, whatever else their processes did."""

import os

import jax
import numpy as np
import pytest
from jax import P
from support.kernels import lower_for_gpu
from support.mesh import line

from jax_ext._cli import selftest
from jax_ext._dispatch import topology
from jax_ext._kernel import lowering, pending
from jax_ext._testing.check import AXIS, Comparison, Needs


def print_fingerprints():
    """Of the collectives in `selftest`, whose threads lower them in any order."""
    lines, each, step = [], int(os.environ["EACH"]), int(os.environ["STEP"])
    topology.host_of = lambda device: device.id // each
    pending.once_built = lambda *_: {}  # No kernel is compiled.
    lower = lowering.lower

    def record(ctx, operands, plan):
        lines.append(f"{check.title}: {plan} has {lowering._fingerprint(plan)}")
        return lower(ctx, operands, plan)

    lowering.lower = record
    for check in selftest._checks(4)[::step]:
        is_here = check.needs != Needs.DEVICE and (each == 4 or check.needs != Needs.PEER_MEMORY)
        if is_here and isinstance(call := check.prepare, Comparison):
            mapped = jax.shard_map(call.function, mesh=line(), in_specs=P(AXIS), out_specs=P(AXIS))
            lower_for_gpu(mapped, *map(np.concatenate, call.inputs(np.random.default_rng(0))))
    print(*sorted(lines), sep="\n")


@pytest.mark.parametrize(("each", "kernel"), [("4", "all_gather"), ("2", "network_copy")])
def test_neither_order_nor_the_heap_matters(run_alone, each, kernel):
    def found(step, junk):
        settings = {"EACH": each, "STEP": step, "MALLOC_PERTURB_": junk, "PYTHONHASHSEED": junk}
        return [x for x in run_alone(print_fingerprints, **settings).splitlines() if "<<<" in x]

    first = found("1", "85")
    assert any(f"jax_ext_{kernel}<<<" in x for x in first)
    assert first == found("-1", "170")
