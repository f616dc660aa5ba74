// Threads that stand for ranks. Check with EXPECT there: a rank that returns leaves the others
// waiting.
#pragma once

#include <barrier>
#include <thread>
#include <vector>

// Calls `body(rank)` on one thread a rank.
template <typename Body>
void OnRanks(int size, Body body) {
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
}

// An all-gather between threads.
template <typename T>
class Gatherer {
 public:
  explicit Gatherer(int size) : barrier_(size), posted_(size) {}

  std::vector<T> operator()(int rank, T value) {
    posted_[rank] = value;
    barrier_.arrive_and_wait();
    auto gathered = posted_;
    barrier_.arrive_and_wait();
    return gathered;
  }

 private:
  std::barrier<> barrier_;
  std::vector<T> posted_;
};
