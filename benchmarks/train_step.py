"""The whole training step of examples/train.py, with jax_ext, in plain JAX and in PyTorch.

It prints a table, and with --json writes what plot_step.py draws.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import fastest_experts
import harness
import numpy as np

from jax_ext._testing import decoder, steps


class Job(NamedTuple):
    layers: int
    batch: int
    targets: dict[str, float]


JOBS = {
    "Llama-3-8B": Job(13, 2, {"jax_ext": 1.10, "jax_ext, fp8": 1.40}),
    "Qwen3-30B-A3B": Job(5, 4, {"jax_ext": 1.7, "jax_ext, fp8": 1.9}),
}
SEQUENCE, PLAIN, COMPILE_TARGET = 4096, "plain JAX", 1.3
MEAN_STEPS = 20  # Curves are compared in means of so many.


def text(count: int, batch: int) -> np.ndarray:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8)
    starts = np.random.default_rng(0).integers(len(data) - SEQUENCE, size=(count, batch, 1))
    return np.asarray(data[starts + np.arange(SEQUENCE + 1)], np.int32)


def in_jax(model: str, job: Job, curve_steps: int, peers: list[list[str]]) -> dict[str, Any]:
    ways = steps.contenders()
    config = decoder.MODELS[model]._replace(layers=job.layers)
    if config.experts:
        ways[PLAIN] = ways[PLAIN]._replace(experts=fastest_experts.layer(config, peers))
    found = steps.Steps(config, ways, job.batch, SEQUENCE)
    for name, program in found.programs.items():
        if ".remat" in program.as_text():
            print(f"To fit, XLA repeats work in {name}. For a fair race, give fewer --layers.")
    times = found.milliseconds()
    print(f"{model} is timed. Its loss curves follow.", file=sys.stderr)
    return {
        name: {
            "ms": ms,
            "gib": found.peak_bytes(name) / 2**30,
            "compile": found.compile_seconds[name],
            "losses": found.losses(name, text(curve_steps, job.batch)),
        }
        for name, ms in times.items()
    }


def title(model: str, job: Job) -> str:
    return f"{model}, {job.layers} layers, {job.batch * SEQUENCE:,} tokens"


def report(model: str, job: Job, found: dict[str, Any]) -> None:
    plain = found[PLAIN]
    flops = decoder.MODELS[model]._replace(layers=job.layers).flops_a_token(SEQUENCE)
    print(title(model, job))
    for name, own in found.items():
        rate = flops * job.batch * SEQUENCE / own["ms"] / 1e9
        speed = harness.at_least(plain["ms"] / own["ms"], job.targets.get(name))
        print(f"  {name}: {own['ms']:.1f} ms, {rate:.0f} TFLOP/s, over plain JAX {speed}")
        print(f"    peak {own['gib']:.1f} GiB, compiles in {own['compile']:.1f} s")
        if name in job.targets:
            ratio = own["compile"] / plain["compile"]
            print(f"    over plain JAX's: {ratio:.2f} {harness.below(ratio, COMPILE_TARGET)}")
        if curve := own.get("losses"):
            print(f"    first loss {curve[0]:.4f}, and then means of {means(curve).round(3)}")
        if name in job.targets:
            gap = abs(means(curve) / means(plain["losses"]) - 1).max()
            print(f"    those differ from plain JAX's by at most {gap:.1%}", flush=True)


def means(curve: list[float]) -> np.ndarray:
    return np.array([np.mean(x) for x in itertools.batched(curve, MEAN_STEPS)])


def in_a_process(*arguments: object) -> Any:
    """Each contender gets the whole memory, and an empty cache of kernels."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"JAX_EXT_CACHE_DIR": cache, "XLA_CLIENT_MEM_FRACTION": "0.95"}
        command = [sys.executable, *map(str, arguments)]
        *notes, last = subprocess.check_output(command, env=settings, text=True).splitlines()
    print(*notes, sep="\n", flush=True)
    return json.loads(last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=JOBS, help="default: both")
    parser.add_argument("--steps", type=int, default=200, help="of the loss curves")
    parser.add_argument("--layers", type=int, help="default: as many as plain JAX fits in 80 GB")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options, everything = parser.parse_args(), {}
    for model in options.models or JOBS:
        job = JOBS[model]._replace(layers=options.layers or JOBS[model].layers)
        if options.child is not None:
            harness.start()
            return print(json.dumps(in_jax(model, job, options.steps, options.child)))
        peers = []
        if decoder.MODELS[model].experts:
            peers = in_a_process(fastest_experts.__file__, model, job.batch * SEQUENCE)
        flags = "--steps", options.steps, "--layers", job.layers, "--child", json.dumps(peers)
        found = everything[title(model, job)] = in_a_process(__file__, model, *flags)
        try:
            if not options.no_torch:
                script = Path(__file__).with_name("torch_step.py")
                found["torch.compile"] = in_a_process(
                    script, model, job.layers, job.batch, SEQUENCE
                )
        finally:  # PyTorch may not fit.
            report(model, job, found)
            if options.json:
                options.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
