"""Operands for the grouped GEMMs and for fp8."""

import numpy as np

from support.arrays import whole_numbers


def random_sizes(rng, rows, groups):
    """Uneven, often with empty groups, and leaving some rows over."""
    return rng.multinomial(rows, rng.dirichlet(np.full(groups + 1, 0.4)))[:-1].astype(np.int32)


def exact_fp8(seed, shape, block):
    """Whole values and scales that are powers of two, so that products are exact in float32."""
    blocks = [-(-side // step) for side, step in zip(shape[-2:], block, strict=True)]
    scales = np.exp2(whole_numbers(seed, (*shape[:-2], *blocks), np.float32, limit=2))
    return whole_numbers(seed, shape, "float8_e4m3fn"), scales
