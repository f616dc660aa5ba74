// The unfused pair's second kernel: the fused kernel's own norm, on a sum that is already there.
#include "fused/rms_norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    add_norm(const Packet* sums, const Vector<Residual>* residual, const Vector<Weight>* weight,
             Vector<T>* normed, Vector<Residual>* new_residual, const NormProblem problem) {
  __shared__ RowNorm::Storage storage;
  RowNorm norm(storage, {residual, weight, normed, new_residual}, problem);
  asm volatile("griddepcontrol.wait;" ::: "memory");
#pragma unroll 1
  for (int row = blockIdx.x / PARTS * ROWS; row < problem.rows; row += gridDim.x / PARTS * ROWS) {
    norm.begin(row, problem.rows);
    norm.finish([&](bool wanted, size_t i, int) { return load_if(wanted, sums + i); });
  }
}
