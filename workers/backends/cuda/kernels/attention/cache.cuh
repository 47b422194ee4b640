// Where a token's keys and values lie in the cache.
#pragma once
#include "attention/cells.cuh"
#include "common/heads.cuh"

constexpr int PAGE = 16;  // The kernels read the cache in pages of this many tokens, which never straddle two blocks.
constexpr int KEY_TO_VALUE = NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE;

// One layer's cache. In each block it is [K, V][KV head][token][HEAD_SIZE].
struct PagedCache {
  Cell* cells;
  const int* tables;  // [slots, table_width]
  u32 block_stride;   // In cells.
  int table_width;

  __device__ const int* table(int slot) const { return tables + u64(slot) * table_width; }

  __device__ int block_of(int slot, u32 position) const { return table(slot)[position / BLOCK_SIZE]; }

  __device__ Cell* key(u32 block, int kv_head, u32 position) const {
    return cells + u64(block) * block_stride + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE;
  }
};
