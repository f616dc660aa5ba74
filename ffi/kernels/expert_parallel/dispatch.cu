// A whole dispatch in one launch, where there is room for all. Token t of rank r has row
// r * tokens + t everywhere, so nothing is counted first. The choices pass through the receive
// buffers, and with PUSHES so do the rows. Otherwise those go straight into the peers' results.
#include "jax_ext/comm/shared.cuh"
#include "spread.cuh"
#include "stream.cuh"

struct Arrays {
  const int* ids;
  const float* weights;
  // The results.
  int* own_ids;
  float* own_weights;
  int *sources, *places;
};

struct alignas(8) Choice {
  int id;
  float weight;
};

enum class Need { kNothing, kZeros, kCopy };

#if PUSHES
template <typename Value>
using Result = Value*;
#else
template <typename Value>
using Result = jax_ext::Shared<Value>;
#endif

constexpr unsigned kPacketUnits = sizeof(Packet) / sizeof(Unit), kPackets = kUnits / kPacketUnits;
using Copied = Run<kPackets>;
constexpr int kSenders = PUSHES ? 8 : 12;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_dispatch(const __grid_constant__ BasicTeam team, const T* x, const Arrays arrays,
                     int token_count, unsigned held, size_t buffer_bytes, Result<Unit> values
#if QUANTIZES
                     ,
                     Result<float> scales
#endif
    ) {
  // For each pair of a token and a rank: whether its row goes there, and whether one comes.
  __shared__ bool goes[kMostBlockTokens * RANKS], comes[kMostBlockTokens * RANKS];
  const Tokens tokens(token_count);
  const unsigned rows = RANKS * tokens.all, pairs = RANKS * tokens.count;
  const unsigned packets = tokens.count * kPackets, choices = tokens.count * K;
  Stream<kSenders> stream(team, buffer_bytes);
  const size_t choices_at = PUSHES * rows * kPackets * sizeof(Packet);
  const size_t scales_at = choices_at + rows * K * sizeof(Choice);

#if PUSHES
  auto target = [&]<typename Value>(Value* own, int rank, size_t at) {
    return rank == team.rank ? own : stream.on<Value>(rank, at);
  };
#else
  auto target = [](auto shared, int rank, size_t) { return shared.on(rank); };
#endif
  auto values_on = [&](int rank) { return target(values, rank, 0); };
#if QUANTIZES
  auto scales_on = [&](int rank) { return target(scales, rank, scales_at); };
#else
  auto scales_on = [](int) { return static_cast<float*>(nullptr); };
#endif

  auto first_row = [&](int rank) { return rank * tokens.all + tokens.first; };

  for (unsigned at = threadIdx.x; at < choices; at += THREADS) {
    const unsigned id = __ldg(arrays.ids + tokens.first * K + at);
    const float weight = __ldg(arrays.weights + tokens.first * K + at);
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) {
      const unsigned own = id - rank * held;
      stream.on<Choice>(rank, choices_at)[first_row(team.rank) * K + at] =
          own < held ? Choice{int(own), weight} : Choice{-1, 0};
    }
  }
  // From the other end, so that with few tokens no warp waits for memory twice.
  for (unsigned pair = THREADS - 1 - threadIdx.x; pair < pairs; pair += THREADS) {
    const unsigned token = tokens.first + pair / RANKS, rank = pair % RANKS;
    bool is_taken = false;
#pragma unroll
    for (int i = 0; i < K; ++i) is_taken |= __ldg(arrays.ids + token * K + i) - rank * held < held;
    arrays.places[token * RANKS + rank] = is_taken ? team.rank * tokens.all + token : -1;
    goes[pair] = is_taken;
  }

  auto send = [&](Share share) {
    if (!PUSHES) stream.await_start();
    share.begin = tokens.first * kUnits + share.begin * kPacketUnits;
    share.end = tokens.first * kUnits + share.end * kPacketUnits;
    auto place = [&](unsigned token, int rank) {
      return goes[(token - tokens.first) * RANKS + rank] ? team.rank * tokens.all + token : ~0u;
    };
    spread(x, share, place, rows, values_on, scales_on);
  };

  auto take_choices = [&](unsigned thread) {
    stream.await_start();
    constexpr unsigned kThreads = 32 * Stream<kSenders>::kReceivers;
    const Choice* const arrived = stream.on<Choice>(team.rank, choices_at);
    for (unsigned at = thread; at < choices; at += kThreads) {
      Choice from[RANKS];
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) from[rank] = arrived[first_row(rank) * K + at];
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) {
        arrays.own_ids[first_row(rank) * K + at] = from[rank].id;
        arrays.own_weights[first_row(rank) * K + at] = from[rank].weight;
      }
    }
    for (unsigned pair = kThreads - 1 - thread; pair < pairs; pair += kThreads) {
      const int row = first_row(pair % RANKS) + pair / RANKS;
      bool is_taken = false;
#pragma unroll
      for (int i = 0; i < K; ++i) is_taken |= arrived[row * K + i].id >= 0;
      arrays.sources[row] = is_taken ? row : -1, comes[pair] = is_taken;
    }
  };

  // Writes what no sender does of a run of one rank's rows: pushed ones, and zeros.
  auto complete = [&](unsigned job) {
    constexpr int kItems = Copied::kItems;
    const unsigned rank = job % RANKS;
    const Copied run{job / RANKS * Copied::kLength, packets};
    auto need_of = [&](unsigned token) {
      if (!comes[token * RANKS + rank]) return ZERO_FILLS ? Need::kZeros : Need::kNothing;
      return PUSHES && rank != team.rank ? Need::kCopy : Need::kNothing;
    };
    Need needs[kItems];
    run.look_up(needs, need_of, Need::kNothing);
    if (Copied::kIsInOneRow && needs[0] == Need::kNothing) return;
    if (PUSHES) stream.await_packets(run.stop());

    const size_t start = size_t(first_row(rank)) * kPackets;
    const Packet* const from = stream.on<Packet>(team.rank) + start;
    auto* const to = reinterpret_cast<ulonglong2*>(values_on(team.rank)) + start;
    Packet loaded[kItems] = {};
#pragma unroll
    for (int item = 0; PUSHES && item < kItems; ++item) {
      loaded[item] = load_if(needs[item] == Need::kCopy, from + run.index(item));
    }
    // A scale goes with 8 packets.
    if (const unsigned index = run.first + threadIdx.x % 32 * 8; QUANTIZES && index < run.stop()) {
      const Need need = need_of(index / kPackets);
      const size_t at = (start + index) / 8;
      const float scale = need == Need::kCopy ? stream.on<float>(team.rank, scales_at)[at] : 0;
      if (need != Need::kNothing) scales_on(team.rank)[at] = scale;
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      // L2 gives these up first, and so keeps what has arrived until it is read.
      const ulonglong2 packet{loaded[item].low, loaded[item].high};
      if (needs[item] != Need::kNothing) __stcs(to + run.index(item), packet);
    }
  };

  const unsigned stage = PUSHES ? kSenders * Sent::kLength / kPacketUnits : packets;
  const unsigned jobs = PUSHES || ZERO_FILLS ? RANKS * Copied::count(packets) : 0;
  stream.run(packets, stage, send, take_choices, jobs, complete);
}
