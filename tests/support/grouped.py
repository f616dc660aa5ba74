"""What the grouped products should give, in NumPy."""

import itertools

import numpy as np

from support.arrays import whole_numbers


def spans(sizes, rows, held=None, offset=0):
    """The rows of each held group."""
    ends = itertools.accumulate(map(int, sizes), initial=0)
    listed = [slice(*pair) for pair in itertools.pairwise(ends)]
    assert not listed or listed[-1].stop <= rows
    groups = range(offset, offset + (len(sizes) if held is None else held))
    return [listed[g] if 0 <= g < len(sizes) else slice(0) for g in groups]


def grouped_product(x, w, sizes, offset=0):
    out = np.zeros((len(x), w.shape[2]), np.float32)
    for matrix, span in zip(w, spans(sizes, len(x), len(w), offset), strict=True):
        out[span] = np.float32(x[span]) @ np.float32(matrix)
    return out


def grouped_outer(a, b, sizes, held=None, offset=0):
    rows = spans(sizes, len(a), held, offset)
    return np.stack([np.float32(a[span]).T @ np.float32(b[span]) for span in rows])


def random_sizes(rng, rows, groups):
    """Uneven, often with empty groups, and leaving some rows over."""
    return rng.multinomial(rows, rng.dirichlet(np.full(groups + 1, 0.4)))[:-1].astype(np.int32)


def dequantized(values, scales, block):
    spread = np.repeat(np.repeat(scales, block[0], -2), block[1], -1)
    return np.float32(values) * spread[..., : values.shape[-2], : values.shape[-1]]


def exact_fp8(seed, shape, block):
    """Whole values and scales that are powers of two, so that products are exact in float32."""
    blocks = [-(-side // step) for side, step in zip(shape[-2:], block, strict=True)]
    scales = np.exp2(whole_numbers(seed, (*shape[:-2], *blocks), np.float32, limit=2))
    return whole_numbers(seed, shape, "float8_e4m3fn"), scales
