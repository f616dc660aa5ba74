"""The three forms of a kernel's code. Each builds a `Binary` for a compute capability."""

import collections
import functools
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from jax_ext._compiler import dependencies, headers, instructions, macros, nvidia, probe
from jax_ext._compiler.binary import Binary, CompileError, read_cubin
from jax_ext._compiler.cache import Entry, cached
from jax_ext._compiler.dependencies import Dependencies

_PRELUDE_FILE = "jax_ext_constants.h"


def _architecture(capability: int) -> str:
    # Only the "a" targets have instructions such as wgmma.
    return f"sm_{capability}{'a' if capability >= 90 else ''}"


@dataclass(frozen=True)
class Source:
    name: str
    text: str = field(repr=False)
    file: str  # What compile errors call the text.
    include_dirs: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()
    revision: int = 0  # Of its headers. JAX's caches would take equal sources for one kernel.

    def as_of_now(self) -> "Source":
        """Differs from the sources that were built before one of their headers changed."""
        revision, built_with = _history[self]
        if not all(read.hold(self._folders) for read in tuple(built_with)):
            _history[self] = (revision := revision + 1), set()
        return replace(self, revision=revision)

    def build(self, capability: int, prelude: str) -> Binary:
        """`prelude` is compiled ahead of the text, without moving its line numbers."""
        inputs = (
            self.text + probe.source(self.name),
            prelude,
            capability,
            self.options,
            len(self.include_dirs),
            headers.C_LIBRARY,
            list(headers.toolkit().values()),
            nvidia.library_identity("nvrtc"),
        )
        build = functools.partial(self._build, _architecture(capability), prelude)
        binary, read = cached(self.name, inputs, build, self._folders)
        _history[replace(self, revision=0)][1].add(read)
        return binary

    @property
    def _folders(self) -> list[Path]:
        return [Path(self.file).parent, *self.include_dirs, headers.INCLUDE]

    def _build(self, architecture: str, prelude: str) -> Entry:
        start = time.time()
        opened: set[str] = set()

        def compile_text(*options: str) -> nvidia.Compiled:
            with nvidia.listing_headers(opened) as listing:
                return self._compile(prelude, f"-arch={architecture}", listing, *options)

        built, defines = macros.settle(self.name, prelude, compile_text)
        binary = read_cubin(built.cubin, built.symbol)
        parameters = probe.typed_parameters(self.name, binary, built.ptx)
        if pointers := probe.pointers_to_structs(self.name, parameters):
            # Only PTX, which has the types and saves the assembler's time.
            target = f"-arch={architecture.replace('sm', 'compute')}"
            ptx = self._compile(prelude, target, "-G", *defines, suffix=pointers).ptx
            parameters = probe.with_fields(parameters, ptx)
        binary = instructions.described(replace(binary, parameters=parameters), built.ptx)
        if self._names_nccls_multimem(opened):
            binary = replace(binary, uses_multimem=True)
        read = dependencies.record(self.text, opened, self._folders, headers.toolkit(), start)
        return binary, read

    def _compile(self, prelude: str, *options: str, suffix: str = "") -> nvidia.Compiled:
        ours = [
            "--std=c++20",
            "--device-as-default-execution-space",
            f"--pre-include={_PRELUDE_FILE}",
            *(f"--include-path={folder}" for folder in [*self._folders[1:], *headers.toolkit()]),
        ]
        # `macros` reads the warnings.
        theirs = [x for x in self.options if x not in ("-w", "--disable-warnings", *options)]
        text = self.text + probe.source(self.name) + suffix
        in_memory = {**headers.C_LIBRARY, _PRELUDE_FILE: prelude}
        try:
            return nvidia.compile_source(
                text, self.file, self.name, in_memory, [*ours, *theirs, *options]
            )
        except CompileError as error:
            if "\ufeff" in str(error):
                error.add_note(
                    "NVRTC takes no header with a byte-order mark; save it as plain UTF-8"
                )
            elif f"{probe.FILE}(" in str(error) and f"{self.file}(" not in str(error):
                error.add_note(f"'{self.name}' must name one __global__ function; see `name`")
            raise

    def _names_nccls_multimem(self, opened: Collection[str]) -> bool:
        """Its addresses leave no mark in PTX, so this looks for the names that give one."""
        libraries = [headers.INCLUDE, *headers.toolkit()]
        own = [x for x in map(Path, opened) if not any(map(x.is_relative_to, libraries))]
        texts = [self.text.encode(), *(path.read_bytes() for path in own if path.is_file())]
        return any(re.search(rb"\b(nccl|lsa)\w*Multimem", text) for text in texts)


# For each source of revision 0: its latest revision, and what the builds since then have read.
_history: dict[Source, tuple[int, set[Dependencies]]] = collections.defaultdict(lambda: (0, set()))


@dataclass(frozen=True)
class Ptx:
    name: str
    text: str = field(repr=False)

    def build(self, capability: int, prelude: str) -> Binary:
        def assemble() -> Entry:
            cubin = nvidia.assemble_ptx(self.text, self.name, _architecture(capability))
            return instructions.described(read_cubin(cubin, self.name), self.text), Dependencies()

        inputs = (self.text, capability, nvidia.library_identity("nvJitLink"))
        return cached(self.name, inputs, assemble)[0]


@dataclass(frozen=True)
class Cubin:
    name: str
    data: bytes = field(repr=False)

    def build(self, capability: int, prelude: str) -> Binary:
        return read_cubin(self.data, self.name)


type Code = Source | Ptx | Cubin
