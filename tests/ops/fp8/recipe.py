"""The recipe in NumPy: products in float64 of the values that quantised operands stand for."""

import jax
import jax.numpy as jnp
import numpy as np


def uneven(seed, shape):
    """Normal numbers whose size changes along both of the last dimensions."""
    rng = np.random.default_rng(seed)
    down, across = (np.repeat(np.exp(rng.normal(size=n // 50 + 1)), 50)[:n] for n in shape[-2:])
    return np.float32(rng.standard_normal(shape) * down[:, None] * across)


def rounded(x, block, power_of_two=False, bits=24):
    """Block by block. A scale is rounded up to `bits` significant ones."""
    x, result = np.float32(x), np.zeros(np.shape(x))
    for down in range(0, x.shape[-2], 128):
        for across in range(0, x.shape[-1], 128):
            at = ..., slice(down, down + 128), slice(across, across + 128)
            axes = tuple(axis for axis in (-2, -1) if block[axis] > 1)
            scale = np.maximum(abs(x[at]).max(axes, keepdims=True) * np.float32(1 / 448), 2.0**-126)
            fraction, exponent = np.frexp(np.float64(scale))
            steps = 2.0 ** (1 if power_of_two else bits)
            scale = np.float32(np.ldexp(np.ceil(fraction * steps) / steps, exponent))
            result[at] = np.float64((x[at] / scale).astype(jnp.float8_e4m3fn)) * scale
    return result


class Recipe:
    def __init__(self, power_of_two=False):
        self.rows = lambda x: rounded(x, (1, 128), power_of_two)
        self.tokens = lambda x: rounded(x, (128, 1), power_of_two, bits=8)
        self.weights = lambda x: rounded(x, (128, 128), power_of_two)

    def product(self, x, w, dy):
        """The result, and the gradients of x and w."""
        x, w = self.rows(x), self.weights(w)
        return x @ w, self.rows(dy) @ w.mT, self.tokens(x).mT @ self.tokens(dy)

    def mlp(self, x, w_gate, w_up, w_down, dy, b_gate=0, b_up=0, weight=1):
        """With SiLU. The result lacks a router's `weight`, whose gradient comes last."""
        x, (w_gate, w_up, w_down) = self.rows(x), map(self.weights, (w_gate, w_up, w_down))
        gate, up = (narrow(narrow(x @ w) + b) for w, b in [(w_gate, b_gate), (w_up, b_up)])
        y = self.rows(gate * sigmoid(gate) * up) @ w_down
        gate, up, unweighted = self.rows(gate), self.rows(up), narrow(self.rows(dy) @ w_down.T)
        s, d_hidden = sigmoid(gate), weight * unweighted
        hidden = gate * s * up
        d_pair = narrow(d_hidden * up * s * (1 + gate * (1 - s))), narrow(d_hidden * gate * s)
        return (
            y,
            self.rows(d_pair[0]) @ w_gate.T + self.rows(d_pair[1]) @ w_up.T,
            *(self.tokens(x).T @ self.tokens(d) for d in d_pair),
            self.tokens(narrow(weight * hidden)).T @ self.tokens(dy),
            *(self.tokens(d).sum(0) for d in d_pair),
            (unweighted * hidden).sum(1),
        )


def narrow(x):
    return np.float64(np.asarray(x).astype(jnp.bfloat16))


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def by_groups(function, sizes, x, weights, dy, offset=0):
    """A result, the rows' gradient and those of `weights`, from a function of one group."""
    y, dx, gradients = np.zeros(dy.shape), np.zeros(x.shape), [np.zeros(w.shape) for w in weights]
    for held in range(len(weights[0])):
        own = slice(sum(sizes[: offset + held]), sum(sizes[: offset + held + 1]))
        y[own], dx[own], *found = function(x[own], *(w[held] for w in weights), dy[own])
        for gradient, value in zip(gradients, found, strict=False):
            gradient[held] = value
    return y, dx, *gradients


def step(function):
    """Of the arrays and then a cotangent: the result, and each gradient."""

    def run(*arrays):
        y, backward = jax.vjp(function, *arrays[:-1])
        return y, *backward(arrays[-1].astype(y.dtype))

    return run


def assert_near(got, want, tolerance):
    """In norm."""
    for at, (a, b) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        assert a.shape == b.shape, at
        error, size = np.linalg.norm(np.float64(a) - np.float64(b)), np.linalg.norm(np.float64(b))
        assert error <= tolerance * size, f"array {at} is off by {error / size}"
