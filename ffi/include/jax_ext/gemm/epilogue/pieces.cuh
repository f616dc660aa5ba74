// Calls a function on each piece of a product, in float32, mostly while the next tile is
// multiplied.
//
// A warp's part of a tile is cut into slots of 32 values a thread. A slot passes through the warp's
// own shared memory, which turns wgmma's fragments into pieces, in four passes of a piece a thread.
// The first slot waits there and the next ones in registers. Those for which there is no room are
// done at once, while the tensor cores idle.
#pragma once

#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/run.cuh"

namespace jax_ext::gemm {

constexpr int kSlotValues = 32, kSlotPasses = 4;

struct alignas(1024) Slot {
  unsigned char bytes[32 * kSlotValues * sizeof(float)];
};

// A slot of a dense product: 16 rows of 64 columns.
template <typename Config>
struct RowSlots {
  static constexpr int kRows = Config::kTileM, kColumns = Config::kTileN;

  // Neither writes nor reads have bank conflicts.
  static __device__ __forceinline__ int offset(int row, int piece, int half) {
    return row * 256 + half * 128 + (piece ^ half ^ row % 4 * 2) * 16;
  }

  template <int kCount>
  static __device__ __forceinline__ void stage(Slot& slot, const float* values) {
    const int lane = threadIdx.x % 32, first = offset(lane / 4, 0, lane % 4 / 2) + lane % 2 * 8;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int at = (first ^ i / 4 * 16) + i / 2 % 2 * 8 * 256;
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(shared_address(slot.bytes) + at),
                   "f"(values[i]), "f"(values[i + 1])
                   : "memory");
    }
  }

  static __device__ __forceinline__ int offset_of_half(int pass, int half) {
    return offset(threadIdx.x % 32 / 8, threadIdx.x % 8, half) + pass * 4 * 256;
  }

  static __device__ __forceinline__ bool is_empty(const Work& work, int warp, int) {
    return warp * kWarpRows >= work.rows;
  }

  static __device__ __forceinline__ Piece piece(const Work& work, int warp, int slot, int pass) {
    const int across = slot * kPanel + threadIdx.x % 8 * kPieceColumns;
    const int down = warp * kWarpRows + pass * 4 + threadIdx.x % 32 / 8;
    Piece piece = piece_at(work, down, across);
    piece.stores_partial = threadIdx.x % 8 == 0 && work.repeated_rows <= down && down < work.rows;
    piece.is_inside &= kColumns % kPanel == 0 || across < kColumns;
    piece.partial = work.tiles_to_its_left * CeilDiv(kColumns, kPanel) + slot;
    return piece;
  }
};

// A slot of a product that was computed transposed: 64 rows of 16 columns.
template <typename Config>
struct ColumnSlots {
  static constexpr int kRows = Config::kTileN, kColumns = Config::kTileM;

  // Two rows make a line. Neither writes nor reads have bank conflicts.
  static __device__ __forceinline__ int offset(int row, int piece, int half) {
    const int line = row / 2;
    return line * 128 + ((row % 2 * 2 + piece) ^ line % 4) * 32 + (half ^ line % 2) * 16;
  }

  template <int kCount>
  static __device__ __forceinline__ void stage(Slot& slot, const float* values) {
    const int lane = threadIdx.x % 32,
              first = offset(lane % 4 * 2, 0, lane / 16) + lane / 4 % 4 * 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = (first ^ (i % 2 * 2 + i / 2 % 2) * 32) + i / 4 * 4 * 128;
      *reinterpret_cast<float*>(slot.bytes + at) = values[i];
    }
  }

  static __device__ __forceinline__ int offset_of_half(int pass, int half) {
    return offset(threadIdx.x % 32 / 2, threadIdx.x % 2, half) + pass * 8 * 128;
  }

  static __device__ __forceinline__ bool is_empty(const Work& work, int, int slot) {
    return slot * kPanel >= work.rows;
  }

  static __device__ __forceinline__ Piece piece(const Work& work, int warp, int slot, int pass) {
    return piece_at(work, slot * kPanel + pass * 16 + threadIdx.x % 32 / 2,
                    warp * 16 + threadIdx.x % 2 * kPieceColumns);
  }
};

struct NoOperands {};

template <typename Function>
__device__ __forceinline__ auto load_operands(const Function& function, const Piece& piece) {
  if constexpr (requires { function.load(piece); }) {
    return function.load(piece);
  } else {
    return NoOperands{};
  }
}

// Whole warps call `function(piece)`, or `function(piece, operands)` with what its `load(piece)`
// gave earlier. It may also have `prefetch(work, rows, columns)`, and with groups it needs
// `clear(piece)`. Up to `kMostHeld` slots wait in registers.
template <typename Config, typename Slots, int kMostHeld, typename Function>
class Pieces : public EpilogueDefaults {
  static constexpr int kSlots = CeilDiv(Config::kTileN, kPanel);
  static constexpr int kHeld = kSlots - 1 < kMostHeld ? kSlots - 1 : kMostHeld;
  using Operands = decltype(load_operands(*static_cast<Function*>(nullptr), Piece{}));
  // The passes whose operands fit beside the accumulator.
  static constexpr int kAhead = sizeof(Operands) <= 32 ? kSlotPasses : 1;

 public:
  using Staging = Slot[4 * Config::kConsumers];
  static constexpr int kSteps = (1 + kHeld) * kSlotPasses;
  static constexpr bool kUnrollsSteps = false;

  __device__ __forceinline__ explicit Pieces(const Function& function) : function_(function) {}

  __device__ __forceinline__ void attach(Staging& staging, Control&, int warp) {
    slot_ = &staging[warp], warp_ = warp;
  }

  // A few rows after each of the last steps. All at once would hold up the next tile's loads.
  __device__ __forceinline__ void prefetch(Work work, int steps_left) const {
    if constexpr (requires { function_.prefetch(work, 0, 0); }) {
      const int rows = CeilDiv(Slots::kRows, min(work.steps, 32)), first = steps_left * rows;
      const int left = min(work.rows, Slots::kRows) - first;
      work.row += first;
      if (left > 0) function_.prefetch(work, min(left, rows), min(work.columns, Slots::kColumns));
    }
  }

  // The warpgroups take turns, so that one keeps the tensor cores busy while the other is away.
  __device__ __forceinline__ int gap(int steps) const {
    return max(1, min(steps / (kSteps + 2), 4));
  }
  __device__ __forceinline__ int delay(int steps) const { return warp_ / 4 * gap(steps) / 2; }

  __device__ __forceinline__ void start(const Work& work) { work_ = work; }
  __device__ __forceinline__ void load_ahead() {
    load_slot(kSlots > 1 + kHeld && !Slots::is_empty(work_, warp_, 1 + kHeld) ? 1 + kHeld : 0);
  }

  // `sum` may be narrower than the tile.
  template <int kN>
  __device__ __forceinline__ void take(const Accumulator<kN>& sum, const Work&) {
    constexpr int kCount = Accumulator<kN>::kCount;
    if constexpr (kCount > (1 + kHeld) * kSlotValues) {
#pragma unroll 1
      for (int slot = 1 + kHeld; slot < CeilDiv(kCount, kSlotValues); ++slot) {
        stage<1 + kHeld, kCount>(slot, sum.values);
        run_slot(slot, slot + 1 < CeilDiv(kCount, kSlotValues) ? slot + 1 : -1);
      }
      operands_[0] = load(0, 0);
    }
    stage<0, (kCount < kSlotValues ? kCount : kSlotValues)>(0, sum.values);
#pragma unroll
    for (int i = kSlotValues; i < kCount && i < (1 + kHeld) * kSlotValues; ++i) {
      // With a plain copy, ptxas keeps the whole accumulator alive beside the next, and spills.
      asm("add.rn.f32 %0, %1, 0f80000000;" : "=f"(held_[i]) : "f"(sum.values[i]));
    }
  }

  __device__ __forceinline__ void drop() {
#pragma unroll
    for (float& value : held_) value = 0;
  }

  __device__ __forceinline__ void step(int step) {
    const int slot = step / kSlotPasses, pass = step % kSlotPasses;
    if (Slots::is_empty(work_, warp_, slot)) return;
    if (pass == 0) stage_held(slot);
    run_pass(slot, pass, operands_[0]);
  }

  __device__ __forceinline__ void load_step(unsigned step) {
    if (step > 0) operands_[0] = load(step / kSlotPasses, step % kSlotPasses);
  }

  __device__ __forceinline__ void flush() {
    if constexpr (kSlots > 1 + kHeld) load_slot(0);
#pragma unroll 1
    for (int slot = 0; slot <= kHeld; ++slot) {
      stage_held(slot);
      run_slot(slot, slot < kHeld ? slot + 1 : -1);
    }
  }

  __device__ __forceinline__ void clear(const Work& work) const {
    clear_pieces<128 * Config::kConsumers, Slots::kColumns>(work, function_);
  }

 private:
  // Stages one of the slots from `kFirst` on, of `kCount` values in all.
  template <int kFirst, int kCount>
  __device__ __forceinline__ void stage(int slot, const float* values) {
    __syncwarp();
    as_constant<kFirst, (kCount - 1) / kSlotValues>(slot, [&](auto known) JAX_EXT_INLINE {
      constexpr int kStart = known.value * kSlotValues, kLeft = kCount - kStart;
      Slots::template stage<(kLeft < kSlotValues ? kLeft : kSlotValues)>(*slot_, values + kStart);
      // Or the branches would share these stores, and choose their registers by a run-time index.
      asm volatile("// slot %0" ::"n"(known.value) : "memory");
    });
    __syncwarp();
  }

  __device__ __forceinline__ void stage_held(int slot) {
    constexpr int kRoom = (1 + kHeld) * kSlotValues, kCount = Config::kTileN / 2;
    if constexpr (kHeld > 0) {
      if (slot > 0) stage<1, (kCount < kRoom ? kCount : kRoom)>(slot, held_);
    }
  }

  __device__ __forceinline__ Operands load(int slot, int pass) const {
    return load_operands(function_, Slots::piece(work_, warp_, slot, pass));
  }

  __device__ __forceinline__ void load_slot(int slot) {
#pragma unroll
    for (int pass = 0; pass < kAhead; ++pass) operands_[pass] = load(slot, pass);
  }

  // It ends as `load_slot(next)` would, unless that is -1.
  __device__ __forceinline__ void run_slot(int slot, int next) {
    if (Slots::is_empty(work_, warp_, slot)) return next < 0 ? void() : load_slot(next);
#pragma unroll
    for (int pass = 0; pass < kSlotPasses; ++pass) {
      Operands& operands = operands_[pass % kAhead];
      run_pass(slot, pass, operands);
      if (pass + kAhead < kSlotPasses) {
        operands = load(slot, pass + kAhead);
      } else if (next >= 0) {
        operands = load(next, pass % kAhead);
      }
    }
  }

  __device__ __forceinline__ void run_pass(int slot, int pass, const Operands& operands) const {
    Piece piece = Slots::piece(work_, warp_, slot, pass);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reinterpret_cast<float4*>(&piece.values)[half] =
          *reinterpret_cast<const float4*>(slot_->bytes + Slots::offset_of_half(pass, half));
    }
    if constexpr (detail::kSame<Operands, NoOperands>) {
      function_(piece);
    } else {
      function_(piece, operands);
    }
  }

  const Function& function_;
  Slot* slot_;
  int warp_;
  Work work_{};
  // Loaded ahead: for a slot's first passes, or between steps for the next one.
  Operands operands_[kAhead] = {};
  float held_[(1 + kHeld) * kSlotValues] = {};  // The first slot's stay unused.
};

}  // namespace jax_ext::gemm
