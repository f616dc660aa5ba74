"""Arrays that other devices can reach from one step to the next. See docs/guides/memory.md."""

from jax_ext._memory.symmetric import empty, put, zeros

__all__ = ["empty", "put", "zeros"]
