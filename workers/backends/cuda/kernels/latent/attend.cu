// Causal attention over latent cells, for decode and prefill alike. One block stays on each multiprocessor, and takes
// its own share of the items: 64 rows at a time, against their context in tiles.
//
// 64 results of 512 columns fill the registers of two warpgroups, and 64 queries those of a third. So the first
// warpgroup, the scorers, computes Q K^T and the softmax, and the other two, the mixers, each compute half of P V. The
// mixers also fetch the tiles. All meet once for each tile: while one tile is scored, the one before is mixed and the
// one after is on its way. This carries on from one item to the next.
//
// A stage of shared memory is nine panels of [TILE][64] operands. The last has the rotated keys and, once those have
// been scored, the weights. Cells past the end of an item or of its true context are zeros there, since the cache
// may hold NaN. One more panel has the rotated part of the queries.
//
// With a `budget`, the context of a token from that position on is the list of `selected` positions.
#include "common/shared_memory.cuh"
#if USES_WGMMA
#include "latent/attend_wgmma.cuh"
#else
#include "latent/attend_mma.cuh"
#endif

constexpr int SCORERS = 128, MIXERS = 256, STAGES = 3, LATENT_PANELS = MIXED_WIDTH / 64;
constexpr int LAST_PANEL = LATENT_PANELS * CELL_PANEL_BYTES, STAGE_BYTES = LAST_PANEL + CELL_PANEL_BYTES;
constexpr int ROTATED_AT = STAGES * STAGE_BYTES, SHRINKS_AT = ROTATED_AT + QUERY_BYTES;

__device__ inline u32 address_of(int stage) { return shared_address(stage * STAGE_BYTES); }
__device__ inline int after(int stage) { return stage == STAGES - 1 ? 0 : stage + 1; }

// With each tile's weights come the factors for the results so far, of rows g and g + 8.
__device__ inline float2& shrink_of(int stage) {
  return reinterpret_cast<float2*>(shared + SHRINKS_AT)[stage * ROWS / 2 + threadIdx.x % 128 / 4];
}

__device__ inline int own_row(int half) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

// Each group of threads has a barrier of its own.
template <int THREADS>
__device__ inline void meet() { asm volatile("bar.sync %0, %1;" ::"n"(THREADS / 128), "n"(THREADS) : "memory"); }

struct Work {
  const LatentItem* items;
  const Token* tokens;
  int first, last;

  // Rows past the item's last repeat it.
  __device__ int position_of(const LatentItem& item, int row) const {
    return tokens[u32(item.first_row + min(row, item.num_rows - 1)) / NUM_HEADS].position;
  }
};

// Rows past the item's last repeat it.
__device__ inline void fetch_queries(uint4 (&q)[MIXED_WIDTH / 16], u32 rotated, const Element* queries, int num_rows) {
#pragma unroll
  for (int row = threadIdx.x / 8, i = 0; i < ROWS * 8 / SCORERS; i++, row += SCORERS / 8) {
    const Element* from = queries + min(row, num_rows - 1) * QUERY_WIDTH + MIXED_WIDTH + threadIdx.x % 8 * VECTOR;
    copy_async(rotated + swizzled(row, threadIdx.x % 8), from, true);
  }
#pragma unroll
  for (int k = 0; k < MIXED_WIDTH / 16; k++)
    q[k] = load(queries + min(own_row(k % 2), num_rows - 1) * QUERY_WIDTH + threadIdx.x % 4 * VECTOR + k / 2 * 32);
  await_own_copies();
  meet<SCORERS>();
#pragma unroll
  for (int k = 0; k < MIXED_WIDTH / 16; k += 2) {
    const uint4 upper = q[k], lower = q[k + 1];
    q[k] = {upper.x, lower.x, upper.y, lower.y}, q[k + 1] = {upper.z, lower.z, upper.w, lower.w};
  }
  set_aside(shared + ROTATED_AT, q);
  meet<SCORERS>();
}

__device__ inline void score_tiles(Work work, const Element* absorbed, float scale_log2, float* log_totals) {
  const int t = threadIdx.x % 4;
  const u32 rotated = address_of(0) + ROTATED_AT;
  for (int index = work.first, stage = 0; index <= work.last; index++) {
    const LatentItem& item = work.items[index];
    uint4 q[MIXED_WIDTH / 16];
    fetch_queries(q, rotated, absorbed + u64(item.first_row) * QUERY_WIDTH, item.num_rows);
    int visible[2];  // The last position that each row sees, less this lane's first column.
#pragma unroll
    for (int half = 0; half < 2; half++) visible[half] = min(work.position_of(item, own_row(half)), item.end - 1) - 2 * t;
    if (index == work.first) meet<SCORERS + MIXERS>();

    // A piece of a context may lie wholly after a row's position, and infinity less infinity would make its sums NaN.
    float top[2] = {-1e30f, -1e30f}, total[2] = {};
    for (int at = item.begin, end = item.end; at < end; at += TILE, stage = after(stage)) {
      float scores[TILE / 8][4], shrink[2];
      publish();  // For the mixers, whose own fence would wait for the tiles that are still on their way.
      score(scores, q, rotated, address_of(stage));
      if (at + TILE > visible[0]) {
#pragma unroll
        for (int i = 0; i < TILE / 2; i++)
          if (i / 4 * 8 + i % 2 > visible[i % 4 / 2] - at) scores[i / 4][i % 4] = MINUS_INFINITY;
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float new_top = top[half];
#pragma unroll
        for (int n = 0; n < TILE / 8; n++) new_top = fmaxf(new_top, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
        new_top = quad_max(new_top);
        const float shift = new_top * scale_log2;
        shrink[half] = fast_exp2((top[half] - new_top) * scale_log2);
        top[half] = new_top, total[half] *= shrink[half];
#pragma unroll
        for (int i = 0; i < TILE / 4; i++) {
          float& each = scores[i / 2][2 * half + i % 2];
          total[half] += each = fast_exp2(each * scale_log2 - shift);
        }
      }
      if (at + TILE >= end) {  // The last tile's weights and factors also normalise the results.
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const float sum = fmaxf(quad_sum(total[half]), 1e-30f), scale = __fdividef(1, sum);
          if (t == 0 && item.first_partial >= 0) log_totals[item.first_partial + own_row(half)] = top[half] * scale_log2 + __log2f(sum);
          shrink[half] *= scale;
#pragma unroll
          for (int i = 0; i < TILE / 4; i++) scores[i / 2][2 * half + i % 2] *= scale;
        }
      }
      meet<SCORERS>();
      store_weights(shared + stage * STAGE_BYTES + LAST_PANEL, scores);
      if (t == 0) shrink_of(stage) = {shrink[0], shrink[1]};
      publish();
      meet<SCORERS + MIXERS>();
    }
  }
}

// Goes through the block's tiles, ahead of the products. Eight lanes copy each token, 128 bytes at a time.
//
// Sixteen FP8 cells land in one of the two chunks that they will fill, and their thread widens them there. The lanes
// that share a bank, which are those four apart, take different ones.
struct Fetcher {
  static constexpr int PASSES = (TILE + 31) / 32, PANELS_AT_ONCE = CELLS / VECTOR;
  int index, at, last_position;  // The position is that of the item's last row.

  struct Tokens {
    const Cell* cells[PASSES];  // Null past the last that is seen.
  };

  __device__ static int lane() { return threadIdx.x % 8; }
  __device__ static int row(int pass) { return (threadIdx.x - SCORERS) / 8 + 32 * pass; }
  __device__ static bool copies(int panel) { return (TILE >= 32 || row(0) < TILE) && (panel < LATENT_PANELS || CELLS * lane() < 64); }

  __device__ static u32 place(int pass, int panel) {
    const u32 own = IS_KV_FP8 ? lane() / 4 * CELL_PANEL_BYTES + swizzled(row(0), lane() % 4 * 2 + lane() / 4) : swizzled(row(0), lane());
    return own + 32 * pass * 128 + panel * CELL_PANEL_BYTES;
  }

  __device__ void begin_item(Work work) {
    at = work.items[index].begin, last_position = work.position_of(work.items[index], ROWS);
  }

  __device__ Tokens find_next(Work work, const Pages& pages, const int* selected, int budget) {
    Tokens tokens{};
    if (index > work.last) return tokens;
    const LatentItem& item = work.items[index];
    const int end = min(item.end, last_position + 1);
    const int* list = selected + u32(item.first_row) / NUM_HEADS * ((u32(budget) + 3) / 4 * 4);
    int positions[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      positions[pass] = min(at + row(pass), end - 1);
      if (last_position >= budget) positions[pass] = list[positions[pass]];
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const Cell* cells = pages.row<CELLS_PER_TOKEN>(item.slot, positions[pass]);
      tokens.cells[pass] = at + row(pass) < end ? cells + CELLS * lane() : nullptr;
    }
    at += TILE;
    if (at >= item.end && ++index <= work.last) begin_item(work);
    return tokens;
  }

  __device__ static void start(const Tokens& tokens, int stage, const Pages& pages) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const bool is_token = tokens.cells[pass];
      const Cell* cells = is_token ? tokens.cells[pass] : reinterpret_cast<const Cell*>(pages.first_block);
#pragma unroll
      for (int panel = 0; panel <= LATENT_PANELS; panel += PANELS_AT_ONCE) {
        const int first = min(64 * panel, KV_RANK), width = panel < LATENT_PANELS ? KV_RANK - first : ROPE_SIZE;
        const bool is_inside = width >= 64 * PANELS_AT_ONCE || CELLS * lane() < width;
        if (copies(panel)) copy_async(address_of(stage) + place(pass, panel), cells + first, is_token && is_inside);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Waits for the thread's part of a tile, after which LATER more were started.
  template <int LATER>
  __device__ static void finish(int stage) {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
    if constexpr (IS_KV_FP8) {
      char* tile = shared + stage * STAGE_BYTES;
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++)
#pragma unroll
        for (int panel = 0; panel <= LATENT_PANELS; panel += PANELS_AT_ONCE) {
          if (!copies(panel)) continue;
          const uint4 landed = load(tile + place(pass, panel));
          const uint4 cells = lane() < 4 ? landed : uint4{landed.z, landed.w, landed.x, landed.y};
          store(tile + place(pass, panel), vector_of(cells, 0));
          store(tile + (place(0, 0) ^ 16) + (place(pass, panel) - place(0, 0)), vector_of(cells, 1));
        }
    }
  }
};

__device__ inline void mix_tiles(Work work, int first_column, Element* mixed, Element* partials, const Pages& pages,
                                 const int* selected, int budget) {
  Fetcher fetcher{work.first};
  fetcher.begin_item(work);
  Fetcher::Tokens first[STAGES];
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) first[stage] = fetcher.find_next(work, pages, selected, budget);
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) Fetcher::start(first[stage], stage, pages);
  Fetcher::finish<2>(0);
  meet<SCORERS + MIXERS>();
  Fetcher::finish<1>(1);

  for (int index = work.first, stage = STAGES - 1; index <= work.last; index++) {
    float c[MIXED_WIDTH / 16][4] = {};
    for (int left = work.items[index].end - work.items[index].begin; left > 0; left -= TILE) {
      stage = after(stage);
      meet<SCORERS + MIXERS>();
      const float2 shrink = shrink_of(stage);
      if (__any_sync(ALL_LANES, shrink.x != 1 || shrink.y != 1)) {
#pragma unroll
        for (int i = 0; i < MIXED_WIDTH / 4; i++) c[i / 4][i % 4] *= i % 4 < 2 ? shrink.x : shrink.y;
      }
      start_mix(c, address_of(stage) + LAST_PANEL, address_of(stage) + first_column / 64 * CELL_PANEL_BYTES);
      const Fetcher::Tokens next = fetcher.find_next(work, pages, selected, budget);
      await_mix(c);
      meet<MIXERS>();
      Fetcher::start(next, stage, pages);
      Fetcher::finish<1>(after(after(stage)));
    }

    const LatentItem& item = work.items[index];
    Element* results = item.first_partial < 0 ? mixed + u64(item.first_row) * MIXED_WIDTH : partials + item.first_partial * MIXED_WIDTH;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (own_row(half) >= item.num_rows) break;
      Element* to = results + own_row(half) * MIXED_WIDTH + first_column + threadIdx.x % 4 * VECTOR;
#pragma unroll
      for (int j = 0; j < MIXED_WIDTH / 64; j++) {
        float values[VECTOR];
        gather_row(values, c + 4 * j, half);
        __stcg(reinterpret_cast<uint4*>(to + 32 * j), pack(values));
      }
    }
  }
  await_own_copies();
}

extern "C" __global__ void __launch_bounds__(SCORERS + MIXERS, 1)
attend(Element* mixed, Partials partials, const Element* absorbed, Pages pages, float scale_log2, const int* bounds,
       const LatentItem* items, const Token* tokens, const int* selected, int budget) {
  const Work work{items, tokens, bounds[blockIdx.x], bounds[blockIdx.x + 1] - 1};
  if (leaves_early(work.first <= work.last)) return;
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);  // So the compiler knows that a warp stays together.
  await_previous_kernel();
  if (warpgroup == 0) {
    become_scorer();
    score_tiles(work, absorbed, scale_log2, partials.log_totals);
  } else {
    become_mixer();
    mix_tiles(work, (warpgroup - 1) * MIXED_WIDTH / 2, mixed, partials.mixed, pages, selected, budget);
  }
}
EXPORT(attend, SCORERS + MIXERS, SHRINKS_AT + STAGES * ROWS * sizeof(float))
