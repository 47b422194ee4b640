// A GEMM for up to 128 tokens with Hopper's wgmma. It computes what skinny_mma.cu does, and reads each weight once too.
//
// A block owns two bands of 64 rows of weights, one to a warpgroup, against all tokens. A ninth warp has TMA fill a
// ring of stages, each 128 bytes of the rows of both bands and of the tokens, and zeros past any edge. With FP8 weights
// the tokens are FP8 too.
//
// Along x, the blocks of a cluster split the columns, and sum up through shared memory: that fills the GPU when there
// are few bands. Along y, they share the tokens, each fetching a part for all: that spares L2.
//
// With 32 tokens and more blocks than multiprocessors, two are RESIDENT on each, with half of the stages. The weights then
// keep coming while one of them starts or ends.
//
// The compiler defines TOKENS, RESIDENT, IS_FP8, IS_GATED and ACTIVATION.
#include "common/activation.cuh"
#include "common/shared_memory.cuh"
#include "common/wgmma_gemm.cuh"

constexpr int BAND = 64, OUTPUTS = IS_GATED ? BAND : 2 * BAND;
constexpr int COMPUTING_WARPS = 8, COMPUTING_THREADS = 32 * COMPUTING_WARPS, THREADS = COMPUTING_THREADS + 32;
constexpr int COLUMNS = IS_FP8 ? 128 : 64;
constexpr int STAGES = TOKENS == 32 ? 10 / RESIDENT : TOKENS == 64 ? 8 : 6;
constexpr int BAND_BYTES = BAND * PANEL_ROW_BYTES;
constexpr int SUMS_STRIDE = 2 * BAND + 4;  // Padded, so that a warp's stores meet no bank conflict.

// The rank in the cluster of the block at (split, sharer).
__device__ inline u32 rank_of(u32 split, u32 sharer) { return sharer * gridDim.x + split; }

// The place of the block's nth turn: [two bands, then the tokens][COLUMNS]. The barriers follow the last stage.
struct Stage {
  static constexpr int BYTES = 2 * BAND_BYTES + TOKENS * PANEL_ROW_BYTES;
  static_assert(TOKENS * SUMS_STRIDE * sizeof(float) <= STAGES * BYTES);
  u32 n;

  __device__ u32 part(int i) const { return shared_address(n % STAGES * BYTES + i * BAND_BYTES); }
  __device__ Barrier filled() const { return {shared_address(STAGES * BYTES + n % STAGES * 16)}; }
  __device__ Barrier emptied() const { return {filled().address + 8}; }
};

// Adds eight sums, from the same place in the shared memory of block `owner` of the cluster.
__device__ inline void add_sums(float (&values)[VECTOR], const float* place, int owner) {
  const float4* from;
  asm("mapa.u64 %0, %1, %2;" : "=l"(from) : "l"(place), "r"(owner));
  const float4 low = from[0], high = from[1];
  const float sums[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] += sums[i];
}

// The scales and the bias of a vector of outputs.
struct ColumnTerms {
  alignas(16) float scales[VECTOR];
  uint4 bias;

  __device__ void fetch(const Terms& terms, int column) {
#pragma unroll
    for (int i = 0; IS_FP8 && i < VECTOR; i += 4) store(scales + i, load(terms.scales + column + i));
    bias = terms.bias ? load(terms.bias + column) : uint4{};
  }

  __device__ void apply(float (&values)[VECTOR], float token_scale) const {
    if (IS_FP8) scale_product(values, token_scale, scales);
    add_vector(values, bias);
  }
};

// A computing thread finishes one vector of outputs for some of the tokens, at which the splits take turns. The next
// GEMM cannot start until that is done, so what it needs from global memory is fetched ahead.
struct Epilogue {
  static constexpr int VECTORS = OUTPUTS / VECTOR, SPLITS_AT_ONCE = RESIDENT == 1 ? 4 : 1;
  Terms terms, up_terms;
  const float* token_scales;
  int num_tokens, num_outputs;
  int row = threadIdx.x % VECTORS * VECTOR, column = blockIdx.y * OUTPUTS + row;
  int first_token = column < num_outputs ? threadIdx.x / VECTORS * gridDim.x + blockIdx.x : num_tokens;
  ColumnTerms of_columns, of_up_columns;
  uint4 next_addend;
  float next_scale;

  __device__ void fetch() {
    if (first_token >= num_tokens) return;
    of_columns.fetch(terms, column), fetch_token(first_token);
    if (IS_GATED) of_up_columns.fetch(up_terms, column);
  }

  // `sums` is [token][row of both bands].
  __device__ void finish(Element* output, const float* sums, int sharers) {
    const int step = COMPUTING_THREADS / VECTORS * gridDim.x;
#pragma unroll 1
    for (int token = first_token; token < num_tokens; token += step) {
      const uint4 addend = next_addend;
      const float token_scale = next_scale;
      if (token + step < num_tokens) fetch_token(token + step);
      float values[VECTOR] = {}, factors[VECTOR] = {};
#pragma unroll 1
      for (u32 first = 0; first < gridDim.x; first += SPLITS_AT_ONCE)
#pragma unroll
        for (int i = 0; i < SPLITS_AT_ONCE; i++) {
          const u32 split = first + i, owner = rank_of(split, blockIdx.y % sharers);
          if (split < gridDim.x) add_sums(values, sums + token * SUMS_STRIDE + row, owner);
          if (split < gridDim.x && IS_GATED) add_sums(factors, sums + token * SUMS_STRIDE + BAND + row, owner);
        }
      of_columns.apply(values, token_scale), add_vector(values, addend);
      if (IS_GATED) of_up_columns.apply(factors, token_scale);
      if (IS_GATED && up_terms.addend) add_vector(factors, load(up_terms.addend + place(token)));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) values[i] = activate(values[i]) * (IS_GATED ? factors[i] : 1.f);
      store(output + place(token), pack(values));
    }
  }

 private:
  __device__ u64 place(int token) const { return u64(token) * num_outputs + column; }

  __device__ void fetch_token(int token) {
    next_addend = terms.addend ? load(terms.addend + place(token)) : uint4{};
    next_scale = IS_FP8 ? token_scales[token] : 1.f;
  }
};

// A gated one has a band of `weight` and one of `up`. Otherwise `up` is `weight` again.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
skinny_gemm(Element* output, const __grid_constant__ Matrix x, const __grid_constant__ Matrix weight,
            const __grid_constant__ Matrix up, const float* token_scales, const float* scales, const Element* bias,
            const Element* addend, const float* up_scales, const Element* up_bias, const Element* up_addend,
            int num_tokens, int num_outputs, int width, int sharers, int ends_subgraph) {
  // Attention follows a subgraph, and is slower if it starts early: probably it keeps the little L1 that the stages leave.
  if (!ends_subgraph) let_next_kernel_start();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 all_turns = (width + COLUMNS - 1) / COLUMNS, first_turn = all_turns * blockIdx.x / gridDim.x;
  const u32 turns = all_turns * (blockIdx.x + 1) / gridDim.x - first_turn, early = min(turns, u32(STAGES));
  const int first_row = blockIdx.y * OUTPUTS, second_row = first_row + (IS_GATED ? 0 : BAND);
  auto column = [&](u32 n) { return (first_turn + n) * COLUMNS; };
  auto copy_weights = [&](Stage stage) {
    stage.filled().arrive_expecting(Stage::BYTES);
    weight.stream_box(stage.part(0), first_row, column(stage.n), stage.filled());
    up.stream_box(stage.part(1), second_row, column(stage.n), stage.filled());
  };

  // The first weights wait for neither the cluster nor the kernel before.
  const bool is_copier = threadIdx.x == COMPUTING_THREADS;
  if (is_copier) {
    weight.prefetch_map(), up.prefetch_map(), x.prefetch_map();
    for (u32 n = 0; n < STAGES; n++) Stage{n}.filled().open(1), Stage{n}.emptied().open(COMPUTING_WARPS * sharers);
    publish_to_products();
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  arrive_in_cluster();
  for (u32 n = 0; is_copier && n < early; n++) copy_weights({n});
  __syncwarp();
  await_cluster();
  await_previous_kernel();

  Epilogue epilogue{{scales, bias, addend}, {up_scales, up_bias, up_addend}, token_scales, num_tokens, num_outputs};
  float c[TOKENS / 8][4] = {};
  if (warp < COMPUTING_WARPS) {
    epilogue.fetch();
    for (u32 n = 0; n < turns; n++) {
      const Stage stage{n};
      stage.filled().await(n / STAGES);
      pin(c);
      start_panel_product(c, stage.part(warp / 4), stage.part(2));
      await_product<0>(c);
      // An arrival that no copier awaits could reach the other block after it has left, which is a fault.
      if (lane < sharers && n + STAGES < turns) stage.emptied().arrive_in(rank_of(blockIdx.x, lane));
    }
  } else if (is_copier) {
    const int first_token = blockIdx.y % sharers * (TOKENS / sharers);
    u32 ranks = 0;
    for (int sharer = 0; sharer < sharers; sharer++) ranks |= 1 << rank_of(blockIdx.x, sharer);
    for (u32 n = 0; n < turns; n++) {
      const Stage stage{n};
      if (n >= early) stage.emptied().await(n / STAGES - 1), copy_weights(stage);
      x.share_box(stage.part(2) + first_token * PANEL_ROW_BYTES, first_token, column(n), stage.filled(), ranks);
    }
  }
  __syncwarp();
  __syncthreads();

  float* sums = reinterpret_cast<float*>(shared);
  if (warp < COMPUTING_WARPS) {
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++)
      sums[(i / 4 * 8 + lane % 4 * 2 + i % 2) * SUMS_STRIDE + 16 * warp + i % 4 / 2 * 8 + lane / 4] = c[i / 4][i % 4];
  }
  publish_to_cluster(), arrive_in_cluster(), await_cluster();
  if (warp < COMPUTING_WARPS) epilogue.finish(output, sums, sharers);
  arrive_in_cluster(), await_cluster();  // No block may leave while another reads its sums.
}
EXPORT(skinny_gemm, THREADS, STAGES * (Stage::BYTES + 16))
