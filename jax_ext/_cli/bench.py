"""Times the operations beside jax.lax, on all the devices that are here."""

import json
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

import jax_ext
from jax_ext import _native
from jax_ext._cli import job, libraries
from jax_ext._cli.chain import (
    CALLS,
    MOST_RUNS,
    ROUND_SECONDS,
    ROUNDS,
    chain,
    microseconds,
    on_every_device,
)
from jax_ext._testing import cases
from jax_ext._testing.case import Case
from jax_ext._testing.check import AXIS, Needs, gradients
from jax_ext._testing.processes import say

_TOLERANCE = 0.03  # In norm. NCCL rounds a 16-bit sum at each step.
_SHARED = "The ranks take turns on a shared GPU, so these times say nothing about separate GPUs."
_ON_CPU = "JAX_PLATFORMS is cpu, so both sides are jax.lax, and no kernel was timed."
_COLUMNS = "{:21}{:38}{:>10}{:>10}{:>10}  {}"
_METHOD = (
    f"Wall time a call: the median of {ROUNDS} rounds in alternating order, in the slowest "
    f"process. A round queues a program of {CALLS} calls up to {MOST_RUNS} times, for about "
    f"{ROUND_SECONDS} s. Both sides get the same normal random bfloat16 inputs, on all devices at "
    "once, and these may stay in L2. After each call, one element of each float input is rewritten "
    "from the results, so that XLA can neither merge, drop nor overlap calls. Both times include "
    "those small kernels and the dispatch."
)


def run(operations: Collection[str], json_path: Path | None) -> int:
    hardware, mesh = job.hardware(), job.meshes()[0]
    ranks = mesh.shape[AXIS]
    why_not_all = "there is only one device" if ranks == 1 else job.why_unfused(mesh)
    present = {Needs.DEVICE: True, Needs.PEERS: ranks > 1}
    planned = [
        (case, label, backward)
        for case in cases.for_team(ranks).values()
        if case.name in operations and present.get(case.needs, not why_not_all)
        for label, size in case.timed.items()
        for backward in ([False, True] if size in case.timed_gradients else [False])
    ]

    say(f"JAX {jax.__version__} on {job.describe(hardware)}")
    say("\n" + _COLUMNS.format("operation", "size", "ours, us", "lax, us", "lax/ours", "").rstrip())
    rows = []
    with jax_ext.Runtime():
        for case, label, backward in planned:
            with job.deadline():
                row = _measure(case, label, backward, mesh)
            row["notes"] += ["shared GPU"] * hardware["ranks_share_a_gpu"]
            rows.append(row)
            say(_as_text(row).rstrip())

    caveats = []
    if untimed := [name for name in operations if all(row["operation"] != name for row in rows)]:
        caveats.append(f"Not timed, as {why_not_all}: {', '.join(untimed)}.")
    finish(hardware, _METHOD, caveats, rows, json_path)
    return int(not rows or any(row["results_agree"] is False for row in rows))


def finish(
    hardware: Any, method: str, caveats: list[str], rows: Any, json_path: Path | None
) -> None:
    caveats = [_SHARED] * hardware["ranks_share_a_gpu"] + [_ON_CPU] * (not job.on_gpus()) + caveats
    for paragraph in [method, *caveats]:
        say("\n" + textwrap.fill(paragraph, 100))
    if json_path and jax.process_index() == 0:
        report = {
            "hardware": hardware,
            "versions": libraries.versions(job.on_gpus()),
            "settings": libraries.settings(),
            "method": method,
            "caveats": caveats,
            "results": rows,
        }
        json_path.write_text(json.dumps(report, indent=2) + "\n")


def _measure(case: Case, label: str, backward: bool, mesh: Mesh) -> dict[str, Any]:
    def own_inputs() -> Any:
        key = jax.random.key(lax.axis_index(mesh.axis_names))
        inputs = case.timed_inputs(case.timed[label], key)
        if not backward:
            return inputs
        result = jax.eval_shape(case.ours, *inputs)
        return [
            *inputs,
            jax.random.normal(jax.random.fold_in(key, len(inputs)), result.shape, result.dtype),
        ]

    make_inputs, sides = on_every_device(own_inputs, mesh), {"ours": case.ours, "lax": case.plain}
    chains = {name: chain(gradients(f) if backward else f, mesh) for name, f in sides.items()}
    host_calls, agree, notes = _native.counters()["host_calls"], None, []
    _, got = jax.block_until_ready(chains["ours"](make_inputs()))
    if _native.counters()["host_calls"] > host_calls:
        notes.append("ours used NCCL's host API")
    failure = None
    try:
        _, want = jax.block_until_ready(chains["lax"](make_inputs()))
    except jax.errors.JaxRuntimeError as error:  # XLA lacks ragged_all_to_all in places.
        failure = f"lax failed: {str(error).splitlines()[0]}"
    if failures := [text for text in job.gather(failure) if text]:
        notes.append(failures[0])
        del chains["lax"]
    else:
        agree = all(job.gather(all(map(_are_close, got, want))))
        notes += ["THE RESULTS DIFFER"] * (not agree)
    times = microseconds(chains, make_inputs())
    return {
        "operation": case.name,
        "size": label + ", gradients" * backward,
        "baseline": case.baseline,
        "ours_us": times["ours"],
        "lax_us": times.get("lax"),
        "speedup": times["lax"] / times["ours"] if "lax" in times else None,
        "results_agree": agree,
        "notes": notes,
    }


def _are_close(got: jax.Array, want: jax.Array) -> bool:
    shards = ((np.asarray(s.data, np.float32) for s in x.addressable_shards) for x in (got, want))
    return all(
        np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b)
        for a, b in zip(*shards, strict=True)
    )


def _as_text(row: dict[str, Any]) -> str:
    figures = [
        "-" if row[key] is None else f"{row[key]:.{digits}f}"
        for key, digits in [("ours_us", 1), ("lax_us", 1), ("speedup", 2)]
    ]
    return _COLUMNS.format(row["operation"], row["size"], *figures, "; ".join(row["notes"]))
