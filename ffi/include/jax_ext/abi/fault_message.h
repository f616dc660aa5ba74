// Why a kernel gave up. Compiled kernels write this, so it is part of the stored format.
#pragma once

namespace jax_ext::detail {

// In host memory, which can still be read when the kernel has ended the GPU's context.
struct FaultMessage {
  enum Cause : unsigned {
    kLateRank = 1,
    kOtherCall,
    kFailedRank,
    kLateMbarrier,
    kBadGroupSizes,
    kSliceOutOfBounds,
    kOtherReceiveSizes,
    kSlicesOverlap,
    kNoSuchPeer,
    kNotDeclared,
    kNoNetwork,
  };
  static constexpr int kPeerShift = 8, kCallShift = 32;

  // The cause; above it 1 + the rank that is to blame, or 0; above that a collective's call.
  unsigned long long fault;
  unsigned printed;
  unsigned long long hearsay;  // As `fault`, for kFailedRank. It counts only if that stays 0.
};

}  // namespace jax_ext::detail
