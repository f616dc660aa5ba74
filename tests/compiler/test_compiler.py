"""Source, PTX and cubins; compile errors; the cache."""

import logging
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from support.arrays import assert_equal
from support.kernels import SAXPY, lower_for_gpu, machine_code, plan_of
from support.programs import output_of, run_python

import jax_ext
from jax_ext._compiler import CompileError, Cubin, Source, cache, nvcc, nvidia

X = np.arange(64, dtype=np.float32)


@pytest.fixture(scope="module")
def built():
    text = SAXPY.replace("__global__", 'extern "C" __global__')
    return nvidia.compile_source(text, "saxpy.cu", "saxpy", {}, ["--gpu-architecture=sm_90a"])


@pytest.fixture(params=["cubin", "ptx", "cubin file", "ptx file"])
def precompiled(request, built, tmp_path):
    form, *in_file = request.param.split()
    code = built.cubin if form == "cubin" else built.ptx.rstrip("\0")
    if in_file:
        (tmp_path / "code").write_bytes(code if form == "cubin" else code.encode())
        code = tmp_path / "code"

    @jax_ext.kernel(**{form: code})
    def saxpy(x, *, scalars):
        out = jax_ext.Buffer(x.shape, x.dtype)
        return jax_ext.Launch(args=[x, x, out, *scalars], outputs=out, grid=1, block=64)

    return lambda *scalars: lambda x: saxpy(x, scalars=scalars)


@pytest.mark.gpu
def test_precompiled_code_runs(precompiled):
    assert_equal(precompiled(np.float32(4), np.int32(64))(X), 5 * X)


def test_precompiled_code_is_checked(precompiled):
    assert "jax_ext_launch" in lower_for_gpu(precompiled(np.float32(4), np.int32(64)), X)
    with pytest.raises(TypeError, match="takes 5 parameters"):
        lower_for_gpu(precompiled(np.float32(4)), X)
    with pytest.raises(TypeError, match=r"parameter 4 .* 4 bytes, but .* int64"):
        lower_for_gpu(precompiled(np.float32(4), np.int64(64)), X)
    with pytest.raises(TypeError, match="use a NumPy scalar"):
        lower_for_gpu(precompiled(4, np.int32(64)), X)


def test_bad_cubins(built):
    for data in [b"", b"not a cubin" * 20, *(built.cubin[:-cut] for cut in (1, 100, 1000))]:
        with pytest.raises(CompileError, match="not a whole CUDA ELF file"):
            Cubin("saxpy", data).build(90, "")
    with pytest.raises(CompileError, match=r"no kernel named 'other'.*\['saxpy'\]"):
        Cubin("other", built.cubin).build(90, "")


def test_cubin_for_another_gpu(built, older_gpu):
    saxpy = jax_ext.kernel(cubin=built.cubin, name="saxpy")(
        lambda x: jax_ext.Launch(args=[x], outputs=x, grid=1, block=1)
    )
    with pytest.raises(RuntimeError, match=r"cubin is for sm_90; .* sm_80"):
        lower_for_gpu(saxpy, X)


def test_bad_ptx(built):
    broken = jax_ext.kernel(ptx=built.ptx.replace("fma.", "fmx."), name="saxpy")(
        lambda x: jax_ext.Launch(args=[x], outputs=x, grid=1, block=1)
    )
    with pytest.raises(CompileError, match=r"(?s)did not assemble.*line \d+.*fmx"):
        lower_for_gpu(broken, X)


ASSEMBLE_AT_ONCE = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from jax_ext._compiler import nvidia

def assemble(turn):
    time.sleep(turn / 100)  # So that some start while the first is loading what it needs.
    return nvidia.assemble_ptx(sys.argv[1], "saxpy", "sm_90a")

print(len({*ThreadPoolExecutor(64).map(assemble, range(64))}))
"""


def test_threads_may_be_the_first_to_assemble(built):
    assert output_of("-P", "-c", ASSEMBLE_AT_ONCE, built.ptx.rstrip("\0"), platform="cpu") == "1\n"


def test_parameter_types():
    text = """
    #include <cuda_bf16.h>
    struct Big { char bytes[5000]; };
    namespace outer { __global__ void k(const __nv_bfloat16*, void*, size_t, Big, bool) {} }"""
    parameters = Source("outer::k", text, "k.cu").build(90, "").parameters
    assert tuple(parameter[:3] for parameter in parameters) == (
        (8, "pointer", "bfloat16"),
        (8, "pointer", None),
        (8, "uint64", None),
        (5000, "struct", None),
        (1, "bool", None),
    )


def test_compile_error_shows_the_users_line(tmp_path):
    path = tmp_path / "mine.cu"
    path.write_text("#include <jax_ext/hopper.cuh>\n__global__ void k(float* x) {\n  *x = oops;\n}")
    k = jax_ext.kernel(path, name="k")(
        lambda x: jax_ext.Launch(args=[x], outputs=x, grid=1, block=1, constants={"A": 1, "B": 2})
    )
    with pytest.raises(CompileError, match=r"mine\.cu\(3\): error.*\n +\*x = oops;"):
        lower_for_gpu(k, X)


@pytest.mark.parametrize("text", ["", "__device__ int k(int) { return 0; }"])
def test_name_that_is_no_kernel(text):
    with pytest.raises(CompileError, match="must name one __global__ function"):
        Source("k", text, "k.cu").build(90, "")


@pytest.fixture
def compiles(monkeypatch, tmp_path, caplog):
    """Builds a source as a new process would, and says whether that ran the compiler."""
    monkeypatch.setenv("JAX_EXT_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "jax_ext")

    def build(source, capability=90, prelude=""):
        caplog.clear()
        cache._in_memory.clear()
        assert source.build(capability, prelude).cubin.startswith(b"\x7fELF")
        return any(message.startswith("compiled") for message in caplog.messages)

    return build


def test_debugging_one_kernel_leaves_the_next_optimised():
    def ptx(*options):
        text = f"""// {uuid.uuid4()} is not in NVRTC's own cache.
        struct Table {{ int values[64]; }};
        extern "C" __global__ void look_up(const __grid_constant__ Table table, int* out) {{
          *out = table.values[threadIdx.x];
          asm volatile("" :: "l"(&table));
        }}"""
        return nvidia.compile_source(text, "a.cu", "look_up", {}, ["-arch=sm_90a", *options]).ptx

    generic_load = re.compile(r"\bld\.[ub]32")
    assert generic_load.search(ptx("-G")) and not generic_load.search(ptx())


def test_cache_key_covers_every_input(compiles, tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "near.h").write_text("#include <far.h>")
    (tmp_path / "far/far.h").write_text("// one")
    text, file, folders = f'#include "near.h"\n{SAXPY}', str(tmp_path / "k.cu"), (tmp_path / "far",)
    source = Source("saxpy", text, file, folders)
    assert [compiles(source), compiles(source)] == [True, False]
    assert compiles(Source("saxpy", text + " ", file, folders))
    assert compiles(Source("saxpy", text, file, folders, ("--use_fast_math",)))
    assert compiles(source, capability=80)
    assert compiles(source, prelude="constexpr int N = 1;")
    (tmp_path / "far/far.h").write_text("// two")
    assert [compiles(source), compiles(source)] == [True, False]


@pytest.mark.parametrize(
    "include",
    [
        '#define NAME "deep/value.h"\n#include NAME',
        "#define IN(folder, file) <folder/file.h>\n#include IN(deep, value)",
        '#include /* which */ \\\n "deep/../deep/value.h"',
        '#include "{folder}/deep/value.h"',
    ],
)
def test_cache_follows_any_way_to_include(compiles, tmp_path, include):
    header = (folder := tmp_path / "my headers") / "deep/value.h"
    header.parent.mkdir(parents=True)
    text = include.format(folder=folder) + "\n__global__ void k(int* x) { *x = VALUE; }"
    source, cubins = Source("k", text, "<source>", (folder,)), set()
    for value in range(2):
        header.write_text(f"#define VALUE {value}")
        assert [compiles(source), compiles(source)] == [True, False]
        cubins.add(source.build(90, "").cubin)
    assert len(cubins) == 2


@pytest.mark.parametrize("new", ["far.h", "first/far.h", "second/sub/far.h", "first/optional.h"])
def test_cache_sees_a_header_that_appears(compiles, tmp_path, new):
    for folder in ("first", "second/sub"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "second/sub/near.h").write_text('#include "far.h"')
    (tmp_path / "second/far.h").write_text("#if __has_include(<optional.h>)\n#endif")
    folders = tmp_path / "first", tmp_path / "second"
    source = Source("saxpy", f"#include <sub/near.h>\n{SAXPY}", str(tmp_path / "k.cu"), folders)
    assert compiles(source)
    (tmp_path / "first/unrelated.h").touch()
    assert not compiles(source)
    (tmp_path / new).touch()
    assert compiles(source)


def test_cache_serves_a_project_that_moved(compiles, tmp_path):
    def source(folder, header):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "near.h").write_text(header)
        return Source("saxpy", f'#include "near.h"\n{SAXPY}', str(tmp_path / folder / "k.cu"))

    places = [("here", "// one"), ("there", "// one"), ("elsewhere", "// two")]
    assert [compiles(source(*place)) for place in places] == [True, False, True]


def test_header_that_changes_during_a_compilation(compiles, tmp_path, monkeypatch):
    def compile_then_edit(*arguments, compile_source=nvidia.compile_source):
        built = compile_source(*arguments)
        header.write_text("// two")
        return built

    (header := tmp_path / "near.h").write_text("// one")
    source = Source("saxpy", f'#include "near.h"\n{SAXPY}', str(tmp_path / "k.cu"))
    with monkeypatch.context() as patch:
        patch.setattr(nvidia, "compile_source", compile_then_edit)
        compiles(source)
    assert [compiles(source), compiles(source)] == [True, False]


def filling(folder):
    text = '#include "value.h"\n__global__ void fill(int* x) { *x = VALUE; }'
    return jax_ext.kernel(text, name="fill", include_dirs=[folder])(
        lambda x: jax_ext.Launch(args=[x], outputs=x, grid=1, block=1)
    )


def test_a_new_definition_differs_only_after_an_edit(tmp_path):
    plans = []
    for value in (1, 1, 2, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        plans.append(plan_of(fill := filling(tmp_path), 0))
        lower_for_gpu(fill, 0)
    assert plans[0] == plans[1] != plans[2] == plans[3]


@pytest.mark.gpu
def test_a_new_definition_runs_the_edited_header(tmp_path):
    for value in (1, 2, 1):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert filling(tmp_path)(0) == jax.jit(filling(tmp_path))(0) == value


def test_files_as_windows_saves_them(tmp_path, monkeypatch):
    def cubin(folder, header_encoding="utf-8", **options):
        (folder := tmp_path / folder).mkdir()
        (folder / "value.h").write_text(
            "// Größe\n#define VALUE 3\n", header_encoding, newline="\r\n"
        )
        text = '#include "value.h"\n__global__ void k(int* x) { *x = VALUE; }'
        (folder / "k.cu").write_text(text, **options)
        k = jax_ext.kernel(folder / "k.cu", name="k")(
            lambda x: jax_ext.Launch(args=[x], outputs=x, grid=1, block=1)
        )
        return machine_code(k, 0)

    assert cubin("a") == cubin("größere Datei", encoding="utf-8-sig", newline="\r\n")
    assert "STG" in cubin("b", header_encoding="utf-8-sig")  # By nvcc.
    monkeypatch.setattr(nvcc, "find", lambda: None)
    monkeypatch.setenv("JAX_EXT_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(CompileError, match="no header with a byte-order mark"):
        cubin("c", header_encoding="utf-8-sig")


def test_damaged_entry_is_built_again(compiles, tmp_path):
    source = Source("saxpy", SAXPY, "k.cu")
    compiles(source)
    (entry,) = (tmp_path / "cache").iterdir()
    whole, stored = entry.read_bytes(), cache._read(entry)
    assert stored[0] == source.build(90, "")
    entry.write_bytes(whole[:-100])
    assert [compiles(source), compiles(source)] == [True, False]

    entry = entry.with_name("other")
    flips = [whole[:at] + bytes([~whole[at] & 255]) + whole[at + 1 :] for at in range(-200, -1)]
    for damaged in [*flips, *(whole[:end] for end in range(0, len(whole), 97))]:
        entry.write_bytes(damaged)
        assert cache._read(entry) in (None, stored)


LOWER_A_KERNEL = """
import logging, sys, jax, jax_ext
logging.basicConfig()
logging.getLogger("jax_ext").setLevel("INFO")
for value in sys.argv[1:]:
    fill = jax_ext.kernel("__global__ void fill(int* x) { *x = VALUE; }", name="fill")(
        lambda x: jax_ext.Launch(
            args=[x], outputs=x, grid=1, block=1, constants={"VALUE": int(value)}
        )
    )
    print(jax.jit(fill).trace(0).lower(lowering_platforms=("cuda",)).as_text())
"""


def lower_in_a_process(folder, *values, **options):
    environment = {**os.environ, "JAX_EXT_CACHE_DIR": str(folder), "JAX_PLATFORMS": "cpu"}
    run = run_python("-P", "-c", LOWER_A_KERNEL, *values, env=environment, **options)
    assert run.returncode == 0, run.stderr
    return run


def test_eight_processes_fill_an_empty_cache(tmp_path):
    folder, values = tmp_path / "not/yet", range(6)
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda _: lower_in_a_process(folder, *values), range(8)))
    later = lower_in_a_process(folder, *values)
    assert {run.stdout for run in runs} == {later.stdout}
    assert not any("cannot cache" in run.stderr for run in runs)
    assert "compiled" not in later.stderr and len(list(folder.iterdir())) == len(values)


def test_a_chosen_cache_needs_no_home(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_EXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "home", lambda: pytest.fail("looked for a home folder"))
    assert cache.folder() == tmp_path


def test_read_only_cache(tmp_path):
    lower_in_a_process(tmp_path, 1)
    tmp_path.chmod(0o500)
    # Root would write there anyway.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    log = lower_in_a_process(tmp_path, 1, 2, prefix=prefix).stderr
    assert log.count("compiled fill") == log.count("cannot cache kernel fill") == 1


def test_a_failed_compilation_leaves_no_trace_for_the_next_to_write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CompileError):
        Source("k", "__global__ void k() { missing(); }", "<source>").build(90, "")
    nvidia.compile_source(f"__global__ void k() {{}} // {uuid.uuid4()}", "a.cu", "k", {}, [])
    assert not list(tmp_path.iterdir())
