"""Runs `python ARGUMENTS` with one GPU that looks like N.

    python -m jax_ext._testing.virtual_gpus N ARGUMENTS

The ranks run side by side in one process, as they do on a host with several GPUs. They share the
GPU's memory and its context, so they show nothing of NVLink.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jax_ext._testing import processes, threads


def environment(count: str, folder: str) -> dict[str, str]:
    """The settings to add. It builds the library in `folder`."""
    library, source = Path(folder, "virtual_gpus.so"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    flags = os.environ.get("XLA_FLAGS", "")
    if int(count) > 4:  # The pass gives each GPU 4 more streams, and there are 32 queues in all.
        flags += " --xla_disable_hlo_passes=dynamic-slice-copy-fusion-async-wrapper"
    return {
        "VIRTUAL_GPUS": count,
        "XLA_FLAGS": flags,
        "LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **processes.nccl_settings(share_a_gpu=True),
        **threads.SEPARATE_QUEUES,
        # All ranks' kernels of NCCL must fit on the GPU at once.
        "NCCL_MAX_NCHANNELS": "4",
        "NCCL_CGA_CLUSTER_SIZE": "0",
    }


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in map(str, range(1, 9)):
        sys.exit(f"{__doc__}\nN is from 1 to 8.")
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | environment(sys.argv[1], folder)
        code = subprocess.run([sys.executable, *sys.argv[2:]], env=settings, check=False).returncode
    sys.exit(code if code >= 0 else 128 - code)
