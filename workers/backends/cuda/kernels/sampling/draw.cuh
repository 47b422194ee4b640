// Draws a token from a row of logits: mask, bias, penalties, temperature, top_k, top_p, min_p, then the draw itself.
//
// One block per row, and nothing is sorted. A token's depth is how far its log-probability lies below the best, and
// each filter is a limit on depth, found with two histograms of 2,048 bins. Sums are of integers or in a fixed order,
// so that every rank picks the same token.
#pragma once
#include <cuda_fp16.h>

#include "sampling/logits.cuh"

constexpr int BINS = 2048;
constexpr u32 MAX_COUNT = 0x7fff;  // In a word of penalty state. The next bit marks the prompt; the high half is the bias.
constexpr int PENALTY_WIDTH = (VOCAB + VECTOR - 1) / VECTOR * VECTOR, MASK_BYTES = (VOCAB + 31) / 32 * 4;
constexpr u32 TOO_DEEP = BINS * BINS;  // A depth of 32: such a token is 1e-14 as likely as the best.
constexpr float STEPS_PER_UNIT = TOO_DEEP / 32.f;

struct Sampling {
  u64 seed;
  float temperature;  // 0 for greedy.
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k;
  int penalty_row;  // Counted from 1, so that 0 means none.

  __device__ u32* penalties_in(u32* state) const {
    return penalty_row ? state + u64(penalty_row - 1) * PENALTY_WIDTH : nullptr;
  }
};

// A token's word of penalty state, once the token has been drawn again.
__device__ inline u32 counted(u32 word) { return word + ((word & MAX_COUNT) < MAX_COUNT); }

struct Row {
  Logits logits;
  const u32* penalties;  // Null if the logits are not adjusted.
  const unsigned char* mask;
  Sampling sampling;
  const Token* guesses = nullptr;  // The penalties count these too, as if they had been drawn.
  int num_guesses = 0;

  // Calls visit(id, adjusted logit) for the allowed tokens.
  template <class Visit>
  __device__ void scan(Visit visit) const {
    logits.scan(
        [&](int first, float(&scores)[VECTOR]) {
          if (penalties) adjust(first, scores);
          return mask ? mask[first / 8] : 0xffu;
        },
        visit);
  }

  __device__ void adjust(int first, float (&scores)[VECTOR]) const {
    const uint4 a = load(penalties + first), b = load(penalties + first + 4);
    u32 own[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    for (int guess = 0; guess < num_guesses; guess++) {
      const int place = guesses[guess].id - first;
#pragma unroll
      for (int i = 0; i < VECTOR; i++) own[i] = i == place ? counted(own[i]) : own[i];
    }
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (!own[i]) continue;
      float& score = scores[i];
      score += __half2float(__ushort_as_half(own[i] >> 16));
      if (own[i] & 0xffff) score = score > 0 ? score / sampling.repetition_penalty : score * sampling.repetition_penalty;
      if (const u32 generated = own[i] & MAX_COUNT) score -= sampling.frequency_penalty * generated + sampling.presence_penalty;
    }
  }
};

// The first bin at which the running sum reaches `wanted`, and the sum before it; the last bin if it never does.
__device__ uint2 find_crossing(const u32* bins, u32 wanted) {
  __shared__ uint2 found;
  if (threadIdx.x < 32) {
    constexpr int SHARE = BINS / 32;
    const int lane = threadIdx.x;
    u32 own = 0;
    for (int i = 0; i < SHARE; i++) own += bins[lane * SHARE + (i + lane) % SHARE];
    u32 through = own;
    for (int step = 1; step < 32; step *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
      if (lane >= step) through += earlier;
    }
    if (lane == __ffs(__ballot_sync(ALL_LANES, through >= wanted || lane == 31)) - 1) {
      u32 bin = lane * SHARE, before = through - own;
      for (; bin < BINS - 1 && before + bins[bin] < wanted; bin++) before += bins[bin];
      found = {bin, before};
    }
  }
  __syncthreads();
  return found;
}

struct Depths {
  const Row& row;
  float top;

  // Calls visit(id, depth, depth in steps) for the tokens that are at most `limit` steps deep.
  template <class Visit>
  __device__ void scan(u32 limit, Visit visit) const {
    const float per_logit = 1 / row.sampling.temperature;
    row.scan([&](int id, float score) {
      const float depth = (top - score) * per_logit;
      const u32 steps = __float2uint_rz(depth * STEPS_PER_UNIT);
      if (steps <= limit) visit(id, depth, steps);
    });
  }

  // The smallest limit, within the present one, under which the tokens' weights add up to `wanted`.
  template <class Weigh>
  __device__ u32 tighten(u32 limit, u32 wanted, Weigh weigh) const {
    __shared__ u32 coarse[BINS], fine[BINS];
    __syncthreads();
    for (int i = threadIdx.x; i < BINS; i += THREADS) coarse[i] = fine[i] = 0;
    __syncthreads();
    scan(limit, [&](int, float depth, u32 steps) {
      if (const u32 weight = weigh(depth)) atomicAdd(&coarse[steps / BINS], weight);
    });
    __syncthreads();
    const uint2 crossing = find_crossing(coarse, wanted);
    scan(limit, [&](int, float depth, u32 steps) {
      if (steps / BINS == crossing.x) atomicAdd(&fine[steps % BINS], weigh(depth));
    });
    __syncthreads();
    return min(limit, crossing.x * BINS + find_crossing(fine, wanted - crossing.y).x);
  }
};

// The noise for column i of the logits is that of token id_of(i), so a draft with fewer tokens draws as the model does.
template <class IdOf>
__device__ int draw(const Depths& depths, int position, IdOf id_of) {
  const Sampling& sampling = depths.row.sampling;
  u32 limit = TOO_DEEP - 1;
  if (sampling.top_k > 0 && sampling.top_k < VOCAB) limit = depths.tighten(limit, sampling.top_k, [](float) { return 1u; });
  if (sampling.top_p < 1) {
    float total = 0;
    depths.scan(limit, [&](int, float depth, u32) { total += __expf(-depth); });
    const float whole = 1u << 31, scale = whole / reduce_block(total, [](float a, float b) { return a + b; });
    limit = depths.tighten(limit, max(1u, u32(sampling.top_p * whole)),
                           [&](float depth) { return __float2uint_rn(__expf(-depth) * scale); });
  }
  if (sampling.min_p > 0) limit = min(limit, __float2uint_rz(-logf(sampling.min_p) * STEPS_PER_UNIT));

  // The same exponential race as the NumPy sampler's.
  const u64 key = mix(mix(sampling.seed) + position * GOLDEN);
  Best winner;
  depths.scan(limit, [&](int id, float depth, u32) {
    const float uniform = fminf((u32(mix(key + id_of(id) * GOLDEN) >> 32) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    winner.offer(id, -depth - __logf(-log1pf(-uniform)));
  });
  winner.join_block();
  return winner.id;
}
