"""Shows what is loaded and what it supports, with a fix for each thing that is missing."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import jax
import jaxlib.version

from jax_ext import _native
from jax_ext._base.devices import HOPPER
from jax_ext._cli import libraries, nccl_probe
from jax_ext._compiler import CompileError, Source, cache, headers, nccl_header_version
from jax_ext._dispatch import topology
from jax_ext._memory import views

_INSTALL = "install jax_ext's cuda13 extra: pip install '.[cuda13]' in its source folder"
_INSTALL_DRIVER = "install NVIDIA's driver 580 or later; start a container with --gpus all"
_OLDEST_CUDA = 13000
_GIN_BACK_ENDS = {2: "the proxy", 3: "GDAKI", 4: "GPI"}
_JAX_RANGE = (0, 11, 2), (0, 13)
# Settings that cost something: the value that does, or None for any, and what.
_COSTLY_SETTINGS = {
    "NCCL_WIN_ENABLE": ("0", "the collective kernels"),
    "NCCL_CUMEM_ENABLE": ("0", "the collective kernels"),
    "NCCL_P2P_DISABLE": ("1", "the collective kernels"),
    "NCCL_HOSTID": (None, "the fused kernels, and collectives in command buffers"),
    "NCCL_GIN_ENABLE": ("0", "our kernels between hosts"),
    "NCCL_NVLS_ENABLE": ("0", "multimem"),
}


type Status = Literal["ok", "note", "MISSING"]


class Finding(NamedTuple):
    topic: str
    text: str
    status: Status = "ok"
    fix: str = ""


def run() -> int:
    missing = []
    for finding in _findings():
        print(f"{finding.status:8}{finding.topic:12}{finding.text}", flush=True)
        if finding.fix:
            print(f"{'':20}Fix: {finding.fix}.", flush=True)
        if finding.status == "MISSING":
            missing.append(finding.topic)
    if missing:
        print(f"\nMissing: {', '.join(dict.fromkeys(missing))}.")
    else:
        print("\nNothing that is needed is missing. `python -m jax_ext selftest` runs the kernels.")
    return int(bool(missing))


def _findings() -> Iterator[Finding]:
    # JAX starts first, so that the libraries below are those that it chose.
    no_gpu = libraries.why_no_gpu()
    gpus = [] if no_gpu else jax.local_devices()
    yield Finding("jax_ext", f"{libraries.own_version()}  {Path(_native.__file__).parent}")
    yield Finding("Python", f"{sys.version.split()[0]}  {sys.executable}")
    yield _jax()
    yield (driver := _driver())
    yield from [_no_gpu(no_gpu, driver)] if no_gpu else map(_gpu, gpus)
    yield from _compiler()
    yield _cache()
    yield from _nccl(gpus)
    yield _shared_memory()
    yield from _settings()


def _jax() -> Finding:
    plugins = libraries.mapped_paths("xla_cuda_plugin")
    text = f"{jax.__version__}, jaxlib {jaxlib.version.__version__}  {Path(jax.__file__).parent}"
    text += "".join(f", with {plugin}" for plugin in plugins)
    oldest, too_new = _JAX_RANGE
    if all(oldest <= module.__version_info__ < too_new for module in (jax, jaxlib.version)):
        return Finding("JAX", text)
    return Finding("JAX", text, "MISSING", "pip install 'jax[cuda13]>=0.11.2,<0.13'")


def _driver() -> Finding:
    try:
        driver = libraries.driver()
    except OSError as error:
        return Finding("driver", str(error), "MISSING", _INSTALL_DRIVER)
    if libraries.driver_cuda_version() < _OLDEST_CUDA:
        return Finding("driver", f"{driver} is too old", "MISSING", _INSTALL_DRIVER)
    if reason := libraries.why_driver_fails():
        fix = "check CUDA_VISIBLE_DEVICES, that nvidia-smi works, and on NVSwitch Fabric Manager"
        return Finding("driver", f"{driver}: {reason}", "MISSING", fix)
    return Finding("driver", str(driver))


def _no_gpu(reason: str, driver: Finding) -> Finding:
    fixes = ["mend the driver"] if driver.fix else []
    if jax.config.jax_platforms and not {"cuda", "gpu"} & {*jax.config.jax_platforms.split(",")}:
        fixes.append("unset JAX_PLATFORMS")
    elif not libraries.mapped_paths("xla_cuda_plugin"):
        fixes.append(f"for JAX's CUDA plugin, {_INSTALL}")
    fix = ", and ".join(fixes) or "see what JAX says with JAX_PLATFORMS=cuda, and free the GPU"
    return Finding("GPU", reason, "MISSING", fix)


def _gpu(device: Any) -> Finding:
    capability = device.compute_capability.replace(".", "")
    topic = f"GPU {views.ordinal(device)}"
    text = f"{device.device_kind}, sm_{capability}, {device.core_count} multiprocessors"
    if int(capability) == HOPPER:
        return Finding(topic, text)
    return Finding(topic, text, "MISSING", "use a Hopper GPU (sm_90); here operations use jax.lax")


def _compiler() -> Iterator[Finding]:
    try:
        nvrtc = libraries.nvrtc()
    except OSError as error:
        yield Finding("NVRTC", str(error), "MISSING", _INSTALL)
        return
    yield Finding("NVRTC", str(nvrtc))
    included = ["cuda_bf16.h", "cuda/std/utility", "jax_ext/hopper.cuh"]
    if nccl_header_version() >= _native.OLDEST_NCCL:
        included.append("jax_ext/collective.cuh")
    text = "".join(f"#include <{name}>\n" for name in included) + "__global__ void empty() {}\n"
    try:
        # An empty cache cannot answer for the compiler.
        with (
            tempfile.TemporaryDirectory() as empty,
            patch.dict(os.environ, JAX_EXT_CACHE_DIR=empty),
        ):
            Source("empty", text, "empty.cu").build(HOPPER, "#define JAX_EXT_TIMEOUT_S 1\n")
    except CompileError as error:
        yield Finding("compile", " ".join(str(error).splitlines()[:2]), "MISSING", _INSTALL)
    else:
        yield Finding("compile", f"works, with {', '.join(map(str, headers.toolkit()))}")


def _cache() -> Finding:
    folder = cache.folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        text = f"{folder}: {error.strerror}, so every process compiles its kernels again"
        return Finding("cache", text, "note", "set JAX_EXT_CACHE_DIR to a writeable folder")
    sizes = [entry.stat().st_size for entry in folder.glob("*.zip")]
    return Finding("cache", f"{len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB  {folder}")


def _nccl(gpus: list[Any]) -> Iterator[Finding]:
    try:
        nccl = libraries.nccl()
    except OSError as error:
        yield Finding("NCCL", str(error), "MISSING", _INSTALL)
    else:
        if not (reason := topology.why_no_device_api()):
            yield Finding("NCCL", f"{nccl}, headers {topology.dotted(nccl_header_version())}")
            if gpus:
                yield from _nccl_support(nccl.path, gpus[: _native.MAX_RANKS])
                yield from _network(nccl.path, gpus)
                return
        else:
            problem, _, fix = reason.partition("; ")
            fix += ", and check that LD_LIBRARY_PATH and LD_PRELOAD bring in no other"
            yield Finding("NCCL", f"{nccl}: {problem}", "MISSING", fix)
    for topic in ("device API", "multimem", "GIN"):
        yield Finding(topic, "unknown until there are a GPU and an NCCL to ask", "note")


def _nccl_support(library: str, gpus: list[Any]) -> Iterator[Finding]:
    ordinals, alone = [views.ordinal(gpu) for gpu in gpus], len(gpus) == 1
    ranks = "2 ranks on the one GPU" if alone else f"{len(gpus)} GPUs"
    if_absent: Status = "note" if alone else "MISSING"  # One GPU needs no collectives.
    if any(map(libraries.is_exclusive, gpus)):  # This process has them, so the probe's cannot.
        text, fix = "unknown in exclusive compute mode", "run selftest, which tries it"
        yield from (Finding(topic, text, "note", fix) for topic in ("device API", "multimem"))
        return
    try:
        answer = nccl_probe.ask(library, ordinals * 2 if alone else ordinals)
    except RuntimeError as error:
        fix = "run a job with NCCL_DEBUG=INFO to see where NCCL stops"
        yield Finding("device API", str(error), if_absent, fix)
        yield Finding("multimem", "unknown, as NCCL did not answer", "note")
        return
    if answer.why_no_device_api:
        fix = "unset the NCCL_ settings marked below, and check `nvidia-smi topo -p2p r`"
        yield Finding("device API", answer.why_no_device_api, if_absent, fix)
    else:
        yield Finding("device API", f"reaches {ranks}")
    if answer.has_multimem:
        yield Finding("multimem", f"reaches {ranks}")
    else:
        fix = "use several GPUs on an NVSwitch, with Fabric Manager and without NCCL_NVLS_ENABLE=0"
        yield Finding("multimem", "absent; only your own kernels can need it", "note", fix)


def _network(library: str, gpus: list[Any]) -> Iterator[Finding]:
    """A job within one host needs none of this, so nothing counts as missing."""
    if any(map(libraries.is_exclusive, gpus)):
        yield Finding(
            "GIN", "unknown in exclusive compute mode", "note", "run selftest across hosts"
        )
        return
    ordinals = [views.ordinal(gpu) for gpu in gpus]
    try:
        answer = nccl_probe.ask(library, ordinals * (2 if len(gpus) == 1 else 1), with_cards=True)
    except RuntimeError as error:
        yield Finding("GIN", str(error), "note", "run with NCCL_DEBUG=INFO to see where NCCL stops")
        return
    if answer.why_no_gin:
        problem, _, fix = answer.why_no_gin.rpartition("; ")
        text = f"{problem}. Without it, collectives use NCCL's host API between hosts"
        yield Finding("GIN", text, "note", fix)
    else:
        reach = "any two ranks" if answer.gin_joins_rails else "only the ranks of a rail"
        yield Finding("GIN", f"by {_GIN_BACK_ENDS[answer.gin_back_end]}; it connects {reach}")
    near = max(len(gpus) // max(answer.lsa_teams, 1), 1)
    text = f"on hosts like this, an LSA team has {near} rank(s), and the world has {near} rail(s)"
    yield Finding("teams", text)


def _shared_memory() -> Finding:
    try:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, 4096)
            space = os.fstatvfs(file.fileno())
    except OSError as error:
        fix = "mount it writeable, with room; start a container with --ipc=host or --shm-size=1g"
        return Finding("/dev/shm", str(error.strerror), "MISSING", fix)
    return Finding("/dev/shm", f"{space.f_bavail * space.f_frsize / 2**20:.0f} MiB free")


def _settings() -> Iterator[Finding]:
    for name, value in libraries.settings().items():
        finding = Finding("setting", f"{name}={value}")
        if name in _COSTLY_SETTINGS and _COSTLY_SETTINGS[name][0] in (value, None):
            fix = f"unset it to get {_COSTLY_SETTINGS[name][1]}"
            finding = finding._replace(status="note", fix=fix)
        elif name == "JAX_EXT_TIMEOUT_S":
            try:
                _native.timeout_seconds()
            except ValueError as error:
                finding = finding._replace(status="MISSING", fix=str(error).rpartition("; ")[2])
        yield finding
