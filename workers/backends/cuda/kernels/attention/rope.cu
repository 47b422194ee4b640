// Norms and rotates queries in place, and writes keys and values to their page of the cache.
//
// The grid is (tokens, shares of a token's heads), and rope.cuh says how a block's threads divide a head. A row of
// `qkv` holds the query heads, then the key heads and the value heads, and last any gates, which stay as they are.
#include "attention/append.cuh"

constexpr int THREADS = 384;

// Each block waits on a chain of loads, so the registers are bounded to let four share a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
rotate_and_cache(const Counts* counts, Element* qkv, int qkv_width, NewTokens step, PagedCache cache) {
  let_next_kernel_start();
  const int num_tokens = counts->tokens;
  __shared__ Rotation rotation;
  const Token token = step.prepare(rotation, blockIdx.x);  // A row of padding does this too, so as not to await the count.
  if (leaves_early(blockIdx.x < num_tokens)) return;
  const int block = cache.block_of(token.slot, token.position);
  await_previous_kernel();

  Element* row = qkv + u64(blockIdx.x) * qkv_width;
  rotation.apply(row, step.constants.eps, [&](int head, int dimension, float (&values)[VECTOR]) {
    if (head >= NUM_HEADS) step.append(cache.key(block, 0, token.position), head, dimension, values);
    else if (ROTATED || NORMS_HEADS) store(row + head * HEAD_SIZE + dimension, pack(values));
  });
}
EXPORT(rotate_and_cache, THREADS, 0)
