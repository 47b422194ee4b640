// Shared by all kernels. The compiler defines IS_BF16. Kernels that depend on the model's shape also get
// HIDDEN, NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE, BLOCK_SIZE, VOCAB and VOCAB_STRIDE, as they are on this rank.
#pragma once
#include "common/signature.cuh"

#if IS_BF16
#include <cuda_bf16.h>
using Element = __nv_bfloat16;
using Pair = __nv_bfloat162;
#define MMA_TYPE "bf16"
__device__ inline Pair to_pair(float low, float high) { return __floats2bfloat162_rn(low, high); }
__device__ inline float2 to_floats(Pair pair) { return __bfloat1622float2(pair); }
#else
#include <cuda_fp16.h>
using Element = __half;
using Pair = __half2;
#define MMA_TYPE "f16"
__device__ inline Pair to_pair(float low, float high) { return __floats2half2_rn(low, high); }
__device__ inline float2 to_floats(Pair pair) { return __half22float2(pair); }
#endif

using u32 = unsigned;
using u64 = unsigned long long;

#define MINUS_INFINITY __int_as_float(0xff800000)
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int IN_FLIGHT = -1, NON_FINITE = -2;
constexpr int VECTOR = 8;  // Elements in one 16-byte access.

// How much of each work list this step uses. Grids are sized for the bucket, and blocks past the count return.
struct Counts {
  int tokens, head_rows, sampled_rows, entries;
};

// A step computes `length` tokens of the request in `slot`, from position `start`. They are the rows from `first_row`.
struct Entry {
  int first_row, slot, start, length;
};

struct Token {
  int id, slot, position;
};

struct SampledRow {
  int slot, position;  // The position of the token to be sampled.
  int mask;            // Negative if every token is allowed.
};

// With programmatic dependent launch (PDL, from compute capability 9.0) a kernel starts once the one before lets it.
// Until it has awaited that one, it may read only weights, step inputs and what earlier steps left, and write nothing.
// Some block of every kernel awaits the one before, so a wait also covers all the kernels before that.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A block without work leaves at once. The first stays, or the kernel could end ahead of the one before it.
__device__ inline bool leaves_early(bool has_work) {
  let_next_kernel_start();
  if (!has_work && blockIdx.x + blockIdx.y == 0) await_previous_kernel();
  return !has_work;
}

__device__ inline u32 pack(float low, float high) {
  const Pair pair = to_pair(low, high);
  return *reinterpret_cast<const u32*>(&pair);
}

__device__ inline void unpack(const uint4& vector, float (&values)[VECTOR]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 two = to_floats(*reinterpret_cast<const Pair*>(&words[i]));
    values[2 * i] = two.x, values[2 * i + 1] = two.y;
  }
}

__device__ inline uint4 pack(const float (&v)[VECTOR]) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

__device__ inline void add_vector(float (&values)[VECTOR], const uint4& vector) {
  float others[VECTOR];
  unpack(vector, others);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] += others[i];
}

// An FP8 product lacks the scale of its token, and those of its weight's rows.
__device__ inline void scale_product(float (&values)[VECTOR], float of_token, const float* of_columns) {
  const float4 low = *reinterpret_cast<const float4*>(of_columns), high = *reinterpret_cast<const float4*>(of_columns + 4);
  const float scales[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] *= of_token * scales[i];
}

__device__ inline uint4 load(const void* from) { return *static_cast<const uint4*>(from); }
__device__ inline void store(void* to, const uint4& vector) { *static_cast<uint4*>(to) = vector; }

// It may come before the previous kernel has ended, since what that kernel writes will be in L2 too.
__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// The same for a run of whole vectors, on GPUs that can do it in one instruction.
__device__ inline void prefetch_run(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// For data that is read once: it goes around L1.
__device__ inline uint4 load_once(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// The cache policy for weights that a step streams. L2 drops them first, and so keeps code, tables and activations.
__device__ inline u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline uint4 load_streamed(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from), "l"(evict_first()));
  return v;
}

// c[16 x 8] += a[16 x 16] b[16 x 8] on tensor cores. With g = lane / 4 and t = lane % 4, a lane holds
//   a0 = (g, 2t..)  a1 = (g + 8, 2t..)  a2 = (g, 2t + 8..)  a3 = (g + 8, 2t + 8..)
//   b0 = (2t.., g)  b1 = (2t + 8.., g)  c[0, 1] = (g, 2t..)  c[2, 3] = (g + 8, 2t..)
__device__ inline void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA_TYPE "." MMA_TYPE ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Over the four lanes that share a row of an mma result.
__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Gives lane t of the four their words t, in the order of the lanes. Neighbours trade first, and then pairs.
__device__ inline uint4 quad_transpose(u32 (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int step = 1 + i / 2, low = i < 2 ? 2 * i : i - 2, high = low + step;
    const bool is_later = threadIdx.x & step;
    const u32 taken = __shfl_xor_sync(ALL_LANES, is_later ? words[low] : words[high], step);
    words[low] = is_later ? taken : words[low], words[high] = is_later ? words[high] : taken;
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// SplitMix64's output function.
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;
__device__ inline u64 mix(u64 z) {
  z += GOLDEN;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}
