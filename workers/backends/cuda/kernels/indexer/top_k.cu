// Lists the positions that a token attends to, in rising order and then -1: those of its best keys, and those after its
// last whole key. Of equal scores the first wins. One block takes each token.
//
// A radix select finds the lowest score that is chosen, in three passes over the scores. A fourth pass lists the keys.
#include "indexer/indexer.cuh"

constexpr int THREADS = 1024, BINS = 2 * THREADS;

// Returns the sum of the values of the threads before this one, and that of all.
__device__ inline uint2 scan(u32 value) {
  __shared__ u32 of_warp[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane >= distance) through += earlier;
  }
  __syncthreads();
  if (lane == 31) of_warp[warp] = through;
  __syncthreads();
  const u32 each = of_warp[lane];
  return {__reduce_add_sync(ALL_LANES, lane < warp ? each : 0) + through - value, __reduce_add_sync(ALL_LANES, each)};
}

// Reads four scores as integers in the same order, so that even NaN has a rank. The row is padded to a multiple of four.
__device__ inline void read_ranks(u32 (&ranks)[4], const float* row, int first, int count) {
  const uint4 bits = first < count ? load(row + first) : uint4{};
#pragma unroll
  for (int i = 0; i < 4; i++) ranks[i] = word_of(bits, i) ^ (int(word_of(bits, i)) >> 31 | 1u << 31);
}

// The lowest rank that is chosen, and how many of the keys with that rank are.
struct Threshold {
  u32 rank, quota;
};

__device__ inline Threshold find_threshold(const float* row, int count, u32 wanted) {
  __shared__ u32 histogram[BINS];
  __shared__ Threshold found;
  Threshold known{0, wanted};
  u32 known_bits = 0;
#pragma unroll
  for (int pass = 0; pass < 3; pass++) {
    const int shift = max(0, 21 - 11 * pass);
    histogram[threadIdx.x] = histogram[threadIdx.x + THREADS] = 0;
    __syncthreads();
#pragma unroll 2
    for (int first = 4 * threadIdx.x; first < count; first += 4 * THREADS) {
      u32 ranks[4];
      read_ranks(ranks, row, first, count);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (first + i < count && (ranks[i] & known_bits) == known.rank) atomicAdd(&histogram[(ranks[i] >> shift) % BINS], 1);
    }
    __syncthreads();
    const u32 bin = BINS - 1 - 2 * threadIdx.x, upper = histogram[bin], lower = histogram[bin - 1], above = scan(upper + lower).x;
    if (above < known.quota && known.quota <= above + upper + lower) {
      const bool is_lower = above + upper < known.quota;
      found = {known.rank | (bin - is_lower) << shift, known.quota - above - is_lower * upper};
    }
    __syncthreads();
    known = found, known_bits = ~0u << shift;
  }
  return known;
}

// `scores` is [tokens from `first_row`][max_keys], and `selected` is [tokens][width].
extern "C" __global__ void __launch_bounds__(THREADS)
top_k(int* selected, int width, int wanted, const float* scores, int first_row, int max_keys, const Counts* counts,
      const Token* tokens) {
  const int token = first_row + blockIdx.x;
  if (leaves_early(token < counts->tokens)) return;
  const int position = tokens[token].position, count = keys_seen_from(position);
  int* list = selected + u64(token) * width;
  await_previous_kernel();

  // Within the budget, this lists every position.
  const int num_chosen = count > wanted ? wanted * KEY_TOKENS : 0, first_unscored = count > wanted ? count * KEY_TOKENS : 0;
  for (int i = threadIdx.x; num_chosen + i < width; i += THREADS) list[num_chosen + i] = first_unscored + i <= position ? first_unscored + i : -1;
  if (count <= wanted) return;

  const float* row = scores + u64(blockIdx.x) * max_keys;
  const Threshold threshold = find_threshold(row, count, wanted);
  u32 higher_so_far = 0, equal_so_far = 0, ranks[4], next[4];
  read_ranks(next, row, 4 * threadIdx.x, count);
  for (int first = 4 * threadIdx.x; first - 4 * threadIdx.x < count; first += 4 * THREADS) {
    u32 own = 0;  // The higher ones are counted in its low half, and the equal ones in its high half.
#pragma unroll
    for (int i = 0; i < 4; i++) {
      ranks[i] = next[i];
      if (first + i < count) own += (ranks[i] > threshold.rank) + ((ranks[i] == threshold.rank) << 16);
    }
    read_ranks(next, row, first + 4 * THREADS, count);
    const uint2 sums = scan(own);
    u32 higher = higher_so_far + sums.x % 65536, equal = equal_so_far + sums.x / 65536;
    higher_so_far += sums.y % 65536, equal_so_far += sums.y / 65536;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool is_higher = ranks[i] > threshold.rank, is_equal = ranks[i] == threshold.rank;
      if (first + i < count && (is_higher || (is_equal && equal < threshold.quota))) {
#pragma unroll
        for (int j = 0; j < KEY_TOKENS; j++) list[(higher + min(equal, threshold.quota)) * KEY_TOKENS + j] = (first + i) * KEY_TOKENS + j;
      }
      higher += is_higher, equal += is_equal;
    }
  }
}
EXPORT(top_k, THREADS, 0)
