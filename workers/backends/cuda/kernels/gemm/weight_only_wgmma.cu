// A GEMM of packed weights and 16-bit tokens on Hopper, for steps of any size. It computes what skinny_mma.cu does.
//
// A tile is 128 rows of weights against TOKENS tokens, and stream_k.cuh deals the tiles to one block on each
// multiprocessor. A warp decodes 16 rows into registers, as wgmma's first operand, one panel of 64 columns while the
// panel before is multiplied. A thread's two rows are neighbours in the output, or else one of `weight` and one of `up`.
//
// One further warp fills a ring with 128 bytes of each row and with their records, and need not wait for the kernel
// before. Another fills a ring with panels of tokens. Both leave zeros past any edge. A deeper ring of weights would only
// make other loads queue. A block always takes over half of the shared memory, or else two could land on one
// multiprocessor while the kernel before still holds another, and would take up to twice as long.
//
// The compiler defines TOKENS, IS_GATED, ACTIVATION and the format of the weights.
#define IS_FP8 0
#include "common/activation.cuh"
#include "common/formats.cuh"
#include "common/shared_memory.cuh"
#include "common/tiles.cuh"
#include "common/wgmma_gemm.cuh"
#include "gemm/stream_k.cuh"

using Weights = PackedMatrix<WEIGHT_FORMAT, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS>;

constexpr int WARPS = 8, ROWS = 16 * WARPS, HALF = ROWS / 2, OUTPUTS = IS_GATED ? HALF : ROWS;
// Large tiles need the registers of the filling warps, and only a whole warpgroup can give them up.
constexpr bool TRADES_REGISTERS = TOKENS > 128;
constexpr int THREADS = 32 * (WARPS + (TRADES_REGISTERS ? 4 : 2));
constexpr int PANEL = 64, COLUMNS = 8 * Weights::LOADED, PANELS = COLUMNS / PANEL;
constexpr int RECORDS = WEIGHT_GROUP < COLUMNS ? COLUMNS / WEIGHT_GROUP : 1;  // Those of a band in a stage.
constexpr int SCALES = WEIGHT_GROUP < PANEL ? PANEL / WEIGHT_GROUP : 1;        // Those of a row in a panel.
constexpr int WEIGHT_STAGES = TOKENS <= 128 ? 6 : 3;
constexpr int TOKEN_PANELS = TOKENS == 8 ? PANELS : TOKENS <= 64 ? 2 : 1;
constexpr int TOKEN_STAGES = TOKENS == 8 ? 24 / PANELS : TOKENS <= 32 ? 6 : TOKENS == 128 ? 7 : TOKENS == 192 ? 6 : 5;

// Shared memory has the stages of weights, those of tokens, the records as [stage][band][RECORDS], and the barriers.
constexpr int WEIGHT_BYTES = ROWS * PANEL_ROW_BYTES, TOKEN_BYTES = TOKEN_PANELS * TOKENS * PANEL_ROW_BYTES;
constexpr int BAND_BYTES = RECORDS * Weights::RECORD_BYTES, RECORDS_BYTES = WARPS * BAND_BYTES;
constexpr int TOKENS_AT = WEIGHT_STAGES * WEIGHT_BYTES, RECORDS_AT = TOKENS_AT + TOKEN_STAGES * TOKEN_BYTES;
constexpr int BARRIERS_AT = RECORDS_AT + WEIGHT_STAGES * RECORDS_BYTES;
static_assert(BARRIERS_AT > 114 * 1024);
using WeightRing = Ring<WEIGHT_STAGES>;
using TokenRing = Ring<TOKEN_STAGES>;

// One of the operation's projections. The bias and the addend may be null.
struct Projection {
  const Matrix& matrix;
  Weights weights;
  const Element *bias, *addend;
};

// Which of a tile's rows an mma knows as g, and as g + 8 if `second`. Half of the neighbours are swapped, so that eight
// rows that are read together lie in different banks.
__device__ inline int tile_row(int warp, int g, int second) {
  return IS_GATED ? second * HALF + 8 * warp + g : 16 * warp + 2 * g + (second ^ g / 4);
}

// The output that a row of the tile belongs to.
__device__ inline int output_of(int row_tile, int row) { return row_tile * OUTPUTS + row % OUTPUTS; }

// A thread's share of a panel, as it lies in a stage.
struct Panel {
  u32 words[Weights::BITS == 4 ? 4 : 16];
  Weights::StoredScale scales[SCALES][2];

  // Scales that the panel before had stay as they are.
  __device__ void read(u32 stage, int panel, int warp, int lane) {
    auto chunk = [&](int row, int index) { return stage * WEIGHT_BYTES + row * PANEL_ROW_BYTES + (index ^ row % 8) * 16; };
    const int rows[] = {tile_row(warp, lane / 4, 0), tile_row(warp, lane / 4, 1)};
    if constexpr (Weights::BITS == 4) {
      const uint4 m = load_matrices(shared_address(chunk(tile_row(warp, lane % 8, lane / 8 % 2), 2 * panel + lane / 16)));
      words[0] = m.x, words[1] = m.y, words[2] = m.z, words[3] = m.w;
    } else {
#pragma unroll
      for (int i = 0; i < 16; i++)
        words[i] = *reinterpret_cast<unsigned short*>(shared + chunk(rows[i % 2], 4 * panel + i / 4) + (i & 2) * 4 + lane % 4 * 2);
    }
    if (panel * PANEL % WEIGHT_GROUP) return;
#pragma unroll
    for (int i = 0; i < 2 * SCALES; i++) {
      const int row = rows[i % 2], record = row / 16 * RECORDS + panel * PANEL / WEIGHT_GROUP + i / 2;
      const auto* records = reinterpret_cast<const unsigned char*>(shared + RECORDS_AT + stage * RECORDS_BYTES);
      scales[i / 2][i % 2] = Weights::read_scale(records + record * Weights::RECORD_BYTES, row);
    }
  }

  // Returns the operand of 16 columns.
  __device__ uint4 operand(int step) const {
    auto pair = [&](int i) {
      const Weights::Scale scale = Weights::prepare(scales[step * SCALES / 4][i % 2]);
      return Weights::BITS == 4 ? scale.pair(words[step / 2 * 2 + i % 2], step % 2 * 2 + i / 2)
                                : scale.pair(words[4 * step + i], 0);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

// A wgmma takes as long for 8 tokens as for 32, so a tile of 8 goes through mma. Two sums halve the chain of products.
__device__ inline void multiply_by_mma(float (&c)[4], u32 turns, WeightRing& weights, TokenRing& tokens, int warp, int lane) {
  float odd[4] = {};
  for (u32 turn = 0; turn < turns; turn++, weights.advance(), tokens.advance()) {
    weights.await_filled(), tokens.await_filled();
    const u32 token = shared_address(TOKENS_AT + tokens.stage * TOKEN_BYTES + lane % 8 * PANEL_ROW_BYTES);
    Panel own;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      own.read(weights.stage, panel, warp, lane);
#pragma unroll
      for (int step = 0; step < 4; step += 2) {
        const uint4 b = load_matrices(token + panel * TOKENS * PANEL_ROW_BYTES + (2 * step + lane / 8 ^ lane % 8) * 16);
        const uint4 first = own.operand(step), second = own.operand(step + 1);
        mma(c, first.x, first.y, first.z, first.w, b.x, b.y), mma(odd, second.x, second.y, second.z, second.w, b.z, b.w);
      }
    }
    weights.release(), tokens.release();
  }
#pragma unroll
  for (int i = 0; i < 4; i++) c[i] += odd[i];
}

template <int N>
__device__ inline void multiply(float (&c)[N][4], u32 turns, WeightRing& weights, TokenRing& tokens, int warp, int lane) {
  pin(c);
  TokenRing in_use = tokens;
  for (u32 turn = 0; turn < turns; turn++) {
    weights.await_filled();
    Panel next;
    next.read(weights.stage, 0, warp, lane);
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      const Panel own = next;
      if (panel + 1 < PANELS) next.read(weights.stage, panel + 1, warp, lane);
      uint4 a[4];
#pragma unroll
      for (int step = 0; step < 4; step++) {
        a[step] = own.operand(step);
        asm volatile("" : "+r"(a[step].x), "+r"(a[step].y), "+r"(a[step].z), "+r"(a[step].w));
      }
      if (panel + 1 == PANELS) weights.release(), weights.advance();
      const int within = panel % TOKEN_PANELS;
      if (within == 0) tokens.await_filled();
      const u64 b = describe(shared_address(TOKENS_AT)) + (tokens.stage * TOKEN_BYTES + within * TOKENS * PANEL_ROW_BYTES) / 16;
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int step = 0; step < 4; step++) start_product(c, a[step], b + 2 * step);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (within == 0 && (panel || turn)) in_use.release(), in_use = tokens;
      if (within + 1 == TOKEN_PANELS) tokens.advance();
    }
  }
  await_product<0>(c);
  in_use.release();
}

__device__ inline void fill_weights(const StreamK& work, WeightRing ring, const Projection& first, const Projection& second,
                                    int num_outputs, int lane) {
  constexpr int PIECE = Weights::RECORD_BYTES % 16 ? 4 : 16, PIECES = RECORDS_BYTES / PIECE;
  work.for_segments([&](const Segment& segment) {
    const int row_tile = work.place(segment.tile).x;
    for (u32 turn = segment.start; turn < segment.stop; turn++, ring.advance()) {
      ring.await_emptied();
      if (lane == 0) {
        ring.filled().arrive_expecting(WEIGHT_BYTES);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const Matrix& matrix = half ? second.matrix : first.matrix;
          const u32 to = shared_address(ring.stage * WEIGHT_BYTES + half * HALF * PANEL_ROW_BYTES);
          const int row = output_of(row_tile, half * HALF), column = turn * PANEL_ROW_BYTES;
          if (work.token_tiles == 1) matrix.stream_box(to, row, column, ring.filled());
          else matrix.copy_box(to, row, column, ring.filled());
        }
      }
      if constexpr (PIECES > 0) {
#pragma unroll 1
        for (u32 at = lane * PIECE; at < RECORDS_BYTES; at += 32 * PIECE) {
          const int band = at / BAND_BYTES, row = output_of(row_tile, 16 * band);
          const int column = turn * COLUMNS + at % BAND_BYTES / Weights::RECORD_BYTES * WEIGHT_GROUP;
          const Weights weights = 16 * band < HALF ? first.weights : second.weights;
          const bool is_valid = row < num_outputs && column < weights.width;
          const unsigned char* from = is_valid ? weights.record(row, column) + at % Weights::RECORD_BYTES : weights.records;
          const u32 to = shared_address(RECORDS_AT + ring.stage * RECORDS_BYTES + at);
          PIECE == 16 ? copy_async(to, from, is_valid) : copy_word_async(to, from, is_valid);
        }
      }
      ring.filled().arrive_after_copies();
    }
  });
  await_own_copies();
}

__device__ inline void fill_tokens(const StreamK& work, TokenRing ring, const Matrix& x) {
  x.prefetch_map();
  await_previous_kernel();
  work.for_segments([&](const Segment& segment) {
    const int first_token = work.place(segment.tile).y * TOKENS;
    for (u32 column = segment.start * COLUMNS; column < segment.stop * COLUMNS; column += TOKEN_PANELS * PANEL, ring.advance()) {
      ring.await_emptied();
      ring.filled().arrive_expecting(TOKEN_BYTES);
#pragma unroll
      for (int i = 0; i < TOKEN_PANELS; i++) {
        const u32 to = shared_address(TOKENS_AT + ring.stage * TOKEN_BYTES + i * TOKENS * PANEL_ROW_BYTES);
        x.copy_box(to, first_token, column + i * PANEL, ring.filled());
      }
    }
  });
}

// Turns a thread's sums into results. Its two rows are neighbours in the output, or else gate and up. Its tokens are two
// neighbours in each 8, from `token` on.
struct Epilogue {
  static constexpr int SPAN = TOKENS > 128 ? TOKENS / 2 : TOKENS;  // Registers hold the addends of so many tokens.
  const Projection &first, &second;
  int token, column, num_tokens, num_outputs;
  float factors[2], biases[2];
  u32 addends[SPAN / 4];

  __device__ int token_of(int i) const { return token + i / 2 * 8 + i % 2; }

  // All of its loads are in flight together.
  __device__ void fetch() {
    const int own = min(column, num_outputs - (IS_GATED ? 1 : 2)), other = own + !IS_GATED;
    auto element = [](const Element* from, u64 at) { return from ? float(from[at]) : 0.f; };
    factors[0] = first.weights.row_factor(own), factors[1] = second.weights.row_factor(other);
    biases[0] = element(first.bias, own), biases[1] = element(second.bias, other);
#pragma unroll
    for (u32& each : addends) each = 0;
    if (!first.addend && !second.addend) return;
#pragma unroll
    for (int i = 0; i < SPAN / 4; i++) {
      const u64 at = u64(min(token_of(i), num_tokens - 1)) * num_outputs + own;
      addends[i] = IS_GATED ? pack(element(first.addend, at), element(second.addend, at))
                            : *reinterpret_cast<const u32*>(first.addend + at);
    }
  }

  // `c` is [8 tokens][(row, token)], with the rows as `tile_row` has them.
  __device__ void store(const float (*c)[4], Element* output, bool is_swapped) const {
    if (column >= num_outputs) return;
    output += u64(token) * num_outputs + column;
#pragma unroll
    for (int i = 0; i < SPAN / 4; i++) {
      const float low = c[i / 2][i % 2], high = c[i / 2][2 + i % 2];
      const float2 added = to_floats(as_pair(addends[i]));
      const float own = activate((is_swapped ? high : low) * factors[0] + biases[0] + added.x);
      const float other = (is_swapped ? low : high) * factors[1] + biases[1] + added.y;
      Element* to = output + u32((token_of(i) - token) * num_outputs);
      if (token_of(i) >= num_tokens) continue;
      if (IS_GATED) *to = Element(own * other);
      else *reinterpret_cast<u32*>(to) = pack(own, activate(other));
    }
  }
};

// Unless it is gated, `up` is `weight` again. It has the parameters of block_fp8_wgmma.cu, but the tokens have no scales.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
stream_k_gemm(Element* output, const __grid_constant__ Matrix x, const float*, const __grid_constant__ Matrix weight,
              const unsigned char* records, const float* row_scales, const Element* bias, const Element* addend,
              const __grid_constant__ Matrix up, const unsigned char* up_records, const float* up_row_scales,
              const Element* up_bias, const Element* up_addend, uint4* partials, const StreamK work, int num_tokens,
              int num_outputs, int width, int ends_subgraph) {
  if (!ends_subgraph) let_next_kernel_start();  // See skinny_wgmma.cu.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Projection first{weight, {nullptr, records, row_scales, width}, bias, addend};
  const Projection second{up, {nullptr, up_records, up_row_scales, width}, up_bias, up_addend};
  WeightRing weights{shared_address(BARRIERS_AT)};
  TokenRing tokens{weights.barriers + WeightRing::BARRIER_BYTES};
  weights.open(1 + 32, WARPS), tokens.open(1, WARPS);
  __syncthreads();

  if (warp >= WARPS) {
    if constexpr (TRADES_REGISTERS) lower_registers<56>();
    if (warp == WARPS) fill_weights(work, weights, first, second, num_outputs, lane);
    if (warp == WARPS + 1 && lane == 0) fill_tokens(work, tokens, x);
  } else {
    if constexpr (TRADES_REGISTERS) raise_registers<224>();
    await_previous_kernel();
    work.for_segments([&](const Segment& segment) {
      const uint2 place = work.place(segment.tile);
      const int g = lane / 4, token = place.y * TOKENS + lane % 4 * 2;
      const int column = place.x * OUTPUTS + (IS_GATED ? 8 * warp + g : 16 * warp + 2 * g);
      constexpr bool FETCHES_EARLY = TOKENS <= 64;  // That takes registers.
      Epilogue epilogue{first, second, token, column, num_tokens, num_outputs};
      if (FETCHES_EARLY) epilogue.fetch();
      float c[TOKENS / 8][4] = {};
      if constexpr (TOKENS == 8) multiply_by_mma(c[0], segment.stop - segment.start, weights, tokens, warp, lane);
      else multiply(c, segment.stop - segment.start, weights, tokens, warp, lane);
      if (work.complete<32 * WARPS>(c, segment, partials)) {
#pragma unroll
        for (int done = 0; done < TOKENS; done += Epilogue::SPAN, epilogue.token += Epilogue::SPAN) {
          if (!FETCHES_EARLY) epilogue.fetch();
          epilogue.store(c + done / 8, output, !IS_GATED && g >= 4);
        }
      }
      __syncwarp();
    });
  }
}
EXPORT(stream_k_gemm, THREADS, BARRIERS_AT + WeightRing::BARRIER_BYTES + TokenRing::BARRIER_BYTES)
