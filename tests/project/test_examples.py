"""The examples, run as a user runs them."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.programs import on_cpu, output_of

EXAMPLES = Path(__file__).parents[2] / "examples"
MLP = EXAMPLES / "tensor_parallel_mlp.py"


@pytest.mark.parametrize(
    ("arguments", "where"), [([], "4 x cpu in 1 process"), (["--ranks", 2], "2 x cpu in 2 process")]
)
def test_mlp_on_cpu(arguments, where):
    text = output_of(MLP, *arguments, platform="cpu")
    assert f"No GPU found: running on {where}" in text
    assert "jax_ext kernels: none" in text


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mlp_on_gpu(ranks):
    text = output_of(MLP, "--ranks", ranks)
    sums = ", 2 x jax_ext_psum" if ranks > 1 else ""
    assert f"kernels: 1 x jax_ext_gated_matmul, 7 x jax_ext_matmul{sums}\n" in text


def test_sequence_parallel_mlp(platform):
    text = output_of(MLP, "--sequence-parallel", "--ranks", 2, platform=platform)
    fused = "2 x jax_ext_all_gather_matmul, 2 x jax_ext_matmul, 2 x jax_ext_matmul_psum_scatter"
    assert f"kernels: {fused if platform == 'gpu' else 'none'}\n" in text


def test_mlp_from_a_checkpoint(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.safetensors"
    shapes = {"gate": (96, 40), "up": (96, 40), "down": (40, 96)}
    tensors = {
        f"model.layers.0.mlp.{name}_proj.weight": rng.normal(size=shape).astype("bfloat16")
        for name, shape in shapes.items()
    }
    save_file(tensors, path)
    assert "hidden 40, width 96" in output_of(MLP, "--checkpoint", path, platform="cpu")
    run = on_cpu(MLP, "--checkpoint", path, "--layer", 5)
    assert run.returncode == 1
    assert "holds model.layers.5.mlp.gate_proj.weight" in run.stderr


def test_moe_layer(platform):
    text = output_of(EXAMPLES / "moe_layer.py", platform=platform)
    assert ("128 experts" in text) == (platform == "gpu")
    assert re.search(r"Step: [\d.]+ ms.*\nPeak memory: \d+ MiB", text)


def test_expert_parallel_moe_layer(platform):
    options = ["--ranks", 4, "--tokens", 2048] if platform == "gpu" else ["--ranks", 2]
    text = output_of(EXAMPLES / "moe_layer.py", *options, platform=platform)
    assert "Relative error: d_down" in text
    assert ("jax_ext_experts_up," in text and "jax_ext_dispatch" in text) == (platform == "gpu")


def test_transpose():
    assert "Transposed (1000, 2000)" in output_of(EXAMPLES / "tma_transpose.py")


def test_gemm_epilogue(platform):
    route = "one kernel" if platform == "gpu" else "the reference"
    assert route in output_of(EXAMPLES / "gemm_epilogue.py", platform=platform)


@pytest.mark.parametrize("example", ["ring_shift.py", "halo_exchange.py", "symmetric_mailbox.py"])
def test_collective_kernels(platform, example):
    options, route = (["--ranks", 3], "the kernel") if platform == "gpu" else ([], "the reference")
    assert route in output_of(EXAMPLES / example, *options, platform=platform)


def test_ring_across_hosts(platform):
    text = output_of(
        EXAMPLES / "ring_across_hosts.py", "--ranks", 4, "--hosts", 2, platform=platform
    )
    assert f"ring of 4 with the {'kernel' if platform == 'gpu' else 'reference'}" in text


ONE_RANK_FAILS = """
import argparse, time, jax
from jax_ext._testing import processes

def run(_):
    time.sleep(200) if jax.process_index() == 0 else 1 / 0

processes.main(run, argparse.ArgumentParser())
"""


def test_an_error_on_one_rank_ends_an_example(tmp_path):
    (script := tmp_path / "example.py").write_text(ONE_RANK_FAILS)
    run = on_cpu(script, "--ranks", 2)
    assert "ZeroDivisionError" in run.stderr and "The ranks exited with [-9, 1]" in run.stderr
