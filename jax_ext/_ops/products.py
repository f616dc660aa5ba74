"""The primitives that are matrix products.

An entry here has a primitive's results saved by `checkpoint_policies`, and its work counted.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jax_ext._dispatch import flops
from jax_ext._dispatch.sharding.batches import Batches
from jax_ext._ops.collective_matmul.rules import gather_p, scatter_p
from jax_ext._ops.fp8 import rules as fp8
from jax_ext._ops.gated_matmul.rules import gated_p
from jax_ext._ops.gemm.rules import gemm_p, grouped_gemm_p
from jax_ext._ops.matmul.reference import MatmulParams, sides_by_letter
from jax_ext._ops.matmul.rules import matmul_p
from jax_ext._ops.moe import rules as moe
from jax_ext._ops.moe.parts import gathered_p
from jax_ext._ops.ragged_dot.rules import ragged_p


class Product(NamedTuple):
    multiplications: Callable[..., int]  # From what the primitive's `launch` takes.
    # From the static parameters: whether both sides and the result share a dimension.
    has_batch: Callable[..., bool] = lambda **_: False


def _shares_letter(*, params: MatmulParams, **_: object) -> bool:
    return any(letter in params.a and letter in params.b for letter in params.result)


def _maps_both(
    rows: Collection[int], weights: Collection[int], *, batches: Batches, **_: object
) -> bool:
    """Whether a `vmap` runs over operands on both sides, which are at these positions."""
    return any(
        not x.operands.isdisjoint(rows) and not x.operands.isdisjoint(weights) for x in batches
    )


def _has_fp8_batch(*, params: Any, **static: Any) -> bool:
    return "s" in params.operands[0].letters or _maps_both([0, 1], [2, 3], **static)


def _of_ragged(a: Any, b: Any, *_: Any, params: Any) -> int:
    return a.size * b.shape[-2 if params.transpose_weights else -1]


def _of_one_rank(x: Any, w: Any, *, params: Any, **_: object) -> int:
    return math.prod(params.sides(x, w))


PRODUCTS = {
    matmul_p: Product(
        lambda a, b, params: math.prod(sides_by_letter(a, b, params).values()), _shares_letter
    ),
    ragged_p: Product(_of_ragged, functools.partial(_maps_both, [0], [1])),
    gated_p: Product(
        lambda x, w, *_, params: 2 * x.size * w.shape[-1],
        functools.partial(_maps_both, [0], [1, 2]),
    ),
    **dict.fromkeys(
        [gemm_p, grouped_gemm_p], Product(lambda a, b, *_, params: a.size * params.columns(b))
    ),
    fp8.product_p: Product(fp8.multiplications, _has_fp8_batch),
    **dict.fromkeys(
        [fp8.product_gradients_p, fp8.gate_p, fp8.experts_p, fp8.mlp_gradients_p],
        Product(fp8.multiplications),
    ),
    moe.experts_p: Product(moe.multiplications),
    gathered_p: Product(lambda x, b, rows, *_, params: rows.size * x.shape[-1] * b.shape[-1]),
    gather_p: Product(lambda *x, peers, **static: peers.team.size * _of_one_rank(*x, **static)),
    scatter_p: Product(_of_one_rank),
}

flops.multiplications.update({key: product.multiplications for key, product in PRODUCTS.items()})
flops.multiplications[fp8.quantize_p] = lambda *_, **__: 0
