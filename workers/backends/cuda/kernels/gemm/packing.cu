// Brings packed weights into the layout of formats.cuh as they load, or makes them up. Threads stride over all data.
#include "common/common.cuh"

constexpr int THREADS = 256;

// In place. Byte t of word j, which is a pair of columns, goes to nibbles j and j + 4 of word t.
extern "C" __global__ void __launch_bounds__(THREADS) interleave(uint4* chunks, u64 count) {
  for (u64 at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
    const uint4 chunk = chunks[at];
    const u32 from[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    u32 to[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const u32 pair = from[i / 4] >> i % 4 * 8;
      to[i % 4] |= (pair & 0x0F | (pair & 0xF0) << 12) << i / 4 * 4;
    }
    chunks[at] = {to[0], to[1], to[2], to[3]};
  }
}
EXPORT(interleave, THREADS, 0)

// The `data` of models/quantization/random_weights.py. No nibble is 0, so that INT4 averages its usual zero of 8.
extern "C" __global__ void __launch_bounds__(THREADS) fill_packed(u64* words, u64 count, u64 seed, int is_fp8) {
  constexpr u64 BYTES = 0x0101010101010101ull, NIBBLES = 0x11 * BYTES;
  const u64 key = mix(seed);
  for (u64 at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
    const u64 bits = mix(key + at * GOLDEN), are_zero = ~(bits | bits >> 1 | bits >> 2 | bits >> 3) & NIBBLES;
    words[at] = is_fp8 ? (bits & 0x9F * BYTES) + 0x58 * BYTES : bits | are_zero << 3;
  }
}
EXPORT(fill_packed, THREADS, 0)
