// Puts the columns of a GEMM's input in the order of a weight with act-order. A thread makes one vector.
#include "common/common.cuh"

constexpr int THREADS = 128;

// The grid is (tokens, runs of a row).
extern "C" __global__ void __launch_bounds__(THREADS)
gather_columns(Element* gathered, const Element* x, const int* order, int width) {
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  let_next_kernel_start();
  int from[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) from[i] = column < width ? order[column + i] : 0;
  await_previous_kernel();
  const u64 row = u64(blockIdx.x) * width;
  float values[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] = x[row + from[i]];
  if (column < width) store(gathered + row + column, pack(values));
}
EXPORT(gather_columns, THREADS, 0)
