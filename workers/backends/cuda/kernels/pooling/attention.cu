// Attention within each of a step's packed texts, where a token sees `behind` tokens before it and `ahead` after it.
// There is no cache. With HAS_BIAS, each score gets its head's bias for the bucket of the key's distance.
//
// A block takes 64 queries of one head of one text, 16 to a warp, and holds them in registers. It walks the text in
// tiles of 64 keys and values with a running softmax. Shared memory has two such tiles: one arrives while the other is
// used. A row there is 16 bytes longer than a head, which puts the 8 rows of an ldmatrix in different banks.
// Products take 16 dimensions at a time, so a head with 8 left over is followed by zeros.
#include "common/heads.cuh"
#include "common/tiles.cuh"

constexpr int THREADS = 128, TILE = 64, WIDTH = NUM_HEADS * HEAD_SIZE, KEYS_WIDTH = NUM_KV_HEADS * HEAD_SIZE;
constexpr int CHUNKS = HEAD_SIZE / VECTOR, PADDED_CHUNKS = CHUNKS + CHUNKS % 2;
constexpr int ROW_BYTES = 16 * (PADDED_CHUNKS + 1), HALF_BYTES = TILE * ROW_BYTES;

struct QueryTile {
  int first_row, length;  // Of the whole text.
  int offset;             // Of the first query within it.
};

// Keys, then values, of the tokens from `at`. What lies past the text is another's, and becomes zeros.
__device__ inline void fetch(u32 tile, const Element* keys, int at, int length) {
  for (int i = threadIdx.x; i < TILE * PADDED_CHUNKS; i += THREADS) {
    const int row = i / PADDED_CHUNKS, chunk = i % PADDED_CHUNKS;
    const bool is_valid = at + row < length && chunk < CHUNKS;
    const Element* from = keys + u64(min(at + row, length - 1)) * QKV_WIDTH + min(chunk, CHUNKS - 1) * VECTOR;
    copy_async(tile + row * ROW_BYTES + 16 * chunk, from, is_valid);
    copy_async(tile + HALF_BYTES + row * ROW_BYTES + 16 * chunk, from + KEYS_WIDTH, is_valid);
  }
}

// One warp's 16 queries. Indices of 2 are for a lane's two rows, g and g + 8; common.cuh has the fragments.
struct Queries {
  u32 q[PADDED_CHUNKS / 2][4];
  float mixed[PADDED_CHUNKS][4], top[2], total[2];
  int position[2], first_seen[2], num_seen[2];

  __device__ void read(const Element* queries, int first, int length, int behind, int ahead) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      top[half] = -1e30f;  // It is finite, since a window may hide a whole tile.
      position[half] = min(first + g + 8 * half, length - 1);
      first_seen[half] = max(position[half] - behind, 0);
      num_seen[half] = min(position[half] + ahead + 1, length) - first_seen[half];
    }
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 4; i++)
      q[i / 4][i % 4] = *reinterpret_cast<const u32*>(queries + u64(position[i % 2]) * QKV_WIDTH + i / 2 * 8 + 2 * t);
  }

  __device__ void attend(u32 tile, int first_key, float scale_log2, const float* bias_by_distance) {
    const int lane = threadIdx.x % 32, t = lane % 4;
    const u32 keys = tile + (lane % 8 + lane / 16 * 8) * ROW_BYTES + lane / 8 % 2 * 16;
    const u32 values = tile + HALF_BYTES + lane % 16 * ROW_BYTES + lane / 16 * 16;
    float scores[TILE / 8][4] = {};
#pragma unroll
    for (int n = 0; n < TILE / 16; n++) {
#pragma unroll
      for (int d = 0; d < PADDED_CHUNKS / 2; d++) {
        const uint4 k = load_matrices(keys + 16 * n * ROW_BYTES + 32 * d);
        mma(scores[2 * n], q[d][0], q[d][1], q[d][2], q[d][3], k.x, k.y);
        mma(scores[2 * n + 1], q[d][0], q[d][1], q[d][2], q[d][3], k.z, k.w);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float new_top = top[half];
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        const int key = first_key + i / 2 * 8 + 2 * t + i % 2;
        score = u32(key - first_seen[half]) < num_seen[half] ? score * scale_log2 : MINUS_INFINITY;
        if (HAS_BIAS) score += bias_by_distance[FARTHEST + max(-FARTHEST, min(key - position[half], FARTHEST))];
        new_top = fmaxf(new_top, score);
      }
      new_top = quad_max(new_top);
      const float shrink = fast_exp2(top[half] - new_top);
      top[half] = new_top, total[half] *= shrink;
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        total[half] += score = fast_exp2(score - new_top);
      }
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 4; i++) mixed[i / 2][2 * half + i % 2] *= shrink;
    }
#pragma unroll
    for (int n = 0; n < TILE / 16; n++) {
      const float(&a)[4] = scores[2 * n], (&b)[4] = scores[2 * n + 1];
      const uint4 p = {pack(a[0], a[1]), pack(a[2], a[3]), pack(b[0], b[1]), pack(b[2], b[3])};
#pragma unroll
      for (int d = 0; d < PADDED_CHUNKS / 2; d++) {
        const uint4 v = load_matrices_transposed(values + 16 * n * ROW_BYTES + 32 * d);
        mma(mixed[2 * d], p.x, p.y, p.z, p.w, v.x, v.y);
        mma(mixed[2 * d + 1], p.x, p.y, p.z, p.w, v.z, v.w);
      }
    }
  }

  __device__ void write(Element* output, int first, int length) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float scale = 1 / quad_sum(total[half]);
      const int row = first + g + 8 * half;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++)
        if (row < length)
          *reinterpret_cast<u32*>(output + u64(row) * WIDTH + chunk * VECTOR + 2 * t) =
              pack(mixed[chunk][2 * half] * scale, mixed[chunk][2 * half + 1] * scale);
    }
  }
};

// The grid is (heads, any number). If there are more tiles than that, blocks take several. `bias` is [heads,
// NUM_BUCKETS], and `buckets` has the bucket of each distance from -FARTHEST to FARTHEST.
extern "C" __global__ void __launch_bounds__(THREADS)
packed_attention(Element* output, const Element* qkv, const Element* bias, const int* buckets, float scale_log2,
                 int behind, int ahead, const int* num_tiles, const QueryTile* tiles) {
  extern __shared__ __align__(16) char shared[];
  __shared__ float bias_by_distance[HAS_BIAS ? 2 * FARTHEST + 1 : 1];
  const int head = blockIdx.x;
  for (int i = threadIdx.x; HAS_BIAS && i <= 2 * FARTHEST; i += THREADS)
    bias_by_distance[i] = float(bias[head * NUM_BUCKETS + buckets[i]]) * 1.44269504f;
  const u32 stages = __cvta_generic_to_shared(shared);
  auto stage = [&](int at) { return stages + at / TILE % 2 * 2 * HALF_BYTES; };
  for (int index = blockIdx.y; index < *num_tiles; index += gridDim.y) {
    const QueryTile tile = tiles[index];
    const Element* text = qkv + u64(tile.first_row) * QKV_WIDTH;
    const Element* keys = text + WIDTH + head / GROUP * HEAD_SIZE;
    const int first = tile.offset + threadIdx.x / 32 * 16;
    const int begin = max(tile.offset - behind, 0), end = min(tile.offset + TILE + ahead, tile.length);
    const bool has_queries = first < tile.length;  // A warp with none still helps to fetch.
    fetch(stage(begin), keys, begin, end);
    Queries queries = {};
    queries.read(text + head * HEAD_SIZE, first, tile.length, behind, ahead);
    for (int at = begin; at < end; at += TILE) {
      await_copies();
      if (at + TILE < end) fetch(stage(at + TILE), keys, at + TILE, end);
      if (has_queries) queries.attend(stage(at), at, scale_log2, bias_by_distance);
    }
    if (has_queries) queries.write(output + u64(tile.first_row) * WIDTH + head * HEAD_SIZE, first, tile.length);
    __syncthreads();
  }
}
EXPORT(packed_attention, THREADS, 4 * HALF_BYTES)
