// Rounds activations to e4m3, on the GPUs that have it.
#pragma once
#include "common/common.cuh"

// An FP8 product that lacks its scales is divided by this, so that it fits float16. See SHRINK in runtime/cublaslt.py.
constexpr float UNSHRINK = 1 << 18;

// Returns the scale that takes the largest of some magnitudes to the largest e4m3. It is never 0.
__device__ inline float e4m3_scale(float largest) { return fmaxf(largest / 448, 1e-30f); }

__device__ inline u32 to_e4m3(const float* four, float factor) {
  unsigned short halves[2];
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(halves[i]) : "f"(four[2 * i + 1] * factor), "f"(four[2 * i] * factor));
  return halves[0] | u32(halves[1]) << 16;
}
