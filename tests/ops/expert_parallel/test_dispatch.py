"""Dispatch, combine and the split layer on the CPU, and what they are lowered to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hosts.test_stages import LAYOUTS, hosts_here, two_by_two  # noqa: F401
from jax import P, lax
from jax.sharding import AxisType, Mesh
from support.mesh import assert_shards, line, per_rank

import jax_ext
from jax_ext import moe
from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch import topology
from jax_ext._ops.expert_parallel import rules
from jax_ext._ops.expert_parallel.stages import Stages
from ops.expert_parallel import cases
from ops.expert_parallel.cases import Job
from ops.moe import layers
from ops.overlap.test_overlap import array, calls_of, module_of, names_of, on_the_cpu_too  # noqa: F401


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_case(on_the_cpu_too, case):  # noqa: F811
    case(line())


@pytest.mark.parametrize("seed", range(3))
def test_random_jobs(mesh_platform, seed):
    rng, mesh = np.random.default_rng(seed), Mesh(jax.devices(mesh_platform), "x")
    tokens, hidden, k, held = map(int, rng.integers(1, [260, 700, 10, 5]))
    capacity = int(rng.integers(k, mesh.size * tokens * k + 1))
    cases.check_jobs(mesh, [Job(tokens, hidden, k, held, capacity=x) for x in (None, capacity)])


@pytest.mark.parametrize("job", [Job(0, 8), Job(4, 0), Job(4, 8, k=0)], ids=str)
def test_nothing_to_send(job):
    """XLA crashes on a program's empty sharded arguments and results, so these have none."""

    def cut(x, ids, weights):
        tokens = slice(job.tokens)
        return x[..., tokens, : job.hidden], *(y[..., tokens, : job.k] for y in (ids, weights))

    def without_empty(arrays):
        return [x for x in jax.tree.leaves(arrays) if x.size]

    given = cases.operands(4, Job(4, 8))[0]
    got = per_rank(line(), lambda *x: without_empty(cases.there_and_back(job, *cut(*x))))(*given)
    assert_shards(got, without_empty(cases.expect_there_and_back(job, *cut(*given))))
    module_of(functools.partial(cases.there_and_back, job), *types_of(*job[:3]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_stages_across_hosts(monkeypatch, layout):
    """The CPU takes the stages that GPUs would, each by plain collectives."""
    plain, stages_run = rules._bind, []

    def staged(primitive, *operands, peers, how):
        if not (hosts := hosts_here(peers.team)) or peers.part_of:
            return plain(primitive, *operands, peers=peers, how=how)
        operands, stages = vary_alike(operands, peers.axes), Stages(hosts, peers, how)
        stages_run.append(primitive)
        if primitive is rules.dispatch_p:
            way = rules._dispatch_across(hosts, *operands, peers=peers, how=how)
            return way.compute(*operands, peers=peers, how=how)
        if primitive is rules.send_p:
            return stages.send(rules._bind_send, *operands)
        return stages.fetch(rules.bind_fetch, *operands)

    monkeypatch.setattr(topology, "host_of", lambda device: LAYOUTS[layout][device.id])
    monkeypatch.setattr(rules, "_bind", staged)
    monkeypatch.setattr("jax_ext._ops.expert_parallel.network._piece_tokens", lambda *_: 0)
    cases.check_jobs(line(), [Job(37, 24), Job(50, 24, capacity=60), Job(20, 24, capacity=100)])
    assert {*stages_run} == {rules.dispatch_p, rules.send_p, rules.fetch_p}


def types_of(tokens, hidden=2048, k=8):
    return array(tokens, hidden), array(tokens, k, dtype=np.int32), array(tokens, k, dtype="f")


def round_trip(*operands, **options):
    sent = moe.dispatch(*operands, 32, "x", **options)
    return moe.combine(sent.x, sent), sent.expert_ids, sent.weights


def test_few_tokens_take_one_launch_each_way():
    mapped = jax.shard_map(round_trip, mesh=line(), in_specs=P("x"), out_specs=P("x"))
    types = types_of(4 * 128, 7168)
    text = jax.jit(mapped).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jax_ext_collective(") == text.count("receive_bytes = 8388608") == 2
    assert text.count("custom_call") == 2 and "memory_spaces" not in text


@pytest.mark.parametrize(
    ("tokens", "capacity", "gathers"),
    [(129, None, 0), (4096, None, 0), (129, 400, 1), (70_000, None, 1)],
)
def test_only_a_capacity_or_very_many_tokens_gather_the_choices(tokens, capacity, gathers):
    names = names_of(functools.partial(round_trip, capacity=capacity), *types_of(tokens))
    assert names == [*["all_gather"] * gathers, "dispatch", "combine"]


def test_a_token_crosses_the_network_before_anything_else(two_by_two):  # noqa: F811
    names = names_of(round_trip, *types_of(16, 256))
    assert names == ["network_rows", "dispatch", "all_to_all", "combine", "network_rows"]


def beside_products(x, ids, weights, w):
    coming = moe.dispatch_start(x, ids, weights, 32, "x")
    w = w @ w
    going = moe.combine_start(coming.done().x @ w[: x.shape[1], : x.shape[1]], coming.done())
    return w @ w, going.done()


def test_started_transfers_take_few_blocks():
    calls = calls_of(beside_products, *types_of(4096), array(8192, 8192))
    assert [x for x, _ in calls] == ["start dispatch", "done", "start combine", "done"]
    assert all(blocks <= 4 for name, blocks in calls if "start" in name)


def test_a_started_transfer_keeps_to_the_tuning():
    with jax_ext.collective_tuning(max_multiprocessors=2):
        calls = calls_of(beside_products, *types_of(4096), array(2048, 2048))
    assert max(blocks for _, blocks in calls) == 2


def test_an_abstract_mesh_starts_the_same_launch():
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (AxisType.Auto,))
    run = jax.shard_map(beside_products, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    traced = jax.jit(run).trace(*types_of(4 * 4096), array(4 * 2048, 2048))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    started = re.findall(r'@jax_ext_start_collective.*? name = "(\w+)"', text)
    assert started == ["jax_ext_dispatch", "jax_ext_combine"]


def test_across_hosts_the_network_runs_beside_other_work(two_by_two):  # noqa: F811
    names = names_of(beside_products, *types_of(16, 256), array(8192, 8192))
    assert names[:3] == ["start network_rows", "done", "dispatch"]
    assert names[-2:] == ["start network_rows", "done"]


def split_layer(x, ids, weights, w, **options):
    return moe.experts(x, ids, weights, w, w, w.mT, axis_name="x", **options)


def test_inference_multiplies_one_part_while_the_other_travels():
    names = names_of(split_layer, *types_of(8192), array(8, 2048, 768), check_vma=False)
    events = [x for x in names if x in ("start dispatch", "start combine", "done", "experts_up")]
    assert events[:6] == [
        "start dispatch",
        "experts_up",
        "start combine",
        "done",
        "experts_up",
        "done",
    ]


@pytest.mark.parametrize(("fp8", "product"), [(False, "ragged_outer"), (True, "fp8_outer")])
def test_the_tokens_gradient_travels_beside_the_weights(fp8, product):
    def gradients(x, ids, weights, w):
        layer = functools.partial(split_layer, fp8=fp8)
        return jax.vjp(lambda x, w: layer(x, ids, weights, w), x, w)[1](x)

    names = names_of(gradients, *types_of(4096), array(32, 2048, 768))
    at = names.index("start combine")
    assert names[at : names.index("done", at)].count(product) >= 2, names


def test_memory_does_not_grow_with_the_ranks():
    def largest_array(ranks):
        mesh = jax.sharding.AbstractMesh((ranks,), ("x",), (AxisType.Auto,))
        whole = jax.shard_map(split_layer, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        types = *types_of(ranks * 4096), array(ranks * 2, 2048, 768)
        (equation,) = jax.make_jaxpr(whole)(*types).eqns
        return max(sizes_in(equation.params["jaxpr"]))

    def sizes_in(jaxpr):
        for equation in jaxpr.eqns:
            yield from (x.aval.size for x in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes_in(inner)

    assert largest_array(32) == largest_array(256) <= 2 * 4096 * 8 * 2048


SIZE = layers.Size(120, 24, 16, 8, 3)


def split_with_gradients(transform, **options):
    def layer(arrays, ids):
        return layers.ours(arrays, ids, axis_name="x", capacity=70, **options)

    return functools.partial(layers.with_gradients, transform(layer))


def in_a_scan(layer):
    return lambda *given: lax.scan(lambda *_: (0, layer(*given)), 0, length=2)[1][1]


def under_vmap(layer):
    def both(arrays, ids):
        pair = jnp.stack([ids[::-1], ids]), jnp.stack([-arrays["x"], arrays["x"]])
        return jax.vmap(lambda ids, x: layer(arrays | {"x": x}, ids))(*pair)[1]

    return both


@pytest.mark.parametrize("transform", [in_a_scan, under_vmap, jax.checkpoint])
def test_transformations(transform):
    given = layers.seeded(SIZE, dtype=np.float32)
    run = jax.shard_map(
        split_with_gradients(transform), mesh=line(), in_specs=P("x"), out_specs=P("x")
    )
    layers.assert_near(jax.jit(run)(*given), layers.expected(*given), 1e-5)


def test_other_axes_may_stay_automatic():
    mesh = Mesh(line().devices.reshape(2, 2), ("x", "other"), (AxisType.Auto,) * 2)
    given, layer = layers.seeded(SIZE, dtype=np.float32), split_with_gradients(lambda f: f)
    run = jax.shard_map(layer, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    layers.assert_near(jax.jit(run)(*given), layers.expected(*given), 1e-5)


@pytest.mark.parametrize("fp8", [False, True])
def test_what_arrives_feeds_the_experts(mesh_platform, fp8):
    """By hand, with its empty rows undefined. Quantising early changes no bit."""
    mesh = Mesh(jax.devices(mesh_platform), "x")
    arrays, ids, dy = layers.seeded(layers.Size(40 * mesh.size, 136, 72, 2 * mesh.size, 3))

    def by_hand(arrays, ids, early):
        given = arrays["x"], ids, arrays["weights"], 2 * mesh.size, "x"
        sent = moe.dispatch(*given, fp8=early and fp8, zero_fill=not early)
        own = arrays | {"x": sent.x, "weights": sent.weights}
        return moe.combine(layers.ours(own, sent.expert_ids, fp8=fp8), sent)

    def both(*given):
        return [layers.with_gradients(by_hand, *given, early=x) for x in (True, False)]

    run = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    got, again = run(arrays, ids, dy)
    layers.assert_near(got, layers.expected(arrays, ids, dy), 0.1 if fp8 else 0.015)
    layers.assert_near(got, again, 0)


@pytest.mark.parametrize(
    "options", [{}, {"fp8": True}, {"interleaved": True, "transposed": True}], ids=str
)
def test_a_capacity_on_one_device(platform, options):
    arrays, ids, dy = layers.seeded(biases=True)
    want = layers.expected(arrays, ids, dy)
    if "transposed" in options:
        arrays, want = (layers.stored(x, "interleaved", True) for x in (arrays, want))
    got = layers.run(arrays, ids, dy, capacity=130, **options)
    layers.assert_near(got, want, 0.1 if "fp8" in options else 0.015)


def test_the_activation_and_the_precision_are_those_of_the_call():
    """Further rounds are traced again for the gradient, after the loop has moved on."""

    def twice(arrays, ids, **options):
        with jax.default_matmul_precision("highest"):
            for slope in 1.0, 4.0:
                activation = lambda gate: gate * jax.nn.sigmoid(slope * gate)  # noqa: B023, E731
                arrays = arrays | {"x": layers.ours(arrays, ids, activation=activation, **options)}
        return arrays["x"]

    def run(**options):
        layer = jax.checkpoint(functools.partial(twice, **options))
        return jax.jit(functools.partial(layers.with_gradients, layer))

    given = layers.seeded(SIZE, dtype=np.float32)
    layers.assert_near(run(capacity=130)(*given), run()(*given), 1e-5)
    assert "precision = [DEFAULT" not in run(capacity=130).lower(*given).as_text()


def test_dropping_on_one_device():
    arrays, ids, _ = layers.seeded(SIZE, dtype=np.float32)
    y, dropped = layers.ours(arrays, ids, capacity=130, drop=True)
    is_wanted, is_taken = (cases.taken(ids[None], SIZE.experts, x)[0, 0] for x in (None, 130))
    assert dropped == (is_wanted & ~is_taken).sum() > 0
    layers.assert_near({"y": y}, {"y": layers.plain(arrays, np.where(is_taken, ids, -1))}, 1e-5)


def test_a_further_dispatch_takes_what_was_dropped():
    def body(x, ids, weights):
        first = moe.dispatch(x, ids, weights, 8, "x", capacity=40)
        second = moe.dispatch(x, first.dropped_ids, weights, 8, "x")
        return sum(moe.combine(y.weights, y) for y in (first, second)), second.dropped

    x, ids, weights = cases.operands(4, Job(37, 8))[0]
    want = np.where((ids >= 0) & (ids < 8), weights, 0), np.int32(0)
    assert_shards(per_rank(line(), body)(x, ids, weights), want)


def sent(x, ids, weights, experts=8, axis_name="x", **options):
    return moe.dispatch(x, ids, weights, experts, axis_name, **options)


def experts(x, ids, weights, **options):
    w = jnp.ones((2, 16, 16), np.float32)
    return moe.experts(x, ids, weights, w, w, w, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (functools.partial(sent, experts=6), ValueError, "experts is 6; .* a multiple of 4"),
        (functools.partial(sent, experts=8.0), TypeError, "experts takes integers"),
        (functools.partial(sent, capacity=2), ValueError, "capacity is 2, .* use 3 or more"),
        (functools.partial(sent, fp8="e4m3"), ValueError, "fp8 is 'e4m3'"),
        (functools.partial(sent, zero_fill=0), TypeError, "zero_fill is 0"),
        (functools.partial(sent, axis_name="y"), NameError, "unbound axis name: y"),
        (lambda x, ids, weights: sent(x[1:], ids, weights), TypeError, "with the same tokens"),
        (lambda x, ids, weights: sent(x, ids, weights[:, 1:]), TypeError, "one for each choice"),
        (lambda x, ids, weights: sent(ids, ids, weights), TypeError, "pass floats"),
        (lambda x, ids, weights: sent(x, weights, weights), TypeError, "pass integers"),
        (jax.vmap(functools.partial(sent, axis_name="v"), axis_name="v"), ValueError, "of a vmap"),
        (lambda x, *rest: moe.combine(x, sent(x, *rest)), TypeError, "with the 20 rows"),
        (lambda x, *_: moe.combine(x, x), TypeError, "pass the result of moe.dispatch"),
        (functools.partial(experts, drop=True), TypeError, "no capacity to drop at"),
        (functools.partial(experts, axis_name="x", expert_offset=2), TypeError, "no expert_offset"),
        (functools.partial(experts, axis_index_groups=[[0]]), TypeError, "only with axis_name"),
        (lambda x, *rest: experts(x[:, 1:], *rest, axis_name="x"), TypeError, "w_down has shape"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        module_of(call, *types_of(5, 16, 3))
