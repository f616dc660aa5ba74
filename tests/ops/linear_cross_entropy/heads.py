"""Seeded operands of the loss head, and its results from the definition, in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext

ALL_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 5.0}


def seeded(tokens, words, hidden, dtype=jnp.bfloat16, spread=3, seed=0):
    """x, w, the labels and a cotangent. Some labels are ignored, or at the vocabulary's ends."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((tokens, hidden), np.float32)
    w = random.standard_normal((hidden, words), np.float32) * spread / hidden**0.5
    labels = random.integers(0, words, tokens, np.int32)
    labels[1::7], labels[2::7], labels[3::7] = -100, 0, words - 1
    return x.astype(dtype), w.astype(dtype), labels, random.standard_normal(tokens, np.float32)


def expected(x, w, labels, g, label_smoothing=0, z_loss=0, soft_cap=None):
    x, w = np.float64(x), np.float64(w)
    logits = soft_cap * np.tanh(x @ w / soft_cap) if soft_cap else x @ w
    shifted = logits - logits.max(1, keepdims=True)
    total = logits.max(1) + np.log(np.exp(shifted).sum(1))
    target = (labels[:, None] == np.arange(w.shape[1])) * (1 - label_smoothing)
    target = target + label_smoothing / w.shape[1]
    counts = labels != -100
    loss = total - (target * logits).sum(1) + z_loss * total**2
    slopes = np.exp(logits - total[:, None]) * (1 + 2 * z_loss * total[:, None]) - target
    slopes *= (g * counts)[:, None] * (1 - (logits / soft_cap) ** 2 if soft_cap else 1)
    return loss * counts, slopes @ w.T, x.T @ slopes


def with_gradients(x, w, labels, g, head=jax_ext.linear_cross_entropy, **options):
    loss, backward = jax.vjp(lambda x, w: head(x, w, labels, **options), x, w)
    return loss, *backward(g)


def assert_near(got, want, tolerance=0.005):
    """The losses to float32's rounding, and the gradients in norm."""
    np.testing.assert_allclose(np.asarray(got[0]), want[0], 2e-5, 2e-5)
    for a, b in zip(got[1:], want[1:], strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(np.float64(a) - b) <= tolerance * np.linalg.norm(b) + 1e-30


def check(tokens, words, hidden, dtype=jnp.bfloat16, transposed=False, **options):
    x, w, *rest = operands = seeded(tokens, words, hidden, dtype)
    run = jax.jit(lambda *arrays: with_gradients(*arrays, transposed=transposed, **options))
    loss, dx, dw = run(x, w.T.copy() if transposed else w, *rest)
    assert (loss.dtype, dx.dtype, dw.dtype) == (np.float32, dtype, dtype)
    assert_near((loss, dx, dw.T if transposed else dw), expected(*operands, **options))
