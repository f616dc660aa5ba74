"""Users' collective kernels: tracing, lowering and references. tests/distributed runs them."""

import re
import subprocess

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh
from ring_shift import ring_shift
from support.kernels import disassemble, lower_for_gpu
from support.programs import run_python

import jax_ext
from jax_ext import Buffer, Launch, Shared, Team, TensorMap
from jax_ext._base import compat
from jax_ext._dispatch import topology
from jax_ext._kernel import lowering
from kernel import peer_kernel_cases as cases

X = np.ones((4, 64), np.float32)

SOURCE = """
#include <jax_ext/collective.cuh>
__global__ void k(const __grid_constant__ jax_ext::Team, jax_ext::Shared<float>) {}
"""


def over_x(body):
    return jax.shard_map(
        body, mesh=Mesh(jax.devices("cpu"), "x"), in_specs=P("x"), out_specs=P("x")
    )


@pytest.mark.parametrize(
    "case",
    [cases.buffers_that_lie_side_by_side, cases.tensor_maps_of_peers, cases.result_is_a_scan_carry],
)
def test_references_on_cpu_devices(case):
    case(Mesh(jax.devices("cpu"), "x"))


def test_every_shared_buffer_is_in_collective_memory():
    text = lower_for_gpu(over_x(lambda x: cases.relay(x, x + 1, x + 2)), X)
    space = compat.COLLECTIVE_MEMORY_SPACE
    for side, count in [("operands", 3), ("results", 4)]:
        places = ",".join(f"{at}:{space}" for at in range(count))
        assert f'{side}_memory_spaces = "{{{places}}}"' in text
    assert re.search(r"nccl_version = 2\d{4} ", text)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_need_for_multimem_is_stored(plans, dtype):
    text = lower_for_gpu(over_x(cases.sum_in_the_switch), jax.ShapeDtypeStruct((4, 1024), dtype))
    assert "needs_multimem" in text and "multimem = 1" in text
    assert "LDGMC" in disassemble(lowering.build(plans[0]).cubin)


def test_a_tensor_map_has_no_multimem():
    with pytest.raises(TypeError, match="pass its Buffer"):
        Shared(TensorMap(Buffer((8, 8), "float32"), (8, 8)), multimem=True)


def test_vmap_that_names_an_idle_mesh_axis():
    shift = jax.vmap(lambda row: ring_shift(row, axis_name="x"), spmd_axis_name="y")
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))
    x = np.arange(256, dtype=np.float32).reshape(4, 64)
    got = jax.jit(jax.shard_map(shift, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(x)
    np.testing.assert_array_equal(got, np.roll(x, 2, 0))


def test_results_vary_over_the_team():
    def body(x):
        for result in (cases.describe(axes="x"), ring_shift(np.ones(3, "f"), axis_name="x")):
            assert jax.typeof(result).mat.varying == {"x"}
        assert (Team("x").size, Team("x", axis_index_groups=[[0, 2], [3, 1]]).size) == (4, 2)
        return x

    jax.eval_shape(over_x(body), X)


@pytest.mark.parametrize(
    ("args", "geometry", "error", "message"),
    [
        (lambda x: [Team("x"), x], {}, TypeError, r"a shared buffer of float32, but args\[1\]"),
        (lambda x: [Shared(x), Team("x")], {}, TypeError, r"is a team, but args\[0\]"),
        (lambda x: [Team("x"), Shared(TensorMap(x, (1, 4)))], {}, TypeError, "Shared TensorMap"),
        (lambda x: [Team("x"), Shared(Buffer(1, "i"))], {}, TypeError, "a Buffer of int32"),
        (lambda x: [Team("x"), Shared(Buffer(0, "f"))], {}, ValueError, "no address"),
        (lambda x: [Team("x"), Shared(3)], {}, TypeError, "Shared got 3"),
        (lambda x: [Team("x"), Shared(x, symmetric=1)], {}, TypeError, "symmetric is 1"),
        (lambda x: [Shared(Buffer(1, "f"), symmetric=True)], {}, ValueError, "as an operand"),
        (lambda x: [Shared(x)], {}, ValueError, "0 Teams"),
        (lambda x: [Team("x"), Team("x")], {}, ValueError, "2 Teams"),
        (lambda x: [Team("y"), Shared(x)], {}, NameError, "unbound axis name: y"),
        (lambda x: [Team(()), Shared(x)], {}, ValueError, "enclosing shard_map"),
        (lambda x: [Team("x"), Shared(x)], {"grid": 1025}, ValueError, "at most 1024 blocks"),
        (lambda x: [Team("x"), Shared(x)], {"block": 3}, ValueError, "4 ranks; use more threads"),
    ],
)
def test_bad_launches(args, geometry, error, message):
    @jax_ext.kernel(SOURCE)
    def k(x):
        return Launch(args=args(x), outputs=x, **{"grid": 1, "block": 32} | geometry)

    with pytest.raises(error, match=message):
        lower_for_gpu(over_x(k), X)


def test_vmap_axis_is_no_team():
    with pytest.raises(ValueError, match="enclosing shard_map"):
        jax.vmap(lambda x: ring_shift(x, axis_name="v"), axis_name="v")(X)


def test_old_headers_are_named(monkeypatch):
    monkeypatch.setattr(topology, "nccl_header_version", lambda: 22809)
    with pytest.raises(RuntimeError, match=r"needs NCCL 2\.32\.0, but 2\.28\.9"):
        lower_for_gpu(over_x(lambda x: cases.relay(x, x, x)), X)


OLD_LIBRARY = """
import ctypes, sys, jax, jax_ext
ctypes.CDLL(sys.argv[1])
k = jax_ext.kernel("", name="k")(
    lambda x: jax_ext.Launch(args=[jax_ext.Team("x"), x], outputs=x, grid=1, block=32))
run = jax.shard_map(k, mesh=jax.make_mesh((1,), ("x",)), in_specs=jax.P(), out_specs=jax.P("x"))
jax.jit(run).trace(jax.numpy.ones(1)).lower(lowering_platforms=("cuda",))
"""


def test_old_library_is_named(tmp_path, monkeypatch):
    library = tmp_path / "libnccl.so.2"
    command = ["g++", "-shared", "-xc", "-", "-o", library, "-Wl,-soname,libnccl.so.2"]
    source = b"int ncclGetVersion(int* code) { *code = 22809; return 0; }"
    subprocess.run(command, input=source, check=True)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run = run_python("-c", OLD_LIBRARY, library, cwd=tmp_path)
    assert re.search(r"NCCL 2\.28\.9 is loaded, but its headers are 2\.\d\d", run.stderr), (
        run.stderr
    )
