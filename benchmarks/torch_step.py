"""The same training step in PyTorch with torch.compile, for train_step.py.

torch_step.py MODEL LAYERS BATCH SEQUENCE
"""

import json
import os
import sys
import time
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jax_ext._testing import steps, timer
from jax_ext._testing.decoder import MODELS, Config, model


def parameters(c: Config) -> dict[str, Any]:
    shapes: dict[str, Any] = {
        "qkv": ((c.heads + 2 * c.kv_heads) * c.head_size, c.hidden),
        "out": (c.hidden, c.heads * c.head_size),
        "gate_up": (*[c.experts] * bool(c.experts), 2 * c.width, c.hidden),
        "down": (*[c.experts] * bool(c.experts), c.hidden, c.width),
        "first_norm": (c.hidden,),
        "second_norm": (c.hidden,),
    }
    if c.experts:
        shapes |= {
            "router": (c.experts, c.hidden),
            "q_norm": (c.head_size,),
            "k_norm": (c.head_size,),
        }
    return {name: parameter(*shape) for name, shape in shapes.items()}


def parameter(*shape: int) -> Any:
    return (0.02 * torch.randn(shape) if len(shape) > 1 else torch.ones(shape)).requires_grad_()


def norm(x: Any, scale: Any, eps: float) -> Any:
    return functional.rms_norm(x.float(), scale.shape, scale, eps).bfloat16()


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()


def experts(x: Any, w: Any, c: Config) -> tuple[Any, Any]:
    logits = (x @ w["router"].T).float()
    chosen, ids = logits.topk(c.choices)
    by_expert, order = ids.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(c.experts, device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // c.choices], w["gate_up"].mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, w["down"].mT, ends)
    rows = rows[order.argsort()].unflatten(0, ids.shape) * chosen.softmax(-1)[..., None]
    shares = torch.diff(ends, prepend=ends[:1] * 0) / ids.numel()
    return rows.sum(1).bfloat16(), c.experts * (shares * logits.softmax(-1).mean(0)).sum()


@torch.compile
def block(x: Any, own: Any, turns: Any, c: Config) -> tuple[Any, Any]:
    w = {name: y.bfloat16() if y.ndim > 1 else y for name, y in own.items()}
    heads = (norm(x, w["first_norm"], c.eps) @ w["qkv"].T).unflatten(-1, (-1, c.head_size))
    q, k, v = heads.transpose(1, 2).split([c.heads, c.kv_heads, c.kv_heads], 1)
    if c.experts:
        q, k = norm(q, w["q_norm"], c.eps), norm(k, w["k_norm"], c.eps)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        mixed = functional.scaled_dot_product_attention(
            rotated(q, *turns), rotated(k, *turns), v, is_causal=True, enable_gqa=True
        )
    x = x + mixed.transpose(1, 2).flatten(2) @ w["out"].T
    y = norm(x, w["second_norm"], c.eps)
    if c.experts:
        y, balance = experts(y.flatten(0, 1), w, c)
        return x + y.view_as(x), balance
    gate, up = (y @ w["gate_up"].T).chunk(2, -1)
    return x + (functional.silu(gate) * up) @ w["down"].T, 0


@torch.compile
def loss(x: Any, scale: Any, head: Any, labels: Any, eps: float) -> Any:
    logits = norm(x, scale, eps).flatten(0, 1) @ head.bfloat16().T
    return functional.cross_entropy(logits.float(), labels.flatten())


def main(name: str, count: int, batch: int, sequence: int) -> None:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # Memory is tight.
    torch.set_default_device("cuda")
    c = MODELS[name]._replace(layers=count)
    layers = [parameters(c) for _ in range(count)]
    ends = parameter(c.vocabulary, c.hidden), parameter(c.hidden), parameter(c.vocabulary, c.hidden)
    trained = [*ends, *(y for own in layers for y in own.values())]
    optimizer = torch.optim.AdamW(trained, 1e-5, (0.9, 0.95), fused=True)
    half = c.head_size // 2
    angles = torch.arange(sequence)[:, None] * c.rope_base ** (-torch.arange(half) / half)
    rows, turns = torch.randint(c.vocabulary, (batch, sequence + 1)), (angles.cos(), angles.sin())
    torch.set_default_device(None)

    def turn(times: int = steps.QUEUED) -> None:
        for _ in range(times):
            x, balance = functional.embedding(rows[:, :-1], ends[0]).bfloat16(), 0
            for own in layers:
                x, more = block(x, own, turns, c)
                balance += more / count
            (loss(x, *ends[1:], rows[:, 1:], c.eps) + model.BALANCE * balance).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    start = time.perf_counter()
    turn(1)
    seconds = time.perf_counter() - start
    us = timer.medians({"": turn}, timer.wall, steps.ROUNDS)[""]
    gib = torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps({"ms": us / steps.QUEUED / 1e3, "gib": gib, "compile": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
