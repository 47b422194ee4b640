// Prefill attention with mma, for any GPU and head size. A warp takes two bands, and a tile is 64 tokens.
//
// Shared memory holds Q, one K tile and one V tile: V arrives while Q K^T is computed, and the next K while P V is.
// FP8 cells land in the first half of their chunk, and the thread that asked for them widens them there.
//
// Heads of 256 would overflow both registers and shared memory, so there a warp has one band and a tile 32 tokens.
// With heads of 512 a tile is 16 tokens, and a block takes an item's rows 64 at a time.
#include "attention/prefill.cuh"
#include "common/shared_memory.cuh"

constexpr int ROWS = HEAD_SIZE > 256 ? 64 : 128, BANDS = HEAD_SIZE > 128 ? 1 : 2, WARP_ROWS = 16 * BANDS;
constexpr int TILE = HEAD_SIZE > 256 ? 16 : 32 * BANDS, THREADS = ROWS / WARP_ROWS * 32;
// In shared memory, 16-byte chunks are swizzled by row, so that ldmatrix meets no bank conflict. That needs rows of a
// power of two, so heads of 96 leave some room unused.
constexpr int CHUNKS = HEAD_SIZE / VECTOR, ROW_CHUNKS = (CHUNKS + 7) / 8 * 8, ROW_BYTES = 16 * ROW_CHUNKS;
constexpr int ROWS_PER_LOAD = THREADS / ROW_CHUNKS;

__device__ inline u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

__device__ inline void attend(const AttentionLayer& layer, const PagedCache& cache, const PrefillWork& work,
                              const PrefillItem& item, int column, int first_row) {
  const u32 q_tile = shared_address(0), k_tile = q_tile + ROWS * ROW_BYTES, v_tile = k_tile + TILE * ROW_BYTES;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, kv_head = kv_head_of(column);
  const int own_row = threadIdx.x / ROW_CHUNKS, own_chunk = threadIdx.x % ROW_CHUNKS;  // In the copies.
  const bool copies = CHUNKS == ROW_CHUNKS || own_chunk < CHUNKS;
  const int first_band = first_row / 16 + BANDS * warp, begin = item.begin, end = item.end;
  const int* table = cache.table(item.slot);
  auto own_place = [&](int first) { return swizzled(own_row + first % 8, own_chunk) + first / 8 * 8 * ROW_BYTES; };

  int blocks[TILE / PAGE];
  auto find_blocks = [&](int at) {
#pragma unroll
    for (int page = 0; page < TILE / PAGE; page++) blocks[page] = table[min(at + page * PAGE, end - 1) / BLOCK_SIZE];
  };
  auto fetch = [&](u32 tile, int plane, int at) {
    if (!copies) return;
#pragma unroll
    for (int first = 0; first < TILE; first += ROWS_PER_LOAD) {
      const int row = first + own_row;
      const Cell* cells = cache.key(blocks[first / PAGE], kv_head, at + row) + plane + own_chunk * VECTOR;
      (IS_KV_FP8 ? copy_half_async : copy_async)(tile + own_place(first), cells, at + row < end);
    }
  };
  auto convert_own = [&](u32 tile, int rows) {
    await_own_copies();
    char* own = shared + (tile - q_tile);
#pragma unroll
    for (int first = 0; copies && first < rows; first += ROWS_PER_LOAD) {
      const uint4 chunk = load(own + own_place(first));
      store(own + own_place(first), tile == q_tile ? to_operands(chunk) : vector_of(chunk, 0));
    }
  };
  auto await_tile = [&](u32 tile) {
    if (IS_KV_FP8) convert_own(tile, TILE);
    await_copies();
  };

  find_blocks(begin);
  for (int row = own_row; copies && row < ROWS; row += ROWS_PER_LOAD) {
    const Element* query = layer.queries + item.element_of(first_row + row, kv_head, layer.qkv_width);
    copy_async(q_tile + swizzled(row, own_chunk), query + own_chunk * VECTOR, first_row + row < item.num_rows);
  }
  fetch(k_tile, 0, begin);
  if (IS_KV_FP8 && IS_BF16) convert_own(q_tile, ROWS);

  // Where this lane points ldmatrix for the first 16 x 16 of each tile; XOR with 32 * n moves 16 dimensions along.
  const u32 q_lane = q_tile + swizzled(WARP_ROWS * warp + lane % 16, lane / 16);
  const u32 k_lane = k_tile + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  const u32 v_lane = v_tile + swizzled(lane % 16, first_dimension_of(column) / VECTOR + lane / 16);
  Band bands[BANDS];

  for (int at = begin; at < end; at += TILE) {
    await_tile(k_tile);
    fetch(v_tile, KEY_TO_VALUE, at);
    find_blocks(at + TILE);

    float scores[BANDS][TILE / 8][4] = {};
#pragma unroll
    for (int d = 0; d < HEAD_SIZE / 16; d++) {
      uint4 q[BANDS];
#pragma unroll
      for (int m = 0; m < BANDS; m++) q[m] = load_matrices((q_lane ^ 32 * d) + m * 16 * ROW_BYTES);
#pragma unroll
      for (int n = 0; n < TILE / 16; n++) {
        const uint4 k = load_matrices((k_lane ^ 32 * d) + n * 16 * ROW_BYTES);
#pragma unroll
        for (int m = 0; m < BANDS; m++) {
          mma_operands(scores[m][2 * n], q[m].x, q[m].y, q[m].z, q[m].w, k.x, k.y);
          mma_operands(scores[m][2 * n + 1], q[m].x, q[m].y, q[m].z, q[m].w, k.z, k.w);
        }
      }
    }

    await_tile(v_tile);
    if (at + TILE < end) fetch(k_tile, 0, at + TILE);

#pragma unroll
    for (int m = 0; m < BANDS; m++) item.mask(scores[m], first_band + m, at, layer);
#pragma unroll
    for (int m = 0; m < BANDS; m++) bands[m].weigh(scores[m], {layer.scale_log2, layer.scale_log2}), bands[m].rescale();

#pragma unroll
    for (int n = 0; n < TILE / 16; n++) {
      uint4 p[BANDS];
#pragma unroll
      for (int m = 0; m < BANDS; m++) p[m] = to_operands(scores[m][2 * n], scores[m][2 * n + 1]);
#pragma unroll
      for (int d = 0; d < VALUE_SIZE / 16; d++) {
        const uint4 v = load_matrices_transposed((v_lane ^ 32 * d) + n * 16 * ROW_BYTES);
#pragma unroll
        for (int m = 0; m < BANDS; m++) {
          mma_operands(bands[m].mixed[2 * d], p[m].x, p[m].y, p[m].z, p[m].w, v.x, v.y);
          mma_operands(bands[m].mixed[2 * d + 1], p[m].x, p[m].y, p[m].z, p[m].w, v.z, v.w);
        }
      }
    }
  }

#pragma unroll
  for (int m = 0; m < BANDS; m++) bands[m].finish(layer, work, item, column, first_band + m);
}

// The grid covers a bucket that is one long run. Many short runs make more items, and blocks then take several.
extern "C" __global__ void __launch_bounds__(THREADS, BANDS)
prefill_attention(AttentionLayer layer, PagedCache cache, PrefillWork work) {
  for (int index = blockIdx.y; index < *work.num_items; index += gridDim.y) {
    const PrefillItem item = work.items[index];
    for (int first_row = 0; first_row < item.num_rows; first_row += ROWS) attend(layer, cache, work, item, blockIdx.x, first_row);
  }
}
EXPORT(prefill_attention, THREADS, (ROWS + 2 * TILE) * ROW_BYTES)
