#include "ffi/runtime/base/cleaner.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace jax_ext::cleaner {
namespace {

struct Queue {
  std::mutex mutex;
  std::condition_variable emptied;
  // The first one is running. The thread exists while there are any.
  std::deque<std::function<void()>> jobs;
  bool stopped = false;
};

// Never destroyed: other threads may still post while the process exits.
Queue& queue = *new Queue;
thread_local bool is_cleaner = false;

void Work() {
  is_cleaner = true;
  std::unique_lock lock(queue.mutex);
  while (!queue.jobs.empty()) {
    auto job = std::move(queue.jobs.front());
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    queue.jobs.pop_front();
  }
  queue.emptied.notify_all();
}

}  // namespace

void Post(std::function<void()> job) {
  if (is_cleaner) return job();
  std::lock_guard lock(queue.mutex);
  if (queue.stopped) return;
  queue.jobs.push_back(std::move(job));
  if (queue.jobs.size() == 1) std::thread(Work).detach();
}

bool Wait(Seconds limit) {
  std::unique_lock lock(queue.mutex);
  return queue.emptied.wait_for(lock, limit, [] { return queue.jobs.empty(); });
}

void Stop() {
  std::lock_guard lock(queue.mutex);
  queue.stopped = true;
  if (queue.jobs.size() > 1) queue.jobs.resize(1);
}

}  // namespace jax_ext::cleaner
