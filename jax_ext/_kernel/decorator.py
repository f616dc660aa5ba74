"""The decorator that makes a CUDA kernel callable from JAX."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._base.coercion import stands_for_an_array, unwrapped
from jax_ext._base.mesh_types import check_whole, vary_alike, varying_over
from jax_ext._compiler import Code, Cubin, Ptx, Source
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Launch
from jax_ext._kernel.plan import make_plan
from jax_ext._kernel.primitive import Reference, kernel_p, launch_p

type File = os.PathLike[str]


def kernel(
    source: str | File | None = None,
    *,
    ptx: str | File | None = None,
    cubin: bytes | File | None = None,
    name: str | None = None,
    reference: Callable[..., Any] | None = None,
    include_dirs: Sequence[str | File] = (),
    options: Sequence[str] = (),
) -> Callable[[Callable[..., Launch]], Callable[..., Any]]:
    """Turns a function that describes a launch into one that runs it on JAX arrays.

    The decorated function gets a `Buffer` for each array in the call's positional arguments, and
    the call's keyword arguments, which must be hashable, as they are. It returns a `Launch`.

    Args:
      source: CUDA C++, as text or a `pathlib.Path`. It is compiled when JAX lowers the call.
      ptx: PTX, instead of source.
      cubin: A cubin, instead of source.
      name: The `__global__` function, if not named like the decorated one. With source it may be
        qualified, or a template's instance.
      reference: Computes the same with JAX, from the same arguments, on other platforms.
      include_dirs: Where to look for headers, after the source file's own folder.
      options: Further options for NVRTC.
    """
    if callable(source):
        raise TypeError("jax_ext.kernel needs the code: write @jax_ext.kernel(source)")
    if sum(code is not None for code in (source, ptx, cubin)) != 1:
        raise TypeError("jax_ext.kernel takes exactly one of source, ptx and cubin")
    if source is None and (include_dirs or options):
        raise TypeError("include_dirs and options need source code, not a cubin or PTX")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference is {reference!r}; pass a function")

    def decorate(describe: Callable[..., Launch]) -> Callable[..., Any]:
        symbol = name or describe.__name__
        code: Code
        if source is not None:
            code = _source(symbol, source, include_dirs, options)
        elif ptx is not None:
            code = Ptx(symbol, _content("ptx", ptx, str, _read_text))
        else:
            code = Cubin(symbol, _content("cubin", cubin, bytes, Path.read_bytes))

        @functools.wraps(describe)
        def call(*arrays: Any, **static: Any) -> Any:
            return _call(code, describe, reference, arrays, static)

        return call

    return decorate


def _read_text(path: Path) -> str:
    return path.read_text("utf-8-sig")


def _content[T](argument: str, given: object, kind: type[T], read: Callable[[Path], T]) -> T:
    if isinstance(given, os.PathLike):
        return read(Path(given))
    if not isinstance(given, kind):
        raise TypeError(f"{argument} is a {type(given).__name__}; pass {kind.__name__} or a Path")
    if isinstance(given, str) and given.endswith((".cu", ".ptx")) and "\n" not in given:
        raise TypeError(f"{argument} is {given!r}, but a str is the code itself; pass a Path")
    return given


def _source(
    name: str, source: str | File, include_dirs: Sequence[str | File], options: Sequence[str]
) -> Source:
    for argument, value in [("include_dirs", include_dirs), ("options", options)]:
        if isinstance(value, str | os.PathLike):
            raise TypeError(f"{argument} is {value!r}; pass a list")
    for option in options:
        # The cache must know every folder, or a new header could hide one that it has seen.
        if option.startswith(("-I", "--include-path", "-include", "--pre-include")):
            raise ValueError(f"options holds {option!r}; use include_dirs and #include instead")
    text = _content("source", source, str, _read_text)
    file = os.path.abspath(source) if isinstance(source, os.PathLike) else "<source>"
    folders = tuple(Path(folder).absolute() for folder in include_dirs)
    return Source(name, text, file, folders, tuple(options)).as_of_now()


def _call(
    code: Code,
    describe: Callable[..., Launch],
    reference: Callable[..., Any] | None,
    arrays: tuple[Any, ...],
    static: dict[str, Any],
) -> Any:
    subject = f"kernel '{code.name}'"
    for keyword, value in static.items():
        if isinstance(value, jax.Array) or not isinstance(value, Hashable):
            raise TypeError(
                f"{subject} got a {type(value).__name__} for {keyword}, but keyword arguments "
                "must be static and hashable; pass arrays by position"
            )
    leaves, operand_tree = jax.tree.flatten(arrays, stands_for_an_array)
    operands = [jnp.asarray(unwrapped(leaf)) for leaf in leaves]
    check_whole(subject, operands)
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in operands):
        raise TypeError(f"{subject} got a PRNG key; pass jax.random.key_data(key)")

    buffers = [Buffer(x.shape, x.dtype) for x in operands]
    launch = describe(*jax.tree.unflatten(operand_tree, buffers), **static)
    if not isinstance(launch, Launch):
        raise TypeError(f"the function for {subject} returned {launch!r}; return a jax_ext.Launch")
    plan = make_plan(code, buffers, launch)
    options = tuple(sorted(static.items()))
    bound = reference and Reference(reference, operand_tree, options, repr(options))
    axes = frozenset(plan.team._axes if plan.team else ())
    with jax.named_scope(code.name):  # For profiles.
        if plan.method:
            results = launch_p.bind(*vary_alike(operands, axes), plan=plan)
        else:
            results = kernel_p.bind(*vary_alike(operands, axes), plan=plan, reference=bound)
    # Without operands, the results have nothing to take their type from.
    results = [varying_over(result, axes) for result in results]
    return jax.tree.unflatten(jax.tree.structure(launch.outputs), results)
