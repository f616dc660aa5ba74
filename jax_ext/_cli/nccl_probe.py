"""Asks NCCL what it offers, from a process of its own, since it may hang or crash."""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from jax_ext import _native
from jax_ext._testing import processes

TIMEOUT_SECONDS = 60
_MARK = "answer: "  # NCCL logs to stdout too.
_OFF_LOOPBACK = ("NCCL_COMM_ID", "NCCL_NET", "NCCL_SOCKET_FAMILY")


class Answer(NamedTuple):
    why_no_device_api: str | None
    has_multimem: bool
    why_no_gin: str | None = None
    gin_back_end: int = 0
    gin_joins_rails: bool = False
    lsa_teams: int = 1


def ask(library: str, ordinals: Sequence[int], *, with_cards: bool = False) -> Answer:
    """For a communicator with one rank an ordinal. Raises RuntimeError if NCCL does not answer.

    Only `with_cards` does NCCL open the network cards, which it must to tell of GIN.
    """
    settings = {name: value for name, value in os.environ.items() if name not in _OFF_LOOPBACK}
    settings |= processes.nccl_settings(share_a_gpu=len(set(ordinals)) < len(ordinals))
    if with_cards:
        settings["NCCL_IB_DISABLE"] = os.environ.get("NCCL_IB_DISABLE", "0")
    else:
        settings["NCCL_NET_PLUGIN"] = "none"
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)  # So that it finds this very package.
    command = [sys.executable, "-P", "-m", __name__, library, *map(str, ordinals)]
    try:
        run = subprocess.run(
            command, env=settings, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"NCCL did not answer within {TIMEOUT_SECONDS} s") from None
    for line in run.stdout.splitlines():
        if line.startswith(_MARK):
            return Answer(*json.loads(line.removeprefix(_MARK)))
    last_words = run.stderr.strip().rpartition("\n")[2].removeprefix("RuntimeError: ")
    raise RuntimeError(last_words or f"NCCL ended its process with code {run.returncode}")


if __name__ == "__main__":
    ctypes.CDLL(sys.argv[1])
    answer = _native.ask_nccl([int(ordinal) for ordinal in sys.argv[2:]])
    print(f"\n{_MARK}{json.dumps(answer)}", flush=True)
