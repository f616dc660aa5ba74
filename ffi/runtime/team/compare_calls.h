// The one kernel that the runtime brings along, since stored programs hold only their own.
#pragma once

#include <string_view>

namespace jax_ext {

// One thread. Unless all `ranks` entries of `calls` equal `mine`, it does what give_up in fault.cuh
// does, with `fault` plus `blame` for each rank up to the first that differs. With null for `calls`
// it ends the GPU's context at once.
constexpr std::string_view kCompareCallsSymbol = "jax_ext_compare_calls";
constexpr std::string_view kCompareCallsPtx = R"(
.version 8.0
.target sm_75
.address_size 64

.visible .entry jax_ext_compare_calls(.param .u64 calls, .param .u32 ranks, .param .u64 mine,
                                      .param .u64 message, .param .u64 fault, .param .u64 blame) {
  .reg .pred %p;
  .reg .u32 %left;
  .reg .u64 %at, %mine, %theirs, %fault, %blame, %now, %deadline;
  ld.param.u64 %at, [calls];
  ld.param.u32 %left, [ranks];
  ld.param.u64 %mine, [mine];
  ld.param.u64 %fault, [fault];
  ld.param.u64 %blame, [blame];
next:
  ld.volatile.global.u64 %theirs, [%at];
  add.u64 %fault, %fault, %blame;
  setp.ne.u64 %p, %theirs, %mine;
  @%p bra differs;
  add.u64 %at, %at, 8;
  sub.u32 %left, %left, 1;
  setp.ne.u32 %p, %left, 0;
  @%p bra next;
  ret;
differs:
  ld.param.u64 %at, [message];
  st.volatile.global.u64 [%at], %fault;
  mov.u64 %deadline, %globaltimer;
  add.u64 %deadline, %deadline, 2000000000;
linger:
  // For the whole time, in which NCCL's threads finish sending this rank's entry to the others.
  nanosleep.u32 1000000;
  mov.u64 %now, %globaltimer;
  setp.gt.u64 %p, %now, %deadline;
  mov.u64 %at, 0;
  @%p st.volatile.global.u32 [%at], 0;
  bra linger;
}
)";

}  // namespace jax_ext
