"""What compiled programs move between devices, for operations beside their twins in plain JAX."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_ext
from jax_ext import fp8
from jax_ext._ops.fp8.reference import dequantized

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\((.*)"
)


def _group_size(attributes, devices):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(iota[1])
    if named := re.search(r"replica_groups=\S*?mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        sides = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sides[axis]) for axis, part in axes)
    return devices


def moved(compiled, devices):
    """The bytes that a device receives."""
    total = 0
    for shapes, kind, starts, attributes in _COLLECTIVE.findall(compiled.as_text()):
        sizes = [
            math.prod(map(int, sides.split(","))) * int(bits or 8) / 8
            for bits, sides in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]+)\]", shapes)
        ]
        if starts and kind != "all-reduce":  # Its operands come first.
            sizes = sizes[len(sizes) // 2 :]
        ranks = _group_size(attributes, devices)
        share = {"all-reduce": 2, "reduce-scatter": ranks}.get(kind, 1) * (ranks - 1) / ranks
        total += sum(sizes) * (1 if kind == "collective-permute" else share)
    return total


def plain_gated(x, w_gate, w_up, *, out_sharding=None, product=jnp.matmul):
    gate, up = (product(x, w, out_sharding=out_sharding) for w in (w_gate, w_up))
    return jax.nn.relu(gate) * up


def _plain_ragged(x, w, sizes):
    """As XLA computes lax.ragged_dot on a GPU, which has no rule of its own to split it."""
    ends, rows = sizes.cumsum()[:, None], jnp.arange(len(x))
    member = (ends - sizes[:, None] <= rows) & (rows < ends)
    return lax.dot_general(jnp.where(member[..., None], x, 0), w, (((0, 2), (0, 1)), ((), ())))


def _plain_fp8(x, x_scales, w, w_scales):
    x, w = dequantized(x, x_scales, (1, 128)), dequantized(w, w_scales, (128, 128))
    return jnp.matmul(jnp.bfloat16(x), jnp.bfloat16(w).T)


def _with_gradients(function):
    def run(g, *arrays):
        y, backward = jax.vjp(function, *arrays)
        return y, backward(g)

    return run


def layouts(axes):
    """The usual ones, as specs of x's (M, K) and w's (G, K, N)."""
    data, model = axes[0], axes[-1]
    both = {
        "FSDP and columns": (P(data), P(None, data, model)),
        "FSDP and rows": (P(data, model), P(None, model, data)),
        "data and experts": (P(data), P(model)),
        "data over both": (P(axes), P(None, axes)),
        "sequence and columns": (P(axes), P(None, None, model)),
    }
    return (
        both
        if len(axes) > 1
        else {
            "data": (P(data), P()),
            "FSDP": (P(data), P(None, data)),
            "FSDP by columns": (P(data), P(None, None, data)),
            "columns": (P(), P(None, None, model)),
            "rows": (P(None, model), P(None, model)),
            "split weights alone": (P(), P(None, model)),
            "experts": (P(data), P(model)),
        }
    )


def operations(m, k, n, of_x, of_w):
    """For each: ours, its twin, the operands' shapes, dtypes and specs, and the results' specs."""
    groups, dense = 8, P(*of_w[1:])
    sizes = jnp.asarray(np.full(groups, m // groups, np.int32))
    x, w = ((m, k), "bfloat16", of_x), ((k, n), "bfloat16", dense)
    stack, batch = ((groups, k, n), "bfloat16", of_w), ((2, m, k), "bfloat16", P(None, *of_x))
    gated = functools.partial(jax_ext.gated_matmul, activation="relu")
    ragged = [functools.partial(f, sizes=sizes) for f in (_our_ragged, _plain_ragged)]

    def plain_grouped_gated(x, *weights):
        return plain_gated(x, *weights, product=lambda x, w, out_sharding: ragged[1](x, w))

    trained = {
        "matmul": (jax_ext.matmul, jnp.matmul, [x, w]),
        "gated": (gated, plain_gated, [x, w, w]),
        "ragged": (*ragged, [x, stack]),
        "ragged under vmap": (*(jax.vmap(f, (0, None)) for f in ragged), [batch, stack]),
        "grouped gated": (
            functools.partial(gated, group_sizes=sizes),
            plain_grouped_gated,
            [x, stack, stack],
        ),
    }
    # A result and its cotangent lie as the rows do, and as the weights' columns if they can.
    of_rows, of_columns = (*of_x, None)[0], (*of_w, None, None, None)[2]
    of_columns = None if of_columns in jax.tree.leaves(of_rows) else of_columns
    for name, (ours, twin, operands) in trained.items():
        leading = operands[0][0][:-2]
        result = (*leading, m, n), "bfloat16", P(*[None] * len(leading), of_rows, of_columns)
        yield name, (ours, twin, operands, result[2])
        specs = result[2], tuple(spec for *_, spec in operands)
        both = map(_with_gradients, (ours, twin))
        yield f"{name} with gradients", (*both, [result, *operands], specs)
    if k % 1024 == n % 1024 == 0:
        transposed = P(*(*dense, None, None)[1::-1])
        quantized = [
            ((m, k), "float8_e4m3fn", of_x),
            ((m, k // 128), "float32", of_x),
            ((n, k), "float8_e4m3fn", transposed),
            ((n // 128, k // 128), "float32", transposed),
        ]
        yield (
            "fp8",
            (lambda *xs: fp8.matmul(xs[:2], xs[2:]), _plain_fp8, quantized, P(of_rows, of_columns)),
        )


def _our_ragged(x, w, sizes):
    return jax_ext.ragged_dot(x, w, sizes)


def meshes(devices):
    shapes = [(len(devices),), *[(2, len(devices) // 2)] * (len(devices) > 2)]
    for shape in shapes:
        yield Mesh(
            np.reshape(devices, shape), ("x", "y")[: len(shape)], (AxisType.Auto,) * len(shape)
        )


def excesses(mesh, layout, sides):
    """The operations that move more than their twins, with both amounts."""
    found = {}
    for name, (*functions, operands, specs) in operations(
        *sides, *layouts(mesh.axis_names)[layout]
    ):
        types = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
            for shape, dtype, spec in operands
        ]
        results = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        jit = functools.partial(jax.jit, out_shardings=results)
        lowered = (jit(function).lower(*types) for function in functions)
        amounts = [moved(x.compile({"xla_gpu_autotune_level": 0}), mesh.size) for x in lowered]
        if amounts[0] > amounts[1]:
            found[name] = amounts
    return found
