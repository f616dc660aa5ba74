"""CUDA kernels as JAX primitives, and fast operations built on them."""

from jax_ext import _built, _compiling, fp8, symmetric  # noqa: F401
from jax_ext._buffer import Buffer
from jax_ext._collective import Shared, Team
from jax_ext._compiler import CompileError
from jax_ext._device import multiprocessor_count
from jax_ext._explain import explain
from jax_ext._kernel import kernel
from jax_ext._launch import Launch
from jax_ext._numpy import from_numpy, host_empty, to_numpy
from jax_ext._ops.collectives.exchange import all_gather, all_to_all, ppermute, psum_scatter
from jax_ext._ops.collectives.reduce import pmax, pmean, pmin, psum
from jax_ext._ops.collectives.tuning import collective_tuning
from jax_ext._ops.fused.norm import psum_rms_norm
from jax_ext._ops.fused.products import all_gather_matmul, matmul_psum_scatter
from jax_ext._ops.fused.ragged import ragged_all_to_all
from jax_ext._ops.products.gated import gated_matmul
from jax_ext._ops.products.matmul import matmul
from jax_ext._ops.products.ragged import ragged_dot
from jax_ext._runtime import Runtime, memory_stats
from jax_ext._tensor_map import TensorMap

__all__ = [
    "Buffer",
    "CompileError",
    "Launch",
    "Runtime",
    "Shared",
    "Team",
    "TensorMap",
    "all_gather",
    "all_gather_matmul",
    "all_to_all",
    "collective_tuning",
    "explain",
    "fp8",
    "from_numpy",
    "gated_matmul",
    "host_empty",
    "kernel",
    "matmul",
    "matmul_psum_scatter",
    "memory_stats",
    "multiprocessor_count",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "psum_rms_norm",
    "psum_scatter",
    "ragged_all_to_all",
    "ragged_dot",
    "symmetric",
    "to_numpy",
]
