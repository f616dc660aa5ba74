// A whole dispatch of few tokens in one trip. Token t of rank r has row r * tokens + t everywhere,
// so nothing is counted first. A receive buffer has the layout of the results.
#include "jax_ext/comm/receive_buffers.cuh"
#include "spread.cuh"

struct Arrays {
  const int* ids;
  const float* weights;
  // The results.
  Packet* values;
  float* scales;
  int* own_ids;
  float* own_weights;
  int *sources, *places;
};

struct alignas(8) Choice {
  int id;
  float weight;
};

// Of the block's rows. `rows` has each one's number, inverted if it is empty.
template <unsigned kAcross, typename Value>
__device__ __forceinline__ void copy_out(Value* to, const Value* from, const int* rows, int count) {
  const Share share = Share::of_block(0, count * kAcross);
  share.for_each<kItems>([&](unsigned first) {
    Value values[kItems] = {};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const unsigned index = first + 32 * item;
      const int row = index < share.end ? rows[index / kAcross] : -1;
      if (row >= 0) values[item] = from[row * kAcross + index % kAcross];
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const unsigned index = first + 32 * item;
      if (index >= share.end) break;
      const int row = rows[index / kAcross];
      if (row >= 0 || ZERO_FILLS) to[max(row, ~row) * kAcross + index % kAcross] = values[item];
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_dispatch(const __grid_constant__ BasicTeam team, const T* x, const Arrays arrays,
                     int token_count, unsigned held, size_t buffer_bytes) {
  __shared__ int table[THREADS * RANKS];  // First the tokens' places, and then the rows.
  const Tokens tokens(token_count);
  const unsigned rows = RANKS * tokens.all, pairs = RANKS * tokens.count;
  const jax_ext::detail::ReceiveBuffers buffers(team, buffer_bytes);
  const size_t choices_at = rows * kUnits * sizeof(Unit);
  const size_t scales_at = choices_at + rows * K * sizeof(Choice);

  for (unsigned pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const unsigned token = tokens.first + pair / RANKS, rank = pair % RANKS;
    const int row = team.rank * tokens.all + token;
    Choice* const theirs = buffers.on<Choice>(rank, choices_at) + row * K;
    bool is_taken = false;
#pragma unroll
    for (int i = 0; i < K; ++i) {
      const unsigned id = __ldg(arrays.ids + token * K + i) - rank * held;
      const float weight = __ldg(arrays.weights + token * K + i);
      theirs[i] = id < held ? Choice{int(id), weight} : Choice{-1, 0};
      is_taken |= id < held;
    }
    arrays.places[token * RANKS + rank] = table[pair] = is_taken ? row : -1;
  }
  __syncthreads();
  spread(
      x, Share::of_block(tokens.first * kUnits, (tokens.first + tokens.count) * kUnits),
      [&](unsigned token, int rank) { return table[(token - tokens.first) * RANKS + rank]; }, rows,
      [&](int rank) { return buffers.on<Unit>(rank); },
      [&](int rank) { return buffers.on<float>(rank, scales_at); });

  buffers.exchange();

  for (unsigned pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const int row = pair % RANKS * tokens.all + tokens.first + pair / RANKS;
    Choice choices[K];
#pragma unroll
    for (int i = 0; i < K; ++i) choices[i] = buffers.on<Choice>(team.rank, choices_at)[row * K + i];
    bool is_taken = false;
#pragma unroll
    for (int i = 0; i < K; ++i) {
      arrays.own_ids[row * K + i] = choices[i].id;
      arrays.own_weights[row * K + i] = choices[i].weight;
      is_taken |= choices[i].id >= 0;
    }
    arrays.sources[row] = is_taken ? row : -1, table[pair] = is_taken ? row : ~row;
  }
  __syncthreads();
  constexpr unsigned kPackets = kUnits * sizeof(Unit) / sizeof(Packet);
  copy_out<kPackets>(arrays.values, buffers.on<Packet>(team.rank), table, pairs);
  if (QUANTIZES) {
    copy_out<kScales>(arrays.scales, buffers.on<float>(team.rank, scales_at), table, pairs);
  }
}
