"""What jax_ext changes in a program as JAX compiles it."""

import re

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh
from memory import symmetric_cases as cases
from support.mesh import sum_over_x

from jax_ext._kernel import compiling, donation, lowering

X = np.ones((4, 64), np.int32)
MODE = "xla_gpu_command_buffer_scheduling_mode"


def module_of(body, *, donate=(), count=3, kind=AxisType.Auto):
    mesh = Mesh(jax.devices("cpu"), "x", axis_types=(kind,))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("x")))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    traced = jax.jit(mapped, donate_argnums=donate, keep_unused=True).trace(*[x] * count)
    return traced.lower(lowering_platforms=("cuda",)).compiler_ir()


def step(x, table):
    return cases.accumulate(x, table)[0]


def in_a_loop(a, b, table):
    return lax.fori_loop(0, 3, lambda _, ab: (step(ab[0], table), ab[1]), (a, b))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("body", "results"),
    [
        (lambda a, b, t: (step(a, t), step(b, t)), {0: 0, 1: 1}),
        (lambda a, b, t: (step(b, t), step(a, t)), {0: 1, 1: 0}),
        (lambda a, b, t: (b, step(a, b)), {0: 1, 1: 0}),
        (lambda a, b, t: (b + 1, step(step(a[0], t), t)[None]), {0: 1}),
        (lambda a, b, t: (t + 1, *in_a_loop(a, b, t)[::-1]), {0: 2}),
        (lambda a, b, t: (b + 1, lax.cond(t[0, 0] > 0, step, lambda x, _: x, a, t)), {0: 1}),
        (lambda a, b, t: (jax.jit(step)(b, t), jax.jit(step)(a, t)), {0: 1, 1: 0}),
    ],
)
def test_donated_arrays_are_paired_with_their_updates(body, results, kind):
    module = compiling._prepared(module_of(body, donate=(0, 1), kind=kind), {})
    module.operation.verify()
    marks = dict(enumerate(module.body.operations[1].arg_attrs))
    paired = {at: int(x["tf.aliasing_output"]) for at, x in marks.items() if "aliasing" in str(x)}
    assert results.items() <= paired.items() and len(set(paired.values())) == len(paired)


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b, t: lax.fori_loop(0, 3, lambda _, ab: (ab[1], step(ab[0], t)), (a, b)),
        lambda a, b, t: lax.cond(t[0, 0] > 0, lambda: (step(a, t), b), lambda: (b, step(a, t))),
    ],
)
def test_arrays_that_trade_places_are_an_error(body):
    with pytest.raises(ValueError, match=r"may be any of the donated symmetric arrays \[0, 1\]"):
        compiling._prepared(module_of(body, donate=(0, 1)), {})


@pytest.mark.parametrize("wrap", ["alone", "jit", "shard_map"])
def test_arrays_that_pass_through_keep_their_memory(monkeypatch, wrap):
    monkeypatch.setattr(donation, "process_has_symmetric_arrays", True)
    mesh = Mesh(jax.devices("cpu"), "x")
    a, b = (jax.device_put(X, jax.NamedSharding(mesh, P("x"))) + n for n in (1, 2))
    places = [*map(cases.addresses, (b, a))]

    def swap(a, b):
        return b, a

    mapped = jax.shard_map(swap, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    inner = {"alone": swap, "jit": jax.jit(swap), "shard_map": mapped}[wrap]
    swapped = jax.jit(lambda a, b: inner(a, b), donate_argnums=(0, 1))(a, b)
    assert [*map(cases.addresses, swapped)] == places
    assert [int(x[0, 0]) for x in swapped] == [3, 2]


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_results_that_must_lie_otherwise_are_left_alone(monkeypatch):
    monkeypatch.setattr(donation, "process_has_symmetric_arrays", True)
    mesh = Mesh(jax.devices("cpu"), "x")
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (P("x"), P()))
    by_columns = jax.device_put(X, Format(Layout((1, 0)), whole))
    for x in (X, jax.device_put(X, split), by_columns):
        run = jax.jit(lambda x, y: (y + 1, x), donate_argnums=(0, 1), out_shardings=whole)
        got = run(x, X)[1]
        assert (got == X).all() and got.sharding == whole
        assert got.format.layout.major_to_minor == (0, 1)


@pytest.mark.parametrize(
    ("flags", "options", "is_captured"),
    [
        ("", {}, True),
        (f"--{MODE}=SERIALIZE --xla_gpu_graph_enable_concurrent_region=false", {}, True),
        (f"--{MODE}=CONCURRENT", {MODE: "LHS"}, True),
        (f"--{MODE}=CONCURRENT", {}, False),
        ("--xla_gpu_graph_enable_concurrent_region", {}, False),
        ("", {MODE: "CONCURRENT"}, False),
        ("", {MODE: "CONCURRENT_REGIONS"}, False),
    ],
)
def test_collectives_stay_out_of_concurrent_command_buffers(
    monkeypatch, flags, options, is_captured
):
    module = module_of(lambda x: x + sum_over_x(x), count=1)
    monkeypatch.setenv("XLA_FLAGS", flags)
    target = lowering.COLLECTIVE_TARGET if is_captured else lowering.UNCAPTURED_TARGET
    assert re.findall(r"custom_call @(\w+)", str(compiling._prepared(module, options))) == [target]
    assert f"custom_call @{lowering.COLLECTIVE_TARGET}" in str(module)


def test_compiler_options_reach_the_preparation(monkeypatch):
    seen = []
    monkeypatch.setattr(compiling, "_TEAM_TARGETS", ["stablehlo"])
    monkeypatch.setattr(compiling, "_may_reorder", seen.append)
    x = jax.device_put(X, jax.NamedSharding(Mesh(jax.devices("cpu"), "x"), P("x")))
    jax.jit(lambda x: x + 17).lower(x).compile({MODE: "CONCURRENT"})
    assert [options[MODE] for options in seen] == ["CONCURRENT"]
