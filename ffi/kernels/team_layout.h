// What a collective kernel receives. The packer writes these structs and device code reads them,
// so they are part of the stored format.
#pragma once

namespace jax_ext {

constexpr int kMaxRanks = 8;
constexpr int kTeamBarriers = 64;

// In a kernel's parameters the ncclDevComm follows directly. Its size depends on NCCL's version.
struct TeamHeader {
  int rank;
  int size;
  unsigned long long timeout_cycles;
};

struct SharedLayout {
  void* window;               // An ncclWindow_t that holds this rank's buffer,
  unsigned long long offset;  // at this many bytes.
  void* peers[kMaxRanks];     // Each rank's buffer. Their offsets need not be equal.
};

}  // namespace jax_ext
