// A grouped matmul for experts that get many tokens each, with mma, on any GPU.
//
// A block takes up to 128 choices of one expert and 8 of its bands, and walks along their rows 64 elements at a time,
// through three stages of shared memory whose 16-byte chunks are swizzled by row. Quantised weights are widened on
// their way there. A warp has 4 of the bands and every other 16 choices, so that all warps save alike on a tile that is
// not full. Blocks are laid out as (tile, bands), so that the tiles of one expert share its weights in L2.
#include "common/shared_memory.cuh"
#include "common/tiles.cuh"
#include "moe/matmul.cuh"

constexpr int THREADS = 128, TILE = 128, BANDS = 8, STEP = 64, STAGES = 3;
constexpr int ROW_BYTES = 2 * STEP, BAND_BYTES = 16 * ROW_BYTES, WEIGHTS_AT = TILE * ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHTS_AT + BANDS * BAND_BYTES;

__device__ inline u32 swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// Fills the stages. Each thread takes the same 16 bytes of several rows.
struct Loader {
  static constexpr int CHUNKS = STEP / Weights::LOADED, ROWS_APART = THREADS / CHUNKS;
  const Matmul& matmul;
  const int count, input_row = threadIdx.x / 8, input_chunk = threadIdx.x % 8;
  const int weight_row = threadIdx.x / CHUNKS, weight_chunk = threadIdx.x % CHUNKS;
  const Element* inputs[TILE / 16];
  WeightRow rows[CHUNKS];
  Weights::Chunk packed[CHUNKS];

  __device__ Loader(const Matmul& matmul, const Tile& tile, const int* choices) : matmul(matmul), count(tile.count) {
#pragma unroll
    for (int i = 0; i < TILE / 16; i++) inputs[i] = matmul.input_of(choices[min(16 * i + input_row, count - 1)]);
#pragma unroll
    for (int i = 0; i < CHUNKS; i++)
      rows[i] = matmul.band_row(tile.expert, blockIdx.y * BANDS + (i * ROWS_APART + weight_row) / 16, weight_row % 16);
  }

  // Past the end of the rows it still closes a group, so that the count of open groups stays the same.
  __device__ void start(int step) {
    if (step * STEP < matmul.width()) {
      const u32 to = shared_address(step % STAGES * STAGE_BYTES) + swizzled(input_row, input_chunk);
      const bool is_inside = step * STEP + input_chunk * VECTOR < matmul.width();
      const int at = is_inside ? step * STEP + input_chunk * VECTOR : 0;
#pragma unroll
      for (int i = 0; i < CHUNKS; i++) {
        const Weights& matrix = matmul.matrices[rows[i].matrix];
        if (WEIGHT_FORMAT != DENSE) packed[i] = matrix.fetch(rows[i].index, step * STEP + weight_chunk * Weights::LOADED);
        else copy_async(to + WEIGHTS_AT + i * BAND_BYTES, matrix.row_data(rows[i].index) + 2 * at, is_inside);
      }
#pragma unroll
      for (int i = 0; i < TILE / 16; i++)
        copy_async(to + i * BAND_BYTES, inputs[i] + at, is_inside && 16 * i + input_row < count);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void widen(int step) const {
    if (WEIGHT_FORMAT == DENSE || step * STEP >= matmul.width()) return;
    char* weights = shared + step % STAGES * STAGE_BYTES + WEIGHTS_AT;
#pragma unroll
    for (int i = 0; i < CHUNKS; i++)
#pragma unroll
      for (int part = 0; part < Weights::PARTS; part++)
        store(weights + swizzled(i * ROWS_APART + weight_row, weight_chunk * Weights::PARTS + part), packed[i].elements(part));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
grouped_matmul(const __grid_constant__ Matmul matmul, const Lists lists) {
  let_next_kernel_start();
  await_previous_kernel();
  const Tile tile = Tiles<32, TILE / 32>(lists.lengths).find(blockIdx.x);
  if (!tile.count) return;
  const int* choices = lists.of(tile.expert) + tile.first;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int first_place = warp % 2 * 16, warp_band = warp / 2 * 4;
  Loader loader(matmul, tile, choices);
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) loader.start(step), loader.widen(step);

  // Where this lane points ldmatrix for its warp's first 16 x 16; XOR with 32 * n moves 16 elements along.
  const u32 input_lane = swizzled(first_place + lane % 16, lane / 16);
  const u32 weight_lane = WEIGHTS_AT + warp_band * BAND_BYTES + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  float sums[TILE / 32][4][2][4] = {};  // [16 choices][band][half of the band]
#pragma unroll 1
  for (int step = 0; step * STEP < matmul.width(); step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();  // This step's stage is full, and every warp has left the one that is filled next.
    loader.start(step + STAGES - 1);
    const u32 stage = shared_address(step % STAGES * STAGE_BYTES);
#pragma unroll
    for (int pair = 0; pair < STEP / 32; pair++) {
      uint4 w[2][4];
#pragma unroll
      for (int i = 0; i < 8; i++)
        w[i / 4][i % 4] = load_matrices(stage + (weight_lane ^ 32 * (2 * pair + i / 4)) + i % 4 * BAND_BYTES);
#pragma unroll
      for (int m = 0; m < TILE / 32; m++) {
        if (32 * m >= tile.count) continue;
#pragma unroll
        for (int d = 0; d < 2; d++) {
          const uint4 x = load_matrices(stage + (input_lane ^ 32 * (2 * pair + d)) + 2 * m * BAND_BYTES);
#pragma unroll
          for (int band = 0; band < 4; band++) {
            mma(sums[m][band][0], x.x, x.y, x.z, x.w, w[d][band].x, w[d][band].y);
            mma(sums[m][band][1], x.x, x.y, x.z, x.w, w[d][band].z, w[d][band].w);
          }
        }
      }
    }
    loader.widen(step + STAGES - 1);
  }

  Element* outputs[TILE / 16];
#pragma unroll
  for (int row = 0; row < TILE / 16; row++) {
    const int place = row / 2 * 32 + first_place + row % 2 * 8 + g;
    outputs[row] = place < tile.count ? matmul.output_of(choices[place]) : nullptr;
  }
#pragma unroll
  for (int band = 0; band < 4; band++) {
    const int number = blockIdx.y * BANDS + warp_band + band, column = matmul.band_column(number, 2 * t);
    RowTerms terms[4];  // Of the rows 2t and 2t + 1 in each half of the band.
#pragma unroll
    for (int i = 0; i < 4; i++) terms[i] = matmul.terms(matmul.band_row(tile.expert, number, i / 2 * 8 + 2 * t + i % 2));
#pragma unroll
    for (int row = 0; row < TILE / 16; row++) {
      float v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = terms[i](sums[row / 2][band][i / 2][row % 2 * 2 + i % 2]);
      auto write = [&](int at, float first, float second) {
        if (outputs[row] && at < matmul.num_outputs) *reinterpret_cast<u32*>(outputs[row] + at) = pack(first, second);
      };
      if (IS_GATED) write(column, matmul.gated(v[0], v[2]), matmul.gated(v[1], v[3]));
      else write(column, activate(v[0]), activate(v[1])), write(column + 8, activate(v[2]), activate(v[3]));
    }
  }
}
EXPORT(grouped_matmul, THREADS, STAGES * STAGE_BYTES)
