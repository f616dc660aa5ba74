"""The argument that lets a collective kernel reach its peers' buffers."""

from jax_ext._base.coercion import boolean
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.tensor_map import TensorMap


class Shared:
    """Lets the team's other ranks reach a buffer: an input, an output, an in/out or scratch.

    For a `Buffer` the kernel takes a `jax_ext::Shared<T>`. For a `TensorMap` it takes a
    `jax_ext::SharedTensorMap`, which has that map for each rank's buffer.

    With `symmetric`, the buffer is an operand that must be an array of `jax_ext.symmetric`. Peers
    reach it where it lies, and XLA makes no copy. Any other array is an error when the kernel runs.

    With `multimem`, the kernel needs the buffer's `multimem()` address. Where there is none, the
    call is an error before the kernel starts.
    """

    def __init__(
        self, target: Buffer | TensorMap, *, symmetric: bool = False, multimem: bool = False
    ) -> None:
        if not isinstance(target, Buffer | TensorMap):
            raise TypeError(f"Shared got {target!r}; pass a jax_ext.Buffer or a jax_ext.TensorMap")
        if isinstance(target, Buffer) and target.size == 0:
            raise ValueError(f"Shared got {target}, which has no address; handle that case first")
        self._target, self._symmetric = target, boolean("symmetric", symmetric)
        self._multimem = boolean("multimem", multimem)
        if multimem and isinstance(target, TensorMap):
            raise TypeError("Shared has multimem=True for a TensorMap; pass its Buffer instead")

    def __repr__(self) -> str:
        options = ", symmetric=True" * self._symmetric + ", multimem=True" * self._multimem
        return f"Shared({self._target}{options})"
