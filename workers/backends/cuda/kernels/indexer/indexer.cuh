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
