// The products of attend.cu on Hopper. The weights are a panel of [ROWS][TILE].
#pragma once
#include "common/wgmma_gemm.cuh"
#include "latent/work.cuh"

constexpr int TILE = 64, CELL_PANEL_BYTES = TILE * 128;

__device__ inline void become_scorer() { raise_registers<184>(); }
__device__ inline void become_mixer() { lower_registers<160>(); }
__device__ inline void publish() { publish_to_products(); }

#define PRODUCT(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." OPERAND_TYPE "." OPERAND_TYPE " {" NAMES_##n "}, "

// The registers have no room for the last 16 of the queries' latent columns. They follow the panel of rotated columns,
// unswizzled, as 8 x 8 matrices: those of the first 8 columns for all rows, and then those of the others.
constexpr int IN_REGISTERS = MIXED_WIDTH / 16 - 1, QUERY_BYTES = ROWS * (128 + 32);
constexpr u64 UNSWIZZLED = u64(128 / 16) << 32 | ROWS << 16;

__device__ inline void set_aside(char* queries, const uint4 (&q)[MIXED_WIDTH / 16]) {
  u32* own = reinterpret_cast<u32*>(queries + ROWS * 128) + threadIdx.x / 32 * 64 + threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; i++) own[i / 2 * ROWS * 4 + i % 2 * 32] = word_of(q[IN_REGISTERS], i);
}

__device__ inline void score(float (&c)[TILE / 8][4], const uint4 (&q)[MIXED_WIDTH / 16], u32 rotated, u32 stage) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < QUERY_WIDTH / 16; k++) {
    u64 keys = advanced(describe(stage), k / 4 * CELL_PANEL_BYTES + k % 4 * 32);
    if (k < IN_REGISTERS) {
      int adds = k > 0;
      asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %1, 0; " PRODUCT(64) "{%34, %35, %36, %37}, %0, adds, 1, 1, 0; }"
                   : "+l"(keys), "+r"(adds), SUMS_64(0) : "r"(q[k].x), "r"(q[k].y), "r"(q[k].z), "r"(q[k].w));
    } else {
      u64 queries = k == IN_REGISTERS ? UNSWIZZLED | (rotated + ROWS * 128) % (1 << 18) / 16 : advanced(describe(rotated), k % 4 * 32);
      asm volatile(PRODUCT(64) "%0, %1, 1, 1, 1, 0, 0;" : "+l"(queries), "+l"(keys), SUMS_64(0));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  await_product<0>(c);
}

__device__ inline void store_weights(char* panel, const float (&weights)[TILE / 8][4]) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int n = 0; n < TILE / 8; n++)
#pragma unroll
    for (int half = 0; half < 2; half++)
      *reinterpret_cast<u32*>(panel + swizzled(row, n) + 8 * half * 128 + threadIdx.x % 4 * 4) =
          to_operands(weights[n][2 * half], weights[n][2 * half + 1]);
}

__device__ inline void start_mix(float (&c)[MIXED_WIDTH / 16][4], u32 weights, u32 values) {
  pin(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < TILE / 16; k++) {
    u64 a = advanced(describe(weights), 32 * k), b = advanced(describe(values, CELL_PANEL_BYTES), 16 * k * 128);
    asm volatile(PRODUCT(256) "%0, %1, 1, 1, 1, 0, 1;" : "+l"(a), "+l"(b), SUMS_256(0));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void await_mix(float (&c)[MIXED_WIDTH / 16][4]) { await_product<0>(c); }
