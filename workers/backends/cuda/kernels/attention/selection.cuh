// What each token of a step attends to in sparse attention.
#pragma once
#include "common/common.cuh"

struct Selection {
  const int* positions;  // As an indexer lists them: in rising order, and then -1.
  u32* marks;            // The same as bits, up to the token's own position. Tokens deep in a context have none.
  int positions_per_token, words_per_token;

  __device__ const int* positions_of(int token) const { return positions + u64(token) * positions_per_token; }
  __device__ u32* marks_of(int token) const { return marks + u64(token) * words_per_token; }
};
