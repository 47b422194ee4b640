// The shared memory of the wgmma prefill, and the warps that fill it with keys and values.
//
// It holds a ring of stages, each with a tile of keys and one of values; then the queries; then the tiles' barriers.
// A tile is [panels][TILE tokens][128 bytes], with 16-byte chunks swizzled by token % 8. TMA brings whole tiles, a page
// and a panel at a time. Threads copy the others: an item's last, where leftovers must become zeros, and FP8 cells
// that have to be widened.
#pragma once
#include "attention/prefill.cuh"
#include "attention/products.cuh"

constexpr int KEYS = 0, VALUES = 1, ROWS = 128, BANDS = ROWS / 16, CLUSTER = ITEM_ROWS / ROWS;
// With heads of 128, FP8 keys are multiplied as they are. FP8 values are always widened: wgmma cannot transpose them,
// and its FP8 sums are too coarse for a long context.
constexpr bool MULTIPLIES_FP8 = IS_KV_FP8 && HEAD_SIZE == 128;
// Wider heads leave fewer registers for scores, and less room for tiles.
#ifndef WIDE_TILE
#define WIDE_TILE 80
#endif
constexpr int TILE = HEAD_SIZE <= 128 ? 128 : HEAD_SIZE == 256 ? WIDE_TILE : 32;
constexpr int STAGES = HEAD_SIZE > 128 ? 2 : HEAD_SIZE == 128 && !MULTIPLIES_FP8 ? 3 : 4;
#ifndef WIDE_PARTS
#define WIDE_PARTS 1
#endif
#ifndef DIRECT
#define DIRECT 0
#endif
// With two stages a tile must be filled quickly, so two warps share its panels.
constexpr int PARTS = STAGES == 2 ? WIDE_PARTS : 1;
constexpr int TILE_PANEL_BYTES = TILE * PANEL_ROW_BYTES;
constexpr int KEY_PANELS = HEAD_SIZE / (MULTIPLIES_FP8 ? 128 : 64), VALUE_PANELS = VALUE_SIZE / 64;
constexpr int STAGE_BYTES = (KEY_PANELS + VALUE_PANELS) * TILE_PANEL_BYTES, QUERIES_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = QUERIES_AT + ROWS * HEAD_SIZE * sizeof(Element), SHARED_BYTES = BARRIERS_AT + 32 * STAGES;

extern __shared__ __align__(1024) char shared[];

__device__ inline u32 shared_address(u32 offset) { return __cvta_generic_to_shared(shared) + offset; }
__device__ inline u32 cluster_rank() { return blockIdx.x % CLUSTER; }

// The place of the block's nth tile of keys or of values, counted over all of its tasks.
struct Buffer {
  u32 kind, n;

  __device__ u32 offset() const { return n % STAGES * STAGE_BYTES + kind * KEY_PANELS * TILE_PANEL_BYTES; }
  __device__ u32 address() const { return shared_address(offset()); }
  __device__ Barrier filled() const { return {shared_address(BARRIERS_AT + 32 * (n % STAGES) + 16 * kind)}; }
  __device__ Barrier emptied() const { return {filled().address + 8}; }

  __device__ void open() const { filled().open(32 * PARTS), emptied().open(BANDS * CLUSTER); }
  __device__ void await_filled() const { filled().await(n / STAGES); }
  __device__ void await_emptied() const { emptied().await(n / STAGES - 1); }

  __device__ void release() const {
    const u32 lane = threadIdx.x % 32;
    if (lane < CLUSTER) CLUSTER == 1 ? emptied().arrive() : emptied().arrive_in(lane);
  }
};

struct Task {
  PrefillItem item;
  int column;
};

// A task is one column of one item. Items come longest first, so dealing them there and back evens the blocks out.
struct Tasks {
  const PrefillItem* items;
  u32 num_items, neighbours;

  __device__ bool has(u32 round) const { return index(round) < num_items * COLUMNS; }

  __device__ Task operator[](u32 round) const {
    const u32 first = index(round) / (neighbours * COLUMNS) * neighbours, rest = index(round) - first * COLUMNS;
    const u32 size = min(neighbours, num_items - first);
    return {items[first + rest % size], int(rest / size)};
  }

 private:
  __device__ static u32 index(u32 round) {
    const u32 own = blockIdx.x / CLUSTER, count = gridDim.x / CLUSTER;
    return round * count + (round % 2 ? count - 1 - own : own);
  }
};

// The cache as a matrix with a row for each token and head. With no `rows_per_block`, it cannot be seen as one.
struct CacheMatrix {
  const Matrix& matrix;
  int rows_per_block;
};

// Fills a tile of one kind. Each warp of the loading warpgroup does that by itself.
template <int KIND>
struct TileLoader {
  static constexpr int PANELS = (KIND == KEYS ? KEY_PANELS : VALUE_PANELS) / PARTS;
  static constexpr bool WIDENS = IS_KV_FP8 && (KIND == VALUES || !MULTIPLIES_FP8);
  static constexpr int PANEL_CELLS = WIDENS ? 64 : PANEL_ROW_BYTES / sizeof(Cell);

  const PagedCache& cache;
  const Task& task;
  Buffer buffer;
  int at, part;

  __device__ void fill(CacheMatrix rows) const {
    if (!WIDENS && rows.rows_per_block && at + TILE <= task.item.end) return copy_by_tma(rows);
    copy_by_threads();
    publish_to_products();
    buffer.filled().arrive();
  }

 private:
  __device__ int first_dimension() const {
    return (KIND == KEYS ? 0 : first_dimension_of(task.column)) + part * PANELS * PANEL_CELLS;
  }

  __device__ u32 first_byte() const { return buffer.offset() + part * PANELS * TILE_PANEL_BYTES; }

  __device__ int block_of(int page) const {
    return cache.table(task.item.slot)[u32(min(at + page * PAGE, task.item.end - 1)) / BLOCK_SIZE];
  }

  __device__ void copy_by_tma(CacheMatrix rows) const {
    const u32 lane = threadIdx.x % 32, page = lane / PANELS, panel = lane % PANELS, head = KIND * NUM_KV_HEADS + kv_head_of(task.column);
    const int row = block_of(page) * rows.rows_per_block + head * BLOCK_SIZE + (at + page * PAGE) % BLOCK_SIZE;
    const int dimension = first_dimension() + panel * PANEL_CELLS;
    const u32 to = shared_address(first_byte()) + panel * TILE_PANEL_BYTES + page * PAGE * PANEL_ROW_BYTES;
    buffer.await_emptied();
    lane ? buffer.filled().arrive() : buffer.filled().arrive_expecting(PANELS * TILE_PANEL_BYTES);
    __syncwarp();
    if (page >= TILE / PAGE) return;
    if (CLUSTER == 1) rows.matrix.copy_box(to, row, dimension, buffer.filled());
    else if (lane % CLUSTER == cluster_rank()) rows.matrix.share_box(to, row, dimension, buffer.filled(), (1 << CLUSTER) - 1);
  }

  // One copy by all lanes covers SPAN panels of STEP rows. Sixteen cells that will be widened land in the first of their
  // two chunks, and their lanes alternate between two rows, so that either chunk is free of bank conflicts.
  __device__ void copy_by_threads() const {
    constexpr int SPAN = WIDENS && PANELS > 1 ? 2 : 1, STEP = WIDENS ? 8 / SPAN : 4;
    const u32 lane = threadIdx.x % 32, own_panel = lane / 8 % SPAN, own_chunk = WIDENS ? lane % 4 * 2 : lane % 8;
    const int own_row = WIDENS ? lane / (8 * SPAN) * 2 + lane / 4 % 2 : lane / 8;
    const u32 own_place = own_panel * TILE_PANEL_BYTES + own_row * PANEL_ROW_BYTES + (own_chunk ^ own_row) * 16;
    auto place = [&](int panel, int page, int row) {
      return first_byte() + (own_place ^ row % 8 * 16) + panel * TILE_PANEL_BYTES + (page * PAGE + row) * PANEL_ROW_BYTES;
    };
    const int block = block_of(lane), own_cell = own_row * HEAD_SIZE + own_panel * PANEL_CELLS + own_chunk * (PANEL_CELLS / 8);

    if constexpr (WIDENS && DIRECT) {
      constexpr int PER_ROW = PANELS / SPAN, PER_PAGE = PAGE / STEP * PER_ROW, COUNT = TILE / PAGE * PER_PAGE, AHEAD = 8;
      uint4 ring[AHEAD];
      const Cell* cells;
      auto read = [&](int i) {
        const int page = i / PER_PAGE, row = i % PER_PAGE / PER_ROW * STEP, first = at + page * PAGE;
        if (i % PER_PAGE == 0)
          cells = cache.key(__shfl_sync(ALL_LANES, block, page), kv_head_of(task.column), first) + KIND * KEY_TO_VALUE + first_dimension() + own_cell;
        ring[i % AHEAD] = row < task.item.end - first - own_row ? load_once(cells + row * HEAD_SIZE + i % PER_ROW * SPAN * PANEL_CELLS) : uint4{};
      };
#pragma unroll
      for (int i = 0; i < AHEAD; i++) read(i);
      buffer.await_emptied();
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        const u32 to = place(i % PER_ROW * SPAN, i / PER_PAGE, i % PER_PAGE / PER_ROW * STEP);
        store(shared + to, vector_of(ring[i % AHEAD], 0)), store(shared + (to ^ 16), vector_of(ring[i % AHEAD], 1));
        if (i + AHEAD < COUNT) read(i + AHEAD);
      }
      return;
    }
    buffer.await_emptied();
#pragma unroll 2
    for (int page = 0; page < TILE / PAGE; page++) {
      const int first = at + page * PAGE;
      const Cell* cells = cache.key(__shfl_sync(ALL_LANES, block, page), kv_head_of(task.column), first) +
                          KIND * KEY_TO_VALUE + first_dimension() + own_cell;
#pragma unroll
      for (int row = 0; row < PAGE; row += STEP)
#pragma unroll
        for (int panel = 0; panel < PANELS; panel += SPAN)
          copy_async(shared_address(place(panel, page, row)), cells + row * HEAD_SIZE + panel * PANEL_CELLS,
                     row < task.item.end - first - own_row);
    }
    await_own_copies();
    if constexpr (WIDENS) {
#pragma unroll 2
      for (u32 i = 0; i < TILE / PAGE * PANELS / SPAN; i++) {
        const int page = i / (PANELS / SPAN), panel = i % (PANELS / SPAN) * SPAN;
        uint4 cells[PAGE / STEP];
#pragma unroll
        for (int j = 0; j < PAGE / STEP; j++) cells[j] = load(shared + place(panel, page, j * STEP));
#pragma unroll
        for (int j = 0; j < 2 * PAGE / STEP; j++)
          store(shared + (place(panel, page, j / 2 * STEP) ^ j % 2 * 16), vector_of(cells[j / 2], j % 2));
      }
    }
  }
};

// The warps of a kind take turns at its tiles, and run ahead into the next task. A barrier tells only two phases apart,
// so a kind has no more warps than there are stages.
template <int KIND, int WARPS>
__device__ inline void load_tiles(u32 warp, Tasks tasks, const PagedCache& cache, CacheMatrix rows) {
  static_assert(WARPS <= STAGES);
  for (u32 round = 0, n = 0; tasks.has(round); round++) {
    const Task task = tasks[round];
    for (int at = task.item.begin; at < task.item.end; at += TILE, n++)
      if (n % (WARPS / PARTS) == warp / PARTS) TileLoader<KIND>{cache, task, {KIND, n}, at, int(warp % PARTS)}.fill(rows);
  }
}
