"""The headers of Python and its packages, from $PYTHON_BIN_PATH or the python3 on PATH."""

# A namespace package can lie in several folders. The first that has the file wins.
_FIND = """
import importlib.util, os, sysconfig
print(sysconfig.get_path("include"))
for package, file in [
    ("jaxlib", "include/xla"),
    ("nanobind", "include/nanobind"),
    ("nvidia.cu13", "include/cuda.h"),
    ("nvidia.nccl", "include/nccl.h"),
]:
    folders = importlib.util.find_spec(package).submodule_search_locations
    print(next(folder for folder in folders if os.path.exists(f"{folder}/{file}")))
"""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(name = "python", hdrs = glob(["python/**/*.h"]), includes = ["python"])

cc_library(name = "xla_ffi", hdrs = glob(["jaxlib/**/*.h"]), includes = ["jaxlib"])

cc_library(
    name = "cuda",
    hdrs = glob(["cuda/*.h", "cuda/*.hpp", "cuda/crt/*", "cuda/nv/**"], allow_empty = True),
    includes = ["cuda"],
)

cc_library(name = "nccl", hdrs = glob(["nccl/**/*.h"]), includes = ["nccl"], deps = [":cuda"])

cc_library(
    name = "nanobind",
    srcs = ["nb/src/nb_combined.cpp"],
    hdrs = glob(["nb/include/**/*.h", "nb/ext/robin_map/include/**/*.h"]),
    textual_hdrs = glob(["nb/src/*"]),
    includes = ["nb/include", "nb/ext/robin_map/include"],
    copts = ["-std=c++20", "-fvisibility=hidden", "-fno-strict-aliasing"],
    defines = ["Py_LIMITED_API=0x030C0000"],
    linkstatic = True,
    deps = [":python"],
)
"""

def _python_env(ctx):
    python = ctx.getenv("PYTHON_BIN_PATH") or ctx.which("python3")
    ctx.getenv("PATH")  # Fetches again when another environment is activated.
    found = ctx.execute([python, "-c", _FIND])
    if found.return_code:
        needs = "jaxlib, nanobind, nvidia-cuda-runtime and nvidia-nccl-cu13"
        fail("%s needs %s; install them, or set PYTHON_BIN_PATH:\n%s" % (python, needs, found.stderr))
    headers, jaxlib, nanobind, cuda, nccl = found.stdout.splitlines()
    ctx.symlink(headers, "python")
    ctx.symlink(jaxlib + "/include", "jaxlib")
    ctx.symlink(nanobind, "nb")
    ctx.symlink(cuda + "/include", "cuda")
    ctx.symlink(nccl + "/include", "nccl")
    ctx.file("BUILD.bazel", _BUILD)

python_env = repository_rule(implementation = _python_env, local = True)
