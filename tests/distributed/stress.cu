// Makes and checks the data of tests/thread_stress.py, on the device so that ranks never pause.
#include <cuda_bf16.h>
#include <stdint.h>

enum Pattern { kAllReduce, kReduceScatter, kAllGather, kAllToAll, kPermute };
enum Element { kBits, kFloat, kBfloat };

struct Step {
  int pattern, element, rank, ranks;
  unsigned count;  // Of elements in a chunk.
  unsigned seed;

  __device__ unsigned inputs() const {
    return count * (pattern == kReduceScatter || pattern == kAllToAll ? ranks : 1);
  }
  __device__ unsigned results() const {
    return count * (pattern == kAllGather || pattern == kAllToAll ? ranks : 1);
  }
};

struct Progress {
  unsigned round, wrong, checked;
};

__device__ unsigned mix(unsigned a, unsigned b) {
  unsigned x = a * 0x85ebca6b + b * 0xc2b2ae35 + 1;
  x = (x ^ x >> 15) * 0x2c1b3c6d;
  return x ^ x >> 13;
}

__device__ unsigned input(const Step& step, unsigned round, int rank, unsigned i) {
  const unsigned seed = mix(mix(step.seed, round), rank);
  if (step.element != kBits) return mix(seed, i) % 16;  // Sums of these are exact.
  // Now and then, what a mailbox turns into its mark for an empty slot.
  if (mix(~seed, i / 2) % 4096 == 0) return i % 2 ? 0x9e3779b9 : 0x7f4a7c15;
  return mix(seed, i);
}

__device__ unsigned result(const Step& step, unsigned round, unsigned i) {
  const unsigned mine = step.rank * step.count, chunk = i / step.count, within = i % step.count;
  if (step.pattern == kAllGather) return input(step, round, chunk, within);
  if (step.pattern == kAllToAll) return input(step, round, chunk, mine + within);
  if (step.pattern == kPermute) return step.rank ? input(step, round, step.rank - 1, i) : 0;
  unsigned sum = 0;
  for (int rank = 0; rank < step.ranks; ++rank) {
    sum += input(step, round, rank, i + (step.pattern == kReduceScatter ? mine : 0));
  }
  return sum;
}

__device__ void store(const Step& step, void* array, unsigned i, unsigned value) {
  if (step.element == kBits) static_cast<unsigned*>(array)[i] = value;
  if (step.element == kFloat) static_cast<float*>(array)[i] = value;
  if (step.element == kBfloat) static_cast<__nv_bfloat16*>(array)[i] = float(value);
}

__device__ bool holds(const Step& step, const void* array, unsigned i, unsigned value) {
  if (step.element == kBits) return static_cast<const unsigned*>(array)[i] == value;
  if (step.element == kFloat) return static_cast<const float*>(array)[i] == value;
  return float(static_cast<const __nv_bfloat16*>(array)[i]) == value;
}

#define FOR_EACH(i, count) \
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

__device__ void sometimes_dawdle(unsigned seed) {
  if (seed % 16 == 0) __nanosleep(seed / 16 % 50'000);
}

__global__ void fill(const Step* at, Progress* progress, void* x, void* y) {
  const Step step = *at;
  const unsigned round = progress->round;
  sometimes_dawdle(mix(mix(round, step.seed), step.rank));
  if (x != y) FOR_EACH(i, step.results()) store(step, y, i, 1000);
  FOR_EACH(i, step.inputs()) store(step, x, i, input(step, round, step.rank, i));
}

__global__ void check(const Step* at, Progress* progress, void* x, void* y) {
  const Step step = *at;
  const unsigned round = progress->round;
  // A peer that still reads our input would now get this.
  if (x != y) FOR_EACH(i, step.inputs()) store(step, x, i, 1000);
  FOR_EACH(i, step.results()) {
    if (!holds(step, y, i, result(step, round, i))) atomicAdd(&progress->wrong, 1);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) ++progress->checked;
}

// A call whose memory before and after was worked out on the host, for two sets of inputs. That
// memory holds its inputs, then what is compared, then its scratch space. All count 16-bit words.
struct Recording {
  const uint16_t* images;  // [2 variants][before, after][words]
  unsigned words, compared_from, compared_to;
  unsigned rounded_to;  // Up to here, the last place may differ.
  unsigned seed, rank;

  __device__ const uint16_t* image(unsigned round, bool after) const {
    return images + (mix(round, seed) % 2 * 2 + after) * words;
  }
};

__global__ void fill_recorded(const Recording* at, Progress* progress, uint16_t* memory, void*) {
  const Recording call = *at;
  sometimes_dawdle(mix(mix(progress->round, call.seed), call.rank));
  const uint16_t* before = call.image(progress->round, false);
  FOR_EACH(i, call.words) memory[i] = before[i];
}

__global__ void check_recorded(const Recording* at, Progress* progress, uint16_t* memory, void*) {
  const Recording call = *at;
  const uint16_t* after = call.image(progress->round, true);
  FOR_EACH(i, call.words) {
    const bool compared = call.compared_from <= i && i < call.compared_to;
    if (compared && abs(memory[i] - after[i]) > (i < call.rounded_to))
      atomicAdd(&progress->wrong, 1);
    memory[i] = 0xffff;  // For a peer that still reads it.
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) ++progress->checked;
}
