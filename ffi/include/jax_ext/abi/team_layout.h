// What a collective kernel receives. The host writes these structs and compiled kernels read them,
// so they are part of the stored format.
#pragma once

#include "fault_message.h"

namespace jax_ext::detail {

// Of a team on the device route, and of one page of a larger team's barriers and tables.
constexpr int kMaxRanks = 8;
constexpr int Pages(int ranks) { return (ranks + kMaxRanks - 1) / kMaxRanks; }
constexpr int kMaxTeamBlocks = 1024;

// In a `Team` the ncclDevComm follows directly. Its size depends on NCCL's version.
struct TeamHeader {
  int rank, size;
  unsigned call;  // Equal on ranks that run the same kernel on the same shapes.
  unsigned reserved;
  unsigned long long timeout_ns;
  char* first_workspace;  // Where rank 0's would be mapped. Others follow at equal distances.
  unsigned long long workspace_stride;
  FaultMessage* fault_message;
};

// A workspace starts out zeroed, and begins with one of these for each block.
struct alignas(128) BarrierState {
  unsigned long long arrivals[kMaxRanks];  // From each rank: its call, above its latest round.
  unsigned rounds[kMaxRanks];              // One copy for each thread that takes part.
};
constexpr unsigned long long kBarrierBytes = kMaxTeamBlocks * sizeof(BarrierState);
// With `near` ranks that reach each other by pointer.
constexpr unsigned long long BarrierBytes(int near) { return Pages(near) * kBarrierBytes; }

// Where a shared buffer is on a page of ranks. It lies in device memory, so that a launch which was
// captured in a graph can follow a peer's buffer when that moves.
struct SharedLayout {
  void* addresses[kMaxRanks];
  void* windows[kMaxRanks];
  unsigned long long offsets[kMaxRanks];
  void* multimem;
};

}  // namespace jax_ext::detail
