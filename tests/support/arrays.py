"""Arrays for tests, and their comparison."""

import jax
import jax.numpy as jnp
import numpy as np


def whole_numbers(seed, shape, dtype=jnp.bfloat16, limit=3):
    """Small integers, whose products and sums are exact in float32."""
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(dtype)


def small_operands(*shapes, dtype=jnp.bfloat16):
    """Of -1, 0 and 1, so that results this small are exact even in bfloat16."""
    return [whole_numbers(seed, shape, dtype, limit=1) for seed, shape in enumerate(shapes)]


def with_gradients(function):
    def run(*args):
        out, backward = jax.vjp(function, *args)
        return out, backward(whole_numbers(9, out.shape, out.dtype, limit=1))

    return run


def on_the_cpu(function, *args):
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.jit(function)(*args)


# Every dtype of JAX's that takes a byte or more. JAX 0.12 names three that no array can have yet.
BYTE_DTYPES = sorted(
    {
        x.dtype
        for name, x in vars(jnp).items()
        if isinstance(x, type(jnp.float32))
        and jax.dtypes.itemsize_bits(x.dtype) >= 8
        and name not in ("complex32", "bcomplex32", "float8_e5m3fnu")
    }
    | {np.dtype(bool)},
    key=str,
)


def random_bits(shape, dtype):
    limit = 2 if dtype == np.bool_ else 256
    bits = np.random.default_rng(0).integers(0, limit, (*shape, dtype.itemsize), np.uint8)
    return bits.view(dtype)[..., 0]


def assert_equal(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64))


def poisoned(function, *args):
    """Runs `function` with its result in a buffer that was filled with NaN."""
    result = jax.eval_shape(function, *args)
    poison = jnp.asarray(np.full(result.shape, np.nan, result.dtype))
    run = jax.jit(lambda _, *rest: function(*rest), donate_argnums=0, keep_unused=True)
    address = poison.unsafe_buffer_pointer()
    out = run(poison, *args)
    assert out.unsafe_buffer_pointer() == address or not out.size
    return out


def assert_close(got, want, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        for shard in a.addressable_shards:
            wanted = np.float64(np.asarray(b)[shard.index])
            limit = tolerance * (np.abs(wanted) + np.abs(wanted).mean())
            assert (np.abs(np.float64(shard.data) - wanted) <= limit).all()
