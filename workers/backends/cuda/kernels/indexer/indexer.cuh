// What the indexer's kernels share. The compiler defines BLOCK_SIZE, the indexer's NUM_HEADS, HEAD_SIZE and ROPE_SIZE,
// KEY_TOKENS, which is how many tokens are scored and chosen as one, and AVERAGES_KEYS.
//
// If it averages keys, the cache holds each token's key as it came. What is scored is then the mean of KEY_TOKENS of
// them, normed and rotated as the first, and all heads weigh the same. Otherwise keys are rotated as they are cached.
#pragma once
#include "latent/pages.cuh"
#include "latent/turn.cuh"

// How many whole keys a token sees.
__device__ inline int keys_seen_from(int position) { return (position + 1) / KEY_TOKENS; }

// With HAS_AXES a token has three positions, which follow from its request's runs as in workers/rope_runs.py.
struct RopeRuns {
  int count;
  struct {
    int start, base, columns;
  } runs[MAX_RUNS];
};

struct Axes {
  const RopeRuns* of_slots;
  const int* of_pairs;

  __device__ int3 positions(int slot, int position) const {
    if (!HAS_AXES) return {position, position, position};
    const RopeRuns& own = of_slots[slot];
    int low = 0;
    for (int high = own.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (own.runs[middle].start <= position ? low : high) = middle;
    }
    const auto [start, base, columns] = own.runs[low];
    const int ahead = position - start;
    if (!columns) return {base + ahead, base + ahead, base + ahead};
    return {base, base + ahead / columns, base + ahead % columns};
  }

  __device__ int pick(int3 positions, int pair) const {
    const int axis = HAS_AXES ? of_pairs[pair] : 0;
    return axis == 0 ? positions.x : axis == 1 ? positions.y : positions.z;
  }
};
