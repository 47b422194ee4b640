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
// With speculation, an entry first takes in the guesses that were accepted before it, which needs none of its inputs. It
// stores the state after its last certain token, and of the later ones only what guesses.cuh describes.
//
// The compiler defines FOLLOWS_SCAN and PROJECTED_WIDTH. Unless that width is 0, `layer.rates` has rows of it, which
// a block multiplies by its head's two rows of `to_rates`. That saves a small step one launch in each layer.
#include "recurrent/head.cuh"

// If it FOLLOWS_SCAN, it runs beside that kernel, which lets it start only once the inputs are complete.
// gated_norm.cu then finishes the outputs, as it always does in Mamba2, whose norm spans several heads.
// A state is read, and takes in its accepted guesses, ahead of the wait, since no other kernel of the step touches it.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
recurrent_decode(const Layer layer, u32* arrivals, const Element* to_rates, const Token* tokens) {
  const int first = (FOLLOWS_SCAN ? layer.counts->runs : 0) + blockIdx.y, num_entries = layer.counts->entries;
  const bool is_in_list = !FOLLOWS_SCAN || first < num_entries;
  const int first_slot = is_in_list ? __ldcg(&layer.entries[first].slot) : 0;
  const int first_row = MAX_GUESSES && is_in_list ? __ldcg(&layer.entries[first].first_row) : 0;
  if (leaves_early(first < num_entries)) return;
  auto index_of = [&](int turn) { return int(opaque(first) + turn * gridDim.y); };
  auto fetch_entry = [&](int turn) {
    if (index_of(turn) < num_entries) start_copying_ints(shared->entries[turn % RING], layer.entries + index_of(turn));
  };
  auto fetch_table_and_start = [&](int turn, int slot, int row) {
    start_copying_ints(shared->tables[turn % RING], layer.states.table_of(slot));
    if (MAX_GUESSES) start_copying_ints(shared->true_starts[turn % RING], &tokens[row].position);
  };
  fetch_entry(0), fetch_entry(1), fetch_table_and_start(0, first_slot, first_row);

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
    const RecurrentEntry entry = shared->entries[turn % RING], &next = shared->entries[(turn + 1) % RING];
    const int start = MAX_GUESSES ? shared->true_starts[turn % RING] : entry.start;
    const bool has_next = index_of(turn + 1) < num_entries;
    if (has_next) fetch_table_and_start(turn + 1, next.slot, next.first_row);
    fetch_entry(turn + 2);

    // A thread fetches the same parts of the tail and of the deferred tokens that it changes and stores.
    const State state(layer.states, shared->tables[turn % RING], group);
    const StoredDeferred stored(state, head);
    const StoredGuesses guesses(state, head);
    int count, stored_count;
    auto fetch_tail_and_deferred = [&](int accepted) {
      count = stored_count = num_deferred(start - accepted);
#pragma unroll
      for (int i = 0; convolves && i < TAIL; i++) {
        const int at = accepted + i;
        start_copy(&convolution.tail[i], at < TAIL ? convolution.stored_tail(state, at) : guesses.input(at - TAIL, convolution.channel), start);
      }
#pragma unroll
      for (int r = 0; has_value && count && r < 4; r++) start_copy(&shared->deferred.rows[4 * value_lane + r], stored.row(4 * value_lane + r));
#pragma unroll 1
      for (int i = 0; has_key && i < count; i++) start_copy(&shared->deferred.keys[i][key_vector], stored.key<float4>(i, 4 * key_vector));
    };
    const float held_until = MAX_GUESSES ? __ldcg(guesses.held_until()) : 0;
    fetch_tail_and_deferred(0);
    Rows rows = {};
    if (start) rows.visit(state, head, [](float4& cell, const float4* place) { cell = __ldcg(place); });

    bool has_changed = !start;
    auto defer_or_catch_up = [&] {
      if (count < MAX_DEFERRED) {
        if (has_key) shared->deferred.keys[count][key_vector] = shared->factors[KEY][key_vector];
        count++;
      } else {
        __syncthreads();
        rows.catch_up();
        __syncthreads();
        count = stored_count = 0, has_changed = true;
      }
    };
    auto store_matrix = [&] {
      if (has_changed) rows.visit(state, head, [](float4& cell, float4* place) { __stcg(place, cell); });
      has_changed = false;
    };

    // What has been fetched is right unless guesses were accepted, so that an entry without any waits only once.
    if (const int accepted = MAX_GUESSES ? num_accepted(held_until, start) : 0) {
      await_own_copies();
      fetch_tail_and_deferred(accepted);
#pragma unroll 1
      for (int i = 0; i < accepted; i++) {
        Guess& guess = shared->accepted[i];
        if (has_key) start_copy(&guess.key[key_vector], guesses.key(i, 4 * key_vector));
        if (has_value) start_copy(&guess.updates[value_lane], guesses.updates(i, 4 * value_lane));
        if (threadIdx.x == THREADS - 1) start_copy(&guess.decay, guesses.decay(i));
      }
      await_copies();
#pragma unroll 1
      for (int i = 0; i < accepted; i++) {
        if (has_key) shared->factors[KEY][key_vector] = shared->accepted[i].key[key_vector];
        if (has_value) advance_rows(value_lane, count, shared->accepted[i]);
        defer_or_catch_up();
      }
      store_matrix();
    }
    if (turn == 0) {
      if (!FOLLOWS_SCAN) await_previous_kernel();
      fetch_inputs(entry.first_row);
    }

    u32 earlier_heads = 0;
    auto stores_channels = [&] { return __shfl_sync(ALL_LANES, earlier_heads, 0) == GROUP_HEADS - 1 && has_factor || has_value; };
    auto store_state = [&] {
      store_matrix();
#pragma unroll
      for (int r = 0; has_value && count && r < 4; r++) *stored.row(4 * value_lane + r) = shared->deferred.rows[4 * value_lane + r];
#pragma unroll 1
      for (int i = stored_count; has_key && i < count; i++) *stored.key<float4>(i, 4 * key_vector) = shared->deferred.keys[i][key_vector];
      if (MAX_GUESSES && threadIdx.x == THREADS - 1) *guesses.held_until() = start + entry.length - entry.num_guesses;
      const bool stores = stores_channels();
#pragma unroll
      for (int i = 0; stores && i < TAIL; i++) *convolution.stored_tail(state, i) = convolution.tail[i];
    };
    auto store_guess = [&](int guess, const Rates& rates) {
      if (!stores_channels()) return;
      *guesses.input(guess, convolution.channel) = convolution.tail[TAIL - 1];
      if (has_key) *guesses.key(guess, 4 * key_vector) = shared->factors[KEY][key_vector];
      if (has_value) *guesses.updates(guess, 4 * value_lane) = shared->updates[value_lane];
      if (has_value && value_lane == 0) guesses.decay(guess)->x = fast_exp2(rates.log_decay);
    };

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
      const int guess = row - (end - entry.num_guesses);  // The last certain token is -1.
      if (MAX_GUESSES && guess >= 0) {
        store_guess(guess, rates);
        if (row + 1 == end) break;
      }
      defer_or_catch_up();
      if (MAX_GUESSES && guess == -1) store_state();
    }
    if (!MAX_GUESSES) store_state();
  }
  if (FOLLOWS_SCAN && blockIdx.x + blockIdx.y == 0) await_previous_kernel();
}
EXPORT(recurrent_decode, THREADS, sizeof(Shared))
