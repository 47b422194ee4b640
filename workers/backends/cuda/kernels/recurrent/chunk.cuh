// A run is computed in chunks of 64 tokens. prepare.cu finds, for all chunks at once, whatever does not depend on the
// state, and scan.cu then takes a run's chunks in order. With S the matrix before the chunk, and a row for each token:
//
//   U = corrections (V - since_start K S^T)     The tokens' updates. In Mamba2, U = V and the rates are in the factors.
//   O = since_start Q S^T + scores U
//   S = since_start[last] S + (to_end U)^T K
//
// A run's last chunk is filled up with copies of its last token, whose rates are zero.
#pragma once
#include "common/tiles.cuh"
#include "recurrent/recurrent.cuh"

constexpr int CHUNK = 64, KEY_PANELS = KEY_SIZE / 64, VALUE_PANELS = VALUE_SIZE / 64;

// 64 tokens by 64 columns, swizzled as wgmma reads them, so that they reach shared memory by a plain copy.
struct alignas(16) Panel {
  Element cells[CHUNK][64];

  __device__ Element* at(int row, int column) { return &cells[row][column ^ row % 8 * VECTOR]; }
  __device__ u32 shared_address(int row = 0, int column = 0) { return __cvta_generic_to_shared(at(row, column)); }
};

// Both are lower triangular, with a column for each token.
struct Triangles {
  Panel scores;
#if IS_DELTA
  Panel corrections;
#endif
};

// How much a matrix decays from before the chunk up to each token, and from each token to the chunk's end.
struct alignas(16) Decays {
  float since_start[CHUNK];
  Element to_end[CHUNK];
};

struct QueriesAndKeys {
  Panel panels[2 * KEY_PANELS];

  __device__ Panel& queries(int index) { return panels[index]; }
  __device__ Panel& keys(int index) { return panels[KEY_PANELS + index]; }
};

struct HeadChunk {
  Panel values[VALUE_PANELS];
  Triangles triangles;
  Decays decays;
};

// The scratch memory is [chunk][group] of these. launch.py knows their size.
struct GroupChunk {
  QueriesAndKeys queries_and_keys;
  HeadChunk heads[GROUP_HEADS];
};

// A warp's 16 rows by 64 columns, as the results of mma and as its first operands.
using Sums = float[8][4];
using Operands = uint4[4];

// Adds a panel^T to c or, if it MIXES_ROWS, a panel. The panel is in shared memory.
template <bool MIXES_ROWS>
__device__ inline void add_product(Sums& c, const Operands& a, Panel& panel) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int k = i / 4, n = i % 4;
    const uint4 b = MIXES_ROWS ? load_matrices_transposed(panel.shared_address(16 * k + lane % 16, 16 * n + lane / 16 * 8))
                               : load_matrices(panel.shared_address(16 * n + lane % 8 + lane / 16 * 8, 16 * k + lane / 8 % 2 * 8));
    mma(c[2 * n], a[k].x, a[k].y, a[k].z, a[k].w, b.x, b.y);
    mma(c[2 * n + 1], a[k].x, a[k].y, a[k].z, a[k].w, b.z, b.w);
  }
}
