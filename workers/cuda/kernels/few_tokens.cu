// A layer's arithmetic for up to 8 tokens, where all that counts is keeping the weights streaming.
//
// In `linear` a block owns 16 rows of weights, the first operand of an mma whose 8 columns are the tokens. Its warps
// take turns along the rows, 32 elements each, straight from global memory into fragments, and sum up at the end.
// Weights do not depend on the kernel before, so the first of them are fetched while that one is still running.
#include "common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, TURN = 32 * WARPS;
// Turns that a warp keeps in flight, and blocks to a multiprocessor. Fewer turns with more blocks is 2 to 4% slower.
constexpr int DEPTH = 8, RESIDENT = 2;

// With `up`: silu(x weight^T) * (x up^T), and a block takes 8 rows of each. With `residual`: that is added.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
linear(Element* output, const Element* x, const Element* weight, const Element* up, const Element* residual,
       int num_tokens, int num_outputs, int width) {
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int first = blockIdx.x * (up ? 8 : 16), start = 32 * warp + 8 * t;
  const Element* low = weight + u64(first + g) * width;
  const Element* high = up ? up + u64(first + g) * width : first + 8 < num_outputs ? low + 8 * width : low;
  const Element* token = x + g * width;

  uint4 lows[DEPTH], highs[DEPTH], xs[DEPTH];
  auto fetch_weights = [&](int i, int at) {
    lows[i] = at < width ? load_once(low + at) : uint4{};
    highs[i] = at < width ? load_once(high + at) : uint4{};
  };
  auto fetch_token = [&](int i, int at) { xs[i] = at < width && g < num_tokens ? load(token + at) : uint4{}; };
#pragma unroll
  for (int i = 0; i < DEPTH; i++) fetch_weights(i, start + i * TURN);
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < DEPTH; i++) fetch_token(i, start + i * TURN);

  float sums[4] = {};
  for (int done = 0; done < width; done += DEPTH * TURN) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      mma(sums, lows[i].x, highs[i].x, lows[i].y, highs[i].y, xs[i].x, xs[i].y);
      mma(sums, lows[i].z, highs[i].z, lows[i].w, highs[i].w, xs[i].z, xs[i].w);
      const int next = done + start + (DEPTH + i) * TURN;
      fetch_weights(i, next), fetch_token(i, next);
    }
  }

  __shared__ float of_warp[WARPS][8][16 + 1];  // [token][row]
#pragma unroll
  for (int i = 0; i < 4; i++) of_warp[warp][2 * t + i % 2][g + 8 * (i / 2)] = sums[i];
  __syncthreads();
  const int own_token = threadIdx.x / 16, row = threadIdx.x % 16;
  if (own_token >= num_tokens || first + row >= num_outputs || (up && row >= 8)) return;
  auto total = [&](int of_row) {
    float sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) sum += of_warp[from][own_token][of_row];
    return sum;
  };
  float value = total(row);
  if (up) value = value / (1 + __expf(-value)) * total(row + 8);
  const u64 at = u64(own_token) * num_outputs + first + row;
  output[at] = Element(residual ? value + float(residual[at]) : value);
}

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
