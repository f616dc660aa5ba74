"""CUDA kernels as JAX primitives, and fast operations built on them."""

# The first stops an import that cannot work, and the second hooks JAX's compiler.
from jax_ext._base import built as _built  # noqa: F401, I001
from jax_ext._kernel import compiling as _compiling  # noqa: F401

from jax_ext import checkpoint_policies, fp8, moe, symmetric, testing
from jax_ext._base.devices import multiprocessor_count
from jax_ext._compiler import CompileError
from jax_ext._dispatch.explain import explain
from jax_ext._dispatch.gin import Gin
from jax_ext._dispatch.team import Team
from jax_ext._gemm.custom import GemmConfig
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch
from jax_ext._kernel.shared import Shared
from jax_ext._kernel.tensor_map import TensorMap
from jax_ext._memory.host import from_numpy, host_empty, to_numpy
from jax_ext._memory.runtime import Runtime, memory_stats
from jax_ext._ops.collective_matmul.api import all_gather_matmul, matmul_psum_scatter
from jax_ext._ops.collectives.exchange import all_gather, all_to_all, ppermute, psum_scatter
from jax_ext._ops.collectives.reduce import pmax, pmean, pmin, psum
from jax_ext._ops.collectives.tuning import collective_tuning
from jax_ext._ops.collectives.varying import pvary
from jax_ext._ops.gated_matmul.api import gated_matmul
from jax_ext._ops.gated_matmul.mlp import gated_mlp
from jax_ext._ops.gemm.api import gemm
from jax_ext._ops.linear_cross_entropy.api import linear_cross_entropy
from jax_ext._ops.matmul.api import matmul
from jax_ext._ops.matmul.general import dot_general, einsum
from jax_ext._ops.overlap.api import (
    Future,
    all_gather_start,
    all_to_all_start,
    pmax_start,
    pmean_start,
    pmin_start,
    ppermute_start,
    psum_scatter_start,
    psum_start,
    start,
)
from jax_ext._ops.psum_rms_norm.api import psum_rms_norm
from jax_ext._ops.ragged_all_to_all.api import ragged_all_to_all
from jax_ext._ops.ragged_dot.api import ragged_dot
from jax_ext._ops.ragged_dot.general import ragged_dot_general
from jax_ext._ops.rms_norm.api import rms_norm
from jax_ext._ops.rotary_qkv.api import rotary_qkv
from jax_ext._tools.autotune import autotune
from jax_ext._tools.flax_models import adopt

__all__ = [
    "Buffer",
    "CompileError",
    "Future",
    "GemmConfig",
    "Gin",
    "Launch",
    "Runtime",
    "Shared",
    "Team",
    "TensorMap",
    "adopt",
    "all_gather",
    "all_gather_matmul",
    "all_gather_start",
    "all_to_all",
    "all_to_all_start",
    "autotune",
    "checkpoint_policies",
    "collective_tuning",
    "dot_general",
    "einsum",
    "explain",
    "fp8",
    "from_numpy",
    "gated_matmul",
    "gated_mlp",
    "gemm",
    "host_empty",
    "kernel",
    "linear_cross_entropy",
    "matmul",
    "matmul_psum_scatter",
    "memory_stats",
    "moe",
    "multiprocessor_count",
    "pmax",
    "pmax_start",
    "pmean",
    "pmean_start",
    "pmin",
    "pmin_start",
    "ppermute",
    "ppermute_start",
    "psum",
    "psum_rms_norm",
    "psum_scatter",
    "psum_scatter_start",
    "psum_start",
    "pvary",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_general",
    "rms_norm",
    "rotary_qkv",
    "start",
    "symmetric",
    "testing",
    "to_numpy",
]
