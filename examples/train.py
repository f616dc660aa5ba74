"""Trains a decoder on text, with jax_ext or in plain JAX. Without a GPU, keep to a small model.

train.py --model Llama-3-8B --layers 8 --batch 2 --sequence 4096 [--plain | --fp8]
train.py --model HuggingFaceTB/SmolLM2-135M-Instruct --text mine.txt --save checkpoints
"""

import argparse
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import decoder
import jax
import llama_checkpoint
import numpy as np
import optax
import orbax.checkpoint as orbax
from reporting import describe_devices, describe_kernels
from tqdm import tqdm

from jax_ext._testing import processes
from jax_ext._testing.processes import positive, say

PEAK_FLOPS = 989e12  # Of an H100 or H200 SXM in bfloat16.
WARM_UP = 20


def pretrained(model: str) -> tuple[decoder.Config, Any, Any]:
    """A Hugging Face checkpoint's config, its tensors as our parameters, and its tokenizer."""
    c = llama_checkpoint.describe(model).config
    tensors = llama_checkpoint.read_tensors(model, c)

    def layer(at: int) -> Any:
        def read(name: str) -> np.ndarray:
            return tensors[f"model.layers.{at}.{name}.weight"].T

        heads = (c.kv_heads, -1, c.head_size)
        qkv = [read(f"self_attn.{x}_proj").reshape(c.hidden, *heads) for x in "qkv"]
        return {
            "first_norm": {"scale": read("input_layernorm")},
            "qkv": {"kernel": np.concatenate(qkv, 2)},
            "out": {"kernel": read("self_attn.o_proj").reshape(*heads, c.hidden)},
            "second_norm": {"scale": read("post_attention_layernorm")},
            "gate_up": np.stack([read("mlp.gate_proj"), read("mlp.up_proj")], 1),
            "down": read("mlp.down_proj"),
        }

    tied = c.output_name != "lm_head.weight"
    parameters = {
        "embedding": tensors["model.embed_tokens.weight"],
        **{f"layer{at}": layer(at) for at in range(c.layers)},
        "norm": {"scale": tensors["model.norm.weight"]},
        **({} if tied else {"head": tensors[c.output_name]}),
    }
    sizes = {name: x for name, x in c._asdict().items() if name != "output_name"}
    config = decoder.Config(**sizes, tied=tied)
    tokenizer = llama_checkpoint.read_tokenizer(model, c)
    return config, {"params": jax.tree.map(np.float32, parameters)}, tokenizer


def read_rows(paths: list[Path], tokenizer: Any, sequence: int) -> np.ndarray:
    """Each row's last token starts the next. Without a tokenizer, the tokens are bytes."""
    tokens = []
    for path in paths:
        try:
            text = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            sys.exit(f"--text {path}: {error}. Give files of UTF-8 text.")
        ids = (
            tokenizer.encode(text, add_special_tokens=False).ids if tokenizer else [*text.encode()]
        )
        tokens.append(np.array(ids, np.int32))
    if len(joined := np.concatenate(tokens)) <= sequence:
        sys.exit(f"--text has {len(joined)} tokens; give more than --sequence, {sequence}.")
    return np.lib.stride_tricks.sliding_window_view(joined, sequence + 1)[::sequence]


def make_mesh(options: argparse.Namespace, c: decoder.Config) -> jax.sharding.Mesh:
    data, left = divmod(jax.device_count(), options.expert * options.tensor)
    if left:
        sys.exit(f"--expert times --tensor must divide the {jax.device_count()} devices.")
    if rule := c.broken_rule(data, options.expert, options.tensor):
        sys.exit(f"For --model {options.model} on {jax.device_count()} devices, {rule}.")
    if options.batch % (parts := data * options.expert):
        sys.exit(
            f"--batch is {options.batch}; use a multiple of the {parts} devices that split it."
        )
    devices = np.reshape(jax.devices(), (data, options.expert, options.tensor))
    return jax.sharding.Mesh(devices, decoder.AXES)


def open_checkpoints(folder: Path) -> orbax.CheckpointManager:
    try:  # Now, and not at the first save.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"--save {folder}: {error}. Give a folder that can be written.")
    kept = orbax.CheckpointManagerOptions(max_to_keep=2)
    return orbax.CheckpointManager(folder.resolve(), options=kept)


def run(options: argparse.Namespace) -> None:
    if options.learning_rate is not None and not 0 < options.learning_rate < 1:
        sys.exit(f"--learning-rate is {options.learning_rate}; use one between 0 and 1.")
    config, parameters, tokenizer = decoder.MODELS.get(options.model), None, None
    if config is None:
        config, parameters, tokenizer = pretrained(options.model)
    if options.layers and parameters:
        sys.exit("--layers is for a model that starts from random weights; leave it out.")
    config = config._replace(layers=options.layers or config.layers)
    rows, mesh = read_rows(options.text, tokenizer, options.sequence), make_mesh(options, config)
    say(describe_devices(mesh.size), f"The mesh is {dict(mesh.shape)}.")
    with jax.set_mesh(mesh):
        train(options, config, parameters, rows, mesh)


def train(options: Any, config: decoder.Config, parameters: Any, rows: Any, mesh: Any) -> None:
    def batch(step: int) -> jax.Array:
        """It depends on the step alone, so a run that resumes sees the same text."""
        chosen = rows[np.random.default_rng(step).integers(len(rows), size=options.batch)]
        sharding = jax.NamedSharding(mesh, decoder.TOKENS)
        return jax.make_array_from_callback(chosen.shape, sharding, chosen.__getitem__)

    ops = decoder.Ops() if options.plain else decoder.with_jax_ext(options.fp8)
    rate = options.learning_rate or (2e-5 if parameters else 1e-3 * (128 / config.hidden) ** 0.5)
    training = decoder.Training(config, ops, optax.linear_schedule(0, rate, WARM_UP))
    saver = options.save and open_checkpoints(options.save)
    initial = jax.jit(training.initial_state).lower(parameters).compile()
    if first := (saver and saver.latest_step()) or 0:
        say(f"Resuming after step {first}.")
        try:
            state = saver.restore(first, args=orbax.args.StandardRestore(initial.out_info))
        except (ValueError, OSError) as error:
            sys.exit(
                f"{options.save / str(first)} holds another model, or is damaged: {error}\n"
                "Give --save a new folder, or move that one away to resume from an earlier step."
            )
    else:
        state = initial(parameters)
    step = jax.jit(training.step, donate_argnums=0).lower(state, batch(0)).compile()
    say("jax_ext kernels:", describe_kernels(step.as_text() or ""))

    steps, start, since = range(first + 1, options.steps + 1), time.perf_counter(), first
    for at in tqdm(
        steps, initial=first, total=options.steps, disable=jax.process_index() > 0 or None
    ):
        state, loss = step(state, batch(at))
        if at in (first + 1, options.steps) or at % options.log_every == 0:
            line = f"step {at}: loss {float(loss):.4f}"
            speed = (at - since) * options.batch * options.sequence / (time.perf_counter() - start)
            share = speed * config.flops_a_token(options.sequence) / mesh.size / PEAK_FLOPS
            with tqdm.external_write_mode():
                say(f"{line}, {speed:,.0f} tokens/s, {share:.1%} of an H100's peak bf16 FLOPs")
            if not np.isfinite(float(loss)):
                sys.exit("The loss is not finite; lower --learning-rate.")
            start, since = time.perf_counter(), at
        if saver and (at % options.save_every == 0 or at == options.steps):
            saver.save(at, args=orbax.args.StandardSave(state))
    if saver:
        saver.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, ways = parser.add_argument, parser.add_mutually_exclusive_group()
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    add("--model", default="small", help=f"{', '.join(decoder.MODELS)}, or a Llama checkpoint")
    add("--layers", type=positive, help="keep only so many")
    ways.add_argument("--plain", action="store_true", help="use no jax_ext")
    ways.add_argument("--fp8", action="store_true", help="multiply in fp8 within the layers")
    add("--text", type=Path, nargs="+", default=library, help="default: Python's own library")
    add("--batch", type=positive, default=8, help="the sequences of all devices")
    add("--sequence", type=positive, default=128)
    add("--steps", type=positive, default=50)
    add("--learning-rate", type=float)
    add("--tensor", type=positive, default=1, help="devices that split each layer")
    add("--expert", type=positive, default=1, help="devices that split the experts")
    add("--log-every", type=positive, default=10)
    add("--save", type=Path, metavar="FOLDER", help="save here, and resume from here")
    add("--save-every", type=positive, default=500)
    add("--distributed", action="store_true", help="join the other processes, as under Slurm")
    if parser.parse_known_args()[0].distributed:
        jax.distributed.initialize()
    processes.main(run, parser)


if __name__ == "__main__":
    main()
