"""The public surface, the layering, and what the native code assumes of NVIDIA's libraries."""

import ast
import re
import shutil
import subprocess
from pathlib import Path

from support import run_python

import jax_ext
from jax_ext._compiler import headers

ROOT = Path(__file__).parent.parent

# Each imports only from those after it.
PYTHON_LAYERS = [
    "__main__",
    "_cli",
    "__init__",
    "fp8",
    "symmetric",
    "_explain",
    "_symmetric",
    "_numpy",
    "_views",
    "_runtime",
    "_ops",
    "_compiling",
    "_faults",
    "_kernel",
    "_primitive",
    "_lowering",
    "_donation",
    "_parameters",
    "_structs",
    "_launch",
    "_arguments",
    "_constants",
    "_collective",
    "_tensor_map",
    "_tma_window",
    "_tma_tensor",
    "_buffer",
    "_types",
    "_routes",
    "_device",
    "_compat",
    "_compiler",
    "_built",
    "_native",
]
NATIVE_LAYERS = ["bindings", "handlers", "runtime", "core", "kernels", "include"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_public_names():
    public = sorted(name for name in vars(jax_ext) if not name.startswith("_"))
    assert public == sorted(jax_ext.__all__)
    for module in [jax_ext.fp8, jax_ext.symmetric]:
        assert [name for name in vars(module) if name[0] != "_"] == module.__all__


def test_python_imports_point_downward():
    for path in (ROOT / "jax_ext").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for package, *inside in imported(path):
            assert not (layer == "_compiler" and package in ("jax", "jaxlib")), path
            assert "_src" not in inside or layer == "_compat", path
            if package == "jax_ext":
                used = inside[0] if inside and inside[0] not in jax_ext.__all__ else "__init__"
                assert used in PYTHON_LAYERS[PYTHON_LAYERS.index(layer) :], path


def test_native_includes_point_downward():
    for depth, layer in enumerate(NATIVE_LAYERS):
        for path in filter(Path.is_file, (ROOT / "ffi" / layer).rglob("*")):
            for library, part in re.findall(r'#include [<"](\w+)/(\w+)', path.read_text()):
                assert library != "ffi" or part in NATIVE_LAYERS[depth:], path
                assert library != "xla" or layer == "handlers", path
                assert library != "nanobind" or layer == "bindings", path


def test_import_starts_no_back_end(tmp_path):
    # JAX refuses this setting once a back end exists.
    program = "import jax, jax_ext; jax.config.update('jax_num_cpu_devices', 3)"
    run = run_python("-c", program, cwd=tmp_path)
    assert run.returncode == 0, run.stderr


def test_a_source_folder_says_that_it_is_not_built(tmp_path):
    shutil.copytree(ROOT / "jax_ext", tmp_path / "jax_ext", ignore=shutil.ignore_patterns("*.so"))
    run = run_python("-S", "-c", "import jax_ext", cwd=tmp_path)
    assert re.search("ImportError: .*source folder.*python -P", run.stderr)


def test_our_declarations_match_nvidias_headers(tmp_path):
    includes = [f"-isystem{folder}" for folder in headers.toolkit()]
    source, program = ROOT / "ffi/tests/abi_check.cc", tmp_path / "abi_check"
    for command in [
        ["g++", "-std=c++20", f"-I{ROOT}", *includes, source, "-o", program],
        [program],
    ]:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stderr
