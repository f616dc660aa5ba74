// A combine of few tokens in one trip, for rows that lie as push_dispatch.cu leaves them.
#include "jax_ext/comm/receive_buffers.cuh"
#include "sum.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_combine(const __grid_constant__ BasicTeam team, const Packet* y, const int* places,
                    const int* sources, int token_count, size_t buffer_bytes, Packet* sums) {
  constexpr int kItems = 8;
  // For each pair of a token and a rank: whether its row goes there, and whether one comes.
  __shared__ bool goes[THREADS * RANKS], comes[THREADS * RANKS];
  const Tokens tokens(token_count);
  const unsigned pairs = RANKS * tokens.count;
  const jax_ext::detail::ReceiveBuffers buffers(team, buffer_bytes);
  auto row_of = [&](unsigned pair, int rank) {
    return rank * tokens.all + tokens.first + pair / RANKS;
  };

  for (unsigned pair = threadIdx.x; pair < pairs; pair += THREADS) {
    goes[pair] = __ldg(sources + row_of(pair, pair % RANKS)) >= 0;
    comes[pair] = __ldg(places + tokens.first * RANKS + pair) >= 0;
  }
  __syncthreads();
  const Share share = Share::of_block(0, pairs * kPackets);
  share.for_each<kItems>([&](unsigned first) {
    auto is_sent = [&](unsigned index) { return index < share.end && goes[index / kPackets]; };
    Packet packets[kItems];
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const unsigned index = first + 32 * item, pair = index / kPackets;
      const Packet* row = y + row_of(pair, pair % RANKS) * kPackets;
      packets[item] = load_if(is_sent(index), row + index % kPackets);
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const unsigned index = first + 32 * item, pair = index / kPackets;
      Packet* row = buffers.on<Packet>(pair % RANKS) + row_of(pair, team.rank) * kPackets;
      store_if(is_sent(index), row + index % kPackets, packets[item]);
    }
  });

  buffers.exchange();

  sum_rows(
      sums, Share::of_block(tokens.first * kPackets, (tokens.first + tokens.count) * kPackets),
      [&](unsigned token, int rank) {
        return comes[(token - tokens.first) * RANKS + rank] ? rank * tokens.all + token : ~0u;
      },
      RANKS * tokens.all, [&](int) { return buffers.on<Packet>(team.rank); });
}
