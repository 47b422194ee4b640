// Rounds the input of a grouped matmul to FP8, with a scale for each row.
//
// The rows are many and short, so a warp takes one. It reads the row twice, the second time from L1.
#include "common/fp8.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

extern "C" __global__ void __launch_bounds__(THREADS)
round_fp8(unsigned char* bytes, float* scales, const Element* input, int width, int rows_per_token,
          const int* num_tokens) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32, first = threadIdx.x % 32 * VECTOR;
  if (leaves_early(row < *num_tokens * rows_per_token)) return;
  await_previous_kernel();
  const u64 start = u64(row) * width;
  float values[VECTOR], largest = 0;
#pragma unroll 4
  for (int at = first; at < width; at += 32 * VECTOR) {
    unpack(load(input + start + at), values);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) largest = fmaxf(largest, fabsf(values[i]));
  }
  // Magnitudes are in the same order as their bits.
  largest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)));
  const float scale = e4m3_scale(largest), inverse = 1 / scale;
  if (first == 0) scales[row] = scale;
#pragma unroll 4
  for (int at = first; at < width; at += 32 * VECTOR) {
    unpack(load(input + start + at), values);
    *reinterpret_cast<uint2*>(bytes + start + at) = {to_e4m3(values, inverse), to_e4m3(values + 4, inverse)};
  }
}
EXPORT(round_fp8, THREADS, 0)
