// A band's queries in the wgmma prefill, and their product with a tile of keys.
//
// In shared memory, a warpgroup's queries are [panels][64 rows][128 bytes], swizzled as a tile is. Heads of up to 128
// move on into registers, which halves what a product reads from there, and frees the place for the next task's.
#pragma once
#include "attention/prefill_tiles.cuh"

constexpr int QUERY_PANEL_BYTES = 64 * PANEL_ROW_BYTES, QUERY_PANELS = HEAD_SIZE / 64, STEPS = HEAD_SIZE / 16;
// For an FP8 product, a query is scaled and rounded to e4m3. Up to this position a second product adds what the
// rounding lost, so that only long contexts, where attention is much of the work, trade accuracy for speed.
constexpr int LAST_EXACT_POSITION = 4096;
constexpr float LARGEST_E4M3 = 448;

struct Queries {
  static constexpr bool IN_REGISTERS = HEAD_SIZE <= 128;

  int warp;  // Among the eight that compute.
  float scale_log2[2];
  bool is_exact;
  uint4 fragments[STEPS];  // In FP8, the second half holds what the rounding lost.

  // Starts to copy a task's queries. No product may still need those of the task before from shared memory.
  __device__ void fetch(const AttentionLayer& layer, const Task& task, int band) const {
    if (!IN_REGISTERS) sync_warpgroup();
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int row = lane / 8, i = 0; i < 4; i++, row += 4) {
      const Element* query = layer.queries + task.item.element_of(16 * band + row, kv_head_of(task.column), layer.qkv_width);
#pragma unroll
      for (int chunk = lane % 8, panel = 0; panel < QUERY_PANELS; panel++, chunk += 8)
        copy_async(shared_address(place(row, chunk)), query + chunk * VECTOR, 16 * band + row < task.item.num_rows);
    }
  }

  // Waits for the copies, and makes operands of them.
  __device__ void take(const AttentionLayer& layer, const PrefillItem& item) {
    const int lane = threadIdx.x % 32;
    scale_log2[0] = scale_log2[1] = layer.scale_log2, is_exact = item.position_of(0) <= LAST_EXACT_POSITION;
    await_own_copies();
    __syncwarp();
    if constexpr (MULTIPLIES_FP8) {
      round_to_fp8(0), round_to_fp8(1);
    } else if constexpr (IN_REGISTERS) {
#pragma unroll
      for (int k = 0; k < STEPS; k++)
        fragments[k] = to_operands(load_matrices(shared_address(place(lane % 16, 2 * k + lane / 16))));
    } else {
      for (int k = 0; IS_KV_FP8 && IS_BF16 && k < STEPS; k++) {
        char* chunk = shared + place(lane % 16, 2 * k + lane / 16);
        store(chunk, to_operands(load(chunk)));
      }
      publish_to_products();
      sync_warpgroup();
    }
    __syncwarp();
  }

  template <int N>
  __device__ void start_scores(float (&scores)[N][4], Buffer buffer) const {
    const u64 keys = describe(buffer.address()), queries = describe(shared_address(first_byte()));
    if constexpr (MULTIPLIES_FP8) {
      is_exact ? start_fp8_scores<STEPS>(scores, keys) : start_fp8_scores<STEPS / 2>(scores, keys);
    } else {
      begin_products();
#pragma unroll
      for (int k = 0; k < STEPS; k++) {
        const u64 own_keys = advanced(keys, k / 4 * TILE_PANEL_BYTES + k % 4 * 32);
        if constexpr (IN_REGISTERS) multiply_keys(scores, fragments[k], own_keys, k > 0);
        else multiply_keys(scores, advanced(queries, k / 4 * QUERY_PANEL_BYTES + k % 4 * 32), own_keys, k > 0);
      }
      commit_products();
    }
  }

 private:
  template <int COUNT, int N>
  __device__ void start_fp8_scores(float (&scores)[N][4], u64 keys) const {
    begin_products();
#pragma unroll
    for (int k = 0; k < COUNT; k++) multiply_fp8_keys(scores, fragments[k], advanced(keys, k % 4 * 32), k > 0);
    commit_products();
  }

  __device__ u32 first_byte() const { return QUERIES_AT + warp / 4 * QUERY_PANELS * QUERY_PANEL_BYTES; }

  __device__ u32 place(u32 row, u32 chunk) const {
    return first_byte() + chunk / 8 * QUERY_PANEL_BYTES + (warp % 4 * 16 + row) * PANEL_ROW_BYTES + (chunk % 8 ^ row % 8) * 16;
  }

  __device__ void sync_warpgroup() const { asm volatile("bar.sync %0, 128;" ::"r"(3 + warp / 4) : "memory"); }

#if IS_KV_FP8
  // Of each 16 dimensions of rows g and g + 8, a lane holds the four from 4t.
  __device__ void round_to_fp8(int half) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float2 values[STEPS][2];
    float largest = 1e-20f;
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
      const Pair* four = reinterpret_cast<const Pair*>(shared + place(8 * half + g, i / 2 * 2 + t / 2) + t % 2 * 8);
      const float2 two = values[i / 2][i % 2] = to_floats(four[i % 2]);
      largest = fmaxf(largest, fmaxf(fabsf(two.x), fabsf(two.y)));
    }
    largest = quad_max(largest);
    const float scale = __fdividef(LARGEST_E4M3, largest);
    scale_log2[half] *= largest * (1 / LARGEST_E4M3);
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
      u32 rounded = 0, lost = 0;
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const float x = values[i][j].x * scale, y = values[i][j].y * scale;
        const u32 cells = to_cells(x, y);
        const float2 kept = from_cells(cells);
        rounded |= cells << 16 * j, lost |= to_cells(x - kept.x, y - kept.y) << 16 * j;
      }
      word(i / 2, i % 2 * 2 + half) = rounded, word((STEPS + i) / 2, i % 2 * 2 + half) = lost;
    }
  }

  __device__ u32& word(int k, int i) {
    return i == 0 ? fragments[k].x : i == 1 ? fragments[k].y : i == 2 ? fragments[k].z : fragments[k].w;
  }
#else
  __device__ void round_to_fp8(int half);
#endif
};
