"""Checks of dispatch, combine and the split layer. Each takes a 1-D mesh."""

import functools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh
from support.arrays import whole_numbers
from support.mesh import IN_GRAPHS, assert_shards, per_rank, sharded

import jax_ext
from jax_ext import fp8, moe
from jax_ext._ops.moe import rounds
from jax_ext._testing.cases.expert_parallel import by_source, taken
from ops.moe import layers


class Job(NamedTuple):
    tokens: int
    hidden: int
    k: int = 3
    held: int = 2
    dtype: type = jnp.bfloat16
    capacity: int | None = None
    push_tokens: int = 128


def routings(ranks, tokens, k, held, seed=0):
    """Ids of shape (ranks, tokens, k). Some repeat, and some are padding."""
    rng, shape = np.random.default_rng(seed), (ranks, tokens, k)
    even = rng.integers(-1, ranks * held + 1, shape, np.int32)
    extremes = rng.choice(np.int32([-(2**31), 2**31 - 1]), shape)
    yield np.where(rng.random(shape) < 0.05, extremes, even)
    yield rng.integers((ranks - 1) * held, ranks * held, shape, np.int32)  # All to the last rank.
    yield np.where(np.arange(ranks)[:, None, None] % 2, even % held, -1).astype(np.int32)
    yield np.full(shape, -1, np.int32)


def there_and_back(job, x, ids, weights, **options):
    """Rank r gives back r + 1 times what it got, and NaN in the empty rows."""
    with jax_ext.collective_tuning(push_tokens=job.push_tokens):
        experts = job.held * len(options.get("axis_index_groups", [range(lax.axis_size("x"))])[0])
        sent = moe.dispatch(x, ids, weights, experts, "x", capacity=job.capacity, **options)
    is_empty = sent.sources[:, None] < 0
    y = jnp.where(is_empty, np.nan, sent.x * (lax.axis_index("x") + 1).astype(x.dtype))
    in_empty_rows = [(is_empty & (a != b)).sum() for a, b in [(sent.x, 0), (sent.expert_ids, -1)]]
    arrived = by_source(sent, experts // job.held * job.tokens)
    return arrived, moe.combine(y, sent), sent.dropped, sent.dropped_ids, sum(in_empty_rows)


def expect_there_and_back(job, x, ids, weights, factors=None):
    ranks, is_taken = len(x), taken(ids, job.held, job.capacity)
    has_row, first = is_taken.any(-1, keepdims=True), job.held * np.arange(len(x))
    arrived = [
        np.where(has_row, x, 0).astype(x.dtype),
        np.where(is_taken, ids - first.reshape(-1, 1, 1, 1), -1).astype(np.int32),
        np.where(is_taken, weights, 0),
    ]
    factors = np.arange(1, ranks + 1) if factors is None else factors
    sums = np.tensordot(factors, has_row, 1) * np.float32(x)
    is_left = taken(ids, job.held, None).any(0) & ~is_taken.any(0)
    return (
        [y.reshape(ranks, ranks * job.tokens, y.shape[-1]) for y in arrived],
        sums.astype(x.dtype),
        is_left.sum((1, 2), np.int32),
        np.where(is_left, ids, -1),
        np.zeros(ranks, np.int32),
    )


def operands(ranks, job, seed=0):
    x = whole_numbers(seed, (ranks, job.tokens, job.hidden), job.dtype, limit=1)
    weights = np.random.default_rng(seed).random((ranks, job.tokens, job.k), np.float32)
    return [(x, ids, weights) for ids in routings(ranks, job.tokens, job.k, job.held, seed)]


def check_jobs(mesh, jobs, **options):
    run = per_rank(mesh, lambda *all: [there_and_back(j, *x) for j, x in zip(jobs, all)], **options)  # noqa: B905
    for given in zip(*(operands(mesh.size, job) for job in jobs), strict=True):
        want = [expect_there_and_back(job, *x) for job, x in zip(jobs, given, strict=True)]
        assert_shards(run(*given), want)


def tokens_arrive_once_and_return(mesh):
    jobs = [Job(37, 264), Job(300, 264), Job(300, 264, capacity=200), Job(40, 264, capacity=100)]
    check_jobs(mesh, jobs)


def tokens_of_any_size(mesh):
    jobs = [
        Job(1, 1, k=1, held=1),
        Job(128, 7168, k=8, held=32),
        Job(5, 4100, k=40, dtype=np.float32),
        Job(1000, 13, dtype=np.float16),
        Job(3, 70_000, capacity=3),
        Job(150, 1280),
        Job(100, 2888),
    ]
    check_jobs(mesh, jobs)

    def without_columns(x, ids, weights):
        sent = moe.dispatch(x[:, :0], ids, weights, 2 * mesh.size, "x")
        return moe.combine(sent.weights, sent)

    x, ids, weights = operands(mesh.size, Job(37, 1))[0]
    want = np.where(taken(ids, 2, None).any(0), weights, 0)
    assert_shards(per_rank(mesh, without_columns)(x, ids, weights), want)


def few_tokens_in_a_command_buffer(mesh):
    """Replays meet both receive buffers, as a run has an odd number of calls."""

    def body(x, ids, weights):
        return there_and_back(job, x, ids, weights), moe.dispatch(-x, ids, weights, experts, "x").x

    job, experts = Job(37, 264), 2 * mesh.size
    run = per_rank(mesh, body, compiler_options=IN_GRAPHS)
    for given in [x for seed in range(2) for x in operands(mesh.size, job, seed)]:
        assert_shards(run(*given)[0], expect_there_and_back(job, *given))


def tokens_are_quantised_as_they_are_sent(mesh):
    def body(x, ids, weights):
        for tokens, hidden, scales, capacity in [
            (30, 2500, True, None),
            (200, 2500, "power_of_two", 150),
            (128, 1792, "power_of_two", None),
            (200, 1792, True, None),
            (200, 300, True, None),
        ]:
            given = x[:tokens, :hidden], ids[:tokens], weights[:tokens]
            send = functools.partial(moe.dispatch, *given, 2 * mesh.size, "x", capacity=capacity)
            sent, plain = send(fp8=scales), send()
            values, factors = fp8.quantize(plain.x, (1, 128), power_of_two=scales is not True)
            factors = jnp.where(plain.sources[:, None] < 0, 0, factors)
            error = jnp.abs(jnp.float32(sent.x.master) - jnp.float32(plain.x))
            yield (sent.x.values.view(np.uint8) != values.view(np.uint8)).sum()
            yield (sent.x.scales != factors).sum()
            yield (error > jnp.abs(jnp.float32(plain.x)).max(1, keepdims=True) / 15).sum()

    _, ids, weights = operands(mesh.size, Job(200, 1))[0]
    x = np.random.default_rng(0).standard_normal((mesh.size, 200, 2500)).astype(jnp.bfloat16)
    x[:, 1], x[:, 2, 7] = 0, 1e4
    assert_shards(per_rank(mesh, lambda *x: jnp.stack([*body(*x)]))(x, ids, weights), np.int32(0))


def each_is_the_others_gradient(mesh):
    def body(job, x, ids, weights, g):
        def send(x, weights):
            sent = moe.dispatch(x, ids, weights, 2 * mesh.size, "x", capacity=job.capacity)
            return (sent.x, sent.weights), sent

        (rows, shares), backward, sent = jax.vjp(send, x, weights, has_aux=True)
        dx, d_weights = backward((2 * rows, shares + 1))
        (dy,) = jax.vjp(lambda y: moe.combine(y, sent), rows)[1](g)
        tangent = jax.jvp(lambda x: send(x, weights)[0][0], [x], [g])[1]
        sent_g = send(g, weights)[0][0]
        return dx, d_weights, (dy != sent_g).sum() + (tangent != sent_g).sum()

    jobs = Job(37, 264), Job(300, 264, capacity=200)
    given = [(*operands(mesh.size, job)[0], operands(mesh.size, job, 1)[0][0]) for job in jobs]
    got = per_rank(mesh, lambda a, b: [body(jobs[0], *a), body(jobs[1], *b)])(*given)
    for job, (x, ids, weights, _), found in zip(jobs, given, got, strict=True):
        dx = expect_there_and_back(job, x, ids, weights, np.full(mesh.size, 2))[1]
        is_taken = taken(ids, job.held, job.capacity).any(0)
        assert_shards(found, [dx, np.where(is_taken, weights + 1, 0), np.int32(0)])


def transfers_beside_other_work(mesh):
    def body(x, ids, weights, w):
        coming = moe.dispatch_start(x, ids, weights, 2 * mesh.size, "x")
        w = jnp.sign(jax_ext.matmul(w, w))
        going = moe.combine_start(coming.done().x, coming.done())
        return jax_ext.matmul(w, w)[0], going.done()

    w = whole_numbers(1, (mesh.size, 512, 512), limit=1)
    square = np.sign(np.float32(w) @ np.float32(w))
    for job in Job(37, 264), Job(300, 264):
        given = operands(mesh.size, job)[0]
        sums = expect_there_and_back(job, *given, np.ones(mesh.size))[1]
        want = (square @ square)[:, 0].astype(w.dtype), sums
        assert_shards(per_rank(mesh, body)(*given, w), want)


def teams_of_index_groups(mesh):
    if mesh.size % 2:
        return
    groups = np.arange(mesh.size).reshape(-1, 2).T[:, ::-1]
    for job in Job(37, 264), Job(300, 264, capacity=200):
        pair = [operands(len(group), job, seed)[0] for seed, group in enumerate(groups)]
        want = [expect_there_and_back(job, *x, g + 1) for x, g in zip(pair, groups, strict=True)]
        given, want = (
            jax.tree.map(lambda *y: np.concatenate(y)[np.argsort(groups.ravel())], *x)
            for x in (pair, want)
        )
        body = functools.partial(there_and_back, job, axis_index_groups=groups.tolist())
        assert_shards(per_rank(mesh, body)(*given), want)


def check_layer(mesh, tokens=50, biases=False, count=4, tolerance=0.015, **options):
    """Beside plain JAX on all the tokens and experts. Weights are split by expert."""
    size = layers.Size(mesh.size * tokens, 160, 72, 2 * mesh.size, 3)
    arrays, _, dy = layers.seeded(size, biases)
    layer = functools.partial(layers.with_gradients, layers.ours, axis_name="x", **options)
    run = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    for ids in [*routings(mesh.size, tokens, size.k, 2)][:count]:
        given = arrays, np.concatenate(ids), dy
        got, want = run(*jax.tree.map(lambda x: sharded(mesh, x), given)), layers.expected(*given)
        own = {name: x.addressable_shards for name, x in got.items()}
        layers.assert_near(
            {name: np.concatenate([x.data for x in own[name]]) for name in own},
            {name: np.concatenate([want[name][x.index] for x in own[name]]) for name in own},
            tolerance,
        )


def overlapping(parts):
    """Small layers would not."""
    return mock.patch.object(
        rounds.Layer, "overlapped", lambda self, *_, **__: self._replace(parts=parts, starts=True)
    )


def the_split_layer_equals_the_unsplit(mesh):
    check_layer(mesh, biases=True)


def overflow_takes_further_rounds(mesh):
    check_layer(mesh, tokens=150, biases=True, capacity=100 * mesh.size)


def the_split_layer_in_fp8(mesh):
    with overlapping(parts=1):
        check_layer(mesh, biases=True, tolerance=0.1, fp8=True, capacity=70 * mesh.size)


def the_split_layer_with_overlap(mesh):
    for parts in 1, 2:
        with overlapping(parts):
            check_layer(mesh, tokens=300, count=2, capacity=500 * mesh.size)


def dropping_returns_the_count(mesh):
    size, capacity = layers.Size(mesh.size * 50, 136, 72, 2 * mesh.size, 3), 100
    arrays, ids, _ = layers.seeded(size)

    def body(arrays, ids):
        y, dropped = layers.ours(arrays, ids, axis_name="x", capacity=capacity, drop=True)
        return y, dropped[None]

    run = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    y, dropped = run(*jax.tree.map(lambda x: sharded(mesh, x), (arrays, ids)))
    by_rank = ids.reshape(mesh.size, 50, -1)
    is_wanted, is_taken = (taken(by_rank, 2, x).any(0) for x in (None, capacity))
    assert_shards(dropped, (is_wanted & ~is_taken).sum((1, 2), np.int32))
    kept = np.where(is_taken.reshape(ids.shape), ids, -1)
    want = layers.expected(arrays, kept, arrays["x"])["y"]
    for shard in y.addressable_shards:
        np.testing.assert_allclose(np.float32(shard.data), want[shard.index], atol=0.05, rtol=0.02)


def a_layer_on_one_axis_of_a_grid(mesh):
    """Its two teams take different numbers of rounds, and share the weights."""
    if mesh.size != 4:
        return
    grid, tokens = Mesh(mesh.devices.reshape(2, 2), ("data", "x")), P(("data", "x"))
    arrays, ids, dy = layers.seeded(layers.Size(200, 136, 72, 4, 3))
    ids[:100] %= 2
    specs = {name: P("x") if name[:2] == "w_" else tokens for name in arrays}
    layer = functools.partial(layers.with_gradients, layers.ours, axis_name="x", capacity=170)
    whole = jax.shard_map(
        layer, mesh=grid, in_specs=(specs, tokens, tokens), out_specs=specs | {"y": tokens}
    )
    got = jax.jit(whole, out_shardings=jax.NamedSharding(grid, P()))(arrays, ids, dy)
    layers.assert_near(jax.tree.map(np.asarray, got), layers.expected(arrays, ids, dy))


CASES = [
    tokens_arrive_once_and_return,
    the_split_layer_equals_the_unsplit,
    overflow_takes_further_rounds,
    tokens_are_quantised_as_they_are_sent,
    each_is_the_others_gradient,
    transfers_beside_other_work,
    tokens_of_any_size,
    few_tokens_in_a_command_buffer,
    teams_of_index_groups,
    the_split_layer_in_fp8,
    the_split_layer_with_overlap,
    dropping_returns_the_count,
    a_layer_on_one_axis_of_a_grid,
]
