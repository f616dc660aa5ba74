"""TMA copies, mbarriers and wgmma, as a user's kernel calls them."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, poisoned, whole_numbers
from support.kernels import machine_code, spills
from tma_transpose import transpose

import jax_ext
from jax_ext import Buffer, Launch, TensorMap

COPY = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;
struct Storage { unsigned char tile[BYTES]; Mbarrier loaded; };
using Map = const TensorMap;

// Loads one box, shows the tile as it lies in shared memory, and stores it at the same place.
__global__ void copy(const __grid_constant__ Map in, const __grid_constant__ Map out,
                     unsigned char* shown) {
  Storage& storage = dynamic_shared<Storage>();
  storage.loaded.init(1);
  storage.loaded.arrive_expecting(BYTES);
  tma_load(storage.tile, in, storage.loaded, CORNER);
  storage.loaded.wait(0);
  for (int i = 0; i < BYTES; ++i) shown[i] = storage.tile[i];
  tma_store(out, storage.tile, CORNER);
  tma_store_commit();
  tma_store_wait();
}
"""


def copy_box(x, corner, box, moved_bytes, **options):
    """The tile's bytes, and zeros like `x` with the box stored into them."""

    @jax_ext.kernel(COPY.replace("CORNER", ", ".join(f"C{i}" for i in range(len(corner)))))
    def copy(x, out):
        shown = Buffer(moved_bytes, jnp.uint8)
        return Launch(
            args=[TensorMap(x, box, **options), TensorMap(out, box, **options), shown],
            outputs=(shown, out),
            grid=1,
            block=1,
            shared_memory=moved_bytes + 16,
            constants={"BYTES": moved_bytes} | {f"C{i}": c for i, c in enumerate(corner)},
        )

    return jax.tree.map(np.asarray, copy(x, np.zeros_like(x)))


DTYPES = """bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e5m2
float8_e8m0fnu float16 bfloat16 float32 float64 complex64""".split()  # noqa: SIM905


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(len(DTYPES)), ids=DTYPES)
def test_every_dtype_and_rank_is_copied_bit_for_bit(seed):
    rng, dtype, rank = np.random.default_rng(seed), np.dtype(DTYPES[seed]), seed % 5 + 1
    row = 16 // dtype.itemsize
    shape = (*rng.integers(2, 6, rank - 1).tolist(), 3 * row)
    box = (*rng.integers(1, 5, rank - 1).tolist(), 2 * row)
    corner = (*rng.integers(0, 2, rank - 1).tolist(), int(rng.integers(3)) * row)
    top = 2 if dtype == np.bool_ else 256
    x = rng.integers(0, top, (*shape[:-1], 48), np.uint8).view(dtype)
    with jax.enable_x64():
        shown, stored = copy_box(x, corner, box, math.prod(box) * dtype.itemsize)

    bits = f"u{dtype.itemsize}"
    region = tuple(slice(start, start + side) for start, side in zip(corner, box, strict=True))
    assert shown.tobytes() == np.pad(x.view(bits), [(0, side) for side in box])[region].tobytes()
    want = np.zeros(shape, bits)
    want[region] = x.view(bits)[region]
    assert stored.tobytes() == want.tobytes()


GRID = np.arange(1, 16 * 64 + 1, dtype=np.float32).reshape(16, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzle(swizzle):
    shown, _ = copy_box(GRID, (0, 0), (16, swizzle // 4), 16 * swizzle, swizzle=swizzle)
    pieces = GRID[:, : swizzle // 4].reshape(-1, 4)
    at = np.arange(len(pieces))
    assert shown.tobytes() == pieces[at ^ (at // 8 % (swizzle // 16))].tobytes()


@pytest.mark.gpu
def test_element_strides_offset_and_strides():
    shown, _ = copy_box(GRID, (1, 4), (7, 8), 3 * 32, element_strides=(3, 1), l2_promotion=128)
    assert shown.tobytes() == GRID[1:8:3, 4:12].tobytes()
    shown, _ = copy_box(GRID, (0, 0), (4, 8), 4 * 32, shape=(4, 8), strides=(128, 1), offset=68)
    assert shown.tobytes() == GRID[1:9:2, 4:12].tobytes()


@pytest.mark.gpu
def test_interleave():
    x = GRID.reshape(4, 4, 16, 4)
    shown, _ = copy_box(x, (1, 2, 4), (2, 1, 8), 2 * 8 * 16, interleave=16)
    assert shown.tobytes() == x[1:3, 2, 4:12].tobytes()


@pytest.mark.gpu
def test_nan_fill_and_tf32():
    shown, _ = copy_box(GRID, (15, 0), (2, 4), 32, fill="nan")
    np.testing.assert_array_equal(shown.view(np.float32), [*GRID[15, :4], *[np.nan] * 4])
    shown, _ = copy_box(np.full(4, 1 + 2**-20, np.float32), (0,), (4,), 16, float32_as="tf32")
    assert shown.view(np.float32).tolist() == [1] * 4


@pytest.mark.gpu
def test_dtypes_that_need_a_view():
    nibbles = (np.arange(64) % 13).astype(np.uint8)
    shown, _ = copy_box(nibbles.astype(jnp.uint4), (0,), (32,), 32, dtype=jnp.uint8)
    assert shown.tolist() == (nibbles[::2] | nibbles[1::2] << 4).tolist()
    pairs = np.arange(4) * (1 + 2j)
    with jax.enable_x64():
        shown, _ = copy_box(pairs, (0,), (8,), 64, dtype=np.float64)
    assert shown.tobytes() == pairs.tobytes()


PRODUCT = """
#include <jax_ext/hopper.cuh>
using namespace jax_ext;
constexpr int K = SWIZZLE / 2;  // The elements in a row of either tile.
constexpr Major kMajorB = B_IS_N_BY_K ? Major::kK : Major::kMN;
struct Storage { T a[64][K], b[N][K]; Mbarrier loaded; };

__global__ void product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                        float* out) {
  Storage& storage = dynamic_shared<Storage>();
  if (threadIdx.x == 0) {
    storage.loaded.init(1);
    storage.loaded.arrive_expecting(sizeof storage.a + sizeof storage.b);
    tma_load(storage.a, a, storage.loaded, 0, 0);
    if (B_IS_N_BY_K) tma_load(storage.b, b, storage.loaded, 0, 0);
    else for (int n = 0; n < N; n += K) tma_load(storage.b[n], b, storage.loaded, 0, n);
  }
  __syncthreads();
  storage.loaded.wait(0);
  const WgmmaTile<Major::kK, SWIZZLE> left(storage.a);
  const WgmmaTile<kMajorB, SWIZZLE> right(storage.b, K * SWIZZLE);
  Accumulator<N> sum;
  wgmma_fence(sum);
#pragma unroll
  for (int k = 0; k < K / 16; ++k) wgmma<T>(sum, left.advanced(k), right.advanced(k), k > 0);
  wgmma_commit();
  wgmma_wait(sum);
#pragma unroll
  for (int i = 0; i < sum.kCount; ++i) out[sum.row(i) * N + sum.column(i)] = sum.values[i];
}
"""


@jax_ext.kernel(PRODUCT)
def product(a, b, *, n_by_k=True):
    k, n = a.shape[1], b.shape[0 if n_by_k else 1]
    out, b_box = Buffer((64, n), jnp.float32), (n if n_by_k else k, k)
    return Launch(
        args=[TensorMap(a, a.shape, swizzle=2 * k), TensorMap(b, b_box, swizzle=2 * k), out],
        outputs=out,
        grid=1,
        block=128,
        shared_memory=a.nbytes + b.nbytes + 8,
        constants={"T": a.dtype, "N": n, "SWIZZLE": 2 * k, "B_IS_N_BY_K": n_by_k},
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "dtype", "n_by_k"),
    [
        (8, 16, "float16", True),
        (16, 32, "bfloat16", True),
        (32, 64, "float16", True),
        (32, 16, "bfloat16", False),
        (96, 32, "float16", False),
    ],
)
def test_wgmma(n, k, dtype, n_by_k):
    a, b = whole_numbers(0, (64, k), dtype), whole_numbers(1, (k, n), dtype)
    got = poisoned(lambda a, b: product(a, b, n_by_k=n_by_k), a, b.T if n_by_k else b)
    assert_equal(got, np.float32(a) @ np.float32(b))


def test_the_instructions_are_the_hardware_ones():
    a = np.zeros((64, 64), jnp.bfloat16)
    code = machine_code(product, a, a) + machine_code(transpose, a)
    assert all(name in code for name in ("UTMALDG", "UTMASTG", "HGMMA.64x64x16.F32.BF16"))
    assert not spills(code)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transpose_example(platform, dtype):
    x = whole_numbers(0, (200, 328), dtype, limit=100)
    assert_equal(poisoned(transpose, x) if platform == "gpu" else transpose(x), x.T)


def wait_for_too_many_bytes():
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(copy_box(np.ones(8, "float32"), (0,), (4,), moved_bytes=32))
    assert re.search(r"kernel '\w+' on GPU 0: Mbarrier::wait did not end", str(caught.value))


@pytest.mark.gpu
def test_a_wait_that_cannot_end_is_an_error(run_alone):
    run_alone(wait_for_too_many_bytes, JAX_EXT_TIMEOUT_S="0.5")
