"""Bounds the ranks' processes that run at once, however many workers pytest has.

Each holds 2.5 GiB of GPU memory, and its kernels spin through their time slices.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

SEATS = 12


@contextlib.contextmanager
def taken(count):
    folder = Path(os.environ["TEST_SEATS"])
    with contextlib.ExitStack() as files:
        free = [files.enter_context((folder / str(at)).open("w")) for at in range(SEATS)]
        # One at a time, or two could each hold a part of what both need.
        with (folder / "door").open("w") as door:
            fcntl.flock(door, fcntl.LOCK_EX)
            while len(free) > max(SEATS - count, 0):
                try:
                    fcntl.flock(free[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                    free.pop(0)
                except BlockingIOError:
                    free.append(free.pop(0))
                    time.sleep(0.01)
        yield
