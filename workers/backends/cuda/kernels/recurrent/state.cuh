// Where the numbers of a recurrent state lie. Each block of its table holds PIECE of them for each head.
// The compiler defines PIECE, which is a multiple of four.
#pragma once
#include "common/common.cuh"

// The states that one layer keeps for all slots. `state_cache` in launch.py packs it.
struct StateCache {
  char* address;
  const int* block_table;
  u32 block_stride, table_width;

  __device__ const int* table_of(int slot) const { return block_table + u64(slot) * table_width; }
};

// The compiler must take the result as new, so it cannot keep what follows from it in registers throughout a loop.
__device__ inline u32 opaque(u32 index) {
  asm volatile("" : "+r"(index));
  return index;
}

// One head's state in one slot. Until the slot's first token has written it, it holds leftovers.
struct State {
  char* in_block_zero;
  const int* table;
  u32 block_stride;

  // The table may be a copy in shared memory.
  __device__ State(const StateCache& cache, const int* table, int head)
      : in_block_zero(cache.address + head * PIECE * sizeof(float)), table(table), block_stride(cache.block_stride) {}

  __device__ State(const StateCache& cache, int slot, int head) : State(cache, cache.table_of(slot), head) {}

  template <class Floats>
  __device__ Floats* at(u32 index) const {
    const u32 block = __isShared(table) ? table[index / PIECE] : __ldg(table + index / PIECE), offset = index % PIECE * sizeof(float);
    return reinterpret_cast<Floats*>(in_block_zero + offset + u64(block) * block_stride);
  }
};
