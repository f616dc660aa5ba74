"""CUDA kernels as JAX primitives, and fast operations built on them."""

from jax_ext._buffer import Buffer
from jax_ext._compiler import CompileError
from jax_ext._device import multiprocessor_count
from jax_ext._kernel import kernel
from jax_ext._launch import Launch
from jax_ext._ops.matmul import matmul
from jax_ext._ops.psum import psum
from jax_ext._tensor_map import TensorMap

__all__ = [
    "Buffer",
    "CompileError",
    "Launch",
    "TensorMap",
    "kernel",
    "matmul",
    "multiprocessor_count",
    "psum",
]
