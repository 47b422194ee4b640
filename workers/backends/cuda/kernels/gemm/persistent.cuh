// What the GEMMs share whose blocks stay on their multiprocessors: the order of tiles, and a ring of stages.
#pragma once
#include "common/wgmma.cuh"

// Returns a tile's place among the rows, as x, and among the tokens. TOGETHER tiles of tokens sweep the rows together,
// so that the blocks find most of their operands in L2.
template <u32 TOGETHER>
__device__ inline uint2 place_of(u32 tile, u32 row_tiles, u32 token_tiles) {
  const u32 first = tile / (TOGETHER * row_tiles) * TOGETHER, within = tile - first * row_tiles;
  const u32 together = min(TOGETHER, token_tiles - first);
  return {within / together, first + within % together};
}

// A warp's place in a ring of stages in shared memory. Each stage has a pair of barriers, from `barriers` on.
template <int STAGES>
struct Ring {
  static constexpr int BARRIER_BYTES = 16 * STAGES;
  u32 barriers, stage = 0, lap = 0;

  __device__ Barrier filled() const { return {barriers + 16 * stage}; }
  __device__ Barrier emptied() const { return {barriers + 16 * stage + 8}; }
  __device__ void await_filled() const { filled().await(lap); }
  __device__ void await_emptied() const { emptied().await(lap - 1); }

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, lap++;
  }

  // The block's first threads call it, and the block then synchronises.
  __device__ void open(int fillers, int emptiers) const {
    if (threadIdx.x >= STAGES) return;
    const Ring own{barriers, threadIdx.x};
    own.filled().open(fillers), own.emptied().open(emptiers);
    publish_to_products();
  }

  // Counts the whole warp as one of the emptiers.
  __device__ void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied().arrive();
  }
};
