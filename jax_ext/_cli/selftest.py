"""Checks every operation against NumPy, on all the devices that are here."""

import collections
import os
import sys
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from tqdm import tqdm

import jax_ext
from jax_ext import _native
from jax_ext._cli import job
from jax_ext._testing import cases, gin_checks, kernel_checks, memory_checks, overlap_checks
from jax_ext._testing.check import AXIS, Check, Needs, NotChecked, Wrong
from jax_ext._testing.processes import say

PASSED, NOT_CHECKED, FAULT = "passed", "not checked", "FAULT"
_ON_ANY_TEAM = Needs.PEERS, Needs.FUSION, Needs.GIN
_MOST_COMPILERS = 16
_SECONDS_AFTER_A_STOP = 10


class Outcome(NamedTuple):
    status: str
    reason: str = ""
    stops: bool = False  # The ranks may be out of step, or the GPU's context lost.


def run(operations: Collection[str]) -> int:
    say(f"JAX {jax.__version__} on {job.describe(job.hardware())}")
    planned = _plan(operations)
    outcomes = [Outcome(NOT_CHECKED, "an earlier fault ended the run")] * len(planned)
    # Most of the time goes to NVRTC, which leaves the GIL alone.
    compilers = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))
    try:
        prepared = [compilers.submit(_prepare, check, mesh) for check, mesh in planned]
        with jax_ext.Runtime(), tqdm(planned, unit="check", disable=jax.process_index() > 0) as bar:
            for at, (check, mesh) in enumerate(bar):
                bar.set_postfix_str(check.title)
                with job.deadline():
                    outcomes[at] = outcome = _carry_out(check, mesh, prepared[at])
                if outcome.status == FAULT:
                    bar.write(f"{FAULT} in {check.title}: {outcome.reason}")
                    sys.stdout.flush()
                if outcome.stops:
                    break
    finally:
        compilers.shutdown(cancel_futures=True)
    code = _report([check for check, _ in planned], outcomes)
    if jax.process_count() > 1 and any(outcome.stops for outcome in outcomes):
        job.abandon()
    return code


def known_names() -> list[str]:
    return list(dict.fromkeys(name for check in _checks(2) for name in check.names))


def _checks(ranks: int) -> list[Check]:
    sources: list[Any] = [
        *cases.for_team(ranks).values(),
        overlap_checks,
        kernel_checks,
        gin_checks,
        memory_checks,
    ]
    return [check for source in sources for check in source.checks(ranks)]


def _plan(operations: Collection[str]) -> list[tuple[Check, Mesh]]:
    planned = []
    for at, mesh in enumerate(job.meshes()):
        for check in _checks(mesh.shape[AXIS]):
            if set(check.names) & set(operations) and (at == 0 or check.needs in _ON_ANY_TEAM):
                where = ", across hosts" * (job.spans_hosts(mesh) and check.needs in _ON_ANY_TEAM)
                planned.append((check._replace(label=check.label + where), mesh))
    return planned


def _prepare(check: Check, mesh: Mesh) -> Callable[[], None]:
    if check.needs != Needs.DEVICE and mesh.shape[AXIS] == 1:
        raise NotChecked("it needs 2 devices or more")
    if check.needs == Needs.PEER_MEMORY and job.has_stages(mesh):
        raise NotChecked("it needs 2 GPUs or more on each host, and as many on each")
    if (
        check.needs == Needs.FUSION
        and not job.has_stages(mesh)
        and (reason := job.why_unfused(mesh))
    ):
        raise Wrong(f"its kernel cannot run: {reason}")
    return check.prepare(mesh)


def _carry_out(check: Check, mesh: Mesh, prepared: Future[Callable[[], None]]) -> Outcome:
    def run_on_our_kernels() -> None:
        before = _native.counters()
        try:
            prepared.result()()
        except jax.errors.JaxRuntimeError as error:
            # All ranks hear this before anything runs. The built-ins do without GIN.
            _, found, reason = str(error).partition("it needs its peers' memory, but ")
            if found and check.needs == Needs.GIN:
                raise NotChecked(reason) from None
            raise
        calls = {name: count - before[name] for name, count in _native.counters().items()}
        expected = job.on_gpus() and check.needs != Needs.DEVICE and not job.has_stages(mesh)
        if expected and (calls["host_calls"] or not calls["device_calls"]):
            raise Wrong("our kernels did not run; `python -m jax_ext doctor` says why")

    # No process starts a collective that another could not compile.
    ready = _agree(_attempt(prepared.result)._replace(stops=False))
    return _agree(_attempt(run_on_our_kernels)) if ready.status == PASSED else ready


def _attempt(step: Callable[[], object]) -> Outcome:
    try:
        step()
    except NotChecked as reason:
        return Outcome(NOT_CHECKED, str(reason))
    except Wrong as reason:
        return Outcome(FAULT, str(reason))
    except Exception as error:
        return Outcome(FAULT, f"{type(error).__name__}: {error}", stops=True)
    return Outcome(PASSED)


def _agree(own: Outcome) -> Outcome:
    """The worst of the processes' outcomes."""
    if jax.process_count() == 1:
        return own
    if own.reason and own.status == FAULT:
        own = own._replace(reason=f"in process {jax.process_index()}, {own.reason}")
    if own.stops:  # The others may be stuck in a collective that this process has left.
        tqdm.write(own.reason, file=sys.stderr)
    seconds = _SECONDS_AFTER_A_STOP if own.stops else None
    everyones = [Outcome(*outcome) for outcome in job.gather(own, seconds)]
    return max(everyones, key=lambda o: ([PASSED, NOT_CHECKED, FAULT].index(o.status), o.stops))


def _report(done: list[Check], outcomes: list[Outcome]) -> int:
    rows = collections.defaultdict(list)
    for check, outcome in zip(done, outcomes, strict=True):
        reason = outcome.reason.partition("\n")[0]
        rows[check.names[0], outcome.status, reason].append(check.label)
    for (name, status, reason), labels in rows.items():
        say(f"{status:13}{name:21}{'; '.join(labels)}{f': {reason}' * bool(reason)}")
    counts = collections.Counter(outcome.status for outcome in outcomes)
    print(f"\n{counts[PASSED]} passed, {counts[NOT_CHECKED]} not checked, {counts[FAULT]} faults.")
    if not job.on_gpus():
        say("JAX_PLATFORMS is cpu, so this checked only the lax route, and no kernel.")
    return int(counts[FAULT] > 0 or counts[PASSED] == 0)
