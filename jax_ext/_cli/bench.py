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
from jax_ext._cli import bench_cases, job, libraries, timing
from jax_ext._testing.processes import say

_TOLERANCE = 0.03  # In norm. NCCL rounds a 16-bit sum at each step.
_SHARED = "The ranks take turns on a shared GPU, so these times say nothing about separate GPUs."
_ON_CPU = "JAX_PLATFORMS is cpu, so both sides are jax.lax, and no kernel was timed."
_COLUMNS = "{:21}{:38}{:>10}{:>10}{:>10}  {}"


def run(operations: Collection[str], json_path: Path | None) -> int:
    hardware, mesh = job.hardware(), job.meshes()[0]
    ranks = mesh.shape[job.AXIS]
    cases = list(bench_cases.products())
    why_not_all = "there is only one device" if ranks == 1 else job.why_unfused(mesh)
    if ranks > 1:
        cases += bench_cases.collectives(ranks)
    if not why_not_all:
        cases += bench_cases.fused(ranks)

    say(f"JAX {jax.__version__} on {job.describe(hardware)}")
    say("\n" + _COLUMNS.format("operation", "size", "ours, us", "lax, us", "lax/ours", "").rstrip())
    rows = []
    with jax_ext.Runtime():
        for case in (case for case in cases if case.operation in operations):
            with job.deadline():
                row = _measure(case, mesh)
            row["notes"] += ["shared GPU"] * hardware["ranks_share_a_gpu"]
            rows.append(row)
            say(_as_text(row).rstrip())

    caveats = [_SHARED] * hardware["ranks_share_a_gpu"] + [_ON_CPU] * (not job.on_gpus())
    if untimed := [name for name in operations if all(row["operation"] != name for row in rows)]:
        caveats.append(f"Not timed, as {why_not_all}: {', '.join(untimed)}.")
    for paragraph in [timing.METHOD, *caveats]:
        say("\n" + textwrap.fill(paragraph, 100))
    if json_path and jax.process_index() == 0:
        report = {
            "hardware": hardware,
            "versions": libraries.versions(job.on_gpus()),
            "settings": libraries.settings(),
            "method": timing.METHOD,
            "caveats": caveats,
            "results": rows,
        }
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    return int(not rows or any(row["results_agree"] is False for row in rows))


def _measure(case: bench_cases.Case, mesh: Mesh) -> dict[str, Any]:
    def own_inputs() -> Any:
        return list(case.inputs(jax.random.key(lax.axis_index(mesh.axis_names))))

    make_inputs = timing.on_every_device(own_inputs, mesh)
    chains = {"ours": timing.chain(case.ours, mesh), "lax": timing.chain(case.lax, mesh)}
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
    times = timing.microseconds(chains, make_inputs())
    return {
        "operation": case.operation,
        "size": case.size,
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
