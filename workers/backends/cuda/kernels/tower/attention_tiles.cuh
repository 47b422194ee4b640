// The shared memory of a tower's attention, and the warps that fill it.
//
// It holds a ring of stages, each with a tile of keys and one of values; then each warpgroup's tile of queries; then
// the stages' barriers. A tile is [chunks of 16 bytes][TILE tokens][16 bytes], with no swizzle. Every 8 tokens of a
// chunk are then one of wgmma's core matrices, so a head may have any number of chunks. Q K^T takes two chunks at a
// time, so an odd number is followed by a chunk of zeros.
//
// The last tile ends with the last token. The first may so begin ahead of token 0, and has zeros there.
#pragma once
#include "common/shared_memory.cuh"
#include "common/tiles.cuh"
#include "common/wgmma.cuh"

constexpr int LOADING_WARPS = 4, TILE = 64, STAGES = 8, WIDTH = NUM_HEADS * HEAD_SIZE;
constexpr int CHUNKS = HEAD_SIZE / VECTOR, KEY_CHUNKS = CHUNKS + CHUNKS % 2, CORE_BYTES = 128, CHUNK_BYTES = TILE * 16;
constexpr int KEYS_BYTES = KEY_CHUNKS * CHUNK_BYTES, STAGE_BYTES = KEYS_BYTES + CHUNKS * CHUNK_BYTES;
constexpr int QUERIES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = QUERIES_AT + WARPGROUPS * KEYS_BYTES;
constexpr int SHARED_BYTES = BARRIERS_AT + 16 * STAGES;

__device__ inline int count_tiles(int length) { return (length + TILE - 1) / TILE; }

// Describes the kth 16 of a product's inner dimension. The steps are those between core matrices: along that
// dimension, and along the other.
__device__ inline u64 describe_cores(u32 start, int k, u32 inner_step, u32 outer_step) {
  return advanced(u64(outer_step / 16) << 32 | (inner_step / 16 << 16 | start % (1 << 18) / 16), 2 * k * inner_step);
}

// The place of the nth tile of keys and values.
struct Stage {
  u32 n;

  __device__ u32 address() const { return shared_address(n % STAGES * STAGE_BYTES); }
  __device__ u64 keys(int k) const { return describe_cores(address(), k, CHUNK_BYTES, CORE_BYTES); }
  __device__ u64 values(int k) const { return describe_cores(address() + KEYS_BYTES, k, CORE_BYTES, CHUNK_BYTES); }
  __device__ Barrier filled() const { return {shared_address(BARRIERS_AT + 16 * (n % STAGES))}; }
  __device__ Barrier emptied() const { return {filled().address + 8}; }

  __device__ void await_filled() const { filled().await(n / STAGES); }
  __device__ void await_emptied() const { emptied().await(n / STAGES - 1); }
  __device__ void release() const { if (threadIdx.x % 32 == 0) emptied().arrive(); }
};

struct Queries {
  int warpgroup;

  __device__ u32 address() const { return shared_address(QUERIES_AT + warpgroup * KEYS_BYTES); }
  __device__ u64 dimensions(int k) const { return describe_cores(address(), k, CHUNK_BYTES, CORE_BYTES); }

  // The whole warpgroup calls this. Rows past the last query repeat it.
  __device__ void load(const Element* head, int first, int length) const {
    for (int i = threadIdx.x % 128; i < TILE * KEY_CHUNKS; i += 128) {
      const int row = i / KEY_CHUNKS, chunk = i % KEY_CHUNKS;
      const Element* from = head + u64(min(first + row, length - 1)) * 3 * WIDTH + chunk * VECTOR;
      copy_async(address() + chunk * CHUNK_BYTES + 16 * row, from, chunk < CHUNKS);
    }
    await_own_copies();
    publish_to_products();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
  }
};

// The whole block calls this first.
__device__ inline void open_stages() {
  if (threadIdx.x < STAGES) Stage{threadIdx.x}.filled().open(32), Stage{threadIdx.x}.emptied().open(4 * WARPGROUPS);
  for (int i = threadIdx.x; KEY_CHUNKS > CHUNKS && i < STAGES * TILE; i += blockDim.x)
    store(shared + i / TILE * STAGE_BYTES + CHUNKS * CHUNK_BYTES + i % TILE * 16, uint4{});
  publish_to_products();
  __syncthreads();
}

// The loading warps take turns at the tiles. One copy by all lanes covers four chunks of 8 tokens.
__device__ inline void load_tiles(int warp, const Element* keys, int length) {
  const int lane = threadIdx.x % 32, num_tiles = count_tiles(length);
  for (int n = warp; n < num_tiles; n += LOADING_WARPS) {
    const Stage stage{u32(n)};
    stage.await_emptied();
#pragma unroll 1
    for (int row = lane % 8; row < TILE; row += 8) {
      const int token = length - (num_tiles - n) * TILE + row;
      const Element* from = keys + u64(max(token, 0)) * 3 * WIDTH + lane / 8 * VECTOR;
      const u32 to = stage.address() + lane / 8 * CHUNK_BYTES + 16 * row;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
        if (chunk + lane / 8 >= CHUNKS) break;
        copy_async(to + chunk * CHUNK_BYTES, from + chunk * VECTOR, token >= 0);
        copy_async(to + chunk * CHUNK_BYTES + KEYS_BYTES, from + chunk * VECTOR + WIDTH, token >= 0);
      }
    }
    await_own_copies();
    publish_to_products();
    stage.filled().arrive();
  }
}
