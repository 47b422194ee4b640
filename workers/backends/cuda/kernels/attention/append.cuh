// Brings a step's tokens into the cache. rope.cu does that for most steps, and decode.cu for a step of one token.
#pragma once
#include "attention/cache.cuh"
#include "attention/rope.cuh"

struct NewTokens {
  RotationConstants constants;
  const Token* tokens;
  const int3* rope_positions;      // [tokens], if the RoPE has axes.
  float key_factor, value_factor;  // The inverses of an FP8 cache's scales.

  __device__ Token prepare(Rotation& rotation, int row) const {
    const Token token = tokens[row];
    if (HAS_AXES) rotation.prepare(constants, rope_positions[row]);
    else rotation.prepare(constants, token.position);
    return token;
  }

  // `place` is that of the token's first key head. The value heads follow the key heads both in qkv and in a block.
  __device__ void append(Cell* place, int head, int dimension, float (&values)[VECTOR]) const {
#pragma unroll
    for (int i = 0; IS_KV_FP8 && i < VECTOR; i++) values[i] *= head < NUM_HEADS + NUM_KV_HEADS ? key_factor : value_factor;
    store_cells(place + (head - NUM_HEADS) * BLOCK_SIZE * HEAD_SIZE + dimension, values);
  }
};
