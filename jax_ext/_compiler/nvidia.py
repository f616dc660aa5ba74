"""Calls into NVRTC and nvJitLink."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvjitlink, nvrtc
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from jax_ext._compiler.binary import CompileError


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    symbol: str
    log: str


@functools.cache
def library_identity(library: str) -> tuple[str, int]:
    """The library's file name and size: the version it reports leaves out the patch level."""
    try:
        path = Path(load_nvidia_dynamic_lib(library).abs_path)
    except DynamicLibNotFoundError as error:
        raise CompileError(
            f"compiling a kernel needs {library}; install jax_ext's cuda13 extra, "
            "or its compiler extra on a machine without a GPU"
        ) from error
    return path.name, path.stat().st_size


def compile_source(
    text: str, file: str, name: str, headers: Mapping[str, str], options: Sequence[str]
) -> Compiled:
    contents, names = _encoded(list(headers.values())), _encoded(list(headers))
    program = _call(
        nvrtc.nvrtcCreateProgram, text.encode(), file.encode(), len(headers), contents, names
    )
    try:
        _call(nvrtc.nvrtcAddNameExpression, program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), _encoded(options))
        output = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = output[:-1].decode(errors="replace")
        if status:
            raise CompileError(f"kernel '{name}' did not compile:\n{log}")
        return Compiled(
            _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(),
            _call(nvrtc.nvrtcGetLoweredName, program, name.encode()).decode(),
            log,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextlib.contextmanager
def listing_headers() -> Iterator[tuple[str, set[str]]]:
    """An option for NVRTC, and a set that afterwards has every header that it opened.

    NVRTC writes no dependency file, but its trace has an event for each header.
    """
    opened: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        yield f"--fdevice-time-trace={folder}/trace", opened
        events = json.loads(os.fsdecode(Path(folder, "trace.json").read_bytes()))["traceEvents"]
    opened.update(e["args"]["detail"] for e in events if e.get("name") == "Processing Header File")
    if not opened:  # It always has its own, so the trace's format has changed.
        raise CompileError("this NVRTC does not say which headers it read; upgrade jax_ext")


def assemble_ptx(ptx: str, name: str, architecture: str) -> bytes:
    linker = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        data = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), f"{name}.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise CompileError(
            f"the PTX of kernel '{name}' did not assemble:\n{log[:-1].decode()}"
        ) from None
    finally:
        nvjitlink.destroy(linker)


def _encoded(strings: Sequence[str]) -> list[bytes]:
    return [string.encode() for string in strings]


def _call(function: Any, *args: object) -> Any:
    status, *results = function(*args)
    if status:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _output(program: object, get_size: Any, get: Any) -> bytes:
    output = bytearray(_call(get_size, program))
    _call(get, program, output)
    return bytes(output)
