// Norms and rotates queries in place, and writes keys and values to their page of the cache, in FP8 times a factor.
// Blocks are laid out as (token, group of heads).
#include "attention/cache.cuh"
#include "attention/rope.cuh"

constexpr int THREADS = 384;

// Each block waits on a chain of loads, so the registers are bounded to let four share a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
rotate_and_cache(Element* qkv, int qkv_width, RotationConstants constants, float key_factor, float value_factor,
                 PagedCache cache, const Counts* counts, const Token* tokens) {
  if (leaves_early(blockIdx.x < counts->tokens)) return;
  const Token token = tokens[blockIdx.x];
  const int block = cache.table(token.slot)[token.position / BLOCK_SIZE];
  __shared__ Rotation rotation;
  rotation.prepare(constants, token.position);
  await_previous_kernel();

  Element* row = qkv + u64(blockIdx.x) * qkv_width;
  rotation.apply(row, constants.eps, [&](int head, int dimension, float (&values)[VECTOR]) {
    const float factor = head < NUM_HEADS ? 1 : head < NUM_HEADS + NUM_KV_HEADS ? key_factor : value_factor;
#pragma unroll
    for (int i = 0; IS_KV_FP8 && i < VECTOR; i++) values[i] *= factor;
    // The value heads follow the key heads both in qkv and in a block, so one offset serves both.
    if (head >= NUM_HEADS) store_cells(cache.key(block, head - NUM_HEADS, token.position) + dimension, values);
    else if (ROTATED || NORMS_HEADS) store(row + head * HEAD_SIZE + dimension, pack(values));
  });
}
EXPORT(rotate_and_cache, THREADS, 0)
