#include "ffi/kernels/gemm/schedule.h"

#include <random>
#include <set>
#include <tuple>

#include "ffi/tests/check.h"

using namespace jax_ext::gemm;

namespace {

void EveryTileComesOnce() {
  std::mt19937 random(0);
  auto up_to = [&](int most) { return int(random() % most) + 1; };
  for (int trial = 0; trial < 500; ++trial) {
    const int rows = up_to(20);
    const BandedSchedule schedule{up_to(3), rows, up_to(20), up_to(rows)};
    std::set<std::tuple<int, int, int>> seen;
    for (int i = 0; i < schedule.count(); ++i) {
      auto [batch, row, column] = schedule[i];
      CHECK(0 <= batch && batch < schedule.batches);
      CHECK(0 <= row && row < rows && 0 <= column && column < schedule.columns);
      CHECK(seen.insert({batch, row, column}).second);
    }
  }
}

void AWaveIsASquare() {
  const BandedSchedule schedule{1, 32, 32, 8};
  for (int wave = 0; wave < 16; ++wave) {
    std::set<int> rows, columns;
    for (int i = 64 * wave; i < 64 * (wave + 1); ++i) {
      rows.insert(schedule[i].row);
      columns.insert(schedule[i].column);
    }
    CHECK(rows.size() == 8 && columns.size() == 8);
  }
}

void SplitsCoverTheSteps() {
  for (int parts = 1; parts <= 8; ++parts) {
    for (int steps = parts; steps < 100; ++steps) {
      int next = 0;
      for (int part = 0; part < parts; ++part) {
        auto [first, count] = SplitSteps(steps, parts, part);
        CHECK(first == next && count >= steps / parts && count <= steps / parts + 1);
        next += count;
      }
      CHECK(next == steps);
    }
  }
}

}  // namespace

int main() {
  EveryTileComesOnce();
  AWaveIsASquare();
  SplitsCoverTheSteps();
}
