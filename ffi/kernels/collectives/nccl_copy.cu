// Every call has a kernel. This is that of a copy which only NCCL's host API makes, so it is never
// launched, and it compiles without NCCL's headers.
#include "exchange.h"
#include "jax_ext/comm/team.cuh"

extern "C" __global__ void jax_ext_nccl_copy(jax_ext::detail::BasicTeam, const void*, const int*,
                                             void*, Exchange) {}
