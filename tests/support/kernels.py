"""A small kernel of a user's, and what kernels lower and compile to."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from jax import P

import jax_ext
from jax_ext._kernel import lowering
from jax_ext._testing.check import BF16
from support.arrays import whole_numbers

SAXPY = """
__global__ void saxpy(const float* x, const float* y, float* out, float scale, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = scale * x[i] + y[i];
}
"""


@jax_ext.kernel(SAXPY, reference=lambda x, y, scale=2.0: scale * x + y)
def saxpy(x, y, *, scale=2.0):
    out = jax_ext.Buffer(x.shape, x.dtype)
    return jax_ext.Launch(
        args=[x, y, out, scale, x.size], outputs=out, grid=-(-x.size // 128), block=128
    )


def lower_for_gpu(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def plan_of(function, *args):
    """The plan of the last kernel that `function` calls directly."""
    *_, plan = [
        e.params["plan"] for e in jax.make_jaxpr(function)(*args).eqns if "plan" in e.params
    ]
    return plan


def machine_code(function, *args):
    return disassemble(lowering.build(plan_of(function, *args)).cubin)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def spills(code):
    return re.findall(r"\b(?:STL|LDL)\b", code)


def assert_pipelined(code):
    assert not spills(code)
    assert "UTMALDG" in code
    # ptxas waits after every instruction when it serialises them.
    assert code.count("GMMA.") > 2 * code.count("WARPGROUP.DEPBAR") > 0


def kernels_in(text):
    return sorted(re.findall(r'name = "jax_ext_(\w+)"', text))


def lowered(body, mesh, *shapes, dtype=BF16):
    whole = jax.NamedSharding(mesh, P())
    arrays = [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape in shapes]
    run = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return lower_for_gpu(run, *arrays)


GATHER_ROWS = """
#include <jax_ext/hopper.cuh>
struct Tile { int row; float scale; };
struct Params {
  const float* biases[2];
  jax_ext::TensorMap table;
  Tile tiles[2];
  float* out;
};
__global__ void gather_rows(const __grid_constant__ Params params) {
  __shared__ alignas(128) float rows[4 * 32];
  __shared__ jax_ext::Mbarrier arrived;
  const Tile tile = params.tiles[blockIdx.x];
  if (threadIdx.x == 0) {
    arrived.init(1);
    arrived.arrive_expecting(sizeof rows);
    jax_ext::tma_load(rows, params.table, arrived, tile.row, 0);
  }
  __syncthreads();
  arrived.wait(0);
  const float* bias = params.biases[blockIdx.x];
  params.out[blockIdx.x * 128 + threadIdx.x] +=
      tile.scale * rows[threadIdx.x] + (bias ? bias[threadIdx.x % 32] : 0);
}"""


@jax_ext.kernel(
    GATHER_ROWS,
    reference=lambda table, bias: jnp.concatenate([2 * table[9:13] + bias[5:], -table[1:5]]),
)
def gather_rows(table, bias):
    out = jax_ext.Buffer((8, 32), table.dtype, zeroed=True)
    params = {
        "biases": [bias.offset(5), None],
        "table": jax_ext.TensorMap(table, (4, 32)),
        "tiles": [{"row": 9, "scale": 2}, (1, -1)],
        "out": out,
    }
    return jax_ext.Launch(args=[params], outputs=out, grid=2, block=128)


_table, _bias = whole_numbers(0, (16, 32), np.float32), whole_numbers(1, 37, np.float32)
GATHERED = SimpleNamespace(
    operands=(_table, _bias), result=np.concatenate([2 * _table[9:13] + _bias[5:], -_table[1:5]])
)

REVERSE_GRID = """
#include <cooperative_groups.h>
__global__ void reverse_grid(float* x) {
  const auto grid = cooperative_groups::this_grid();
  if (blockIdx.x % 3 == 0) __nanosleep(20000);
  const float value = x[grid.size() - 1 - grid.thread_rank()];
  grid.sync();
  x[grid.thread_rank()] = value;
}"""


@jax_ext.kernel(REVERSE_GRID, reference=lambda x: x[::-1])
def reverse_grid(x):
    return jax_ext.Launch(args=[x], outputs=x, grid=x.size // 64, block=64)
