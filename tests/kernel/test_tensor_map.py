"""Tensor maps: the rules, and their agreement with the driver."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.bindings import driver
from tma_transpose import transpose

from jax_ext import Buffer, TensorMap

MATRIX = Buffer((512, 512), jnp.float16)
GROUPS = Buffer((2, 4, 8, 16), jnp.float16)


@pytest.mark.parametrize(
    ("buffer", "box", "options", "message"),
    [
        (MATRIX, (8, 128), {"swizzle": 128}, "256 bytes.*swizzle=128.*at most 64 elements"),
        (MATRIX, (8, 12), {}, r"24 bytes.*multiple of 16 bytes \(8 elements\)"),
        (MATRIX, (257, 8), {}, r"box is \(257, 8\).*1 to 256"),
        (MATRIX, (0, 8), {}, "1 to 256"),
        (MATRIX, 8, {}, "box is .*one entry for each dimension"),
        (Buffer((512, 512), jnp.float32), (256, 256), {}, "262144 bytes.*shared memory"),
        (Buffer((3, 7), jnp.bfloat16), (1, 8), {}, r"strides\[0\].*14 bytes.*pad the last"),
        (Buffer((), jnp.int32), (), {}, "ranks 1 to 5"),
        (Buffer((4,) * 6, jnp.int32), (4,) * 6, {}, "ranks 1 to 5"),
        (Buffer((0, 8), jnp.int32), (1, 8), {}, "no empty tensor"),
        (Buffer(2**32 + 1, jnp.int8), 16, {}, r"at most 2\*\*32"),
        (MATRIX, (1, 8), {"shape": (1, 8), "strides": (2**39, 1)}, r"below 2\*\*40"),
        (MATRIX, (1, 8), {"strides": (-512, 1)}, "from 0"),
        (MATRIX, (1, 8), {"strides": (512, 2)}, "last must be 1"),
        (MATRIX, (1, 8), {"offset": 4}, "offset is 4.*16 bytes"),
        (MATRIX, (1, 8), {"offset": 8}, "reach byte 524304.*has 524288"),
        (MATRIX, (1, 8), {"element_strides": (9, 1)}, "element_strides.*1 to 8"),
        (MATRIX, (1, 8), {"swizzle": 16}, r"swizzle is 16; use one of \[None, 32, 64, 128\]"),
        (MATRIX, (1, 8), {"l2_promotion": 32}, "l2_promotion is 32"),
        (MATRIX, (1, 8), {"fill": 0}, "fill is 0"),
        (MATRIX, (1, 8), {"float32_as": "tf32"}, "needs float32 elements"),
        (MATRIX, (1, 8), {"interleave": 16}, "must be one group of 8 elements"),
        (Buffer((8, 8, 8), jnp.float16), (1, 8), {"interleave": 16}, "rank 3 or more"),
        (GROUPS, (1, 1, 8), {"interleave": 32}, "needs swizzle=32"),
        (GROUPS, (1, 1, 8), {"interleave": 32, "swizzle": 32, "offset": 8}, "multiple of 32"),
        (GROUPS, (1, 1, 8), {"interleave": 16, "shape": (2, 4, 17)}, "reach byte 2176"),
        (Buffer(64, jnp.int32), 4, {"fill": "nan"}, "needs floats"),
        (Buffer(64, jnp.float8_e4m3fn), 16, {"fill": "nan"}, "16 bits or more"),
        (Buffer(64, jnp.int4), 16, {}, "pass dtype='uint8'"),
        (Buffer(64, np.complex128), 16, {}, "pass dtype='float64'"),
        (Buffer((2, 3), jnp.int8), (1, 4), {"dtype": jnp.int32}, "does not divide the rows"),
    ],
)
def test_rule(buffer, box, options, message):
    with pytest.raises(ValueError, match=f"TensorMap's .*{message}"):
        TensorMap(buffer, box, **options)


SIGNALS = Buffer((2, 70_000, 8), jnp.float16)
IMAGES = Buffer((2, 5, 300, 64), jnp.float32)
VOLUMES = Buffer((2, 40, 40, 40, 8), jnp.float16)


def im2col(buffer, box=(64, 8), **options):
    return TensorMap.im2col(buffer, box, **{"window": (3,) * (buffer.ndim - 2)} | options)


@pytest.mark.parametrize(
    ("buffer", "options", "message"),
    [
        (MATRIX, {}, "ranks 3 to 5"),
        (Buffer((4,) * 6, jnp.int32), {}, "ranks 3 to 5"),
        (Buffer((0, 4, 8), jnp.int32), {}, "no empty tensor"),
        (Buffer((2, 5, 5, 3), jnp.float32), {}, "300 bytes.*pad the last"),
        (Buffer((1, 2**31, 4), jnp.int32), {}, r"below 2\*\*31 with its padding"),
        (IMAGES, {"offset": 4}, "reach byte 768016.*has 768000"),
        (IMAGES, {"dtype": jnp.int32, "fill": "nan"}, "needs floats"),
        (IMAGES, {"box": (1, 8, 8, 8)}, r"give \(pixels, channels\)"),
        (IMAGES, {"box": (1025, 8)}, "1 to 1024 pixels"),
        (IMAGES, {"box": (0, 8)}, "1 to 1024 pixels"),
        (IMAGES, {"box": (8, 260)}, "1 to 256 channels"),
        (IMAGES, {"box": (8, 0)}, "1 to 256 channels"),
        (IMAGES, {"box": (8, 6)}, "24 bytes.*multiple of 16"),
        (IMAGES, {"box": (8, 64), "swizzle": 128}, "256 bytes.*at most 32 elements"),
        (IMAGES, {"box": (913, 64)}, "233728 bytes.*shared memory"),
        (IMAGES, {"window": 3}, r"window is \(3,\).*each spatial dimension"),
        (IMAGES, {"window": (3, 0)}, "window is .*positive"),
        (IMAGES, {"window_dilation": (0, 1)}, "window_dilation is .*positive"),
        (IMAGES, {"window_strides": (1, 1, 1, 1)}, "window_strides is .*each spatial"),
        (IMAGES, {"window_strides": (1, 9)}, "window_strides is .*1 to 8"),
        (IMAGES, {"padding": "SAME"}, "padding is 'SAME'.*padtype_to_pads"),
        (IMAGES, {"padding": (1, 1)}, r"one \(low, high\) pair"),
        (IMAGES, {"padding": [(1, 1)]}, r"one \(low, high\) pair"),
        (IMAGES, {"padding": [(1, 1), (1,)]}, r"one \(low, high\) pair"),
        (IMAGES, {"window": (6, 3)}, r"window\[0\] spans 6 pixels.*has 5 with its padding"),
        (IMAGES, {"padding": [(-1, -2), (0, 0)]}, "spans 3 pixels.*has 2 with its padding"),
        (IMAGES, {"window_dilation": (1, 128)}, r"window\[1\] spans 257.*offsets cover 256"),
        (VOLUMES, {"window": (33, 1, 1)}, "spans 33.*offsets cover 32"),
        (SIGNALS, {"window": 65_537}, "offsets cover 65536"),
        (VOLUMES, {"window": (1, 18, 1)}, r"padding\[1\] is \(0, 0\).*high end.*from 1 to 32"),
    ],
)
def test_im2col_rule(buffer, options, message):
    with pytest.raises(ValueError, match=f"TensorMap's .*{message}"):
        im2col(buffer, **options)


@pytest.mark.parametrize(("buffer", "limit"), [(SIGNALS, 2**15), (IMAGES, 128), (VOLUMES, 16)])
def test_im2col_corners_have_a_range_for_each_rank(buffer, limit):
    def with_corners(lower, upper):
        return im2col(buffer, padding=[(0, 0)] * (buffer.ndim - 3) + [(-lower, upper + 2)])

    for inside, outside in [(-limit, -limit - 1), (limit - 1, limit)]:
        assert repr(with_corners(inside, inside)) == f"TensorMap.im2col({buffer}, box=(64, 8))"
        with pytest.raises(ValueError, match=f"low end must be from {1 - limit} to {limit};"):
            with_corners(outside, 0)
        with pytest.raises(ValueError, match=f"high end must be from {2 - limit} to {limit + 1};"):
            with_corners(0, outside)


def test_im2col_takes_only_integers():
    with pytest.raises(TypeError, match="padding takes integers"):
        im2col(SIGNALS, padding=[(0.5, 1)])


def test_rules_are_checked_while_tracing():
    with pytest.raises(ValueError, match=r"strides\[0\] of shape \(8, 7\)"):
        jax.eval_shape(transpose, jnp.ones((8, 7)))
    with pytest.raises(TypeError, match=r"pass a jax_ext\.Buffer"):
        TensorMap(jnp.ones(8), 8)


# A dtype and float32_as for each of cuda.h's data types, in order.
DATA_TYPES = [
    *((name, None) for name in ["uint8", "uint16", "uint32", "int32", "uint64", "int64"]),
    *((name, None) for name in ["float16", "float32", "float64", "bfloat16"]),
    *(("float32", mode) for mode in ["ftz", "tf32", "tf32_ftz"]),
]
INTERLEAVES, SWIZZLES, PROMOTIONS = [None, 16, 32], [None, 32, 64, 128], [None, 64, 128, 256]


def choose(rng, usual, odd, odds=0.03):
    return int(rng.choice(odd if rng.random() < odds else usual))


def random_descriptor(rng, lowest_rank=1):
    """The driver's arguments. Most values are usual ones, so that one rule at a time decides."""
    pick = functools.partial(choose, rng)
    data_type, rank = int(rng.integers(len(DATA_TYPES))), int(rng.integers(lowest_rank, 6))
    size = np.dtype(DATA_TYPES[data_type][0]).itemsize
    inner_box = pick([n // size for n in (16, 32, 48, 64, 128, 256)], range(258), 0.2)
    return {
        "data_type": data_type,
        "offset": pick([0, 32, 256], [8, 16, 48], 0.1),
        "dims": [pick([1, 3, 64, 1000], [0, 2**32, 2**32 + 1]) for _ in range(rank)],
        "strides": [
            pick([32, 4096, 1 << 20], [0, 8, 16, 48, 2**40 - 32, 2**40], 0.1)
            for _ in range(rank - 1)
        ],
        "box": [inner_box] + [pick([1, 2, 7, 16], range(258), 0.3) for _ in range(rank - 1)],
        "steps": [pick([1], range(10), 0.2) for _ in range(rank)],
        "interleave": pick([0], [1, 2], 0.3),
        "swizzle": pick([0, 1, 2, 3], [0], 0.3),
        "promotion": int(rng.integers(4)),
        "fill": pick([0], [1], 0.2),
    }


def random_im2col_descriptor(rng):
    d = random_descriptor(rng, lowest_rank=2)
    spatial = d["dims"][1:-1]
    limit = {1: 2**15, 2: 2**7}.get(len(spatial), 2**4)
    edges = [-limit - 1, -limit, limit - 1, limit]
    lower = [choose(rng, [-3, -1, 0], edges, 0.1) for _ in spatial]
    # Some leave the window one position, and some none.
    upper = [
        choose(rng, [0, 1, 2], [*edges, *(max(low - side + n, edges[0]) for n in (0, 1))], 0.15)
        for low, side in zip(lower, spatial, strict=True)
    ]
    pixels = choose(rng, [1, 7, 64, 128], [0, 257, 912, 913, 1024, 1025], 0.2)
    steps = [1, *d["steps"][1:-1], 1]
    box = [d["box"][0], pixels]
    return d | {"box": box, "steps": steps, "lower": lower, "upper": upper, "interleave": 0}


def our_complaint(d):
    name, float32_as = DATA_TYPES[d["data_type"]]
    size, interleave = np.dtype(name).itemsize, INTERLEAVES[d["interleave"]]
    if "lower" in d:
        make = functools.partial(
            TensorMap.im2col,
            window=[1] * len(d["lower"]),
            window_strides=d["steps"][1:-1][::-1],
            padding=[(-low, high) for low, high in zip(d["lower"], d["upper"], strict=True)][::-1],
        )
    else:
        make = functools.partial(TensorMap, element_strides=d["steps"][::-1], interleave=interleave)
    try:
        make(
            Buffer(math.prod(d["dims"]) * 2**48, name),  # The driver does not know a buffer's end.
            d["box"][::-1],
            shape=d["dims"][::-1],
            strides=[stride // size for stride in [*d["strides"][::-1], interleave or size]],
            offset=d["offset"] // size,
            swizzle=SWIZZLES[d["swizzle"]],
            l2_promotion=PROMOTIONS[d["promotion"]],
            fill=["zero", "nan"][d["fill"]],
            float32_as=float32_as,
        )
    except ValueError as error:
        return str(error)
    return None


def driver_accepts(d, address):
    if "lower" in d:
        encode, extent = (
            driver.cuTensorMapEncodeIm2col,
            [[*d["lower"], 0], [*d["upper"], 0], *d["box"]],
        )
    else:
        encode, extent = driver.cuTensorMapEncodeTiled, [[driver.cuuint32_t(n) for n in d["box"]]]
    status, _ = encode(
        driver.CUtensorMapDataType(d["data_type"]),
        len(d["dims"]),
        address + d["offset"],
        [driver.cuuint64_t(n) for n in d["dims"]],
        [driver.cuuint64_t(n) for n in [*d["strides"], 0]],
        *extent,
        [driver.cuuint32_t(n) for n in d["steps"]],
        driver.CUtensorMapInterleave(d["interleave"]),
        driver.CUtensorMapSwizzle(d["swizzle"]),
        driver.CUtensorMapL2promotion(d["promotion"]),
        driver.CUtensorMapFloatOOBfill(d["fill"]),
    )
    assert status in (driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_INVALID_VALUE)
    return status == driver.CUresult.CUDA_SUCCESS


@pytest.fixture
def address():
    memory = jnp.zeros(1024)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    yield memory.unsafe_buffer_pointer()


@pytest.mark.gpu
def test_verdict_agrees_with_the_driver(address):
    rng, verdicts = np.random.default_rng(0), collections.Counter()
    for _ in range(10_000):
        descriptor = random_descriptor(rng)
        if descriptor["interleave"] == 2:
            descriptor["swizzle"] = 1  # cuda.h demands it and so do we, but driver 580 does not.
        complaint = our_complaint(descriptor)
        accepted = driver_accepts(descriptor, address)
        assert accepted == (complaint is None), (descriptor, complaint)
        verdicts[accepted] += 1
    assert min(verdicts[True], verdicts[False]) > 2000


# No load could use these maps, but cuda.h does not say that the driver refuses them.
USELESS = r"shared memory holds|have 32 bits|has -\d+ with its padding|box is \((0, \d+|\d+, 0)\)"


@pytest.mark.gpu
def test_im2col_verdict_agrees_with_the_driver(address):
    rng, verdicts = np.random.default_rng(0), collections.Counter()
    disputes = collections.defaultdict(list)
    for _ in range(10_000):
        descriptor = random_im2col_descriptor(rng)
        complaint = our_complaint(descriptor)
        accepted = driver_accepts(descriptor, address)
        if accepted != (complaint is None) and not re.search(USELESS, complaint or ""):
            rule = re.sub(r"\(.*?\)|-?\d+", "_", complaint or "only the driver refuses")
            disputes[rule].append(descriptor)
        verdicts[accepted] += 1
    assert not disputes, "\n".join(
        f"{rule}, {len(found)} times:\n" + "\n".join(map(str, found[:8]))
        for rule, found in disputes.items()
    )
    assert min(verdicts[True], verdicts[False]) > 1500
