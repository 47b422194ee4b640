// How the blocks of a persistent GEMM share its tiles, so that all end together whatever the shape (stream-K).
//
// A tile takes `turns` along the rows. The turns of the first `shared_tiles` are dealt out in equal runs, which may cut
// a tile. The other tiles go whole to the blocks in turn, which keeps them in step and so shares their operands in L2.
// A block works through its run from the last tile to the first. So it first leaves its sums of a tile that a later
// block ends, and it last adds those that earlier blocks have left, in their order. It never waits for a later block.
// In practice blocks start in order, so the kernel ends even if they are not all resident, as where ranks share a GPU.
#pragma once
#include "gemm/persistent.cuh"

// The turns of one tile that a block computes.
struct Segment {
  u32 tile, start, stop;
};

// The host gives every block a shared turn, unless there are none.
struct StreamK {
  u32 row_tiles, token_tiles, turns, shared_tiles;

  __device__ u32 first_turn(u32 block) const { return shared_tiles * turns * block / gridDim.x; }

  template <class Visit>
  __device__ void for_segments(Visit visit) const {
    const u32 first = first_turn(blockIdx.x);
    for (u32 end = first_turn(blockIdx.x + 1), whole = shared_tiles + blockIdx.x;;) {
      Segment segment{whole, 0, turns};
      if (end > first) {
        const u32 tile = (end - 1) / turns, base = tile * turns;
        segment = {tile, max(first, base) - base, end - base}, end = base;
      } else if (whole < row_tiles * token_tiles) {
        whole += gridDim.x;
      } else {
        return;
      }
      visit(segment);
    }
  }

  __device__ uint2 place(u32 tile) const { return place_of<4>(tile, row_tiles, token_tiles); }

  // Returns whether `c` now holds the whole tile's sums. Every computing thread calls it after each segment.
  //
  // `partials` is [blocks][N][THREADS] vectors, and all zeros between launches. A sum is left there with its last bit
  // set, so it announces itself, which saves the round trip of a flag.
  template <int THREADS, int N>
  __device__ bool complete(float (&c)[N][4], const Segment& segment, uint4* partials) const {
    // One round trip fetches a run of vectors from each of TOGETHER blocks.
    constexpr int RUN = N <= 16 ? N : N / 2, TOGETHER = N <= 2 ? 4 : N <= 8 ? 2 : 1;
    auto slot = [&](u32 block) { return partials + block * (N * THREADS) + threadIdx.x; };
    if (segment.stop < turns) {
      auto marked = [](float sum) { return __float_as_uint(sum) | 1; };
#pragma unroll
      for (int i = 0; i < N; i++)
        post(slot(blockIdx.x) + i * THREADS, {marked(c[i][0]), marked(c[i][1]), marked(c[i][2]), marked(c[i][3])});
      return false;
    }
    if (segment.start == 0) return true;
    const u32 with_first_turn = ((segment.tile * turns + 1) * gridDim.x - 1) / (shared_tiles * turns);
    for (u32 first = with_first_turn; first < blockIdx.x; first += TOGETHER) {
#pragma unroll
      for (int run = 0; run < N; run += RUN) {
        auto is_left = [&](int i) { return i < RUN || first + i / RUN < blockIdx.x; };
        auto from = [&](int i) { return slot(first + i / RUN) + (run + i % RUN) * THREADS; };
        uint4 sums[TOGETHER * RUN];
        for (u32 have_come = 0; !have_come;) {
          have_come = 1;
#pragma unroll
          for (int i = 0; i < TOGETHER * RUN; i++) sums[i] = is_left(i) ? poll(from(i)) : uint4{1, 1, 1, 1};
#pragma unroll
          for (const uint4& each : sums) have_come &= each.x & each.y & each.z & each.w;
        }
#pragma unroll
        for (int i = 0; i < TOGETHER * RUN; i++) {
          const u32 words[] = {sums[i].x, sums[i].y, sums[i].z, sums[i].w};
#pragma unroll
          for (int j = 0; j < 4; j++) c[run + i % RUN][j] += __uint_as_float(words[j] - 1);
          if (is_left(i)) post(from(i), {});
        }
      }
    }
    __syncwarp();
    return true;
  }

  __device__ static void post(uint4* to, const uint4& v) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
  }

  __device__ static uint4 poll(const uint4* from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
  }
};
