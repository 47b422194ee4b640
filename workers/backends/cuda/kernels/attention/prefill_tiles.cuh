// The shared memory of the wgmma prefill, and the warps that fill it with keys and values.
//
// It holds a ring of stages, each with a tile of keys and one of values; then the queries; then the tiles' barriers.
// A tile is [panels][TILE tokens][128 bytes], with 16-byte chunks swizzled by token % 8. TMA brings whole tiles, a page
// and a panel at a time. Threads copy the others: an item's last, where leftovers must become zeros, and FP8 cells
// that have to be widened.
#pragma once
#include "attention/prefill.cuh"
#include "attention/products.cuh"
#include "common/shared_memory.cuh"

constexpr int KEYS = 0, VALUES = 1;
// With heads of 128, FP8 keys are multiplied as they are. FP8 values are always widened: wgmma cannot transpose them,
// and its FP8 sums are too coarse for a long context.
constexpr bool MULTIPLIES_FP8 = IS_KV_FP8 && HEAD_SIZE == 128;
// Wider heads leave fewer registers for scores, and less room for tiles.
constexpr int TILE = HEAD_SIZE <= 128 ? 128 : HEAD_SIZE == 256 ? 80 : 32;
constexpr int STAGES = HEAD_SIZE > 128 ? 2 : HEAD_SIZE == 128 && !MULTIPLIES_FP8 ? 3 : 4;
// With only two stages a tile must be widened quickly, so two warps share its panels.
constexpr int PARTS = IS_KV_FP8 && STAGES == 2 ? 2 : 1;
constexpr int TILE_PANEL_BYTES = TILE * PANEL_ROW_BYTES;
constexpr int KEY_PANELS = HEAD_SIZE / (MULTIPLIES_FP8 ? 128 : 64), VALUE_PANELS = VALUE_SIZE / 64;
constexpr int STAGE_BYTES = (KEY_PANELS + VALUE_PANELS) * TILE_PANEL_BYTES, QUERIES_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = QUERIES_AT + ITEM_ROWS * HEAD_SIZE * sizeof(Element), SHARED_BYTES = BARRIERS_AT + 32 * STAGES;

// The place of the block's nth tile of keys or of values, counted over all of its tasks.
struct Buffer {
  u32 kind, n;

  __device__ u32 offset() const { return n % STAGES * STAGE_BYTES + kind * KEY_PANELS * TILE_PANEL_BYTES; }
  __device__ u32 address() const { return shared_address(offset()); }
  __device__ Barrier filled() const { return {shared_address(BARRIERS_AT + 32 * (n % STAGES) + 16 * kind)}; }
  __device__ Barrier emptied() const { return {filled().address + 8}; }

  __device__ void open() const { filled().open(32 * PARTS), emptied().open(BANDS_PER_ITEM); }
  __device__ void await_filled() const { filled().await(n / STAGES); }
  __device__ void await_emptied() const { emptied().await(n / STAGES - 1); }
  __device__ void release() const { if (threadIdx.x % 32 == 0) emptied().arrive(); }
};

struct Task {
  PrefillItem item;
  int column;
};

// A task is one column of one item. Items come longest first, so dealing them there and back evens the blocks out.
struct Tasks {
  const PrefillItem* items;
  u32 num_items;

  __device__ static u32 index(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }
  __device__ bool has(u32 round) const { return index(round) < num_items * COLUMNS; }
  __device__ Task operator[](u32 round) const { return {items[index(round) / COLUMNS], int(index(round) % COLUMNS)}; }
};

// The cache as a matrix with a row for each token and head. With no `rows_per_block`, it cannot be seen as one.
struct CacheMatrix {
  const Matrix& matrix;
  int rows_per_block;
};

// Fills one part of a tile of one kind. Each warp of the loading warpgroup does that by itself.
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
    if constexpr (WIDENS) widen();
    else if (rows.rows_per_block && at + TILE <= task.item.end) return copy_by_tma(rows);
    else copy_by_threads();
    publish_to_products();
    buffer.filled().arrive();
  }

 private:
  __device__ int first_dimension() const {
    return (KIND == KEYS ? 0 : first_dimension_of(task.column)) + part * PANELS * PANEL_CELLS;
  }

  __device__ u32 first_byte() const { return buffer.offset() + part * PANELS * TILE_PANEL_BYTES; }

  __device__ int block_of(int page) const {
    return cache.block_of(task.item.slot, min(at + page * PAGE, task.item.end - 1));
  }

  __device__ void copy_by_tma(CacheMatrix rows) const {
    const u32 lane = threadIdx.x % 32, page = lane / PANELS, panel = lane % PANELS;
    const u32 head = KIND * NUM_KV_HEADS + kv_head_of(task.column);
    const int row = block_of(page) * rows.rows_per_block + head * BLOCK_SIZE + (at + page * PAGE) % BLOCK_SIZE;
    const int dimension = first_dimension() + panel * PANEL_CELLS;
    const u32 to = shared_address(first_byte()) + panel * TILE_PANEL_BYTES + page * PAGE * PANEL_ROW_BYTES;
    buffer.await_emptied();
    lane ? buffer.filled().arrive() : buffer.filled().arrive_expecting(PANELS * TILE_PANEL_BYTES);
    __syncwarp();
    if (page < TILE / PAGE) rows.matrix.copy_box(to, row, dimension, buffer.filled());
  }

  // The first cell of a page that is this warp's. Each lane gives the block of the page with its own number.
  __device__ const Cell* cells_of(int page, int own_block) const {
    const Cell* keys = cache.key(__shfl_sync(ALL_LANES, own_block, page), kv_head_of(task.column), at + page * PAGE);
    return keys + KIND * KEY_TO_VALUE + first_dimension();
  }

  // One copy by all lanes covers four rows of a panel.
  __device__ void copy_by_threads() const {
    const int lane = threadIdx.x % 32, own_row = lane / 8, own_chunk = lane % 8, own_block = block_of(lane);
    const u32 own_place = own_row * PANEL_ROW_BYTES + (own_chunk ^ own_row) * 16;
    buffer.await_emptied();
#pragma unroll 2
    for (int page = 0; page < TILE / PAGE; page++) {
      const Cell* cells = cells_of(page, own_block) + own_row * HEAD_SIZE + own_chunk * CELLS;
#pragma unroll
      for (int row = 0; row < PAGE; row += 4)
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
          copy_async(shared_address(place(own_place, panel, page, row)), cells + row * HEAD_SIZE + panel * PANEL_CELLS,
                     row < task.item.end - at - page * PAGE - own_row);
    }
    await_own_copies();
  }

  // The cells pass through registers, AHEAD reads at a time. One read by all lanes covers SPAN panels of STEP rows, and
  // becomes two chunks for each. Lanes alternate between two rows, so that either chunk is free of bank conflicts.
  __device__ void widen() const {
    constexpr int SPAN = PANELS > 1 ? 2 : 1, STEP = 8 / SPAN, AHEAD = 8;
    constexpr int PER_ROW = PANELS / SPAN, PER_PAGE = PAGE / STEP * PER_ROW, COUNT = TILE / PAGE * PER_PAGE;
    const u32 lane = threadIdx.x % 32, own_panel = lane / 8 % SPAN, own_chunk = lane % 4 * 2;
    const int own_row = lane / (8 * SPAN) * 2 + lane / 4 % 2, own_block = block_of(lane);
    const int own_cell = own_row * HEAD_SIZE + own_panel * PANEL_CELLS + own_chunk * VECTOR;
    const u32 own_place = own_panel * TILE_PANEL_BYTES + own_row * PANEL_ROW_BYTES + (own_chunk ^ own_row) * 16;
    uint4 ring[AHEAD];
    const Cell* cells;
    auto read = [&](int i) {
      const int page = i / PER_PAGE, row = i % PER_PAGE / PER_ROW * STEP;
      if (i % PER_PAGE == 0) cells = cells_of(page, own_block) + own_cell;
      const bool is_valid = row < task.item.end - at - page * PAGE - own_row;
      ring[i % AHEAD] = is_valid ? load_once(cells + row * HEAD_SIZE + i % PER_ROW * SPAN * PANEL_CELLS) : uint4{};
    };
#pragma unroll
    for (int i = 0; i < AHEAD; i++) read(i);
    buffer.await_emptied();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const u32 to = place(own_place, i % PER_ROW * SPAN, i / PER_PAGE, i % PER_PAGE / PER_ROW * STEP);
      store(shared + to, vector_of(ring[i % AHEAD], 0)), store(shared + (to ^ 16), vector_of(ring[i % AHEAD], 1));
      if (i + AHEAD < COUNT) read(i + AHEAD);
    }
  }

  // Moves a lane's place in the first rows on by whole panels, pages and steps of rows.
  __device__ u32 place(u32 own_place, int panel, int page, int row) const {
    return first_byte() + (own_place ^ row % 8 * 16) + panel * TILE_PANEL_BYTES + (page * PAGE + row) * PANEL_ROW_BYTES;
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
