"""examples/generate.py, on a tiny random model and on the real one."""

import argparse
import collections
import functools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import generate
import jax
import jax.numpy as jnp
import llama
import llama_checkpoint
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import save_file
from support.kernels import lower_for_gpu
from support.programs import on_cpu, output_of

GENERATE = Path(generate.__file__)
SPECIAL_TOKENS = [generate.TURN_START, generate.TURN_END]
CHARACTERS = ["\n", *map(chr, range(32, 127))]
# SmolLM2's heads, with a smaller MLP, depth and vocabulary.
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 576,
    "intermediate_size": 384,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 128,
    "max_position_embeddings": 128,
    "rope_theta": 100000,
    "rms_norm_eps": 1e-5,
    "eos_token_id": [],  # So that every answer has its full length.
}
# In two layers, each with three plain products, and then the logits' product.
KERNELS = {"jax_ext_gated_matmul": 2, "jax_ext_matmul": 7, "jax_ext_psum_rms_norm": 4}


def write_config(folder, **changes):
    config = {key: value for key, value in (CONFIG | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(folder, special_tokens=SPECIAL_TOKENS):
    """It has a token for each character."""
    vocabulary = {token: index for index, token in enumerate(special_tokens + CHARACTERS)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **flags}
            for token in special_tokens
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_weights(folder):
    rng = np.random.default_rng(0)

    def random(shape):
        """Norms differ from each other, and products keep their inputs' size."""
        if len(shape) == 1:
            return rng.uniform(0.5, 1.5, shape)
        return rng.normal(size=shape) / shape[1] ** 0.5

    shapes = llama_checkpoint.tensor_shapes(llama_checkpoint.describe(str(folder)).config)
    tensors = {name: random(shape).astype(jnp.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_config(folder)
    write_tokenizer(folder)
    write_weights(folder)
    return folder


@pytest.fixture
def copy(model, tmp_path):
    """Of the model, for a test to change."""
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def patch_llama(monkeypatch):
    """Replaces a function of llama.py. jit must not reuse a program from before or after."""
    llama.step.clear_cache()
    yield functools.partial(monkeypatch.setattr, llama)
    llama.step.clear_cache()


def load(model, **changes):
    options = {"model": str(model), "ranks": 3, "layers": None, "prompt": "Hi", "tokens": 4}
    return generate.load(argparse.Namespace(**options | changes))


def three_cpus():
    return Mesh(jax.devices("cpu")[:3], llama.AXIS)


def answer_to(request):
    return generate.generate(request, 4, three_cpus())


def checked_output(*arguments, platform="cpu"):
    text = output_of(GENERATE, *arguments, platform=platform)
    line = r"float32: prompt (\S+), answer (\S+); plain JAX in bfloat16 (\S+)"
    # The example's limit follows its reference, so this one is fixed.
    assert all(0 < float(error) < 0.05 for error in re.search(line, text).groups())
    return text


def test_three_ranks_on_cpu(model):
    text = checked_output("--model", model, "--tokens", 4, "--layers", 1, "--ranks", 3)
    assert "No GPU found: running on 3 x cpu in 3 process" in text
    assert ", 1 layers" in text
    assert text.count("\n4 tokens at") == 1
    assert "jax_ext kernels: none" in text


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ranks",
    [["--ranks", 3], pytest.param([], marks=pytest.mark.several_gpus(least=3))],
    ids=["processes", "one process"],
)
def test_on_gpu(model, ranks):
    text = checked_output("--model", model, "--tokens", 8, *ranks, platform="gpu")
    kernels = ", ".join(f"{count} x {name}" for name, count in KERNELS.items())
    assert f"jax_ext kernels: {kernels}\n" in text


def test_the_real_model_from_the_hub():
    text = checked_output("--tokens", 6)
    assert "3 x cpu in 1 process" in text
    assert "SmolLM2-135M-Instruct, 30 layers" in text
    assert "The capital of France is Paris" in text


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_real_shapes_take_the_kernels(copy, tokens):
    write_config(copy, intermediate_size=1536, vocab_size=49152, tie_word_embeddings=True)
    config, mesh = llama_checkpoint.describe(str(copy)).config, three_cpus()
    shapes = llama_checkpoint.tensor_shapes(config)
    tensors = {name: np.zeros(shape, jnp.bfloat16) for name, shape in shapes.items()}
    program = lower_for_gpu(
        functools.partial(llama.step, config, mesh),
        llama.sharded_weights(config, tensors, mesh),
        llama.empty_cache(config, 80, mesh),
        np.zeros(tokens, np.int32),
    )
    assert collections.Counter(re.findall(r'name = "(jax_ext_\w+)"', program)) == KERNELS


def test_it_decodes_greedily_until_a_stop_token(model):
    request = load(model)
    answer = answer_to(request)
    assert answer.tokens == answer.logits[len(request.prompt) - 1 : -1].argmax(-1).tolist()
    generate.check(request, answer)
    stopped = answer_to(request._replace(stop_tokens=answer.tokens[1:2]))
    assert stopped.tokens == answer.tokens[: answer.tokens.index(answer.tokens[1]) + 1]


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_one_wrong_position_is_caught(model, position, factor):
    request = load(model)
    answer = answer_to(request)
    answer.logits[position] *= factor
    count = len(answer.logits)
    with pytest.raises(SystemExit, match=f"1 of {count} positions, first at {position % count}:"):
        generate.check(request, answer)


def test_a_cache_that_drops_a_token_is_caught(model, patch_llama):
    """The prompt's logits are right, so only the check of the answer's can see it."""
    attend = llama.attend

    def overwrite_last_token(config, qkv, start, *cache):
        return attend(config, qkv, jnp.maximum(start - 1, 0), *cache)

    patch_llama("attend", overwrite_last_token)
    request = load(model, layers=1)
    with pytest.raises(SystemExit, match=f"first at {len(request.prompt)}:"):
        generate.check(request, answer_to(request))


def test_a_wrong_rotation_is_caught(model, patch_llama):
    rotate = llama.rotate
    patch_llama("rotate", lambda heads, positions, base: rotate(heads, positions, 10000))
    request = load(model, layers=1)
    with pytest.raises(SystemExit, match="The logits differ"):
        generate.check(request, answer_to(request))


def test_a_sum_that_lacks_a_rank_fails_the_run(model):
    faulty = """
import generate, jax, jax_ext

right = jax_ext.psum_rms_norm
jax_ext.psum_rms_norm = lambda x, *args, axis_name, **options: right(
    x * (jax.lax.axis_index(axis_name) < 2), *args, axis_name, **options
)
generate.main()
"""
    run = on_cpu("-P", "-c", faulty, "--model", model, "--tokens", 2, "--layers", 1)
    assert run.returncode == 1
    assert "The logits differ from plain JAX's" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", 2], r"--ranks is 2, but it must divide .* 3 key-value heads.*one of \[1, 3\]"),
        (["--ranks", 3, "--layers", 3], "--layers is 3, but the model has 2; use that or fewer"),
        (["--ranks", 3, "--tokens", 100], "--tokens is 100, but the model's context holds 128"),
        (["--ranks", 3, "--model", "/no/such/folder"], "--model /no/such/folder: there is no such"),
    ],
)
def test_bad_options_are_refused_before_ranks_start(model, monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "argv", list(map(str, [GENERATE, "--model", model, *arguments])))
    monkeypatch.delattr(generate.processes, "run")
    with pytest.raises(SystemExit, match=message):
        generate.main()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'its model_type is "gpt2", and only "llama" is implemented'),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'its rope_type is "yarn"'),
        ({"hidden_size": None}, "config.json has no 'hidden_size'"),
        ({"intermediate_size": 192}, r"gate_proj.weight has shape \(384, 576\), but .* \(192, "),
        ({"num_hidden_layers": 3}, "model.safetensors cannot be read .*model.layers.2"),
        ({"vocab_size": 64}, "tokenizer.json has 98 tokens, but config.json says 64"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, changes, message):
    write_config(copy, **changes)
    with pytest.raises(SystemExit, match=f"--model .*{message}"):
        load(copy)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_refused(copy, file):
    os.truncate(copy / file, 100)
    with pytest.raises(SystemExit, match=f"--model .*: {file} (is not JSON|cannot be read)"):
        load(copy)
    (copy / file).unlink()
    with pytest.raises(SystemExit, match=f"--model .*: the folder has no {file}"):
        load(copy)


def test_a_tokenizer_without_chat_marks_is_refused(copy):
    write_tokenizer(copy, special_tokens=["<s>"])
    with pytest.raises(SystemExit, match="its tokenizer lacks them"):
        load(copy)
