"""`psum`: the primitive, its rules, and the launch of ffi/kernels/all_reduce.cu."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import get_abstract_mesh

from jax_ext import _collective, _native, _routes, _types
from jax_ext._buffer import Buffer, integers
from jax_ext._collective import IndexGroups, Shared, Team
from jax_ext._compiler.headers import KERNELS
from jax_ext._kernel import kernel
from jax_ext._launch import Launch

# Signed sums use unsigned arithmetic, where overflow is defined to wrap.
_SUMMED_AS = {
    "float32": np.float32,
    "bfloat16": np.float32,
    "float16": np.float32,
    "int32": np.uint32,
    "uint32": np.uint32,
}
_THREADS = 512


def psum(
    x: Any, axis_name: Hashable, *, axis_index_groups: Sequence[Sequence[int]] | None = None
) -> Any:
    """The sum of `x` over the devices along a mesh axis, as `jax.lax.psum` defines it.

    On Hopper GPUs of one host, our kernel sums float32, bfloat16, float16 and 32-bit integers.
    16-bit floats are summed in float32, and every device gets the same bits.

    Args:
      x: An array, or a pytree of arrays.
      axis_name: The name of a `shard_map` or `vmap` axis, or a tuple of names.
      axis_index_groups: Groups of indices along the axis, each of which is summed on its own.
    """
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    for name in names:
        if not isinstance(name, int):
            lax.axis_size(name)  # Raises for a name that nothing binds.
    mesh = get_abstract_mesh()
    axes = tuple(name for name in names if name in mesh.manual_axes)
    if not axes:
        return lax.psum(x, names, axis_index_groups=axis_index_groups)
    if len(set(names)) != len(names):
        raise ValueError(f"psum's axis_name is {axis_name!r}; name each axis once")
    # vmap's axes and positional ones are summed on this device.
    local = tuple(name for name in names if name not in axes)
    size = math.prod(mesh.shape[axis] for axis in axes)
    team = Team(axes, _checked_groups(axis_index_groups, size, local))
    ranks = frozenset(map(len, team.index_groups) if team.index_groups else [size])

    def reduce(leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):  # A constant, such as psum(1, axis), needs no devices.
            return lax.psum(leaf, names, axis_index_groups=axis_index_groups)
        array = lax.psum(leaf, local)
        return _sum(array.astype(np.int32) if array.dtype == np.bool_ else array, team, ranks)

    return jax.tree.map(reduce, x)


def _checked_groups(groups: Any, size: int, local: tuple[Hashable, ...]) -> IndexGroups | None:
    if groups is None:
        return None
    if local:
        raise ValueError(f"psum's axis_index_groups needs mesh axes; sum over {local} separately")
    checked = tuple(integers("psum's axis_index_groups", group) for group in groups)
    if sorted(sum(checked, ())) != list(range(size)) or not all(checked):
        raise ValueError(
            f"psum's axis_index_groups is {groups}; "
            f"put each index from 0 to {size - 1} in one group, and leave no group empty"
        )
    return checked


def _sum(x: jax.Array, team: Team, ranks: frozenset[int]) -> jax.Array:
    manual = jax.typeof(x).mat
    if (manual.unreduced | manual.reduced) & set(team.axes):
        if jax.default_backend() == "gpu":
            _routes.report_fallback("jax_ext.psum", "the operand is typed unreduced or reduced")
        return lax.psum(x, team.axes, axis_index_groups=team.index_groups)
    x = _types.varying_over(x, frozenset(team.axes))
    if team.index_groups is not None and jax.typeof(x).mat.varying:
        raise NotImplementedError(
            "psum's axis_index_groups gives a sum that still varies, which check_vma cannot "
            "type; pass check_vma=False to shard_map, as jax.lax.psum needs too"
        )
    return psum_p.bind(x, team=team, ranks=ranks)


psum_p = Primitive("jax_ext_psum")
psum_p.def_impl(functools.partial(xla.apply_primitive, psum_p))


@psum_p.def_abstract_eval
def _result_type(x: ShapedArray, *, team: Team, **_: object) -> ShapedArray:
    return x.update(manual_axis_type=x.mat.update(varying=x.mat.varying - set(team.axes)))


def _transpose(cotangent: jax.Array, x: Any, *, team: Team, **params: object) -> list[jax.Array]:
    # Under check_vma the sum is one value, whose cotangent every rank has. Otherwise each rank's
    # copy has a cotangent of its own.
    if x.aval.mat.varying:
        return [_types.varying_over(cotangent, x.aval.mat.varying)]
    return [psum_p.bind(cotangent, team=team, **params)]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    if axis.name in params["team"].axes:
        raise ValueError(f"psum's axis_name {axis.name!r} names a mesh axis and a vmap; rename one")
    return psum_p.bind(*operands, **params), dims[0]


def _with_lax(x: jax.Array, *, team: Team, **_: object) -> jax.Array:
    # Widened as the kernel does, so that a run on the CPU rounds as it would.
    wide = x.astype(np.float32) if x.dtype.name in ("bfloat16", "float16") else x
    return lax.psum(wide, team.axes, axis_index_groups=team.index_groups).astype(x.dtype)


def _why_unsupported(x: jax.Array, ranks: frozenset[int]) -> str | None:
    if x.dtype.name not in _SUMMED_AS:
        return f"the kernel sums {', '.join(_SUMMED_AS)}, not {x.dtype}"
    if len(ranks) > 1 or max(ranks) > _native.MAX_RANKS:
        return f"the kernel takes equal groups of up to {_native.MAX_RANKS}, not {sorted(ranks)}"
    if _types.is_partitioned(jax.typeof(x)):
        return "an Explicit mesh axis splits the operand"
    return _routes.why_not_hopper() or _collective.why_no_device_api()


def _on_gpu(x: jax.Array, *, team: Team, ranks: frozenset[int]) -> jax.Array:
    if x.size == 0 or ranks == {1}:
        return x
    if reason := _why_unsupported(x, ranks):
        _routes.report_fallback("jax_ext.psum", reason)
        return lax.psum(x, team.axes, axis_index_groups=team.index_groups)
    return _all_reduce(x, team=team, ranks=max(ranks))


@kernel(KERNELS / "all_reduce.cu", name="jax_ext_psum")
def _all_reduce(x: Buffer, *, team: Team, ranks: int) -> Launch:
    blocks = -(-x.nbytes // (16 * _THREADS * ranks))
    return Launch(
        args=[team, Shared(x), x.size],
        outputs=x,
        grid=min(blocks, _native.TEAM_BARRIERS),
        block=_THREADS,
        constants={
            "ELEMENT": x.dtype,
            "SUM": _SUMMED_AS[x.dtype.name],
            "RANKS": ranks,
            "THREADS": _THREADS,
        },
    )


ad.deflinear2(psum_p, _transpose)
batching.fancy_primitive_batchers[psum_p] = _batch
mlir.register_lowering(psum_p, mlir.lower_fun(_with_lax, multiple_results=False))
mlir.register_lowering(psum_p, mlir.lower_fun(_on_gpu, multiple_results=False), platform="cuda")
