// A warp streams one band of an expert straight from global memory into the first operand of an mma, whose 8 columns
// are choices. Each lane takes 16 bytes of two rows in a turn, with the inputs that they multiply, and keeps several
// turns in flight. Weights are widened to 16 bits, so the inputs are never rounded.
//
// The 16 bytes of a quantised row meet several vectors of an input. A lone choice spreads those over the idle columns,
// so a lane loads only one of them, and has registers left for more weights.
#pragma once
#include "moe/matmul.cuh"

constexpr int TURN = 4 * Weights::LOADED;

// The columns that one of 2^`log_splits` warps takes, which are a run of whole turns.
struct Split {
  int start, end;

  __device__ Split(int width, int warp, int log_splits) {
    const int each = ((width - 1) / TURN >> log_splits) * TURN + TURN;
    start = warp % (1u << log_splits) * each, end = min(start + each, width);
  }
};

// A lane's way along a row, as a matrix of that one row which ends where the warp's columns do.
struct RowStream {
  const Weights row;
  const int in_band;

  __device__ RowStream(const Matmul& matmul, WeightRow at, int end)
      : row{matmul.data_of(at), matmul.records_of(at), nullptr, end}, in_band(at.index & 15) {}

  __device__ Weights::Chunk fetch(int column, int turns_later) const {
    return row.fetch_ahead(row.data + Weights::bytes_of(column), in_band, column, turns_later * TURN);
  }
};

// A choice has SPREAD columns, and its sums end in the first of them.
template <int DEPTH, int SPREAD>
struct BandStream {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  RowTerms low_terms = {}, high_terms = {};  // Of rows g and g + 8.
  float sums[4] = {};

  // Lanes of a column g with no choice give a null input.
  __device__ void multiply(const Matmul& matmul, int expert, int band, const Element* input, Split split) {
    const WeightRow low_row = matmul.band_row(expert, band, g), high_row = matmul.band_row(expert, band, g + 8);
    const RowStream low(matmul, low_row, split.end), high(matmul, high_row, split.end);
    Weights::Chunk lows[DEPTH], highs[DEPTH];
    uint4 xs[DEPTH][Weights::PARTS / SPREAD];
    auto fetch = [&](int i, int first) {
      const int at = first + t * Weights::LOADED;
      lows[i] = low.fetch(at, i), highs[i] = high.fetch(at, i);
      const Element* x = input + (at + g % SPREAD * VECTOR) + i * TURN;
#pragma unroll
      for (int part = 0; part < Weights::PARTS; part += SPREAD)
        xs[i][part / SPREAD] = input && at + i * TURN < split.end ? load(x + part * VECTOR) : uint4{};
    };
#pragma unroll
    for (int i = 0; i < DEPTH; i++) fetch(i, split.start);
    // These come last, so that no other load waits for them.
    low_terms = matmul.terms(low_row), high_terms = matmul.terms(high_row);

    float products[SPREAD][4] = {};  // With a spread, only column i of the ith has met the right inputs.
#pragma unroll 1
    for (int done = split.start; done < split.end; done += DEPTH * TURN) {
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        if (done + i * TURN >= split.end) break;
#pragma unroll
        for (int part = 0; part < Weights::PARTS; part++) {
          const uint4 a = lows[i].elements(part), b = highs[i].elements(part), x = xs[i][part / SPREAD];
          mma(products[part % SPREAD], a.x, b.x, a.y, b.y, x.x, x.y);
          mma(products[part % SPREAD], a.z, b.z, a.w, b.w, x.z, x.w);
        }
        fetch(i, done + DEPTH * TURN);
      }
    }
    gather(products);
  }

 private:
  __device__ void gather(const float (&products)[SPREAD][4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if constexpr (SPREAD == 1) {
        sums[i] = products[0][i], sums[i + 1] = products[0][i + 1];
      } else {
#pragma unroll
        for (int column = 0; column < SPREAD; column++)
          sums[i] += __shfl_sync(ALL_LANES, products[column][i + column % 2], column / 2, 4);
      }
    }
  }
};

// A block has up to MOST_WARPS warps, and each 2^`log_splits` in a row take one band against one tile of choices.
// Each lane gives the choice of its column g, or a negative one. `streamed` is called once the last weight has come.
template <int MOST_WARPS, int DEPTH, int SPREAD, class Callback>
__device__ inline void multiply_band(const Matmul& matmul, int expert, int band, int choice, int log_splits,
                                     Callback streamed) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Split split(matmul.width(), warp, log_splits);
  const bool has_work = expert != ELSEWHERE && matmul.band_column(band, 0) < matmul.num_outputs;
  BandStream<DEPTH, SPREAD> stream;
  if (has_work) stream.multiply(matmul, expert, band, choice < 0 ? nullptr : matmul.input_of(choice), split);
  if (has_work && !split.start) streamed();

  __shared__ float4 of_warp[MOST_WARPS][32];
  float(&sums)[4] = stream.sums;
  if (split.start) of_warp[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (split.start || !has_work) return;
#pragma unroll 1
  for (int other = 1; other < 1 << log_splits; other++) {
    const float4 theirs = of_warp[warp + other][lane];
    sums[0] += theirs.x, sums[1] += theirs.y, sums[2] += theirs.z, sums[3] += theirs.w;
  }
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int place = 2 * stream.t + i, written = __shfl_sync(ALL_LANES, choice, 4 * place);
    const int column = matmul.band_column(band, stream.g);
    const float low = stream.low_terms(sums[i]), high = stream.high_terms(sums[2 + i]);
    if (written < 0 || place % SPREAD) continue;
    Element* output = matmul.output_of(written) + column;
    if (column < matmul.num_outputs) output[0] = Element(IS_GATED ? matmul.gated(low, high) : activate(low));
    if (!IS_GATED && column + 8 < matmul.num_outputs) output[8] = Element(activate(high));
  }
}
