// What both prefill kernels share.
//
// The query heads that share a KV head are laid out as consecutive rows (row = token * GROUP + head), so they share
// every load. An item is ITEM_ROWS such rows and a range of their context, which is walked in tiles with a running
// softmax. A band is 16 rows, held by one warp as results of mma: each lane has part of rows g and g + 8.
//
// A band's registers hold at most 256 dimensions of values. So a head of 512 is two columns, which compute the same
// scores, and each mix half of the values. Any other KV head is one column.
//
// Sparse attention walks the whole context too, and masks what a token has not selected.
#pragma once
#include "attention/layer.cuh"
#include "common/tiles.cuh"

constexpr int ITEM_ROWS = 128;
constexpr int VALUE_SIZE = HEAD_SIZE > 256 ? 256 : HEAD_SIZE, COLUMNS = NUM_KV_HEADS * HEAD_SIZE / VALUE_SIZE;
constexpr int VALUE_CHUNKS = VALUE_SIZE / VECTOR, BANDS_PER_ITEM = ITEM_ROWS / 16;

__device__ inline int kv_head_of(u32 column) { return column / (HEAD_SIZE / VALUE_SIZE); }
__device__ inline int first_dimension_of(u32 column) { return column % (HEAD_SIZE / VALUE_SIZE) * VALUE_SIZE; }

struct PrefillItem {
  int slot, first_token, start;  // Of the whole run of tokens: its row of the step, and its position.
  int offset, num_rows;          // This item's rows among the run's.
  int begin, end;                // Its range of the context. `begin` is a multiple of PAGE.
  int first_split, split, num_splits;  // If items share these rows, their partial results begin at `first_split`.

  __device__ int position_of(int row) const { return start + u32(offset + row) / GROUP; }
  __device__ int token_of(int row) const { return first_token + u32(offset + row) / GROUP; }
  __device__ int head_of(int row, int kv_head) const { return kv_head * GROUP + u32(offset + row) % GROUP; }

  // Where a row begins in a tensor of [tokens, width]. Those past the last give the last.
  __device__ u64 element_of(int row, int kv_head, int width) const {
    row = min(row, num_rows - 1);
    return u64(token_of(row)) * width + head_of(row, kv_head) * HEAD_SIZE;
  }

  // Hides what a band must not see of the tile that begins `at`. Most tiles are seen whole.
  template <int N>
  __device__ void mask(float (&scores)[N][4], int band, int at, const AttentionLayer& layer) const {
    if (IS_SPARSE) hide_unselected(scores, band, at, layer.selection);
    const int window = layer.window;
    if (at + 8 * N <= min(end, position_of(16 * band) + 1) && at > position_of(16 * band + 15) - window) return;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = min(16 * band + 8 * half + g, num_rows - 1), position = position_of(row);
      const int last = min(layer.last_seen ? layer.last_seen[token_of(row)] : position, end - 1);
      const u32 num_visible = max(0, last - (position - window)), distance = last - at - 2 * t;
#pragma unroll
      for (int i = 0; i < 2 * N; i++)  // A token after the last wraps around to a great distance.
        if (distance - (i / 2 * 8 + i % 2) >= num_visible) scores[i / 2][2 * half + i % 2] = MINUS_INFINITY;
    }
  }

  template <int N>
  __device__ void hide_unselected(float (&scores)[N][4], int band, int at, const Selection& selection) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32* words = selection.marks_of(token_of(min(16 * band + 8 * half + g, num_rows - 1)));
      const unsigned short* pages = reinterpret_cast<const unsigned short*>(words) + u32(at) / PAGE;
#pragma unroll
      for (int i = 0; i < 2 * N; i++)
        if (!(pages[i / 4] >> 2 * t & 1 << i % 4 / 2 * 8 + i % 2)) scores[i / 2][2 * half + i % 2] = MINUS_INFINITY;
    }
  }
};

// A band of a split item as its lanes hold it, unnormalised.
struct PartialBand {
  float4 sums[32], mixed[VALUE_CHUNKS][32];
};

struct PrefillWork {
  const int* num_items;
  const PrefillItem* items;
  PartialBand* partials;  // [split items, COLUMNS, BANDS_PER_ITEM]
  int* arrivals;          // The same.
};

// The running softmax of a band, and the values that it has mixed so far.
struct Band {
  // The weights are relative to `top`, which follows the largest score only when that gets this far ahead, in base 2.
  // So `mixed` seldom needs rescaling, and a weight still fits in float16.
  static constexpr float HEADROOM = 8;

  float top[2] = {LOWEST_TOP, LOWEST_TOP}, total[2] = {}, shrink[2];
  float mixed[VALUE_CHUNKS][4] = {};

  // Turns dot products into weights. They may be relative to a new top, to which `rescale` then brings `mixed`.
  template <int N>
  __device__ void weigh(float (&scores)[N][4], const float (&scale_log2)[2]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float largest = fmaxf(scores[0][2 * half], scores[0][2 * half + 1]);
#pragma unroll
      for (int i = 1; i < N; i++) largest = fmaxf(largest, fmaxf(scores[i][2 * half], scores[i][2 * half + 1]));
      largest = quad_max(largest) * scale_log2[half];
      raise_top(half, largest > top[half] + HEADROOM ? largest : top[half]);
#pragma unroll
      for (int i = 0; i < 2 * N; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        total[half] += score = fast_exp2(score * scale_log2[half] - top[half]);
      }
    }
  }

  __device__ void rescale() {
    if (__all_sync(ALL_LANES, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < 4 * VALUE_CHUNKS; i++) mixed[i / 4][i % 4] *= shrink[i % 4 / 2];
  }

  // Writes the band's results. Of the items that share its rows, the last to end does that for all.
  __device__ void finish(const AttentionLayer& layer, const PrefillWork& work, const PrefillItem& item, int column, int band) {
    if (16 * band >= item.num_rows || (item.num_splits > 1 && !merge_splits(work, item, column, band))) return;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, kv_head = kv_head_of(column);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = 16 * band + 8 * half + g;
      if (layer.gates) {
        const u64 at = item.element_of(row, kv_head, layer.qkv_width) + first_dimension_of(column) + 2 * t;
#pragma unroll
        for (int i = 0; i < VALUE_CHUNKS; i++) layer.gate(mixed[i][2 * half], mixed[i][2 * half + 1], at + i * VECTOR);
      }
      const float scale = layer.normaliser(item.head_of(row, kv_head), top[half], quad_sum(total[half]));
      auto result = [&](int i) { return pack(mixed[i][2 * half] * scale, mixed[i][2 * half + 1] * scale); };
      // Neighbouring lanes trade halves of two chunks, so that the four of a row write a whole 32-byte sector.
      Element* to = layer.output + item.element_of(row, kv_head, NUM_HEADS * HEAD_SIZE) + first_dimension_of(column);
#pragma unroll
      for (int i = 0; i < VALUE_CHUNKS; i += 2) {
        const u32 even = result(i), odd = result(i + 1), other = __shfl_xor_sync(ALL_LANES, t % 2 ? even : odd, 1);
        uint2* four = reinterpret_cast<uint2*>(to + (i + t % 2) * VECTOR + t / 2 * 4);
        if (row < item.num_rows) *four = {t % 2 ? other : even, t % 2 ? odd : other};
      }
    }
  }

 private:
  __device__ void raise_top(int half, float new_top) {
    shrink[half] = fast_exp2(top[half] - new_top);
    top[half] = new_top, total[half] *= shrink[half];
  }

  // They are summed in one order whichever ends last, so that the result does not depend on that.
  __device__ bool merge_splits(const PrefillWork& work, const PrefillItem& item, int column, int band) {
    constexpr int STEP = COLUMNS * BANDS_PER_ITEM;
    const int lane = threadIdx.x % 32, first = item.first_split * STEP + column * BANDS_PER_ITEM + band;
    PartialBand& own = work.partials[first + item.split * STEP];
    own.sums[lane] = {top[0], top[1], total[0], total[1]};
#pragma unroll
    for (int i = 0; i < VALUE_CHUNKS; i++) own.mixed[i][lane] = {mixed[i][0], mixed[i][1], mixed[i][2], mixed[i][3]};
    __syncwarp();
    const bool is_last = lane == 0 && arrives_last(work.arrivals + first, item.num_splits);
    __syncwarp();
    if (!__any_sync(ALL_LANES, is_last)) return false;

    *this = {};
#pragma unroll 1
    for (int split = 0; split < item.num_splits; split++) {
      const PartialBand& other = work.partials[first + split * STEP];
      const float4 sums = __ldcg(other.sums + lane);
      raise_top(0, fmaxf(top[0], sums.x)), raise_top(1, fmaxf(top[1], sums.y));
      const float weights[] = {fast_exp2(sums.x - top[0]), fast_exp2(sums.y - top[1])};
      total[0] += weights[0] * sums.z, total[1] += weights[1] * sums.w;
#pragma unroll
      for (int i = 0; i < VALUE_CHUNKS; i++) {
        const float4 four = __ldcg(other.mixed[i] + lane);
        const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; j++) mixed[i][j] = mixed[i][j] * shrink[j / 2] + values[j] * weights[j / 2];
      }
    }
    return true;
  }
};

// The weights of 16 tokens, as the first operand of a product.
__device__ inline uint4 to_operands(const float (&a)[4], const float (&b)[4]) {
  return {to_operands(a[0], a[1]), to_operands(a[2], a[3]), to_operands(b[0], b[1]), to_operands(b[2], b[3])};
}
