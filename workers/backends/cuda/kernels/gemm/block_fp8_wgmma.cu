// A GEMM of block FP8 weights on Hopper's FP8 tensor cores, for large steps. The tokens are FP8 too, with a scale for
// each 128 columns, as [groups, tokens]. It computes what skinny_mma.cu does.
//
// A tile is TOKENS tokens against 128 rows of weights, of which half are rows of `up` if it is gated. stream_k.cuh
// deals the tiles to one block on each multiprocessor. A turn is one group of columns. A warpgroup multiplies 64 tokens
// at a time, and adds that product times its scales to the sums, while the other has the tensor cores. That also keeps
// the sums in float32, of which FP8 tensor cores keep fewer bits. Two further warps fill a ring of stages.
//
// The compiler defines TOKENS, IS_GATED, ACTIVATION and the format of the weights.
#define IS_FP8 1
#include "common/activation.cuh"
#include "common/formats.cuh"
#include "common/shared_memory.cuh"
#include "common/tiles.cuh"
#include "common/wgmma_gemm.cuh"
#include "gemm/stream_k.cuh"

using Weights = PackedMatrix<WEIGHT_FORMAT, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS>;

constexpr int WARPS = 8, THREADS = 32 * (WARPS + 4), ROWS = 128, HALF = ROWS / 2, OUTPUTS = IS_GATED ? HALF : ROWS;
constexpr int COLUMNS = 128, PASSES = TOKENS / 128, SUMS = ROWS / 8, STAGES = TOKENS == 128 ? 6 : 4;
static_assert(WEIGHT_GROUP == COLUMNS && WEIGHT_BLOCK_ROWS % HALF == 0);

// Shared memory has the stages as [rows, then tokens][COLUMNS], their scales as [tokens, then halves], and the barriers.
constexpr int WEIGHT_BYTES = ROWS * COLUMNS, STAGE_BYTES = WEIGHT_BYTES + TOKENS * COLUMNS, SCALES = TOKENS + 2;
constexpr int SCALES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = SCALES_AT + STAGES * SCALES * sizeof(float);
using StageRing = Ring<STAGES>;

// Starts c = a b^T, as one group of products.
__device__ inline void start_fresh_product(float (&c)[SUMS][4], u32 a, u32 b) {
  u64 of_a = describe(a), of_b = describe(b);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("wgmma.mma_async.sync.aligned.m64n128" PRODUCT_TYPES " {" NAMES_128 "}, %0, %1, 0, 1, 1;"
               : "+l"(of_a), "+l"(of_b), SUMS_128(0));
#pragma unroll
  for (int step = 1; step < COLUMNS / 32; step++) start_product(c, describe(a + 32 * step), describe(b + 32 * step));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The first of a warp's 16 tokens in a pass, within the tile.
__device__ inline int first_token(int warp, int pass) { return pass * 128 + 16 * warp; }

__device__ inline void multiply(float (&c)[PASSES * SUMS][4], u32 turns, StageRing& ring, int warp, int lane) {
  float product[SUMS][4] = {};
  for (; turns; turns--, ring.advance()) {
    ring.await_filled();
    // The shuffle tells the compiler that all lanes agree, which keeps the descriptors in uniform registers.
    const u32 stage = __shfl_sync(ALL_LANES, shared_address(ring.stage * STAGE_BYTES), 0);
    const float* scales = reinterpret_cast<const float*>(shared + SCALES_AT) + ring.stage * SCALES;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      pin(product);
      await_turn(warp / 4);
      start_fresh_product(product, stage + WEIGHT_BYTES + first_token(warp / 4 * 4, pass) * COLUMNS, stage);
      pass_turn(warp / 4);
      float factors[2][2];  // [half of the rows][token]
#pragma unroll
      for (int i = 0; i < 4; i++)
        factors[i / 2][i % 2] = scales[TOKENS + i / 2] * scales[first_token(warp, pass) + lane / 4 + i % 2 * 8];
      await_product<0>(product);
      if (pass + 1 == PASSES) ring.release();
#pragma unroll
      for (int i = 0; i < 4 * SUMS; i++)
        c[pass * SUMS + i / 4][i % 4] += product[i / 4][i % 4] * factors[i / (2 * SUMS)][i % 4 / 2];
    }
  }
}

// Takes one token's sums in four tiles of 8 columns from `c` on, and gives lane t of a quad all 8 of tile t, as Elements.
__device__ inline uint4 gather_tile(const float (*c)[4], int token) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = pack(c[i][2 * token], c[i][2 * token + 1]);
  return quad_transpose(words);
}

// What is added to a product. Either may be null.
struct Summands {
  const Element *bias, *addend;

  __device__ void add_to(float (&values)[VECTOR], int column, const uint4& of_addend) const {
    if (addend) add_vector(values, of_addend);
    if (bias) add_vector(values, load(bias + column));
  }
};

__device__ inline void finish(const float (&c)[PASSES * SUMS][4], Element* output, Summands terms, Summands up_terms, uint2 place,
                              int num_tokens, int num_outputs, int warp, int lane) {
  constexpr int RUNS = OUTPUTS / 32, VECTORS = 2 * RUNS;
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    auto token = [&](int i) { return place.y * TOKENS + first_token(warp, pass) + i / RUNS * 8 + lane / 4; };
    auto column = [&](int i) { return place.x * OUTPUTS + i % RUNS * 32 + lane % 4 * VECTOR; };
    auto is_valid = [&](int i) { return token(i) < num_tokens && column(i) < num_outputs; };
    auto at = [&](int i) { return u64(token(i)) * num_outputs + column(i); };
    uint4 addends[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) addends[i] = terms.addend && is_valid(i) ? load(terms.addend + at(i)) : uint4{};
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
      float values[VECTOR], factors[VECTOR];
      unpack(gather_tile(c + pass * SUMS + i % RUNS * 4, i / RUNS), values);
      if (IS_GATED) unpack(gather_tile(c + pass * SUMS + SUMS / 2 + i % RUNS * 4, i / RUNS), factors);
      if (!is_valid(i)) continue;
      terms.add_to(values, column(i), addends[i]);
      if (IS_GATED) up_terms.add_to(factors, column(i), up_terms.addend ? load(up_terms.addend + at(i)) : uint4{});
#pragma unroll
      for (int j = 0; j < VECTOR; j++) values[j] = activate(values[j]) * (IS_GATED ? factors[j] : 1.f);
      store(output + at(i), pack(values));
    }
  }
}

// The first output of a half of the tile's rows.
__device__ inline int output_of(int row_tile, int half) { return row_tile * OUTPUTS + half * HALF % OUTPUTS; }

// It need not wait for the kernel before.
__device__ inline void fill_weights(const StreamK& work, StageRing ring, const Matrix& weight, const Matrix& up) {
  work.for_segments([&](const Segment& segment) {
    const int row_tile = work.place(segment.tile).x;
    for (u32 turn = segment.start; turn < segment.stop; turn++, ring.advance()) {
      const u32 to = shared_address(ring.stage * STAGE_BYTES);
      ring.await_emptied();
      ring.filled().arrive_expecting(WEIGHT_BYTES);
      weight.copy_box(to, output_of(row_tile, 0), turn * COLUMNS, ring.filled());
      up.copy_box(to + HALF * COLUMNS, output_of(row_tile, 1), turn * COLUMNS, ring.filled());
    }
  });
}

// It fetches all scales too. Lanes 0 and 1 take those of the weights, and have in `own` the matrix of their half.
__device__ inline void fill_tokens(const StreamK& work, StageRing ring, const Matrix& x, const float* token_scales, Weights own,
                                   int num_tokens, int num_outputs, int lane) {
  x.prefetch_map();
  await_previous_kernel();
  work.for_segments([&](const Segment& segment) {
    const uint2 place = work.place(segment.tile);
    const int token = place.y * TOKENS, row = min(output_of(place.x, lane), num_outputs - 1);
    for (u32 turn = segment.start; turn < segment.stop; turn++, ring.advance()) {
      ring.await_emptied();
      if (lane == 0) {
        ring.filled().arrive_expecting(STAGE_BYTES - WEIGHT_BYTES);
        x.copy_box(shared_address(ring.stage * STAGE_BYTES + WEIGHT_BYTES), token, turn * COLUMNS, ring.filled());
      }
      const u32 to = shared_address(SCALES_AT + (ring.stage * SCALES + lane) * sizeof(float));
#pragma unroll
      for (int i = 0; i < TOKENS; i += 32)
        copy_word_async(to + i * sizeof(float), token_scales + turn * num_tokens + min(token + i + lane, num_tokens - 1), true);
      if (lane < 2) copy_word_async(to + TOKENS * sizeof(float), own.record(row, turn * COLUMNS), true);
      ring.filled().arrive_after_copies();
    }
  });
  await_own_copies();
}

// Unless it is gated, `up` is `weight` again. It has the parameters of weight_only_wgmma.cu, but rows have no scales.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
stream_k_gemm(Element* output, const __grid_constant__ Matrix x, const float* token_scales,
              const __grid_constant__ Matrix weight, const unsigned char* scales, const float*, const Element* bias,
              const Element* addend, const __grid_constant__ Matrix up, const unsigned char* up_scales, const float*,
              const Element* up_bias, const Element* up_addend, uint4* partials, const StreamK work, int num_tokens,
              int num_outputs, int width, int ends_subgraph) {
  if (!ends_subgraph) let_next_kernel_start();  // See skinny_wgmma.cu.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  StageRing ring{shared_address(BARRIERS_AT)};
  ring.open(2 + 32, WARPS);
  __syncthreads();

  if (warp >= WARPS) {
    lower_registers<40>();
    if (warp == WARPS && lane == 0) fill_weights(work, ring, weight, up);
    const Weights own{nullptr, lane ? up_scales : scales, nullptr, width};
    if (warp == WARPS + 1) fill_tokens(work, ring, x, token_scales, own, num_tokens, num_outputs, lane);
  } else {
    raise_registers<232>();
    await_previous_kernel();
    if (warp >= 4) pass_turn(1);
    work.for_segments([&](const Segment& segment) {
      float c[PASSES * SUMS][4] = {};
      multiply(c, segment.stop - segment.start, ring, warp, lane);
      if (work.complete<32 * WARPS>(c, segment, partials))
        finish(c, output, {bias, addend}, {up_bias, up_addend}, work.place(segment.tile), num_tokens, num_outputs, warp, lane);
      __syncwarp();
    });
    if (warp < 4) await_turn(0);  // The last one that was passed.
  }
}
EXPORT(stream_k_gemm, THREADS, BARRIERS_AT + StageRing::BARRIER_BYTES)
