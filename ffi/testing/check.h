#pragma once

#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#define CHECK(...)                                                                   \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::_Exit(1);                                                                 \
    }                                                                                \
  } while (false)

template <typename Body>
bool FailsWith(std::string_view words, Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) return true;
    std::fprintf(stderr, "the error was: %s\n", error.what());
  }
  return false;
}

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
