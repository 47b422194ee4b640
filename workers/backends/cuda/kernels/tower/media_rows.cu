// Moves rows into and out of the cache of tower outputs, which is [rows, NUM_PARTS, width]. There is one block for each
// row of the bucket, and 16 bytes for each thread.
#include "common/common.cuh"

extern "C" __global__ void cache_media(Element* cache, const Element* from, int width, int part, const int* num_tokens,
                                       const int* rows) {
  if (blockIdx.x >= *num_tokens) return;
  Element* to = cache + (u64(rows[blockIdx.x]) * NUM_PARTS + part) * width;
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(to + i, load(from + u64(blockIdx.x) * width + i));
}
EXPORT(cache_media, 256, 0)

// `rows` counts from 1, and has 0 for a token of text. Part 0 replaces a token's row, and the others are added to it.
extern "C" __global__ void merge_media(Element* output, const Element* x, const Element* cache, int width, int part,
                                       const int* rows) {
  const int row = rows[blockIdx.x];
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR) {
    float sum[VECTOR] = {};
    if (!row || part) unpack(load(x + u64(blockIdx.x) * width + i), sum);
    if (row) add_vector(sum, load(cache + (u64(row - 1) * NUM_PARTS + part) * width + i));
    store(output + u64(blockIdx.x) * width + i, pack(sum));
  }
}
EXPORT(merge_media, 256, 0)
