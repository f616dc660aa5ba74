"""Compiled kernels, kept on disk under a hash of everything that went into them."""

import hashlib
import json
import logging
import os
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from jax_ext._compiler.binary import Binary, ParameterType

# Part of every key, so a change to an entry's layout leaves older entries unread.
_LAYOUT = 1

_log = logging.getLogger("jax_ext")
_in_memory: dict[Path, Binary] = {}


def cached(name: str, inputs: object, build: Callable[[], Binary]) -> Binary:
    """Returns `build()`, unless it has run before for `inputs` of the same repr."""
    path = _folder() / f"{hashlib.sha256(repr((_LAYOUT, name, inputs)).encode()).hexdigest()}.zip"
    if not (binary := _in_memory.get(path) or _read(path)):
        start = time.perf_counter()
        binary = build()
        _log.info("compiled %s in %.2f s", name, time.perf_counter() - start)
        try:
            _write(path, binary)
        except OSError as error:
            _log.warning("cannot cache kernel %s: %s; set JAX_EXT_CACHE_DIR", name, error)
    return _in_memory.setdefault(path, binary)


def _folder() -> Path:
    if chosen := os.environ.get("JAX_EXT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_ext")


def _read(path: Path) -> Binary | None:
    try:
        with zipfile.ZipFile(path) as entry:  # Its checksums catch damaged contents.
            symbol, capability, parameters = json.loads(entry.read("kernel.json"))
            types = tuple(ParameterType(*parameter) for parameter in parameters)
            return Binary(entry.read("kernel.cubin"), symbol, capability, types)
    except Exception:  # A damaged header raises errors of many kinds.
        return None


def _write(path: Path, binary: Binary) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        with zipfile.ZipFile(staged, "w") as entry:
            entry.writestr("kernel.cubin", binary.cubin)
            facts = [binary.symbol, binary.capability, binary.parameters]
            entry.writestr("kernel.json", json.dumps(facts))
        staged.replace(path)
