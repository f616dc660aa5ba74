// Loads an operand whose rows are scattered over an array. Hopper's TMA cannot, so two warps copy
// 16 bytes a thread, to where TMA's swizzle would have put them.
#pragma once

#include "jax_ext/gemm/pipeline.cuh"

namespace jax_ext::gemm {

// The operand's row i is row `indices[i] / repeats` of `data`. No index can lead outside that.
struct GatheredRows {
  __device__ __forceinline__ unsigned source(int index) const {
    return min(repeats.quotient(index), last_row);
  }

  const void* data;
  const int* indices;
  Divisor repeats;
  unsigned last_row, row_bytes;
};

template <bool kGathers>
struct RowsOf {
  using Type = TensorMap;
};
template <>
struct RowsOf<true> {
  using Type = GatheredRows;
};

// The kernel's parameter for the operand that `Config` may gather.
template <typename Config>
using MaybeGathered = typename RowsOf<Config::kGathers>::Type;

// Used by all threads of both warps. They fill every stage that the Producer does.
template <typename Config>
class Gatherer {
 public:
  __device__ Gatherer(Pipeline<Config> pipeline, int warp) : pipeline_(pipeline), warp_(warp) {}

  // Loads `count` rows from `first` on as a K-major B. The last row fills up its 32.
  __device__ __forceinline__ void load_strip(const GatheredRows& rows, int first, int count,
                                             int steps) {
    // Registers have no room for them. Of each 32, a warp writes and reads its own 16.
    __shared__ alignas(16) unsigned sources[Config::kTileN];
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < Config::kTileN; row += 64) {
      const int mine = row + lane / 16 * 32 + warp_ * 16 + lane % 16;
      sources[mine] = rows.source(__ldg(rows.indices + first + min(mine, count - 1)));
    }
    __syncwarp();

    const int four = warp_ * 16 + lane / 8 * 4;
    unsigned column = lane % 8 * 16;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, column += kRowBytes) {
      const bool exists = column < rows.row_bytes;
      const char* from = static_cast<const char*>(rows.data) + (exists ? column : 0);
      fill_step([&](auto& stage) JAX_EXT_INLINE {
        const uint32_t to = shared_address(stage.b) + four * kRowBytes + (lane % 8 ^ four % 8) * 16;
#pragma unroll
        for (int row = 0; row < Config::kTileN; row += 32) {
          if (row >= count) break;
          const uint4 own = *reinterpret_cast<const uint4*>(sources + row + four);
          const unsigned source[] = {own.x, own.y, own.z, own.w};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            copy((to ^ i * 16) + (row + i) * kRowBytes, from + 1ull * source[i] * rows.row_bytes,
                 exists);
          }
        }
      });
    }
  }

  // Loads `count` rows from `first` on, 64 a step, as an MN-major A that starts at `column`. The
  // last step's further rows hold anything.
  __device__ __forceinline__ void load_contracted(const GatheredRows& rows, int first, int count,
                                                  int column, int steps) {
    const int lane = threadIdx.x % 32;
    auto index_in = [&](int step) JAX_EXT_INLINE {
      return __ldg(rows.indices + first + max(0, min(step * kPanel + warp_ * 32 + lane, count - 1)));
    };
    const unsigned byte = column * sizeof(typename Config::In) + lane % 8 * 16;
    const char* from = static_cast<const char*>(rows.data) + byte;
    int index = index_in(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const unsigned source = rows.source(index);
      index = index_in(step + 1);
      fill_step([&](auto& stage) JAX_EXT_INLINE {
        if (step * kPanel + warp_ * 32 >= count) return;
        const uint32_t to = shared_address(stage.a) + (warp_ * 32 + lane / 8) * kRowBytes +
                            (lane % 8 ^ lane / 8) * 16;
#pragma unroll
        for (int row = 0; row < 32; row += 4) {
          const char* own = from + 1ull * __shfl_sync(~0u, source, row + lane / 8) * rows.row_bytes;
#pragma unroll
          for (int panel = 0; panel < Config::kTileM / kPanel; ++panel) {
            if (byte + panel * kRowBytes >= rows.row_bytes) continue;  // No result needs it.
            copy((to ^ row % 8 * 16) + row * kRowBytes + panel * kPanelBytes,
                 own + panel * kRowBytes);
          }
        }
      });
    }
  }

  __device__ __forceinline__ void skip_step() {
    fill_step([](auto&) {});
  }

  // A thread must outlive its copies.
  __device__ __forceinline__ void drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  // Writes zeros unless the source `exists`.
  static __device__ __forceinline__ void copy(uint32_t to, const void* from, bool exists = true) {
#if X_PREFETCH == 256
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 16 : 0));
#else
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 16 : 0));
#endif
  }

  // Each thread arrives once its copies have.
  template <typename Fill>
  __device__ __forceinline__ void fill_step(Fill fill) {
    pipeline_.barriers.consumed[pipeline_.stage].wait(pipeline_.parity ^ 1);
    fill(pipeline_.stages[pipeline_.stage]);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                     pipeline_.barriers.loaded[pipeline_.stage].address())
                 : "memory");
    pipeline_.advance();
  }

  Pipeline<Config> pipeline_;
  int warp_;
};

}  // namespace jax_ext::gemm
