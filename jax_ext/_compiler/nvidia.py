"""Calls into NVRTC and nvJitLink."""

import contextlib
import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvjitlink
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from jax_ext._compiler import nvrtc
from jax_ext._compiler.binary import CompileError

# Threads that load NVRTC at once can leave it unable to find its built-in headers.
_loading = threading.Lock()


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    symbol: str
    log: str


def architecture(capability: int) -> str:
    # Only the "a" targets have instructions such as wgmma.
    return f"sm_{capability}{'a' if capability >= 90 else ''}"


@functools.cache
def library_identity(library: str) -> tuple[str, int]:
    """The library's file name and size: the version it reports leaves out the patch level."""
    return _library(library).name, _library(library).stat().st_size


@functools.cache
def _library(name: str) -> Path:
    try:
        with _loading:
            return Path(load_nvidia_dynamic_lib(name).abs_path)
    except DynamicLibNotFoundError as error:
        raise CompileError(
            f"compiling a kernel needs {name}; install jax_ext's cuda13 extra, "
            "or its compiler extra on a machine without a GPU"
        ) from error


def compile_source(
    text: str, file: str, name: str, headers: Mapping[str, str], options: Sequence[str]
) -> Compiled:
    # Once NVRTC has compiled for debugging, it optimises less for the rest of its process.
    if {"-G", "--device-debug"} & set(options):
        # For its own cache, NVRTC would load the driver there.
        result = _run_apart(text, file, name, headers, [*options, "--no-cache"])
    else:
        result = nvrtc.run(text, file, name, headers, options)
    if isinstance(result, str):
        raise CompileError(f"kernel '{name}' did not compile:\n{result}")
    return Compiled(*result)


def _run_apart(*args: object) -> Any:
    libraries = [str(_library("nvrtc").parent), os.environ.get("LD_LIBRARY_PATH")]
    paths = {"PYTHONPATH": sys.path, "LD_LIBRARY_PATH": filter(None, libraries)}
    child = subprocess.run(
        [sys.executable, "-P", nvrtc.__file__, _library("nvrtc")],
        input=pickle.dumps(args),
        env=os.environ | {name: os.pathsep.join(path) for name, path in paths.items()},
        capture_output=True,
        process_group=0,  # Ended by Ctrl-C, it would seem to have refused the source.
    )
    if child.returncode:
        raise CompileError(f"NVRTC's process failed:\n{child.stderr.decode(errors='replace')}")
    return pickle.loads(child.stdout)


@contextlib.contextmanager
def listing_headers(opened: set[str] | None) -> Iterator[list[str]]:
    """Options for one compilation, after which `opened` has every header that it read.

    NVRTC writes no dependency file, but its trace has an event for each header.
    """
    if opened is None:
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield (options := [f"--fdevice-time-trace={folder}/trace"])
        except CompileError:
            # The trace stays open, and anybody's next compilation would write it to ./.json.
            nvrtc.run(f"__global__ void k() {{}} // {folder}", "end.cu", "k", {}, options)
            raise
        events = json.loads(os.fsdecode(Path(folder, "trace.json").read_bytes()))["traceEvents"]
    opened.update(e["args"]["detail"] for e in events if e.get("name") == "Processing Header File")
    if not opened:  # It always has its own, so the trace's format has changed.
        raise CompileError("this NVRTC does not say which headers it read; upgrade jax_ext")


def assemble_ptx(ptx: str, name: str, architecture: str) -> bytes:
    # cuda.core has a Linker, but is slow to import, and fails if two threads import it at once.
    _library("nvJitLink")
    link, text = nvjitlink.create(1, [f"-arch={architecture}"]), ptx.encode() + b"\0"
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, text, len(text), f"{name}.ptx")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        output = bytearray(nvjitlink.get_error_log_size(link))
        nvjitlink.get_error_log(link, output)
        log = output.decode(errors="replace").rstrip("\0")
        raise CompileError(
            f"the PTX of kernel '{name}' did not assemble:\n{error}\n{log}"
        ) from None
    finally:
        nvjitlink.destroy(link)
