// The two ends of an encoder: rows from its tables, and one row for each text from its last hidden states.
#include "common/common.cuh"

// A block takes one row of the bucket. Padding, and keys outside this rank's part of the table, become zeros.
extern "C" __global__ void look_up(Element* rows, const Element* table, int width, int first_key, int num_keys,
                                   const int* num_tokens, const int* keys) {
  const int own = blockIdx.x < *num_tokens ? keys[blockIdx.x] - first_key : -1;
  const bool is_own = own >= 0 && own < num_keys;
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(rows + u64(blockIdx.x) * width + i, is_own ? load(table + u64(own) * width + i) : uint4{});
}
EXPORT(look_up, 128, 0)

constexpr int WARPS = 8;

// In the order of MODES in models/checkpoint/pooling.py.
enum Mode { CLS, MAX, MEAN, MEAN_SQRT_LEN, WEIGHTED_MEAN, LAST_TOKEN };

struct Text {
  int first_row, length;
};

// Unlike fmaxf, it keeps a NaN, so that the text is seen to have failed.
__device__ inline float join(int mode, float a, float b) { return mode != MAX ? a + b : a > b || a != a ? a : b; }

// The grid is (texts, bands of 32 columns). A lane has a column, and the warps deal out the text's rows.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
pool(float* pooled, int pooled_width, const Element* hidden, const Text* texts, int mode) {
  __shared__ float parts[WARPS][32];
  const Text text = texts[blockIdx.x];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = blockIdx.y * 32 + lane;
  const int begin = mode == LAST_TOKEN ? text.length - 1 : 0, end = mode == CLS ? 1 : text.length;
  float value = mode == MAX ? MINUS_INFINITY : 0;
  for (int row = begin + warp; row < end && column < HIDDEN; row += WARPS) {
    const float element = hidden[u64(text.first_row + row) * HIDDEN + column];
    value = join(mode, value, mode == WEIGHTED_MEAN ? element * (row + 1) : element);
  }
  parts[warp][lane] = value;
  __syncthreads();
  if (warp > 0 || column >= HIDDEN) return;
  for (int other = 1; other < WARPS; other++) value = join(mode, value, parts[other][lane]);
  const float count = text.length;
  if (mode == MEAN) value /= count;
  if (mode == MEAN_SQRT_LEN) value /= sqrtf(count);
  if (mode == WEIGHTED_MEAN) value /= count * (count + 1) / 2;
  pooled[u64(blockIdx.x) * pooled_width + column] = value;
}
EXPORT(pool, 32 * WARPS, 0)
