// Causal attention over the paged cache, with a bias by the bucket of the key's distance. Such a decoder starts from a
// single token, so there is no prefill kernel: the grid is (heads, tokens). A row of `qkv` is (queries, keys, values) x
// heads x head size.
#include "attention/cache.cuh"
#include "encoder_decoder/one_query.cuh"

// There is a block for each token, and a thread for each 16 bytes.
extern "C" __global__ void append_keys_and_values(const Element* qkv, const Counts* counts, const Token* tokens,
                                                  PagedCache cache) {
  if (blockIdx.x >= counts->tokens) return;
  const Token token = tokens[blockIdx.x];
  const int block = cache.table(token.slot)[token.position / BLOCK_SIZE];
  // The value heads follow the key heads both in qkv and in a block.
  for (int i = threadIdx.x * VECTOR; i < 2 * WIDTH; i += blockDim.x * VECTOR)
    store(cache.key(block, i / HEAD_SIZE, token.position) + i % HEAD_SIZE, load(qkv + (3ull * blockIdx.x + 1) * WIDTH + i));
}
EXPORT(append_keys_and_values, 256, 0)

struct BiasedContext {
  static constexpr int TO_VALUE = KEY_TO_VALUE;
  PagedCache cache;
  Token token;
  const Element* bias;
  const int* buckets;
  float scale_log2;

  __device__ const Element* key(int position) const {
    return cache.key(cache.table(token.slot)[position / BLOCK_SIZE], blockIdx.x, position);
  }

  __device__ float score(int position, float dot) const {
    return dot * scale_log2 + float(bias[buckets[min(token.position - position, FARTHEST)]]) * 1.44269504f;
  }
};

// `bias` is [heads, NUM_BUCKETS], and `buckets` has the bucket of each distance up to FARTHEST.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
biased_attention(Element* output, const Element* bias, const int* buckets, float scale_log2, const Element* qkv,
                 const Counts* counts, const Token* tokens, PagedCache cache) {
  if (blockIdx.y >= counts->tokens) return;
  const BiasedContext context{cache, tokens[blockIdx.y], bias + blockIdx.x * NUM_BUCKETS, buckets, scale_log2};
  const u64 row = u64(blockIdx.y) * WIDTH, head = blockIdx.x * HEAD_SIZE;
  attend_one_query(output + row + head, qkv + 3 * row + head, context, context.token.position + 1);
}
EXPORT(biased_attention, THREADS, 0)
