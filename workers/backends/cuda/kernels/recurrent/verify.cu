// Takes a small step of a model that speculates, where an entry has several tokens and only its latency counts.
// It reads and leaves states as decode.cu does, whose three phases would have one warp wait for another in every token.
//
// A block takes one head of one entry, and has the matrix in registers as rows.cuh lays it out. Ahead of the wait, it
// adds the deferred tokens and the accepted guesses. Each phase then takes all of the entry's tokens:
//
//   1. The first threads convolve four channels each, while the last warps find the rates of a token each.
//   2. Each eight lanes carry their rows from token to token. Rows do not depend on each other, so this has no barrier.
//   3. A warp finishes one token's outputs, and stores its updates if it is a guess.
//
// The matrix is stored after the last certain token, with nothing deferred. The compiler defines PROJECTED_WIDTH, as
// for decode.cu, and MAX_TOKENS.
#include "recurrent/rows.cuh"

constexpr int CONVOLVERS = KEY_THREADS + VALUE_LANES;

struct TokenWork {
  float4 factors[2][KEY_VECTORS], values[VALUE_LANES];  // The outputs replace the values.
  uint2 inputs[CONVOLVERS], gates[VALUE_LANES];
  float decay, rate;
};

struct Shared {
  TokenWork tokens[MAX_TOKENS];
  Guess guesses[MAX_GUESSES];  // First those that were accepted, and then the updates of the entry's own.
  Deferred deferred;
  float4 tails[TAIL][CONVOLVERS];
  uint4 to_rates[2][PROJECTED_VECTORS + 1];
};

extern __shared__ Shared shared[];

struct SteppingRows : Rows {
  using OfRows = float[ROWS];

  __device__ void add(const OfRows& decays, const OfRows& updates, const float4* key) {
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i % ROWS, v = i / ROWS;
      cells[r][v] = cells[r][v] * decays[r] + key[own_vector(v)] * updates[r];
    }
  }

  // All lanes of a row get its product.
  __device__ void multiply(OfRows& products, const float4* factor) const {
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i % ROWS, v = i / ROWS;
      products[r] = dot(cells[r][v], factor[own_vector(v)], v ? products[r] : 0);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) products[r] = sum_over<ROW_LANES>(products[r]);
  }

  // The first deferred token brings the decay of them all.
  __device__ void catch_up(int deferred, int accepted) {
#pragma unroll 1
    for (int i = 0; i < deferred + accepted; i++) {
      const Guess& guess = shared->guesses[max(i - deferred, 0)];
      OfRows decays, updates;
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        const float* of_row = &shared->deferred.rows[row(r)].x;
        decays[r] = i >= deferred ? guess.decay.x : i ? 1 : of_row[3];
        updates[r] = i >= deferred ? (&guess.updates->x)[row(r)] : of_row[i];
      }
      add(decays, updates, i >= deferred ? guess.key : shared->deferred.keys[i]);
    }
  }

  // The updates of a guess go to `kept`, which is null for any other token.
  __device__ void advance(TokenWork& token, float skip, float* kept) {
    OfRows decays, values, updates = {}, outputs;
    if (IS_DELTA) multiply(updates, token.factors[KEY]);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      decays[r] = token.decay, values[r] = (&token.values->x)[row(r)];
      updates[r] = token.rate * (values[r] - (IS_DELTA ? token.decay * updates[r] : 0));
    }
    add(decays, updates, token.factors[KEY]);
    multiply(outputs, token.factors[QUERY]);
    __syncwarp();
#pragma unroll
    for (int r = 0; threadIdx.x % ROW_LANES == 0 && r < ROWS; r++) {
      (&token.values->x)[row(r)] = outputs[r] + (IS_DELTA ? 0 : skip * values[r]);
      if (kept) kept[row(r)] = updates[r];
    }
  }
};

// A warp returns the beta and the step of the token in a row.
__device__ inline float2 raw_rates(const Layer& layer, const RateReader& reader, int row) {
  if (!PROJECTED_WIDTH) return to_floats(reader.fetch(layer, row));
  const uint4* x = reinterpret_cast<const uint4*>(layer.rates + row * PROJECTED_WIDTH);
  constexpr int IN_FLIGHT_LOADS = 8;
  float2 sums = {};
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < PROJECTED_VECTORS; first += 32 * IN_FLIGHT_LOADS) {
    uint4 loaded[IN_FLIGHT_LOADS];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT_LOADS; i++) loaded[i] = first + 32 * i < PROJECTED_VECTORS ? __ldcg(x + first + 32 * i) : uint4{};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT_LOADS; i++)
      if (const int v = first + 32 * i; v < PROJECTED_VECTORS)
        sums.x += dot(loaded[i], shared->to_rates[0][v]), sums.y += dot(loaded[i], shared->to_rates[1][v]);
  }
  return {sum_over<32>(sums.x), sum_over<32>(sums.y)};
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
recurrent_verify(const Layer layer, u32* arrivals, const Element* to_rates, const Token* tokens) {
  const RecurrentEntry entry = layer.entries[blockIdx.y];
  if (leaves_early(blockIdx.y < layer.counts->entries)) return;
  const int head = blockIdx.x, group = head / GROUP_HEADS, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int start = tokens[entry.first_row].position, certain = entry.length - entry.num_guesses;
  const int key_vector = threadIdx.x - KEY_VECTORS, value_lane = threadIdx.x % VALUE_LANES, output_column = head * VALUE_SIZE + 4 * value_lane;
  const bool convolves = threadIdx.x < CONVOLVERS, has_factor = threadIdx.x < KEY_THREADS;
  const bool has_key = has_factor && key_vector >= 0, has_value = convolves && !has_factor;
  const State state(layer.states, entry.slot, group);
  const StoredDeferred stored(state, head);
  const StoredGuesses guesses(state, head);

  const float held_until = __ldcg(guesses.held_until());
  SteppingRows rows = {};
  if (start) rows.visit(state, head, [](float4& cell, const float4* place) { cell = __ldcg(place); });
  visit_projected([&](int v) {
    for (int i = 0; i < 2; i++) start_copy(&shared->to_rates[i][v], to_rates + (i * HEADS + head) * PROJECTED_WIDTH + v * VECTOR);
  });
  Convolution convolution(layer, group, convolves ? 4 * threadIdx.x + (has_factor ? 0 : head % GROUP_HEADS * VALUE_SIZE) : 0);
  const RateReader rate_reader(layer, head);
  const uint2 norm_scale = IS_DELTA ? load_four(layer.norm_scale + 4 * value_lane) : uint2{};
  const float skip = IS_DELTA ? 0.f : float(layer.skip[head]);

  const int accepted = num_accepted(held_until, start), deferred = num_deferred(start - accepted);
#pragma unroll 1
  for (int i = 0; convolves && i < TAIL; i++) start_copy(&shared->tails[i][threadIdx.x], guesses.earlier_input(convolution, accepted + i), start);
  if (deferred && threadIdx.x < VALUE_SIZE) start_copy(&shared->deferred.rows[threadIdx.x], stored.row(threadIdx.x));
  if (const int i = threadIdx.x / KEY_VECTORS, v = threadIdx.x % KEY_VECTORS; i < deferred)
    start_copy(&shared->deferred.keys[i][v], stored.key<float4>(i, 4 * v));
  start_fetching(shared->guesses, guesses, accepted);
  await_copies();
  rows.catch_up(deferred, accepted);
  await_previous_kernel();

  if (convolves) {
    const u32 earlier_heads = has_factor && lane == 0 ? atomicInc(&arrivals[2 * (blockIdx.y * GROUPS + group) + warp], GROUP_HEADS - 1) : 0;
#pragma unroll 1
    for (int i = 0; i < entry.length; i++) {
      const Element* input = layer.input(entry.first_row + i);
      start_half_copy(&shared->tokens[i].inputs[threadIdx.x], input + convolution.column);
      if (IS_DELTA && has_value) start_half_copy(&shared->tokens[i].gates[value_lane], input + GATES_AT + output_column);
    }
#pragma unroll
    for (int i = 0; i < TAIL; i++) convolution.tail[i] = shared->tails[i][threadIdx.x];
    const bool stores = has_value || __shfl_sync(ALL_LANES, earlier_heads, 0) == GROUP_HEADS - 1;
    await_own_copies();
#pragma unroll 1
    for (int i = 0; i < entry.length; i++) {
      TokenWork& token = shared->tokens[i];
      const float4 input = unpack(token.inputs[threadIdx.x]), convolved = convolution.advance(input);
      if (has_factor) token.factors[has_key][threadIdx.x % KEY_VECTORS] = convolution.with_fixed_length(convolved);
      else token.values[value_lane] = convolved;
#pragma unroll
      for (int j = 0; stores && i == certain - 1 && j < TAIL; j++) *convolution.stored_tail(state, j) = convolution.tail[j];
      if (stores && i >= certain) *guesses.input(i - certain, convolution.channel) = input;
      if (stores && i >= certain && has_key) *guesses.key(i - certain, 4 * key_vector) = token.factors[KEY][key_vector];
    }
  }
  __syncwarp();
#pragma unroll 1
  for (int i = WARPS - 1 - warp; i < entry.length; i += WARPS) {
    const Rates rates = rate_reader.convert(raw_rates(layer, rate_reader, entry.first_row + i));
    if (lane == 0) shared->tokens[i].decay = fast_exp2(rates.log_decay), shared->tokens[i].rate = rates.rate;
  }
  __syncthreads();

#pragma unroll 1
  for (int i = 0; i < entry.length; i++) {
    rows.advance(shared->tokens[i], skip, i < certain ? nullptr : &shared->guesses[i - certain].updates->x);
    if (i == certain - 1) rows.visit(state, head, [](float4& cell, float4* place) { __stcg(place, cell); });
  }
  stored.clear(0, VALUE_SIZE, 0);
  if (threadIdx.x == 0) *guesses.held_until() = start + certain;
  __syncthreads();

#pragma unroll 1
  for (int i = warp; lane < VALUE_LANES && i < entry.length; i += WARPS) {
    const TokenWork& token = shared->tokens[i];
    const float4 output = IS_DELTA ? norm_and_gate(token.values[lane], unpack(norm_scale), unpack(token.gates[lane]), layer.eps) : token.values[lane];
    *reinterpret_cast<uint2*>(layer.output + u64(entry.first_row + i) * OUTPUT_WIDTH + output_column) = pack(output);
    if (i >= certain) *guesses.updates(i - certain, 4 * lane) = shared->guesses[i - certain].updates[lane];
    if (i >= certain && lane == 0) guesses.decay(i - certain)->x = token.decay;
  }
}
EXPORT(recurrent_verify, THREADS, sizeof(Shared))
