// Attention of every row to all `*length` rows, on Hopper. A row of `qkv` is (queries, keys, values) x heads x head.
//
// A block takes 64 queries of one head for each of its WARPGROUPS that compute. One more warpgroup loads tiles of 64
// keys and values into a ring, as attention_tiles.cuh says. A computing warpgroup starts Q K^T for a tile together
// with P V for the tile before, and waits for both. The tensor cores serve the others while it takes the softmax.
#include "tower/attention_tiles.cuh"

constexpr int THREADS = 128 * (1 + WARPGROUPS), LOADING_REGISTERS = 32, COMPUTING_REGISTERS = WARPGROUPS == 4 ? 112 : 160;
constexpr float LARGEST_SUM = 4096;  // Weights up to this fit float16.

#define NAMES_64                                                                                                  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_64(four) four(0), four(1), four(2), four(3), four(4), four(5), four(6), four(7)
#define FOUR_NEW(i) "=f"(c[i][0]), "=f"(c[i][1]), "=f"(c[i][2]), "=f"(c[i][3])
#define WGMMA(columns) "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." MMA_TYPE "." MMA_TYPE " {" NAMES_64

// Starts c = a b^T, or c += a b^T, over 16 dimensions of the queries and of a tile's keys.
__device__ inline void multiply_keys(float (&c)[TILE / 8][4], u64 a, u64 b, bool adds) {
  if (adds) asm volatile(WGMMA(64) "}, %32, %33, 1, 1, 1, 0, 0;" : SUMS_64(FOUR) : "l"(a), "l"(b));
  else asm volatile(WGMMA(64) "}, %32, %33, 0, 1, 1, 0, 0;" : SUMS_64(FOUR_NEW) : "l"(a), "l"(b));
}

// Starts c += a b over 16 of a tile's values. `a` is in registers, as for mma.
__device__ inline void multiply_values(float (&c)[CHUNKS][4], const u32 (&a)[4], u64 b) {
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#if HEAD_SIZE == 64
  asm volatile(WGMMA(64) "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : SUMS_64(FOUR) : FACTORS);
#elif HEAD_SIZE == 72
  asm volatile(WGMMA(72) ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, 1, 1, 1, 1;"
               : SUMS_64(FOUR), FOUR(8) : FACTORS);
#else
  asm volatile(WGMMA(80) ", %32, %33, %34, %35, %36, %37, %38, %39}, {%40, %41, %42, %43}, %44, 1, 1, 1, 1;"
               : SUMS_64(FOUR), FOUR(8), FOUR(9) : FACTORS);
#endif
}

// A thread's share of its warp's 16 queries, which lies in two rows, as for mma.
//
// A weight is 2 to the power of its scaled score less the row's `shift`. Any shift gives the same result while the
// weights stay in range. So it moves up to the row's maximum only when they would not, and most tiles need neither a
// maximum nor a rescaling.
struct Band {
  float scale_log2;
  float mixed[CHUNKS][4] = {}, shift[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};
  float scores[TILE / 8][4];
  u32 weights[TILE / 16][4];

  __device__ void start_scores(Queries queries, Stage stage) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < KEY_CHUNKS / 2; k++) multiply_keys(scores, queries.dimensions(k), stage.keys(k), k > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ void start_mixing(Stage stage) {
    pin(mixed);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < TILE / 16; k++) multiply_values(mixed, weights[k], stage.values(k));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ void mask_first(int num_keys) {
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
      if (i / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2 < num_keys) scores[i / 4][i % 4] = MINUS_INFINITY;
  }

  // Moves the shifts up to the tile's maxima, and shrinks what was summed with the old ones.
  __device__ void raise_shifts() {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float top = MINUS_INFINITY;
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) top = fmaxf(top, scores[i / 2][2 * row + i % 2]);
      top = fmaxf(shift[row], quad_max(top) * scale_log2);
      const float shrink = fast_exp2(shift[row] - top);
      shift[row] = top, total[row] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * CHUNKS; i++) mixed[i / 2][2 * row + i % 2] *= shrink;
    }
  }

  // Makes the weights, and returns their sums for the two rows.
  __device__ float2 weigh() {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) {
      const int row = i % 2;
      const float left = fast_exp2(fmaf(scores[i / 2][2 * row], scale_log2, -shift[row]));
      const float right = fast_exp2(fmaf(scores[i / 2][2 * row + 1], scale_log2, -shift[row]));
      sums[row] += left + right, weights[i / 4][i % 4] = pack(left, right);
    }
    return {sums[0], sums[1]};
  }

  __device__ void take_softmax() {
    float2 sums = weigh();
    if (__any_sync(ALL_LANES, sums.x + sums.y > LARGEST_SUM)) raise_shifts(), sums = weigh();
    total[0] += sums.x, total[1] += sums.y;
  }

  // `head` is the head's place in the output's first row.
  __device__ void write(Element* head, int first_query, int length) const {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int query = first_query + threadIdx.x % 32 / 4 + 8 * row;
      const float share = 1 / quad_sum(total[row]);
      u32* words = reinterpret_cast<u32*>(head + u64(query) * WIDTH) + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < CHUNKS; i++)
        if (query < length) words[4 * i] = pack(mixed[i][2 * row] * share, mixed[i][2 * row + 1] * share);
    }
  }
};

__device__ inline void attend(Band& band, Queries queries, int length) {
  const u32 num_tiles = count_tiles(length);
  Stage{0}.await_filled();
  band.start_scores(queries, {0});
  await_product<0>(band.scores);
  band.mask_first(num_tiles * TILE - length);
  band.raise_shifts();
  band.take_softmax();
  if (num_tiles > 1) Stage{1}.await_filled();
  for (u32 n = 1; n < num_tiles; n++) {
    band.start_scores(queries, {n});
    band.start_mixing({n - 1});
    if (n + 1 < num_tiles) Stage{n + 1}.await_filled();
    await_product<0>(band.mixed);
    pin(band.scores);
    Stage{n - 1}.release();
    band.take_softmax();
  }
  band.start_mixing({num_tiles - 1});
  await_product<0>(band.mixed);
}

// The grid is (blocks of queries, heads), so that the blocks that run together read the same keys.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
full_attention(Element* output, const Element* qkv, float scale_log2, const int* num_rows) {
  const int length = *num_rows, first_query = blockIdx.x * WARPGROUPS * TILE;
  if (leaves_early(first_query < length)) return;
  open_stages();
  await_previous_kernel();
  const Element* head = qkv + blockIdx.y * HEAD_SIZE;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0) - LOADING_WARPS;  // The compiler sees it is uniform.
  if (warp < 0) {
    lower_registers<LOADING_REGISTERS>();
    load_tiles(warp + LOADING_WARPS, head + WIDTH, length);
  } else {
    raise_registers<COMPUTING_REGISTERS>();
    const Queries queries{warp / 4};
    queries.load(head, first_query + warp / 4 * TILE, length);
    Band band{scale_log2};
    attend(band, queries, length);
    band.write(output + blockIdx.y * HEAD_SIZE, first_query + warp * 16, length);
  }
}
EXPORT(full_attention, THREADS, SHARED_BYTES)
