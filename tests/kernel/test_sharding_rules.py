"""A user's kernel with a sharding rule: on Auto and Explicit meshes, and under vmap."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import norm as user
from support.arrays import assert_equal, small_operands
from support.kernels import SAXPY, lower_for_gpu, saxpy
from support.mesh import assert_shards, sharded
from support.norm import norm

import jax_ext
from jax_ext import Buffer, Launch
from jax_ext._dispatch.sharding import auto

X, W = small_operands((16, 8, 64), 64, dtype=np.float32)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
# Source that does not compile would be tried anew for every way to split the operands.
STAND_IN = "__global__ void k() {}"


@pytest.fixture(autouse=True)
def partition_as_gpus_do(monkeypatch):
    monkeypatch.setattr(auto, "PLATFORMS", ("cpu", "cuda"))
    yield
    jax.clear_caches()


def grid(kind, devices):
    shape = (2, len(devices) // 2) if len(devices) > 1 else (1, 1)
    return jax.make_mesh(shape, ("x", "y"), (kind, kind), devices=devices)


def on_mesh(function, mesh, arrays, specs):
    """The results, and the collectives that they took."""
    operands = [sharded(mesh, x, spec) for x, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*operands).compile()
    text = compiled.as_text()
    assert ("jax_ext_launch" in text) == (mesh.devices.flat[0].platform == "gpu")
    moves = re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text)
    return compiled(*operands), set(moves)


def on_cpu(function, *arrays):
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.tree.map(np.asarray, function(*arrays))


@KINDS
@pytest.mark.parametrize("spec", [P(("x", "y")), P("y", "x"), P(None, "x")], ids=str)
def test_rows_stay_where_they_are(mesh_platform, kind, spec):
    mesh = grid(kind, jax.devices(mesh_platform))
    results, moves = on_mesh(norm, mesh, [X, W], [spec, P()])
    assert_shards(results, on_cpu(user.reference, X, W))
    assert not moves and results[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 3)


@KINDS
@pytest.mark.parametrize("gradient", ["backward kernel", "reference"])
def test_a_gradient_takes_one_sum(mesh_platform, kind, gradient):
    function = user.define(gradient=gradient) if gradient == "reference" else norm
    mesh = grid(kind, jax.devices(mesh_platform))
    results, moves = on_mesh(user.with_gradients(function), mesh, [X, W], [P("x", "y"), P()])
    assert_shards(results, on_cpu(user.with_gradients(user.reference), X, W))
    assert moves == ({"all-reduce"} if mesh.size > 1 else set())


@KINDS
def test_a_dimension_that_the_reference_sums_stays_whole(mesh_platform, kind):
    function = user.define(
        lambda x, w: replace(both := user.launch(x, w), outputs=both.outputs[0]),
        reference=lambda x, w: user.reference(x, w)[0],
        sharding="b d, d -> b d",
        gradient=None,
    )
    mesh = grid(kind, jax.devices(mesh_platform))
    result, _ = on_mesh(function, mesh, [X[0], W], [P("y", "x"), P("x")])
    assert_shards(result, on_cpu(user.reference, X[0], W)[0])


@KINDS
def test_a_dimension_that_it_does_not_sum_is_split(mesh_platform, kind):
    reference = saxpy._definition.reference
    function = jax_ext.kernel(SAXPY, reference=reference, sharding="b d, b d -> b d")(
        saxpy.__wrapped__
    )
    mesh = grid(kind, jax.devices(mesh_platform))
    result, moves = on_mesh(function, mesh, [X[0], X[1]], [P("y", "x")] * 2)
    assert_shards(result, 2 * X[0] + X[1])
    assert not moves


def any_rule(rule, reference):
    """For the CPU, where only the shapes of its launch matter."""

    def describe(*operands):
        shapes = jax.eval_shape(
            reference, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        )
        outputs = jax.tree.map(lambda x: Buffer(x.shape, x.dtype), shapes)
        return Launch(args=jax.tree.leaves(outputs), outputs=outputs, grid=1, block=1)

    return jax_ext.kernel(STAND_IN, name="k", reference=reference, sharding=rule)(describe)


def grouped_heads(q, k):
    return q * jnp.repeat(k, q.shape[1] // k.shape[1], 1)


RULES = [
    ("m k, k n -> m n +k", [(8, 12), (12, 4)], lambda a, b: a @ b),
    ("m k, k n -> m n", [(8, 12), (12, 4)], lambda a, b: (a[..., None] * b).max(1)),
    ("b d -> b, d +b,  +b +d", [(8, 4)], lambda x: (x.max(1), x.sum(0), x.sum())),
    ("b _ -> b _", [(4, 8)], lambda x: jnp.roll(x, 1, 1)),
    ("b heads, b heads -> b heads", [(6, 8), (6, 2)], grouped_heads),
    ("b d, b d -> b d", [(8, 4), (1, 4)], lambda x, y: x - y),
    ("rows, -> rows bins", [(12,), ()], lambda x, y: x[:, None] * jnp.arange(4) + y),
    ("n n -> n", [(4, 4)], jnp.diag),
    ("... t -> ... t", [(4, 4, 8)], lambda x: x.cumsum(-1)),
    ("b h w c -> b h w c", [(2, 8, 8, 16)], lambda x: x - x.sum((1, 2, 3), keepdims=True)),
    ("b t -> b t", [(4, 8)], lambda x: lax.associative_scan(jnp.add, x, axis=1)),
    ("t b -> t b", [(8, 4)], lambda x: lax.scan(lambda c, y: (c + y,) * 2, 0 * x.sum(0), x)[1]),
    ("b s -> b s", [(4, 8)], lambda x: jnp.pad(x, [(0, 0), (1, 0)])[:, :-1]),
    ("b n -> b n", [(4, 8)], lambda x: x - x.reshape(-1, 8).max(1)[:, None]),
]


@KINDS
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("rule", "shapes", "reference"), RULES, ids=[x[0] for x in RULES])
def test_any_shardings_give_the_result(rule, shapes, reference, seed, kind):
    random = np.random.default_rng(seed)

    def spec(shape):
        axes = [[] for _ in shape]
        for axis in random.permutation(["x", "y"]).tolist():
            dim = random.integers(len(shape) + 1)
            if dim < len(shape) and shape[dim] % (2 << len(axes[dim])) == 0:
                axes[dim].append(axis)
        return P(*(tuple(x) or None for x in axes))

    arrays = small_operands(*shapes, dtype=np.float32)
    mesh = grid(kind, jax.devices("cpu"))
    # The reference stands in for the kernel on each shard, and knows nothing of the mesh.
    results, _ = on_mesh(any_rule(rule, reference), mesh, arrays, map(spec, shapes))
    assert_shards(results, on_cpu(reference, *arrays))


@KINDS
def test_an_in_outs_first_value_counts_once(kind):
    @jax_ext.kernel(
        STAND_IN, name="k", reference=lambda x, total: total + x.sum(0), sharding="b d, d -> d +b"
    )
    def accumulate(x, total):
        return Launch(args=[x, total], outputs=total, grid=1, block=1)

    result, _ = on_mesh(accumulate, grid(kind, jax.devices("cpu")), [X[0], W + 9], [P("x"), P()])
    assert_shards(result, W + 9 + X[0].sum(0))


def test_a_launch_has_the_values_of_its_call(plans):
    def twice(x, transform):
        for scale in (2, 3):
            function = jax_ext.kernel(SAXPY, name="saxpy", sharding="..., ... -> ...")(
                lambda x, y: saxpy.__wrapped__(x, y, scale=scale)  # noqa: B023
            )
            x = transform(function)(x, x)
        return x

    lower_for_gpu(lambda x: twice(x, lambda f: f), X)
    assert [plan.arguments[3].data[0] for plan in plans] == [2, 3]
    with pytest.raises(RuntimeError, match="a value that it reads has changed"):
        lower_for_gpu(lambda x: twice(x, jax.vmap), X)


def launches(function, *arrays):
    text = lower_for_gpu(function, *arrays)
    return "a loop" if "stablehlo.while" in text else text.count("@jax_ext_launch")


BY_ROWS = user.define(sharding=lambda x, w: "b d, d -> b d, b", gradient=None)


@pytest.mark.parametrize(
    ("transform", "arrays", "count"),
    [
        (lambda f: jax.vmap(f, (0, None)), [X, W], 1),
        (lambda f: jax.vmap(f, (1, None), 1), [X, W], 1),
        (lambda f: jax.vmap(jax.vmap(f, (0, None)), (1, None)), [X.reshape(4, 4, 8, 64), W], 1),
        (lambda f: jax.vmap(f), [X, X[:, 0]], "a loop"),
        (lambda f: jax.vmap(jax.vmap(f, (0, None)), (None, 0)), [X, X[:2, 0]], "a loop"),
    ],
)
@pytest.mark.parametrize("function", [norm, BY_ROWS], ids=["leading", "rows"])
def test_vmap(platform, function, transform, arrays, count):
    assert launches(transform(function), *arrays) == count
    assert_equal(transform(function)(*arrays), on_cpu(transform(user.reference), *arrays))


def test_a_batch_too_large_for_one_grid_is_a_loop():
    tall = user.define(lambda x, w: replace(user.launch(x, w), grid=(1, x.size // w.size)))
    shapes = [jax.ShapeDtypeStruct((count, 4096, 64), np.float32) for count in (8, 32)]
    assert [launches(jax.vmap(tall, (0, None)), x, W) for x in shapes] == [1, "a loop"]


@pytest.mark.parametrize("rule", ["... d, ... d -> ... d", "d, d -> d"])
def test_vmap_repeats_an_operand_that_it_does_not_map(rule):
    function = any_rule(rule, lambda x, y: x - y)
    both = jax.vmap(jax.vmap(function, (0, None)), (None, 0))
    assert "while" not in jax.jit(both).lower(X[0], X[:, 0]).as_text()
    assert_equal(both(X[0], X[:, 0]), X[0] - X[:, :1])


@KINDS
def test_vmap_over_a_sharded_dimension(mesh_platform, kind):
    mesh = grid(kind, jax.devices(mesh_platform))
    results, moves = on_mesh(jax.vmap(BY_ROWS, (0, None)), mesh, [X, W], [P("y", "x"), P()])
    assert_shards(results, on_cpu(user.reference, X, W))
    assert not moves


def test_inside_shard_map(mesh_platform):
    mesh = jax.sharding.Mesh(jax.devices(mesh_platform), "x")
    mapped = jax.shard_map(norm, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    want = on_cpu(user.with_gradients(user.reference), X, W)
    assert_shards(jax.jit(user.with_gradients(mapped))(sharded(mesh, X), W), want)


def test_empty_arrays(platform):
    assert_equal(user.with_gradients(norm)(X[:0], W), ((X[:0], X[:0, :, 0]), (X[:0], 0 * W)))


def test_an_edit_changes_the_program_that_the_persistent_cache_sees(tmp_path):
    def program(rows=0, value=1):
        def describe(x, w):
            return user.launch(x, w, block=64 if x.shape[0] == rows else 32)

        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        function = user.define(
            describe, f'#include "value.h"\n{user.SOURCE}', include_dirs=[tmp_path]
        )
        mesh = grid(AxisType.Auto, jax.devices("cpu"))
        return lower_for_gpu(function, sharded(mesh, X), W)

    assert "jax_ext_partitioned" in program()
    assert program() == program() and len({program(), program(rows=8), program(value=2)}) == 3


def test_explain_shows_the_kernel_on_its_shard():
    x = sharded(grid(AxisType.Explicit, jax.devices("cpu")), X, P(("x", "y")))
    (call,) = jax_ext.explain(norm, x, W)
    assert (call.operation, call.kernels[0].grid) == ("kernel 'center'", (32, 1, 1))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("b d, d", 'one "->"'),
        ("b d; d -> b d", '"b d; d" is no array'),
        ("b ..., d -> b d, b", "is no array"),
        ("b d +d, d -> b d, b", "is no array"),
        ("b d -> b d, b", "lists 1 operands, but the call has 2"),
        ("bd, d -> bd, b", "names 1 dimensions of operand 0, which has 2; .*spaces"),
        ("... d, ... d -> ... d, ...", "equally many dimensions"),
        ("b d, d -> b d", r"ranks \[2\], but the kernel's have \[2, 1\]"),
        ("b d, b -> b d, b", r"b has the sizes \[6, 64\]"),
        ("b d, d -> b d +d, b", r"\+d must name"),
        ("b d, d -> b d, b +k", r"\+k must name"),
    ],
)
def test_bad_rules(rule, message):
    with pytest.raises(ValueError, match=f"sharding .*{message}"):
        user.define(sharding=rule)(X[0, :6], W)


@KINDS
def test_outputs_that_do_not_follow_the_shards_are_refused(kind):
    function = any_rule("b d -> b", lambda x: jnp.zeros(8))
    with pytest.raises(Exception, match=r"kernel 'k'.*shard.*write _"):
        on_mesh(function, grid(kind, jax.devices("cpu")), [X[0]], [P("x")])


def test_without_a_rule_an_explicit_mesh_asks_for_one():
    x = sharded(grid(AxisType.Explicit, jax.devices("cpu")), X)
    with pytest.raises(ValueError, match="give it a sharding rule"):
        saxpy(x, x)
