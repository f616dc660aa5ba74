"""Answers a prompt with SmolLM2-135M-Instruct, split over devices with jax_ext's operations.

It decodes greedily, checks every position's logits against plain JAX in float32, and prints the
speed, the error and the kernels.
"""

import argparse
import statistics
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import llama_checkpoint
import numpy as np
import plain_llama
from jax import P
from jax.sharding import Mesh
from reporting import describe_devices, describe_kernels
from sharding import shard

from jax_ext._testing import processes
from jax_ext._testing.processes import say

# Rounding errors depend on the weights and the depth, so the limit is a multiple of plain JAX's
# own in bfloat16. On the CPU, ours are 0.4 to 0.9 times those.
ERROR_MARGIN = 2
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"


class Request(NamedTuple):
    config: llama.Config
    tensors: dict[str, np.ndarray]
    tokenizer: Any
    prompt: list[int]
    stop_tokens: list[int]


class Answer(NamedTuple):
    tokens: list[int]
    logits: np.ndarray  # Of the prompt's tokens, and then of these.
    step_seconds: float
    kernels: str


def load(options: argparse.Namespace) -> Request:
    """Checks the options before it fetches the weights."""
    config, context, stop_tokens = llama_checkpoint.describe(options.model)
    if options.ranks and not config.splits_over(options.ranks):
        choices = list(filter(config.splits_over, range(1, config.kv_heads + 1)))
        sys.exit(
            f"--ranks is {options.ranks}, but it must divide the model's {config.kv_heads} "
            f"key-value heads and its width, {config.width}; use one of {choices}."
        )
    if (layers := options.layers or config.layers) > config.layers:
        sys.exit(f"--layers is {layers}, but the model has {config.layers}; use that or fewer.")
    config = config._replace(layers=layers)

    tokenizer = llama_checkpoint.read_tokenizer(options.model, config)
    if None in map(tokenizer.token_to_id, [TURN_START, TURN_END]):
        problem = f"only chats marked with {TURN_START} and {TURN_END} are implemented"
        llama_checkpoint.refuse(options.model, f"{problem}, and its tokenizer lacks them")
    chat = f"{TURN_START}user\n{options.prompt}{TURN_END}\n{TURN_START}assistant\n"
    prompt = tokenizer.encode(chat, add_special_tokens=False).ids
    if len(prompt) + options.tokens > context:
        sys.exit(
            f"--prompt takes {len(prompt)} tokens and --tokens is {options.tokens}, but the "
            f"model's context holds {context}; shorten one of them."
        )
    tensors = llama_checkpoint.read_tensors(options.model, config)
    return Request(config, tensors, tokenizer, prompt, stop_tokens)


def generate(request: Request, most_tokens: int, mesh: Mesh) -> Answer:
    """Prints the text as it comes. It compiles two programs: the prompt's, and one token's."""
    config = request.config
    weights = llama.sharded_weights(config, request.tensors, mesh)
    cache = llama.empty_cache(config, len(request.prompt) + most_tokens, mesh)
    prompt = shard(np.array(request.prompt, np.int32), P(), mesh)
    logits, cache, token = llama.step(config, mesh, weights, cache, prompt)
    decode = llama.step.lower(config, mesh, weights, cache, token).compile()

    text = request.tokenizer.decode_stream(skip_special_tokens=True)
    tokens, all_logits, seconds = [], [np.asarray(logits)], []
    for _ in range(most_tokens):
        tokens.append(np.asarray(token).item())
        say(text.step(tokens[-1]) or "", end="")
        start = time.perf_counter()
        logits, cache, token = jax.block_until_ready(decode(weights, cache, token))
        seconds.append(time.perf_counter() - start)
        all_logits.append(np.asarray(logits))
        if tokens[-1] in request.stop_tokens:
            break
    say()
    kernels = describe_kernels(decode.as_text() or "")
    return Answer(tokens, np.concatenate(all_logits), statistics.median(seconds), kernels)


def position_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Relative to the logits' spread. Their mean changes no probability, and would hide errors."""
    return np.std(got - want, axis=-1) / np.std(want, axis=-1)


def check(request: Request, answer: Answer) -> None:
    """Plain JAX reads our tokens, since at a near tie it could rightly choose others."""
    inputs = request.config, request.tensors, request.prompt + answer.tokens
    want = plain_llama.logits(*inputs, jnp.float32)
    errors = position_errors(answer.logits, want)
    rounding = position_errors(plain_llama.logits(*inputs, jnp.bfloat16), want).max()
    of_prompt, of_answer = np.split(errors, [len(request.prompt)])
    say(
        f"Worst error of the logits against float32: prompt {of_prompt.max():.2e}, "
        f"answer {of_answer.max():.2e}; plain JAX in bfloat16 {rounding:.2e}"
    )
    wrong = np.flatnonzero(~(errors <= ERROR_MARGIN * rounding))  # NaN is wrong too.
    if wrong.size:
        sys.exit(
            f"The logits differ from plain JAX's at {wrong.size} of {errors.size} positions, first "
            f"at {wrong[0]}: the error there is {errors[wrong[0]]:.2e}, and the limit is "
            f"{ERROR_MARGIN * rounding:.2e}."
        )


def run(options: argparse.Namespace) -> None:
    request = load(options)
    config = request.config
    ranks = max(filter(config.splits_over, range(1, jax.device_count() + 1)))
    say(describe_devices(ranks), f"JAX {jax.__version__}, bfloat16.")
    say(f"{options.model}, {config.layers} layers, {len(request.prompt)} tokens of prompt\n")
    answer = generate(request, options.tokens, Mesh(jax.devices()[:ranks], llama.AXIS))
    say(f"\n{len(answer.tokens)} tokens at {1 / answer.step_seconds:.1f} tokens/s, the median")
    say("jax_ext kernels:", answer.kernels)
    check(request, answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default=llama_checkpoint.DEFAULT_MODEL,
        help="a folder, or a name on the Hugging Face hub (default: %(default)s)",
    )
    parser.add_argument("--layers", type=processes.positive, help="keep only the first so many")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument(
        "--tokens", type=processes.positive, default=64, help="the most to generate (default: 64)"
    )
    processes.main(run, parser, before_ranks=load)


if __name__ == "__main__":
    main()
