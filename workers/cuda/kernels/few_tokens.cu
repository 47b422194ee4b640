// A layer's arithmetic for up to 32 tokens, where all that counts is keeping the weights streaming.
//
// In `linear` a block owns bands of 16 rows of weights. Each band is the first operand of an mma whose 8 columns are
// a tile of tokens. The warps take turns along the rows, 32 elements each, straight from global memory into
// fragments, and sum up at the end. Weights do not depend on the kernel before, so the first of them are fetched
// while that one is still running.
#include "common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, TURN = 32 * WARPS;

// With `up`: silu(x weight^T) * (x up^T), and a band is 8 rows of each. With `residual`: that is added.
// A warp keeps DEPTH turns in flight.
template <int TILES, int BANDS, int DEPTH>
__device__ inline void linear(Element* output, const Element* x, const Element* weight, const Element* up,
                              const Element* residual, int num_tokens, int num_outputs, int width) {
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int band_outputs = up ? 8 : 16, first = blockIdx.x * BANDS * band_outputs, start = 32 * warp + 8 * t;
  const Element* rows[BANDS][2];  // Past the last output, they repeat it.
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    const int row = first + band * band_outputs + g;
    rows[band][0] = weight + u64(min(row, num_outputs - 1)) * width;
    rows[band][1] = (up ? up : weight) + u64(min(up ? row : row + 8, num_outputs - 1)) * width;
  }

  uint4 ws[DEPTH][BANDS][2], xs[DEPTH][TILES];
  auto fetch_weights = [&](int i, int at) {
#pragma unroll
    for (int j = 0; j < 2 * BANDS; j++) ws[i][j / 2][j % 2] = at < width ? load_once(rows[j / 2][j % 2] + at) : uint4{};
  };
  auto fetch_tokens = [&](int i, int at) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
      xs[i][tile] = at < width && 8 * tile + g < num_tokens ? load(x + (8 * tile + g) * width + at) : uint4{};
  };
#pragma unroll
  for (int i = 0; i < DEPTH; i++) fetch_weights(i, start + i * TURN);
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < DEPTH; i++) fetch_tokens(i, start + i * TURN);

  float sums[BANDS][TILES][4] = {};
  for (int done = 0; done < width; done += DEPTH * TURN) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
#pragma unroll
      for (int j = 0; j < BANDS * TILES; j++) {
        const uint4 low = ws[i][j / TILES][0], high = ws[i][j / TILES][1], tokens = xs[i][j % TILES];
        mma(sums[j / TILES][j % TILES], low.x, high.x, low.y, high.y, tokens.x, tokens.y);
        mma(sums[j / TILES][j % TILES], low.z, high.z, low.w, high.w, tokens.z, tokens.w);
      }
      const int next = done + start + (DEPTH + i) * TURN;
      fetch_weights(i, next), fetch_tokens(i, next);
    }
  }

  __shared__ float of_warp[WARPS][8 * TILES][16 * BANDS + 1];  // [token][row]
#pragma unroll
  for (int j = 0; j < BANDS * TILES; j++)
#pragma unroll
    for (int i = 0; i < 4; i++)
      of_warp[warp][j % TILES * 8 + 2 * t + i % 2][j / TILES * 16 + g + 8 * (i / 2)] = sums[j / TILES][j % TILES][i];
  __syncthreads();
  for (int i = threadIdx.x; i < num_tokens * 16 * BANDS; i += THREADS) {
    const int token = i / (16 * BANDS), row = i % (16 * BANDS), column = first + row / 16 * band_outputs + row % 16;
    if (row % 16 >= band_outputs || column >= num_outputs) continue;
    auto total = [&](int of_row) {
      float sum = 0;
#pragma unroll
      for (int from = 0; from < WARPS; from++) sum += of_warp[from][token][of_row];
      return sum;
    };
    float value = total(row);
    if (up) value = value / (1 + __expf(-value)) * total(row + 8);
    const u64 at = u64(token) * num_outputs + column;
    output[at] = Element(residual ? value + float(residual[at]) : value);
  }
}

#define LINEAR(tokens, bands, depth, resident)                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS, resident)                                                    \
  linear_##tokens(Element* output, const Element* x, const Element* weight, const Element* up,                       \
                  const Element* residual, int num_tokens, int num_outputs, int width) {                             \
    linear<tokens / 8, bands, depth>(output, x, weight, up, residual, num_tokens, num_outputs, width);               \
  }

// Every block reads all tokens, so more tokens want more bands. few_tokens.py sizes the grids by these.
LINEAR(8, 1, 8, 2)
LINEAR(16, 1, 6, 2)
LINEAR(32, 2, 2, 2)

// One block per token.
extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm(Element* output, const Element* x, const Element* scale, float eps, int width) {
  let_next_kernel_start();
  await_previous_kernel();
  x += blockIdx.x * width, output += blockIdx.x * width;
  float values[VECTOR], scales[VECTOR], squares = 0;
#pragma unroll 2
  for (int at = threadIdx.x * VECTOR; at < width; at += THREADS * VECTOR) {
    unpack(load(x + at), values);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(scale + at));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) squares += values[i] * values[i];
  }
  __shared__ float of_warp[WARPS];
  for (int step = 16; step; step /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (int from = 0; from < WARPS; from++) squares += of_warp[from];
  const float inverse = rsqrtf(squares / width + eps);
#pragma unroll 2
  for (int at = threadIdx.x * VECTOR; at < width; at += THREADS * VECTOR) {
    unpack(load(x + at), values), unpack(load(scale + at), scales);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] *= inverse * scales[i];
    store(output + at, pack(values));
  }
}

// For the residual that follows an all-reduce. One thread per vector.
extern "C" __global__ void __launch_bounds__(THREADS) add(Element* output, const Element* a, const Element* b, int count) {
  let_next_kernel_start();
  await_previous_kernel();
  const int at = (blockIdx.x * THREADS + threadIdx.x) * VECTOR;
  if (at >= count) return;
  float sums[VECTOR], others[VECTOR];
  unpack(load(a + at), sums), unpack(load(b + at), others);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sums[i] += others[i];
  store(output + at, pack(sums));
}
