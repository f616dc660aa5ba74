"""`moe.sort`, `moe.ragged_dot` and `moe.unsort`."""

import functools

import jax
import numpy as np
import pytest
from support.arrays import assert_equal, poisoned, whole_numbers

import jax_ext
from jax_ext import moe
from jax_ext._testing.cases.ragged_dot import grouped_product
from ops.moe.layers import SIZE, assert_near, expected, seeded, with_gradients


@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    [
        (0, 2, 3),
        (5, 2, 0),
        (1, 1, 1),
        (683, 3, 31),
        (5000, 7, 128),
        (50000, 8, 1000),
        (9000, 2, 8192),
    ],
)
def test_the_sort_is_stable(platform, tokens, k, experts):
    rng = np.random.default_rng(tokens)
    for ids in [rng.integers(-2, experts + 2, (tokens, k)), rng.zipf(1.5, (tokens, k)) - 1]:
        buckets = np.where((ids >= 0) & (ids < experts), ids, experts)
        choices = np.argsort(buckets.ravel(), stable=True)
        rows = np.where(buckets < experts, np.argsort(choices).reshape(ids.shape), -1)
        sizes = np.bincount(buckets.ravel(), minlength=experts + 1)[:-1]
        assert_equal(
            moe.sort(ids, experts), moe.Permutation(*map(np.int32, (choices, rows, sizes)))
        )


def test_gathered_rows_of_no_expert_give_zeros(platform):
    x, w = whole_numbers(0, (2, 700, 75)), whole_numbers(1, (3, 75, 130))
    order = moe.sort(np.random.default_rng(0).integers(-1, 8, (2, 700, 2)), 3, expert_offset=4)
    want = grouped_product(x.reshape(-1, 75)[order.choices // 2], w, order.group_sizes.tolist())
    assert_equal(poisoned(moe.ragged_dot, x, w, order), want.astype(x.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_unsort_reads_no_row_without_an_expert(platform, dtype):
    ids = np.random.default_rng(0).integers(-1, 4, (40, 19))
    order, y = moe.sort(ids, 4), whole_numbers(0, (ids.size, 21), dtype)
    y[(ids >= 0).sum() :] = np.nan
    weights = np.where(ids < 0, np.nan, whole_numbers(1, ids.shape, np.float32))
    want = np.nansum(y[np.asarray(order.rows)] * weights[..., None], 1)
    assert_equal(poisoned(moe.unsort, y, order, weights), want.astype(dtype))


def from_parts(arrays, ids):
    order = moe.sort(ids, len(arrays["w_down"]))
    gate, up = (moe.ragged_dot(arrays["x"], arrays[name], order) for name in ("w_gate", "w_up"))
    y = jax_ext.ragged_dot(jax.nn.silu(gate) * up, arrays["w_down"], order.group_sizes)
    return moe.unsort(y, order, arrays["weights"])


def test_a_layer_of_the_parts(platform):
    arguments = seeded()
    got = jax.jit(functools.partial(with_gradients, from_parts))(*arguments)
    assert_near(got, expected(*arguments))


def test_no_tokens(platform):
    arrays, ids, dy = seeded(SIZE._replace(tokens=0))
    zeros = jax.tree.map(np.zeros_like, {"y": dy, **arrays})
    assert_equal(jax.jit(functools.partial(with_gradients, from_parts))(arrays, ids, dy), zeros)


def test_a_second_derivative_is_an_error():
    arrays, ids, _ = seeded()
    order = moe.sort(ids, 5)
    first = jax.grad(lambda x, w: moe.ragged_dot(x, w, order).sum(), 1)
    with pytest.raises(TypeError, match="first derivatives in reverse mode alone"):
        jax.grad(lambda x: first(x, arrays["w_up"]).sum())(arrays["x"])


def test_bad_arguments():
    arrays, ids, _ = seeded()
    order = moe.sort(ids, 5)
    for message, call in {
        "experts is -1": lambda: moe.sort(ids, -1),
        "not one that moe.sort made": lambda: moe.unsort(arrays["x"], order.rows),
        "a row for each of the permutation's 450": lambda: moe.unsort(arrays["x"], order),
        r"need one of \(5, 136, N\)": lambda: moe.ragged_dot(arrays["x"], arrays["w_down"], order),
        "with the same tokens": lambda: moe.ragged_dot(arrays["x"][1:], arrays["w_up"], order),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
