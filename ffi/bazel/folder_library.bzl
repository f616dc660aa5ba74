"""One library for each folder of host code."""

load("@rules_cc//cc:defs.bzl", "cc_library")

COPTS = ["-std=c++20", "-Wall", "-Wextra"]

def folder_library(name, exclude = [], copts = [], **kwargs):
    """The files of ffi/<name>, without those of its subfolders."""
    cc_library(
        name = name,
        srcs = native.glob(["ffi/%s/*.cc" % name], exclude = exclude),
        hdrs = native.glob(["ffi/%s/*.h" % name]),
        copts = COPTS + copts,
        linkstatic = True,
        **kwargs
    )
