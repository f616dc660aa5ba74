"""The examples, run as a user runs them."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.programs import on_cpu, run_python

EXAMPLES = Path(__file__).parents[2] / "examples"
MLP = EXAMPLES / "tensor_parallel_mlp.py"


@pytest.mark.parametrize(
    ("arguments", "where"), [([], "4 x cpu in 1 process"), (["--ranks", 2], "2 x cpu in 2 process")]
)
def test_mlp_on_cpu(arguments, where):
    run = on_cpu(MLP, *arguments)
    assert run.returncode == 0, run.stderr
    assert f"No GPU found: running on {where}" in run.stdout
    assert "jax_ext kernels: none" in run.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mlp_on_gpu(ranks):
    run = run_python(MLP, "--ranks", ranks)
    assert run.returncode == 0, run.stderr
    sums = ", 2 x jax_ext_psum" if ranks > 1 else ""
    assert f"kernels: 1 x jax_ext_gated_matmul, 7 x jax_ext_matmul{sums}\n" in run.stdout


def test_sequence_parallel_mlp(platform):
    arguments = MLP, "--sequence-parallel", "--ranks", 2
    run = run_python(*arguments) if platform == "gpu" else on_cpu(*arguments)
    assert run.returncode == 0, run.stderr
    fused = "2 x jax_ext_all_gather_matmul, 2 x jax_ext_matmul, 2 x jax_ext_matmul_psum_scatter"
    assert f"kernels: {fused if platform == 'gpu' else 'none'}\n" in run.stdout


def test_mlp_from_a_checkpoint(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.safetensors"
    shapes = {"gate": (96, 40), "up": (96, 40), "down": (40, 96)}
    tensors = {
        f"model.layers.0.mlp.{name}_proj.weight": rng.normal(size=shape).astype("bfloat16")
        for name, shape in shapes.items()
    }
    save_file(tensors, path)
    run = on_cpu(MLP, "--checkpoint", path)
    assert run.returncode == 0, run.stderr
    assert "hidden 40, width 96" in run.stdout
    run = on_cpu(MLP, "--checkpoint", path, "--layer", 5)
    assert run.returncode == 1
    assert "holds model.layers.5.mlp.gate_proj.weight" in run.stderr


def test_moe_layer(platform):
    example = EXAMPLES / "moe_layer.py"
    run = run_python(example) if platform == "gpu" else on_cpu(example)
    assert run.returncode == 0, run.stderr
    assert ("128 experts" in run.stdout) == (platform == "gpu")
    assert re.search(r"Step: [\d.]+ ms.*\nPeak memory: \d+ MiB", run.stdout)


def test_expert_parallel_moe_layer(platform):
    arguments = EXAMPLES / "moe_layer.py", "--ranks"
    run = (
        run_python(*arguments, 4, "--tokens", 2048) if platform == "gpu" else on_cpu(*arguments, 2)
    )
    assert run.returncode == 0, run.stderr
    assert "error when a rank gets no token" in run.stdout
    assert ("2 x jax_ext_ragged_all_to_all," in run.stdout) == (platform == "gpu")


def test_transpose():
    run = run_python(EXAMPLES / "tma_transpose.py")
    assert run.returncode == 0, run.stderr
    assert "Transposed (1000, 2000)" in run.stdout


@pytest.mark.parametrize("example", ["ring_shift.py", "halo_exchange.py", "symmetric_mailbox.py"])
def test_collective_kernels(platform, example):
    if platform == "gpu":
        run, route = run_python(EXAMPLES / example, "--ranks", 3), "the kernel"
    else:
        run, route = on_cpu(EXAMPLES / example), "the reference"
    assert run.returncode == 0, run.stderr
    assert route in run.stdout
