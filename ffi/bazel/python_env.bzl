"""The headers of Python, jaxlib and nanobind, from $PYTHON_BIN_PATH or the python3 on PATH."""

_FIND = """
import importlib.util, sysconfig
print(sysconfig.get_path("include"))
for package in ("jaxlib", "nanobind"):
    print(importlib.util.find_spec(package).submodule_search_locations[0])
"""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(name = "python", hdrs = glob(["python/**/*.h"]), includes = ["python"])

cc_library(name = "xla_ffi", hdrs = glob(["jaxlib/**/*.h"]), includes = ["jaxlib"])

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
        fail("%s needs jaxlib and nanobind; set PYTHON_BIN_PATH:\n%s" % (python, found.stderr))
    headers, jaxlib, nanobind = found.stdout.splitlines()
    ctx.symlink(headers, "python")
    ctx.symlink(jaxlib + "/include", "jaxlib")
    ctx.symlink(nanobind, "nb")
    ctx.file("BUILD.bazel", _BUILD)

python_env = repository_rule(implementation = _python_env, local = True)
