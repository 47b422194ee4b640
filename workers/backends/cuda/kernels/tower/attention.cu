// Attention of every row to all `*length` rows, on Hopper. A row of `qkv` is (queries, keys, values) x heads x head.
//
// A block takes 64 queries of one head for each of its WARPGROUPS, which hold them in registers. It walks the keys and
// values in stages of 128, of which one arrives while the other is used, with a running softmax in steps of 64. A
// warpgroup waits for each of its products, and the tensor cores serve the others while it takes the softmax.
//
// A stage is [chunks of 16 bytes of the keys, then of the values][128 tokens][16 bytes], with no swizzle. Every 8 tokens
// of a chunk are then one of wgmma's core matrices, so a head may have any number of chunks. The product with the keys
// takes two chunks at a time, and an odd number is followed by a chunk of zeros. A chunk has room for one token more,
// which puts the chunks that neighbouring threads write in different banks.
#include "common/tiles.cuh"
#include "common/wgmma.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WIDTH = NUM_HEADS * HEAD_SIZE, STAGE_TOKENS = 128, STEP = 64;
constexpr int CHUNKS = HEAD_SIZE / VECTOR, KEY_CHUNKS = CHUNKS + CHUNKS % 2;
constexpr int CORE_BYTES = 128, CHUNK_BYTES = (STAGE_TOKENS + 1) * 16;
constexpr int VALUES_AT = KEY_CHUNKS * CHUNK_BYTES, STAGE_BYTES = VALUES_AT + CHUNKS * CHUNK_BYTES;

// The steps are those between core matrices: along the product's inner dimension, and along its columns.
__device__ inline u64 describe_cores(u32 start, u32 inner_step, u32 column_step) {
  return u64(column_step / 16) << 32 | (inner_step / 16 << 16 | start % (1 << 18) / 16);
}

#define SIXTY_FOUR_COLUMNS FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
#define PRODUCT(columns, further_sums, a_and_b, adds, ...)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32."      \
               MMA_TYPE "." MMA_TYPE " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "   \
               "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31" further_sums "}, " a_and_b  \
               "; }" : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulates),             \
               "n"(B_HAS_COLUMNS_LAST))

// Starts c = a b, or c += a b. `a` is 64 x 16, and in registers as for mma.
template <int B_HAS_COLUMNS_LAST, int N>
__device__ inline void start_product(float (&c)[N][4], const u32 (&a)[4], u64 b, int accumulates) {
  if constexpr (N == 8) PRODUCT(64, "", "{%32, %33, %34, %35}, %36, p, 1, 1, %38", "%37", SIXTY_FOUR_COLUMNS);
  if constexpr (N == 9)
    PRODUCT(72, ", %32, %33, %34, %35", "{%36, %37, %38, %39}, %40, p, 1, 1, %42", "%41", SIXTY_FOUR_COLUMNS, FOUR(8));
  if constexpr (N == 10)
    PRODUCT(80, ", %32, %33, %34, %35, %36, %37, %38, %39", "{%40, %41, %42, %43}, %44, p, 1, 1, %46", "%45",
            SIXTY_FOUR_COLUMNS, FOUR(8), FOUR(9));
}

// Multiplies all of `a` by a matrix in shared memory, whose inner dimension goes on by `step` bytes with each 16.
template <int B_HAS_COLUMNS_LAST, int N, int K>
__device__ inline void multiply(float (&c)[N][4], const u32 (&a)[K][4], u64 b, int step, bool accumulates) {
  pin(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < K; k++) start_product<B_HAS_COLUMNS_LAST>(c, a[k], b + k * step / 16, accumulates || k);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  await_product<0>(c);
}

// Neighbouring threads copy neighbouring chunks of a token. What lies past the last token becomes zeros.
__device__ inline void fetch(u32 stage, const Element* keys, int at, int length) {
  constexpr int TOKENS_AT_ONCE = THREADS / CHUNKS;
  const int first = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
  if (first == TOKENS_AT_ONCE) return;
#pragma unroll 1
  for (int token = first; token < STAGE_TOKENS; token += TOKENS_AT_ONCE) {
    const Element* from = keys + u64(min(at + token, length - 1)) * 3 * WIDTH + chunk * VECTOR;
    const u32 to = stage + chunk * CHUNK_BYTES + 16 * token;
    copy_async(to, from, at + token < length);
    copy_async(to + VALUES_AT, from + WIDTH, at + token < length);
  }
}

// Turns scores into their weights against the rows' new maxima, and shrinks what was summed against the old ones.
__device__ inline void take_softmax(float (&scores)[STEP / 8][4], float (&mixed)[CHUNKS][4], float (&top)[2],
                                    float (&total)[2], float scale_log2) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float new_top = top[half], sum = 0;
#pragma unroll
    for (int i = 0; i < STEP / 4; i++) new_top = fmaxf(new_top, scores[i / 2][2 * half + i % 2]);
    new_top = quad_max(new_top);
    const float shrink = fast_exp2((top[half] - new_top) * scale_log2), shift = -new_top * scale_log2;
#pragma unroll
    for (int i = 0; i < STEP / 4; i++) {
      float& score = scores[i / 2][2 * half + i % 2];
      sum += score = fast_exp2(fmaf(score, scale_log2, shift));
    }
    top[half] = new_top, total[half] = total[half] * shrink + sum;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; i++) mixed[i / 2][2 * half + i % 2] *= shrink;
  }
}

// The grid is (blocks of queries, heads), so that the blocks that run together read the same keys.
extern "C" __global__ void __launch_bounds__(THREADS, 4 / WARPGROUPS)
full_attention(Element* output, const Element* qkv, float scale_log2, const int* num_rows) {
  extern __shared__ __align__(128) char shared[];
  const int length = *num_rows, t = threadIdx.x % 4;
  if (blockIdx.x * 64 * WARPGROUPS >= length) return;
  const int first = blockIdx.x * 64 * WARPGROUPS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // And 8 further.
  const Element* head = qkv + blockIdx.y * HEAD_SIZE;
  const u32 stages = __cvta_generic_to_shared(shared);
  fetch(stages, head + WIDTH, 0, length);
  for (int i = threadIdx.x; KEY_CHUNKS > CHUNKS && i < 2 * STAGE_TOKENS; i += THREADS)
    store(shared + i / STAGE_TOKENS * STAGE_BYTES + CHUNKS * CHUNK_BYTES + i % STAGE_TOKENS * 16, uint4{});
  u32 queries[KEY_CHUNKS / 2][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * CHUNKS; i++)
    queries[i / 4][i % 4] =
        *reinterpret_cast<const u32*>(head + u64(min(first + i % 2 * 8, length - 1)) * 3 * WIDTH + i / 2 * 8 + 2 * t);

  float mixed[CHUNKS][4] = {}, top[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};
  for (int at = 0; at < length; at += STEP) {
    const int stage = at / STAGE_TOKENS % 2;
    if (at % STAGE_TOKENS == 0) {
      await_own_copies();
      publish_to_products();
      __syncthreads();
      if (at + STAGE_TOKENS < length) fetch(stages + (1 - stage) * STAGE_BYTES, head + WIDTH, at + STAGE_TOKENS, length);
    }
    const u32 keys = stages + stage * STAGE_BYTES + at % STAGE_TOKENS * 16;
    float scores[STEP / 8][4] = {};  // Unless it is set here, it holds its registers throughout the loop.
    // If the queries have the shape of the weights, CUDA 13.0's ptxas gives both the same registers, and so loses the
    // queries after the first step. The product then gets a copy, which ptxas cannot tell from a new value.
    u32 copied[KEY_CHUNKS / 2][4];
#pragma unroll
    for (int i = 0; i < 2 * KEY_CHUNKS; i++)
      copied[i / 4][i % 4] = queries[i / 4][i % 4] ^ (KEY_CHUNKS * VECTOR == STEP ? u32(at) / u32(length) : 0);
    multiply<0>(scores, copied, describe_cores(keys, CHUNK_BYTES, CORE_BYTES), 2 * CHUNK_BYTES, false);
    if (at + STEP > length) {
#pragma unroll
      for (int i = 0; i < STEP / 2; i++)
        if (at + i / 4 * 8 + 2 * t + i % 2 >= length) scores[i / 4][i % 4] = MINUS_INFINITY;
    }
    take_softmax(scores, mixed, top, total, scale_log2);
    u32 weights[STEP / 16][4];
#pragma unroll
    for (int i = 0; i < STEP / 4; i++)
      weights[i / 4][i % 4] = pack(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    multiply<1>(mixed, weights, describe_cores(keys + VALUES_AT, CORE_BYTES, CHUNK_BYTES), 2 * CORE_BYTES, true);
  }

#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float share = 1 / quad_sum(total[half]);
    u32* row = reinterpret_cast<u32*>(output + u64(first + 8 * half) * WIDTH + blockIdx.y * HEAD_SIZE) + t;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
      if (first + 8 * half < length) row[4 * chunk] = pack(mixed[chunk][2 * half] * share, mixed[chunk][2 * half + 1] * share);
  }
}
EXPORT(full_attention, THREADS, 2 * STAGE_BYTES)
