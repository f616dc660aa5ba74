"""What the examples print about their devices, kernels and errors."""

import collections
import os
import re

import jax
import numpy as np


def relative_error(got: jax.Array, want: jax.Array) -> float:
    """The worst among this process's shards. NaN stays NaN, and zeros must be exact."""
    reference, tiny = np.asarray(want, np.float32), 1e-30
    pairs = [(np.asarray(s.data, np.float32), reference[s.index]) for s in got.addressable_shards]
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + tiny) for a, b in pairs]))


def describe_devices(count: int) -> str:
    where = f"{count} x {jax.devices()[0].device_kind} in {jax.process_count()} process(es)"
    if jax.default_backend() == "cpu":
        return f"No GPU found: running on {where}, where jax_ext uses jax.lax."
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return f"Running on {where}. The ranks take turns on a shared GPU, which inflates the time."
    return f"Running on {where}."


def describe_kernels(program: str) -> str:
    calls = re.findall(r'custom_call_target="jax_ext_.*? name = \\?"(\w+)', program)
    counts = collections.Counter(calls)
    return ", ".join(f"{count} x {name}" for name, count in sorted(counts.items())) or "none"
