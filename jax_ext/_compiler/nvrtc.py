"""One compilation by NVRTC. Also a script, so it imports nothing of the package.

cuda.core's `Program` takes neither headers from memory nor options as users spell them.
"""

import ctypes
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import nvrtc


def run(
    text: str, file: str, name: str, headers: Mapping[str, str], options: Sequence[str]
) -> tuple[bytes, str, str, str] | str:
    """The cubin, the PTX, the kernel's symbol and the log. After a failure, only the log."""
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
            return log
        return (
            _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(),
            _call(nvrtc.nvrtcGetLoweredName, program, name.encode()).decode(),
            log,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _encoded(strings: Sequence[str]) -> list[bytes]:
    return [string.encode() for string in strings]


def _call(function: Any, *args: object) -> Any:
    status, *results = function(*args)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _output(program: object, get_size: Any, get: Any) -> bytes:
    output = bytearray(_call(get_size, program))
    _call(get, program, output)
    return bytes(output)


if __name__ == "__main__":
    ctypes.CDLL(sys.argv[1])  # The bindings take the library that is loaded.
    pickle.dump(run(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
