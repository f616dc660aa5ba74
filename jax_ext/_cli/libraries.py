"""The driver, NVRTC and NCCL, as this process loads them."""

import ctypes
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib.version
from cuda.bindings import nvrtc as nvrtc_bindings
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from jax_ext import _native
from jax_ext._compiler.headers import nccl_library
from jax_ext._dispatch import topology
from jax_ext._memory import views

_DRIVER, _NCCL = "libcuda.so.1", "libnccl.so.2"


class Library(NamedTuple):
    version: str
    path: str

    def __str__(self) -> str:
        return f"{self.version}  {self.path}"


def mapped_paths(prefix: str) -> list[str]:
    """The files in this process's memory whose names start so."""
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return sorted({row[-1] for row in rows if Path(row[-1]).name.startswith(prefix)})


def _path_of(function: Any) -> str:
    """The file that holds a loaded function. Other copies of its library may be loaded too."""
    info = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file's name.
    ctypes.CDLL(None).dladdr(function, info)
    return str(Path(os.fsdecode(info[0] or b"")).resolve())


def driver() -> Library:
    """Raises OSError if there is none, as `nvrtc` and `nccl` do."""
    path = _path_of(ctypes.CDLL(_DRIVER).cuInit)
    cuda = driver_cuda_version()
    # Only the file's name has the release.
    release = Path(path).name.removeprefix("libcuda.so.")
    return Library(f"{release} (CUDA {cuda // 1000}.{cuda % 1000 // 10})", path)


def driver_cuda_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value


def why_driver_fails() -> str | None:
    cuda, name = ctypes.CDLL(_DRIVER), ctypes.c_char_p()
    if not (status := cuda.cuInit(0)):
        return None
    cuda.cuGetErrorName(status, ctypes.byref(name))
    return f"cuInit gives {name.value.decode() if name.value else status}"


def gpu_uuid(device: Any) -> str:
    return _native.describe_gpu(views.ordinal(device))[0].hex()


def is_exclusive(device: Any) -> bool:
    """Whether the GPU's compute mode admits only one process."""
    return _native.describe_gpu(views.ordinal(device))[1]


def why_no_gpu() -> str | None:
    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # It asserts if JAX_PLATFORMS leaves nothing.
        return f"JAX does not start: {str(error) or 'JAX_PLATFORMS names nothing that is here'}"
    return None if platform == "gpu" else f"JAX sees no GPU, and would run on the {platform}."


def nvrtc() -> Library:
    try:
        path = load_nvidia_dynamic_lib("nvrtc").abs_path
    except DynamicLibNotFoundError as error:
        raise OSError("libnvrtc is not installed") from error
    _, major, minor = nvrtc_bindings.nvrtcVersion()
    return Library(f"{major}.{minor}", str(Path(path).resolve()))


def nccl() -> Library:
    """The one that JAX has loaded, or else the one that it would."""
    if not _native.loaded_nccl_version():
        ctypes.CDLL(nccl_library())
    version = topology.dotted(_native.loaded_nccl_version())
    return Library(version, _path_of(ctypes.CDLL(_NCCL).ncclGetVersion))


def own_version() -> str:
    installed = [found.version for found in importlib.metadata.distributions(name="jax_ext")]
    return installed[0] if installed else "not installed"


def versions(with_gpu: bool) -> dict[str, str]:
    found = {"jax_ext": own_version(), "jax": jax.__version__, "jaxlib": jaxlib.version.__version__}
    if with_gpu:
        found |= {"driver": driver().version, "nvrtc": nvrtc().version}
    if code := _native.loaded_nccl_version():
        found["nccl"] = topology.dotted(code)
    return found


def settings() -> dict[str, str]:
    """The environment variables that bear on us."""
    prefixes = "JAX_EXT_", "NCCL_", "XLA_FLAGS", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}
