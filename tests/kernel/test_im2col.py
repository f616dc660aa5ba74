"""A convolution's patches, gathered through im2col tensor maps."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh
from support.arrays import assert_equal, poisoned
from support.kernels import lower_for_gpu, machine_code, spills
from support.mesh import assert_shards, per_rank, world

import jax_ext
from jax_ext import Buffer, Launch, Shared, Team, TensorMap

# Each block does one load, whose coordinates and offsets are a row of `loads`.
GATHER = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;
struct Storage { uint4 tile[BYTES / 16]; Mbarrier loaded; };

__device__ void load_tile(const TensorMap& map, const int* loads, uint4* tiles) {
  auto& [tile, loaded] = dynamic_shared<Storage>();
  if (threadIdx.x == 0) {
    const int* at = loads + blockIdx.x * (2 * RANK - 2);
    const int* by = at + RANK;
    loaded.init(1);
    loaded.arrive_expecting(BYTES);
    if (RANK == 3) tma_load_im2col(tile, map, loaded, {unsigned(by[0])}, at[0], at[1], at[2]);
    if (RANK == 4) tma_load_im2col(tile, map, loaded, {by[0], by[1]}, at[0], at[1], at[2], at[3]);
    if (RANK == 5) tma_load_im2col<Evict::kLast>(tile, map, loaded, {by[0], by[1], by[2]},
                                                 at[0], at[1], at[2], at[3], at[4]);
  }
  __syncthreads();
  loaded.wait(0);
  for (int i = threadIdx.x; i < BYTES / 16; i += blockDim.x) {
    tiles[blockIdx.x * (BYTES / 16) + i] = tile[i ^ (i / 8 % (SWIZZLE / 16))];
  }
}

__global__ void gather(const __grid_constant__ TensorMap x, const int* loads, uint4* tiles) {
  load_tile(x, loads, tiles);
}
"""

GATHER_FROM_NEXT_RANK = f"""
#include <jax_ext/collective.cuh>
{GATHER}
__global__ void gather_from_next_rank(const __grid_constant__ Team team, SharedTensorMap x,
                                      const int* loads, uint4* tiles) {{
  team.sync();
  load_tile(x.on((team.rank + 1) % team.size), loads, tiles);
  team.sync();
}}
"""


@dataclasses.dataclass(frozen=True)
class Convolution:
    shape: tuple[int, ...]
    box: tuple[int, int]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    dtype: str = "float32"
    swizzle: int | None = None
    fill: float = 0

    def images(self):
        """In float32 an element is its index plus 1, so a wrong one shows its origin."""
        numbers = np.arange(math.prod(self.shape)).reshape(self.shape)
        return (numbers % (2**24 if self.dtype == "float32" else 251) + 1).astype(self.dtype)

    def windows(self):
        """Where each starts, as (n, *spatial), in the order of the result."""
        spatial = (self.shape[1:-1], self.window, self.strides, self.padding, self.dilation)
        starts = [
            np.arange(-low, size + high - (side - 1) * dilation, stride)
            for size, side, stride, (low, high), dilation in zip(*spatial, strict=True)
        ]
        grid = np.meshgrid(np.arange(self.shape[0]), *starts, indexing="ij")
        return np.stack(grid, -1).reshape(-1, len(grid))

    def loads(self):
        return np.int32(
            [
                [*start, channel, *np.multiply(tap, self.dilation)]
                for start in self.windows()[:: self.box[0]]
                for tap in np.ndindex(self.window)
                for channel in range(0, self.shape[-1], self.box[1])
            ]
        )

    def patches(self, x):
        """As (window, tap, channel)."""
        taps = [(0, *np.multiply(tap, self.dilation)) for tap in np.ndindex(self.window)]
        at = self.windows()[:, None] + taps
        inside = ((at >= 0) & (at < x.shape[:-1])).all(-1, keepdims=True)
        return np.where(inside, x[*np.moveaxis(at * inside, -1, 0)], x.dtype.type(self.fill))

    def tiles(self, x):
        """The patches, cut as `loads` cuts them."""
        patches, (pixels, channels) = self.patches(x), self.box
        overhang = [(0, -len(patches) % pixels), (0, 0), (0, -x.shape[-1] % channels)]
        patches = np.pad(patches, overhang, constant_values=self.fill)
        cut = patches.reshape(len(patches) // pixels, pixels, -1, channels)
        return cut.swapaxes(1, 2).reshape(-1, pixels, channels)

    def launch(self, x, loads, pass_map, also_return=None):
        tiles = Buffer((loads.shape[0], *self.box), x.dtype)
        tile_bytes = math.prod(self.box) * x.dtype.itemsize
        tensor_map = TensorMap.im2col(
            x,
            self.box,
            window=self.window,
            window_strides=self.strides,
            padding=self.padding,
            window_dilation=self.dilation,
            swizzle=self.swizzle,
            fill="nan" if self.fill else "zero",
        )
        return Launch(
            args=[*pass_map(tensor_map), loads, tiles],
            outputs=tiles if also_return is None else (tiles, also_return),
            grid=loads.shape[0],
            block=128,
            shared_memory=tile_bytes + 16,
            constants={"RANK": x.ndim, "BYTES": tile_bytes, "SWIZZLE": self.swizzle or 16},
        )


@jax_ext.kernel(GATHER)
def gather(x, loads, *, case, in_out=False):
    return case.launch(x, loads, lambda tensor_map: [tensor_map], x if in_out else None)


@jax_ext.kernel(GATHER_FROM_NEXT_RANK)
def gather_from_next_rank(x, loads, *, case):
    return case.launch(x, loads, lambda tensor_map: [Team("x"), Shared(tensor_map)])


# No two dimensions are alike in anything, so that a swapped order shows.
PLANE = Convolution((3, 9, 14, 8), (16, 8), (2, 3), (2, 3), ((1, 2), (3, 0)), (3, 2))
CASES = {
    "same": Convolution((2, 5, 7, 4), (16, 4), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "1d": Convolution((3, 37, 8), (16, 4), (4,), (3,), ((5, 2),), (2,)),
    "2d": PLANE,
    "3d": Convolution(
        (2, 6, 9, 13, 4), (24, 4), (2, 3, 4), (1, 2, 3), ((0, 1), (2, 4), (3, 0)), (3, 2, 1)
    ),
    "cropped": dataclasses.replace(PLANE, padding=((-1, 5), (2, -3))),
    "nan_past_the_channels": dataclasses.replace(PLANE, box=(7, 12), fill=np.nan),
    "swizzled": dataclasses.replace(
        PLANE, shape=(4, 17, 22, 128), box=(64, 64), dtype="bfloat16", swizzle=128
    ),
    "most_pixels": dataclasses.replace(
        PLANE, shape=(5, 33, 50, 16), box=(1024, 16), dtype="float16"
    ),
    "1d_limits": Convolution((2, 900, 4), (64, 4), (2,), (8,), ((32768, 32767),), (65535,)),
    "2d_limits": Convolution(
        (2, 150, 140, 4), (64, 4), (2, 1), (8, 7), ((128, 127), (-127, 127)), (255, 1)
    ),
    "3d_limits": Convolution(
        (2, 20, 18, 19, 4),
        (64, 4),
        (2, 1, 2),
        (3, 8, 2),
        ((16, 15), (-15, 15), (0, 0)),
        (31, 1, 16),
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_expected_patches_are_those_of_lax(case):
    x = np.float32(case.images())
    spatial = "DHW"[-len(case.window) :]
    layouts = (f"N{spatial}C", f"OI{spatial}", f"N{spatial}C")
    want = lax.conv_general_dilated_patches(
        x, case.window, case.strides, case.padding, None, case.dilation, layouts
    )
    want = want.reshape(-1, x.shape[-1], math.prod(case.window)).swapaxes(1, 2)
    assert_equal(np.nan_to_num(case.patches(x)), want)


@pytest.mark.parametrize("name", ["1d", "2d", "3d"])
def test_the_instruction_is_the_hardware_one(name):
    case = CASES[name]
    code = machine_code(functools.partial(gather, case=case), case.images(), case.loads())
    assert f"UTMALDG.{len(case.shape)}D.IM2COL" in code
    assert not spills(code)


def test_offsets_must_suit_the_coordinates():
    source = GATHER.replace("{by[0], by[1]}", "{by[0]}")
    wrong = jax_ext.kernel(source, name="gather")(lambda *xs: PLANE.launch(*xs, lambda x: [x]))
    with pytest.raises(jax_ext.CompileError, match="one offset a spatial dimension"):
        lower_for_gpu(wrong, PLANE.images(), PLANE.loads())


def from_next_rank(x):
    return gather_from_next_rank(x, PLANE.loads(), case=PLANE)


def test_shared_map_has_its_own_record():
    mesh = Mesh(jax.devices("cpu"), "x")
    run = jax.shard_map(from_next_rank, mesh=mesh, in_specs=P(), out_specs=P("x"))
    # The tag, the first operand, no offset, float32, the rank.
    assert ", 7, 0, 0, 7, 4, " in lower_for_gpu(run, PLANE.images())


def assert_tiles(got, case, x):
    got, want = np.float64(got), np.float64(case.tiles(x))
    assert got.shape == want.shape
    for load, a, b in zip(case.loads(), got, want, strict=True):
        message = f"coordinates and offsets {load}: first channels {a[:, 0]}, not {b[:, 0]}"
        np.testing.assert_array_equal(a, b, message)


@pytest.mark.gpu
def test_in_out_under_vmap():
    xs = np.stack([PLANE.images(), -PLANE.images()])
    tiles, kept = jax.vmap(lambda x: gather(x, PLANE.loads(), case=PLANE, in_out=True))(xs)
    assert_equal(kept, xs)
    for got, x in zip(tiles, xs, strict=True):
        assert_tiles(got, PLANE, x)


def patches_of_peers():
    mesh = world()
    xs = np.stack([PLANE.images() + 10_000 * rank for rank in range(mesh.size)])
    want = np.stack([PLANE.tiles(x) for x in np.roll(xs, -1, 0)])
    assert_shards(per_rank(mesh, from_next_rank)(xs), want)
    print("the patches agree")


@pytest.mark.gpu
def test_shared_map(run_ranks):
    assert all("the patches agree" in log for log in run_ranks(patches_of_peers, 2))


@pytest.mark.gpu
@every_case
def test_patches(case):
    x = case.images()
    assert_tiles(poisoned(functools.partial(gather, case=case), x, case.loads()), case, x)
