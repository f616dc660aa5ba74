"""The primitive that picks each row's largest keys. It launches ffi/kernels/moe/top_k.cu."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_ext._base.numerics import FLOATS, at_least_float32, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch

_MOST_KEYS = 4096  # That a warp holds in its registers.
_WARPS = 4


def top_k(keys: jax.Array, k: int) -> Results:
    """The places as `lax.top_k` gives them, and a softmax over the keys there."""
    return top_k_p.bind(keys, params=k, batches=(), sharding=None)


def at_places(values: jax.Array, places: jax.Array) -> jax.Array:
    """A row's places differ, so the transpose adds nothing up, and its bits never vary."""
    return jnp.take_along_axis(
        values, places, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _results(keys: Any, *, params: int) -> list[jax.ShapeDtypeStruct]:
    shape = (*keys.shape[:-1], params)
    return [jax.ShapeDtypeStruct(shape, x) for x in (np.int32, at_least_float32(keys.dtype))]


def _with_lax(keys: jax.Array, *, params: int) -> Results:
    largest, places = lax.top_k(keys.astype(at_least_float32(keys.dtype)), params)
    return [places, jax.nn.softmax(largest)]


def _why_unsupported(keys: Any, *, params: int) -> str | None:
    if keys.dtype.name not in FLOATS:
        return f"the kernel takes {' or '.join(FLOATS)} logits, not {keys.dtype}"
    if keys.shape[-1] > _MOST_KEYS:
        return f"the kernel takes up to {_MOST_KEYS} experts, not {keys.shape[-1]}"
    return None


@kernel(KERNELS / "moe/top_k.cu", name="jax_ext_top_k")
def _launch(keys: Buffer, *, params: int) -> Launch:
    rows = keys.size // keys.shape[-1]
    results = [Buffer(x.shape, x.dtype) for x in _results(keys, params=params)]
    return Builtin(
        method="a warp for each row",
        args=[keys, *results, rows],
        outputs=results,
        grid=ceil_div(rows, _WARPS),
        block=32 * _WARPS,
        constants={"KEY": keys.dtype, "COLUMNS": keys.shape[-1], "K": params},
    )


def _jvp(primals: Results, tangents: Sequence[Any], **static: Any) -> tuple[Results, Any]:
    places, shares = top_k_p.bind(*primals, **static)
    change = shares * at_places(tangents[0], places).astype(shares.dtype)
    unchanged = ad.Zero(jax.typeof(places).to_tangent_aval())
    return [places, shares], [unchanged, change - shares * change.sum(-1, keepdims=True)]


top_k_p = define_op(
    "jax_ext.moe.route",
    result_types=_results,
    reference=_with_lax,
    why_unsupported=_why_unsupported,
    launch=_launch,
    jvp=_jvp,
    sharding=Sharding(lambda *_, params: "... _ -> ... _, ... _", is_gemm=False, is_heavy=True),
)
