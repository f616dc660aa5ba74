// Where started calls run, one after another, while the program's own stream goes on.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "ffi/runtime/cuda/event.h"

namespace jax_ext {

// The device's context must be current for all of it.
class SideStream {
 public:
  SideStream() : stream_(cuda::NewUrgentStream()) {}
  SideStream(const SideStream&) = delete;
  ~SideStream() { cuda::driver().destroy_stream(stream_); }

  // What `launch` enqueues follows the work that `stream` has so far.
  void Start(CUstream stream, std::span<void* const> buffers,
             const std::function<void(CUstream)>& launch);

  // Makes `stream` wait for the call that was started on these buffers.
  void Await(CUstream stream, std::span<void* const> buffers);
  // Likewise for the calls that this thread has started, and not awaited, since `starts()` was
  // that.
  void AwaitRest(CUstream stream, uint64_t since);

  uint64_t starts() const { return starts_; }

 private:
  struct Started {
    std::vector<void*> buffers;
    std::thread::id thread;
    uint64_t number;
    cuda::Event event;
  };

  const CUstream stream_;
  std::atomic<uint64_t> starts_ = 0;
  std::mutex mutex_;
  std::list<Started> running_, spare_;
};

}  // namespace jax_ext
