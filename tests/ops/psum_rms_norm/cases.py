"""Checks of `psum_rms_norm` on any devices, beside NumPy. Each takes a 1-D mesh."""

import functools

import jax.numpy as jnp
import numpy as np
from support.arrays import assert_close, whole_numbers
from support.mesh import assert_shards, derivatives, on_vmap_axis, per_rank

from jax_ext._testing.cases.psum_rms_norm import expect_norm, norm, plain_norm
from jax_ext._testing.check import BF16
from ops.collectives.cases import ALGORITHMS, by_each_algorithm


def norms_of_any_shape(mesh):
    for seed, (shape, dtypes) in enumerate(
        [
            ((1, 8192), [BF16] * 3),
            ((3, 5, 1003), [BF16, np.float32, np.float32]),
            ((70, 40), [np.float32, np.float16, BF16]),
            ((150, 2056), [np.float16] * 3),
        ]
    ):
        arrays = [
            whole_numbers(seed + at, (mesh.size, *side), dtype, 9)
            for at, (side, dtype) in enumerate(zip([shape, shape, shape[-1:]], dtypes, strict=True))
        ]
        normed, rows = expect_norm(*arrays)
        first, *others = per_rank(mesh, by_each_algorithm(norm))(*arrays)
        assert first[0].dtype == normed.dtype
        assert_close(first[0], normed, 4 * jnp.finfo(normed.dtype).eps)
        assert_shards([first[1], *(other[1] for other in others)], [rows] * len(ALGORITHMS))
        for other in others:
            assert_close(other[0], normed, 4 * jnp.finfo(normed.dtype).eps)


def norm_derivatives_equal_those_of_lax(mesh):
    shapes = [(4, 64), (4, 64), (64,)]
    arrays = [whole_numbers(at, (mesh.size, *s), np.float32) + 0.1 for at, s in enumerate(shapes)]
    want = on_vmap_axis(functools.partial(derivatives, plain_norm), *arrays)
    assert_close(per_rank(mesh, functools.partial(derivatives, norm))(*arrays), want, 1e-4)


def a_rows_norm_has_the_same_bits_in_any_batch(mesh):
    def body(x, residual, weight):
        results = [by_each_algorithm(norm)(x[:n], residual[:n], weight) for n in (1, 3, 40)]
        rows = jnp.stack([normed[0] for by_algorithm in results for normed, _ in by_algorithm])
        return (rows == rows[0]).all()

    random, shapes = np.random.default_rng(0), [(40, 2900), (40, 2900), (2900,)]
    arrays = [random.normal(size=(mesh.size, *shape)).astype(np.float32) for shape in shapes]
    assert_shards(per_rank(mesh, body)(*arrays), np.True_)
