// Where a token's keys and values lie in the cache.
#pragma once
#include "attention/cells.cuh"
#include "common/heads.cuh"

// One layer's cache is [block][K, V][KV head][token][HEAD_SIZE]. Offsets need 64 bits.
constexpr int KEY_TO_VALUE = NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE;
__device__ inline u64 key_offset(int block, int kv_head, int position) {
  return u64(block) * (2 * KEY_TO_VALUE) + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE;
}
