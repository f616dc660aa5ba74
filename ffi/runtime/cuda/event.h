#pragma once

#include "ffi/runtime/cuda/driver.h"

namespace jax_ext::cuda {

// A point in one stream's work, for which another stream can wait.
class Event {
 public:
  Event() { Check(driver().create_event, &event_, CU_EVENT_DISABLE_TIMING); }
  Event(const Event&) = delete;
  ~Event() { driver().destroy_event(event_); }

  void Record(CUstream stream) { Check(driver().record_event, event_, stream); }
  // The stream waits for the latest Record, whatever is recorded later.
  void Hold(CUstream stream) const { Check(driver().wait_event, stream, event_, 0); }

 private:
  CUevent event_;
};

}  // namespace jax_ext::cuda
