"""`linear_cross_entropy` with both gradients, beside its bare products, plain JAX and Liger.

Give it sizes as TOKENSxWORDSxHIDDEN. It needs PyTorch, and liger-kernel for that peer.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness
import jax
import jax.numpy as jnp
import torch
from jax import lax

import jax_ext
from jax_ext._testing import timer
from jax_ext._testing.cases.linear_cross_entropy import plain

SIZES = ["8192x128256x4096", "16384x151936x2048", "81920x128256x4096"]
OVER_PRODUCTS, MOST_GIB, CHUNK = 1.12, 1, 2048
WHOLE_LOGITS = 1 << 32  # The most for which the unchunked contenders fit.
PRODUCTS = "the three products"


def with_gradients(head: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *operands: head(*operands).mean(), (0, 1))


def products(x: jax.Array, w: jax.Array, _: jax.Array) -> Any:
    logits = x @ w
    return 0, (logits @ w.T, x.T @ logits)


def in_bfloat16(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    """Rounded logits are less exact than the other contenders'."""
    logits, is_label = jnp.float32(x @ w), labels[:, None] == jnp.arange(w.shape[1])
    return jax.nn.logsumexp(logits, 1) - jnp.where(is_label, logits, 0).sum(1)


def chunked(x: jax.Array, w: jax.Array, labels: jax.Array) -> Any:
    """Three products too, as each chunk's gradients follow its loss."""

    def add(sums: Any, chunk: Any) -> Any:
        rows, ids = chunk
        logits = jnp.matmul(rows, w, preferred_element_type=jnp.float32)
        total, is_label = jax.nn.logsumexp(logits, 1), ids[:, None] == jnp.arange(w.shape[1])
        slopes = ((jnp.exp(logits - total[:, None]) - is_label) / len(x)).astype(x.dtype)
        loss = (total - jnp.take_along_axis(logits, ids[:, None], 1)[:, 0]).sum() / len(x)
        return (sums[0] + loss, sums[1] + rows.T @ slopes), slopes @ w.T

    chunks = x.reshape(-1, CHUNK, x.shape[1]), labels.reshape(-1, CHUNK)
    (loss, dw), dx = lax.scan(add, (jnp.float32(0), jnp.zeros_like(w)), chunks)
    return loss, (dx.reshape(x.shape), dw)


def with_liger(*operands: jax.Array) -> Callable[[], Any]:
    liger = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    x, w, labels = map(torch.from_dlpack, operands)
    x, w, labels = x.requires_grad_(), w.T.contiguous().requires_grad_(), labels.long()

    def run() -> Any:
        loss = liger.LigerFusedLinearCrossEntropyFunction.apply(x, w, labels)[0]
        dx, dw = torch.autograd.grad(loss, (x, w))
        torch.cuda.synchronize()
        return loss.detach(), (dx, dw)

    return run


def measure(tokens: int, words: int, hidden: int) -> None:
    ((x, w),) = harness.random_inputs([(tokens, hidden), (hidden, words)], most=1)
    operands = x, w * 2 / hidden**0.5, jax.random.randint(jax.random.key(1), (tokens,), 0, words)
    tied = x, operands[1].T, operands[2]
    functions: dict[str, Any] = {
        "ours": with_gradients(jax_ext.linear_cross_entropy),
        "chunked": chunked,
    }
    if tokens * words <= WHOLE_LOGITS:
        functions |= {
            PRODUCTS: products,
            "f32 logits": with_gradients(plain),
            "bf16 logits": with_gradients(in_bfloat16),
        }
    functions["tied"] = with_gradients(
        functools.partial(jax_ext.linear_cross_entropy, transposed=True)
    )
    given = {name: tied if name == "tied" else operands for name in functions}
    lowered = [jax.jit(function).lower(*given[name]) for name, function in functions.items()]
    with ThreadPoolExecutor() as threads:
        programs = dict(zip(functions, threads.map(lambda y: y.compile(), lowered), strict=True))
    calls: dict[str, Any] = {
        name: lambda run=run, name=name: jax.block_until_ready(run(*given[name]))
        for name, run in programs.items()
    }
    if importlib.util.find_spec("liger_kernel"):
        calls["Liger"] = with_liger(*operands)

    loss, gradients = calls["chunked"]()
    for name, call in calls.items():
        got, own = call()
        for x, want in zip(map(jnp.from_dlpack, own), gradients, strict=True):
            error = harness.distance(x if x.shape == want.shape else x.T, want)
            assert name == PRODUCTS or (abs(float(got) / loss - 1) < 1e-3 and error < 0.03), name
    times = timer.medians(calls, timer.wall, 5)
    print(f"{tokens}x{words}x{hidden}")
    for name, us in times.items():
        line = f"  {name}: {us / 1e3:.2f} ms, {us / times['ours']:.3f} of ours"
        if name in programs:
            gib = programs[name].memory_analysis().temp_size_in_bytes / 2**30
            line += f", {gib:.2f} GiB {harness.below(gib, MOST_GIB) * (name == 'ours')}"
        if name == PRODUCTS:
            ratio = times["ours"] / us
            line += f"; ours over it {ratio:.3f} {harness.below(ratio, OVER_PRODUCTS)}"
        print(line, flush=True)


if __name__ == "__main__":
    harness.start_beside_torch()
    for size in sys.argv[1:] or SIZES:
        measure(*map(int, size.split("x")))
