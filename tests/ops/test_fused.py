"""The rules and the lowering that the fused operations have in common."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh
from support.arrays import assert_close, assert_equal, whole_numbers
from support.kernels import kernels_in, lowered
from support.mesh import assert_shards, line, per_rank

import jax_ext
from jax_ext._dispatch import topology
from jax_ext._testing.cases.collective_matmul import gather, plain_gather, plain_scatter, scatter
from jax_ext._testing.cases.psum_rms_norm import norm, plain_norm
from jax_ext._testing.cases.ragged_all_to_all import send
from jax_ext._testing.check import BF16
from ops import fused_cases as cases


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_on_cpu_devices(case):
    case(line())


@pytest.mark.parametrize("case", cases.MAIN_CASES, ids=lambda case: case.__name__)
def test_one_rank(platform, default_device, case):
    case(Mesh([default_device], "x"))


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
    assert_close(got, want, 1e-4)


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
    assert_close(*map(run, functions), 1e-4)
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
    assert_close(got, per_rank(line(), functools.partial(body, plain, lax.map))(*arrays), 1e-5)
    assert_close(*(jax.vmap(f, axis_name="x")(*arrays) for f in (ours, plain)), 1e-5)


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
        return send(y, jnp.zeros_like(y), *[indices] * 4, axes=axes).sum()

    return jax.value_and_grad(loss, (0, 1))(x, w)[1]


def test_a_training_step_uses_our_kernels_alone():
    text = lowered(training_step, line(), (64, 64), (64, 64))
    assert not re.search(r"stablehlo\.(all_|reduce_scatter|dot)", text)
    assert {"psum_rms_norm", "ragged_all_to_all_transpose"} < set(kernels_in(text))


def test_groups_that_span_hosts_use_the_composition(monkeypatch, lenient):
    monkeypatch.setenv("JAX_EXT_STRICT", "1")
    monkeypatch.setattr(topology, "host_of", lambda device: device.id // 2)
    mesh = Mesh(line().devices.reshape(2, 2), ("across", "within"))
    within, across = (functools.partial(training_step, axes=axis) for axis in ("within", "across"))
    assert "all_gather_matmul" in kernels_in(lowered(within, mesh, (8, 8), (8, 8)))
    text = lowered(across, mesh, (8, 8), (8, 8))
    assert set(kernels_in(text)) == {"matmul", "network_copy"}
    assert "stablehlo.all_to_all" not in text
    with pytest.warns(RuntimeWarning, match="separate operations: the job spans hosts"):
        text = lowered(within, mesh.abstract_mesh, (8, 8), (8, 8))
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


@pytest.mark.parametrize("budget", [1, 7])
def test_every_kernel_keeps_to_its_budget(plans, budget):
    with jax_ext.collective_tuning(max_multiprocessors=budget):
        lowered(training_step, line(), (2048, 2048), (2048, 2048))
    grids = [plan.grid[0] for plan in plans if plan.team]
    assert len(grids) >= 6 and max(grids) <= budget
