// Every built-in collective, for small messages.
#include "host_route.cuh"
#include "jax_ext/comm/push.cuh"

// Each block takes `block_packets` of every chunk. `whole` counts the whole packets of the larger
// of x and y.
extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ BasicTeam team, const Packet* x, Packet* y, unsigned whole,
           unsigned packets, unsigned block_packets, const __grid_constant__ Routes routes) {
  extern __shared__ Packet arrived[];
  const unsigned first = blockIdx.x * block_packets, count = min(block_packets, packets - first);
  auto load = [&](unsigned slot) {
    const unsigned i = (SCATTERS ? threadIdx.y * packets : 0) + first + slot;
    const Packet packet = load_if(slot < count && i < whole, x + i);
    return TAIL_BYTES && i == whole ? load_tail(x + i) : packet;
  };
  auto store = [&](int lane, unsigned slot, Packet packet) {
    const unsigned i = lane * packets + first + slot;
    store_if(i < whole, y + i, packet);
    if (TAIL_BYTES && i == whole) store_tail(y + i, packet);
  };
  push(team, routes, {count, block_packets}, arrived, load, [] {}, store);
}
