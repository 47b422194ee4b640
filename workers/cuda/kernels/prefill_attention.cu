// Causal attention for runs of query tokens over a paged cache, which is bound by the tensor cores.
//
// The query heads that share a KV head are laid out as consecutive rows (row = token * GROUP + head), so they share
// every load. A block takes 128 such rows of one KV head, 32 to a warp, and walks the context in tiles of 64 tokens
// with a running softmax. Shared memory holds Q, one K tile and one V tile: V arrives while Q K^T is computed, and
// the next K while P V is. Its 16-byte chunks are swizzled by row, so that ldmatrix meets no bank conflict.
//
// Heads of 256 would overflow both registers and shared memory, so there a warp has 16 rows and a tile 32 tokens.
// FP8 cells land in the first half of their chunk, and the thread that asked for them widens them there.
#include "cache.cuh"
#include "tiles.cuh"
#include "window.cuh"

constexpr int BANDS = HEAD_SIZE > 128 ? 1 : 2, WARP_ROWS = 16 * BANDS;
constexpr int ROWS = 128, THREADS = ROWS / WARP_ROWS * 32, TILE = 32 * BANDS, PAGE = 16;
// The swizzle needs rows of a power of two, so heads of 96 leave some room unused.
constexpr int CHUNKS = HEAD_SIZE / VECTOR, ROW_CHUNKS = (CHUNKS + 7) / 8 * 8;
constexpr int ROW_BYTES = 16 * ROW_CHUNKS, ROWS_PER_LOAD = THREADS / ROW_CHUNKS;

struct PrefillItem {
  int first_row, slot, start, length;  // Of the whole run of tokens.
  int offset;                          // This item's first row among the run's length * GROUP.
};

__device__ inline u32 swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

__device__ inline void attend(Element* output, const Element* qkv, const Cell* cache, float scale_log2,
                              const PrefillItem& item, const int* table, int window) {
  extern __shared__ __align__(1024) char shared[];
  const u32 q_tile = __cvta_generic_to_shared(shared), k_tile = q_tile + ROWS * ROW_BYTES, v_tile = k_tile + TILE * ROW_BYTES;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, kv_head = blockIdx.x;
  const int own_row = threadIdx.x / ROW_CHUNKS, own_chunk = threadIdx.x % ROW_CHUNKS;  // In the copies.
  const bool copies = CHUNKS == ROW_CHUNKS || own_chunk < CHUNKS;
  const int num_rows = min(ROWS, item.length * GROUP - item.offset);
  auto position_of = [&](int row) { return item.start + (item.offset + row) / GROUP; };
  auto element_of = [&](int row, int width) {
    const int packed = item.offset + row;
    return u64(item.first_row + packed / GROUP) * width + (kv_head * GROUP + packed % GROUP) * HEAD_SIZE + own_chunk * VECTOR;
  };
  const int end = position_of(num_rows - 1) + 1, unmasked_end = position_of(0) + 1;
  const int begin = HAS_WINDOW ? max(0, unmasked_end - window) / PAGE * PAGE : 0;

  int blocks[TILE / PAGE];
  auto find_blocks = [&](int at) {
#pragma unroll
    for (int page = 0; page < TILE / PAGE; page++) blocks[page] = table[min(at + page * PAGE, end - 1) / BLOCK_SIZE];
  };
  auto fetch = [&](u32 tile, const Cell* from, int at) {
    if (!copies) return;
#pragma unroll
    for (int first = 0; first < TILE; first += ROWS_PER_LOAD) {
      const int row = first + own_row;
      const Cell* cells = from + key_offset(blocks[first / PAGE], kv_head, u32(at + row) % BLOCK_SIZE) + own_chunk * VECTOR;
      (IS_KV_FP8 ? copy_half_async : copy_async)(tile + swizzled(own_row, own_chunk) + first * ROW_BYTES, cells, at + row < end);
    }
  };
  auto convert_own = [&](u32 tile, int rows, auto convert) {
    await_own_copies();
    char* own = shared + (tile - q_tile) + swizzled(own_row, own_chunk);
#pragma unroll
    for (int first = 0; first < rows; first += ROWS_PER_LOAD)
      if (copies) store(own + first * ROW_BYTES, convert(own + first * ROW_BYTES));
  };
  auto await_tile = [&](u32 tile) {
    if (IS_KV_FP8) convert_own(tile, TILE, [](const char* cells) { return vector_of(load(cells), 0); });
    await_copies();
  };

  find_blocks(begin);
  for (int row = own_row; copies && row < ROWS; row += ROWS_PER_LOAD)
    copy_async(q_tile + swizzled(row, own_chunk), qkv + element_of(min(row, num_rows - 1), QKV_WIDTH), row < num_rows);
  fetch(k_tile, cache, begin);
  if (IS_KV_FP8 && IS_BF16) convert_own(q_tile, ROWS, [](const char* queries) { return to_operands(load(queries)); });

  // Where this lane points ldmatrix for the first 16 x 16 of each tile; XOR with 32 * n moves 16 dimensions along.
  const u32 q_lane = q_tile + swizzled(WARP_ROWS * warp + lane % 16, lane / 16);
  const u32 k_lane = k_tile + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  const u32 v_lane = v_tile + swizzled(lane % 16, lane / 16);
  // A row's window may begin after the first tile, and infinity less infinity would then make its sums NaN.
  const float lowest = HAS_WINDOW ? -1e30f : MINUS_INFINITY;
  float mixed[BANDS][HEAD_SIZE / 8][4] = {};
  float top[2][2] = {{lowest, lowest}, {lowest, lowest}}, total[2][2] = {};

  for (int at = begin; at < end; at += TILE) {
    await_tile(k_tile);
    fetch(v_tile, cache + KEY_TO_VALUE, at);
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
    if (at + TILE < end) fetch(k_tile, cache, at + TILE);

    if (at + TILE > unmasked_end || (HAS_WINDOW && at < end - window)) {
#pragma unroll
      for (int row = 0; row < 2 * BANDS; row++) {
        const int last_visible = position_of(WARP_ROWS * warp + 8 * row + g) - at - 2 * t;
#pragma unroll
        for (int i = 0; i < TILE / 4; i++) {
          const int token = i / 2 * 8 + i % 2;
          if (token > last_visible || (HAS_WINDOW && token <= last_visible - window))
            scores[row / 2][i / 2][row % 2 * 2 + i % 2] = MINUS_INFINITY;
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * BANDS; row++) {
      const int m = row / 2, half = row % 2;
      float new_top = top[m][half];
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) new_top = fmaxf(new_top, scores[m][i / 2][2 * half + i % 2]);
      new_top = quad_max(new_top);
      const float shrink = fast_exp2((top[m][half] - new_top) * scale_log2), shift = new_top * scale_log2;
      top[m][half] = new_top, total[m][half] *= shrink;
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) {
        float& score = scores[m][i / 2][2 * half + i % 2];
        total[m][half] += score = fast_exp2(score * scale_log2 - shift);
      }
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 4; i++) mixed[m][i / 2][2 * half + i % 2] *= shrink;
    }

#pragma unroll
    for (int n = 0; n < TILE / 16; n++) {
      uint4 p[BANDS];
#pragma unroll
      for (int m = 0; m < BANDS; m++) {
        const float(&a)[4] = scores[m][2 * n], (&b)[4] = scores[m][2 * n + 1];
        p[m] = {to_operands(a[0], a[1]), to_operands(a[2], a[3]), to_operands(b[0], b[1]), to_operands(b[2], b[3])};
      }
#pragma unroll
      for (int d = 0; d < HEAD_SIZE / 16; d++) {
        const uint4 v = load_matrices_transposed((v_lane ^ 32 * d) + n * 16 * ROW_BYTES);
#pragma unroll
        for (int m = 0; m < BANDS; m++) {
          mma_operands(mixed[m][2 * d], p[m].x, p[m].y, p[m].z, p[m].w, v.x, v.y);
          mma_operands(mixed[m][2 * d + 1], p[m].x, p[m].y, p[m].z, p[m].w, v.z, v.w);
        }
      }
    }
  }

  // Through Q's place in shared memory, so that the stores to global memory are whole vectors.
#pragma unroll
  for (int row = 0; row < 2 * BANDS; row++) {
    const int m = row / 2, half = row % 2;
    const float scale = 1 / quad_sum(total[m][half]);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
      *reinterpret_cast<u32*>(shared + swizzled(WARP_ROWS * warp + 8 * row + g, chunk) + 4 * t) =
          pack(mixed[m][chunk][2 * half] * scale, mixed[m][chunk][2 * half + 1] * scale);
  }
  __syncthreads();
  for (int row = own_row; copies && row < num_rows; row += ROWS_PER_LOAD)
    store(output + element_of(row, NUM_HEADS * HEAD_SIZE), load(shared + swizzled(row, own_chunk)));
  __syncthreads();
}

// The grid covers a bucket that is one long run. Many short runs make more items, and blocks then take several.
extern "C" __global__ void __launch_bounds__(THREADS, BANDS)
prefill_attention(Element* output, const Element* qkv, const Cell* cache, float scale_log2, const Counts* counts,
                  const PrefillItem* items, const int* block_table, int table_width WINDOW_PARAMETER) {
  for (int index = blockIdx.y; index < counts->prefill_items; index += gridDim.y) {
    const PrefillItem item = items[index];
    attend(output, qkv, cache, scale_log2, item, block_table + u64(item.slot) * table_width, window);
  }
}
