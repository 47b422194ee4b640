// A GEMM for up to 32 tokens with mma, where all that counts is keeping the weights streaming.
//
// A block owns BANDS bands of 16 rows of weights. Each band is the first operand of an mma whose 8 columns are a tile
// of tokens. The warps take turns along the rows, 64 bytes each, straight from global memory into fragments, and sum up
// at the end. Weights do not depend on the kernel before, so the first of them are fetched while that one is still
// running. Packed weights are decoded in registers, and the tokens stay in 16 bits. Blocks along y take further tokens,
// and find the weights in L2.
//
// The compiler defines TOKENS, BANDS, IS_GATED, ACTIVATION and the format of the weights.
#include "common/formats.cuh"
#include "gemm/output_terms.cuh"

using Weights = PackedMatrix<WEIGHT_FORMAT, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS>;

constexpr int WARPS = 8, THREADS = 32 * WARPS, TILES = TOKENS / 8, LOADED = Weights::LOADED, PARTS = Weights::PARTS;
// A warp keeps DEPTH turns of weights in flight, and AHEAD turns of tokens, which come from the caches. More blocks serve
// 4-bit weights, and FP8 with a scale for each row, better than more depth.
constexpr bool IS_SHALLOW = TOKENS == 8 && (PARTS == 4 || WEIGHT_FORMAT == FP8_ROWS);
constexpr int DEPTH = TOKENS == 32 ? 2 : TOKENS == 16 ? 4 : 8 / PARTS;
constexpr int AHEAD = PARTS == 1 ? DEPTH : PARTS == 4 ? 1 : IS_SHALLOW ? 2 : 4 / TILES;
constexpr int RESIDENT = IS_SHALLOW ? 3 : PARTS * TILES > 8 ? 1 : 2;

// Computes activate(x weight^T + bias + addend). A gated one multiplies that by the same of `up`, with no activation,
// and its band is 8 rows of each weight. Biases and addends may be null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
skinny_gemm(Element* output, const Element* x, const unsigned char* data, const unsigned char* records,
            const float* row_scales, const Element* bias, const Element* addend, const unsigned char* up_data,
            const unsigned char* up_records, const float* up_row_scales, const Element* up_bias, const Element* up_addend,
            int all_tokens, int num_outputs, int width) {
  static_assert(DEPTH % AHEAD == 0);
  constexpr int TURN = 4 * LOADED * WARPS;
  let_next_kernel_start();
  const Weights weight{data, records, row_scales, width}, up{up_data, up_records, up_row_scales, width};
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int band_outputs = IS_GATED ? 8 : 16, first = blockIdx.x * BANDS * band_outputs;
  const int first_token = TOKENS > 8 ? blockIdx.y * TOKENS : 0, num_tokens = min(all_tokens - first_token, TOKENS);

  // The thread's place along the rows is `column`, and these pointers follow it. Fetches go `ahead` of it.
  auto matrix_of = [&](int j) { return IS_GATED && j % 2 ? up : weight; };
  int column = (4 * warp + t) * LOADED, rows[2 * BANDS];  // Past the last output, rows repeat it.
  const unsigned char* in_rows[2 * BANDS];
  const Element* in_tokens[TILES];
#pragma unroll
  for (int j = 0; j < 2 * BANDS; j++) {
    rows[j] = min(first + j / 2 * band_outputs + g + (IS_GATED ? 0 : j % 2 * 8), num_outputs - 1);
    in_rows[j] = matrix_of(j).row_data(rows[j]) + Weights::bytes_of(column);
  }
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) in_tokens[tile] = x + (first_token + 8 * tile + g) * width + column;

  Weights::Chunk ws[DEPTH][BANDS][2];
  uint4 xs[AHEAD][TILES][PARTS];
  auto fetch_weights = [&](int i, int ahead) {
#pragma unroll
    for (int j = 0; j < 2 * BANDS; j++)
      ws[i][j / 2][j % 2] = matrix_of(j).fetch_ahead<load_streamed>(in_rows[j], rows[j], column, ahead);
  };
  auto fetch_tokens = [&](int i, int ahead) {
#pragma unroll
    for (int j = 0; j < TILES * PARTS; j++) {
      const int tile = j / PARTS, part = j % PARTS;
      const bool is_valid = column + ahead < width && 8 * tile + g < num_tokens;
      xs[i][tile][part] = is_valid ? load(in_tokens[tile] + ahead + part * VECTOR) : uint4{};
    }
  };
#pragma unroll
  for (int i = 0; i < DEPTH; i++) fetch_weights(i, i * TURN);
  // All of a thread's results lie in the same row of the weights.
  const int row = threadIdx.x % (16 * BANDS), own_output = first + row / 16 * band_outputs + row % 16;
  OutputTerms terms{weight.row_factor(min(own_output, num_outputs - 1))};
  OutputTerms up_terms{IS_GATED ? up.row_factor(min(own_output, num_outputs - 1)) : 1.f};
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < AHEAD; i++) fetch_tokens(i, i * TURN);

  float sums[BANDS][TILES][4] = {};
  for (int done = 0; done < width; done += DEPTH * TURN) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      if (WEIGHT_FORMAT > FP8_ROWS && done + i * TURN >= width) break;  // These take long to decode.
#pragma unroll
      for (int j = 0; j < BANDS * PARTS; j++) {
        const int band = j / PARTS, part = j % PARTS;
        const uint4 low = ws[i][band][0].elements(part), high = ws[i][band][1].elements(part);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
          const uint4 tokens = xs[i % AHEAD][tile][part];
          mma(sums[band][tile], low.x, high.x, low.y, high.y, tokens.x, tokens.y);
          mma(sums[band][tile], low.z, high.z, low.w, high.w, tokens.z, tokens.w);
        }
      }
      fetch_weights(i, (i + DEPTH) * TURN), fetch_tokens(i % AHEAD, (i + AHEAD) * TURN);
    }
    column += DEPTH * TURN;
#pragma unroll
    for (int j = 0; j < 2 * BANDS; j++) in_rows[j] += Weights::bytes_of(DEPTH * TURN);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) in_tokens[tile] += DEPTH * TURN;
  }

  __shared__ float of_warp[WARPS][8 * TILES][16 * BANDS + 1];  // [token][row]
#pragma unroll
  for (int j = 0; j < BANDS * TILES; j++)
#pragma unroll
    for (int i = 0; i < 4; i++)
      of_warp[warp][j % TILES * 8 + 2 * t + i % 2][j / TILES * 16 + g + 8 * (i / 2)] = sums[j / TILES][j % TILES][i];
  __syncthreads();
  if (row % 16 >= band_outputs || own_output >= num_outputs) return;
  for (int token = threadIdx.x / (16 * BANDS); token < num_tokens; token += THREADS / (16 * BANDS)) {
    auto total = [&](int of_row) {
      float sum = 0;
#pragma unroll
      for (int from = 0; from < WARPS; from++) sum += of_warp[from][token][of_row];
      return sum;
    };
    const u64 at = u64(first_token + token) * num_outputs + own_output;
    terms.fetch(bias, addend, own_output, at);
    if (IS_GATED) up_terms.fetch(up_bias, up_addend, own_output, at);
    output[at] = output_of(total(row), terms, IS_GATED ? total(row + 8) : 0.f, up_terms);
  }
}
EXPORT(skinny_gemm, THREADS, 0)
