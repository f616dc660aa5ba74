"""`explain`, and the kernels' names in profiles."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.bindings import driver
from jax import P, lax
from support.kernels import lower_for_gpu, plan_of, saxpy

import jax_ext
from jax_ext import explain, matmul
from jax_ext._kernel import lowering

X = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
HUNGRY = """
__global__ void hungry(float* x, int at) {
  __shared__ float common[100];
  float own[300];
  for (int i = 0; i < 300; ++i) own[i] = x[i * at];
  common[threadIdx.x] = own[at];
  __syncthreads();
  *x = common[at];
}"""


@jax_ext.kernel(HUNGRY)
def hungry(x):
    return jax_ext.Launch(args=[x, 0], outputs=x, grid=(2, 3), block=32, shared_memory=64)


def routes(function, *args):
    return [(call.operation, call.route) for call in explain(function, *args)]


def on_mesh(body, ranks=4):
    mesh = jax.sharding.AbstractMesh((ranks,), ("x",), (jax.sharding.AxisType.Explicit,))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    return mapped, X.update(sharding=jax.NamedSharding(mesh, P("x")))


def test_lists_calls_in_order_with_their_lines():
    def model(x):
        x = matmul(x, x)
        x = matmul(x, x)
        x = matmul(jnp.float32(x), x)
        return lax.fori_loop(0, 3, lambda _, x: saxpy(x, x), x)

    first, second, wide, own = explanation = explain(model, X)
    line = inspect.getsourcelines(model)[1]
    assert [call.source for call in explanation] == [f"{__file__}:{line + i}" for i in (1, 2, 3, 4)]
    assert (first.route, first.is_final, first.kernels) == ("kernel", True, second.kernels)
    assert first.operands == ("bfloat16[256, 256]",) * 2
    assert (wide.route, wide.kernels) == ("lax", ()) and "not float32" in wide.reason
    assert own.operation == "kernel 'saxpy'"
    (kernel,) = first.kernels
    assert kernel.name == "jax_ext_matmul" and kernel.method.startswith("tiles of")
    for words in [first.source, first.reason, kernel.method, f"{kernel.registers} registers"]:
        assert words in str(explanation)


def test_follows_transformations_and_leaves_out_what_is_unused():
    def loss(x, w):
        matmul(w, w)
        return jnp.square(jax.checkpoint(jax.vmap(jax_ext.gated_matmul, (0, None, None)))(x, w, w))

    assert routes(jax.grad(lambda x, w: loss(x, w).sum()), X, X) == [
        *[("jax_ext.gated_matmul", "kernel")] * 2,
        *[("jax_ext.matmul", "kernel")] * 2,
    ]
    assert routes(jnp.sin, X) == []


def test_takes_a_jitted_function_with_static_arguments():
    power = jax.jit(lambda x, times: matmul(x, x) if times == 2 else x, static_argnames="times")
    assert [len(explain(power, X, times=times)) for times in (1, 2)] == [0, 1]
    with pytest.raises(TypeError, match="explain's fn is"):
        explain(X)


def test_one_call_may_have_several_kernels():
    w, sizes = X.update(shape=(4, 256, 64)), np.int32([1, 2, 3, 4])
    (call,) = explain(jax_ext.ragged_dot, X, w, sizes)
    assert [kernel.name for kernel in call.kernels] == ["jax_ext_group_table", "jax_ext_ragged_dot"]


def test_resources():
    ((kernel,),) = (call.kernels for call in explain(hungry, np.zeros(1, np.float32)))
    assert (kernel.grid, kernel.block) == ((2, 3, 1), (32, 1, 1))
    assert (kernel.shared_bytes, kernel.spill_bytes) == (400 + 64, 1200)
    assert "1200 bytes of spills" in str(kernel)


def test_says_what_only_a_run_can_show(monkeypatch):
    def layer(x):
        return jax_ext.psum_rms_norm(x, x, x[0], "x")[0] + jax_ext.psum(x, "x")

    calls = explain(*on_mesh(layer))
    assert [(call.route, call.is_final) for call in calls] == [("kernel", False)] * 2
    assert calls[1].kernels[0].method == "push" and "only at run time" in str(calls[1])

    monkeypatch.setenv("NCCL_WIN_ENABLE", "0")
    *parts, fused = sorted(explain(*on_mesh(layer)), key=lambda call: call.route)
    assert fused.route == "separate" and "NCCL_WIN_ENABLE" in fused.reason
    assert [(call.route, call.kernels) for call in parts] == [("nccl", ())] * 2


def test_collectives_without_a_kernel():
    def total(x):
        return x + jax_ext.psum(x, "x")

    def unreduced(x):
        return x + jax_ext.psum(lax.pcast(x, "x", to="unreduced"), "x")

    assert routes(*on_mesh(total, 1)) == [("jax_ext.psum", "none")]
    whole, *stages = routes(*on_mesh(total, 16))
    assert whole == ("jax_ext.psum", "separate") and {route for _, route in stages} == {"kernel"}
    assert routes(*on_mesh(unreduced)) == [("jax_ext.psum", "lax")]


def test_older_gpu(older_gpu):
    (call,) = explain(matmul, X, X)
    assert call.route == "lax" and "sm_80" in call.reason


def test_what_is_evaluated_at_compile_time_is_left_out(platform):
    ones = jnp.ones((16, 16), jnp.bfloat16)

    def function(x):
        with jax.ensure_compile_time_eval():
            constant = matmul(ones, ones).sum() + matmul(ones[:0], ones).sum()
        return matmul(x, x) + constant

    assert len(explain(function, X)) == 1


def test_leaves_nothing_in_later_programs():
    square = jax.jit(lambda x: matmul(x, x))
    explain(square, X)
    assert "jax_ext_message" not in lower_for_gpu(square, X)
    wide = X.update(dtype=jnp.float32)
    explain(square, wide)
    with pytest.raises(RuntimeError, match="JAX_EXT_STRICT"):
        lower_for_gpu(square, wide)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [hungry, lambda x: saxpy(x, x)])
def test_resources_are_the_drivers(function):
    x = jnp.zeros(1)
    binary = lowering.build(plan_of(function, x))
    _, library = driver.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0)
    _, kernel = driver.cuLibraryGetKernel(library, binary.symbol.encode())
    attributes = [
        getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        for name in ("NUM_REGS", "SHARED_SIZE_BYTES", "LOCAL_SIZE_BYTES")
    ]
    found = tuple(driver.cuKernelGetAttribute(name, kernel, 0)[1] for name in attributes)
    driver.cuLibraryUnload(library)
    assert binary.resources() == found


@pytest.mark.gpu
def test_kernels_have_their_names_in_a_profile(tmp_path):
    def model(x):
        return saxpy(jnp.float32(jax_ext.gated_matmul(matmul(x, x), x, x)), jnp.float32(x))

    run, x = jax.jit(model), jnp.ones(X.shape, X.dtype)
    run(x)
    with jax.profiler.trace(tmp_path):
        run(x).block_until_ready()
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    names = {event.name.split("(")[0] for line in lines for event in line.events}
    assert names >= {kernel.name for call in explain(model, x) for kernel in call.kernels}
