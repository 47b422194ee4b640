// Steps through an entry's tokens one by one, in float32: convolution, rates, the update and the output.
//
// A block takes one head of entry after entry. It reads the head's matrix once and keeps it in registers. Eight lanes
// share a row, and a thread has a part of four rows. The first threads also convolve four channels each: those of the
// query and the key, and then those of the value. These last also finish the output. An entry of one token seldom writes
// the matrix back: see deferred.cuh.
//
// The heads of a group share the tail of their query and key, so the last of them to have read it writes it.
//
// The compiler defines FOLLOWS_SCAN and PROJECTED_WIDTH. Unless that is 0, `layer.rates` has rows of that width, which
// a block multiplies by its head's two rows of `to_rates`. That saves a small step one launch in each layer.
#include "common/tiles.cuh"
#include "recurrent/deferred.cuh"

constexpr int ROW_LANES = 8, ROWS = 4, VECTORS = KEY_VECTORS / ROW_LANES, THREADS = VALUE_SIZE / ROWS * ROW_LANES;
constexpr int KEY_THREADS = 2 * KEY_VECTORS, VALUE_LANES = VALUE_SIZE / 4;
constexpr int PROJECTED_VECTORS = PROJECTED_WIDTH / VECTOR, RATE_PARTS = PROJECTED_WIDTH ? THREADS / 32 : 1;

struct TokenInputs {
  float4 query_and_key[KEY_THREADS];
  float value[VALUE_SIZE];
  float2 rate_parts[RATE_PARTS];  // They add up to the beta and the step.

  __device__ float2 raw_rates() const {
    float2 sum = rate_parts[0];
#pragma unroll
    for (int i = 1; i < RATE_PARTS; i++) sum.x += rate_parts[i].x, sum.y += rate_parts[i].y;
    return sum;
  }

  __device__ float4 query(int vector) const { return query_and_key[vector]; }
  __device__ float4 key(int vector) const { return query_and_key[KEY_VECTORS + vector]; }
};

struct TokenResults {
  float4 outputs[VALUE_LANES];
  float updates[VALUE_SIZE], decay;
};

// A head's rows of `to_rates`. Each thread reads only the vectors that it has fetched.
struct RateProjection {
  uint4 vectors[2][PROJECTED_VECTORS ? PROJECTED_VECTORS : 1];

  __device__ void start_fetching(const Element* to_rates, int head) {
    for (int v = threadIdx.x; v < PROJECTED_VECTORS; v += THREADS)
#pragma unroll
      for (int i = 0; i < 2; i++)
        copy_async(__cvta_generic_to_shared(&vectors[i][v]), to_rates + (i * HEADS + head) * PROJECTED_WIDTH + v * VECTOR, true);
  }

  // Returns the warp's part of the beta and the step.
  __device__ float2 apply(const Element* row) const {
    float sums[2] = {};
#pragma unroll
    for (int done = 0; done < PROJECTED_VECTORS; done += THREADS) {
      const int v = done + threadIdx.x;
      if (v >= PROJECTED_VECTORS) break;
      const uint4 x = __ldcg(reinterpret_cast<const uint4*>(row) + v);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const uint4 w = vectors[i][v];
        sums[i] += dot(unpack(uint2{x.x, x.y}), unpack(uint2{w.x, w.y}), dot(unpack(uint2{x.z, x.w}), unpack(uint2{w.z, w.w})));
      }
    }
    return {sum_over<32>(sums[0]), sum_over<32>(sums[1])};
  }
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

  __device__ void advance(const TokenInputs& token, float decay, float rate, TokenResults& results) {
    float recalled[ROWS] = {}, updates[ROWS], read[ROWS] = {};
#pragma unroll
    for (int i = 0; IS_DELTA && i < ROWS * VECTORS; i++)
      recalled[i % ROWS] = dot(cells[i % ROWS][i / ROWS], token.key(vector(i / ROWS)), recalled[i % ROWS]);
#pragma unroll
    for (int r = 0; r < ROWS; r++)
      updates[r] = rate * (token.value[row(r)] - (IS_DELTA ? decay * sum_over<ROW_LANES>(recalled[r]) : 0));
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i % ROWS, v = i / ROWS;
      cells[r][v] = cells[r][v] * decay + token.key(vector(v)) * updates[r];
      read[r] = dot(cells[r][v], token.query(vector(v)), read[r]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) read[r] = sum_over<ROW_LANES>(read[r]);
#pragma unroll
    for (int r = 0; r < ROWS; r++)
      if (threadIdx.x % ROW_LANES == 0) (&results.outputs->x)[row(r)] = read[r], results.updates[row(r)] = updates[r];
    if (threadIdx.x == 0) results.decay = decay;
  }
};

__device__ inline void start_fetching(Deferred& to, const StoredDeferred& from, int num_tokens) {
  for (int index = threadIdx.x; index < VALUE_SIZE + num_tokens * KEY_VECTORS; index += THREADS)
    copy_async(__cvta_generic_to_shared(&to) + index * sizeof(float4), from.vector(index), true);
}

// Stores a token after the `earlier` ones, of which there are `count`.
__device__ inline void defer(const StoredDeferred& to, const Deferred& earlier, int count, const TokenInputs& token, const TokenResults& results) {
  if (threadIdx.x < VALUE_SIZE) {
    const float4 row = (count ? earlier.rows[threadIdx.x] : unchanged_row()) * results.decay;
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

// If it FOLLOWS_SCAN, it runs beside that kernel, which lets it start only once the inputs are complete.
// gated_norm.cu then finishes the outputs, as it always does in Mamba2, whose norm spans several heads.
// The states are read ahead of the wait, since only an earlier step can have written them.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
recurrent_decode(const Layer layer, u32* arrivals, const Element* to_rates) {
  __shared__ TokenInputs token;
  __shared__ TokenResults results;
  __shared__ Deferred deferred;
  __shared__ Convolution convolutions[KEY_THREADS + VALUE_LANES];  // The registers have no room for them.
  __shared__ RateProjection projection;
  const int first = (FOLLOWS_SCAN ? layer.counts->runs : 0) + blockIdx.y, num_entries = layer.counts->entries;
  Entry entry = FOLLOWS_SCAN ? RecurrentEntry{} : layer.entries[first];  // This load need not wait for the counts.
  if (leaves_early(first < num_entries)) return;

  const int head = blockIdx.x, group = head / GROUP_HEADS, value_lane = threadIdx.x % VALUE_LANES;
  const bool convolves = threadIdx.x < KEY_THREADS + VALUE_LANES, has_key = threadIdx.x < KEY_THREADS, has_value = convolves && !has_key;
  const bool has_rates = !PROJECTED_WIDTH && threadIdx.x == THREADS - 1, finishes = IS_DELTA && !FOLLOWS_SCAN;
  const int output_column = head * VALUE_SIZE + 4 * value_lane;
  Convolution& convolution = convolutions[convolves ? threadIdx.x : 0];
  if (convolves) convolution = {layer, group, int(4 * threadIdx.x) + (has_key ? 0 : head % GROUP_HEADS * VALUE_SIZE)};
  const RateReader rate_reader(layer, head);
  projection.start_fetching(to_rates, head);
  const uint2 norm_scale = IS_DELTA ? load_four(layer.norm_scale + 4 * value_lane) : uint2{};
  const float skip = IS_DELTA ? 0.f : float(layer.skip[head]);

  for (int index = first; index < num_entries; index += gridDim.y) {
    if (FOLLOWS_SCAN || index > first) entry = layer.entries[index];
    const State state(layer.states, entry.slot, group);
    const StoredDeferred stored(state, head);
    const int num_earlier = num_deferred(entry.start);
    if (num_earlier) start_fetching(deferred, stored, num_earlier);
    Rows rows = {};
    if (entry.start) rows.visit(state, head, [](float4& cell, const float4* place) { cell = __ldcs(place); });
    if (convolves) convolution.read_tail(state, entry);
    await_copies();
    if (num_earlier) rows.catch_up(deferred, num_earlier);
    if (!FOLLOWS_SCAN) await_previous_kernel();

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
      if (PROJECTED_WIDTH) token.rate_parts[threadIdx.x / 32] = projection.apply(layer.rates + row * PROJECTED_WIDTH);
      if (has_rates) token.rate_parts[0] = to_floats(fetched_rates);
      float4* own_value = reinterpret_cast<float4*>(token.value) + value_lane;
      if (has_key) token.query_and_key[threadIdx.x] = convolution.advance_key(unpack(input));
      if (has_value) *own_value = convolution.advance(unpack(input));
      if (row + 1 < end) fetch(row + 1);
      __syncthreads();
      if (row == entry.first_row && threadIdx.x == 0) earlier_heads = atomicInc(&arrivals[index * GROUPS + group], GROUP_HEADS - 1);
      const Rates rates = rate_reader.convert(token.raw_rates());
      rows.advance(token, fast_exp2(rates.log_decay), rates.rate, results);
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
  if (FOLLOWS_SCAN && blockIdx.x + blockIdx.y == 0) await_previous_kernel();
}
EXPORT(recurrent_decode, THREADS, 0)
