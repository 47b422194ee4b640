// The activations. By default, a kernel gets the one that the compiler names in ACTIVATION.
#pragma once
#include "common/common.cuh"

enum Activation { IDENTITY, SILU, GELU, GELU_TANH, RELU2, SIGMOID };  // In the order of ACTIVATIONS in nvrtc.py.

// __expf and __fdividef would take twice the instructions, to handle denormals.
__device__ inline float times_sigmoid(float x, float of) {
  float sigmoid = 1 + fast_exp2(-1.44269504f * of);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return x * sigmoid;
}

template <int KIND = ACTIVATION>
__device__ inline float activate(float x) {
  if (KIND == SILU) return times_sigmoid(x, x);
  if (KIND == GELU) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  if (KIND == GELU_TANH) return times_sigmoid(x, 2 * 0.79788456f * x * (1 + 0.044715f * x * x));
  if (KIND == RELU2) return x < 0 ? 0 : x * x;
  if (KIND == SIGMOID) return times_sigmoid(1, x);
  return x;
}
