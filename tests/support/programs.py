"""Runs Python programs, and waits for what happens in the background."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import time

import jax_ext
from support import seats


def eventually(holds):
    """JAX releases buffers and programs on other threads, and on its next call."""
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline, jax_ext.memory_stats()
        gc.collect()
        time.sleep(0.002)


def output_of(*arguments, platform=None):
    """What a program prints. It must succeed."""
    run = (on_cpu if platform == "cpu" else run_python)(*arguments)
    print(run.stdout + run.stderr)
    assert run.returncode == 0, run.stderr
    return run.stdout


def on_cpu(*arguments):
    return run_python(*arguments, env={**os.environ, "JAX_PLATFORMS": "cpu"})


def run_python(*arguments, prefix=(), **options):
    ranks = dict(itertools.pairwise(arguments)).get("--ranks")
    with seats.taken(int(ranks)) if ranks else contextlib.nullcontext():
        return subprocess.run(
            [*prefix, sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
            **options,
        )
