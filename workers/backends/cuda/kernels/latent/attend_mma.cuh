// The products of attend.cu with mma, for any GPU. Tiles are short, so that the stages fit in 64 KB.
// The weights lie as the scorers' fragments, one vector for each thread.
#pragma once
#include "latent/work.cuh"

constexpr int TILE = 16, CELL_PANEL_BYTES = TILE * 128, QUERY_BYTES = ROWS * 128;

__device__ inline void become_scorer() {}
__device__ inline void become_mixer() {}
__device__ inline void publish() {}
__device__ inline void set_aside(char*, const uint4 (&)[MIXED_WIDTH / 16]) {}

// Where the 16 dimensions from 16 * n begin, given where the first do.
__device__ inline u32 dimensions(u32 first, int n) { return (first ^ n % 4 * 32) + n / 4 * CELL_PANEL_BYTES; }

__device__ inline void score(float (&c)[2][4], const uint4 (&q)[MIXED_WIDTH / 16], u32 rotated, u32 stage) {
  const u32 lane = threadIdx.x % 32, own = stage + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < 8; i++) c[i / 4][i % 4] = 0;
#pragma unroll
  for (int k = 0; k < QUERY_WIDTH / 16; k++) {
    const uint4 keys = load_matrices(dimensions(own, k));
    const u32 row = threadIdx.x / 32 * 16 + lane % 16;
    const uint4 a = k < MIXED_WIDTH / 16 ? q[k] : load_matrices(rotated + swizzled(row, k % 4 * 2 + lane / 16));
    mma_operands(c[0], a.x, a.y, a.z, a.w, keys.x, keys.y), mma_operands(c[1], a.x, a.y, a.z, a.w, keys.z, keys.w);
  }
}

__device__ inline void store_weights(char* panel, const float (&w)[2][4]) {
  store(panel + 16 * threadIdx.x, {to_operands(w[0][0], w[0][1]), to_operands(w[0][2], w[0][3]),
                                   to_operands(w[1][0], w[1][1]), to_operands(w[1][2], w[1][3])});
}

__device__ inline void start_mix(float (&c)[MIXED_WIDTH / 16][4], u32 weights, u32 values) {
  const u32 lane = threadIdx.x % 32, own = values + swizzled(lane % 16, lane / 16);
  const uint4 p = load(__cvta_shared_to_generic(weights + threadIdx.x % 128 * 16));
#pragma unroll
  for (int n = 0; n < MIXED_WIDTH / 32; n++) {
    const uint4 v = load_matrices_transposed(dimensions(own, n));
    mma_operands(c[2 * n], p.x, p.y, p.z, p.w, v.x, v.y), mma_operands(c[2 * n + 1], p.x, p.y, p.z, p.w, v.z, v.w);
  }
}

__device__ inline void await_mix(float (&)[MIXED_WIDTH / 16][4]) {}
