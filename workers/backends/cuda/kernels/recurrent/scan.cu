// Carries a head's matrix through the chunks of a run, as chunk.cuh describes it, and writes the outputs.
//
// A block takes 64 rows of one head's matrix, for run after run. They stay in float32 accumulators, 16 rows to a warp.
// Every product is taken transposed, with a column for each token, so that its first operand is a warp's own last
// result and its second a panel. The warps thus exchange nothing.
//
// On Hopper the products are wgmma, and TMA fetches the next chunk meanwhile. Other GPUs use mma and one stage.
#include "common/wgmma.cuh"
#include "recurrent/chunk.cuh"
#include "recurrent/guesses.cuh"

#define IS_HOPPER (__CUDA_ARCH__ == 900)
constexpr int THREADS = 128, STAGES = IS_HOPPER ? 2 : 1;

struct Stage {
  QueriesAndKeys queries_and_keys;
  Panel values;  // The outputs leave through it.
  Triangles triangles;
};

struct Shared {
  Stage stages[STAGES];
  Decays decays[STAGES];
  u64 filled[STAGES];
};

extern __shared__ __align__(1024) Shared shared[];

#if IS_HOPPER
__device__ inline Barrier filled(int stage) { return {u32(__cvta_generic_to_shared(&shared->filled[stage]))}; }

__device__ inline void open_stages() {
  if (threadIdx.x < STAGES) filled(threadIdx.x).open(4);
  publish_to_products();
  __syncthreads();
}

// Each warp fetches one of a stage's four parts.
template <class Part>
__device__ inline void fetch_part(int warp, int stage, Part& to, const Part& from) {
  if (threadIdx.x != 32 * warp) return;
  filled(stage).arrive_expecting(sizeof(Part));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(u32(__cvta_generic_to_shared(&to))), "l"(&from), "r"(u32(sizeof(Part))), "r"(filled(stage).address) : "memory");
}

__device__ inline void await_stage(u32 turn) { filled(turn % STAGES).await(turn / STAGES); }

// TMA may overwrite what the thread has stored in a stage only after this.
__device__ inline void order_stores_before_fetches() { publish_to_products(); }

// Starts what `add_product` does. Unless it `adds`, it ignores what `c` held.
template <bool MIXES_ROWS>
__device__ inline void start_product(Sums& c, const Operands& a, Panel& panel, bool adds) {
  const u64 first = describe(panel.shared_address());
#pragma unroll
  for (int k = 0; k < 4; k++)
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %37, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." MMA_TYPE "." MMA_TYPE " {"
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                 "{%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
                 : "r"(a[k].x), "r"(a[k].y), "r"(a[k].z), "r"(a[k].w),
                   "l"(first >> 32 << 32 | u32(first) + k * (MIXES_ROWS ? 16 * PANEL_ROW_BYTES : 32) / 16),
                   "r"(int(adds || k > 0)), "n"(int(MIXES_ROWS)));
}

// Makes one group of the products that `start` starts.
template <class Start>
__device__ inline void as_group(Start start) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int LATER>
__device__ inline void await_sums(Sums& c) { await_product<LATER>(c); }
#else
__device__ inline void open_stages() {}

template <class Part>
__device__ inline void fetch_part(int, int, Part& to, const Part& from) {
  for (int at = 16 * threadIdx.x; at < sizeof(Part); at += 16 * THREADS)
    copy_async(__cvta_generic_to_shared(&to) + at, reinterpret_cast<const char*>(&from) + at, true);
}

__device__ inline void await_stage(u32) { await_copies(); }
__device__ inline void order_stores_before_fetches() {}

template <bool MIXES_ROWS>
__device__ inline void start_product(Sums& c, const Operands& a, Panel& panel, bool adds) {
#pragma unroll
  for (int i = 0; !adds && i < 32; i++) c[i / 4][i % 4] = 0;
  add_product<MIXES_ROWS>(c, a, panel);
}

template <class Start>
__device__ inline void as_group(Start start) { start(); }

template <int LATER>
__device__ inline void await_sums(Sums&) {}
#endif

__device__ inline void to_operands(Operands& operands, const Sums& c) {
#pragma unroll
  for (int k = 0; k < 4; k++) {
    const float *low = c[2 * k], *high = c[2 * k + 1];
    operands[k] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]), pack(high[2], high[3])};
  }
}

// The two tokens that a lane has in tile `n` of a product.
__device__ inline int first_token(int n) { return 8 * n + threadIdx.x % 4 * 2; }

__device__ inline void multiply_by_token(Sums& c, const float* factors) {
#pragma unroll
  for (int n = 0; n < 8; n++) {
    const float2 two = *reinterpret_cast<const float2*>(factors + first_token(n));
    c[n][0] *= two.x, c[n][1] *= two.y, c[n][2] *= two.x, c[n][3] *= two.y;
  }
}

__device__ inline void multiply_by_token(Operands& products, const Operands& operands, const Element* factors) {
  auto times = [&](u32 two, int n) {
    const Pair pair = __hmul2(*reinterpret_cast<const Pair*>(&two), *reinterpret_cast<const Pair*>(factors + first_token(n)));
    return *reinterpret_cast<const u32*>(&pair);
  };
#pragma unroll
  for (int k = 0; k < 4; k++) {
    const uint4 own = operands[k];
    products[k] = {times(own.x, 2 * k), times(own.y, 2 * k), times(own.z, 2 * k + 1), times(own.w, 2 * k + 1)};
  }
}

// Replaces the operands by what they exceed `c` by.
__device__ inline void subtract(Operands& operands, const Sums& c) {
  auto less = [](u32 two, const float* sums) { return pack(unpack(two).x - sums[0], unpack(two).y - sums[1]); };
#pragma unroll
  for (int k = 0; k < 4; k++) {
    const uint4 own = operands[k];
    operands[k] = {less(own.x, c[2 * k]), less(own.y, c[2 * k] + 2), less(own.z, c[2 * k + 1]), less(own.w, c[2 * k + 1] + 2)};
  }
}

// Turns a warp's outputs back to a row for each token, in its own columns of `through`.
__device__ inline void write_outputs(Element* first_row, int num_tokens, const Sums& outputs, Panel& through) {
  const int lane = threadIdx.x % 32, first_column = threadIdx.x / 32 * 16;
#pragma unroll
  for (int i = 0; i < 32; i++) *through.at(first_token(i / 4) + i % 2, first_column + lane / 4 + i / 2 % 2 * 8) = outputs[i / 4][i % 4];
  order_stores_before_fetches();
  __syncwarp();
#pragma unroll
  for (int first = 0; first < CHUNK; first += 16) {
    const int token = first + lane / 2, column = first_column + lane % 2 * VECTOR;
    if (token < num_tokens) copy_out(first_row + token * OUTPUT_WIDTH + column, reinterpret_cast<const char*>(through.at(token, column)));
  }
}

__device__ inline void advance(Sums (&matrix)[KEY_PANELS], Stage& stage, const Decays& decays, Element* first_row, int num_tokens) {
  const int lane = threadIdx.x % 32, first_column = threadIdx.x / 32 * 16;
  Operands rounded[KEY_PANELS], updates, decayed;
  Sums recalled, outputs;
#pragma unroll
  for (int p = 0; p < KEY_PANELS; p++) to_operands(rounded[p], matrix[p]);
  // ptxas would wait for every running product before it touched the matrix, so that decays before any starts.
#pragma unroll
  for (int i = 0; i < 32 * KEY_PANELS; i++) matrix[i / 32][i / 4 % 8][i % 4] *= decays.since_start[CHUNK - 1];
#pragma unroll
  for (int p = 0; p < KEY_PANELS; p++) pin(matrix[p]);
  auto start_reading = [&](Sums& c, Panel* panels) {
    as_group([&] {
#pragma unroll
      for (int p = 0; p < KEY_PANELS; p++) start_product<false>(c, rounded[p], panels[p], p > 0);
    });
  };
  if (IS_DELTA) start_reading(recalled, &stage.queries_and_keys.keys(0));
  start_reading(outputs, &stage.queries_and_keys.queries(0));

#pragma unroll
  for (int k = 0; k < 4; k++)
    updates[k] = load_matrices_transposed(stage.values.shared_address(16 * k + lane % 8 + lane / 16 * 8, first_column + lane / 8 % 2 * 8));

#if IS_DELTA
  await_sums<1>(recalled);
  multiply_by_token(recalled, decays.since_start);
  subtract(updates, recalled);
  Sums corrected;
  as_group([&] { start_product<false>(corrected, updates, stage.triangles.corrections, false); });
#endif
  await_sums<IS_DELTA>(outputs);
  multiply_by_token(outputs, decays.since_start);
  pin(outputs);
#if IS_DELTA
  await_sums<0>(corrected);
  to_operands(updates, corrected);
#endif

  as_group([&] { start_product<false>(outputs, updates, stage.triangles.scores, true); });
  multiply_by_token(decayed, updates, decays.to_end);
  as_group([&] {
#pragma unroll
    for (int p = 0; p < KEY_PANELS; p++) start_product<true>(matrix[p], decayed, stage.queries_and_keys.keys(p), true);
  });
  await_sums<1>(outputs);
  write_outputs(first_row, num_tokens, outputs, stage.values);
#pragma unroll
  for (int p = 0; p < KEY_PANELS; p++) await_sums<0>(matrix[p]);
}

// Visits a thread's pairs of the matrix, whose block's rows begin at number `first` of the state.
template <class Visit>
__device__ inline void visit_matrix(Sums (&matrix)[KEY_PANELS], const State& state, u32 first, Visit visit) {
  first = opaque(first + (threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * KEY_SIZE + threadIdx.x % 4 * 2);
#pragma unroll
  for (int i = 0; i < 16 * KEY_PANELS; i++) {
    const int n = i % (8 * KEY_PANELS), half = i / (8 * KEY_PANELS);
    visit(&matrix[n / 8][n % 8][2 * half], state.at<float2>(first + 8 * half * KEY_SIZE + 8 * n));
  }
}

// Applies the deferred tokens to the block's rows, which begin at `first_row` of the head.
__device__ inline void catch_up(Sums (&matrix)[KEY_PANELS], const StoredDeferred& stored, int first_row, int num_tokens) {
  const int row = first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const float4 upper = __ldcg(stored.row(row)), lower = __ldcg(stored.row(row + 8));
#pragma unroll
  for (int i = 0; i < 32 * KEY_PANELS; i++) matrix[i / 32][i / 4 % 8][i % 4] *= i % 4 < 2 ? upper.w : lower.w;
#pragma unroll 1
  for (int token = 0; token < num_tokens; token++) {
    const float of_upper = update_of(upper, token), of_lower = update_of(lower, token);
#pragma unroll
    for (int n = 0; n < 8 * KEY_PANELS; n++) {
      const float2 key = __ldcg(stored.key<float2>(token, 8 * n + threadIdx.x % 4 * 2));
      float* c = matrix[n / 8][n % 8];
      c[0] += of_upper * key.x, c[1] += of_upper * key.y, c[2] += of_lower * key.x, c[3] += of_lower * key.y;
    }
  }
}

// It lets the next kernel start only after its own wait, so that the decode kernel need not wait for it.
extern "C" __global__ void __launch_bounds__(THREADS, 2) scan_chunks(const Layer layer, const GroupChunk* chunks) {
  const int head = blockIdx.x / VALUE_PANELS, panel = blockIdx.x % VALUE_PANELS, group = head / GROUP_HEADS;
  const int num_runs = layer.counts->runs, first_number = head % GROUP_HEADS * MATRIX + panel * 64 * KEY_SIZE;
  if (blockIdx.y >= num_runs) {
    if (blockIdx.x + blockIdx.y == 0) await_previous_kernel();
    return;
  }
  open_stages();
  u32 turn = 0;  // It counts the block's chunks over all of its runs.
  for (int index = blockIdx.y; index < num_runs; index += gridDim.y) {
    const RecurrentEntry entry = layer.entries[index];
    const State state(layer.states, entry.slot, group);
    Sums matrix[KEY_PANELS] = {};
    if (entry.start)
      visit_matrix(matrix, state, first_number, [](float* two, const float2* place) {
        const float2 read = __ldcs(place);
        two[0] = read.x, two[1] = read.y;
      });
    const StoredDeferred stored(state, head);
    if (num_deferred(entry.start)) catch_up(matrix, stored, 64 * panel, num_deferred(entry.start));
    await_previous_kernel();
    let_next_kernel_start();

    auto fetch = [&](int chunk, int stage) {
      if (chunk * CHUNK >= entry.length) return;
      const GroupChunk& of_group = chunks[(entry.first_chunk + chunk) * GROUPS + group];
      const HeadChunk& of_head = of_group.heads[head % GROUP_HEADS];
      fetch_part(0, stage, shared->stages[stage].queries_and_keys, of_group.queries_and_keys);
      fetch_part(1, stage, shared->stages[stage].values, of_head.values[panel]);
      fetch_part(2, stage, shared->stages[stage].triangles, of_head.triangles);
      fetch_part(3, stage, shared->decays[stage], of_head.decays);
      __syncwarp();
    };
    for (int chunk = 0; chunk < STAGES; chunk++) fetch(chunk, (turn + chunk) % STAGES);
    for (int chunk = 0; chunk * CHUNK < entry.length; chunk++, turn++) {
      const int stage = turn % STAGES;
      Element* first_row = layer.output + u64(entry.first_row + chunk * CHUNK) * OUTPUT_WIDTH + 64 * blockIdx.x;
      await_stage(turn);
      advance(matrix, shared->stages[stage], shared->decays[stage], first_row, entry.length - chunk * CHUNK);
      __syncthreads();
      fetch(chunk + STAGES, stage);
    }
    visit_matrix(matrix, state, first_number, [](float* two, float2* place) { __stcs(place, {two[0], two[1]}); });
    stored.clear(64 * panel, 64, num_deferred(entry.start));
    if (MAX_GUESSES && threadIdx.x + panel == 0) *StoredGuesses(state, head).held_until() = entry.start + entry.length;
  }
}
EXPORT(scan_chunks, THREADS, sizeof(Shared))
