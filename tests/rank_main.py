"""A process of the run_ranks and run_alone fixtures: rank_main.py FILE FUNCTION"""

import os
import runpy
import sys
import traceback
from pathlib import Path

if __name__ == "__main__":
    tests = Path(__file__).parent
    sys.path += [str(tests), str(tests.parent / "examples")]
    sys.stdout.reconfigure(line_buffering=True)

    import local_ranks

    import jax_ext  # noqa: F401  Importing it first must not stop jax.distributed from starting.

    local_ranks.join(heartbeat_timeout_seconds=int(os.environ.get("RANK_HEARTBEAT_S", "100")))
    try:
        runpy.run_path(sys.argv[1])[sys.argv[2]]()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # A normal exit would wait for the other ranks.
