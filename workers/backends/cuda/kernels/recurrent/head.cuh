// What a block of decode.cu keeps of one head, in registers and in shared memory, and what a token does to that.
#pragma once
#include "common/tiles.cuh"
#include "recurrent/guesses.cuh"

constexpr int ROW_LANES = 8, ROWS = 4, VECTORS = KEY_VECTORS / ROW_LANES, THREADS = VALUE_SIZE / ROWS * ROW_LANES, WARPS = THREADS / 32;
constexpr int KEY_THREADS = 2 * KEY_VECTORS, VALUE_LANES = VALUE_SIZE / 4;
constexpr int PROJECTED_VECTORS = PROJECTED_WIDTH / VECTOR, RATE_PARTS = PROJECTED_WIDTH ? WARPS : 1;
constexpr int NUM_PIECES = (STATE_SIZE + PIECE - 1) / PIECE;
constexpr int RING = 3;  // Entries are fetched two turns ahead. Tables are one ahead, and slow warps still read the last.
enum Factor { QUERY, KEY };

// What a guess adds to the head's matrix, once it has been accepted.
struct Guess {
  float4 key[KEY_VECTORS], updates[VALUE_LANES], decay;
};

struct Shared {
  float4 factors[2][KEY_VECTORS];
  float4 products[2][VALUE_LANES];  // Each factor times the stored matrix.
  float4 overlaps[2];               // Each factor times the deferred keys, and last times the token's own.
  float4 updates[VALUE_LANES];      // Those of a token that is not deferred.
  float2 rate_parts[WARPS];         // They add up to the beta and the step.
  Deferred deferred;
  uint2 norm_scale[VALUE_LANES];
  Convolution convolutions[KEY_THREADS + VALUE_LANES];  // The registers have no room for these.
  RateReader rate_reader;
  RecurrentEntry entries[RING];
  int tables[RING][NUM_PIECES];
  uint4 to_rates[2][PROJECTED_VECTORS + 1], projected[PROJECTED_VECTORS + 1];
  int true_starts[RING];
  Guess accepted[MAX_GUESSES ? MAX_GUESSES : 1];
};

extern __shared__ Shared shared[];

__device__ inline void start_copy(void* to, const void* from, bool is_valid = true) { copy_async(__cvta_generic_to_shared(to), from, is_valid); }

// The whole block does this.
template <class Ints>
__device__ inline void start_copying_ints(Ints& to, const void* from) {
#pragma unroll 1
  for (u32 at = 4 * threadIdx.x; at < sizeof(Ints); at += 4 * THREADS)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(u32(__cvta_generic_to_shared(&to)) + at), "l"(static_cast<const char*>(from) + at));
}

// Visits the thread's vectors of a row of PROJECTED_WIDTH. It reads only those that it has fetched itself.
template <class Visit>
__device__ inline void visit_projected(Visit visit) {
#pragma unroll
  for (int done = 0; done < PROJECTED_VECTORS; done += THREADS)
    if (const int v = done + threadIdx.x; v < PROJECTED_VECTORS) visit(v);
}

// Returns the warp's part of the beta and the step.
__device__ inline float2 project_rates() {
  float sums[2] = {};
  visit_projected([&](int v) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint4 x = shared->projected[v], w = shared->to_rates[i][v];
      sums[i] += dot(unpack(uint2{x.x, x.y}), unpack(uint2{w.x, w.y}), dot(unpack(uint2{x.z, x.w}), unpack(uint2{w.z, w.w})));
    }
  });
  return {sum_over<32>(sums[0]), sum_over<32>(sums[1])};
}

__device__ inline float2 raw_rates() {
  float2 sum = {};
#pragma unroll
  for (int i = 0; i < RATE_PARTS; i++) sum.x += shared->rate_parts[i].x, sum.y += shared->rate_parts[i].y;
  return sum;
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

  // In summing up, a lane gives away half of its sums at each step, and ends with one of the eight.
  __device__ void find_products() const {
    float sums[2 * ROWS] = {};
#pragma unroll
    for (int i = 0; i < (1 + IS_DELTA) * VECTORS * ROWS; i++) {
      const int r = i % ROWS, v = i / ROWS % VECTORS, factor = i / (ROWS * VECTORS);
      sums[factor * ROWS + r] = dot(cells[r][v], shared->factors[factor][own_vector(v)], sums[factor * ROWS + r]);
    }
#pragma unroll
    for (int half = ROW_LANES / 2; half; half /= 2) {
      const bool keeps_upper = threadIdx.x & half;
#pragma unroll
      for (int i = 0; i < half; i++)
        sums[i] = (keeps_upper ? sums[half + i] : sums[i]) + __shfl_xor_sync(ALL_LANES, keeps_upper ? sums[i] : sums[half + i], half);
    }
    (&shared->products[threadIdx.x / ROWS % 2]->x)[row(threadIdx.x % ROWS)] = sums[0];
  }

  // Takes in the deferred tokens and the one after them.
  __device__ void catch_up() {
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const float4 of_row = shared->deferred.rows[row(r)];
      const float update = (&shared->updates->x)[row(r)];
#pragma unroll
      for (int v = 0; v < VECTORS; v++) {
        cells[r][v] = cells[r][v] * of_row.w + shared->factors[KEY][own_vector(v)] * update;
#pragma unroll
        for (int token = 0; token < MAX_DEFERRED; token++)
          cells[r][v] = cells[r][v] + shared->deferred.keys[token][own_vector(v)] * update_of(of_row, token);
      }
      __syncwarp();  // This keeps the compiler from holding every key in registers.
    }
  }
};

// One warp does this, with eight lanes for each key.
__device__ inline void find_overlaps(int count) {
  const int token = threadIdx.x % 32 / ROW_LANES;
  const float4* key = token < MAX_DEFERRED ? shared->deferred.keys[token] : shared->factors[KEY];
#pragma unroll
  for (int factor = 0; factor < 1 + IS_DELTA; factor++) {
    float sum = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) sum = dot(key[own_vector(v)], shared->factors[factor][own_vector(v)], sum);
    sum = sum_over<ROW_LANES>(sum);
    if (threadIdx.x % ROW_LANES == 0) (&shared->overlaps[factor].x)[token] = token < count || token == MAX_DEFERRED ? sum : 0;
  }
}

__device__ inline float4 with_update(const float4& row, int count, float update) {
  return {count == 0 ? update : row.x, count == 1 ? update : row.y, count == 2 ? update : row.z, row.w};
}

// Adds a token to the `count` deferred ones in the lane's four rows, and returns the outputs of those rows.
__device__ inline float4 advance_rows(int lane, int count, const float4& value, const Rates& rates) {
  const float decay = fast_exp2(rates.log_decay);
  float outputs[4], updates[4];
#pragma unroll
  for (int r = 0; r < 4; r++) {
    float4& stored = shared->deferred.rows[4 * lane + r];
    const float4 row = (count ? stored : unchanged_row()) * decay;
    auto times = [&](Factor factor) {
      const float4 overlaps = shared->overlaps[factor];
      return dot(row, {overlaps.x, overlaps.y, overlaps.z, (&shared->products[factor][lane].x)[r]});
    };
    const float update = updates[r] = rates.rate * ((&value.x)[r] - (IS_DELTA ? times(KEY) : 0));
    outputs[r] = times(QUERY) + update * shared->overlaps[QUERY].w;
    stored = with_update(row, count, update);
  }
  shared->updates[lane] = {updates[0], updates[1], updates[2], updates[3]};
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
}

// Does the same for an accepted guess, whose updates are known and whose outputs have been given.
__device__ inline void advance_rows(int lane, int count, const Guess& guess) {
#pragma unroll
  for (int r = 0; r < 4; r++) {
    float4& stored = shared->deferred.rows[4 * lane + r];
    stored = with_update((count ? stored : unchanged_row()) * guess.decay.x, count, (&guess.updates[lane].x)[r]);
  }
  shared->updates[lane] = guess.updates[lane];
}

__device__ inline float4 norm_and_gate(const float4& output, const float4& scale, const float4& gate, float eps) {
  const float inverse = rsqrtf(sum_over<VALUE_LANES>(dot(output, output), ALL_LANES >> 32 - VALUE_LANES) / VALUE_SIZE + eps);
  return output * inverse * scale * activate(gate);
}
