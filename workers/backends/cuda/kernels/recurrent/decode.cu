// Steps through an entry's tokens one by one, in float32: convolution, rates, the update and the output.
//
// A block takes one head of entry after entry, and keeps the stored matrix in registers. Eight lanes share a row, and a
// thread has a part of four rows. The first threads also convolve four channels each: those of the query and the key,
// and then those of the value. A token has three phases, with a barrier between them:
//
//   1. The convolutions and the rates.
//   2. The stored matrix and the deferred keys are multiplied by the key and by the query.
//   3. The value's threads add the deferred tokens to those products, as deferred.cuh has it, and finish the output.
//
// Only every fourth token changes the matrix. An entry waits for memory just once, since its block table and its inputs
// are fetched during the entry before. The heads of a group share the tail of their query and key, so the last of them to
// have read it writes it.
//
// The compiler defines FOLLOWS_SCAN and PROJECTED_WIDTH. Unless that width is 0, `layer.rates` has rows of it, which
// a block multiplies by its head's two rows of `to_rates`. That saves a small step one launch in each layer.
#include "common/tiles.cuh"
#include "recurrent/deferred.cuh"

constexpr int ROW_LANES = 8, ROWS = 4, VECTORS = KEY_VECTORS / ROW_LANES, THREADS = VALUE_SIZE / ROWS * ROW_LANES, WARPS = THREADS / 32;
constexpr int KEY_THREADS = 2 * KEY_VECTORS, VALUE_LANES = VALUE_SIZE / 4;
constexpr int PROJECTED_VECTORS = PROJECTED_WIDTH / VECTOR, RATE_PARTS = PROJECTED_WIDTH ? WARPS : 1;
constexpr int NUM_PIECES = (DEFERRED_AT + GROUP_HEADS * DEFERRED_SIZE + PIECE - 1) / PIECE;
constexpr int RING = 3;  // Entries are fetched two turns ahead. Tables are one ahead, and slow warps still read the last.
enum Factor { QUERY, KEY };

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
  Entry entries[RING];
  int tables[RING][NUM_PIECES];
  uint4 to_rates[2][PROJECTED_VECTORS + 1], projected[PROJECTED_VECTORS + 1];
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
    stored = {count == 0 ? update : row.x, count == 1 ? update : row.y, count == 2 ? update : row.z, row.w};
  }
  shared->updates[lane] = {updates[0], updates[1], updates[2], updates[3]};
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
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
  const int first = (FOLLOWS_SCAN ? layer.counts->runs : 0) + blockIdx.y, num_entries = layer.counts->entries;
  const int first_slot = !FOLLOWS_SCAN || first < num_entries ? __ldcg(&layer.entries[first].slot) : 0;
  if (leaves_early(first < num_entries)) return;
  auto index_of = [&](int turn) { return int(opaque(first) + turn * gridDim.y); };
  auto fetch_entry = [&](int turn) {
    if (index_of(turn) < num_entries) start_copying_ints(shared->entries[turn % RING], layer.entries + index_of(turn));
  };
  fetch_entry(0), fetch_entry(1);
  start_copying_ints(shared->tables[0], layer.states.table_of(first_slot));

  const int head = blockIdx.x, group = head / GROUP_HEADS, warp = threadIdx.x / 32;
  const int key_vector = threadIdx.x - KEY_VECTORS, value_lane = threadIdx.x % VALUE_LANES, output_column = head * VALUE_SIZE + 4 * value_lane;
  const bool convolves = threadIdx.x < KEY_THREADS + VALUE_LANES, has_factor = threadIdx.x < KEY_THREADS;
  const bool has_key = has_factor && key_vector >= 0, has_value = convolves && !has_factor;
  const bool has_rates = !PROJECTED_WIDTH && threadIdx.x == THREADS - 1, finishes = IS_DELTA && !FOLLOWS_SCAN;
  visit_projected([&](int v) {
    for (int i = 0; i < 2; i++) start_copy(&shared->to_rates[i][v], to_rates + (i * HEADS + head) * PROJECTED_WIDTH + v * VECTOR);
  });
  if (IS_DELTA && threadIdx.x < VALUE_SIZE / VECTOR) start_copy(&shared->norm_scale[2 * threadIdx.x], layer.norm_scale + threadIdx.x * VECTOR);
  const float skip = IS_DELTA ? 0.f : float(layer.skip[head]);
  Convolution& convolution = shared->convolutions[convolves ? threadIdx.x : 0];
  if (convolves) convolution = {layer, group, int(4 * threadIdx.x) + (has_factor ? 0 : head % GROUP_HEADS * VALUE_SIZE)};
  if (threadIdx.x == THREADS - 1) shared->rate_reader = {layer, head};
  await_copies();

  uint2 input = {};
  Pair fetched_rates = {};
  auto fetch_inputs = [&](int row) {
    if (convolves) input = load_four(layer.input(row) + convolution.column);
    if (has_rates) fetched_rates = shared->rate_reader.fetch(layer, row);
    visit_projected([&](int v) { start_copy(&shared->projected[v], layer.rates + row * PROJECTED_WIDTH + v * VECTOR); });
  };

  for (int turn = 0; index_of(turn) < num_entries; turn++) {
    const Entry entry = shared->entries[turn % RING], &next = shared->entries[(turn + 1) % RING];
    const bool has_next = index_of(turn + 1) < num_entries;
    if (has_next) start_copying_ints(shared->tables[(turn + 1) % RING], layer.states.table_of(next.slot));
    fetch_entry(turn + 2);

    // A thread fetches the same parts of the tail and of the deferred tokens that it changes and stores.
    const State state(layer.states, shared->tables[turn % RING], group);
    const StoredDeferred stored(state, head);
    int count = num_deferred(entry.start), stored_count = count;
#pragma unroll
    for (int i = 0; convolves && i < TAIL; i++) start_copy(&convolution.tail[i], convolution.stored_tail(state, i), entry.start);
#pragma unroll
    for (int r = 0; has_value && count && r < 4; r++) start_copy(&shared->deferred.rows[4 * value_lane + r], stored.row(4 * value_lane + r));
#pragma unroll 1
    for (int i = 0; has_key && i < count; i++) start_copy(&shared->deferred.keys[i][key_vector], stored.key<float4>(i, 4 * key_vector));
    Rows rows = {};
    if (entry.start) rows.visit(state, head, [](float4& cell, const float4* place) { cell = __ldcg(place); });
    if (turn == 0) {
      if (!FOLLOWS_SCAN) await_previous_kernel();
      fetch_inputs(entry.first_row);
    }

    u32 earlier_heads = 0;
    bool has_changed = !entry.start;
    for (int row = entry.first_row, end = row + entry.length; row < end; row++) {
      const uint2 gate = has_value && finishes ? load_four(layer.input(row) + GATES_AT + output_column) : uint2{};
      await_own_copies();
      float4 value = {};
      if (has_factor) shared->factors[has_key][threadIdx.x % KEY_VECTORS] = convolution.advance_key(unpack(input));
      if (has_value) value = convolution.advance(unpack(input));
      if (PROJECTED_WIDTH) shared->rate_parts[warp] = project_rates();
      if (has_rates) shared->rate_parts[0] = to_floats(fetched_rates);
      if (row + 1 < end || has_next) fetch_inputs(row + 1 < end ? row + 1 : next.first_row);
      __syncthreads();

      if (row == entry.first_row && has_factor && threadIdx.x % 32 == 0)
        earlier_heads = atomicInc(&arrivals[2 * (index_of(turn) * GROUPS + group) + warp], GROUP_HEADS - 1);
      const Rates rates = has_value ? shared->rate_reader.convert(raw_rates()) : Rates{};
      if (warp == WARPS - 1) find_overlaps(count);
      rows.find_products();
      __syncthreads();

      if (has_value) {
        float4 output = advance_rows(value_lane, count, value, rates);
        if (!IS_DELTA) output = output + value * skip;
        if (finishes) output = norm_and_gate(output, unpack(shared->norm_scale[value_lane]), unpack(gate), layer.eps);
        *reinterpret_cast<uint2*>(layer.output + u64(row) * OUTPUT_WIDTH + output_column) = pack(output);
      }
      if (count < MAX_DEFERRED) {
        if (has_key) shared->deferred.keys[count][key_vector] = shared->factors[KEY][key_vector];
        count++;
      } else {
        __syncthreads();
        rows.catch_up();
        __syncthreads();
        count = stored_count = 0, has_changed = true;
      }
    }

    if (has_changed) rows.visit(state, head, [](float4& cell, float4* place) { __stcg(place, cell); });
#pragma unroll
    for (int r = 0; has_value && count && r < 4; r++) *stored.row(4 * value_lane + r) = shared->deferred.rows[4 * value_lane + r];
#pragma unroll 1
    for (int i = stored_count; has_key && i < count; i++) *stored.key<float4>(i, 4 * key_vector) = shared->deferred.keys[i][key_vector];
    const bool is_last = __shfl_sync(ALL_LANES, earlier_heads, 0) == GROUP_HEADS - 1;
#pragma unroll
    for (int i = 0; (has_value || has_factor && is_last) && i < TAIL; i++) *convolution.stored_tail(state, i) = convolution.tail[i];
  }
  if (FOLLOWS_SCAN && blockIdx.x + blockIdx.y == 0) await_previous_kernel();
}
EXPORT(recurrent_decode, THREADS, sizeof(Shared))
