// The matmuls with `up` around latent attention: `absorb` takes queries to the latent space, and `expand` takes results
// back from it. A head's rows of `up` are [KEY_SIZE + VALUE_SIZE][KV_RANK].
//
// A block keeps the weights for 64 columns of one head's result in shared memory, and fetches them while the kernel
// before is still running. Its warps take bands of 16 tokens, which go from global memory straight into mma fragments.
// The weights' rows are stored in fragment order, which both converts into that order and back out of it.
#include "common/shared_memory.cuh"
#include "latent/turn.cuh"
#include "latent/work.cuh"

constexpr int WARPS = 4, COLUMNS = 64, HEAD_SIZE = KEY_SIZE + ROPE_SIZE, UP_ROWS = KEY_SIZE + VALUE_SIZE;
constexpr int KEY_TURNS = (KEY_SIZE + 31) / 32, LATENT_TURNS = (KV_RANK + 31) / 32;  // A turn is a vector for each lane.
constexpr int LATENT_SLICES = (KV_RANK + COLUMNS - 1) / COLUMNS, VALUE_SLICES = (VALUE_SIZE + COLUMNS - 1) / COLUMNS;

// Fills a tile of shared memory from the corner of `up` that is given, with zeros past `num_rows` and `num_columns`.
template <int TILE_ROWS, int TILE_COLUMNS>
__device__ inline u32 fetch_weights(const Element* corner, int num_rows, int num_columns) {
  constexpr int CHUNKS = TILE_COLUMNS / VECTOR;
  const u32 tile = shared_address(0);
  for (int i = threadIdx.x; i < TILE_ROWS * CHUNKS; i += 32 * WARPS) {
    const int row = fragment_order(i / CHUNKS), column = i % CHUNKS * VECTOR;
    const bool is_inside = row < num_rows && column < num_columns;
    copy_async(tile + swizzled<16 * CHUNKS>(i / CHUNKS, i % CHUNKS), corner + (is_inside ? row * KV_RANK + column : 0), is_inside);
  }
  await_copies();
  await_previous_kernel();
  return tile;
}

// For each of the warp's bands, multiplies `read(token, column)` by `weights(k, n)`, which are the fragments for the
// 16 x 16 at that place, and gives each vector of the product to `write(token, column, values)`.
template <int TURNS, class Read, class Weights, class Write>
__device__ inline void project(int num_tokens, Read read, Weights weights, Write write) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int band = 16 * (blockIdx.y * WARPS + threadIdx.x / 32); band < num_tokens; band += 16 * WARPS * gridDim.y) {
    uint4 x[TURNS][2];
#pragma unroll
    for (int j = 0; j < TURNS; j++)
#pragma unroll
      for (int half = 0; half < 2; half++) x[j][half] = read(min(band + 8 * half + g, num_tokens - 1), 32 * j + VECTOR * t);

    float c[COLUMNS / 8][4] = {};
#pragma unroll
    for (int k = 0; k < 2 * TURNS; k++) {
      const uint4 upper = x[k / 2][0], lower = x[k / 2][1];
      const uint4 a = k % 2 ? uint4{upper.z, lower.z, upper.w, lower.w} : uint4{upper.x, lower.x, upper.y, lower.y};
#pragma unroll
      for (int n = 0; n < COLUMNS / 16; n++) {
        const uint4 b = weights(k, n);
        mma(c[2 * n], a.x, a.y, a.z, a.w, b.x, b.y), mma(c[2 * n + 1], a.x, a.y, a.z, a.w, b.z, b.w);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int j = 0; j < COLUMNS / 32; j++) {
        float values[VECTOR];
        gather_row(values, c + 4 * j, half);
        if (band + 8 * half + g < num_tokens) write(band + 8 * half + g, 32 * j + VECTOR * t, values);
      }
  }
}

// A warp writes a token's cells and rotates the ends of its queries. A lane takes one pair of dimensions.
__device__ inline void rotate_and_cache(Element* absorbed, const Element* queries, const Element* latent,
                                        const Element* rope_key, Cell* cells, Turn turn) {
  constexpr int HEADS_AT_ONCE = 16;
  const int lane = threadIdx.x % 32, first = first_of(lane), second = second_of(lane);
  for (int column = VECTOR * lane; column < KV_RANK; column += 32 * VECTOR) {
    float values[VECTOR];
    unpack(load(latent + column), values);
    store_cells(cells + column, values);
  }
  if (lane >= PAIRS) return;
  const float2 key = turn(rope_key[first], rope_key[second]);
  for (int base = 0; base < NUM_HEADS; base += HEADS_AT_ONCE) {
    float2 turned[HEADS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < HEADS_AT_ONCE; i++) {
      const Element* end = queries + min(base + i, NUM_HEADS - 1) * HEAD_SIZE + KEY_SIZE;
      turned[i] = turn(end[first], end[second]);
    }
#pragma unroll
    for (int i = 0; i < HEADS_AT_ONCE; i++) {
      if (base + i >= NUM_HEADS) break;
      Element* end = absorbed + (base + i) * QUERY_WIDTH + MIXED_WIDTH;
      store_operand(end + first, turned[i].x), store_operand(end + second, turned[i].y);
    }
  }
  store_cell(cells + KV_RANK + first, key.x), store_cell(cells + KV_RANK + second, key.y);
}

// The grid is (heads x slices of 64 columns, shares of the tokens). Further blocks along x do `rotate_and_cache`.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
absorb(Element* absorbed, const Element* queries, const Element* latent, const Element* rope_key, const Element* up,
       Pages pages, const float* frequencies, float amplitude, const Counts* counts, const Token* tokens) {
  constexpr int MATMUL_COLUMNS = NUM_HEADS * LATENT_SLICES;
  const int num_tokens = counts->tokens, lane = threadIdx.x % 32;
  if (blockIdx.x >= MATMUL_COLUMNS) {
    let_next_kernel_start();
    const int columns = gridDim.x - MATMUL_COLUMNS, block = blockIdx.y * columns + blockIdx.x - MATMUL_COLUMNS;
    for (u64 row = block * WARPS + threadIdx.x / 32; row < num_tokens; row += columns * gridDim.y * WARPS) {
      const Token token = tokens[row];
      Cell* cells = pages.row<CELLS_PER_TOKEN>(token.slot, token.position);
      const Turn turn(token.position, frequencies[lane % PAIRS], amplitude);
      await_previous_kernel();
      rotate_and_cache(absorbed + row * NUM_HEADS * QUERY_WIDTH, queries + row * NUM_HEADS * HEAD_SIZE,
                       latent + row * KV_RANK, rope_key + row * ROPE_SIZE, cells, turn);
    }
    return;
  }
  if (leaves_early(16 * WARPS * blockIdx.y < num_tokens)) return;
  const int head = blockIdx.x / LATENT_SLICES, first = blockIdx.x % LATENT_SLICES * COLUMNS;
  const u32 tile = fetch_weights<32 * KEY_TURNS, COLUMNS>(up + head * UP_ROWS * KV_RANK + first, KEY_SIZE, KV_RANK - first);
  project<KEY_TURNS>(
      num_tokens,
      [&](u64 token, int column) {
        const Element* query = queries + (token * NUM_HEADS + head) * HEAD_SIZE;
        return KEY_SIZE % 32 == 0 || column < KEY_SIZE ? load(query + column) : uint4{};
      },
      [&](int k, int n) { return load_matrices_transposed(tile + swizzled(lane % 16, 2 * n + lane / 16) + 16 * k * 128); },
      [&](u64 token, int column, const float (&values)[VECTOR]) {
        store(absorbed + (token * NUM_HEADS + head) * QUERY_WIDTH + first + column, to_operands(values));
      });
}
EXPORT(absorb, 32 * WARPS, 32 * KEY_TURNS * COLUMNS * sizeof(Element))

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3)
expand(Element* output, const Element* mixed, const Element* up, const Counts* counts) {
  constexpr int ROW_BYTES = MIXED_WIDTH * sizeof(Element);
  const int num_tokens = counts->tokens, lane = threadIdx.x % 32;
  if (leaves_early(16 * WARPS * blockIdx.y < num_tokens)) return;
  const int head = blockIdx.x / VALUE_SLICES, first = blockIdx.x % VALUE_SLICES * COLUMNS;
  const Element* corner = up + (head * UP_ROWS + KEY_SIZE + first) * KV_RANK;
  const u32 tile = fetch_weights<COLUMNS, MIXED_WIDTH>(corner, VALUE_SIZE - first, KV_RANK);
  const u32 own = tile + swizzled<ROW_BYTES>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  project<LATENT_TURNS>(
      num_tokens,
      [&](u64 token, int column) { return load_once(mixed + (token * NUM_HEADS + head) * MIXED_WIDTH + column); },
      [&](int k, int n) { return load_matrices((own ^ k % 4 * 32) + k / 4 * 128 + 16 * n * ROW_BYTES); },
      [&](u64 token, int column, const float (&values)[VECTOR]) {
        if (first + column < VALUE_SIZE) store(output + (token * NUM_HEADS + head) * VALUE_SIZE + first + column, pack(values));
      });
}
EXPORT(expand, 32 * WARPS, COLUMNS * MIXED_WIDTH * sizeof(Element))
