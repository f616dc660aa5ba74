"""Lowers a function's equations with its collectives combined, and beside its other work.

docs/design/overlap.md says why XLA's scheduler cannot do that.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.mlir.dialects import stablehlo

from jax_ext._base import devices
from jax_ext._base.compat import Equations
from jax_ext._dispatch import topology
from jax_ext._dispatch.team import Team
from jax_ext._kernel.started import Deferred, Started
from jax_ext._ops.overlap import dataflow
from jax_ext._ops.overlap.combining import combined
from jax_ext._ops.overlap.dataflow import Step
from jax_ext._ops.overlap.halves import with_halves
from jax_ext._ops.overlap.staging import with_stages
from jax_ext._ops.overlap.windows import Schedule

PLATFORMS = ("cuda",)
# An operation looks at these to choose its kernel, and a barrier would hide them.
_HINTS = ("convert_element_type", "transpose")


def lower_with_overlap(equations: Equations, jaxpr: Jaxpr, values: Sequence[Any]) -> Any:
    """The results, or None to leave the function to JAX."""
    context = equations.module_context
    is_ours = (
        all(x in PLATFORMS for x in context.platforms) and not context.shape_poly_state.dim_vars
    )
    if not is_ours or not dataflow.has_movable(jaxpr):
        return None
    mesh: Any = getattr(context.axis_context, "mesh", None)

    @functools.cache
    def is_distant(team: Team) -> bool:
        return bool(topology.why_out_of_reach(team._replica_groups(mesh), mesh))

    @functools.cache
    def hosts_of(team: Team) -> topology.Hosts | None:
        return topology.hosts_of(team._replica_groups(mesh), mesh)

    written, results = dataflow.flattened(jaxpr)
    if may_overlap := _is_on_one_device(context.axis_context):
        written = with_halves(written, results)
    steps = combined(written, is_distant)
    schedule = Schedule(with_stages(steps, hosts_of) if may_overlap else steps, may_overlap)
    has_distant = any(
        x.is_collective and x.equation.params["collective"].is_distant for x in schedule.steps
    )
    if not (schedule.windows or has_distant) and len(schedule.steps) == len(written):
        return None
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    return _Emitter(equations, jaxpr, known, schedule).run(results)


def _is_on_one_device(axes: Any) -> bool:
    """Otherwise XLA's partitioner may yet move a buffer between its start and its done."""
    if hasattr(axes, "num_devices"):
        return bool(axes.num_devices == 1)
    return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())


class _Emitter:
    def __init__(
        self, equations: Equations, jaxpr: Jaxpr, values: dict[Var, Any], schedule: Schedule
    ) -> None:
        self._equations, self._jaxpr, self._schedule = equations, jaxpr, schedule
        self._values = values
        self._running = dict[Step, Started]()
        self._second_half: Deferred | None = None
        self._hints = {
            x
            for step in schedule.steps
            if step.equation.primitive.name in _HINTS
            for x in step.outputs
        }
        self._latest: list[Var] = []  # A result of the last anchor.
        self._ended: list[Var] = []  # The results of the calls awaited since then.

    def run(self, results: Sequence[Any]) -> Sequence[Any]:
        windows = self._schedule.windows
        for step in self._schedule.steps:
            slot = self._schedule.slot[step]
            for other in [*self._running]:
                is_due = step.is_anchor and windows[other].done <= slot
                if is_due or not {*other.outputs}.isdisjoint(step.inputs):
                    self._finish(other)
            if step in windows:
                self._start(step)
            elif step.is_anchor:
                self._anchor(step)
            else:
                self._lower(step)
        for other in [*self._running]:
            self._finish(other)
        return self._call([], results, results)

    def _call(
        self,
        equations: list[JaxprEqn],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        reserved: int = 0,
    ) -> Sequence[Any]:
        used = [x for x in inputs if isinstance(x, Var)]
        part = self._jaxpr.replace(constvars=[], invars=used, outvars=outputs, eqns=equations)
        # Inside an anchor, a collective's own anchors also keep clear of those outside.
        reserved = max(reserved, devices.reserved.value)
        with devices.reserved(reserved):
            return self._equations.lower(part, [self._values[x] for x in used], cache=reserved)

    def _lower(self, step: Step, reserved: int = 0) -> Sequence[Any]:
        results = self._call([step.equation], step.inputs, step.outputs, reserved)
        self._values.update(zip(step.outputs, results, strict=True))
        return results

    def _pin(self, values: Sequence[Any] = ()) -> list[Any]:
        """XLA orders by data alone. So these and the running calls' buffers pass one barrier."""
        # Only once: a call may overwrite it, and XLA would keep a copy for a later barrier.
        awaited, self._latest = [self._values[x] for x in self._latest], []
        running = [x for started in self._running.values() for x in started.buffers]
        if not (given := [*dict.fromkeys([*running, *values, *awaited])]):
            return []
        passed = dict(zip(given, stablehlo.OptimizationBarrierOp(given).results, strict=True))
        for started in self._running.values():
            started.buffers = [passed[x] for x in started.buffers]
        return [passed[x] for x in values]

    def _start(self, step: Step) -> None:
        self._running[step] = Started(functools.partial(self._lower, step), self._pin)

    def _finish(self, step: Step) -> None:
        self._pin()
        self._values.update(zip(step.outputs, self._running.pop(step).finish(), strict=True))
        self._ended += step.outputs

    def _anchor(self, step: Step) -> None:
        if (self._running or self._ended) and not self._second_half:
            operand = sorted(_arrays(step.inputs), key=self._hints.__contains__)[:1]
            pinned = [*operand, *self._ended]
            self._values.update(
                zip(pinned, self._pin([self._values[x] for x in pinned]), strict=True)
            )
        if step.whole:
            self._lower_half(step, step.whole)
        else:
            self._lower(step, self._schedule.reserved[step])
        self._latest, self._ended = _arrays(step.outputs)[: None if step.whole else 1], []

    def _lower_half(self, step: Step, whole: JaxprEqn) -> None:
        """Both are lowered with the first, so they leave the same multiprocessors free."""
        if self._second_half:
            self._second_half.finish(self._pin)
            self._second_half = None
            return
        reserved = max(count for x, count in self._schedule.reserved.items() if x.whole is whole)
        lower = functools.partial(self._lower, Step(whole, 0, 0), reserved)
        self._second_half = Deferred(lower, [x in step.outputs for x in whole.outvars])


def _arrays(values: Sequence[Var]) -> list[Var]:
    return [x for x in values if isinstance(x.aval, ShapedArray) and x.aval.size]
