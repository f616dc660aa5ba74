"""A kernel's source, and its way through NVRTC or nvcc."""

import collections
import functools
import json
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jax_ext._compiler import (
    c_library,
    cache,
    dependencies,
    dwarf,
    gin_headers,
    headers,
    instructions,
    macros,
    nvcc,
    nvidia,
    probe,
)
from jax_ext._compiler.background import Jobs
from jax_ext._compiler.binary import Binary, CompileError, read_cubin
from jax_ext._compiler.cache import Entry
from jax_ext._compiler.dependencies import Dependencies

UNNAMED = "<source>"
_PRELUDE_FILE = "jax_ext_constants.h"

# Takes the prelude, the whole text, the kernel's name, options, and any set for headers read.
type _Compiler = Callable[[str, str, str, Sequence[str], set[str] | None], nvidia.Compiled]


@dataclass(frozen=True)
class Source:
    name: str
    text: str = field(repr=False)
    file: str  # Its folder is searched for headers.
    include_dirs: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()
    # The file and the line at which the text starts, if that is a string in a program.
    written_at: tuple[str, int] | None = None
    revision: int = 0  # Of its headers. JAX's caches would take equal sources for one kernel.

    def as_of_now(self) -> "Source":
        """Differs from the sources that were built before one of their headers changed."""
        revision, built_with = _history[self]
        if not all(read.hold(self._folders) for read in tuple(built_with)):
            _history[self] = (revision := revision + 1), set()
        return replace(self, revision=revision)

    def build(self, capability: int, prelude: str, may_compile: bool = True) -> Binary:
        """`prelude` is compiled ahead of the text, without moving its line numbers."""
        return self.entry(capability, prelude, may_compile)[0]

    def entry(self, capability: int, prelude: str, may_compile: bool = True) -> Entry:
        inputs = (
            self.text + probe.source(self.name),
            prelude,
            capability,
            self._options,
            len(self.include_dirs),
            _stand_ins(prelude),
            list(headers.toolkit().values()),
            nvidia.library_identity("nvrtc"),
        )
        architecture = nvidia.architecture(capability)
        build = functools.partial(self._build, architecture, prelude) if may_compile else None
        binary, read = cache.cached(self.name, inputs, build, self._folders)
        # Few kernels depend on these, and the others should outlast a move or a new nvcc.
        if binary.ties != (ties := self._ties(*map(bool, binary.ties))):
            binary, read = cache.cached(self.name, (inputs, ties), build, self._folders)
        _history[replace(self, revision=0)][1].add(read)
        return binary, read

    def _ties(self, cites_files: bool, by_nvcc: bool) -> tuple[str, str]:
        places = repr((self.written_at, self.file, self._folders))
        return places if cites_files else "", nvcc.identity() if by_nvcc else ""

    @property
    def _folders(self) -> list[Path]:
        return [Path(self.file).parent, *self.include_dirs, headers.INCLUDE]

    @property
    def _options(self) -> tuple[str, ...]:
        # `macros` reads the warnings.
        options = [x for x in self.options if x not in ("-w", "--disable-warnings")]
        asks_for_lines = os.environ.get("JAX_EXT_LINEINFO", "0") not in ("", "0")
        return tuple(dict.fromkeys([*options, *["-lineinfo"] * asks_for_lines]))

    @property
    def _place(self) -> tuple[str, int]:
        """Where errors, assertions and profilers take the text to start."""
        if self.file == UNNAMED and "-lineinfo" in self._options:
            return str(cache.keep_text(self.text)), 1
        return self.written_at or (self.file, 1)

    def _build(self, architecture: str, prelude: str) -> Entry:
        try:
            return self._build_with(self._nvrtc, architecture, prelude)
        except CompileError as error:
            refusal = error
        if nvcc.find():
            try:
                return self._build_with(self._nvcc, architecture, prelude)
            except CompileError as error:
                refusal = error if nvcc.is_needed(refusal) else refusal
        elif "\ufeff" in str(refusal):
            refusal.add_note("NVRTC takes no header with a byte-order mark; save it as plain UTF-8")
        elif nvcc.is_needed(refusal):
            refusal.add_note(nvcc.HOW_TO_INSTALL)
        if f"{probe.FILE}(" in str(refusal) and f"{self._place[0]}(" not in str(refusal):
            refusal.add_note(f"'{self.name}' must name one __global__ function; see `name`")
        raise refusal

    def _build_with(self, compiler: _Compiler, architecture: str, prelude: str) -> Entry:
        start, text = time.time(), self.text + probe.source(self.name)
        opened: set[str] = set()

        def compile_text(*options: str) -> nvidia.Compiled:
            options = (*self._options, f"-arch={architecture}", *options)
            return compiler(prelude, text, self.name, options, opened)

        def types_of(positions: set[int], *defines: str) -> dwarf.Types:
            # Only PTX, which has the types and saves the assembler's time.
            target = f"-arch={architecture.replace('sm', 'compute')}"
            options = [*(x for x in self._options if x not in ("-G", "-lineinfo")), *defines]
            probed = text + probe.pointers_to_structs(self.name, positions)
            debug = compiler(prelude, probed, probe.IDLE, [*options, target, "-G"], None)
            return dwarf.Types(debug.ptx)

        by_nvcc = compiler == self._nvcc
        with Jobs() as jobs:
            # Only the first compilation tells whether the second is needed, but a guess saves time.
            guessed = probe.likely_structs(self.text)
            early = jobs.start(functools.partial(types_of, guessed)) if guessed else None
            built, defines = macros.settle(self.name, prelude, compile_text, by_nvcc)
            cubin = built.cubin
            if gin_headers.DEFINITION in prelude and not (by_nvcc or self._options):
                ptx = gin_headers.without_unused_variables(built.ptx.rstrip("\0"))
                cubin = nvidia.assemble_ptx(ptx, self.name, architecture)
            binary = read_cubin(cubin, built.symbol)
            parameters = probe.typed_parameters(self.name, binary, built.ptx)
            if structs := {at for at, x in enumerate(parameters) if x.kind == "struct"}:
                is_right = structs <= guessed and not defines
                types = early() if early and is_right else types_of(structs, *defines)
                parameters = probe.with_fields(binary.symbol, parameters, built.ptx, types)
        binary = instructions.described(replace(binary, parameters=parameters), built.ptx)
        cites_files = bool(re.search(r"__assertfail|^\s*\.file\s", built.ptx, re.MULTILINE))
        binary = replace(
            binary,
            uses_multimem=binary.uses_multimem or self._names_nccls_multimem(opened),
            ties=self._ties(cites_files, by_nvcc),
        )
        read = dependencies.record(self.text, opened, self._folders, headers.toolkit(), start)
        return binary, read

    def _nvrtc(
        self, prelude: str, text: str, name: str, options: Sequence[str], opened: set[str] | None
    ) -> nvidia.Compiled:
        (file, line), folders = self._place, [*self._folders[1:], *headers.toolkit()]
        # NVRTC looks for headers beside the file that it is told of, and a text's are here.
        called = Path(file).name if self.written_at == (file, line) else file
        folders = [self._folders[0]] * (Path(called).parent != self._folders[0]) + folders
        ours = [
            "--std=c++20",
            "--device-as-default-execution-space",
            f"--pre-include={_PRELUDE_FILE}",
            *(f"--include-path={folder}" for folder in folders),
        ]
        in_memory = {**_stand_ins(prelude), _PRELUDE_FILE: prelude}
        # While it lists headers, NVRTC crashes at a function that follows a #line.
        own, rest = text[: len(self.text)], text[len(self.text) :]
        text = "\n" * (line - 1) + re.sub(r"(?m)^[ \t]*#[ \t]*(line\b|\d).*", "", own) + rest
        try:
            with nvidia.listing_headers(opened) as listing:
                options = [*ours, *options, *listing]
                return nvidia.compile_source(text, called, name, in_memory, options)
        except CompileError as error:
            raise CompileError(str(error).replace(f"\n{called}(", f"\n{file}(")) from None

    def _nvcc(
        self, prelude: str, text: str, name: str, options: Sequence[str], opened: set[str] | None
    ) -> nvidia.Compiled:
        # It brings the toolkit's headers of its own version.
        folders = [*self._folders, *headers.libraries()]
        file, line = self._place
        text = f"{prelude}#line {line} {json.dumps(file, ensure_ascii=False)}\n{text}"
        return nvcc.compile_source(
            text, name, folders, options, set() if opened is None else opened
        )

    def _names_nccls_multimem(self, opened: Collection[str]) -> bool:
        """Its addresses leave no mark in PTX, so this looks for the names that give one."""
        libraries = [headers.INCLUDE, *headers.toolkit()]
        own = [x for x in map(Path, opened) if not dependencies.relative_names(x, libraries)]
        texts = [self.text.encode(), *(path.read_bytes() for path in own if path.is_file())]
        return any(re.search(rb"\b(nccl|lsa)\w*Multimem", text) for text in texts)


def _stand_ins(prelude: str) -> dict[str, str]:
    return c_library.HEADERS | (
        gin_headers.stand_ins() if gin_headers.DEFINITION in prelude else {}
    )


# For each source of revision 0: its latest revision, and what the builds since then have read.
_history: dict[Source, tuple[int, set[Dependencies]]] = collections.defaultdict(lambda: (0, set()))
