// Loads an A whose rows are scattered over an array. Hopper's TMA cannot, so two warps copy 16
// bytes a thread, to where TMA's swizzle would have put them.
#pragma once

#include "jax_ext/gemm/pipeline.cuh"

namespace jax_ext::gemm {

// The operand's row i is row `indices[i] / repeats` of `data`. No index can lead outside that.
struct GatheredRows {
  __device__ __forceinline__ unsigned source(int index) const {
    return min(repeats.quotient(index), last_row);
  }

  // Or the compiler would add `data` anew for each row.
  __device__ __forceinline__ const char* at(unsigned byte) const {
    const char* address = static_cast<const char*>(data) + byte;
    asm volatile("" : "+l"(address));
    return address;
  }

  const void* data;
  const int* indices;
  Divisor repeats;
  unsigned last_row, row_bytes;
};

// Used by all threads of both warps. They fill every stage that the Producer does.
//
// Eight lanes copy every eighth row, and so keep one swizzle. A warp's copies queue behind its
// shuffles, so those come before it waits for a stage.
template <typename Config>
class Gatherer {
 public:
  __device__ Gatherer(Pipeline<Config> pipeline, int warp)
      : pipeline_(pipeline), own_(4 * warp + threadIdx.x % 32 / 8) {}

  // Loads `count` rows from `first` on, K-major. The tile's further rows hold anything.
  __device__ __forceinline__ void load_rows(const GatheredRows& rows, int first, int count,
                                            int steps) {
    unsigned sources[Config::kTileM / 8];
#pragma unroll
    for (int row = 0; row < Config::kTileM; row += kPanel) {
      const unsigned source = rows.source(index(rows, first, count, row));
#pragma unroll
      for (int i = 0; i < 8; ++i) sources[row / 8 + i] = __shfl_sync(~0u, source, i, 8);
    }
    unsigned byte = threadIdx.x % 8 * 16;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, byte += kRowBytes) {
      const bool exists = byte < rows.row_bytes;
      const char* from = rows.at(exists ? byte : 0);
      fill_step([&](uint32_t to) JAX_EXT_INLINE {
#pragma unroll
        for (int row = 0; row < Config::kTileM; row += 8) {
          if (row % 32 == 0 && row >= count) break;
          copy(to + row * kRowBytes, from + 1ull * sources[row / 8] * rows.row_bytes, exists);
        }
      });
    }
  }

  // Loads `count` rows from `first` on, 64 a step, MN-major from `column` on. The last step's
  // further rows hold anything.
  __device__ __forceinline__ void load_contracted(const GatheredRows& rows, int first, int count,
                                                  int column, int steps) {
    const unsigned byte = column * sizeof(typename Config::In) + threadIdx.x % 8 * 16;
    const char* from = rows.at(byte);
    int next = index(rows, first, count, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const unsigned source = rows.source(next);
      next = index(rows, first, count, (step + 1) * kPanel);
      const char* starts[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        starts[i] = from + 1ull * __shfl_sync(~0u, source, i, 8) * rows.row_bytes;
        asm volatile("" : "+l"(starts[i]));
      }
      fill_step([&](uint32_t to) JAX_EXT_INLINE {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
#pragma unroll
          for (int panel = 0; panel < Config::kTileM / kPanel; ++panel) {
            if (byte + panel * kRowBytes >= rows.row_bytes) continue;  // No result needs it.
            copy(to + i * 8 * kRowBytes + panel * kPanelBytes, starts[i] + panel * kRowBytes);
          }
        }
      });
    }
  }

  __device__ __forceinline__ void skip_step() {
    fill_step([](uint32_t) {});
  }

  // A thread must outlive its copies.
  __device__ __forceinline__ void drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  // Of the 64 rows from `row` on, lane i of eight has the index of their i-th.
  __device__ __forceinline__ int index(const GatheredRows& rows, int first, int count,
                                       int row) const {
    return __ldg(rows.indices + first +
                 max(0, min(row + int(threadIdx.x % 8) * 8 + own_, count - 1)));
  }

  // Writes zeros unless the source `exists`.
  static __device__ __forceinline__ void copy(uint32_t to, const void* from, bool exists = true) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 16 : 0));
  }

  // `fill` gets this thread's place in its first row. Each thread arrives once its copies are in
  // shared memory, where wgmma then finds them with no proxy fence, as in quack's GEMM.
  template <typename Fill>
  __device__ __forceinline__ void fill_step(Fill fill) {
    const int stage = pipeline_.stage;
    pipeline_.barriers.consumed[stage].wait(pipeline_.parity ^ 1);
    fill(shared_address(pipeline_.stages[stage].a) + own_ * kRowBytes +
         (threadIdx.x % 8 ^ own_) * 16);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                     pipeline_.barriers.loaded[stage].address())
                 : "memory");
    pipeline_.advance();
  }

  Pipeline<Config> pipeline_;
  int own_;  // Its first row.
};

}  // namespace jax_ext::gemm
