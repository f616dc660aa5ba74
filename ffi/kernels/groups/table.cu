// Turns group sizes into the table from which a grouped product takes its tiles. This is the only
// code that sees the caller's sizes, and it gives up unless they lie within the rows.
#include "jax_ext/gemm/scheduler/table.cuh"
#include "jax_ext/sm90/fault.cuh"

using namespace jax_ext::gemm;

// All threads call it. Sums stop at `rows` + 1, so that none wraps.
__device__ void check_sizes(const int* sizes, int listed, int rows) {
  const unsigned too_many = rows + 1;
  unsigned total = 0;
  for (int i = threadIdx.x; i < listed; i += blockDim.x) {
    total = min(total + min(unsigned(sizes[i]), too_many), too_many);
  }
  if (running_sum(total, too_many).all < too_many) return;
  jax_ext::detail::give_up(*jax_ext_fault_note, jax_ext_fault_note->fault,
                           jax_ext::detail::FaultMessage::kBadGroupSizes);
}

// One block.
extern "C" __global__ void __launch_bounds__(1024)
    jax_ext_group_table(const int* sizes, int listed, const int* offset,
                        const TableRequest request) {
  check_sizes(sizes, listed, request.rows);
  const int skipped = HAS_OFFSET ? min(max(*offset, -request.held), listed) : 0;
  unsigned start = 0;
  if constexpr (HAS_OFFSET) {
    for (int i = threadIdx.x; i < skipped; i += blockDim.x) start += sizes[i];
    start = running_sum(start).all;
  }
  request.write(start, [&](int held) {
    const int group = skipped + held;
    return 0 <= group && group < listed ? sizes[group] : 0;
  });
}
