"""A process of the run_ranks and run_alone fixtures: python -m support.rank_main MODULE FUNCTION"""

import importlib
import os
import sys
import traceback

import jax_ext  # noqa: F401  Importing it first must not stop jax.distributed from starting.
from jax_ext._testing import processes

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    processes.join(heartbeat_timeout_seconds=int(os.environ.get("RANK_HEARTBEAT_S", "100")))
    try:
        getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # A normal exit would wait for the other ranks.
