// Chooses a token's experts, and their shares. A warp does it, whose lanes hold every 32nd expert each.
//
// The compiler defines NUM_EXPERTS, NUM_GROUPS and GROUPS_PER_TOKEN. With no groups the router takes a softmax, and
// with any it takes sigmoids. Of equal scores the first wins, and even NaN gives distinct experts.
#pragma once
#include "moe/moe.cuh"

struct Router {
  const Element* scores;  // [tokens][NUM_EXPERTS]
  const float* choice_bias;
  const Element *share_scales, *shared_shares;  // By expert, and by token. Either may be null.
  int first_own, renormalises;
  float scale;
};

__device__ inline float over_lanes(float x) {
#pragma unroll
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// A key is larger for a larger number, and is never 0.
__device__ inline u32 key_of(float x) {
  const u32 bits = __float_as_uint(x), size = bits & 0x7fffffff;
  return bits >> 31 ? 0x80000000 - size : 0x80000000 + size;
}

__device__ inline float number_of(u32 key) { return __uint_as_float(key >> 31 ? key - 0x80000000 : 0 - key); }

// Making one reads only weights, so it need not await the previous kernel.
struct WarpRouter {
  static constexpr int TURNS = (NUM_EXPERTS + 31) / 32;
  static constexpr float LEAST_TOTAL = 1e-20f;  // As in cpu/experts.py.
  const Router& router;
  const int lane = threadIdx.x % 32;
  float biases[TURNS];

  __device__ int held(int turn) const { return 32 * turn + lane; }
  __device__ bool holds(int turn) const { return held(turn) < NUM_EXPERTS; }

  __device__ explicit WarpRouter(const Router& router) : router(router) {
#pragma unroll
    for (int i = 0; i < TURNS; i++) biases[i] = NUM_GROUPS && holds(i) ? router.choice_bias[held(i)] : 0;
  }

  // Lane i gets the expert in the token's place i, for the first `places`.
  __device__ int best_experts(int token, int places) const {
    Element scores[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; i++) scores[i] = router.scores[token * NUM_EXPERTS + min(held(i), NUM_EXPERTS - 1)];
    return NUM_GROUPS ? best_by_sigmoid(scores, places) : best_by_score(scores, places);
  }

  __device__ int own(int expert) const {
    return u32(expert - router.first_own) < OWN_EXPERTS ? expert - router.first_own : ELSEWHERE;
  }

  // Lane i gets the choice in the token's place i.
  __device__ Choice choose(int token) const {
    const Element* scores = router.scores + token * NUM_EXPERTS;
    const int expert = best_experts(token, PER_TOKEN);
    const float score = float(scores[expert]), top = __shfl_sync(ALL_LANES, score, 0);
    const float odds = lane >= PER_TOKEN ? 0 : NUM_GROUPS ? sigmoid(score) : __expf(score - top);
    float total = 1;
    if (router.renormalises) {
      total = over_lanes(odds) + LEAST_TOTAL;
    } else if (!NUM_GROUPS) {
      float of_lane = 0;
#pragma unroll
      for (int i = 0; i < TURNS; i++) of_lane += holds(i) ? __expf(float(scores[held(i)]) - top) : 0;
      total = over_lanes(of_lane);
    }
    if (HAS_SHARED && lane == PER_TOKEN)
      return {router.shared_shares ? float(router.shared_shares[token]) : 1, OWN_EXPERTS};
    return {odds / total * router.scale * (router.share_scales ? float(router.share_scales[expert]) : 1), own(expert)};
  }

 private:
  // A score has 16 bits, so a key has room for its expert, and no two are equal.
  __device__ int best_by_score(const Element (&scores)[TURNS], int places) const {
    u32 keys[TURNS], last = 0;
#pragma unroll
    for (int i = 0; i < TURNS; i++) {
      const u32 bits = u32(*reinterpret_cast<const unsigned short*>(&scores[i])) << 16;
      keys[i] = holds(i) ? key_of(__uint_as_float(bits)) | 0xffff - held(i) : 0;
    }
    int expert = 0;
    for (int place = 0; place < places; place++) {
      u32 nearest = 0;  // The difference wraps around, so it is largest for the key just below the last.
#pragma unroll
      for (int i = 0; i < TURNS; i++) nearest = max(nearest, keys[i] - last);
      last += __reduce_max_sync(ALL_LANES, nearest);
      if (lane == place) expert = 0xffff - (last & 0xffff);
    }
    return expert;
  }

  __device__ int best_by_sigmoid(const Element (&scores)[TURNS], int places) const {
    u32 keys[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; i++) keys[i] = holds(i) ? key_of(sigmoid(float(scores[i])) + biases[i]) : 0;
    if (GROUPS_PER_TOKEN < NUM_GROUPS) keep_best_groups(keys);
    int expert = 0;
    for (int place = 0; place < places; place++) {
      u32 key = 0;
      int holder = 0;
#pragma unroll
      for (int i = 0; i < TURNS; i++)
        if (keys[i] > key) key = keys[i], holder = held(i);
      const int best = __reduce_min_sync(ALL_LANES, key == __reduce_max_sync(ALL_LANES, key) ? holder : NUM_EXPERTS);
#pragma unroll
      for (int i = 0; i < TURNS; i++)
        if (held(i) == best) keys[i] = 0;
      if (lane == place) expert = best;
    }
    return expert;
  }

  // A group is worth the sum of its best two. Lane i ranks group i.
  __device__ void keep_best_groups(u32 (&keys)[TURNS]) const {
    constexpr int SIZE = NUM_EXPERTS / (NUM_GROUPS ? NUM_GROUPS : 1);
    u32 worths[NUM_GROUPS ? NUM_GROUPS : 1], own_worth = 0;
#pragma unroll
    for (int group = 0; group < NUM_GROUPS; group++) {
      u32 first = 0, second = 0;
#pragma unroll
      for (int i = group * SIZE / 32; i <= ((group + 1) * SIZE - 1) / 32; i++) {
        const u32 key = held(i) / SIZE == group ? keys[i] : 0;
        second = max(second, min(first, key)), first = max(first, key);
      }
      const u32 best = __reduce_max_sync(ALL_LANES, first);
      const bool has_best = lane == __ffs(__ballot_sync(ALL_LANES, first == best)) - 1;
      const u32 next = __reduce_max_sync(ALL_LANES, has_best ? second : first);
      worths[group] = key_of(number_of(best) + (SIZE > 1 ? number_of(next) : 0));
      if (lane == group) own_worth = worths[group];
    }
    int rank = 0;
#pragma unroll
    for (int group = 0; group < NUM_GROUPS; group++)
      rank += worths[group] > own_worth || worths[group] == own_worth && group < lane;
    const u32 kept = __ballot_sync(ALL_LANES, rank < GROUPS_PER_TOKEN);
#pragma unroll
    for (int i = 0; i < TURNS; i++)
      if (!holds(i) || !(kept >> held(i) / SIZE & 1)) keys[i] = 0;
  }
};
