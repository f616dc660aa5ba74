"""`bench --model`: a decoder's whole training step, with jax_ext and in plain JAX."""

import argparse
import importlib
import math
import sys
from typing import Any

import jax

from jax_ext._cli import bench, job
from jax_ext._testing.processes import positive, say

_SIZES = "layers hidden width heads kv_heads head_size vocabulary experts choices".split()  # noqa: SIM905
_DEFAULTS = {"layers": 2, "batch": 2, "sequence": 4096}
_PLAIN, _TOLERANCE = "plain JAX", 0.01  # Of the first loss.
_COLUMNS = "{:14}{:>10}{:>12}{:>12}{:>11}{:>12}{:>12}"
_METHOD = (
    "A step is the loss, its gradients, clipping and AdamW, with float32 parameters and bfloat16 "
    "products. Wall time: the median of {} rounds of {} steps on random tokens, in alternating "
    "order, in the slowest process. The devices split the batch and the state. Memory is a "
    "device's state and temporaries. Attention is cuDNN's on both sides."
)


def add_arguments(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("a whole training step", "This needs Flax and Optax.")
    group.add_argument("--model", metavar="NAME", help="start from Llama-3-8B or Qwen3-30B-A3B")
    for name in [*_SIZES, "batch", "sequence"]:
        words = f"default: {_DEFAULTS.get(name, 'as in that model')}" + ", a device" * (
            name == "batch"
        )
        group.add_argument(_flag(name), type=positive, metavar="N", help=words)


def mistake(options: argparse.Namespace) -> str | None:
    if options.model and options.operations:
        return "--model times a whole step; give it no OPERATION"
    if not options.model and (given := _given(options)):
        return f"{_flag(next(iter(given)))} is a size of a model; give --model too"
    return None


def run(options: argparse.Namespace) -> int:
    try:
        steps = importlib.import_module("jax_ext._testing.steps")
    except ImportError as error:
        sys.exit(f"{error}. --model needs Flax and Optax; run pip install flax optax.")
    if options.model not in (models := steps.decoder.MODELS):
        sys.exit(
            f"--model is {options.model!r}; use one of {', '.join(models)}, and change its sizes."
        )
    sizes, hardware = _DEFAULTS | _given(options), job.hardware()
    batch, sequence = sizes.pop("batch"), sizes.pop("sequence")
    config = models[options.model]._replace(**sizes)
    if rule := config.broken_rule(jax.device_count()):
        sys.exit(f"In {config}, {rule}.")

    say(f"JAX {jax.__version__} on {job.describe(hardware)}\n{config}")
    try:
        found = steps.Steps(config, steps.contenders(), batch, sequence)
        losses = {name: found.losses(name)[0] for name in found.programs}
        times = found.milliseconds(job.gather)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit("The step does not fit in memory; lower --layers or --batch.")
    rows = [
        {
            "contender": name,
            "step_ms": times[name],
            "tokens_a_second": 1e3 * jax.device_count() * batch * sequence / times[name],
            "speedup": times[_PLAIN] / times[name],
            "peak_gib": found.peak_bytes(name) / 2**30,
            "compile_seconds": found.compile_seconds[name],
            "first_loss": losses[name],
        }
        for name in times
    ]
    say(
        "\n"
        + _COLUMNS.format(
            "", "step, ms", "tokens/s", "over plain", "peak, GiB", "compile, s", "first loss"
        )
    )
    for name, *figures in (row.values() for row in rows):
        say(_COLUMNS.format(name, *map("{:.{}f}".format, figures, (1, 0, 3, 1, 1, 4))))
    agree = all(math.isclose(x, losses[_PLAIN], rel_tol=_TOLERANCE) for x in losses.values())
    method, caveats = (
        _METHOD.format(steps.ROUNDS, steps.QUEUED),
        ["THE LOSSES DIFFER."] * (not agree),
    )
    bench.finish(hardware, method, caveats, rows, options.json)
    return int(not agree)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(options: argparse.Namespace) -> dict[str, Any]:
    return {name: x for name in [*_SIZES, *_DEFAULTS] if (x := getattr(options, name))}
