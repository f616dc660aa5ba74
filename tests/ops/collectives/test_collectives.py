"""The built-in collectives' rules and lowering, in one process."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, Mesh
from support.arrays import assert_equal, whole_numbers
from support.kernels import lower_for_gpu
from support.mesh import assert_shards, line, per_rank, sum_over_x

import jax_ext
from jax_ext import collective_tuning, psum
from jax_ext._base import compat
from jax_ext._dispatch import topology
from jax_ext._testing.check import ring
from ops.collectives.cases import CASES, simulated, whole_family

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def over_x(body, out_specs=None, **options):
    return jax.shard_map(body, mesh=line(), in_specs=P("x"), out_specs=out_specs or P(), **options)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_cpu_devices(case):
    case(line())


@pytest.mark.parametrize("size", [1, 3])
def test_other_group_sizes(size):
    CASES[0](Mesh(line().devices[:size], "x"))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_axes(seed):
    random = np.random.default_rng(seed)
    shape, tiled = random.integers(1, 4, random.integers(1, 5)), bool(seed % 2)
    split, concat = map(int, random.integers(-len(shape), len(shape), 2))
    shape[split] = 4 * shape[split] if tiled else 4

    def body(ops, x):
        return [
            ops.all_gather(x, "x", axis=concat, tiled=tiled),
            ops.psum_scatter(x, "x", scatter_dimension=split, tiled=tiled),
            ops.all_to_all(x, "x", split, concat, tiled=tiled),
        ]

    x = whole_numbers(seed, (4, *shape), np.float32, 99)
    got, want = (
        jax.block_until_ready(per_rank(line(), functools.partial(body, ops))(x))
        for ops in (jax_ext, lax)
    )
    assert_equal(got, want)


def test_results_have_the_types_of_lax():
    def types(ops, x):
        results = [
            whole_family(ops, x[0].reshape(4, 2)),
            [reduce(x, "x") for reduce in (ops.pmean, ops.pmax, ops.pmin)],
            [ops.all_gather(x, "x", to=to) for to in ("invarying", "reduced")],
            [ops.pmax(2, "x"), ops.all_gather(2, "x"), ops.pmean(x > 0, "x"), ops.pmax(x > 0, "x")],
            ops.psum(lax.pcast(x, "x", to="unreduced"), "x"),
        ]
        return [(y.shape, y.dtype, y.mat) for y in map(jax.typeof, jax.tree.leaves(results))]

    def body(x):
        assert types(jax_ext, x) == types(lax, x)
        return psum(x, "x")

    jax.eval_shape(over_x(body), X)


def test_prng_keys_move():
    def body(seed):
        keys = jax_ext.all_gather(jax.random.key(seed), "x", axis=-1)
        return jax.random.key_data(jax_ext.ppermute(keys, "x", ring(4)))

    want = jax.random.key_data(jax.vmap(jax.random.key)(np.arange(4)))
    assert_shards(per_rank(line(), body)(np.arange(4, dtype=np.int32)), want)


def test_groups_of_different_sizes():
    run = over_x(
        lambda x: psum(x, "x", axis_index_groups=[[0], [1, 2, 3]]), P("x"), check_vma=False
    )
    assert_equal(jax.jit(run)(X), np.stack([X[0], *[X[1:].sum(0)] * 3]))


def test_explicit_axis_of_a_partly_manual_mesh():
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=line().devices)
    gather = jax.shard_map(
        lambda x: jax_ext.all_gather(x, "x"), in_specs=P("x"), out_specs=P("x"), axis_names={"x"}
    )
    with jax.set_mesh(mesh):
        got = jax.jit(gather)(jax.device_put(X, P("x", "y")))
    assert_equal(got, np.tile(X.reshape(2, 2, 8), (2, 1, 1)))


def test_eager_shard_map():
    assert_equal(over_x(sum_over_x)(X), X.sum(0, keepdims=True))
    assert_equal(over_x(lambda x: jax_ext.all_gather(x, "x", tiled=True, to="invarying"))(X), X)


def test_constants_and_invariant_operands():
    def body(x):
        assert psum(1, "x") == lax.psum(1, "x") == 4
        assert not jax.typeof(psum(x, "x")).mat.varying
        return psum(psum(x, "x"), "x")

    assert_equal(jax.jit(over_x(body))(X), 4 * X.sum(0, keepdims=True))


def test_vmap_axis_without_a_mesh():
    x = whole_numbers(0, (4, 4, 3), np.float32)
    got = jax.vmap(functools.partial(whole_family, jax_ext), axis_name="x")(x)
    assert_equal(got, simulated(whole_family, x))


def test_vmap_axis_that_hides_a_mesh_axis():
    summed = jax.vmap(sum_over_x, axis_name="x")
    with pytest.raises(ValueError, match="names a mesh axis and a vmap"):
        jax.eval_shape(over_x(summed, check_vma=False), X)


def test_vmap_axis_beside_a_mesh_axis():
    summed = jax.vmap(lambda x: psum(x, ("v", "x")), 1, None, axis_name="v")
    assert_equal(jax.jit(over_x(summed, check_vma=False))(X), X.sum()[None])


@pytest.mark.parametrize("name", ["psum", "all_gather", "psum_scatter", "all_to_all", "ppermute"])
def test_linear_transpose(name):
    def transposed(ops):
        run = over_x(lambda x: whole_family(ops, x.reshape(4, 2))[name], P("x"))
        cotangent = whole_numbers(0, jax.eval_shape(run, X).shape, np.float32)
        return jax.block_until_ready(jax.linear_transpose(run, X)(cotangent))

    assert_equal(transposed(jax_ext), transposed(lax))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: jax_ext.all_gather(x, "x", axis=3), ValueError, "axis is 3, but there are 3"),
        (lambda x: jax_ext.all_gather(x, "x", to="all"), ValueError, "to is 'all'"),
        (lambda x: jax_ext.psum_scatter(x, "x"), ValueError, "scatter_dimension is 0.*4 ranks"),
        (lambda x: jax_ext.all_to_all(x, "x", 0, 0, tiled=True), ValueError, "a multiple of"),
        (lambda x: jax_ext.all_to_all(x, "x", 1, 2, tiled=True), ValueError, "concat_axis is 2"),
        (lambda x: jax_ext.ppermute(x, "x", [(0, 4)]), ValueError, "below the axis's size, 4"),
        (lambda x: jax_ext.ppermute(x, "x", [(0, 1), (2, 1)]), ValueError, "at most once"),
        (
            lambda x: jax_ext.ppermute(x, "x", zip([0], [1], strict=True)),
            TypeError,
            "list of pairs",
        ),
        (
            lambda x: jax_ext.all_gather(x, "x", axis_index_groups=[[0], [1, 2, 3]]),
            ValueError,
            "use equal sizes",
        ),
        (
            lambda x: jax.linear_transpose(lambda x: jax_ext.pmin(x, "x"), x)(np.ones((1, 8), "f")),
            NotImplementedError,
            "pmin has no derivative",
        ),
        (jax.grad(lambda x: jax_ext.pmax(x, "x").sum()), NotImplementedError, "stop_gradient"),
    ],
)
def test_bad_calls(body, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(over_x(body, P("x")), X)


@pytest.mark.parametrize(
    ("axes", "groups", "error", "message"),
    [
        ("y", None, NameError, "unbound axis name: y"),
        (("x", "x"), None, ValueError, "name each axis once"),
        ("x", [[0, 1], [1, 2]], ValueError, "each index from 0 to 3"),
        ("x", [[0, 1]], ValueError, "each index from 0 to 3"),
        ("x", [[0, 1], [2, 3]], NotImplementedError, "check_vma=False"),
    ],
)
def test_bad_arguments(axes, groups, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(over_x(lambda x: psum(x, axes, axis_index_groups=groups)), X)


@pytest.mark.parametrize(
    ("axes", "groups"),
    [("a", "0, 2, 1, 3"), ("b", "0, 1, 2, 3"), (("b", "a"), "0, 2, 1, 3")],
)
def test_lowered_call_has_groups_and_collective_memory(axes, groups):
    mesh = Mesh(line().devices.reshape(2, 2), ("a", "b"))
    spec = P("a", "b")
    run = jax.shard_map(lambda x: psum(x, axes), mesh=mesh, in_specs=spec, out_specs=spec)
    assert "memory_spaces" not in lower_for_gpu(run, X)
    with collective_tuning(push_bytes=0):
        text = lower_for_gpu(run, X)
    assert "all_reduce" not in re.sub(r'cubin = "[^"]*"', "", text)
    assert f"groups = dense<[{groups}]>" in text
    assert f"group_size = {2 * len(axes)} " in text
    for side in ("operands", "results"):
        assert f'{side}_memory_spaces = "{{0:{compat.COLLECTIVE_MEMORY_SPACE}}}"' in text


def test_lowered_program_holds_no_path():
    assert ".cuh" not in lower_for_gpu(over_x(sum_over_x), X)


def test_other_dtypes_fall_back(lenient):
    with pytest.warns(RuntimeWarning, match=r"psum uses jax\.lax.*not int8"):
        assert "stablehlo.all_reduce" in lower_for_gpu(over_x(sum_over_x), X.astype(jnp.int8))


@pytest.mark.parametrize(("ranks", "by_gin"), [(16, False), (11, True), (1024, False)])
def test_groups_of_any_size_take_our_kernels(ranks, by_gin):
    mesh = AbstractMesh((ranks,), ("x",))
    x = jax.ShapeDtypeStruct((ranks,), np.float32, sharding=jax.NamedSharding(mesh, P("x")))
    text = lower_for_gpu(jax.shard_map(sum_over_x, mesh=mesh, in_specs=P("x"), out_specs=P()), x)
    assert "stablehlo.all_" not in text and ("jax_ext_network_copy" in text) == by_gin


def test_gradients_use_our_kernels():
    def loss(x):
        return sum(y.sum() for y in whole_family(jax_ext, x.reshape(4, 2) ** 2).values())

    text = lower_for_gpu(over_x(jax.grad(loss), P("x"), check_vma=False), X)
    assert not re.search(r"stablehlo\.(all_|reduce_scatter|collective)", text)
    assert len(set(re.findall(r'name = "jax_ext_(\w+)"', text))) == 5


@pytest.mark.parametrize(
    ("variable", "value", "target"),
    [
        ("NCCL_WIN_ENABLE", "1", "@jax_ext_collective"),
        ("NCCL_WIN_ENABLE", "0", "@jax_ext_uncaptured_collective"),
        ("NCCL_HOSTID", "a", "@jax_ext_uncaptured_collective"),
    ],
)
def test_which_calls_command_buffers_may_hold(monkeypatch, variable, value, target):
    monkeypatch.setenv(variable, value)
    assert target in lower_for_gpu(over_x(lambda x: psum(x, "x")), X)


def test_groups_that_span_hosts_are_foreseen(monkeypatch):
    mesh = Mesh(line().devices.reshape(2, 2), ("across", "within"))
    monkeypatch.setattr(topology, "host_of", lambda device: device.id // 2)
    for axis, target in [("within", "@jax_ext_collective"), ("across", "@jax_ext_uncaptured")]:
        body = functools.partial(psum, axis_name=axis)
        assert target in lower_for_gpu(
            jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P()), X
        )
