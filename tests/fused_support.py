"""The fused operations in NumPy. Every array has the ranks along its first axis."""

import jax.numpy as jnp
import numpy as np

BF16 = np.dtype(jnp.bfloat16)


def _products(x, w):
    return np.stack([np.float32(a) @ np.float32(b) for a, b in zip(x, w, strict=True)]).astype(
        x.dtype
    )


def expect_gathered(x, w):
    return _products(np.stack([np.concatenate(x)] * len(x)), w)


def expect_scattered(x, w):
    return np.stack(np.split(np.float32(_products(x, w)).sum(0).astype(x.dtype), len(x)))


def expect_norm(x, residual, weight, eps):
    total = np.float32(x).sum(0).astype(x.dtype)
    rows = (np.float32(total) + np.float32(residual)).astype(jnp.result_type(x, residual))
    wide, scales = np.float64(rows), np.float64(weight).reshape(len(x), *[1] * (x.ndim - 2), -1)
    normed = wide / np.sqrt(np.square(wide).mean(-1, keepdims=True) + eps) * scales
    return normed.astype(x.dtype), rows


def traded(x):
    """From an entry for each slice that a rank sends to one for each that it gets, and back."""
    return x.reshape(len(x), len(x), -1).swapaxes(0, 1).reshape(x.shape)


def random_slices(seed, ranks, per_peer, rows, overlapping=False):
    """Skewed slices, some empty, with gaps and in no order; and the rows that a receiver needs."""
    random, count = np.random.default_rng(seed), ranks * per_peer
    odds = random.dirichlet(np.full(count, 0.3), ranks)
    sizes = np.stack([random.multinomial(rows * 3 // 4, p) for p in odds])

    def placed(sizes, slack):
        order = random.permutation(len(sizes))
        gaps = random.multinomial(slack, np.full(len(sizes), 1 / len(sizes)))
        return ((sizes[order] + gaps).cumsum() - sizes[order])[np.argsort(order)]

    here = np.stack([placed(mine, rows // 4) for mine in sizes])
    there = traded(np.stack([placed(arriving, 3) for arriving in traded(sizes)]))
    here = here % (rows // 4) if overlapping else here
    return np.int32([here, sizes, there, traded(sizes)]), int((there + sizes).max()) + 1


def _each_slice(*slices):
    ranks, count = slices[0].shape
    for rank, at in np.ndindex(ranks, count):
        here, size, there = (int(vector[rank, at]) for vector in slices[:3])
        if size:
            peer = at // (count // ranks)
            yield (rank, slice(here, here + size)), (peer, slice(there, there + size))


def expect_sent(operand, output, *slices):
    result = output.copy()
    for here, there in _each_slice(*slices):
        result[there] = operand[here]
    return result


def expect_fetched(source, rows, *slices):
    result = np.zeros((len(source), rows, *source.shape[2:]), np.float32)
    for here, there in _each_slice(*slices):
        result[here] += source[there]
    return result.astype(source.dtype)
