// The cells of a KV cache. They are Elements or, if the compiler defines IS_KV_FP8 as 1, e4m3.
//
// The GPU widens e4m3 to float16 in one instruction. So the operands of a product with FP8 cells are float16, whatever
// the model computes in.
#pragma once
#include "common/common.cuh"

#if IS_KV_FP8
using Cell = unsigned char;
#define OPERAND_TYPE "f16"
#else
using Cell = Element;
#define OPERAND_TYPE MMA_TYPE
#endif

constexpr int CELLS = 16 / sizeof(Cell);  // In one 16-byte access.

__device__ inline u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

#if IS_KV_FP8
// Beyond the range, both conversions give the largest finite value.
__device__ inline u32 to_cells(float low, float high) {
  unsigned short cells;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(cells) : "f"(high), "f"(low));
  return cells;
}

__device__ inline u32 to_operands(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u32 to_operands(u32 elements) {
  const float2 two = to_floats(*reinterpret_cast<const Pair*>(&elements));
  return IS_BF16 ? to_operands(two.x, two.y) : elements;
}

__device__ inline u32 widen(unsigned short cells) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(cells));
  return pair;
}

__device__ inline float2 from_cells(unsigned short cells) {
  float2 two;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(two.x), "=f"(two.y) : "r"(widen(cells)));
  return two;
}

__device__ inline void store_cells(Cell* to, const float (&v)[VECTOR]) {
  *reinterpret_cast<uint2*>(to) = {to_cells(v[0], v[1]) | to_cells(v[2], v[3]) << 16,
                                   to_cells(v[4], v[5]) | to_cells(v[6], v[7]) << 16};
}

// Cells 2i and 2i + 1 of a vector, as operands.
__device__ inline u32 pair_of(const uint4& cells, int i) { return widen(word_of(cells, i / 2) >> i % 2 * 16); }

// Cell 2i of both vectors, and cell 2i + 1 of both, as operands.
__device__ inline uint2 pairs_across(const uint4& a, const uint4& b, int i) {
  const u32 cells = __byte_perm(word_of(a, i / 2), word_of(b, i / 2), i % 2 ? 0x7362 : 0x5140);
  return {widen(cells), widen(cells >> 16)};
}
#else
__device__ inline u32 to_operands(float low, float high) { return pack(low, high); }
__device__ inline u32 to_operands(u32 elements) { return elements; }
__device__ inline void store_cells(Cell* to, const float (&values)[VECTOR]) { store(to, pack(values)); }
__device__ inline u32 pair_of(const uint4& cells, int i) { return word_of(cells, i); }

__device__ inline uint2 pairs_across(const uint4& a, const uint4& b, int i) {
  return {__byte_perm(word_of(a, i), word_of(b, i), 0x5410), __byte_perm(word_of(a, i), word_of(b, i), 0x7632)};
}
#endif

__device__ inline uint4 to_operands(const uint4& elements) {
  return {to_operands(elements.x), to_operands(elements.y), to_operands(elements.z), to_operands(elements.w)};
}

// Cells 8i to 8i + 7 of a vector, as operands.
__device__ inline uint4 vector_of(const uint4& cells, int i) {
  return {pair_of(cells, 4 * i), pair_of(cells, 4 * i + 1), pair_of(cells, 4 * i + 2), pair_of(cells, 4 * i + 3)};
}

// As `mma`, for operands.
__device__ inline void mma_operands(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERAND_TYPE "." OPERAND_TYPE ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
