// Where the numbers of a recurrent state lie. Each block of its table holds PIECE of them for each head.
// The compiler defines PIECE, which is a multiple of four.
#pragma once
#include "common/common.cuh"

// The states that one layer keeps for all slots. `state_cache` in launch.py packs it.
struct StateCache {
  char* address;
  const int* block_table;
  u32 block_stride, table_width;
};

// One head's state in one slot. Until the slot's first token has written it, it holds leftovers.
struct State {
  char* in_block_zero;
  const int* table;
  u32 block_stride;

  __device__ State(const StateCache& cache, int slot, int head)
      : in_block_zero(cache.address + head * PIECE * sizeof(float)),
        table(cache.block_table + u64(slot) * cache.table_width),
        block_stride(cache.block_stride) {}

  template <class Floats>
  __device__ Floats* at(u32 index) const {
    const u32 block = __ldg(table + index / PIECE), offset = index % PIECE * sizeof(float);
    return reinterpret_cast<Floats*>(in_block_zero + offset + u64(block) * block_stride);
  }
};
