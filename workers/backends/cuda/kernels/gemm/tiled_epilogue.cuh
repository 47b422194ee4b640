// Turns the products of a tile of tiled_wgmma.cu into outputs. Each warp does that for its own 16 tokens.
//
// It goes in slices of 16 outputs. In a slice, lane t of quad g has one vector: the outputs from t % 2 * 8, of token
// g + t / 2 * 8. A slice has to fit between two turns, so it takes no branch and never waits for device memory.
#pragma once
#include "common/activation.cuh"
#include "common/fp8.cuh"
#include "common/tiles.cuh"
#include "common/wgmma_gemm.cuh"

constexpr int OUTPUTS = IS_GATED ? ROWS / 2 : ROWS, SLICES = OUTPUTS / 16, SUMS = ROWS / 8;
constexpr float SHRINK = IS_FP8 && !IS_BF16 ? 1 / UNSHRINK : 1;

// The first output and the first token of a tile.
struct Corner {
  int output, token;
};

// A warp's own copy in shared memory, by the tile's rows.
struct RowTerms {
  float scales[ROWS];
  Element biases[ROWS];
};

struct Epilogue {
  Element* output;
  const float* token_scales;
  Terms terms, up_terms;
  int num_tokens, num_outputs;
  RowTerms& of_rows;

  // Starts to bring a tile's scales and biases into shared memory, and its addends into L2.
  __device__ void prepare(Corner tile) const {
    const int lane = threadIdx.x % 32, row = lane * VECTOR, column = tile.output + row % OUTPUTS;
    const Terms own = row < OUTPUTS ? terms : up_terms;
    if (row < ROWS && column < num_outputs) {
      const u32 scales = __cvta_generic_to_shared(of_rows.scales + row);
      if (IS_FP8) copy_async(scales, own.scales + column, true), copy_async(scales + 16, own.scales + column + 4, true);
      if (HAS_BIAS) copy_async(__cvta_generic_to_shared(of_rows.biases + row), own.bias + column, own.bias);
    }
    constexpr int LINE = 128 / sizeof(Element);
    const int token = tile.token + threadIdx.x / 32 * 16 + lane / 2, end = min(tile.output + OUTPUTS, num_outputs);
    if (HAS_ADDEND && terms.addend && token < num_tokens)
      for (int at = tile.output + lane % 2 * LINE; at < end; at += 2 * LINE) prefetch(terms.addend + u64(token) * num_outputs + at);
  }
};

// A thread's share of a tile's products, rounded to Elements so that they fit beside the sums of the next tile.
// Until it has taken a tile, it writes nothing.
struct Products {
  u32 pairs[SUMS][2];
  u64 first;  // Where the thread's vector of slice 0 lies in the output.
  int room;   // The columns from there to the end of the row, or 0 past the last token.
  float token_scale;

  // The tile has been prepared.
  __device__ void take(const float (&c)[SUMS][4], const Epilogue& epilogue, Corner tile) {
#pragma unroll
    for (int i = 0; i < 2 * SUMS; i++) pairs[i / 2][i % 2] = pack(c[i / 2][i % 2 * 2] * SHRINK, c[i / 2][i % 2 * 2 + 1] * SHRINK);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int token = tile.token + threadIdx.x / 32 * 16 + g + t / 2 * 8, column = tile.output + t % 2 * VECTOR;
    first = u64(token) * epilogue.num_outputs + column;
    room = token < epilogue.num_tokens ? epilogue.num_outputs - column : 0;
    if (IS_FP8) token_scale = epilogue.token_scales[min(token, epilogue.num_tokens - 1)];
    await_own_copies();
    __syncwarp();
  }

  __device__ uint4 fetch(const Element* addend, int slice) const {
    return HAS_ADDEND && addend && 16 * slice < room ? load(addend + first + 16 * slice) : uint4{};
  }

  // The caller has fetched the slice's addend ahead. Only adapters give `up` one.
  __device__ void finish(const Epilogue& epilogue, int slice, const uint4& addend) const {
    float values[VECTOR], factors[VECTOR];
    project(values, slice, epilogue.of_rows, addend);
    if (IS_GATED) project(factors, SLICES + slice, epilogue.of_rows, fetch(epilogue.up_terms.addend, slice));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = activate(values[i]) * (IS_GATED ? factors[i] : 1.f);
    const uint4 v = pack(values);
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %5, %6; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(epilogue.output + first + 16 * slice), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(16 * slice), "r"(room));
  }

 private:
  __device__ void project(float (&values)[VECTOR], int slice, const RowTerms& of_rows, const uint4& addend) const {
    const int row = 16 * slice + threadIdx.x % 2 * VECTOR;
    u32 words[] = {pairs[2 * slice][0], pairs[2 * slice + 1][0], pairs[2 * slice][1], pairs[2 * slice + 1][1]};
    unpack(quad_transpose(words), values);
    if (IS_FP8) scale_product(values, token_scale / SHRINK, of_rows.scales + row);
    if (HAS_ADDEND) add_vector(values, addend);
    if (HAS_BIAS) add_vector(values, load(of_rows.biases + row));
  }
};
