// Scores the keys that each token sees. The compiler defines PADDED_HEADS and TOKENS_PER_ITEM.
//
// Two blocks stay on each multiprocessor, and each takes its own share of the items. An item's queries lie in shared
// memory as mma fragments, with column token * PADDED_HEADS + head. The warps take turns at bands of 16 keys, which go
// from global memory straight into the fragments of the first operand. So a token's heads are summed within a quad.
//
// The order of the dimensions in a dot product is free. A lane takes them in units of two vectors, so that it holds both
// dimensions of each pair that it has to rotate.
#include "indexer/indexer.cuh"

// Averaging takes more registers than eight warps have.
constexpr int WARPS = AVERAGES_KEYS ? 4 : 8, VECTORS = HEAD_SIZE / VECTOR, TURNS = (VECTORS + 7) / 8;  // A turn is a unit for each lane.
constexpr int BANDS = AVERAGES_KEYS || TURNS > 2 ? 1 : 2;
constexpr int ROTATED_UNITS = AVERAGES_KEYS ? PAIRS / VECTOR : 0, PLAIN_UNITS = (VECTORS + 1) / 2 - ROTATED_UNITS;
constexpr int TILES = (TOKENS_PER_ITEM * PADDED_HEADS + 7) / 8;  // Of 8 columns.
// A group is the fewest tiles that hold whole tokens.
constexpr int GROUP_TILES = (PADDED_HEADS + 7) / 8, GROUP_TOKENS = 8 * GROUP_TILES / PADDED_HEADS, TOKEN_LANES = 4 / GROUP_TOKENS;

struct ScoreItem {
  int first_row, num_tokens, slot, begin, end;  // It takes the keys from `begin` to `end`.
};

struct Queries {
  uint4 fragments[TILES][TURNS][2][32];
  float weights[8 * TILES];
};

// How the mean of some keys becomes the key that is scored.
struct Averaging {
  const Element* scale;
  const float* frequencies;
  float amplitude, eps;
  Axes axes;
};

// Where one of the two vectors of a lane's unit begins in a head. Padding is at HEAD_SIZE or beyond.
__device__ inline int dimension_of(int turn, int side, int t) {
  const int unit = 4 * turn + t;
  if (unit < ROTATED_UNITS) return VECTOR * (unit + side * ROTATED_UNITS);
  return unit < ROTATED_UNITS + PLAIN_UNITS ? VECTOR * (ROTATED_UNITS + unit + side * PLAIN_UNITS) : HEAD_SIZE;
}

__device__ inline bool is_inside(int dimension) { return HEAD_SIZE % 64 == 0 || dimension < HEAD_SIZE; }

__device__ inline uint4 load_operands(const Cell* row, int dimension) {
  if (!is_inside(dimension)) return {};
  if (!IS_KV_FP8) return load_once(row + dimension);
  const uint2 cells = *reinterpret_cast<const uint2*>(row + dimension);
  return vector_of({cells.x, cells.y}, 0);
}

__device__ inline void add_operands(float (&sums)[VECTOR], const uint4& operands) {
#if IS_KV_FP8
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<unsigned short>(word_of(operands, i / 2) >> i % 2 * 16)));
    sums[i] += x;
  }
#else
  add_vector(sums, operands);
#endif
}

// Reorders a vector's dimensions, for keys and queries alike. Without it, the assembler would keep the keys as they were
// loaded, and move them into fragments again for every product.
__device__ inline uint4 crossed(const uint4& v) {
  return {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x5410), __byte_perm(v.z, v.w, 0x7632)};
}

// Returns a unit of the mean of a key's tokens, with the scale of its norm and rotated, and adds to its sum of squares.
__device__ inline void average(uint4 (&unit)[2], float& squares, const Cell* row, int3 positions, int turn, const Averaging& averaging) {
  const int t = threadIdx.x % 4;
  float x[2][VECTOR] = {};
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int dimension = dimension_of(turn, side, t);
#pragma unroll
    for (int token = 0; token < KEY_TOKENS; token++) add_operands(x[side], load_operands(row + token * HEAD_SIZE, dimension));
    float scale[VECTOR];
    unpack(is_inside(dimension) ? load(averaging.scale + dimension) : uint4{}, scale);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const float mean = x[side][i] * (1.f / KEY_TOKENS);
      squares += mean * mean, x[side][i] = mean * scale[i];
    }
  }
  if (4 * turn + t < ROTATED_UNITS) {
    const float4* own = reinterpret_cast<const float4*>(averaging.frequencies + VECTOR * (4 * turn + t));
    const float4 low = own[0], high = own[1];
    const float frequencies[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const int position = averaging.axes.pick(positions, VECTOR * (4 * turn + t) + i);
      const float2 two = Turn(position, frequencies[i], averaging.amplitude)(x[0][i], x[1][i]);
      x[0][i] = two.x, x[1][i] = two.y;
    }
  }
  unit[0] = to_operands(x[0]), unit[1] = to_operands(x[1]);
}

// Reads the lane's part of a key. The factor of its norm is positive, so it is returned to be applied to the scores.
__device__ inline float read_key(uint4 (&key)[TURNS][2], const Cell* row, int3 positions, const Averaging& averaging) {
  float squares = 0;
#pragma unroll
  for (int j = 0; j < TURNS; j++) {
    if (AVERAGES_KEYS) average(key[j], squares, row, positions, j, averaging);
#pragma unroll
    for (int side = 0; side < 2; side++)
      key[j][side] = crossed(AVERAGES_KEYS ? key[j][side] : load_operands(row, dimension_of(j, side, threadIdx.x % 4)));
  }
  return AVERAGES_KEYS ? rsqrtf(quad_sum(squares) / HEAD_SIZE + averaging.eps) : 1;
}

__device__ inline void fetch_queries(Queries& to, const Element* queries, const Element* head_weights, ScoreItem item) {
  const int lane = threadIdx.x % 32, num_tiles = (item.num_tokens * PADDED_HEADS + 7) / 8;
  auto has = [&](int column) { return column / PADDED_HEADS < item.num_tokens && column % PADDED_HEADS < NUM_HEADS; };
  auto head_of = [&](int column) { return u64(item.first_row + column / PADDED_HEADS) * NUM_HEADS + column % PADDED_HEADS; };
  for (int tile = threadIdx.x / 32; tile < num_tiles; tile += WARPS) {
    const int column = 8 * tile + lane / 4;
#pragma unroll
    for (int i = 0; i < 2 * TURNS; i++) {
      const int dimension = dimension_of(i / 2, i % 2, lane % 4);
      const bool is_wanted = has(column) && is_inside(dimension);
      to.fragments[tile][i / 2][i % 2][lane] = is_wanted ? crossed(to_operands(load(queries + head_of(column) * HEAD_SIZE + dimension))) : uint4{};
    }
    if (lane % 4 == 0) to.weights[column] = AVERAGES_KEYS || !has(column) ? 1.f : float(head_weights[head_of(column)]);
  }
}

// `scores` is [tokens from `first_row`][max_keys].
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
score(float* scores, int first_row, int max_keys, const Element* queries, const Element* head_weights, Pages pages,
      Averaging averaging, const int* bounds, const ScoreItem* items) {
  extern __shared__ __align__(16) char shared[];
  Queries& own = *reinterpret_cast<Queries*>(shared);
  const int first_item = bounds[blockIdx.x], end_item = bounds[blockIdx.x + 1], lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  if (leaves_early(first_item < end_item)) return;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // So the compiler knows that a warp stays together.
  await_previous_kernel();
  for (int index = first_item; index < end_item; index++) {
    const ScoreItem item = items[index];
    __syncthreads();
    fetch_queries(own, queries, head_weights, item);
    __syncthreads();
    for (int at = item.begin + warp * 16 * BANDS; at < item.end; at += WARPS * 16 * BANDS) {
      uint4 keys[2 * BANDS][TURNS][2];  // Of every eighth key from `at + g`.
      float factors[2 * BANDS];
#pragma unroll
      for (int i = 0; i < 2 * BANDS; i++) {
        const int position = min(at + 8 * i + g, item.end - 1) * KEY_TOKENS;
        const int3 on_axes = averaging.axes.positions(item.slot, position);
        factors[i] = read_key(keys[i], pages.row<HEAD_SIZE>(item.slot, position), on_axes, averaging);
      }
      for (int group = 0; group * GROUP_TOKENS < item.num_tokens; group++) {
        float sums[2 * BANDS] = {};
#pragma unroll 2
        for (int n = 0; n < GROUP_TILES; n++) {
          const int tile = group * GROUP_TILES + n;
          float c[BANDS][4] = {};
#pragma unroll
          for (int i = 0; i < 2 * TURNS; i++) {
            const uint4 q = own.fragments[tile][i / 2][i % 2][lane];
#pragma unroll
            for (int m = 0; m < BANDS; m++) {
              const uint4 upper = keys[2 * m][i / 2][i % 2], lower = keys[2 * m + 1][i / 2][i % 2];
              mma_operands(c[m], upper.x, lower.x, upper.y, lower.y, q.x, q.y);
              mma_operands(c[m], upper.z, lower.z, upper.w, lower.w, q.z, q.w);
            }
          }
          const float2 weights = *reinterpret_cast<const float2*>(own.weights + 8 * tile + 2 * t);
#pragma unroll
          for (int i = 0; i < 4 * BANDS; i++) sums[i / 2] += (i % 2 ? weights.y : weights.x) * fmaxf(c[i / 4][i % 4], 0);
        }
        const int token = group * GROUP_TOKENS + t / TOKEN_LANES;
        float* row = scores + u64(item.first_row - first_row + token) * max_keys;
#pragma unroll
        for (int i = 0; i < 2 * BANDS; i++) {
#pragma unroll
          for (int distance = 1; distance < TOKEN_LANES; distance *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
          if (t % TOKEN_LANES == 0 && token < item.num_tokens && at + 8 * i + g < item.end) row[at + 8 * i + g] = sums[i] * factors[i];
        }
      }
    }
  }
}
EXPORT(score, 32 * WARPS, sizeof(Queries))
