"""`moe.route`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.arrays import assert_equal, on_the_cpu, whole_numbers

from jax_ext import moe


@pytest.mark.parametrize(
    ("experts", "k", "dtype"),
    [
        (1, 1, "float32"),
        (8, 8, "float16"),
        (60, 4, "bfloat16"),
        (129, 70, "float32"),
        (4096, 9, "bfloat16"),
    ],
)
def test_ties_break_as_in_lax(platform, experts, k, dtype):
    logits = whole_numbers(0, (3, 43, experts), jnp.dtype(dtype))
    odd = np.float32([-np.inf, -0.0, 0.0, np.inf, np.nan])
    logits[0] = np.random.default_rng(0).choice(odd, logits.shape[1:])
    logits[1, 0] = -np.inf
    largest, places = on_the_cpu(lambda x: lax.top_k(x, k), np.float32(logits))
    got = moe.route(logits, k)
    assert_equal(got.expert_ids, places)
    np.testing.assert_allclose(got.weights, jax.nn.softmax(largest), 1e-5)
    assert got.counts.tolist() == np.bincount(np.ravel(places), minlength=experts).tolist()


def plain_route(logits, k, score="softmax", renormalize=True, bias=0, groups=1, top_groups=1):
    scores = getattr(jax.nn, score)(logits)
    keys = (scores + bias).reshape(len(logits), groups, -1)
    of_groups = jnp.sort(keys)[..., -2:].sum(-1, keepdims=True)
    is_kept = of_groups >= jnp.sort(of_groups, 1)[:, -top_groups, None]
    ids = lax.top_k(jnp.where(is_kept, keys, -np.inf).reshape(logits.shape), k)[1]
    weights = jnp.take_along_axis(scores, ids, 1)
    weights /= weights.sum(1, keepdims=True) if renormalize else 1
    counts = jnp.bincount(ids.ravel(), length=logits.shape[1])
    return moe.Routing(ids, weights, scores / scores.sum(1, keepdims=True), counts)


BIAS = np.random.default_rng(1).normal(-1, 0.1, 64).astype(np.float32)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    "choice", [{}, {"bias": BIAS, "groups": 8, "top_groups": 3}], ids=["free", "limited"]
)
def test_results_and_gradients(platform, score, renormalize, choice):
    logits = np.random.default_rng(0).standard_normal((50, 64), np.float32)

    def with_gradient(route, logits):
        def loss(logits):
            found = route(logits, 6, score=score, renormalize=renormalize, **choice)
            balance = found.counts @ found.probabilities.mean(0)
            return balance + (found.weights * found.expert_ids).sum(), found

        return jax.grad(loss, has_aux=True)(logits)

    got = jax.jit(functools.partial(with_gradient, moe.route))(logits)
    want = on_the_cpu(functools.partial(with_gradient, plain_route), logits)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_scores_that_round_alike_keep_their_order(platform, score):
    found = moe.route(np.float32([[-300, -200, -250], [30, 40, 35]]), 2, score=score)
    assert found.expert_ids.tolist() == [[1, 2], [1, 2]]
    np.testing.assert_allclose(found.weights.sum(1), 1, 1e-6)


def test_a_masked_expert_of_a_kept_group_comes_before_other_groups(platform):
    bias = np.float32([0, 0, 0, 0, 9, 9, -np.inf, -np.inf])
    found = moe.route(np.zeros((1, 8), np.float32), 4, bias=bias, groups=2, top_groups=1)
    assert found.expert_ids.tolist() == [[4, 5, 6, 7]]


def test_no_tokens_and_vmap(platform):
    found = moe.route(np.zeros((0, 8), np.float32), 2, groups=2, top_groups=1)
    assert found.weights.shape == (0, 2) and found.counts.tolist() == [0] * 8
    logits = whole_numbers(0, (3, 5, 8))
    assert_equal(jax.vmap(lambda x: moe.route(x, 2))(logits)[:2], moe.route(logits, 2)[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits": np.zeros((2, 8), np.int32)}, "pass floats of shape"),
        ({"k": 9}, "k is 9, but a token has 8 experts"),
        ({"k": 0}, "k is 0"),
        ({"k": 3, "groups": 4, "top_groups": 1}, "k is 3, but a token has 2 experts"),
        ({"groups": 3}, "use a divisor of the 8 experts"),
        ({"groups": 2}, "top_groups is None"),
        ({"top_groups": 2}, "top_groups is 2"),
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"bias": np.zeros(7)}, r"bias has shape \(7,\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe.route(**{"logits": np.zeros((2, 8), np.float32), "k": 2, **options})
