// The base of epilogues that quantise. Their tiles are 128 x 256, and start at a block of tokens.
#pragma once

#include "patch.cuh"
#include "rows.cuh"

namespace jax_ext::gemm {

// A patch in bfloat16, of which three fit in registers.
struct NarrowPatch {
  __device__ __forceinline__ Eight<float> row(int i) const {
    Eight<float> eight;
#pragma unroll
    for (int j = 0; j < kPatch / 2; ++j) {
      eight[2 * j] = __uint_as_float(words[i][j] << 16);
      eight[2 * j + 1] = __uint_as_float(words[i][j] & 0xffff0000);
    }
    return eight;
  }

  __device__ __forceinline__ void set_row(int i, const Eight<float>& eight) {
#pragma unroll
    for (int j = 0; j < kPatch / 2; ++j) {
      words[i][j] = round_pair<__nv_bfloat16>(eight[2 * j], eight[2 * j + 1]);
    }
  }

  // All but so many rows and columns become zero, whatever they were.
  __device__ __forceinline__ void crop(int rows, int columns) {
#pragma unroll
    for (int j = 0; j < kPatch / 2; ++j) {
      const uint32_t mask = 2 * j + 1 < columns ? ~0u : 2 * j < columns ? 0xffff : 0;
#pragma unroll
      for (int i = 0; i < kPatch; ++i) words[i][j] &= i < rows ? mask : 0;
    }
  }

  __device__ __forceinline__ Patch widened() const {
    Patch patch;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) patch.rows[i] = row(i);
    return patch;
  }

  alignas(16) uint32_t words[kPatch][kPatch / 2];
};

template <typename Config, bool kPowerOfTwo>
class QuantizingEpilogue : public EpilogueDefaults, public Quantizer<kPowerOfTwo> {
 public:
  static_assert(Config::kTileM == kBlock && Config::kTileN == 2 * kBlock);
  static constexpr int kSteps = 0;

  __device__ __forceinline__ void attach(auto& staging, auto&, int) {
    Quantizer<kPowerOfTwo>::attach(staging);
  }

 protected:
  using Sums = Rounded<__nv_bfloat16, 2 * kBlock>;
  static constexpr int kBlockWords = Sums::kWords / 2;

  // From a thread's words of 128 columns. A warp has the same rows before and after.
  __device__ __forceinline__ NarrowPatch patch_of(const uint32_t* words) const {
    auto& chunks = this->staging_[this->warp()].chunks;
    __syncwarp();
    stage_halves<128>(words, shared_address(chunks[0]));
    stage_halves<128>(words + kBlockWords / 2, shared_address(chunks[1]));
    __syncwarp();
    const int lane = this->lane();
    NarrowPatch patch;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      reinterpret_cast<uint4&>(patch.words[i]) =
          staged_piece(chunks[lane / 8 % 2], lane / 16 * kPatch + i, lane % 8);
    }
    return patch;
  }

  static __device__ __forceinline__ PerRow<int> rows_of(const Work& work) {
    const int down = PerRow<int>::row();
    return {down < work.rows ? work.row + down : -1};
  }

  // Where the pre-activations lie. Without `choices`, that is in the same rows.
  static __device__ __forceinline__ PerRow<int> kept_rows(const Work& work, const int* choices) {
    const PerRow<int> rows = rows_of(work);
    return {choices && rows.own >= 0 ? __ldg(choices + rows.own) : rows.own};
  }
};

}  // namespace jax_ext::gemm
