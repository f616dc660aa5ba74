"""What lowering makes of a program's collectives."""

import functools
import re
import time

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.experimental.compute_on import compute_on
from jax.extend.mlir import ir
from support.kernels import lower_for_gpu, saxpy
from support.mesh import line

import jax_ext
from jax_ext._kernel import compiling, streams
from jax_ext._kernel.started import target_of
from jax_ext._ops.collectives import dividing
from jax_ext._ops.overlap import lowering
from ops.overlap import cases

SIDE = 4096


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def module_of(body, *arrays, **options):
    """Each rank has arrays of these types."""

    def own(*arrays):
        return jax.tree.map(lambda x: x[None], body(*jax.tree.map(lambda x: x[0], arrays)))

    stacked = jax.tree.map(lambda x: array(4, *x.shape, dtype=x.dtype), arrays)
    mapped = jax.shard_map(own, mesh=line(), in_specs=P("x"), out_specs=P("x"), **options)
    return jax.jit(mapped).trace(*stacked).lower(lowering_platforms=("cuda",)).compiler_ir()


def calls_of(*given, **options):
    """In the module's order, each as its kernel's name with its blocks, or as "done"."""
    calls, module = [], module_of(*given, **options)  # Its operations do not keep it alive.
    for op in streams._within(module):
        if (target := target_of(op)) == "jax_ext_done":
            calls.append(("done", 0))
        elif target and target.startswith("jax_ext_"):
            config = op.attributes["mhlo.backend_config"]
            name = "start " * ("start" in target) + config["name"].value.removeprefix("jax_ext_")
            calls.append((name, next(iter(config["grid"]))))
    return calls


def names_of(*given, **options):
    return [name for name, _ in calls_of(*given, **options)]


def gathered(w):
    return jax_ext.all_gather(w, "x", tiled=True)


@pytest.fixture
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(lowering, "PLATFORMS", ("cpu", "cuda"))
    jax.clear_caches()


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_results(on_the_cpu_too, case):
    case(line())


def test_more_random_programs(on_the_cpu_too):
    cases.random_programs(line(), range(3, 15))


def test_effects_keep_their_order(on_the_cpu_too):
    seen = []

    @jax.jit
    def run(x):
        future = jax_ext.start(saxpy, x, x)
        for at in range(3):
            x = x @ x
            jax.debug.callback(
                functools.partial(lambda at, _: seen.append(at), at), x, ordered=True
            )
        return future.done()

    assert (run(jnp.ones((4, 4))) == 3).all()
    jax.effects_barrier()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    "body",
    [
        lambda tree: jax_ext.pmean(tree, "x"),
        lambda tree: jax.tree.map(jax.jit(lambda x: jax_ext.psum(2 * x, "x")), tree),
        lambda tree: jax_ext.all_gather(tree, "x", tiled=True),
        lambda tree: jax_ext.psum_scatter(tree, "x", tiled=True),
        lambda tree: jax_ext.all_to_all(tree, "x", 0, 0, tiled=True),
        lambda tree: jax_ext.ppermute(tree, "x", [(0, 1)]),
        lambda tree: jax.vjp(gathered, tree)[1]([jnp.tile(x, 4) for x in tree]),
    ],
)
def test_a_pytree_is_two_launches_without_a_concatenation(body):
    small = [array(4096, dtype=jnp.float32)] * 50 + [array(12), array(40, dtype=jnp.float16)]
    tree = [*small, array(1 << 22), array(1 << 23, dtype=jnp.float32)]
    text = str(module_of(body, tree))
    assert text.count("custom_call @jax_ext") == 2 and "concatenate" not in text


def test_dependent_calls_stay_apart():
    def body(a, b):
        return jax_ext.psum([jax_ext.psum(a, "x") * b, b], "x")

    assert names_of(body, array(8), array(8)) == ["psum", "psum"]


def test_small_gradients_wait_for_each_other():
    def loss(scales, x, w):
        for scale in jax_ext.pvary(scales, "x"):
            x = jax_ext.matmul(x * scale, gathered(w))
        return x.astype("float32").sum()

    def body(x, w):
        return jax.grad(loss)([jnp.ones(64, jnp.bfloat16)] * 5, x, w)

    assert names_of(body, array(8, 64), array(16, 64)).count("psum") == 1
    assert "all_reduce" not in str(module_of(body, array(8, 64), array(16, 64)))


def test_across_hosts_small_arrays_are_packed(monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "one")
    tree = [array(n) for n in range(1, 9)] + [array(5, dtype=jnp.float32)] * 3
    assert names_of(lambda tree: jax_ext.psum(tree, "x"), tree) == ["psum"] * 2


def layers(ws, x):
    return functools.reduce(lambda x, w: jax_ext.matmul(x, gathered(w)), ws, x)


def test_gathers_start_a_layer_early_and_products_leave_room():
    calls = calls_of(layers, [array(SIDE // 4, SIDE)] * 3, array(2 * SIDE, SIDE))
    names = [name for name, _ in calls]
    assert sorted(names[:2]) == ["all_gather", "start all_gather"]
    assert names[2:] == ["matmul", "start all_gather", "done", "matmul", "done", "matmul"]
    held = max(blocks for name, blocks in calls if name.startswith("start"))
    assert 2 <= held <= 16
    assert all(blocks + held <= 132 for name, blocks in calls[:-1] if name == "matmul")


def test_nothing_overlaps_without_work_to_hide_it_or_when_told_not_to():
    weights = [array(SIDE // 4, SIDE)] * 3
    assert "done" not in names_of(layers, [array(16, 64)] * 3, array(2 * SIDE, 64))
    assert "done" not in names_of(layers, weights[:1], array(2 * SIDE, SIDE))
    with jax_ext.collective_tuning(overlap_blocks=0):
        assert "done" not in names_of(layers, weights, array(2 * SIDE, SIDE))


def test_a_weights_gradient_runs_beside_the_sum_of_an_activations():
    def loss(ws, x):
        for w in ws:
            x = jax_ext.psum(jax_ext.matmul(jax_ext.pvary(x, "x"), w), "x")
        return jnp.square(x.astype("float32")).sum()

    def body(ws):
        return jax.grad(loss)(ws, jnp.ones((2 * SIDE, SIDE), jnp.bfloat16))

    names = " ".join(names_of(body, [array(SIDE, SIDE)] * 3))
    assert names.count("start psum matmul done") == 2


def test_a_loop_prefetches_in_both_passes():
    body = jax.grad(functools.partial(cases.layers_in_a_loop, jax_ext.all_gather_start))
    names = " ".join(names_of(body, array(5, SIDE // 4, SIDE), array(2 * SIDE, SIDE)))
    assert "start all_gather matmul done" in names
    assert re.search("start psum_scatter (matmul )+done", names)


def test_a_kernel_is_started_on_one_device():
    def run(x):
        future = jax_ext.start(saxpy, x, x)
        y = x @ x
        return future.done() + y

    text = lower_for_gpu(run, array(64, 64, dtype=jnp.float32))
    assert text.index("@jax_ext_start") < text.index("dot_general") < text.index("@jax_ext_done")


LATE = """
__global__ void late(const float* x, float* y) {
  for (int i = 0; i < 5000; ++i) __nanosleep(100000);
  y[threadIdx.x] = x[threadIdx.x] + 7;
}"""


@pytest.mark.gpu
def test_a_run_that_fails_leaves_no_kernel_on_freed_memory():
    @jax_ext.kernel(LATE)
    def late(x):
        y = jax_ext.Buffer(x.shape, x.dtype)
        return jax_ext.Launch(args=[x, y], outputs=y, grid=1, block=x.size)

    @jax.jit
    def run(x):
        future = jax_ext.start(late, x)
        y = jax.pure_callback(lambda _: 1 / 0, x, x @ x)
        return y @ y, future.done()

    x = jnp.ones((32, 32))
    assert "@jax_ext_start" in lower_for_gpu(run, x)
    jax.block_until_ready(-x)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        jax.block_until_ready(run(x))
    later = [-x for _ in range(64)]
    time.sleep(1)
    assert all((y == -1).all() for y in later)


def test_a_fused_product_is_started_only_if_it_leaves_room():
    def body(x, w):
        future = jax_ext.start(jax_ext.all_gather_matmul, x, w, "x")
        return jax_ext.matmul(x, w), future.done()

    operands = [array(SIDE, SIDE)] * 2
    assert "done" not in names_of(body, *operands)
    with jax_ext.collective_tuning(max_multiprocessors=32):
        assert "done" in names_of(body, *operands)


def test_a_lone_sum_across_hosts_is_not_for_the_switch(monkeypatch):
    monkeypatch.setattr(dividing, "has_multicast", lambda: True)
    monkeypatch.setenv("NCCL_HOSTID", "one")
    assert "switch_call" not in str(module_of(lambda x: jax_ext.pmean(x, "x"), array(1 << 23)))


def test_start_takes_a_function():
    with pytest.raises(TypeError, match=r"write start\(f, x\)"):
        jax_ext.start(jnp.ones(3))


@pytest.mark.parametrize(
    ("dtype", "name", "settings", "in_switch"),
    [
        ("bfloat16", "psum", {}, True),
        ("float32", "pmean", {}, True),
        ("float16", "pmean", {}, False),
        ("float32", "pmax", {}, False),
        ("int32", "psum", {}, False),
        ("float32", "psum", {"rank_order": True}, False),
        ("float32", "psum", {"switch_bytes": 1 << 30}, False),
    ],
)
def test_large_sums_may_go_to_the_switch(monkeypatch, dtype, name, settings, in_switch):
    monkeypatch.setattr(dividing, "has_multicast", lambda: True)
    with jax_ext.collective_tuning(**settings):
        module = module_of(lambda x: getattr(jax_ext, name)(x, "x"), array(1 << 23, dtype=dtype))
    assert ("switch_call" in str(module)) == ("uncaptured" in str(module)) == in_switch


def prepared(*given, **options):
    return compiling._prepared(module_of(*given, **options), {})


def test_calls_that_could_overlap_stay_out_of_command_buffers():
    def body(ws, x):
        return jax_ext.psum(layers(ws, x)[0], "x")

    text = str(prepared(body, [array(SIDE // 4, SIDE)] * 2, array(2 * SIDE, SIDE)))
    assert "@jax_ext_start_collective" in text and "@jax_ext_collective" not in text


@pytest.mark.parametrize(("most", "is_moved"), [(132, True), (32, False)])
def test_a_fused_product_on_the_whole_gpu_joins_the_stream_of_xlas_collectives(most, is_moved):
    def body(x, w):
        return jax_ext.all_gather_matmul(x, w, "x"), lax.psum(w, "x")

    with jax_ext.collective_tuning(max_multiprocessors=most):
        module = prepared(body, array(SIDE, SIDE), array(SIDE, SIDE))
    assert module.operation.verify()
    assert ('_xla_stream_annotation = "collective"' in str(module)) == is_moved


def test_a_users_stream_has_no_barriers():
    on = {"compute_type": "gpu_stream:1", "out_memory_spaces": jax.memory.Space.Device}
    module = prepared(compute_on(gathered, **on), array(1 << 22))
    assert isinstance(module, ir.Module) and "optimization_barrier" not in str(module)
