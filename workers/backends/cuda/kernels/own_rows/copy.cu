// Copies rows by a list. One block writes each row, and each of its threads moves 16 bytes at a time.
#include "common/common.cuh"

// A row whose source is negative becomes zeros.
extern "C" __global__ void copy_rows(Element* output, const Element* input, int width, const int* sources) {
  const int source = sources[blockIdx.x];
  let_next_kernel_start();
  await_previous_kernel();
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(output + u64(blockIdx.x) * width + i, source < 0 ? uint4{} : load(input + u64(source) * width + i));
}
EXPORT(copy_rows, 256, 0)
