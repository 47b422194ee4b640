// Merges the partial results of a decode: first those of a block's warps, and then those of the blocks that share a row.
#pragma once
#include "attention/decode_items.cuh"

// A thread merges four dimensions at a time, in as many turns as its head needs.
constexpr int SLICES_PER_HEAD = BAND_ROWS > 4 ? 16 : BAND_ROWS > 2 ? 32 : 64;
constexpr int TURNS = (HEAD_SIZE - 1) / (4 * SLICES_PER_HEAD) + 1;
// One block would take long to read all splits of a long context, so they are merged in a tree with this many branches.
constexpr int BRANCHES = 16;
// The partials are [split items][ITEM_TOKENS][NUM_HEADS], and the counters [split items][BANDS][gridDim.x].
constexpr int ITEM_PARTIALS = ITEM_TOKENS * NUM_HEADS;

// Unnormalised: `values` and `total` are both relative to the score `top`, in base 2.
struct alignas(16) Partial {
  float values[HEAD_SIZE], top, total;
};

// A thread's dimensions of a Partial.
struct Slice {
  float4 values[TURNS] = {};
  float top = LOWEST_TOP, total = 0;

  __device__ static int dimension(int turn) { return 4 * (turn * SLICES_PER_HEAD + threadIdx.x % SLICES_PER_HEAD); }
  __device__ static bool has(int turn) { return HEAD_SIZE % (4 * SLICES_PER_HEAD) == 0 || dimension(turn) < HEAD_SIZE; }

  // What another block wrote must not come from L1.
  template <bool IS_GLOBAL>
  __device__ void read(const Partial& from) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const float4* four = reinterpret_cast<const float4*>(from.values + dimension(turn));
      if (has(turn)) values[turn] = IS_GLOBAL ? __ldcg(four) : *four;
    }
    const float2* sums = reinterpret_cast<const float2*>(&from.top);
    const float2 both = IS_GLOBAL ? __ldcg(sums) : *sums;
    top = both.x, total = both.y;
  }

  __device__ void write(Partial& to) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (has(turn)) *reinterpret_cast<float4*>(to.values + dimension(turn)) = values[turn];
    if (dimension(0) == 0) to.top = top, to.total = total;
  }

  // Adds up to MOST partials that lie `step` apart. They are all read before any is used, so the reads overlap.
  template <int MOST, bool IS_GLOBAL>
  __device__ void add(const Partial* first, int step, int count) {
    Slice others[MOST];
#pragma unroll
    for (int i = 0; i < MOST; i++)
      if (i < count) others[i].template read<IS_GLOBAL>(first[i * step]);
    Slice sum;
    sum.top = top;
#pragma unroll
    for (int i = 0; i < MOST; i++) sum.top = fmaxf(sum.top, others[i].top);
    sum.add_below_top(*this);
#pragma unroll
    for (int i = 0; i < MOST; i++) sum.add_below_top(others[i]);
    *this = sum;
  }

  __device__ void finish(const AttentionLayer& layer, int row, int head) const {
    const float scale = layer.normaliser(head, top, total);
    float4 results[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      float4& four = results[turn] = values[turn];
      four.x *= scale, four.y *= scale, four.z *= scale, four.w *= scale;
      const u64 at = u64(row) * layer.qkv_width + head * HEAD_SIZE + dimension(turn);
      if (layer.gates && has(turn)) layer.gate(four.x, four.y, at), layer.gate(four.z, four.w, at + 2);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      uint2* to = reinterpret_cast<uint2*>(layer.output + (u64(row) * NUM_HEADS + head) * HEAD_SIZE + dimension(turn));
      if (has(turn)) *to = {pack(results[turn].x, results[turn].y), pack(results[turn].z, results[turn].w)};
    }
  }

 private:
  __device__ void add_below_top(const Slice& other) {
    const float weight = fast_exp2(other.top - top);
    total += weight * other.total;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const float4 four = other.values[turn];
      values[turn].x += weight * four.x, values[turn].y += weight * four.y;
      values[turn].z += weight * four.z, values[turn].w += weight * four.w;
    }
  }
};

// Returns whether this block is the one that ends up with a band's whole context in `slice`. `partials` has the thread's
// row of the first split, or is null for a thread with no row. At each level, the last of a node's branches goes on.
// A node's counter is that of its first split plus its level, which no other node of the band has.
__device__ inline bool merge_splits(Slice& slice, int split, int num_splits, Partial* partials, int* arrivals) {
  constexpr int AT_ONCE = TURNS == 1 ? 16 : TURNS <= 4 ? 8 : 4;  // As many as the registers hold.
  for (int level = 0, step = 1; step < num_splits; level++, step *= BRANCHES) {
    const int first = split & -(step * BRANCHES), count = min(BRANCHES, (num_splits - first - 1) / step + 1);
    if (count > 1) {
      if (partials) slice.write(partials[split * ITEM_PARTIALS]);
      __syncthreads();
      if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(arrivals + (first + level) * BANDS * gridDim.x, count)))
        return false;
      slice = {};
      for (int i = 0; partials && i < count; i += AT_ONCE)
        slice.add<AT_ONCE, true>(partials + (first + i * step) * ITEM_PARTIALS, step * ITEM_PARTIALS, count - i);
      __syncthreads();  // The next level writes over the first of these.
    }
    split = first;
  }
  return true;
}
