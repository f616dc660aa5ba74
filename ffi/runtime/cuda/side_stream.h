// Where started calls run, one after another, while the program's own stream goes on.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <span>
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
  // Likewise for all that nothing has awaited.
  void AwaitRest(CUstream stream);

 private:
  struct Started {
    std::vector<void*> buffers;
    cuda::Event event;
  };

  const CUstream stream_;
  std::mutex mutex_;
  std::list<Started> running_, spare_;
};

}  // namespace jax_ext
