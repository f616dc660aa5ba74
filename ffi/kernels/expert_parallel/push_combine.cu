// A combine of few tokens in one trip, for rows that lie as dispatch.cu leaves them.
#include "stream.cuh"
#include "sum.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_combine(const __grid_constant__ BasicTeam team, const Packet* y, const int* places,
                    const int* sources, int token_count, size_t buffer_bytes, Packet* sums) {
  using Sent = Run<kPackets, 16>;
  // For each pair of a token and a rank: whether its row goes there, and whether one comes.
  __shared__ bool goes[kMostBlockTokens * RANKS], comes[kMostBlockTokens * RANKS];
  const Tokens tokens(token_count);
  const unsigned packets = tokens.count * kPackets;
  Stream<12> stream(team, buffer_bytes);
  auto start = [&](int rank) { return (rank * tokens.all + tokens.first) * kPackets; };

  for (unsigned pair = threadIdx.x; pair < RANKS * tokens.count; pair += THREADS) {
    const int rank = pair % RANKS, row = rank * tokens.all + tokens.first + pair / RANKS;
    goes[pair] = __ldg(sources + row) >= 0 && rank != team.rank;
    comes[pair] = __ldg(places + tokens.first * RANKS + pair) >= 0;
  }

  auto send = [&](Share share) {
#pragma unroll 1
    for (unsigned job = share.warp;; job += share.warps) {
      const unsigned rank = job % RANKS;
      const Sent run{share.begin + job / RANKS * Sent::kLength, share.end};
      if (run.first >= run.end) break;
      bool is_sent[Sent::kItems];
      run.look_up(is_sent, [&](unsigned token) { return goes[token * RANKS + rank]; }, false);
      if (Sent::kIsInOneRow && !is_sent[0]) continue;
      Packet loaded[Sent::kItems];
#pragma unroll
      for (int item = 0; item < Sent::kItems; ++item) {
        loaded[item] = load_if(is_sent[item], y + start(rank) + run.index(item));
      }
      Packet* const theirs = stream.on<Packet>(rank) + start(team.rank);
#pragma unroll
      for (int item = 0; item < Sent::kItems; ++item) {
        store_if(is_sent[item], theirs + run.index(item), loaded[item]);
      }
    }
  };

  auto add = [&](unsigned job) {
    const Summed run{job * Summed::kLength, packets};
    auto place = [&](unsigned token, int rank) {
      return comes[token * RANKS + rank] ? rank * tokens.all + tokens.first + token : ~0u;
    };
    const Packet* const arrived = stream.on<Packet>(team.rank);
    stream.await_packets(run.stop());
    sum_rows(sums + start(0), run, place, RANKS * tokens.all,
             [&](int rank) { return rank == team.rank ? y : arrived; });
  };

  // With 8 ranks, a stage is two runs for each sender.
  stream.run(packets, 3 * Sent::kLength, send, [](unsigned) {}, Summed::count(packets), add);
}
