// A GEMV for a few tokens on Hopper. It computes what skinny_mma.cu does, and leaves memory idle for less time between
// one matrix and the next.
//
// A multiprocessor runs one block, which takes every gridDim.x-th band of rows. A ninth warp has TMA fill a ring of
// stages, each [16 rows][ROW_BYTES], without waiting for the kernel before. A gated band has `weight` in its first eight
// rows and `up` in the others. The other warps take turns along a stage's rows, 64 bytes each, as the first operand of
// an mma whose 8 columns are a tile of tokens. They sum up at the band's end.
//
// No two blocks fit on a multiprocessor. So a block starts just as the last matrix has been read there, and its ring
// fills while that kernel ends and attention or a norm runs.
//
// The compiler defines TOKENS, IS_GATED, ACTIVATION and the format of the weights.
#include "common/formats.cuh"
#include "common/shared_memory.cuh"
#include "gemm/output_terms.cuh"
#include "gemm/persistent.cuh"

using Weights = PackedMatrix<WEIGHT_FORMAT, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS>;

constexpr int WARPS = 8, COMPUTING_THREADS = 32 * WARPS, TILES = TOKENS / 8, PARTS = Weights::PARTS;
constexpr int ROW_BYTES = 2048, ROW_STRIDE = ROW_BYTES + 64;  // The padding keeps two rows on different banks.
constexpr int STAGES = 4, STAGE_BYTES = 16 * ROW_STRIDE, SHARED_BYTES = STAGES * STAGE_BYTES + Ring<STAGES>::BARRIER_BYTES;
// A thread reads CHUNKS vectors from each of two rows of a stage. TURN is the stage's columns.
constexpr int CHUNKS = ROW_BYTES / (64 * WARPS), TURN = ROW_BYTES / 16 * Weights::LOADED;

__device__ inline Ring<STAGES> ring_at(u32 turn) {
  return {shared_address(STAGES * STAGE_BYTES), turn % STAGES, turn / STAGES};
}

// The first output and the first column of one of the block's turns. A band may have fewer outputs than a stage holds.
// The other rows then hold leftovers, whose products are not used.
struct Place {
  int num_outputs, band_outputs, width;
  int first = blockIdx.x * band_outputs, column = 0;

  __device__ bool exists() const { return first < num_outputs; }
  __device__ int outputs() const { return min(band_outputs, num_outputs - first); }

  __device__ void advance() {
    column += TURN;
    if (column >= width) column = 0, first += gridDim.x * band_outputs;
  }
};

// Picks one lane. Unlike a test of the lane, it lets the compiler keep TMA's arguments in uniform registers.
__device__ inline bool is_elected() {
  u32 is_own;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_own));
  return is_own;
}

// Has TMA copy a run of bytes to shared memory. They are read once, so L2 drops them first.
__device__ inline void stream_run(u32 to, const void* from, u32 bytes, Barrier filled) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(filled.address), "l"(evict_first()) : "memory");
}

// Few copies are in flight at a time, since every read of the kernels before would queue behind them. Two stages keep
// memory busy, and one is better while those kernels may still be running.
__device__ inline void copy_weights(Place place, const Weights& weight, const Weights& up) {
  for (u32 turn = 0; place.exists(); turn++, place.advance()) {
    if (turn) ring_at(turn - (turn < STAGES ? 1 : 2)).await_filled();
    const Ring<STAGES> ring = ring_at(turn);
    ring.await_emptied();
    if (!is_elected()) continue;
    const u32 to = shared_address(ring.stage * STAGE_BYTES), at = Weights::bytes_of(place.column);
    const u32 bytes = Weights::bytes_of(min(TURN, place.width - place.column));
    ring.filled().arrive_expecting((1 + IS_GATED) * place.outputs() * bytes);
    for (int half = 0; half <= IS_GATED; half++) {
      const unsigned char* from = (half ? up : weight).row_data(place.first) + at;
#pragma unroll 4
      for (int row = 0; row < place.outputs(); row++, from += Weights::bytes_of(place.width))
        stream_run(to + (8 * half + row) * ROW_STRIDE, from, bytes, ring.filled());
    }
  }
}

// What a thread takes from global memory for a turn. It is fetched before the turn's weights are awaited.
struct Operands {
  uint4 tokens[CHUNKS][TILES][PARTS];
  Weights::StoredScale scales[CHUNKS][2];

  __device__ static int column_of(int chunk) { return ((chunk * WARPS + threadIdx.x / 32) * 4 + threadIdx.x % 4) * Weights::LOADED; }

  __device__ void fetch(const Place& place, const Element* x, int num_tokens, const Weights& weight, const Weights& up) {
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int column = place.column + column_of(chunk);
#pragma unroll
      for (int i = 0; i < TILES * PARTS; i++) {
        const int token = i / PARTS * 8 + g;
        const bool is_valid = token < num_tokens && column < place.width;
        tokens[chunk][i / PARTS][i % PARTS] = is_valid ? load(x + token * place.width + column + i % PARTS * VECTOR) : uint4{};
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = min(place.first + g + (IS_GATED ? 0 : 8 * half), place.num_outputs - 1);
        scales[chunk][half] = Weights::read_scale((half ? up : weight).record(row, min(column, place.width - 1)), row);
      }
    }
  }

  // Two sums for each tile let the products overlap.
  __device__ void multiply(float (&sums)[TILES][2][4], const Place& place, const char* stage) const {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const char* own = stage + threadIdx.x % 32 / 4 * ROW_STRIDE + Weights::bytes_of(column_of(chunk));
      const bool is_valid = place.column + column_of(chunk) < place.width;
      const Weights::Chunk first{is_valid ? load(own) : uint4{}, {scales[chunk][0]}};
      const Weights::Chunk second{is_valid ? load(own + 8 * ROW_STRIDE) : uint4{}, {scales[chunk][1]}};
#pragma unroll
      for (int i = 0; i < PARTS * TILES; i++) {
        const uint4 low = first.elements(i / TILES), high = second.elements(i / TILES), b = tokens[chunk][i % TILES][i / TILES];
        mma(sums[i % TILES][0], low.x, high.x, low.y, high.y, b.x, b.y);
        mma(sums[i % TILES][1], low.z, high.z, low.w, high.w, b.z, b.w);
      }
    }
  }
};

// Unless the operation is gated, `up` is `weight` again. Biases and addends may be null.
extern "C" __global__ void __launch_bounds__(COMPUTING_THREADS + 32, 1)
gemv(Element* output, const Element* x, const unsigned char* data, const unsigned char* records, const float* row_scales,
     const Element* bias, const Element* addend, const unsigned char* up_data, const unsigned char* up_records,
     const float* up_row_scales, const Element* up_bias, const Element* up_addend, int num_tokens, int num_outputs,
     int band_outputs, int width) {
  let_next_kernel_start();
  const Weights weight{data, records, row_scales, width}, up{up_data, up_records, up_row_scales, width};
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Place place{num_outputs, band_outputs, width};
  Ring<STAGES> ring = ring_at(0);
  ring.open(1, WARPS);
  __syncthreads();
  if (warp == WARPS) return copy_weights(place, weight, up);

  await_previous_kernel();
  Operands operands;
  operands.fetch(place, x, num_tokens, weight, up);
  __shared__ float of_warp[2][WARPS][TOKENS][16];  // Bands take the halves in turn, so one barrier each is enough.
  const int token = threadIdx.x / 16, row = threadIdx.x % 16;
  for (int half = 0; place.exists(); half ^= 1) {
    const bool has_output = token < num_tokens && row < place.outputs();
    const u64 at = u64(token) * num_outputs + place.first + row;
    OutputTerms terms, up_terms;
    if (const int own = place.first + row; has_output) {
      terms.scale = weight.row_factor(own), terms.fetch(bias, addend, own, at);
      if (IS_GATED) up_terms.scale = up.row_factor(own), up_terms.fetch(up_bias, up_addend, own, at);
    }

    float sums[TILES][2][4] = {};
    do {
      ring.await_filled();
      operands.multiply(sums, place, shared + ring.stage * STAGE_BYTES);
      ring.release(), ring.advance(), place.advance();
      operands.fetch(place, x, num_tokens, weight, up);
    } while (place.column);

#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
      of_warp[half][warp][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i % 4 / 2 * 8] = sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
    asm volatile("bar.sync 1, %0;" ::"n"(COMPUTING_THREADS) : "memory");
    if (!has_output) continue;
    float product = 0, up_product = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) {
      product += of_warp[half][from][token][row];
      if (IS_GATED) up_product += of_warp[half][from][token][row + 8];
    }
    output[at] = output_of(product, terms, up_product, up_terms);
  }
}
EXPORT(gemv, COMPUTING_THREADS + 32, SHARED_BYTES)
