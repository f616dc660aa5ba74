"""Seeded expert layers in every layout, and what they should give."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from support.arrays import on_the_cpu

from jax_ext import moe


class Size(NamedTuple):
    tokens: int = 150
    hidden: int = 136
    width: int = 200
    experts: int = 5
    k: int = 3


SIZE = Size()


def seeded(size=SIZE, biases=False, seed=0, dtype=jnp.bfloat16):
    """The float arguments, the ids and a cotangent. Ids repeat, and some are padding."""
    rng, (tokens, hidden, width, experts, k) = np.random.default_rng(seed), size

    def normal(*shape, fan_in=1):
        return (rng.standard_normal(shape, np.float32) / fan_in**0.5).astype(dtype)

    arrays = {
        "x": normal(tokens, hidden),
        "weights": rng.random((tokens, k), np.float32),
        "w_gate": normal(experts, hidden, width, fan_in=hidden),
        "w_up": normal(experts, hidden, width, fan_in=hidden),
        "w_down": normal(experts, width, hidden, fan_in=width),
    }
    if biases:
        sides = {"b_gate": width, "b_up": width, "b_down": hidden}
        arrays |= {name: normal(experts, side) for name, side in sides.items()}
    return arrays, rng.integers(-1, experts + 1, (tokens, k), np.int32), normal(tokens, hidden)


def stored(arrays, fusion="separate", transposed=False):
    """Weights or their gradients, as a checkpoint of that layout has them."""
    arrays = dict(arrays)
    for kind in "wb" if fusion != "separate" else "":
        if f"{kind}_up" in arrays:
            pair = arrays[f"{kind}_gate"], arrays.pop(f"{kind}_up")
            both = np.stack(pair, -1 if fusion == "interleaved" else -2)
            arrays[f"{kind}_gate"] = both.reshape(*pair[0].shape[:-1], -1)
    return {name: x.mT if transposed and name[:2] == "w_" else x for name, x in arrays.items()}


def ours(arrays, ids, **options):
    return moe.experts(expert_ids=ids, **{"w_up": None, **arrays}, **options)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def plain(arrays, ids, activation=swiglu):
    """Every token goes through every expert."""

    def bias(name):
        return arrays[name][:, None] if name in arrays else 0

    gate, up = (
        jnp.einsum("th,ehn->etn", arrays["x"], arrays[f"w_{name}"]) + bias(f"b_{name}")
        for name in ("gate", "up")
    )
    results = activation(gate, up) @ arrays["w_down"] + bias("b_down")
    shares = jnp.einsum("tk,tke->te", arrays["weights"], jax.nn.one_hot(ids, len(results)))
    return jnp.einsum("te,eth->th", shares, results)


def with_gradients(layer, arrays, ids, dy, **options):
    y, backward = jax.vjp(lambda arrays: layer(arrays, ids, **options), arrays)
    return {"y": y, **backward(dy)[0]}


def run(arrays, ids, dy, **options):
    return jax.jit(functools.partial(with_gradients, ours, **options))(arrays, ids, dy)


def expected(arrays, ids, dy, **options):
    wide, dy = jax.tree.map(np.float32, (arrays, dy))
    found = on_the_cpu(functools.partial(with_gradients, plain, **options), wide, ids, dy)
    return jax.tree.map(np.asarray, found)


def assert_near(got, want, tolerance=0.015):
    """In norm, and ten times that in each row, so that one wrong row or column shows."""
    assert got.keys() == want.keys()
    for name, wanted in want.items():
        assert got[name].shape == wanted.shape, name
        error, wanted = np.float32(got[name]) - np.float32(wanted), np.float32(wanted)
        assert np.linalg.norm(error) <= tolerance * np.linalg.norm(wanted), name
        for axis in range(wanted.ndim)[-2:] if wanted.size else ():
            norms = np.linalg.norm(wanted, axis=axis)
            limit = 10 * tolerance * np.maximum(norms, norms.mean())
            assert (np.linalg.norm(error, axis=axis) <= limit).all(), name
