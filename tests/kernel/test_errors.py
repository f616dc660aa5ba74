"""Bad declarations are refused early, in words that name the argument and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.kernels import SAXPY, lower_for_gpu, saxpy
from tma_transpose import transpose

import jax_ext
from jax_ext import Buffer, Launch, TensorMap

X = np.ones(64, np.float32)


def declare(source="__global__ void k(float*) {}", changes=lambda x: {}, **options):
    @jax_ext.kernel(source, **options)
    def k(x):
        return Launch(**{"args": [x], "outputs": x, "grid": 1, "block": 1, **changes(x)})

    return k


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grid": -1}, ValueError, r"grid is \(-1,\)"),
        ({"grid": (1, 65536)}, ValueError, "grid is .*65535"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "grid is .*1 to 3 entries"),
        ({"grid": 2.0}, TypeError, "grid takes integers"),
        ({"block": 0}, ValueError, "block is"),
        ({"block": (32, 33)}, ValueError, "at most 1024 threads"),
        ({"grid": 3, "cluster": 2}, ValueError, "multiple of cluster"),
        ({"grid": (4, 4), "cluster": (4, 4)}, ValueError, "at most 8 blocks"),
        ({"shared_memory": 2**20}, ValueError, "shared_memory is 1048576"),
        ({"outputs": ()}, ValueError, "outputs is empty"),
        ({"outputs": 3}, TypeError, "outputs holds 3"),
        ({"outputs": Buffer(3, jnp.int32)}, ValueError, "never passed to the kernel"),
        ({"args": Buffer(3, jnp.int32)}, TypeError, "pass a list"),
        ({"args": ["text"]}, TypeError, r"args\[0\] is 'text'"),
        ({"args": [2**70]}, TypeError, "up to 64 bits"),
        ({"args": [np.ones(2)]}, TypeError, "must be an operand"),
        ({"args": [Buffer(3, np.float64)]}, ValueError, "jax_enable_x64"),
        ({"constants": {"a b": 1}}, ValueError, "C\\+\\+ identifier"),
        ({"constants": {"N": "3"}}, TypeError, "constant N is '3'"),
        ({"constants": {"T": jnp.int4}}, TypeError, "int4, which has no CUDA type"),
    ],
)
def test_bad_launch(changes, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(declare(changes=lambda x: changes), X)


def test_outputs_that_cannot_be_right():
    with pytest.raises(ValueError, match="twice"):
        jax.eval_shape(declare(changes=lambda x: {"outputs": (x, x)}), X)
    out = Buffer(3, jnp.float32)
    with pytest.raises(ValueError, match="nothing would write"):
        jax.eval_shape(declare(changes=lambda x: {"args": [out], "outputs": out, "grid": 0}), X)


@pytest.mark.parametrize(
    ("parameters", "args", "message"),
    [
        ("float*, int", lambda x: [x], r"2 parameters \(a pointer to float32, int32\).*has 1"),
        ("long", lambda x: [x], r"parameter 0 .* is int64, but args\[0\] is a Buffer"),
        ("double*", lambda x: [x], "pointer to float64.*Buffer of float32"),
        ("const int*", lambda x: [x], "pointer to int32.*Buffer of float32"),
        ("float*", lambda x: [0], "the number 0"),
        ("float*", lambda x: [TensorMap(x, 16)], "is a TensorMap"),
        ("int", lambda x: [np.float32(1)], "is int32.*is float32"),
        ("int", lambda x: [np.int64(1)], "is int32.*is int64"),
        ("int", lambda x: [2**31], "2147483648, which that type cannot hold"),
        ("unsigned", lambda x: [-1], "cannot hold"),
        ("int", lambda x: [1.5], "cannot hold"),
        ("float", lambda x: [1e39], "cannot hold"),
        ("float4", lambda x: [np.float32(1)], "struct of 16 bytes"),
    ],
)
def test_declaration_that_does_not_match_the_kernel(parameters, args, message):
    k = declare(f"__global__ void k({parameters}) {{}}", lambda x: {"args": args(x)})
    with pytest.raises(TypeError, match=message):
        lower_for_gpu(k, X)


@pytest.mark.parametrize("pointer", ["void*", "char*", "unsigned*", "float4*", "const float*"])
def test_pointers_that_may_view_floats(pointer):
    k = declare(f"__global__ void k({pointer} __restrict__ p) {{}}")
    assert "jax_ext_launch" in lower_for_gpu(k, X)


def test_tensor_map_without_grid_constant():
    source = """
    #include <jax_ext/hopper.cuh>
    __global__ void k(const jax_ext::TensorMap map) { jax_ext::tma_prefetch(map); }"""
    with pytest.raises(jax_ext.CompileError, match=r"parameter 0 .*__grid_constant__"):
        lower_for_gpu(declare(source, lambda x: {"args": [TensorMap(x, 16)]}), X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"source": SAXPY, "ptx": ""}, "exactly one of"),
        ({"source": lambda x: x}, "needs the code"),
        ({"source": "saxpy.cu"}, "pass a Path"),
        ({"cubin": "text"}, "pass bytes or a Path"),
        ({"cubin": b"", "options": ["-G"]}, "need source code"),
        ({"source": SAXPY, "options": "-G"}, "pass a list"),
        ({"source": SAXPY, "options": ["-Ihere"]}, "use include_dirs"),
        ({"source": SAXPY, "reference": 3}, "pass a function"),
    ],
)
def test_bad_decorator(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_ext.kernel(**options)(lambda x: None)


def test_bad_call():
    with pytest.raises(TypeError, match=r"for scale.*static and hashable"):
        jax.jit(lambda x: saxpy(x, x, scale=x[0]))(X)
    with pytest.raises(TypeError, match="key_data"):
        declare()(jax.random.key(0))
    with pytest.raises(TypeError, match=r"returned None; return a jax_ext\.Launch"):
        jax_ext.kernel(SAXPY)(lambda x: None)(X)
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    with pytest.raises(ValueError, match=r"operand 1 is .*64@x.*shard_map"):
        saxpy(X, jax.device_put(X, jax.NamedSharding(mesh, P("x"))))


def test_missing_or_wrong_reference():
    with pytest.raises(NotImplementedError, match=r"give jax_ext\.kernel a reference"):
        declare()(X)
    with pytest.raises(TypeError, match=r"returns \['float32\[63\]'\].*\['float32\[64\]'\]"):
        declare(reference=lambda x: x[1:])(X)


def test_older_gpu_is_named(older_gpu):
    with pytest.raises(RuntimeError, match=r"need a Hopper GPU \(sm_90\), not sm_80"):
        lower_for_gpu(declare(changes=lambda x: {"args": [TensorMap(x, 16)]}), X)
    with pytest.raises(jax_ext.CompileError, match="needs a Hopper GPU"):
        lower_for_gpu(declare("#include <jax_ext/hopper.cuh>\n__global__ void k(float*) {}"), X)
    assert "capability = 80" in lower_for_gpu(saxpy, X, X)


def test_older_gpu_takes_the_reference(older_gpu, lenient):
    with pytest.warns(RuntimeWarning, match="'transpose' uses its reference.*sm_80"):
        assert "custom_call" not in lower_for_gpu(transpose, X.reshape(8, 8))


@pytest.mark.parametrize("seconds", ["soon", "0", "-1", "inf", "nan"])
def test_bad_timeout(monkeypatch, seconds):
    monkeypatch.setenv("JAX_EXT_TIMEOUT_S", seconds)
    with pytest.raises(ValueError, match=f"JAX_EXT_TIMEOUT_S is '{seconds}'"):
        lower_for_gpu(declare(), X)
