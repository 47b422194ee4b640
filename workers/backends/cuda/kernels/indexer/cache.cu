// Writes a token's key to the indexer's cache, and rotates its queries in place. One block takes each token.
// The queries are [tokens, NUM_HEADS, HEAD_SIZE], and a thread turns the same pair of dimensions in several heads.
#include "indexer/indexer.cuh"

constexpr int THREADS = 256, HEADS_AT_ONCE = THREADS / PAIRS, PASSES = (NUM_HEADS - 1) / HEADS_AT_ONCE + 1;

extern "C" __global__ void __launch_bounds__(THREADS)
cache_key(Element* queries, const Element* keys, Pages pages, const float* frequencies, float amplitude, Axes axes,
          const Counts* counts, const Token* tokens) {
  if (leaves_early(blockIdx.x < counts->tokens)) return;
  const Token token = tokens[blockIdx.x];
  const int pair = threadIdx.x % PAIRS, first_head = threadIdx.x / PAIRS, first = first_of(pair), second = second_of(pair);
  const Turn turn(axes.pick(axes.positions(token.slot, token.position), pair), frequencies[pair], amplitude);
  const Element* key = keys + blockIdx.x * HEAD_SIZE;
  Element* heads = queries + u64(blockIdx.x) * NUM_HEADS * HEAD_SIZE;
  Cell* cells = pages.row<HEAD_SIZE>(token.slot, token.position);
  await_previous_kernel();

  float2 turned[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    const Element* head = heads + min(first_head + i * HEADS_AT_ONCE, NUM_HEADS - 1) * HEAD_SIZE;
    turned[i] = turn(head[first], head[second]);
  }
  if (!AVERAGES_KEYS && first_head == 0) {
    const float2 two = turn(key[first], key[second]);
    store_cell(cells + first, two.x), store_cell(cells + second, two.y);
  }
  for (int i = (AVERAGES_KEYS ? 0 : ROPE_SIZE) + threadIdx.x; i < HEAD_SIZE; i += THREADS) store_cell(cells + i, key[i]);
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    const int head = first_head + i * HEADS_AT_ONCE;
    if (first_head < HEADS_AT_ONCE && head < NUM_HEADS)
      heads[head * HEAD_SIZE + first] = turned[i].x, heads[head * HEAD_SIZE + second] = turned[i].y;
  }
}
EXPORT(cache_key, THREADS, 0)
