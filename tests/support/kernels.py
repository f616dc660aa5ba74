"""A small kernel of a user's, and what kernels lower and compile to."""

import re
import subprocess
import tempfile

import jax
from cuda.pathfinder import find_nvidia_binary_utility
from jax import P

import jax_ext
from jax_ext._kernel import lowering
from jax_ext._testing.check import BF16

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


def kernels_in(text):
    return sorted(re.findall(r'name = "jax_ext_(\w+)"', text))


def lowered(body, mesh, *shapes, dtype=BF16):
    whole = jax.NamedSharding(mesh, P())
    arrays = [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape in shapes]
    run = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return lower_for_gpu(run, *arrays)
