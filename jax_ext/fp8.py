"""Block-scaled e4m3 arrays and their product, in the format of DeepSeek-V3's checkpoints."""

from jax_ext._ops.fp8.api import matmul, quantize

__all__ = ["matmul", "quantize"]
