// Hopper's wgmma, which four warps start together and which runs while they go on, and the mbarriers around it.
#pragma once
#include "common/common.cuh"

// A barrier in shared memory. Each time that `count` threads have arrived a phase ends, and the next begins.
struct Barrier {
  u32 address;

  __device__ void open(int count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // The arrival comes once all of the thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // At the barrier in the same place of another block of the cluster.
  __device__ void arrive_in(u32 rank) const {
    asm volatile("{ .reg .u32 there; mapa.shared::cluster.u32 there, %0, %1; "
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(rank) : "memory");
  }

  // The phase then also waits for TMA to deliver this many bytes.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Only the parity counts, so this must be the current phase or the one before. Phase -1 has ended at the start.
  __device__ void await(u32 phase) const {
    for (u32 has_ended = 0; !has_ended;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(has_ended) : "r"(address), "r"(phase % 2) : "memory");
  }
};

// The cluster's barrier. An arrival orders no writes: by default it would wait until all of them had reached L2.
// Nor does it order an `arrive_in`, so the other block must await each of those before it leaves.
__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Has the next arrival order the thread's writes to its own block's shared memory.
__device__ inline void publish_to_cluster() { asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory"); }

// Two warpgroups take turns through the block's barriers 1 and 2.
__device__ inline void await_turn(int own) { asm volatile("bar.sync %0, 256;" ::"r"(1 + own) : "memory"); }
__device__ inline void pass_turn(int own) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - own) : "memory"); }

template <int COUNT>
__device__ inline void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
__device__ inline void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Without this, a product need not see what the thread has written to shared memory.
__device__ inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler does not know that a product goes on using its registers. This keeps other uses on their side of it.
template <int N>
__device__ inline void pin(float (&c)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// A panel is [rows][128 bytes], aligned to 1,024 bytes, with 16-byte chunks swizzled by row % 8.
constexpr int PANEL_ROW_BYTES = 128;

// How a product is told of an operand in shared memory. In units of 16 bytes: the start, the step between panels, and
// that between groups of 8 rows. Then the swizzle. In a cluster, the high bits of an address name the block.
__device__ inline u64 describe(u32 start, u32 panel_step = 16) {
  return u64(8 * PANEL_ROW_BYTES / 16 | 1 << 30) << 32 | (start % (1 << 18) / 16 | panel_step / 16 << 16);
}

// Returns the description of what lies `bytes` further on. Only its low half changes, which spares the carry.
__device__ inline u64 advanced(u64 description, u32 bytes) { return description >> 32 << 32 | u32(description) + bytes / 16; }

#define FOUR(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])

// Waits for the product that writes `c`, after which LATER more were started.
template <int LATER, int N>
__device__ inline void await_product(float (&c)[N][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(c);
}
