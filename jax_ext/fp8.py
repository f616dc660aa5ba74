"""Training and serving in block-scaled e4m3, by DeepSeek-V3's recipe and in its format."""

from jax_ext._ops.fp8.api import matmul, quantize, quantize_weights
from jax_ext._ops.fp8.formats import Tokens, Weights
from jax_ext._ops.fp8.products import dot_general, einsum, ragged_dot

__all__ = [
    "Tokens",
    "Weights",
    "dot_general",
    "einsum",
    "matmul",
    "quantize",
    "quantize_weights",
    "ragged_dot",
]
