"""A long run of different collectives in one JAX program, each checked on the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from ops.collectives.cases import ALGORITHMS

import jax_ext
from jax_ext._testing.check import ring

CALLS_IN_A_ROUND = 6 * len(ALGORITHMS) + 4

DAWDLE = """
__global__ void dawdle(void*, const unsigned* microseconds) {
  for (unsigned i = 0; i < *microseconds; ++i) __nanosleep(1000);
}
"""


@jax_ext.kernel(DAWDLE, reference=lambda x, _: x)
def dawdle(x, microseconds):
    return jax_ext.Launch(args=[x, microseconds], outputs=x, grid=1, block=1)


def noise(seed, *shape):
    """Whole numbers from -1 to 2, which differ with the seed and with every index."""
    x = seed * np.uint32(0x9E3779B9) + jnp.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ x >> 15) * np.uint32(factor)
    return (x >> 30).astype(np.int32) - 1


def _round(seed):
    """Pairs of a result and what it should be. Every rank can work out all the ranks' inputs."""
    size, rank = lax.axis_size("x"), lax.axis_index("x")

    def mine(everyones, salt):
        chance = noise(seed + salt, size, 2)[rank]
        return dawdle(everyones[rank], jnp.uint32(40 * (chance == 2).all()))

    for at, settings in enumerate(ALGORITHMS):
        dtype, count = [(np.float32, 37), (jnp.bfloat16, 1500), (np.int32, 9000)][at]
        x = noise(seed + 100 * at, size, size, count).astype(dtype)
        with jax_ext.collective_tuning(**settings):
            yield jax_ext.psum(mine(x, at), "x"), x.sum(0, dtype)
            yield jax_ext.all_gather(x[rank, 0], "x"), x[:, 0]
            yield jax_ext.psum_scatter(mine(x, at + 10), "x"), x.sum(0, dtype)[rank]
            yield jax_ext.all_to_all(x[rank], "x", 0, 0), x[:, rank]
            yield jax_ext.ppermute(x[rank], "x", ring(size)), x[(rank - 1) % size]
            yield jax_ext.pmax(x[rank, 1], "x"), x[:, 1].max(0)

    x, w = noise(seed + 1, size, 2 * size, 16), noise(seed + 2, size, 16, 16)
    a, b = (y.astype(jnp.bfloat16) for y in (x, w))

    def times(x, w):
        return (x[..., None] * w[..., None, :, :]).sum(-2)

    yield jax_ext.all_gather_matmul(mine(a, 20), b[rank], "x"), times(x.reshape(-1, 16), w[rank])
    yield (
        jax_ext.matmul_psum_scatter(a[rank], b[rank], "x"),
        times(x, w).sum(0).reshape(size, 2, 16)[rank],
    )
    yield jax_ext.psum_rms_norm(a[rank], a[0], b[0, 0], "x")[1], x.sum(0) + x[0]
    twos, places = jnp.full(size, 2), 2 * jnp.arange(size)
    slices = places, twos, twos * rank, twos
    got = jax_ext.ragged_all_to_all(a[rank], 0 * a[0], *slices, axis_name="x")
    yield got, x.reshape(size, size, 2, 16)[:, rank].reshape(-1, 16)


def mixed_calls(seed, *, rounds):
    """The wrong elements, and the calls that were checked."""

    def step(number, counts):
        pairs = list(_round((seed * rounds + number.astype(np.uint32)) * 1000))
        wrong = sum((got != want.astype(got.dtype)).sum() for got, want in pairs)
        return counts[0] + wrong, counts[1] + len(pairs)

    return jax.lax.fori_loop(0, rounds, step, (0, 0))
