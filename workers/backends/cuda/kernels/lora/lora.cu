// LoRA for a step that mixes adapters: output = addend + x A^T B^T, where each token has its own adapter's A and B.
//
// The host sorts the step's rows by adapter into tiles of TILE_ROWS, and blockIdx.y is the tile. So an adapter is read
// once for each of its tiles, and not at all if the step has none. Its rank is padded to strips of 16, one mma deep.
//
// `shrink` splits x's columns between the blocks along x, and within a block between the warps. A warp holds its part
// of x in registers for all strips. The block leaves float32 sums, [strip][tile][split][row][STRIP].
// `expand` splits the output's columns likewise. Each block adds up the splits' sums, in a fixed order.
//
// Both take mma fragments straight from global memory. An mma does not mind the order of its inner dimension, nor of
// its columns, so they are permuted to let a lane load and store whole vectors.
//
// The compiler defines TILE_ROWS, SHRINK_COLUMNS and EXPAND_COLUMNS (of a block), MAX_BANDS, and IS_ALIGNED, which says
// that the rows of x and of the output are whole vectors.
#include "common/common.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, STRIP = 16, LINE = 128 / sizeof(Element);
constexpr int GROUP = 4 * VECTOR;   // The columns that the four lanes of a row cover with a vector each.
constexpr int OWN_ROWS = TILE_ROWS / 8;  // A lane has rows lane / 4 + 8i of the tile.

struct Tile {
  int adapter;          // Slots count from 1. Number 0, the model alone, has no strips.
  int rows[TILE_ROWS];  // The unused ones, which come last, are negative.
};

// The columns of the output that one source makes, widened with zeros to whole groups.
struct Band {
  const Element* expand;  // [strip][column][STRIP]
  int first_column, end_column, first_strip, num_strips;
};

// What one slot holds for one weight.
struct Matrices {
  const Element* shrink;  // [strip][STRIP][x's width, padded to whole vectors]
  int num_strips, num_bands;
  Band bands[MAX_BANDS];
};

// Returns zeros for an unused row, and past the row's end.
__device__ inline uint4 load_part(const Element* matrix, int row, int column, int width) {
  if (row < 0 || column >= width) return {};
  const Element* from = matrix + u64(row) * width + column;
#if IS_ALIGNED
  return load_once(from);
#else
  float values[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] = column + i < width ? float(from[i]) : 0.f;
  return pack(values);
#endif
}

__device__ inline void store_part(Element* matrix, int row, int column, int width, const float (&values)[VECTOR]) {
  if (row < 0 || column >= width) return;
  Element* to = matrix + u64(row) * width + column;
#if IS_ALIGNED
  store(to, pack(values));
#else
#pragma unroll
  for (int i = 0; i < VECTOR; i++)
    if (column + i < width) to[i] = Element(values[i]);
#endif
}

// Where the block's tile has the sums of its first split.
__device__ inline u64 sums_offset(int strip, int splits) { return u64(strip * gridDim.y + blockIdx.y) * splits * TILE_ROWS * STRIP; }

extern "C" __global__ void __launch_bounds__(THREADS, 2)
shrink(float* sums, const Element* x, int width, const Tile* tiles, const Matrices* by_slot) {
  constexpr int GROUPS = SHRINK_COLUMNS / WARPS / GROUP, LINES = SHRINK_COLUMNS / LINE;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Tile& tile = tiles[blockIdx.y];
  int rows[OWN_ROWS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; i++) rows[i] = tile.rows[8 * i + g];
  const Element* matrix = by_slot[tile.adapter].shrink;
  const int num_strips = by_slot[tile.adapter].num_strips, padded = (width + VECTOR - 1) / VECTOR * VECTOR;
  if (leaves_early(num_strips)) return;
  if (const int column = blockIdx.x * SHRINK_COLUMNS + threadIdx.x % LINES * LINE; column < width)
    for (int rank = threadIdx.x / LINES; rank < num_strips * STRIP; rank += THREADS / LINES) prefetch(matrix + rank * padded + column);
  await_previous_kernel();

  const int first = blockIdx.x * SHRINK_COLUMNS + warp * GROUPS * GROUP + t * VECTOR;
  uint4 own[OWN_ROWS][GROUPS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; i++)
#pragma unroll
    for (int group = 0; group < GROUPS; group++) own[i][group] = load_part(x, rows[i], first + group * GROUP, width);

  __shared__ float2 of_warp[WARPS][TILE_ROWS * STRIP / 2];
  for (int strip = 0; strip < num_strips; strip++) {
    uint4 weights[2][GROUPS];
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        const int column = first + group * GROUP;
        weights[half][group] = column < width ? load(matrix + (strip * STRIP + 8 * half + g) * padded + column) : uint4{};
      }
    if (strip) __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i += 2)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float c[4] = {};
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
          const uint4 upper = own[i][group], lower = own[i + 1][group], w = weights[half][group];
          mma(c, upper.x, lower.x, upper.y, lower.y, w.x, w.y);
          mma(c, upper.z, lower.z, upper.w, lower.w, w.z, w.w);
        }
        of_warp[warp][(8 * i + g) * 8 + 4 * half + t] = {c[0], c[1]};
        of_warp[warp][(8 * i + 8 + g) * 8 + 4 * half + t] = {c[2], c[3]};
      }
    __syncthreads();
    if (threadIdx.x < TILE_ROWS * STRIP / 2) {
      float2 sum = {};
#pragma unroll
      for (int each = 0; each < WARPS; each++) sum.x += of_warp[each][threadIdx.x].x, sum.y += of_warp[each][threadIdx.x].y;
      reinterpret_cast<float2*>(sums + sums_offset(strip, gridDim.x) + blockIdx.x * TILE_ROWS * STRIP)[threadIdx.x] = sum;
    }
  }
}
EXPORT(shrink, THREADS, 0)

// Returns two neighbouring ranks of one row, summed over the splits. The loads of a batch are in flight together.
__device__ inline u32 shrunk_pair(const float* sums, int splits) {
  constexpr int BATCH = 8;
  float2 sum = {};
  for (int first = 0; first < splits; first += BATCH) {
    float2 parts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      parts[i] = first + i < splits ? __ldcg(reinterpret_cast<const float2*>(sums + (first + i) * TILE_ROWS * STRIP) + threadIdx.x) : float2{};
#pragma unroll
    for (int i = 0; i < BATCH; i++) sum.x += parts[i].x, sum.y += parts[i].y;
  }
  return pack(sum.x, sum.y);
}

// Every row of a tile is written, those without an adapter too. `addend` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
expand(Element* output, const Element* addend, int width, const float* sums, int splits, const Tile* tiles,
       const Matrices* by_slot) {
  constexpr int GROUPS = EXPAND_COLUMNS / WARPS / GROUP;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int block_first = blockIdx.x * EXPAND_COLUMNS, first = block_first + warp * GROUPS * GROUP;
  const Tile& tile = tiles[blockIdx.y];
  int rows[OWN_ROWS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; i++) rows[i] = tile.rows[8 * i + g];
  const Matrices& matrices = by_slot[tile.adapter];
  if (leaves_early(tile.rows[0] >= 0)) return;
  const int num_bands = matrices.num_bands;
  for (int n = 0; n < num_bands; n++) {
    const Band band = matrices.bands[n];
    const int column = block_first + threadIdx.x * (LINE / STRIP), band_width = band.end_column - band.first_column;
    if (column >= band.first_column && column < min(band.end_column, block_first + EXPAND_COLUMNS))
      for (int strip = 0; strip < band.num_strips; strip++) prefetch(band.expand + (strip * band_width + column - band.first_column) * STRIP);
  }
  await_previous_kernel();

  // Column n of a group's jth mma is the group's column n / 2 * 8 + 2j + n % 2, so a lane ends with eight neighbours.
  float c[OWN_ROWS / 2][GROUPS][4][4] = {};
  __shared__ __align__(8) u32 shrunk[2][TILE_ROWS * STRIP / 2];
  int turn = 0;
  for (int n = 0; n < num_bands; n++) {
    const Band band = matrices.bands[n];
    if (band.end_column <= block_first || band.first_column >= block_first + EXPAND_COLUMNS) continue;
    const int band_width = band.end_column - band.first_column;
    for (int strip = 0; strip < band.num_strips; strip++, turn ^= 1) {
      uint2 weights[GROUPS][4];
#pragma unroll
      for (int group = 0; group < GROUPS; group++)
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const int column = first + group * GROUP - band.first_column;
          const Element* from = band.expand + (strip * band_width + column + g / 2 * 8 + 2 * j + g % 2) * STRIP + 4 * t;
          weights[group][j] = column >= 0 && column < band_width ? *reinterpret_cast<const uint2*>(from) : uint2{};
        }
      if (threadIdx.x < TILE_ROWS * STRIP / 2) shrunk[turn][threadIdx.x] = shrunk_pair(sums + sums_offset(band.first_strip + strip, splits), splits);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < OWN_ROWS; i += 2) {
        const uint2* pairs = reinterpret_cast<const uint2*>(shrunk[turn]) + (8 * i + g) * 4 + t;
        const uint2 upper = pairs[0], lower = pairs[32];
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
#pragma unroll
          for (int j = 0; j < 4; j++) mma(c[i / 2][group][j], upper.x, lower.x, upper.y, lower.y, weights[group][j].x, weights[group][j].y);
      }
    }
  }

  uint4 added[OWN_ROWS][GROUPS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; i++)
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      added[i][group] = load_part(addend, addend ? rows[i] : -1, first + group * GROUP + t * VECTOR, width);
#pragma unroll
  for (int i = 0; i < OWN_ROWS; i++)
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      float values[VECTOR];
#pragma unroll
      for (int k = 0; k < VECTOR; k++) values[k] = c[i / 2][group][k / 2][i % 2 * 2 + k % 2];
      add_vector(values, added[i][group]);
      store_part(output, rows[i], first + group * GROUP + t * VECTOR, width, values);
    }
}
EXPORT(expand, THREADS, 0)
