"""What `bench` times: each operation, and the same result from lax. Shapes are one rank's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_ext
from jax_ext._cli.job import AXIS

type Inputs = Callable[[jax.Array], Sequence[jax.Array]]

# M, N and K.
DENSE = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (16, 14336, 4096)]
GROUPED = {8: (8192, 4096, 4096), 64: (8192, 1536, 2048)}  # By their number of groups.
GATED = [(4096, 14336, 4096), (16, 14336, 4096)]
FP8 = [(4096, 4096, 7168), (16, 7168, 16384)]
FUSED = 1024, 3584, 8192  # One rank's rows, its share of the hidden width, and the model's width.
# Of the larger of a rank's operand and result.
MESSAGE_KIB = [16, 256, 4096, 65536]
NORM_ROWS, DISPATCHED_ROWS = [1, 32, 1024], [256, 16384]


class Case(NamedTuple):
    operation: str
    size: str
    inputs: Inputs  # From a PRNG key.
    ours: Callable[..., Any]
    lax: Callable[..., Any]
    baseline: str  # `lax` in words.


def operations() -> list[str]:
    return list(dict.fromkeys(case.operation for case in [*products(), *collectives(2), *fused(2)]))


def _normal(*shapes: tuple[int, ...]) -> Inputs:
    """Zeros would run faster, as they draw less power."""
    return lambda key: [
        jax.random.normal(jax.random.fold_in(key, at), shape, jnp.bfloat16)
        for at, shape in enumerate(shapes)
    ]


def _gradients(product: Callable[..., jax.Array]) -> Callable[..., Any]:
    return lambda g, a, b, *sizes: jax.vjp(lambda *ab: product(*ab, *sizes), a, b)[1](g)


def products() -> Iterator[Case]:
    def with_gradients(case: Case, inputs: Inputs) -> Case:
        ours, theirs = _gradients(case.ours), _gradients(case.lax)
        return case._replace(size=f"{case.size}, gradients", inputs=inputs, ours=ours, lax=theirs)

    for m, n, k in DENSE:
        inputs = _normal((m, k), (k, n))
        case = Case("matmul", f"{m}x{n}x{k}", inputs, jax_ext.matmul, jnp.matmul, "jnp.matmul")
        yield case
        if (m, n, k) == DENSE[0]:
            yield with_gradients(case, _normal((m, n), (m, k), (k, n)))
    for groups, (m, n, k) in GROUPED.items():
        size, shapes = f"{m}x{n}x{k}, {groups} groups", [(m, k), (groups, k, n)]
        inputs = functools.partial(_with_sizes, shapes)
        case = Case(
            "ragged_dot", size, inputs, jax_ext.ragged_dot, lax.ragged_dot, "lax.ragged_dot"
        )
        yield case
        yield with_gradients(case, functools.partial(_with_sizes, [(m, n), *shapes]))
    for m, n, k in GATED:
        yield Case(
            "gated_matmul",
            f"{m}x{n}x{k}",
            _normal((m, k), (k, n), (k, n)),
            jax_ext.gated_matmul,
            lambda x, w_gate, w_up: jax.nn.silu(x @ w_gate) * (x @ w_up),
            "silu(x @ w_gate) * (x @ w_up)",
        )
    for m, n, k in FP8:
        yield Case(
            "fp8",
            f"{m}x{n}x{k}",
            functools.partial(_quantized, (m, k), (n, k)),
            lambda *parts: jax_ext.fp8.matmul(parts[:2], parts[2:]),
            lambda *parts: _dequantized(*parts[:2]) @ _dequantized(*parts[2:]).T,
            "dequantise both to bfloat16, then jnp.matmul",
        )


def _with_sizes(shapes: Sequence[tuple[int, ...]], key: jax.Array) -> list[jax.Array]:
    rows, groups = shapes[0][0], shapes[-1][0]
    sizes = jnp.bincount(jax.random.randint(key, (rows,), 0, groups), length=groups)
    return [*_normal(*shapes)(key), sizes]


def _quantized(rows: tuple[int, int], weights: tuple[int, int], key: jax.Array) -> list[jax.Array]:
    x, w = _normal(rows, weights)(key)
    return [*jax_ext.fp8.quantize(x), *jax_ext.fp8.quantize(w, (128, 128))]


def _dequantized(values: jax.Array, scales: jax.Array) -> jax.Array:
    blocks = values.reshape(scales.shape[0], -1, scales.shape[1], 128).astype(jnp.float32)
    return (blocks * scales[:, None, :, None]).astype(jnp.bfloat16).reshape(values.shape)


def collectives(ranks: int) -> Iterator[Case]:
    options: dict[str, dict[str, Any]] = {
        **{name: {} for name in ("psum", "pmean", "pmax", "pmin")},
        "all_gather": {"tiled": True},
        "psum_scatter": {"tiled": True},
        "all_to_all": {"split_axis": 0, "concat_axis": 0, "tiled": True},
        "ppermute": {"perm": [(rank, (rank + 1) % ranks) for rank in range(ranks)]},
    }
    for name, given in options.items():
        ours, theirs = (
            functools.partial(getattr(module, name), axis_name=AXIS, **given)
            for module in (jax_ext, lax)
        )
        for kib in MESSAGE_KIB:
            chunk = kib * 512 // ranks // 8 * 8
            inputs = _normal((chunk if name == "all_gather" else ranks * chunk,))
            size = f"{kib} KiB" if kib < 1024 else f"{kib >> 10} MiB"
            yield Case(name, size, inputs, ours, theirs, f"lax.{name}")


def fused(ranks: int) -> Iterator[Case]:
    rows, hidden, width = FUSED
    yield Case(
        "all_gather_matmul",
        f"{ranks * rows}x{hidden}x{width}",
        _normal((rows, width), (width, hidden)),
        lambda x, w: jax_ext.all_gather_matmul(x, w, AXIS),
        lambda x, w: lax.all_gather(x, AXIS, tiled=True) @ w,
        "lax.all_gather(x) @ w",
    )
    yield Case(
        "matmul_psum_scatter",
        f"{ranks * rows}x{width}x{hidden}",
        _normal((ranks * rows, hidden), (hidden, width)),
        lambda x, w: jax_ext.matmul_psum_scatter(x, w, AXIS),
        lambda x, w: lax.psum_scatter(x @ w, AXIS, tiled=True),
        "lax.psum_scatter(x @ w)",
    )
    for rows in NORM_ROWS:
        yield Case(
            "psum_rms_norm",
            f"{rows}x{width}",
            _normal((rows, width), (rows, width), (width,)),
            functools.partial(jax_ext.psum_rms_norm, axis_name=AXIS),
            _psum_rms_norm,
            "lax.psum, then the residual and the norm",
        )
    for rows in DISPATCHED_ROWS:
        yield Case(
            "ragged_all_to_all",
            f"{rows}x2048",
            functools.partial(_evenly_dispatched, ranks, rows),
            functools.partial(jax_ext.ragged_all_to_all, axis_name=AXIS),
            functools.partial(lax.ragged_all_to_all, axis_name=AXIS),
            "lax.ragged_all_to_all",
        )


def _psum_rms_norm(x: jax.Array, residual: jax.Array, weight: jax.Array) -> Any:
    rows = lax.psum(x, AXIS) + residual
    wide = rows.astype(jnp.float32)
    scale = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    return (wide * scale * weight).astype(x.dtype), rows


def _evenly_dispatched(ranks: int, rows: int, key: jax.Array) -> list[jax.Array]:
    sizes = jnp.full(ranks, rows // ranks)
    slices = sizes * jnp.arange(ranks), sizes, sizes * lax.axis_index(AXIS), sizes
    return [*_normal((rows, 2048), (rows, 2048))(key), *slices]
