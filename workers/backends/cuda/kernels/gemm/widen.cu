// Writes some rows of a packed weight out in 16 bits, for cuBLASLt. A thread makes one vector in each of ROWS rows.
//
// The compiler defines the format of the weight.
#include "common/formats.cuh"

using Weights = PackedMatrix<WEIGHT_FORMAT, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS>;
constexpr int THREADS = 128, ROWS = 8;

// The grid is (rows / ROWS, runs of a row). `wide` begins with `first_row`.
extern "C" __global__ void __launch_bounds__(THREADS)
widen(Element* wide, const unsigned char* data, const unsigned char* records, const float* row_scales, int first_row, int width) {
  const Weights weights{data, records, row_scales, width};
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR, part = column / VECTOR % Weights::PARTS;
  const int row = blockIdx.x * ROWS;
  if (column >= width) return;
  Weights::Chunk chunks[ROWS];
  float factors[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    chunks[i] = weights.fetch(first_row + row + i, column - part * VECTOR);
    factors[i] = weights.row_factor(first_row + row + i);
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    float values[VECTOR];
    unpack(chunks[i].elements(part), values);
#pragma unroll
    for (int j = 0; j < VECTOR; j++) values[j] *= factors[i];
    store(wide + u64(row + i) * width + column, pack(values));
  }
}
EXPORT(widen, THREADS, 0)
