// What the decode and prefill kernels know of a layer beside its cache, and how both finish a head.
#pragma once
#include "attention/cache.cuh"
#include "attention/selection.cuh"
#define ACTIVATION SIGMOID
#include "common/activation.cuh"

constexpr float LOG2_E = 1.44269504f;
// The top of a softmax that has seen no token yet. With minus infinity, its difference from itself would be NaN.
constexpr float LOWEST_TOP = -1e30f;

struct AttentionLayer {
  Element* output;         // [tokens, NUM_HEADS, HEAD_SIZE]
  const Element* queries;  // The same, but that a token's row is `qkv_width` long.
  const Element* gates;    // As the queries, or null. The sigmoid of each multiplies an element of the output.
  const Element* sinks;    // [NUM_HEADS], or null. A sink is a score that takes part in the softmax and has no value.
  const int* last_seen;    // [tokens], or null. The last position that a token sees, which in an image is past its own.
  int qkv_width;
  int window;              // How many tokens a token sees, itself included.
  float scale_log2;        // It turns a dot product into a score in base 2.
  float value_scale;       // It turns a cell into a value.
  Selection selection;     // If the compiler defines IS_SPARSE as 1.

  // What multiplies the mixed values of a head, whose weights are relative to the score `top` and sum to `total`.
  __device__ float normaliser(int head, float top, float total) const {
    return __fdividef(value_scale, sinks ? total + fast_exp2(float(sinks[head]) * LOG2_E - top) : total);
  }

  // Gates two neighbouring elements, `at` the given place of a tensor as wide as qkv.
  __device__ void gate(float& first, float& second, u64 at) const {
    const float2 both = to_floats(__ldg(reinterpret_cast<const Pair*>(gates + at)));
    first *= activate(both.x), second *= activate(both.y);
  }
};

// Counts one of `expected` arrivals, each of which has left a partial result, and tells the last that it may read them.
// One thread calls it, between two barriers of those that write and read. The counter is left at zero.
__device__ inline bool arrives_last(int* counter, int expected) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(expected - 1) : "memory");
  return earlier == expected - 1;
}
