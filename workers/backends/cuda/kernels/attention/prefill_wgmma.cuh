// Prefill attention on Hopper. One block stays on each multiprocessor and takes task after task.
//
// Its first warpgroup loads tiles, as prefill_tiles.cuh says. The other two compute, a band to a warp. They take turns
// at the tensor cores: in its turn, one starts Q K^T for a tile and P V for the tile before, and it does its softmax
// while the other's products run.
#include "attention/prefill_queries.cuh"

constexpr int THREADS = 3 * 128, LOADING_REGISTERS = 56, COMPUTING_REGISTERS = 224;
// Widening is the slow part of loading, so where only values need it, they get three of the four warps.
constexpr int KEY_WARPS = MULTIPLIES_FP8 ? 1 : 2;

__device__ inline void start_mixing(Band& band, const uint4 (&weights)[TILE / 16], Buffer values) {
  const u64 first = describe(values.address(), TILE_PANEL_BYTES);
  values.await_filled();
  pin(band.mixed);
  begin_products();
#pragma unroll
  for (int k = 0; k < TILE / 16; k++) multiply_values(band.mixed, weights[k], advanced(first, 16 * k * PANEL_ROW_BYTES), true);
  commit_products();
}

__device__ inline void attend(int warp, Tasks tasks, const AttentionLayer& layer, const PrefillWork& work) {
  const int warpgroup = warp / 4;
  Queries queries{warp};
  queries.fetch(layer, tasks[0], warp);
  if (warpgroup == 1) pass_turn(warpgroup);
  for (u32 round = 0, n = 0; tasks.has(round); round++, n++) {
    const Task task = tasks[round];
    const PrefillItem& item = task.item;
    Band band;
    float scores[TILE / 8][4];
    uint4 weights[TILE / 16];
    int at = item.begin;
    auto fetch_next_queries = [&] {
      if (tasks.has(round + 1)) queries.fetch(layer, tasks[round + 1], warp);
    };
    auto weigh = [&] {
      Buffer{KEYS, n}.release();
      item.mask(scores, warp, at, layer);
      band.weigh(scores, queries.scale_log2);
      // The branch also keeps the assembler from moving the wait for P V ahead of the softmax.
      pin(scores);
      if (at + TILE < item.end) Buffer{KEYS, n + 1}.await_filled();
    };
    auto keep_weights = [&] {
#pragma unroll
      for (int i = 0; i < TILE / 16; i++) weights[i] = to_operands(scores[2 * i], scores[2 * i + 1]);
    };

    queries.take(layer, item);
    Buffer{KEYS, n}.await_filled();
    queries.start_scores(scores, {KEYS, n});
    if (Queries::IN_REGISTERS) fetch_next_queries();
    await_product<0>(scores);
    weigh();
    keep_weights();
    for (at += TILE; at < item.end; at += TILE) {
      const Buffer values{VALUES, n++};
      await_turn(warpgroup);
      queries.start_scores(scores, {KEYS, n});
      start_mixing(band, weights, values);
      pass_turn(warpgroup);
      await_product<1>(scores);
      weigh();
      await_product<0>(band.mixed);
      values.release();
      band.rescale();
      keep_weights();
    }
    const Buffer values{VALUES, n};
    start_mixing(band, weights, values);
    if (!Queries::IN_REGISTERS) fetch_next_queries();
    await_product<0>(band.mixed);
    values.release();
    band.finish(layer, work, item, task.column, warp);
  }
  if (warpgroup == 0) await_turn(warpgroup);  // The last one that was passed.
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
prefill_attention(AttentionLayer layer, PagedCache cache, PrefillWork work, const __grid_constant__ Matrix matrix,
                  int rows_per_block) {
  const Tasks tasks{work.items, u32(*work.num_items)};
  if (leaves_early(tasks.has(0))) return;
  if (threadIdx.x < 2 * STAGES) Buffer{threadIdx.x % 2, threadIdx.x / 2}.open();
  publish_to_products();
  __syncthreads();
  await_previous_kernel();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // So the compiler knows that a warp stays together.
  if (warp < 4) {
    lower_registers<LOADING_REGISTERS>();
    if (warp < KEY_WARPS) load_tiles<KEYS, KEY_WARPS>(warp, tasks, cache, {matrix, rows_per_block});
    else load_tiles<VALUES, 4 - KEY_WARPS>(warp - KEY_WARPS, tasks, cache, {matrix, rows_per_block});
  } else {
    raise_registers<COMPUTING_REGISTERS>();
    attend(warp - 4, tasks, layer, work);
  }
}
EXPORT(prefill_attention, THREADS, SHARED_BYTES)
