// Steps through an entry's tokens one by one, in float32: convolution, rates, the update and the output.
//
// A block takes one head of entry after entry. It reads the head's matrix once and keeps it in registers. Eight lanes
// share a row, and a thread has a part of four rows. The first threads also convolve four channels each: those of the
// query and the key, and then those of the value. These last also finish the output. An entry of one token seldom writes
// the matrix back: see deferred.cuh.
//
// The heads of a group share the tail of their query and key, so the last of them to have read it writes it.
#include "common/tiles.cuh"
#include "recurrent/deferred.cuh"

constexpr int ROW_LANES = 8, ROWS = 4, VECTORS = KEY_VECTORS / ROW_LANES, THREADS = VALUE_SIZE / ROWS * ROW_LANES;
constexpr int KEY_THREADS = 2 * KEY_VECTORS, VALUE_LANES = VALUE_SIZE / 4;

struct TokenInputs {
  float4 query_and_key[KEY_THREADS];
  float value[VALUE_SIZE], decay, rate;

  __device__ float4 query(int vector) const { return query_and_key[vector]; }
  __device__ float4 key(int vector) const { return query_and_key[KEY_VECTORS + vector]; }
};

struct TokenResults {
  float4 outputs[VALUE_LANES];
  float updates[VALUE_SIZE];
};

// A thread's part of a head's matrix.
struct Rows {
  float4 cells[ROWS][VECTORS];

  __device__ static int row(int r) { return (threadIdx.x / 32 * ROWS + r) * (32 / ROW_LANES) + threadIdx.x % 32 / ROW_LANES; }
  __device__ static int vector(int v) { return v * ROW_LANES + threadIdx.x % ROW_LANES; }

  template <class Visit>
  __device__ void visit(const State& state, int head, Visit visit_cell) {
    // The empty statement keeps the compiler from holding every address in registers between the read and the write.
    u32 first = head % GROUP_HEADS * MATRIX + row(0) * KEY_SIZE + 4 * vector(0);
    asm volatile("" : "+r"(first));
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i / VECTORS, v = i % VECTORS;
      visit_cell(cells[r][v], state.at<float4>(first + r * (32 / ROW_LANES) * KEY_SIZE + 4 * v * ROW_LANES));
    }
  }

  __device__ void catch_up(const Deferred& deferred, int num_tokens) {
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) cells[i % ROWS][i / ROWS] = cells[i % ROWS][i / ROWS] * deferred.rows[row(i % ROWS)].w;
#pragma unroll 1
    for (int token = 0; token < num_tokens; token++) {
#pragma unroll
      for (int i = 0; i < ROWS * VECTORS; i++) {
        const int r = i % ROWS, v = i / ROWS;
        cells[r][v] = cells[r][v] + deferred.keys[token][vector(v)] * (&deferred.rows[row(r)].x)[token];
      }
    }
  }

  __device__ void advance(const TokenInputs& token, TokenResults& results) {
    float recalled[ROWS] = {}, updates[ROWS], read[ROWS] = {};
#pragma unroll
    for (int i = 0; IS_DELTA && i < ROWS * VECTORS; i++)
      recalled[i % ROWS] = dot(cells[i % ROWS][i / ROWS], token.key(vector(i / ROWS)), recalled[i % ROWS]);
#pragma unroll
    for (int r = 0; r < ROWS; r++)
      updates[r] = token.rate * (token.value[row(r)] - (IS_DELTA ? token.decay * sum_over<ROW_LANES>(recalled[r]) : 0));
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i % ROWS, v = i / ROWS;
      cells[r][v] = cells[r][v] * token.decay + token.key(vector(v)) * updates[r];
      read[r] = dot(cells[r][v], token.query(vector(v)), read[r]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) read[r] = sum_over<ROW_LANES>(read[r]);
#pragma unroll
    for (int r = 0; r < ROWS; r++)
      if (threadIdx.x % ROW_LANES == 0) (&results.outputs->x)[row(r)] = read[r], results.updates[row(r)] = updates[r];
  }
};

__device__ inline void start_fetching(Deferred& to, const StoredDeferred& from, int num_tokens) {
  for (int index = threadIdx.x; index < VALUE_SIZE + num_tokens * KEY_VECTORS; index += THREADS)
    copy_async(__cvta_generic_to_shared(&to) + index * sizeof(float4), from.vector(index), true);
}

// Stores a token after the `earlier` ones, of which there are `count`.
__device__ inline void defer(const StoredDeferred& to, const Deferred& earlier, int count, const TokenInputs& token, const TokenResults& results) {
  if (threadIdx.x < VALUE_SIZE) {
    const float4 row = (count ? earlier.rows[threadIdx.x] : unchanged_row()) * token.decay;
    const float own = results.updates[threadIdx.x];
    *to.vector(threadIdx.x) = {count == 0 ? own : row.x, count == 1 ? own : row.y, count == 2 ? own : row.z, row.w};
  } else if (const int vector = threadIdx.x - VALUE_SIZE; vector < KEY_VECTORS) {
    *to.key<float4>(count, 4 * vector) = token.key(vector);
  }
}

__device__ inline float4 norm_and_gate(const float4& output, const float4& scale, const float4& gate, float eps) {
  const float inverse = rsqrtf(sum_over<VALUE_LANES>(dot(output, output), ALL_LANES >> 32 - VALUE_LANES) / VALUE_SIZE + eps);
  return output * inverse * scale * activate(gate);
}

// If it `follows_scan`, it runs beside that kernel, which lets it start only once the inputs are complete.
// gated_norm.cu then finishes the outputs, as it always does in Mamba2, whose norm spans several heads.
// The states are read ahead of the wait, since only an earlier step can have written them.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
recurrent_decode(const Layer layer, u32* arrivals, int follows_scan) {
  __shared__ TokenInputs token;
  __shared__ TokenResults results;
  __shared__ Deferred deferred;
  __shared__ Convolution convolutions[KEY_THREADS + VALUE_LANES];  // The registers have no room for them.
  const int first = layer.counts->runs + blockIdx.y, num_entries = layer.counts->entries;
  if (leaves_early(first < num_entries)) return;

  const int head = blockIdx.x, group = head / GROUP_HEADS, value_lane = threadIdx.x % VALUE_LANES;
  const bool convolves = threadIdx.x < KEY_THREADS + VALUE_LANES, has_key = threadIdx.x < KEY_THREADS, has_value = convolves && !has_key;
  const bool has_rates = threadIdx.x == THREADS - 1, finishes = IS_DELTA && !follows_scan;
  const int output_column = head * VALUE_SIZE + 4 * value_lane;
  Convolution& convolution = convolutions[convolves ? threadIdx.x : 0];
  if (convolves) convolution = {layer, group, int(4 * threadIdx.x) + (has_key ? 0 : head % GROUP_HEADS * VALUE_SIZE)};
  const RateReader rate_reader(layer, head);
  const uint2 norm_scale = IS_DELTA ? load_four(layer.norm_scale + 4 * value_lane) : uint2{};
  const float skip = IS_DELTA ? 0.f : float(layer.skip[head]);

  for (int index = first; index < num_entries; index += gridDim.y) {
    const Entry entry = layer.entries[index];
    const State state(layer.states, entry.slot, group);
    const StoredDeferred stored(state, head);
    const int num_earlier = num_deferred(entry.start);
    if (num_earlier) start_fetching(deferred, stored, num_earlier);
    Rows rows = {};
    if (entry.start) rows.visit(state, head, [](float4& cell, const float4* place) { cell = __ldcs(place); });
    if (convolves) convolution.read_tail(state, entry);
    if (num_earlier) await_copies(), rows.catch_up(deferred, num_earlier);
    if (!follows_scan) await_previous_kernel();

    uint2 input = {}, gate = {};
    Pair fetched_rates = {};
    auto fetch = [&](int row) {
      if (convolves) input = load_four(layer.input(row) + convolution.column);
      if (has_rates) fetched_rates = rate_reader.fetch(layer, row);
    };
    fetch(entry.first_row);
    u32 earlier_heads = 0;
    for (int row = entry.first_row, end = row + entry.length; row < end; row++) {
      if (has_value && finishes) gate = load_four(layer.input(row) + GATES_AT + output_column);
      float4* own_value = reinterpret_cast<float4*>(token.value) + value_lane;
      if (has_key) token.query_and_key[threadIdx.x] = convolution.advance_key(unpack(input));
      if (has_value) *own_value = convolution.advance(unpack(input));
      if (has_rates) {
        const Rates rates = rate_reader.convert(fetched_rates);
        token.decay = fast_exp2(rates.log_decay), token.rate = rates.rate;
      }
      if (row + 1 < end) fetch(row + 1);
      __syncthreads();
      if (row == entry.first_row && threadIdx.x == 0) earlier_heads = atomicInc(&arrivals[index * GROUPS + group], GROUP_HEADS - 1);
      rows.advance(token, results);
      __syncthreads();
      if (has_value) {
        float4 output = IS_DELTA ? results.outputs[value_lane] : results.outputs[value_lane] + *own_value * skip;
        if (finishes) output = norm_and_gate(output, unpack(norm_scale), unpack(gate), layer.eps);
        *reinterpret_cast<uint2*>(layer.output + u64(row) * OUTPUT_WIDTH + output_column) = pack(output);
      }
    }

    if (entry.start && entry.length == 1 && num_earlier < MAX_DEFERRED) {
      defer(stored, deferred, num_earlier, token, results);
    } else {
      rows.visit(state, head, [](float4& cell, float4* place) { __stcs(place, cell); });
      if (num_deferred(entry.start + entry.length)) stored.clear(0, VALUE_SIZE, num_earlier);
    }
    const bool is_last = __syncthreads_or(threadIdx.x == 0 && earlier_heads == GROUP_HEADS - 1);
#pragma unroll
    for (int i = 0; i < TAIL; i++)
      if (has_value || has_key && is_last) *convolution.stored_tail(state, i) = convolution.tail[i];
  }
  if (follows_scan && blockIdx.x + blockIdx.y == 0) await_previous_kernel();
}
EXPORT(recurrent_decode, THREADS, 0)
