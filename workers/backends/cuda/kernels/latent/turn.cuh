// RoPE for one pair of dimensions at a time. The compiler defines ROPE_SIZE and IS_INTERLEAVED.
#pragma once
#include "common/common.cuh"

constexpr int PAIRS = ROPE_SIZE / 2;
__device__ constexpr int first_of(int pair) { return IS_INTERLEAVED ? 2 * pair : pair; }
__device__ constexpr int second_of(int pair) { return IS_INTERLEAVED ? 2 * pair + 1 : pair + PAIRS; }

struct Turn {
  float cosine, sine;

  // The fast sine is accurate only near zero. So whole turns are taken off first, with 2 pi in two parts.
  __device__ Turn(int position, float frequency, float amplitude) {
    const float angle = __fmul_rn(position, frequency), turns = rintf(angle * 0.15915494f);
    const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    cosine = amplitude * __cosf(rest), sine = amplitude * __sinf(rest);
  }

  __device__ float2 operator()(float x, float y) const { return {x * cosine - y * sine, y * cosine + x * sine}; }
};
