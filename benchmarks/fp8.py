"""jax_ext.fp8: its product beside peers, its quantiser beside a copy, and layers beside bf16."""

import functools
import importlib.util
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import harness
import jax
import torch
from moe import SHAPES, normal, routed, seeded
from ragged_dot import as_tensor, profiled, relative_error

import jax_ext
from jax_ext import fp8, moe
from jax_ext._ops.fp8.formats import Rows
from jax_ext._ops.fp8.kernels.steps import KernelSteps

# N and K of DeepSeek-V3's dense products, and the rows of decoding and of training.
WEIGHTS = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
ROWS = (64, 128, 4096)
EACH_TARGET, MEAN_TARGET, QUANTIZER_TARGET, SAVED_TARGET = 1.0, 1.05, 0.9, 0.6
MLP_TARGET, EXPERTS_TARGET = 1.4, 1.35
ROTATED_BYTES = 1 << 28  # Several times L2.


def in_rotation(calls: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]) -> dict[str, float]:
    """Times each function on its sets. They take turns, so that none finds its operands in L2."""
    turns = itertools.count()

    def call(function: Callable[..., Any], sets: Sequence[Any], _: int) -> Any:
        return function(*sets[next(turns) % len(sets)])

    return profiled({name: functools.partial(call, *pair) for name, pair in calls.items()})


def cublas(x: Any, x_scales: Any, w: Any, w_scales: Any) -> torch.Tensor:
    return torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.bfloat16)


def deep_gemm(x: Any, x_scales: Any, w: Any, w_scales: Any) -> torch.Tensor:
    from deep_gemm import fp8_gemm_nt

    y = torch.empty(len(x), len(w), dtype=torch.bfloat16, device=x.device)
    fp8_gemm_nt((x, x_scales), (w, w_scales), y)
    return y


def for_peers(x: Any, w: Any) -> Sequence[torch.Tensor]:
    """Their scales of x are column-major."""
    x, x_scales, w, w_scales = map(as_tensor, (*x, *w))
    return x, x_scales.T.contiguous().T, w, w_scales


def products() -> None:
    ours, peers, ratios = jax.jit(fp8.matmul), {"cuBLAS": cublas}, []
    if importlib.util.find_spec("deep_gemm"):
        peers["DeepGEMM"] = deep_gemm
    else:
        print("DeepGEMM is left out; build it from its repository to time it.")
    for n, k in WEIGHTS:
        count = math.ceil(ROTATED_BYTES / (n * k))
        weights = [fp8.quantize(normal(n, k), (128, 128)) for _ in range(count)]
        for m in ROWS:
            x = fp8.quantize(normal(m, k))
            sets = [(x, w) for w in weights]
            theirs = [for_peers(*pair) for pair in sets]
            for peer in peers.values():
                assert relative_error(ours(*sets[0]), peer(*theirs[0])) < harness.TOLERANCE
            times = in_rotation({"ours": (ours, sets), **{x: (peers[x], theirs) for x in peers}})
            ratios.append(min(times[x] for x in peers) / times["ours"])
            harness.report(f"{m}x{n}x{k}", times, dict.fromkeys(peers, EACH_TARGET), 2 * m * n * k)
    mean = harness.at_least(statistics.geometric_mean(ratios), MEAN_TARGET)
    print(f"Geometric mean of the speeds over the faster peer: {mean}")


def quantizer() -> None:
    """The copy moves as many bytes."""
    ways = {
        "rows": fp8.quantize,
        "rows and tokens": lambda x: KernelSteps(False, None, 1).quantize(x, Rows(), True, True),
        "weights, both ways": lambda x: jax.tree.leaves(fp8.quantize_weights(x))[1:],
    }
    for shape, (name, function) in itertools.product([(4096, 7168), (16384, 7168)], ways.items()):
        sets, run = [[normal(*shape)] for _ in range(4)], jax.jit(function)
        moved = sum(x.nbytes for x in jax.tree.leaves([sets[0], run(*sets[0])]))
        copied = [[torch.randn(moved // 8, device="cuda")] for _ in sets]
        times = in_rotation({"ours": (run, sets), "copy": (torch.neg, copied)})
        label = f"quantising {shape[0]}x{shape[1]}, {name}, {moved / times['ours'] / 1e6:.2f} TB/s"
        harness.report(label, times, {"copy": QUANTIZER_TARGET})


def compare(label: str, layer: Callable[..., Any], operands: Any, dy: Any, target: float) -> None:
    """A forward and a backward pass, with all their quantising."""

    @functools.partial(jax.jit, static_argnums=0)
    def step(in_fp8: bool, operands: Any, dy: jax.Array) -> Any:
        y, backward = jax.vjp(functools.partial(layer, fp8=in_fp8), *operands)
        return y, *backward(dy)

    def saved(in_fp8: bool) -> list[int]:
        """All bytes, and those of activations."""
        vjp = functools.partial(jax.vjp, functools.partial(layer, fp8=in_fp8))
        arrays = jax.tree.leaves(jax.eval_shape(lambda *x: vjp(*x)[1], *operands))
        activations = [x for x in arrays if x.shape[0] == len(dy)]
        return [sum(x.size * x.dtype.itemsize for x in some) for some in (arrays, activations)]

    for got, want in zip(*(step(x, operands, dy) for x in (True, False)), strict=True):
        assert (error := relative_error(got, as_tensor(want))) < 0.1, f"{label} is off by {error}"
    # Only the result is kept, so that a burst fits the memory.
    calls = {
        "ours": lambda _: step(True, operands, dy)[0],
        "bf16": lambda _: step(False, operands, dy)[0],
    }
    harness.report(label, profiled(calls), {"bf16": target})
    shares = (ours / bf16 for ours, bf16 in zip(saved(True), saved(False), strict=True))
    for what, share in zip(["bytes", "activations"], shares, strict=True):
        print(f"{label}: saves {share:.3f} of the {what} {harness.below(share, SAVED_TARGET)}")


def gated_mlp() -> None:
    shapes = [(4096, 14336), (4096, 14336), (14336, 4096)]
    operands = [normal(8192, 4096), *(normal(*shape, fan_in=shape[0]) for shape in shapes)]
    compare("Llama-3-8B's gated_mlp", jax_ext.gated_mlp, operands, normal(8192, 4096), MLP_TARGET)


def experts() -> None:
    shape = SHAPES["DeepSeek-V3/8"]

    def layer(x: jax.Array, router: jax.Array, *weights: jax.Array, fp8: bool) -> jax.Array:
        routing = moe.route(x @ router, shape.k)
        return moe.experts(x, routing.expert_ids, routing.weights, *weights, fp8=fp8)

    uniform, dy = seeded(shape)
    for routing in ("uniform", "skewed"):
        compare(f"experts, {routing}", layer, routed(uniform, routing), dy, EXPERTS_TARGET)


def main() -> None:
    runs = {run.__name__: run for run in (products, quantizer, gated_mlp, experts)}
    for name in harness.start_parts(__doc__, [*runs]):
        runs[name]()


if __name__ == "__main__":
    main()
