"""Arguments as users pass them: structs, tensor maps, constants, null pointers and parameters."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, small_operands
from support.kernels import lower_for_gpu, machine_code, saxpy

import jax_ext
from jax_ext import Buffer, CompileError, Launch, Shared, Team, TensorMap, fp8

X = np.ones((2, 8, 8, 8), np.float32)


def declare(source, more=lambda x: [], constants=None, **options):
    """A kernel whose first parameter is an in/out."""

    @jax_ext.kernel(source, **options)
    def k(x):
        return Launch(args=[x, *more(x)], outputs=x, grid=1, block=2, constants=constants or {})

    return k


def struct(fields, values=None):
    dtype = np.dtype(fields, align=True)
    return np.zeros((), dtype) if values is None else np.array(values, dtype)


def taking(declaration, value):
    source = f"#include <cuda_bf16.h>\n{declaration};\n__global__ void k(float*, P) {{}}"
    return declare(source, lambda _: [value])


SIZES, PAIR = "struct P { int rows, columns; }", [("a", "i4"), ("b", "i4")]
MIXED = "struct P { int count; float scale; }"
NESTED = "struct S { int a, b; }; struct P { S in, out; }"
PRIVATE = "class P { int count; float scale; public: P() : count(1) {} }"
UNION = "struct P { union { int i; float f; }; unsigned flag : 1; }"


@pytest.mark.parametrize(
    ("declaration", "value"),
    [
        (SIZES, struct([("rows", "i4"), ("columns", "i4")])),
        (SIZES, struct("i4,i4")),
        (SIZES, struct([("sides", "i4", 2)])),
        (NESTED, struct([("in", PAIR), ("out", PAIR)])),
        (NESTED, struct("i4,i4,i4,i4")),
        (PRIVATE, struct("i4,f4")),
        (UNION, struct("f4,u4")),
        (UNION, struct("i4,u1")),
        ("struct B { short a; }; struct P : B { double b[2][2]; }", struct("i2,(4,)f8")),
        ("struct P { char a; int b; }", struct([("a", "u1"), ("pad", "V3"), ("b", "i4")])),
        ("struct P { char s[7]; bool b; void* p; }", struct("S7,?,u8")),
        ("struct P { __nv_bfloat16 a; static const int n = 1; }", struct([("a", jnp.bfloat16)])),
        ("enum class P { kOne }", np.int32(0)),
        ("using P = float2", np.complex64(1)),
    ],
)
def test_structs_that_match(declaration, value):
    assert "jax_ext_launch" in lower_for_gpu(taking(declaration, value), X)


@pytest.mark.parametrize(
    ("declaration", "value", "message"),
    [
        (SIZES, struct([("columns", "i4"), ("rows", "i4")]), r"columns \(int32\) at byte 0.*rows"),
        (SIZES, struct([("other", "i4"), ("rows", "i4")]), "rows .* at byte 4.*columns"),
        (SIZES, struct("i4,u4"), r"uint32.*columns \(int32\)"),
        (SIZES, np.int64(1), "int64 at byte 0"),
        (MIXED, struct("f4,i4"), r"float32.*count \(int32\)"),
        (PRIVATE, struct("f4,i4"), r"float32.*count \(int32\)"),
        (NESTED, struct([("out", PAIR), ("in", PAIR)]), r"out\.a .*in\.a"),
        (NESTED, struct([("in", PAIR), ("out", PAIR[::-1])]), r"out\.b .*out\.a"),
        (UNION, struct("u4,u4"), r"uint32.*i \(int32\)"),
        ("struct B { int a, b; }; struct P : B {}", struct(PAIR[::-1]), r"b \(int32\).*has a "),
        ("struct P { double a; int b, c; }", struct("f8,i4"), "nothing at byte 12.*c"),
        ("struct P { char a; short b; char c, d; }", np.zeros((), "i1,i2,i1,i1,i1"), "at byte 1"),
        ("struct P { __nv_bfloat16 a; }", struct([("a", "f2")]), "float16.*bfloat16"),
        ("enum class P { kOne }", np.float32(0), "float32.*int32"),
    ],
)
def test_structs_that_differ(declaration, value, message):
    with pytest.raises(TypeError, match=rf"args\[1\] is laid out otherwise: .*{message}"):
        lower_for_gpu(taking(declaration, value), X)


def test_a_structs_padding_is_not_part_of_the_program():
    inner = [("a", "i1"), ("b", "i4")]
    declaration = "struct S { char a; int b; }; struct P { char c; S one, two[2]; short d; }"

    def program(junk):
        value = struct([("c", "i1"), ("one", inner), ("two", inner, 2), ("d", "i2")])
        value[None].view(np.uint8)[:] = junk
        value["c"], value["d"] = 1, 2
        for name in ("one", "two"):
            value[name]["a"], value[name]["b"] = 3, 4
        return lower_for_gpu(taking(declaration, value), X)

    assert program(0xAB) == program(0)


@pytest.mark.parametrize("seed", range(6))
def test_any_struct_takes_its_own_layout_and_no_swap(seed):
    types = {
        "char": "i1",
        "short": "i2",
        "int": "i4",
        "float": "f4",
        "double": "f8",
        "size_t": "u8",
    }
    random = np.random.default_rng(seed)
    members = [(f"m{at}", random.choice([*types]), random.integers(1, 4)) for at in range(5)]
    declaration = f"struct P {{ {''.join(f'{t} {name}[{n}];' for name, t, n in members)} }}"
    fields = [(name, types[c_type], (count,)) for name, c_type, count in members]
    assert lower_for_gpu(taking(declaration, struct(fields)), X)
    at = random.integers(4)
    fields[at : at + 2] = fields[at : at + 2][::-1]
    with pytest.raises(TypeError, match="parameter 1"):
        lower_for_gpu(taking(declaration, struct(fields)), X)


def test_struct_with_a_byte_swapped_array():
    with pytest.raises(TypeError, match="native byte order"):
        lower_for_gpu(taking(SIZES, struct([("sides", ">i4", 2)])), X)


COPIES = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;
__shared__ Mbarrier bar;
__noinline__ __device__ void far_away(void* tile, const TensorMap& map) {{
  tma_load(tile, map, bar, 0, 0, 0, 0);
}}
__global__ void k(float* x, const __grid_constant__ TensorMap a,
                  const __grid_constant__ TensorMap b) {{
  __shared__ alignas(128) float tile[512];
  {}
}}
"""
TILED, IM2COL = (
    "tma_load(tile, {}, bar, 0, 0, 0, 0);",
    "tma_load_im2col(tile, {}, bar, {{0, 0}}, 0, 0, 0, 0);",
)
MAPS = {
    "tiled": lambda x: TensorMap(x, (1, 1, 8, 8)),
    "im2col": lambda x: TensorMap.im2col(x, (8, 8), window=(1, 1)),
    "flat": lambda x: TensorMap(x, (8, 8), shape=(128, 8)),
}


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        (TILED.format("a") + IM2COL.format("b"), "tiled im2col", "im2col im2col"),
        (TILED.format("a") + IM2COL.format("b"), "tiled im2col", "tiled tiled"),
        (TILED.format("a"), "tiled flat", "flat tiled"),
        ("tma_store(a, tile, 0, 0, 0, 0);", "tiled im2col", "im2col tiled"),
        (TILED.format("*x ? a : b"), "tiled tiled", "tiled im2col"),
        ("far_away(tile, b);", "im2col tiled", "tiled im2col"),
        (f"if (*x) {TILED.format('a')} else {IM2COL.format('a')}", "im2col flat", "flat flat"),
        (
            "const TensorMap* volatile maps[] = {&a, &b};" + TILED.format("*maps[int(*x)]"),
            "tiled tiled",
            "tiled im2col",
        ),
    ],
)
@pytest.mark.parametrize("options", [[], ["-G"]], ids=str)
def test_maps_must_suit_their_copies(body, right, wrong, options):
    def lower(kinds):
        maps = lambda x: [MAPS[kind](x) for kind in kinds.split()]  # noqa: E731
        return lower_for_gpu(declare(COPIES.format(body), maps, options=options), X)

    assert "jax_ext_launch" in lower(right)
    with pytest.raises(TypeError, match=r"is an? \w+ map of rank \d, and the kernel's copies take"):
        lower(wrong)


def with_peers(body, more, parameters):
    source = f"""
    #include <jax_ext/collective.cuh>
    #include <jax_ext/hopper.cuh>
    using namespace jax_ext;
    __global__ void k(float* x, const __grid_constant__ Team team, {parameters}) {{ {body} }}"""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    k = declare(source, lambda x: [Team("x"), more(x)])
    return lower_for_gpu(jax.shard_map(k, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x")), X)


def test_shared_map_of_the_other_kind():
    body = "tma_store(map.on(team.rank), x, 0, 0, 0, 0);"
    with pytest.raises(
        TypeError, match="an im2col map of rank 4, and the kernel's copies take a t"
    ):
        with_peers(body, lambda x: Shared(MAPS["im2col"](x)), "SharedTensorMap map")


@pytest.mark.parametrize(
    ("body", "needs"),
    [
        ("team.sync(); *x = *y.on(0); atomicAdd(x, 1);", []),
        ("if (float* all = y.multimem()) *all = 1;", ["multimem"]),
        ("*(int*)ncclGetLsaMultimemPointer(y.window(0), 0, team.comm) = 1;", ["multimem"]),
        ("atomicAdd_system(y.on(0), 1);", ["peer_atomics"]),
    ],
)
def test_a_program_asks_only_for_what_its_kernel_uses(body, needs):
    text = with_peers(body, Shared, "Shared<float> y")
    assert re.findall(r"\b(multimem|peer_atomics) = 1", text) == needs


def stores(source, constants, **options):
    """Asserts while compiling that the source makes `got` 7."""
    body = "\n__global__ void k(float*) { static_assert(got == 7); }"
    return lower_for_gpu(declare(source + body, constants=constants, **options), X)


DEFAULT = "#ifndef BLOCK\n#define BLOCK 64\n#endif\nconstexpr int got = BLOCK;"
EITHER = "#if {}\nconstexpr int got = 7;\n#else\n#error it is false\n#endif"


@pytest.mark.parametrize(
    ("source", "constants"),
    [
        (DEFAULT, {"BLOCK": 7}),
        (DEFAULT, {"BLOCK": 7.0}),
        ("#define BLOCK 7\nconstexpr int got = BLOCK;", {"BLOCK": 7}),
        (EITHER.format("HAS_BIAS"), {"HAS_BIAS": True}),
        (EITHER.format("defined(T) && !HAS_BIAS"), {"HAS_BIAS": np.False_, "T": jnp.bfloat16}),
        (EITHER.format("N < -9223372036854775807 && M > 1u << 31"), {"N": -(2**63), "M": 2**63}),
        ("#define JOIN(a, b) a##b\n" + EITHER.format("JOIN(HAS_, BIAS)"), {"HAS_BIAS": 1}),
        ("#if A\n" + EITHER.format("B == 2") + "\n#endif", {"A": 1, "B": np.uint8(2)}),
        # Other names stay what C++ makes them, here and in headers.
        (
            "#include <jax_ext/hopper.cuh>\ntemplate <int N> constexpr int f = N;\n"
            "constexpr int got = f<7>;",
            {"N": 1, "T": np.float32, "rank": 3},
        ),
    ],
)
def test_the_preprocessor_sees_constants(source, constants):
    assert stores(source, constants) and stores(source, constants, options=["-w"])


def test_a_header_tests_a_constant(tmp_path):
    (tmp_path / "choice.h").write_text(EITHER.format("WIDE"))
    assert stores("#include <choice.h>", {"WIDE": True}, include_dirs=[tmp_path])


@pytest.mark.parametrize(
    ("source", "constants", "message"),
    [
        ("#define got 7", {"got": 8}, "#define of got, which would replace the constant"),
        (EITHER.format("SCALE > 0"), {"SCALE": 0.5}, "constant SCALE, but it takes only integers"),
    ],
)
def test_constants_that_the_preprocessor_cannot_take(source, constants, message):
    with pytest.raises(CompileError, match=message):
        stores(source, constants)


BIAS = """
#include <float.h>
#include <math.h>
__global__ void k(float* x, const float* bias, float* limits) {
  x[threadIdx.x] += bias ? bias[threadIdx.x] : 100;
  limits[0] = -FLT_MAX, limits[1] = FLT_MIN, limits[2] = FLT_EPSILON, limits[3] = -INFINITY;
  static_assert(FLT_DIG == 6 && DBL_MAX_10_EXP == 308 && FLT_MIN_10_EXP == -37);
  static_assert(FLT_MANT_DIG == 24 && DBL_MIN_EXP == -1021 && DBL_MAX == 1.7976931348623157e308);
}
"""


@jax_ext.kernel(BIAS, name="k")
def biased(x, bias=None):
    limits = Buffer(4, np.float32)
    return Launch(args=[x, bias, limits], outputs=(x, limits), grid=1, block=2)


def test_none_is_only_a_pointer():
    assert "STG" in machine_code(biased, X[0, 0, 0, :2], None)
    with pytest.raises(TypeError, match=r"is int64, but args\[1\] is None"):
        lower_for_gpu(declare("__global__ void k(float*, long) {}", lambda _: [None]), X)


@pytest.mark.gpu
def test_null_pointers_and_standard_constants():
    x, info = np.float32([1, 2]), np.finfo(np.float32)
    limits = np.float32([-3.4028235e38, info.tiny, info.eps, -np.inf])
    assert_equal([biased(x, None), biased(x, x)], [(x + 100, limits), (2 * x, limits)])


@pytest.mark.gpu
def test_struct_and_conditional_reach_the_kernel():
    source = (
        MIXED + ";__global__ void k(float* x, P p) {\n#if ON\n*x = p.count * p.scale;\n#endif\n}"
    )
    k = declare(source, lambda _: [struct("i4,f4", (3, 0.5))], {"ON": True})
    assert k(np.float32(0)) == 1.5


@jax.tree_util.register_pytree_node_class
class Param:
    """What `jax.numpy` sees of Flax's."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return jnp.asarray(self.value)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, values):
        return cls(*values)


@pytest.mark.parametrize("library", ["stand-in", "flax"])
def test_parameter_objects_are_arrays(platform, library):
    wrap = (
        Param
        if library == "stand-in"
        else pytest.importorskip("flax.nnx", exc_type=ImportError).Param
    )
    x, w = map(jnp.asarray, small_operands((8, 16), (2, 16, 16)))
    mesh = jax.sharding.Mesh(jax.devices(platform)[:1], "x")

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def fused(x, w, weight):
        return jax_ext.all_gather_matmul(x, w, "x"), jax_ext.psum_rms_norm(x, x, weight, "x")

    def run(x, w, one, weight, floats):
        return [
            jax_ext.matmul(x, one),
            jax_ext.ragged_dot(x, w, np.int32([3, 5])),
            jax_ext.gated_matmul(x, one, one),
            fp8.quantize(one),
            fused(x, one, weight),
            saxpy(floats, floats),
        ]

    parameters = w, w[0], w[0, 0], jnp.ones(4)
    assert_equal(jax.jit(run)(x, *map(wrap, parameters)), jax.jit(run)(x, *parameters))
    gradient = jax.grad(lambda w: jax_ext.matmul(x, w).sum())(wrap(w[0]))
    assert_equal(jax.tree.leaves(gradient), [jax.grad(lambda w: (x @ w).sum())(w[0])])
