"""The fused operations' rules and lowering, and their kernels across processes."""

import functools
import os
import re

import fused_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_cases import gather, norm, plain_gather, plain_norm, plain_scatter, scatter, send
from fused_support import BF16, expect_fetched, expect_sent, random_slices
from jax import P, lax
from jax.sharding import AbstractMesh, Mesh
from mesh_support import IN_GRAPHS, assert_shards, per_rank, run_cases, world
from support import assert_equal, disassemble, lower_for_gpu, spills, whole_numbers

import jax_ext
from jax_ext import _collective, _lowering, _native


def line(size=4):
    return Mesh(jax.devices("cpu")[:size], "x")


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_on_cpu_devices(case):
    case(line())


@pytest.mark.parametrize("case", cases.MAIN_CASES, ids=lambda case: case.__name__)
def test_one_rank(platform, default_device, case):
    case(Mesh([default_device], "x"))


def main_cases():
    run_cases([*cases.MAIN_CASES, cases.ragged_gradients_add_rows_that_were_sent_twice])


def test_two_cpu_processes(run_ranks):
    assert all("sent_twice" in log for log in run_ranks(main_cases, 2))


def large_buffers_are_not_staged(mesh):
    def body(x, w, slices):
        y, _ = norm(jnp.sin(scatter(gather(jnp.sin(x), w), w)), x, w[0])
        return jnp.sin(send(y, jnp.cos(x), *slices))

    run = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x")))
    arrays = np.ones((2048, 1024), BF16), np.ones((1024, 1024), BF16), [np.ones(mesh.size, int)] * 4
    text = run.lower(*arrays).compile().as_text()
    assert text.count("custom-call(") == 4
    assert not re.findall(r"bf16\[\d+,[\d,]+\]\S* copy(?:-start)?\(.{80}", text)


def replays(mesh):
    def body(x, w, output, *slices):
        return scatter(gather(x, w), w), norm(x, x, w[0])[1], send(x, output, *slices)

    run, before = per_rank(mesh, body, compiler_options=IN_GRAPHS), _native.counters()
    for seed in range(10):
        slices, _ = random_slices(seed, mesh.size, 2, 16)
        shapes = [(16, 16), (16, 16), (16 * mesh.size, 16)]
        x, w, output = (whole_numbers(seed + len(s), (mesh.size, *s), limit=1) for s in shapes)
        products = cases.expect_scattered(cases.expect_gathered(x, w), w)
        want = products, x.sum(0) + x, expect_sent(x, output, *slices)
        assert_shards(run(x, w, output, *slices), want)
    assert _native.counters()["captured_calls"] > before["captured_calls"]


def all_cases():
    run_cases([*cases.CASES, *cases.KERNEL_CASES, replays, large_buffers_are_not_staged])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "body"), [(2, all_cases), (3, main_cases), (4, all_cases), (8, main_cases)]
)
def test_gpu_processes(run_ranks, ranks, body):
    for log in run_ranks(body, ranks):
        assert "sent_twice" in log and "separate operations" not in log and "host API" not in log


def separate_hosts():
    os.environ["NCCL_HOSTID"] = f"host{jax.process_index()}"
    main_cases()
    run_cases([cases.bad_slices_fail_on_every_rank, cases.product_derivatives_equal_those_of_lax])
    assert _native.counters()["host_calls"] and not _native.counters()["device_calls"]


@pytest.mark.gpu
def test_across_hosts(run_ranks):
    assert all("uses separate operations" in log for log in run_ranks(separate_hosts, 2))


def one_rank_skips_the_product():
    def body(x):
        return lax.cond(lax.axis_index("x") < x[0, 0], lambda: gather(x, x)[:8], lambda: x)

    run = per_rank(world(), body)
    jax.block_until_ready(run(np.full((2, 8, 8), 2, BF16)))
    os.environ["JAX_EXT_TIMEOUT_S"] = "1"
    jax.block_until_ready(run(np.ones((2, 8, 8), BF16)))


@pytest.mark.gpu
def test_survivor_names_the_product(run_ranks):
    log = run_ranks(one_rank_skips_the_product, 2, deadline_s=90, expect_failure=True)[0]
    assert "'jax_ext_all_gather_matmul' on rank 0, GPU 0: rank 1 did not arrive" in log, log


def test_bad_slices_on_cpu_devices():
    cases.bad_slices_fail_on_every_rank(line())
    for vector, entry, words in cases.BAD_SLICES:
        with pytest.raises(Exception, match=words):
            run = jax.vmap(send, axis_name="x")
            jax.block_until_ready(run(*cases.send_bad_slices(3, vector, entry)))


def bad_slices_reach_the_kernel():
    vector, entry, words = cases.BAD_SLICES[int(os.environ["CASE"])]
    mesh, last = world(), jax.device_count() - 1
    arrays = cases.send_bad_slices(mesh.size, vector, entry, per_peer=600)
    if on_all := vector == 3:  # In different blocks, each of which hears of the other's fault.
        arrays[-1][0, 0] = entry
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(per_rank(mesh, send)(*arrays))
    if on_all:
        last = jax.process_index()
    elif jax.process_index() < jax.process_count() - 1:
        last, words = jax.process_index(), f"rank {last} found a fault"
    assert re.search(f"'jax_ext_ragged_all_to_all' on rank {last}, .*{words}", str(caught.value))
    os._exit(0)  # The GPU's context has ended.


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["1", "7", "8"])
def test_kernel_refuses_bad_slices(run_ranks, case):
    run_ranks(bad_slices_reach_the_kernel, 2, environment={"CASE": case})


@pytest.mark.several_gpus
def test_kernel_refuses_bad_slices_in_one_process(run_alone):
    run_alone(bad_slices_reach_the_kernel, CASE="7")


@pytest.mark.parametrize("seed", range(8))
def test_random_slices(seed):
    random = np.random.default_rng(seed)
    size, sent = int(random.integers(2, 5)), int(random.integers(4, 40))
    slices, rows = random_slices(seed, size, random.integers(1, 4), sent, bool(seed % 2))
    operand, output = (whole_numbers(n, (size, n, 3), np.float32, 99) for n in (sent, rows))

    def body(operand, output, *slices):
        y, backward = jax.vjp(lambda x: send(x, output, *slices), operand)
        return y, backward(output)[0]

    want = expect_sent(operand, output, *slices), expect_fetched(output, sent, *slices)
    assert_shards(per_rank(line(size), body)(operand, output, *slices), want)
    assert_equal(jax.jit(jax.vmap(body, axis_name="x"))(operand, output, *slices), want)


PAIRS = {
    "gather": (gather, plain_gather, [(3, 8), (8, 5)]),
    "scatter": (scatter, plain_scatter, [(4, 8), (8, 5)]),
    "norm": (norm, plain_norm, [(3, 8), (3, 8), (8,)]),
}


def transformed(function, *arrays):
    def loss(*arrays):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*arrays)))

    each = range(len(arrays))
    first = jax.grad(jax.checkpoint(loss), tuple(each))
    second = jax.grad(lambda *xs: sum(jnp.square(g).sum() for g in first(*xs)), tuple(each))

    def with_one(at):
        return lambda x: function(*arrays[:at], x, *arrays[at + 1 :])

    return [
        [jax.grad(loss, at)(*arrays) for at in each],
        [jax.jvp(with_one(at), [arrays[at]], [arrays[at]])[1] for at in each],
        second(*arrays),
        jax.jvp(first, arrays, arrays),
    ]


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", PAIRS)
def test_derivatives_of_any_order_and_argument(name, check_vma):
    *functions, shapes = PAIRS[name]
    arrays = [whole_numbers(at, (4, *shape), np.float32) / 8 for at, shape in enumerate(shapes)]
    got, want = (
        jax.block_until_ready(
            per_rank(line(), functools.partial(transformed, f), check_vma=check_vma)(*arrays)
        )
        for f in functions
    )
    cases.assert_close(got, want, 1e-4)


@pytest.mark.parametrize("name", PAIRS)
def test_invariant_operands_have_the_types_and_gradients_of_lax(name):
    *functions, shapes = PAIRS[name]
    x, *others = (whole_numbers(at, s, np.float32) / 8 for at, s in enumerate(shapes))

    def run(function):
        def body(x, *others):
            types.append([jax.typeof(y) for y in jax.tree.leaves(function(x, *others))])
            return lax.psum(jnp.sin(jax.tree.leaves(function(x, *others))[0]).sum(), "x")

        mapped = jax.shard_map(
            body, mesh=line(), in_specs=(P("x"), *[P()] * len(others)), out_specs=P()
        )
        whole = np.concatenate([x, -x, 2 * x, x + 1])
        return jax.block_until_ready(jax.jit(jax.grad(mapped, range(len(shapes))))(whole, *others))

    types = []
    cases.assert_close(*map(run, functions), 1e-4)
    assert types[0] == types[1]


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_linear_transposes(name):
    def body(function, x, w):
        g = function(x, w)
        return [
            jax.linear_transpose(lambda x: function(x, w), x)(g),
            jax.linear_transpose(lambda w: function(x, w), w)(g),
        ]

    *functions, shapes = PAIRS[name]
    arrays = [whole_numbers(at, (4, *shape), np.float32) for at, shape in enumerate(shapes)]
    got, want = (
        jax.block_until_ready(per_rank(line(), functools.partial(body, f))(*arrays))
        for f in functions
    )
    assert_equal(got, want)


@pytest.mark.parametrize("name", PAIRS)
def test_vmap_of_each_argument_and_as_the_axis(name):
    ours, plain, shapes = PAIRS[name]
    arrays = [whole_numbers(at, (4, *shape), np.float32) for at, shape in enumerate(shapes)]

    def body(function, over, *arrays):
        def one(at):
            both = jnp.stack([arrays[at], 2 * arrays[at]])
            return over(lambda x: function(*arrays[:at], x, *arrays[at + 1 :]), both)

        return [one(at) for at in range(len(arrays))]

    got = per_rank(line(), functools.partial(body, ours, lambda f, x: jax.vmap(f)(x)))(*arrays)
    jax.block_until_ready(got)
    cases.assert_close(
        got, per_rank(line(), functools.partial(body, plain, lax.map))(*arrays), 1e-5
    )
    cases.assert_close(*(jax.vmap(f, axis_name="x")(*arrays) for f in (ours, plain)), 1e-5)


def test_vmap_over_a_mesh_axis_of_the_weight_alone():
    def run(function):
        def body(x, weights):
            each = jax.vmap(lambda w: function(x, x, w), spmd_axis_name="y")
            return lax.psum(sum(jnp.sin(y).sum() for y in each(weights)), ("x", "y"))

        mesh = Mesh(line().devices.reshape(2, 2), ("x", "y"))
        loss = jax.shard_map(body, mesh=mesh, in_specs=(P("x"), P("y")), out_specs=P())
        x = whole_numbers(0, (4, 8), np.float32)
        return jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1)))(x, x))

    cases.assert_close(run(norm), run(plain_norm), 1e-4)


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradients = per_rank(line(), training_step)(*[np.ones((4, 8, 8), BF16)] * 2)
        assert [g.dtype for g in gradients] == [BF16] * 2


def test_prng_keys_and_weak_types_reach_the_kernels():
    def body(x):
        normed, _ = norm(jnp.full(x.shape, 1.0), x, x[0])
        assert normed.dtype == BF16
        keys = jax.random.split(jax.random.key(0), 8)
        return normed, jax.random.key_data(send(keys, keys, *[INDICES] * 4))

    assert kernels_in(lowered(body, line(), (8, 8))) == ["psum_rms_norm", "ragged_all_to_all"]


def test_empty_arrays():
    def body(x):
        none, zeros = x[:0], np.zeros(4, int)
        results = [
            *(f(a, b) for f in (gather, scatter) for a, b in [(none, x), (x[:, :0], none)]),
            *norm(none, none, x[0]),
            send(none, 0 * x, *[zeros] * 4),
            jax.grad(lambda x: send(x, none, *[zeros] * 4).sum())(x),
        ]
        assert [len(y) for y in results] == [0, 16, 0, 1, 0, 0, 4, 4]
        return [jnp.abs(y).sum() for y in results]

    assert_shards(per_rank(line(), body)(np.ones((4, 4, 4), "f")), [np.float32(0)] * 8)


def test_eager_shard_map():
    x = whole_numbers(0, (8, 2), np.float32)
    run = jax.shard_map(lambda x: gather(x, x), mesh=line(), in_specs=P("x"), out_specs=P("x"))
    assert_equal(run(x), np.concatenate(x @ x.reshape(4, 2, 2)))


INDICES = np.zeros(4, np.int32)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: gather(x, x[:3]), TypeError, r"all_gather_matmul's x has shape \(8, 8\) and w"),
        (lambda x: gather(x[0], x), TypeError, r"must be \(M, ..., K\) and \(K, N\)"),
        (lambda x: gather(x, [1]), TypeError, "w is a list"),
        (lambda x: gather(x, x, "y"), NameError, "unbound axis name"),
        (lambda x: scatter(x[:6], x), ValueError, "split over 4 ranks; pad it"),
        (lambda x: norm(x, x[0], x[0]), TypeError, r"\(8, 8\), \(8,\) and \(8,\), but"),
        (lambda x: norm(x, x, x), TypeError, r"must be \(..., H\), the same, and \(H,\)"),
        (lambda x: norm(x, x, INDICES), TypeError, "weight is int32; pass floats"),
        (lambda x: jax_ext.psum_rms_norm(x, x, x[0], "x", eps=x[0, 0]), TypeError, "eps is"),
        (lambda x: jax_ext.psum_rms_norm(x, x, x[0], "x", eps=-1), ValueError, "eps is -1"),
        (lambda x: send(x, x[:, :4], *[INDICES] * 4), TypeError, "make their rows alike"),
        (lambda x: send(x, x > 0, *[INDICES] * 4), TypeError, "output is bool; convert"),
        (lambda x: send(x, x, x[0], *[INDICES] * 3), TypeError, "input_offsets is bfloat16"),
        (
            lambda x: send(x, x, INDICES, INDICES, INDICES[:2], INDICES),
            TypeError,
            "output_offsets has shape",
        ),
        (lambda x: send(x, x, *[INDICES[:3]] * 4), TypeError, "each of the 4 ranks"),
        (jax.vmap(lambda x: norm(x, x, x), axis_name="x"), ValueError, "a mesh axis and a vmap"),
    ],
)
def test_bad_calls(body, error, message):
    with pytest.raises(error, match=message):
        per_rank(line(), body)(np.ones((4, 8, 8), BF16))


def training_step(x, w, axes="x"):
    def loss(x, w):
        indices = jnp.zeros(lax.axis_size(axes), np.int32)
        y, _ = norm(scatter(gather(x, w, axes), w, axes), x, w[0], axes)
        return send(y, jnp.zeros_like(y), *[indices] * 4, axes).sum()

    return jax.value_and_grad(loss, (0, 1))(x, w)[1]


def kernels_in(text):
    return sorted(re.findall(r'name = "jax_ext_(\w+)"', text))


def lowered(body, mesh, *shapes, dtype=BF16):
    whole = jax.NamedSharding(mesh, P())
    arrays = [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape in shapes]
    run = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return lower_for_gpu(run, *arrays)


@pytest.mark.parametrize("function", [gather, scatter])
def test_gradients_move_each_array_once(function):
    def body(x, w):
        y, backward = jax.vjp(function, x, w)
        return backward(y)

    want = ["all_gather_matmul", "matmul", "matmul_psum_scatter"]
    assert kernels_in(lowered(body, line(), (64, 64), (64, 64))) == want


def test_a_training_step_uses_our_kernels_alone():
    text = lowered(training_step, line(), (64, 64), (64, 64))
    assert not re.search(r"stablehlo\.(all_|reduce_scatter|dot)", text)
    assert {"psum_rms_norm", "ragged_all_to_all_transpose"} < set(kernels_in(text))


def test_groups_that_span_hosts_use_the_composition(monkeypatch, lenient):
    monkeypatch.setenv("JAX_EXT_STRICT", "1")
    monkeypatch.setattr(_collective, "_host_of", lambda device: device.id // 2)
    mesh = Mesh(line().devices.reshape(2, 2), ("across", "within"))
    within, across = (functools.partial(training_step, axes=axis) for axis in ("within", "across"))
    assert "all_gather_matmul" in kernels_in(lowered(within, mesh, (8, 8), (8, 8)))
    for body, where, reason in [(across, mesh, "group"), (within, mesh.abstract_mesh, "job")]:
        with pytest.warns(RuntimeWarning, match=f"separate operations: the {reason} spans hosts"):
            text = lowered(body, where, (8, 8), (8, 8))
        assert set(kernels_in(text)) == {"all_gather", "matmul", "psum", "psum_scatter"}
        assert "stablehlo.all_to_all" in text


@pytest.mark.parametrize(
    ("body", "shape", "dtype", "reason"),
    [
        (lambda x: gather(x, x), (8, 8), np.float32, "all_gather_matmul .* not float32"),
        (lambda x: norm(x, x, x), (40_000,), BF16, "rows of up to 32768 bfloat16"),
        (lambda x: send(x, x, *[INDICES] * 4), (8, 3), jnp.int4, "rows of whole bytes"),
    ],
)
def test_strict_refuses_what_no_kernel_takes(body, shape, dtype, reason):
    with pytest.raises(RuntimeError, match=reason):
        lowered(body, line(), shape, dtype=dtype)


@pytest.fixture
def plans(monkeypatch):
    """The plans of the kernels that get lowered."""
    found, lower = [], _lowering.lower
    monkeypatch.setattr(_lowering, "lower", lambda *given: found.append(given[2]) or lower(*given))
    return found


@pytest.mark.parametrize("budget", [1, 7])
def test_every_kernel_keeps_to_its_budget(plans, budget):
    with jax_ext.collective_tuning(max_multiprocessors=budget):
        lowered(training_step, line(), (2048, 2048), (2048, 2048))
    grids = [plan.grid[0] for plan in plans if plan.team]
    assert len(grids) >= 6 and max(grids) <= budget


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_products_keep_the_tensor_cores_busy(plans, ranks):
    mesh = AbstractMesh((ranks,), ("x",))
    lowered(lambda x, w: scatter(gather(x, w), w), mesh, (1024, 8192), (8192, 8192))
    assert len(plans) == 2
    for code in (disassemble(_lowering.build(plan).cubin) for plan in plans):
        # ptxas waits after every wgmma if it cannot overlap them.
        assert 0 < 4 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA") and not spills(code)


@pytest.mark.parametrize(("ranks", "rows"), [(2, 128), (3, 1), (8, 32), (8, 128)])
def test_norm_keeps_to_registers(plans, ranks, rows):
    lowered(norm, AbstractMesh((ranks,), ("x",)), (rows, 8192), (rows, 8192), (8192,))
    (plan,) = plans
    assert not spills(disassemble(_lowering.build(plan).cubin))
