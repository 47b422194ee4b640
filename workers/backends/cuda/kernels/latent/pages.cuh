// A paged cache with one row of cells for each token, as latent attention and the indexers keep.
#pragma once
#include "attention/cells.cuh"

struct Pages {
  char* first_block;
  const int* block_tables;
  u32 block_bytes, table_width;

  template <int WIDTH>
  __device__ Cell* row(u32 slot, u32 position) const {
    const u32 block = block_tables[u64(slot) * table_width + position / BLOCK_SIZE];
    return reinterpret_cast<Cell*>(first_block + u64(block) * block_bytes) + position % BLOCK_SIZE * WIDTH;
  }
};

__device__ inline uint4 to_operands(const float (&v)[VECTOR]) {
  return {to_operands(v[0], v[1]), to_operands(v[2], v[3]), to_operands(v[4], v[5]), to_operands(v[6], v[7])};
}

// The low half of what a conversion of two numbers gives is the first of them.
__device__ inline void store_operand(Element* to, float x) { *reinterpret_cast<unsigned short*>(to) = to_operands(x, 0); }

__device__ inline void store_cell(Cell* to, float x) {
#if IS_KV_FP8
  *to = to_cells(x, 0);
#else
  *to = x;
#endif
}
