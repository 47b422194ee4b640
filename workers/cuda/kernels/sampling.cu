// Picks one token per row of logits: penalties, temperature, top_k, top_p, min_p, then a draw. One block per row.
//
// Logits are [tensor-parallel rank][row][VOCAB_STRIDE], as an all-gather leaves them. Nothing is sorted. A token's
// depth is how far its log-probability lies below the best, and each filter is a limit on depth, found with two
// histograms of 2,048 bins. Sums are of integers or in a fixed order, so that every rank picks the same token.
#include "common.cuh"

constexpr int THREADS = 1024, BINS = 2048, NON_FINITE = -2;
constexpr u32 MAX_COUNT = 0x7fff;  // The bit above it marks tokens of the prompt.
constexpr int COUNTS_WIDTH = (VOCAB + VECTOR - 1) / VECTOR * VECTOR;
constexpr u32 TOO_DEEP = BINS * BINS;  // A depth of 32: such a token is 1e-14 as likely as the best.
constexpr float STEPS_PER_UNIT = TOO_DEEP / 32.f;

struct Sampling {
  u64 seed;
  float temperature;  // 0 for greedy.
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, has_penalties;
};

struct Row {
  const Element* logits;
  u64 rank_stride;
  const unsigned short* counts;
  Sampling sampling;

  // Calls visit(id, penalised logit) for this thread's share of the vocabulary, in rising order of id.
  template <class Visit>
  __device__ void scan(Visit visit) const {
#pragma unroll 2
    for (int first = threadIdx.x * VECTOR; first < VOCAB; first += THREADS * VECTOR) {
      float scores[VECTOR];
      unpack(load(logits + first / VOCAB_STRIDE * rank_stride + first % VOCAB_STRIDE), scores);
      if (sampling.has_penalties) penalise(first, scores);
#pragma unroll
      for (int i = 0; i < VECTOR; i++)
        if (VOCAB % VECTOR == 0 || first + i < VOCAB) visit(first + i, scores[i]);
    }
  }

  __device__ void penalise(int first, float (&scores)[VECTOR]) const {
    const uint4 vector = load(counts + first);
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const u32 seen = words[i / 2] >> i % 2 * 16 & 0xffff, generated = seen & MAX_COUNT;
      if (!seen) continue;
      float& score = scores[i];
      score = score > 0 ? score / sampling.repetition_penalty : score * sampling.repetition_penalty;
      score -= sampling.frequency_penalty * generated + (generated ? sampling.presence_penalty : 0);
    }
  }
};

template <class T, class Join>
__device__ T reduce_block(T value, Join join) {
  __shared__ T of_warp[THREADS / 32];
  for (int step = 16; step; step /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, step));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[threadIdx.x % 32];
  for (int step = 16; step; step /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// The highest score, and the lowest id that has it.
struct Best {
  float score = MINUS_INFINITY;
  int id = 0;

  __device__ void offer(int other_id, float other_score) {
    if (other_score > score) score = other_score, id = other_id;
  }

  __device__ void join_block() {
    const float top = reduce_block(score, [](float a, float b) { return fmaxf(a, b); });
    id = reduce_block(score == top ? id : VOCAB, [](int a, int b) { return min(a, b); });
    score = top;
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

__device__ int draw(const Depths& depths, int position) {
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
    const float uniform = fminf((u32(mix(key + id * GOLDEN) >> 32) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    winner.offer(id, -depth - __logf(-log1pf(-uniform)));
  });
  winner.join_block();
  return winner.id;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample(int* sampled_ids, int* last_sampled, const Element* logits, const Counts* counts, const SampledRow* rows,
       const Sampling* samplings, unsigned short* token_counts) {
  if (blockIdx.x >= counts->sampled_rows) return;
  const SampledRow place = rows[blockIdx.x];
  unsigned short* own_counts = token_counts + u64(place.slot) * COUNTS_WIDTH;
  const Row row{logits + u64(blockIdx.x) * VOCAB_STRIDE, u64(gridDim.x) * VOCAB_STRIDE, own_counts, samplings[place.slot]};

  Best best;
  bool is_finite = true;
  row.scan([&](int id, float score) { best.offer(id, score), is_finite &= isfinite(score); });
  best.join_block();
  int id = best.id;
  if (!__syncthreads_and(is_finite)) id = NON_FINITE;
  else if (row.sampling.temperature > 0) id = draw({row, best.score}, place.position);

  if (threadIdx.x == 0) {
    sampled_ids[blockIdx.x] = last_sampled[place.slot] = id;
    if (row.sampling.has_penalties && id >= 0 && (own_counts[id] & MAX_COUNT) < MAX_COUNT) own_counts[id]++;
  }
}
