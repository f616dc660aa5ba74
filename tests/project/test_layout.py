"""The public surface, and the layers."""

import ast
import inspect
import re
import shutil
from pathlib import Path

import pytest
from support.programs import run_python

import jax_ext

ROOT = Path(__file__).parents[2]

# Each imports only from those after it.
PYTHON_LAYERS = [
    "_cli",
    "_testing",
    "public",
    "_tools",
    "_ops",
    "_gemm",
    "_memory",
    "_kernel",
    "_dispatch",
    "_compiler",
    "_base",
    "_native",
]
HOST_LAYERS = [
    "tests",
    "testing",
    "bindings",
    "handlers",
    "runtime",
    *(f"runtime/{part}" for part in ("team", "memory", "cuda", "nccl", "base")),
    "core",
    "include",
]
DEVICE_LAYERS = ["gemm", "comm", "sm90", "abi"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_public_names():
    public = sorted(name for name in vars(jax_ext) if not name.startswith("_"))
    assert public == sorted(jax_ext.__all__)
    for module in filter(inspect.ismodule, map(vars(jax_ext).get, public)):
        assert sorted(name for name in vars(module) if name[0] != "_") == module.__all__


def test_python_imports_point_downward():
    def depth(name):
        return PYTHON_LAYERS.index(name if name in PYTHON_LAYERS else "public")

    for path in (ROOT / "jax_ext").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].replace("__main__.py", "_cli")
        assert layer in PYTHON_LAYERS or layer.endswith(".py"), path
        for package, *inside in imported(path):
            assert not (layer == "_compiler" and package in ("jax", "jaxlib")), path
            assert "_src" not in inside or path.name == "compat.py", path
            assert package != "jax_ext" or depth(inside and inside[0]) >= depth(layer), path


@pytest.mark.parametrize(
    ("root", "prefix", "layers"),
    [("ffi", "ffi/", HOST_LAYERS), ("ffi/include/jax_ext", "jax_ext/", DEVICE_LAYERS)],
    ids=["host", "device"],
)
def test_native_includes_point_downward(root, prefix, layers):
    def depth(path):
        inside = [layer for layer in layers if f"{path}".startswith(f"{layer}/")]
        return layers.index(max(inside, key=len))

    for layer in layers:
        for path in (ROOT / root / layer).rglob("*.*"):
            for header in re.findall(r'#include [<"](\S+/\S+)[>"]', path.read_text()):
                assert not header.startswith("xla/") or layer == "handlers", path
                assert not header.startswith("nanobind/") or layer == "bindings", path
                if header.startswith(prefix) and header != "jax_ext/hopper.cuh":
                    assert depth(header.removeprefix(prefix)) >= depth(
                        path.relative_to(ROOT / root)
                    )


def test_kernels_lie_in_their_operations_folders():
    operations, kernels = (
        {path.parent.name for path in ROOT.glob(pattern)}
        for pattern in ("jax_ext/_ops/*/rules.py", "ffi/kernels/**/*.cu")
    )
    assert kernels - operations == {"groups"}  # The table that grouped GEMMs share.


def test_import_starts_no_back_end(tmp_path):
    # JAX refuses this setting once a back end exists.
    program = "import jax, jax_ext; jax.config.update('jax_num_cpu_devices', 3)"
    run = run_python("-c", program, cwd=tmp_path)
    assert run.returncode == 0, run.stderr


def test_a_source_folder_says_that_it_is_not_built(tmp_path):
    shutil.copytree(ROOT / "jax_ext", tmp_path / "jax_ext", ignore=shutil.ignore_patterns("*.so"))
    run = run_python("-S", "-c", "import jax_ext", cwd=tmp_path)
    assert re.search("ImportError: .*source folder.*python -P", run.stderr)
