// The main loop of rows in blocks of 1 x 128 times weights in blocks of 128 x 128. The rows lie
// along wgmma's M, where a thread holds only two of them and so needs only two of their scales.
#pragma once

#include "jax_ext/gemm/scheduler/posted.cuh"
#include "mainloop.cuh"

namespace jax_ext::gemm {

// There may be two arrays of weights. If they are paired, each gives half of a tile's columns.
// Otherwise the second continues the contraction, and the first one's scales are those of both.
struct RowsAndWeights {
  TensorMap x, weights[2];
  const float *x_scales, *weight_scales[2];
  int steps, steps_of_first, step_bytes;
  int column_blocks, group_stride;  // In rows of the weights' scales.
};

template <typename Config, bool kPaired>
class RowScales {
 public:
  __device__ __forceinline__ RowScales(const RowsAndWeights& operands, const Work& work)
      : scales_{work.steps, 1} {
    auto row = [&](const float* scales, int64_t index) {
      return scales + index * operands.steps + work.first_step;
    };
#pragma unroll
    for (int i = 0; i < 2; ++i)
      scales_.sources[i] = row(operands.x_scales, row_for_scales(work, i));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int column = work.column + (kPaired ? 0 : i * kRun);
      const int block = min(column / kBlock, operands.column_blocks - 1);
      scales_.sources[2 + i] = row(operands.weight_scales[kPaired ? i : 0],
                                   int64_t{work.batch} * operands.group_stride + block);
    }
    scales_.start();
  }

  __device__ __forceinline__ auto prepare(int part, int step, int, float* sums) {
    if (part == 0) {
      const float of_rows[] = {scales_.at(0, step), scales_.at(1, step)};
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const float of_run = scales_.at(2 + i, step);
        factors_[i][0] = of_rows[0] * of_run, factors_[i][1] = of_rows[1] * of_run;
      }
      scales_.leave(step);
    }
    return [=, this](const float* values) {
#pragma unroll
      for (int i = 0; i < kPartColumns<Config> / 2; ++i) {
        sums[i] += factors_[(part * kPartColumns<Config> + 2 * i) / kRun][i / 2 % 2] * values[i];
      }
    };
  }

 private:
  // Tiles start at multiples of a run of columns, which so lies within one block.
  static constexpr int kRun = Config::kTileN == 192     ? kPanel
                              : Config::kTileN < kBlock ? Config::kTileN
                                                        : kBlock;
  static constexpr int kRuns = Config::kTileN / kRun;

  StepScales<float, 2 + kRuns> scales_;
  float factors_[kRuns][2];
};

template <typename Config, bool kPaired = false>
struct RowsTimesWeights : BlockScaled<Config, RowsAndWeights, RowScales<Config, kPaired>> {
  __device__ __forceinline__ void prepare() const {
    tma_prefetch(this->operands.x), tma_prefetch(this->operands.weights[0]);
  }

  __device__ __forceinline__ auto loader(const Work& work) const {
    return [=, &p = this->operands](Producer<Config>& producer, int step) {
      step += work.first_step;
      auto weights = [&](int which, int own_step) {
        return Operand<1>{p.weights[which], {work.batch}, work.column, own_step * kBlock};
      };
      producer.fill_step(p.step_bytes, [&](auto& stage, Mbarrier& loaded) {
        producer.load_a(stage.a[0], {p.x, {}, work.row, step * kBlock}, loaded);
        if constexpr (kPaired) {
          producer.template load_b<kBlock>(stage.b[0], weights(0, step), loaded);
          producer.template load_b<kBlock>(stage.b[kBlock / kPanel], weights(1, step), loaded);
        } else {
          const bool is_second = step >= p.steps_of_first;
          producer.load_b(stage.b[0], weights(is_second, step - is_second * p.steps_of_first),
                          loaded);
        }
      });
    };
  }
};

// Strips whose tiles each make `kColumns` of a result.
template <typename Config, int kColumns = Config::kTileN>
struct RowStrips {
  static_assert(Config::kClusterM == 1 || Config::kClusterN == 1, "see Producer::skip_step");

  template <bool kGrouped, bool kHasEmpty>
  __device__ __forceinline__ auto scheduler() const {
    return posted<Config, kHasEmpty>(strips.tiles<kGrouped>(table), *this);
  }

  // A block may have no rows or no columns of its cluster's tile.
  __device__ __forceinline__ Work work(RowSpan span) const {
    const ClusterCoord<Config> coord;
    const int down = coord.row * Config::kTileM;
    const int column = (span.tile * Config::kClusterN + coord.column) * kColumns;
    return {span.group,       span.first_row + down, column,
            span.rows - down, columns - column,      span.group == kNoGroup ? 0 : steps};
  }

  GroupTable* table;  // A dense product ignores it.
  Strips strips;
  int columns, steps;
};

}  // namespace jax_ext::gemm
