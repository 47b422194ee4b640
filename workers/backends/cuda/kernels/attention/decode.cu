// Attention for single query tokens, or for a token and its guesses, which is bound by reading the cache.
//
// A block takes one KV head, up to 8 of its query heads, and one item of decode_items.cuh. The warps of a band take
// turns at pages of 16 tokens, which go from global memory straight into mma fragments: the order of the dimensions
// in a dot product is free, so each lane reads whole 16-byte vectors. S = Q K^T leaves the probabilities in just the
// layout that O^T = V^T P^T wants for its second operand. Heads of 512 would overflow a warp's registers, so there two
// warps take a page together, each with half of the dimensions, and add their scores up.
//
// The grid is (KV heads x passes of 8 query heads, items). A long context is split into several items, whose blocks
// decode_merge.cuh brings together. The last of them to end does the merging, so no block waits for another.
//
// If the compiler defines IS_SPARSE as 1, the context is a token's list of selected positions, and a page is 16 of those.
// If the compiler defines APPENDS as 1, the step has one token, and this kernel does the work of rope.cu too.
#include "attention/append.cuh"
#include "attention/decode_merge.cuh"

constexpr int PASSES = (GROUP + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK;
constexpr int WIDTH = HEAD_SIZE / WARPS_PER_PAGE;  // The dimensions of one warp.
// A turn is one vector for each lane. It may reach past the end of a head, and those lanes are then idle.
constexpr int KEY_TURNS = (WIDTH - 1) / (4 * CELLS) + 1, VALUE_TURNS = (WIDTH - 1) / (8 * CELLS) + 1;
// The blocks on a multiprocessor, which bound the registers. Bands take a few more than heads of 128 leave with four.
constexpr int RESIDENT = HEAD_SIZE > 128 ? 2 : HEAD_SIZE == 128 && BANDS > 1 ? 3 : 4;
// Memory is nearly idle while the kernel before ends. So each warp of the first blocks prefetches the keys and values of
// its first page then, up to 8 MB in all. More than that would delay the kernel before.
constexpr int PAGE_BYTES = PAGE * HEAD_SIZE * sizeof(Cell), EARLY_BLOCKS = (8 << 20) / (2 * PAGES * PAGE_BYTES);

// Other warps of the block may want the same cells. They then pass through L1.
__device__ inline uint4 load_cells(const Cell* from) {
  if (BANDS == 1) return load_once(from);
  uint4 v;
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

// Where a page lies. In sparse attention each lane knows only of token lane % 16.
struct Page {
  int block, position;

  // The key of token `own + further`, from a dimension on. Only `further` is a constant, so it comes last.
  __device__ const Cell* key(const PagedCache& cache, int kv_head, int own, int further, int dimension) const {
    if (IS_SPARSE) {
      const int token = own + further;
      return cache.key(__shfl_sync(ALL_LANES, block, token), kv_head, __shfl_sync(ALL_LANES, position, token)) + dimension;
    }
    const Cell* cells = cache.key(block, kv_head, position & -PAGE) + u32(own * HEAD_SIZE + dimension);
    asm("" : "+l"(cells));  // The compiler would otherwise add the constant in first, at the cost of registers.
    return cells + further * HEAD_SIZE;
  }
};

// Adds the scores of the warp that has the other half of the dimensions. Turns in a row use different places.
__device__ inline void add_other_half(float (&p)[4], u32 turn) {
  __shared__ float4 halves[2][32 * WARPS];
  float4* own = halves[turn % 2];
  own[threadIdx.x] = {p[0], p[1], p[2], p[3]};
  asm volatile("bar.sync %0, 64;" ::"r"(1 + threadIdx.x / 64) : "memory");
  const float4 other = own[threadIdx.x ^ 32];
  p[0] += other.x, p[1] += other.y, p[2] += other.z, p[3] += other.w;
}

// Leaves the block's queries, normed and rotated, in the room of `queries`. A block that is given the token's `place`
// also caches its key and value. Several blocks may do that, and they write the same cells.
__device__ inline void rotate_own_heads(Partial* queries, const Element* qkv, const Rotation& rotation, const NewTokens& step,
                                        Cell* place, int first_head, int num_heads) {
  const int count = num_heads + (place ? 2 : 0);
  for (int first = 0; first < count; first += 32 * WARPS / THREADS_PER_HEAD) {
    const int own = first + threadIdx.x / THREADS_PER_HEAD;
    const int of_cache = NUM_HEADS + (own - num_heads) * NUM_KV_HEADS + first_head / GROUP;
    const int own_head = own < num_heads ? first_head + own : own < count ? of_cache : ALL_HEADS;
    rotation.apply_to(own_head, qkv, step.constants.eps, [&](int head, int dimension, float (&values)[VECTOR]) {
      if (head >= NUM_HEADS) step.append(place, head, dimension, values);
      else store(reinterpret_cast<Element*>(queries + own) + dimension, pack(values));
    });
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
decode_attention(const int* num_items, const DecodeItem* items, Partial* partials, int* arrivals,
                 AttentionLayer layer, NewTokens step, PagedCache cache, Budget budget) {
  const DecodeItem& item = items[blockIdx.y];  // Registers are too scarce to hold all of it throughout.
  const Range range = item.range(num_items, step.tokens, layer, budget);
  const int end = range.end, slot = item.slot, row = item.row, count = *num_items, band_bits = item.band_bits();
  let_next_kernel_start();
  // In a small step each read goes to device memory, so those that do not depend on each other start together.
  __shared__ Rotation rotation;
  const int new_position = APPENDS ? step.prepare(rotation, 0).position : 0;
  if (leaves_early(blockIdx.y < count)) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int kv_head = blockIdx.x / PASSES, skipped = blockIdx.x % PASSES * HEADS_PER_BLOCK;
  const int first_head = kv_head * GROUP + skipped, num_heads = min(HEADS_PER_BLOCK, GROUP - skipped);
  const int band = warp / WARPS_PER_PAGE & (1 << band_bits) - 1, stride = STRIDE >> band_bits;
  const QueryRow own_row(item, band, g, num_heads);
  const Range seen = item.part(range, own_row.token, step.tokens, layer);
  auto key_dimension = [&](int j) { return warp % WARPS_PER_PAGE * WIDTH + CELLS * (4 * j + t); };
  auto value_dimension = [&](int j) { return warp % WARPS_PER_PAGE * WIDTH + CELLS * (8 * j + g); };
  auto has_key = [&](int j) { return WIDTH % (4 * CELLS) == 0 || key_dimension(j) < HEAD_SIZE; };
  auto has_value = [&](int j) { return WIDTH % (8 * CELLS) == 0 || value_dimension(j) < HEAD_SIZE; };
  const int* table = cache.table(slot);
  auto page_at = [&](int at) {
    if (!IS_SPARSE) return Page{at < end ? table[u32(at) / BLOCK_SIZE] : 0, at};
    const int position = at + lane % PAGE < end ? layer.selection.positions_of(row)[at + lane % PAGE] : 0;
    return Page{table[u32(position) / BLOCK_SIZE], position};
  };

  // Past the item's end, a page holds leftovers, maybe NaN, that must not be read.
  uint4 k[2][KEY_TURNS], v[4][VALUE_TURNS];
  auto read_page = [&](Page page, int valid) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Cell* key = page.key(cache, kv_head, g, 8 * half, key_dimension(0));
#pragma unroll
      for (int j = 0; j < KEY_TURNS; j++)
        k[half][j] = 8 * half < valid - g && has_key(j) ? load_cells(key + 4 * CELLS * j) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int further = 8 * (i / 2) + i % 2;
      const Cell* value = page.key(cache, kv_head, 2 * t, further, value_dimension(0)) + KEY_TO_VALUE;
#pragma unroll
      for (int j = 0; j < VALUE_TURNS; j++)
        v[i][j] = further < valid - 2 * t && has_value(j) ? load_cells(value + 8 * CELLS * j) : uint4{};
    }
  };

  const bool is_idle = band * BAND_TOKENS >= item.num_tokens();  // Three bands leave the fourth warp so.
  int at = is_idle ? end : (range.begin & -PAGE) + (warp / WARPS_PER_PAGE >> band_bits) * PAGE;
  if (IS_SPARSE) await_previous_kernel();  // The list is no step input.
  Page page = page_at(at);
  const bool caches = APPENDS && !SHARES_KV && end > new_position;
  const int new_block = caches ? cache.block_of(slot, new_position) : 0;
  if (APPENDS && threadIdx.x == 0) prefetch(arrivals + item.first_split * BANDS * gridDim.x + blockIdx.x);
  if (threadIdx.x == 0 && layer.sinks) prefetch(layer.sinks + first_head);
  if (!IS_SPARSE && blockIdx.y * gridDim.x < EARLY_BLOCKS && lane < 2 && at < end)
    prefetch_run(cache.key(page.block, kv_head, at) + lane * KEY_TO_VALUE, PAGE_BYTES);
  await_previous_kernel();
  __shared__ Partial of_page[PAGES][HEADS_PER_BLOCK];
  Cell* place = caches ? cache.key(new_block, 0, new_position) : nullptr;
  if (APPENDS) rotate_own_heads(of_page[0], layer.queries, rotation, step, place, first_head, num_heads);
  uint4 q[KEY_TURNS][CELLS / VECTOR];
  const Element* query =
      APPENDS ? reinterpret_cast<const Element*>(of_page[0] + g)
              : layer.queries + u64(row + own_row.token) * layer.qkv_width + (first_head + own_row.head) * HEAD_SIZE;
#pragma unroll
  for (int j = 0; j < KEY_TURNS; j++)
#pragma unroll
    for (int i = 0; i < CELLS / VECTOR; i++)
      q[j][i] = own_row.exists && has_key(j) ? to_operands(load(query + key_dimension(j) + VECTOR * i)) : uint4{};
  if (APPENDS) __syncthreads();  // The queries' room is free again.

  float top = LOWEST_TOP, total = 0;            // Of row g.
  float mixed[VALUE_TURNS][CELLS / 2][4] = {};  // [j][w]: value_dimension(j) + 2w and the next, of rows 2t and 2t + 1.
  for (; at < end; at += stride) {
    const int hidden = seen.begin - at, valid = end - at, visible = ITEM_TOKENS > 1 ? seen.end - at : valid;
    read_page(page, valid);
    page = page_at(at + stride);
    __syncwarp();  // Without it, the assembler reads the values only once the keys have come.

    float p[4];  // Row g against the same four tokens as v[i].
#pragma unroll
    for (int half = 0; half < 2; half++) {
      // The operand has 16 rows for a band of 8, so the lower ones hold other dimensions, and each product keeps half.
      float upper[4] = {}, lower[4] = {};
#pragma unroll
      for (int j = 0; j < KEY_TURNS; j++)
#pragma unroll
        for (int i = 0; i < CELLS / VECTOR; i++) {
          const uint4 key = vector_of(k[half][j], i), a = q[j][i];
          mma_operands(upper, a.x, a.z, a.y, a.w, key.x, key.y);
          mma_operands(lower, a.x, a.z, a.y, a.w, key.z, key.w);
        }
      p[2 * half] = upper[0] + lower[2], p[2 * half + 1] = upper[1] + lower[3];
    }
    if constexpr (WARPS_PER_PAGE > 1) add_other_half(p, u32(at << band_bits) / STRIDE);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int further = 8 * (i / 2) + i % 2;
      p[i] = further >= hidden - 2 * t && further < visible - 2 * t ? p[i] * layer.scale_log2 : MINUS_INFINITY;
    }
    const float new_top = fmaxf(top, quad_max(fmaxf(fmaxf(p[0], p[1]), fmaxf(p[2], p[3]))));
    const float shrink = fast_exp2(top - new_top);
    top = new_top, total *= shrink;
#pragma unroll
    for (int i = 0; i < 4; i++) total += p[i] = fast_exp2(p[i] - top);

    const u32 early = to_operands(p[0], p[1]), late = to_operands(p[2], p[3]);
    const float shrink_even = __shfl_sync(ALL_LANES, shrink, 8 * t), shrink_odd = __shfl_sync(ALL_LANES, shrink, 8 * t + 4);
#pragma unroll
    for (int j = 0; j < VALUE_TURNS; j++)
#pragma unroll
      for (int w = 0; w < CELLS / 2; w++) {
        const uint2 first = pairs_across(v[0][j], v[1][j], w), second = pairs_across(v[2][j], v[3][j], w);
        float(&c)[4] = mixed[j][w];
        c[0] *= shrink_even, c[1] *= shrink_odd, c[2] *= shrink_even, c[3] *= shrink_odd;
        mma_operands(c, first.x, first.y, second.x, second.y, early, late);
      }
  }

  Partial* own = of_page[warp / WARPS_PER_PAGE];
  total = quad_sum(total);
  if (t == 0 && warp % WARPS_PER_PAGE == 0) own[g].top = top, own[g].total = total;
#pragma unroll
  for (int j = 0; j < VALUE_TURNS; j++)
#pragma unroll
    for (int w = 0; w < CELLS / 2; w += 2)
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float4* four = reinterpret_cast<float4*>(own[2 * t + i].values + value_dimension(j) + 2 * w);
        if (has_value(j) && 2 * t + i < BAND_ROWS)
          *four = {mixed[j][w][i], mixed[j][w][i + 2], mixed[j][w + 1][i], mixed[j][w + 1][i + 2]};
      }
  __syncthreads();

  const int merged_row = threadIdx.x / SLICES_PER_HEAD;
  int each = 0;
  do {
    const auto [token, head, exists] = QueryRow(item, each, merged_row, num_heads);
    Slice slice;
    slice.add<PAGES, false>(&of_page[each][merged_row], HEADS_PER_BLOCK << band_bits, PAGES >> band_bits);
    const bool is_whole =
        merge_splits(slice, blockIdx.y - item.first_split, item.num_splits,
                     exists ? partials + item.first_split * ITEM_PARTIALS + token * NUM_HEADS + first_head + head : nullptr,
                     arrivals + (item.first_split * BANDS + each) * gridDim.x + blockIdx.x);
    if (is_whole && exists) slice.finish(layer, item.row + token, first_head + head);
  } while (BANDS > 1 && ++each * BAND_TOKENS < item.num_tokens());
}
EXPORT(decode_attention, 32 * WARPS, 0)
