// Brings a step's tokens into the cache. rope.cu does that for most steps, and decode.cu for a step of one token.
#pragma once
#include "attention/cache.cuh"
#include "attention/rope.cuh"

struct NewTokens {
  RotationConstants constants;
  const Token* tokens;
  const int3* rope_positions;      // [tokens], if the RoPE has axes.
  float key_factor, value_factor;  // The inverses of an FP8 cache's scales.

  // Prepares a token's rotation, and returns the place of its first key head. It reads only the step's inputs.
  __device__ Cell* prepare(Rotation& rotation, const PagedCache& cache, int row) const {
    const Token token = tokens[row];
    const int block = cache.table(token.slot)[token.position / BLOCK_SIZE];
    if (HAS_AXES) rotation.prepare(constants, rope_positions[row]);
    else rotation.prepare(constants, token.position);
    return cache.key(block, 0, token.position);
  }

  // The value heads follow the key heads both in qkv and in a block, so one offset serves both.
  __device__ void append(Cell* place, int head, int dimension, float (&values)[VECTOR]) const {
#pragma unroll
    for (int i = 0; IS_KV_FP8 && i < VECTOR; i++) values[i] *= head < NUM_HEADS + NUM_KV_HEADS ? key_factor : value_factor;
    store_cells(place + (head - NUM_HEADS) * BLOCK_SIZE * HEAD_SIZE + dimension, values);
  }
};
