// The unfused pair's second kernel: the fused kernel's own norm, on a sum that is already there.
#include "psum_rms_norm/rms_norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    add_norm(const Packet* sums, const Vector<Residual>* residual, const Vector<Weight>* weight,
             Vector<T>* normed, Vector<Residual>* new_residual, const NormProblem problem) {
  using Norm = RowNorm<ROWS, ROW_WARPS>;
  __shared__ Norm::Storage storage;
  Norm norm(storage, {residual, weight, normed, new_residual}, problem);
  asm volatile("griddepcontrol.wait;" ::: "memory");
#pragma unroll 1
  for (int first = blockIdx.x / PARTS * ROWS; first < problem.rows;
       first += gridDim.x / PARTS * ROWS) {
    norm.begin(first, problem.rows);
    norm.add([&](bool wanted, int row, int column) {
      return load_if(wanted, sums + packet_index(row, column));
    });
    norm.normalise();
  }
}
