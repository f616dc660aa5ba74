"""The layer beside recordings of Hugging Face's blocks, on their parameters as they store them."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ext
from jax_ext import moe
from ops.moe.layers import assert_near

RECORDINGS = Path(__file__).parents[2] / "fixtures/transformers"


def logits(arrays, router):
    return jnp.matmul(jnp.float32(arrays["x"]), jnp.float32(arrays[router]).T, precision="highest")


def experts(arrays, routing, **options):
    weights = arrays["experts.gate_up_proj"], None, arrays["experts.down_proj"]
    return moe.experts(arrays["x"], routing.expert_ids, routing.weights, *weights, **options)


def mixtral(arrays, **options):
    return experts(arrays, moe.route(logits(arrays, "gate.weight"), 3, **options), transposed=True)


def gpt_oss(arrays):
    routing = moe.route(logits(arrays, "router.weight") + arrays["router.bias"], 3)
    biases = {
        "b_gate": arrays["experts.gate_up_proj_bias"],
        "b_down": arrays["experts.down_proj_bias"],
    }
    return experts(arrays, routing, interleaved=True, activation="clamped_swiglu", **biases)


def deepseek_v3(arrays):
    bias = arrays["gate.e_score_correction_bias"]
    routed = mixtral(arrays, score="sigmoid", bias=bias, groups=4, top_groups=2)
    shared = (arrays[f"shared_experts.{x}_proj.weight"].T for x in ("gate", "up", "down"))
    return 2.5 * routed + jax_ext.gated_mlp(arrays["x"], *shared)


BLOCKS = {
    "qwen3": functools.partial(mixtral, renormalize=False),
    "mixtral": mixtral,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek_v3,
}


def check(name, dtype, tolerance):
    with np.load(RECORDINGS / f"{name}.npz") as file:
        want = {key.removeprefix("want."): file[key] for key in file if key.startswith("want.")}
        arrays = {key: file[key].astype(dtype) for key in file if not key.startswith("want.")}

    @jax.jit
    def with_gradients(arrays):
        y, backward = jax.vjp(BLOCKS[name], arrays)
        return {"y": y, **backward(arrays["dy"])[0]}

    got = with_gradients(arrays)
    assert_near({key: got[key] for key in want}, want, tolerance)


@pytest.mark.parametrize("name", BLOCKS)
def test_in_float32(name):
    check(name, np.float32, 1e-5)


@pytest.mark.parametrize("name", BLOCKS)
def test_in_bfloat16(platform, name):
    # A pre-activation that rounds to gpt-oss's limit from above has another slope.
    check(name, jnp.bfloat16, 0.1 if name == "gpt_oss" else 0.02)
