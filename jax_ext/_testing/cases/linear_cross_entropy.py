"""`linear_cross_entropy`'s record."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._testing.case import Case, by_sides, gemm_flops
from jax_ext._testing.check import Comparison, Needs, gradients, whole_operands

# Tokens, words and hidden size.
_CHECKED, _TIMED = (300, 1001, 72), (4096, 49152, 2048)


def plain(x: Any, w: Any, labels: Any) -> jax.Array:
    logits = jnp.matmul(x, w, preferred_element_type=np.float32)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def _log_shares(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    logits = x @ w
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def _expect(x: np.ndarray, w: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.take_along_axis(_log_shares(x, w), labels[..., None], -1)[..., 0]


def _expect_gradients(x: Any, w: Any, labels: Any, g: Any, factor: Any = np.positive) -> Any:
    is_label = labels[..., None] == np.arange(w.shape[-1])
    of_logits = g[..., None] * (np.exp(_log_shares(x, w)) - is_label)
    return factor(of_logits) @ factor(w.mT), factor(x.mT) @ factor(of_logits)


def _with_labels(operands: Any, random: np.random.Generator) -> list[np.ndarray]:
    x, w, *rest = operands
    return [x, w, random.integers(0, w.shape[-1], x.shape[:-1], np.int32), *map(np.float32, rest)]


def cases(ranks: int) -> Iterator[Case]:
    def shapes(tokens: int, words: int, hidden: int) -> list[tuple[int, ...]]:
        return [(tokens, hidden), (hidden, words)]

    draw = whole_operands(ranks, *shapes(*_CHECKED), _CHECKED[:1])
    backward = Comparison(
        gradients(jax_ext.linear_cross_entropy),
        lambda random: _with_labels(draw(random), random),
        _expect_gradients,
        tolerance=2**-6,  # Both factors of a term, the result and NumPy's are rounded to bf16.
        magnitudes=functools.partial(_expect_gradients, factor=abs),
    )
    yield Case(
        "linear_cross_entropy",
        Needs.DEVICE,
        ours=jax_ext.linear_cross_entropy,
        plain=plain,
        baseline="logsumexp of float32 logits",
        expect=_expect,
        shapes=shapes,
        checked={"forward": _CHECKED},
        timed=by_sides(_TIMED),
        timed_gradients=[_TIMED],
        flops=gemm_flops,
        tolerance=2**-16,
        variants={"gradients": backward},
        complete_checked=_with_labels,
        complete_timed=lambda arrays, key: [
            *arrays,
            jax.random.randint(key, arrays[0].shape[:1], 0, arrays[1].shape[1]),
        ],
    )
