// Copies the same bytes of each block in a list: within a pool, between two pools, or between a pool and a message.
//
// A table describes those bytes as segments, each contiguous on both sides. A thread block copies one segment of one
// block: blockIdx.x is the place in the lists, and blockIdx.y the segment. The lists are in pinned host memory.
#include "common/common.cuh"

constexpr int THREADS = 256, IN_FLIGHT_VECTORS = 4;

// The addresses are those in block 0. All five are multiples of 16 bytes.
struct Segment {
  char* to;
  u64 to_stride;
  const char* from;
  u64 from_stride, num_bytes;
};

// Without a list, blocks are taken in order.
extern "C" __global__ void copy_blocks(const Segment* segments, const int* to_blocks, const int* from_blocks) {
  const Segment segment = segments[blockIdx.y];
  char* to = segment.to + (to_blocks ? to_blocks[blockIdx.x] : blockIdx.x) * segment.to_stride;
  const char* from = segment.from + (from_blocks ? from_blocks[blockIdx.x] : blockIdx.x) * segment.from_stride;
  const int num_bytes = segment.num_bytes;
  constexpr int TURN = THREADS * 16;
  for (int first = threadIdx.x * 16; first < num_bytes; first += IN_FLIGHT_VECTORS * TURN) {
    uint4 vectors[IN_FLIGHT_VECTORS];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT_VECTORS; i++)
      if (first + i * TURN < num_bytes) vectors[i] = load_once(from + first + i * TURN);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT_VECTORS; i++)
      if (first + i * TURN < num_bytes) store(to + first + i * TURN, vectors[i]);
  }
}
EXPORT(copy_blocks, THREADS, 0)
