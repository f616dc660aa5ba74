"""ragged_dot's results and rules, on the CPU by lax and on the GPU by the kernels."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support.arrays import assert_equal, poisoned, small_operands, whole_numbers, with_gradients
from support.grouped import random_sizes
from support.kernels import lower_for_gpu

import jax_ext
from jax_ext import fp8, ragged_dot
from jax_ext._testing.cases.ragged_dot import grouped_outer, grouped_product, spans

INT_MAX = 2**31 - 1


def passes(x, w, dy, sizes, offset=None):
    """The result and both gradients, each written over NaN."""

    def run(which, x, w, dy, sizes, offset):
        y, backward = jax.vjp(lambda x, w: ragged_dot(x, w, sizes, group_offset=offset), x, w)
        return (y, *backward(dy))[which]

    return [poisoned(functools.partial(run, i), x, w, dy, sizes, offset) for i in range(3)]


def expected(x, w, dy, sizes, offset=0):
    wide = [
        grouped_product(x, w, sizes, offset),
        grouped_product(dy, w.mT, sizes, offset),
        grouped_outer(x, dy, sizes, len(w), offset),
    ]
    return [result.astype(x.dtype) for result in wide]


def layer(rows, groups, k=24, n=40, dtype=jnp.bfloat16):
    return small_operands((rows, k), (groups, k, n), (rows, n), dtype=dtype)


@pytest.mark.parametrize(
    "sizes",
    [
        [3, 130, 5],  # Boundaries off 16 bytes.
        [8, 0, 8, 0],
        [0, 0, 0],
        [0, 150, 0],
        [150],
    ],
    ids=str,
)
def test_value_and_gradients(platform, sizes):
    arrays = layer(150, len(sizes))
    assert_equal(passes(*arrays, np.int32(sizes)), expected(*arrays, sizes))


@pytest.mark.parametrize("groups", [31, 32, 33, 1024, 1025, 4096])
def test_many_groups(platform, groups):
    arrays = layer(700, groups, 8, 8)
    sizes = random_sizes(np.random.default_rng(groups), 700, groups)
    assert_equal(passes(*arrays, sizes), expected(*arrays, sizes))


@pytest.mark.parametrize(("k", "n"), [(7, 5), (1, 1), (70, 130)])
def test_rows_that_tma_cannot_express(platform, k, n):
    arrays, sizes = layer(9, 2, k, n, jnp.float16), np.int32([4, 3])
    assert_equal(passes(*arrays, sizes), expected(*arrays, sizes))


@pytest.mark.parametrize(("rows", "groups", "k", "n"), 8 * (1 - np.eye(4, dtype=int)), ids=str)
def test_zero_size(platform, rows, groups, k, n):
    x, w, _ = layer(rows, groups, k, n)
    run = with_gradients(lambda x, w: ragged_dot(x, w, np.full(groups, rows // 8)))
    zeros = np.zeros((rows, n), x.dtype), (np.zeros_like(x), np.zeros_like(w))
    assert_equal(jax.jit(run)(x, w), zeros)


@pytest.mark.parametrize("offset", [0, 2, 3, 5, 6, -1, INT_MAX, -INT_MAX - 1])
def test_group_offset(platform, offset):
    arrays, sizes = layer(200, 3), np.int32([7, 40, 0, 70, 33, 21])
    assert_equal(passes(*arrays, sizes, np.int32([offset])), expected(*arrays, sizes, offset))


def test_offset_among_more_groups_than_a_block_has_threads(platform):
    arrays, sizes = layer(3000, 2), np.ones(3000, np.int32)
    assert_equal(passes(*arrays, sizes, 2500), expected(*arrays, sizes, 2500))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("where", [0, 1, 2, "unused rows"])
def test_nan_stays_in_its_group(platform, poison, where):
    (x, w, dy), sizes = layer(150, 3), np.int32([3, 130, 5])
    want = expected(x, w, dy, sizes)
    rows = slice(138, None) if where == "unused rows" else spans(sizes, 150)[where]
    x[rows] = dy[rows] = poison
    got = [np.array(result) for result in passes(x, w, dy, sizes)]
    if where != "unused rows":
        for result, clean, part in zip(got, want, [rows, rows, where], strict=True):
            assert not np.isfinite(result[part]).any()
            result[part] = clean[part]
    assert_equal(got, want)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_in_the_weights_stays_in_its_group(platform, poison):
    (x, w, dy), sizes = layer(150, 4), np.int32([3, 0, 130, 5])
    w[:2, 1] = poison
    with np.errstate(invalid="ignore"):
        want = expected(x, w, dy, sizes)
    assert np.isfinite(want[0][3:]).all() and not np.isfinite(want[0][:3]).any()
    assert_equal(passes(x, w, dy, sizes), want)
    gated = jax_ext.gated_matmul(x, w, w, group_sizes=sizes)
    scaled = fp8.matmul(fp8.quantize(x), fp8.quantize(w.mT, (128, 128)), group_sizes=sizes)
    assert jnp.isfinite(gated[3:]).all() and jnp.isfinite(scaled[3:]).all()


BAD_SIZES = [
    np.int32([20, -7, 30]),
    np.int32([100, 50, 1]),
    np.int32([INT_MAX, INT_MAX, 5]),
    np.int32([-INT_MAX - 1, 9, INT_MAX]),
    np.uint32([5, 2**32 - 1, 1]),
]
GROUPED = [
    ragged_dot,
    lambda x, w, sizes: ragged_dot(x, w[:1], sizes, group_offset=0),
    lambda x, w, sizes: jax.grad(lambda w: ragged_dot(x, w, sizes).sum())(w),
    lambda x, w, sizes: jax_ext.gated_matmul(x, w, w, group_sizes=sizes),
    lambda x, w, sizes: fp8.matmul(
        fp8.quantize(x), fp8.quantize(w.mT, (128, 128)), group_sizes=sizes
    ),
]


@pytest.mark.parametrize("product", GROUPED)
def test_sizes_that_leave_the_rows_are_an_error(product):
    (x, w, _), run = layer(150, 3), jax.jit(product)
    for sizes in BAD_SIZES:
        with pytest.raises(ValueError, match="group_sizes has a negative entry, or adds up"):
            product(x, w, sizes)
        with pytest.raises(jax.errors.JaxRuntimeError, match="group_sizes has a negative entry"):
            run(x, w, sizes).block_until_ready()
    assert jnp.isfinite(run(x, w, np.int32([100, 50, 0]))).all()


@pytest.mark.gpu
def test_bad_sizes_without_a_kernel_leave_the_gpu_usable(lenient, recwarn):
    (x, w, _), run = layer(150, 3, dtype=np.float32), jax.jit(ragged_dot)
    with pytest.raises(Exception, match="group_sizes has a negative entry"):
        run(x, w, BAD_SIZES[1]).block_until_ready()
    assert_equal(run(x, w, np.int32([100, 50, 0])), grouped_product(x, w, [100, 50, 0]))


def bad_sizes_reach_the_kernel():
    (x, w, _), sizes = layer(150, 3), BAD_SIZES[int(os.environ["CASE"])]
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.jit(GROUPED[int(os.environ["CASE"])])(x, w, sizes).block_until_ready()
    assert "'jax_ext_group_table' on GPU 0: group_sizes has a negative" in str(caught.value)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["0", "1", "2"])
def test_kernel_refuses_bad_sizes(run_alone, case):
    run_alone(bad_sizes_reach_the_kernel, CASE=case)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_sizes_of_any_integer_type(dtype):
    x, w, _ = layer(300, 2)
    sizes = np.array([45, 255], dtype)
    want = grouped_product(x, w, sizes).astype(x.dtype)
    assert_equal(ragged_dot(x, w, sizes), want)
    with jax.enable_x64():
        assert_equal(jax.jit(functools.partial(ragged_dot, group_offset=0))(x, w, sizes), want)


def assert_like_lax(transform, *args):
    """`transform(ragged_dot)` gives what `transform(lax.ragged_dot)` gives on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(transform(lax.ragged_dot))(*args)
    assert_equal(jax.jit(transform(ragged_dot))(*args), want)


@pytest.mark.parametrize("result", ["float16", "float32"])
def test_preferred_element_type(platform, result):
    def run(product):
        return with_gradients(lambda x, w: product(x, w, np.int32([33, 60]), None, result))

    x, w, _ = layer(100, 2)
    y, gradients = jax.jit(run(ragged_dot))(x, w)
    dy = whole_numbers(9, y.shape, x.dtype, limit=1)
    want, *wanted_gradients = expected(x, w, dy, [33, 60])
    assert_equal([y, *gradients], [want.astype(result), *wanted_gradients])


def test_higher_derivatives(platform):
    sizes = np.int32([2, 1])

    def third_order(product):
        def inner(x, w):
            return jax.grad(lambda x, w: (product(x, w, sizes) ** 2).sum(), (0, 1))(x, w)

        def middle(x, w):
            return jax.grad(lambda x, w: sum(g.sum() for g in inner(x, w)), (0, 1))(x, w)

        return lambda x, w: jax.jvp(middle, (x, w), (x, w))

    def by_slices(x, w, _):
        return jnp.concatenate([x[:2] @ w[0], x[2:3] @ w[1], 0 * x[3:] @ w[1]])

    x, w, _ = layer(4, 2, 3, 2)
    assert_equal(*(jax.jit(third_order(product))(x, w) for product in (ragged_dot, by_slices)))


@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0), (1, None, None), (None, 3, None), (None, None, 1)], ids=str
)
def test_vmap(platform, in_axes):
    batch = [*small_operands((3, 20, 8), (3, 2, 8, 16)), np.int32([[5, 15], [0, 9], [20, 0]])]
    given = [
        a[0] if axis is None else np.moveaxis(a, 0, axis)
        for a, axis in zip(batch, in_axes, strict=True)
    ]

    def run(x, w, sizes):
        return with_gradients(lambda x, w: ragged_dot(x, w, sizes))(x, w)

    y, gradients = jax.jit(jax.vmap(run, in_axes))(*given)
    dy = whole_numbers(9, y.shape[1:], limit=1)
    for i in range(3):
        x, w, sizes = (a[0 if axis is None else i] for a, axis in zip(batch, in_axes, strict=True))
        assert_equal([result[i] for result in (y, *gradients)], expected(x, w, dy, sizes))


@pytest.mark.parametrize("outer", [(0, None, None), (None, 0, 0)], ids=str)
@pytest.mark.parametrize("inner", [(0, None, 0), (None, 0, None), (None, None, 0)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_derivatives_of_nested_vmaps(outer, inner, gated):
    def second(product):
        def one(x, w, sizes):
            if gated and product is ragged_dot:
                return jax_ext.gated_matmul(x, w, -w, activation="relu", group_sizes=sizes)
            return jax.nn.relu(product(x, w, sizes)) * product(x, -w, sizes)

        mapped = jax.vmap(jax.vmap(one, inner), outer)
        first = jax.grad(lambda x, w: mapped(x, w, sizes).sum(), (0, 1))
        return jax.grad(lambda x, w: sum(jnp.square(g).sum() for g in first(x, w)), (0, 1))

    def plain(x, w, sizes):
        member = jax.nn.one_hot(jnp.searchsorted(sizes.cumsum(), jnp.arange(5), side="right"), 2)
        return jnp.einsum("mg,mk,gkn->mn", member, x, w)

    leading = [
        (2,) * (a is not None) + (3,) * (b is not None) for a, b in zip(outer, inner, strict=True)
    ]
    x, w = small_operands((*leading[0], 5, 4), (*leading[1], 2, 4, 3), dtype=np.float32)
    sizes = np.random.default_rng(0).integers(0, 3, (*leading[2], 2))
    assert_equal(jax.jit(second(ragged_dot))(x, w), jax.jit(second(plain))(x, w))


def test_scan_and_remat(platform):
    sizes = np.int32([[2, 4], [5, 0], [1, 5]])

    def layers(product):
        step = jax.checkpoint(lambda x, layer: (product(x, *layer), None))
        return with_gradients(lambda x, ws: lax.scan(step, x, (ws, sizes))[0])

    assert_like_lax(layers, *small_operands((6, 8), (3, 2, 8, 8)))


def test_loop_with_constant_sizes(platform):
    """XLA may make the table once, but each product must start from a fresh one."""
    x, w = small_operands((4, 20_000, 8), (2, 8, 8))
    sizes = np.int32([9000, 10_000])
    got = jax.jit(lambda x, w, sizes: lax.map(lambda x: ragged_dot(x, w, sizes), x))(x, w, sizes)
    assert_equal(got, np.stack([grouped_product(rows, w, sizes) for rows in x]).astype(x.dtype))


@pytest.mark.parametrize("check_vma", [True, False])
def test_expert_parallelism(mesh_platform, check_vma):
    mesh = jax.sharding.Mesh(jax.devices(mesh_platform)[:4], "experts")
    sizes = np.int32([3, 0, 9, 4, 1, 7, 2, 8])

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("experts")), out_specs=P(), check_vma=check_vma)
    def layer_of_experts(x, w):
        mine = ragged_dot(x, w, sizes, group_offset=lax.axis_index("experts") * len(w))
        return lax.psum(mine, "experts")

    x, w, _ = layer(40, 8)
    y, gradients = jax.jit(with_gradients(layer_of_experts))(x, w)
    assert_equal([y, *gradients], expected(x, w, whole_numbers(9, y.shape, limit=1), sizes))
    assert lower_for_gpu(with_gradients(layer_of_experts), x, w).count("@jax_ext_launch") == 6


def test_result_varies_with_the_sizes():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    (x, w, _), sizes = layer(10, 2), np.int32([1, 9, 2, 3, 0, 10, 5, 5])
    run = jax.shard_map(ragged_dot, mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P("x"))
    want = np.concatenate([grouped_product(x, w, pair) for pair in sizes.reshape(4, 2)])
    assert_equal(run(x, w, sizes), want.astype(x.dtype))


def test_out_sharding():
    (x, w, _), sizes = layer(8, 2), np.int32([3, 5])
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        y = jax.jit(functools.partial(ragged_dot, out_sharding=P("x")))(x, w, sizes)
        with pytest.raises(ValueError, match=r"lhs is .*dimension 0 must be whole.*shard_map"):
            ragged_dot(jax.device_put(x, P("x")), w, sizes)
    assert y.sharding.spec[0] == "x"
    assert_equal(y, grouped_product(x, w, sizes).astype(x.dtype))


@pytest.mark.parametrize("offset", [None, 0])
def test_explicit_mesh_of_the_operands_alone(offset):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    (x, w, _), sizes = layer(8, 2), np.int32([3, 5])
    y = ragged_dot(jax.device_put(x, jax.NamedSharding(mesh, P())), w, sizes, group_offset=offset)
    assert_equal(y, grouped_product(x, w, sizes).astype(x.dtype))
    batch = jax.device_put(np.stack(4 * [x]), jax.NamedSharding(mesh, P("x")))
    ys = jax.vmap(functools.partial(ragged_dot, group_offset=offset), (0, None, None))(
        batch, w, sizes
    )
    assert ys.sharding.spec[0] == "x"
    assert_equal(ys, np.stack(4 * [y]))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, _: jax_ext.matmul(x, w),
        ragged_dot,
        lambda x, w, _: jax_ext.gated_matmul(x, w[0], w[1]),
        lambda x, w, sizes: jax_ext.gated_matmul(x, w, w, group_sizes=sizes),
    ],
)
def test_every_product_keeps_the_default_precision(product):
    def run(x, w):
        with jax.default_matmul_precision("highest"):
            return product(x, w, np.int32([3, 5]))

    text = jax.jit(with_gradients(jax.jit(run))).lower(*layer(8, 2, dtype="float32")[:2]).as_text()
    assert text.count("precision = [HIGHEST, HIGHEST]") == text.count("stablehlo.dot_general") >= 3


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_other_dtypes_follow_lax(dtype):
    assert_like_lax(lambda product: product, *layer(9, 2, dtype=dtype)[:2], np.int32([4, 3]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lhs": np.ones((2, 4, 8))}, r"lhs has shape \(2, 4, 8\).*must be \(M, K\)"),
        ({"rhs": np.ones((2, 9, 8))}, "K must be the same"),
        ({"group_sizes": [2, 2]}, "group_sizes is a list"),
        ({"group_sizes": None}, "group_sizes is a NoneType"),
        ({"group_sizes": np.ones(2)}, "group_sizes is float64; pass integers"),
        ({"group_sizes": np.ones((1, 2), int)}, "must be a vector"),
        ({"group_sizes": np.ones(3, int)}, "lists 3 groups and rhs holds 2.*group_offset"),
        ({"group_sizes": np.ones(1, int), "group_offset": 0}, "list the sizes of all groups"),
        ({"group_offset": np.ones(2, int)}, "group_offset has shape"),
        ({"group_offset": 1.0}, "group_offset is float64"),
    ],
)
def test_bad_arguments(change, message):
    good = {"lhs": np.ones((4, 8)), "rhs": np.ones((2, 8, 8)), "group_sizes": np.ones(2, int)}
    with pytest.raises(TypeError, match=message):
        ragged_dot(**good | change)


@pytest.mark.parametrize("precision", [None, "highest", "BF16_BF16_F32"])
def test_backward_pass_makes_no_copy(precision):
    def run(x, w, sizes):
        return with_gradients(lambda x, w: ragged_dot(x, w, sizes, precision))(x, w)

    text = lower_for_gpu(run, *layer(40, 8)[:2], np.ones(8, np.int32))
    assert text.count("@jax_ext_launch") == 6
    assert not re.search(r"stablehlo\.(transpose|pad|broadcast_in_dim|dot_general|reduce)", text)


@pytest.mark.parametrize(
    ("groups", "dtype", "precision", "reason"),
    [
        (2, "float32", None, "not float32"),
        (2, "bfloat16", "F32_F32_F32", "algorithm is BF16_BF16_F32"),
    ],
)
def test_fallback_is_an_error_when_strict(groups, dtype, precision, reason):
    run = functools.partial(ragged_dot, precision=precision)
    with pytest.raises(RuntimeError, match=f"{reason}.*JAX_EXT_STRICT"):
        lower_for_gpu(run, *layer(8, groups, dtype=dtype)[:2], np.ones(groups, np.int32))


@pytest.mark.gpu
def test_new_sizes_under_graph_replay(tmp_path):
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "CUSTOM_CALL"}

    def run(x, w, dy, sizes):
        y, backward = jax.vjp(lambda x, w: ragged_dot(x, w, sizes), x, w)
        return [y, *backward(dy)]

    arrays, rng = layer(30_000, 8), np.random.default_rng(0)
    on_gpu = jax.device_put(arrays)
    jitted = jax.jit(run, compiler_options=options | {"xla_dump_to": str(tmp_path)})
    for sizes in [random_sizes(rng, 30_000, 8) for _ in range(20)]:
        assert_equal(jitted(*on_gpu, sizes), expected(*arrays, sizes))
    assert any("kCommandBuffer" in path.read_text() for path in tmp_path.glob("*thunk_sequence*"))


@pytest.mark.gpu
def test_temporary_memory_is_under_a_hundredth():
    x, w, dy = (jax.ShapeDtypeStruct(s, "bfloat16") for s in [(999, 128), (64, 128, 64), (999, 64)])

    def run(x, w, dy, sizes):
        y, backward = jax.vjp(lambda x, w: ragged_dot(x, w, sizes), x, w)
        return y, backward(dy)

    memory = jax.jit(run).lower(x, w, dy, np.ones(64, np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100


@pytest.mark.gpu
def test_weights_past_32_bits():
    x, last, dy = small_operands((8, 4096), (4096, 4096), (8, 4096))
    w = jax.jit(lambda w: jnp.zeros((129, 4096, 4096), w.dtype).at[128].set(w))(last)
    y, backward = jax.vjp(lambda x, w: ragged_dot(x, w, np.int32([0] * 128 + [8])), x, w)
    dx, dw = backward(dy)
    assert_equal([y, dx, dw[128:]], expected(x, last[None], dy, [8]))
    assert not dw[:128].any()


@pytest.mark.gpu
def test_rows_past_32_bits():
    rows, (last, w) = 2**19 + 100, small_operands((100, 8), (1, 8, 4096))
    x = jnp.zeros((rows, 8), last.dtype).at[-100:].set(last)
    y = ragged_dot(x, w, np.int32([2**19, 91]), group_offset=1)
    assert_equal(y[-100:], grouped_product(last, w, [91]).astype(x.dtype))
    assert not y[:-100].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_random_data_is_rounded_once(dtype):
    rng = np.random.default_rng(0)
    shapes, sizes = [(5000, 1000), (6, 1000, 1400), (5000, 1400)], random_sizes(rng, 5000, 6)
    arrays = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    got = passes(*arrays, sizes)
    for result, want in zip(got, expected(*map(np.float32, arrays), sizes), strict=True):
        # Half a unit in the last place, and a little for the order of the float32 sums.
        bound = abs(want) * float(jnp.finfo(dtype).eps) / 2 + 1e-2
        assert np.all(abs(np.float32(result) - want) <= bound)
    assert_equal(passes(*arrays, sizes), got)


def test_gradient_of_no_weights(platform):
    x, w = np.ones((8, 16), jnp.bfloat16), np.ones((0, 16, 8), jnp.bfloat16)
    gradient = jax.grad(lambda w: ragged_dot(x, w, np.int32([3, 5]), group_offset=1).sum())
    assert gradient(w).shape == w.shape and "jax_ext_launch" not in lower_for_gpu(gradient, w)
