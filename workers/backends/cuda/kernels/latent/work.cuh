// What the kernels of latent attention share. The compiler defines NUM_HEADS, BLOCK_SIZE, KV_RANK, ROPE_SIZE, VALUE_SIZE
// and KEY_SIZE, which is the part of a query that is not rotated.
//
// A token's cells are its latent vector and then its rotated key. They are every head's key, and the latent vector is
// every head's value. Between the kernels, row token * NUM_HEADS + head of two matrices holds a query and its result.
// Their widths are those of the published models, and a smaller model leaves zeros in the rest.
//
// Their latent columns are in fragment order: of each 32, the 8 that one lane holds in an mma lie together. So they go
// between global memory and the tensor cores in whole vectors, without passing through shared memory.
#pragma once
#include "latent/pages.cuh"
#include "common/tiles.cuh"

constexpr int ROWS = 64, MIXED_WIDTH = 512, QUERY_WIDTH = MIXED_WIDTH + 64, CELLS_PER_TOKEN = KV_RANK + ROPE_SIZE;

// Swaps the lane and the word of a column. It is its own inverse.
__device__ constexpr int fragment_order(int column) { return column & ~30 | (column & 6) << 2 | (column & 24) >> 2; }

// Up to ROWS rows of one request, against the part of its context from `begin` to `end`. Under speculation
// these are bounds: the true context may end sooner, even before `begin`.
struct LatentItem {
  int first_row, num_rows, slot;
  int begin, end;
  int first_partial;  // Where its results go if they are only a part of the rows'. Otherwise it is negative.
};

// Rows whose context was split. Each piece has left ROWS partial results.
struct Merge {
  int first_row, num_rows, first_partial, num_pieces;
};

// A softmax over part of a context: its normalised result, and the base-2 logarithm of its sum.
struct Partials {
  Element* mixed;
  float* log_totals;
};

// Rows of 128 bytes or a multiple, with 16-byte chunks swizzled by row so that ldmatrix meets no bank conflict.
template <int ROW_BYTES = 128>
__device__ inline u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// Row g, or g + 8 in the second `half`, of four results of mma that lie side by side.
__device__ inline void gather_row(float (&values)[VECTOR], const float (*c)[4], int half) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] = c[i / 2][2 * half + i % 2];
}
