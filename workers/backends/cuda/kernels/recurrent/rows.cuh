// What decode.cu and verify.cu share. A block has one head's matrix in registers: eight lanes share a row, and a thread
// has a part of four rows. The first threads convolve four channels each, of the query, the key and then the value.
#pragma once
#include "common/tiles.cuh"
#include "recurrent/guesses.cuh"

constexpr int ROW_LANES = 8, ROWS = 4, VECTORS = KEY_VECTORS / ROW_LANES, THREADS = VALUE_SIZE / ROWS * ROW_LANES, WARPS = THREADS / 32;
constexpr int KEY_THREADS = 2 * KEY_VECTORS, VALUE_LANES = VALUE_SIZE / 4;
constexpr int PROJECTED_VECTORS = PROJECTED_WIDTH / VECTOR;
enum Factor { QUERY, KEY };

// What a guess adds to the head's matrix, once it has been accepted.
struct Guess {
  float4 key[KEY_VECTORS], updates[VALUE_LANES], decay;
};

__device__ inline void start_copy(void* to, const void* from, bool is_valid = true) { copy_async(__cvta_generic_to_shared(to), from, is_valid); }
__device__ inline void start_half_copy(void* to, const void* from) { copy_half_async(__cvta_generic_to_shared(to), from, true); }

// The whole block does this.
__device__ inline void start_fetching(Guess* to, const StoredGuesses& from, int count) {
  const int key_vector = threadIdx.x - KEY_VECTORS, value_lane = threadIdx.x - KEY_THREADS;
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    if (u32(key_vector) < KEY_VECTORS) start_copy(&to[i].key[key_vector], from.key(i, 4 * key_vector));
    if (u32(value_lane) < VALUE_LANES) start_copy(&to[i].updates[value_lane], from.updates(i, 4 * value_lane));
    if (threadIdx.x == THREADS - 1) start_copy(&to[i].decay, from.decay(i));
  }
}

__device__ inline float dot(const uint4& a, const uint4& b) {
  return dot(unpack(uint2{a.x, a.y}), unpack(uint2{b.x, b.y}), dot(unpack(uint2{a.z, a.w}), unpack(uint2{b.z, b.w})));
}

// Visits the thread's vectors of a row of PROJECTED_WIDTH. It reads only those that it has fetched itself.
template <class Visit>
__device__ inline void visit_projected(Visit visit) {
#pragma unroll
  for (int done = 0; done < PROJECTED_VECTORS; done += THREADS)
    if (const int v = done + threadIdx.x; v < PROJECTED_VECTORS) visit(v);
}

__device__ inline int own_vector(int v) { return v * ROW_LANES + threadIdx.x % ROW_LANES; }

// A thread's part of a head's stored matrix.
struct Rows {
  float4 cells[ROWS][VECTORS];

  __device__ static int row(int r) { return (threadIdx.x / 32 * ROWS + r) * (32 / ROW_LANES) + threadIdx.x % 32 / ROW_LANES; }

  template <class Visit>
  __device__ void visit(const State& state, int head, Visit visit_cell) {
    const u32 first = opaque(head % GROUP_HEADS * MATRIX + row(0) * KEY_SIZE + 4 * own_vector(0));
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i / VECTORS, v = i % VECTORS;
      visit_cell(cells[r][v], state.at<float4>(first + r * (32 / ROW_LANES) * KEY_SIZE + 4 * v * ROW_LANES));
    }
  }
};

__device__ inline float4 norm_and_gate(const float4& output, const float4& scale, const float4& gate, float eps) {
  const float inverse = rsqrtf(sum_over<VALUE_LANES>(dot(output, output), ALL_LANES >> 32 - VALUE_LANES) / VALUE_SIZE + eps);
  return output * inverse * scale * activate(gate);
}
