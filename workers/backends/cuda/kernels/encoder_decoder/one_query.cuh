// Attention of one query of one head, which a block computes alone. It is bound by reading the keys and values.
//
// LANES neighbouring threads share a key and its value, 16 bytes of each to a thread. Every such group takes DEPTH
// keys at a time, whose loads are in flight together, and keeps a running softmax of its own. The groups are merged at
// the end: those of a warp by shuffles, and the warps through shared memory.
#pragma once
#include "common/common.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32, LANES = HEAD_SIZE / VECTOR, GROUPS = THREADS / LANES, DEPTH = 4;
constexpr int WIDTH = NUM_HEADS * HEAD_SIZE;

struct RunningSoftmax {
  float top = -1e30f;  // It is finite, since a group may see no key.
  float total = 0, mixed[VECTOR] = {};

  __device__ void raise_top(float new_top) {
    const float shrink = fast_exp2(top - new_top);
    top = new_top, total *= shrink;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) mixed[i] *= shrink;
  }

  __device__ void add(float score, const uint4& value) {
    const float weight = fast_exp2(score - top);
    float values[VECTOR];
    unpack(value, values);
    total += weight;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) mixed[i] += weight * values[i];
  }

  __device__ void merge_warp() {
    for (int step = LANES; step < 32; step *= 2) {
      raise_top(fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step)));
      total += __shfl_xor_sync(ALL_LANES, total, step);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) mixed[i] += __shfl_xor_sync(ALL_LANES, mixed[i], step);
    }
  }
};

__device__ inline float group_dot(const float (&query)[VECTOR], const uint4& key) {
  float keys[VECTOR], sum = 0;
  unpack(key, keys);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sum += query[i] * keys[i];
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  return sum;
}

// `context` gives `key(i)`, from which the value lies `TO_VALUE` further, and `score(i, dot product)` in base 2.
template <class Context>
__device__ void attend_one_query(Element* output, const Element* query, const Context& context, int length) {
  const int dimension = threadIdx.x % LANES * VECTOR;
  float queries[VECTOR];
  unpack(load(query + dimension), queries);
  RunningSoftmax softmax;
  for (int at = 0; at < length; at += DEPTH * GROUPS) {
    const int first = at + threadIdx.x / LANES;
    uint4 keys[DEPTH], values[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const Element* key = context.key(min(first + i * GROUPS, length - 1)) + dimension;
      keys[i] = load_once(key), values[i] = load_once(key + Context::TO_VALUE);
    }
    float scores[DEPTH], top = softmax.top;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const float dot = group_dot(queries, keys[i]);
      scores[i] = first + i * GROUPS < length ? context.score(first + i * GROUPS, dot) : MINUS_INFINITY;
      top = fmaxf(top, scores[i]);
    }
    softmax.raise_top(top);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) softmax.add(scores[i], values[i]);
  }

  __shared__ float tops[WARPS], totals[WARPS], mixed[WARPS][HEAD_SIZE];
  softmax.merge_warp();
  if (const int warp = threadIdx.x / 32; threadIdx.x % 32 < LANES) {
    tops[warp] = softmax.top, totals[warp] = softmax.total;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) mixed[warp][dimension + i] = softmax.mixed[i];
  }
  __syncthreads();
  if (threadIdx.x >= HEAD_SIZE) return;
  float top = tops[0], total = 0, sum = 0;
  for (int warp = 1; warp < WARPS; warp++) top = fmaxf(top, tops[warp]);
  for (int warp = 0; warp < WARPS; warp++) {
    const float shrink = fast_exp2(tops[warp] - top);
    total += shrink * totals[warp], sum += shrink * mixed[warp][threadIdx.x];
  }
  output[threadIdx.x] = Element(sum / total);
}
