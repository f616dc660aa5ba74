"""Checks of combined and overlapped calls that hold for any devices. Each takes a 1-D mesh."""

import functools
import random
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.compute_on import compute_on
from ring_shift import ring_shift
from support.arrays import whole_numbers
from support.kernels import saxpy
from support.mesh import IN_GRAPHS, assert_shards, per_rank, sum_over_x

import jax_ext
from jax_ext import _native, collective_tuning
from jax_ext._ops.overlap import costs
from jax_ext._testing.check import ring
from ops.collectives.cases import ALGORITHMS, by_each_algorithm, simulated, whole_family

# For programs that are too small to gain by it.
always_overlap = mock.patch.object(costs, "STREAM_MICROSECONDS", -1e9)
NAMES = ["psum", "all_gather", "psum_scatter", "all_to_all", "ppermute"]
STARTS = SimpleNamespace(**{name: getattr(jax_ext, f"{name}_start") for name in NAMES})


def done(tree):
    return jax.tree.map(jax_ext.Future.done, tree, is_leaf=lambda x: isinstance(x, jax_ext.Future))


def times(x, w):
    """Exact, and small enough to stay so."""
    return jnp.clip(jnp.dot(x, w, preferred_element_type=np.float32), -2, 2).astype(x.dtype)


def assert_equal(got, want):
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        for shards in zip(a.addressable_shards, b.addressable_shards, strict=True):
            np.testing.assert_array_equal(*(np.float32(x.data) for x in shards))


def assert_on_gpu(mesh, counter, before, least):
    if mesh.devices.flat[0].platform == "gpu" and mesh.size > 1:
        assert _native.counters()[counter] - before[counter] >= least * mesh.local_mesh.size


def many_leaves(mesh):
    """More than the blocks, so that they take rounds."""
    script, dtypes = random.Random(0), ["float32", "bfloat16", "float16", "int32", "uint32"]
    counts = [*(script.choice([1, 3, 8, 77, 1024]) for _ in range(35)), 20_001, 150_003, 150_000]
    tree = [
        np.abs(whole_numbers(at, (mesh.size, mesh.size, count), np.int32)).astype(dtypes[at % 5])
        for at, count in enumerate(counts)
    ]

    def body(ops, tree):
        chunked = ops.psum_scatter(tree, "x"), ops.all_to_all(tree[-9:], "x", 0, 0)
        rows = [x[0] for x in tree]
        moved = ops.all_gather(rows[-9:], "x"), ops.ppermute(rows[-9:], "x", ring(mesh.size))
        return ops.psum(rows, "x"), ops.pmax(rows[-9:], "x"), chunked, moved

    assert_shards(per_rank(mesh, functools.partial(body, jax_ext))(tree), simulated(body, tree))


def every_start(mesh):
    def body(x, w):
        futures = whole_family(STARTS, x), jax_ext.ppermute_start(x, "x", [(0, mesh.size - 1)])
        # A call on the program's own stream, while those run.
        y = times(sum_over_x(times(w, w)), w)
        return done(futures), y

    def plain(ops, x, w):
        first = ops.all_gather(x, "x")[0] * (lax.axis_index("x") == mesh.size - 1)
        return (whole_family(ops, x), first), times(ops.psum(times(w, w), "x"), w)

    x = whole_numbers(0, (mesh.size, mesh.size, 60_004), np.float32)
    w, before = whole_numbers(1, (mesh.size, 64, 64)), _native.counters()
    with always_overlap:  # Across hosts, even a started call's stages go aside only for a gain.
        got = per_rank(mesh, by_each_algorithm(body))(x, w)
    assert_shards(got, [simulated(plain, x, w)] * len(ALGORITHMS))
    assert_on_gpu(mesh, "calls_aside", before, 6 * len(ALGORITHMS))


def layers_in_a_loop(gather, ws, x):
    def layer(carry, shard):
        x, w = carry
        following = gather(shard, "x", tiled=True)
        return (jax_ext.matmul(x, done(w)), following), None

    (x, w), _ = lax.scan(layer, (x, gather(ws[0], "x", tiled=True)), ws[1:])
    return jax_ext.matmul(x, done(w)).astype(np.float32).sum()


def unrolled_layers(gather, ws, x):
    layer = jax.jit(lambda x, shard: jax_ext.matmul(x, gather(shard, "x", tiled=True)))
    return functools.reduce(layer, ws, x).astype(np.float32).sum()


def weights_are_prefetched(mesh):
    side = 32 * mesh.size
    # Each matrix permutes, so all sums are small whole numbers.
    rng = np.random.default_rng(0)
    ws = np.stack([rng.permutation(np.eye(side)) for _ in range(4)]).astype(jnp.bfloat16)
    arrays = (
        ws.reshape(4, mesh.size, 32, side).swapaxes(0, 1),
        whole_numbers(0, (mesh.size, 8, side), limit=1),
    )

    def step(model, gather):
        return per_rank(mesh, jax.value_and_grad(functools.partial(model, gather), (0, 1)))(*arrays)

    want = step(unrolled_layers, lax.all_gather)
    for model, gather in [
        (layers_in_a_loop, jax_ext.all_gather_start),
        (unrolled_layers, jax_ext.all_gather),
    ]:
        before = _native.counters()
        with collective_tuning(push_bytes=0), always_overlap:
            got = step(model, gather)
        assert_equal(got, want)
        assert_on_gpu(mesh, "calls_aside", before, 3)


def random_program(seed, ops, x):
    """Products, collectives, calls, loops and branches, which use each other's results."""
    script, values, size = random.Random(seed), [x], lax.axis_size("x")
    moves = [
        lambda a: ops.psum(a, "x") % 3 + 0 * a,
        lambda a: ops.all_gather(a[: len(a) // size], "x", tiled=True),
        lambda a: jnp.tile(ops.psum_scatter(a, "x", tiled=True) % 3, (size, 1)),
        lambda a: ops.all_to_all(a, "x", 0, 0, tiled=True),
        lambda a: ops.ppermute(a, "x", ring(size)),
    ]
    for _ in range(30):
        (a, b), move = (script.choice(values[-6:]) for _ in range(2)), script.choice(moves)
        kind = script.choice(["move", "move", "start", "call", "dot", "dot", "dot", "add", "loop"])
        if kind == "dot":
            values.append(times(a, b))
        elif kind == "add":
            values.append((a + b.T) % 3)
        elif kind == "loop":
            values.append(lax.fori_loop(0, 2, lambda _, y, f=move: (f(y) + times(y, y)) % 3, a))
        elif kind == "start" and ops is jax_ext:
            values.append(jax_ext.start(move, a).done())
        else:
            values.append((jax.jit(move) if kind == "call" else move)(a))
    return values[::3]


def random_programs(mesh, seeds=range(3)):
    x = whole_numbers(0, (mesh.size, *[8 * mesh.size] * 2), np.float32, 2)
    for seed in seeds:
        body = functools.partial(random_program, seed)
        with collective_tuning(**ALGORITHMS[seed % 3]), always_overlap:
            got = per_rank(mesh, functools.partial(body, jax_ext))(x)
        assert_equal(got, per_rank(mesh, functools.partial(body, lax))(x))


def rewrites_keep_each_start_with_its_done(mesh):
    """XLA merges equal calls, fuses results into slices, and unrolls loops."""

    def body(ops, starts, shard, x):
        def layers(x):
            for _ in range(2):
                x = times(times(x, x), ops.all_gather(shard, "x", tiled=True))
            return x

        def stacked(x, _):
            total = starts.psum(x, "x")
            return times(x, x), total if starts is lax else total.done()

        twice = [jax.checkpoint(layers)(y) for y in (x, -x.T)]
        looped = lax.fori_loop(0, 4, lambda _, x: layers(x), x)
        return twice, looped, lax.scan(stacked, x, length=3)

    side = 8 * mesh.size
    arrays = [whole_numbers(n, (mesh.size, n, side), np.float32, 2) for n in (8, side)]
    options = {"xla_gpu_enable_while_loop_double_buffering": True}
    with always_overlap:
        ours = functools.partial(body, jax_ext, STARTS)
        got = per_rank(mesh, ours, compiler_options=options)(*arrays)
    assert_equal(got, per_rank(mesh, functools.partial(body, lax, lax))(*arrays))


def gradients_of_replicated_values(mesh):
    def body(vary, tree):
        def loss(shared):
            return sum((a * b).sum() for a, b in zip(vary(shared), tree, strict=True))

        shared = [lax.psum(x, "x") for x in tree]
        return jax.grad(loss)(shared), jax.jvp(loss, [shared], [shared])[1]

    tree = [whole_numbers(count, (mesh.size, count), np.float32) for count in (1, 9, 500)]
    ours = functools.partial(body, lambda x: jax_ext.pvary(x, "x"))
    tangent = sum((x * x.sum(0)).sum(1) for x in tree)
    assert_shards(per_rank(mesh, ours)(tree), ([x.sum(0) for x in tree], tangent))


CASES = [
    many_leaves,
    every_start,
    weights_are_prefetched,
    random_programs,
    rewrites_keep_each_start_with_its_done,
    gradients_of_replicated_values,
]


def streams_of_the_user(mesh):
    def body(x):
        def aside(stream, x):
            on = {
                "compute_type": f"gpu_stream:{stream}",
                "out_memory_spaces": jax.memory.Space.Device,
            }
            return compute_on(sum_over_x, **on)(x)

        # On two ranks, two algorithms make the same call, and XLA would merge equal ones.
        x += next(offsets)
        return aside(1, x), aside(2, 2 * x), sum_over_x(3 * x)

    offsets = iter(range(len(ALGORITHMS)))
    x, before = whole_numbers(0, (mesh.size, 5000), np.float32), _native.counters()
    options = {**IN_GRAPHS, "xla_gpu_experimental_stream_annotation": True}
    got = per_rank(mesh, by_each_algorithm(body), compiler_options=options, check_vma=False)(x)
    assert_shards(got, [[n * (x + at).sum(0) for n in (1, 2, 3)] for at in range(len(ALGORITHMS))])
    assert_on_gpu(mesh, "calls_aside", before, 2 * len(ALGORITHMS))


def kernels_of_the_user(mesh):
    def body(x, w):
        futures = jax_ext.start(ring_shift, x, axis_name="x"), jax_ext.start(saxpy, x, x)
        y = times(w, w)
        return done(futures), y

    x, w = whole_numbers(0, (mesh.size, 64, 128), np.float32), whole_numbers(1, (mesh.size, 64, 64))
    before = _native.counters()
    want = (np.roll(x, 1, 0), 3 * x), simulated(lambda _, w: times(w, w), w)
    assert_shards(per_rank(mesh, body)(x, w), want)
    assert_on_gpu(mesh, "calls_aside", before, 1)


def known_calls_need_no_rendezvous(mesh):
    run, x = per_rank(mesh, sum_over_x), whole_numbers(0, (mesh.size, 123), np.float32)
    jax.block_until_ready(run(x))
    before = _native.counters()
    assert_shards([run(x) for _ in range(20)], [x.sum(0)] * 20)
    assert _native.counters()["rendezvous"] == before["rendezvous"]
    assert_on_gpu(mesh, "device_calls", before, 20)


KERNEL_CASES = [streams_of_the_user, kernels_of_the_user, known_calls_need_no_rendezvous]
