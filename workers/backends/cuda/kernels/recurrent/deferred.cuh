// Reading and writing the matrices is most of what decoding costs, so it writes them only after every fourth token. The
// tokens in between keep their keys and updates at the end of the state. With n = position % 4, a row of the matrix is
//
//   decay * (the stored row) + the sum over j < n of updates[j] * keys[j]
//
// Each row has a decay and updates of its own, so blocks that hold different rows of a head need not wait for each other.
#pragma once
#include "recurrent/recurrent.cuh"

constexpr int MAX_DEFERRED = 3, KEY_VECTORS = KEY_SIZE / 4;
constexpr int DEFERRED_AT = GROUP_HEADS * MATRIX + TAIL * CHANNELS, DEFERRED_SIZE = 4 * VALUE_SIZE + MAX_DEFERRED * KEY_SIZE;

struct Deferred {
  float4 rows[VALUE_SIZE];  // Each has its three updates, and then its decay.
  float4 keys[MAX_DEFERRED][KEY_VECTORS];
};

__device__ inline int num_deferred(int position) { return position % (MAX_DEFERRED + 1); }
__device__ inline float4 unchanged_row() { return {0, 0, 0, 1}; }
__device__ inline float update_of(const float4& row, int token) { return token == 0 ? row.x : token == 1 ? row.y : row.z; }

// One head's Deferred within a state.
struct StoredDeferred {
  const State& state;
  u32 first;

  __device__ StoredDeferred(const State& state, int head) : state(state), first(DEFERRED_AT + head % GROUP_HEADS * DEFERRED_SIZE) {}

  __device__ float4* row(int index) const { return state.at<float4>(opaque(first) + 4 * index); }

  template <class Floats>
  __device__ Floats* key(int token, int column) const { return state.at<Floats>(first + 4 * VALUE_SIZE + token * KEY_SIZE + column); }

  // A block of the scan does this once it has stored these rows whole. The keys that it read stay, as another block
  // may yet read them. The others become zeros, since an update of zero would not cancel a leftover NaN.
  __device__ void clear(int first_row, int num_rows, int num_read) const {
    if (threadIdx.x < num_rows) *row(first_row + threadIdx.x) = unchanged_row();
    if (const int token = num_read + threadIdx.x / KEY_VECTORS; token < MAX_DEFERRED) *key<float4>(token, threadIdx.x % KEY_VECTORS * 4) = {};
  }
};
